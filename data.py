"""The graph that every reader returns, its splits, and the built-in toy graph."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

Relation = tuple[str, str, str]
NO_NODES, NO_EDGES = torch.zeros(0, dtype=torch.long), torch.zeros(2, 0, dtype=torch.long)


class InputError(ValueError):
    """A fault in what the user gave. The commands print it and exit with status 2."""


@dataclass
class HeteroGraph:
    """A typed graph. The first two fields take PyTorch Geometric's dictionaries as they are."""

    x_dict: dict[str, Any]  # (N_t, width) tensors or scipy matrices, for types that have features
    edge_index_dict: dict[Relation, Tensor]  # (2, E), numbered within each type
    target: str = ""  # the type that has labels
    y: Tensor = NO_NODES  # (N,) class numbers, −1 if unknown; or (N, C) of 0/1, all 0 if unknown
    split: dict[str, Tensor] = field(default_factory=dict)  # "train", "val", "test": indices or masks
    num_nodes: dict[str, int] = field(default_factory=dict)  # worked out where missing
    classes: list[str] = field(default_factory=list)
    ids: dict[str, list[str]] = field(default_factory=dict)  # default: "0", "1", …
    names: dict[str, list[str]] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)  # of raw features, NaN where empty
    link: Relation | None = None  # the relation that `held_out` belongs to
    held_out: Tensor = NO_EDGES  # (2, E): true links that are not in the graph
    test_pairs: Tensor = NO_EDGES  # (3, P): head, tail and 0/1 label, if the dataset fixes them
    notes: list[str] = field(default_factory=list)  # what the user should know about the files
    first: Tensor = NO_NODES  # (N,): of several labels, the one that the file lists first

    def __post_init__(self) -> None:
        self.x_dict = {t: _features(t, x, raw=t in self.columns) for t, x in self.x_dict.items()}
        self.edge_index_dict = {r: _edges(r, edges) for r, edges in self.edge_index_dict.items()}
        self.y = torch.as_tensor(self.y).cpu()
        self.y = self.y[:, 0] if self.y.shape[1:] == (1,) else self.y
        self._count_nodes()
        if self.target or len(self.y):
            self._check_labels()

    def _count_nodes(self) -> None:
        rows = [(t, x.shape[0]) for t, x in self.x_dict.items()] + [(self.target, len(self.y))] * bool(self.target)
        fixed = dict(self.num_nodes)
        for t, n in rows:
            if fixed.setdefault(t, n) != n:
                raise InputError(f"type {t!r} has {fixed[t]} nodes, but {n} rows of features or labels")
        self.num_nodes = dict(fixed)
        for relation, edges in self.edge_index_dict.items():
            for t, index in zip(relation[::2], edges, strict=True):
                needed = int(index.max()) + 1 if len(index) else 0
                if needed > fixed.get(t, needed):
                    raise InputError(f"{relation}: node {needed - 1} is out of range for the {fixed[t]} of type {t!r}")
                self.num_nodes[t] = max(needed, self.num_nodes.get(t, 0))
        if not self.edge_index_dict or sum(self.num_nodes.values()) >= 2**31:
            raise InputError("a graph needs at least one relation, and fewer than 2³¹ nodes")

    def _check_labels(self) -> None:
        y = self.y.double()
        allowed = (y == y.round()) & (y >= -1) if y.dim() == 1 else (y == 0) | (y == 1)
        if not self.target or y.dim() > 2 or not allowed.all():
            raise InputError("labels need `target`, and `y` as class numbers (−1 if unknown) or rows of 0 and 1")
        self.y = y.long()
        count = y.shape[1] if y.dim() == 2 else int(y.max()) + 1 if len(y) else 0
        self.classes = self.classes or [str(c) for c in range(count)]
        parts = {part: torch.as_tensor(nodes).cpu() for part, nodes in self.split.items()}
        self.split = {part: x.nonzero()[:, 0] if x.dtype == torch.bool else x.long() for part, x in parts.items()}
        listed = torch.cat([NO_NODES, *self.split.values()])
        if set(parts) - {"train", "val", "test"} or ((listed < 0) | (listed >= len(y))).any():
            raise InputError(f"`split` maps train, val and test to nodes of type {self.target!r}")
        if len(listed.unique()) < len(listed):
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
        return self.ids.get(t) or [str(i) for i in range(self.num_nodes[t])]

    def select(self, t: str, keep: Tensor) -> HeteroGraph:
        """The graph with only these nodes of type t, in this order, and the edges among them."""
        number = torch.full((self.num_nodes[t],), -1).index_put_((keep,), torch.arange(len(keep)))
        edge_index_dict = {}
        for relation, edges in self.edge_index_dict.items():
            edges = torch.stack([number[e] if end == t else e for end, e in zip(relation[::2], edges, strict=True)])
            edge_index_dict[relation] = edges[:, (edges >= 0).all(0)]
        ids, order = self.node_ids(t), keep.tolist()
        changes: dict[str, Any] = {
            "x_dict": {s: x[keep.numpy()] if s == t else x for s, x in self.x_dict.items()},
            "num_nodes": self.num_nodes | {t: len(keep)},
            "ids": self.ids | {t: [ids[i] for i in order]},
            "names": {s: [names[i] for i in order] if s == t else names for s, names in self.names.items()},
        }
        if t == self.target:
            split = {part: number[nodes][number[nodes] >= 0] for part, nodes in self.split.items()}
            changes |= {"y": self.y[keep], "first": self.first_label[keep], "split": split}
        return replace(self, edge_index_dict=edge_index_dict, **changes)

    def pack(self) -> dict[str, Any]:
        """The graph as tensors and text alone, which `torch.load(weights_only=True)` reads."""
        text = ("target", "num_nodes", "classes", "ids", "names", "columns", "link", "notes")
        tensors = ("edge_index_dict", "y", "first", "split", "held_out", "test_pairs")
        x_dict = {
            t: x if isinstance(x, Tensor) else [*map(torch.from_numpy, (x.data, x.indices, x.indptr)), x.shape[1]]
            for t, x in self.x_dict.items()
        }
        return {"text": json.dumps({k: getattr(self, k) for k in text}), "x_dict": x_dict} | {
            k: getattr(self, k) for k in tensors
        }

    @staticmethod
    def unpack(packed: dict[str, Any]) -> HeteroGraph:
        fields = packed | json.loads(packed["text"])
        del fields["text"]
        for t, x in packed["x_dict"].items():
            if not isinstance(x, Tensor):
                matrix = sp.csr_array(tuple(part.numpy() for part in x[:3]), shape=(len(x[2]) - 1, x[3]))
                matrix.check_format()
                fields["x_dict"][t] = matrix
        return HeteroGraph(**fields | {"link": fields["link"] and tuple(fields["link"])})


