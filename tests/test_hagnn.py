"""HAGNN against loops written from the paper."""

import math
from collections import Counter
from typing import get_args

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import PATHS, assert_same_with_gradients, build, neighbor_sets, random_graph, trained_weights

import graph_ops as ops
import hagnn
from data import HeteroGraph
from hagnn_tools.metapaths.counts import PathCounter, SumOfProducts
from hagnn_tools.settings import Config, Variant

VARIANTS = get_args(Variant)


def instances(neighbors, node, paths):
    """Eq. 4-5: how many instances lead from each start to this node, by walking them all."""
    starts = Counter()
    for path in (p for p in paths if p[0] == node[0]):
        for start in (u for u in neighbors if u[0] == path[0]):
            walks = [start]
            for t in path[1:]:
                walks = [u for v in walks for u in neighbors[v] if u[0] == t]
            starts[start] += walks.count(node)
    return +starts


def head(layer, k, h, v, around):
    """Eq. 7 and 10 for one head: α and the values."""
    attention, width = layer.attention, layer.attention.a_v.shape[1]
    W, a = layer.W.weight[k * width : (k + 1) * width], torch.cat([attention.a_v[k], attention.a_u[k]])
    e = {u: F.leaky_relu(a @ torch.cat([W @ h[v], W @ h[u]]), 0.2).exp() for u in around}
    return {u: e[u] / sum(e.values()) for u in around}, {u: W @ h[u] for u in around}


def eta(layer, h, v, delta, beta, form):
    alpha, values = head(layer, 0, h, v, delta)
    raw = {u: {"softmax": math.exp(n), "linear": n, "even": 1}[form] for u, n in delta.items()}  # Eq. 6
    return {u: (1 - beta) * alpha[u] + beta * raw[u] / sum(raw.values()) for u in delta}, values  # Eq. 8


def by_the_paper(model, graph, variant, settings):
    neighbors = neighbor_sets(graph)
    beta = 0 if variant == "wo-sw" else settings.beta

    def intra_layer(layer, h, t, paths):
        new = {}
        for v in (v for v in h if v[0] == t):
            weights, values = eta(layer, h, v, instances(neighbors, v, paths), beta, settings.delta)
            message = sum((weights[u] * values[u] for u in weights), 0 * h[v])  # Eq. 9
            if settings.message_size and weights:
                message = message * settings.message_size / (message.square().mean() + 1e-12).sqrt()
            new[v] = h[v] + F.elu(message)
        return new

    def intra(h):
        for t in "" if variant == "wo-intra" else "ab":
            for layer in (model.intra[t][0], model.intra[t][1]):
                if variant not in ("wo-fused", "han"):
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
                heads = [head(layer, k, h, v, neighbors[v] | {v}) for k in range(settings.heads)]
                joined = torch.cat([sum(alpha[u] * values[u] for u in alpha) for alpha, values in heads])  # Eq. 11
                new[v] = F.elu(joined + h[v] if i else joined)
            h = new
        return {v: model.W_m.weight @ h[v] for v in h}

    h = {}
    for t, i in neighbors:  # Eq. 3
        x = graph.x_dict[t][i].double() if t in graph.x_dict else torch.eye(graph.num_nodes[t]).double()[i]
        h[t, i] = x @ model.projections[t].W + (model.projections[t].bias if settings.type_bias else 0)
    if variant == "reverse":
        first = intra(second := inter(h))
    else:
        second = inter(first := intra(h))
    first, second = torch.stack(list(first.values())), torch.stack(list(second.values()))
    z = {"wo-inter": first, "han": first, "wo-combine": second, "combine-add": first + second}
    logits = z.get(variant, torch.cat([first, second], 1)) @ model.W_nc.weight.T  # Eq. 12-13
    return logits / logits.norm(dim=1, keepdim=True) if settings.unit_logits else logits


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
@pytest.mark.parametrize("changes", [{}, dict(delta="linear", beta=0.6, type_bias=1, message_size=2, unit_logits=True)])
def test_model_and_variants_match_the_paper(seed, variant, changes):
    graph, nodes = random_graph(seed), torch.tensor([6, 2, 17, 9])
    model = build(graph, variant=variant, plain=True, slope=0.2, **changes)
    want = by_the_paper(model, graph, variant, Config(heads=2, **changes))[nodes]
    assert_same_with_gradients(model(nodes), want, trained_weights(model))


