"""MSGCN: Multi-Subgraph Based Heterogeneous Graph Convolution Network Embedding.

Chen, Huang and Peng, Applied Sciences 11(21):9832, 2021. Equation numbers are the paper's.

The graph is split into one subgraph for each edge type. One GCN runs on each, and a node
weighs their results by its degree in them. A node that arrives after training takes the
average of some neighbours' results.

This file needs only graph_ops.py, and an edit to either changes what train.py trains. Comments that
say "authors' code" mark where the paper cannot be built as printed; docs/paper-to-code.md lists them all.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops

Groups = Sequence[Sequence[ops.Relation]]  # the relations of each subgraph


@dataclass(frozen=True)
class Settings:
    """Each field is also a flag of train.py, with its comment as the help."""

    hidden: int = 64  # the hidden width; the authors use 16
    dropout: float = 0.5  # dropout on the hidden layer
    drop_input: bool = True  # beyond the paper: the same dropout on X·W⁽⁰⁾
    fusion: Literal["degree", "edges", "mean"] = "degree"  # Eq. 7, Eq. 5-6, or MSGCN-mean

    def __post_init__(self) -> None:
        if self.fusion not in ("degree", "edges", "mean"):
            raise ValueError(f"`fusion` must be 'degree', 'edges' or 'mean', not {self.fusion!r}")
        if self.hidden < 1:
            raise ValueError("`hidden` must be at least 1")


# ---------------------------------------------------------------- §4.1: decomposition


def random_content(num_nodes: int, seed: str | Sequence[int] | int, width: int = 128) -> Tensor:
    """Content for a type that has none. RandomState's numbers are the same in every numpy."""
    if isinstance(seed, str):
        seed = zlib.crc32(seed.encode())
    return torch.from_numpy(np.random.RandomState(seed).standard_normal((num_nodes, width)) / width**0.5).float()


class Content(nn.Module):
    """X·W⁽⁰⁾ for one type's nodes."""

    def __init__(self, x: ops.Array, width: int) -> None:
        super().__init__()
        self.x = ops.Constant(x)
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(x.shape[1], width)))

    def forward(self, other: ops.Array | None = None) -> Tensor:
        x = self.x if other is None else ops.as_tensor(other, like=self.W)
        # Eq. 1: X = Aggregate(X_1, …, X_n), each mapped to one width. That map and Eq. 4's W⁽⁰⁾
        # are both linear, so one matrix for each type does the work of the two.
        return x @ self.W  # (N_t, width)


def contents(x_dict: ops.Features, num_nodes: ops.Sizes, width: int) -> ops.ByType:
    """Each type's `Content`. A type without any gets random numbers, seeded by its name."""
    modules = ops.ByType()
    for t, n in num_nodes.items():
        modules[t] = Content(x_dict[t] if t in x_dict else random_content(n, t), width)
    return modules


def edge_types(edge_index_dict: ops.Edges, num_nodes: ops.Sizes) -> list[list[ops.Relation]]:
    """The relations, in groups of one edge type: a relation and its stored reverse are one."""
    A = {r: ops.binary([index], num_nodes[r[0]], num_nodes[r[2]]) for r, index in edge_index_dict.items()}
    transposed = {r: A[r].T.coalesce() for r in A}

    def is_reverse(a: ops.Relation, b: ops.Relation) -> bool:
        return (a[0], a[2]) == (b[2], b[0]) and torch.equal(A[a].indices(), transposed[b].indices())

    groups: list[list[ops.Relation]] = []
    for relation in edge_index_dict:
        partners = [group for group in groups if len(group) == 1 and is_reverse(group[0], relation)]
        if partners:
            partners[0].append(relation)
        else:
            groups.append([relation])
    return groups


def decompose(edge_index_dict: ops.Edges, num_nodes: ops.Sizes, groups: Groups) -> list[Tensor]:
    """A_i for each group of relations. One group of them all makes the model a plain GCN (§6.6)."""
    n = sum(num_nodes.values())
    subgraphs = []
    for group in groups:
        edges = ops.both_ways({relation: edge_index_dict[relation] for relation in group}, num_nodes)
        # Eq. 2: G → G_1 + G_2 + … + G_|R|, each over all the nodes
        subgraphs.append(ops.binary(edges.values(), n, n))
    return subgraphs


# ---------------------------------------------------------------- §4.2, 4.3: convolution and fusion


def normalize(A: Tensor) -> Tensor:
    A = ops.with_self_loops(A)
    v = A.indices()[0]
    # Eq. 3 leaves Â undefined. Authors' code: Â = D⁻¹(A + I).
    return ops.sparse(A.indices(), A.values() / ops.row_sums(A)[v], A.shape)


