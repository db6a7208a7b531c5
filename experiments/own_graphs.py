"""The defaults for unknown graphs, against simple methods, on graphs without presets.

The real ones keep only the benchmarks' training nodes, so no published test label is read. 40% of the labels
train, 15% stop the training, and the rest are scored. tuning.py reads only the validation parts.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from harness import Lab, Report, cell, main, table

import train
from data import NO_EDGES, HeteroGraph, toy_graph
from hagnn_tools import catalog, presets
from hagnn_tools.settings import Config
from hagnn_tools.tasks import link_split


@cache
def real(name: str) -> HeteroGraph:
    """A benchmark's training nodes with one label each, and the nodes that their edges lead to."""
    graph = catalog.load(name, say=lambda _: None)
    graph = graph.select(graph.target, graph.split["train"][graph.labelled[graph.split["train"]]])
    reached = [graph.target]
    for source in reached:
        for s, name, t in graph.edge_index_dict:
            if s == source and t not in reached:
                graph = graph.select(t, graph.edge_index_dict[s, name, t][1].unique())
                reached.append(t)
    return replace(graph, y=graph.first_label)


def generated(by_edges: float, by_columns: float) -> HeteroGraph:
    """Shops of three kinds, with customers, two tiny hub types, and columns. The arguments say how telling each is."""
    rng, n = np.random.default_rng(0), 2000
    y = rng.choice(3, n, p=[0.5, 0.3, 0.2])

    def edges(shops: np.ndarray, count: int, loyalty: float) -> Any:
        chances = np.arange(1, count + 1) ** -0.6 * np.exp(loyalty * rng.normal(size=(3, count)))
        return np.stack([shops, [rng.choice(count, p=chances[c] / chances[c].sum()) for c in y[shops]]])

    visits = np.arange(n).repeat(rng.geometric(0.12, n))
    relations = {("shop", "serves", "customer"): edges(visits, 1200, by_edges)}
    relations |= {("shop", "has", t): edges(np.arange(n), k, by_edges) for t, k in (("delivery", 2), ("stars", 9))}
    x = by_columns * rng.normal(size=(3, 12))[y] + rng.normal(size=(n, 12))
    return HeteroGraph({"shop": x} if by_columns else {}, relations, "shop", torch.from_numpy(y))


def own_features(name: str, columns: int | None) -> HeteroGraph:
    graph = real(name)
    return replace(graph, x_dict={graph.target: graph.x_dict[graph.target][:, :columns]} if columns != 0 else {})


CLASSES: dict[str, Any] = {
    "films, 16 columns": lambda: own_features("imdb", 16),
    "films, all features": lambda: real("imdb"),
    "papers, no features": lambda: own_features("acm", 0),
    "papers, few labels": lambda: own_features("acm", None),
    "authors, no features": lambda: own_features("dblp", 0),
    "shops, no features": lambda: generated(0.6, 0),
    "shops, telling columns": lambda: generated(0.2, 0.4),
}


def ratings() -> HeteroGraph:
    """600 users take about 50 of 1,500 films each, by popularity and by eight tastes."""
    rng = np.random.default_rng(0)
    liking = rng.normal(size=(600, 8)) @ rng.normal(size=(8, 1500)) / 2 + 1.3 * rng.normal(size=1500)
    rank: Any = (-liking - rng.gumbel(size=liking.shape)).argsort(1).argsort(1)
    taken = torch.from_numpy(rank < 10 + rng.geometric(1 / 40, (600, 1)))
    return HeteroGraph({}, {("user", "takes", "film"): taken.nonzero().T})


def listening() -> HeteroGraph:
    """LastFM's training links of 700 users, to the artists that at least three of them hear."""
    graph = replace(catalog.load("lastfm", say=lambda _: None), held_out=NO_EDGES, test_pairs=NO_EDGES)
    assert graph.link
    graph = graph.select("user", torch.arange(700))
    return graph.select("artist", graph.edge_index_dict[graph.link][1].bincount().ge(3).nonzero()[:, 0])  # type: ignore[index]


