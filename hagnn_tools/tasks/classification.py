"""Predict the labels of the target type. An inductive run first hides half of its nodes."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import hagnn
import msgcn
from data import HeteroGraph, InputError, split_nodes
from hagnn_tools.settings import Config
from hagnn_tools.tasks import baselines, decisions, metrics


class Classification:
    def __init__(self, graph: HeteroGraph, config: Config) -> None:
        refuse_measurements(graph)
        graph = split_nodes(graph, config.seed)
        # What training may see, and what is predicted in the end.
        self.graph, self.whole = hide_half(graph, config.seed) if config.task == "inductive" else (graph, graph)
        self.scored = self.whole
        self.config = config
        self.types = [graph.target]
        *parts, _ = self.graph.split.values()  # train and val
        # A class that only test nodes have gets no logit, or it would change the weights.
        self.classes = self.graph.label_rows(torch.cat(parts)).any(0).nonzero()[:, 0].tolist()
        self.prior = decisions.label_prior(self.graph, self.classes, config)
        self.training, self.validation = map(self.examples, parts)
        self.terms = self.training[1].numel()  # of the loss's sum

    def examples(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The model's numbers for these nodes, and their labels."""
        graph, device = self.graph, self.config.torch_device
        y = graph.y[nodes]
        y = torch.bucketize(y, torch.tensor(self.classes)) if graph.one_label else y[:, self.classes]
        return graph.numbers(graph.target)[nodes].to(device), y.to(device)

    def batch(self) -> tuple[Tensor, Tensor]:
        return self.training

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        logits = logits + self.prior
        if self.config.model == "msgcn":
            return msgcn.loss(logits, y)
        return hagnn.classification_loss(logits, y, self.config.positive_weight, self.config.label_smoothing)

    def validate(self, model: nn.Module) -> tuple[float, metrics.Scores]:
        nodes, y = self.validation
        logits = model(nodes)
        p = decisions.probabilities(logits + self.prior, self.graph, self.classes)
        scores = decisions.scores(p, self.graph, self.graph.split["val"], self.config.allow_empty)
        return float(self.loss(logits, y)) / y.numel(), scores

    @torch.no_grad()
    def test(self, model: nn.Module, outputs: decisions.Outputs) -> metrics.Report:
        """The test scores beside those of simple methods, warnings, and the confidence's scale."""
        graph, allow_empty = self.whole, self.config.allow_empty
        train, val, test = graph.split.values()
        z, p = outputs[graph.target]
        linear, sources = baselines.linear_model(graph, self.graph, allow_empty)
        majority = graph.label_rows(train).mean(0).expand_as(p)
        said = decisions.decide(p, graph, allow_empty)
        right = (said[val] == graph.label_rows(val)).all(1)
        warnings = list(signs_of_trouble(graph, said))
        found = {"warnings": warnings, "calibration": decisions.calibrate(decisions.certainty(p, said)[val], right)}

        def scores(guess: Tensor, nodes: Tensor = test) -> metrics.Scores:
            return decisions.scores(guess[nodes], graph, nodes, allow_empty)

        linear_errors, majority_errors = (len(val) * (1 - scores(x, val)["accuracy"]) for x in (linear, majority))
        if 20 * (linear_errors + 1) <= majority_errors:
            warnings.append(f"the label is given away by {', '.join(sources)}; remove what will not be known in use")
        if not len(test):
            return found
        ours, simple = scores(p), {"majority class": scores(majority), "linear model": scores(linear)}
        warnings += baselines.beaten(ours, simple, "micro_f1", len(test))
        if graph is self.graph:
            y = graph.first_label[test].numpy()
            ours |= metrics.clustering_scores(y, z[test].numpy(), len(self.classes), self.config.seed)
        return found | {"test": ours, "baselines": simple}


def signs_of_trouble(graph: HeteroGraph, said: Tensor) -> Iterator[str]:
    taught = graph.label_rows(graph.split["train"]).any(0)
    predicted = said[graph.split["test"] if len(graph.split["test"]) else ...].any(0)
    for cause, fits in (("no training node has", ~taught), ("the model never predicts", taught & ~predicted)):
        names = [repr(graph.classes[c]) for c in fits.nonzero()[:, 0]]
        if names:
            yield f"{cause} {len(names)} of the classes, such as {', '.join(names[:5])}"
    for column in graph.columns.get(graph.target, ()):
        if re.fullmatch(r"(.*=|is_?)?(train|val|valid|test)(ing|ation)?(_?mask)?", column):
            yield f"column {column.partition('=')[0]!r} looks like a split, but is a feature; name the split `split`"


def refuse_measurements(graph: HeteroGraph) -> None:
    """Classes repeat, and many numbered ones count up from 0 or 1. Prices, years and names do not."""
    classes = graph.classes
    rare = graph.one_label and graph.labelled.sum() < 3 * len(classes)
    numbers = all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", c) for c in classes)
    counted = {"0", "1"} & set(classes) and all(c.isdecimal() and int(c) < 2 * len(classes) for c in classes)
    if graph.target in graph.files and len(classes) > 12 and (rare or (numbers and not counted)):
        raise InputError(
            f"{graph.files[graph.target]}: {len(classes):,} different labels, such as {classes[-1][:40]!r}, look like "
            "measurements or names. Group them into classes, as pandas.cut does; if they are classes, give them words"
        )


def hide_half(graph: HeteroGraph, seed: int) -> tuple[HeteroGraph, HeteroGraph]:
    """The graph without half of its target nodes, and the graph with them added back, last."""
    lots = torch.from_numpy(np.random.default_rng(seed).random(len(graph.y)))
    for part in ("train", "val"):
        lots[graph.split[part]] += 1  # these are hidden only if the others are fewer than half
    hidden, known = (nodes.sort().values for nodes in lots.argsort().tensor_split([len(lots) // 2]))
    old, grown = graph.select(graph.target, known), graph.select(graph.target, torch.cat([known, hidden]))
    if not (len(old.split["train"]) and len(old.split["val"])):
        raise InputError("there are too few labelled nodes to hide half of them")
    new = torch.arange(len(known), len(lots))
    return old, replace(grown, split=old.split | {"test": new[grown.labelled[new]]})
