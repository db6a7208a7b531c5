"""The models as ordinary PyTorch modules."""

import ast
import copy
import graphlib
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from conftest import PATHS, ROOT, build, output, random_graph, run_beside_copies

import graph_ops as ops
import hagnn
import msgcn
from hagnn_tools import presets, variants

GRAPH = random_graph(0)
both = pytest.mark.parametrize("kind", ["hagnn", "msgcn"])
each_path = pytest.mark.parametrize("plain", [True, False])


def make(kind, x_dict=GRAPH.x_dict, edges=GRAPH.edge_index_dict, num_nodes=GRAPH.num_nodes, paths=PATHS):
    torch.manual_seed(0)
    if kind == "hagnn":
        return hagnn.HAGNN(x_dict, edges, num_nodes, paths, 2, hagnn.Settings(hidden=4, heads=2, head_dim=3)).eval()
    return msgcn.MSGCN(x_dict, edges, num_nodes, 2).eval()


@both
def test_features_get_their_gradient(kind):
    x = GRAPH.x_dict["a"].clone().requires_grad_()
    make(kind, {"a": x})().square().sum().backward()
    model = make(kind, {"a": x.detach()}).double()
    assert torch.autograd.gradcheck(lambda x: model(x_dict={"a": x}), x)
    (want,) = torch.autograd.grad(model(x_dict={"a": x}).square().sum(), x)
    torch.testing.assert_close(x.grad, want, rtol=1e-3, atol=1e-4)
    assert x.grad.any()


@both
@each_path
def test_an_encoder_upstream_learns(kind, plain):
    model, encoder = build(GRAPH, model=kind, plain=plain), torch.nn.Linear(5, 3)
    model(torch.tensor([1]), {"a": encoder(torch.randn(7, 5))}).sum().backward()
    assert encoder.weight.grad.any()


@pytest.mark.parametrize(("kind", "link"), [("hagnn", False), ("msgcn", False), ("msgcn", True)])
@each_path
def test_second_derivatives_are_right_or_raise(kind, link, plain):
    model, x = build(GRAPH, model=kind, plain=plain, task="link" if link else "auto"), GRAPH.x_dict["a"].clone()
    encoder, pairs = getattr(model, "encoder", model), torch.tensor([[0, 1], [2, 3]])

    def total(x):
        z = encoder.embed(None, {"a": x})
        return model.decoder(z, z, pairs).sum() if link else z.square().sum()

    if kind == "msgcn" and (plain or not link):
        assert torch.autograd.gradgradcheck(total, x.requires_grad_())
    else:
        with pytest.raises(RuntimeError, match="not implemented|no second derivatives"):
            torch.autograd.functional.hessian(total, x)


@both
@each_path
def test_nodes_may_be_repeated_masked_or_left_out(kind, plain):
    model, mask = build(GRAPH, model=kind, plain=plain), torch.arange(20) % 3 == 0
    whole = model()
    for nodes in (torch.tensor([4, 19, 4, -1]), mask, [3, 1], np.array([2, 2]), torch.arange(0)):
        torch.testing.assert_close(model(nodes), whole[nodes])
    mask[1] = True
    torch.testing.assert_close(model(mask), whole[mask])


@both
def test_any_kind_of_features(kind):
    x = GRAPH.x_dict["b"]
    want = make(kind, {"b": x})()
    for other in (x.numpy(), x.bool(), x.to_sparse(), sp.csr_array(x.numpy()), sp.coo_matrix(x.numpy())):
        torch.testing.assert_close(make(kind, {"b": other})(), want)
        torch.testing.assert_close(make(kind, {"b": 0 * x})(x_dict={"b": other}), want)


@both
@each_path
def test_pickle_and_deepcopy(kind, plain):
    want = (model := build(GRAPH, model=kind, plain=plain))(nodes := torch.tensor([3, 1]))
    assert pickle.loads(pickle.dumps(model))(nodes).equal(want) and copy.deepcopy(model)(nodes).equal(want)


def test_neighbor_attention_can_be_pickled():
    attention, graph = msgcn.NeighborAttention({}, {"a": 3}, 2), ops.Graph(torch.ones(3, 3).to_sparse())
    assert pickle.loads(pickle.dumps(attention))(graph)[0].equal(attention(graph)[0])


def test_compile(tmp_path):
    """In a process of its own, since a failure can be a crash."""
    program = """
import torch, data, hagnn, msgcn, warnings
warnings.simplefilter("ignore")
g = data.toy_graph()
parts, nodes = ({**g.x_dict, "author": g.x_dict["author"].to_sparse()}, g.edge_index_dict, g.num_nodes), torch.arange(9)
for model in hagnn.HAGNN(*parts, [("author", "paper", "author")], 3, hagnn.Settings(heads=2)), msgcn.MSGCN(*parts, 3):
    outputs = model.eval()(nodes), torch.compile(model, backend="aot_eager")(nodes)
    want, got = ([out, *torch.autograd.grad(out.sum(), list(model.parameters()))] for out in outputs)
    torch.testing.assert_close(got, want)
"""
    run_beside_copies(tmp_path, program, "hagnn", "msgcn", "graph_ops", "data")


