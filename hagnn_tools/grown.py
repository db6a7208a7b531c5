"""A trained model's outputs, on its own graph or on one that has grown since."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import graph_ops as ops
import msgcn
from data import NO_EDGES, HeteroGraph, InputError
from hagnn_tools import fast
from hagnn_tools.features import model_inputs, reads_features
from hagnn_tools.models import Blueprint, Model
from hagnn_tools.tables import canonical

Outputs = dict[str, tuple[Tensor, Tensor]]  # for each of the task's types, embeddings and class probabilities


def nodes_of(graph: HeteroGraph, types: Sequence[str]) -> Tensor:
    """The model's numbers for all nodes of these types."""
    nodes = ops.number_nodes(graph.num_nodes)
    return torch.cat([nodes[t] for t in dict.fromkeys(types)])


@torch.no_grad()
def vectors(model: Model, graph: HeteroGraph, nodes: ops.Nodes = None) -> Tensor:
    """Each node's embedding and then its class probabilities, for a model that was trained on `graph`."""
    logits = model.classify(z := model.eval().embed(nodes))
    return torch.cat([z, logits.softmax(1) if graph.y.dim() == 1 else logits.sigmoid()], 1).cpu()


def select(graph: HeteroGraph, t: str, keep: Tensor) -> HeteroGraph:
    """The graph with only these nodes of type t, in this order, and the edges among them."""
    if torch.equal(keep, torch.arange(graph.num_nodes[t])):
        return graph
    number = torch.full((graph.num_nodes[t],), -1).index_put_((keep,), torch.arange(len(keep)))
    edge_index_dict = dict(graph.edge_index_dict)
    for relation in (relation for relation in edge_index_dict if t in relation[::2]):
        ends = zip(relation[::2], edge_index_dict[relation], strict=True)
        edges = torch.stack([number[index] if end == t else index for end, index in ends])
        edge_index_dict[relation] = edges[:, edges.amin(0) >= 0]
    ids, order = graph.node_ids(t), keep.tolist()
    changes: dict[str, Any] = {
        "x_dict": {s: x[keep.numpy()] if s == t else x for s, x in graph.x_dict.items()},
        "num_nodes": graph.num_nodes | {t: len(keep)},
        "ids": graph.ids | {t: [ids[i] for i in order]},
        "names": {s: [names[i] for i in order] if s == t else names for s, names in graph.names.items()},
    }
    if t == graph.target:
        split = {part: number[nodes][number[nodes] >= 0] for part, nodes in graph.split.items()}
        changes |= {"y": graph.y[keep], "first": graph.first_label[keep], "split": split}
    return replace(graph, edge_index_dict=edge_index_dict, **changes)


def align(graph: HeteroGraph, old: HeteroGraph) -> HeteroGraph:
    """A grown graph, renumbered: the old graph's nodes, and then the new ones by id, whatever the files' order."""
    for relation in graph.edge_index_dict.keys() ^ old.edge_index_dict.keys():
        where = "new to the run" if relation in graph.edge_index_dict else "missing from the dataset"
        raise InputError(f"relation {'__'.join(relation)} is {where}; a run works on the relations it was trained on")
    for t in old.num_nodes:
        number = {node: i for i, node in enumerate(graph.node_ids(t))}
        known = [node if node in number else canonical(node) for node in old.node_ids(t)]  # format 1 kept 1.0
        if gone := [node for node in known if node not in number]:
            raise InputError(f"{len(gone):,} nodes of type {t} are gone, such as {gone[0]!r}; a graph may only grow")
        order = [number[node] for node in known + sorted(sorted(number.keys() - known), key=len)]
        graph = select(graph, t, torch.tensor(order, dtype=torch.long))
        had, has = (g.columns.get(t) or (g.x_dict[t].shape[1] if t in g.x_dict else 0) for g in (old, graph))
        if had != has:
            raise InputError(f"type {t} had the features {had} in training, and has {has} now")
    return replace(graph, num_nodes={t: graph.num_nodes[t] for t in old.num_nodes})


# ---------------------------------------------------------------- Feeding msgcn.py's §5.2


