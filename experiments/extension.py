"""Beyond the paper: HAGNN beside mean features and training labels that come along longer meta-paths.

The two inputs are those of SeHGNN and Echoless-LP (arXiv:2511.11081). They go to a small network of their
own, whose logits are added to HAGNN's. Fed into HAGNN, a node's label would come back from its neighbours.
"""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from itertools import pairwise

import torch
from harness import Lab, Report, cell, main, table
from torch import Tensor, nn

import hagnn
import train
from data import HeteroGraph
from hagnn_tools.fast.models import speed_up
from hagnn_tools.fast.products import Matrix
from hagnn_tools.runs import planning
from hagnn_tools.runs.blueprint import Blueprint
from hagnn_tools.settings import Config
from hagnn_tools.tasks import decisions
from hagnn_tools.tasks.classification import Classification

Means = dict[tuple[str, ...], list[Matrix]]
STEPS, LABEL_STEPS, WIDTH, DROPOUT = 4, 6, 64, 0.8


def means_along_paths(graph: HeteroGraph, steps: int = STEPS) -> Means:
    """For every path of up to so many steps from the target type, the matrices that average over its ends."""
    adjacency = {(s, t): graph.between(s, t) for s in graph.num_nodes for t in graph.num_nodes}
    mean = {pair: Matrix(A / A.sum(1).clip(min=1)[:, None]) for pair, A in adjacency.items() if A.nnz}
    paths: list[tuple[str, ...]] = [(graph.target,)]
    for path in paths:
        paths += [(*path, b) for a, b in mean if a == path[-1] and len(path) <= steps]
    return {path: [mean[step] for step in pairwise(path)] for path in paths[1:]}


def times(matrices: list[Matrix], x: Tensor) -> Tensor:
    for matrix in reversed(matrices):
        x = matrix @ x
    return x


def label_inputs(graph: HeteroGraph, means: Means) -> Tensor:
    """For each closed path, the mean training label at its ends, without the node's own: (N, paths·C)."""
    known = graph.split["train"]
    y = graph.label_rows(known)
    one_hot = torch.zeros(len(graph.y), len(known)).index_put_((known, torch.arange(len(known))), torch.tensor(1.0))
    inputs = []
    for path, mean in means.items():
        if path[-1] == graph.target:
            weights = times(mean, one_hot) * (1 - one_hot)  # (N, training nodes)
            inputs.append(weights @ (y - y.mean(0)) / weights.sum(1, keepdim=True).clamp(min=1e-12))
    return torch.cat(inputs, 1)


class Extended(nn.Module):
    def __init__(self, run: Blueprint) -> None:
        super().__init__()
        graph, means = run.graph, means_along_paths(run.graph)
        x_dict = run.features(graph)
        self.hagnn, self.first = run.build(), int(graph.numbers(graph.target)[0])
        self.labels = label_inputs(graph, means_along_paths(graph, LABEL_STEPS))
        self.types = list(graph.num_nodes)
        self.project = nn.ModuleList(hagnn.Projection(x_dict.get(t), n, WIDTH) for t, n in graph.num_nodes.items())
        self.means = means
        self.of_labels = nn.Linear(self.labels.shape[1], WIDTH)
        self.head = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Linear((len(means) + 2) * WIDTH, WIDTH),
            nn.ELU(),
            nn.Dropout(0.5),
            nn.Linear(WIDTH, len(graph.classes)),
        )
        self.target = graph.target

    def forward(self, nodes: Tensor) -> Tensor:
        rows, h = nodes - self.first, {t: project() for t, project in zip(self.types, self.project, strict=True)}
        along = [h[self.target][rows], *(times(mean, h[path[-1]])[rows] for path, mean in self.means.items())]
        inputs = [*(nn.functional.normalize(x) for x in along), self.of_labels(self.labels[rows])]
        return self.hagnn(nodes) + self.head(torch.cat(inputs, 1))


def train_extended(graph: HeteroGraph, config: Config, lab: Lab) -> Report:
    task = Classification(graph, config)
    torch.manual_seed(config.seed)
    model = Extended(planning.plan(task, config, lab.progress.say))
    speed_up(model)
    report, test = train.fit(model, task, config, lab.progress), task.graph.split["test"]
    logits = model(task.examples(test)[0]).detach() + task.prior
    p = decisions.probabilities(logits, task.graph, task.classes)
    return report | {"test": decisions.scores(p, task.graph, test, config.allow_empty)}


def scores(lab: Lab) -> None:
    """Macro-F1 / micro-F1 with and without the extension, on a CPU."""
    rows = []
    for dataset in lab.datasets("imdb"):
        setups = (lab.setup(dataset, seed=seed, device="cpu") for seed in range(lab.seeds))
        extended = [lab.kept(("extended", asdict(c)), partial(train_extended, g, c, lab)) for g, c in setups]
        for name, reports in (("HAGNN", lab.reports(dataset)), ("extended", extended)):
            rows.append(
                [dataset, name, *(cell(reports, "macro_f1", "micro_f1", part=part) for part in ("val", "test"))]
            )
    table(["Dataset", "Model", "Validation", "Test"], rows)


if __name__ == "__main__":
    main(__doc__, scores)
