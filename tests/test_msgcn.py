"""MSGCN against loops written from the paper."""

import math
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import assert_same_with_gradients, neighbor_sets, random_graph, same_weights, write_tables

import graph_ops as ops
import msgcn
import train
from data import HeteroGraph, split_nodes, toy_graph
from hagnn_tools import variants
from hagnn_tools.settings import Config
from hagnn_tools.tasks.classification import hide_half


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("fusion", "shares"), [("degree", False), ("degree", True), ("edges", False), ("mean", False)])
def test_model_matches_the_paper(fusion, shares, merged):
    graph, nodes = random_graph(3), torch.tensor([6, 2, 17, 9])
    groups = [list(graph.edge_index_dict)] if merged else [[r] for r in graph.edge_index_dict]
    settings, kind = Config(hidden=5, fusion=fusion, degree_shares=shares), variants.MSGCN if shares else msgcn.MSGCN
    model = kind(graph.x_dict, graph.edge_index_dict, graph.num_nodes, 3, settings, groups).double().eval()
    model.bias.data.normal_()
    contents = [graph.x_dict["a"], graph.x_dict["b"], msgcn.random_content(4, zlib.crc32(b"c"))]
    xw = {
        (t, i): x.float().double() @ model.content[t].W
        for t, X in zip("abc", contents, strict=True)
        for i, x in enumerate(X)
    }
    subgraphs, Z, want = [neighbor_sets(graph, group) for group in groups], [], []
    for around in subgraphs:  # Eq. 3-4

        def mean(x, v, around=around):
            return sum(x[u] for u in around[v] | {v}) / len(around[v] | {v})

        hidden = {v: F.relu(mean(xw, v) + model.bias) for v in xw}
        Z.append({v: model.W1.weight @ mean(hidden, v) for v in xw})
    totals = []
    for v in xw:  # Eq. 5-7
        w = [{"degree": len(g[v]), "edges": sum(map(len, g.values())), "mean": 1}[fusion] for g in subgraphs]
        if shares:
            w = [len(g[v] | {v}) for g in subgraphs]
        if fusion != "degree" or shares or not any(w):
            w = [x / sum(w) if any(w) else 1 / len(w) for x in w]
        want.append(sum(w_i * Z_i[v] for w_i, Z_i in zip(w, Z, strict=True)))
        totals.append(sum(w))
    want = torch.stack(want) / np.mean(totals)
    assert_same_with_gradients(model(nodes), want[nodes], list(model.parameters()))


def test_a_relation_and_its_stored_reverse_are_one_edge_type():
    e, other = torch.tensor([[0, 1], [1, 2]]), torch.tensor([[0], [0]])
    edges = {("a", "r", "b"): e, ("b", "s", "a"): other, ("b", "t", "a"): e.flip(0, 1), ("a", "u", "a"): e}
    groups = msgcn.edge_types(edges | {("a", "v", "a"): e.flip(0)}, {"a": 3, "b": 5})
    assert ["".join(r[1] for r in group) for group in groups] == ["rt", "s", "uv"]


def test_loss():
    z, y = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    assert msgcn.loss(z, y) == pytest.approx(-sum(math.log(z[i].softmax(0)[y[i]]) for i in range(4)), rel=1e-5)
    H, rows = z.sigmoid(), F.one_hot(y)
    assert msgcn.loss(z, rows) == pytest.approx(-(rows * H.log() + (1 - rows) * (1 - H).log()).sum().item(), rel=1e-5)


@torch.no_grad()
def test_attention_and_important_nodes():
    x, A = torch.randn(30, 4), (torch.rand(30, 30) < 0.2).double().to_sparse()
    attention = msgcn.NeighborAttention({"a": x}, {"a": 30}, 2)
    (logits, alpha), Wh, counts = attention(ops.Graph(A)), x @ attention.W["a"].W, Counter()
    W_att = ops.sparse(A.indices(), alpha, A.shape)
    for i, row in enumerate(A.to_dense()):
        around = row.nonzero()[:, 0].tolist()
        e = {j: F.leaky_relu(attention.a.flatten() @ torch.cat([Wh[i], Wh[j]]), 0.2).exp() for j in around}
        assert [W_att[i, j] for j in e] == pytest.approx([float(e[j] / sum(e.values())) for j in e], rel=1e-4)
        torch.testing.assert_close(logits[i], attention.head(F.elu(W_att.to_dense()[i] @ Wh)))
        counts.update(sorted(e, key=e.get)[-2:])
    want = [counts[j] > 3 for j in range(30)]
    assert msgcn.important_nodes(W_att, 2, threshold=3).tolist() == want and any(want)


