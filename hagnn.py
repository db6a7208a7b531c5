"""HAGNN: Hybrid Aggregation for Heterogeneous Graph Neural Networks.

Zhu, Zhu, Chen, Yuan and Huang, arXiv:2307.01636. Equation numbers are the paper's.

A node first listens to nodes of its own type, which reach it along meta-paths, and then
to its direct neighbours of any type. Its embedding joins the two results.

This file needs only graph_ops.py, and an edit to either changes what train.py trains. Comments that
say "authors' code" mark where the paper cannot be built as printed; docs/paper-to-code.md lists them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops


@dataclass(frozen=True)
class Settings:
    """§V-A3's model. Each field is also a flag of train.py, with its comment as the help."""

    hidden: int = 64  # the hidden width d
    heads: int = 8  # K, the inter-type heads
    head_dim: int = 8  # the width of a head; the authors use 64
    intra_layers: int = 2  # rounds of Eq. 9
    inter_layers: int = 2  # rounds of Eq. 11; the paper takes 5 on IMDB
    threshold: float = 0.01  # Eq. 2: a type needs more than this share of the nodes
    beta: float = 0.3  # β, the share of structure in Eq. 8
    slope: float = 0.05  # of the LeakyReLU
    dropout: float = 0.5  # dropout on each layer's input
    attention_dropout: float = 0.0  # dropout on the inter-type α
    own_dropout: float = 0.5  # beyond the paper: dropout of whole h^intra in Eq. 12

    def __post_init__(self) -> None:
        for name in ("hidden", "heads", "head_dim", "intra_layers", "inter_layers"):
            if getattr(self, name) < 1:
                raise ValueError(f"`{name}` must be at least 1")
        if not 0 <= self.beta <= 1:
            raise ValueError("`beta` must be from 0 to 1")


# ---------------------------------------------------------------- §III: meta-paths

# Def. 2: the types on the way, such as ("user", "item", "user"). A step takes every relation between
# its two types, unless it names one, as in ("user", ("likes", "item"), ("likes", "user")).
Metapath = tuple[str | tuple[str, str], ...]


class Step(NamedTuple):
    start: str
    relation: str | None  # None takes them all
    end: str


def steps(path: Metapath) -> list[Step]:
    stops = [(None, stop) if isinstance(stop, str) else stop for stop in path]
    return [Step(start, relation, end) for (_, start), (relation, end) in pairwise(stops)]


def edges_of(step: Step, edge_index_dict: ops.Edges) -> list[Tensor]:
    """The edges of each relation that a step takes, from its start to its end, whichever way they are stored."""
    found = []
    for (source, name, target), index in edge_index_dict.items():
        if step.relation in (None, name):
            if (source, target) == (step.start, step.end):
                found.append(index)
            if (target, source) == (step.start, step.end):
                found.append(torch.as_tensor(index).flip(0))
    return found


def check_metapath(path: Metapath, edge_index_dict: ops.Edges) -> None:
    if isinstance(path, str) or len(path) < 2 or steps(path)[-1].end != path[0]:
        raise ValueError(f"meta-path {path!r} is not a closed tuple of types, such as ('author', 'paper', 'author')")
    for step in steps(path):
        if not edges_of(step, edge_index_dict):
            raise ValueError(f"meta-path {path!r}: no such relation joins {step.start} and {step.end}")


# ---------------------------------------------------------------- §IV-B1, B2: the fused meta-path graph


def select_types(num_nodes: ops.Sizes, metapaths: Sequence[Metapath], threshold: float) -> dict[str, list[Metapath]]:
    """The types T′ of the intra-type phase, each with its meta-paths P_t."""
    selected = {}
    for t, n in num_nodes.items():
        paths = [path for path in metapaths if path[0] == t]
        # Eq. 2: T′ = {t | |V_t| / |V| > threshold, and t has closed meta-paths}
        if n / sum(num_nodes.values()) > threshold and paths:
            selected[t] = paths
    return selected


def path_counts(edge_index_dict: ops.Edges, num_nodes: ops.Sizes, paths: Sequence[Metapath]) -> Tensor:
    """δ[v, u]: the number of instances of these meta-paths that lead from u to v."""
    counts = []
    for path in paths:
        # Def. 1: A[i, j] = 1 if the step joins i and j
        A = [ops.binary(edges_of(s, edge_index_dict), num_nodes[s.start], num_nodes[s.end]) for s in steps(path)]
        # Eq. 4: 𝒜(H, p) = Π_i A[t_i, t_i+1]
        counts.append(reduce(ops.product, A))
    # Eq. 5: δ_uv = Σ_p 𝒜(H, p)[u][v]
    delta = reduce(torch.add, counts)  # (N_t, N_t), sparse
    return delta.T.coalesce()  # a path's end listens to its start, so it gets the row


