"""Link prediction: what is held out, what training meets, and that every reported score is the stated one."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from conftest import neighbor_sets, random_graph, same_weights, write_tables
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

import train
from data import HeteroGraph
from hagnn_tools import catalog, presets
from hagnn_tools.runs import planning
from hagnn_tools.settings import Config
from hagnn_tools.tasks import decisions, ranking
from hagnn_tools.tasks.link_split import without
from hagnn_tools.tasks.links import LinkPrediction

TAKES = ("user", "takes", "item")


def graph_with_reverse():
    graph = random_graph(0, (150, 120, 20))
    r, u = graph.edge_index_dict["a", "r", "b"], graph.edge_index_dict["a", "u", "a"]
    extra = {("b", "back", "a"): r.flip(0), ("a", "u", "a"): torch.cat([u, u.flip(0)], 1), ("a", "too", "a"): u}
    return replace(graph, edge_index_dict=graph.edge_index_dict | extra)


def pairs(task, labelled, label):
    return [((task.types[0], h), (task.types[1], t)) for h, t, y in labelled.T.tolist() if y == label]


def drawn(task):
    batch, y = task.batch()
    return torch.vstack([batch.pairs, y.long()])


@pytest.mark.parametrize("relation", ["r", "u"])
def test_held_out_links_are_in_no_graph(relation):
    graph = graph_with_reverse()
    task = LinkPrediction(graph, Config(link=relation))
    val, test = pairs(task, task.val_pairs, 1), pairs(task, task.test_pairs, 1)
    before, after = neighbor_sets(graph), neighbor_sets(task.graph)
    assert val and test and not {frozenset(p) for p in val} & {frozenset(p) for p in test}
    assert {frozenset((v, u)) for v in before for u in before[v] - after[v]} == {frozenset(p) for p in val + test}
    assert len(test) / (len(test) + len(val) + task.train.nnz) == pytest.approx(0.1, abs=0.01)

    model = train.train(graph, link=relation, metapaths="aa,aba", epochs=1).model.encoder
    for v in range(150):
        two_steps = {w for u in after["a", v] if u[0] == "b" for w in after[u]}
        want = {i for t, i in after["a", v] | two_steps if t == "a"}
        assert set(model.fused["a"].pattern[[v]].indices) == want
    for (_, h), (t, i) in val + test:
        assert model.original.pattern[h, int(model.nodes[t][i])] == 0


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_test_links_change_neither_the_weights_nor_the_confidence(model):
    graph, relation = graph_with_reverse(), ("a", "r", "b")
    free = torch.from_numpy(np.argwhere(~graph.between("a", "b").toarray())).T  # pairs that are not yet links
    tests = free[:, :1], free[:, ::3]
    one, other = (
        train.train(replace(graph, link=relation, held_out=t), task="link", model=model, epochs=4, device="cpu")
        for t in tests
    )
    assert same_weights(one, other) and all(one.report[key] == other.report[key] for key in ("val", "calibration"))


def test_negatives():
    graph = graph_with_reverse()
    task = LinkPrediction(graph, Config(link="r"))
    before_test = without(graph, task.relation, task.test_pairs[:2, task.test_pairs[2] == 1])
    for labelled, known in ((task.test_pairs, neighbor_sets(graph)), (task.val_pairs, neighbor_sets(before_test))):
        negatives, hard = pairs(task, labelled, 0), 0
        assert sorted(h for h, _ in negatives) == sorted(h for h, _ in pairs(task, labelled, 1))
        for head, tail in negatives:
            two_steps = {w for u in known[head] for w in known[u] if w[0] == "b"} - known[head]
            assert tail not in known[head] and (tail in two_steps or not two_steps)
            hard += bool(two_steps)
        assert hard
    first, second = (pairs(task, drawn(task), 0) for _ in range(2))
    assert first != second and not set(first) & set(pairs(task, drawn(task), 1))


def test_near_negatives_end_two_steps_away():
    shares = []
    for near in (0.0, 0.5, 1.0):
        task = LinkPrediction(graph_with_reverse(), Config(link="r", near_negatives=near))
        around, others = neighbor_sets(task.graph), pairs(task, drawn(task), 0)
        shares.append(sum(any(tail in around[u] for u in around[head]) for head, tail in others) / len(others))
    assert shares[0] + 0.15 < shares[1] < shares[2] - 0.15


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_command_lists_new_candidates_from_all_links(cli, films, model):
    results = cli.train("--dataset", films, "--link", "plays_in", "--model", model, "--epochs", 5)
    assert set(results["mean"]) == {"roc_auc", "mrr", "recall_at_10"}
    text = cli.predict()
    rows = [line.rsplit(",", 1)[0] for line in text.splitlines()[1:]]
    known = (films / "actor__plays_in__film.csv").read_text().splitlines()
    assert len(set(rows)) == 360 and not set(rows) & set(known)
    assert text == (cli.run / "predictions.csv").read_text() == cli.predict("--dataset", films)
    with np.load(cli.run / "embeddings.npz") as saved:
        assert [len(saved[name]) for name in ("ids", "embeddings", "tail_ids", "tail_embeddings")] == [36, 36, 90, 90]


def test_pairs_file(cli, hgb):
    (hgb / "label.dat").unlink()
    (hgb / "link.dat.test").write_text("11\t12\t0\t1\n")
    (hgb / "Small_ini_0_label.txt").write_text("11 11 11\n12 13 14\n1 0 0\n")
    task = LinkPrediction(catalog.load(str(hgb)), Config())
    assert task.test_pairs.tolist() == [[11, 11, 11], [0, 1, 2], [1, 0, 0]]
    (hgb / "Small_ini_0_label.txt").write_text("11 11\n12 13\n")
    assert "roc_auc" in cli.train("--dataset", hgb, "--epochs", 1)["mean"] and "label.txt has no labels" in cli.out


@pytest.mark.parametrize(("column", "values"), [("label", "10"), ("Split", ["train", "test"])])
def test_a_column_that_marks_the_links_is_never_skipped(cli, tmp_path, column, values):
    rows = [(f"u{i % 9}", f"i{i % 11}", values[i % 2]) for i in range(60)]
    folder = write_tables(tmp_path / "shop", user__buys__item=[("user", "item", column), *rows])
    assert f"user__buys__item.csv: the column {column.lower()!r}" in cli.refusal("--dataset", folder, "--link", "buys")


def communities(users=120, each=8, groups=6, size=15):
    """Users take items of their own group, the low-numbered ones more often."""
    rng, takers = np.random.default_rng(0), np.arange(users).repeat(each)
    items = groups * (size * rng.random(len(takers)) ** 1.5).astype(int) + takers % groups
    return HeteroGraph({}, {TAKES: np.unique([takers, items], axis=1)})


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize(("plain", "negatives"), [(False, "one"), (False, "all"), (True, "all")])
def test_links_are_learnt(model, plain, negatives):
    run = train.train(communities(), model=model, link="takes", epochs=50, plain=plain, negatives=negatives)
    assert run.report["test"]["roc_auc"] > 0.85 and run.report["history"][-1]["loss"] > 0
    best = {user: item for user, item, _ in run.predictions()[::-1]}
    assert sum(int(user) % 6 == int(item) % 6 for user, item in best.items()) > 100


@pytest.mark.parametrize("users", [400, 4000])
def test_a_steps_pairs_follow_the_links_and_reach_every_node(users):
    task = LinkPrediction(communities(users, groups=users // 10), Config(link="takes", negatives="all"))
    (batch, y), (again, _) = task.batch(), task.batch()
    assert y.sum() == task.train.nnz and 12 * y.sum() < len(y) < 24 * y.sum() and not batch.tails.equal(again.tails)
    assert (len(batch.heads.unique()), len(batch.tails.unique())) == task.train.shape


def test_the_loss_over_blocks_is_eq_16():
    config = presets.configure(graph := communities(60, groups=30), link="takes", device="cpu")
    task = LinkPrediction(graph, config)
    model, (batch, y) = planning.plan(task, config, print).build().eval(), task.batch()
    model.decoder.W_r.data.normal_()
    z, (heads, tails) = model.encoder.embed().detach(), task.train.shape
    # At a logit of 0, a head's pairs in the blocks are expected to hold as many links as it has.
    odds = torch.tensor(task.train.sum(1) / (tails / len(batch.heads)))
    odds = odds[:, None] * torch.tensor((task.train.sum(0) + 1) / (task.train.sum(0) + 1).mean())
    p = (z[:heads] @ model.decoder.W_r.detach() @ z[heads:].T + odds.log()).sigmoid()
    want = -sum(p[h, t].log() for h, t in zip(*task.train.nonzero(), strict=True))
    for block_heads, block_tails in zip(batch.heads, batch.tails, strict=True):
        want -= (1 - p[block_heads][:, block_tails]).log().sum()
    assert len(batch.heads) > 1 and task.loss(model(batch), y).item() == pytest.approx(want.item(), rel=1e-4)


@pytest.mark.parametrize(("heads", "tails"), [(5, 3), (300, 1000), (140, 20_000)])
def test_best_tails_are_those_of_a_full_sort(heads, tails):
    scores, known = torch.randn(heads, tails).double(), torch.rand(heads, tails) < 0.3
    best, index = ranking.best_tails(lambda some: scores[some], np.arange(heads), sp.csr_array(known.numpy()))
    want = scores.masked_fill(known, -torch.inf).topk(min(10, tails))
    torch.testing.assert_close(best[:, :tails], want.values)
    assert index[best.isfinite()].equal(want.indices[want.values.isfinite()])


def test_the_filling_of_a_short_list_is_no_hit():
    known, truth = sp.csr_array([[True, True, False]]), sp.csr_array([[False, False, True]])
    assert ranking.recall(lambda _: torch.zeros(1, 3), np.arange(1), known, truth) == 1


def by_loops(score, labelled, known, truth):
    """ROC-AUC, MRR and recall@10 of a table of scores without ties."""
    heads, tails, y = labelled.numpy()
    ranks = [1 + np.argmax(y[heads == h][np.argsort(-score[h, tails[heads == h]])]) for h in set(heads[y == 1])]
    found = []
    for h in np.flatnonzero(truth.any(1)):
        listed = [t for t in np.argsort(-score[h]) if not known[h, t]][:10]
        found.append(truth[h, listed].sum() / truth[h].sum())
    auc = roc_auc_score(y, score[heads, tails])
    return {"roc_auc": auc, "mrr": np.mean(1 / np.array(ranks)), "recall_at_10": np.mean(found)}


def test_every_reported_score_is_the_stated_one(tmp_path):
    """Users also return items. Those may be proposed, so they count against the list that is scored."""
    graph = communities(300, each=12, size=60)
    graph.edge_index_dict["user", "returns", "item"] = communities(300, each=5, size=60).edge_index_dict[TAKES]
    train.train(graph, link="takes", epochs=15, device="cpu", out=tmp_path)
    run = train.Run.load(tmp_path, device="cpu")
    task, report = LinkPrediction(graph, run.config), run.results["runs"][0]
    known, val, test = (links.toarray() for links in (task.train, task.val, task.test_links))
    users, items = (run.outputs(run.graph)[t][0] for t in ("user", "item"))
    score = (users @ run.weights["decoder.W_r"] @ items.T).numpy() + np.log(
        (known.sum(0) + 1) / (known.sum(0) + 1).mean()
    )
    assert report["val"] == pytest.approx(by_loops(score, task.val_pairs, known, val), abs=1e-3)
    assert report["test"] == pytest.approx(by_loops(score, task.test_pairs, known | val, test), abs=1e-3)
    assert report["val"]["recall_at_10"] == max(epoch["val_recall_at_10"] for epoch in report["history"])

    listed = defaultdict(list)
    for user, item, _ in run.predictions(run.graph):
        listed[int(user)].append(int(item))
    for user, written in listed.items():  # the written list is the scored one, without the links that it should find
        scored = [t for t in np.argsort(-score[user]) if not (known | val)[user, t]][:10]
        assert set(scored) - set(np.flatnonzero(test[user])) <= set(written)

    cosine = by_loops(known @ cosine_similarity(known.T), task.test_pairs, known | val, test)
    assert report["baselines"]["item-to-item cosine"]["recall_at_10"] == pytest.approx(cosine["recall_at_10"], abs=5e-3)
    popular = by_loops(np.tile(known.sum(0), (300, 1)), task.test_pairs, known | val, test)
    del popular["mrr"]  # the loops do not average over ties
    assert popular == pytest.approx({key: report["baselines"]["popularity"][key] for key in popular}, abs=0.01)
    assert popular["roc_auc"] > 0.52  # so its reverse would not pass

    best = torch.tensor(np.where(known, -np.inf, score)).topk(10)
    confidence = decisions.confidence(best.values.flatten(), report["calibration"])
    assert np.mean(confidence) == pytest.approx(np.take_along_axis(val, best.indices.numpy(), 1).mean(), rel=0.02)


def test_a_baseline_that_wins_is_named():
    warnings = train.train(communities(300), link="takes", epochs=1, model="msgcn").report["warnings"]
    assert any("'item-to-item cosine' clearly wins in recall@10" in warning for warning in warnings)


def test_calibration_finds_a_known_scale():
    logits = 5 + 3 * torch.randn(20_000)
    right = torch.rand(20_000) < (0.5 * logits - 4).sigmoid()
    assert decisions.calibrate(logits, right) == pytest.approx([0.5, -4], rel=0.1)
