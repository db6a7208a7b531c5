"""What a model is trained for: the graph it may see, its loss, and how it is scored."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import graph_ops as ops
import hagnn
import metrics
import msgcn
from data import NO_EDGES, HeteroGraph, InputError, Relation, split_nodes
from run_config import Config

if TYPE_CHECKING:
    from trained_run import Run

Scores = dict[str, float]


class Classification:
    """Predict the labels of the target type. An inductive run first hides half of its nodes."""

    score = "micro_f1"

    def __init__(self, graph: HeteroGraph, config: Config, seed: int) -> None:
        self.graph, self.grown, self.seed = split_nodes(graph, seed), None, seed
        self.criterion: Any = msgcn.loss
        if config.model == "hagnn":
            self.criterion = partial(
                hagnn.classification_loss, positive_weight=config.positive_weight, smoothing=config.label_smoothing
            )
        if config.task == "inductive":
            self.graph, self.grown = hide_half(self.graph, seed)

    def _logits(self, model: Any, part: str) -> tuple[Tensor, Tensor]:
        nodes = self.graph.split[part]
        logits = model(model.nodes[self.graph.target][nodes])
        return logits, self.graph.y[nodes].to(logits.device)

    def loss(self, model: Any) -> Tensor:
        return self.criterion(*self._logits(model, "train"))

    def validate(self, model: Any) -> tuple[float, Scores]:
        logits, y = self._logits(model, "val")
        return float(self.criterion(logits, y)), metrics.classification_scores(y.cpu().numpy(), logits.cpu().numpy())

    def test(self, run: Run) -> Scores:
        graph = self.grown or self.graph
        if not len(nodes := graph.split["test"]):
            return {}
        z, p = (x[nodes].numpy() for x in run.outputs(graph)[graph.target])
        scores = metrics.classification_scores(graph.y[nodes].numpy(), p - 0.5)
        if not self.grown:
            scores |= metrics.clustering_scores(graph.first_label[nodes].numpy(), z, len(graph.classes), self.seed)
        return scores


def hide_half(graph: HeteroGraph, seed: int) -> tuple[HeteroGraph, HeteroGraph]:
    """The graph without half of its target nodes, and the graph with them added back, last.

    Training and validation nodes are hidden only if the others are fewer than half.
    """
    n, used = graph.num_nodes[graph.target], torch.cat([graph.split["train"], graph.split["val"]])
    lots = torch.from_numpy(np.random.default_rng(seed).random(n)).index_add(0, used, torch.ones(len(used)).double())
    hidden, known = (nodes.sort().values for nodes in lots.argsort().tensor_split([n // 2]))
    old, grown = graph.select(graph.target, known), graph.select(graph.target, torch.cat([known, hidden]))
    if not (len(old.split["train"]) and len(old.split["val"])):
        raise InputError("there are too few labelled nodes to hide half of them")
    new = torch.arange(len(known), n)
    return old, replace(grown, split=old.split | {"test": new[grown.labelled[new]]})


def find_relation(graph: HeteroGraph, name: str) -> Relation:
    wanted = name.lower().removesuffix(".csv")
    fits = [r for r in graph.edge_index_dict if wanted in (r[1].lower(), "__".join(r).lower())]
    if len(fits) != 1:
        known = ", ".join("__".join(r) for r in fits or graph.edge_index_dict)
        raise InputError(f"{name!r} {'fits several relations' if fits else 'is not a relation'}; take one of {known}")
    return fits[0]


class NonLinks:
    """Draws a tail for each head, such that the two are not joined in the graph: (2, P)."""

    def __init__(self, graph: HeteroGraph, head: str, tail: str) -> None:
        A, nodes = ops.undirected(graph.edge_index_dict, graph.num_nodes), ops.number_nodes(graph.num_nodes)
        heads, tails = nodes[head].numpy(), nodes[tail].numpy()
        self.taken = ops.with_self_loops(A)[heads][:, tails].astype(bool).sorted_indices()
        self.two_steps = ops.SumOfProducts([[A[heads], A[:, tails]]])

    def uniform(self, heads: np.ndarray, rng: np.random.Generator) -> Tensor:
        tails = np.full(len(heads), -1)
        for _ in range(30):  # a head that is linked to nearly everything may end with fewer
            if len(left := np.flatnonzero(tails < 0)):
                drawn = rng.integers(self.taken.shape[1], size=len(left))
                tails[left] = np.where(self.taken[heads[left], drawn], -1, drawn)
        return torch.from_numpy(np.stack([heads, tails])[:, tails >= 0])

    def near(self, heads: np.ndarray, rng: np.random.Generator) -> Tensor:
        """HGB's negatives: any tail two steps from the head. A head with none takes any non-link."""
        wanted, counts = np.unique(heads, return_counts=True)
        parts, done = [], 0
        for block in self.two_steps.blocks(wanted):
            rows, repeats = wanted[done : done + block.shape[0]], counts[done : done + block.shape[0]]
            done += block.shape[0]
            block = block.astype(bool) > self.taken[rows]
            row = np.arange(len(rows)).repeat(repeats)
            choices = np.diff(block.indptr)[row]
            row, stuck = row[choices > 0], row[choices == 0]
            tails = block.indices[block.indptr[row] + rng.integers(choices[choices > 0])]
            parts += [torch.from_numpy(np.stack([rows[row], tails])), self.uniform(rows[stuck], rng)]
        return torch.cat(parts, 1)


