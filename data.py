"""The graph that every reader returns, its splits, the toy graph, and the two benchmarks' file layouts.

This file stands alone: `split_nodes(read_graph("IMDB.zip"), seed=0)` gives all that a model needs.
"""

import fnmatch
import json
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

Relation = tuple[str, str, str]
File = Path | zipfile.Path
NO_NODES, NO_EDGES = torch.zeros(0, dtype=torch.long), torch.zeros(2, 0, dtype=torch.long)
FROM_PYG = "pass HeteroGraph(x_dict, edge_index_dict, target, y); a HeteroData has the first two as attributes"


class InputError(ValueError):
    """A fault in what the user gave. The commands print it and exit with status 2."""


@dataclass
class HeteroGraph:
    """A typed graph. The first two fields take PyTorch Geometric's dictionaries as they are."""

    x_dict: dict[str, Any]  # (N_t, width) tensors or scipy matrices, for types that have features
    edge_index_dict: dict[Relation, Tensor] = field(default_factory=dict)  # (2, E), numbered within each type
    target: str = ""  # the type that has labels
    y: Tensor = NO_NODES  # (N,) class numbers, −1 if unknown; or (N, C) of 0/1, all 0 if unknown
    split: dict[str, Tensor] = field(default_factory=dict)  # "train", "val", "test": indices or masks
    num_nodes: dict[str, int] = field(default_factory=dict)  # worked out where missing
    classes: list[str] = field(default_factory=list)
    ids: dict[str, list[str]] = field(default_factory=dict)  # default: "0", "1", …
    names: dict[str, list[str]] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)  # of features from a table, NaN where empty
    link: Relation | None = None  # the relation that `held_out` belongs to
    held_out: Tensor = NO_EDGES  # (2, E): true links that are not in the graph
    test_pairs: Tensor = NO_EDGES  # (3, P): head, tail and 0/1 label, if the dataset fixes them
    notes: list[str] = field(default_factory=list)  # what the user should know about the files
    first: Tensor = NO_NODES  # (N,): of several labels, the one that the file lists first
    files: dict[Relation | str, str] = field(default_factory=dict)  # where relations and labels were read, for messages

    def __post_init__(self) -> None:
        if not (isinstance(self.x_dict, dict) and isinstance(self.edge_index_dict, dict) and self.edge_index_dict):
            raise InputError(f"a graph needs at least one relation: {FROM_PYG}")
        self.x_dict = {t: _features(t, x, gaps=t in self.columns) for t, x in self.x_dict.items()}
        self.edge_index_dict = {r: _edges(r, edges) for r, edges in self.edge_index_dict.items()}
        self.y = _tensor(self.y, "y must hold class numbers; give their names as `classes` (see pandas.factorize)")
        self.y = self.y[:, 0] if self.y.shape[1:] == (1,) else self.y
        self._count_nodes()
        if self.target or len(self.y):
            self._check_labels()

    def _count_nodes(self) -> None:
        rows = [(t, x.shape[0]) for t, x in self.x_dict.items()] + [(self.target, len(self.y))] * bool(self.target)
        fixed = dict(self.num_nodes)
        for t, n in rows + [(t, len(text)) for t, text in [*self.ids.items(), *self.names.items()]]:
            if fixed.setdefault(t, n) != n:
                raise InputError(f"type {t!r} has {fixed[t]} nodes, but {n} rows of features, labels, ids or names")
        self.num_nodes = dict(fixed)
        for relation, edges in self.edge_index_dict.items():
            for t, index in zip(relation[::2], edges, strict=True):
                needed = int(index.max()) + 1 if len(index) else 0
                if needed > fixed.get(t, needed):
                    raise InputError(f"{relation}: node {needed - 1} is out of range for the {fixed[t]} of type {t!r}")
                self.num_nodes[t] = max(needed, self.num_nodes.get(t, 0))
        if sum(self.num_nodes.values()) >= 2**31:
            raise InputError("a graph must have fewer than 2³¹ nodes, numbered from 0 within each type")

    def _check_labels(self) -> None:
        y = self.y.double()
        allowed = (y == y.round()) & (y >= -1) & (y < 2**16) if y.dim() == 1 else (y == 0) | (y == 1)
        if not self.target or y.dim() > 2 or not allowed.all():
            raise InputError("labels need `target`, and `y` as class numbers (−1 if unknown) or rows of 0 and 1")
        self.y = y.long()
        count = y.shape[1] if y.dim() == 2 else int(y.max()) + 1 if len(y) else 0
        self.classes = [str(c) for c in (self.classes if len(self.classes) else range(count))]
        if len(self.classes) < count or (y.dim() == 2 and len(self.classes) > count):
            raise InputError(f"`classes` has {len(self.classes)} names, but y has {count} classes: pass one for each")
        advice = f"`split` maps train, val and test to indices or masks of the {len(y)} nodes of type {self.target!r}"
        self.split = {part: _tensor(nodes, advice) for part, nodes in self.split.items()}
        for part, nodes in self.split.items():
            is_mask = nodes.dtype == torch.bool or (nodes.shape == (len(y),) and bool((nodes <= 1).all()))
            fits = nodes.shape == (len(y),) if is_mask else nodes.dim() == 1 and nodes.eq(nodes.long()).all()
            if part not in ("train", "val", "test") or not fits or ((nodes < 0) | (nodes.long() >= len(y))).any():
                raise InputError(advice)
            self.split[part] = nodes.nonzero()[:, 0] if is_mask else nodes.long()
        if torch.cat([NO_NODES, *self.split.values()]).bincount().gt(1).any():
            raise InputError("a node is listed twice in `split`")

    @property
    def labelled(self) -> Tensor:
        return self.y >= 0 if self.y.dim() == 1 else self.y.any(1)

    @property
    def first_label(self) -> Tensor:
        """One class for each node, for stratifying and clustering."""
        return self.y if self.y.dim() == 1 else self.first if len(self.first) else self.y.argmax(1)

    def label_rows(self, nodes: Tensor) -> Tensor:
        """These nodes' labels as rows of 0 and 1: (nodes, C)."""
        y = self.y[nodes]
        return (y if y.dim() == 2 else y[:, None] == torch.arange(len(self.classes))).float()

    def node_ids(self, t: str) -> list[str]:
        return list(map(str, self.ids.get(t, range(self.num_nodes[t]))))


