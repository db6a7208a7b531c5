"""A typed graph, its split, a toy graph, and the two benchmarks' file layouts. The checks come last.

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
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

Relation = tuple[str, str, str]  # source type, name, target type
File = Path | zipfile.Path
Files = dict[str, File]  # a dataset's, by their names in lower case
Fields = dict[str, Any]  # some of `HeteroGraph`'s, by name
NO_NODES = torch.zeros(0, dtype=torch.long)
NO_EDGES = NO_NODES.view(2, 0)
PARTS = ("train", "val", "test")


@dataclass
class HeteroGraph:
    """A typed graph. The first two fields take PyTorch Geometric's dictionaries as they are."""

    x_dict: dict[str, Tensor | sp.csr_array]  # (N_t, width), for the types that have features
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
    files: dict[Relation | str, str] = field(default_factory=dict)  # where relations and labels were read
    marked: dict[Relation, str] = field(default_factory=dict)  # a relation's column `label` or `split`, if it has one

    def __post_init__(self) -> None:
        _check_graph(self)

    def __repr__(self) -> str:
        lines = [f"{sum(self.num_nodes.values()):,} nodes, {self.num_edges:,} edges"]
        for t, n in self.num_nodes.items():
            width = self.x_dict[t].shape[1] if t in self.x_dict else 0
            lines.append(f"type {t}: {n:,} nodes, {width:,} features")
        for relation, edges in self.edge_index_dict.items():
            lines.append(f"relation {'__'.join(relation)}: {edges.shape[1]:,} edges")
        return "\n".join(lines)

    @property
    def num_edges(self) -> int:
        return sum(edges.shape[1] for edges in self.edge_index_dict.values())

    @property
    def one_label(self) -> bool:
        """Whether no node can have several."""
        return self.y.dim() == 1

    @property
    def labelled(self) -> Tensor:
        return self.y >= 0 if self.one_label else self.y.any(1)

    @property
    def first_label(self) -> Tensor:
        """One class for each node, for stratifying and clustering."""
        if self.one_label:
            return self.y
        return self.first if len(self.first) else self.y.argmax(1)

    def label_rows(self, nodes: Tensor | slice = slice(None)) -> Tensor:
        """These nodes' labels as rows of 0 and 1: (nodes, C)."""
        y = self.y[nodes]
        return (y[:, None] == torch.arange(len(self.classes)) if self.one_label else y).float()

    def node_ids(self, t: str) -> list[str]:
        return list(map(str, self.ids.get(t, range(self.num_nodes[t]))))

    def numbers(self, t: str) -> Tensor:
        """The numbers that a model gives type t's nodes: it counts on from type to type."""
        sizes = list(self.num_nodes.values())
        before = sizes[: list(self.num_nodes).index(t)]
        return sum(before) + torch.arange(self.num_nodes[t])

    def between(self, s: str, t: str, relation: str | None = None) -> sp.csr_array:
        """True where this relation, or any, joins a node of type s and one of type t, either way round."""
        edges = [NO_EDGES]
        for (source, name, target), index in self.edge_index_dict.items():
            if relation in (None, name):
                if (source, target) == (s, t):
                    edges.append(index)
                if (target, source) == (s, t):
                    edges.append(index.flip(0))
        v, u = torch.cat(edges, 1).int().numpy()
        return sp.csr_array((np.ones(len(v), bool), (v, u)), (self.num_nodes[s], self.num_nodes[t]))

    def undirected(self) -> sp.csr_array:
        """`between` for all nodes at once, in the order of their `numbers`."""
        return sp.block_array([[self.between(s, t) for t in self.num_nodes] for s in self.num_nodes], format="csr")

    def select(self, t: str, keep: Tensor) -> Self:
        """The graph with only these nodes of type t, in this order. A repeated one has its edges the last time."""
        number = torch.full((self.num_nodes[t],), -1).scatter_reduce(0, keep, torch.arange(len(keep)), "amax")
        edge_index_dict = {}
        for relation, (sources, targets) in self.edge_index_dict.items():
            if relation[0] == t:
                sources = number[sources]
            if relation[2] == t:
                targets = number[targets]
            edge_index_dict[relation] = torch.stack([sources, targets])[:, (sources >= 0) & (targets >= 0)]

        def pick(texts: dict[str, list[str]]) -> dict[str, list[str]]:
            return {s: [text[i] for i in keep.tolist()] if s == t else text for s, text in texts.items()}

        changes: Fields = {
            "x_dict": {s: x[keep.numpy()] if s == t else x for s, x in self.x_dict.items()},
            "num_nodes": self.num_nodes | {t: len(keep)},
            "ids": pick(self.ids | {t: self.node_ids(t)}),
            "names": pick(self.names),
        }
        if t == self.target:
            split = {part: number[nodes][number[nodes] >= 0] for part, nodes in self.split.items()}
            changes.update(y=self.y[keep], first=self.first_label[keep], split=split)
        return replace(self, edge_index_dict=edge_index_dict, **changes)


