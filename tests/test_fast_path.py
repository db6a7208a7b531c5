"""The fast path equals the model files, and gives way when they are edited."""

import ast
import copy
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import ROOT, build, edit, output, random_graph, trained_weights
from test_hagnn import VARIANTS
from torch.utils._python_dispatch import TorchDispatchMode

import graph_ops
import hagnn
import msgcn
import predict
import train
from data import toy_graph
from hagnn_tools import presets
from hagnn_tools.fast import attention, released
from hagnn_tools.fast import models as fast
from hagnn_tools.runs import planning
from hagnn_tools.settings import Config

SHAPES = [dict(variant=variant, delta=delta) for variant in VARIANTS for delta in ("softmax", "linear")]
SHAPES += [dict(max_neighbors=2, delta=delta, message_size=1) for delta in ("softmax", "linear")]
SHAPES += [dict(model="msgcn", fusion=f, degree_shares=s) for f in ("degree", "edges", "mean") for s in (False, True)]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape.values())))


def results(model, device="cpu"):
    out = output(model, torch.tensor([6, 2, 17, 2, 9], device=device))
    gradients = torch.autograd.grad(out.sin().sum(), trained_weights(model), materialize_grads=True)
    return [x.cpu() for x in (out, *gradients)]


@shapes
@pytest.mark.parametrize("task", ["classify", "link"])
def test_both_paths_agree_and_share_weights(shape, task):
    graph = random_graph(SHAPES.index(shape))
    for source in (True, False):
        one, other = (build(graph, **shape, task=task, plain=plain) for plain in (source, not source))
        other.load_state_dict(one.state_dict())
        torch.testing.assert_close(results(one), results(other), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_both_paths_agree_in_training_mode(model, monkeypatch):
    """Every dropout keeps all, and still scales it."""
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, training, *_: x / (1 - p * training))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.499))  # the lots of `attend`
    settings = dict(model=model, dropout=0.1, attention_dropout=0.2, own_dropout=0)
    one, other = (build(random_graph(0), **settings, plain=plain).train() for plain in (True, False))
    other.load_state_dict(one.state_dict())
    torch.testing.assert_close(results(one), results(other), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["softmax", "linear", "even"])
def test_the_structural_sum_on_saturated_and_flat_rows(form):
    paths = [("author", "paper", "term", "paper", "author"), ("paper", "venue", "paper"), ("paper", "author", "paper")]
    model = fast.HAGNN({}, (g := toy_graph()).edge_index_dict, g.num_nodes, paths, 3, Config(delta=form))
    for t in ("author", "paper"):
        graph, z = model.fused[t], torch.randn(g.num_nodes[t], 5)
        torch.testing.assert_close(graph.structural_sum(z), graph_ops.weighted_sum(graph.delta_tilde, z, graph))
        assert form == "even" or graph.terms[0][0].matrix.nnz < len(graph.v) / 10


@shapes
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu(shape, plain):
    model = build(random_graph(0), **shape, task="link", plain=plain).float()
    torch.testing.assert_close(results(model), results(model.cuda(), "cuda"), rtol=1e-3, atol=1e-4)


