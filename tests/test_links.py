from dataclasses import replace

import pytest
import torch
from conftest import neighbor_sets, random_graph, same_weights

import train
from data import HeteroGraph
from hagnn_tools.links import LinkPrediction
from hagnn_tools.settings import Config


def graph_with_reverse():
    graph = random_graph(0, (150, 120, 20))
    r, u = graph.edge_index_dict["a", "r", "b"], graph.edge_index_dict["a", "u", "a"]
    extra = {("b", "back", "a"): r.flip(0), ("a", "u", "a"): torch.cat([u, u.flip(0)], 1), ("a", "too", "a"): u}
    return replace(graph, edge_index_dict=graph.edge_index_dict | extra)


def pairs(task, labelled, label):
    return [((task.head, h), (task.tail, t)) for h, t, y in labelled.T.tolist() if y == label]


@pytest.mark.parametrize("relation", ["r", "u"])
def test_held_out_links_are_in_no_graph(relation):
    graph = graph_with_reverse()
    task = LinkPrediction(graph, Config(link=relation))
    val, test = pairs(task, task.val, 1), pairs(task, task.pairs, 1)
    before, after = neighbor_sets(graph), neighbor_sets(task.graph)
    assert val and test and not {frozenset(p) for p in val} & {frozenset(p) for p in test}
    assert {frozenset((v, u)) for v in before for u in before[v] - after[v]} == {frozenset(p) for p in val + test}

    run = train.train(graph, link=relation, metapaths="aa,aba", epochs=1)
    model = run.model.encoder
    for v in range(150):
        two_steps = {w for u in after["a", v] if u[0] == "b" for w in after[u]}
        want = {i for t, i in after["a", v] | two_steps if t == "a"}
        assert set(model.fused["a"].pattern[[v]].indices) == want
    for (_, h), (t, i) in val + test:
        assert model.original.pattern[h, int(run.model.nodes[t][i])] == 0


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_test_links_do_not_change_the_weights(model):
    graph, relation = graph_with_reverse(), ("a", "r", "b")
    tests = torch.tensor([[149], [3]]), torch.tensor([[149, 2, 9], [8, 119, 119]])  # isolated nodes: not yet links
    runs = [
        train.train(replace(graph, link=relation, held_out=t), task="link", model=model, epochs=4, device="cpu")
        for t in tests
    ]
    assert same_weights(*runs) and runs[0].report["val"] == runs[1].report["val"]


def test_negatives():
    graph = graph_with_reverse()
    task, around = LinkPrediction(graph, Config(link="r")), neighbor_sets(graph)
    for labelled, known in (
        (task.pairs, around),
        (task.val, neighbor_sets(task._without(graph, task.pairs[:2, task.pairs[2] == 1]))),
    ):
        negatives, hard = pairs(task, labelled, 0), 0
        assert sorted(h for h, _ in negatives) == sorted(h for h, _ in pairs(task, labelled, 1))
        for head, tail in negatives:
            two_steps = {w for u in known[head] for w in known[u] if w[0] == "b"} - known[head]
            assert tail not in known[head] and (tail in two_steps or not two_steps)
            hard += bool(two_steps)
        assert hard
    first, second = (pairs(task, task.training_pairs(), 0) for _ in range(2))
    assert first != second and not set(first) & set(pairs(task, task.training_pairs(), 1))


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_command_lists_new_candidates(cli, films, model):
    results = cli.train("--dataset", films, "--link", "plays_in", "--model", model, "--epochs", 5)
    assert set(results["mean"]) == {"roc_auc", "mrr", "recall_at_10"}
    text = cli.predict()
    rows = [line.rsplit(",", 1)[0] for line in text.splitlines()[1:]]
    known = (films / "actor__plays_in__film.csv").read_text().splitlines()
    assert len(set(rows)) == 360 and not set(rows) & set(known) and text == (cli.run / "predictions.csv").read_text()


def test_pairs_file(cli, hgb):
    (hgb / "label.dat").unlink()
    (hgb / "link.dat.test").write_text("11\t12\t0\t1\n")
    (hgb / "Small_ini_0_label.txt").write_text("11 11 11\n12 13 14\n1 0 0\n")
    task = LinkPrediction(train.catalog.load(str(hgb)), Config())
    assert task.pairs.tolist() == [[11, 11, 11], [0, 1, 2], [1, 0, 0]]
    (hgb / "Small_ini_0_label.txt").write_text("11 11\n12 13\n")
    assert "Small_ini_0_label.txt has no labels" in cli.refusal("--dataset", hgb)


def communities():
    """Users take items of their own one of six groups."""
    users = torch.arange(120).repeat(8)
    items = 6 * torch.randint(15, (960,)) + users % 6
    return HeteroGraph({}, {("user", "takes", "item"): torch.stack([users, items])})


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize(("plain", "negatives"), [(False, "one"), (False, "all"), (True, "one")])
def test_links_are_learnt(model, plain, negatives):
    run = train.train(communities(), model=model, link="takes", epochs=50, plain=plain, negatives=negatives)
    assert run.report["test"]["roc_auc"] > 0.85 and run.report["history"][-1]["loss"] > 0
    best = {user: item for user, item, _ in run.predictions()[::-1]}
    assert sum(int(user) % 6 == int(item) % 6 for user, item in best.items()) > 100


def test_no_training_link_is_drawn_as_a_non_link():
    drawn = (task := LinkPrediction(communities(), Config(link="takes"))).training_pairs()
    assert pairs(task, drawn, 0) and not set(pairs(task, drawn, 0)) & set(pairs(task, drawn, 1))


def test_near_negatives_end_two_steps_away():
    graph = graph_with_reverse()
    shares = []
    for near in (0.0, 0.5, 1.0):
        task = LinkPrediction(graph, Config(link="r", near_negatives=near))
        around, drawn = neighbor_sets(task.graph), pairs(task, task.training_pairs(), 0)
        shares.append(sum(any(tail in around[u] for u in around[head]) for head, tail in drawn) / len(drawn))
    assert shares[0] + 0.15 < shares[1] < shares[2] - 0.15
