"""A run is saved whole or not at all."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from itertools import count

import numpy as np
import pytest
import torch
from conftest import ROOT

import predict
import train
from data import InputError, toy_graph
from hagnn_tools import catalog
from hagnn_tools.runs import files as run_files
from hagnn_tools.runs import model_file, predictions
from hagnn_tools.runs.training import History
from hagnn_tools.tables import scaling
from trained_run import Run

QUICK = ("--model", "msgcn", "--epochs", 2)
posix = pytest.mark.skipif(os.name != "posix", reason="uses signals or locks")


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@posix
def test_a_kill_at_any_step_leaves_one_whole_run(tmp_path):
    old, new = ({name: word for name in run_files.OUTPUT_FILES} for word in (b"old", b"new"))
    for last in count():
        (folder := tmp_path / str(last)).mkdir()
        for name, text in old.items():
            (folder / name).write_bytes(text)
        if not os.fork():
            steps = count()
            sys.addaudithook(lambda event, _: event.startswith(("os.", "open")) and next(steps) == last and os._exit(9))  # noqa: B023
            with run_files.claim(folder, run_files.OUTPUT_FILES, overwrite=True):
                run_files.write(folder, {name: lambda file: file.write(b"new") for name in new})
            os._exit(0)
        status = os.wait()[1]
        assert len(set(files(folder).values())) == 1 and "model.pt" in files(folder)
        with run_files.claim(folder, [], overwrite=False):  # the next use of the folder completes the move
            pass
        assert files(folder) in (old, new) and len(list(folder.iterdir())) == 4
        if not status:
            break
    assert last > 12 and files(folder) == new


@posix
def test_ctrl_c_lets_the_saving_finish(cli, monkeypatch):
    write, before = predictions.as_csv, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(predictions, "as_csv", lambda *a: (signal.raise_signal(signal.SIGINT), write(*a))[1])
    cli.train(*QUICK)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert set(files(cli.run)) == set(run_files.OUTPUT_FILES)


@posix
def test_two_processes_cannot_share_a_folder(tmp_path):
    with run_files.claim(tmp_path, run_files.OUTPUT_FILES, overwrite=False):
        command = [sys.executable, ROOT / "train.py", "--out", tmp_path, "--overwrite"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "another process is writing" in done.stderr


def test_a_full_disk_keeps_the_old_run(cli, monkeypatch):
    cli.train(*QUICK)
    before = files(cli.run)

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(model_file, "write", full)
    assert "No space left" in cli.refusal(*QUICK, "--seed", 1, "--out", cli.run, "--overwrite")
    assert files(cli.run) == before and len(list(cli.run.iterdir())) == 4


def test_save_leaves_no_file_of_another_run(cli):
    cli.train(*QUICK, "--runs", 2)
    results = files(cli.run)["results.json"]
    Run.load(cli.run).save(cli.run)
    assert files(cli.run)["results.json"] == results
    train.train(toy_graph(), epochs=1).save(cli.run)
    assert cli.predict() == (cli.run / "predictions.csv").read_text() and files(cli.run)["results.json"] != results


def test_a_zeroed_block_is_noticed(cli):
    cli.train(*QUICK)
    sound = (path := cli.run / "model.pt").read_bytes()
    for entry in (entry for entry in zipfile.ZipFile(path).infolist() if entry.file_size > 4000):
        start = entry.header_offset + 300
        path.write_bytes(sound[:start] + bytes(3000) + sound[start + 3000 :])
        assert path.read_bytes() == sound or "is damaged" in cli.refusal(cli.run, module=predict)


def test_a_sound_file_is_not_called_damaged(cli, monkeypatch):
    cli.train(*QUICK)
    with pytest.raises(InputError, match="'devise' is not a setting"):
        Run.load(cli.run, devise="cpu")

    def load(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes")

    monkeypatch.setattr(torch, "load", load)
    assert "out of memory" in cli.refusal(cli.run, module=predict)


def test_save_keeps_a_file_that_belongs_to_no_run(tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    with pytest.raises(InputError, match="holds predictions.csv, but no run"):
        train.train("toy", model="msgcn", epochs=1).save(tmp_path)
    assert files(tmp_path) == {"predictions.csv": b"mine"}


def test_the_model_is_on_disk_before_the_heads_are_ranked(tmp_path, monkeypatch):
    seen, link_rows = [], predictions.link_rows
    monkeypatch.setattr(predictions, "link_rows", lambda *a: (seen.append(files(tmp_path)), link_rows(*a))[1])
    train.train("toy", model="msgcn", link="writes", epochs=1, out=tmp_path)
    assert seen == [{name: files(tmp_path)[name] for name in ("model.pt", "results.json")}]


def test_a_half_moved_run_keeps_its_own_results(tmp_path):
    for seed, folder in ((1, tmp_path), (2, tmp_path / "new")):
        train.train("toy", model="msgcn", epochs=1, seed=seed, out=folder)
    (tmp_path / "new").rename(tmp_path / run_files.WHOLE)
    run = Run.load(tmp_path)
    assert run.config.seed == run.results["saved_seed"] == 2


@pytest.mark.parametrize("epochs_before", [2, 4, 5])
def test_an_interrupt_in_python_saves_and_is_raised(tmp_path, monkeypatch, epochs_before):
    record, calls = History.record, count()

    def interrupted(*arguments):
        if next(calls) == epochs_before:
            raise KeyboardInterrupt
        record(*arguments)

    monkeypatch.setattr(History, "record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train.train("toy", model="msgcn", epochs=4, runs=3, out=tmp_path)
    results = json.loads(files(tmp_path)["results.json"])
    assert results["interrupted"] and sum(len(run["history"]) for run in results["runs"]) == epochs_before
    assert results["mean"] == results["runs"][0]["test"]  # a later seed that was cut off does not count
    assert len(Run.load(tmp_path).predictions()) == 300


# ---------------------------------------------------------------- Grown graphs


def add_films(folder, order):
    rng = np.random.default_rng(0)
    more = {"film": [f"n{i},,,{1990 + i},99,colour" for i in range(20)]}
    more["actor__plays_in__film"] = [f"a{a:02},n{i}" for i in range(20) for a in 1 + rng.permutation(36)[:14]]
    for name, rows in more.items():
        header, *old = (folder / f"{name}.csv").read_text().splitlines()
        (folder / f"{name}.csv").write_text("\n".join([header, *(old + rows)[::order]]))
    return folder


@pytest.mark.parametrize(
    "flags", ["--model msgcn --samples 3 --new-nodes weighted", "--max-neighbors 3 --features target"]
)
def test_row_order_does_not_matter(cli, films, tmp_path, flags):
    cli.train("--dataset", films, "--epochs", 10, *flags.split())
    one, other = (add_films(shutil.copytree(films, tmp_path / str(order)), order) for order in (1, -1))
    assert cli.predict("--dataset", one) == cli.predict("--dataset", other) and "20 new nodes" in cli.err


def test_changed_edges_count_with_or_without_new_nodes(cli, films):
    cli.train("--dataset", films, "--model", "msgcn", "--epochs", 10, "--new-nodes", "weighted")
    before = cli.predict()
    with (films / "film__about__keyword.csv").open("a") as file:
        file.write("f01,heist\nf01,exile\n")
    edited = cli.predict("--dataset", films)
    assert edited != before and cli.predict("--dataset", add_films(films, 1)).startswith(edited)


@pytest.mark.parametrize("flags", ["--model hagnn", "--model msgcn --new-nodes weighted"])
def test_changed_features_count_with_or_without_new_nodes(cli, films, flags):
    cli.train("--dataset", films, "--epochs", 10, *flags.split())
    before = cli.predict().splitlines()[1]
    header, first, *rest = (films / "film.csv").read_text().splitlines()
    (films / "film.csv").write_text("\n".join([header, first.rsplit(",", 3)[0] + ",1700,500,colour", *rest]))
    assert cli.predict("--dataset", films).splitlines()[1] != before
    assert cli.predict("--dataset", add_films(films, 1)).splitlines()[1] != before


def test_a_run_holds_its_scaling(cli, films, monkeypatch):
    cli.train("--dataset", films, "--epochs", 3)
    monkeypatch.setattr(scaling, "fit", None)
    monkeypatch.setattr(scaling, "ROW_SIZE", 0.1)
    assert cli.predict("--dataset", films) == (cli.run / "predictions.csv").read_text()


def test_a_run_keeps_the_types_that_eq_2_chose(cli, films):
    """The keywords pass the threshold in training, and fall below it once 20 new films are there."""
    sizes = catalog.load(str(films)).num_nodes
    share = sizes["keyword"] / (sum(sizes.values()) + 10)
    cli.train("--dataset", films, "--epochs", 2, "--metapaths", "KFK", "--threshold", share)
    assert "keyword" in Run.load(cli.run).model.intra and "n19," in cli.predict("--dataset", add_films(films, 1))
    # The other way round: 9 venues pass in the graph without the hidden authors.
    cli.train("--task", "inductive", "--metapaths", "APA,VPV", "--epochs", 2, "--threshold", 9 / 1500)
    assert "venue" in Run.load(cli.run).model.intra
