"""Link prediction under HGB's protocol: which links are held out, the non-links, the loss and the scores."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import graph_ops as ops
import hagnn
from data import NO_EDGES, HeteroGraph, InputError, Relation
from hagnn_tools import metrics, ranking
from hagnn_tools.grown import Outputs, nodes_of
from hagnn_tools.matrices import SumOfProducts, joined, to_scipy, undirected
from hagnn_tools.models import LinkModel, Model, pick_device
from hagnn_tools.settings import Config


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
        A, nodes = undirected(graph), ops.number_nodes(graph.num_nodes)
        self.taken = joined(graph, head, tail)
        self.two_steps = SumOfProducts([[A[nodes[head].numpy()], A[:, nodes[tail].numpy()]]])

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

    grown = None
    PAIRS = 2**23  # scores in a training step or a validation pass that reads all tails; past it, a sample
    BATCH = 2**18  # positives in a training step; a larger relation is sampled afresh each epoch

    def __init__(self, graph: HeteroGraph, config: Config) -> None:
        relation = find_relation(graph, config.link) if config.link else graph.link
        if relation is None:
            raise InputError(f"name the relation with --link: {', '.join(map('__'.join, graph.edge_index_dict))}")
        self.head, _, self.tail = relation
        self.tails = graph.num_nodes[self.tail]
        split_rng, val_rng, test_rng, rng = np.random.default_rng(config.seed).spawn(4)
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
        # Each part's negatives come from the graph as it was before that part was held out.
        self.val = _labelled(val, NonLinks(before_test, self.head, self.tail).near(val[0].numpy(), val_rng))
        if not self.pairs.numel():
            whole = replace(graph, edge_index_dict=graph.edge_index_dict | {relation: torch.cat([links, test], 1)})
            self.pairs = _labelled(test, NonLinks(whole, self.head, self.tail).near(test[0].numpy(), test_rng))
        if self.val[2].all() or self.pairs[2].all():
            raise InputError(f"every {self.head} is linked to every {self.tail}, so there is nothing to predict")

        # What a training step needs goes to the device now.
        non_links, device = NonLinks(self.graph, self.head, self.tail), pick_device(config.device)
        self.generator = torch.Generator(device).manual_seed(config.seed)
        heads = rng.choice(self.train[0].numpy(), min(32 * self.train.shape[1], 2**22) if config.near_negatives else 0)
        self.near = non_links.near(heads, rng).to(device)
        self.taken = self._keys(torch.from_numpy(np.stack(non_links.taken.nonzero())).long()).unique().to(device)
        self.links = torch.from_numpy(np.stack(self._matrix(self.train).nonzero())).long().to(device)
        self.nodes = nodes_of(graph, [self.head, self.tail]).to(device)
        self.val_pairs, self.config, self.known = self.val.to(device), config, non_links.taken
        self.val_links, self.test_links = self._matrix(val), self._matrix(test)
        # With all pairs in the loss, a logit of 0 stands for the average pair, which is rarely a link.
        self.prior = math.log(self.links.shape[1] / math.prod(self.known.shape)) * (config.negatives == "all")

    def _keys(self, pairs: Tensor) -> Tensor:
        """One number for each pair; within one type, the same for both directions."""
        heads, tails = pairs.aminmax(dim=0) if self.head == self.tail and pairs.numel() else pairs
        return heads * self.tails + tails

    def _share(self, links: Tensor, share: float, rng: np.random.Generator) -> Tensor:
        """A random share of the links. The two directions of a pair stay together, and self loops stay out."""
        links = torch.from_numpy(np.stack(np.divmod((links[0] * self.tails + links[1]).unique().numpy(), self.tails)))
        keys = self._keys(links[:, links[0] != links[1]] if self.head == self.tail else links).unique().numpy()
        chosen = torch.from_numpy(rng.permutation(keys)[: math.ceil(share * len(keys))])
        return links[:, torch.isin(self._keys(links), chosen)]

    def _without(self, graph: HeteroGraph, pairs: Tensor) -> HeteroGraph:
        """The graph with no edge between these pairs, in any relation or direction."""
        edge_index_dict = dict(graph.edge_index_dict)
        for relation, edges in graph.edge_index_dict.items():
            if relation[::2] in ((self.head, self.tail), (self.tail, self.head)):
                keys = self._keys(edges if relation[0] == self.head else edges.flip(0))
                edge_index_dict[relation] = edges[:, ~torch.isin(keys, self._keys(pairs))]
        return replace(graph, edge_index_dict=edge_index_dict)

    def _matrix(self, links: Tensor) -> sp.csr_array:
        A = hagnn.adjacency({(self.head, "", self.tail): links}, self.graph.num_nodes, self.head, "", self.tail)
        return to_scipy(A, bool)

    def _embed(self, model: Model) -> tuple[hagnn.LinkDecoder, Tensor, Tensor]:
        assert isinstance(model, LinkModel)
        z = model.embed(self.nodes)
        return model.decoder, z[: self.graph.num_nodes[self.head]], z[-self.tails :]

    def _draw(self, below: int, count: int) -> Tensor:
        return torch.randint(below, (count,), generator=self.generator, device=self.links.device)

    def training_pairs(self) -> Tensor:
        """Training links and about as many fresh non-links: (3, P)."""
        count = self.links.shape[1]
        links = self.links[:, self._draw(count, self.BATCH)] if count > self.BATCH else self.links
        near = round(self.config.near_negatives * links.shape[1]) * bool(self.near.numel())
        heads = links[0, self._draw(links.shape[1], links.shape[1] - near)] if near else links[0]
        uniform = torch.stack([heads, self._draw(self.tails, len(heads))])
        keys = self._keys(uniform)
        free = self.taken[torch.searchsorted(self.taken, keys).clamp(max=len(self.taken) - 1)] != keys
        near_pairs = self.near[:, self._draw(self.near.shape[1] or 1, near)]
        return _labelled(links, torch.cat([near_pairs, uniform[:, free]], 1))

    def loss(self, model: Model) -> Tensor:
        decoder, z_head, z_tail = self._embed(model)
        if self.config.negatives == "one":
            pairs = self.training_pairs()
            return hagnn.link_loss(decoder(z_head, z_tail, pairs[:2]), pairs[2])
        # Eq. 16 over all pairs, per link: the loss as if no pair were a link, put right for those that are.
        count = max(64, self.PAIRS // len(z_head))
        some = z_tail.index_select(0, self._draw(self.tails, count)) if count < self.tails else z_tail
        pairs, links = decoder(z_head, some) + self.prior, decoder(z_head, z_tail, self.links) + self.prior
        as_if_none = hagnn.link_loss(pairs, torch.zeros_like(pairs)) * len(z_head) * self.tails / len(links)
        return as_if_none + hagnn.link_loss(links, torch.ones_like(links)) - hagnn.link_loss(links, 0 * links.detach())

    def _ranked(self, z: Any, heads: np.ndarray, known: sp.csr_array, pairs: int) -> tuple[Tensor, Tensor, np.ndarray]:
        """The best tails of as many of these heads as give so many pairs, and those heads."""
        heads = np.random.default_rng(0).permutation(heads)[: max(256, pairs // self.tails)]
        return *ranking.best_tails(z[0], z[1][heads], z[2], known[heads]), heads

    def _recall(self, z: Any, truth: sp.csr_array, known: sp.csr_array, pairs: int) -> float:
        best, tails, heads = self._ranked(z, np.flatnonzero(np.diff(truth.indptr)), known, pairs)
        return ranking.recall(best, tails, truth[heads])

    def _scores(self, z: Any, pairs: Tensor) -> tuple[float, metrics.Scores]:
        logits = z[0](z[1], z[2], pairs[:2])
        (heads, _, y), score = pairs.cpu().numpy(), logits.nan_to_num(0).cpu().numpy()
        scores = {"roc_auc": metrics.roc_auc(y, score), "mrr": metrics.mrr(heads, y, score)}
        return float(hagnn.link_loss(logits, pairs[2])), scores

    def validate(self, model: Model) -> tuple[float, metrics.Scores]:
        loss, scores = self._scores(z := self._embed(model), self.val_pairs)
        if self.config.stop_on == "recall":
            scores["recall_at_10"] = self._recall(z, self.val_links, self.known, 4 * self.PAIRS)
        return loss, scores

    def test(self, model: Model, outputs: Callable[[], Outputs]) -> dict[str, Any]:
        """The test scores, beside those of ranking the tails by their training links, and the confidence's scale."""
        z, scores = self._embed(model), {}
        degree = self.links[1].bincount(minlength=self.tails).to(z[2])[:, None]
        popular = hagnn.LinkDecoder(1).to(degree), torch.ones_like(z[1][:, :1]), degree
        for name, vectors in (("model", z), ("popularity", popular)):
            recall = self._recall(vectors, self.test_links, self.known + self.val_links, 16 * self.PAIRS)
            scores[name] = self._scores(vectors, self.pairs.to(degree.device))[1] | {"recall_at_10": recall}
        best, tails, heads = self._ranked(z, np.arange(len(z[1])), self.known, 4 * self.PAIRS)
        hit = ranking.hits(best, tails, self.val_links[heads])
        calibration = ranking.calibrate(best[best.isfinite()], hit[best.isfinite()])
        return {"test": scores.pop("model"), "baselines": scores, "calibration": calibration}


def _labelled(positives: Tensor, negatives: Tensor) -> Tensor:
    y = torch.arange(positives.shape[1] + negatives.shape[1], device=positives.device) < positives.shape[1]
    return torch.cat([torch.cat([positives, negatives], 1), y[None]])
