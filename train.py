"""Train HAGNN or MSGCN and print its scores: python train.py --model hagnn --dataset imdb"""

import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data import HeteroGraph
from hagnn_tools.flags import training_flags
from hagnn_tools.metapaths.text import spell
from hagnn_tools.runs import files, planning, report
from hagnn_tools.runs.training import History, RunningAverage
from hagnn_tools.settings import Config
from hagnn_tools.shell import Console, Progress, run_command
from hagnn_tools.tasks.metrics import Report
from trained_run import Run


def fit(model: torch.nn.Module, task: planning.Task, config: Config, progress: Progress) -> Report:
    """Train until validation stops improving, and keep the best weights."""
    penalty = config.penalty + config.weight_decay * task.terms  # the papers sum their loss over so many terms
    optimizer = torch.optim.Adam(model.parameters(), config.lr, weight_decay=penalty, fused=True)
    average = RunningAverage(model, config.average)
    history = History(config, progress)
    with history.until_ctrl_c():
        while not history.finished():
            inputs, y = task.batch()  # nodes and their labels, or pairs and whether they are linked
            logits = model.train()(inputs)
            loss = task.loss(logits, y)  # hagnn.classification_loss, hagnn.link_loss or msgcn.loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            with average.in_place_of_the_weights():
                history.record(model, loss.item() / task.terms, *task.validate(model))
    model.eval().load_state_dict(history.best_weights)
    return history.facts


def train_once(graph: HeteroGraph, config: Config, progress: Progress) -> Run:
    """Split, build, train and score, with `config.seed`."""
    start = time.perf_counter()
    task = planning.make_task(graph, config)
    blueprint = planning.plan(task, config, progress.say)
    torch.manual_seed(config.seed)
    model = blueprint.build()
    facts = fit(model, task, config, progress)

    run = Run(blueprint, model.state_dict(), facts, task.whole)
    run.model = model
    try:
        facts |= task.test(model, run.outputs(task.scored))
    except KeyboardInterrupt:  # the trained model is still worth keeping
        facts["interrupted"] = True
    facts.update(metapaths=spell(blueprint.metapaths), new_nodes=run.arrivals, seconds=time.perf_counter() - start)
    return run


def train_seeds(graph: HeteroGraph, config: Config, progress: Progress, out: Path | None, overwrite: bool) -> Run:
    """Train every seed, and keep the run with the best validation score."""
    runs: list[Run] = []
    with files.claim(out, files.OUTPUT_FILES, overwrite) if out else nullcontext():
        try:
            for seed in range(config.seed, config.seed + config.runs):
                if runs:
                    del runs[-1].model  # its graphs are large, and it can be built again
                runs.append(train_once(graph, replace(config, seed=seed), progress))
                progress.show(report.seed_lines(runs[-1].report))
                if "interrupted" in runs[-1].report:
                    raise KeyboardInterrupt
        finally:  # whatever went wrong, what has been trained is saved first
            if runs:
                best = max(runs, key=lambda run: run.report["val"][config.score])
                best.conclude(config, [run.report for run in runs], progress, out)
    return best


def train(
    graph: planning.Source, quiet: bool = False, out: Path | str | None = None, overwrite: bool = False, **settings: Any
) -> Run:
    """Train on a graph, or a dataset's name or path. `settings` are the flags, as in `train("imdb", model="msgcn")`."""
    progress = Progress(quiet)
    graph, config = planning.set_up(graph, progress, **settings)
    return train_seeds(graph, config, progress, Path(out) if out else None, overwrite)


def command(arguments: Sequence[str] | None = None) -> None:
    given = training_flags(__doc__, arguments)
    out, overwrite, describe = map(given.pop, ("out", "overwrite", "describe"))
    console = Console()
    graph, config = planning.set_up(given.get("dataset", "toy"), console, **given)
    if describe:
        console.show(planning.describe(graph, config, console.say))
    else:
        train_seeds(graph, config, console, out, overwrite)


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
