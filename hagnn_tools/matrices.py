"""Quick products with constant matrices, and meta-path counts that stay in their factors."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops
import hagnn
from data import HeteroGraph


def to_scipy(A: Tensor, dtype: Any = None) -> sp.csr_array:
    (v, u), small = A.indices().numpy(), np.int32 if len(A.values()) < 2**31 else np.int64
    starts = np.searchsorted(v, np.arange(len(A) + 1))
    return sp.csr_array((A.values().numpy(), u.astype(small), starts.astype(small)), tuple(A.shape), dtype)


def undirected(graph: HeteroGraph) -> sp.csr_array:
    """`graph_ops.undirected`, for scipy."""
    return to_scipy(ops.undirected(graph.edge_index_dict, graph.num_nodes), np.float32)


def joined(graph: HeteroGraph, head: str, tail: str) -> sp.csr_array:
    """The pairs that cannot be new links: those that any relation joins, and each node with itself."""
    A = hagnn.adjacency(graph.edge_index_dict, graph.num_nodes, head, "", tail)
    return to_scipy(ops.with_self_loops(A) if head == tail else A, bool)


def matmul(x: Tensor, W: Tensor) -> Tensor:
    """x @ W. On a CPU, torch gives a 1×1 convolution to oneDNN, which can be twice as fast."""
    if x.device.type != "cpu" or x.dim() != 2 or x.numel() * W.shape[1] < 2**22:  # too small to repay the call
        return x @ W
    return F.conv2d(x[None, None].permute(0, 3, 1, 2), W.T[:, :, None, None]).permute(0, 2, 3, 1).flatten(0, 2)


class Matrix(nn.Module):
    """A quicker `graph_ops.Constant`.

    `embedding_bag` computes a sparse product twice as fast as `torch.sparse.mm`, and the gradient is
    the same call on the transpose, which is made once.
    """

    def __init__(self, matrix: Tensor | sp.csr_array) -> None:
        super().__init__()
        matrix = to_scipy(matrix) if isinstance(matrix, Tensor) and matrix.is_sparse else matrix
        filled = int(matrix.count_nonzero()) if isinstance(matrix, Tensor) else matrix.nnz
        dense = filled > 0.3 * matrix.shape[0] * matrix.shape[1]  # where a dense product wins
        if isinstance(matrix, Tensor):
            self.matrix = matrix if dense else sp.csr_array(matrix.numpy())
        else:
            self.matrix = torch.from_numpy(matrix.toarray()) if dense else sp.csr_array(matrix)
        self.placed: dict[tuple[Any, ...], Any] = {}

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self, x, False)

    def times(self, x: Tensor, transpose: bool) -> Tensor:
        key = (x.device, x.dtype, transpose)
        if isinstance(self.matrix, Tensor):
            if key not in self.placed:
                self.placed[key] = (self.matrix.T if transpose else self.matrix).to(x).contiguous()
            return matmul(self.placed[key], x)
        if key not in self.placed:
            csr = self.matrix.T.tocsr() if transpose else self.matrix
            columns, starts = (torch.from_numpy(a).to(x.device) for a in (csr.indices, csr.indptr[:-1]))
            self.placed[key] = columns, starts, torch.from_numpy(csr.data).to(x)
        columns, starts, values = self.placed[key]
        return F.embedding_bag(columns, x.detach().contiguous(), starts, mode="sum", per_sample_weights=values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, x: Tensor, transpose: bool) -> Tensor:
        ctx.matrix, ctx.transpose = matrix, transpose
        return matrix.times(x, transpose)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor, None]:
        return None, _Product.apply(ctx.matrix, g, not ctx.transpose), None


class SumOfProducts:
    """A₁·A₂·… + B₁·B₂·… + …, kept as its sparse factors, which are far smaller than the result."""

    BLOCK = 2**22  # entries worked out at a time

    def __init__(self, terms: Sequence[Sequence[sp.csr_array]]) -> None:
        self.terms = [self._shorten(list(factors)) for factors in terms]
        self.shape = terms[0][0].shape[0], terms[0][-1].shape[1]

    def _shorten(self, factors: list[sp.csr_array]) -> list[sp.csr_array]:
        """Multiply cheap neighbours first: AP·PT·TP·PA becomes (AP·PT)·(TP·PA)."""
        while len(factors) > 2:
            work = [np.diff(b.indptr)[a.indices].sum(dtype=float) for a, b in pairwise(factors)]
            i = int(np.argmin(work))
            if work[i] > self.BLOCK:
                break
            factors[i : i + 2] = [factors[i] @ factors[i + 1]]
        return factors

    def rows(self, index: np.ndarray | slice) -> sp.csr_array:
        """These rows of the result."""
        return reduce(operator.add, (reduce(operator.matmul, rest, first[index]) for first, *rest in self.terms))

    def row_sums(self) -> np.ndarray:
        """The result times a vector of ones, in floating point, which cannot wrap round."""
        return reduce(operator.add, map(_row_sums, self.terms))

    @cached_property
    def row_bounds(self) -> np.ndarray:
        """For each row, a bound on the entries held while it is worked out."""
        prefixes = (term[: i + 1] for term in self.terms for i in range(len(term)))
        return reduce(operator.add, (np.minimum(_row_sums(p), p[-1].shape[1]) for p in prefixes))

    def blocks(self, index: np.ndarray | None = None) -> Iterator[sp.csr_array]:
        """Rows `index` (default: all) of the result, a few at a time."""
        index = np.arange(self.shape[0]) if index is None else index
        cuts = np.flatnonzero(np.diff(self.row_bounds[index].cumsum() // self.BLOCK)) + 1
        return map(self.rows, np.split(index, cuts))

    def result(self, cap: int = 0) -> sp.csr_array:
        """The whole result, or above 0 only each row's `cap` largest entries."""
        rng = np.random.default_rng(0)
        return sp.vstack([keep_largest(block, cap, rng) if cap else block for block in self.blocks()], format="csr")

    @cached_property
    def _matrices(self) -> list[list[Matrix]]:
        return [[Matrix(factor) for factor in term] for term in self.terms]

    def __matmul__(self, x: Tensor) -> Tensor:
        """A·(B·x): the product with x, without ever forming A·B."""
        return reduce(operator.add, (reduce(lambda y, m: m @ y, term[::-1], x) for term in self._matrices))


