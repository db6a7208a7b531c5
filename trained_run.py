"""`Run`: a trained model with its outputs, which can be saved and read back."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from data import HeteroGraph, InputError
from hagnn_tools.runs import files, model_file, new_nodes, predictions
from hagnn_tools.runs.blueprint import Blueprint, Model, Weights
from hagnn_tools.runs.planning import on_a_sound_path
from hagnn_tools.runs.report import mean_lines, seed_lines, summarize
from hagnn_tools.settings import AFTER_TRAINING, Config
from hagnn_tools.shell import Progress
from hagnn_tools.tables.scaling import Scaling
from hagnn_tools.tasks.decisions import Outputs
from hagnn_tools.tasks.metrics import Report


@dataclass
class Run:
    """One seed's model. `train.train` returns it, and `Run.load` reads it back."""

    blueprint: Blueprint
    weights: Weights
    report: Report  # its entry in results.json
    grown: HeteroGraph  # the graph with the nodes or links that training did not see; it is the one predicted on
    results: Report = field(default_factory=dict)  # all of results.json
    arrivals: Report = field(default_factory=dict)  # about the last new nodes that `outputs` met

    def __repr__(self) -> str:
        return "\n".join([f"{self.config.model.upper()}, task {self.config.task}", *seed_lines(self.report)])

    @property
    def config(self) -> Config:
        return self.blueprint.config

    @property
    def graph(self) -> HeteroGraph:
        """All that training saw."""
        return self.blueprint.graph

    @cached_property
    def model(self) -> Model:
        return self.blueprint.with_weights(self.weights)

    @cached_property
    def preparation(self) -> new_nodes.Preparation:
        return new_nodes.prepare(self.blueprint, self.model)

    def method(self, graph: HeteroGraph) -> str:
        """How this graph's new nodes are embedded: by the model itself, "forward", or by MSGCN's sampling."""
        if self.config.model == "hagnn" or graph.num_nodes == self.graph.num_nodes:
            return "forward"
        return self.preparation.method if self.config.new_nodes == "auto" else self.config.new_nodes

    def outputs(self, graph: HeteroGraph | None = None) -> Outputs:
        """For each of the task's types, every node's embedding and class probabilities.

        Another graph must be numbered as `new_nodes.align` does it.
        """
        graph = graph or self.grown
        if graph is self.graph:
            vectors = self.blueprint.vectors(self.model)
            rows = {t: vectors[graph.numbers(t)] for t in self.blueprint.types}
        else:
            method, important = self.method(graph), self.preparation.important
            start = time.perf_counter()
            rows = new_nodes.embed(self.blueprint, self.weights, graph, method, important)
            if graph.num_nodes != self.graph.num_nodes:
                self.arrivals = {"seconds": time.perf_counter() - start, "method": method}
                self.arrivals |= new_nodes.count(self.blueprint, graph)
        classes = max(1, len(self.graph.classes))
        return {t: (x[:, :-classes], x[:, -classes:]) for t, x in rows.items()}

    def table(self, graph: HeteroGraph, outputs: Outputs, heads: slice = slice(None)) -> list[tuple]:
        """The rows of predictions.csv, with its header."""
        calibration = self.report.get("calibration", [1.0, 0.0])
        if self.config.task == "link":
            return list(predictions.link_rows(graph, self.blueprint, self.weights, outputs, calibration, heads))
        labelled = graph if graph is self.grown else self.graph
        _, p = outputs[labelled.target]
        return list(predictions.class_rows(graph, labelled, p, calibration, self.config.allow_empty))

    def predictions(self, graph: HeteroGraph | None = None) -> list[tuple]:
        """(id, prediction, confidence) for each target node, or for each head's best new links."""
        return [row[:3] for row in self.table(graph or self.grown, self.outputs(graph))[1:]]

    def write(self, out: Path, *names: str, graph: HeteroGraph | None = None) -> None:
        """Write these files into a folder that has been claimed, all or none."""
        shown = graph or self.grown
        outputs = cache(partial(self.outputs, shown))

        def model(file: IO[bytes]) -> None:
            parts = vars(self.blueprint) | {"report": self.report, "method": self.preparation.method}
            parts["grown"] = None if self.grown is self.graph else self.grown
            weights = {name: w.cpu() for name, w in self.weights.items()}
            model_file.write(file, parts, weights=weights, important=self.preparation.important)

        def embeddings(file: IO[bytes]) -> None:
            arrays: dict[str, Any] = {}
            for prefix, t in zip(("", "tail_"), self.blueprint.types, strict=False):
                arrays |= {prefix + "ids": shown.node_ids(t), prefix + "embeddings": outputs()[t][0].numpy()}
            np.savez(file, **arrays)

        writers: files.Writers = {
            "model.pt": model,
            "results.json": lambda file: file.write(json.dumps(self.results, indent=1).encode()),
            "predictions.csv": lambda file: file.write(predictions.as_csv(self.table(shown, outputs())).encode()),
            "embeddings.npz": embeddings,
        }
        files.write(out, {name: writers[name] for name in names})

    def conclude(self, config: Config, reports: list[Report], progress: Progress, out: Path | None) -> None:
        """Sum up all seeds' reports, and write this run into a folder that has been claimed."""
        self.results = summarize(config, reports) | {"notes": self.graph.notes, "saved_seed": self.config.seed}
        if out:  # the model comes first, since ranking every head can take minutes
            self.write(out, *files.MODEL_FILES)
        progress.show(mean_lines(config, self.results))
        if out:
            if config.model == "msgcn" and config.new_nodes == "auto":
                progress.show([f'new nodes will be embedded as with `new_nodes="{self.preparation.method}"`'])
            progress.say(f"writing seed {self.config.seed}'s predictions to {out}")
            self.write(out, *files.PREDICTION_FILES)

    def save(self, folder: Path | str) -> None:
        """Write model.pt, which holds the graph too, so that it needs no other file."""
        out = Path(folder)
        with files.claim(out, [], overwrite=False):
            # Files of another run would be taken for this one's, so those are written anew. Nothing else is.
            others = [name for name in files.OUTPUT_FILES[1:] if (out / name).exists()]
            if others and not (out / "model.pt").exists():
                raise InputError(f"{out} holds {others[0]}, but no run that it belongs to; choose another folder")
            self.write(out, "model.pt", *others)

    @staticmethod
    def load(folder: Path | str, **changes: Any) -> "Run":
        """Read a saved run. `changes` replace settings that training did not use, such as `device`."""
        for name in changes:
            if name not in AFTER_TRAINING:
                raise InputError(f"{name!r} is not a setting that may change now: {', '.join(AFTER_TRAINING)}")
        path = files.find_model(Path(folder))
        saved = model_file.read(path)
        config = on_a_sound_path(Config.of(saved["config"] | {"device": "auto"} | changes), Progress().say)
        # JSON has turned the tuples into lists, and the scalings into dictionaries.
        scalings = {t: Scaling(**fitted) for t, fitted in saved["scalings"].items()}
        paths = [tuple(x if isinstance(x, str) else tuple(x) for x in stops) for stops in saved["metapaths"]]
        groups = [list(map(tuple, group)) for group in saved["groups"]]
        blueprint = Blueprint(config, saved["graph"], saved["classes"], scalings, paths, groups)
        run = Run(blueprint, saved["weights"], saved["report"], saved["grown"] or saved["graph"])
        run.preparation = new_nodes.Preparation(saved["method"], saved["important"])
        run.results = summarize(config, [run.report])
        with suppress(OSError, ValueError):  # the other seeds' scores are only there
            run.results = json.loads(path.with_name("results.json").read_bytes())
        return run