class OneDevice(TorchDispatchMode):
    """Fails on an operation that mixes devices or uploads a tensor. The meta device would let some pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs, out)) if torch.is_tensor(x) and x.dim()]
        assert len({x.device for x in tensors}) < 2, function
        return out


@shapes
def test_no_tensor_strays_from_the_models_device(shape):
    model = build(random_graph(0), **shape, attention_dropout=0.5, task="link").train().to("meta")
    output(model).sum().backward()  # the first step moves the graphs
    with OneDevice():
        output(model).sum().backward()
        hagnn.classification_loss(torch.ones(2, 2, device="meta"), torch.ones(2, 2, device="meta"), 2.0)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize("flags", [{}, {"link": "writes"}, {"link": "writes", "near_negatives": 0.5}])
def test_a_training_step_stays_in_torch(model, flags, monkeypatch):
    config = presets.configure(graph := toy_graph(), model=model, **flags)
    task = planning.make_task(graph, config)
    model = planning.plan(task, config, print).build()

    def step():
        inputs, y = task.batch()
        task.loss(model(inputs), y).backward()

    step()
    for owner, name in ((torch, "from_numpy"), (torch.Tensor, "numpy"), (torch.Tensor, "cpu"), (torch, "tensor")):
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(fast.Dropout, "forward", torch.nn.Dropout.forward)  # as on a GPU
    step()


@pytest.mark.parametrize("module", released.DIGESTS, ids=lambda module: module.__name__)
def test_the_digests_are_those_of_the_model_files(module):
    digest = released.digest(Path(module.__file__).read_text(encoding="utf-8"))
    how = f"To release an edit, put {digest!r} into hagnn_tools/fast/released.py, and see that all other tests pass."
    assert released.DIGESTS[module] == digest and released.is_released(module), how


GATV2 = [
    ("        self.slope = slope\n", "        self.slope, self.mix = slope, nn.Linear(width, width)\n"),
    (
        "        # Eq. 7, 10: α_vu",
        "        e = (F.leaky_relu(self.mix(z)[v] + z[u], self.slope) * self.a_u).sum(2)\n        # Eq. 7, 10: α_vu",
    ),
]
COUNTS = "counts.append(reduce(ops.product, A)"
EDITS = {
    "softmax": ("graph_ops", [("(e - top.index_select(0, v)).exp()", "(2 * (e - top.index_select(0, v))).exp()")]),
    "gatv2": ("hagnn", GATV2),
    "one-types-name": ("hagnn", [(COUNTS, COUNTS + " / (99 if path[0] == 'author' else 1)")]),
    "large-rows": ("hagnn", [("edge_softmax(delta, v,", "edge_softmax(delta * (v.bincount()[v] < 70), v,")]),
    "no-weight": ("hagnn", [("self.W_r = nn.Parameter(", "id("), (" @ self.W_r", " / 9")]),
    "new-setting": (
        "msgcn",
        [("    def __post", "    power: float = 1.0\n\n    def __post"), ("), D, 1", "), D**settings.power, 1")],
    ),
}


def copy_of_the_project(folder):
    shutil.copytree(ROOT / "hagnn_tools", folder / "hagnn_tools")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    return lambda *a: subprocess.run([sys.executable, *a], cwd=folder, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_what_the_command_trains(name, cli, tmp_path):
    (module, changes), python = EDITS[name], copy_of_the_project(folder := tmp_path / "copy")
    for old, new in changes:
        edit(folder / f"{module}.py", old, new)
    flags = ["--model", "msgcn" if module == "msgcn" else "hagnn", "--epochs", "2", "--device", "cpu"]
    flags += ["--link", "writes"] * (name == "no-weight")
    said = python("train.py", *flags, "--out", "run", *["--power", "0.5"] * (name == "new-setting")).stderr
    edited, released_run = json.loads((folder / "run" / "results.json").read_text()), cli.train(*flags, "--plain")
    assert said.count(f"{module}.py is not as released") == 1 and edited["config"]["plain"]
    assert edited["runs"][0]["history"] != released_run["runs"][0]["history"]
    assert edited["runs"][0]["baselines"] == released_run["runs"][0]["baselines"]
    assert edited["config"].get("power") == (0.5 if name == "new-setting" else None)
    if name in ("gatv2", "no-weight"):
        assert python("predict.py", "run").stdout == (folder / "run" / "predictions.csv").read_text()
        assert "does not fit" in cli.refusal(folder / "run", module=predict) or name == "no-weight"


def test_comments_are_no_edit_and_a_missing_source_is_one(tmp_path, monkeypatch):
    source = Path(hagnn.__file__).read_text(encoding="utf-8")
    assert released.digest(source.replace("\n", "  # mine\r\n\r\n")) == released.DIGESTS[hagnn]
    monkeypatch.setattr(hagnn, "__file__", str(tmp_path / "hagnn.py"))
    assert train.train("toy", epochs=1).config.plain


@pytest.mark.parametrize(
    ("owner", "name", "new"),
    [
        (hagnn.IntraLayer, "aggregate", lambda self, z, graph: z),
        (graph_ops, "weighted_sum", lambda weights, z, graph: z),
        (hagnn.HAGNN, "Inter", type("Mine", (hagnn.InterLayer,), {"aggregate": lambda self, z, graph: z})),
    ],
)
def test_an_edit_in_a_notebook_counts_too(owner, name, new, monkeypatch):
    before = train.train("toy", epochs=1, plain=True)
    monkeypatch.setattr(owner, name, new)
    after = train.train("toy", epochs=1)
    assert after.config.plain and after.report["history"] != before.report["history"]


def lines_under_equations(module):
    """For each comment that starts with an equation's number, the lines of the next statement."""
    source = Path(module.__file__).read_text(encoding="utf-8")
    starts = sorted(node.lineno for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt))
    found = {}
    for number, line in enumerate(source.splitlines(), 1):
        if re.match(r" *# Eq\. \d", line):
            found[next(start for start in starts if start > number)] = line.strip()
    return found


