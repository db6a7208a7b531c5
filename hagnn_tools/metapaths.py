"""Meta-paths for HAGNN: reading a list, choosing one by §V-G, and what their graphs will cost."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from data import HeteroGraph, InputError
from hagnn import Metapath, large_types, select_types, steps
from hagnn_tools.matrices import PathCounter, SumOfProducts
from msgcn import edge_types

EDGE_BUDGET = 12_000_000  # fused edges that `choose` may spend on all types
CANDIDATES = 40  # paths tried for each type
SPARSE = 30  # a path with fewer neighbours a node is strong, one with more is weak
CHEAP = 5  # a path with more times the graph's own edges must show its worth on the labels
NEARLY_ALL, REDUNDANT = 0.45, 0.6  # shares of all pairs among the nodes it reaches, and of shared edges (Def. 5)
BYTES_PER_EDGE, PLAIN_BYTES_PER_EDGE = 40, 250  # at the peak of a run, on each path


def spell(paths: Sequence[Metapath]) -> str:
    """The list in the form that `parse` takes back."""
    return ",".join("-".join(x if isinstance(x, str) else ":".join(x) for x in path) for path in paths) or "none"


def parse(text: str, graph: HeteroGraph, letters: str = "") -> list[Metapath]:
    """Read `AMA`, `actor-movie-actor` or `user-likes:item-likes:user`. `letters` are a paper's own initials."""
    types = {t.lower(): t for t in sorted(graph.num_nodes, key=len, reverse=True)}
    relations = {r.lower(): r for _, r, _ in sorted(graph.edge_index_dict, key=lambda r: -len(r[1]))}
    any_type, any_relation = ("|".join(map(re.escape, names)) for names in (types, relations))
    initials, paths = dict(zip(letters.lower().split(), graph.num_nodes, strict=False)), list[Metapath]()

    def by_initial(letter: str, word: str) -> str:
        fits = (
            [initials[letter]] if letter in initials else [t for t in graph.num_nodes if t.lower().startswith(letter)]
        )
        if len(fits) > 1:
            raise InputError(f"meta-path {word!r}: {letter.upper()} fits {' and '.join(fits)}; join whole names with -")
        if not fits:
            raise InputError(f"meta-path {word!r}: {letter!r} is none of the types {', '.join(graph.num_nodes)}")
        return fits[0]

    for word in [] if text.lower() == "none" else map(str.strip, text.split(",")):
        stop = f"(?:({any_relation})[:-])??({any_type})(?:-|$)"  # a name is a type's if it can be
        if re.fullmatch(f"(?:{stop})+", word.lower()):
            path = [(relations[r], types[t]) if r else types[t] for r, t in re.findall(stop, word.lower())]
        else:
            initial = "|".join([*sorted(initials, key=len, reverse=True), "."])
            parts = word.lower().split("-") if "-" in word else re.findall(initial, word.lower())
            path = [by_initial(part, word) for part in parts]
        try:
            steps(tuple(path), graph.edge_index_dict)
        except ValueError as error:
            cause = str(error).partition(") does ")[2] or "not lead back to the type it starts from: it is not closed"
            raise InputError(f"meta-path {word!r} does {cause}") from None
        paths.append(tuple(path))
    return list(dict.fromkeys(paths))


# ---------------------------------------------------------------- Sizes


def estimate_edges(counts: SumOfProducts, samples: int = 48) -> float:
    """The number of entries, from a sample of rows drawn in proportion to their bounds."""
    bounds = counts.row_bounds
    if not bounds.any():
        return 0.0
    rows = np.searchsorted(bounds.cumsum(), (np.arange(samples) + 0.5) / samples * bounds.sum())
    found = np.concatenate([np.diff(block.indptr) for block in counts.blocks(rows)])
    return float(bounds.sum() * np.mean(found / bounds[rows]))


