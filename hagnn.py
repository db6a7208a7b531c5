"""HAGNN: Hybrid Aggregation for Heterogeneous Graph Neural Networks.

Zhu, Zhu, Chen, Yuan and Huang, arXiv:2307.01636. Equation numbers are the paper's.

A node first listens to nodes of its own type, which it reaches along meta-paths, and then
to its direct neighbours of any type. Its embedding joins the two results.

This file needs only graph_ops.py, and an edit to either changes what train.py trains. Comments that
say "authors' code" mark where the paper cannot be built as printed; docs/paper-to-code.md lists them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops

# Def. 2: the types on the way, such as ("user", "item", "user"). A step takes every relation between
# its two types, unless it names one, as in ("user", ("likes", "item"), ("likes", "user")).
Metapath = tuple[Any, ...]


@dataclass(frozen=True)
class Settings:
    hidden: int = 64  # d
    heads: int = 8  # K
    head_dim: int = 8  # the authors use 64
    intra_layers: int = 2
    inter_layers: int = 2
    beta: float = 0.3  # β, the share of structure in Eq. 8
    delta: str = "softmax"  # δ̃: Eq. 6's "softmax", "linear" for δ/Σδ, or "even"
    message_size: float = 0.0  # beyond the paper: above 0, the root mean square of Eq. 9's sum
    unit_logits: bool = False  # authors' code: Eq. 13's logits are scaled to length 1
    type_bias: float = 0.0  # beyond the paper: above 0, the starting size of a bias in Eq. 3
    slope: float = 0.05  # of the LeakyReLU
    dropout: float = 0.5  # on each layer's input
    attention_dropout: float = 0.0  # on the inter-type α

    def __post_init__(self) -> None:
        if self.delta not in ("softmax", "linear", "even"):
            raise ValueError(f"delta must be 'softmax', 'linear' or 'even', not {self.delta!r}")
        for name in ("hidden", "heads", "head_dim", "intra_layers", "inter_layers"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        for name in ("beta", "slope", "dropout", "attention_dropout"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {getattr(self, name)}")


# ---------------------------------------------------------------- §IV-B1, B2: the fused meta-path graph


def large_types(num_nodes: Mapping[str, int], threshold: float = 0.01) -> list[str]:
    # Eq. 2, first condition: |V_t| / |V| > threshold
    return [t for t, n in num_nodes.items() if n > threshold * sum(num_nodes.values())]


def select_types(num_nodes: Mapping[str, int], metapaths: Sequence[Metapath]) -> dict[str, list[Metapath]]:
    """The types T′ of the intra-type phase, each with its meta-paths P_t."""
    # Eq. 2: T′ = {t | t is large enough and has closed meta-paths}
    closed = {t: [p for p in metapaths if p[0] == t] for t in large_types(num_nodes)}
    return {t: paths for t, paths in closed.items() if paths}


def steps(path: Metapath, edge_index_dict: ops.Edges) -> list[tuple[str, str, str]]:
    """A meta-path as (type, relation, next type), with "" for any relation. A faulty path raises a ValueError."""
    stops = [("", stop) if isinstance(stop, str) else stop for stop in path]
    if isinstance(path, str) or len(path) < 2 or path[0] != stops[-1][1]:
        raise ValueError(f"meta-path {path!r} must be a closed tuple of types, such as ('author', 'paper', 'author')")
    for (_, s), (r, t) in pairwise(stops):
        if not any({s, t} == {source, target} and r in ("", name) for source, name, target in edge_index_dict):
            raise ValueError(
                f"meta-path {path!r} does not compose: no relation {r + ' ' if r else ''}joins {s} and {t}"
            )
    return [(s, r, t) for (_, s), (r, t) in pairwise(stops)]


def adjacency(edge_index_dict: ops.Edges, num_nodes: Mapping[str, int], s: str, r: str, t: str) -> Tensor:
    """Def. 1: A[v, u] = 1 if the relation r joins v of type s and u of type t, either way round."""
    edges = [torch.zeros(2, 0)]
    for (source, name, target), index in edge_index_dict.items():
        if r in ("", name) and (source, target) == (s, t):
            edges.append(index)
        if r in ("", name) and (source, target) == (t, s):
            edges.append(torch.as_tensor(index).flip(0))
    return ops.binary(edges, num_nodes[s], num_nodes[t])


def path_counts(edge_index_dict: ops.Edges, num_nodes: Mapping[str, int], paths: Sequence[Metapath]) -> Tensor:
    """δ[v, u]: the number of instances of these meta-paths that lead from v to u."""
    counts = []
    for path in paths:
        # Eq. 4: 𝒜(H, p) = Π_i A[t_i, t_i+1]
        matrices = [adjacency(edge_index_dict, num_nodes, *step) for step in steps(path, edge_index_dict)]
        counts.append(reduce(ops.product, matrices))
    # Eq. 5: δ = Σ_p 𝒜(H, p)
    return reduce(torch.add, counts).coalesce()  # (N_t, N_t), sparse


def structural_weights(delta: Tensor, v: Tensor, num_nodes: int, form: str) -> Tensor:
    """δ̃ (E,), which sums to 1 over each node's neighbours (authors' code; Eq. 6 sums over the graph)."""
    if form == "softmax":
        # Eq. 6: δ̃_vu = exp(δ_vu) / Σ_s exp(δ_vs)
        return ops.edge_softmax(delta, v, num_nodes)
    if form == "even":  # authors' code: it applies Eq. 6 to its own result in every pass, which ends in a plain mean
        delta = torch.ones_like(delta)
    # Beyond the paper: δ̃_vu = δ_vu / Σ_s δ_vs. Eq. 6 often gives one neighbour everything.
    return delta / delta.new_zeros(num_nodes).index_add(0, v, delta)[v]


class FusedGraph(ops.Graph):
    """Def. 7: one type's graph G_t, with δ and δ̃ on its edges."""

    def __init__(self, delta: Tensor, form: str) -> None:
        # Eq. 1: G_t = ∪_p G_p. A sum of counts is non-zero exactly on the union.
        super().__init__(delta)
        delta_tilde = structural_weights(delta.values(), self.v, len(delta), form)
        self.delta = nn.Buffer(delta.values().long(), persistent=False)  # (E,)
        self.delta_tilde = nn.Buffer(ops.as_tensor(delta_tilde), persistent=False)  # (E,)