def structural_weights(delta: Tensor, v: Tensor, num_nodes: int) -> Tensor:
    """δ̃ (E,), which sums to 1 over each node's neighbours (authors' code; Eq. 6 sums over the graph)."""
    # Eq. 6: δ̃_vu = exp(δ_vu) / Σ_s exp(δ_vs)
    return ops.as_tensor(ops.edge_softmax(delta, v, num_nodes))


class FusedGraph(ops.Graph):
    """Def. 7: one type's graph G_t, with δ and δ̃ on its edges: (E,) each."""

    def __init__(self, delta: Tensor) -> None:
        # Eq. 1: G_t = ∪_p G_p. A sum of counts is non-zero exactly on the union.
        super().__init__(delta)
        self.delta = nn.Buffer(delta.values().long(), persistent=False)
        self.delta_tilde = nn.Buffer(structural_weights(delta.values(), self.v, len(delta)), persistent=False)


# ---------------------------------------------------------------- §IV-B3, B4: intra-type aggregation


class Projection(nn.Module):
    """Brings one type's features to the common width d."""

    def __init__(self, x: ops.Array | None, num_nodes: int, d: int) -> None:
        super().__init__()
        self.x = None if x is None else ops.Constant(x)
        rows = num_nodes if x is None else x.shape[1]
        self.W = nn.Parameter(nn.init.xavier_normal_(torch.empty(rows, d)))

    def forward(self, other: ops.Array | None = None) -> Tensor:
        x = self.x if other is None else ops.as_tensor(other, like=self.W)
        # Eq. 3: h̃_v = W̃_t·x_v. Without features x_v is one-hot, and h̃_v is a row of W̃_t.
        h_tilde = self.W if x is None else x @ self.W  # (N_t, d)
        return h_tilde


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
        self.beta = settings.beta
        self.dropout = nn.Dropout(settings.dropout)
        self.W = linear(settings.hidden, settings.hidden)
        self.attention = Attention(1, settings.hidden, settings.slope)
        self.sigma: nn.Module = nn.ELU()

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
        # Eq. 9: h_v = σ(message). Authors' code: a residual, which is all a lone node gets.
        return h + self.sigma(message)


# ---------------------------------------------------------------- §IV-C: inter-type aggregation


class OriginalGraph(ops.Graph):
    """All nodes, with each edge both ways. The paper does not use it, but `relations[relation[e]]` names edge e."""

    def __init__(self, edge_index_dict: ops.Edges, num_nodes: ops.Sizes) -> None:
        n = sum(num_nodes.values())
        edges = ops.both_ways(edge_index_dict, num_nodes)
        edges["self loop"] = torch.arange(n).expand(2, -1)  # authors' code
        super().__init__(ops.binary(edges.values(), n, n))

        self.relations = list(edges)
        self.relation = nn.Buffer(torch.empty_like(self.v), persistent=False)  # (E,); of several, the last
        places = self.v * n + self.u  # one rising number for each edge
        for r, (v, u) in enumerate(edges.values()):
            self.relation[torch.searchsorted(places, v * n + u)] = r


