"""`predict.py --explain`: what one node's prediction rests on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph, InputError
from hagnn_tools.features import feature_names, model_inputs
from hagnn_tools.grown import known_neighbors
from hagnn_tools.kernels import Blocks
from hagnn_tools.matrices import undirected
from hagnn_tools.models import Blueprint, Encoder, LinkModel

SHOWN = 10  # neighbours in a table


def find_node(graph: HeteroGraph, first_type: str, name: str) -> tuple[str, int]:
    """The type and index of the node with this id, or else this name. `TYPE:` may stand before either."""
    kind, _, rest = name.partition(":")
    named = [(t, rest) for t in graph.num_nodes if t.lower() == kind.lower()]
    tries = [(first_type, name), *named, *((t, name) for t in graph.num_nodes)]
    for t, node in tries:
        if node in (ids := graph.node_ids(t)):
            return t, ids.index(node)
    for t, node in tries:
        fits = [i for i, own in enumerate(graph.names.get(t, ())) if own and own.casefold() == node.casefold()]
        if len(fits) == 1:
            return t, fits[0]
        if fits:
            raise InputError(f"--explain: {node!r} is the name of {', '.join(graph.node_ids(t)[i] for i in fits[:9])}")
    raise InputError(f"--explain: no node has the id or name {name!r}")


def node_names(graph: HeteroGraph, *types: str) -> list[str]:
    """How to show each node of these types (default: all)."""
    return [
        f"{t} {node}" + f" ({name})" * bool(name)
        for t in types or graph.num_nodes
        for node, name in zip(graph.node_ids(t), graph.names.get(t) or [""] * graph.num_nodes[t], strict=True)
    ]


def strongest(names: Sequence[str], neighbors: Any, columns: dict[str, Any], of: str = "neighbour") -> Iterator[str]:
    """A table of the neighbours with the largest sizes in the first column."""
    order = np.argsort(-np.abs(next(iter(columns.values())).numpy()), kind="stable")
    yield "".join(f"{title:>10}" for title in columns) + f"  {of} ({min(SHOWN, len(order))} of {len(order):,})"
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


def moves(blueprint: Blueprint, model: Encoder | LinkModel, graph: HeteroGraph, i: int, tail: int) -> Iterator[str]:
    """Gradient × input: how far each node's vector and each column moved node i's prediction, or its link to `tail`."""
    old, t = blueprint.graph, blueprint.types[0]
    encoder, v = model.encoder if isinstance(model, LinkModel) else model, model.nodes[t][i]
    parts, h = encoder.projections if isinstance(encoder, hagnn.HAGNN) else encoder.content, dict[str, Any]()
    with ExitStack() as hooks:
        for s in graph.num_nodes:
            hooks.enter_context(parts[s].register_forward_hook(lambda _, __, out, s=s: h.setdefault(s, 1 * out)))
        logits = model(torch.stack([v, model.nodes[blueprint.types[-1]][tail]]))[0]
    if isinstance(model, LinkModel):
        margin, goal = logits[1], "the first link"
    else:
        first, second = logits.topk(2).indices.tolist()
        margin, goal = logits[first] - logits[second] * (old.y.dim() == 1), old.classes[first]
        p = logits.softmax(0) if old.y.dim() == 1 else logits.sigmoid()
        yield f"runner-up: {old.classes[second]}, probability {p[second].item():.4f}"
    gradients = torch.autograd.grad(margin, [*h.values(), *(parts[s].W for s in h)], materialize_grads=True)
    by_node = dict(zip(h, gradients, strict=False))
    effect, names = torch.cat([(by_node[s] * h[s]).sum(1) for s in graph.num_nodes]).detach().cpu(), node_names(graph)
    known = old.labelled.nonzero()[:, 0]
    for node, row in zip(known.tolist(), old.label_rows(known), strict=True):
        names[model.nodes[old.target][node]] += f", labelled {'|'.join(old.classes[c] for c in row.nonzero()[:, 0])}"
    near = torch.zeros(len(effect), dtype=torch.bool)
    near[undirected(graph)[[int(v)]].indices], near[v] = True, True
    names[v] += " (itself)"
    yield f"\nWhat speaks for (+) and against (−) {goal}, in logits:"
    for title, nodes in (
        ("neighbour", near.nonzero()[:, 0]),
        ("node further away", (~near & (effect != 0)).nonzero()[:, 0]),
    ):
        yield from strongest(names, nodes, {"effect": effect[nodes]}, title) if len(nodes) else ()
    for s, gradient in zip(h, gradients[len(h) :], strict=True):
        if columns := feature_names(old, s, blueprint.config):
            # A row of W belongs to one column, so its gradient × input sums that column over all nodes.
            effects = {"effect": (gradient * parts[s].W).sum(1).detach().cpu()}
            if s == t:
                x = ops.as_tensor(model_inputs(graph, old, blueprint.config)[t][[i]]).to_dense()[0]
                effects = {"own": x * (parts[t].W @ by_node[t][i]).detach().cpu()} | effects
            yield from strongest(columns, range(len(columns)), effects, f"column of {s}")
