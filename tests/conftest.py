import csv
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import predict
import train
from data import HeteroGraph
from hagnn_tools.runs.blueprint import Blueprint
from hagnn_tools.settings import Config
from hagnn_tools.shell import run_command
from hagnn_tools.tables import scaling

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HAGNN_DATA", "missing"))
    if not (folder / "IMDB.zip").exists():
        (pytest.fail if os.environ.get("HAGNN_REQUIRE_DATA") else pytest.skip)("HAGNN_DATA does not hold the datasets")
    return folder


class Commands:
    """The two commands, run in this process to save their start-up."""

    def __init__(self, capsys, folder):
        self.capsys, self.folder, self.count = capsys, folder, 0

    def call(self, module, *arguments):
        status = run_command(lambda: module.command([str(a) for a in arguments]))
        self.out, self.err = self.capsys.readouterr()
        return status

    def train(self, *arguments):
        self.count += 1
        self.run = self.folder / f"run{self.count}"
        assert self.call(train, *arguments, "--out", self.run) == 0, self.err
        return json.loads((self.run / "results.json").read_text())

    def predict(self, *arguments):
        assert self.call(predict, self.run, *arguments) == 0, self.err
        return self.out

    def rows(self):
        """The last run's predictions.csv."""
        return list(csv.DictReader((self.run / "predictions.csv").read_text(encoding="utf-8").splitlines()))

    def refusal(self, *arguments, module=None):
        assert self.call(module or train, *arguments) == 2
        assert self.err.count("error: ") == 1
        return self.err.partition("error: ")[2]


@pytest.fixture
def cli(capsys, tmp_path):
    return Commands(capsys, tmp_path)


@pytest.fixture
def films(tmp_path):
    return shutil.copytree(ROOT / "examples" / "films", tmp_path / "films")


@pytest.fixture
def hgb(tmp_path):
    """A small dataset in HGB's layout, with awkward names."""
    folder = tmp_path / "Small"
    folder.mkdir()
    names = ['"quoted', "# hash", "Zoë", ""] * 3
    nodes = [f"{i}\t{names[i]}\t0\t{i % 2},0,{i / 10}" for i in range(12)] + [f"{i}\tk{i}\t1" for i in range(12, 16)]
    links = [f"{i}\t{12 + i % 4}\t0\t2.5" for i in range(11)] + ["0\t0\t1\t1.0", "1\t3\t1\t1.0"]
    info = {"node.dat": {"node type": {"0": "movie", "1": "keyword"}}, "label.dat": {"node type": {"0": {"1": "odd"}}}}
    for name, lines in {
        "node.dat": nodes,
        "link.dat": links,
        "label.dat": [f"{i}\t{names[i]}\t0\t{i % 2}" for i in range(8)],
        "label.dat.test": [f"{i}\t{names[i]}\t0\t{i % 2}" for i in range(8, 11)],
        "info.dat": [json.dumps(info)],
    }.items():
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def random_graph(seed, sizes=(7, 9, 4)):
    """Three types, with repeated edges, self loops, a relation within one type and isolated nodes."""
    rng, n = np.random.default_rng(seed), dict(zip("abc", sizes, strict=True))
    relations = [("a", "r", "b"), ("b", "s", "a"), ("b", "t", "c"), ("a", "u", "a")]
    edges = {r: np.stack([rng.integers(n[t] - 1, size=n[r[0]]) for t in r[::2]]) for r in relations}
    x_dict = {"a": rng.normal(size=(n["a"], 3)), "b": rng.random((n["b"], 8)) < 0.2}
    return HeteroGraph(x_dict, edges, "a", torch.arange(n["a"]) % 2, num_nodes=n)


def neighbor_sets(graph, relations=None):
    """{(type, index): its neighbours}, from the edge lists alone."""
    sets = {(t, i): set() for t, n in graph.num_nodes.items() for i in range(n)}
    for s, name, t in relations or graph.edge_index_dict:
        for u, v in graph.edge_index_dict[s, name, t].T.tolist():
            sets[s, u].add((t, v))
            sets[t, v].add((s, u))
    return sets


PATHS = [tuple("aba"), tuple("abcba"), tuple("baab"), tuple("bcb"), tuple("aaba")]


def build(graph, **settings):
    """A small model in double precision, as the commands would build it, with no weight left at 0."""
    sizes = dict(hidden=4) | ({} if settings.get("model") == "msgcn" else dict(heads=2, head_dim=3))
    config = Config(**sizes | settings, content="random", device="cpu")
    as_given = {t: scaling.Scaling(range(n), [0] * n, [1] * n) for t, n in (("a", 3), ("b", 8))}
    model = Blueprint(config, replace(graph, link=("a", "r", "b")), [0, 1], as_given, PATHS).build().double().eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model


def output(model, nodes=None):
    """A model's logits; for links, those of both of the decoder's ways."""
    if not hasattr(model, "decoder"):
        return model(nodes)
    z = model.encoder.embed(nodes)
    pairs = torch.cartesian_prod(*[torch.arange(len(z), device=z.device)] * 2).T
    return model.decoder(z, z) + 2 * model.decoder(z, z, pairs).view(len(z), -1)


def trained_weights(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def write_tables(folder, **tables):
    """Each table is a header and its rows."""
    folder.mkdir(exist_ok=True)
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return folder


def same_weights(a, b):
    a, b = a.model.state_dict(), b.model.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[k], b[k]) for k in a)


def assert_same_with_gradients(got, want, inputs):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)
    g = torch.randn_like(want)
    gradients = (torch.autograd.grad(x, inputs, g, materialize_grads=True) for x in (got, want))
    for a, b in zip(*gradients, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-6)


def edit(file, old, new):
    text = file.read_text(encoding="utf-8")
    assert old in text
    file.write_text(text.replace(old, new, 1), encoding="utf-8")


def doc_program(page, word):
    """The one Python block of this page that has the word."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (program,) = [code for code in re.findall(r"```python\n(.*?)```", text, re.S) if word in code]
    return program


def run_beside_copies(folder, program, *modules):
    for name in modules:
        shutil.copy(ROOT / f"{name}.py", folder)
    # An editable install would supply whatever the copies lack.
    (folder / "lesson.py").write_text("import sys; sys.modules['hagnn_tools'] = None\n" + program, encoding="utf-8")
    done = subprocess.run([sys.executable, "lesson.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout
