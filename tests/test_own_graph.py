"""What a user reads after a run: its scores, baselines, warnings and explanations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import edit
from sklearn import metrics as oracle
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer, normalize

import predict
import train
from data import HeteroGraph, split_nodes, toy_graph
from hagnn_tools.settings import Config
from hagnn_tools.tasks import baselines, decisions
from hagnn_tools.tasks.classification import hide_half, signs_of_trouble


def test_the_linear_baseline_is_a_logistic_regression_whatever_the_settings():
    rng, y = np.random.default_rng(0), np.arange(900) % 3 // 2
    club, x = np.where(rng.random(900) < 0.5, y, rng.integers(9, size=900)), rng.normal(size=(900, 5)) + y[:, None] / 2
    graph = split_nodes(HeteroGraph({"a": x}, {("b", "has", "a"): [club, range(900)]}, "a", y), 0)
    scores, X = train.train(graph, epochs=1).report["baselines"], np.c_[x, np.eye(9)[club]]
    known, test = graph.split["train"], graph.split["test"]
    want = LogisticRegression().fit(X[known], y[known]).score(X[test], y[test])
    assert scores["linear model"]["accuracy"] == pytest.approx(want, abs=0.02) and want > 0.8
    assert scores["majority class"]["accuracy"] == pytest.approx(2 / 3)
    for other in (dict(model="msgcn", preset="paper"), dict(features="ids")):
        assert train.train(graph, epochs=1, **other).report["baselines"] == scores


@pytest.mark.parametrize("scale", [0.0, 3.0])
def test_the_linear_baseline_takes_the_penalty_that_validates_best(scale, monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    x = rng.normal(size=(600, 200))
    x[:, 0] += scale * y
    graph = split_nodes(HeteroGraph({"a": x}, {("a", "r", "a"): [[0], [1]]}, "a", y), 0)
    seen, scores, val = [], decisions.scores, graph.split["val"]
    monkeypatch.setattr(decisions, "scores", lambda *a: (seen.append(scores(*a)["accuracy"]), scores(*a))[1])
    p, _ = baselines.linear_model(graph, graph, False)
    assert (p[val].argmax(1) == graph.y[val]).double().mean() == max(seen) > min(seen)


def test_confidence_is_fitted_on_the_validation_nodes():
    """The training nodes' feature tells their class, and the others' is right six times in ten."""
    i = np.arange(900)
    y, told = i % 2, np.where((i < 300) | (i % 10 < 6), i % 2, 1 - i % 2)
    split = {"train": i < 300, "val": (i >= 300) & (i < 600), "test": i >= 600}
    run = train.train(HeteroGraph({"a": np.eye(2)[told]}, {("a", "r", "a"): [i, i]}, "a", y, split), epochs=5)
    assert np.mean([confidence for *_, confidence in run.predictions()]) == pytest.approx(0.6, abs=0.02)


def test_certainty_is_that_of_the_least_certain_answer():
    p = torch.tensor([[0.9, 0.4, 0.2], [0.7, 0.99, 0.1]])
    assert decisions.certainty(p, p > 0.5).sigmoid().tolist() == pytest.approx([0.6, 0.7])


def test_only_rare_labels_start_at_their_share():
    i = np.arange(100)
    y = np.c_[i >= 0, i < 30, i < 5]
    graph = HeteroGraph({}, {("a", "r", "a"): [i, i]}, "a", y, {"train": i})
    assert decisions.label_prior(graph, [0, 1, 2], Config()).sigmoid().tolist() == pytest.approx([0.5, 0.5, 0.05])


def test_training_and_validation_nodes_are_the_last_to_be_hidden():
    i = np.arange(100)
    split = {"train": i < 30, "val": (i >= 30) & (i < 40), "test": i >= 40}
    old, grown = hide_half(HeteroGraph({}, {("a", "r", "a"): [i, i]}, "a", i % 2, split), 0)
    assert [len(old.split[part]) for part in split] == [30, 10, 10] and len(grown.split["test"]) == 50


def test_the_saved_seed_is_the_one_that_validates_best(cli):
    results = cli.train("--model", "msgcn", "--epochs", 3, "--runs", 4)
    scores = [run["val"]["micro_f1"] for run in results["runs"]]
    assert scores[results["saved_seed"]] == max(scores) > min(scores)


def test_signs_of_trouble():
    graph = split_nodes(toy_graph(), 0)
    right = F.one_hot(graph.y).bool()
    assert not list(signs_of_trouble(graph, right))
    (warning,) = signs_of_trouble(graph, right & torch.tensor([True, False, True]))
    assert warning == "the model never predicts 1 of the classes, such as 'learning'"
    (warning,) = signs_of_trouble(replace(graph, classes=[*graph.classes, "art"]), F.pad(right, (0, 1)))
    assert warning == "no training node has 1 of the classes, such as 'art'"
    marked = replace(graph, columns={"author": ["latest", "test_mask", "part=train"]})
    assert [text.split()[1] for text in signs_of_trouble(marked, right)] == ["'test_mask'", "'part'"]


@pytest.mark.parametrize("flags", ["--model hagnn", "--model msgcn", "--task inductive", "--dataset several"])
def test_every_reported_score_follows_from_the_written_files(cli, films, flags):
    for genre in ("comedy", "drama"):
        (films / "film.csv").write_text((films / "film.csv").read_text().replace(f",{genre},", f",{genre}|light,", 20))
    report = cli.train("--epochs", 12, *(films if word == "several" else word for word in flags.split()))["runs"][0]
    for part in ("test",) if "inductive" in flags else ("val", "test"):
        rows = [row for row in cli.rows() if row["split"] == part]
        classes = MultiLabelBinarizer(classes=[name[2:] for name in rows[0] if name.startswith("p_")])
        true, said = (classes.fit_transform(row[key].split("|") for row in rows) for key in ("label", "prediction"))
        want = {f"{kind}_f1": oracle.f1_score(true, said, average=kind) for kind in ("macro", "micro")}
        want["accuracy"] = oracle.accuracy_score(true, said)
        assert {key: report[part][key] for key in want} == pytest.approx(want) and want["accuracy"] < 1
    assert f"test micro-F1  {100 * want['micro_f1']:6.2f}" in cli.out


def test_clustering_is_of_the_test_nodes():
    """The training nodes' features tell their class, and the test nodes' another grouping."""
    i = np.arange(240)
    y, group = i % 3, np.where(i < 180, i % 3, np.where(i % 5 < 3, i % 3, i // 3 % 3))
    split = {"train": i < 120, "val": (i >= 120) & (i < 180), "test": i >= 180}
    graph = HeteroGraph({"a": np.eye(3)[group]}, {("a", "r", "a"): [i, i]}, "a", y, split)
    run = train.train(graph, epochs=20)
    clusters = KMeans(3, n_init=10, random_state=0).fit_predict(normalize(run.outputs()["a"][0][180:]))
    assert run.report["test"]["nmi"] == pytest.approx(oracle.normalized_mutual_info_score(y[180:], clusters))
    assert run.report["test"]["ari"] == pytest.approx(oracle.adjusted_rand_score(y[180:], clusters))
    assert run.report["test"]["nmi"] < 0.6


def test_the_validation_loss_is_the_validation_nodes():
    run = train.train("toy", model="msgcn", epochs=5)
    val, p = run.graph.split["val"], run.outputs()["author"][1]
    best = run.report["history"][run.report["best_epoch"] - 1]
    assert best["val_loss"] == pytest.approx(oracle.log_loss(run.graph.y[val], p[val].numpy()), rel=1e-4)


def test_the_command_shows_baselines_and_the_epoch_limit(cli, films):
    linear = cli.train("--dataset", films, "--epochs", 3)["runs"][0]["baselines"]["linear model"]["accuracy"]
    assert f"   linear model: {100 * linear:.2f}" in cli.out and "majority class: 3" in cli.out
    assert "still improving at the last epoch; raise --epochs" in cli.out
    cli.train("--dataset", films, "--model", "msgcn", "--patience", 2)
    assert "still improving" not in cli.out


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
    hits = sorted(cli.rows()[1::2], key=lambda row: -float(row["p_hit"]))
    for film in (int(row["id"][1:]) for row in hits[:60:20]):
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
