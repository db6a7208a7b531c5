"""Reads a user's own graph from CSV files. docs/your-graph.md describes the layout."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from data import File, HeteroGraph, InputError, encode_labels, read_lines

SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
EXCHANGED = "the two columns seem exchanged: they must be in the order of the types in the file's name"
COMMA_NUMBER = re.compile(r"[-+]?\d+([,.]\d+)*,\d+(\.\d+)?([eE][-+]?\d+)?")


def _rows(file: File, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number."""
    reader = csv.reader(
        map(partial(normalize, "NFC"), read_lines(file)), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: a quote is misplaced or left open ({error})") from None


def read_table(file: File, notes: list[str]) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and the rows under it with their line numbers, each as wide as the header."""
    start = [re.sub(r'"[^"]*"', "", line) for line in islice(filter(str.strip, read_lines(file)), 20)]
    # The separator is the one on most lines. Commas lose a tie, since they also stand in numbers.
    separator = max("\t;,|", key=lambda c: (n := sum(c in line for line in start), n == 0 and c == ","))
    rows = _rows(file, separator)
    top = list(islice(rows, 6))
    # A title fills only the first cell of a row, above a wider table.
    titles = next((i for i, (_, cells) in enumerate(top) if any(cells[1:])), 0)
    if titles:
        notes.append(f"{file.name}: the header is taken from line {top[titles][0]}, under a title")
    header_line, header = top[titles] if top else (0, [])
    # Columns that start out empty, without a name, are spacers.
    used = [i for i in range(len(header)) if any(any(cells[i : i + 1]) for _, cells in top[titles:])]
    width = len(header)

    def body() -> Iterator[tuple[int, list[str]]]:
        for line, cells in chain(top[titles + 1 :], rows):
            if len(cells) != width or len(used) != width:
                kept = [cells[i] for i in used if i < len(cells)]
                if len(kept) < len(used) or sum(map(bool, kept)) < sum(map(bool, cells)):
                    cause = f"{len(cells)} cells, but the header on line {header_line} names {len(used)} columns"
                    raise InputError(f"{file}, line {line}: {cause}")
                cells = kept
            if cells != names:  # files that were joined repeat the header
                yield line, cells

    return (names := [header[i] for i in used]), body()


def _numbers(file: File, column: str, lines: Sequence[int], cells: Sequence[str]) -> np.ndarray | None:
    """A column's numbers, with NaN in empty cells, or None if it is all text."""

    def fail(i: int, cause: str) -> InputError:
        return InputError(f"{file}, line {lines[i]}, column {column!r}: {cells[i][:40]!r} {cause}")

    with suppress(ValueError):  # the usual case, quickly
        if "_" not in "".join(cells) and (np.abs(values := np.array(list(map(float, cells)))) < 1e100).all():
            return values
    commas = [i for i, cell in enumerate(cells) if "," in cell and COMMA_NUMBER.fullmatch(cell)]
    if commas and (
        all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cells[i]) for i in commas)
        or any("." in cell or cell.count(",") > 1 for cell in cells)
    ):
        raise fail(commas[0], "may have a decimal comma or a thousands separator; write numbers as 1234.5")
    values, text = np.full(len(cells), np.nan), []
    for i, cell in enumerate(cells):
        try:
            values[i] = float(cell.replace(",", ".").replace("_", "?") or "nan")  # Python would read 1_0 as 10
        except ValueError:
            text.append(i)
    if text and not np.isfinite(values).any():
        return None
    if text:
        if len(text) > np.isfinite(values).sum():
            raise fail(
                int(np.isfinite(values).argmax()), "is a number in a column of text; remove the column or the number"
            )
        raise fail(text[0], "is text in a column of numbers; leave the cell empty if it is unknown")
    for i in np.flatnonzero(~(np.abs(values) < 1e100)).tolist():
        if cells[i]:
            raise fail(i, "is not a finite number below 1e100; leave the cell empty if it is unknown")
    return None if np.isnan(values).all() else values


