"""Use a saved run: print its predictions, apply it to a grown graph, or explain one node."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import catalog
import hagnn
import msgcn
from command_shell import Progress, prepare_folder, run_command
from data import HeteroGraph, InputError
from run_config import Parser
from trained_run import NEW_NODES, Run, as_csv

SHOWN = 10  # neighbours in an explanation


def find_node(run: Run, graph: HeteroGraph, name: str) -> tuple[str, int]:
    """The type and index of `ID`, which is of the task's first type, or of `TYPE:ID`."""
    kind, _, rest = name.partition(":")
    for t, node in [(run.types[0], name), (kind.lower(), rest), *((t, name) for t in graph.num_nodes)]:
        if t in graph.num_nodes and node in (ids := graph.node_ids(t)):
            return t, ids.index(node)
    raise InputError(f"--explain: no node has the id {name!r}")


def node_names(graph: HeteroGraph, types: Sequence[str]) -> list[str]:
    """How to show each node of these types."""
    return [
        f"{t} {node}" + f" ({name})" * bool(name)
        for t in types
        for node, name in zip(graph.node_ids(t), graph.names.get(t) or [""] * graph.num_nodes[t], strict=True)
    ]


def strongest(names: Sequence[str], neighbors: Any, columns: dict[str, Any]) -> Iterator[str]:
    """A table of the neighbours with the largest values in the first column."""
    order = np.argsort(-np.asarray(next(iter(columns.values()))), kind="stable")
    yield "".join(f"{title:>10}" for title in columns) + f"  neighbour ({min(SHOWN, len(order))} of {len(order):,})"
    for i in order[:SHOWN]:
        values = (column[i].item() for column in columns.values())
        yield "".join(f"{x:10.4f}" if isinstance(x, float) else f"{x:10,}" for x in values) + f"  {names[neighbors[i]]}"


def explain_hagnn(model: Any, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    model.embed(torch.arange(sum(graph.num_nodes.values())))  # each layer keeps its scores
    phase = model.intra[list(graph.num_nodes).index(t)]
    if not len(phase):
        yield f"\nType {t} has no fused graph in this run."
    for layer in phase[-1:].modules():
        if isinstance(layer, hagnn.IntraLayer):
            w = layer.weights(i)
            yield "\nIn the fused graph (last intra-type layer), where η = (1 − β)·α + β·δ̃:"
            columns = {"η": w["eta"], "α": w["alpha"], "δ̃": w["delta_tilde"], "paths": w["delta"]}
            yield from strongest(node_names(graph, [t]), w["neighbor"], columns)
    if hasattr(attention := model.inter[-1].attention, "last_scores"):
        neighbors = model.original[[v := int(model.nodes[t][i])]].indices
        yield "\nIn the original graph (last inter-type layer, mean of the heads):"
        yield from strongest(
            node_names(graph, list(graph.num_nodes)), neighbors, {"α": attention.alpha(v, neighbors).mean(1)}
        )


def explain_msgcn(model: Any, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    v = int(model.nodes[t][i])
    subgraphs = msgcn.decompose(graph.edge_index_dict, graph.num_nodes, model.groups)
    shares = model.w[:, v] / model.w[:, v].sum()
    yield f"\nEach relation's share in the fusion ({model.settings.fusion}):\n{'share':>10}{'degree':>10}  relation"
    for share, A, group in zip(shares, subgraphs, model.groups, strict=True):
        yield f"{share:10.4f}{A[[v]].nnz:10,}  {' + '.join(map('__'.join, group))}"
    row: Any = sum(share * msgcn.normalize(A)[[v]] for share, A in zip(shares, subgraphs, strict=True))
    row.eliminate_zeros()
    yield "\nIn the last layer, over all relations:"
    yield from strongest(node_names(graph, list(graph.num_nodes)), row.indices, {"weight": row.data})


@torch.no_grad()
def explain(run: Run, graph: HeteroGraph, name: str) -> Iterator[str]:
    """The node's prediction and strongest neighbours, as lines."""
    t, i = find_node(run, graph, name)
    own_id = graph.node_ids(t)[i]
    yield node_names(graph, [t])[i]
    for node, prediction, confidence in run.predictions(graph) if t == run.types[0] else ():
        if node == own_id:
            yield f"prediction: {prediction or '(no label)'}, confidence {confidence:.4f}"
    if run.samples_new_nodes(graph) and i >= run.graph.num_nodes[t]:
        neighbors = run.known_neighbors(graph, t)[[i - run.graph.num_nodes[t]]].indices
        if not len(neighbors):
            yield "\nThis node is new and has no known neighbour, so only its own content counts."
            return
        weight = np.where(np.isin(neighbors, run.important.numpy()), run.important_weight, 1.0)
        yield f"\nThis node is new. It averages {run.config.samples} samples of its known neighbours (Eq. 13):"
        yield from strongest(node_names(run.graph, list(graph.num_nodes)), neighbors, {"weight": weight})
    else:
        graph = run.graph if run.samples_new_nodes(graph) else graph
        yield from (explain_hagnn if run.config.model == "hagnn" else explain_msgcn)(run.model_on(graph), graph, t, i)


def command(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the --out folder of a training run")
    parser.add_argument("--dataset", metavar="PATH", help="a grown graph (default: the graph that the run holds)")
    parser.add_argument("--explain", metavar="ID", help="list this node's strongest neighbours; TYPE:ID for any type")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write predictions and embeddings here, not to the screen"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the predictions that are in --out")
    parser.add_settings("device", "new_nodes", "samples", "important_weight")
    given, progress = vars(parser.parse_args(arguments)), Progress()
    folder, dataset, node, out, overwrite = (given.pop(k) for k in ("run", "dataset", "explain", "out", "overwrite"))
    if out and node is not None:
        raise InputError("--explain prints its answer, and does not go with --out")
    run = Run.load(folder, **given)
    if run.config.model == "hagnn" and given.keys() - {"device"}:
        raise InputError("--new-nodes, --samples and --important-weight are MSGCN's; this run is HAGNN's")
    graph = run.align(catalog.load(dataset, say=progress.say)) if dataset else run.grown or run.graph
    for note in graph.notes if dataset else ():
        progress.say(f"note: {note}")
    if node is not None:
        print(*explain(run, graph, node), sep="\n")
    elif out:
        prepare_folder(out, ("predictions.csv", "embeddings.npz"), overwrite)
        run.write_predictions(out, graph)
    else:
        print(as_csv(run.predictions(graph)), end="")
    if run.new_nodes:
        progress.say(NEW_NODES.format(**run.new_nodes))


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