def find_important_nodes(blueprint: Blueprint, H: Tensor) -> tuple[int, Tensor]:
    """The k of Eq. 12 and the important nodes' numbers, from the known nodes' `vectors`."""
    graph, config, classes = blueprint.graph, blueprint.config, len(blueprint.graph.classes)
    nodes, train, val = nodes_of(graph, [graph.target]), graph.split["train"], graph.split["val"].sort().values
    attention = msgcn.NeighborAttention(model_inputs(graph, graph, config), graph.num_nodes, classes)
    A = ops.undirected(graph.edge_index_dict, graph.num_nodes)
    W_att = (attention if config.plain else fast.speed_up(attention)).learn(A, nodes[train], graph.y[train])
    A_val = ops.binary([W_att.indices()[:, torch.isin(W_att.indices()[0], nodes[val])]], *A.shape)
    A_sample = msgcn.sample_neighbors(A_val, config.samples, np.random.default_rng(config.seed))
    truth = graph.label_rows(val[ops.row_sums(A_val)[nodes[val]] > 0])
    k = msgcn.choose_k(W_att, H[:, -classes:], A_sample, truth)
    return k, msgcn.important_nodes(W_att, k).nonzero()[:, 0]


def known_neighbors(graph: HeteroGraph, old: HeteroGraph, t: str) -> Tensor:
    """The edges from type t's new nodes (rows) to all nodes of the old graph (columns)."""
    edges, known, numbers = [NO_EDGES], old.num_nodes, ops.number_nodes(old.num_nodes)
    for (source, _, target), index in graph.edge_index_dict.items():
        for own, other, (v, u) in ((source, target, index), (target, source, index.flip(0))):
            if own == t:
                keep = (v >= known[t]) & (u < known[other])
                edges.append(torch.stack([v[keep] - known[t], numbers[other][u[keep]]]))
    return ops.binary(edges, graph.num_nodes[t] - known[t], sum(known.values()))


def count_new(blueprint: Blueprint, graph: HeteroGraph) -> dict[str, int]:
    """The new nodes of the task's types, those of them with no known neighbour, and all new ones without features."""
    old, types = blueprint.graph, set(blueprint.types)
    new = {t: n - old.num_nodes[t] for t, n in graph.num_nodes.items()}
    alone = sum(int(ops.row_sums(known_neighbors(graph, old, t)).eq(0).sum()) for t in types)
    neutral = sum(n for t, n in new.items() if not reads_features(old, t, blueprint.config))
    return {"count": sum(new[t] for t in types), "without_known_neighbor": alone, "neutral": neutral}


def known_part(graph: HeteroGraph, old: HeteroGraph) -> HeteroGraph:
    """The grown graph without its new nodes. If that is what training saw, `old` itself."""
    same = True
    for (s, name, t), edges in graph.edge_index_dict.items():
        edges = edges[:, (edges[0] < old.num_nodes[s]) & (edges[1] < old.num_nodes[t])]
        now, then = (np.sort((e[0] << 32 | e[1]).numpy()) for e in (edges, old.edge_index_dict[s, name, t]))
        same = same and np.array_equal(now, then)
    for t, x in old.x_dict.items():
        now, then = (y if sp.issparse(y) else y.nan_to_num(1e30).numpy() for y in (graph.x_dict[t][: x.shape[0]], x))
        same = same and not (now != then).sum()
    for t, n in {} if same else old.num_nodes.items():
        graph = select(graph, t, torch.arange(n))
    return old if same else graph


def sampled(blueprint: Blueprint, weights: Any, graph: HeteroGraph, H: Tensor, important: Tensor) -> dict[str, Tensor]:
    """`vectors` for the task's types: H for the known nodes, and Eq. 9 or 13 for the new ones."""
    config, old, rows = blueprint.config, blueprint.graph, {}
    mask = torch.zeros(len(H), dtype=torch.bool).index_fill(0, important, True)
    for t in blueprint.types:
        A_new = known_neighbors(graph, old, t)
        own, alone = H.new_zeros(len(A_new), H.shape[1]), ops.row_sums(A_new) == 0
        if alone.any():  # these have only their content: they go through the model without edges
            bare = replace(graph, edge_index_dict=dict.fromkeys(graph.edge_index_dict, NO_EDGES))
            nodes = nodes_of(graph, [t])[old.num_nodes[t] :][alone]
            own[alone] = vectors(blueprint.with_weights(weights, bare), old, nodes)
        new = msgcn.infer(H, A_new, own, mask, config.samples, config.w1, config.seed)
        rows[t] = torch.cat([H[nodes_of(old, [t])], new])
    return rows
