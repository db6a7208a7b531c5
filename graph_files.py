"""Reads a dataset from a folder or a zip: HGB's layout, MSGCN's, or CSV files (graph_csv.py)."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp
import torch

from data import HeteroGraph, InputError, atomic
from graph_csv import File, encode_labels, read_csv, read_lines

CACHE_VERSION = 1  # raise it whenever a reader's result changes
LAYOUTS = "node.dat and link.dat, a .content file with .cites files, or CSV files named like author__writes__paper.csv"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hagnn"


def read_graph(path: Path, cache: bool = True) -> HeteroGraph:
    """The dataset at `path`. Benchmark layouts are parsed once and then come from the cache."""
    try:
        with ExitStack() as stack:
            if path.is_dir():
                inside = [f for pattern in ("*", "*/*") for f in path.glob(pattern) if f.is_file()]
                files = _dataset_files(path, {f.relative_to(path).as_posix(): f for f in inside})
                stamp: list[Any] = [
                    (name, (s := os.stat(str(f))).st_size, s.st_mtime_ns, s.st_ctime_ns) for name, f in files.items()
                ]
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                files = _dataset_files(path, {name: zipfile.Path(archive, name) for name in archive.namelist()})
                stamp = [(entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist()]
            if (reader := _reader(files)) is read_csv or not cache:
                return reader(files)
            return _cached(path, repr((CACHE_VERSION, stamp)), reader, files)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
        if path.is_dir():
            raise
        with path.open("rb") as file:
            start = file.read(512).lstrip()
        if start.startswith(b"PK"):
            raise InputError(f"{path}: the archive is cut off or damaged ({error}); fetch it again") from None
        if start.startswith(b"<"):
            raise InputError(f"{path} is an HTML page, not a zip archive; fetch it again") from None
        raise InputError(f"{path} is neither a folder nor a zip archive") from None


def _reader(names: Iterable[str]) -> Any:
    """The function that reads a folder with these files, if there is one."""
    patterns = {read_hgb: r"(node|link)\.dat", read_cites: r".*\.(content|cites)", read_csv: r".*__.*\.csv"}
    return next((read for read, pattern in patterns.items() if any(re.fullmatch(pattern, n) for n in names)), None)


def _dataset_files(path: Path, listing: dict[str, File]) -> dict[str, File]:
    """The files of the one folder that holds a dataset, by their names in lower case."""
    folders: dict[str, dict[str, File]] = defaultdict(dict)
    for name, file in sorted(listing.items(), key=lambda item: item[0].lower()):
        place = PurePosixPath(name)
        if not name.endswith("/") and not any(part.startswith((".", "__MACOSX", "~$")) for part in place.parts):
            if place.name.lower() in (folder := folders[str(place.parent)]):
                raise InputError(f"{file}: another file has the same name but for letter case")
            folder[place.name.lower()] = file
    found = [name for name, files in folders.items() if _reader(files)]
    if not found:
        raise InputError(f"{path} holds no dataset in a known layout. Expected {LAYOUTS}")
    if len(found) > 1 and "." not in found:
        raise InputError(f"{path} holds several datasets ({', '.join(found)}); name one of them")
    return folders["." if "." in found else found[0]]


def _cached(path: Path, stamp: str, reader: Any, files: dict[str, File]) -> HeteroGraph:
    entry = cache_folder() / "parsed" / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]}.pt"
    with suppress(OSError, RuntimeError, ValueError, LookupError, EOFError, pickle.PickleError):  # parse again
        saved = torch.load(entry, weights_only=True)
        if saved["stamp"] == stamp:
            return HeteroGraph.unpack(saved["graph"])
    graph = reader(files)
    with suppress(OSError, RuntimeError):  # a cache that cannot be written only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic(entry) as file:
            torch.save({"stamp": stamp, "graph": graph.pack()}, file)
    return graph


# ---------------------------------------------------------------- Lines of numbers


def _rows(file: File) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\r\n")) for number, line in enumerate(read_lines(file), 1) if not line.isspace())


def _fail(file: File, row: int, cause: str) -> NoReturn:
    """Raise an error at the file's row-th line that is not empty."""
    raise InputError(f"{file}, line {next(islice(_rows(file), int(row), None))[0]}: {cause}")


def _whole(file: File, line: int, cell: str) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", cell):
        raise InputError(f"{file}, line {line}: expected a whole number, found {cell[:40]!r}")
    return int(cell)


