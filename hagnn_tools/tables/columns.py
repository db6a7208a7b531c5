"""What a node file's columns become: features, labels and a split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from unicodedata import normalize

import numpy as np
import scipy.sparse as sp
import torch

from data import PARTS
from hagnn_tools.tables.table import MISSING, Table, parts

CATEGORY_ROWS = 3  # a value with fewer rows would only name them
CODE = re.compile(r"(\b|_)(?i:id|code|zip|zipcode|postcode)(\b|_)|[a-z](Id|ID|Code)\b")  # as region_id or regionId
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def _categories(table: Table, i: int) -> dict[str, list[int]]:
    """The rows of each value."""
    values = cache(lambda cell: {normalize("NFKC", part).lower().rstrip(".") for part in parts(cell)})
    rows = defaultdict(list)
    for row, cell in enumerate(table.cells(i)):
        for value in values(cell):
            rows[value].append(row)
    return rows


def _column(table: Table, i: int, wanted: Sequence[str] | None) -> dict[str, sp.csc_array]:
    """A feature `name` for numbers, and a feature `name=value` for each category. Empty is one, among numbers."""
    name = table.header[i]
    is_code = CODE.search(table.titles[i]) and not re.search(r"\.0*[1-9]", table.columns[i])
    numbers = table.numbers(i) if (not is_code if wanted is None else name in wanted) else None
    if numbers is None:
        features, rows = {}, _categories(table, i)
    else:
        features, rows = {name: sp.csc_array(numbers[:, None])}, {"": np.flatnonzero(np.isnan(numbers)).tolist()}
    if wanted is None:
        values = [value for value in rows if len(rows[value]) >= CATEGORY_ROWS]
    else:
        values = [f.removeprefix(f"{name}=") for f in wanted if f.startswith(f"{name}=") and f not in table.header]
    for value in values:
        ones = np.array(rows.get(value, []), np.int32)
        features[f"{name}={value}"] = sp.csc_array((np.ones(len(ones)), (ones, 0 * ones)), (len(table.lines), 1))
    return features


def read_features(table: Table, columns: list[int], wanted: Sequence[str] | None) -> dict[str, sp.csc_array]:
    """The features of these columns, sorted by name. A saved run names the `wanted` ones."""
    features: dict[str, sp.csc_array] = {}
    told = defaultdict(list)
    for i in columns:
        found = _column(table, i, wanted)
        features |= found
        if wanted is None and table.header[i] not in found:
            fate = "read as categories" if found else "skipped, since hardly a value repeats"
            told[fate].append(table.header[i])
    for fate, names in told.items():
        table.note(f"{fate}: {', '.join(names)}")
    missing = set(wanted or ()) - features.keys()
    if missing:
        table.header_line.fail(f"the run was trained on {min(missing)!r}, which is missing")
    return dict(sorted(features.items()))


def read_labels(table: Table, i: int) -> list[list[str]]:
    labels = list(map(parts, table.cells(i)))
    spelling: dict[str, str] = {}
    for label in dict.fromkeys(label for node in labels for label in node):
        if spelling.setdefault(label.lower(), label) != label:
            table.fail(i, label, f"and {spelling[label.lower()]!r} differ only in letter case")
    unknown = MISSING.intersection(table.cells(i)) - {""}
    # As in Python, −1 is unknown, unless it is one of two classes or of several negative ones.
    if [label for label in spelling if label[0] == "-"] == ["-1"] and len(spelling) > 2:
        unknown.add("-1")
    for marker in sorted(unknown):
        table.note(f"the label {marker!r} is read as unknown; rename it if it is a class")
    return [[label for label in node if label not in unknown] for node in labels]


def read_split(table: Table, i: int) -> dict[str, torch.Tensor]:
    for cell in table.cells(i):
        if cell not in MISSING and cell.lower() not in SPLITS:
            table.fail(i, cell, "is not train, val, test or empty")
    of_row = np.array([SPLITS.get(cell.lower(), "") for cell in table.cells(i)])
    return {part: torch.from_numpy(of_row == part).nonzero()[:, 0] for part in PARTS}