def _features(t: str, x: Any, raw: bool) -> Tensor | sp.csr_array:
    if sp.issparse(x):
        x = sp.csr_array(x, dtype=np.float32)
    else:
        x = torch.as_tensor(x).detach().cpu().to_dense().to(torch.float64 if raw else torch.float32)
    if len(x.shape) != 2 or not x.shape[1]:
        raise InputError(f"the features of type {t!r} must have the shape (nodes, width), not {tuple(x.shape)}")
    if not raw and not np.isfinite(x.data if sp.issparse(x) else x.numpy()).all():
        raise InputError(f"the features of type {t!r} hold NaN or infinity")
    return x


def _edges(relation: Relation, edges: Any) -> Tensor:
    edges = torch.as_tensor(edges).cpu()
    if not isinstance(relation, tuple) or len(relation) != 3 or edges.dim() != 2 or len(edges) != 2:
        raise InputError(f"{relation}: edges must be (source type, name, target type) → a tensor of shape (2, E)")
    if edges.numel() and (edges.is_floating_point() or edges.min() < 0):
        raise InputError(f"{relation}: nodes must be whole numbers from 0")
    return edges.long()


def split_nodes(graph: HeteroGraph, seed: int) -> HeteroGraph:
    """Complete the graph's split, class by class: 60/20/20 if it has none, else 20% of train validates."""
    if not graph.labelled.any():
        raise InputError("the dataset has no labels: add a `label` column, or predict a relation with --link")
    split = {part: nodes[graph.labelled[nodes]] for part, nodes in graph.split.items()}
    rng = np.random.default_rng(seed)

    def move(share: float, part: str) -> None:
        nodes = rng.permutation(split["train"].numpy())
        label = graph.first_label.numpy()[nodes]
        nodes, label = nodes[np.argsort(label, kind="stable")], np.sort(label)
        # Take evenly along the sorted nodes, but leave each class its first one to train on.
        taken = np.diff(np.floor(np.arange(len(nodes) + 1) * share + 0.5)) > 0
        taken &= np.r_[False, label[1:] == label[:-1]][: len(nodes)]
        split[part], split["train"] = (torch.from_numpy(np.sort(nodes[x])) for x in (taken, ~taken))

    if not len(split.get("train", ())):
        rest = graph.labelled.index_fill(0, torch.cat([NO_NODES, *split.values()]), False)
        split["train"], unsplit = rest.nonzero()[:, 0], not any(map(len, split.values()))
        if unsplit:
            move(0.2, "test")
            move(0.25, "val")
    if not len(split.get("val", ())):
        move(0.2, "val")
    seen = graph.y[split["train"]]
    if len(seen.unique(dim=0) if len(seen) else seen) < 2:
        raise InputError("the training labels have one class only; classification needs at least two")
    if not len(split["val"]):
        raise InputError(f"{int(graph.labelled.sum())} labelled nodes are too few to train and validate")
    return replace(graph, split={part: split.get(part, NO_NODES) for part in ("train", "val", "test")})


def toy_graph(seed: int = 0) -> HeteroGraph:
    """Authors, papers, terms and venues in three fields. An author's own features are pure noise."""
    rng = np.random.default_rng(seed)
    num_nodes = {"author": 300, "paper": 600, "term": 90, "venue": 9}
    area = {t: np.arange(n) % 3 for t, n in num_nodes.items()}

    def edges(source: str, target: str, each: int, loyalty: float) -> Tensor:
        sources = np.arange(num_nodes[source]).repeat(each)
        chosen = np.where(rng.random(len(sources)) < loyalty, sources % 3, rng.integers(3, size=len(sources)))
        targets = 3 * rng.integers(num_nodes[target] // 3, size=len(sources)) + chosen
        return torch.from_numpy(np.unique([sources, targets], axis=1))

    words = rng.normal(size=(3, 16))[area["paper"]] / 2 + rng.normal(size=(600, 16))
    return HeteroGraph(
        x_dict={"author": rng.normal(size=(300, 4)), "paper": words},
        edge_index_dict={
            ("author", "writes", "paper"): edges("author", "paper", 5, 0.85),
            ("paper", "uses", "term"): edges("paper", "term", 3, 0.6),
            ("paper", "in", "venue"): edges("paper", "venue", 1, 0.8),
        },
        target="author",
        y=torch.from_numpy(area["author"]),
        num_nodes=num_nodes,
        classes=["databases", "learning", "theory"],
    )


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
