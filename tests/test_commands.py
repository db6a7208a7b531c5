import copy
import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, edit, neighbor_sets, same_weights
from test_hagnn import VARIANTS, head

import predict
import train
from data import split_nodes, toy_graph
from hagnn_tools import presets
from hagnn_tools.runs import planning
from hagnn_tools.runs.files import OUTPUT_FILES
from hagnn_tools.runs.training import History
from hagnn_tools.settings import Config, names_in
from hagnn_tools.shell import Progress
from trained_run import Run


def test_default_command_learns_the_toy_graph(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout.split("test macro-F1")[1].split()[0]) > 80
    assert "Warning" not in done.stderr and "epoch 1" in done.stderr and not list(tmp_path.iterdir())


def test_toy_labels_need_the_graph():
    graph = toy_graph()
    bare = replace(graph, edge_index_dict={r: e[:, :0] for r, e in graph.edge_index_dict.items()})
    assert train.train(bare, epochs=30).report["test"]["accuracy"] < 0.6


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
    again = train.train(toy_graph(), **results["config"] | {"seed": 5, "runs": 1}).report
    assert all(again[key] == results["runs"][1][key] for key in ("history", "test", "best_epoch"))


def test_early_stopping_restores_the_best_weights():
    settings = dict(model="msgcn", lr=0.2, patience=5, stop_on="loss", device="cpu")
    run = train.train(toy_graph(), **settings)
    losses = [epoch["val_loss"] for epoch in run.report["history"]]
    assert len(losses) - 5 == run.report["best_epoch"] == np.argmin(losses) + 1
    assert same_weights(run, train.train(toy_graph(), **settings, epochs=run.report["best_epoch"]))


@pytest.mark.parametrize("given", [dict(weight_decay=0.01), dict(penalty=1.8)])
def test_the_loop_is_adam_with_an_average(given):
    """On the mean loss of 180 nodes, either setting is a weight decay of 0.01."""
    config = presets.configure(
        toy_graph(), model="msgcn", lr=0.01, average=0.5, dropout=0, epochs=3, device="cpu", **given
    )
    config = replace(config, stop_on="loss")
    task = planning.make_task(toy_graph(), config)
    ours = planning.plan(task, config, print).build()
    theirs, seen, losses, nodes = copy.deepcopy(ours), [], [], task.graph.split["train"]
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=0.01, eps=1e-8 / 180)
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(theirs(nodes), task.graph.y[nodes]))
        losses[-1].backward()
        optimizer.step()
        seen.append(theirs.W1.weight.detach().clone())
    report = train.fit(ours, task, config, Progress(quiet=True))
    assert report["best_epoch"] == 3 and [e["loss"] for e in report["history"]] == pytest.approx(
        [x.item() for x in losses]
    )
    torch.testing.assert_close(ours.W1.weight, (seen[0] + seen[1]) / 4 + seen[2] / 2)


def history_of(val_losses, monkeypatch, **settings):
    monkeypatch.setattr("time.perf_counter", iter([0, 1, 3, 5, 7, *range(20, 999, 9)]).__next__)
    history, left = History(Config(stop_on="loss", **settings), Progress(quiet=True)), iter(val_losses)
    with history.until_ctrl_c():
        while not history.finished():
            history.record(torch.nn.Identity(), 1.0, next(left), {"micro_f1": 0.5})
    return history.facts


def test_an_epochs_time_is_the_median(monkeypatch):
    facts = history_of([5, 4, 3, 2, 1], monkeypatch, epochs=5)
    assert (facts["epoch_seconds"], facts["training_seconds"]) == (2, 20)


def test_more_epochs_are_advised_only_while_they_gain(monkeypatch):
    falling, flat = (1 - step * np.arange(40) for step in (0.01, 1e-5))
    assert history_of(falling, monkeypatch, epochs=40)["still_improving"]
    assert not history_of(flat, monkeypatch, epochs=40)["still_improving"]


