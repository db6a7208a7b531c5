"""HAGNN's two kinds of graph, laid out for the fast path. Each makes the model file's own when a reader asks."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

import graph_ops as ops
import hagnn
from data import HeteroGraph
from hagnn_tools import variants
from hagnn_tools.fast.attention import Blocks
from hagnn_tools.fast.products import Matrix
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.settings import Config


class Readable(Blocks):
    def __init__(self, pattern: sp.csr_array, symmetric: bool) -> None:
        super().__init__(pattern, symmetric)
        self.here = nn.Buffer(torch.zeros(0), persistent=False)  # it follows the model to its device

    def __getattr__(self, name: str) -> Any:
        if name in ("v", "u", "starts", "delta", "delta_tilde", "relation", "relations"):
            return getattr(self.plain.to(self.here), name)
        return super().__getattr__(name)


class OriginalGraph(Readable):
    def __init__(self, edge_index_dict: ops.Edges, num_nodes: ops.Sizes) -> None:
        graph = HeteroGraph({}, dict(edge_index_dict), num_nodes=dict(num_nodes))
        A = graph.undirected()
        super().__init__(A + sp.eye_array(A.shape[0], dtype=bool, format="csr"), symmetric=True)
        self.graph = graph

    @cached_property
    def plain(self) -> hagnn.OriginalGraph:
        return hagnn.OriginalGraph(self.graph.edge_index_dict, self.graph.num_nodes)


class FusedGraph(Readable):
    """Holds δ̃ as diag(c)·δ + R, so that a product with it need not visit the fused edges.

    c is each row's smallest δ̃/δ, and δ stays in its thin factors. The rest R is sparse: where Eq. 6 saturates, most of
    δ̃ is below float32's resolution, and where it does not, most edges have one count.
    """

    def __init__(self, graph: HeteroGraph, paths: Sequence[hagnn.Metapath], settings: Config) -> None:
        counts, cap = PathCounter(graph)(paths), settings.max_neighbors
        blocks = [_split(delta, settings) for delta in counts.blocks(cap=cap)]
        patterns, shares, rests = zip(*blocks, strict=True)
        symmetric = all(steps == [step[::-1] for step in steps[::-1]] for steps in map(hagnn.steps, paths))
        super().__init__(sp.vstack(patterns), symmetric and not cap)
        self.counts, self.form = counts, settings.delta
        c = sp.diags_array(np.concatenate(shares), format="csr")
        terms = [[sp.vstack(rests)], *([c @ first, *others] for first, *others in counts.terms)]
        self.terms = [list(map(Matrix, term[::-1])) for term in terms]

    def structural_sum(self, z: Tensor) -> Tensor:
        """δ̃·z"""
        return reduce(torch.add, (reduce(lambda x, A: A @ x, term, z) for term in self.terms))

    def part(self, rows: np.ndarray) -> hagnn.FusedGraph:
        """The model file's form, with the edges into these rows."""
        delta = (self.counts.rows(rows) * self.pattern[rows]).tocoo()
        index = torch.tensor(np.stack([rows[delta.row], delta.col]))
        return variants.fused_graph(ops.sparse(index, torch.tensor(delta.data).double(), self.shape), self.form)

    @cached_property
    def plain(self) -> hagnn.FusedGraph:
        return self.part(np.arange(self.shape[0]))


def _split(counts: sp.csr_array, settings: Config) -> tuple[sp.csr_array, np.ndarray, sp.csr_array]:
    """Some rows of δ as their pattern, their c and their R."""
    degree, delta = torch.from_numpy(np.diff(counts.indptr)), torch.from_numpy(counts.data).double()
    v = torch.repeat_interleave(degree.long())
    weights = variants.structural_weights(delta, v, len(degree), settings.delta)
    delta, c = delta.float(), torch.zeros(len(degree))
    if not settings.max_neighbors:  # a capped δ has no factors
        c.scatter_reduce_(0, v, weights / delta, "amin", include_self=False)
    rest = weights - c[v] * delta
    kept = rest > 2e-7 * weights.maximum(1 / degree[v])  # all that is dropped weighs under 4e-7 in a row
    places = v[kept].int().numpy(), counts.indices[kept.numpy()]
    pattern = sp.csr_array((np.ones(counts.nnz, bool), counts.indices, counts.indptr), counts.shape)
    return pattern, c.numpy(), sp.csr_array((rest[kept].numpy(), places), counts.shape)