# ---------------------------------------------------------------- §IV-B3, B4: intra-type aggregation


class Projection(nn.Module):
    """Brings one type's features to the common width d."""

    def __init__(self, x: Any, num_nodes: int, settings: Settings) -> None:
        super().__init__()
        self.x = None if x is None else ops.Constant(x)
        rows = num_nodes if x is None else x.shape[1]
        self.W = nn.Parameter(nn.init.xavier_normal_(torch.empty(rows, settings.hidden)))
        self.bias = nn.Parameter(settings.type_bias * torch.randn(settings.hidden)) if settings.type_bias else None

    def forward(self, other: Any = None) -> Tensor:
        x = self.x if other is None else ops.as_tensor(other, like=self.W)
        # Eq. 3: h̃_v = W̃_t·x_v. Without features x_v is one-hot, and h̃_v is a row of W̃_t.
        h = self.W if x is None else x @ self.W  # (N_t, d)
        return h if self.bias is None else h + self.bias


class Attention(nn.Module):
    """The α of both phases: Eq. 7 and Eq. 10 have one form."""

    def __init__(self, heads: int, width: int, slope: float) -> None:
        super().__init__()
        self.a_v = nn.Parameter(torch.randn(heads, width) / width**0.5)  # the two halves of a
        self.a_u = nn.Parameter(torch.randn(heads, width) / width**0.5)
        self.slope = slope

    def forward(self, z: Tensor, graph: ops.Graph) -> Tensor:
        """α (E, K), from z = W·h, split into heads: (N, K, width)."""
        v, u = graph.v, graph.u  # (E,) each: v listens to u
        # Eq. 7, 10: e_vu = LeakyReLU(aᵀ[z_v ‖ z_u]), where aᵀ[z_v ‖ z_u] = a_v·z_v + a_u·z_u
        from_v, from_u = (z * self.a_v).sum(2), (z * self.a_u).sum(2)  # (N, K) each
        e = F.leaky_relu(from_v.index_select(0, v) + from_u.index_select(0, u), self.slope)  # (E, K)
        # Eq. 7, 10: α_vu = exp(e_vu) / Σ_s exp(e_vs), over v's neighbours s
        return ops.edge_softmax(e, v, len(z))


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_normal_(layer.weight)
    return layer


