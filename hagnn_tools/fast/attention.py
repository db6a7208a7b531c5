"""Graph attention block by block, which gives `hagnn.py`'s numbers on tens of millions of edges."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hagnn_tools.fast.products import block_size, first_derivative_only

LOG2_E = math.log2(math.e)  # torch's exp2 is quicker than its exp


class Blocks(nn.Module):
    """Who listens to whom, laid out for `attend`.

    Rows of similar degree are stacked into dense blocks of column numbers, and short rows are
    padded with a dummy column. Inside a block, the edge softmax is then the ordinary softmax.
    """

    def __init__(self, pattern: sp.csr_array, symmetric: bool = False) -> None:
        super().__init__()
        self.pattern = pattern
        self.shape = pattern.shape
        self.symmetric = symmetric
        self._layouts: dict[tuple, tuple] = {}

    @cached_property
    def _transpose(self) -> Blocks:
        return Blocks(self.pattern.T.tocsr())

    @property
    def T(self) -> Blocks:
        return self if self.symmetric else self._transpose

    def layout(self, h: Tensor) -> tuple[Iterator[tuple], Tensor]:
        """For values like h: blocks of rows (R,) with their columns (R, W) and bags, and each row's place."""
        device, heads = h.device, h.shape[1]
        if (device, heads) not in self._layouts:
            size = block_size(device) // heads
            degree = np.diff(self.pattern.indptr)
            left = np.argsort(-degree, kind="stable")[: np.count_nonzero(degree)]
            place = np.full(len(degree), len(left))  # empty rows share one last place
            place[left] = np.arange(len(left))
            blocks = []
            while len(left):
                width = int(degree[left[0]])
                padding = np.cumsum(width - degree[left[: max(1, size // width)]])
                rows, left = np.split(left, [np.searchsorted(padding, size // 16, "right")])
                columns = np.full((len(rows), width), self.shape[1], np.int32)
                columns[np.arange(width) < degree[rows, None]] = self.pattern[rows].indices
                block = torch.from_numpy(rows).to(device), torch.from_numpy(columns).to(device)
                # A large graph keeps 4 bytes an edge, and works the rest out in every pass.
                blocks.append(_expand(block, h) if self.pattern.nnz * heads < 2**22 else block)
            self._layouts[device, heads] = blocks, torch.from_numpy(place).to(device)
        blocks, places = self._layouts[device, heads]
        return (block if len(block) == 3 else _expand(block, h) for block in blocks), places


def attend(graph: Blocks, h: Tensor, s: Tensor, t: Tensor, slope: float, dropout: float = 0.0) -> Tensor:
    """Σ_u α_vu·h_u with α = softmax of LeakyReLU(s_u + t_v), keeping no per-edge tensor for the gradient.

    The values h are (N, K, d), the senders' scores s are (N, K), and the receivers' t are (rows, K).

    With o_v = Σ_u α_vu·h_u, let g_v be the gradient that arrives at o_v, c_v = g_v·o_v, and
    q_vu be α_vu times the LeakyReLU's slope at that edge. Softmax's derivative gives the edge's
    input s_u + t_v the gradient q_vu·(g_v·h_u − c_v). Summed over a node's edges, that is

        ∂t_v = g_v·(Σ_u q_vu·h_u) − c_v·Σ_u q_vu
        ∂s_u = h_u·(Σ_v q_vu·g_v) − Σ_v q_vu·c_v
        ∂h_u = Σ_v α_vu·g_v

    No dot product is left on an edge: every sum is a sparse product. The forward pass takes
    the sums over u. The backward pass takes those over v on the transposed graph, where it
    recomputes α from the scores and each softmax's maximum and total.

    Dropout must drop the same edges on both graphs. So each node draws a lot, and an edge is
    dropped by the sum of its two lots modulo 1, which is independent for any two edges.

    The slope must be above 0, or padding would get weight.
    """
    lot_u, lot_v = (torch.rand_like(s), torch.rand_like(t)) if dropout else (s[:0].detach(), t[:0].detach())
    return _Attend.apply(graph, h, s, t, (slope, dropout, lot_u, lot_v))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Blocks, h: Tensor, s: Tensor, t: Tensor, constants: tuple) -> Tensor:
        slope, p, lot_u, lot_v = constants
        blocks, places = graph.layout(h)
        s_, lot_u_ = _by_head(s, -torch.inf), _by_head(lot_u)  # the dummy column gets α = 0
        h_ = h.detach().flatten(0, 1).contiguous()
        outs = []
        qhs, sums = [], []  # for the gradient
        for v, u, bags in blocks:
            e = F.leaky_relu_(_gather(s_, u).add_(t.index_select(0, v)[:, :, None]), slope)  # (R, K, W)
            # α_vu = exp(e_vu − top_v) / total_v. The division waits until there is one number for each node.
            top = e.amax(2, keepdim=True).mul_(-LOG2_E)
            alpha = top.add(e, alpha=LOG2_E).exp2_()
            total = alpha.sum(2, keepdim=True)
            keep = _keep(p, _gather(lot_u_, u).add_(lot_v[v, :, None])) if p else None
            outs.append(_product(alpha, keep, bags, h_).div_(total))  # (R, K, d)
            if any(ctx.needs_input_grad):
                q = torch.ops.aten.leaky_relu_backward(alpha, e, slope, True)
                qhs.append(_product(q, keep, bags, h_))
                sums.append(torch.cat([q.sum(2, keepdim=True), top, total], 2))
        zeros = h.new_zeros(h.shape[1:])
        out = _in_order(outs, zeros, places)
        if any(ctx.needs_input_grad):
            per_node = _in_order(sums, h.new_ones(h.shape[1], 3), places)
            ctx.constants = graph, slope, p
            ctx.save_for_backward(h, s, t, lot_u, lot_v, out, _in_order(qhs, zeros, places), *per_node.unbind(2))
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple:
        first_derivative_only()
        graph, slope, p = ctx.constants
        h, s, t, lot_u, lot_v, out, qh, q_sum, top, total = ctx.saved_tensors
        g = g / total[:, :, None]
        c = (g * out).sum(2)  # (M, K)
        dt = (g * qh).sum(2) - c * q_sum

        blocks, places = graph.T.layout(g)
        t_, lot_v_ = _by_head(t), _by_head(lot_v)
        top_, c_ = _by_head(top, -torch.inf), _by_head(c)
        g_ = g.flatten(0, 1).contiguous()
        dh, ds = [], []
        for u, v, bags in blocks:
            e = F.leaky_relu_(_gather(t_, v).add_(s.index_select(0, u)[:, :, None]), slope)  # (R, K, W)
            alpha = _gather(top_, v).add_(e, alpha=LOG2_E).exp2_()
            q = torch.ops.aten.leaky_relu_backward(alpha, e, slope, True)
            keep = _keep(p, _gather(lot_v_, v).add_(lot_u[u, :, None])) if p else None
            dh.append(_product(alpha, keep, bags, g_))
            h_qg = _product(q, keep, bags, g_).mul_(h.index_select(0, u)).sum(2)
            ds.append(h_qg - _gather(c_, v).mul_(q).sum(2))
        zeros = h.new_zeros(h.shape[1:])
        return None, _in_order(dh, zeros, places), _in_order(ds, zeros[:, 0], places), dt, None


def _in_order(blocks: list[Tensor], empty_row: Tensor, places: Tensor) -> Tensor:
    """The blocks' rows in the graph's order. This frees the blocks."""
    blocks[:] = [torch.cat([*blocks, empty_row[None]])]
    return blocks.pop().index_select(0, places)


def _by_head(x: Tensor, dummy: float = 0.0) -> Tensor:
    """(N, K) → (K, N + 1), with a value for the dummy column."""
    return F.pad(x.detach().T, (0, 1), value=dummy).contiguous()


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """x[k, index[r, w]], (R, K, W), written so that it runs on every core."""
    return x.expand(len(index), -1, -1).gather(2, index[:, None].expand(-1, len(x), -1))


def _keep(p: float, lots: Tensor) -> Tensor:
    return lots.frac_().ge_(p).div_(1 - p)


def _expand(block: tuple, h: Tensor) -> tuple:
    """A block with its bags. K heads are one head on a graph with K copies of each node: (R·K, W) rows of h."""
    rows, columns = block
    n, heads, _ = h.shape
    bags = columns.clamp(max=n - 1)  # padding has weight 0, so any node can stand in
    if heads > 1:
        head = torch.arange(heads, dtype=bags.dtype, device=bags.device)[:, None]
        bags = (bags[:, None] * heads + head).flatten(0, 1)
    return rows, columns.long(), bags


def _product(weights: Tensor, keep: Tensor | None, bags: Tensor, table: Tensor) -> Tensor:
    """Σ_w weights[r, k, w]·h[columns[r, w], k]: (R, K, d)."""
    kept = (weights if keep is None else weights * keep).flatten(0, 1)
    return F.embedding_bag(bags, table, mode="sum", per_sample_weights=kept).unflatten(0, weights.shape[:2])