def _tensor(x: Any, advice: str) -> Tensor:
    try:
        if hasattr(x, "columns"):  # a DataFrame, whose columns may differ in kind
            x = np.array(x, float)
        return x.detach().cpu().to_dense() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
    except (TypeError, ValueError):
        raise InputError(advice) from None


def _features(t: str, x: Any, gaps: bool) -> Tensor | sp.csr_array:
    advice = f"the features of type {t!r} must be numbers of the shape (nodes, width); see pandas.get_dummies for text"
    if isinstance(x, Tensor) and x.layout != torch.strided:
        x = x.detach().cpu().to_sparse_coo().coalesce()
        x = sp.csr_array((x.values().numpy(), tuple(x.indices().numpy())), x.shape)
    if sp.issparse(x):
        x = sp.csr_array(x, dtype=np.float32 if x.dtype == np.float32 else float)
    elif (x := _tensor(x, advice)).dtype != torch.float32:
        x = x.double()  # single precision would merge large numbers, such as times
    if len(x.shape) != 2 or not x.shape[1]:
        raise InputError(advice)
    if not gaps and not np.isfinite(x.data if sp.issparse(x) else x.numpy()).all():
        raise InputError(f"the features of type {t!r} hold NaN or infinity: fill those cells, say with the mean")
    return x


def _edges(relation: Relation, edges: Any) -> Tensor:
    advice = f"{relation}: edges must be (source type, name, target type) → a tensor of the shape (2, E)"
    if hasattr(edges, "columns") or sp.issparse(edges) or getattr(edges, "layout", torch.strided) != torch.strided:
        raise InputError(f"{advice}, such as numpy.stack(A.nonzero()) of a matrix, or table.to_numpy().T")
    edges = _tensor(edges, advice)
    if (
        not isinstance(relation, tuple)
        or [isinstance(x, str) for x in relation] != [True] * 3
        or edges.shape[:-1] != (2,)
    ):
        raise InputError(advice)
    if edges.numel() and (edges.is_floating_point() or edges.dtype == torch.bool or edges.long().min() < 0):
        raise InputError(f"{relation}: nodes must be whole numbers from 0")
    return edges.long()