def free_memory() -> float:
    """Bytes that this process may still take, as far as the system says."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(container).read_text()))
    return min(limits, default=16e9)


def countable(counter: PathCounter, paths: Sequence[Metapath]) -> SumOfProducts:
    # In floating point and step by step, since a product of whole numbers would wrap round.
    walks = sum(reduce(lambda y, A: A @ y, counter.factors(p)[::-1], np.ones(counter.num_nodes[p[0]])) for p in paths)
    if not np.max(walks) < 2**63:
        raise InputError(f"{spell(paths)} has too many instances to count in 64 bits; take shorter meta-paths")
    return counter(paths)


def check_size(counter: PathCounter, metapaths: Sequence[Metapath], max_neighbors: int, plain: bool) -> float:
    """The estimated number of fused edges. Refuses graphs that will not fit in memory."""
    selected, total = select_types(counter.num_nodes, metapaths).values(), 0.0
    for paths in selected:
        counts = countable(counter, paths)
        total += min(estimate_edges(counts), counts.shape[0] * max_neighbors * (not plain) or np.inf)
    if (needed := total * (PLAIN_BYTES_PER_EDGE if plain else BYTES_PER_EDGE)) > free_memory():
        edges, worst = max((estimate_edges(counter([p])), spell([p])) for paths in selected for p in paths)
        way = "do without --plain" if plain else "keep each node's K strongest neighbours with --max-neighbors K"
        raise InputError(
            f"meta-path {worst} joins about {edges:,.0f} pairs. The fused graphs would need "
            f"{needed / 1e9:,.1f} GB, and {free_memory() / 1e9:.1f} GB are free. Leave it out, or {way}"
        )
    return total


def describe(counter: PathCounter, metapaths: Sequence[Metapath]) -> Iterator[str]:
    """The figures of Tables I and IV, as lines. Past a billion edges they are estimates."""

    def size(paths: Sequence[Metapath]) -> tuple[float, str]:
        counts = countable(counter, paths)
        if (edges := estimate_edges(counts)) > 1e9:
            return edges, f"about {edges:,.0f}"
        return (edges := sum(block.nnz for block in counts.blocks())), f"{edges:,}"

    for t, paths in select_types(counter.num_nodes, metapaths).items():
        edges = {}
        for path in paths:
            edges[path], shown = size([path])
            yield f"meta-path {spell([path])}: {shown} edges, {edges[path] / counter.num_nodes[t]:,.1f} a node"
        for a, b in combinations(paths, 2):
            # Def. 5: IR = |E_1 ∩ E_2| / |E_1 ∪ E_2|. Table I divides by the smaller graph instead.
            both = edges[a] + edges[b] - (union := size([a, b])[0])
            yield (
                f"redundancy of {spell([a])} and {spell([b])}: {both / max(union, 1):.2%} of the union, "
                f"{both / max(min(edges[a], edges[b]), 1):.2%} of the smaller"
            )
        (fused, shown), apart = size(paths), sum(edges.values())
        saved = 1 - fused / apart if apart else 0
        yield f"fused graph of {t}: {shown} edges, {saved:.2%} fewer than {apart:,.0f} apart"


# ---------------------------------------------------------------- Choosing (beyond the paper)


@dataclass
class Candidate:
    path: Metapath
    rows: sp.csr_array  # its counts from a sample of nodes, without each node's paths to itself
    merit: float = 0.0

    @property
    def degree(self) -> float:
        return self.rows.nnz / self.rows.shape[0]

    @property
    def reach(self) -> float:
        """The share of nodes that it gives a neighbour."""
        return float(np.mean(np.diff(self.rows.indptr) > 0))

    def redundancy(self, other: Candidate) -> float:
        # Def. 5: IR = |E_1 ∩ E_2| / |E_1 ∪ E_2|
        return (self.rows * other.rows).nnz / (self.rows + other.rows).nnz


def schema(graph: HeteroGraph) -> list[tuple[str, str, str]]:
    """The steps to try. One names a relation wherever two types have several that are not each other's reverse."""
    found = set()
    for ends in {frozenset(relation[::2]) for relation in graph.edge_index_dict}:
        edges = {r: index for r, index in graph.edge_index_dict.items() if set(r[::2]) == ends}
        groups = edge_types(edges, graph.num_nodes) if len(edges) > 1 else []
        for name in ["", *(group[0][1] for group in groups if len(groups) > 1)]:
            found |= {(min(ends), name, max(ends)), (max(ends), name, min(ends))}
    return sorted(found)


