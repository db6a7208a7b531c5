"""Reads a user's own graph from a folder of CSV files. docs/your-graph.md describes the layout."""

import re
from collections import defaultdict
from itertools import permutations
from unicodedata import normalize

import numpy as np
import scipy.sparse as sp
import torch

from data import Fields, Files, HeteroGraph, InputError, encode_labels
from hagnn_tools.tables.columns import read_features, read_labels, read_split
from hagnn_tools.tables.ids import COUNTER, checked_ids, edge_columns, end_numbers, id_column, listed_ids
from hagnn_tools.tables.table import Table, canonical

NO_TABLE = re.compile(r"png|jpe?g|svg|pdf|md|html|py|r|ipynb|sh|sql")
COPY = re.compile(r"[ (.]|copy|-\d+$")  # in what a browser or a file manager adds to a name


def _find_tables(files: Files) -> tuple[dict, list[str], Files]:
    """The relations' files, the types, and all tables by name. Nothing that is named like one may go unread."""
    stems: Files = {}
    for name, file in files.items():
        if name.endswith((".csv", ".tsv")) and stems.setdefault(normalize("NFC", name[:-4]), file) is not file:
            raise InputError(f"{file}: this table is there twice; remove one")
    for stem, other in permutations(stems, 2):
        if "__" in other and other in stem and COPY.search(stem.replace(other, "")):
            raise InputError(f"{stems[stem]} looks like a second copy of {stems[other].name}; remove one")
    relations = {tuple(stem.split("__")): file for stem, file in stems.items() if "__" in stem}
    for relation, file in relations.items():
        if len(relation) != 3 or not all(relation) or "," in "".join(relation):
            raise InputError(f"{file}: a relation's file is named source__relation__target.csv, without commas")
    types = sorted({t for relation in relations for t in relation[::2]})
    for stem, file in stems.items():
        if "__" not in stem and stem not in types:
            raise InputError(f"{file}: no relation has the node type {stem!r}. The types are {', '.join(types)}")
    for name, file in files.items():
        stem, _, suffix = name.partition(".")
        like_table = re.match(r"[^_].*__.+__", stem) or {stem, stem.removesuffix("s")} & set(types)
        if like_table and not {stem, name[:-4]} & stems.keys() and not NO_TABLE.fullmatch(suffix):
            raise InputError(f"{file} is named like a table of this dataset, but is no .csv file; save it as one")
    return relations, types, stems


def _roles(table: Table, columns: list[int], with_empty: bool) -> dict[str, int]:
    """These columns by their names."""
    roles: dict[str, int] = {}
    for i in columns:
        if with_empty or table.columns[i].strip("\0"):
            if table.header[i] in ("", *roles):
                table.header_line.fail(f"column {i + 1} needs a name of its own")
            roles[table.header[i]] = i
    return roles


def _read_nodes(table: Table, t: str, fields: Fields, label: str, like: HeteroGraph | None) -> None:
    """Put what a node file holds into the graph's fields. Its ids come before those that only edges have."""
    used = fields["ids"][t]
    column, others = id_column(table, t, used)
    ids = listed_ids(table, column, used) | used
    fields["ids"][t] = ids
    extra = len(ids) - len(table.lines)
    if extra:
        table.note(f"{extra:,} more ids appear only in edges, such as {list(ids)[-1]!r}")
    roles = _roles(table, others, like is not None)
    target = roles.pop(label.lower().removeprefix(f"{t}:") or "label", None)
    split = roles.pop("split", None)
    if "name" in roles:
        fields["names"][t] = table.cells(roles.pop("name")) + [""] * extra

    features = read_features(table, list(roles.values()), like.columns.get(t, []) if like else None)
    if features:
        # The extra nodes have gaps for numbers, and no category. Runs with dense features had gaps for both.
        dense = like and not sp.issparse(like.x_dict[t])
        gaps = sp.csr_array([[np.nan if dense or name in roles else 0.0 for name in features]])
        fields["x_dict"][t] = sp.vstack([sp.hstack(list(features.values())).tocsr(), gaps[np.zeros(extra, int)]])
        fields["columns"][t] = list(features)
    if target is not None and not like:
        if "target" in fields:
            table.header_line.fail(f"{fields['target']} has labels too; choose one as TYPE:COLUMN with `label`")
        fields.update(encode_labels(read_labels(table, target) + [[]] * extra), target=t)
        fields["split"] = {} if split is None else read_split(table, split)
        fields["files"][t] = f"{table.file}, line {table.header_line.number}, column {table.titles[target]!r}"


def read_csv(files: Files, label: str = "", like: HeteroGraph | None = None) -> HeteroGraph:
    """`label` names the target column, as `genre` or `film:genre`. `like` is the graph that a run was trained on."""
    notes: list[str] = []
    of_relations, types, by_name = _find_tables(files)
    relations = {r: Table(file, notes) for r, file in of_relations.items()}
    tables = {t: Table(by_name[t], notes) for t in types if t in by_name}
    ids: dict[str, dict] = {t: {} for t in types}
    fields: Fields = defaultdict(dict, ids=ids, notes=notes, x_dict={})
    ends = {}
    for r, table in relations.items():
        ends[r] = dict(zip(edge_columns(table, r[0], r[2]), r[::2], strict=True))
        for i, t in ends[r].items():
            ids[t] |= dict.fromkeys(checked_ids(table, i))
        rest = [name for i, name in enumerate(table.header) if i not in ends[r] and not COUNTER.fullmatch(name)]
        if rest:
            table.note(f"skipped the columns beside the two ids: {', '.join(rest)}")
        for name in {"label", "split"}.intersection(rest):
            fields["marked"][r] = name

    for t, table in tables.items():
        _read_nodes(table, t, fields, label, like)
    if label and "target" not in fields and not like:
        have = "; ".join(f"{table.file.name} has {', '.join(table.header)}" for table in tables.values())
        raise InputError(f"`label`: no node file has values in a column {label!r}. {have}")

    index = {t: {node: i for i, node in enumerate(ids[t])} for t in ids}
    listed = {t: len(table.lines) for t, table in tables.items()}
    for r, table in relations.items():
        if all(canonical(table.titles[i]) in index[t] and table.header[i] != t for i, t in ends[r].items()):
            table.header_line.fail("the header is missing: this row holds two ids")
        sources, targets = (
            end_numbers(table, i, t, index[t], listed.get(t, 0), t in fields["x_dict"]) for i, t in ends[r].items()
        )
        keys = (sources << 32 | targets).unique()
        fields["edge_index_dict"][r] = torch.stack([keys >> 32, keys & 0xFFFFFFFF])
        fields["files"][r] = str(table.file)
    for t in ids:
        folded = {node.lower(): node for node in ids[t]}
        twin = next((node for node in ids[t] if folded[node.lower()] != node), None)
        if twin:
            notes.append(f"type {t}: ids such as {twin!r} and {folded[twin.lower()]!r} look alike, but are two nodes")
    fields.update(num_nodes={t: len(ids[t]) for t in ids}, ids={t: list(ids[t]) for t in ids})
    return HeteroGraph(**fields)
