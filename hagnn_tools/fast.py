"""The fast path: the model files' own classes, with the methods that touch edges replaced.

The parameters are the same. `check.py` compares the two paths before every run.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops
import hagnn
import msgcn
from hagnn_tools.ablations import Settings, Variant
from hagnn_tools.kernels import Blocks, attend, first_derivative_only, only_rows
from hagnn_tools.matrices import Matrix, PathCounter, SumOfProducts, matmul, to_scipy

Module = TypeVar("Module", bound=nn.Module)


class Plans(list[tuple[Tensor, Any, Any]]):
    """What was prepared for the last few tensors of nodes, since every epoch asks for the same again."""

    def get(self, nodes: Tensor, h: Tensor, prepare: Callable[[np.ndarray], Any]) -> Any:
        nodes = torch.as_tensor(nodes)
        state = h.device, object() if nodes.is_inference() else nodes._version
        for known, known_state, plan in self:
            if known is nodes and known_state == state:  # known by identity, so a GPU need not be asked
                return plan
        with torch.inference_mode(False):
            self[:] = [*self[-2:], (nodes, state, prepare(torch.arange(len(h))[nodes.cpu()].numpy()))]
        return self[-1][2]


class FusedBlocks(Blocks):
    """`hagnn.FusedGraph`, with δ̃ as a matrix."""

    def __init__(self, counts: SumOfProducts, symmetric: bool, settings: Settings) -> None:
        delta = counts.result(settings.max_neighbors)
        super().__init__(delta, symmetric and not settings.max_neighbors)
        self.counts, self.form = counts, settings.delta
        self.delta_tilde: Matrix | SumOfProducts
        if settings.delta == "linear" and not settings.max_neighbors:
            # δ/Σδ is still a product of thin factors, so δ̃·z need not visit the fused edges.
            share = sp.diags_array(1 / counts.row_sums().clip(min=1), format="csr")
            self.delta_tilde = SumOfProducts([[share @ first, *rest] for first, *rest in counts.terms])
            return
        weights = np.empty(delta.nnz, np.float32)
        for start in range(0, delta.shape[0], 256):  # a few rows at a time, to save memory
            bounds = torch.from_numpy(delta.indptr[start : start + 257]).long()
            edges, v = slice(bounds[0], bounds[-1]), torch.repeat_interleave(bounds.diff())
            weights[edges] = hagnn.structural_weights(torch.from_numpy(delta.data[edges]).double(), v, 256, self.form)
        self.delta_tilde = Matrix(sp.csr_array((weights, delta.indices, delta.indptr), delta.shape))

    def plain(self, rows: np.ndarray | None = None) -> hagnn.FusedGraph:
        wanted = to_scipy(only_rows(self.pattern, rows))
        chosen = sp.diags_array(np.diff(wanted.indptr).clip(max=1), format="csr", dtype=np.int64)
        counts = SumOfProducts([[chosen @ first, *rest] for first, *rest in self.counts.terms])
        return hagnn.FusedGraph(only_rows(counts.result() * wanted, None), self.form)


def _attend(attention: hagnn.Attention, z: Tensor, graph: Blocks, dropout: float = 0.0) -> Tensor:
    (heads, width), z = attention.a_v.shape, z.to(attention.a_v.dtype)
    # One product gives both ends' scores in all heads: a is spread over a block-diagonal matrix.
    a = torch.stack([attention.a_v, attention.a_u]).mT.diag_embed().permute(2, 1, 0, 3).reshape(heads * width, -1)
    t, s = matmul(z, a).to(z.dtype).chunk(2, 1)
    out = attend(graph, z.unflatten(1, (heads, width)), s, t[: graph.shape[0]], attention.slope, dropout).flatten(1)
    return out if len(out) == len(z) else F.pad(out, (0, 0, 0, len(z) - len(out)))


class IntraLayer(hagnn.IntraLayer):
    def weights(self, z: Tensor, graph: Any) -> dict[str, Tensor]:
        return super().weights(z, graph if isinstance(graph, hagnn.FusedGraph) else graph.plain().to(z.device))

    def aggregate(self, z: Tensor, graph: Any) -> Tensor:
        # Eq. 8 is linear: Σ_u η_vu·z_u = (1 − β)·Σ_u α_vu·z_u + β·Σ_u δ̃_vu·z_u
        learned = _attend(self.attention, z, graph)
        return torch.lerp(learned, (graph.delta_tilde @ z).to(learned.dtype), self.beta)


class InterLayer(hagnn.InterLayer):
    def weights(self, z: Tensor, graph: Any) -> dict[str, Tensor]:
        return super().weights(z, graph if isinstance(graph, ops.Graph) else graph.plain().to(z.device))

    def aggregate(self, z: Tensor, graph: Any) -> Tensor:
        return _attend(self.attention, z, graph, self.attention_dropout.p if self.training else 0.0)


class HAGNN(Variant):
    original: Blocks

    def fused_graph(self, edge_index_dict: ops.Edges, paths: Sequence[hagnn.Metapath]) -> nn.Module:
        steps = [hagnn.steps(path, edge_index_dict) for path in paths]
        symmetric = all(path == [step[::-1] for step in path[::-1]] for path in steps)
        return FusedBlocks(PathCounter(edge_index_dict, self.num_nodes)(paths), symmetric, self.settings)

    def original_graph(self, edge_index_dict: ops.Edges) -> nn.Module:
        self.plans, graph = Plans(), super().original_graph(edge_index_dict)
        assert isinstance(graph, ops.Graph)
        parts = np.ones(len(graph.u), bool), graph.u.int().numpy(), np.append(graph.starts, len(graph.u))
        return Blocks(sp.csr_array(parts, (len(graph.starts),) * 2))

    def receptive_field(self, nodes: np.ndarray) -> tuple[Tensor, list[Blocks], Tensor]:
        """The nodes to feed in, a graph for each layer, and where `nodes` stand in the last one's output.

        Nodes are ordered by their distance from `nodes`, so each layer's outputs are the first rows of its inputs.
        """
        (order, places), A = np.unique(nodes, return_inverse=True), self.original.pattern
        sizes = [len(order)]
        for _ in self.inter:
            new = np.zeros(A.shape[1], bool)
            new[A[order].indices], new[order] = True, False
            order = np.append(order, np.flatnonzero(new))
            sizes.insert(0, len(order))
        A, device = A[order][:, order], self.W_m.weight.device
        graphs = {(m, n): Blocks(A[:m, :n]) for n, m in set(pairwise(sizes))}
        inputs, outputs = (torch.from_numpy(index).to(device) for index in (order, places))
        return inputs, [graphs[m, n] for n, m in pairwise(sizes)], outputs

    def inter_phase(self, h: Tensor, nodes: ops.Nodes) -> Tensor:
        if nodes is None or not len(nodes):
            return super().inter_phase(h, nodes)
        # Only what lies within L_inter steps of `nodes` can reach them, so the rest is left out.
        inputs, graphs, outputs = self.plans.get(nodes, h, self.receptive_field)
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
        first, second, alone = [sp.eye_array(n, format="csr")], [], np.zeros(n)
        for A, w in zip(subgraphs, self.w.numpy(), strict=True):
            A_hat = to_scipy(msgcn.normalize(A))
            touched = (np.diff(A_hat.indptr) != 1) | (A_hat.diagonal() != 1)
            first.append(A_hat[touched])
            second.append((sp.diags_array(w, format="csr") @ A_hat)[:, touched].tocsc())
            alone += np.where(touched, 0, w)
        self.first = sp.vstack(first, "csr", np.float32)
        self.second = sp.hstack([sp.diags_array(alone, format="csc"), *second], "csr", np.float32)
        self.plans, self.all = Plans(), torch.arange(n)

    def needed_rows(self, nodes: np.ndarray) -> tuple[Matrix, Matrix]:
        second = self.second[nodes]
        read = np.flatnonzero(np.bincount(second.indices[second.data != 0], minlength=1))
        return Matrix(self.first[read]), Matrix(second[:, read])

    def convolve(self, XW: Tensor, nodes: ops.Nodes) -> Tensor:
        first, second = self.plans.get(self.all if nodes is None else nodes, XW, self.needed_rows)
        return second @ self.activate(first @ XW)


class LinkDecoder(hagnn.LinkDecoder):
    def forward(self, z_head: Tensor, z_tail: Tensor, pairs: Tensor | None = None) -> Tensor:
        zW = (z_head @ self.W_r).to(z_tail.dtype)
        return matmul(z_tail, zW.T).T if pairs is None else _PairProducts.apply(zW, z_tail, pairs)


class _PairProducts(torch.autograd.Function):
    """(a[pairs[0]] * b[pairs[1]]).sum(1), without its P×d tensors: the gradients are sparse products."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, pairs)
        blocks = pairs.split(Blocks.block_size(a.device) // a.shape[1] + 1, 1)
        return torch.cat([a.index_select(0, i).mul_(b.index_select(0, j)).sum(1) for i, j in blocks])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only()
        (a, b, pairs), sums = ctx.saved_tensors, []
        for own, other, (i, j) in ((a, b, pairs), (b, a, pairs.flip(0))):
            i, order = i.sort(stable=True)
            starts = torch.searchsorted(i, torch.arange(len(own), device=i.device))
            sums.append(F.embedding_bag(j[order], other.detach(), starts, mode="sum", per_sample_weights=g[order]))
        return *sums, None


class Dropout(nn.Dropout):
    """With p rounded down to 256ths: on a CPU, random bytes are far cheaper than floats."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not 1 <= (cut := int(self.p * 256)) < 256 or x.device.type != "cpu" or len(x) < 256:
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 8 + 1)
        keep = torch.from_numpy((bits.view(np.uint8)[: x.numel()] >= cut).view(np.uint8)).view(x.shape)
        return x * keep.to(x.dtype).mul_(256 / (256 - cut))


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight.T) if self.bias is None else super().forward(x)


def speed_up(model: Module) -> Module:
    """Turn each part that has a fast subclass here into it. The part keeps its weights."""
    faster = {kind.__base__: kind for kind in (IntraLayer, InterLayer, LinkDecoder, Dropout, Linear)}
    for module in list(model.modules()):
        module.__class__ = faster.get(type(module), type(module))
        for name, child in module.named_children():
            if type(child) is ops.Constant:
                setattr(module, name, Matrix(child.matrix))
    return model
