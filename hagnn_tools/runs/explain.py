"""`predict.py --explain`: what one node's prediction rests on."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import Tensor

import hagnn
import msgcn
from data import HeteroGraph, InputError
from hagnn_tools.fast.graphs import FusedGraph
from hagnn_tools.runs.blueprint import Blueprint, Model, encoder_of
from hagnn_tools.runs.new_nodes import known_neighbors
from hagnn_tools.tables import scaling
from hagnn_tools.tasks.links import LinkModel

SHOWN = 10  # rows of a table


def find_node(graph: HeteroGraph, first_type: str, name: str) -> tuple[str, int]:
    """The type and index of the node with this id, or else this name. `TYPE:` may stand before either."""
    kind, _, rest = name.partition(":")
    named = [(t, rest) for t in graph.num_nodes if t.lower() == kind.lower()]
    tries = [(first_type, name), *named, *((t, name) for t in graph.num_nodes)]
    for t, node in tries:
        with suppress(ValueError):
            return t, graph.node_ids(t).index(node)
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
        f"{t} {node} ({name})" if name else f"{t} {node}"
        for t in types or graph.num_nodes
        for node, name in zip(graph.node_ids(t), graph.names.get(t) or [""] * graph.num_nodes[t], strict=True)
    ]


def strongest(title: str, names: list[str], rows: Tensor, **columns: Tensor) -> Iterator[str]:
    """A table of the rows with the largest sizes in the first column."""
    order = next(iter(columns.values())).abs().argsort(descending=True, stable=True)
    yield "".join(f"{name:>10}" for name in columns) + f"  {title} ({min(SHOWN, len(order))} of {len(order):,})"
    for i in order[:SHOWN].tolist():
        values = (column[i].item() for column in columns.values())
        yield "".join(f"{x:10.4f}" if isinstance(x, float) else f"{x:10,}" for x in values) + f"  {names[rows[i]]}"


def _attention(model: hagnn.HAGNN, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    inputs = model.layer_inputs()
    if t not in model.intra:
        yield f"\nType {t} has no fused graph in this run."
    last = model.intra[t][-1].modules() if t in model.intra else ()
    layers: list = [*last, model.inter[-1]]
    for layer in filter(inputs.__contains__, layers):  # a variant may skip or nest them
        h, edges = inputs[layer]
        if isinstance(edges, FusedGraph):
            edges = edges.part(np.array([i])).to(h.device)
        w = layer.weights(layer.W(h), edges)
        if "eta" in w:
            own = edges.v == i
            columns = {"η": w["eta"], "α": w["alpha"], "δ̃": edges.delta_tilde, "paths": edges.delta}
            columns = {name: column[own] for name, column in columns.items()}
            yield "\nIn the fused graph (last intra-type layer), where η = (1 − β)·α + β·δ̃:"
            yield from strongest("neighbour", node_names(graph, t), edges.u[own], **columns)
        else:
            own = edges.v == int(model.nodes[t][i])
            yield "\nIn the original graph (last inter-type layer, mean of the heads):"
            yield from strongest("neighbour", node_names(graph), edges.u[own], α=w["alpha"][own].mean(1))


def _fusion(model: msgcn.MSGCN, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    v = model.nodes[t][i]
    degrees = [A[v].sum() for A in msgcn.decompose(graph.edge_index_dict, graph.num_nodes, model.groups)]
    names = [" + ".join(map("__".join, group)) for group in model.groups]
    yield f"\nEach relation's share in the fusion ({model.settings.fusion}):"
    shares = model.w[:, v] / model.w[:, v].sum()
    yield from strongest("relation", names, torch.arange(len(names)), share=shares, degree=torch.stack(degrees).long())


def weights(model: Model, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    """The weights that the model's equations give this node's neighbours or relations."""
    model = encoder_of(model).requires_grad_(False)
    return _attention(model, graph, t, i) if isinstance(model, hagnn.HAGNN) else _fusion(model, graph, t, i)


def new_node(blueprint: Blueprint, important: Tensor, graph: HeteroGraph, t: str, i: int) -> Iterator[str]:
    old, config = blueprint.graph, blueprint.config
    neighbors = torch.from_numpy(known_neighbors(graph, old, t)[[i - old.num_nodes[t]]].indices)
    yield f"\nThis node is new. It averages {config.samples} samples of its known neighbours, or else has its content:"
    weight = torch.where(torch.isin(neighbors, important), config.important_weight, 1.0)
    yield from strongest("neighbour", node_names(old), neighbors, weight=weight)


def moves(blueprint: Blueprint, model: Model, graph: HeteroGraph, i: int, tail: int) -> Iterator[str]:
    """Gradient × input: how far each node's vector and each column moved node i's prediction, or its link to `tail`."""
    old, t = blueprint.graph, blueprint.types[0]
    encoder, v = encoder_of(model), int(graph.numbers(t)[i])
    parts = encoder.projections if isinstance(encoder, hagnn.HAGNN) else encoder.content
    h: dict = {}
    with ExitStack() as hooks:
        for s in graph.num_nodes:
            hooks.enter_context(parts[s].register_forward_hook(lambda _, __, out, s=s: h.setdefault(s, 1 * out)))
        z = encoder.embed(torch.tensor([v, graph.numbers(blueprint.types[-1])[tail]]))
    if isinstance(model, LinkModel):
        margin, goal = model.decoder(z, z)[0, 1], "the first link"
    else:
        logits, classes = model.classify(z)[0], [old.classes[c] for c in blueprint.classes]
        first, second = logits.topk(2).indices.tolist()
        margin, goal = logits[first] - logits[second] * (old.one_label), classes[first]
        yield f"runner-up: {classes[second]}"
    margin.backward(inputs=[*h.values(), *(parts[s].W for s in h)])

    names = node_names(graph)
    for node, c in old.label_rows().nonzero().tolist():
        names[encoder.nodes[old.target][node]] += f", labelled {old.classes[c]}"
    names[v] += " (itself)"
    effect = torch.cat([(x.grad * x).sum(1) for x in h.values()]).cpu()
    near = torch.from_numpy(graph.undirected()[[v]].toarray()[0])
    near[v] = True
    yield f"\nWhat speaks for (+) and against (−) {goal}, in logits:"
    for title, among in (("neighbour", near), ("node further away", ~near & (effect != 0))):
        yield from strongest(title, names, among.nonzero()[:, 0], effect=effect[among])
    for s, fitted in blueprint.scalings.items():
        # A row of W belongs to one column, so its gradient × input sums that column over all nodes.
        W = parts[s].W
        effects = {"effect": (W.grad * W).sum(1)}
        if s == t:
            x = torch.from_numpy(fitted(graph.x_dict[t][[i]]).toarray()[0]).to(W)
            effects = {"own": x * (h[t].grad @ W.T)[i]} | effects
        yield from strongest(f"column of {s}", scaling.names(fitted, old, s), torch.arange(len(W)), **effects)
