"""The lab's notebook runs and gives its stored figures, and the toy graph is one where every part matters."""

import re
import shutil

import nbformat
import pytest
from conftest import ROOT
from nbclient import NotebookClient

import train


def printed(notebook):
    return "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", []))


def scores(notebook):
    return {name: float(mean) for name, mean in re.findall(r"^(.*): (?:micro-F1 )?(\d+\.\d)", printed(notebook), re.M)}


def test_the_notebook_runs_as_in_colab(real_data, tmp_path):
    """From an empty folder, with a stand-in for Colab's upload of the project's zip."""
    stored, notebook = (nbformat.read(ROOT / "docs" / "lab.ipynb", 4) for _ in range(2))
    shutil.copytree(ROOT / "hagnn_tools", project := tmp_path / "zipped" / "project" / "hagnn_tools")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, project.parent)
    archive = shutil.make_archive(tmp_path / "project", "zip", tmp_path / "zipped")
    colab = f"""import sys, types
sys.modules["google"] = types.ModuleType("google")
sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(upload=lambda: [{archive!r}]))"""
    for cell in notebook.cells:  # two of the stored five seeds, to keep CI short
        cell.source = cell.source.replace("runs=5", "runs=2")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(colab))
    notebook.cells.append(nbformat.v4.new_code_cell("assert Path(hagnn.__file__).parent.name == 'project'"))
    (folder := tmp_path / "empty" / "content").mkdir(parents=True)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()

    assert len(scores(stored)) == 8 and scores(notebook) == pytest.approx(scores(stored), abs=6)
    paper, survey = map(float, re.search(r"after training: α is (\S+) .* and (\S+) for", printed(notebook)).groups())
    assert paper > 2 * survey and "Warning" not in printed(notebook)
    for one in (stored, notebook):
        assert sum("image/png" in out.get("data", {}) for cell in one.cells for out in cell.get("outputs", [])) == 2


def test_each_part_matters_on_the_toy_graph():
    def accuracy(variant):
        return train.train("toy", runs=5, variant=variant).results["mean"]["accuracy"]

    assert accuracy("full") - max(map(accuracy, ("wo-intra", "wo-inter", "wo-sw", "wo-alpha"))) >= 0.05