def fusion_weights(subgraphs: Sequence[Tensor], settings: Settings) -> Tensor:
    """w[i, j]: the weight of subgraph i for node j."""
    D = torch.stack([ops.row_sums(A) for A in subgraphs])  # (R, N)
    if settings.fusion == "degree":
        # Eq. 7: w_ij = D_ij. A node without any edge would get no logits, so it takes the mean.
        return torch.where(D.any(0), D, 1 / len(D))
    if settings.fusion == "edges" and D.any():
        # Eq. 6: w_i = |E_i| / |E|
        return (D.sum(1, keepdim=True) / D.sum()).expand_as(D)
    return torch.full_like(D, 1 / len(D))


class MSGCN(nn.Module):
    """Algorithm 1, on one graph. `model.nodes[t]` holds the numbers of type t's nodes.

    A type that is missing from `x_dict` gets random content. `groups` says which relations
    share a subgraph; by default each edge type has its own.
    """

    def __init__(
        self,
        x_dict: ops.Features,
        edge_index_dict: ops.Edges,
        num_nodes: ops.Sizes,
        classes: int,
        settings: Settings = Settings(),
        groups: Groups | None = None,
    ) -> None:
        super().__init__()
        ops.check_inputs(x_dict, edge_index_dict, num_nodes)
        self.settings = settings
        self.num_nodes = dict(num_nodes)
        self.nodes = ops.number_nodes(num_nodes)
        self.width = settings.hidden
        self.dropout = nn.Dropout(settings.dropout)
        # Authors' code: all subgraphs share W⁽⁰⁾ and W⁽¹⁾, and the first layer has a bias.
        self.content = contents(x_dict, num_nodes, self.width)
        # Authors' code: it starts at random. From 0, most ReLUs can die on a dense graph, whose rows are all alike.
        self.bias = nn.Parameter(torch.empty(self.width).uniform_(-1, 1) / self.width**0.5)
        self.W1 = nn.Linear(self.width, classes, bias=False)  # a bias would outweigh Eq. 7's sum at low degrees

        self.groups = groups or edge_types(edge_index_dict, num_nodes)
        subgraphs = decompose(edge_index_dict, num_nodes, self.groups)
        self.w = nn.Buffer(ops.as_tensor(self.weights(subgraphs)), persistent=False)  # (R, N)
        # Degrees in the hundreds would blow the logits up. This constant is part of W⁽¹⁾, and is saved with it.
        self.mean_degree = nn.Buffer(self.w.sum(0).mean())
        self.use_subgraphs(subgraphs)

    def weights(self, subgraphs: Sequence[Tensor]) -> Tensor:
        return fusion_weights(subgraphs, self.settings)

    def use_subgraphs(self, subgraphs: Sequence[Tensor]) -> None:
        self.A_hat: Any = nn.ModuleList(ops.Constant(normalize(A)) for A in subgraphs)

    def activate(self, x: Tensor) -> Tensor:
        return self.dropout(F.relu(x + self.bias))

    def convolve(self, XW: Tensor, nodes: ops.Nodes) -> Tensor:
        Z = []
        for A_hat in self.A_hat:
            # Eq. 3: X⁽¹⁾ = ReLU(Â_i·X·W⁽⁰⁾)
            X1 = self.activate(A_hat @ XW)  # (N, hidden)
            # Eq. 4: Z_i = Â_i·X⁽¹⁾·W⁽¹⁾. W⁽¹⁾ is the same for all i, so `classify` applies it after the sum.
            Z.append(A_hat @ X1)
        # Eq. 5, 7: H_j = softmax(Σ_i w_ij·Z_ij). The softmax is the loss's.
        fused = (self.w[:, :, None] * torch.stack(Z)).sum(0)  # (N, hidden)
        return ops.rows(fused, nodes)

    def embed(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        """The fused vectors of these nodes, just before W⁽¹⁾. Features in `x_dict` stand in for the model's own."""
        x_dict = x_dict or {}
        ops.check_inputs(x_dict, {}, self.num_nodes)
        XW = torch.cat([self.content[t](x_dict.get(t)) for t in self.nodes])  # (N, hidden)
        if self.settings.drop_input:
            XW = self.dropout(XW)
        return self.convolve(XW, nodes) / self.mean_degree

    def classify(self, z: Tensor) -> Tensor:
        """Logits, whose softmax is H. Authors' code: Eq. 4's own softmax is left out."""
        return self.W1(z)  # (nodes, C)

    def forward(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        return self.classify(self.embed(nodes, x_dict))


def loss(logits: Tensor, y: Tensor) -> Tensor:
    """For class numbers y (nodes,), or for 0/1 rows y (nodes, C)."""
    if y.dim() == 2:
        return F.binary_cross_entropy_with_logits(logits, y.to(logits), reduction="sum")
    # Eq. 8: L = −Σ_j Σ_c y_jc·log H_jc. Authors' code: the cross-entropy, where the paper prints its binary form.
    return F.cross_entropy(logits, y, reduction="sum")


# ---------------------------------------------------------------- §5.2: new nodes


def sorted_neighbors(graph: ops.Graph, key: Tensor) -> Tensor:
    """`graph.u`, with each node's neighbours in the order of rising key (E,)."""
    by_key = key.argsort(stable=True)
    by_node = graph.v[by_key].argsort(stable=True)  # stable, so a node's edges keep their order by key
    return graph.u[by_key][by_node]


def sample_neighbors(A: ops.Array, m: int, rng: np.random.Generator) -> Tensor:
    """A_sample: m neighbours for each row of A that has any. They repeat only if there are too few."""
    graph = ops.Graph(ops.as_tensor(A))
    lots = torch.from_numpy(rng.random(len(graph.v)))
    shuffled = sorted_neighbors(graph, lots)
    rows, degree = graph.v.unique(return_counts=True)
    turn = torch.arange(m) % degree[:, None]  # (rows, m): 0, 1, 2, …, and from 0 again when they run out
    return shuffled[graph.starts[rows, None] + turn]


class NeighborAttention(nn.Module):
    """The attention that finds important nodes. The paper names no loss; this one classifies."""

    def __init__(self, x_dict: ops.Features, num_nodes: ops.Sizes, classes: int, width: int = 16) -> None:
        super().__init__()
        self.W = contents(x_dict, num_nodes, width)
        self.head = nn.Linear(width, classes)
        self.a = nn.Parameter(torch.randn(2, width) / width**0.5)

    def forward(self, graph: ops.Graph) -> tuple[Tensor, Tensor]:
        """Each node's logits (N, C), and each edge's α (E,)."""
        i, j = graph.v, graph.u
        Wh = torch.cat([content() for content in self.W.values()])  # (N, width)
        # Eq. 10: e_ij = aᵀ[W·h_i ‖ W·h_j]
        e = (Wh @ self.a[0]).index_select(0, i) + (Wh @ self.a[1]).index_select(0, j)
        # Eq. 11: α_ij = softmax over i's neighbours j of LeakyReLU(e_ij)
        alpha = ops.edge_softmax(F.leaky_relu(e, 0.2), i, len(Wh))
        return self.head(F.elu(ops.weighted_sum(alpha, Wh, graph))), alpha

    def learn(self, A: Tensor, nodes: Tensor, y: Tensor, epochs: int = 50) -> Tensor:
        """Train on these nodes' labels y, and return W_att, which has an entry for each edge between two nodes."""
        edges = ops.with_self_loops(A).indices()
        labelled = ops.Graph(ops.binary([edges[:, torch.isin(edges[0], nodes)]], *A.shape))
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01, weight_decay=0.1)
        for _ in range(epochs):
            logits, _ = self(labelled)
            optimizer.zero_grad()
            loss(logits[nodes], y).backward()
            optimizer.step()
        others = ops.binary([edges[:, edges[0] != edges[1]]], *A.shape)  # no node is its own important neighbour
        _, alpha = self(ops.Graph(others))
        return ops.sparse(others.indices(), alpha.detach(), A.shape)


def important_nodes(W_att: Tensor, k: int, threshold: int = 10) -> Tensor:
    """True for the nodes that more than `threshold` nodes count among their k main neighbours."""
    graph = ops.Graph(W_att)
    largest_first = sorted_neighbors(graph, -W_att.values())
    rank = torch.arange(len(graph.v)) - graph.starts[graph.v]  # 0 for a node's first edge, 1 for its second, …
    # Eq. 12: M_i = argtopk(W_att[i, :])
    M = largest_first[rank < k]
    times_chosen = M.bincount(minlength=len(W_att))
    return times_chosen > threshold


def embed_new_nodes(H: Tensor, A_sample: Tensor, important: Tensor, w1: float = 1.5) -> Tensor:
    """The new nodes' vectors, from the known nodes' vectors H."""
    # Eq. 13: H_i = (w₁·Σ important H + w₂·Σ other H) / (m₁·w₁ + m₂·w₂), with w₂ = 1
    # Eq. 9, the plain mean of the m neighbours, is the case w₁ = 1.
    w = torch.where(important[A_sample], w1, 1.0).to(H)  # (new, m)
    return F.embedding_bag(A_sample.to(H.device), H, mode="sum", per_sample_weights=w) / w.sum(1, keepdim=True)


def choose_k(W_att: Tensor, H: Tensor, A_sample: Tensor, truth: Tensor) -> int:
    """The paper gives k no value. Take the one with which validation nodes, treated as new, come nearest the truth."""

    def error(k: int) -> float:
        return float((embed_new_nodes(H, A_sample, important_nodes(W_att, k)) - truth).square().sum())

    return min(1, 2, 3, 5, 10, key=error)


def infer(H: Tensor, A_new: Tensor, own: Tensor, important: Tensor, m: int, w1: float, seed: int) -> Tensor:
    """§5.2 for nodes with the edges A_new (new, known). One without a known neighbour keeps its `own` vector."""
    A_sample = sample_neighbors(A_new, m, np.random.default_rng(seed))
    H_new = own.clone()
    H_new[ops.row_sums(A_new) > 0] = embed_new_nodes(H, A_sample, important, w1)
    return H_new
