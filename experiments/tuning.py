"""Compares changes to the recipes on validation data alone. No test part is scored."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any

import own_graphs
import torch
from harness import Lab, Report, main, table

import train
from hagnn_tools.runs import planning

CLASSES = {"hagnn": ["imdb", "dblp", "acm"], "msgcn": ["acm-1500", "dblp-1500"]}


def validate(lab: Lab, name: str, model: str, change: dict[str, Any], seed: int) -> Report:
    own = name in own_graphs.CLASSES | own_graphs.LINKS
    graph, config = own_graphs.setup(lab, name, seed, model=model) if own else lab.setup(name, model=model, seed=seed)
    config = replace(config, **change)

    def work() -> Report:
        task = planning.make_task(graph, config)
        blueprint = planning.plan(task, config, lab.progress.say)
        torch.manual_seed(seed)
        return {"score": train.fit(blueprint.build(), task, config, lab.progress)["val"][config.score]}

    return lab.kept(("validation", name, asdict(config)), work)


def compare(lab: Lab, model: str, graphs: list[str], changes: list[dict[str, Any]]) -> None:
    rows, graphs = [], lab.datasets(*graphs)
    for change in [{}, *changes][: 2 if lab.quick else None]:
        seeds = [map(partial(validate, lab, name, model, change), range(lab.seeds)) for name in graphs]
        scores = [100 * fmean(report["score"] for report in reports) for reports in seeds]
        rows.append([change or "the recipe", *(f"{score:.1f}" for score in [*scores, fmean(scores)])])
    table([model, *graphs, "Mean"], rows)


def classes(lab: Lab) -> None:
    """Validation micro-F1."""
    shared: list[Any] = [dict(penalty=0.03), dict(penalty=1.0), dict(dropout=0.7), dict(scale="none", row_sum=8.0)]
    own: dict[str, list[Any]] = {
        "hagnn": [dict(label_smoothing=s) for s in (0.0, 0.1, 0.3)] + [dict(own_dropout=0.8), dict(patience=30)],
        "msgcn": [dict(hidden=32), dict(drop_input=False), dict(content="random"), dict(stop_on="loss")],
    }
    for model, changes in own.items():
        compare(lab, model, CLASSES[model] + list(own_graphs.CLASSES), shared + changes)


def links(lab: Lab) -> None:
    """Validation recall@10."""
    changes: list[Any] = [dict(prior=False), dict(lr=0.02), dict(penalty=0.0), dict(penalty=1.5), dict(dropout=0.4)]
    for model in CLASSES:
        compare(lab, model, list(own_graphs.LINKS), changes)


if __name__ == "__main__":
    main(__doc__, classes, links)