class LinkPrediction:
    """Predict one relation's links under HGB's protocol. Pairs are (2, P): heads and tails."""

    score, grown = "roc_auc", None
    BATCH = 2**18  # positives in a training step; a larger relation is sampled afresh each epoch

    def __init__(self, graph: HeteroGraph, config: Config, seed: int) -> None:
        relation = find_relation(graph, config.link) if config.link else graph.link
        if relation is None:
            raise InputError(f"name the relation with --link: {', '.join(map('__'.join, graph.edge_index_dict))}")
        self.head, _, self.tail = relation
        self.tails = graph.num_nodes[self.tail]
        split_rng, val_rng, test_rng, self.rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(4))
        links = graph.edge_index_dict.get(relation, NO_EDGES)
        test, self.pairs = (graph.held_out, graph.test_pairs) if relation == graph.link else (NO_EDGES, NO_EDGES)
        if not test.numel():
            test = self._share(links, 0.1, split_rng)
        if self.pairs.numel():
            test = torch.cat([test, self.pairs[:2, self.pairs[2] == 1]], 1)
        before_test = self._without(graph, test)
        val = self._share(before_test.edge_index_dict.get(relation, NO_EDGES), 0.1, split_rng)
        held_out = torch.cat([val, test], 1)
        self.graph = replace(self._without(before_test, val), link=relation, held_out=held_out, test_pairs=NO_EDGES)
        self.train = self.graph.edge_index_dict.get(relation, NO_EDGES)
        if not (self.train.numel() and val.numel()):
            raise InputError(f"{'__'.join(relation)} has too few links to train, validate and test")
        self.config, self.non_links = config, NonLinks(self.graph, self.head, self.tail)
        # Each part's negatives come from the graph as it was before that part was held out.
        self.val = _labelled(val, NonLinks(before_test, self.head, self.tail).near(val[0].numpy(), val_rng))
        if not self.pairs.numel():
            whole = replace(graph, edge_index_dict=graph.edge_index_dict | {relation: torch.cat([links, test], 1)})
            self.pairs = _labelled(test, NonLinks(whole, self.head, self.tail).near(test[0].numpy(), test_rng))
        if self.val[2].all() or self.pairs[2].all():
            raise InputError(f"every {self.head} is linked to every {self.tail}, so there is nothing to predict")

    def _keys(self, pairs: Tensor) -> Tensor:
        """One number for each pair; within one type, the same for both directions."""
        heads, tails = pairs.aminmax(dim=0) if self.head == self.tail and pairs.numel() else pairs
        return heads * self.tails + tails

    def _share(self, links: Tensor, share: float, rng: np.random.Generator) -> Tensor:
        """A random share of the links. The two directions of a pair stay together, and self loops stay out."""
        links = torch.from_numpy(np.stack(np.divmod((links[0] * self.tails + links[1]).unique().numpy(), self.tails)))
        keys = self._keys(links[:, links[0] != links[1]] if self.head == self.tail else links).unique().numpy()
        return links[
            :, torch.isin(self._keys(links), torch.from_numpy(rng.permutation(keys)[: math.ceil(share * len(keys))]))
        ]

    def _without(self, graph: HeteroGraph, pairs: Tensor) -> HeteroGraph:
        """The graph with no edge between these pairs, in any relation or direction."""
        edge_index_dict = dict(graph.edge_index_dict)
        for relation, edges in graph.edge_index_dict.items():
            if relation[::2] in ((self.head, self.tail), (self.tail, self.head)):
                keys = self._keys(edges if relation[0] == self.head else edges.flip(0))
                edge_index_dict[relation] = edges[:, ~torch.isin(keys, self._keys(pairs))]
        return replace(graph, edge_index_dict=edge_index_dict)

    def _logits(self, model: Any, pairs: Tensor) -> tuple[Tensor, Tensor]:
        z = embed_types(model, [self.head, self.tail])
        pairs = pairs.to(z[self.head].device)
        return model.decoder(z[self.head], z[self.tail], pairs[:2]), pairs[2]

    def with_negatives(self, links: Tensor) -> Tensor:
        """Training links and as many fresh non-links from the same heads: (3, P)."""
        if links.shape[1] > self.BATCH:
            links = links[:, self.rng.integers(links.shape[1], size=self.BATCH)]
        heads, near = links[0].numpy(), self.rng.random(links.shape[1]) < self.config.near_negatives
        negatives = [self.non_links.near(heads[near], self.rng), self.non_links.uniform(heads[~near], self.rng)]
        return _labelled(links, torch.cat(negatives, 1))

    def loss(self, model: Any) -> Tensor:
        if self.config.model != "hagnn" or not self.config.hide_links:
            return hagnn.link_loss(*self._logits(model, self.with_negatives(self.train)))
        # Beyond the paper. A training link is in the graph and a test link is not, so on a sparse graph
        # the model learns to look links up. This step predicts links that it hides from the original graph.
        links = self._share(self.train, self.config.hide_links, self.rng)
        try:
            model.use_original_graph(self._without(self.graph, links).edge_index_dict)
            return hagnn.link_loss(*self._logits(model, self.with_negatives(links)))
        finally:
            model.use_original_graph(self.graph.edge_index_dict)

    def validate(self, model: Any) -> tuple[float, Scores]:
        return self._score(model, self.val)

    def test(self, run: Run) -> Scores:
        return self._score(run.model, self.pairs)[1]

    def _score(self, model: Any, pairs: Tensor) -> tuple[float, Scores]:
        logits, y = self._logits(model, pairs)
        (heads, _, labels), score = pairs.numpy(), logits.cpu().numpy()
        if not np.isfinite(score).all():
            return np.nan, {self.score: np.nan}
        scores = {"roc_auc": metrics.roc_auc(labels, score), "mrr": metrics.mrr(heads, labels, score)}
        return float(hagnn.link_loss(logits, y)), scores


def _labelled(positives: Tensor, negatives: Tensor) -> Tensor:
    y = torch.arange(positives.shape[1] + negatives.shape[1]) < positives.shape[1]
    return torch.cat([torch.cat([positives, negatives], 1), y[None]])


def embed_types(model: Any, types: list[str]) -> dict[str, Tensor]:
    """The embeddings of all nodes of these types, from one forward pass."""
    nodes = {t: model.nodes[t] for t in types}
    z = model.embed(torch.cat(list(nodes.values())))
    return dict(zip(nodes, z.split([len(index) for index in nodes.values()]), strict=True))
