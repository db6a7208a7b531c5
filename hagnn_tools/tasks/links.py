"""Predict one relation's links."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

import hagnn
import msgcn
from data import NO_EDGES, HeteroGraph, InputError
from hagnn_tools.settings import Config
from hagnn_tools.tasks import baselines, decisions, metrics, ranking
from hagnn_tools.tasks.link_split import NonLinks, as_matrix, as_pairs, draw_tenth, find_relation, not_new, without

Encoder = hagnn.HAGNN | msgcn.MSGCN


class Batch(NamedTuple):
    pairs: Tensor  # (2, P)
    heads: Tensor  # (B, h): in each of B blocks, these heads
    tails: Tensor  # (B, t) meet all these tails
    of_head: Tensor  # what each head adds to its logits
    of_tail: Tensor


class LinkModel(nn.Module):
    """Either paper's model, with HAGNN's Eq. 16 on top."""

    def __init__(self, encoder: Encoder, decoder: hagnn.LinkDecoder, types: list[str]) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.heads, self.tails = (len(encoder.nodes[t]) for t in types)
        self.nodes = nn.Buffer(torch.cat([encoder.nodes[t] for t in dict.fromkeys(types)]), persistent=False)

    def ends(self) -> tuple[Tensor, Tensor]:
        """The embeddings of all heads, and of all tails."""
        z = self.encoder.embed(self.nodes)
        return z[: self.heads], z[-self.tails :]

    def forward(self, batch: Batch) -> Tensor:
        """The logits of the pairs, and then of the blocks."""
        pairs, heads, tails, of_head, of_tail = batch
        z_head, z_tail = self.ends()
        listed = self.decoder(z_head, z_tail, pairs) + of_head[pairs[0]] + of_tail[pairs[1]]
        blocks = self.decoder(z_head[heads], z_tail[tails])
        blocks += of_head[heads, None]
        blocks += of_tail[tails][:, None]
        return torch.cat([listed, blocks.flatten()])


@dataclass
class Scorer:
    """A trained model's logits."""

    decoder: nn.Module
    z_head: Tensor
    z_tail: Tensor
    of_tail: Tensor

    def __call__(self, heads: np.ndarray) -> Tensor:
        return self.decoder(self.z_head[heads], self.z_tail).add_(self.of_tail)

    def of(self, pairs: Tensor) -> Tensor:
        return self.decoder(self.z_head, self.z_tail, pairs[:2]) + self.of_tail[pairs[1]]


def tail_prior(links: sp.csr_array, config: Config) -> Tensor:
    """Beyond the papers. Left to learn popularity first, a model spends all its width on it, and stalls."""
    degree = torch.tensor(links.sum(0)) + 1.0
    return (degree / degree.mean()).log() * config.prior


