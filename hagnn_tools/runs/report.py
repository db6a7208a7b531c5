"""A training command's results: results.json, and the lines on standard output."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean, stdev

from hagnn_tools.catalog import DATASETS
from hagnn_tools.settings import Config
from hagnn_tools.tasks.metrics import NAMES, Report, Scores


def paper_scores(config: Config) -> Scores:
    """What the paper reports for this model on this dataset, if it does: for these meta-paths, or this fusion."""
    whole = config.variant == "full" or (config.preset, config.variant) == ("paper", "wo-combine")
    if config.benchmark in DATASETS and config.task != "inductive" and whole and not config.merge:
        ours = config.fusion if config.model == "msgcn" else config.metapaths
        for theirs, scores in DATASETS[config.benchmark].paper.items():
            if set(theirs.lower().split(",")) == set(ours.lower().split(",")):
                return scores
    return {}


def summarize(config: Config, reports: Sequence[Report]) -> Report:
    """An interrupted run counts towards the mean only if it is the only one."""
    tests = [report["test"] for report in reports if "interrupted" not in report] or [reports[0]["test"]]
    mean = {key: fmean(test[key] for test in tests) for key in tests[0]}
    std = {key: stdev(test[key] for test in tests) if len(tests) > 1 else 0.0 for key in mean}
    interrupted = len(reports) < config.runs or "interrupted" in reports[-1]
    return {"config": asdict(config), "runs": reports, "mean": mean, "std": std, "interrupted": interrupted}


def new_nodes_line(new: Report) -> str:
    line = '{count:,} new nodes took {seconds:.3f} s by "{method}"; {without_known_neighbor:,} had no known neighbour'
    if new.get("neutral"):
        line += ". {neutral:,} new nodes without features got a neutral vector"
    return line.format(**{"method": "weighted"} | new)


def seed_lines(report: Report) -> Iterator[str]:
    epochs = f"best epoch {report['best_epoch']} of {len(report['history'])}"
    yield f"seed {report['seed']}: {epochs}, {report['seconds']:.1f} s"
    for part, title in (("val", "validation"), ("test", "test")):
        scores = ", ".join(f"{NAMES[key]} {100 * score:.2f}" for key, score in report[part].items())
        yield f"  {title}: {scores or 'not scored'}"
    if report.get("new_nodes"):
        yield f"  {new_nodes_line(report['new_nodes'])}. Training took {report['training_seconds']:.1f} s"


def mean_lines(config: Config, results: Report) -> Iterator[str]:
    runs, paper = results["runs"], paper_scores(config)
    baselines = [run["baselines"] for run in runs if "baselines" in run]
    for key, mean in results["mean"].items():
        line = f"test {NAMES[key]:10}{100 * mean:6.2f}"
        if len(runs) > 1:
            line += f" ± {100 * results['std'][key]:.2f}"
        for name, scores in baselines[0].items():
            if key in scores:
                line += f"   {name}: {100 * fmean(seed[name][key] for seed in baselines):.2f}"
        yield f"{line}   paper: {100 * paper[key]:.2f}" if key in paper else line
    for warning in dict.fromkeys(warning for run in runs for warning in run.get("warnings", ())):
        yield f"warning: {warning}"
    if any(run["still_improving"] for run in runs):
        yield "warning: validation was still improving at the last epoch; raise `epochs`"