def _row_sums(factors: Sequence[sp.csr_array]) -> np.ndarray:
    return reduce(lambda y, m: m @ y, factors[::-1], np.ones(factors[-1].shape[1]))


def keep_largest(matrix: sp.csr_array, k: int, rng: np.random.Generator) -> sp.csr_array:
    """Each row's k largest whole numbers. Ties are drawn by lot, so low columns gain nothing."""
    keep = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(np.diff(matrix.indptr) > k):
        start, stop = matrix.indptr[row : row + 2]
        lots = matrix.data[start:stop] + rng.random(stop - start)
        keep[start + np.argpartition(lots, -k)[:-k]] = False
    starts = np.r_[0, np.minimum(np.diff(matrix.indptr), k).cumsum()].astype(matrix.indptr.dtype)
    return sp.csr_array((matrix.data[keep], matrix.indices[keep], starts), shape=matrix.shape)


class PathCounter:
    """Gives `hagnn.path_counts` as a `SumOfProducts`, in whole numbers."""

    def __init__(self, edge_index_dict: ops.Edges, num_nodes: Mapping[str, int]) -> None:
        self.edge_index_dict, self.num_nodes = edge_index_dict, num_nodes
        adjacency = partial(hagnn.adjacency, edge_index_dict, num_nodes)
        self.matrix = cache(lambda step: to_scipy(adjacency(*step), np.int64))

    def factors(self, path: hagnn.Metapath) -> list[sp.csr_array]:
        return [self.matrix(step) for step in hagnn.steps(path, self.edge_index_dict)]

    def __call__(self, paths: Sequence[hagnn.Metapath]) -> SumOfProducts:
        return SumOfProducts([self.factors(path) for path in paths])