class InterLayer(nn.Module):
    """One round of multi-head attention over the original graph, shared by all node types."""

    def __init__(self, width: int, settings: Settings, residual: bool) -> None:
        super().__init__()
        self.heads = settings.heads
        self.residual = residual
        self.dropout = nn.Dropout(settings.dropout)
        self.W = linear(width, settings.heads * settings.head_dim)
        self.attention = Attention(settings.heads, settings.head_dim, settings.slope)
        self.attention_dropout = nn.Dropout(settings.attention_dropout)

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

    # The kinds of its parts, for a subclass to replace.
    Intra = IntraLayer
    Inter = InterLayer
    Original: type = OriginalGraph

    def __init__(
        self,
        x_dict: ops.Features,
        edge_index_dict: ops.Edges,
        num_nodes: ops.Sizes,
        metapaths: Sequence[Metapath],
        classes: int,
        settings: Settings = Settings(),
    ) -> None:
        super().__init__()
        ops.check_inputs(x_dict, edge_index_dict, num_nodes)
        for path in metapaths:
            check_metapath(path, edge_index_dict)
        self.settings = settings
        self.num_nodes = dict(num_nodes)
        self.nodes = ops.number_nodes(num_nodes)
        d, wide = settings.hidden, settings.heads * settings.head_dim
        self.width = 2 * d  # of z

        self.projections = ops.ByType({t: Projection(x_dict.get(t), n, d) for t, n in num_nodes.items()})
        self.fused, self.intra = ops.ByType(), ops.ByType()
        for t, paths in select_types(num_nodes, metapaths, settings.threshold).items():  # Algorithm 1
            self.fused[t] = self.fused_graph(edge_index_dict, paths)
            self.intra[t] = nn.ModuleList(self.Intra(settings) for _ in range(settings.intra_layers))
        self.original = self.Original(edge_index_dict, num_nodes)
        self.inter = nn.ModuleList(self.Inter(wide if i else d, settings, i > 0) for i in range(settings.inter_layers))
        self.own_dropout = nn.Dropout1d(settings.own_dropout)
        self.W_m = nn.Linear(wide, d, bias=False)
        self.W_nc = nn.Linear(self.width, classes, bias=False)

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[Metapath]) -> nn.Module:
        return FusedGraph(path_counts(edge_index_dict, self.num_nodes, paths))

    def project(self, x_dict: ops.Features) -> list[Tensor]:
        ops.check_inputs(x_dict, {}, self.num_nodes)
        return [self.projections[t](x_dict.get(t)) for t in self.nodes]  # (N_t, d) for each type

    def intra_phase(self, h_tilde: Sequence[Tensor]) -> Tensor:
        results = []
        for t, h in zip(self.nodes, h_tilde, strict=True):
            if t in self.intra:  # Eq. 9, first case: a type outside T′ keeps its h̃
                for layer in self.intra[t]:
                    h = layer(h, self.fused[t])
            results.append(h)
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
        h_tilde = self.project(x_dict or {})
        h_intra = self.intra_phase(h_tilde)
        h_inter = self.inter_phase(h_intra, nodes)
        # Beyond the paper: through h^intra a node would learn its label by heart, and the other phase little.
        h_intra = self.own_dropout(ops.rows(h_intra, nodes))
        return self.combine(h_intra, h_inter)

    def classify(self, z: Tensor) -> Tensor:
        # Eq. 13: z_v^nc = W_nc·z_v
        return self.W_nc(z)  # (nodes, C)

    def forward(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        return self.classify(self.embed(nodes, x_dict))

    def layer_inputs(self) -> dict:
        """For each layer, the h and the graph that it gets, without dropout."""
        inputs: dict = {}
        layers = [layer for layer in self.modules() if isinstance(layer, IntraLayer | InterLayer)]
        hooks = [layer.register_forward_pre_hook(inputs.__setitem__) for layer in layers]
        was_training = self.training
        self.eval().embed()
        self.train(was_training)
        for hook in hooks:
            hook.remove()
        return inputs

    def attention(self) -> dict[str, dict[str, Tensor]]:
        """Each layer's weights on the edges of its graph, by its name, such as "intra.author.0" or "inter.1"."""
        names = {layer: name for name, layer in self.named_modules()}
        return {names[layer]: layer.weights(layer.W(h), graph) for layer, (h, graph) in self.layer_inputs().items()}


# ---------------------------------------------------------------- §IV-E: training


def classification_loss(logits: Tensor, y: Tensor, positive_weight: float = 1.0, smoothing: float = 0.0) -> Tensor:
    """For class numbers y (nodes,), or for 0/1 rows y (nodes, C). The last two arguments are beyond the paper."""
    if y.dim() == 1:
        # Eq. 14: L = −Σ_v Σ_c y_v[c]·log softmax(z_v^nc)[c]
        return F.cross_entropy(logits, y, label_smoothing=smoothing, reduction="sum")
    weight = logits.new_full((), positive_weight)
    # Eq. 15: L = −Σ_v Σ_c y·log σ(z) + (1 − y)·log(1 − σ(z))
    return F.binary_cross_entropy_with_logits(logits, y.to(logits), pos_weight=weight, reduction="sum")


class LinkDecoder(nn.Module):
    """Scores pairs of nodes for one relation r."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.W_r = nn.Parameter(torch.eye(width) - 1 / width)  # it starts as the dot product of centred vectors

    def forward(self, z_head: Tensor, z_tail: Tensor, pairs: Tensor | None = None) -> Tensor:
        """The logits of these pairs (2, P), or of all: (…, heads, tails)."""
        # Eq. 16: prob(u, v) = σ(z_vᵀ·W_r·z_u). The σ is the loss's.
        zW = z_head @ self.W_r
        if pairs is None:
            return zW @ z_tail.mT
        return (zW.index_select(0, pairs[0]) * z_tail.index_select(0, pairs[1])).sum(1)


def link_loss(logits: Tensor, y: Tensor) -> Tensor:
    # Eq. 16: L = −Σ_e y_e·log prob(e) + (1 − y_e)·log(1 − prob(e))
    return F.binary_cross_entropy_with_logits(logits, y.to(logits), reduction="sum")
