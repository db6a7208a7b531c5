"""Beyond the paper: chooses a strong and a weak meta-path for each type, as §V-G advises."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
import scipy.sparse as sp

from data import HeteroGraph
from hagnn import Metapath, Step, select_types
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.metapaths.text import spell
from msgcn import edge_types

EDGE_BUDGET = 12e6  # fused edges that `choose` may spend on all types
CANDIDATES = 40  # paths tried for each type
SPARSE = 30  # a path with fewer neighbours a node is strong, one with more is weak
CHEAP = 5  # a path with more times the graph's own edges must show its worth on the labels
NEARLY_ALL = 0.45  # of all pairs among the nodes that a path reaches
REDUNDANT = 0.6  # the share of edges that two paths have in common (Def. 5)


@dataclass
class Candidate:
    path: Metapath
    rows: sp.csr_array  # its counts for a sample of nodes, without each node's paths to itself
    degree: float
    reach: float  # the share of nodes that it gives a neighbour
    merit: float

    def redundancy(self, other: Self) -> float:
        # Def. 5: IR = |E_1 ∩ E_2| / |E_1 ∪ E_2|
        return (self.rows * other.rows).nnz / (self.rows + other.rows).nnz


def schema(graph: HeteroGraph) -> list[Step]:
    """The steps to try. One names a relation wherever two types have several that are not each other's reverse."""
    found = set()
    for ends in {frozenset(relation[::2]) for relation in graph.edge_index_dict}:
        edges = {r: index for r, index in graph.edge_index_dict.items() if set(r[::2]) == ends}
        groups = edge_types(edges, graph.num_nodes) if len(edges) > 1 else []
        for name in ["", *(group[0][1] for group in groups if len(groups) > 1)]:
            found |= {Step(min(ends), name, max(ends)), Step(max(ends), name, min(ends))}
    return sorted(found)


def closed_paths(schema: Sequence[Step], t: str) -> list[Metapath]:
    """Paths of up to four steps from t to t: symmetric ones first, then short ones."""
    walks, closed = [[step] for step in schema if step.start == t], []
    for _ in range(4):
        closed += [walk for walk in walks if walk[-1].end == t]
        walks = list(islice(([*walk, step] for walk in walks for step in schema if step.start == walk[-1].end), 20_000))
    closed.sort(key=lambda walk: (walk != [step[::-1] for step in walk[::-1]], len(walk)))
    return [(t, *((r, end) if r else end for _, r, end in walk)) for walk in closed[:CANDIDATES]]


def _candidates(counter: PathCounter, paths: Sequence[Metapath], sample: np.ndarray) -> Iterator[Candidate]:
    for path in paths:
        first, *rest = counter.factors(path)
        rows = first[sample].astype(float)
        for A in rest:
            if np.diff(A.indptr)[rows.indices].sum(dtype=float) > 2e7:
                break  # too dense even to sample
            rows = rows @ A
        else:
            rows.data[rows.indices == sample.repeat(np.diff(rows.indptr))] = 0
            rows.eliminate_zeros()
            degree, reach = rows.nnz / len(sample), float(np.mean(np.diff(rows.indptr) > 0))
            if 0 < degree < NEARLY_ALL * rows.shape[1] * reach**2:
                yield Candidate(path, rows, degree, reach, merit=reach)


def choose(counter: PathCounter, threshold: float, use_labels: bool) -> tuple[list[Metapath], list[str]]:
    """Meta-paths for each type that is large enough for Eq. 2, and the reasons as lines."""
    graph, rng = counter.graph, np.random.default_rng(0)
    large = select_types(graph.num_nodes, [(t, t) for t in graph.num_nodes], threshold)
    types = sorted(large, key=lambda t: t != graph.target)
    steps, cheap = schema(graph), max(1e5, CHEAP * graph.num_edges)
    chosen, reasons = [], []
    budget = EDGE_BUDGET
    for i, t in enumerate(types):
        n, guided = graph.num_nodes[t], use_labels and t == graph.target
        pool = graph.split["train"].numpy() if guided else np.arange(n)
        sample = rng.permutation(pool)[: np.clip(4_000_000 // n, 16, 1000 if guided else 128)]
        allowance = budget / min(2 if guided else len(types), len(types) - i)
        candidates = [c for c in _candidates(counter, closed_paths(steps, t), sample) if c.degree * n <= 10 * allowance]
        if guided:
            y = graph.label_rows(graph.split["train"]).numpy()
            votes = np.zeros((n, y.shape[1]))
            votes[pool] = y - y.mean(0)
            for c in candidates:
                c.merit = _agreement(c.rows @ votes, votes[sample])
        # Of paths with about equal merit, the shortest and then the sparsest is the most telling.
        candidates.sort(key=lambda c: (0.05 * len(c.path) - c.merit, c.degree))
        picks: list[Candidate] = []
        for kind in ("strong", "weak"):
            for c in candidates:
                if (c.degree < SPARSE) != (kind == "strong") or any(c.redundancy(p) >= REDUNDANT for p in picks):
                    continue
                proven = guided and c.merit > max([0.2, *(p.merit for p in picks)])
                edges = counter([c.path]).estimate_entries()
                if edges <= allowance and (proven or edges <= cheap):
                    picks.append(c)
                    allowance -= edges
                    budget -= edges
                    reasons.append(f"{spell([c.path])}: {kind}, about {edges:,.0f} edges, reaches {c.reach:.0%}")
                    if guided:
                        reasons[-1] += f", label agreement {c.merit:.2f}"
                    break
        chosen += [c.path for c in picks]
        if not picks:
            reasons.append(f"{t}: every closed path is empty, joins nearly everything or costs more than it is worth")
    return chosen, reasons


def _agreement(votes: np.ndarray, labels: np.ndarray) -> float:
    """How well the δ-weighted votes of training neighbours foretell the labels.

    A wrong vote does more harm than none, so the mean over all nodes is multiplied by that over the nodes with a vote.
    """
    lengths = np.linalg.norm(votes, axis=1) * np.linalg.norm(labels, axis=1)
    total = max(0.0, ((votes * labels).sum(1) / lengths.clip(min=1e-24)).sum())  # of cosines
    return total / len(votes) * total / max(1, votes.any(1).sum())