def test_even_structural_weights():
    model = build(graph := random_graph(0), plain=True, slope=0.2, delta="even")
    torch.testing.assert_close(model(), by_the_paper(model, graph, "full", Config(heads=2, delta="even")))


def test_without_alpha_every_weight_stays_a_mean():
    model = build(random_graph(0), variant="wo-alpha")
    model().square().sum().backward()
    torch.optim.Adam(model.parameters(), 1.0).step()
    for name, weights in model.attention().items():
        v = (model.original if name.startswith("inter") else model.fused[name.split(".")[1]]).v
        torch.testing.assert_close(weights["alpha"].view(len(v), -1)[:, -1], 1 / v.bincount()[v].double())


def counted(graph, paths):
    return sp.vstack(list(PathCounter(graph)(paths).blocks()))


def test_the_end_of_a_path_listens_to_its_start():
    edges = {("a", "writes", "b"): torch.tensor([[0], [0]]), ("a", "reads", "b"): torch.tensor([[1], [0]])}
    path = ("a", ("writes", "b"), ("reads", "a"))
    model = hagnn.HAGNN({}, edges, {"a": 2, "b": 1}, [path], 2)
    assert (model.fused["a"].v.tolist(), model.fused["a"].u.tolist()) == ([1], [0])  # the reader hears the writer


@pytest.mark.parametrize("plain", [False, True])
def test_the_original_graph_names_each_edges_relation(plain):
    model = build(graph := random_graph(2), plain=plain)
    original, nodes = model.original, list(neighbor_sets(graph))
    stored = {" ".join(r): {((r[0], s), (r[2], t)) for s, t in e.T.tolist()} for r, e in graph.edge_index_dict.items()}
    for v, u, r in zip(original.v, original.u, original.relation, strict=True):
        name, _, backwards = original.relations[r].partition(", ")
        pair = (nodes[v], nodes[u]) if backwards else (nodes[u], nodes[v])
        assert v == u if name == "self loop" else pair in stored[name]
    assert len(original.relation.unique()) == 9


@pytest.mark.parametrize("seed", range(8))
def test_fused_graph_counts_every_instance(seed, monkeypatch):
    monkeypatch.setattr(SumOfProducts, "BLOCK", 4**seed)
    graph = random_graph(seed)
    parts, neighbors = (graph.edge_index_dict, graph.num_nodes), neighbor_sets(graph)
    for t, paths in hagnn.select_types(graph.num_nodes, PATHS, 0.01).items():
        for delta in (hagnn.path_counts(*parts, paths).to_dense(), counted(graph, paths).toarray()):
            for v, row in enumerate(delta.tolist()):
                assert {(t, u): n for u, n in enumerate(row) if n} == instances(neighbors, (t, v), paths)


def test_type_selection():
    paths = [tuple("aba"), tuple("bab")]
    assert hagnn.select_types({"a": 60, "b": 1, "c": 39}, paths, 0.01) == {"a": [tuple("aba")]}
    assert list(hagnn.select_types({"a": 60, "b": 1, "c": 38}, paths, 0.01)) == ["a", "b"]


def test_counts_are_exact_past_single_precision_and_32_bits():
    n, paths = 70_001, [tuple("ababa"), tuple("aba")]
    parts = {("a", "r", "b"): torch.stack([torch.zeros(n).long(), torch.arange(n)])}, {"a": 1, "b": n}
    assert (
        hagnn.path_counts(*parts, paths)[0, 0]
        == counted(HeteroGraph({}, parts[0]), paths).toarray()[0, 0]
        == n * n + n
        > 2**32
    )


def test_softmax_of_large_counts():
    graph = hagnn.FusedGraph(torch.tensor([[14629.0, 14628, 1], [0, 0, 0], [0, 1, 1]]).to_sparse())
    assert graph.delta_tilde.tolist() == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e), 0, 0.5, 0.5])