def test_stopping_on_the_score():
    report = train.train(toy_graph(), model="msgcn", lr=0.05, epochs=150, stop_on="score").report
    merits = [(epoch["val_micro_f1"], -epoch["val_loss"]) for epoch in report["history"]]
    assert report["best_epoch"] == merits.index(max(merits)) + 1 != np.argmax([m[1] for m in merits]) + 1


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ({}, "lr=.1 weight_decay=.1 penalty=9 average=0 features='ids' scale='none' row_sum=1 hidden=8 dropout=.1"),
        ({}, "heads=2 head_dim=2 intra_layers=2 inter_layers=2 beta=.9 type_bias=2 slope=.5 threshold=.5"),
        ({}, "own_dropout=.2 attention_dropout=.7 label_smoothing=.7 message_size=3 unit_logits=True metapaths='APA'"),
        ({}, "delta='even' delta='linear' max_neighbors=2"),
        ({"model": "msgcn"}, "hidden=8 dropout=.1 fusion='mean' degree_shares=True drop_input=False merge='all'"),
        ({"model": "msgcn", "degree_shares": True}, "own_share=False"),
        ({"link": "writes", "negatives": "one"}, "near_negatives=.7 seed=1 negatives='all'"),
        ({"several": True}, "positive_weight=5 features='target'"),
        ({"model": "msgcn", "features": "target"}, "content='random' output_bias=True"),
    ],
)
def test_every_option_reaches_the_training(base, changes):
    graph, base = toy_graph(), dict(base)
    if base.pop("several", False):
        graph = replace(graph, y=torch.stack([graph.y > 0, graph.y < 2, graph.y == 1], 1))
    if "link" in base:  # so that some papers lie two steps from an author
        graph.edge_index_dict["author", "knows", "author"] = torch.stack([torch.arange(300), torch.arange(300).roll(1)])
    small = {} if "model" in base else dict(intra_layers=1, inter_layers=1, metapaths="APTPA")

    def history(**change):
        config = presets.configure(graph, **small | base | change, epochs=3, device="cpu")
        return train.train_once(graph, config, Progress(quiet=True)).report["history"]

    plain = history()
    assert plain == history()
    for change in changes.split():
        assert history(**eval(f"dict({change})")) != plain, change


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
        ("--metapaths APV", "not a closed"),
        ("--metapaths AVA", "no such relation joins author and venue"),
        ("--fusion mean", "--fusion needs --model msgcn"),
        ("--fusion mean --dataset toy --task classify --runs 1 --beta 0.3", "--fusion needs --model msgcn"),
        ("--model msgcn --beta 0.5", "--beta needs --model hagnn"),
        ("--near-negatives 0.5", "--near-negatives needs --task link"),
        ("--link writes --near-negatives 0.5 --negatives all", "--negatives one"),
        ("--positive-weight 3", "--positive-weight needs nodes with several labels"),
        ("--variant wo-sw --beta 0.5", "would change nothing"),
        ("--scale columns", "standard, none"),
        ("--task link", "--link"),
        ("--link cites", "author__writes__paper"),
        ("--label genre", "in CSV files"),
        ("--stop-on recall", "link"),
        ("--negatives all", "link"),
        ("--lr 1e9", "the loss is not finite"),
        ("--lr 1e9 --link writes", "the loss is not finite"),
        ("--device cuda", "no GPU"),
    ],
)
def test_bad_flags(cli, arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in cli.refusal(*arguments.split())


def test_help_starts_with_the_basics_and_shows_only_defaults_that_hold(capsys):
    with pytest.raises(SystemExit):
        train.command(["--help"])
    text = capsys.readouterr().out
    flags = re.findall(r"^  --([\w-]+)", text, re.M)
    assert flags[:2] == ["model", "dataset"] and flags.index("out") < 10 and len(text.splitlines()) < 100
    assert {flag.replace("-", "_") for flag in flags} > names_in(Config) and "the share of structure" in text
    shown = dict(re.findall(r"^  --([\w-]+)(?:(?!\n  --).)*?\(default:\s+(\S+)\)", text, re.M | re.S))
    del shown["dataset"], shown["task"], shown["benchmark"]  # a run puts what it found in their place
    for run in ({}, {"model": "msgcn"}, {"link": "writes"}, {"benchmark": "imdb"}):
        config = presets.configure(toy_graph(), **run)
        assert all(str(getattr(config, f.replace("-", "_"))) == shown[f] for f in shown.keys() - run.keys())
    assert len(shown) > 10


def test_python_takes_a_name_or_a_path_and_speaks_of_keywords(films, capsys):
    by_name, by_graph = (train.train(source, epochs=3, device="cpu") for source in ("toy", toy_graph()))
    assert same_weights(by_name, by_graph) and by_name.config == replace(by_graph.config, dataset="toy")
    run, said = train.train(films, epochs=2), capsys.readouterr()
    assert "raise `epochs`" in said.err and "read as categories" in said.err and " --" not in said.err and not said.out
    assert "test: macro-F1" in repr(run) and "type film: 90 nodes" in repr(run.graph)
    assert len(repr(run) + repr(run.graph)) < 600
    with pytest.raises(ValueError, match='`fusion` needs `model="msgcn"`'):
        train.train("toy", fusion="mean")


@pytest.mark.parametrize("where", ["terminal", "notebook"])
def test_progress_updates_one_line_without_escape_codes(where, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: where == "terminal")
    if where == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    (progress := Progress()).update("a long line of progress")
    progress.say("done")
    screen, text = "", capsys.readouterr().err
    for part in text.removesuffix("\n").split("\r"):
        screen = part + screen[len(part) :]
    assert screen.rstrip() == "done" and "a long line" in text and "\033" not in text


def test_out_is_checked_first_and_never_overwritten_unasked(cli, films):
    assert "cannot be written" in cli.refusal("--out", films / "film.csv" / "run") and "epoch" not in cli.err
    assert "holds a dataset" in cli.refusal("--dataset", films, "--out", films)
    cli.train("--epochs", 1)
    before = (cli.run / "model.pt").read_bytes()
    assert "--overwrite" in cli.refusal("--out", cli.run) and (cli.run / "model.pt").read_bytes() == before
    assert cli.call(train, "--out", cli.run, "--epochs", 2, "--overwrite") == 0
    assert (cli.run / "model.pt").read_bytes() != before and {f.name for f in cli.run.iterdir()} == set(OUTPUT_FILES)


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


def test_explained_attention_is_the_papers(cli, films):
    cli.train("--dataset", films, "--epochs", 10, "--slope", 0.2, "--inter-layers", 1, "--lr", 0.1, "--device", "cpu")
    rows = cli.predict("--explain", "f05").split("original graph")[1].splitlines()[2:]
    model, around = (run := Run.load(cli.run, plain=True, device="cpu")).model, neighbor_sets(run.graph)
    h, v = dict(zip(around, model.intra_phase(model.project({})).detach(), strict=True)), ("film", 4)
    heads = [head(model.inter[0], k, h, v, around[v] | {v})[0] for k in range(8)]
    want = {f"{t} {run.graph.ids[t][i]}": sum(alpha[t, i].item() for alpha in heads) / 8 for t, i in heads[0]}
    assert {" ".join(row.split()[1:3]): float(row.split()[0]) for row in rows} == pytest.approx(want, abs=1e-4)


def grow(films):
    """Add a linked film, a lone one and an actor, and turn the old rows round."""
    header, *rows = (films / "film.csv").read_text().splitlines()
    (films / "film.csv").write_text("\n".join([header, "new,,,,,", "lone,,,1800,90,", *rows[::-1]]))
    edit(films / "film__about__keyword.csv", "\n", "\nnew,spy\nnew,heist\nnew,ransom\n")


def table(text):
    return {row["id"]: row for row in csv.DictReader(io.StringIO(text))}


@pytest.mark.parametrize("flags", ["--model msgcn --content random", "--model msgcn --features ids", "--model hagnn"])
def test_grown_graph(cli, films, flags):
    cli.train("--dataset", films, "--epochs", 60, *flags.split(), *["--new-nodes=weighted"] * ("msgcn" in flags))
    before = table(cli.predict())
    assert table(cli.predict("--dataset", films)) == before
    grow(films)
    after = table(cli.predict("--dataset", films))
    assert after["new"]["prediction"] == "thriller" and "2 new nodes" in cli.err and "1 had no known" in cli.err
    assert "keyword ransom" in cli.predict("--dataset", films, "--explain", "new")
    edit(films / "actor__plays_in__film.csv", "\n", "\nnewcomer,new\n")
    if "msgcn" in flags:
        assert {k: after[k] for k in before} == before
        assert table(cli.predict("--dataset", films, "--new-nodes", "forward"))["new"]["prediction"] == "thriller"
    else:
        assert table(cli.predict("--dataset", films))["new"]["prediction"] == "thriller"
        assert "1 new nodes without features got a neutral vector" in cli.err
    edit(films / "film.csv", "minutes", "hours")
    assert "trained on 'minutes', which is missing" in cli.refusal(cli.run, "--dataset", films, module=predict)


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
@pytest.mark.parametrize("path", ["--plain", "--no-plain"])
def test_runs_of_every_format_still_open(cli, films, saved, path):
    """Each folder holds what its own release predicted; grown.csv is for the films with two more."""
    cli.run = saved
    for name, lines in {
        "film": "new,,,2031,95,colour\nlone,,,1800,,\n",
        "film__about__keyword": "new,spy\nnew,heist\nnew,ransom\n",
    }.items():
        with (films / f"{name}.csv").open("a") as file:
            file.write(lines)
    for file in saved.glob("*.csv"):
        text = cli.predict(path, *["--dataset", films] * (file.name == "grown.csv"))
        got, want = (list(csv.reader(x.splitlines()))[1:] for x in (text, file.read_text()))
        assert "as written" not in cli.err
        assert [row[:2] for row in got] == [row[:2] for row in want]
        assert [float(row[2]) for row in got] == pytest.approx([float(row[2]) for row in want], abs=2e-4)
    assert repr(Run.load(saved)) and "prediction: " in cli.predict("--explain", want[0][0])


def test_wheel_works_outside_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "requirements.txt", ROOT / "README.md"]:
        shutil.copy(file, source)
    shutil.copytree(ROOT / "hagnn_tools", source / "hagnn_tools")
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
