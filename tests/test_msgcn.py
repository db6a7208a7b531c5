"""MSGCN against loops written from the paper."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import assert_same_with_gradients, neighbor_sets, random_graph, same_weights

import graph_ops as ops
import msgcn
import train
from data import split_nodes, toy_graph
from graph_tasks import hide_half


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("fusion", "shares"), [("degree", False), ("degree", True), ("edges", False), ("mean", False)])
def test_model_matches_the_paper(fusion, shares, merged):
    graph, nodes = random_graph(3), torch.tensor([6, 2, 17, 9])
    groups = [list(graph.edge_index_dict)] if merged else [[r] for r in graph.edge_index_dict]
    settings = msgcn.Settings(hidden=5, fusion=fusion, degree_shares=shares)
    model = msgcn.MSGCN(graph.x_dict, graph.edge_index_dict, graph.num_nodes, 3, settings, groups).double().eval()
    contents = [graph.x_dict["a"], graph.x_dict["b"], msgcn.random_content(4, 2)]
    xw = {
        (t, i): x.double() @ W
        for t, X, W in zip("abc", contents, model.content.W, strict=True)
        for i, x in enumerate(X)
    }
    subgraphs, Z, want = [neighbor_sets(graph, group) for group in groups], [], []
    for around in subgraphs:  # Eq. 3-4

        def mean(x, v, around=around):
            return sum(x[u] for u in around[v] | {v}) / len(around[v] | {v})

        hidden = {v: F.relu(mean(xw, v) + model.bias) for v in xw}
        Z.append({v: model.W1.weight @ mean(hidden, v) for v in xw})
    for v in xw:  # Eq. 5-7
        w = [{"degree": len(g[v]), "edges": sum(map(len, g.values())), "mean": 1}[fusion] for g in subgraphs]
        if shares:
            w = [len(g[v] | {v}) for g in subgraphs]
        if fusion != "degree" or shares or not any(w):
            w = [x / sum(w) if any(w) else 1 / len(w) for x in w]
        want.append(sum(w_i * Z_i[v] for w_i, Z_i in zip(w, Z, strict=True)) + model.W1.bias)
    assert_same_with_gradients(model(nodes), torch.stack(want)[nodes], list(model.parameters()))


def test_a_relation_and_its_stored_reverse_are_one_edge_type():
    e, other = torch.tensor([[0, 1], [1, 2]]), torch.tensor([[0], [0]])
    edges = {("a", "r", "b"): e, ("b", "s", "a"): other, ("b", "t", "a"): e.flip(0, 1), ("a", "u", "a"): e}
    groups = msgcn.edge_types(edges | {("a", "v", "a"): e.flip(0)}, {"a": 3, "b": 5})
    assert ["".join(r[1] for r in group) for group in groups] == ["rt", "s", "uv"]


def test_loss():
    z, y = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    assert msgcn.loss(z, y) == pytest.approx(-sum(math.log(z[i].softmax(0)[y[i]]) for i in range(4)) / 4, rel=1e-5)
    H, rows = z.sigmoid(), F.one_hot(y)
    assert msgcn.loss(z, rows) == pytest.approx(-(rows * H.log() + (1 - rows) * (1 - H).log()).mean().item(), rel=1e-5)


@torch.no_grad()
def test_attention_and_important_nodes():
    x, A = torch.randn(30, 4), sp.csr_array(np.random.default_rng(0).random((30, 30)) < 0.2).astype(int)
    attention = msgcn.NeighborAttention([ops.Matrix(x)], A, 2)
    W_att, Wh, counts = attention.matrix(), x @ attention.W.W[0], Counter()
    for i in range(30):
        e = {j: F.leaky_relu(attention.a.T.flatten() @ torch.cat([Wh[i], Wh[j]]), 0.2).exp() for j in A[[i]].indices}
        assert [W_att[i, j] for j in e] == pytest.approx([float(e[j] / sum(e.values())) for j in e], rel=1e-4)
        counts.update(sorted(e, key=e.get)[-2:])
    want = [counts[j] > 3 for j in range(30)]
    assert msgcn.important_nodes(W_att, 2, threshold=3).tolist() == want and any(want)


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
    graph = replace(graph, split=split, columns={"author": list("wxyz")})  # so that features are standardised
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
    assert same_weights(plain, changed) and plain.important.equal(changed.important)
    assert not same_weights(plain, trained(split["train"][:5]))


@pytest.mark.parametrize("how", ["weighted", "uniform", "forward"])
def test_inductive_command(cli, how):
    results = cli.train("--model", "msgcn", "--task", "inductive", "--new-nodes", how, "--epochs", 60)
    assert results["mean"]["accuracy"] > 0.85 and "150 new nodes took" in cli.out
    assert cli.predict() == (cli.run / "predictions.csv").read_text()


def test_merging_relations(cli):
    for merge, subgraphs in (("", 3), ("uses+in", 2), ("all", 1)):
        cli.train("--model", "msgcn", "--merge", merge, "--epochs", 1)
        assert len(train.Run.load(cli.run).model.w) == subgraphs
