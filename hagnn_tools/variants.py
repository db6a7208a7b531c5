"""What flags can change in the two models: Table IX's ablations, and what goes beyond the papers.

Each variant wraps an equation, so the printed line still runs. A default run uses none of this file's classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.settings import Config


def in_use(config: Config) -> bool:
    for_hagnn = config.max_neighbors or config.message_size or config.type_bias or config.unit_logits
    for_msgcn = config.degree_shares or config.output_bias
    return bool(for_hagnn or for_msgcn) or config.variant != "full" or config.delta != "softmax"


def structural_weights(delta: Tensor, v: Tensor, num_nodes: int, form: str) -> Tensor:
    """δ/Σδ is Eq. 6 applied to log δ, and the plain mean is Eq. 6 applied to zeros."""
    if form != "softmax":
        delta = delta.log() if form == "linear" else 0 * delta
    return hagnn.structural_weights(delta, v, num_nodes)


def fused_graph(delta: Tensor, form: str) -> hagnn.FusedGraph:
    graph = hagnn.FusedGraph(delta)
    graph.delta_tilde[:] = structural_weights(delta.values(), graph.v, len(delta), form)
    return graph


class ResizedElu(nn.Module):
    """Eq. 9's σ, on a message of fixed size. A mean of thousands of neighbours can vanish beside the residual."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self.size = size

    def forward(self, message: Tensor) -> Tensor:
        return F.elu(self.size * F.rms_norm(message, message.shape[1:], eps=1e-12))


class SemanticAttention(nn.Module):
    """One intra-type layer on each meta-path's own graph, merged as in HAN (Wang et al., 2019)."""

    def __init__(self, layers: list[hagnn.IntraLayer], d: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.score = nn.Sequential(nn.Linear(d, 128), nn.Tanh(), nn.Linear(128, 1, bias=False))

    def forward(self, h: Tensor, graphs: nn.ModuleList) -> Tensor:
        z = torch.stack([layer(h, graph) for layer, graph in zip(self.layers, graphs, strict=True)])  # (paths, N_t, d)
        # A meta-path's weight is the softmax of the mean over nodes of qᵀ·tanh(W·z + b).
        return (self.score(z).mean(1, keepdim=True).softmax(0) * z).sum(0)


class HAGNN(hagnn.HAGNN):
    settings: Config

    def __init__(
        self,
        x_dict: ops.Features,
        edge_index_dict: ops.Edges,
        num_nodes: ops.Sizes,
        metapaths: Sequence[hagnn.Metapath],
        classes: int,
        settings: Config,
    ) -> None:
        variant, d = settings.variant, settings.hidden
        if variant == "wo-sw":
            settings = replace(settings, beta=0.0)  # Eq. 8 becomes η = α
        apart = variant in ("wo-fused", "han")
        fused = [] if apart or variant == "wo-intra" else metapaths
        super().__init__(x_dict, edge_index_dict, num_nodes, fused, classes, settings)
        if apart:
            for t, paths in hagnn.select_types(num_nodes, metapaths, settings.threshold).items():
                self.fused[t] = nn.ModuleList(self.fused_graph(edge_index_dict, [path]) for path in paths)
                rounds = ([self.Intra(settings) for _ in paths] for _ in range(settings.intra_layers))
                self.intra[t] = nn.ModuleList(SemanticAttention(layers, d) for layers in rounds)
        if variant in ("wo-inter", "han", "wo-combine", "combine-add"):
            self.width = d
            self.W_nc = nn.Linear(d, classes, bias=False)
        for part in list(self.modules()):
            if isinstance(part, hagnn.Projection) and settings.type_bias:
                part.bias = nn.Parameter(settings.type_bias * torch.randn(d))
            if isinstance(part, hagnn.IntraLayer) and settings.message_size:
                part.sigma = ResizedElu(settings.message_size)
            if isinstance(part, hagnn.Attention) and variant == "wo-alpha":
                for a in part.parameters():  # with a = 0, Eq. 7 and 10 give a mean
                    nn.init.zeros_(a).requires_grad_(False)

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[hagnn.Metapath]) -> nn.Module:
        delta = hagnn.path_counts(edge_index_dict, self.num_nodes, paths)
        if self.settings.max_neighbors:
            counts = PathCounter(HeteroGraph({}, dict(edge_index_dict), num_nodes=self.num_nodes))(paths)
            kept = sp.vstack(list(counts.blocks(cap=self.settings.max_neighbors))) > 0
            delta = (delta * ops.as_tensor(kept)).coalesce()
        return fused_graph(delta, self.settings.delta)

    def project(self, x_dict: ops.Features) -> list[Tensor]:
        h_tilde = zip(self.nodes, super().project(x_dict), strict=True)
        return [h + getattr(self.projections[t], "bias", 0) for t, h in h_tilde]

    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        z = super().combine(h_intra, h_inter)
        first, second = z.chunk(2, 1)
        return {"wo-combine": second, "combine-add": first + second}.get(self.settings.variant, z)

    def embed(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        if self.settings.variant in ("wo-inter", "han"):
            return ops.rows(self.intra_phase(self.project(x_dict or {})), nodes)
        if self.settings.variant == "reverse":
            h_inter = self.W_m(self.inter_phase(torch.cat(self.project(x_dict or {})), None))  # (N, d)
            h_intra = self.intra_phase(h_inter.split(list(self.num_nodes.values())))
            return ops.rows(torch.cat([h_intra, h_inter], 1), nodes)
        return super().embed(nodes, x_dict)

    def classify(self, z: Tensor) -> Tensor:
        logits = super().classify(z)
        return F.normalize(logits) if self.settings.unit_logits else logits


class MSGCN(msgcn.MSGCN):
    settings: Config

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.settings.output_bias:
            self.W1 = nn.Linear(self.width, self.W1.out_features)

    def weights(self, subgraphs: Sequence[Tensor]) -> Tensor:
        """Eq. 7 as shares of a node's total. With self loops, which Â has too, every subgraph gets a share."""
        if not self.settings.degree_shares or self.settings.fusion != "degree":
            return super().weights(subgraphs)
        if self.settings.own_share:
            subgraphs = list(map(ops.with_self_loops, subgraphs))
        w = super().weights(subgraphs)
        return w / w.sum(0)
