"""The fast kernels against graph_ops.py, and that against loops."""

import doctest
import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import assert_same_with_gradients

import graph_ops as ops
import hagnn
from hagnn_tools.fast import attention, products
from hagnn_tools.fast import models as fast
from hagnn_tools.fast.attention import Blocks, attend
from hagnn_tools.fast.products import Matrix, matmul
from hagnn_tools.metapaths.counts import SumOfProducts, keep_largest, walks


def pattern(kind, seed=0):
    rng = np.random.default_rng(seed)
    dense = rng.random((23, 23)) < rng.random((23, 1)) * 0.5
    if kind == "symmetric":
        dense |= dense.T
    elif kind == "empty rows":
        dense[::2], dense[:, 3] = False, False
    elif kind == "giant row":
        dense = np.eye(300, dtype=bool)
        dense[5] = True
    elif kind == "rectangular":
        dense = dense[:9]
    elif kind == "no edges":
        dense[:] = False
    return sp.csr_array(dense)


def inputs(A, heads, width, scale=1.0):
    h, s, t = torch.randn(A.shape[1], heads, width), torch.randn(A.shape[1], heads), torch.randn(A.shape[0], heads)
    return [x.double().requires_grad_() for x in (h, s * scale, t * scale)]


def plain_attention(A, h, s, t, slope):
    graph = ops.Graph(ops.as_tensor(A))
    alpha = ops.edge_softmax(F.leaky_relu(s[graph.u] + t[graph.v], slope), graph.v, len(t))
    return torch.stack([ops.weighted_sum(alpha[:, k], h[:, k], graph) for k in range(h.shape[1])], 1)


def test_the_weighted_sum_is_the_scatter_sum_that_it_shows():
    assert doctest.testmod(ops) == (0, 5)


def test_plain_attention_matches_a_loop():
    A = pattern("empty rows")
    h, s, t = (x.detach() for x in inputs(A, 2, 3))
    want = torch.zeros(23, 2, 3).double()
    for v, k in np.ndindex(23, 2):
        weights = {u: math.exp(max(x := s[u, k] + t[v, k], 0.2 * x)) for u in A[[v]].indices}
        for u, weight in weights.items():
            want[v, k] += weight / sum(weights.values()) * h[u, k]
    torch.testing.assert_close(plain_attention(A, h, s, t, 0.2), want)


@pytest.mark.parametrize("kind", ["directed", "symmetric", "empty rows", "giant row", "rectangular", "no edges"])
@pytest.mark.parametrize(("heads", "width", "block"), [(1, 70, 64), (3, 4, 200), (2, 33, 2**18)])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_blockwise_attention_matches_plain(kind, heads, width, block, scale, monkeypatch):
    monkeypatch.setattr(attention, "block_size", lambda _: block)
    x = inputs(A := pattern(kind, heads), heads, width, scale)
    got = attend(Blocks(A, kind == "symmetric"), *x, 0.1)
    assert_same_with_gradients(got, plain_attention(A, *x, 0.1), x)


def test_huge_scores_in_single_precision():
    A = pattern("directed")
    h, s, t = (x.detach().float() for x in inputs(A, 2, 4))
    x = [part.requires_grad_() for part in (h, s + 1e4 * s.sign(), t + 1e4 * t.sign())]
    got, want = attend(Blocks(A), *x, 0.1), plain_attention(A, *x, 0.1)
    for a, b in zip(
        (got, *torch.autograd.grad(got.sum(), x)), (want, *torch.autograd.grad(want.sum(), x)), strict=True
    ):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["directed", "symmetric", "empty rows", "rectangular"])
def test_gradcheck(kind, dropout):
    graph = Blocks(A := pattern(kind), kind == "symmetric")

    def seeded(*x):
        torch.manual_seed(1)
        return attend(graph, *x, 0.2, dropout)

    assert torch.autograd.gradcheck(seeded, inputs(A, 2, 2))


def test_attention_dropout_drops_its_share_and_keeps_the_mean():
    graph, zeros = Blocks(sp.csr_array(np.ones((400, 400)))), torch.zeros(400, 1)
    alpha = attend(graph, torch.eye(400)[:, None], zeros, zeros, 0.2, 0.3)[:, 0]
    assert (alpha == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert alpha.sum(1).tolist() == pytest.approx([1] * 400, abs=0.15)


def test_dropout():
    y = fast.Dropout(0.3)(torch.ones(300, 301))
    assert ((y == 0).float().mean(), y.mean()) == pytest.approx((0.3, 1), abs=0.01)
    assert fast.Dropout(0.3).eval()(y).equal(y)


@pytest.mark.parametrize("density", [0, 0.1, 0.9])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_matrix_matches_torch_sparse(density, as_tensor):
    dense = (torch.randn(12, 9) * (torch.rand(12, 9) < density)).double()
    x = torch.randn(9, 5).double().requires_grad_()
    matrix = Matrix(dense if as_tensor else sp.csr_array(dense.numpy()))
    assert_same_with_gradients(matrix @ x, torch.sparse.mm(dense.to_sparse(), x), [x])


@pytest.mark.parametrize("block", [5, 2**22])
def test_sum_of_products(block, monkeypatch):
    monkeypatch.setattr(SumOfProducts, "BLOCK", block)
    a, b, c = (pattern("directed", seed).astype(np.int64) for seed in range(3))
    total, want = SumOfProducts([[a, b, c, a], [b], [c, a]]), (a @ b @ c @ a + b + c @ a).toarray()
    assert (sp.vstack(list(total.blocks())).toarray() == want).all()
    assert (sum(map(walks, total.terms)) == want.sum(1)).all() and (total.row_bounds >= (want > 0).sum(1)).all()


def test_pair_products(monkeypatch):
    monkeypatch.setattr(products, "block_size", lambda _: 20)
    a, b = (torch.randn(n, 3).double().requires_grad_() for n in (9, 30))
    pairs = torch.randint(9, (2, 40))
    plain, quick = hagnn.LinkDecoder(3).double(), fast.LinkDecoder(3)
    quick.W_r = plain.W_r
    plain.W_r.data.normal_()
    assert_same_with_gradients(quick(a, b, pairs), plain(a, b, pairs), [a, b, plain.W_r])
    blocks = [x.view(3, -1, 3) for x in (a, b)]
    want = torch.stack([plain(x, y) for x, y in zip(*blocks, strict=True)])
    assert_same_with_gradients(quick(*blocks), want, [plain.W_r])


def test_keep_largest_is_fair_on_ties():
    dense = np.ones((2000, 20), np.int64)
    dense[:, 7], dense[0] = 5, np.arange(20) < 2
    kept = keep_largest(sp.csr_array(dense), 4, np.random.default_rng(0)).toarray()
    assert (kept[0] == dense[0]).all() and (kept[1:, 7] == 5).all() and ((kept[1:] > 0).sum(1) == 4).all()
    assert np.delete(kept.mean(0), 7) == pytest.approx(3 / 19, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matmul_is_the_plain_product(dtype):
    torch.manual_seed(0)
    x, W = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2500, 70), (70, 30)))
    g, fast, plain = torch.randn(2500, 30, dtype=dtype), matmul(x, W), x @ W
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, (x, W), g)] for out in (fast, plain)), rtol=1e-4, atol=1e-3
    )


def test_linear_is_the_plain_one():
    layer, x = torch.nn.Sequential(hagnn.linear(70, 70)), torch.randn(2500, 70)
    want = layer(x)
    fast.speed_up(layer)
    torch.testing.assert_close(layer(x), want, rtol=1e-4, atol=1e-4)
    assert type(layer[0]) is fast.Linear
