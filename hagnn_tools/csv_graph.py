"""Reads a user's own graph from CSV files. docs/your-graph.md describes the layout."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from data import File, HeteroGraph, InputError, encode_labels
from hagnn_tools.tables import MISSING, Table, canonical

SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
COUNTER = re.compile(r"|index|level_0|unnamed: 0[.\d]*|\.\.\.1|row(_?id|names)?|#")  # names of row numbers
NO_TABLE = re.compile(r"png|jpe?g|svg|pdf|md|html|py|r|ipynb|sh|sql")
CATEGORIES = 100  # the most values of a column of text that becomes features


def _naming(table: Table, *words: str) -> list[int]:
    """The columns whose header is one of these words, as in `film`, `Films`, `film_id`, `filmId` or `film_2`."""
    stems = "|".join(re.escape(re.sub(r"[\W_]", "", word).removesuffix("s")) for word in words)
    pattern = re.compile(rf"(id)?({stems})(e?s)?(id)?[12xy]?(id)?")
    return [i for i, name in enumerate(table.header) if pattern.fullmatch(re.sub(r"[\W_]", "", name))]


def _shape(cell: str) -> str:
    """The same for ids that differ in their digits only."""
    return re.sub(r"\d+", "0", cell)


def _counts_rows(table: Table, i: int) -> bool:
    return any(table.ids(i) == list(map(str, range(first, first + len(table.lines)))) for first in (0, 1))


def _checked_ids(table: Table, i: int) -> list[str]:
    for marker in sorted(MISSING.intersection(ids := table.ids(i))):
        raise table.fault(i, marker, "marks a missing value, so it is no id; remove the row, or rename the node")
    return ids


def _edge_columns(table: Table, s: str, t: str) -> list[int]:
    """The source's and the target's column: by the header, and by position where that does not say."""
    sources, targets = _naming(table, s), _naming(table, t)
    if s == t:
        sources, targets = (sources[:1], sources[1:]) if len(sources) == 2 else ([], [])
    sources = sources or _naming(table, "source", "src", "from", f"source{s}", f"from{s}")
    targets = targets or _naming(table, "target", "dst", "to", f"target{t}", f"to{t}")
    for found in (sources, targets):
        found.sort(key=lambda i: "id" not in table.header[i].replace(s, "").replace(t, ""))  # film_id before film
    if sources and targets and sources[0] != targets[0]:
        return [sources[0], targets[0]]
    every = range(len(table.header))
    ends = [i for i in every if not COUNTER.fullmatch(table.header[i]) or len(every) == 2][:2]
    misplaced = len(ends) < 2 or (sources and ends[0] not in sources) or (targets and ends[1] not in targets)
    if misplaced or (ends[1] < every[-1] and len(table.lines) > 2 and _counts_rows(table, ends[0])):
        names = f"{s} and {t}" if s != t else "source and target"
        raise table.header_fault(f"which columns hold the ids? Name them {names}")
    return ends


def _id_column(table: Table, t: str, used: Collection[str]) -> tuple[int, list[int]]:
    """A node file's id column, and its other columns. `used` are the ids that the relations have."""
    header = table.header
    own = [i for i in _naming(table, t) if header[i] == t or header[i][-1] not in "12xy"]  # point_x is a feature
    named = sorted(own, key=lambda i: "id" not in header[i].replace(t, ""))
    named += [i for i, name in enumerate(header) if name in ("id", "_id", "node_id")]
    # Row numbers lead the table, or count its rows. R reads its own back as X.
    counters = list(takewhile(lambda i: COUNTER.fullmatch(header[i]), range(len(header))))
    counters += [
        i for i, name in enumerate(header) if (COUNTER.fullmatch(name) or name == "x") and _counts_rows(table, i)
    ]
    rest = [i for i in range(len(header)) if i not in named + counters]
    first = [i for i in rest[:1] if not counters or len(set(table.cells(i))) == len(table.lines)]
    hits = {i: sum(node in used for node in set(table.ids(i))) for i in named + first + counters}
    # A named column stands unless it misses the relations. A counter fits small numbers by chance, so it comes last.
    tried = named if any(hits[i] for i in named) else list(hits)
    column = next(i for i in tried if 2 * hits[i] >= max(hits[j] for j in tried))
    column = named[0] if named and column in counters else column
    return column, [i for i in rest + [i for i in own if "id" not in header[i].replace(t, "")] if i != column]


