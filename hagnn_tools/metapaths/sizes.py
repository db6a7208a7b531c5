"""What the fused graphs will cost, and the figures of HAGNN's Tables I and IV."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np

from data import InputError
from hagnn import Metapath
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.metapaths.text import spell
from hagnn_tools.settings import Config

BYTES_PER_EDGE = 40  # at the peak of a run
PLAIN_BYTES_PER_EDGE = 250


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


def check_size(counter: PathCounter, fused: Collection[Sequence[Metapath]], config: Config) -> float:
    """The estimated edges of the graphs that fuse these lists. Refuses those that will not fit in memory."""
    cap = config.max_neighbors if config.max_neighbors and not config.plain else np.inf
    total = sum(min(counts.estimate_entries(), len(counts.row_bounds) * cap) for counts in map(counter, fused))
    needed = total * (PLAIN_BYTES_PER_EDGE if config.plain else BYTES_PER_EDGE)
    if needed > free_memory():
        edges, worst = max((counter([path]).estimate_entries(), spell([path])) for paths in fused for path in paths)
        way = "use the fast path" if config.plain else "keep each node's strongest neighbours with `max_neighbors`"
        raise InputError(
            f"meta-path {worst} joins about {edges:,.0f} pairs. The fused graphs would need "
            f"{needed / 1e9:,.1f} GB, and {free_memory() / 1e9:.1f} GB are free. Leave it out, or {way}"
        )
    return total


def count_edges(counter: PathCounter, paths: Sequence[Metapath]) -> int:
    """The edges of the graph that fuses these paths. Past a billion, an estimate to three digits."""
    counts = counter(paths)
    estimate = counts.estimate_entries()
    return int(float(f"{estimate:.3g}")) if estimate > 1e9 else sum(block.nnz for block in counts.blocks())


def describe(counter: PathCounter, t: str, paths: Sequence[Metapath]) -> Iterator[str]:
    edges = {path: count_edges(counter, [path]) for path in paths}
    for path, count in edges.items():
        yield f"meta-path {spell([path])}: {count:,} edges, {count / counter.graph.num_nodes[t]:,.1f} a node"
    for a, b in combinations(paths, 2):
        union = count_edges(counter, [a, b])
        both = edges[a] + edges[b] - union
        # Def. 5: IR = |E_1 ∩ E_2| / |E_1 ∪ E_2|. Table I divides by the smaller graph instead.
        yield (
            f"redundancy of {spell([a])} and {spell([b])}: {both / max(union, 1):.2%} of the union, "
            f"{both / max(min(edges[a], edges[b]), 1):.2%} of the smaller"
        )
    fused, apart = count_edges(counter, paths), sum(edges.values())
    yield f"fused graph of {t}: {fused:,} edges, {(apart - fused) / max(apart, 1):.2%} fewer than {apart:,} apart"
