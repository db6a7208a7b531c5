"""`Run`: a trained model with its outputs, which can be saved and read back."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from data import NO_NODES, HeteroGraph, InputError
from hagnn_tools import grown, predictions, run_files
from hagnn_tools.grown import Outputs
from hagnn_tools.models import Blueprint, Encoder, LinkModel, checked
from hagnn_tools.report import summarize
from hagnn_tools.settings import AFTER_TRAINING, Config
from hagnn_tools.shell import Progress


@dataclass
class Run:
    """One seed's model. `train.train` returns it, and `Run.load` reads it back."""

    blueprint: Blueprint
    weights: dict[str, Tensor]
    report: dict[str, Any]  # its entry in results.json
    grown: HeteroGraph | None = None  # after an inductive run, the graph with its hidden nodes
    known: Tensor | None = None  # for MSGCN's §5.2: every known node's embedding and class probabilities
    important: Tensor = NO_NODES  # and the important nodes' numbers
    results: dict[str, Any] = field(default_factory=dict)  # after training: all of results.json
    new_nodes: dict[str, float] = field(default_factory=dict)  # about the last call of `outputs` that met any

    @property
    def config(self) -> Config:
        return self.blueprint.config

    @property
    def graph(self) -> HeteroGraph:
        """All that training saw."""
        return self.blueprint.graph

    @cached_property
    def model(self) -> Encoder | LinkModel:
        model = self.blueprint.with_weights(self.weights)
        self.weights = model.state_dict()
        return model

    def model_on(self, graph: HeteroGraph) -> Encoder | LinkModel:
        return self.model if graph is self.graph else self.blueprint.with_weights(self.weights, graph)

    def align(self, graph: HeteroGraph) -> HeteroGraph:
        """A grown graph, numbered as the methods below need it."""
        return grown.align(graph, self.graph)

    def samples_new_nodes(self, graph: HeteroGraph) -> bool:
        grew = graph.num_nodes != self.graph.num_nodes
        return grew and self.config.model == "msgcn" and self.config.new_nodes != "forward"

    def outputs(self, graph: HeteroGraph | None = None) -> Outputs:
        """For each of the task's types, every node's embedding and class probabilities."""
        graph, old, start = graph or self.grown or self.graph, self.graph, time.perf_counter()
        sizes = {t: graph.num_nodes[t] for t in self.blueprint.types}
        if self.samples_new_nodes(graph):
            part, H = grown.known_part(graph, old), self.known
            if part is not old or H is None:
                H = grown.vectors(self.model_on(part), old)
            rows = grown.sampled(self.blueprint, self.weights, graph, H, self.important)
        else:
            vectors = grown.vectors(self.model_on(graph), old, grown.nodes_of(graph, list(sizes)))
            rows = dict(zip(sizes, vectors.split(list(sizes.values())), strict=True))
        if graph.num_nodes != old.num_nodes:
            self.new_nodes = {"seconds": time.perf_counter() - start, **grown.count_new(self.blueprint, graph)}
        classes = max(1, len(old.classes))
        return {t: (x[:, :-classes], x[:, -classes:]) for t, x in rows.items()}

    def table(self, graph: HeteroGraph, outputs: Outputs, heads: slice = slice(None)) -> list[predictions.Row]:
        """The rows of predictions.csv, with its header."""
        if self.config.task != "link":
            labelled = graph if graph is self.grown else self.graph
            return list(predictions.class_rows(graph, labelled, outputs[labelled.target][1]))
        decoder, scale = self.blueprint.decoder(self.weights), self.report.get("calibration", [1.0, 0.0])
        return list(predictions.link_rows(graph, self.graph, decoder, outputs, scale, heads))

    def predictions(self, graph: HeteroGraph | None = None) -> list[tuple[str, str, float]]:
        """(id, prediction, confidence) for each target node, or for each head's best new links."""
        graph = graph or self.grown or self.graph
        return [row[:3] for row in self.table(graph, self.outputs(graph))[1:]]

    def files(self, *names: str, graph: HeteroGraph | None = None) -> run_files.Writers:
        """What writes each of these files."""
        graph = graph or self.grown or self.graph
        outputs = cache(partial(self.outputs, graph))

        def model(file: IO[bytes]) -> None:
            text: dict[str, Any] = {"config": asdict(self.config), "report": self.report}
            text.update(metapaths=self.blueprint.metapaths, groups=self.blueprint.groups)
            parts = {"graph": self.graph, "grown": self.grown, "known": self.known, "important": self.important}
            run_files.write_model(file, text, weights={name: w.cpu() for name, w in self.weights.items()}, **parts)

        writers: run_files.Writers = {
            "model.pt": model,
            "predictions.csv": lambda file: file.write(predictions.as_csv(self.table(graph, outputs())).encode()),
            "embeddings.npz": lambda file: predictions.write_embeddings(file, self.blueprint.types, graph, outputs()),
            "results.json": lambda file: file.write(json.dumps(self.results, indent=1).encode()),
        }
        return {name: writers[name] for name in names}

    def save(self, folder: Path | str) -> None:
        """Write model.pt, which holds the graph too, so that it needs no other file."""
        folder = Path(folder)
        with run_files.claim(folder, ["model.pt"], overwrite=True):
            # Files of another run would be taken for this one's, so those are written anew too.
            others = [name for name in run_files.OUTPUT_FILES[1:] if (folder / name).exists()]
            run_files.write(folder, self.files("model.pt", *others))

    @staticmethod
    def load(folder: Path | str, **changes: Any) -> Run:
        """Read a saved run. `changes` replace settings that training did not use, such as `device`."""
        for name in changes.keys() - AFTER_TRAINING:
            raise InputError(f"{name!r} is not a setting that may change after training: {', '.join(AFTER_TRAINING)}")
        saved = run_files.read_model(Path(folder))
        config = checked(Config(**{**saved["config"], "device": "auto", **changes}), Progress().say)
        groups = [[tuple(relation) for relation in group] for group in saved["groups"]]
        paths = [tuple(x if isinstance(x, str) else tuple(x) for x in path) for path in saved["metapaths"]]
        blueprint = Blueprint(config, saved["graph"], paths, groups)
        run = Run(blueprint, saved["weights"], saved["report"], saved["grown"], saved["known"], saved["important"])
        run.known = None if config.plain else run.known  # the model files may have been edited since
        run.results = summarize(config, [run.report])
        with suppress(OSError, ValueError):  # the other seeds' scores are only there
            run.results = json.loads(Path(folder, "results.json").read_bytes())
        return run
