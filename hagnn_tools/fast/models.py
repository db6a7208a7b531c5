"""The model files' own classes, with the methods that touch edges replaced. The parameters are the same."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph
from hagnn_tools import variants
from hagnn_tools.fast.attention import Blocks, attend
from hagnn_tools.fast.graphs import FusedGraph, OriginalGraph
from hagnn_tools.fast.products import Matrix, PairProducts, matmul, to_scipy


class Plans(list):
    """What was prepared for the last few tensors of nodes, since every epoch asks for the same again."""

    def get(self, nodes: Tensor, h: Tensor, prepare: Callable[[np.ndarray], tuple]) -> tuple:
        nodes = torch.as_tensor(nodes)
        state = h.device, object() if nodes.is_inference() else nodes._version
        for known, known_state, plan in self:
            if known is nodes and known_state == state:  # known by identity, so a GPU need not be asked
                return plan
        with torch.inference_mode(False):
            plan = prepare(torch.arange(len(h))[nodes.cpu()].numpy())
        self[:] = [*self[-2:], (nodes, state, plan)]
        return plan


def _attend(attention: hagnn.Attention, z: Tensor, graph: Blocks, dropout: float = 0.0) -> Tensor:
    heads, width = attention.a_v.shape
    z = z.to(attention.a_v.dtype)
    # One product gives both ends' scores in all heads: a is spread over a block-diagonal matrix.
    a = torch.stack([attention.a_v, attention.a_u]).mT.diag_embed().permute(2, 1, 0, 3).reshape(heads * width, -1)
    t, s = matmul(z, a).to(z.dtype).chunk(2, 1)
    out = attend(graph, z.unflatten(1, (heads, width)), s, t[: graph.shape[0]], attention.slope, dropout).flatten(1)
    return out if len(out) == len(z) else F.pad(out, (0, 0, 0, len(z) - len(out)))


class IntraLayer(hagnn.IntraLayer):
    def aggregate(self, z: Tensor, graph: FusedGraph) -> Tensor:  # type: ignore[override]
        # Eq. 8 is linear: Σ_u η_vu·z_u = (1 − β)·Σ_u α_vu·z_u + β·Σ_u δ̃_vu·z_u
        learned = _attend(self.attention, z, graph)
        return torch.lerp(learned, graph.structural_sum(z.to(learned.dtype)).to(learned.dtype), self.beta)


class InterLayer(hagnn.InterLayer):
    def aggregate(self, z: Tensor, graph: Blocks) -> Tensor:  # type: ignore[override]
        return _attend(self.attention, z, graph, self.attention_dropout.p * self.training)


class HAGNN(hagnn.HAGNN):
    Intra = IntraLayer
    Inter = InterLayer
    Original = OriginalGraph
    settings: Any

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[hagnn.Metapath]) -> nn.Module:
        return FusedGraph(HeteroGraph({}, dict(edge_index_dict), num_nodes=self.num_nodes), paths, self.settings)

    def receptive_field(self, nodes: np.ndarray) -> tuple[Tensor, list[Blocks], Tensor]:
        """The nodes to feed in, a graph for each layer, and where `nodes` stand in the last one's output.

        Nodes are ordered by their distance from `nodes`, so each layer's outputs are the first rows of its inputs.
        """
        A = self.original.pattern
        order, places = np.unique(nodes, return_inverse=True)
        sizes = [len(order)]
        for _ in self.inter:
            new = np.zeros(A.shape[1], bool)
            new[A[order].indices] = True
            new[order] = False
            order = np.append(order, np.flatnonzero(new))
            sizes.insert(0, len(order))
        A = A[order][:, order]
        graphs = {(m, n): Blocks(A[:m, :n], symmetric=m == n) for n, m in set(pairwise(sizes))}
        inputs, outputs = (torch.from_numpy(index).to(self.original.here.device) for index in (order, places))
        return inputs, [graphs[m, n] for n, m in pairwise(sizes)], outputs

    def inter_phase(self, h: Tensor, nodes: ops.Nodes) -> Tensor:
        if nodes is None or not len(nodes):
            return super().inter_phase(h, nodes)
        # Only what lies within L_inter steps of `nodes` can reach them, so the rest is left out.
        inputs, graphs, outputs = vars(self).setdefault("plans", Plans()).get(nodes, h, self.receptive_field)
        h = h.index_select(0, inputs)
        for layer, graph in zip(self.inter, graphs, strict=True):
            h = layer(h[: graph.shape[1]], graph)
        return h.index_select(0, outputs)


class MSGCN(msgcn.MSGCN):
    def use_subgraphs(self, subgraphs: Sequence[Tensor]) -> None:
        """Stack the subgraphs, so that a layer is one product, and the second one also fuses them.

        A node that a subgraph leaves alone has the same X⁽¹⁾ in all of them, so those share the first N rows.
        """
        n = self.w.shape[1]
        first, second = [sp.eye_array(n, format="csr")], []
        alone = np.zeros(n)
        for A, w in zip(subgraphs, self.w.numpy(), strict=True):
            A_hat = to_scipy(msgcn.normalize(A))
            touched = (np.diff(A_hat.indptr) != 1) | (A_hat.diagonal() != 1)
            first.append(A_hat[touched])
            second.append((sp.diags_array(w, format="csr") @ A_hat)[:, touched].tocsc())
            alone += np.where(touched, 0, w)
        self.first = sp.vstack(first, "csr", np.float32)
        self.second = sp.hstack([sp.diags_array(alone, format="csc"), *second], "csr", np.float32)
        self.plans = Plans()
        self.all = torch.arange(n)

    def needed_rows(self, nodes: np.ndarray) -> tuple[Matrix, Matrix]:
        second = self.second[nodes]
        read = np.flatnonzero(np.bincount(second.indices[second.data != 0], minlength=1))
        return Matrix(self.first[read]), Matrix(second[:, read])

    def convolve(self, XW: Tensor, nodes: ops.Nodes) -> Tensor:
        first, second = self.plans.get(self.all if nodes is None else nodes, XW, self.needed_rows)
        return second @ self.activate(first @ XW)


class HagnnVariant(HAGNN, variants.HAGNN):
    pass


class MsgcnVariant(MSGCN, variants.MSGCN):
    pass


class LinkDecoder(hagnn.LinkDecoder):
    def forward(self, z_head: Tensor, z_tail: Tensor, pairs: Tensor | None = None) -> Tensor:
        zW = matmul(z_head, self.W_r).to(z_tail.dtype)
        return matmul(zW, z_tail.mT) if pairs is None else PairProducts.apply(zW, z_tail, pairs)


class Dropout(nn.Dropout):
    """With p rounded down to 256ths: on a CPU, random bytes are far cheaper than floats."""

    def forward(self, x: Tensor) -> Tensor:
        cut = int(self.p * 256)
        if not (self.training and cut and x.device.type == "cpu" and len(x) >= 256):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 8 + 1)
        keep = torch.from_numpy((bits.view(np.uint8)[: x.numel()] >= cut).view(np.uint8)).view(x.shape)
        return x * keep.to(x.dtype).mul_(256 / (256 - cut))


class Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight.T)


def speed_up(model: nn.Module) -> None:
    """Replace the dropouts, linear layers and constant matrices of a model by quicker ones."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p))
            elif type(child) is nn.Linear and child.bias is None:
                setattr(module, name, Linear(child.weight))
            elif type(child) is ops.Constant:
                setattr(module, name, Matrix(child.matrix))
