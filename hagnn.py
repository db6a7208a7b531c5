"""HAGNN: Hybrid Aggregation for Heterogeneous Graph Neural Networks.

Zhu, Zhu, Chen, Yuan and Huang, arXiv:2307.01636. Equation numbers are the paper's.

A node first listens to nodes of its own type, which it reaches along meta-paths, and then
to its direct neighbours of any type. Its embedding joins the two results.

This file needs only graph_ops.py. Comments that say "authors' code" mark where the paper
cannot be built as printed; docs/paper-to-code.md lists them all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops

Metapath = tuple[str, ...]  # node types, such as ("author", "paper", "author")
Adjacency = Mapping[tuple[str, str], sp.csr_array]


@dataclass(frozen=True)
class Settings:
    hidden: int = 64  # d
    heads: int = 8  # K
    head_dim: int = 8  # the authors use 64
    intra_layers: int = 2
    inter_layers: int = 2
    beta: float = 0.3  # β, the share of structure in Eq. 8
    delta: str = "softmax"  # δ̃: Eq. 6's "softmax", or "linear" for δ/Σδ
    max_neighbors: int = 0  # beyond the paper: above 0, a cap on each node's fused neighbours
    type_bias: float = 0.0  # beyond the paper: above 0, the starting size of a bias in Eq. 3
    slope: float = 0.05  # of the LeakyReLU
    dropout: float = 0.5  # on each layer's input
    attention_dropout: float = 0.0  # on the inter-type α


# ---------------------------------------------------------------- §IV-B1, B2: the fused meta-path graph


def type_adjacency(edge_index_dict: Mapping[ops.Relation, Tensor], num_nodes: Mapping[str, int]) -> Adjacency:
    """Def. 1: A[s, t][u, v] = 1 if any relation joins u of type s and v of type t, either way."""
    whole = ops.undirected(edge_index_dict, num_nodes)
    nodes = {t: index.numpy() for t, index in ops.number_nodes(num_nodes).items()}
    joined = {pair for s, _, t in edge_index_dict for pair in ((s, t), (t, s))}
    return {(s, t): whole[nodes[s]][:, nodes[t]] for s, t in sorted(joined)}


def large_types(num_nodes: Mapping[str, int], threshold: float = 0.01) -> list[str]:
    # Eq. 2, first condition: |V_t| / |V| > threshold
    return [t for t, n in num_nodes.items() if n > threshold * sum(num_nodes.values())]


def select_types(num_nodes: Mapping[str, int], metapaths: Sequence[Metapath]) -> dict[str, list[Metapath]]:
    """The types T′ of the intra-type phase, each with its meta-paths P_t."""
    # Eq. 2: T′ = {t | t is large enough and has closed meta-paths}
    closed = {t: [p for p in metapaths if p[0] == p[-1] == t] for t in large_types(num_nodes)}
    return {t: paths for t, paths in closed.items() if paths}


def path_counts(adjacency: Adjacency, paths: Sequence[Metapath]) -> ops.SumOfProducts:
    """δ[v, u]: the number of instances of these meta-paths that lead from v to u."""
    # Eq. 4: 𝒜(H, p) = Π_i A[t_i, t_i+1]
    products = [[adjacency[step] for step in pairwise(path)] for path in paths]
    # Eq. 5: δ = Σ_p 𝒜(H, p). It stays in factors until its rows are asked for.
    return ops.SumOfProducts(products)


def fuse(counts: ops.SumOfProducts, max_neighbors: int = 0) -> sp.csr_array:
    """Algorithm 1 for one type: its fused graph, with δ on the edges."""
    # Eq. 1: G_t = ∪_p G_p. A sum of counts is non-zero exactly on the union.
    blocks = counts.blocks()
    if max_neighbors:
        rng = np.random.default_rng(0)
        blocks = (ops.keep_largest(block, max_neighbors, rng) for block in blocks)
    return sp.vstack(list(blocks), format="csr")


def structural_weights(delta: sp.csr_array, form: str) -> sp.csr_array:
    """δ̃, which sums to 1 over each node's neighbours (authors' code; Eq. 6 sums over the graph)."""
    degree = np.diff(delta.indptr)
    starts, degree = delta.indptr[:-1][degree > 0], degree[degree > 0]
    if form == "softmax":
        # Eq. 6: δ̃_vu = exp(δ_vu) / Σ_s exp(δ_vs), with each row's maximum taken off first
        weight = np.exp(delta.data - np.maximum.reduceat(delta.data, starts).repeat(degree), dtype=np.float32)
    else:
        # Beyond the paper: δ̃_vu = δ_vu / Σ_s δ_vs. Eq. 6 often gives one neighbour everything.
        weight = delta.data.astype(np.float32)
    weight /= np.add.reduceat(weight, starts).repeat(degree)
    return sp.csr_array((weight, delta.indices.copy(), delta.indptr.copy()), delta.shape)


class FusedGraph:
    """Def. 7: one type's graph G_t, with its structural weights δ̃."""

    def __init__(self, adjacency: Adjacency, paths: Sequence[Metapath], settings: Settings) -> None:
        self.counts = path_counts(adjacency, paths)
        delta, exact = fuse(self.counts, settings.max_neighbors), not settings.max_neighbors
        self.graph = ops.Graph(delta, symmetric=exact and all(p == p[::-1] for p in paths))
        self.delta_tilde: ops.Matrix | ops.SumOfProducts
        if exact and settings.delta == "linear":
            # δ/Σδ is still a product of thin factors, so δ̃·h need not visit the fused edges.
            share = sp.diags_array(1 / self.counts.row_sums().clip(min=1), format="csr")
            self.delta_tilde = ops.SumOfProducts([[share @ first, *rest] for first, *rest in self.counts.terms])
        else:
            self.delta_tilde = ops.Matrix(structural_weights(delta, settings.delta))


