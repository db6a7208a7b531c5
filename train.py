"""Train HAGNN or MSGCN and print its scores: python train.py --model hagnn --dataset imdb"""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data import FROM_PYG, HeteroGraph, InputError
from hagnn_tools import catalog, grown, metapaths, planning, presets, report, run_files
from hagnn_tools.models import Model, checked, pick_device
from hagnn_tools.settings import Config, Parser
from hagnn_tools.shell import Progress, run_command
from hagnn_tools.tasks import Task, make_task
from hagnn_tools.training import History, RunningAverage
from trained_run import Run


def fit(model: Model, task: Task, config: Config, progress: Progress) -> dict[str, Any]:
    """Train until validation stops improving, and keep the best weights."""
    optimizer = torch.optim.Adam(model.parameters(), lr=config.lr, weight_decay=config.weight_decay, fused=True)
    average, history = RunningAverage(model, config.average), History(config, progress)
    with history.until_ctrl_c():
        for _ in range(config.epochs):
            model.train()
            optimizer.zero_grad()
            loss = task.loss(model)
            loss.backward()
            optimizer.step()
            average.update()

            model.eval()
            with torch.no_grad(), average.in_place_of_the_weights():
                val_loss, scores = task.validate(model)
                history.record(model, loss.item(), val_loss, scores)
            if history.out_of_patience():
                break
    model.eval().load_state_dict(history.best["weights"])
    return history.report()


def train_once(graph: HeteroGraph, config: Config, progress: Progress, keep: bool = False) -> Run:
    """Split, build, train and score, with `config.seed`. A run to `keep` is also made ready for new nodes."""
    start, task = time.perf_counter(), make_task(graph, config)
    blueprint = planning.plan(task.graph, config, progress.say)
    torch.manual_seed(config.seed)
    model = blueprint.build()
    facts = {"seed": config.seed, "metapaths": metapaths.spell(blueprint.metapaths), "test": {}}
    facts["build_seconds"] = time.perf_counter() - start
    facts.update(fit(model, task, config, progress))

    run = Run(blueprint, model.state_dict(), facts, task.grown)
    run.model = model
    try:
        if config.model == "msgcn" and (keep or task.grown):
            run.known = grown.vectors(model, task.graph)
            if config.task != "link":
                k, run.important = grown.find_important_nodes(blueprint, run.known)
                facts["important_nodes"] = {"k": k, "count": len(run.important)}
        with torch.no_grad():
            facts.update(task.test(model, run.outputs))
    except KeyboardInterrupt:  # the trained model is still worth keeping
        facts["interrupted"] = True
    if run.new_nodes:
        facts["new_nodes"] = run.new_nodes
    facts["seconds"] = time.perf_counter() - start
    return run


def train_seeds(
    graph: HeteroGraph, config: Config, progress: Progress, show: Callable[[Iterable[str]], None], keep: bool
) -> tuple[Run | None, dict[str, Any]]:
    """Train every seed. Returns the run with the best validation score, if it is to be kept, and results.json."""
    config, best, reports, stopped = checked(config, progress.say), None, list[dict[str, Any]](), False
    try:
        for seed in range(config.seed, config.seed + config.runs):
            run = train_once(graph, replace(config, seed=seed), progress, keep)
            if keep and (best is None or run.report["val"][config.score] > best.report["val"][config.score]):
                best = run
            reports.append(run.report)
            del run  # or its fused graphs would stay while the next are built
            show(report.seed_lines(reports[-1]))
            if stopped := "interrupted" in reports[-1]:
                break
    except KeyboardInterrupt:
        if not reports:
            raise
        stopped = True
    results = {**report.summarize(config, reports), "notes": graph.notes, "interrupted": stopped}
    if best:
        best.results = results = {**results, "saved_seed": best.config.seed}
    show(report.mean_lines(results))
    return best, results


def train(
    graph: HeteroGraph, quiet: bool = False, out: Path | str | None = None, overwrite: bool = False, **settings: Any
) -> Run:
    """Train from Python. `settings` are the command's flags, as in `train(graph, model="msgcn")`."""
    if not isinstance(graph, HeteroGraph):
        raise InputError(f"train() cannot read a {type(graph).__name__}: {FROM_PYG}")
    config = presets.configure(graph, **{"dataset": "", **settings})
    with run_files.claim(Path(out), run_files.OUTPUT_FILES, overwrite) if out else nullcontext():
        run, _ = train_seeds(graph, config, progress := Progress(quiet), progress.say_all, keep=True)
        assert run
        if out:
            run_files.write(Path(out), run.files(*run_files.OUTPUT_FILES))
    return run


def command(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__, epilog=f"Datasets: toy, {', '.join(catalog.DATASETS)}. {presets.HELP}")
    parser.add_settings()
    add = parser.add_argument_group("files").add_argument
    add("--data-dir", type=Path, metavar="DIR", help="holds named datasets (default: $HAGNN_DATA, else the cache)")
    add("--out", type=Path, metavar="DIR", help="write results, predictions, embeddings and the model here")
    add("--overwrite", action="store_true", help="replace a run that is in --out")
    add("--describe", action="store_true", help="print the graph's statistics and stop")
    given, progress = vars(parser.parse_args(arguments)), Progress()
    data_dir, out, overwrite, describe = (given.pop(name) for name in ("data_dir", "out", "overwrite", "describe"))
    config = Config(**given)
    given["device"] = pick_device(config.device).type
    graph = catalog.load(config.dataset, data_dir, progress.say, label=config.label)
    config = presets.configure(graph, **given)
    progress.show(f"note: {note}" for note in graph.notes)
    if describe:
        progress.show(planning.describe(graph, config, progress.say))
        return 0
    with run_files.claim(out, run_files.OUTPUT_FILES, overwrite) if out else nullcontext():
        run, results = train_seeds(graph, config, progress, progress.show, keep=bool(out))
        if run:
            progress.say(f"writing seed {run.config.seed}'s model and predictions to {out}")
            run_files.write(out, run.files(*run_files.OUTPUT_FILES))
    return 130 if results["interrupted"] else 0


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