def _features(table: Table, columns: list[int], wanted: Sequence[str] | None, notes: list[str]) -> dict[str, Any]:
    """Each column of numbers, and a column `name=value` for each category. A saved run names the `wanted` ones."""
    features, skipped = {}, []
    for i in columns:
        name = table.header[i]
        values = [
            f.removeprefix(f"{name}=") for f in wanted or () if f.startswith(f"{name}=") and f not in table.header
        ]
        if wanted is not None and name not in wanted and not values:
            continue
        if not values and (numbers := table.numbers(i)) is not None:
            if wanted or not np.isnan(numbers).all():
                features[name] = numbers
            continue
        cells = table.cells(i)
        kinds = {cell: k for k, cell in enumerate(dict.fromkeys(cells))}
        parts = [[normalize("NFKC", part).lower().rstrip(".") for part in table.parts(cell)] for cell in kinds]
        if wanted is None and len(values := sorted(set().union(*parts))) > min(CATEGORIES, len(cells) / 3):
            skipped.append(name)
            continue
        kind = np.array([kinds[cell] for cell in cells])
        features |= {f"{name}={value}": np.array([value in p for p in parts], float)[kind] for value in values}
    for name in sorted(set(wanted or ()) - features.keys()):
        raise table.header_fault(f"the run was trained on {name!r}, which is missing")
    if categories := sorted({name.partition("=")[0] for name in features.keys() - table.header if wanted is None}):
        notes.append(f"{table.file.name}: read these columns as categories: {', '.join(categories)}")
    if skipped:
        notes.append(f"{table.file.name}: skipped the columns of text with many values: {', '.join(skipped)}")
    return features


def _labels(table: Table, i: int, notes: list[str]) -> list[list[str]]:
    labels, spelling = list(map(table.parts, table.cells(i))), dict[str, str]()
    for label in dict.fromkeys(label for node in labels for label in node):
        if (other := spelling.setdefault(label.lower(), label)) != label:
            raise table.fault(i, label, f"and {other!r} differ only in letter case")
    for marker in sorted(MISSING.intersection(table.cells(i)) - {""}):
        notes.append(f"{table.file.name}: the label {marker!r} is read as unknown; rename it if it is a class")
    return labels


def _split(table: Table, i: int) -> dict[str, torch.Tensor]:
    for cell in (cell for cell in table.cells(i) if cell not in MISSING and cell.lower() not in SPLITS):
        raise table.fault(i, cell, "is not train, val, test or empty")
    parts = np.array([SPLITS.get(cell.lower(), "") for cell in table.cells(i)])
    return {part: torch.from_numpy(np.flatnonzero(parts == part)) for part in ("train", "val", "test")}


def _tables(files: dict[str, File], notes: list[str]) -> tuple[dict[Any, Table], dict[str, Table]]:
    """The relations' tables and the types'. Nothing that is named like one may go unread."""
    stems: dict[str, File] = {}
    for name, file in files.items():
        if name.endswith((".csv", ".tsv")) and stems.setdefault(normalize("NFC", name[:-4]), file) is not file:
            raise InputError(f"{file}: this table is there twice; remove one")
    relations = {tuple(stem.split("__")): file for stem, file in stems.items() if "__" in stem}
    for relation, file in relations.items():
        if len(relation) != 3 or not all(relation) or "," in "".join(relation):
            raise InputError(f"{file}: a relation's file is named source__relation__target.csv, without commas")
    types = sorted({t for relation in relations for t in relation[::2]})
    for stem in sorted(stem for stem in stems if "__" not in stem and stem not in types):
        raise InputError(f"{stems[stem]}: no relation has the node type {stem!r}. The types are {', '.join(types)}")
    for name, file in files.items():
        stem, _, suffix = name.partition(".")
        like_table = re.match(r"[^_].*__.+__", stem) or {stem, stem.removesuffix("s")} & set(types)
        if like_table and not {stem, name[:-4]} & stems.keys() and not NO_TABLE.fullmatch(suffix):
            raise InputError(f"{file} is named like a table of this dataset, but is no .csv file; save it as one")
    return {r: Table(file, notes) for r, file in relations.items()}, {
        t: Table(stems[t], notes) for t in types if t in stems
    }


def _listed(table: Table, column: int, used: Collection[str]) -> dict[str, int]:
    """A node file's ids, each with its line."""
    listed: dict[str, int] = {}
    for node, line in zip(_checked_ids(table, column), table.lines, strict=True):
        if listed.setdefault(node, line) != line:
            raise InputError(f"{table.file}, line {line}: id {node!r} is already on line {listed[node]}")
    if re.fullmatch(r"(grand )?totals?:?", node.lower()) and node not in used:
        raise InputError(f"{table.file}, line {line}: {node!r} looks like a row of totals; remove it")
    if (title := canonical(table.titles[column])) in used and title not in listed:
        raise table.header_fault(f"the header is missing: {title!r} is an id")
    return listed


def _roles(table: Table, columns: list[int], with_empty: bool) -> dict[str, int]:
    """These columns by their names."""
    roles: dict[str, int] = {}
    for i in columns:
        if (with_empty or table.columns[i].strip("\0")) and roles.setdefault(table.header[i], i) != i or "" in roles:
            raise table.header_fault(f"column {i + 1} needs a name of its own")
    return roles