# ---------------------------------------------------------------- §IV-B3, B4: intra-type aggregation


class Projection(nn.Module):
    """Brings one type's features to the common width d."""

    def __init__(self, x: ops.Features | None, num_nodes: int, settings: Settings) -> None:
        super().__init__()
        self.x = None if x is None else ops.Matrix(x)
        rows = num_nodes if x is None else x.shape[1]
        self.W = nn.Parameter(nn.init.xavier_normal_(torch.empty(rows, settings.hidden)))
        self.bias = nn.Parameter(settings.type_bias * torch.randn(settings.hidden)) if settings.type_bias else None

    def forward(self) -> Tensor:
        # Eq. 3: h̃_v = W̃_t·x_v. Without features x_v is one-hot, and h̃_v is a row of W̃_t.
        h = self.W if self.x is None else self.x @ self.W  # (N_t, d)
        return h if self.bias is None else h + self.bias


class Attention(nn.Module):
    """The weighted sum of neighbours that both phases use: Eq. 7 and Eq. 10 have one form."""

    def __init__(self, width: int, heads: int, head_dim: int, slope: float, dropout: float) -> None:
        super().__init__()
        self.W = nn.Parameter(nn.init.xavier_normal_(torch.empty(width, heads * head_dim)))
        self.a = nn.Parameter(torch.randn(2, heads, head_dim) / head_dim**0.5)
        self.slope, self.dropout = slope, dropout

    def forward(self, graph: ops.Graph, h: Tensor) -> tuple[Tensor, Tensor]:
        """Returns Σ_u α_vu·W·h_u for the graph's rows v, and W·h for every node."""
        W = self.W.unflatten(1, self.a.shape[1:])  # (width, K, head_dim)
        # Eq. 7, 10: aᵀ·W[h_v ‖ h_u] = t_v + s_u, one number for each end of the edge
        Wa = torch.einsum("wkd,ekd->wek", W, self.a).flatten(1)  # (width, 2K)
        t, s = ops.matmul(h, Wa).chunk(2, 1)  # (N, K) each
        t = t[: graph.shape[0]]
        self.last_scores = s.detach(), t.detach()
        # Authors' code: the values are W·h_u. With bare h_u, each layer would be K times wider.
        values = ops.matmul(h, self.W).unflatten(1, self.a.shape[1:])  # (N, K, head_dim)
        # Eq. 7, 10: α_vu = softmax over v's neighbours u of LeakyReLU(t_v + s_u)
        mixed = ops.attend(graph, values, s, t, self.slope, self.dropout if self.training else 0.0)
        # Eq. 11: the K heads side by side
        return mixed.flatten(1), values.flatten(1)  # (rows, K·head_dim), (N, K·head_dim)

    def alpha(self, v: int, neighbors: np.ndarray) -> Tensor:
        """Read out α from node v to its neighbours, as of the last forward pass: (neighbours, K)."""
        s, t = (scores.cpu() for scores in self.last_scores)
        u = torch.from_numpy(neighbors).long()
        return ops.attention_weights(torch.zeros_like(u), u, s, t[v : v + 1], self.slope)