def _labels(file: File, lines: Sequence[int], cells: Sequence[str]) -> list[list[str]]:
    labels, spelling = [[c for c in map(str.strip, cell.split("|")) if c] for cell in cells], dict[str, str]()
    for line, node in zip(lines, labels, strict=True):
        for label in node:
            if (other := spelling.setdefault(label.lower(), label)) != label:
                raise InputError(f"{file}, line {line}: labels {label!r} and {other!r} differ only in letter case")
    return labels


def _split(file: File, lines: Sequence[int], cells: Sequence[str]) -> dict[str, torch.Tensor]:
    for line, cell in zip(lines, cells, strict=True):
        if cell and cell.lower() not in SPLITS:
            raise InputError(f"{file}, line {line}, column 'split': {cell!r} is not train, val, test or empty")
    parts = np.array([SPLITS.get(cell.lower(), "") for cell in cells])
    return {part: torch.from_numpy(np.flatnonzero(parts == part)) for part in ("train", "val", "test")}


def _read_nodes(file: File, notes: list[str]) -> dict[str, Any]:
    """A node file's ids with their lines, and whichever of label, split, name and features it has."""
    header, body = read_table(file, notes)
    rows, names, line_of = list(body), [name.lower() for name in header], dict[str, int]()
    if "id" in names[1:] or names[:1] in (["label"], ["split"]):
        raise InputError(f"{file}: the first column must hold the ids, but it is {header[0]!r}")
    for line, cells in rows:
        if not cells[0]:
            raise InputError(f"{file}, line {line}: the id is empty")
        if line_of.setdefault(cells[0], line) != line:
            raise InputError(f"{file}, line {line}: id {cells[0]!r} is already on line {line_of[cells[0]]}")
    lines, columns = list(line_of.values()), list(zip(*(cells for _, cells in rows), strict=True))
    table: dict[str, Any] = {"ids": line_of, "features": {}, "header": header}
    skipped = []
    for i, (name, column) in enumerate(zip(names[1:], columns[1:], strict=False), 1):
        if not any(column):
            skipped += [name] * bool(name)
        elif not name or name in names[1:i]:
            raise InputError(f"{file}: column {i + 1} needs a name of its own in the header")
        elif name in ("label", "split"):
            table[name] = (_labels if name == "label" else _split)(file, lines, column)
        elif name == "name":
            table[name] = list(column)
        elif (values := _numbers(file, header[i], lines, column)) is not None:
            table["features"][name] = values
        else:
            skipped.append(name)
    if skipped:
        notes.append(f"{file.name}: skipped the columns without numbers: {', '.join(skipped)}")
    return table


def _read_edges(file: File, sources: dict[str, int], targets: dict[str, int], notes: list[str]) -> torch.Tensor:
    """A relation's edges, each once. Ids that are new are added to `sources` and `targets`."""
    header, body = read_table(file, notes)
    if header and (len(header) < 2 or not header[0]):
        raise InputError(f"{file}: the first two columns must be the source and target ids, each under a name")
    named = [re.sub(r"[ _]?id$", "", name.lower()) for name in header[:2]]
    if named != named[::-1] == file.name.lower().removesuffix(".csv").split("__")[::2]:
        raise InputError(f"{file}: {EXCHANGED}")
    ends: list[int] = []
    for line, cells in body:
        if not (cells[0] and cells[1]):
            raise InputError(f"{file}, line {line}: an id is empty")
        ends.append(sources.setdefault(cells[0], len(sources)) << 32 | targets.setdefault(cells[1], len(targets)))
    if header and header[0] in sources and header[1] in targets:
        raise InputError(
            f"{file}: the header is missing: {header[0]!r} and {header[1]!r} in the first row are node ids"
        )
    if any(header[2:]):
        notes.append(f"{file.name}: skipped the columns after the two ids: {', '.join(filter(None, header[2:]))}")
    keys = torch.tensor(ends, dtype=torch.long).unique()
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF])


