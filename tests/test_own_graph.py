"""What a user sees beside the scores: baselines, warnings, recall, confidence and explanations."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from conftest import edit
from sklearn.linear_model import LogisticRegression
from test_links import communities

import predict
import train
from data import HeteroGraph, split_nodes, toy_graph
from hagnn_tools import baselines, presets, ranking
from hagnn_tools.links import LinkPrediction
from hagnn_tools.models import Blueprint
from hagnn_tools.settings import Config


def test_the_linear_baseline_is_a_logistic_regression():
    rng, y = np.random.default_rng(0), np.arange(900) % 3 // 2
    club, x = np.where(rng.random(900) < 0.5, y, rng.integers(9, size=900)), rng.normal(size=(900, 5)) + y[:, None] / 2
    graph = split_nodes(HeteroGraph({"a": x}, {("b", "has", "a"): [club, range(900)]}, "a", y), 0)
    scores, X = baselines.simple_scores(graph, graph, Config()), np.c_[x, np.eye(9)[club]]
    known, test = graph.split["train"], graph.split["test"]
    want = LogisticRegression().fit(X[known], y[known]).score(X[test], y[test])
    assert scores["linear model"]["accuracy"] == pytest.approx(want, abs=0.02) and want > 0.8
    assert scores["majority class"]["accuracy"] == pytest.approx(2 / 3)


def test_warnings():
    graph = split_nodes(toy_graph(), 0)
    right, x = F.one_hot(graph.y).float(), graph.x_dict["author"]
    assert not list(baselines.warnings(graph, right))
    assert list(baselines.warnings(graph, right * torch.tensor([1, -1, 1]) + torch.tensor([0.1, 0, 0]))) == [
        "the model never predicts the class 'learning'"
    ]
    assert "no training node has the class 'art'" in baselines.warnings(
        replace(graph, classes=[*graph.classes, "art"]), F.pad(right, (0, 1))
    )
    more = torch.cat([x, graph.y[:, None] + torch.rand(300, 1), right, torch.rand(300, 1) < 0.5], 1)
    leaky = replace(
        graph, x_dict={"author": more}, columns={"author": [*"xyz", "code", "k=a", "k=b", "k=c", "test_mask"]}
    )
    assert [text.split()[1] for text in baselines.warnings(leaky, right)] == ["'test_mask'", "'code'", "'k'"]


def test_the_command_shows_baselines_and_the_epoch_limit(cli, films):
    results = cli.train("--dataset", films, "--epochs", 3)
    linear = results["runs"][0]["baselines"]["linear model"]["accuracy"]
    assert f"majority class: 33.33   linear model: {100 * linear:.2f}" in cli.out and "still improving" in cli.out
    rows = list(csv.DictReader((cli.run / "predictions.csv").read_text().splitlines()))
    test = [row["prediction"] == row["label"] for row in rows if row["split"] == "test"]
    assert np.mean(test) == results["mean"]["accuracy"]
    assert all(row[f"p_{row['prediction']}"] == row["confidence"] for row in rows)
    cli.train("--dataset", films, "--model", "msgcn", "--patience", 2)
    assert "still improving" not in cli.out


@pytest.mark.parametrize(("heads", "tails"), [(5, 3), (300, 1000), (140, 20_000)])
def test_best_tails_are_those_of_a_full_sort(heads, tails):
    a, b, known = torch.randn(heads, 4).double(), torch.randn(tails, 4).double(), torch.rand(heads, tails) < 0.3
    best, index = ranking.best_tails(torch.inner, a, b, sp.csr_array(known.numpy()))
    want = (a @ b.T).masked_fill(known, -torch.inf).topk(min(10, tails))
    torch.testing.assert_close(best[:, :tails], want.values)
    assert index[best.isfinite()].equal(want.indices[want.values.isfinite()])


@pytest.mark.parametrize("pairs", [2**23, 1])
def test_the_loss_over_all_pairs_is_eq_16(pairs, monkeypatch):
    monkeypatch.setattr(LinkPrediction, "PAIRS", pairs)  # 1: a step reads a sample of the tails
    task = LinkPrediction(graph := communities(), config := presets.configure(graph, link="takes", device="cpu"))
    model = Blueprint(config, task.graph).build().eval()
    model.decoder.W_r.data.normal_()
    z, y = model.embed(), torch.zeros(120, 90).index_put(tuple(task.train), torch.tensor(1.0))
    p = (z[:120] @ model.decoder.W_r @ z[120:].T + y.mean().log()).sigmoid()
    want = -(y * p.log() + (1 - y) * (1 - p).log()).sum() / y.sum()
    assert np.mean([task.loss(model).item() for _ in range(20)]) == pytest.approx(
        want.item(), rel=1e-4 if pairs > 1 else 0.02
    )


def test_recall_and_confidence():
    run = train.train(graph := communities(), link="takes", epochs=40, device="cpu")
    task, (users, items) = LinkPrediction(graph, run.config), (run.outputs()[t][0] for t in ("user", "item"))
    logits = (users @ run.weights["decoder.W_r"] @ items.T).masked_fill(torch.tensor(task.known.toarray()), -torch.inf)
    val, test = (torch.tensor(links.toarray()) for links in (task.val_links, task.test_links))
    found = test.gather(1, logits.masked_fill(val, -torch.inf).topk(10).indices).sum(1) / test.sum(1)
    assert run.report["test"]["recall_at_10"] == pytest.approx(found.nanmean().item(), abs=1e-6)
    assert found.nanmean() > 3 * run.report["baselines"]["popularity"]["recall_at_10"]
    recalls = [epoch["val_recall_at_10"] for epoch in run.report["history"]]
    assert run.report["val"]["recall_at_10"] == max(recalls)
    confidence = np.mean([p for _, _, p in run.predictions()])
    assert confidence == pytest.approx(test.gather(1, logits.topk(10).indices).float().mean().item(), abs=0.03)


def test_calibration_finds_a_known_scale():
    logits = 5 + 3 * torch.randn(20_000)
    assert ranking.calibrate(logits, torch.rand(20_000) < (0.5 * logits - 4).sigmoid()) == pytest.approx(
        [0.5, -4], rel=0.1
    )


def planted(folder, cause):
    """A film is a hit if it has the one actor `star`, or if its `budget` is high. All else is noise."""
    rng, hit = np.random.default_rng(0), np.arange(240) % 2
    budget = rng.normal(size=240) + 8 * hit * (cause == "budget")
    films = [f"f{i},Title {i},{'hit' if hit[i] else 'flop'},{budget[i]},{rng.normal()}" for i in range(240)]
    cast = [f"a{a},f{i}" for i in range(240) for a in rng.integers(60, size=3)]
    cast += [f"star,f{i}" for i in np.flatnonzero(hit) if cause == "star"]
    (folder / "Film.csv").write_text("\n".join(["id,name,label,budget,length", *films]))
    (folder / "actor__in__film.csv").write_text("\n".join(["actor,film", *cast]))
    return folder


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize("cause", ["star", "budget"])
def test_explanations_find_a_planted_cause(cli, tmp_path, model, cause):
    cli.train("--dataset", planted(tmp_path, cause), "--model", model, "--epochs", 60 if model == "hagnn" else 400)
    for film in (1, 9, 33):
        text = cli.predict("--explain", f"title {film}")
        assert f"film f{film} (Title {film})\nprediction: hit" in text and "runner-up: flop" in text
        effect, *name = text.split("neighbour (" if cause == "star" else "column of film (")[1].splitlines()[1].split()
        assert name[-1] == cause and float(effect) > 0 and ", labelled hit" in text
    edit(tmp_path / "Film.csv", "Title 3,", "Title 1,")
    assert "is the name of f1, f3" in cli.refusal(
        cli.run, "--dataset", tmp_path, "--explain", "Title 1", module=predict
    )


def test_explaining_a_type_with_a_capital_letter(cli, tmp_path):
    graph = HeteroGraph({}, {("Film", "has", "Actor"): [range(20), [0, 1] * 10]}, "Film", torch.arange(20) % 2)
    train.train(graph, epochs=1, out=tmp_path / "run")
    cli.run = tmp_path / "run"
    assert cli.predict("--explain", "Actor:1").startswith("Actor 1\n")


def test_hagnn_scores_hidden_nodes():
    report = train.train(toy_graph(), task="inductive", epochs=40).report
    assert report["test"]["accuracy"] > report["baselines"]["linear model"]["accuracy"] > 0.34
