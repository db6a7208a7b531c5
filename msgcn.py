"""MSGCN: Multi-Subgraph Based Heterogeneous Graph Convolution Network Embedding.

Chen, Huang and Peng, Applied Sciences 11(21):9832, 2021. Equation numbers are the paper's.

The graph is split into one subgraph for each edge type. One GCN runs on each, and a node
weighs their results by its degree in them. A node that arrives after training takes the
average of some neighbours' results.

This file needs only graph_ops.py. Comments that say "authors' code" mark where the paper
cannot be built as printed; docs/paper-to-code.md lists them all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops


@dataclass(frozen=True)
class Settings:
    hidden: int = 16
    dropout: float = 0.5
    fusion: str = "degree"  # "degree" (Eq. 7), "edges" (Eq. 5-6) or "mean" (MSGCN-mean)
    degree_shares: bool = False  # beyond the paper: Eq. 7's degrees count self loops, and sum to 1


# ---------------------------------------------------------------- §4.1: decomposition


def random_content(num_nodes: int, seed: Sequence[int] | int, width: int = 128) -> Tensor:
    """Content for a type that has none. RandomState's numbers are the same in every numpy."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal((num_nodes, width)) / width**0.5).float()


class Content(nn.Module):
    """X·W⁽⁰⁾ for all nodes, from content whose width differs from type to type."""

    def __init__(self, contents: Sequence[ops.Matrix], width: int) -> None:
        super().__init__()
        self.contents = contents
        self.W = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(x.shape[1], width)) for x in contents)

    def forward(self) -> Tensor:
        # Eq. 1: X = Aggregate(X_1, …, X_n), each mapped to one width. That map and Eq. 4's W⁽⁰⁾
        # are both linear, so one matrix for each type does the work of the two.
        return torch.cat([x @ W for x, W in zip(self.contents, self.W, strict=True)])  # (N, width)


def edge_types(
    edge_index_dict: Mapping[ops.Relation, Tensor], num_nodes: Mapping[str, int]
) -> list[list[ops.Relation]]:
    """The relations, in groups of one edge type: a relation and its stored reverse are one."""
    groups: list[list[ops.Relation]] = []
    for relation, edges in edge_index_dict.items():
        source, _, target = relation
        reverse = np.unique((edges[1] * num_nodes[source] + edges[0]).numpy(force=True))
        for group in groups:
            if len(group) == 1 and group[0][::2] == (target, source):
                other = edge_index_dict[group[0]]
                if np.array_equal(reverse, np.unique((other[0] * num_nodes[source] + other[1]).numpy(force=True))):
                    group.append(relation)
                    break
        else:
            groups.append([relation])
    return groups


def decompose(
    edge_index_dict: Mapping[ops.Relation, Tensor],
    num_nodes: Mapping[str, int],
    groups: Sequence[Sequence[ops.Relation]],
) -> list[sp.csr_array]:
    """A_i for each group of relations. One group of them all makes the model a plain GCN (§6.6)."""
    # Eq. 2: G → G_1 + G_2 + … + G_|R|, each over all the nodes
    return [ops.undirected({r: edge_index_dict[r] for r in group}, num_nodes) for group in groups]


# ---------------------------------------------------------------- §4.2, 4.3: convolution and fusion


def normalize(A: sp.csr_array) -> sp.csr_array:
    # Eq. 3 leaves Â undefined. Authors' code: Â = D⁻¹(A + I).
    A = ops.with_self_loops(A)
    return sp.diags_array(1 / A.sum(1), format="csr") @ A


def fusion_weights(subgraphs: Sequence[sp.csr_array], settings: Settings) -> np.ndarray:
    """w[i, j]: the weight of subgraph i for node j."""
    degree = np.stack([A.sum(1) for A in subgraphs]).astype(float)  # (R, N)
    if settings.fusion == "degree" and settings.degree_shares:
        # Beyond the paper: the degrees of A + I, which Â uses, as shares of the node's total.
        degree = np.stack([ops.with_self_loops(A).sum(1) for A in subgraphs])
        return degree / degree.sum(0)
    if settings.fusion == "degree":
        # Eq. 7: w_ij = D_ij. A node without any edge would get no logits, so it takes the mean.
        return np.where(degree.any(0), degree, 1 / len(subgraphs))
    if settings.fusion == "edges" and degree.any():
        # Eq. 6: w_i = |E_i| / |E|
        return np.broadcast_to(degree.sum(1, keepdims=True) / degree.sum(), degree.shape)
    return np.full(degree.shape, 1 / len(subgraphs))


