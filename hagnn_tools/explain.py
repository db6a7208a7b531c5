"""`predict.py --explain`: what one node's prediction rests on."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph, InputError
from hagnn_tools.grown import known_neighbors
from hagnn_tools.kernels import Blocks
from hagnn_tools.models import Blueprint, Encoder, LinkModel

SHOWN = 10  # neighbours in a table


def find_node(graph: HeteroGraph, first_type: str, name: str) -> tuple[str, int]:
    """The type and index of `ID` or `TYPE:ID`."""
    kind, _, rest = name.partition(":")
    named = [(t, rest) for t in graph.num_nodes if t.lower() == kind.lower()]
    for t, node in [(first_type, name), *named, *((t, name) for t in graph.num_nodes)]:
        if node in (ids := graph.node_ids(t)):
            return t, ids.index(node)
    raise InputError(f"--explain: no node has the id {name!r}")


def node_names(graph: HeteroGraph, *types: str) -> list[str]:
    """How to show each node of these types (default: all)."""
    return [
        f"{t} {node}" + f" ({name})" * bool(name)
        for t in types or graph.num_nodes
        for node, name in zip(graph.node_ids(t), graph.names.get(t) or [""] * graph.num_nodes[t], strict=True)
    ]


def strongest(names: Sequence[str], neighbors: Any, columns: dict[str, Any]) -> Iterator[str]:
    """A table of the neighbours with the largest values in the first column."""
    order = np.argsort(-np.asarray(next(iter(columns.values()))), kind="stable")
    yield "".join(f"{title:>10}" for title in columns) + f"  neighbour ({min(SHOWN, len(order))} of {len(order):,})"
    for i in order[:SHOWN]:
        values = (column[i].item() for column in columns.values())
        yield "".join(f"{x:10.4f}" if isinstance(x, float) else f"{x:10,}" for x in values) + f"  {names[neighbors[i]]}"


@torch.no_grad()
def edges_into(model: hagnn.HAGNN, layer: Any, rows: Sequence[int]) -> dict[str, torch.Tensor]:
    """`model.attention()` for one layer and a few nodes, with the graph's own values on those edges."""
    calls: list[Any] = []
    with layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        model.eval().embed()
    for h, graph in calls:
        graph = graph.plain(np.array(rows)).to(h.device) if isinstance(graph, Blocks) else graph
        values = layer.weights(layer.W(h), graph) | dict(graph.named_buffers())
        chosen = torch.isin(graph.v, graph.v.new_tensor(rows))
        return {name: x[chosen].cpu() for name, x in values.items() if name != "starts"}
    return {}


def _attention(model: hagnn.HAGNN, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    if t not in model.intra:
        yield f"\nType {t} has no fused graph in this run."
    for layer in model.intra[t][-1].modules() if t in model.intra else ():
        if isinstance(layer, hagnn.IntraLayer):
            w = edges_into(model, layer, [i])
            yield "\nIn the fused graph (last intra-type layer), where η = (1 − β)·α + β·δ̃:"
            columns = {"η": w["eta"], "α": w["alpha"], "δ̃": w["delta_tilde"], "paths": w["delta"]}
            yield from strongest(node_names(graph, t), w["u"], columns)
    if w := edges_into(model, model.inter[-1], [int(model.nodes[t][i])]):
        yield "\nIn the original graph (last inter-type layer, mean of the heads):"
        yield from strongest(node_names(graph), w["u"], {"α": w["alpha"].mean(1)})


def _fusion(model: msgcn.MSGCN, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    v = int(model.nodes[t][i])
    yield f"\nEach relation's share in the fusion ({model.settings.fusion}):\n{'share':>10}{'degree':>10}  relation"
    for w, group in zip(model.w[:, v], model.groups, strict=True):
        degree = int(ops.row_sums(msgcn.decompose(graph.edge_index_dict, graph.num_nodes, [group])[0])[v])
        yield f"{w / model.w[:, v].sum():10.4f}{degree:10,}  {' + '.join(map('__'.join, group))}"


def weights(model: Encoder | LinkModel, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    """The weights that the model's equations give this node's neighbours or relations."""
    model = model.encoder if isinstance(model, LinkModel) else model
    return _attention(model, graph, t, i) if isinstance(model, hagnn.HAGNN) else _fusion(model, graph, t, i)


def new_node(blueprint: Blueprint, important: torch.Tensor, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    old, config = blueprint.graph, blueprint.config
    v, u = known_neighbors(graph, old, t).indices()
    if not len(neighbors := u[v == i - old.num_nodes[t]]):
        yield "\nThis node is new and has no known neighbour, so only its own content counts."
        return
    yield f"\nThis node is new. It averages {config.samples} samples of its known neighbours (Eq. 13):"
    yield from strongest(
        node_names(old), neighbors, {"weight": torch.where(torch.isin(neighbors, important), config.w1, 1.0)}
    )
