"""Attention and sparse products on graphs, in plain torch.

The first part defines graph attention in a few lines. The rest computes the same numbers
on tens of millions of edges, and can be skipped on a first reading.

In every matrix, row v lists the neighbours u that v listens to.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

Relation = tuple[str, str, str]  # source type, name, target type
Features: TypeAlias = Tensor | sp.csr_array  # (N, width)

# ---------------------------------------------------------------- Attention, plainly


def edge_softmax(e: Tensor, v: Tensor, num_nodes: int) -> Tensor:
    """Softmax of the edge scores e (E, K) over the edges that share a receiver v (E,)."""
    zeros = e.new_zeros(num_nodes, e.shape[1])
    # Each node subtracts its own maximum: a global one could round all its edges to 0.
    top = zeros.scatter_reduce(0, v[:, None].expand_as(e), e.detach(), "amax", include_self=False)
    weight = (e - top[v]).exp()
    return weight / zeros.index_add(0, v, weight)[v]


def attention_weights(v: Tensor, u: Tensor, s: Tensor, t: Tensor, slope: float) -> Tensor:
    """α_vu = softmax over v's neighbours u of LeakyReLU(s_u + t_v), for each edge and head."""
    return edge_softmax(F.leaky_relu(s[u] + t[v], slope), v, len(t))  # (E, K)


def plain_attention(v: Tensor, u: Tensor, h: Tensor, s: Tensor, t: Tensor, slope: float) -> Tensor:
    """o_v = Σ_u α_vu·h_u, from values h (N, K, d), sender scores s (N, K), receiver scores t (M, K)."""
    messages = attention_weights(v, u, s, t, slope)[:, :, None] * h[u]  # (E, K, d): 5 GB on DBLP
    return h.new_zeros(len(t), *h.shape[1:]).index_add(0, v, messages)  # (M, K, d)


# ---------------------------------------------------------------- Typed graphs as matrices


def number_nodes(num_nodes: Mapping[str, int]) -> dict[str, Tensor]:
    """Give every node one number, type after type."""
    bounds = pairwise(accumulate(num_nodes.values(), initial=0))
    return {t: torch.arange(*span) for t, span in zip(num_nodes, bounds, strict=True)}


def undirected(edge_index_dict: Mapping[Relation, Tensor], num_nodes: Mapping[str, int]) -> sp.csr_array:
    """The 0/1 matrix over all nodes, numbered by `number_nodes`, with each edge both ways."""
    nodes, n = number_nodes(num_nodes), sum(num_nodes.values())
    ends = [torch.stack([nodes[a][e[0].cpu()], nodes[b][e[1].cpu()]]) for (a, _, b), e in edge_index_dict.items()]
    v, u = torch.cat([torch.zeros(2, 0, dtype=torch.long), *ends], 1).int().numpy()
    one_way = sp.csr_array((np.ones(len(v), bool), (v, u)), shape=(n, n))
    return (one_way + one_way.T).astype(np.int64)


def with_self_loops(A: sp.csr_array) -> sp.csr_array:
    return A.maximum(sp.eye_array(A.shape[0], dtype=A.dtype, format="csr"))


# ---------------------------------------------------------------- Products with constant matrices


