"""HAGNN with what the commands add to it: the ablations of Table IX, and a cap on the fused neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops
import hagnn
from hagnn_tools.matrices import PathCounter

VARIANTS = ("wo-inter", "wo-intra", "wo-sw", "wo-fused", "wo-combine", "combine-add", "reverse", "full")


@dataclass(frozen=True)
class Settings(hagnn.Settings):
    variant: str = "full"
    own_dropout: float = 0.0  # beyond the paper: the share of nodes whose h^intra a step leaves out of Eq. 12
    max_neighbors: int = 0  # beyond the paper: above 0, each node keeps so many fused neighbours


class SemanticAttention(nn.Module):
    """One intra-type layer on each meta-path's own graph, merged as in HAN (Wang et al., 2019)."""

    def __init__(self, paths: int, settings: Settings) -> None:
        super().__init__()
        self.layers = nn.ModuleList(hagnn.IntraLayer(settings) for _ in range(paths))
        self.score = nn.Sequential(nn.Linear(settings.hidden, 128), nn.Tanh(), nn.Linear(128, 1, bias=False))

    def forward(self, h: Tensor, graphs: nn.ModuleList) -> Tensor:
        z = torch.stack([layer(h, graph) for layer, graph in zip(self.layers, graphs, strict=True)])  # (paths, N_t, d)
        # A meta-path's weight is the softmax of the mean over nodes of qᵀ·tanh(W·z + b).
        return (self.score(z).mean(1, keepdim=True).softmax(0) * z).sum(0)


class Variant(hagnn.HAGNN):
    """Each variant changes one step. With the default settings, every method is the model file's own."""

    settings: Settings

    def __init__(
        self,
        x_dict: ops.Features,
        edge_index_dict: ops.Edges,
        num_nodes: Mapping[str, int],
        metapaths: Sequence[hagnn.Metapath],
        classes: int,
        settings: Settings,
    ) -> None:
        self.variant = settings.variant
        settings = replace(settings, beta=0.0) if self.variant == "wo-sw" else settings  # Eq. 8 becomes η = α
        fused = [] if self.variant in ("wo-intra", "wo-fused") else metapaths
        super().__init__(x_dict, edge_index_dict, num_nodes, fused, classes, settings)
        if self.variant == "wo-fused":
            for t, paths in hagnn.select_types(num_nodes, metapaths).items():
                self.fused[t] = nn.ModuleList(self.fused_graph(edge_index_dict, [path]) for path in paths)
                layers = (SemanticAttention(len(paths), settings) for _ in range(settings.intra_layers))
                self.intra[t] = nn.ModuleList(layers)
        if self.variant in ("wo-inter", "wo-combine", "combine-add"):
            self.width = settings.hidden
            self.W_nc = nn.Linear(self.width, classes, bias=False)

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[hagnn.Metapath]) -> nn.Module:
        if not self.settings.max_neighbors:
            return super().fused_graph(edge_index_dict, paths)
        kept = PathCounter(edge_index_dict, self.num_nodes)(paths).result(self.settings.max_neighbors)
        delta = hagnn.path_counts(edge_index_dict, self.num_nodes, paths) * ops.as_tensor(kept > 0)
        return hagnn.FusedGraph(delta.coalesce(), self.settings.delta)

    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        if self.settings.own_dropout:  # through it a node memorises its label, and the inter-type phase learns little
            h_intra = h_intra * F.dropout(torch.ones_like(h_intra[:, :1]), self.settings.own_dropout, self.training)
        if self.variant == "wo-combine":
            return self.W_m(h_inter)
        return h_intra + self.W_m(h_inter) if self.variant == "combine-add" else super().combine(h_intra, h_inter)

    def embed(self, nodes: ops.Nodes = None, x_dict: ops.Features | None = None) -> Tensor:
        if self.variant == "wo-inter":
            return ops.rows(self.intra_phase(self.project(x_dict or {})), nodes)
        if self.variant == "reverse":
            h_inter = self.W_m(self.inter_phase(torch.cat(self.project(x_dict or {})), None))  # (N, d)
            h_intra = self.intra_phase(h_inter.split(list(self.num_nodes.values())))
            return ops.rows(torch.cat([h_intra, h_inter], 1), nodes)
        return super().embed(nodes, x_dict)