class IntraLayer(nn.Module):
    """One round of attention among the nodes of one type, over its fused graph."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.dropout, self.beta, self.size = nn.Dropout(settings.dropout), settings.beta, settings.message_size
        self.W = linear(settings.hidden, settings.hidden)
        self.attention = Attention(1, settings.hidden, settings.slope)

    def weights(self, z: Tensor, graph: FusedGraph) -> dict[str, Tensor]:
        alpha = self.attention(z[:, None], graph)[:, 0]  # (E,): there is one head
        # Eq. 8: η = (1 − β)·α + β·δ̃. Both terms sum to 1 over a node's neighbours, so η does too.
        eta = (1 - self.beta) * alpha + self.beta * graph.delta_tilde
        return {"alpha": alpha, "eta": eta}

    def aggregate(self, z: Tensor, graph: FusedGraph) -> Tensor:
        # Eq. 9: Σ_u η_vu·z_u. Authors' code: the values are z = W·h, not h.
        return ops.weighted_sum(self.weights(z, graph)["eta"], z, graph)

    def forward(self, h: Tensor, graph: FusedGraph) -> Tensor:
        message = self.aggregate(self.W(self.dropout(h)), graph)  # (N_t, d)
        if self.size:  # beyond the paper: a mean of thousands of neighbours would vanish beside h
            message = self.size * F.rms_norm(message, message.shape[1:], eps=1e-12)
        # Eq. 9: h_v = σ(message). Authors' code: a residual, which is all a lone node gets.
        return h + F.elu(message)


# ---------------------------------------------------------------- §IV-C: inter-type aggregation


class InterLayer(nn.Module):
    """One round of multi-head attention over the original graph, shared by all node types."""

    def __init__(self, width: int, settings: Settings, residual: bool) -> None:
        super().__init__()
        self.heads, self.residual = settings.heads, residual
        self.dropout, self.attention_dropout = nn.Dropout(settings.dropout), nn.Dropout(settings.attention_dropout)
        self.W = linear(width, settings.heads * settings.head_dim)
        self.attention = Attention(settings.heads, settings.head_dim, settings.slope)

    def weights(self, z: Tensor, graph: ops.Graph) -> dict[str, Tensor]:
        return {"alpha": self.attention(z.unflatten(1, (self.heads, -1)), graph)}  # (E, K)

    def aggregate(self, z: Tensor, graph: ops.Graph) -> Tensor:
        alpha = self.attention_dropout(self.weights(z, graph)["alpha"])
        # Eq. 10: Σ_u α_vu·z_u in each head. Authors' code: z = W·h, or each layer would be K times wider.
        heads = [ops.weighted_sum(alpha[:, k], z_k, graph) for k, z_k in enumerate(z.chunk(self.heads, 1))]
        # Eq. 11: the K heads side by side
        return torch.cat(heads, 1)

    def forward(self, h: Tensor, graph: ops.Graph) -> Tensor:
        message = self.aggregate(self.W(self.dropout(h)), graph)  # (N, K·head_dim)
        # Authors' code: a residual after the first layer, and an ELU.
        return F.elu(message + h if self.residual else message)


# ---------------------------------------------------------------- §IV-D: the whole model


class HAGNN(nn.Module):
    """Algorithm 2, on one graph. `model.nodes[t]` holds the numbers of type t's nodes.

    A type that is missing from `x_dict` learns a vector for each node.
    """

    def __init__(
        self,
        x_dict: ops.Features,
        edge_index_dict: ops.Edges,
        num_nodes: Mapping[str, int],
        metapaths: Sequence[Metapath],
        classes: int,
        settings: Settings = Settings(),
    ) -> None:
        super().__init__()
        ops.check_inputs(x_dict, edge_index_dict, num_nodes)
        for path in metapaths:
            steps(path, edge_index_dict)  # Eq. 2 would pass over a faulty path in silence
        self.settings, self.num_nodes, self.nodes = settings, dict(num_nodes), ops.number_nodes(num_nodes)
        d, wide = settings.hidden, settings.heads * settings.head_dim
        self.width = 2 * d  # of z

        self.projections = ops.ByType({t: Projection(x_dict.get(t), n, settings) for t, n in num_nodes.items()})
        self.fused, self.intra = ops.ByType(), ops.ByType()
        for t, paths in select_types(num_nodes, metapaths).items():  # Algorithm 1
            self.fused[t] = self.fused_graph(edge_index_dict, paths)
            self.intra[t] = nn.ModuleList(IntraLayer(settings) for _ in range(settings.intra_layers))
        self.original = self.original_graph(edge_index_dict)
        self.inter = nn.ModuleList(InterLayer(wide if i else d, settings, i > 0) for i in range(settings.inter_layers))
        self.W_m = nn.Linear(wide, d, bias=False)
        self.W_nc = nn.Linear(self.width, classes, bias=False)

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[Metapath]) -> nn.Module:
        return FusedGraph(path_counts(edge_index_dict, self.num_nodes, paths), self.settings.delta)

    def original_graph(self, edge_index_dict: ops.Edges) -> nn.Module:
        # Authors' code: in the original graph, every node is also its own neighbour.
        return ops.Graph(ops.with_self_loops(ops.undirected(edge_index_dict, self.num_nodes)))

    def project(self, x_dict: ops.Features) -> list[Tensor]:
        ops.check_inputs(x_dict, {}, self.num_nodes)
        return [self.projections[t](x_dict.get(t)) for t in self.nodes]  # (N_t, d) for each type

    def intra_phase(self, h: Sequence[Tensor]) -> Tensor:
        results = []
        for t, h_t in zip(self.nodes, h, strict=True):
            if t in self.intra:  # Eq. 9, first case: a type outside T′ keeps its h̃
                for layer in self.intra[t]:
                    h_t = layer(h_t, self.fused[t])
            results.append(h_t)
        return torch.cat(results)  # (N, d)

    def inter_phase(self, h: Tensor, nodes: ops.Nodes) -> Tensor:
        for layer in self.inter:
            h = layer(h, self.original)
        return ops.rows(h, nodes)  # (nodes, K·head_dim)

    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        # Eq. 12: z_v = h_v^intra ‖ W_m·h_v^inter
        return torch.cat([h_intra, self.W_m(h_inter)], 1)  # (nodes, 2d)

    def embed(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        """The embeddings z of these nodes. Features in `x_dict` stand in for the model's own."""
        h_intra = self.intra_phase(self.project(x_dict or {}))
        h_inter = self.inter_phase(h_intra, nodes)
        return self.combine(ops.rows(h_intra, nodes), h_inter)

    def classify(self, z: Tensor) -> Tensor:
        # Eq. 13: z_v^nc = W_nc·z_v
        logits = self.W_nc(z)  # (nodes, C)
        return F.normalize(logits) if self.settings.unit_logits else logits

    def forward(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        return self.classify(self.embed(nodes, x_dict))

    def attention(self) -> dict[str, dict[str, Tensor]]:
        """Each layer's weights on the edges of its graph, by its name, such as "intra.author.0" or "inter.1"."""
        names = {layer: name for name, layer in self.named_modules() if isinstance(layer, IntraLayer | InterLayer)}
        found = {}

        def record(layer: Any, inputs: tuple[Tensor, ops.Graph]) -> None:
            found[names[layer]] = layer.weights(layer.W(inputs[0]), inputs[1])

        hooks = [layer.register_forward_pre_hook(record) for layer in names]
        self.embed()
        for hook in hooks:
            hook.remove()
        return found


# ---------------------------------------------------------------- §IV-E: training


def classification_loss(logits: Tensor, y: Tensor, positive_weight: float = 1.0, smoothing: float = 0.0) -> Tensor:
    """The mean loss, for class numbers y (nodes,) or for 0/1 rows y (nodes, C)."""
    if y.dim() == 1:
        # Eq. 14: L = −Σ_v Σ_c y_v[c]·log softmax(z_v^nc)[c]. Smoothing y is beyond the paper.
        return F.cross_entropy(logits, y, label_smoothing=smoothing)
    # Eq. 15: L = −Σ_v Σ_c y·log σ(z) + (1 − y)·log(1 − σ(z)). The weight is beyond the paper.
    return F.binary_cross_entropy_with_logits(logits, y.to(logits), pos_weight=logits.new_full((), positive_weight))


class LinkDecoder(nn.Module):
    """Scores pairs of nodes for one relation r."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.W_r = nn.Parameter(torch.eye(width) / width**0.5)  # it starts as a scaled dot product

    def forward(self, z_head: Tensor, z_tail: Tensor, pairs: Tensor | None = None) -> Tensor:
        # Eq. 16: prob(u, v) = σ(z_vᵀ·W_r·z_u). This returns the logit.
        zW = z_head @ self.W_r
        if pairs is None:
            return zW @ z_tail.T  # (heads, tails): all pairs
        return (zW.index_select(0, pairs[0]) * z_tail.index_select(0, pairs[1])).sum(1)  # (pairs,)


def link_loss(logits: Tensor, y: Tensor) -> Tensor:
    # Eq. 16: L = −Σ_e y_e·log prob(e) + (1 − y_e)·log(1 − prob(e))
    return F.binary_cross_entropy_with_logits(logits, y.to(logits))