def split_nodes(graph: HeteroGraph, seed: int) -> HeteroGraph:
    """Complete the graph's split, class by class: 60/20/20 if it has none, else 20% of train validates."""
    if not graph.labelled.any():
        raise InputError("the dataset has no labels: name their column with --label, or predict a relation with --link")
    split = {part: nodes[graph.labelled[nodes]] for part, nodes in graph.split.items()}
    rng = np.random.default_rng(seed)

    def move(share: float, part: str) -> None:
        nodes = rng.permutation(split["train"].numpy())
        label = graph.first_label.numpy()[nodes]
        nodes, label = nodes[np.argsort(label, kind="stable")], np.sort(label)
        # Take evenly along the sorted nodes, but leave each class its first one to train on.
        taken = np.diff(np.floor(np.arange(len(nodes) + 1) * share + 0.5)) > 0
        taken &= np.diff(label, prepend=-1) == 0
        split[part] = torch.from_numpy(np.sort(nodes[taken]))
        split["train"] = torch.from_numpy(np.sort(nodes[~taken]))

    if not len(split.get("train", ())):
        listed = torch.cat([NO_NODES, *split.values()])
        split["train"] = graph.labelled.index_fill(0, listed, False).nonzero()[:, 0]
        if not len(listed):
            move(0.2, "test")
            move(0.25, "val")
    if not len(split.get("val", ())):
        move(0.2, "val")
    if not len(split["train"]) or len(graph.y[split["train"]].unique(dim=0)) < 2:
        raise InputError("the training labels have one class only; classification needs at least two")
    if not len(split["val"]):
        raise InputError(f"{int(graph.labelled.sum())} labelled nodes are too few to train and validate")
    # Only the training labels say whether a node may have several.
    several = graph.label_rows(split["train"]).sum(1).gt(1).any()
    y = graph.y if several else torch.where(graph.labelled, graph.first_label, -1)
    return replace(graph, y=y, split={part: split.get(part, NO_NODES) for part in ("train", "val", "test")})