def _integer_columns(file: File, count: int) -> np.ndarray:
    """The first columns of a table of whole numbers: (count, rows)."""
    with suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an empty file is an empty relation
        return np.loadtxt(read_lines(file), np.int64, usecols=range(count), ndmin=2, comments=None).T
    for line, text in _rows(file):  # again, slowly, to name the line
        if len([_whole(file, line, cell) for cell in text.split()[:count]]) < count:
            raise InputError(f"{file}, line {line}: expected at least {count} columns")
    raise InputError(f"{file}: expected {count} columns of whole numbers")


def _find(file: File, ids: np.ndarray, wanted: np.ndarray, one_line: bool = False) -> np.ndarray:
    """Where each of the wanted ids (columns, rows) stands in `ids`."""
    order = np.argsort(ids)
    place = order[np.searchsorted(ids, wanted, sorter=order).clip(max=len(ids) - 1)]
    for row, column in np.argwhere((ids[place] != wanted).T)[:1]:
        _fail(file, column if one_line else row, f"id {wanted[column, row]} is out of range: no node has it")
    return place


def _check_ids(file: File, ids: np.ndarray) -> None:
    if not len(ids):
        raise InputError(f"{file} lists no nodes")
    for row in np.setdiff1d(np.arange(len(ids)), np.unique(ids, return_index=True)[1])[:1]:
        _fail(file, row, f"id {ids[row]} is listed twice")


class _FeatureRows:
    """Collects one type's features, without their zeros: IMDB's are 99% zero."""

    def __init__(self) -> None:
        self.width, self.columns, self.values = -1, list[np.ndarray](), list[np.ndarray]()

    def add(self, file: File, line: int, text: str, separator: str | None) -> None:
        try:
            row = (
                np.loadtxt([text], np.float32, delimiter=separator, comments=None, ndmin=1)
                if text.strip()
                else np.zeros(0)
            )
        except ValueError:
            raise InputError(f"{file}, line {line}: a feature is not a number") from None
        if self.width not in (-1, len(row)):
            raise InputError(
                f"{file}, line {line}: {len(row)} features, but earlier nodes of its type have {self.width}"
            )
        if not np.isfinite(row).all():
            raise InputError(f"{file}, line {line}: a feature is NaN or infinite")
        self.width = len(row)
        self.columns.append(np.flatnonzero(row).astype(np.int32))
        self.values.append(row[self.columns[-1]])

    def matrix(self) -> sp.csr_array:
        starts = np.cumsum([0, *map(len, self.values)])
        parts = np.concatenate(self.values), np.concatenate(self.columns), starts
        return sp.csr_array(parts, shape=(len(self.values), self.width))


# ---------------------------------------------------------------- MSGCN's layout


def read_cites(files: dict[str, File]) -> HeteroGraph:
    """`x.content` has an id, features and a label on each line; each `.cites` file is a relation."""
    contents, cites = ([n for n in files if n.endswith(suffix)] for suffix in (".content", ".cites"))
    if len(contents) != 1 or not cites:
        raise InputError(
            f"{next(iter(files.values())).parent}: expected one .content file and at least one .cites file"
        )
    file, features, numbers, labels = files[contents[0]], _FeatureRows(), [], []
    for line, text in _rows(file):
        if len(cells := text.split()) < 2:
            raise InputError(f"{file}, line {line}: expected an id, features and a label, separated by spaces")
        features.add(file, line, " ".join(cells[1:-1]), None)
        numbers.append(_whole(file, line, cells[0]))
        labels.append([cells[-1]])
    _check_ids(file, ids := np.array(numbers))
    edges = {}
    for name in cites:
        relation = name.removesuffix(".cites").removeprefix(contents[0].removesuffix(".content")).strip("_") or "cites"
        edges["node", relation, "node"] = torch.from_numpy(_find(files[name], ids, _integer_columns(files[name], 2)))
    x_dict = {"node": features.matrix()} if features.width else {}
    return HeteroGraph(x_dict, edges, "node", ids={"node": list(map(str, numbers))}, **encode_labels(labels))


# ---------------------------------------------------------------- HGB's layout