@pytest.mark.parametrize("model", [hagnn, msgcn], ids=["hagnn", "msgcn"])
def test_default_runs_pass_through_the_line_under_every_equation(model, monkeypatch):
    monkeypatch.setitem(released.DIGESTS, model, "as after any edit")
    graph, ran = toy_graph(), set()
    several = replace(graph, y=torch.stack([graph.y > 0, graph.y < 2, graph.y == 1], 1))

    def trace(frame, event, _):
        if frame.f_code.co_filename == model.__file__:
            ran.add(frame.f_lineno)
            return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for data, task in ((graph, {"task": "inductive"}), (several, {}), (graph, {"link": "writes"})):
            run = train.train(data, model=model.__name__, epochs=1, **task)
            assert type(getattr(run.model, "encoder", run.model)).__module__ == model.__name__ or "link" in task
    finally:
        sys.settrace(before)
    equations = lines_under_equations(model)
    missed = [text for line, text in equations.items() if line not in ran]
    # MSGCN's Eq. 6 is the fusion that its Eq. 7 replaces.
    assert len(equations) > 12 and missed == ["# Eq. 6: w_i = |E_i| / |E|"] * (model is msgcn)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_the_comparison_for_other_devices(model, monkeypatch):
    assert planning.paths_agree(Config(model=model))
    backward = attention._Attend.backward
    monkeypatch.setattr(attention._Attend, "backward", staticmethod(lambda ctx, g: backward(ctx, 1.2 * g)))
    monkeypatch.setattr(fast.MSGCN, "activate", lambda self, x: x + self.bias)
    assert not planning.paths_agree(Config(model=model))
    monkeypatch.setattr(planning, "paths_agree", lambda config: False)
    assert not planning.on_a_sound_path(Config(device="cpu"), print).plain
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert planning.on_a_sound_path(Config(), print).plain


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_plain_runs_nothing_of_the_package(model):
    homes = {type(part).__module__ for part in train.train("toy", model=model, epochs=1, plain=True).model.modules()}
    assert model in homes and not any(home.startswith("hagnn_tools") for home in homes)


def test_a_saved_runs_graphs_can_be_read_on_the_fast_path(tmp_path):
    train.train("toy", epochs=2, out=tmp_path)
    quick, plain = (train.Run.load(tmp_path, plain=plain).model for plain in (False, True))
    torch.testing.assert_close(quick.attention(), plain.attention(), rtol=1e-3, atol=1e-5)
    assert quick.original.v.equal(plain.original.v) and copy.deepcopy(quick).original.u.equal(plain.original.u)
    torch.testing.assert_close(quick.fused["author"].delta_tilde, plain.fused["author"].delta_tilde)


def test_msgcns_rows_follow_the_edges_not_the_relations():
    edges = {("a", str(i), "a"): torch.tensor([[i], [i + 1]]) for i in range(50)}
    assert fast.MSGCN({}, edges, {"a": 1000}, 2).first.shape[0] == 1000 + 2 * 50
