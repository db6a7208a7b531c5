"""What a model is trained for: the graph it may see, its loss, and how it is scored."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import HeteroGraph, InputError, split_nodes
from hagnn_tools import baselines, metrics
from hagnn_tools.grown import Outputs, nodes_of, select
from hagnn_tools.links import LinkPrediction
from hagnn_tools.models import Model, criterion, pick_device
from hagnn_tools.settings import Config


class Classification:
    """Predict the labels of the target type. An inductive run first hides half of its nodes."""

    def __init__(self, graph: HeteroGraph, config: Config) -> None:
        refuse_measurements(graph)
        self.graph, self.grown, self.config = split_nodes(graph, config.seed), None, config
        if config.task == "inductive":
            self.graph, self.grown = hide_half(self.graph, config.seed)
        self.criterion, device = criterion(config), pick_device(config.device)
        numbers = nodes_of(self.graph, [graph.target])
        self.nodes = {part: numbers[self.graph.split[part]].to(device) for part in ("train", "val")}
        self.y = {part: self.graph.y[self.graph.split[part]].to(device) for part in ("train", "val")}

    def loss(self, model: Model) -> Tensor:
        return self.criterion(model(self.nodes["train"]), self.y["train"])

    def validate(self, model: Model) -> tuple[float, metrics.Scores]:
        logits, y = model(self.nodes["val"]), self.y["val"]
        return float(self.criterion(logits, y)), metrics.classification_scores(y.cpu().numpy(), logits.cpu().numpy())

    def test(self, model: Model, outputs: Callable[[], Outputs]) -> dict[str, Any]:
        """The test scores, beside those of simple methods, and what else a reader of them should know."""
        graph, (z, p) = self.grown or self.graph, outputs()[self.graph.target]
        found: dict[str, Any] = {"warnings": list(dict.fromkeys(baselines.warnings(graph, p)))}
        if len(nodes := graph.split["test"]):
            found["test"] = metrics.classification_scores(graph.y[nodes].numpy(), p[nodes].numpy() - 0.5)
            found["baselines"] = baselines.simple_scores(graph, self.graph, self.config)
        if len(nodes) and not self.grown:
            y, k = graph.first_label[nodes].numpy(), len(graph.classes)
            found["test"] |= metrics.clustering_scores(y, z[nodes].numpy(), k, self.config.seed)
        return found


def refuse_measurements(graph: HeteroGraph) -> None:
    """Classes repeat, and many numbered ones count up from 0 or 1. Prices, years and names do not."""
    classes, rare = graph.classes, graph.y.dim() == 1 and int(graph.labelled.sum()) < 3 * len(graph.classes)
    numbers = all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", c) for c in classes)
    counted = {"0", "1"} & set(classes) and all(c.isdecimal() and int(c) < 2 * len(classes) for c in classes)
    if graph.target in graph.files and len(classes) > 12 and (rare or (numbers and not counted)):
        raise InputError(
            f"{graph.files[graph.target]}: {len(classes):,} different labels, such as {classes[-1][:40]!r}, look like "
            "measurements or names. Group them into classes, as pandas.cut does; if they are classes, give them words"
        )


def hide_half(graph: HeteroGraph, seed: int) -> tuple[HeteroGraph, HeteroGraph]:
    """The graph without half of its target nodes, and the graph with them added back, last.

    Training and validation nodes are hidden only if the others are fewer than half.
    """
    n, used = graph.num_nodes[graph.target], torch.cat([graph.split["train"], graph.split["val"]])
    lots = torch.from_numpy(np.random.default_rng(seed).random(n)).index_add(0, used, torch.ones(len(used)).double())
    hidden, known = (nodes.sort().values for nodes in lots.argsort().tensor_split([n // 2]))
    old, grown = select(graph, graph.target, known), select(graph, graph.target, torch.cat([known, hidden]))
    if not (len(old.split["train"]) and len(old.split["val"])):
        raise InputError("there are too few labelled nodes to hide half of them")
    new = torch.arange(len(known), n)
    return old, replace(grown, split=old.split | {"test": new[grown.labelled[new]]})


Task = Classification | LinkPrediction


def make_task(graph: HeteroGraph, config: Config) -> Task:
    task = LinkPrediction(graph, config) if config.task == "link" else Classification(graph, config)
    reached = {task.head, task.tail} if isinstance(task, LinkPrediction) else {graph.target}
    goal = " and ".join(sorted(reached))
    for _ in graph.num_nodes:
        reached |= {end for s, _, t in graph.edge_index_dict if {s, t} & reached for end in (s, t)}
    for relation in (r for r in graph.edge_index_dict if r[0] not in reached):
        raise InputError(
            f"{graph.files.get(relation, relation)}: no chain of relations joins {relation[0]} and {relation[2]} "
            f"to {goal}. Check how the types are spelt, or leave this relation out"
        )
    for t in graph.x_dict.keys() - reached:
        raise InputError(f"type {t!r} has features, but is in no relation. The others are {', '.join(sorted(reached))}")
    return task
