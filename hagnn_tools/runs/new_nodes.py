"""Nodes that arrive after training: lining a grown graph up with the old one, and feeding msgcn.py's §5.2."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import graph_ops as ops
import msgcn
from data import NO_EDGES, NO_NODES, HeteroGraph, InputError
from hagnn_tools.fast.models import speed_up
from hagnn_tools.runs.blueprint import Blueprint, Model, Weights
from hagnn_tools.tables.table import canonical
from hagnn_tools.tasks import decisions


def align(graph: HeteroGraph, old: HeteroGraph) -> HeteroGraph:
    """A grown graph, renumbered: the old graph's nodes, and then the new ones by id, whatever the files' order."""
    odd = graph.edge_index_dict.keys() ^ old.edge_index_dict.keys()
    if odd:
        raise InputError(f"relation {'__'.join(min(odd))} is new or missing; a run needs those that it was trained on")
    for t in old.num_nodes:
        number = {node: i for i, node in enumerate(graph.node_ids(t))}
        known = [node if node in number else canonical(node) for node in old.node_ids(t)]  # format 1 kept 1.0
        gone = [node for node in known if node not in number]
        if gone:
            raise InputError(f"{len(gone):,} nodes of type {t} are gone, such as {gone[0]!r}; a graph may only grow")
        order = [number[node] for node in known + sorted(sorted(number.keys() - known), key=len)]
        graph = graph.select(t, torch.tensor(order, dtype=torch.long))
        had, has = (g.columns.get(t) or (g.x_dict[t].shape[1] if t in g.x_dict else 0) for g in (old, graph))
        if had != has:
            raise InputError(f"type {t} had the features {had} in training, and has {has} now")
    return replace(graph, num_nodes={t: graph.num_nodes[t] for t in old.num_nodes})


def known_part(graph: HeteroGraph, old: HeteroGraph) -> HeteroGraph:
    """The grown graph without its new nodes."""
    for t, n in old.num_nodes.items():
        graph = graph.select(t, torch.arange(n))
    return graph


def known_neighbors(graph: HeteroGraph, old: HeteroGraph, t: str) -> sp.csr_array:
    """The edges from type t's new nodes (rows) to all nodes of the old graph (columns)."""
    return sp.hstack([graph.between(t, s)[old.num_nodes[t] :, :n] for s, n in old.num_nodes.items()], "csr")


def count(blueprint: Blueprint, graph: HeteroGraph) -> dict[str, int]:
    """The new nodes of the task's types, those of them with no known neighbour, and all new ones without features."""
    old = blueprint.graph
    degrees = np.concatenate([known_neighbors(graph, old, t).sum(1) for t in set(blueprint.types)])
    neutral = sum(n - old.num_nodes[t] for t, n in graph.num_nodes.items() if t not in blueprint.scalings)
    return {"count": len(degrees), "without_known_neighbor": int(np.sum(degrees == 0)), "neutral": neutral}


def embed(blueprint: Blueprint, weights: Weights, graph: HeteroGraph, method: str, important: Tensor) -> dict:
    """`Blueprint.vectors` for each of the task's types in a grown graph, by Eq. 9, Eq. 13 or the model itself."""
    config, old = blueprint.config, blueprint.graph
    if method == "forward":
        H = blueprint.vectors(blueprint.with_weights(weights, graph))
        return {t: H[graph.numbers(t)] for t in blueprint.types}
    H = blueprint.vectors(blueprint.with_weights(weights, known_part(graph, old)))
    # A node without a known neighbour has only its content: it goes through the model without edges.
    bare = replace(graph, edge_index_dict=dict.fromkeys(graph.edge_index_dict, NO_EDGES))
    mask = torch.isin(torch.arange(len(H)), important if method == "weighted" else NO_NODES)
    rows = {}
    for t, own in embed(blueprint, weights, bare, "forward", important).items():
        A_new = ops.as_tensor(known_neighbors(graph, old, t))
        new = msgcn.infer(H, A_new, own[old.num_nodes[t] :], mask, config.samples, config.important_weight, config.seed)
        rows[t] = torch.cat([H[old.numbers(t)], new])
    return rows


class Preparation(NamedTuple):
    method: str = "forward"  # the one that `new_nodes="auto"` stands for
    important: Tensor = NO_NODES  # the numbers of Eq. 13's important nodes


@torch.enable_grad()
def prepare(blueprint: Blueprint, model: Model) -> Preparation:
    """Find MSGCN's important nodes, and how to embed new ones, by treating the validation nodes as new."""
    graph, config = blueprint.graph, blueprint.config
    if config.model != "msgcn" or config.task == "link":
        return Preparation()
    train, val = graph.split["train"], graph.split["val"]
    with torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        attention = msgcn.NeighborAttention(blueprint.features(graph), graph.num_nodes, len(blueprint.classes))
    if not config.plain:
        speed_up(attention)
    nodes, y = graph.numbers(graph.target), graph.label_rows(train)[:, blueprint.classes]
    W_att = attention.learn(ops.as_tensor(graph.undirected()), nodes[train], y.argmax(1) if graph.one_label else y)

    # Copies of the validation nodes take their edges away, and arrive as new nodes.
    grown = graph.select(graph.target, torch.cat([torch.arange(len(nodes)), val]))
    A_val, classes = known_neighbors(grown, graph, graph.target), len(graph.classes)
    A_sample = msgcn.sample_neighbors(A_val, config.samples, np.random.default_rng(config.seed))
    k = msgcn.choose_k(W_att, blueprint.vectors(model)[:, -classes:], A_sample, graph.label_rows(val[A_val.sum(1) > 0]))
    important = msgcn.important_nodes(W_att, k).nonzero()[:, 0]

    def score(method: str) -> float:
        p = embed(blueprint, model.state_dict(), grown, method, important)[graph.target][len(nodes) :, -classes:]
        return decisions.scores(p, graph, val, config.allow_empty)["micro_f1"]

    return Preparation(max("weighted", "forward", key=score), important)