def _check_ends(file: File, edges: torch.Tensor, ids: list[list[str]], listed: list[dict[str, int]]) -> None:
    """Refuse a relation whose two columns are the other way round from its file's name."""
    for own, other in ((0, 1), (1, 0)):
        here, there = (
            [ids[end][i] in listed[own] for i in edges[end, :: edges.shape[1] // 1000 + 1].tolist()]
            for end in (own, other)
        )
        if there and all(there) and not any(here):
            raise InputError(f"{file}: {EXCHANGED}")


def read_csv(files: dict[str, File]) -> HeteroGraph:
    stems = {name.removesuffix(".csv"): file for name, file in files.items() if name.endswith(".csv")}
    relations: dict[Any, File] = {tuple(stem.split("__")): file for stem, file in stems.items() if "__" in stem}
    for relation, file in relations.items():
        if len(relation) != 3 or not all(relation) or "," in "".join(relation):
            raise InputError(f"{file}: a relation's file is named source__relation__target.csv, without commas")
    types, notes = sorted({t for relation in relations for t in relation[::2]}), list[str]()
    for stem, file in stems.items():
        if "__" not in stem and stem not in types:
            raise InputError(f"{file}: no relation has the node type {stem!r}. The types are {', '.join(types)}")
    tables = {t: _read_nodes(stems[t], notes) for t in types if t in stems}
    listed: dict[str, Any] = {t: tables[t]["ids"] if t in tables else {} for t in types}
    index = {t: {node: i for i, node in enumerate(listed[t])} for t in types}
    edges = {r: _read_edges(file, index[r[0]], index[r[2]], notes) for r, file in relations.items()}
    ids = {t: list(index[t]) for t in types}
    for r, file in relations.items():
        _check_ends(file, edges[r], [ids[r[0]], ids[r[2]]], [listed[r[0]], listed[r[2]]])
    for t in types:
        folded = {normalize("NFKC", node).lower(): node for node in ids[t]}
        if len(folded) < len(ids[t]):
            a, b = next((node, twin) for node in ids[t] if (twin := folded[normalize("NFKC", node).lower()]) != node)
            notes.append(f"type {t}: ids such as {a!r} and {b!r} look alike, but are different nodes")

    fields: dict[str, Any] = {"x_dict": {}, "columns": {}, "names": {}}
    for t, table in tables.items():
        if extra := len(index[t]) - len(listed[t]):  # nodes that appear only in edges
            if table["header"] and table["header"][0] in index[t]:
                raise InputError(
                    f"{stems[t]}: the header is missing: {table['header'][0]!r} in the first row is a node id"
                )
            notes.append(
                f"{stems[t].name}: {extra:,} more ids appear only in edges, such as {next(reversed(index[t]))!r}"
            )
        last = next(reversed(listed[t]), "")
        if re.fullmatch(r"(grand )?totals?:?", last.lower()) and table["features"]:
            ends = (e[side] for r, e in edges.items() for side in (0, 1) if r[2 * side] == t)
            if not any((end == index[t][last]).any() for end in ends):
                raise InputError(f"{stems[t]}, line {listed[t][last]}: {last!r} looks like a row of totals; remove it")
        if table["features"]:
            fields["columns"][t] = sorted(table["features"])
            x = np.column_stack([table["features"][name] for name in fields["columns"][t]])
            fields["x_dict"][t] = np.pad(x, ((0, extra), (0, 0)), constant_values=np.nan)
        if "name" in table:
            fields["names"][t] = table["name"] + [""] * extra
        if "label" in table:
            if "target" in fields:
                raise InputError(f"{stems[t]} and {stems[fields['target']]} both have labels; keep one `label` column")
            fields |= encode_labels(table["label"] + [[]] * extra) | {"target": t, "split": table.get("split", {})}
    return HeteroGraph(
        edge_index_dict=edges,
        num_nodes={t: len(ids[t]) for t in types},
        ids=ids,
        notes=notes,
        files={r: str(f) for r, f in relations.items()},
        **fields,
    )