class IntraLayer(nn.Module):
    """One round of attention among the nodes of one type, over its fused graph."""

    def __init__(self, fused: FusedGraph, settings: Settings) -> None:
        super().__init__()
        self.fused, self.settings = fused, settings
        self.attention = Attention(settings.hidden, 1, settings.hidden, settings.slope, dropout=0.0)

    def forward(self, h: Tensor) -> Tensor:
        learned, values = self.attention(self.fused.graph, ops.dropout(h, self.settings.dropout, self.training))
        # Eq. 8: η = (1 − β)·α + β·δ̃, so Σ_u η_vu·h_u = (1 − β)·Σ_u α_vu·h_u + β·Σ_u δ̃_vu·h_u
        mixed = torch.lerp(learned, self.fused.delta_tilde @ values, self.settings.beta)
        # Eq. 9: h_v = σ(Σ_u η_vu·h_u). Authors' code: a residual, which is all a lone node gets.
        return h + F.elu(mixed)  # (N_t, d)

    def weights(self, v: int) -> dict[str, Tensor]:
        """Read out node v's fused neighbours with their δ, α, δ̃ and η, as of the last forward pass."""
        delta = self.fused.counts.rows(np.array([v])) * self.fused.graph.pattern[[v]]
        alpha = self.attention.alpha(v, delta.indices)[:, 0]
        delta_tilde = torch.from_numpy(structural_weights(delta, self.settings.delta).data).to(alpha)
        eta = torch.lerp(alpha, delta_tilde, self.settings.beta)
        neighbor, count = torch.from_numpy(delta.indices), torch.from_numpy(delta.data)
        return {"neighbor": neighbor, "delta": count, "alpha": alpha, "delta_tilde": delta_tilde, "eta": eta}


# ---------------------------------------------------------------- §IV-C: inter-type aggregation


class InterLayer(nn.Module):
    """One round of multi-head attention over the original graph, shared by all node types."""

    def __init__(self, width: int, settings: Settings, residual: bool) -> None:
        super().__init__()
        self.dropout, self.residual = settings.dropout, residual
        self.attention = Attention(width, settings.heads, settings.head_dim, settings.slope, settings.attention_dropout)

    def forward(self, graph: ops.Graph, h: Tensor) -> Tensor:
        # Eq. 10-11: h_v = ‖_k Σ_u α_vu^k·h_u
        mixed, _ = self.attention(graph, ops.dropout(h, self.dropout, self.training))
        # Authors' code: a residual after the first layer, and an ELU.
        return F.elu(mixed + h[: len(mixed)] if self.residual else mixed)  # (rows, K·head_dim)


# ---------------------------------------------------------------- §IV-D: the whole model


