"""Every experiment in quick mode, and the promises that the docs make about the code."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from dataclasses import replace
from functools import reduce

import pytest
import torch
from conftest import ROOT, doc_program, run_beside_copies

from data import split_nodes, toy_graph


def script(name, *arguments, before=""):
    code = f"import runpy, sys; sys.path.insert(0, '.'); {before}runpy.run_path('{name}.py', run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=ROOT / "experiments", capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("name", "tables", "pictures"),
    [
        ("hagnn_paper", 16, 3),
        ("msgcn_paper", 5, 4),
        ("benchmark", 7, 0),
        ("extension", 1, 0),
        ("own_graphs", 4, 0),
        ("tuning", 4, 0),
    ],
)
def test_quick_mode(name, tables, pictures, tmp_path):
    done = script(name, "all", "--quick", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n| --- |") == tables and len(list(tmp_path.glob("*.png"))) == pictures


def test_resuming_and_working_without_the_plot_extra(tmp_path):
    first, second = (
        script("msgcn_paper", "fig7", "--quick", "--out", tmp_path, before="sys.modules['matplotlib'] = None; ")
        for _ in "12"
    )
    assert "| A, B, C |" in first.stdout and first.stdout == second.stdout
    assert "training on" in first.stderr and "training on" not in second.stderr
    assert first.returncode == 2 and '".[plot]"' in first.stderr


def test_the_extension_keeps_out_a_nodes_own_label_and_all_but_training_labels(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    extension, graph = importlib.import_module("extension"), split_nodes(toy_graph(), 0)
    means, (a, *others) = extension.means_along_paths(graph), graph.split["train"].tolist()
    b = next(v for v in others if graph.y[v] != graph.y[a])

    def inputs(nodes, labels):
        return extension.label_inputs(replace(graph, y=graph.y.index_put((nodes,), labels)), means)

    before, unseen = extension.label_inputs(graph, means), torch.cat([graph.split["val"], graph.split["test"]])
    assert torch.equal(inputs(unseen, graph.y[unseen].roll(1)), before)
    change = (inputs(torch.tensor([a]), graph.y[[b]]) - before).abs()
    centring = 1 / (1 + len(others))  # every node's input is centred on the mean training label
    assert change[a].max() == pytest.approx(centring, abs=1e-5) and change.max() > 5 * centring


def test_learning_curves(cli):
    cli.train("--epochs", 3, "--runs", 2)
    assert script("curves", cli.run).returncode == 0 and (cli.run / "curves.png").stat().st_size > 10_000


def test_the_map_of_equations_is_true():
    page = (ROOT / "docs" / "paper-to-code.md").read_text(encoding="utf-8")
    for name in re.findall(r"`((?:hagnn|msgcn|graph_ops|hagnn_tools|data|train)\.(?!py`)[\w.]+)`", page):
        assert pkgutil.resolve_name(name)
    for model, last in (("hagnn", 16), ("msgcn", 13)):
        for n in range(1, last + 1):
            (name,) = re.findall(rf"^\| Eq\. {n} \|[^|]*\| `{model}\.([\w.]+)`", page, re.M)
            source = inspect.getsource(reduce(getattr, name.split("."), importlib.import_module(model)))
            assert re.search(rf"Eq\. (\d+(, |-))?{n}\b", source), (model, n)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_a_model_file_works_in_an_empty_folder(model, tmp_path):
    program = doc_program("walkthrough.md", "field = ")
    assert len(program.strip().splitlines()) <= 20
    if model == "msgcn":  # as the page says
        program = program.replace("hagnn", "msgcn").replace("HAGNN", "MSGCN").replace("metapaths, ", "")
    assert float(run_beside_copies(tmp_path, program, model, "graph_ops").split()[-1]) > 0.9