def read_hgb(files: dict[str, File]) -> HeteroGraph:
    for name in ("node.dat", "link.dat"):
        if name not in files:
            raise InputError(f"{next(iter(files.values())).parent}: {name} is missing")
    type_names, relation_names, class_names = _read_info(files.get("info.dat"))
    file, features, rows = files["node.dat"], defaultdict[int, _FeatureRows](_FeatureRows), []
    for line, text in _rows(file):
        if len(cells := text.split("\t")) < 3:
            raise InputError(f"{file}, line {line}: expected an id, a name and a type, separated by tabs")
        rows.append((_whole(file, line, cells[0]), cells[1].strip(), _whole(file, line, cells[2])))
        features[rows[-1][2]].add(file, line, ",".join(filter(None, cells[3:])), ",")
    ids, kind = (np.array([row[i] for row in rows], np.int64) for i in (0, 2))
    _check_ids(file, ids)
    types = {k: type_names.get(k, f"type{k}").lower() for k in sorted(features)}
    if len(set(types.values())) < len(types):
        raise InputError(f"{files['info.dat']}: two node types have the same name")
    members, local = {k: np.flatnonzero(kind == k) for k in types}, np.zeros(len(ids), np.int64)
    for index in members.values():
        local[index] = np.arange(len(index))

    def read_links(file: File) -> dict[tuple[int, tuple[str, str, str]], torch.Tensor]:
        columns = _integer_columns(file, 3)
        ends, links = _find(file, ids, columns[:2]), {}
        for r in np.unique(columns[2]).tolist():
            among = np.flatnonzero(columns[2] == r)
            kinds = kind[ends[:, among]]
            for row in among[(kinds != kinds[:, :1]).any(0)][:1]:
                _fail(file, row, f"relation {r} joins other node types here than on its earlier lines")
            name = relation_names.get(r, str(r))
            name += f"-{r}" * (list(relation_names.values()).count(name) > 1)
            links[r, (types[kinds[0, 0]], name, types[kinds[1, 0]])] = torch.from_numpy(local[ends[:, among]])
        return links

    fields: dict[str, Any] = {"notes": []}
    if "link.dat.test" in files:
        if len(tests := read_links(files["link.dat.test"])) != 1:
            raise InputError(f"{files['link.dat.test']} must hold the links of one relation, not {len(tests)}")
        (((r, fields["link"]), fields["held_out"]),) = tests.items()
        for name in filter(re.compile(rf".*_{r}_label\.txt").fullmatch, files):
            pairs, labels = _read_pairs(files[name])
            ends = _find(files[name], ids, pairs, one_line=True)
            if [[types[k] for k in np.unique(row)] for row in kind[ends]] != [[t] for t in fields["link"][::2]]:
                raise InputError(f"{files[name]}: some pairs do not join the node types of relation {r}")
            fields["test_pairs"] = torch.from_numpy(np.r_[local[ends], labels[None]])
    if "label.dat" in files:
        fields |= _read_labels(files, ids, kind, local, class_names)
        fields["target"] = types[fields["target"]]
    if not (links := read_links(files["link.dat"])):
        raise InputError(f"{files['link.dat']} lists no links")
    graph = HeteroGraph(
        x_dict={t: features[k].matrix() for k, t in types.items() if features[k].width},
        edge_index_dict={relation: edges for (_, relation), edges in links.items()},
        num_nodes={t: len(members[k]) for k, t in types.items()},
        ids={t: list(map(str, ids[members[k]])) for k, t in types.items()},
        names={t: [rows[i][1][:80] for i in members[k]] for k, t in types.items()},
        **fields,
    )
    if "label.dat.test_full" in files:  # never read: its labels are random
        graph.notes.append("this is HGB's half-test release: scores cover half of the test nodes that the paper's do")
    return _without_scrambled_labels(graph) if len(graph.split.get("test", ())) else graph


def _read_info(file: File | None) -> list[dict[int, str]]:
    """The names of node types, relations and classes. The file's counts are often wrong, and unused."""
    text = "".join(read_lines(file)) if file else ""
    if not text.lstrip().startswith("{"):
        parts = re.split(r"(node|link|label)\.dat", text)
        sections = dict(zip(parts[1::2], parts[2::2], strict=True))
        rows = {"node": r"(\d+)", "link": r"(\d+)[ \t]+\d+[ \t]+\d+", "label": r"\d+[ \t]+(\d+)"}
        found = (re.findall(rf"^[ \t]*{row}[ \t]+(\S.*?)\s*$", sections.get(k, ""), re.M) for k, row in rows.items())
        return [{int(number): name for number, name in pairs} for pairs in found]
    try:
        info = json.loads(text)
        nodes, links, labels = (info.get(f"{k}.dat", {}) for k in ("node", "link", "label"))
        links = {r: link["meaning"] for r, link in links.get("link type", links).items()}
        tables: Any = nodes.get("node type", nodes), links, next(iter(labels.get("node type", {}).values()), {})
        return [{int(k): str(name) for k, name in table.items() if k.isdigit()} for table in tables]
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not in HGB's form ({error}); mend it or remove it") from None


