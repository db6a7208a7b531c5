"""A model with the graph it was trained on: building it, using it on new nodes, and its files."""

from __future__ import annotations

import csv
import io
import json
import pickle
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import graph_ops as ops
import hagnn
import msgcn
from data import NO_EDGES, NO_NODES, HeteroGraph, InputError, Relation, atomic
from graph_tasks import embed_types
from hagnn_variants import VARIANTS
from run_config import Config

FORMAT = 1  # of model.pt
OUTPUT_FILES = ("model.pt", "predictions.csv", "embeddings.npz", "results.json")
NEW_NODES = "{count:,} new nodes took {seconds:.3f} s; {without_known_neighbor:,} had no known neighbour"
CANDIDATES = 10  # new links listed for each head


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this machine has no GPU that torch can use")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def standardize(x: Tensor, known: Tensor) -> Tensor:
    """Bring each column to mean 0 and deviation 1 over `known`, with 0 in empty cells.

    A column that is mostly 0, such as a word's count, keeps its zeros, and its other values get a
    root mean square of 1. Centred, a rare word would outweigh all common ones.
    """
    filled = (~known.isnan()).sum(0)
    non_zero = filled - (known == 0).sum(0)
    sparse = non_zero < 0.2 * filled
    centre = torch.where(sparse, 0, known.nanmean(0))
    deviation = ((known - centre).square_().nansum(0) / torch.where(sparse, non_zero, filled)).sqrt()
    scale = torch.where(deviation > 1e-12 * centre.abs(), 1 / deviation, 0)
    return (x - centre).mul_(scale).nan_to_num_(0).clamp_(-1e30, 1e30).float()


def model_inputs(graph: HeteroGraph, trained_on: HeteroGraph, config: Config) -> dict[str, ops.Features]:
    """The features that the model reads. Whatever is fitted to them comes from `trained_on` alone."""
    x_dict = {}
    for i, (t, n) in enumerate(graph.num_nodes.items()):
        known = trained_on.num_nodes[t]
        if t in graph.x_dict and (config.features == "given" or (config.features == "target" and t == graph.target)):
            x = graph.x_dict[t]
            if t in graph.columns:
                x = standardize(x, trained_on.x_dict[t])
            if config.row_sum:
                scale = (config.row_sum / np.asarray(abs(x).sum(1)).clip(min=config.row_sum))[:, None]
                x = x * torch.from_numpy(scale) if isinstance(x, Tensor) else sp.csr_array(x * scale)
            x_dict[t] = x
        elif config.model == "msgcn" and config.features == "ids":
            x_dict[t] = sp.eye_array(n, known, dtype=np.float32, format="csr")
        elif config.model == "msgcn":  # a new node gets the mean of random content, which is 0
            x_dict[t] = torch.nn.functional.pad(msgcn.random_content(known, (config.seed, i)), (0, 0, 0, n - known))
        elif n > known:
            raise InputError(
                f"HAGNN learnt a vector for each {t}, so it cannot embed the {n - known:,} new ones, such as "
                f"{graph.node_ids(t)[known]!r}. Train again on the grown graph, or use --model msgcn"
            )
    return x_dict


