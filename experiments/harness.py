"""What the experiments share: runs that are kept between calls, Markdown tables, and pictures."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import train  # noqa: E402
from data import HeteroGraph, InputError  # noqa: E402
from hagnn_tools import catalog, presets  # noqa: E402
from hagnn_tools.flags import Parser  # noqa: E402
from hagnn_tools.settings import Config  # noqa: E402
from hagnn_tools.shell import Progress, run_command  # noqa: E402
from trained_run import Run  # noqa: E402

# Okabe and Ito's colours, with a marker each, so that no picture relies on colour alone.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442"]
MARKERS = "os^Dv<>P"
Report = dict[str, Any]


class Lab:
    """Runs experiments. In quick mode every dataset is the toy graph, trained for two epochs."""

    def __init__(self, out: Path, seeds: int, quick: bool, only: Sequence[str] | None = None) -> None:
        self.out, self.seeds, self.quick, self.only = out, 1 if quick else seeds, quick, only
        self.progress, self.graphs = Progress(), dict[str, HeteroGraph]()
        (out / "runs").mkdir(parents=True, exist_ok=True)

    def datasets(self, *names: str) -> list[str]:
        """Those of an experiment's datasets that were asked for."""
        if not (chosen := [name for name in names if not self.only or name in self.only]):
            raise InputError(f"this experiment runs on {', '.join(names)}")
        return chosen[:1] if self.quick else chosen

    def setup(self, dataset: str, **settings: Any) -> tuple[HeteroGraph, Config]:
        if self.quick:
            link = {"link": "writes"} if dataset in ("lastfm", "pubmed") else {}
            paths = {} if settings.get("model") == "msgcn" else {"metapaths": "APA,APTPA,PAP"}
            dataset, settings = "toy", settings | link | paths | {"epochs": 2, "inter_layers": 2}
        if dataset not in self.graphs:
            self.graphs[dataset] = catalog.load(dataset, say=self.progress.say)
        return self.graphs[dataset], presets.configure(self.graphs[dataset], dataset=dataset, **settings)

    def place(self, key: Any) -> Path:
        return self.out / "runs" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]

    def kept(self, key: Any, work: Callable[[], Report]) -> Report:
        """The result of `work`, which is done once for each key. So an interrupted experiment resumes."""
        if not (path := self.place(key).with_suffix(".json")).exists():
            if (report := work()).get("interrupted"):
                raise KeyboardInterrupt
            path.with_suffix(".part").write_text(json.dumps(report))
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_text())

    def report(self, dataset: str, **settings: Any) -> Report:
        """One seed's entry of results.json."""
        return self._train(dataset, save=False, **settings)[0]

    def reports(self, dataset: str, **settings: Any) -> list[Report]:
        return [self.report(dataset, seed=seed, **settings) for seed in range(self.seeds)]

    def run(self, dataset: str, **settings: Any) -> Run:
        """A trained model."""
        return Run.load(self._train(dataset, save=True, **settings)[1])

    def _train(self, dataset: str, save: bool, **settings: Any) -> tuple[Report, Path]:
        graph, config = self.setup(dataset, **settings)
        key = asdict(config)
        save = save or config == self.setup(dataset)[1]  # the pictures need a default run's model
        if save and not self.place(key).exists():
            self.place(key).with_suffix(".json").unlink(missing_ok=True)

        def work() -> Report:
            self.progress.say(f"training on {dataset} with {settings}")
            run = train.train_once(graph, config, self.progress)
            if save:
                run.save(self.place(key))
            return run.report

        return self.kept(key, work), self.place(key)


@contextmanager
def picture(path: Path, panels: int) -> Iterator[Any]:
    """A row of axes, saved as a PNG on leaving."""
    try:
        import matplotlib
        import sklearn  # noqa: F401 (missed now rather than after training)
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError('pictures need the plot extra: pip install ".[plot]"') from None
    with matplotlib.rc_context({"font.size": 14, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(max(7.0, 5.2 * panels), 4.8), layout="constrained")
        yield figure.subplots(1, panels, squeeze=False)[0]
        figure.savefig(path.with_suffix(".part"), format="png", dpi=90)
        path.with_suffix(".part").replace(path)
    print(f"wrote {path}")


def tsne(axes: Any, z: Any, groups: Any, names: Sequence[str], title: str, quick: bool) -> None:
    from sklearn.manifold import TSNE

    points = TSNE(random_state=0, max_iter=300 if quick else 1000).fit_transform(np.asarray(z))
    for i, name in enumerate(names):
        axes.scatter(*points[np.asarray(groups) == i].T, s=12, color=COLORS[i], marker=MARKERS[i], label=name, lw=0)
    axes.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2, markerscale=2.5, frameon=False, fontsize=13)


def validation_loss(report: Report) -> float:
    return report["history"][report["best_epoch"] - 1]["val_loss"]


def percent(reports: Sequence[Report], key: str, part: str = "test") -> tuple[float, float]:
    """A score's mean and sample deviation over the seeds."""
    values = [100 * report[part][key] for report in reports]
    return fmean(values), stdev(values) if len(values) > 1 else 0.0


def cell(reports: Sequence[Report], *keys: str, part: str = "test") -> str:
    form = "{:.2f} ± {:.2f}" if len(reports) > 1 else "{:.2f}"
    return " / ".join(form.format(*percent(reports, key, part)) for key in keys)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def main(description: str | None, *experiments: Callable[[Lab], None]) -> None:
    def command() -> None:
        by_name = {experiment.__name__: experiment for experiment in experiments}
        parser = Parser(description, " ".join(f"{n}: {e.__doc__}" for n, e in by_name.items()))
        parser.add_argument("experiment", choices=[*by_name, "all"])
        parser.add_argument("--seeds", type=int, default=3, help="seeds 0 to N − 1 (default: 3)")
        parser.add_argument("--datasets", nargs="+", type=str.lower, metavar="NAME", help="only these")
        parser.add_argument("--quick", action="store_true", help="a trial on the toy graph; its numbers mean nothing")
        parser.add_argument("--out", type=Path, default=ROOT / "experiments" / "output", help="pictures and kept runs")
        flags = parser.parse_args()
        if flags.seeds < 1:
            raise InputError("--seeds must be at least 1")
        lab = Lab(flags.out, flags.seeds, flags.quick, flags.datasets)
        for experiment in experiments if flags.experiment == "all" else [by_name[flags.experiment]]:
            print(f"{experiment.__doc__}\n", flush=True)
            experiment(lab)

    sys.exit(run_command(command))