def toy_graph(seed: int = 0) -> HeteroGraph:
    """Authors, papers, terms and venues in three fields, built so that each part of HAGNN matters.

    An author's features barely tell its field, but a mean over authors with the same terms does. They are four
    steps away, and only the number of paths sets them apart. A second, independent clue is in the papers' features.
    """
    rng = np.random.default_rng(seed)
    num_nodes = {"author": 300, "paper": 600, "term": 90, "venue": 9}
    area = {t: np.arange(n) % 3 for t, n in num_nodes.items()}

    def edges(source: str, target: str, each: int, loyalty: float) -> Tensor:
        sources = np.arange(num_nodes[source]).repeat(each)
        chosen = np.where(rng.random(len(sources)) < loyalty, sources % 3, rng.integers(3, size=len(sources)))
        targets = 3 * rng.integers(num_nodes[target] // 3, size=len(sources)) + chosen
        return torch.from_numpy(np.unique([sources, targets], axis=1))

    first_authors = torch.stack([torch.arange(600) % 300, torch.arange(600)])
    clue = {"author": 0.5, "paper": 1.3, "term": 0.0, "venue": 0.0}  # a feature for each field, under noise of size 1
    return HeteroGraph(
        x_dict={t: clue[t] * np.eye(3)[area[t]] + rng.normal(size=(n, 3)) for t, n in num_nodes.items()},
        edge_index_dict={
            ("author", "writes", "paper"): torch.cat([first_authors, edges("author", "paper", 1, 0.5)[:, ::2]], 1),
            ("paper", "uses", "term"): edges("paper", "term", 9, 0.34),
            ("paper", "in", "venue"): edges("paper", "venue", 1, 0.0),
        },
        target="author",
        y=torch.from_numpy(area["author"]),
        classes=["databases", "learning", "theory"],
    )


# ---------------------------------------------------------------- Finding a dataset's files

Layouts = Mapping[str, Callable[[dict[str, File]], HeteroGraph]]  # a reader for each pattern of file names


def read_graph(path: Path | str, more_layouts: Layouts | None = None) -> HeteroGraph:
    """The dataset in a folder or a zip, in HGB's layout or MSGCN's."""
    path = Path(path)
    layouts = {"node.dat": read_hgb, "link.dat": read_hgb, "*.content": read_cites, "*.cites": read_cites}
    layouts.update(more_layouts or {})
    if path.is_dir():
        inside = [file for file in [*path.glob("*"), *path.glob("*/*")] if file.is_file()]
        return _read_folder(path, {file.relative_to(path).as_posix(): file for file in inside}, layouts)
    with path.open("rb") as file:
        start = file.read(512).lstrip()
        if not start.startswith(b"PK"):
            kind = "an HTML page, not a zip archive; fetch it again" if start[:1] == b"<" else "neither folder nor zip"
            raise InputError(f"{path} is {kind}")
        try:
            archive = zipfile.ZipFile(file)
            listing: dict[str, File] = {n.replace("\\", "/"): zipfile.Path(archive, n) for n in archive.namelist()}
            return _read_folder(path, listing, layouts)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
            raise InputError(f"{path}: the archive is cut off or damaged ({error}); fetch it again") from None


def _read_folder(path: Path, listing: dict[str, File], layouts: Layouts) -> HeteroGraph:
    """Find the one folder that holds a dataset, and hand its reader the files, by their names in lower case."""
    folders: dict[str, dict[str, File]] = defaultdict(dict)
    readers = {}
    for name, file in sorted(listing.items(), key=lambda item: item[0].lower()):
        place = PurePosixPath(name.lower())
        hidden = name.endswith("/") or any(part.startswith((".", "__macosx", "~$")) for part in place.parts)
        if not hidden and folders[str(place.parent)].setdefault(place.name, file) is not file:
            raise InputError(f"{file}: another file has the same name but for letter case")
    for pattern, reader in reversed(list(layouts.items())):
        readers.update({name: reader for name in folders if fnmatch.filter(folders[name], pattern)})
    if not readers:
        raise InputError(f"{path} holds no dataset in a known layout. Expected files named {', '.join(layouts)}")
    if len(readers) > 1 and "." not in readers:
        raise InputError(f"{path} holds several datasets ({', '.join(readers)}); name one of them")
    folder = "." if "." in readers else next(iter(readers))
    return readers[folder](folders[folder])


def read_lines(file: File) -> Iterator[str]:
    try:
        with file.open("r", encoding="utf-8-sig") as text:
            yield from text
    except UnicodeDecodeError:
        lines = file.read_bytes().decode(errors="replace").partition("\ufffd")[0].count("\n")
        raise InputError(f"{file}, line {lines + 1}: the text is not UTF-8; save the file as UTF-8") from None


def _rows(file: File) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\n")) for number, line in enumerate(read_lines(file), 1) if not line.isspace())


def _fail(file: File, row: int, cause: str) -> NoReturn:
    """Raise an error at the file's row-th line that is not empty."""
    raise InputError(f"{file}, line {next(islice(_rows(file), int(row), None))[0]}: {cause}")


def _whole(file: File, line: int, cell: str) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", cell):
        raise InputError(f"{file}, line {line}: expected a whole number, found {cell[:40]!r}")
    return int(cell)


def _integer_columns(file: File, count: int) -> np.ndarray:
    """The first columns of a table of whole numbers: (count, rows)."""
    with suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):  # it warns of an empty file
        return np.loadtxt(read_lines(file), np.int64, usecols=range(count), ndmin=2, comments=None).T
    for line, text in _rows(file):  # again, slowly, to name the line
        if len([_whole(file, line, cell) for cell in text.split()[:count]]) < count:
            raise InputError(f"{file}, line {line}: expected at least {count} columns")
    raise InputError(f"{file} lists no links")


def _find(file: File, ids: np.ndarray, wanted: np.ndarray, one_line: bool = False) -> np.ndarray:
    """Where each of the wanted ids (columns, rows) stands in `ids`."""
    order = np.argsort(ids)
    place = order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
    for row, column in np.argwhere((ids[place] != wanted).T)[:1]:
        _fail(file, column if one_line else row, f"id {wanted[column, row]} is out of range: no node has it")
    return place