@dataclass
class Run:
    """One seed's model. `train.train` returns it, and `Run.load` reads it back."""

    config: Config
    graph: HeteroGraph  # all that training saw
    metapaths: Sequence[hagnn.Metapath] = ()
    groups: Sequence[Sequence[Relation]] = ()  # MSGCN's subgraphs
    grown: HeteroGraph | None = None  # after an inductive run, the graph with its hidden nodes
    important: Tensor = NO_NODES  # MSGCN's important nodes, by number
    report: dict[str, Any] = field(default_factory=dict)  # its entry in results.json

    def __post_init__(self) -> None:
        self.model = self.build(self.graph)
        self.new_nodes: dict[str, float] = {}  # about the last call of `outputs` that met any

    @property
    def important_weight(self) -> float:
        """w₁ in MSGCN's Eq. 13. At 1 it is Eq. 9."""
        return self.config.important_weight if self.config.new_nodes == "weighted" else 1.0

    @property
    def types(self) -> list[str]:
        """The node types that the task is about."""
        return list(self.graph.link[::2]) if self.config.task == "link" and self.graph.link else [self.graph.target]

    def build(self, graph: HeteroGraph) -> Any:
        """An untrained model of this run's shape, on `graph`."""
        config, classes = self.config, max(1, len(self.graph.classes))
        inputs = model_inputs(graph, self.graph, config), graph.edge_index_dict, graph.num_nodes
        model: Any
        if config.model == "hagnn":
            model = VARIANTS[config.variant](*inputs, self.metapaths, classes, config.settings(hagnn.Settings))
        else:
            model = msgcn.MSGCN(*inputs, classes, config.settings(msgcn.Settings), self.groups)
        if config.task == "link":
            model.decoder = hagnn.LinkDecoder(model.width)
        return model.to(pick_device(config.device))

    def model_on(self, graph: HeteroGraph) -> Any:
        """The trained weights on `graph`, which starts with the training graph's nodes."""
        if graph is self.graph:
            return self.model.eval()
        model = self.build(graph)
        model.load_state_dict(self.model.state_dict())
        return model.eval()

    def samples_new_nodes(self, graph: HeteroGraph) -> bool:
        grew = graph.num_nodes != self.graph.num_nodes
        return grew and self.config.model == "msgcn" and self.config.new_nodes != "forward"

    def _with_probabilities(self, z: Tensor) -> Tensor:
        logits = self.model.classify(z)
        return torch.cat([z, logits.softmax(1) if self.graph.y.dim() == 1 else logits.sigmoid()], 1).cpu()

    @torch.no_grad()
    def outputs(self, graph: HeteroGraph | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """For each of the task's types, every node's embedding and class probabilities."""
        graph, start = graph or self.grown or self.graph, time.perf_counter()
        if self.samples_new_nodes(graph):
            rows = self._sampled(graph)
        else:
            rows = {t: self._with_probabilities(z) for t, z in embed_types(self.model_on(graph), self.types).items()}
        if new := sum(graph.num_nodes[t] - self.graph.num_nodes[t] for t in rows):
            seconds = time.perf_counter() - start
            alone = sum(np.count_nonzero(np.diff(self.known_neighbors(graph, t).indptr) == 0) for t in rows)
            self.new_nodes = {"count": new, "without_known_neighbor": int(alone), "seconds": seconds}
        return {t: (x[:, : self.model.width], x[:, self.model.width :]) for t, x in rows.items()}

    @torch.no_grad()
    def known_vectors(self) -> Tensor:
        """For every node of the training graph, its embedding and then its class probabilities."""
        return self._with_probabilities(self.model.eval().embed(torch.arange(sum(self.graph.num_nodes.values()))))

    def known_neighbors(self, graph: HeteroGraph, t: str) -> sp.csr_array:
        """The edges from type t's new nodes (rows) to all nodes of the training graph (columns)."""
        nodes, known = ops.number_nodes(graph.num_nodes), self.graph.num_nodes
        old = torch.cat([nodes[s][:n] for s, n in known.items()])
        return ops.undirected(graph.edge_index_dict, graph.num_nodes)[nodes[t][known[t] :].numpy()][:, old.numpy()]

    def _sampled(self, graph: HeteroGraph) -> dict[str, Tensor]:
        """MSGCN §5.2: known nodes keep their vectors, and new ones average some neighbours'."""
        H = self.known_vectors()
        important = torch.zeros(len(H), dtype=torch.bool).index_fill(0, self.important, True)
        # A node with no known neighbour has only its content: it goes through the model without edges.
        bare = self.model_on(replace(graph, edge_index_dict=dict.fromkeys(graph.edge_index_dict, NO_EDGES)))
        rows = {}
        for t in self.types:
            A = self.known_neighbors(graph, t)
            linked, new = torch.from_numpy(np.diff(A.indptr) > 0), H.new_empty(A.shape[0], H.shape[1])
            A_sample = msgcn.sample_neighbors(
                A[linked.numpy()], self.config.samples, np.random.default_rng(self.config.seed)
            )
            new[linked] = msgcn.embed_new_nodes(H, A_sample, important, self.important_weight)
            if not linked.all():
                new[~linked] = self._with_probabilities(bare.embed(bare.nodes[t][self.graph.num_nodes[t] :][~linked]))
            rows[t] = torch.cat([H[self.model.nodes[t]], new])
        return rows

    def align(self, graph: HeteroGraph) -> HeteroGraph:
        """A grown graph, renumbered by id to start with the training graph's nodes."""
        old = self.graph
        for relation in graph.edge_index_dict.keys() ^ old.edge_index_dict.keys():
            where = "new to the run" if relation in graph.edge_index_dict else "missing from the dataset"
            raise InputError(
                f"relation {'__'.join(relation)} is {where}; a run works on the relations it was trained on"
            )
        for t in old.num_nodes:
            number = {node: i for i, node in enumerate(graph.node_ids(t))}
            if gone := [node for node in old.node_ids(t) if node not in number]:
                raise InputError(
                    f"{len(gone):,} nodes of type {t} are gone, such as {gone[0]!r}; a graph may only grow"
                )
            order = [number.pop(node) for node in old.node_ids(t)] + list(number.values())
            graph = graph.select(t, torch.tensor(order, dtype=torch.long))
            had, has = (g.columns.get(t) or (g.x_dict[t].shape[1] if t in g.x_dict else 0) for g in (old, graph))
            if had != has:
                raise InputError(f"type {t} had the features {had} in training, and has {has} now")
        return replace(graph, num_nodes={t: graph.num_nodes[t] for t in old.num_nodes})

    # ------------------------------------------------------------ Predictions

    def predictions(self, graph: HeteroGraph | None = None) -> list[tuple[str, str, float]]:
        """(id, prediction, confidence) for each target node, or for each head's best new links."""
        graph = graph or self.grown or self.graph
        return list(self._rows(graph, self.outputs(graph)))

    def _rows(self, graph: HeteroGraph, outputs: dict[str, tuple[Tensor, Tensor]]) -> Iterator[tuple[str, str, float]]:
        ids, classes = graph.node_ids(self.types[0]), self.graph.classes
        if self.config.task == "link":
            yield from self._best_links(graph, *(outputs[t][0] for t in self.types))
        elif (p := outputs[self.types[0]][1]).numel() and self.graph.y.dim() == 1:
            yield from zip(ids, (classes[c] for c in p.argmax(1).tolist()), p.amax(1).tolist(), strict=True)
        else:  # several labels: the confidence is that of the least certain yes or no
            labels = ("|".join(classes[c] for c in np.flatnonzero(row)) for row in p.numpy() > 0.5)
            yield from zip(ids, labels, torch.maximum(p, 1 - p).amin(1).tolist(), strict=True)

    def _best_links(self, graph: HeteroGraph, z_head: Tensor, z_tail: Tensor) -> Iterator[tuple[str, str, float]]:
        (head, tail), nodes = self.types, ops.number_nodes(graph.num_nodes)
        assert self.graph.link
        links = torch.cat([graph.edge_index_dict[self.graph.link], self.graph.held_out], 1)
        known = ops.undirected({self.graph.link: links}, graph.num_nodes)
        known = ops.with_self_loops(known)[nodes[head].numpy()][:, nodes[tail].numpy()]
        heads, tails, step = graph.node_ids(head), graph.node_ids(tail), 2**22 // len(z_tail) + 1
        z_head = z_head @ self.model.decoder.W_r.detach().cpu()
        for start in range(0, len(z_head), step):
            logits = z_head[start : start + step] @ z_tail.T
            logits.numpy()[known[start : start + step].nonzero()] = -np.inf
            best, index = logits.topk(min(CANDIDATES, len(z_tail)))
            found = best.isfinite()
            rows = zip(
                found.nonzero()[:, 0].tolist(), index[found].tolist(), best[found].sigmoid().tolist(), strict=True
            )
            yield from ((heads[start + i], tails[j], p) for i, j, p in rows)

    def write_predictions(self, folder: Path, graph: HeteroGraph | None = None) -> None:
        graph = graph or self.grown or self.graph
        outputs = self.outputs(graph)
        with atomic(folder / "predictions.csv") as file:
            file.write(as_csv(list(self._rows(graph, outputs))).encode())
        arrays: dict[str, Any] = {}
        for prefix, t in zip(("", "tail_"), self.types, strict=False):
            arrays |= {f"{prefix}ids": np.array(graph.node_ids(t)), f"{prefix}embeddings": outputs[t][0].numpy()}
        with atomic(folder / "embeddings.npz") as file:
            np.savez(file, **arrays)

    # ------------------------------------------------------------ model.pt

    def save(self, folder: Path | str) -> None:
        """Write model.pt, which holds the graph too, so that it needs no other file."""
        text = {
            "config": asdict(self.config),
            "metapaths": self.metapaths,
            "groups": self.groups,
            "report": self.report,
        }
        saved = {
            "format": FORMAT,
            "text": json.dumps(text),
            "weights": {name: weight.cpu() for name, weight in self.model.state_dict().items()},
            "graph": self.graph.pack(),
            "grown": self.grown and self.grown.pack(),
            "important": self.important,
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        with atomic(Path(folder, "model.pt")) as file:
            torch.save(saved, file)

    @staticmethod
    def load(folder: Path | str, **changes: Any) -> Run:
        """Read a saved run. `changes` replace settings that training did not use, such as `device`."""
        path = Path(folder) if Path(folder).is_file() else Path(folder, "model.pt")
        if not path.is_file():
            raise InputError(f"{folder} holds no model.pt; name the --out folder of a training run")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            if saved["format"] > FORMAT:
                raise InputError(f"{path} has format {saved['format']}, from a newer release; upgrade to read it")
            text = json.loads(saved["text"])
            run = Run(
                Config(**text["config"] | {"device": "auto"} | changes),
                HeteroGraph.unpack(saved["graph"]),
                metapaths=[tuple(path) for path in text["metapaths"]],
                groups=[[tuple(relation) for relation in group] for group in text["groups"]],
                grown=saved["grown"] and HeteroGraph.unpack(saved["grown"]),
                important=saved["important"],
                report=text["report"],
            )
            run.model.load_state_dict(saved["weights"])
        except InputError:
            raise
        except (pickle.PickleError, RuntimeError, OSError, EOFError, LookupError, TypeError, ValueError):
            raise InputError(f"{path} is damaged, or is not a model file of this project") from None
        return run


def as_csv(predictions: Sequence[tuple[str, str, float]]) -> str:
    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
        return "'" + cell if re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell) else cell

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["id", "prediction", "confidence"])
    writer.writerows((as_text(node), as_text(label), f"{p:.4f}") for node, label, p in predictions)
    return text.getvalue()
