"""A training command's results: results.json, and the lines on standard output."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from hagnn_tools.catalog import paper_scores
from hagnn_tools.metrics import NAMES
from hagnn_tools.settings import Config


def new_nodes_line(new: dict[str, float]) -> str:
    line = "{count:,} new nodes took {seconds:.3f} s; {without_known_neighbor:,} had no known neighbour".format(**new)
    return line + f". {new['neutral']:,} new nodes without features got a neutral vector" * bool(new["neutral"])


def summarize(config: Config, reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """An interrupted run counts towards the mean only if it is the only one."""
    tests = [report["test"] for report in reports if not report.get("interrupted")] or [reports[0]["test"]]
    mean = {key: fmean(test[key] for test in tests) for key in tests[0]}
    std = {key: stdev(test[key] for test in tests) if len(tests) > 1 else 0.0 for key in mean}
    return {"config": asdict(config), "runs": reports, "mean": mean, "std": std}


def seed_lines(report: dict[str, Any]) -> Iterator[str]:
    epochs = f"best epoch {report['best_epoch']} of {len(report['history'])}"
    yield f"seed {report['seed']}: {epochs}, {report['seconds']:.1f} s"
    for part, title in (("val", "validation"), ("test", "test")):
        scores = ", ".join(f"{NAMES[key]} {100 * score:.2f}" for key, score in report[part].items())
        yield f"  {title}: {scores or 'not scored'}"
    if "new_nodes" in report:
        yield f"  {new_nodes_line(report['new_nodes'])}. Training took {report['training_seconds']:.1f} s"


def mean_lines(results: dict[str, Any]) -> Iterator[str]:
    paper, runs = paper_scores(Config(**results["config"])), [run for run in results["runs"] if "baselines" in run]
    for key, mean in results["mean"].items():
        spread = f" ± {100 * results['std'][key]:.2f}" if len(results["runs"]) > 1 else ""
        published = f"   paper: {100 * paper[key]:.2f}" if key in paper else ""
        simple = {name: [run["baselines"][name].get(key) for run in runs] for name in runs[0]["baselines"]}
        beside = "".join(
            f"   {name}: {100 * fmean(scores):.2f}" for name, scores in simple.items() if None not in scores
        )
        yield f"test {NAMES[key]:10}{100 * mean:6.2f}{spread}{beside}{published}"
    for warning in dict.fromkeys(warning for run in results["runs"] for warning in run.get("warnings", ())):
        yield f"warning: {warning}"
    if any(run["still_improving"] for run in results["runs"]):
        yield "warning: validation was still improving at the last epoch; raise --epochs"
