"""The published datasets. These tests skip unless HAGNN_DATA holds them."""

import hashlib
import random
import shutil
import zipfile
from dataclasses import replace

import pytest
from conftest import doc_program, run_beside_copies
from sklearn.linear_model import LogisticRegression

import train
from data import HeteroGraph
from hagnn_tools import catalog, presets
from hagnn_tools.runs.report import paper_scores

pytestmark = pytest.mark.usefixtures("real_data")
TABLE_XII = dict(imdb="AMDMA,AMA,KMAMK,KMK", dblp="APCPA,APA,PAP,PCP", pubmed="GSDG,GCG,CGDC,CSDC")


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("imdb", ["21,420 nodes, 86,642 edges", "actor: 138,272 edges, 19.83%", "keyword: 1,679,485", "3,202 test"]),
        ("dblp", ["26,128 nodes, 239,566 edges", "author: 5,000,495", "paper: 16,625,374", "11,113", "2,840 test"]),
        ("acm", ["10,942 nodes, 547,872 edges", "2,118 test"]),
        ("lastfm", ["20,612 nodes, 122,954 edges", "18,567 test"]),
        ("pubmed", ["63,109 nodes, 236,458 edges", "8,528 test", "fused graph of chemical"]),
        ("acm-1500", ["1,500 nodes, 38,399 edges", "140 train, 300 val, 996 test"]),
    ],
)
def test_describe(cli, name, figures):
    assert cli.call(train, "--dataset", name, "--describe", "--metapaths", TABLE_XII.get(name, "auto")) == 0
    assert [figure for figure in figures if figure not in cli.out] == [] and "scrambled" not in cli.out


def test_table_one(cli):
    cli.call(train, "--dataset", "dblp", "--describe", "--metapaths", "APTPA,APCPA")
    assert all(figure in cli.out for figure in ("5,000,495", "34.5", "61.84% of the smaller", "8,951,597"))


def test_checksums(real_data):
    for name in ("imdb", "dblp", "acm", "lastfm", "acm-1500", "dblp-1500"):
        place = real_data / catalog.DATASETS[name].place
        for file, checksum in catalog.DATASETS[name].files.items():
            assert hashlib.sha256((place / file if place.is_dir() else place).read_bytes()).hexdigest() == checksum


@pytest.mark.parametrize(
    ("flags", "score", "floor"),
    [
        ("--dataset imdb", "micro_f1", 0.675),
        ("--dataset dblp --epochs 15", "micro_f1", 0.93),
        ("--dataset acm-1500 --model msgcn", "accuracy", 0.82),
        ("--dataset dblp-1500 --model msgcn", "accuracy", 0.88),
        ("--dataset acm-1500 --model msgcn --task inductive", "accuracy", 0.75),
        ("--dataset acm-1500 --epochs 30", "accuracy", 0.7),
        ("--dataset imdb --model msgcn --epochs 40", "micro_f1", 0.5),
        ("--dataset lastfm --epochs 30", "roc_auc", 0.62),
    ],
)
def test_scores(cli, flags, score, floor):
    assert cli.train(*flags.split())["mean"][score] > floor


@pytest.mark.parametrize("name", ["IMDB", "DBLP", "ACM"])
def test_scrambled_test_labels_are_not_scored(cli, real_data, tmp_path, name):
    with zipfile.ZipFile(real_data / f"{name}.zip") as archive:
        files = {
            f: archive.read(f"{name}/{f}").decode().splitlines()
            for f in ("node.dat", "link.dat", "label.dat", "label.dat.test")
        }
    files["node.dat"] = ["\t".join(line.split("\t")[:3]) for line in files["node.dat"]]
    nodes, labels = zip(*(line.rsplit("\t", 1) for line in files["label.dat.test"]), strict=True)
    files["label.dat.test"] = map("\t".join, zip(nodes, random.Random(0).sample(labels, len(labels)), strict=True))
    for file, lines in files.items():
        (tmp_path / file).write_text("\n".join(lines), encoding="utf-8")
    assert "scrambled" in catalog.load(str(tmp_path)).notes[0]
    assert cli.train("--dataset", tmp_path, "--model", "msgcn", "--epochs", 1)["mean"] == {}


@pytest.mark.parametrize(("model", "floor"), [("hagnn", 0.67), ("msgcn", 0.5)])
def test_four_copied_files_train_on_imdb(real_data, tmp_path, model, floor):
    program = doc_program("walkthrough.md", "IMDB.zip")
    assert len(program.strip().splitlines()) <= 25
    if model == "msgcn":
        program = program.replace("import data, hagnn", "import data, hagnn, msgcn")
        program = program.replace("hagnn.HAGNN", "msgcn.MSGCN").replace("paths, 5, hagnn.Settings(inter_layers=5)", "5")
    shutil.copy(real_data / "IMDB.zip", tmp_path)
    assert float(run_beside_copies(tmp_path, program, "hagnn", "msgcn", "graph_ops", "data").split()[-1]) > floor


@pytest.mark.parametrize("name", ["imdb", "dblp", "acm", "lastfm", "pubmed", "acm-1500", "dblp-1500"])
def test_a_benchmark_from_python_gets_the_recipe_of_its_name(name):
    graph = catalog.load(name)
    bare = HeteroGraph(graph.x_dict, graph.edge_index_dict, graph.target, graph.y, num_nodes=graph.num_nodes)
    bare.link = graph.link
    assert presets.configure(bare, dataset="") == replace(presets.configure(graph, dataset=name), dataset="")
    figures = [paper_scores(presets.configure(graph, preset=p)).get("micro_f1") for p in ("tuned", "paper")]
    assert figures == {"imdb": [0.6862, 0.6721], "dblp": [0.954, None]}.get(name, [None, None])


def test_the_linear_model_is_no_worse_than_scikit_learns():
    run = train.train("acm-1500", model="msgcn", preset="paper", epochs=1)
    x, y, (known, _, test) = run.graph.x_dict["node"], run.graph.y, run.graph.split.values()
    want = LogisticRegression(max_iter=1000).fit(x[known.numpy()], y[known]).score(x[test.numpy()], y[test])
    assert run.report["baselines"]["linear model"]["accuracy"] > want - 0.02 > 0.6
