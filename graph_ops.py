"""What both models need of a graph: the edge softmax, the weighted sum, and sparse matrices.

In every matrix, row v lists the neighbours u that v listens to.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Array: TypeAlias = Tensor | np.ndarray | sp.sparray  # dense or sparse
Relation = tuple[str, str, str]  # source type, name, target type
Edges = Mapping[Relation, Tensor]  # (2, E) for each relation, numbered within each type
Features = Mapping[str, Array]  # (N_t, width) for some types
Sizes = Mapping[str, int]  # N_t for each type
Nodes = Tensor | None  # node numbers, a mask over all nodes, or None for all
TAKEN = set(dir(nn.ModuleDict()))  # names that no submodule can have


class Graph(nn.Module):
    """A sparse matrix as a list of edges, row after row. Buffers follow the model to its device."""

    def __init__(self, A: Tensor) -> None:
        super().__init__()
        v, u = A.coalesce().indices()
        self.v = nn.Buffer(v, persistent=False)  # (E,): the node that listens
        self.u = nn.Buffer(u, persistent=False)  # (E,): its neighbour
        self.starts = nn.Buffer(torch.searchsorted(v, torch.arange(len(A))), persistent=False)  # each row's first edge


def edge_softmax(e: Tensor, v: Tensor, num_nodes: int) -> Tensor:
    """Softmax of the scores e, (E,) or (E, K), over the edges that share a receiver v (E,)."""
    zeros = e.new_zeros(num_nodes, *e.shape[1:])
    receiver = v if e.dim() == 1 else v[:, None].expand_as(e)
    # Each node subtracts its own maximum: a global one could round all its edges to 0.
    top = zeros.scatter_reduce(0, receiver, e.detach(), "amax", include_self=False)
    weight = (e - top.index_select(0, v)).exp()  # index_select is top[v], with a quicker gradient
    return weight / zeros.scatter_add(0, receiver, weight).index_select(0, v)


def weighted_sum(weights: Tensor, z: Tensor, graph: Graph) -> Tensor:
    """Σ_u weight_vu·z_u for each node v, from weights (E,) and vectors z (N, d).

    It is this scatter sum, but never holds the E×d messages:

    >>> graph = Graph(torch.ones(3, 3).tril().to_sparse())
    >>> weights, z = torch.rand(6), torch.rand(3, 4)
    >>> messages = weights[:, None] * z[graph.u]
    >>> sums = torch.zeros(3, 4).index_add(0, graph.v, messages)
    >>> torch.allclose(weighted_sum(weights, z, graph), sums)
    True
    """
    z = z.to(weights.dtype).contiguous()
    return F.embedding_bag(graph.u, z, graph.starts, mode="sum", per_sample_weights=weights.contiguous())


# ---------------------------------------------------------------- Sparse matrices


def sparse(index: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A matrix with these values at the places index (2, E). Values at one place add up."""
    with warnings.catch_warnings(action="ignore"):  # torch 2.11 says that the checks are off, though they are on
        return torch.sparse_coo_tensor(index, values, shape, check_invariants=True).coalesce()


def binary(edges: Iterable[Tensor], *shape: int) -> Tensor:
    """The matrix with a 1 for each of these edges. In double precision, products count paths exactly."""
    index = torch.cat([torch.as_tensor(e, device="cpu").long() for e in edges], 1)
    return sparse(index, torch.ones(index.shape[1], dtype=torch.double), shape).sign()


def product(A: Tensor, B: Tensor) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch announces that its sparse support is in beta
        return torch.sparse.mm(A, B)


def row_sums(A: Tensor) -> Tensor:
    return A.values().new_zeros(len(A)).index_add(0, A.indices()[0], A.values())


def with_self_loops(A: Tensor) -> Tensor:
    return binary([A.indices(), torch.arange(len(A)).expand(2, -1)], *A.shape)


def as_tensor(x: Array, like: Tensor | None = None) -> Tensor:
    """A dense or COO tensor, of the default precision unless it is to be `like` another. Gradients reach x."""
    if sp.issparse(x):
        coo = sp.coo_array(x)
        x = sparse(torch.tensor(np.stack(coo.coords)), torch.tensor(coo.data), coo.shape)
    x = torch.as_tensor(x).to(torch.get_default_dtype() if like is None else like)
    return x if x.layout == torch.strided else x.to_sparse_coo().coalesce()


class Constant(nn.Module):
    """A matrix that is not learned. It follows the model to its device, but stays out of the state_dict."""

    matrix: Tensor

    def __init__(self, matrix: Array) -> None:
        super().__init__()
        self.register_buffer("matrix", as_tensor(matrix), persistent=False)  # nn.Buffer would cut a gradient off

    def __matmul__(self, x: Tensor) -> Tensor:
        if not self.matrix.is_sparse:
            return self.matrix @ x
        with torch.autocast(x.device.type, enabled=False):  # sparse products have no mixed precision
            return torch.sparse.mm(self.matrix, x.to(self.matrix.dtype))


# ---------------------------------------------------------------- Typed graphs


def number_nodes(num_nodes: Sizes) -> dict[str, Tensor]:
    """Give every node one number, type after type."""
    numbers = torch.arange(sum(num_nodes.values())).split(list(num_nodes.values()))
    return dict(zip(num_nodes, numbers, strict=True))


def rows(h: Tensor, nodes: Nodes) -> Tensor:
    return h if nodes is None else h[nodes]


def both_ways(edge_index_dict: Edges, num_nodes: Sizes) -> dict[str, Tensor]:
    """Each relation's edges (v, u) by its name, numbered over all nodes. A target listens to its source, and back."""
    nodes = number_nodes(num_nodes)
    forward, backward = {}, {}
    for (s, name, t), index in edge_index_dict.items():
        sources, targets = torch.as_tensor(index, device="cpu").long()
        edges = torch.stack([nodes[t][targets], nodes[s][sources]])
        forward[f"{s} {name} {t}"] = edges
        backward[f"{s} {name} {t}, reversed"] = edges.flip(0)
    return backward | forward


def check_inputs(x_dict: Features, edge_index_dict: Edges, num_nodes: Sizes) -> None:
    """Raise a ValueError that names whatever does not fit `num_nodes`."""
    for t, x in x_dict.items():
        if t not in num_nodes:
            raise ValueError(f"x_dict has features for {t!r}, which is none of {list(num_nodes)}")
        if len(x.shape) != 2 or x.shape[0] != num_nodes[t]:
            raise ValueError(f"the features of {t!r} have the shape {tuple(x.shape)}, not ({num_nodes[t]}, width)")
    for relation, index in edge_index_dict.items():
        if len(relation) != 3 or len(index) != 2 or torch.as_tensor(index).is_floating_point():
            raise ValueError(f"{relation}: edges must be (source type, name, target type) → (2, E) node numbers")
        for t, ends in zip(relation[::2], torch.as_tensor(index), strict=True):
            if t not in num_nodes or ((ends < 0) | (ends >= num_nodes[t])).any():
                raise ValueError(f"{relation} has nodes of type {t!r} that are not in {dict(num_nodes)}")


class ByType(nn.ModuleDict):
    """A ModuleDict that takes any type's name as a key, even "items" or "a.b"."""

    def key(self, t: str) -> str:
        return t if t.isidentifier() and t not in TAKEN else repr(t).replace(".", "·")

    def __setitem__(self, t: str, module: nn.Module) -> None:
        super().__setitem__(self.key(t), module)

    def __getitem__(self, t: str) -> Any:
        return super().__getitem__(self.key(t))

    def __contains__(self, t: str) -> bool:
        return super().__contains__(self.key(t))