class HAGNN(nn.Module):
    """Algorithm 2, on one graph. `model.nodes[t]` holds the numbers of type t's nodes.

    A type that is missing from `x_dict` learns a vector for each node.
    """

    def __init__(
        self,
        x_dict: Mapping[str, ops.Features],
        edge_index_dict: Mapping[ops.Relation, Tensor],
        num_nodes: Mapping[str, int],
        metapaths: Sequence[Metapath],
        classes: int,
        settings: Settings = Settings(),
    ) -> None:
        super().__init__()
        self.settings, self.num_nodes, self.nodes = settings, num_nodes, ops.number_nodes(num_nodes)
        d, wide = settings.hidden, settings.heads * settings.head_dim

        self.projections = nn.ModuleList(Projection(x_dict.get(t), n, settings) for t, n in num_nodes.items())
        adjacency, selected = type_adjacency(edge_index_dict, num_nodes), select_types(num_nodes, metapaths)
        # Eq. 9, first case: a type outside T′ has no layers, and keeps its h̃.
        self.intra = nn.ModuleList(
            self.intra_layers(adjacency, selected[t]) if t in selected else nn.Sequential() for t in num_nodes
        )
        self.use_original_graph(edge_index_dict)
        self.inter = nn.ModuleList(InterLayer(wide if i else d, settings, i > 0) for i in range(settings.inter_layers))
        self.W_m = nn.Linear(wide, d, bias=False)
        self.W_nc = nn.Linear(self.width, classes, bias=False)

    @property
    def width(self) -> int:
        """The width of z."""
        return 2 * self.settings.hidden

    def intra_layers(self, adjacency: Adjacency, paths: Sequence[Metapath]) -> nn.Module:
        fused = FusedGraph(adjacency, paths, self.settings)
        return nn.Sequential(*(IntraLayer(fused, self.settings) for _ in range(self.settings.intra_layers)))

    def use_original_graph(self, edge_index_dict: Mapping[ops.Relation, Tensor]) -> None:
        # Authors' code: in the original graph, every node is also its own neighbour.
        self.original = ops.with_self_loops(ops.undirected(edge_index_dict, self.num_nodes))
        self.fields = ops.Plans(partial(ops.receptive_field, self.original, layers=self.settings.inter_layers))

    def embed(self, nodes: Tensor) -> Tensor:
        """The embeddings z of these nodes."""
        h = [project() for project in self.projections]  # (N_t, d) for each type
        h_intra = self.intra_phase(h)  # (N, d)
        h_inter = self.inter_phase(h_intra, nodes)  # (nodes, K·head_dim)
        return self.combine(h_intra[nodes], h_inter)  # (nodes, 2d)

    def intra_phase(self, h: Sequence[Tensor]) -> Tensor:
        return torch.cat([layers(h_t) for layers, h_t in zip(self.intra, h, strict=True)])

    def inter_phase(self, h: Tensor, nodes: Tensor) -> Tensor:
        # Only what lies within L_inter steps of `nodes` can reach them, so the rest is left out.
        inputs, graphs = self.fields[nodes]
        h = h.index_select(0, torch.from_numpy(inputs).to(h.device))
        for layer, graph in zip(self.inter, graphs, strict=True):
            h = layer(graph, h)
        return h

    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        # Eq. 12: z_v = h_v^intra ‖ W_m·h_v^inter
        return torch.cat([h_intra, self.W_m(h_inter)], 1)

    def classify(self, z: Tensor) -> Tensor:
        # Eq. 13: z_v^nc = W_nc·z_v
        return self.W_nc(z)  # (nodes, C)

    def forward(self, nodes: Tensor) -> Tensor:
        return self.classify(self.embed(nodes))


# ---------------------------------------------------------------- §IV-E: training


def classification_loss(logits: Tensor, y: Tensor, positive_weight: float = 1.0, smoothing: float = 0.0) -> Tensor:
    """The mean loss, for class numbers y (nodes,) or for 0/1 rows y (nodes, C)."""
    if y.dim() == 1:
        # Eq. 14: L = −Σ_v Σ_c y_v[c]·log softmax(z_v^nc)[c]. Smoothing y is beyond the paper.
        return F.cross_entropy(logits, y, label_smoothing=smoothing)
    # Eq. 15: L = −Σ_v Σ_c y·log σ(z) + (1 − y)·log(1 − σ(z)). The weight is beyond the paper.
    return F.binary_cross_entropy_with_logits(logits, y.to(logits), pos_weight=logits.new_tensor(positive_weight))


class LinkDecoder(nn.Module):
    """Scores pairs of nodes for one relation r."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.W_r = nn.Parameter(torch.eye(width) / width**0.5)  # it starts as a scaled dot product

    def forward(self, z_head: Tensor, z_tail: Tensor, pairs: Tensor) -> Tensor:
        # Eq. 16: prob(u, v) = σ(z_vᵀ·W_r·z_u). This returns the logit.
        return ops.pair_products(z_head @ self.W_r, z_tail, pairs)  # (pairs,)


def link_loss(logits: Tensor, y: Tensor) -> Tensor:
    # Eq. 16: L = −Σ_e y_e·log prob(e) + (1 − y_e)·log(1 − prob(e))
    return F.binary_cross_entropy_with_logits(logits, y.to(logits))