def _end(table: Table, i: int, t: str, index: dict[str, int], listed: int, whole: bool) -> torch.Tensor:
    """One end of a relation, as node numbers. The node file lists the first few, and is `whole` if it has features."""
    numbers, title = np.array([index[node] for node in table.ids(i)]), canonical(table.titles[i])
    like_an_id = index.get(title, listed) < listed or _shape(title) == _shape(canonical(table.cells(i)[0]))
    if like_an_id and i not in _naming(table, t, "source", "target", "from", "to"):
        raise table.header_fault(f"the header is missing: {title!r} is an id")
    found = np.count_nonzero((distinct := np.unique(numbers)) < listed)
    if listed and 2 * found < len(distinct) and (whole or 2 * found < listed):  # labels alone may cover few nodes
        cause = f"is one of {len(distinct) - found:,} ids, of {len(distinct):,}, that {t}.csv does not list"
        advice = "are the ids spelt alike, and the columns in order?"
        raise table.fault(i, list(index)[distinct[-1]], f"{cause}; {advice}")
    return torch.from_numpy(numbers)


def read_csv(files: dict[str, File], label: str = "", like: Mapping[str, list[str]] | None = None) -> HeteroGraph:
    """`label` names the target column, as `genre` or `film:genre`. `like` has the columns that a run was trained on."""
    relations, tables = _tables(files, notes := list[str]())
    ids: dict[str, dict[str, Any]] = {t: {} for t in sorted({t for r in relations for t in r[::2]})}
    ends = {r: list(zip(_edge_columns(table, r[0], r[2]), r[::2], strict=True)) for r, table in relations.items()}
    for r, table in relations.items():
        for i, t in ends[r]:
            ids[t] |= dict.fromkeys(_checked_ids(table, i))
        if rest := [h for i, h in enumerate(table.header) if i not in dict(ends[r]) and not COUNTER.fullmatch(h)]:
            notes.append(f"{table.file.name}: skipped the columns beside the two ids: {', '.join(rest)}")

    fields: dict[str, Any] = {"x_dict": {}, "edge_index_dict": {}, "columns": {}, "names": {}, "files": {}}
    for t, table in tables.items():
        column, others = _id_column(table, t, ids[t])
        ids[t], roles = _listed(table, column, ids[t]) | ids[t], _roles(table, others, like is not None)
        if extra := len(ids[t]) - len(table.lines):
            notes.append(f"{table.file.name}: {extra:,} more ids appear only in edges, such as {list(ids[t])[-1]!r}")
        target, split = roles.pop(label.lower().removeprefix(f"{t}:") or "label", None), roles.pop("split", None)
        if "name" in roles:
            fields["names"][t] = table.cells(roles.pop("name")) + [""] * extra
        if features := _features(table, list(roles.values()), None if like is None else like.get(t, []), notes):
            fields["columns"][t] = sorted(features)
            x = np.stack([features.pop(name) for name in fields["columns"][t]]).T
            fields["x_dict"][t] = np.pad(x, ((0, extra), (0, 0)), constant_values=np.nan)
        if target is not None and like is None:
            if "target" in fields:
                raise table.header_fault(f"{fields['target']} has labels too; choose with --label TYPE:COLUMN")
            fields |= encode_labels(_labels(table, target, notes) + [[]] * extra)
            fields |= {"target": t, "split": {} if split is None else _split(table, split)}
            fields["files"][t] = f"{table.file}, line {table.header_line}, column {table.titles[target]!r}"
    if label and "target" not in fields and like is None:
        have = "; ".join(f"{table.file.name} has {', '.join(table.header)}" for table in tables.values())
        raise InputError(f"--label: no node file has values in a column {label!r}. {have}")

    index = {t: {node: i for i, node in enumerate(ids[t])} for t in ids}
    listed = {t: len(tables[t].lines) if t in tables else 0 for t in ids}
    for r, table in relations.items():
        if all(canonical(table.titles[i]) in index[t] and table.header[i] != t for i, t in ends[r]):
            raise table.header_fault("the header is missing: this row holds two ids")
        sources, targets = (_end(table, i, t, index[t], listed[t], t in fields["x_dict"]) for i, t in ends[r])
        keys = (sources << 32 | targets).unique()
        fields["edge_index_dict"][r], fields["files"][r] = torch.stack([keys >> 32, keys & 0xFFFFFFFF]), str(table.file)
    for t in ids:
        folded = {node.lower(): node for node in ids[t]}
        for a, b in [(node, folded[node.lower()]) for node in ids[t] if folded[node.lower()] != node][:1]:
            notes.append(f"type {t}: ids such as {a!r} and {b!r} look alike, but are different nodes")
    sizes = {t: len(ids[t]) for t in ids}
    return HeteroGraph(num_nodes=sizes, ids={t: list(ids[t]) for t in ids}, notes=notes, **fields)