@both
@each_path
def test_autocast(kind, plain):
    model = build(GRAPH, model=kind, plain=plain, task="link").float()
    want = output(model)
    with torch.autocast("cpu"):
        got = output(model)
    got.sum().backward()
    assert (got - want).norm() < 0.05 * want.norm() and model.decoder.W_r.grad.any()


@both
def test_weights_go_by_the_types_names(kind):
    model, other = make(kind), make(kind, num_nodes=dict(reversed(GRAPH.num_nodes.items())))
    other.load_state_dict(model.state_dict())
    for t in "abc":
        torch.testing.assert_close(other(other.nodes[t]), model(model.nodes[t]))
    assert model.state_dict().keys() - dict(model.named_parameters()).keys() <= {"mean_degree"}
    assert len(list(model.buffers())) > 3


@both
def test_any_name_can_be_a_types(kind):
    names = ["items", "a.b", "training", "", "'items'", "type", "_modules"]
    edges = {(s, "r", t): torch.zeros(2, 1).long() for s in names for t in names}
    assert make(kind, {}, edges, dict.fromkeys(names, 1), [(t, t) for t in names])().shape == (7, 2)


@both
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dict(x_dict={"A": torch.ones(7, 2)}), "features for 'A'"),
        (dict(x_dict={"a": torch.ones(8, 2)}), r"'a' have the shape \(8, 2\)"),
        (dict(edges={("a", "r", "d"): torch.zeros(2, 1).long()}), "type 'd'"),
        (dict(edges={("a", "r", "b"): torch.tensor([[-1], [0]])}), "type 'a'"),
        (dict(edges={("a", "r", "b"): torch.tensor([[0], [9]])}), "type 'b'"),
        (dict(edges={("a", "r", "b"): torch.zeros(3, 2).long()}), r"\(2, E\)"),
    ],
)
def test_faulty_inputs_are_named(kind, fault, message):
    with pytest.raises(ValueError, match=message):
        make(kind, **fault)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make("hagnn", paths=["aba"]), "'aba' is not a closed tuple"),
        (lambda: make("hagnn", paths=[("A", "b", "A")]), "no such relation joins A and b"),
        (lambda: make("hagnn", paths=[("a", "b")]), "closed"),
        (lambda: make("hagnn")(x_dict={"B": torch.ones(9, 8)}), "'B'"),
        (lambda: make("msgcn")(x_dict={"b": torch.ones(10, 8)}), "shape"),
        (lambda: hagnn.Settings(beta=3), "beta"),
        (lambda: hagnn.Settings(inter_layers=0), "inter_layers"),
        (lambda: msgcn.Settings(fusion="Degree"), "'Degree'"),
    ],
)
def test_faulty_calls_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("module", [hagnn, msgcn])
@pytest.mark.parametrize("benchmark", sorted(presets.BENCHMARKS.keys() - {"lastfm", "pubmed"}))
def test_the_default_run_is_the_model_files_own(module, benchmark):
    config = presets.configure(GRAPH, model=module.__name__, benchmark=benchmark)
    want = asdict(module.Settings()) | ({"inter_layers": 5} if (module, benchmark) == (hagnn, "imdb") else {})
    assert want.items() <= asdict(config).items() and not variants.in_use(config) and len(presets.PRESETS) <= 16


FLOORS = ["graph_ops data", "hagnn msgcn", "settings presets flags shell", "tables catalog", "variants metapaths"]
FLOORS += ["fast", "tasks", "runs", "trained_run", "train predict"]


def test_imports_run_one_way():
    files = [*ROOT.glob("*.py"), *(f for f in ROOT.glob("hagnn_tools/**/*.py") if f.name != "__init__.py")]
    imports = {".".join(f.relative_to(ROOT).with_suffix("").parts): set() for f in files}
    for name, file in zip(imports, files, strict=True):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", "")
                imports[name] |= {module, *(f"{module}.{x.name}".strip(".") for x in node.names)} & imports.keys()
    graphlib.TopologicalSorter(imports).prepare()
    assert [imports[name] for name in ("graph_ops", "data", "hagnn", "msgcn")] == [set(), set(), *[{"graph_ops"}] * 2]
    floors = {name: i for i, names in enumerate(FLOORS) for name in names.split()}

    def floor(name):
        return floors[name.removeprefix("hagnn_tools.").partition(".")[0]]

    assert [(name, used) for name in imports for used in imports[name] if floor(used) > floor(name)] == []