class InputError(ValueError):
    """A fault in what the user gave. The commands print it and exit with status 2."""


# ---------------------------------------------------------------- The split


def set_aside(nodes: Tensor, label: Tensor, share: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The nodes that stay, and a random share of each class."""
    label = label[nodes]
    taken = torch.zeros(len(nodes), dtype=torch.bool)
    for c in label.unique():
        members = rng.permutation(np.flatnonzero(label == c))
        # What is due for all classes so far, so that many small ones are not each rounded to nothing.
        due = round(share * int((label <= c).sum())) - int(taken.sum())
        taken[members[1:][:due]] = True  # each class keeps one node to train on
    return nodes[~taken], nodes[taken]


def split_nodes(graph: HeteroGraph, seed: int) -> HeteroGraph:
    """Complete the graph's split: 60/20/20 if it has none, else 20% of train validates."""
    if not graph.labelled.any():
        raise InputError("the dataset has no labels: name their column with `label`, or predict a relation with `link`")
    rng = np.random.default_rng(seed)
    given = [graph.split.get(part, NO_NODES) for part in PARTS]
    train, val, test = (nodes[graph.labelled[nodes]] for nodes in given)
    if not len(train):
        listed = torch.cat([val, test])
        train = graph.labelled.index_fill(0, listed, False).nonzero()[:, 0]
        if not len(listed):
            train, test = set_aside(train, graph.first_label, 0.2, rng)
            train, val = set_aside(train, graph.first_label, 0.25, rng)
    if not len(val):
        train, val = set_aside(train, graph.first_label, 0.2, rng)

    if not len(train) or len(graph.y[train].unique(dim=0)) < 2:
        raise InputError("the training labels have one class only; classification needs at least two")
    if not len(val):
        raise InputError(f"{int(graph.labelled.sum())} labelled nodes are too few to train and validate")
    # Only the training labels say whether a node may have several.
    several = graph.label_rows(train).sum(1).gt(1).any()
    y = graph.y if several else torch.where(graph.labelled, graph.first_label, -1)
    return replace(graph, y=y, split={"train": train, "val": val, "test": test})


# ---------------------------------------------------------------- The toy graph


def toy_graph(seed: int = 0) -> HeteroGraph:
    """300 authors in three fields, built so that every part of HAGNN matters.

    An author's features hint at theory, and their mean over a lab of five is clear. A lab's members are four steps
    apart, and use the same terms: δ̃ finds them. Only an author's four papers tell databases from learning. Three
    of them are surveys, which mislead, but have a feature that says so: α can pass over those.
    """
    rng = np.random.default_rng(seed)
    field = np.arange(300) // 5 % 3
    papers = np.arange(1200)
    author = papers // 4
    survey = papers % 4 > 0
    topic = np.where(survey | (field[author] == 2), rng.choice([-1, 1], 1200), 2 * field[author] - 1)
    terms = rng.random((60, 45)).argsort(1)[:, :4]  # four for each lab

    x_dict = {
        "author": rng.normal(1.6 * (field == 2))[:, None],
        "paper": np.column_stack([rng.normal(topic * (2 + survey)), survey]),
        "term": rng.normal(size=(45, 1)),
        "venue": rng.normal(size=(9, 1)),
    }
    edges: dict = {
        ("author", "writes", "paper"): [author, papers],
        ("paper", "uses", "term"): [papers.repeat(4), terms[author // 5].ravel()],
        ("paper", "in", "venue"): [papers, rng.integers(9, size=1200)],
    }
    return HeteroGraph(x_dict, edges, "author", torch.tensor(field), classes=["databases", "learning", "theory"])


# ---------------------------------------------------------------- Finding a dataset's files

Layouts = Mapping[str, Callable[[Files], HeteroGraph]]  # a reader for each pattern of file names


def read_graph(path: Path | str, more_layouts: Layouts | None = None) -> HeteroGraph:
    """The dataset in a folder or a zip, in HGB's layout or MSGCN's."""
    path = Path(path)
    layouts = {"node.dat": read_hgb, "link.dat": read_hgb, "*.content": read_cites, "*.cites": read_cites}
    layouts.update(more_layouts or {})
    if path.is_dir():
        inside = [file for file in [*path.glob("*"), *path.glob("*/*")] if file.is_file()]
        return _read_folder(path, {file.relative_to(path).as_posix(): file for file in inside}, layouts)
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise InputError(f"{path} is neither a folder nor a zip archive. A download may have given an HTML page")
        try:
            archive = zipfile.ZipFile(file)
            listing: Files = {name.replace("\\", "/"): zipfile.Path(archive, name) for name in archive.namelist()}
            return _read_folder(path, listing, layouts)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
            raise InputError(f"{path}: the archive is cut off or damaged ({error}); fetch it again") from None


def _read_folder(path: Path, listing: Files, layouts: Layouts) -> HeteroGraph:
    """Find the one folder that holds a dataset, and hand its files to their reader."""
    folders: dict[str, Files] = defaultdict(dict)
    for name in sorted(listing, key=str.lower):
        if re.search(r"(^|/)(\.[^/]|__macosx|~\$)|/$", name.lower()):  # hidden files, and folders
            continue
        place = PurePosixPath(name.lower())
        files = folders[str(place.parent)]
        if place.name in files:
            raise InputError(f"{listing[name]}: another file has the same name but for letter case")
        files[place.name] = listing[name]
    readers: dict[str, Callable] = {}
    for pattern, reader in layouts.items():
        for folder, files in folders.items():
            if fnmatch.filter(files, pattern):
                readers.setdefault(folder, reader)
    if not readers:
        raise InputError(f"{path} holds no dataset in a known layout. Expected files named {', '.join(layouts)}")
    folder = "." if "." in readers else min(readers)
    if len(readers) > 1 and folder != ".":
        raise InputError(f"{path} holds several datasets ({', '.join(readers)}); name one of them")
    return readers[folder](folders[folder])


# ---------------------------------------------------------------- MSGCN's layout


def read_cites(files: Files) -> HeteroGraph:
    """`x.content` has an id, features and a label on each line; each `.cites` file is a relation."""
    contents, cites = fnmatch.filter(files, "*.content"), fnmatch.filter(files, "*.cites")
    if len(contents) != 1 or not cites:
        raise InputError(f"{files[(contents + cites)[0]].parent}: expected one .content file and some .cites files")
    ids, labels = [], []
    features = FeatureRows()
    for line, text in _lines(files[contents[0]]):
        cells = text.split()
        if len(cells) < 2:
            line.fail("expected an id, features and a label, separated by spaces")
        ids.append(line.whole(cells[0]))
        features.add(line, ",".join(cells[1:-1]))
        labels.append([cells[-1]])
    _check_ids(files[contents[0]], ids)

    edges = {}
    for name in cites:
        relation = name.removesuffix(".cites").removeprefix(contents[0].removesuffix(".content")).strip("_")
        ends = _find(files[name], ids, _integer_table(files[name], 2))
        edges["node", relation or "cites", "node"] = torch.from_numpy(ends.T.copy())
    x_dict = {"node": features.matrix()} if features.width else {}
    graph = HeteroGraph(x_dict, edges, "node", ids={"node": list(map(str, ids))}, **encode_labels(labels))
    if len(ids) in (1496, 1500) and [name for _, name, _ in edges] == ["meta_1", "meta_2", "meta_3"]:
        # The paper's three sets take the split of the authors' code.
        graph.split = {"train": torch.arange(140), "val": torch.arange(200, 500), "test": torch.arange(500, 1496)}
    return graph


def encode_labels(labels: Sequence[Sequence[str]]) -> Fields:
    """The fields y, first and classes, from each node's label names."""
    classes = sorted({c for node in labels for c in node}, key=lambda c: (len(c) if c.isdigit() else np.inf, c))
    number = {c: i for i, c in enumerate(classes)}
    first = torch.tensor([number[node[0]] if node else -1 for node in labels], dtype=torch.long)
    y = first
    if any(len(set(node)) > 1 for node in labels):
        nodes, their_classes = torch.tensor([(i, number[c]) for i, node in enumerate(labels) for c in node]).T
        y = torch.zeros(len(labels), len(classes), dtype=torch.long)
        y[nodes, their_classes] = 1
    return {"y": y, "first": first, "classes": classes}


# ---------------------------------------------------------------- HGB's layout


class NodeIndex(NamedTuple):
    """For each line of node.dat: the node's id, its type, and its number within that type."""

    ids: list[int]
    types: np.ndarray
    numbers: np.ndarray


def read_hgb(files: Files) -> HeteroGraph:
    missing = {"node.dat", "link.dat"} - files.keys()
    if missing:
        raise InputError(f"{next(iter(files.values())).parent}: {missing.pop()} is missing")
    type_names, relation_names, class_names = _read_info(files.get("info.dat"))
    index, fields = _read_nodes(files["node.dat"], type_names)
    links = _read_links(files["link.dat"], index, relation_names)
    fields["edge_index_dict"] = dict(links.values())
    if "label.dat" in files:
        fields |= _read_labels(files, index)
        fields["classes"] = [class_names.get(int(c), c) for c in fields["classes"]]
    graph = HeteroGraph(**fields)
    if "label.dat.test_full" in files:  # never read: its labels are random
        graph.notes.append("this is HGB's half-test release: scores cover half of the paper's test nodes")
    if "link.dat.test" in files:
        tests = _read_links(files["link.dat.test"], index, relation_names)
        if len(tests) != 1:
            raise InputError(f"{files['link.dat.test']} must hold the links of one relation, not {len(tests)}")
        r = min(tests)
        graph.link, graph.held_out = tests[r]
        for name in fnmatch.filter(files, f"*_{r}_label.txt"):
            graph.test_pairs = _read_pairs(files[name], index, graph.link, graph.notes)
    return graph


def _read_nodes(file: File, type_names: dict[int, str]) -> tuple[NodeIndex, Fields]:
    """Each line has an id, a name, a type and perhaps features."""
    ids, kinds = [], []
    names = defaultdict(list)
    features: dict[int, FeatureRows] = defaultdict(FeatureRows)
    for line, text in _lines(file):
        cells = text.split("\t", 3)
        if len(cells) < 3:
            line.fail("expected an id, a name and a type, separated by tabs")
        kind = line.whole(cells[2])
        ids.append(line.whole(cells[0]))
        kinds.append(kind)
        names[kind].append(cells[1].strip()[:80])
        features[kind].add(line, "".join(cells[3:]).strip().replace("\t", ","))
    _check_ids(file, ids)

    name_of = {kind: type_names.get(kind, f"type{kind}").lower() for kind in sorted(names)}
    index = NodeIndex(ids, np.array([name_of[kind] for kind in kinds]), np.zeros(len(ids), np.int64))
    fields: Fields = defaultdict(dict, x_dict={})
    for kind, t in name_of.items():
        members = np.flatnonzero(index.types == t)
        if len(members) != len(names[kind]):
            raise InputError(f"{file.parent}: two node types in info.dat have the name {t!r}")
        index.numbers[members] = np.arange(len(members))
        fields["num_nodes"][t] = len(members)
        fields["ids"][t] = [str(ids[i]) for i in members]
        fields["names"][t] = names[kind]
        if features[kind].width:
            fields["x_dict"][t] = features[kind].matrix()
    return index, fields


def _read_links(file: File, index: NodeIndex, names: dict[int, str]) -> dict[int, tuple[Relation, Tensor]]:
    """Each line has a source, a target and a relation's number."""
    table = _integer_table(file, 3)
    ends = _find(file, index.ids, table[:, :2])
    links = {}
    for r in np.unique(table[:, 2]).tolist():
        rows = np.flatnonzero(table[:, 2] == r)
        types = index.types[ends[rows]]  # (rows, 2)
        odd = rows[(types != types[0]).any(1)]
        if len(odd):
            _line(file, odd[0]).fail(f"relation {r} joins other node types here than on its earlier lines")
        name = names.get(r, str(r))
        if list(names.values()).count(name) > 1:
            name += f"-{r}"
        source, target = types[0].tolist()
        links[r] = (source, name, target), torch.from_numpy(index.numbers[ends[rows]].T.copy())
    return links


def _read_labels(files: Files, index: NodeIndex) -> Fields:
    """Each line has an id, a name, a type and labels such as 2,0."""
    labels: dict = {}  # for each line of node.dat
    split, target = {}, ""
    for part, name in (("train", "label.dat"), ("test", "label.dat.test")):
        if name not in files:
            continue
        rows = [(line, text.rstrip().split("\t")) for line, text in _lines(files[name])]
        wanted = np.array([line.whole(cells[0]) for line, cells in rows], np.int64)
        nodes = _find(files[name], index.ids, wanted[:, None])[:, 0]
        for node, (line, cells) in zip(nodes, rows, strict=True):
            target = target or str(index.types[node])
            if len(cells) not in (3, 4):
                line.fail("expected an id, a name, a type and labels, separated by tabs")
            if index.types[node] != target or node in labels:
                line.fail(f"node {index.ids[node]} is labelled twice, or is of a second type")
            labels[node] = [str(line.whole(c)) for cell in cells[3:] for c in cell.split(",")]
        split[part] = torch.from_numpy(index.numbers[nodes])
    if not len(split["train"]):
        raise InputError(f"{files['label.dat']} lists no labels")
    encoded = encode_labels([labels.get(node, []) for node in np.flatnonzero(index.types == target)])
    return {**encoded, "split": split, "target": target}


def _read_pairs(file: File, index: NodeIndex, relation: Relation, notes: list[str]) -> Tensor:
    """The test pairs' three lines: heads, tails and labels."""
    rows = [[line.whole(cell) for cell in text.split()] for line, text in _lines(file)]
    if len(rows) == 2:
        notes.append(f"{file.name} has no labels (a third row), so the test links get non-links that are drawn here")
        return NO_EDGES
    if len(rows) != 3 or len(set(map(len, rows))) != 1 or set(rows[2]) != {0, 1}:
        raise InputError(f"{file}: expected three rows of one length: heads, tails, and labels 0 and 1")
    ends = _find(file, index.ids, np.array(rows[:2]))
    if np.any(relation[::2] != index.types[ends].T):
        raise InputError(f"{file}: some pairs do not join the node types of link.dat.test")
    return torch.from_numpy(np.vstack([index.numbers[ends], rows[2]]))


def _read_info(file: File | None) -> list[dict[int, str]]:
    """The names of node types, relations and classes, from JSON or plain text. The file's counts are often wrong."""
    text = "".join(read_text(file)) if file else ""
    if not text.lstrip().startswith("{"):
        parts = re.split(r"(node|link|label)\.dat", text)
        sections = dict(zip(parts[1::2], parts[2::2], strict=True))
        numbers = {"node": r"(\d+)", "link": r"(\d+)[ \t]+\d+[ \t]+\d+", "label": r"\d+[ \t]+(\d+)"}  # before a name
        found = (re.findall(rf"^[ \t]*{row}[ \t]+(\S.*?)\s*$", sections.get(k, ""), re.M) for k, row in numbers.items())
        return [{int(number): name for number, name in pairs} for pairs in found]
    try:
        info = defaultdict(dict, json.loads(text))
        nodes = info["node.dat"].get("node type", info["node.dat"])
        links = {r: link["meaning"] for r, link in info["link.dat"].get("link type", info["link.dat"]).items()}
        labels: dict = next(iter(info["label.dat"].get("node type", {}).values()), {})
        return [{int(k): str(name) for k, name in table.items() if k.isdigit()} for table in (nodes, links, labels)]
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not in HGB's form ({error}); mend it or remove it") from None


# ---------------------------------------------------------------- Lines and numbers


class Line(NamedTuple):
    """A place in a file, for messages."""

    file: File
    number: int

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self.file}, line {self.number}: {cause}") from None

    def whole(self, cell: str) -> int:
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", cell):
            self.fail(f"expected a whole number, found {cell[:40]!r}")
        return int(cell)


def read_text(file: File) -> Iterator[str]:
    try:
        with file.open("r", encoding="utf-8-sig") as text:
            yield from text
    except UnicodeDecodeError:
        before = file.read_bytes().decode(errors="replace").partition("\ufffd")[0]
        Line(file, before.count("\n") + 1).fail("the text is not UTF-8; save the file as UTF-8")


def _lines(file: File) -> Iterator[tuple[Line, str]]:
    """The lines that are not empty."""
    for number, text in enumerate(read_text(file), 1):
        if not text.isspace():
            yield Line(file, number), text.rstrip("\n")


def _line(file: File, row: int) -> Line:
    """Where the file's row-th line that is not empty stands."""
    return next(islice(_lines(file), int(row), None))[0]


def _integer_table(file: File, count: int) -> np.ndarray:
    """The first columns of a table of whole numbers: (rows, count)."""
    with suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):  # it warns of an empty file
        return np.loadtxt(read_text(file), np.int64, usecols=range(count), ndmin=2, comments=None)
    for line, text in _lines(file):  # again, slowly, to name the line
        if len([line.whole(cell) for cell in text.split()[:count]]) < count:
            line.fail(f"expected at least {count} columns")
    raise InputError(f"{file} lists no links")


def _find(file: File, ids: list[int], wanted: np.ndarray) -> np.ndarray:
    """Where each wanted id stands in `ids`. Each row of `wanted` is a line of the file."""
    order, known = np.argsort(ids), np.sort(ids)
    place = np.searchsorted(known, wanted).clip(max=len(ids) - 1)
    unknown = np.argwhere(known[place] != wanted)
    if len(unknown):
        row, column = unknown[0]
        _line(file, row).fail(f"id {wanted[row, column]} is out of range: no node has it")
    return order[place]


def _cells_between_zeros(text: str) -> tuple[np.ndarray, Sequence[str]]:
    """The columns and cells of a comma-separated row, without its runs of zeros. The last cell is always there.

    IMDB's 185 MB are 99% zeros, and converting each of them would take most of a run.
    """
    zero = "0.0," if ",0.0," in text else "0,"
    if "," + 4 * zero not in text:
        cells = text.split(",")
        return np.arange(len(cells)), cells
    run = f"(?:{re.escape(16 * zero)})*(?:{re.escape(zero)})*"
    runs, others = zip(*re.findall(f"({run})([^,]*),", text + ","), strict=True)
    return np.cumsum([len(run) // len(zero) + 1 for run in runs]) - 1, others


class FeatureRows:
    """Gathers one type's features, line by line, into a sparse matrix."""

    def __init__(self) -> None:
        self.width = 0
        self.columns: list[np.ndarray] = []
        self.values: list[np.ndarray] = []

    def add(self, line: Line, text: str) -> None:
        columns, cells = _cells_between_zeros(text or "0")
        try:
            values = np.array(cells, float)
        except ValueError:
            line.fail("a feature is not a number")
        if not (np.abs(values) < 1e38).all():
            line.fail("a feature is NaN or infinite")
        width = columns[-1] + 1 if text else 0
        if self.values and width != self.width:
            line.fail(f"{width} features, but earlier nodes of its type have {self.width}")
        self.width = width
        self.columns.append(columns[values != 0].astype(np.int32))
        self.values.append(values[values != 0].astype(np.float32))

    def matrix(self) -> sp.csr_array:
        starts = np.cumsum([0, *map(len, self.values)])
        parts = np.concatenate(self.values), np.concatenate(self.columns), starts
        return sp.csr_array(parts, shape=(len(self.values), self.width))


# ---------------------------------------------------------------- Checks

FROM_PYG = "pass HeteroGraph(x_dict, edge_index_dict, target, y); a HeteroData has the first two as attributes"


def _check_ids(file: File, ids: list[int]) -> None:
    if not ids:
        raise InputError(f"{file} lists no nodes")
    first_row: dict[int, int] = {}
    for row, node in enumerate(ids):
        if first_row.setdefault(node, row) != row:
            _line(file, row).fail(f"id {node} is listed twice")


def _check_graph(graph: HeteroGraph) -> None:
    """Bring the fields to their one form, work out those that are missing, and name whatever does not fit."""
    if not (isinstance(graph.x_dict, dict) and isinstance(graph.edge_index_dict, dict) and graph.edge_index_dict):
        raise InputError(f"a graph needs at least one relation: {FROM_PYG}")
    graph.x_dict = {t: _features(t, x, gaps=t in graph.columns) for t, x in graph.x_dict.items()}
    graph.edge_index_dict = {r: _edges(r, edges) for r, edges in graph.edge_index_dict.items()}
    graph.y = _tensor(graph.y, "y must hold class numbers; give their names as `classes` (see pandas.factorize)")
    if graph.y.shape[1:] == (1,):
        graph.y = graph.y[:, 0]
    graph.num_nodes = _count_nodes(graph)
    if graph.target or len(graph.y):
        _check_labels(graph)
        _check_split(graph)


def _count_nodes(graph: HeteroGraph) -> dict[str, int]:
    rows = [(t, x.shape[0]) for t, x in graph.x_dict.items()]
    if graph.target:
        rows.append((graph.target, len(graph.y)))
    rows += [(t, len(text)) for t, text in [*graph.ids.items(), *graph.names.items()]]
    fixed = dict(graph.num_nodes)
    for t, n in rows:
        if fixed.setdefault(t, n) != n:
            raise InputError(f"type {t!r} has {fixed[t]} nodes, but {n} rows of features, labels, ids or names")
    num_nodes = dict(fixed)
    for relation, edges in graph.edge_index_dict.items():
        for t, index in zip(relation[::2], edges, strict=True):
            needed = int(index.max()) + 1 if len(index) else 0
            if needed > fixed.get(t, needed):
                raise InputError(f"{relation}: node {needed - 1} is out of range for the {fixed[t]} of type {t!r}")
            num_nodes[t] = max(needed, num_nodes.get(t, 0))
    if sum(num_nodes.values()) >= 2**31:
        raise InputError("a graph must have fewer than 2³¹ nodes, numbered from 0 within each type")
    return num_nodes


def _check_labels(graph: HeteroGraph) -> None:
    y = graph.y.double()
    lowest, highest = (-1, 2**16 - 1) if y.dim() == 1 else (0, 1)
    if not graph.target or y.dim() > 2 or (y != y.round().clamp(lowest, highest)).any():
        raise InputError("labels need `target`, and `y` as class numbers (−1 if unknown) or rows of 0 and 1")
    graph.y = y.long()
    count = y.shape[1] if y.dim() == 2 else int(y.numpy().max(initial=-1)) + 1
    graph.classes = [str(c) for c in (graph.classes if len(graph.classes) else range(count))]
    if len(graph.classes) < count or (y.dim() == 2 and len(graph.classes) > count):
        raise InputError(f"`classes` has {len(graph.classes)} names, but y has {count} classes: pass one for each")


def _check_split(graph: HeteroGraph) -> None:
    n = len(graph.y)
    advice = f"`split` maps train, val and test to indices or masks of the {n} nodes of type {graph.target!r}"
    split = {}
    for part, given in graph.split.items():
        nodes = _tensor(given, advice)
        if nodes.shape == (n,) and (nodes <= 1).all():  # a mask
            nodes = nodes.nonzero()[:, 0]
        split[part] = nodes.long().clamp(0, n - 1)
        if part not in PARTS or nodes.dtype == torch.bool or nodes.dim() != 1 or (nodes != split[part]).any():
            raise InputError(advice)
    if torch.cat([NO_NODES, *split.values()]).bincount().gt(1).any():
        raise InputError("a node is listed twice in `split`")
    graph.split = split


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
    # All but float32 becomes double: single precision would merge large numbers, such as times.
    if sp.issparse(x):
        x = sp.csr_array(x, dtype=np.float32 if x.dtype == np.float32 else float)
    else:
        x = _tensor(x, advice)
        x = x if x.dtype == torch.float32 else x.double()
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
    named = isinstance(relation, tuple) and [isinstance(part, str) for part in relation] == [True] * 3
    if not named or edges.shape[:-1] != (2,):
        raise InputError(advice)
    if edges.numel() and (edges.is_floating_point() or edges.dtype == torch.bool or edges.long().min() < 0):
        raise InputError(f"{relation}: nodes must be whole numbers from 0")
    return edges.long()