def test_the_attention_learns_whom_to_trust_and_k_follows_validation():
    """Each of 200 nodes has three random neighbours, and one of two hubs that tells its class."""
    i, x = torch.arange(200), torch.cat([torch.randn(200, 4), 3 * torch.eye(4)[:2]])
    A = ops.binary([torch.stack([i, 200 + i % 2]), torch.stack([i.repeat(3), torch.randint(200, (600,))])], 202, 202)
    W_att = msgcn.NeighborAttention({"a": x}, {"a": 202}, 2).learn(A, i, i % 2, epochs=150)
    assert msgcn.important_nodes(W_att, 1).nonzero()[:, 0].tolist() == [200, 201]
    assert not W_att.to_dense().diagonal().any()

    W_att = torch.tensor([[0.6, 0.4] + [0] * 10] * 12).to_sparse()  # node 1 is important from k = 2
    H, sample = torch.eye(12), torch.tensor([[0, 1, 2]])
    assert [msgcn.choose_k(W_att, H, sample, H[[truth]]) for truth in (0, 1)] == [1, 2]


def test_a_new_node_without_neighbours_keeps_its_own_vector():
    H, own, A_new = torch.randn(3, 2), torch.randn(2, 2), ops.binary([torch.tensor([[1, 1], [0, 2]])], 2, 3)
    got = msgcn.infer(H, A_new, own, torch.tensor([True, False, False]), 4, 3.0, 0)
    torch.testing.assert_close(got, torch.stack([own[0], (3 * H[0] + H[2]) / 4]))


@pytest.mark.parametrize("drop_input", [False, True])
def test_where_dropout_acts(drop_input):
    graph, shapes = random_graph(0), []
    model = msgcn.MSGCN(graph.x_dict, graph.edge_index_dict, graph.num_nodes, 2, msgcn.Settings(drop_input=drop_input))
    model.dropout.register_forward_pre_hook(lambda _, inputs: shapes.append(bool(inputs[0].min() < 0)))
    model()
    assert shapes == [True] * drop_input + [False] * 4  # before the ReLU on request, and after it in each subgraph


@pytest.mark.parametrize(("flags", "w1"), [({}, 1.5), ({"important_weight": 4}, 4), ({"new_nodes": "uniform"}, 1)])
def test_a_runs_new_nodes_follow_its_settings(flags, w1):
    run = train.train("toy", model="msgcn", task="inductive", epochs=5, samples=60, **{"new_nodes": "weighted"} | flags)
    run.preparation = run.preparation._replace(important=torch.arange(150, 1350, 3))
    got, H = torch.cat(run.outputs()["author"], 1), torch.cat([run.model.embed(), run.model().softmax(1)], 1).cpu()
    around = neighbor_sets(run.grown)
    for v in range(150, 160):  # four neighbours, so 60 samples take all equally often
        w = {150 + u: 1 if u % 3 else w1 for _, u in around["author", v]}
        torch.testing.assert_close(got[v], sum(w[u] * H[u] for u in w) / sum(w.values()))


def hubs():
    """Each node has two random neighbours, and one of six hubs that tells its class."""
    i, rng = torch.arange(6, 300), np.random.default_rng(0)
    edges = torch.cat([torch.stack([i, i % 6]), torch.stack([i.repeat(2), torch.tensor(rng.integers(6, 300, 588))])], 1)
    x = np.r_[5 * np.eye(3)[np.arange(6) % 3], rng.normal(size=(294, 3))]
    return HeteroGraph({"a": x}, {("a", "r", "a"): edges}, "a", torch.arange(300) % 3)


def test_a_run_finds_the_important_nodes():
    assert set(range(6)) <= set(train.train(hubs(), model="msgcn", epochs=30).preparation.important.tolist())


