"""Meta-path counts that stay in their sparse factors, which are far smaller than their product."""

import operator
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, reduce
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from data import HeteroGraph, InputError
from hagnn import Metapath, steps
from hagnn_tools.metapaths.text import spell

Factors = Sequence[sp.csr_array]


def walks(factors: Factors) -> np.ndarray:
    """The row sums of a product: step by step, and in floating point, which cannot wrap round."""
    return reduce(lambda sums, A: A @ sums, factors[::-1], np.ones(factors[-1].shape[1]))


class SumOfProducts:
    """A₁·A₂·… + B₁·B₂·… + …"""

    BLOCK = 2**22  # entries worked out at a time

    def __init__(self, terms: Sequence[Factors]) -> None:
        self.terms = [self._shorten(list(factors)) for factors in terms]

    def _shorten(self, factors: list[sp.csr_array]) -> Factors:
        """Multiply cheap neighbours first: AP·PT·TP·PA becomes (AP·PT)·(TP·PA)."""
        while len(factors) > 2:
            work = [np.diff(b.indptr)[a.indices].sum(dtype=float) for a, b in pairwise(factors)]
            i = int(np.argmin(work))
            if work[i] > self.BLOCK:
                break
            factors[i : i + 2] = [factors[i] @ factors[i + 1]]
        return factors

    def rows(self, index: np.ndarray) -> sp.csr_array:
        """These rows of the result."""
        return reduce(operator.add, (reduce(operator.matmul, rest, first[index]) for first, *rest in self.terms))

    @cached_property
    def row_bounds(self) -> np.ndarray:
        """For each row, a bound on the entries held while it is worked out."""
        prefixes = (term[: i + 1] for term in self.terms for i in range(len(term)))
        return np.sum([np.minimum(walks(prefix), prefix[-1].shape[1]) for prefix in prefixes], 0)

    def blocks(self, index: np.ndarray | None = None, cap: int = 0) -> Iterator[sp.csr_array]:
        """Rows `index` (default: all) of the result, a few at a time. Above 0, each keeps its `cap` largest entries."""
        index = np.arange(len(self.row_bounds)) if index is None else index
        cuts = np.flatnonzero(np.diff(self.row_bounds[index].cumsum() // self.BLOCK)) + 1
        rng = np.random.default_rng(0)
        for block in map(self.rows, np.split(index, cuts)):
            yield keep_largest(block, cap, rng) if cap else block

    def estimate_entries(self, samples: int = 48) -> float:
        """From a sample of rows, drawn in proportion to their bounds."""
        bounds = self.row_bounds
        if not bounds.any():
            return 0.0
        rows = np.searchsorted(bounds.cumsum(), (np.arange(samples) + 0.5) / samples * bounds.sum())
        found = np.concatenate([np.diff(block.indptr) for block in self.blocks(rows)])
        return float(bounds.sum() * np.mean(found / bounds[rows]))


def keep_largest(matrix: sp.csr_array, k: int, rng: np.random.Generator) -> sp.csr_array:
    """Empty all but each row's k largest whole numbers. Ties are drawn by lot, so low columns gain nothing."""
    for start, stop in pairwise(matrix.indptr):
        if stop - start > k:
            lots = matrix.data[start:stop] + rng.random(stop - start)
            matrix.data[start + np.argpartition(lots, -k)[:-k]] = 0
    matrix.eliminate_zeros()
    return matrix.copy()  # without the emptied part's memory


class PathCounter:
    """Gives `hagnn.path_counts` as a `SumOfProducts`, in whole numbers."""

    def __init__(self, graph: HeteroGraph) -> None:
        self.graph = graph
        self.matrix = cache(lambda step: graph.between(step.end, step.start, step.relation).astype(np.int64))

    def factors(self, path: Metapath) -> Factors:
        """From the path's end, which listens, back to its start."""
        return [self.matrix(step) for step in steps(path)[::-1]]

    def __call__(self, paths: Sequence[Metapath]) -> SumOfProducts:
        terms = list(map(self.factors, paths))
        if not np.max(sum(map(walks, terms)), initial=0) < 2**63:
            raise InputError(f"{spell(paths)} has too many instances to count in 64 bits; take shorter meta-paths")
        return SumOfProducts(terms)