@pytest.mark.parametrize("plain", [False, True])
def test_a_cap_keeps_the_largest_counts(plain):
    fused = build(graph := random_graph(1), max_neighbors=2, plain=plain).fused["a"]
    for v in range(7):
        counts = instances(neighbor_sets(graph), ("a", v), PATHS)
        assert sorted(fused.delta[fused.v == v].tolist()) == sorted(counts.values())[-2:]


@pytest.mark.parametrize("plain", [False, True])
@torch.no_grad()
def test_attention_on_request_is_the_papers_whatever_was_called_before(plain):
    model, around = build(graph := random_graph(1), slope=0.2, plain=plain), neighbor_sets(graph)
    model.train()(torch.tensor([5, 2]))
    found, h = model.attention(), dict(zip(around, torch.cat(model.project({})), strict=True))
    assert model.training and model.eval()
    assert list(found) == ["intra.a.0", "intra.a.1", "intra.b.0", "intra.b.1", "inter.0", "inter.1"]
    rows = [eta(model.intra["a"][0], h, ("a", v), instances(around, ("a", v), PATHS), 0.3, "softmax") for v in range(7)]
    assert found["intra.a.0"]["eta"].tolist() == pytest.approx(
        [w[u].item() for w, _ in rows for u in sorted(w)], abs=1e-6
    )
    h = dict(zip(around, model.intra_phase(model.project({})), strict=True))
    rows = [head(model.inter[0], 1, h, v, around[v] | {v})[0] for v in around]
    assert found["inter.0"]["alpha"][:, 1].tolist() == pytest.approx([w[u].item() for w in rows for u in sorted(w)])


def test_dropout_acts_on_each_layers_input_and_on_the_inter_type_attention():
    graph, h = ops.Graph(torch.eye(3).to_sparse()), torch.randn(3, 64)
    fused = hagnn.FusedGraph(torch.eye(3).to_sparse())
    assert hagnn.IntraLayer(hagnn.Settings(dropout=1))(h, fused).equal(h)
    for settings in (hagnn.Settings(dropout=1), hagnn.Settings(dropout=0, attention_dropout=1)):
        layer = hagnn.InterLayer(64, settings, residual=False)
        assert not layer(h, graph).any() and layer.eval()(h, graph).all()


def test_own_dropout_hides_whole_vectors_of_the_first_phase_only():
    model = build(random_graph(0, (200, 9, 4)), plain=True, dropout=0, own_dropout=0.25)
    want, got = model.embed(), model.train().embed()
    hidden = ~got[:, :4].any(1)
    torch.testing.assert_close(got[~hidden, :4], want[~hidden, :4] / 0.75)
    assert got[:, 4:].equal(want[:, 4:]) and hidden.float().mean() == pytest.approx(0.25, abs=0.08)


def test_losses_and_decoder():
    z, y, many = torch.randn(5, 3), torch.tensor([0, 2, 1, 1, 0]), torch.randint(2, (5, 3))
    single = -sum(math.log(z[v, y[v]].exp() / z[v].exp().sum()) for v in range(5))
    assert hagnn.classification_loss(z, y) == pytest.approx(single, rel=1e-5)
    uniform = -sum(math.log(z[v, c].exp() / z[v].exp().sum()) for v, c in np.ndindex(5, 3)) / 3
    assert hagnn.classification_loss(z, y, smoothing=0.3) == pytest.approx(0.7 * single + 0.3 * uniform, rel=1e-5)
    p = 1 / (1 + (-z).exp())
    for weight in (1, 2):
        multi = -sum(weight * math.log(p[i]) if many[i] else math.log(1 - p[i]) for i in np.ndindex(5, 3))
        assert hagnn.classification_loss(z, many, weight) == pytest.approx(multi, rel=1e-5)
    decoder, pairs = hagnn.LinkDecoder(3).requires_grad_(False), torch.tensor([[0, 4], [1, 1]])
    decoder.W_r.normal_()
    prob = [torch.sigmoid(z[v] @ decoder.W_r @ z[u]) for v, u in pairs.T]
    want = -(math.log(prob[0]) + math.log(1 - prob[1]))
    assert hagnn.link_loss(decoder(z, z, pairs), torch.tensor([1, 0])) == pytest.approx(want, rel=1e-4)