def test_a_lone_new_node_goes_through_the_model_without_edges():
    run = train.train(graph := hubs(), model="msgcn", epochs=30, new_nodes="weighted", device="cpu")
    x = torch.cat([graph.x_dict["a"], 4 * torch.eye(3)])
    z, p = run.outputs(HeteroGraph({"a": x}, graph.edge_index_dict))["a"]
    XW = torch.tensor(run.blueprint.scalings["a"](x[300:]).toarray()) @ run.weights["content.a.W"]
    torch.testing.assert_close(z[300:], F.relu(XW + run.weights["bias"]) / run.weights["mean_degree"])
    assert z[300:].any(1).all() and p.sum(1).allclose(torch.ones(303))


def test_sampling_is_uniform_and_repeats_only_when_short():
    A = sp.csr_array(np.r_[np.ones((3000, 20)), [np.arange(20) % 7 == 3]])
    sample = msgcn.sample_neighbors(A, 10, np.random.default_rng(0))
    assert all(len(set(row)) == 10 for row in sample[:-1].tolist())
    assert (sample[:-1].flatten().bincount() / 3000).tolist() == pytest.approx([0.5] * 20, abs=0.04)
    assert sorted(Counter(sample[-1].tolist()).values()) == [3, 3, 4] and set(sample[-1].tolist()) == {3, 10, 17}


def test_weighted_and_plain_average():
    H, sample, important = torch.randn(4, 3), torch.tensor([[0, 1, 1, 3]]), torch.tensor([False, True, True, False])
    torch.testing.assert_close(msgcn.embed_new_nodes(H, sample, important)[0], (1.5 * 2 * H[1] + H[0] + H[3]) / 5)
    torch.testing.assert_close(msgcn.embed_new_nodes(H, sample, important, 1.0), H[sample].mean(1))


@pytest.mark.parametrize("change", ["label", "features", "edges"])
def test_hidden_nodes_do_not_reach_training(change):
    graph = split_nodes(toy_graph(), 0)
    split = {"train": graph.split["train"][:60], "val": graph.split["val"]}
    graph = replace(graph, split=split)
    known, grown = hide_half(graph, 0)
    hidden = torch.tensor([int(i) for i in grown.ids["author"][150:]])
    assert known.num_nodes["author"] == len(hidden) == len(grown.split["test"]) == 150

    def trained(nodes):
        y, x, edges = graph.y.clone(), graph.x_dict["author"].clone(), dict(graph.edge_index_dict)
        if change == "label":
            y[nodes] = (y[nodes] + 1) % 3
        elif change == "features":
            x[nodes] += 50
        else:
            writes = ("author", "writes", "paper")
            edges[writes] = torch.cat([torch.stack([nodes, nodes + 7]), edges[writes]], 1)
        changed = replace(graph, y=y, x_dict=graph.x_dict | {"author": x}, edge_index_dict=edges)
        return train.train(changed, model="msgcn", task="inductive", epochs=5, device="cpu")

    plain, changed = trained(hidden[:0]), trained(hidden)
    assert same_weights(plain, changed) and plain.preparation.important.equal(changed.preparation.important)
    assert not same_weights(plain, trained(split["train"][:5]))


@pytest.mark.parametrize("how", ["weighted", "uniform", "forward"])
def test_inductive_command(cli, how, tmp_path):
    friends = [(i, (i + 3 * step) % 300) for i in range(300) for step in (1, 7, 20)]  # all of one class
    people = [(i, "abc"[i % 3], i % 3 + float(torch.randn(()))) for i in range(300)]
    folder = write_tables(tmp_path / "a", a=[("id", "label", "x"), *people], a__knows__a=[("from", "to"), *friends])
    results = cli.train("--model", "msgcn", "--task", "inductive", "--new-nodes", how, "--dataset", folder)
    assert results["mean"]["accuracy"] > 0.8 and f'by "{how}"' in cli.out and "150 new nodes took" in cli.out
    assert cli.predict() == (cli.run / "predictions.csv").read_text()


def test_merging_relations(cli):
    for merge, subgraphs in (("", 3), ("uses+in", 2), ("all", 1)):
        cli.train("--model", "msgcn", "--merge", merge, "--epochs", 1)
        assert len(train.Run.load(cli.run).model.w) == subgraphs