def closed_paths(schema: Sequence[tuple[str, str, str]], t: str) -> list[Metapath]:
    """Paths of up to four steps from t to t: symmetric ones first, then short ones."""
    walks, closed = [[step] for step in schema if step[0] == t], []
    for _ in range(4):
        closed += [walk for walk in walks if walk[-1][2] == t]
        walks = list(islice(([*walk, step] for walk in walks for step in schema if step[0] == walk[-1][2]), 20_000))
    closed.sort(key=lambda walk: (walk != [step[::-1] for step in walk[::-1]], len(walk)))
    return [(t, *((r, u) if r else u for _, r, u in walk)) for walk in closed[:CANDIDATES]]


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
            if 0 < (found := Candidate(path, rows)).degree < NEARLY_ALL * rows.shape[1] * found.reach**2:
                yield found


def choose(graph: HeteroGraph, counter: PathCounter, use_labels: bool) -> tuple[list[Metapath], list[str]]:
    """A strong and a weak meta-path for each large type (§V-G), and the reasons as lines."""
    rng, chosen, reasons, budget = np.random.default_rng(0), [], [], float(EDGE_BUDGET)
    types = sorted(large_types(graph.num_nodes), key=lambda t: t != graph.target)
    ways, cheap = schema(graph), max(1e5, CHEAP * sum(edges.shape[1] for edges in graph.edge_index_dict.values()))
    for i, t in enumerate(types):
        n, guided = graph.num_nodes[t], use_labels and t == graph.target
        pool = graph.split["train"].numpy() if guided else np.arange(n)
        sample = rng.permutation(pool)[: np.clip(4_000_000 // n, 16, 1000 if guided else 128)]
        allowance = budget / min(2 if guided else len(types), len(types) - i)
        candidates = [c for c in _candidates(counter, closed_paths(ways, t), sample) if c.degree * n <= 10 * allowance]
        if guided:
            y = graph.label_rows(graph.split["train"]).numpy()
            votes = np.zeros((n, y.shape[1]))
            votes[pool] = y - y.mean(0)
        for c in candidates:
            c.merit = _agreement(c.rows @ votes, votes[sample]) if guided else c.reach
        # Of paths with about equal merit, the shortest and then the sparsest is the most telling.
        candidates.sort(key=lambda c: (0.05 * len(c.path) - c.merit, c.degree))
        picks: list[Candidate] = []
        for kind in ("strong", "weak"):
            for c in candidates:
                if (c.degree < SPARSE) != (kind == "strong") or any(c.redundancy(p) >= REDUNDANT for p in picks):
                    continue
                proven = guided and c.merit > max([0.2, *(p.merit for p in picks)])
                if (edges := estimate_edges(counter([c.path]))) <= (allowance if proven else min(allowance, cheap)):
                    picks.append(c)
                    allowance, budget = allowance - edges, budget - edges
                    why = f"about {edges:,.0f} edges, reaches {c.reach:.0%} of nodes"
                    reasons.append(f"{spell([c.path])}: {kind}, {why}" + f", label agreement {c.merit:.2f}" * guided)
                    break
        chosen += [c.path for c in picks]
        if not picks:
            reasons.append(f"{t}: every closed path is empty, joins nearly everything or costs more than it is worth")
    return chosen, reasons


def _agreement(votes: np.ndarray, labels: np.ndarray) -> float:
    """How well the δ-weighted votes of training neighbours foretell the labels.

    A wrong vote does more harm than none, so the mean over all nodes is multiplied by that over the nodes with a vote.
    """
    total = max(0.0, float((_unit(votes) * _unit(labels)).sum()))  # of cosines
    return total / len(votes) * total / max(1, int(votes.any(1).sum()))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12)
