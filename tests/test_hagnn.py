"""HAGNN against loops written from the paper."""

import math
from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import assert_same_with_gradients, neighbor_sets, random_graph

import graph_ops as ops
import hagnn
from hagnn_variants import VARIANTS

PATHS = [tuple("aba"), tuple("abcba"), tuple("baab"), tuple("bcb"), tuple("aaba")]


def instances(neighbors, node, paths):
    """Eq. 4-5, by walking every instance."""
    ends = Counter()
    for path in (p for p in paths if p[0] == node[0]):
        walks = [node]
        for t in path[1:]:
            walks = [u for v in walks for u in neighbors[v] if u[0] == t]
        ends.update(walks)
    return ends


def head(attention, k, h, v, around):
    """Eq. 7 and 10 for one head: α and the values."""
    width = attention.a.shape[2]
    W, a = attention.W[:, k * width : (k + 1) * width], attention.a[:, k].flatten()
    e = {u: F.leaky_relu(a @ torch.cat([h[v] @ W, h[u] @ W]), attention.slope).exp() for u in around}
    return {u: e[u] / sum(e.values()) for u in around}, {u: h[u] @ W for u in around}


def eta(layer, h, v, delta, beta, form):
    alpha, values = head(layer.attention, 0, h, v, delta)
    raw = {u: math.exp(n) if form == "softmax" else n for u, n in delta.items()}  # Eq. 6
    return {u: (1 - beta) * alpha[u] + beta * raw[u] / sum(raw.values()) for u in delta}, values  # Eq. 8


def by_the_paper(model, graph, variant, settings):
    neighbors, types = neighbor_sets(graph), list(graph.num_nodes)
    beta = 0 if variant == "wo-sw" else settings.beta

    def intra_layer(layer, h, t, paths):
        new = {}
        for v in (v for v in h if v[0] == t):
            weights, values = eta(layer, h, v, instances(neighbors, v, paths), beta, settings.delta)
            new[v] = h[v] + F.elu(sum((weights[u] * values[u] for u in weights), 0 * h[v]))  # Eq. 9
        return new

    def intra(h):
        for t, layers in zip(types, model.intra, strict=True):
            assert len(layers) == (0 if variant == "wo-intra" or t == "c" else 2)
            for layer in layers:
                if variant != "wo-fused":
                    h = h | intra_layer(layer, h, t, PATHS)
                    continue
                own = zip(layer.layers, [p for p in PATHS if p[0] == t], strict=True)
                each = [intra_layer(part, h, t, [p]) for part, p in own]
                w = torch.cat([sum(map(layer.score, z.values())) / len(z) for z in each]).softmax(0)
                h = h | {v: sum(w[i] * z[v] for i, z in enumerate(each)) for v in each[0]}
        return h

    def inter(h):
        for i, layer in enumerate(model.inter):
            new = {}
            for v in h:
                heads = [head(layer.attention, k, h, v, neighbors[v] | {v}) for k in range(settings.heads)]
                joined = torch.cat([sum(alpha[u] * values[u] for u in alpha) for alpha, values in heads])  # Eq. 11
                new[v] = F.elu(joined + h[v] if i else joined)
            h = new
        return {v: model.W_m.weight @ h[v] for v in h}

    h = {}
    for t, i in neighbors:  # Eq. 3
        x = graph.x_dict[t][i].double() if t in graph.x_dict else torch.eye(graph.num_nodes[t]).double()[i]
        h[t, i] = x @ model.projections[types.index(t)].W
    if variant == "reverse":
        first = intra(second := inter(h))
    else:
        second = inter(first := intra(h))
    first, second = torch.stack(list(first.values())), torch.stack(list(second.values()))
    z = {"wo-inter": first, "wo-combine": second, "combine-add": first + second}
    return z.get(variant, torch.cat([first, second], 1)) @ model.W_nc.weight.T  # Eq. 12-13


def build(graph, variant="full", **changes):
    settings = hagnn.Settings(hidden=4, heads=2, head_dim=3, **changes)
    model = VARIANTS[variant](graph.x_dict, graph.edge_index_dict, graph.num_nodes, PATHS, 3, settings)
    return model.double().eval(), settings


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
@pytest.mark.parametrize("delta", ["softmax", "linear"])
def test_model_and_variants_match_the_paper(seed, variant, delta):
    graph, nodes = random_graph(seed), torch.tensor([6, 2, 17, 9])
    model, settings = build(graph, variant, delta=delta)
    want = by_the_paper(model, graph, variant, settings)[nodes]
    assert_same_with_gradients(model(nodes), want, list(model.parameters()))