def _read_pairs(file: File) -> tuple[np.ndarray, np.ndarray]:
    rows = [[_whole(file, line, cell) for cell in text.split()] for line, text in _rows(file)]
    if len(rows) == 2:
        raise InputError(f"{file} has no labels (a third row), so it cannot be scored. Without it, negatives are drawn")
    if len(rows) != 3 or len(set(map(len, rows))) != 1 or set(rows[2]) != {0, 1}:
        raise InputError(f"{file}: expected three rows of one length: heads, tails, and labels 0 and 1")
    return np.array(rows[:2]), np.array(rows[2])


def _read_labels(
    files: dict[str, File], ids: np.ndarray, kind: np.ndarray, local: np.ndarray, class_names: dict[int, str]
) -> dict[str, Any]:
    labels: dict[int, list[str]] = {}
    split, target = {}, None
    for part, name in (("train", "label.dat"), ("test", "label.dat.test")):
        if (file := files.get(name)) is None:
            continue
        rows = [(line, text.rstrip().split("\t")) for line, text in _rows(file)]
        nodes = _find(file, ids, np.array([[_whole(file, line, cells[0]) for line, cells in rows]], np.int64))[0]
        for node, (line, cells) in zip(nodes, rows, strict=True):
            target = kind[node] if target is None else target
            if len(cells) not in (3, 4):
                raise InputError(f"{file}, line {line}: expected an id, a name, a type and labels, separated by tabs")
            if kind[node] != target or local[node] in labels:
                raise InputError(f"{file}, line {line}: node {ids[node]} is labelled twice, or is of a second type")
            labels[local[node]] = [str(_whole(file, line, c)) for cell in cells[3:] for c in cell.split(",")]
        split[part] = torch.from_numpy(local[nodes])
    if not len(split["train"]):
        raise InputError(f"{files['label.dat']} lists no labels")
    encoded = encode_labels([labels.get(i, []) for i in range(np.count_nonzero(kind == target))])
    return encoded | {
        "classes": [class_names.get(int(c), c) for c in encoded["classes"]],
        "split": split,
        "target": target,
    }


def _without_scrambled_labels(graph: HeteroGraph) -> HeteroGraph:
    """One release of HGB has random test labels. They show by ignoring the graph, as no real ones do.

    Half of the training labels are spread along the edges. If what arrives agrees clearly with the
    other half, but hardly with the test labels, the test labels are dropped.
    """
    start = dict(zip(graph.num_nodes, np.cumsum([0, *graph.num_nodes.values()]), strict=False))
    ends = np.hstack([e.numpy() + [[start[s]], [start[t]]] for (s, _, t), e in graph.edge_index_dict.items()])
    A = sp.csr_array((np.ones(2 * ends.shape[1]), np.hstack([ends, ends[::-1]])), (sum(graph.num_nodes.values()),) * 2)
    y = graph.label_rows(torch.arange(len(graph.y))).double().numpy()
    train, test = graph.split["train"].numpy(), graph.split["test"].numpy()
    spread, arrived = np.zeros((A.shape[0], y.shape[1])), np.zeros_like(y)
    spread[start[graph.target] + train[::2]] = y[train[::2]] - y[train[::2]].mean(0)
    for _ in range(4):
        spread = A @ spread / A.sum(1).clip(min=1)[:, None]
        arrived += spread[start[graph.target] :][: len(y)]
    arrived /= np.linalg.norm(arrived, axis=1, keepdims=True).clip(min=1e-30)
    if min(len(train), len(test)) < 100:  # too few to tell
        return graph
    real, given = ((arrived[nodes] * (y[nodes] - y[nodes].mean(0))).sum(1) for nodes in (train[1::2], test))
    if real.mean() <= 5 * real.std() / len(real) ** 0.5 or given.mean() > real.mean() / 4:
        return graph
    note = (
        "label.dat.test looks scrambled, as in one of HGB's releases: no test score is given. Fetch the current release"
    )
    y_kept = graph.y.index_fill(0, graph.split["test"], -1 if graph.y.dim() == 1 else 0)
    return replace(graph, y=y_kept, notes=[*graph.notes, note])
