import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, edit, same_weights

import predict
import train
from data import atomic, split_nodes, toy_graph
from hagnn_variants import VARIANTS
from trained_run import OUTPUT_FILES, Run


def test_default_command_learns_the_toy_graph(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout.split("test macro-F1")[1].split()[0]) > 90
    assert "Warning" not in done.stderr and "epoch 1" in done.stderr and not list(tmp_path.iterdir())


def test_toy_labels_need_the_graph():
    graph = toy_graph()
    bare = replace(graph, edge_index_dict={r: e[:, :0] for r, e in graph.edge_index_dict.items()})
    assert train.train(bare, epochs=30).report["test"]["accuracy"] < 0.5


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_results_repeat_from_their_config(cli, model, preset):
    results = cli.train(
        "--model", model, "--preset", preset, "--epochs", 3, "--seed", 4, "--runs", 2, "--device", "cpu"
    )
    scores = [run["test"]["macro_f1"] for run in results["runs"]]
    assert (results["mean"]["macro_f1"], results["std"]["macro_f1"]) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )
    assert [run["seed"] for run in results["runs"]] == [4, 5] and {"nmi", "ari"} < set(results["mean"])
    again = train.train(toy_graph(), **results["config"] | {"seed": 5}).report
    assert all(again[key] == results["runs"][1][key] for key in ("history", "test", "best_epoch"))


def test_early_stopping_restores_the_best_weights():
    settings = dict(model="msgcn", lr=0.2, patience=5, stop_on="loss", device="cpu")
    run = train.train(toy_graph(), **settings)
    losses = [epoch["val_loss"] for epoch in run.report["history"]]
    assert len(losses) - 5 == run.report["best_epoch"] == np.argmin(losses) + 1
    assert same_weights(run, train.train(toy_graph(), **settings, epochs=run.report["best_epoch"]))


