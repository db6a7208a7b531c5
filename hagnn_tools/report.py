"""A training command's results: results.json, and the lines on standard output."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from hagnn_tools.catalog import paper_scores
from hagnn_tools.metrics import NAMES
from hagnn_tools.settings import Config

NEW_NODES = "{count:,} new nodes took {seconds:.3f} s; {without_known_neighbor:,} had no known neighbour"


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
        yield f"  {NEW_NODES.format(**report['new_nodes'])}. Training took {report['training_seconds']:.1f} s"


def mean_lines(results: dict[str, Any]) -> Iterator[str]:
    paper = paper_scores(Config(**results["config"]))
    for key, mean in results["mean"].items():
        spread = f" ± {100 * results['std'][key]:.2f}" if len(results["runs"]) > 1 else ""
        published = f"   paper: {100 * paper[key]:.2f}" if key in paper else ""
        yield f"test {NAMES[key]:9}{100 * mean:6.2f}{spread}{published}"