def _check_ids(file: File, ids: np.ndarray) -> None:
    if not len(ids):
        raise InputError(f"{file} lists no nodes")
    for row in np.setdiff1d(np.arange(len(ids)), np.unique(ids, return_index=True)[1])[:1]:
        _fail(file, row, f"id {ids[row]} is listed twice")


def _feature_row(file: File, line: int, text: str, earlier: list[Any]) -> tuple[int, np.ndarray, np.ndarray]:
    """The width of a row of comma-separated numbers, and the columns and values of those that are not 0."""
    zero = "0.0," if ",0.0," in text else "0,"
    if "," + 4 * zero in text:  # IMDB's cells are 99% zeros: step over their runs, and convert only the rest
        run = f"(?:{re.escape(16 * zero)})*(?:{re.escape(zero)})*"
        runs, cells = zip(*re.findall(f"({run})([^,]*),", text + ","), strict=True)
        columns = np.cumsum(np.array(list(map(len, runs))) // len(zero) + 1) - 1
    else:
        cells = tuple(text.split(",") if text.strip() else ())
        columns = np.arange(len(cells))
    try:
        values = np.array(cells, float)
    except ValueError:
        raise InputError(f"{file}, line {line}: a feature is not a number") from None
    if not (np.abs(values) < 1e38).all():
        raise InputError(f"{file}, line {line}: a feature is NaN or infinite")
    width = columns[-1] + 1 if cells else 0
    if earlier and earlier[0][0] != width:
        raise InputError(f"{file}, line {line}: {width} features, but earlier nodes of its type have {earlier[0][0]}")
    return width, columns[values != 0].astype(np.int32), values[values != 0].astype(np.float32)


def _feature_matrix(rows: list[Any]) -> sp.csr_array:
    widths, columns, values = zip(*rows, strict=True)
    starts = np.cumsum([0, *map(len, values)])
    return sp.csr_array((np.concatenate(values), np.concatenate(columns), starts), shape=(len(rows), widths[0]))


def encode_labels(labels: Sequence[Sequence[str]]) -> dict[str, Any]:
    """`HeteroGraph`'s fields y, first and classes, from each node's label names."""
    classes = sorted({c for node in labels for c in node}, key=lambda c: (len(c) if c.isdigit() else np.inf, c))
    number = {c: i for i, c in enumerate(classes)}
    y = first = torch.tensor([number[node[0]] if node else -1 for node in labels], dtype=torch.long)
    if any(len(set(node)) > 1 for node in labels):
        nodes, their_classes = torch.tensor([(i, number[c]) for i, node in enumerate(labels) for c in node]).T
        y = torch.zeros(len(labels), len(classes), dtype=torch.long)
        y[nodes, their_classes] = 1
    return {"y": y, "first": first, "classes": classes}


# ---------------------------------------------------------------- MSGCN's layout


def read_cites(files: dict[str, File]) -> HeteroGraph:
    """`x.content` has an id, features and a label on each line; each `.cites` file is a relation."""
    contents, cites = fnmatch.filter(files, "*.content"), fnmatch.filter(files, "*.cites")
    if len(contents) != 1 or not cites:
        raise InputError(f"{files[(contents + cites)[0]].parent}: expected one .content file and some .cites files")
    file, rows, numbers, labels = files[contents[0]], list[Any](), [], []
    for line, text in _rows(file):
        if len(cells := text.split()) < 2:
            raise InputError(f"{file}, line {line}: expected an id, features and a label, separated by spaces")
        rows.append(_feature_row(file, line, ",".join(cells[1:-1]), rows))
        numbers.append(_whole(file, line, cells[0]))
        labels.append([cells[-1]])
    _check_ids(file, ids := np.array(numbers))
    edges = {}
    for name in cites:
        relation = name.removesuffix(".cites").removeprefix(contents[0].removesuffix(".content")).strip("_") or "cites"
        edges["node", relation, "node"] = torch.from_numpy(_find(files[name], ids, _integer_columns(files[name], 2)))
    x_dict = {"node": _feature_matrix(rows)} if rows[0][0] else {}
    graph = HeteroGraph(x_dict, edges, "node", ids={"node": list(map(str, numbers))}, **encode_labels(labels))
    if len(ids) in (1496, 1500) and [name for _, name, _ in edges] == ["meta_1", "meta_2", "meta_3"]:
        # The paper's three sets take the split of the authors' code.
        graph.split = {"train": torch.arange(140), "val": torch.arange(200, 500), "test": torch.arange(500, 1496)}
    return graph


# ---------------------------------------------------------------- HGB's layout


def read_hgb(files: dict[str, File]) -> HeteroGraph:
    for name in {"node.dat", "link.dat"} - files.keys():
        raise InputError(f"{next(iter(files.values())).parent}: {name} is missing")
    type_names, relation_names, class_names = _read_info(files.get("info.dat"))
    file, features, nodes = files["node.dat"], defaultdict[int, list[Any]](list), []
    for line, text in _rows(file):
        if len(cells := text.split("\t", 3)) < 3:
            raise InputError(f"{file}, line {line}: expected an id, a name and a type, separated by tabs")
        nodes.append((_whole(file, line, cells[0]), cells[1].strip(), k := _whole(file, line, cells[2])))
        features[k].append(_feature_row(file, line, "".join(cells[3:]).strip().replace("\t", ","), features[k]))
    ids, kind = (np.array([node[i] for node in nodes], np.int64) for i in (0, 2))
    _check_ids(file, ids)
    types = {k: type_names.get(k, f"type{k}").lower() for k in sorted(features)}
    if len(set(types.values())) < len(types):
        raise InputError(f"{files['info.dat']}: two node types have the same name")
    members, local = {k: np.flatnonzero(kind == k) for k in types}, np.zeros(len(ids), np.int64)
    for index in members.values():
        local[index] = np.arange(len(index))

    def read_links(file: File) -> Iterator[tuple[int, Relation, Tensor]]:
        columns = _integer_columns(file, 3)
        ends = _find(file, ids, columns[:2])
        for r in np.unique(columns[2]).tolist():
            among = np.flatnonzero(columns[2] == r)
            kinds = kind[ends[:, among]]
            for row in among[(kinds != kinds[:, :1]).any(0)][:1]:
                _fail(file, row, f"relation {r} joins other node types here than on its earlier lines")
            name = relation_names.get(r, str(r))
            name += f"-{r}" * (list(relation_names.values()).count(name) > 1)
            yield r, (types[kinds[0, 0]], name, types[kinds[1, 0]]), torch.from_numpy(local[ends[:, among]])

    fields: dict[str, Any] = {"notes": []}
    if "link.dat.test" in files:
        if len(tests := list(read_links(files["link.dat.test"]))) != 1:
            raise InputError(f"{files['link.dat.test']} must hold the links of one relation, not {len(tests)}")
        r, fields["link"], fields["held_out"] = tests[0]
        for name in fnmatch.filter(files, f"*_{r}_label.txt"):
            pairs, labels = _read_pairs(files[name])
            ends = _find(files[name], ids, pairs, one_line=True)
            if [[types[k] for k in np.unique(row)] for row in kind[ends]] != [[t] for t in fields["link"][::2]]:
                raise InputError(f"{files[name]}: some pairs do not join the node types of relation {r}")
            fields["test_pairs"] = torch.from_numpy(np.vstack([local[ends], labels]))
    if "label.dat" in files:
        fields.update(_read_labels(files, ids, kind, local))
        fields["target"] = types[fields["target"]]
        fields["classes"] = [class_names.get(int(c), c) for c in fields["classes"]]
    if "label.dat.test_full" in files:  # never read: its labels are random
        fields["notes"].append("this is HGB's half-test release: scores cover half of the paper's test nodes")
    return HeteroGraph(
        x_dict={t: _feature_matrix(features[k]) for k, t in types.items() if features[k][0][0]},
        edge_index_dict={relation: edges for _, relation, edges in read_links(files["link.dat"])},
        num_nodes={t: len(members[k]) for k, t in types.items()},
        ids={t: list(map(str, ids[members[k]].tolist())) for k, t in types.items()},
        names={t: [nodes[i][1][:80] for i in members[k]] for k, t in types.items()},
        **fields,
    )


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


def _read_labels(files: dict[str, File], ids: np.ndarray, kind: np.ndarray, local: np.ndarray) -> dict[str, Any]:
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
    return {**encoded, "split": split, "target": target}