def test_optimizer_is_adam_with_an_average():
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    optimizer, seen = train.Optimizer(ours, train.Config(lr=0.1, weight_decay=0.01, average=0.5)), []
    reference = torch.optim.Adam(theirs.parameters(), 0.1, weight_decay=0.01)
    for x in torch.randn(3, 3):
        reference.zero_grad()
        for model, stepper in ((ours, optimizer), (theirs, reference)):
            model(x).square().sum().backward()
            stepper.step()
        seen.append(theirs.weight.detach().clone())
    with optimizer.averaged():
        torch.testing.assert_close(ours.weight, (seen[0] + seen[1]) / 4 + seen[2] / 2)
    torch.testing.assert_close(ours.weight, seen[2])


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_test_labels_do_not_change_the_weights(model):
    graph = split_nodes(toy_graph(), 0)
    other = replace(graph, y=graph.y.index_fill(0, graph.split["test"], 0))
    assert same_weights(*(train.train(g, model=model, epochs=3, device="cpu") for g in (graph, other)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset imbd", "toy, imdb, dblp"),
        ("--beta 1.5", "--beta must be from 0 to 1"),
        ("--lr nan", "--lr must be"),
        ("--epochs 0", "--epochs must be"),
        ("--heads two", "--heads"),
        ("--variant half", "wo-inter"),
        ("--metapaths APV", "not closed"),
        ("--metapaths AVA", "no relation joins author and venue"),
        ("--fusion mean", "--fusion needs --model msgcn"),
        ("--task link", "--link"),
        ("--link cites", "author__writes__paper"),
        ("--task inductive", "--model msgcn"),
        ("--lr 1e9", "the loss is not finite"),
        ("--lr 1e9 --link writes", "the loss is not finite"),
        ("--device cuda", "no GPU"),
    ],
)
def test_bad_flags(cli, arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in cli.refusal(*arguments.split())


def test_out_is_checked_first_and_never_overwritten_unasked(cli, films):
    assert "cannot be written" in cli.refusal("--out", films / "film.csv" / "run") and "epoch" not in cli.err
    assert "holds a dataset" in cli.refusal("--dataset", films, "--out", films)
    cli.train("--epochs", 1)
    before = (cli.run / "model.pt").read_bytes()
    assert "--overwrite" in cli.refusal("--out", cli.run) and (cli.run / "model.pt").read_bytes() == before
    assert cli.call(train, "--out", cli.run, "--epochs", 2, "--overwrite") == 0
    assert (cli.run / "model.pt").read_bytes() != before and {f.name for f in cli.run.iterdir()} == set(OUTPUT_FILES)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(OSError), atomic(path) as file:
        file.write(b"new")
        raise OSError
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_keeps_the_best_model(cli, tmp_path):
    command = [sys.executable, ROOT / "train.py", "--epochs", "9999", "--patience", "9999", "--out", tmp_path / "run"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background shell ignores it)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=default) as process:
        next(line for line in process.stderr if "epoch 1" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and process.wait() == 130
    cli.run = tmp_path / "run"
    assert json.loads((cli.run / "results.json").read_text())["runs"][0]["interrupted"]
    assert cli.predict() == (cli.run / "predictions.csv").read_text()


@pytest.mark.parametrize("flags", [*(f"--variant {v}" for v in VARIANTS), "--model msgcn", "--max-neighbors 3"])
def test_predict_reproduces_and_explains(cli, films, flags):
    cli.train("--dataset", films, "--epochs", 3, *flags.split())
    shutil.rmtree(films)
    assert cli.predict() == (cli.run / "predictions.csv").read_text()
    with np.load(cli.run / "embeddings.npz") as saved:
        assert saved["ids"][0] == "f01" and len(saved["embeddings"]) == 90
    text = cli.predict("--explain", "f01")
    assert "film f01 (The Accidental Harbour)\nprediction: " in text
    assert ("actor__plays_in__film" if "msgcn" in flags else "no fused graph" if "wo-intra" in flags else "δ̃") in text
    assert cli.predict("--explain", "keyword:spy").startswith("keyword spy")
    assert "no node has" in cli.refusal(cli.run, "--explain", "f99", module=predict)


def test_explained_attention_is_what_the_model_used(cli, films):
    cli.train("--dataset", films, "--epochs", 3)
    rows = cli.predict("--explain", "f05").split("original graph")[1].splitlines()[2:]
    run = Run.load(cli.run)
    run.model.eval()(v := run.model.nodes["film"][4:5])  # the pruned pass, with its own numbering
    _, graphs = run.model.fields[v]
    alpha = run.model.inter[-1].attention.alpha(0, graphs[-1].pattern.indices).mean(1)
    assert [float(row.split()[0]) for row in rows] == pytest.approx(sorted(alpha.tolist())[::-1], abs=1e-4)


def grow(films):
    """Add a linked film, a lone one and an actor, and turn the old rows round."""
    header, *rows = (films / "film.csv").read_text().splitlines()
    (films / "film.csv").write_text("\n".join([header, "new,,,1800,90,", "lone,,,2000,90,", *rows[::-1]]))
    edit(films / "film__about__keyword.csv", "\n", "\nnew,spy\nnew,heist\nnew,ransom\n")


def table(text):
    return {row["id"]: row for row in csv.DictReader(io.StringIO(text))}


@pytest.mark.parametrize("flags", ["--model msgcn", "--model msgcn --features ids", "--model hagnn"])
def test_grown_graph(cli, films, flags):
    cli.train("--dataset", films, "--epochs", 60, *flags.split())
    before = table(cli.predict())
    assert table(cli.predict("--dataset", films)) == before
    grow(films)
    after = table(cli.predict("--dataset", films))
    assert after["new"]["prediction"] == "thriller" and "2 new nodes" in cli.err and "1 had no known" in cli.err
    assert cli.predict("--dataset", films, "--explain", "new").count("keyword ") == 3
    edit(films / "actor__plays_in__film.csv", "\n", "\nnewcomer,new\n")
    if "msgcn" in flags:
        assert {k: after[k] for k in before} == before
        assert table(cli.predict("--dataset", films, "--new-nodes", "forward"))["new"]["prediction"] == "thriller"
    else:
        assert "cannot embed the 1 new ones, such as 'newcomer'" in cli.refusal(
            cli.run, "--dataset", films, module=predict
        )
    edit(films / "film.csv", "minutes", "hours")
    assert "had the features" in cli.refusal(cli.run, "--dataset", films, module=predict)


def test_formulas_stay_text(cli, films):
    text = (films / "film.csv").read_text()
    (films / "film.csv").write_text(
        text.replace("comedy", "=A1").replace("drama", "@x").replace("thriller", "+1") + "-2+3,,,,,\n"
    )
    cli.train("--dataset", films, "--epochs", 1)
    rows = table(cli.predict())
    assert "'-2+3" in rows and {row["prediction"] for row in rows.values()} <= {"'=A1", "'@x", "'+1"}


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_foreign_model_files_are_refused(cli, tmp_path):
    assert "no model.pt" in cli.refusal(tmp_path, module=predict)
    for saved, message in (
        ({"format": 99}, "newer release"),
        (Payload(tmp_path / "ran"), "not a model"),
        ([1], "not a model"),
    ):
        torch.save(saved, tmp_path / "model.pt")
        assert message in cli.refusal(tmp_path, module=predict)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "saved", sorted((ROOT / "tests" / "saved_runs").glob("*/*")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_runs_of_every_format_still_open(cli, saved):
    cli.run = saved
    got, want = (
        list(csv.reader(text.splitlines()))[1:] for text in (cli.predict(), (saved / "predictions.csv").read_text())
    )
    assert [row[:2] for row in got] == [row[:2] for row in want]
    assert [float(row[2]) for row in got] == pytest.approx([float(row[2]) for row in want], abs=2e-4)


def test_wheel_works_outside_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "requirements.txt", ROOT / "README.md"]:
        shutil.copy(file, source)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--target", site := tmp_path / "site", *tmp_path.glob("*.whl")],
        check=True,
    )
    assert {f.name for f in site.glob("*.py")} == {f.name for f in ROOT.glob("*.py")}
    how = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True, capture_output=True, text=True)
    subprocess.run([site / "bin" / "hagnn-train", "--epochs", "2", "--out", "run"], **how)
    assert (
        subprocess.run([site / "bin" / "hagnn-predict", "run"], **how).stdout
        == (tmp_path / "run" / "predictions.csv").read_text()
    )
