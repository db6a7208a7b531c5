"""HGB's protocol for links: which ones are held out, and the non-links that they meet. Pairs are (2, P)."""

import math
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from data import NO_EDGES, HeteroGraph, InputError, Relation
from hagnn_tools.metapaths.counts import SumOfProducts


def find_relation(graph: HeteroGraph, name: str) -> Relation:
    wanted = name.lower().removesuffix(".csv")
    fits = [r for r in graph.edge_index_dict if wanted in (r[1].lower(), "__".join(r).lower())]
    if len(fits) != 1:
        known = ", ".join("__".join(r) for r in fits or graph.edge_index_dict)
        raise InputError(f"`link`: {name!r} does not name one relation; take one of {known}")
    return fits[0]


def as_matrix(graph: HeteroGraph, relation: Relation, pairs: Tensor) -> sp.csr_array:
    """True for these pairs of the relation's types; within one type, both ways."""
    return HeteroGraph({}, {relation: pairs}, num_nodes=graph.num_nodes).between(*relation[::2])


def as_pairs(A: sp.csr_array) -> Tensor:
    return torch.from_numpy(np.stack(A.nonzero())).long()


def not_new(links: sp.csr_array, relation: Relation) -> sp.csr_array:
    """The pairs that cannot be new links: these, and each node with itself."""
    return links + sp.eye_array(*links.shape, dtype=bool) if relation[0] == relation[2] else links


def draw_tenth(graph: HeteroGraph, relation: Relation, rng: np.random.Generator) -> Tensor:
    """A random tenth of a relation's links. The two directions of a pair stay together, and self loops stay out."""
    links = as_matrix(graph, relation, graph.edge_index_dict.get(relation, NO_EDGES))
    pairs = as_pairs(sp.triu(links, 1) if relation[0] == relation[2] else links)
    count = pairs.shape[1]
    if count < 2:
        raise InputError(f"{'__'.join(relation)} has too few links to train, validate and test")
    return as_pairs(as_matrix(graph, relation, pairs[:, rng.choice(count, math.ceil(count / 10), replace=False)]))


def without(graph: HeteroGraph, relation: Relation, pairs: Tensor) -> HeteroGraph:
    """The graph with no edge between these pairs, in any relation or direction."""
    gone, edge_index_dict = as_matrix(graph, relation, pairs), dict(graph.edge_index_dict)
    for other, edges in graph.edge_index_dict.items():
        if {*other[::2]} == {*relation[::2]} and edges.numel():
            heads, tails = (edges if other[0] == relation[0] else edges.flip(0)).numpy().copy()
            edge_index_dict[other] = edges[:, ~gone[heads, tails]]
    return replace(graph, edge_index_dict=edge_index_dict)


class NonLinks:
    """Draws a tail for each head, such that no relation joins the two."""

    def __init__(self, graph: HeteroGraph, relation: Relation, rng: np.random.Generator) -> None:
        head, _, tail = relation
        self.rng = rng
        self.taken = not_new(graph.between(head, tail), relation)
        joined = [{s, t} for s, _, t in graph.edge_index_dict]
        middles = [t for t in graph.num_nodes if {head, t} in joined and {t, tail} in joined]
        self.two_steps = [[graph.between(head, t), graph.between(t, tail)] for t in middles]

    def uniform(self, heads: np.ndarray) -> Tensor:
        tails = np.full(len(heads), -1)
        for _ in range(30):  # a head that is linked to nearly everything may end with fewer
            left = np.flatnonzero(tails < 0)
            if len(left):
                drawn = self.rng.integers(self.taken.shape[1], size=len(left))
                tails[left] = np.where(self.taken[heads[left], drawn], -1, drawn)
        return torch.from_numpy(np.stack([heads, tails])[:, tails >= 0])

    def near(self, heads: np.ndarray) -> Tensor:
        """HGB's negatives: any tail two steps from the head. A head with none takes any non-link."""
        if not self.two_steps:
            return self.uniform(heads)
        left, counts = np.unique(heads, return_counts=True)
        parts = []
        for block in SumOfProducts(self.two_steps).blocks(left):
            rows, left = np.split(left, block.shape[:1])
            repeats, counts = np.split(counts, block.shape[:1])
            block = block.astype(bool) > self.taken[rows]
            row = np.arange(len(rows)).repeat(repeats)
            choices = np.diff(block.indptr)[row]
            row, stuck = row[choices > 0], row[choices == 0]
            tails = block.indices[block.indptr[row] + self.rng.integers(choices[choices > 0])]
            parts += [torch.from_numpy(np.stack([rows[row], tails])), self.uniform(rows[stuck])]
        return torch.cat(parts, 1)

    def beside(self, links: Tensor) -> Tensor:
        """These links and a near non-link for each, with their labels: (3, P)."""
        pairs = torch.cat([links, self.near(links[0].numpy())], 1)
        if pairs.shape == links.shape:
            raise InputError("every head is linked to every tail, so there is nothing to predict")
        return torch.vstack([pairs, torch.arange(pairs.shape[1]) < links.shape[1]])
