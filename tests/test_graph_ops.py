import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from conftest import assert_same_with_gradients, random_graph

import graph_ops as ops
import hagnn
import msgcn
from hagnn_variants import VARIANTS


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


def edges(A):
    return [torch.from_numpy(index).long() for index in A.nonzero()]


def test_plain_attention_matches_a_loop():
    A = pattern("empty rows")
    h, s, t = (x.detach() for x in inputs(A, 2, 3))
    want = torch.zeros(23, 2, 3).double()
    for v, k in np.ndindex(23, 2):
        weights = {u: math.exp(max(x := s[u, k] + t[v, k], 0.2 * x)) for u in A[[v]].indices}
        for u, weight in weights.items():
            want[v, k] += weight / sum(weights.values()) * h[u, k]
    torch.testing.assert_close(ops.plain_attention(*edges(A), h, s, t, 0.2), want)


@pytest.mark.parametrize("kind", ["directed", "symmetric", "empty rows", "giant row", "rectangular", "no edges"])
@pytest.mark.parametrize(("heads", "width", "block"), [(1, 70, 64), (3, 4, 200), (2, 33, 2**18)])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_blockwise_attention_matches_plain(kind, heads, width, block, scale, monkeypatch):
    monkeypatch.setattr(ops.Graph, "CPU_BLOCK", block)
    x = inputs(A := pattern(kind, heads), heads, width, scale)
    got = ops.attend(ops.Graph(A, kind == "symmetric"), *x, 0.1)
    assert_same_with_gradients(got, ops.plain_attention(*edges(A), *x, 0.1), x)


def test_huge_scores_in_single_precision():
    A = pattern("directed")
    h, s, t = (x.detach().float() for x in inputs(A, 2, 4))
    x = [part.requires_grad_() for part in (h, s + 1e4 * s.sign(), t + 1e4 * t.sign())]
    got, want = ops.attend(ops.Graph(A), *x, 0.1), ops.plain_attention(*edges(A), *x, 0.1)
    for a, b in zip(
        (got, *torch.autograd.grad(got.sum(), x)), (want, *torch.autograd.grad(want.sum(), x)), strict=True
    ):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["directed", "symmetric", "empty rows", "rectangular"])
def test_gradcheck(kind, dropout):
    graph = ops.Graph(A := pattern(kind), kind == "symmetric")

    def attend(*x):
        torch.manual_seed(1)
        return ops.attend(graph, *x, 0.2, dropout)

    assert torch.autograd.gradcheck(attend, inputs(A, 2, 2))


def test_attention_dropout_drops_its_share_and_keeps_the_mean():
    graph, zeros = ops.Graph(sp.csr_array(np.ones((400, 400)))), torch.zeros(400, 1)
    alpha = ops.attend(graph, torch.eye(400)[:, None], zeros, zeros, 0.2, 0.3)[:, 0]
    assert (alpha == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert alpha.sum(1).tolist() == pytest.approx([1] * 400, abs=0.15)


def test_dropout():
    y = ops.dropout(torch.ones(300, 301), 0.3, True)
    assert ((y == 0).float().mean(), y.mean()) == pytest.approx((0.3, 1), abs=0.01)
    assert ops.dropout(y, 0.3, False).equal(y)


@pytest.mark.parametrize("density", [0, 0.1, 0.9])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_matrix_matches_torch_sparse(density, as_tensor):
    dense = (torch.randn(12, 9) * (torch.rand(12, 9) < density)).double()
    x = torch.randn(9, 5).double().requires_grad_()
    matrix = ops.Matrix(dense if as_tensor else sp.csr_array(dense.numpy()))
    assert_same_with_gradients(matrix @ x, torch.sparse.mm(dense.to_sparse(), x), [x])


@pytest.mark.parametrize("block", [5, 2**22])
def test_sum_of_products(block, monkeypatch):
    monkeypatch.setattr(ops.SumOfProducts, "BLOCK", block)
    a, b, c = (pattern("directed", seed).astype(np.int64) for seed in range(3))
    total, want = ops.SumOfProducts([[a, b, c, a], [b], [c, a]]), (a @ b @ c @ a + b + c @ a).toarray()
    assert (sp.vstack(list(total.blocks())).toarray() == want).all()
    assert (total.row_sums() == want.sum(1)).all() and (total.row_bounds >= (want > 0).sum(1)).all()
    x = torch.randn(23, 2).double().requires_grad_()
    assert_same_with_gradients(total @ x, torch.from_numpy(want).double() @ x, [x])


def test_pair_products(monkeypatch):
    monkeypatch.setattr(ops.Graph, "CPU_BLOCK", 20)
    a, b = (torch.randn(n, 3).double().requires_grad_() for n in (9, 30))
    pairs = torch.randint(9, (2, 40))
    assert_same_with_gradients(ops.pair_products(a, b, pairs), (a[pairs[0]] * b[pairs[1]]).sum(1), [a, b])


def test_keep_largest_is_fair_on_ties():
    dense = np.ones((2000, 20), np.int64)
    dense[:, 7], dense[0] = 5, np.arange(20) < 2
    kept = ops.keep_largest(sp.csr_array(dense), 4, np.random.default_rng(0)).toarray()
    assert (kept[0] == dense[0]).all() and (kept[1:, 7] == 5).all() and ((kept[1:] > 0).sum(1) == 4).all()
    assert np.delete(kept.mean(0), 7) == pytest.approx(3 / 19, abs=0.03)


def models(graph):
    parts, paths = (graph.x_dict, graph.edge_index_dict, graph.num_nodes), [tuple("aba"), tuple("abcba"), tuple("baab")]
    yield msgcn.MSGCN(*parts, 2)
    for delta in ("linear", "softmax"):
        for variant in VARIANTS.values():
            yield variant(*parts, paths, 2, hagnn.Settings(delta=delta, attention_dropout=0.5))


class OneDevice(torch.utils._python_dispatch.TorchDispatchMode):
    """Fails, as CUDA would, on an operation that mixes devices. The meta device lets some pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim()]
        if function not in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default):  # these take CPU indices
            assert len({x.device for x in tensors}) < 2, function
        return function(*args, **kwargs or {})


def test_no_tensor_strays_from_the_models_device():
    for model in models(random_graph(0)):
        model.to("meta")
        with OneDevice():
            logits = model(torch.tensor([3, 1]))
            hagnn.classification_loss(logits, torch.ones(2, 2, device="meta"), 2.0).backward()
        assert logits.is_meta and logits.shape == (2, 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu():
    for model in models(random_graph(0)):
        want = model.eval()(torch.arange(7))
        got = model.cuda()(torch.arange(7))
        got.sum().backward()
        torch.testing.assert_close(got.cpu(), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matmul_is_the_plain_product(dtype):
    torch.manual_seed(0)
    x, W = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2500, 70), (70, 30)))
    g, fast, plain = torch.randn(2500, 30, dtype=dtype), ops.matmul(x, W), x @ W
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, (x, W), g)] for out in (fast, plain)), rtol=1e-4, atol=1e-3
    )