class LinkPrediction:
    classes = [0]  # the encoder's classifier is not used
    LINKS = 2**21  # in a training step; a larger relation is sampled afresh each time
    PAIRS_PER_LINK = 16  # in a step's blocks

    def __init__(self, graph: HeteroGraph, config: Config) -> None:
        relation = find_relation(graph, config.link) if config.link or not graph.link else graph.link
        if relation in graph.marked:
            raise InputError(
                f"{graph.files[relation]}: the column {graph.marked[relation]!r} would be ignored, since every row is "
                "a link and the split is drawn. Keep only the rows that are links to learn from, and remove the column"
            )
        self.config = config
        self.relation = relation
        self.loss = hagnn.link_loss
        self.types = list(relation[::2])
        # Each part has its own random numbers, so that nothing about the test reaches training.
        test_rng, rng = np.random.default_rng(config.seed).spawn(2)
        test, self.test_pairs = (graph.held_out, graph.test_pairs) if relation == graph.link else (NO_EDGES, NO_EDGES)
        if not test.numel():
            test = draw_tenth(graph, relation, test_rng)
        if self.test_pairs.numel():
            test = torch.cat([test, self.test_pairs[:2, self.test_pairs[2] == 1]], 1)
        else:
            with_test = graph.edge_index_dict | {(relation[0], "", relation[2]): test}
            self.test_pairs = NonLinks(replace(graph, edge_index_dict=with_test), relation, test_rng).beside(test)
        before_test = without(graph, relation, test)
        val = draw_tenth(before_test, relation, rng)
        self.val_pairs = NonLinks(before_test, relation, rng).beside(val).to(config.torch_device)
        # Training and the scores see no held-out link. The proposals are made from all that the user gave.
        self.graph = replace(without(before_test, relation, val), link=relation, held_out=torch.cat([val, test], 1))
        self.scored, self.whole = self.graph, graph
        train = self.graph.edge_index_dict[relation]
        self.train, self.val, self.test_links = (as_matrix(graph, relation, part) for part in (train, val, test))
        self.prepare_batches(rng)

    def prepare_batches(self, rng: np.random.Generator) -> None:
        config, links = self.config, as_pairs(self.train)
        device = config.torch_device
        self.generator = torch.Generator(device).manual_seed(config.seed)
        self.links = links.to(device)
        self.terms = min(links.shape[1], self.LINKS)
        self.of_head = torch.zeros(self.train.shape[0], device=device)
        self.of_tail = tail_prior(self.train, config).to(device)
        if config.negatives == "all":
            self.blocks = math.ceil(math.prod(self.train.shape) / self.PAIRS_PER_LINK / self.terms)
            # So a logit of 0 stands for the head's average pair, which is rarely a link.
            share = self.links[0].bincount(minlength=len(self.of_head)).clamp(min=0.1) / self.train.shape[1]
            self.of_head = (share * self.blocks * self.terms / links.shape[1]).log()
            return
        non_links = NonLinks(self.graph, self.relation, rng)
        heads = rng.choice(links[0].numpy(), min(32 * self.terms, 2**22))
        near, uniform = np.split(heads, [round(config.near_negatives * len(heads))])
        self.pool = torch.cat([non_links.near(near), non_links.uniform(uniform)], 1).to(self.links)
        self.terms *= 2

    def shuffled(self, n: int, count: int) -> Tensor:
        """So many numbers below n, in random order. They repeat only once all have been taken."""
        return torch.randperm(max(n, count), generator=self.generator, device=self.links.device)[:count] % n

    def batch(self) -> tuple[Batch, Tensor]:
        """The training links, and fresh pairs that count as non-links."""
        links = self.links
        if links.shape[1] > self.LINKS:
            links = links[:, self.shuffled(links.shape[1], self.LINKS)]
        if self.config.negatives == "all":
            # Eq. 16 over all pairs would cost heads × tails. In random blocks, each node still meets its share.
            heads, tails = (self.shuffled(n, n + -n % self.blocks).view(self.blocks, -1) for n in self.train.shape)
            pairs = links
        else:
            drawn = torch.randint(self.pool.shape[1], links.shape[1:], generator=self.generator, device=links.device)
            pairs = torch.cat([links, self.pool[:, drawn]], 1)
            heads, tails = links[:, :0], links[:, :0]
        y = self.of_head.new_zeros(pairs.shape[1] + heads.numel() * tails.shape[1])
        y[: links.shape[1]] = 1
        return Batch(pairs, heads, tails, self.of_head, self.of_tail), y

    def heads_of(self, truth: sp.csr_array, effort: int) -> np.ndarray:
        """The heads with such links, or a sample of them that keeps the cost in proportion to the graph."""
        heads = np.random.default_rng(0).permutation(np.flatnonzero(truth.sum(1)))
        size = 2**19 + self.train.nnz
        # A head costs the model a score for every tail, and the cosine a pass over every link.
        return heads[: max(256, min(effort * size // truth.shape[1], 2**33 // size))]

    def validate(self, model: Any) -> tuple[float, metrics.Scores]:
        z_head, z_tail = model.ends()
        scorer = Scorer(model.decoder, z_head, z_tail, self.of_tail)
        logits = scorer.of(self.val_pairs)
        scores = pair_scores(logits, self.val_pairs)
        if self.config.stop_on == "recall":
            heads, known = self.heads_of(self.val, 32), not_new(self.train, self.relation)
            scores["recall_at_10"] = ranking.recall(scorer, heads, known, self.val)
        return float(self.loss(logits, self.val_pairs[2])) / len(logits), scores

    @torch.no_grad()
    def test(self, model: Any, outputs: decisions.Outputs) -> metrics.Report:
        """The test scores beside those of simple methods, warnings, and the confidence's scale."""
        z_head, z_tail = (outputs[t][0].to(self.links.device) for t in self.types)
        degree, ours = torch.tensor(self.train.sum(0)).float(), Scorer(model.decoder, z_head, z_tail, self.of_tail)
        methods: dict[str, ranking.Scorer] = {
            "model": ours,
            "popularity": lambda heads: degree.expand(len(heads), -1),
            "item-to-item cosine": ranking.item_cosine(self.train),
        }
        known, heads = not_new(self.train, self.relation), self.heads_of(self.test_links, 256)
        found = {
            name: {"recall_at_10": ranking.recall(method, heads, known + self.val, self.test_links)}
            for name, method in methods.items()
        }
        pairs = self.test_pairs
        found["popularity"] |= pair_scores(degree[pairs[1]], pairs)
        test = pair_scores(ours.of(pairs.to(z_head.device)), pairs) | found.pop("model")
        warnings = list(baselines.beaten(test, found, "recall_at_10", len(heads)))

        heads = self.heads_of(self.train, 64)
        best, tails = ranking.best_tails(ours, heads, known)
        listed = best.isfinite()
        calibration = decisions.calibrate(best[listed], ranking.hits(best, tails, self.val[heads])[listed])
        return {"test": test, "baselines": found, "warnings": warnings, "calibration": calibration}


def pair_scores(logits: Tensor, pairs: Tensor) -> metrics.Scores:
    heads, _, y = pairs.cpu().numpy()
    score = logits.nan_to_num(0).cpu().numpy()
    return {"roc_auc": metrics.roc_auc(y, score), "mrr": metrics.mrr(heads, y, score)}
