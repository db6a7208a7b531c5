"""The ablations of HAGNN's Table IX. Each changes one step of `hagnn.HAGNN`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hagnn import HAGNN, Adjacency, FusedGraph, IntraLayer, Metapath


class WithoutIntra(HAGNN):
    def intra_layers(self, adjacency: Adjacency, paths: Sequence[Metapath]) -> nn.Module:
        return nn.Sequential()


class WithoutStructuralWeights(HAGNN):
    def intra_layers(self, adjacency: Adjacency, paths: Sequence[Metapath]) -> nn.Module:
        self.settings = replace(self.settings, beta=0.0)  # Eq. 8 becomes η = α
        return super().intra_layers(adjacency, paths)


class SemanticAttention(nn.Module):
    """One intra-type layer on each meta-path's own graph, merged as in HAN (Wang et al., 2019)."""

    def __init__(self, layers: Sequence[IntraLayer], width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.score = nn.Sequential(nn.Linear(width, 128), nn.Tanh(), nn.Linear(128, 1, bias=False))

    def forward(self, h: Tensor) -> Tensor:
        z = torch.stack([layer(h) for layer in self.layers])  # (paths, N_t, d)
        # A meta-path's weight is the softmax of the mean over nodes of qᵀ·tanh(W·z + b).
        weight = self.score(z).mean(1, keepdim=True).softmax(0)  # (paths, 1, 1)
        return (weight * z).sum(0)


class WithoutFusedGraph(HAGNN):
    def intra_layers(self, adjacency: Adjacency, paths: Sequence[Metapath]) -> nn.Module:
        settings = self.settings
        graphs = [FusedGraph(adjacency, [path], settings) for path in paths]
        layers = ([IntraLayer(graph, settings) for graph in graphs] for _ in range(settings.intra_layers))
        return nn.Sequential(*(SemanticAttention(each, settings.hidden) for each in layers))


class CombineByAdding(HAGNN):
    @property
    def width(self) -> int:
        return self.settings.hidden

    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        return h_intra + self.W_m(h_inter)


class WithoutCombination(CombineByAdding):
    def combine(self, h_intra: Tensor, h_inter: Tensor) -> Tensor:
        return self.W_m(h_inter)


class WithoutInter(CombineByAdding):
    def embed(self, nodes: Tensor) -> Tensor:
        return self.intra_phase([project() for project in self.projections])[nodes]


class Reverse(HAGNN):
    def embed(self, nodes: Tensor) -> Tensor:
        h = torch.cat([project() for project in self.projections])
        h_inter = self.W_m(self.inter_phase(h, torch.arange(len(h))))  # (N, d)
        h_intra = self.intra_phase(h_inter.split([len(index) for index in self.nodes.values()]))
        return torch.cat([h_intra[nodes], h_inter[nodes]], 1)


VARIANTS: dict[str, type[HAGNN]] = {
    "wo-inter": WithoutInter,
    "wo-intra": WithoutIntra,
    "wo-sw": WithoutStructuralWeights,
    "wo-fused": WithoutFusedGraph,
    "wo-combine": WithoutCombination,
    "combine-add": CombineByAdding,
    "reverse": Reverse,
    "full": HAGNN,
}