class Matrix:
    """A constant matrix, for `matrix @ x` on x's device with a gradient for x.

    It equals `torch.sparse.mm`, but `embedding_bag` computes the product twice as fast, and the
    gradient is the same call on the transpose, which is made once.
    """

    def __init__(self, matrix: Features) -> None:
        self.shape = matrix.shape
        filled = int(matrix.count_nonzero()) if isinstance(matrix, Tensor) else matrix.nnz
        dense = filled > 0.3 * self.shape[0] * self.shape[1]  # where a dense product wins
        if isinstance(matrix, Tensor):
            matrix = matrix.detach() if dense else sp.csr_array(matrix.numpy(force=True))
        else:
            matrix = torch.from_numpy(matrix.toarray()) if dense else sp.csr_array(matrix)
        self.matrix = matrix
        self._placed: dict[tuple[Any, ...], Any] = {}

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self, x)

    def times(self, x: Tensor, transpose: bool) -> Tensor:
        key = (x.device, x.dtype, transpose)
        if isinstance(self.matrix, Tensor):
            if key not in self._placed:
                self._placed[key] = (self.matrix.T if transpose else self.matrix).to(x).contiguous()
            return matmul(self._placed[key], x)
        if key not in self._placed:
            csr = self.matrix.T.tocsr() if transpose else self.matrix
            columns, starts = (torch.from_numpy(a).to(x.device) for a in (csr.indices, csr.indptr[:-1]))
            self._placed[key] = columns, starts, torch.from_numpy(csr.data).to(x)
        columns, starts, values = self._placed[key]
        return F.embedding_bag(columns, x.detach().contiguous(), starts, mode="sum", per_sample_weights=values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix.times(x, transpose=False)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix.times(g, transpose=True)


def pair_products(a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
    """(a[pairs[0]] * b[pairs[1]]).sum(1), without its P×d tensors: the gradients are sparse products."""
    return _PairProducts.apply(a, b, pairs)


class _PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, pairs)
        blocks = pairs.split(Graph.block_size(a.device) // a.shape[1] + 1, 1)
        return torch.cat([a.index_select(0, i).mul_(b.index_select(0, j)).sum(1) for i, j in blocks])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b, pairs = ctx.saved_tensors
        G = Matrix(sp.csr_array((g.numpy(force=True), tuple(pairs.numpy(force=True))), (len(a), len(b))))
        return G.times(b, transpose=False), G.times(a, transpose=True), None


class SumOfProducts:
    """A₁·A₂·… + B₁·B₂·… + …, kept as its sparse factors, which are far smaller than the result."""

    BLOCK = 2**22  # entries worked out at a time

    def __init__(self, terms: Sequence[Sequence[sp.csr_array]]) -> None:
        self.terms = [self._shorten(list(factors)) for factors in terms]
        self.shape = terms[0][0].shape[0], terms[0][-1].shape[1]

    def _shorten(self, factors: list[sp.csr_array]) -> list[sp.csr_array]:
        """Multiply cheap neighbours first: AP·PT·TP·PA becomes (AP·PT)·(TP·PA)."""
        while len(factors) > 2:
            work = [np.diff(b.indptr)[a.indices].sum(dtype=float) for a, b in pairwise(factors)]
            i = int(np.argmin(work))
            if work[i] > self.BLOCK:
                break
            factors[i : i + 2] = [factors[i] @ factors[i + 1]]
        return factors

    def rows(self, index: np.ndarray | slice) -> sp.csr_array:
        """These rows of the result."""
        return reduce(operator.add, (reduce(operator.matmul, rest, first[index]) for first, *rest in self.terms))

    def row_sums(self) -> np.ndarray:
        """The result times a vector of ones, in floating point, which cannot wrap round."""
        return reduce(operator.add, map(_row_sums, self.terms))

    @cached_property
    def row_bounds(self) -> np.ndarray:
        """For each row, a bound on the entries held while it is worked out."""
        prefixes = (term[: i + 1] for term in self.terms for i in range(len(term)))
        return reduce(operator.add, (np.minimum(_row_sums(p), p[-1].shape[1]) for p in prefixes))

    def blocks(self, index: np.ndarray | None = None) -> Iterator[sp.csr_array]:
        """Rows `index` (default: all) of the result, a few at a time."""
        index = np.arange(self.shape[0]) if index is None else index
        cuts = np.flatnonzero(np.diff(self.row_bounds[index].cumsum() // self.BLOCK)) + 1
        return map(self.rows, np.split(index, cuts))

    @cached_property
    def _matrices(self) -> list[list[Matrix]]:
        return [[Matrix(factor) for factor in term] for term in self.terms]

    def __matmul__(self, x: Tensor) -> Tensor:
        """A·(B·x): the product with x, without ever forming A·B."""
        return reduce(operator.add, (reduce(lambda y, m: m @ y, term[::-1], x) for term in self._matrices))


def _row_sums(factors: Sequence[sp.csr_array]) -> np.ndarray:
    return reduce(lambda y, m: m @ y, factors[::-1], np.ones(factors[-1].shape[1]))


def keep_largest(matrix: sp.csr_array, k: int, rng: np.random.Generator) -> sp.csr_array:
    """Each row's k largest whole numbers. Ties are drawn by lot, so low columns gain nothing."""
    keep = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(np.diff(matrix.indptr) > k):
        start, stop = matrix.indptr[row : row + 2]
        lots = matrix.data[start:stop] + rng.random(stop - start)
        keep[start + np.argpartition(lots, -k)[:-k]] = False
    starts = np.r_[0, np.minimum(np.diff(matrix.indptr), k).cumsum()].astype(matrix.indptr.dtype)
    return sp.csr_array((matrix.data[keep], matrix.indices[keep], starts), shape=matrix.shape)


# ---------------------------------------------------------------- Attention, block by block


class Graph:
    """Who listens to whom, laid out for `attend`.

    Rows of similar degree are stacked into dense blocks of column numbers, and short rows are
    padded with a dummy column. Inside a block, the edge softmax is then the ordinary softmax.
    """

    CPU_BLOCK, GPU_BLOCK = 2**18, 2**24  # scores in a block: a CPU wants them to stay in its cache

    def __init__(self, matrix: sp.csr_array, symmetric: bool = False) -> None:
        self.pattern = sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)
        self.shape, self.symmetric = matrix.shape, symmetric
        self._layouts: dict[tuple[torch.device, int], tuple[list[tuple[Tensor, Tensor]], Tensor]] = {}

    @classmethod
    def block_size(cls, device: torch.device) -> int:
        return cls.CPU_BLOCK if device.type == "cpu" else cls.GPU_BLOCK

    @cached_property
    def _transpose(self) -> Graph:
        return Graph(self.pattern.T.tocsr())

    @property
    def T(self) -> Graph:
        return self if self.symmetric else self._transpose

    def layout(self, h: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """For values like h: blocks of rows (R,) with their columns (R, W), and the rows without edges."""
        device, heads = h.device, h.shape[1]
        if (device, heads) not in self._layouts:
            size = self.block_size(device) // heads
            degree = np.diff(self.pattern.indptr)
            order = np.argsort(-degree, kind="stable")
            blocks, left = [], order[: np.count_nonzero(degree)]
            while len(left):
                width = int(degree[left[0]])
                padding = np.cumsum(width - degree[left[: max(1, size // width)]])
                rows, left = np.split(left, [np.searchsorted(padding, size // 16, "right")])
                columns = np.full((len(rows), width), self.shape[1], np.int32)
                columns[np.arange(width) < degree[rows, None]] = self.pattern[rows].indices
                blocks.append((torch.from_numpy(rows).to(device), torch.from_numpy(columns).to(device)))
            self._layouts[device, heads] = blocks, torch.from_numpy(np.flatnonzero(degree == 0)).to(device)
        return self._layouts[device, heads]


def attend(graph: Graph, h: Tensor, s: Tensor, t: Tensor, slope: float, dropout: float = 0.0) -> Tensor:
    """`plain_attention` without its E×d messages, and with no per-edge tensor kept for the gradient.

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
    """
    if slope <= 0:
        raise ValueError("the LeakyReLU's slope must be above 0")  # or padding would get weight
    return _Attend.apply(graph, h, s, t, slope, dropout)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, h: Tensor, s: Tensor, t: Tensor, slope: float, p: float) -> Tensor:
        blocks, lone = graph.layout(h)
        s_, h_ = _by_head(s, -torch.inf), _table(h, graph)  # the dummy column gets α = 0
        lot_u, lot_v = (torch.rand_like(s), torch.rand_like(t)) if p else (s[:0], t[:0])
        out, qh = (h.new_empty(len(t), *h.shape[1:]).index_fill_(0, lone, 0) for _ in range(2))
        per_node, lot_u_ = t.new_ones(*t.shape, 3), _by_head(lot_u)
        for v, columns in blocks:
            u, bags = columns.long(), _bags(columns, h)
            e = F.leaky_relu_(_gather(s_, u).add_(t[v, :, None]), slope)  # (R, K, W)
            # Softmax, written out: torch's own is slow on short rows.
            alpha = (e - (top := e.amax(2, keepdim=True))).exp_()
            alpha /= (total := alpha.sum(2, keepdim=True))
            keep = _keep(p, _gather(lot_u_, u).add_(lot_v[v, :, None])) if p else None
            out.index_copy_(0, v, _product(alpha, keep, bags, h_))  # (R, K, d)
            if any(ctx.needs_input_grad):
                q = torch.ops.aten.leaky_relu_backward(alpha, e, slope, True)
                qh.index_copy_(0, v, _product(q, keep, bags, h_))
                per_node.index_copy_(0, v, torch.cat([q.sum(2, keepdim=True), top, total], 2))
        ctx.constants = graph, slope, p
        ctx.save_for_backward(h, s, t, lot_u, lot_v, out, qh, *per_node.unbind(2))
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        graph, slope, p = ctx.constants
        h, s, t, lot_u, lot_v, out, qh, q_sum, top, total = ctx.saved_tensors
        c = (g * out).sum(2)  # (M, K)
        dt = (g * qh).sum(2) - c * q_sum

        blocks, lone = graph.T.layout(h)
        t_, top_, lot_v_ = _by_head(t), _by_head(top, torch.inf), _by_head(lot_v)
        # α_vu = exp(e_vu − top_v) / total_v. The division is done here, once a node.
        g_, c_ = _table(g / total[:, :, None], graph), _by_head(c / total)
        dh, ds = torch.empty_like(h).index_fill_(0, lone, 0), torch.zeros_like(s)
        for u, columns in blocks:
            v, bags = columns.long(), _bags(columns, g)
            e = F.leaky_relu_(_gather(t_, v).add_(s[u, :, None]), slope)  # (R, K, W)
            alpha = (e - _gather(top_, v)).exp_()
            q = torch.ops.aten.leaky_relu_backward(alpha, e, slope, True)
            keep = _keep(p, _gather(lot_v_, v).add_(lot_u[u, :, None])) if p else None
            dh.index_copy_(0, u, _product(alpha, keep, bags, g_))
            h_qg = _product(q, keep, bags, g_).mul_(h.index_select(0, u)).sum(2)
            ds.index_copy_(0, u, h_qg - _gather(c_, v).mul_(q).sum(2))
        return None, dh, ds, dt, None, None


def _by_head(x: Tensor, dummy: float = 0.0) -> Tensor:
    """(N, K) → (K, N + 1), with a value for the dummy column."""
    return F.pad(x.detach().T, (0, 1), value=dummy).contiguous()


def _table(h: Tensor, graph: Graph) -> list[Tensor]:
    """(N, K, d) → (N·K, d). On a dense graph, slices of 32 columns stay in cache and are a quarter faster."""
    width = 32 if graph.pattern.nnz > 50 * len(h) else h.shape[2]
    return [x.contiguous() for x in h.detach().flatten(0, 1).split(width, 1)]


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """x[k, index[r, w]], (R, K, W), written so that it runs on every core."""
    return x.expand(len(index), -1, -1).gather(2, index[:, None].expand(-1, len(x), -1))


def _keep(p: float, lots: Tensor) -> Tensor:
    return lots.frac_().ge_(p).div_(1 - p)


def _bags(columns: Tensor, h: Tensor) -> Tensor:
    """K heads are one head on a graph with K copies of each node: (R·K, W) rows of the table."""
    n, heads, _ = h.shape
    columns = columns.clamp(max=n - 1)  # padding has weight 0, so any node can stand in
    if heads == 1:
        return columns
    head = torch.arange(heads, dtype=columns.dtype, device=columns.device)
    return (columns[:, None] * heads + head[:, None]).flatten(0, 1)


def _product(weights: Tensor, keep: Tensor | None, bags: Tensor, table: list[Tensor]) -> Tensor:
    """Σ_w weights[r, k, w]·h[columns[r, w], k]: (R, K, d)."""
    kept = (weights if keep is None else weights * keep).flatten(0, 1)
    parts = [F.embedding_bag(bags, part, mode="sum", per_sample_weights=kept) for part in table]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).unflatten(0, weights.shape[:2])


# ---------------------------------------------------------------- Doing less


def receptive_field(matrix: sp.csr_array, nodes: np.ndarray, layers: int) -> tuple[np.ndarray, list[Graph]]:
    """The part of a graph that decides the output for `nodes` after so many layers.

    Returns the nodes to feed in, and a graph for each layer. Nodes are ordered by their distance
    from `nodes`, so each layer's outputs are the first rows of its inputs.
    """
    order, sizes = nodes, [len(nodes)]
    for _ in range(layers):
        new = np.zeros(matrix.shape[1], bool)
        new[matrix[order].indices] = True
        new[order] = False
        order = np.r_[order, np.flatnonzero(new)]
        sizes.insert(0, len(order))
    ordered = matrix[order][:, order]
    graphs = {(m, n): Graph(ordered[:m, :n]) for n, m in set(pairwise(sizes))}
    return order, [graphs[m, n] for n, m in pairwise(sizes)]


def needed_rows(first: sp.csr_array, second: sp.csr_array, nodes: np.ndarray) -> tuple[Matrix, Matrix]:
    """The parts of two matrices that decide rows `nodes` of second·f(first·x)."""
    second = second[nodes]
    read = np.flatnonzero(np.bincount(second.indices[second.data != 0], minlength=1))
    return Matrix(first[read]), Matrix(second[:, read])


class Plans:
    """Remembers what was prepared for the last few sets of nodes, since every epoch asks again."""

    def __init__(self, prepare: Callable[[np.ndarray], Any]) -> None:
        self.prepare, self.known = prepare, dict[bytes, Any]()

    def __getitem__(self, nodes: Tensor) -> Any:
        index = nodes.numpy(force=True).astype(np.int64)
        if (key := index.tobytes()) not in self.known:
            if len(np.unique(index)) < len(index):
                raise ValueError("a node is asked for twice")
            self.known = dict(list(self.known.items())[-2:]) | {key: self.prepare(index)}
        return self.known[key]


def matmul(x: Tensor, W: Tensor) -> Tensor:
    """x @ W. On a CPU, torch gives a 1×1 convolution to oneDNN, which can be twice as fast."""
    if x.device.type != "cpu" or x.numel() * W.shape[1] < 2**22:  # too small to repay the call
        return x @ W
    return F.conv2d(x[None, None].permute(0, 3, 1, 2), W.T[:, :, None, None]).permute(0, 2, 3, 1).flatten(0, 2)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """`F.dropout` with p rounded down to 256ths: on a CPU, random bytes are far cheaper than floats."""
    if not training or p == 0 or x.device.type != "cpu":
        return F.dropout(x, p, training)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 8 + 1)
    cut = int(p * 256)
    keep = torch.from_numpy((bits.view(np.uint8)[: x.numel()] >= cut).view(np.uint8)).view(x.shape)
    return x * keep.to(x.dtype).mul_(256 / (256 - cut))
