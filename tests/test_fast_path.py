"""The fast path equals the model files, and gives way when they are edited."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, build, edit, random_graph
from torch.utils._python_dispatch import TorchDispatchMode

import hagnn
import msgcn
import predict
import train
from data import toy_graph
from hagnn_tools import fast, kernels, planning, presets, tasks
from hagnn_tools.ablations import VARIANTS
from hagnn_tools.models import checked
from hagnn_tools.settings import Config

SHAPES = [dict(variant=variant, delta=delta) for variant in VARIANTS for delta in ("softmax", "linear")]
SHAPES += [dict(max_neighbors=2, delta=delta, message_size=1) for delta in ("softmax", "linear")]
SHAPES += [dict(model="msgcn", fusion=f, degree_shares=s) for f in ("degree", "edges", "mean") for s in (False, True)]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape.values())))


def results(model, device="cpu"):
    out = model(torch.tensor([6, 2, 17, 2, 9], device=device))
    gradients = torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
    return [x.cpu() for x in (out, *gradients)]


@shapes
@pytest.mark.parametrize("task", ["classify", "link"])
def test_both_paths_agree_and_share_weights(shape, task):
    graph = random_graph(SHAPES.index(shape))
    for source in (True, False):
        one, other = (build(graph, **shape, task=task, plain=plain) for plain in (source, not source))
        other.load_state_dict(one.state_dict())
        torch.testing.assert_close(results(one), results(other), rtol=1e-4, atol=1e-5)
    assert not checked(Config(**shape, task=task), print).plain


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
    model().sum().backward()  # the first step moves the graphs
    with OneDevice():
        model().sum().backward()
        hagnn.classification_loss(torch.ones(2, 2, device="meta"), torch.ones(2, 2, device="meta"), 2.0)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize("flags", [{}, {"link": "writes", "near_negatives": 0.5}])
def test_a_training_step_stays_in_torch(model, flags, monkeypatch):
    config = presets.configure(graph := toy_graph(), model=model, **flags)
    task = tasks.make_task(graph, config)
    model = planning.plan(task.graph, config, print).build()
    task.loss(model).backward()
    for owner, name in ((torch, "from_numpy"), (torch.Tensor, "numpy"), (torch.Tensor, "cpu"), (torch, "tensor")):
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(fast.Dropout, "forward", torch.nn.Dropout.forward)  # as on a GPU
    task.loss(model).backward()


GATV2 = [
    ("        self.slope = slope\n", "        self.slope, self.mix = slope, nn.Linear(width, width)\n"),
    (
        "        # Eq. 7, 10: α_vu",
        "        e = (F.leaky_relu(self.mix(z)[v] + z[u], self.slope) * self.a_u).sum(2)\n        # Eq. 7, 10: α_vu",
    ),
]
EDITS = {
    "softmax": ("graph_ops", [("(e - top.index_select(0, v)).exp()", "(2 * (e - top.index_select(0, v))).exp()")]),
    "eq8": ("hagnn", [("(1 - self.beta) * alpha +", "alpha +")]),
    "gatv2": ("hagnn", GATV2),
    "only-in-training": ("hagnn", [("self.beta) * alpha", "self.beta) * self.dropout(alpha)")]),
    "eq12": ("hagnn", [("[h_intra, self.W_m(h_inter)]", "[0 * h_intra, self.W_m(h_inter)]")]),
    "eq16": ("hagnn", [("zW = z_head @", "zW = z_head.tanh() @")]),
    "link-loss": ("hagnn", [("(logits, y.to(logits))", "(logits, 0.9 * y.to(logits))")]),
    "eq7": ("msgcn", [("self.w[:, :, None] * torch.stack(Z)", "self.w[:, :, None].sqrt() * torch.stack(Z)")]),
    "degrees": ("msgcn", [("return D / D.sum(0)", "return D / D.amax(0)")]),
}  # fmt: skip


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_what_the_command_trains(name, cli, tmp_path):
    (module, changes), copy = EDITS[name], tmp_path / "copy"
    shutil.copytree(ROOT / "hagnn_tools", copy / "hagnn_tools")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, copy)
    for old, new in changes:
        edit(copy / f"{module}.py", old, new)
    flags = ["--model", "msgcn" if module == "msgcn" else "hagnn", "--epochs", "2", "--device", "cpu"]
    flags += ["--link", "writes"] * (name in ("eq16", "link-loss"))
    how = dict(cwd=copy, capture_output=True, text=True, check=True)
    said = subprocess.run([sys.executable, "train.py", *flags, "--out", "run"], **how).stderr
    edited, inherited = (
        json.loads((copy / "run" / "results.json").read_text()),
        name in ("eq12", "degrees", "link-loss"),
    )
    assert said.count("run as written") == edited["config"]["plain"] == (not inherited)
    assert edited["runs"][0]["history"] != cli.train(*flags, *["--plain"] * (not inherited))["runs"][0]["history"]
    if name == "gatv2":
        predicted = subprocess.run([sys.executable, "predict.py", "run"], **how).stdout
        assert predicted == (copy / "run" / "predictions.csv").read_text()
        assert "does not fit" in cli.refusal(copy / "run", module=predict)


def test_a_faulty_gradient_on_the_device_is_caught(cli, monkeypatch):
    backward = kernels._Attend.backward
    monkeypatch.setattr(kernels._Attend, "backward", staticmethod(lambda ctx, g: backward(ctx, 1.01 * g)))
    assert cli.train("--epochs", 1)["config"]["plain"] and "run as written" in cli.err


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_plain_runs_nothing_of_the_fast_path(model):
    run = train.train(toy_graph(), model=model, epochs=1, plain=True)
    homes = {type(part).__module__ for part in run.model.modules()}
    assert isinstance(run.model, hagnn.HAGNN | msgcn.MSGCN) and not homes & {fast.__name__, kernels.__name__}


def test_msgcns_rows_follow_the_edges_not_the_relations():
    edges = {("a", str(i), "a"): torch.tensor([[i], [i + 1]]) for i in range(50)}
    assert fast.MSGCN({}, edges, {"a": 1000}, 2).first.shape[0] == 1000 + 2 * 50