LINKS: dict[str, Any] = {"ratings": ratings, "listening": listening}


def setup(lab: Lab, name: str, seed: int, **settings: Any) -> tuple[HeteroGraph, Config]:
    graph = toy_graph() if lab.quick else (CLASSES | LINKS)[name]()
    if name in LINKS:
        settings["link"] = "__".join(next(iter(graph.edge_index_dict)))
    else:
        n, nodes = len(graph.y), torch.from_numpy(np.random.default_rng(seed).permutation(len(graph.y)))
        few = 0.15 if "few" in name else 1
        split = {"train": nodes[: int(0.4 * few * n)], "val": nodes[int(0.4 * n) :][: int(0.15 * few * n)]}
        graph = replace(graph, split=split | {"test": nodes[int(0.55 * n) :]})
    return graph, presets.configure(graph, dataset="", seed=seed, **settings | ({"epochs": 2} if lab.quick else {}))


def report(lab: Lab, name: str, seed: int, **settings: Any) -> Report:
    graph, config = setup(lab, name, seed, **settings)
    return lab.kept((name, asdict(config)), lambda: train.train_once(graph, config, lab.progress).report)


def _compare(lab: Lab, names: Any, score: str, simple: list[str], **settings: Any) -> None:
    rows = []
    for name in lab.datasets(*names):
        runs = [
            list(map(partial(report, lab, name, model=m, **settings), range(lab.seeds))) for m in ("hagnn", "msgcn")
        ]
        others = (f"{100 * fmean(run['baselines'][method][score] for run in runs[0]):.1f}" for method in simple)
        rows.append([name, *others, *(cell(reports, score) for reports in runs)])
    table(["Graph", *simple, "HAGNN", "MSGCN"], rows)


def classes(lab: Lab) -> None:
    """Accuracy."""
    _compare(lab, CLASSES, "accuracy", ["linear model"])


def new_nodes(lab: Lab) -> None:
    """Accuracy on nodes that were hidden from training."""
    _compare(lab, CLASSES, "accuracy", ["linear model"], task="inductive")


def links(lab: Lab) -> None:
    """Recall@10."""
    _compare(lab, LINKS, "recall_at_10", ["popularity", "item-to-item cosine"])


def all_links(lab: Lab) -> None:
    """Recall@10 on a tenth of the links that the run never gets, for proposals from the training links or from all."""
    rows = []
    for name in lab.datasets(*LINKS):
        for model in ("hagnn", "msgcn"):
            work = (partial(_hidden_recall, lab, name, seed, model) for seed in range(lab.seeds))
            reports = [lab.kept(("hidden", name, model, seed), one) for seed, one in enumerate(work)]
            rows.append([name, model, cell(reports, "training"), cell(reports, "all")])
    table(["Graph", "Model", "From the training links", "From all links"], rows)


def _hidden_recall(lab: Lab, name: str, seed: int, model: str) -> Report:
    graph, config = setup(lab, name, seed, model=model)
    relation = next(iter(graph.edge_index_dict))
    hidden = link_split.draw_tenth(graph, relation, np.random.default_rng(seed + 1000))
    run = train.train_once(link_split.without(graph, relation, hidden), config, lab.progress)
    heads, tails = map(graph.node_ids, relation[::2])
    truth = defaultdict(set)
    for head, tail in hidden.T.tolist():
        truth[heads[head]].add(tails[tail])
    found = {}
    for source, seen in (("training", run.graph), ("all", run.grown)):
        hits = [1 / len(truth[head]) for head, tail, _ in run.predictions(seen) if tail in truth.get(head, ())]
        found[source] = sum(hits) / len(truth)
    return {"test": found}


if __name__ == "__main__":
    main(__doc__, classes, new_nodes, links, all_links)
