"""Generated graphs: shops with communities, and the schemas and sizes of the HAGNN paper's largest datasets.

In the second kind, degrees follow a power law, and labels are random: these serve to measure time and memory only.
The paper gives RCDD's and TRD's totals, so how they divide among types is a guess.
"""

from __future__ import annotations

from itertools import combinations_with_replacement
from typing import Any

import harness  # noqa: F401 (puts the project on the path)
import numpy as np
import torch

from data import HeteroGraph

FREEBASE = dict(
    book=40402, film=19427, music=82351, sports=1025, people=17641, location=9368, organization=2731, business=7153
)
FREEBASE_SKEW = 0.668  # gives about the paper's 109M fused edges


def _graph(num_nodes: dict[str, int], edges: dict[tuple[str, str], int], skew: float, **rest: Any) -> HeteroGraph:
    rng, edge_index_dict = np.random.default_rng(0), {}
    for (s, t), count in edges.items():
        # The chance of the i-th node of a type falls as i to the power −skew.
        chances = [np.arange(1, num_nodes[end] + 1) ** -skew for end in (s, t)]
        keys = np.zeros(0, np.int64)
        while len(keys) < min(count, num_nodes[s] * num_nodes[t] // 2):
            u, v = (rng.choice(len(p), min(count - len(keys), 2**21), p=p / p.sum()) for p in chances)
            keys = np.sort(np.r_[keys, u * num_nodes[t] + v], kind="stable")
            keys = keys[np.r_[True, keys[1:] != keys[:-1]]]
        edge_index_dict[s, f"{s}-{t}", t] = torch.from_numpy(np.stack(np.divmod(keys, num_nodes[t])))
    return HeteroGraph({}, edge_index_dict, num_nodes=num_nodes, **rest)


def _labels(t: str, n: int, classes: int) -> dict[str, Any]:
    return {"target": t, "y": torch.where(torch.arange(n) % 5 == 0, torch.arange(n) % classes, -1)}


def shop(links: int, seed: int = 0) -> HeteroGraph:
    """Users who each buy about ten items, by popularity, and mostly from two communities of about 200 items."""
    rng, users, items = np.random.default_rng(seed), links // 10, links // 20
    communities = max(2, items // 200)
    buyers = np.arange(users).repeat(2 + rng.geometric(1 / 8.5, users))
    tastes = rng.integers(communities, size=(users, 2))[buyers, (rng.random(len(buyers)) < 0.3).astype(int)]
    community = np.where(rng.random(len(buyers)) < 0.8, tastes, rng.integers(communities, size=len(buyers)))
    chances = np.arange(1, items // communities + 1) ** -0.7
    bought = rng.choice(len(chances), len(buyers), p=chances / chances.sum()) * communities + community
    edges = np.stack(np.divmod(np.unique(buyers * items + bought), items))
    return HeteroGraph({}, {("user", "buys", "item"): torch.from_numpy(edges)})


def generate(name: str) -> tuple[HeteroGraph, dict[str, Any]]:
    """A graph, and the settings that give it Table XII's meta-paths.

    freebase/10 has a tenth of the nodes and edges, and shop/200000 about so many links.
    """
    name, _, divisor = name.partition("/")
    if name == "freebase":
        num_nodes = {t: max(4, n // int(divisor or 1)) for t, n in FREEBASE.items()}
        pairs = list(combinations_with_replacement(num_nodes, 2))  # 36 relations
        weights = np.array([(num_nodes[s] * num_nodes[t]) ** 0.5 for s, t in pairs])
        counts = np.diff(np.r_[0, weights.cumsum() / weights.sum() * 1_057_688 / int(divisor or 1)].round()).astype(int)
        graph = _graph(
            num_nodes, dict(zip(pairs, counts, strict=True)), FREEBASE_SKEW, **_labels("book", num_nodes["book"], 7)
        )
        return graph, {"dataset": "freebase"}
    if name == "shop":
        return shop(int(divisor)), {"link": "buys"}
    if name == "rcdd":
        num_nodes = dict(item=100_000, a=100_000, e=100_000, f=100_000, b=40_000, d=7_289)
        edges = dict.fromkeys([("item", "b"), ("item", "f"), ("f", "d"), ("f", "a"), ("f", "e")], 200_000)
        return _graph(num_nodes, edges, 0.55, **_labels("item", 100_000, 2)), {"metapaths": "IBI,FDF"}
    num_nodes = dict(user=200_000, spu=179_778, poi=29_071)
    edges = {("user", "spu"): 14_000_000, ("user", "poi"): 4_751_622, ("poi", "spu"): 179_778}
    return _graph(num_nodes, edges, 0.3), {"metapaths": "PUP", "link": "user-spu"}