@pytest.mark.parametrize("seed", range(8))
def test_fused_graph_counts_every_instance(seed, monkeypatch):
    monkeypatch.setattr(ops.SumOfProducts, "BLOCK", 4**seed)
    graph = random_graph(seed)
    adjacency, neighbors = hagnn.type_adjacency(graph.edge_index_dict, graph.num_nodes), neighbor_sets(graph)
    for t, paths in hagnn.select_types(graph.num_nodes, PATHS).items():
        delta = hagnn.fuse(hagnn.path_counts(adjacency, paths)).toarray()
        for v, row in enumerate(delta):
            assert {(t, u): n for u, n in enumerate(row) if n} == instances(neighbors, (t, v), paths)


def test_type_selection():
    paths = [tuple("aba"), tuple("bab"), tuple("ca")]
    assert hagnn.select_types({"a": 60, "b": 1, "c": 39}, paths) == {"a": [tuple("aba")]}


def test_counts_are_exact_past_single_precision_and_32_bits():
    n = 70_001
    A = sp.csr_array(np.ones((1, n), np.int64))
    delta = hagnn.fuse(hagnn.path_counts({("a", "b"): A, ("b", "a"): A.T.tocsr()}, [tuple("ababa"), tuple("aba")]))
    assert delta[0, 0] == n * n + n > 2**32


def test_softmax_of_large_counts():
    delta = sp.csr_array(np.array([[14629, 14628, 1], [0, 0, 0], [0, 1, 1]]))
    want = [[math.e / (1 + math.e), 1 / (1 + math.e), 0], [0, 0, 0], [0, 0.5, 0.5]]
    np.testing.assert_allclose(hagnn.structural_weights(delta, "softmax").toarray(), want, atol=1e-6)


@pytest.mark.parametrize("cap", [0, 2])
def test_weights_read_out_are_those_used(cap):
    model, settings = build(graph := random_graph(1), max_neighbors=cap)
    layer, h = model.intra[0][0], torch.randn(7, 4).double()
    out = layer(h)
    for v in range(7):
        w, counts = layer.weights(v), instances(neighbor_sets(graph), ("a", v), PATHS)
        assert sorted(w["delta"].tolist()) == sorted(counts.values())[-cap:]
        torch.testing.assert_close(out[v], h[v] + F.elu(w["eta"] @ (h @ layer.attention.W)[w["neighbor"]]))
        torch.testing.assert_close(w["eta"], 0.7 * w["alpha"] + 0.3 * w["delta_tilde"])


def test_losses_and_decoder():
    z, y, many = torch.randn(5, 3), torch.tensor([0, 2, 1, 1, 0]), torch.randint(2, (5, 3))
    single = -sum(math.log(z[v, y[v]].exp() / z[v].exp().sum()) for v in range(5)) / 5
    assert hagnn.classification_loss(z, y) == pytest.approx(single, rel=1e-5)
    uniform = -sum(math.log(z[v, c].exp() / z[v].exp().sum()) for v, c in np.ndindex(5, 3)) / 15
    assert hagnn.classification_loss(z, y, smoothing=0.3) == pytest.approx(0.7 * single + 0.3 * uniform, rel=1e-5)
    p = 1 / (1 + (-z).exp())
    for weight in (1, 2):
        multi = -sum(weight * math.log(p[i]) if many[i] else math.log(1 - p[i]) for i in np.ndindex(5, 3)) / 15
        assert hagnn.classification_loss(z, many, weight) == pytest.approx(multi, rel=1e-5)
    decoder, pairs = hagnn.LinkDecoder(3).requires_grad_(False), torch.tensor([[0, 4], [1, 1]])
    decoder.W_r.normal_()
    prob = [torch.sigmoid(z[v] @ decoder.W_r @ z[u]) for v, u in pairs.T]
    want = -(math.log(prob[0]) + math.log(1 - prob[1])) / 2
    assert hagnn.link_loss(decoder(z, z, pairs), torch.tensor([1, 0])) == pytest.approx(want, rel=1e-4)
