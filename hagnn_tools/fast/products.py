"""Quick matrix products."""

from typing import Any

import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graph_ops as ops


def block_size(device: torch.device) -> int:
    """How many numbers to work on at a time: a CPU wants them to stay in its cache."""
    return 2**18 if device.type == "cpu" else 2**24


def first_derivative_only() -> None:
    if torch.is_grad_enabled():  # in a backward pass, that means create_graph=True
        raise RuntimeError("the fast path has no second derivatives")


def to_scipy(A: ops.Array) -> sp.csr_array:
    if isinstance(A, Tensor) and A.is_sparse:
        return sp.csr_array((A.values().numpy(), tuple(A.indices().int().numpy())), A.shape)
    return sp.csr_array(A)


def matmul(x: Tensor, W: Tensor) -> Tensor:
    """x @ W. On a CPU, torch gives a 1×1 convolution to oneDNN, which can be twice as fast."""
    if x.device.type != "cpu" or x.dim() != 2 or x.numel() * W.shape[1] < 2**22:  # too small to repay the call
        return x @ W
    return F.conv2d(x[None, None].permute(0, 3, 1, 2), W.T[:, :, None, None]).permute(0, 2, 3, 1).flatten(0, 2)


class Matrix(nn.Module):
    """A quicker `graph_ops.Constant`.

    `embedding_bag` computes a sparse product twice as fast as `torch.sparse.mm`, and the gradient is
    the same call on the transpose, which is made once.
    """

    def __init__(self, matrix: ops.Array) -> None:
        super().__init__()
        self.matrix = to_scipy(matrix)
        self.dense = self.matrix.nnz > 0.3 * matrix.shape[0] * matrix.shape[1]  # where a dense product wins
        self.placed: dict[tuple, list[Tensor]] = {}

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self, x, False)

    def times(self, x: Tensor, transpose: bool) -> Tensor:
        key = (x.device, x.dtype, transpose)
        if key not in self.placed:
            A = self.matrix.T.tocsr() if transpose else self.matrix
            values, *places = [A.toarray()] if self.dense else [A.data, A.indices, A.indptr[:-1]]
            self.placed[key] = [torch.from_numpy(values).to(x), *(torch.from_numpy(a).to(x.device) for a in places)]
        if self.dense:
            return matmul(self.placed[key][0], x)
        values, columns, starts = self.placed[key]
        return F.embedding_bag(columns, x.detach().contiguous(), starts, mode="sum", per_sample_weights=values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, x: Tensor, transpose: bool) -> Tensor:
        ctx.matrix, ctx.transpose = matrix, transpose
        return matrix.times(x, transpose)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple:
        return None, _Product.apply(ctx.matrix, g, not ctx.transpose), None


class PairProducts(torch.autograd.Function):
    """(a[pairs[0]] * b[pairs[1]]).sum(1), without its P×d tensors: the gradients are sparse products."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, pairs)
        blocks = pairs.split(block_size(a.device) // a.shape[1] + 1, 1)
        return torch.cat([a.index_select(0, i).mul_(b.index_select(0, j)).sum(1) for i, j in blocks])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple:
        first_derivative_only()
        a, b, pairs = ctx.saved_tensors
        sums = []
        for own, other, (i, j) in ((a, b, pairs), (b, a, pairs.flip(0))):
            i, order = i.sort(stable=True)
            starts = torch.searchsorted(i, torch.arange(len(own), device=i.device))
            sums.append(F.embedding_bag(j[order], other.detach(), starts, mode="sum", per_sample_weights=g[order]))
        return *sums, None