class MSGCN(nn.Module):
    """Algorithm 1, on one graph. `model.nodes[t]` holds the numbers of type t's nodes.

    A type that is missing from `x_dict` gets random content. `groups` says which relations
    share a subgraph; by default each edge type has its own.
    """

    def __init__(
        self,
        x_dict: Mapping[str, ops.Features],
        edge_index_dict: Mapping[ops.Relation, Tensor],
        num_nodes: Mapping[str, int],
        classes: int,
        settings: Settings = Settings(),
        groups: Sequence[Sequence[ops.Relation]] | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.nodes, self.width = settings, ops.number_nodes(num_nodes), settings.hidden
        contents = [x_dict[t] if t in x_dict else random_content(n, i) for i, (t, n) in enumerate(num_nodes.items())]
        self.content = Content([ops.Matrix(x) for x in contents], settings.hidden)
        # Authors' code: all subgraphs share W⁽⁰⁾ and W⁽¹⁾, and both layers have a bias.
        self.bias = nn.Parameter(torch.zeros(settings.hidden))
        self.W1 = nn.Linear(settings.hidden, classes)

        self.groups = groups or edge_types(edge_index_dict, num_nodes)
        subgraphs = decompose(edge_index_dict, num_nodes, self.groups)
        self.w = fusion_weights(subgraphs, settings)
        A_hat = [normalize(A) for A in subgraphs]
        # Stacked, the subgraphs take one product a layer, and the second one also fuses them.
        first = sp.vstack(A_hat, format="csr")  # (R·N, N)
        second = sp.hstack(
            [sp.diags_array(w, format="csr") @ A for w, A in zip(self.w, A_hat, strict=True)], format="csr"
        )
        self.layers = ops.Plans(partial(ops.needed_rows, first, second))

    def embed(self, nodes: Tensor) -> Tensor:
        """The fused vectors of these nodes, just before W⁽¹⁾."""
        first, second = self.layers[nodes]
        drop = partial(ops.dropout, p=self.settings.dropout, training=self.training)
        # Eq. 3: X⁽¹⁾ = ReLU(Â_i·X·W⁽⁰⁾), in every subgraph i
        hidden = F.relu(first @ drop(self.content()) + self.bias)  # (up to R·N, hidden)
        # Eq. 4: Z_i = Â_i·X⁽¹⁾·W⁽¹⁾
        # Eq. 5, 7: Σ_i w_ij·Z_ij. W⁽¹⁾ is the same for all i, so `classify` applies it after the sum.
        return second @ drop(hidden)  # (nodes, hidden)

    def classify(self, z: Tensor) -> Tensor:
        """Logits, whose softmax is H. Authors' code: Eq. 4's own softmax is left out."""
        return self.W1(z)  # (nodes, C)

    def forward(self, nodes: Tensor) -> Tensor:
        return self.classify(self.embed(nodes))


def loss(logits: Tensor, y: Tensor) -> Tensor:
    # Eq. 8: cross-entropy, for class numbers y (nodes,); binary, for 0/1 rows y (nodes, C)
    return F.cross_entropy(logits, y) if y.dim() == 1 else F.binary_cross_entropy_with_logits(logits, y.to(logits))


# ---------------------------------------------------------------- §5.2: new nodes


class NeighborAttention(nn.Module):
    """The attention that finds important nodes. The paper names no loss; this one classifies."""

    SLOPE = 0.2

    def __init__(self, contents: Sequence[ops.Matrix], A: sp.csr_array, classes: int, width: int = 16) -> None:
        super().__init__()
        self.A, self.W, self.head = A, Content(contents, width), nn.Linear(width, classes)
        self.a = nn.Parameter(torch.randn(width, 2) / width**0.5)
        self.graphs = ops.Plans(lambda nodes: ops.Graph(ops.with_self_loops(A)[nodes]))

    def scores(self) -> tuple[Tensor, Tensor, Tensor]:
        # Eq. 10: e_ij = aᵀ[W·h_i ‖ W·h_j] = t_i + s_j
        Wh = self.W()
        t, s = (Wh @ self.a).chunk(2, 1)  # (N, 1) each
        return Wh, s, t

    def forward(self, nodes: Tensor) -> Tensor:
        Wh, s, t = self.scores()
        return self.head(F.elu(ops.attend(self.graphs[nodes], Wh[:, None], s, t[nodes], self.SLOPE)[:, 0]))

    @torch.no_grad()
    def matrix(self) -> sp.csr_array:
        """W_att, with an entry for each edge only."""
        _, s, t = self.scores()
        i, j = (torch.from_numpy(index).long() for index in self.A.nonzero())
        # Eq. 11: α_ij = softmax over i's neighbours j of LeakyReLU(e_ij)
        alpha = ops.attention_weights(i, j, s.cpu(), t.cpu(), self.SLOPE)[:, 0]
        return sp.csr_array((alpha.numpy(), (i.numpy(), j.numpy())), self.A.shape)


def important_nodes(W_att: sp.csr_array, k: int, threshold: int = 10) -> Tensor:
    """True for the nodes that more than `threshold` nodes count among their k main neighbours."""
    row = np.arange(W_att.shape[0]).repeat(np.diff(W_att.indptr))
    by_weight = np.argsort(2.0 * row - W_att.data, kind="stable")  # row by row, largest α first
    # Eq. 12: M_i = argtopk(W_att[i, :])
    M = W_att.indices[by_weight[np.arange(W_att.nnz) - W_att.indptr[row] < k]]
    return torch.from_numpy(np.bincount(M, minlength=W_att.shape[1]) > threshold)


def sample_neighbors(A: sp.csr_array, m: int, rng: np.random.Generator) -> Tensor:
    """A_sample: m columns from each row, which must not be empty. They repeat only if too few."""
    degree = np.diff(A.indptr)[:, None]
    row = np.arange(A.shape[0]).repeat(degree[:, 0])
    shuffled = A.indices[np.argsort(row + rng.random(A.nnz) / 2, kind="stable")]
    return torch.from_numpy(shuffled[A.indptr[:-1, None] + np.arange(m) % degree]).long()  # (new, m)


def embed_new_nodes(H: Tensor, A_sample: Tensor, important: Tensor, w1: float = 1.5) -> Tensor:
    """The new nodes' vectors, from the known nodes' vectors H."""
    # Eq. 13: H_i = (w₁·Σ important H + w₂·Σ other H) / (m₁·w₁ + m₂·w₂), with w₂ = 1
    # Eq. 9, the plain mean of the m neighbours, is the case w₁ = 1.
    w = torch.where(important[A_sample], w1, 1.0).to(H)  # (new, m)
    return F.embedding_bag(A_sample.to(H.device), H, mode="sum", per_sample_weights=w / w.sum(1, keepdim=True))
