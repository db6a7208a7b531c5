import random
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import edit

import train
from data import HeteroGraph, InputError, split_nodes, toy_graph
from hagnn_tools import catalog
from hagnn_tools.tables import scaling


def read_graph(path):
    return catalog.load(str(path), say=lambda _: None)


def content(graph):
    x_dict = {
        t: np.nan_to_num(x.numpy() if torch.is_tensor(x) else x.toarray(), nan=-7).tolist()
        for t, x in graph.x_dict.items()
    }
    edges, split = ({k: v.tolist() for k, v in d.items()} for d in (graph.edge_index_dict, graph.split))
    return x_dict, edges, split, graph.y.tolist(), graph.classes, graph.ids, graph.names, graph.num_nodes


@pytest.fixture
def cites(tmp_path):
    (folder := tmp_path / "cites").mkdir()
    (folder / "x.content").write_text("10 1 0 7\n30 0 1 2\n20 1 1 10\n")
    (folder / "x_meta_1.cites").write_text("10\t20\n10\t20\n30 30\n")
    (folder / "x_meta_2.cites").write_text("10 30")
    return folder


def test_hgb(hgb):
    graph = read_graph(hgb)
    assert graph.num_nodes == {"movie": 12, "keyword": 4} and graph.classes == ["0", "odd"]
    assert graph.names["movie"][:4] == ['"quoted', "# hash", "Zoë", ""]
    assert graph.x_dict["movie"].toarray()[3] == pytest.approx([1, 0, 0.3]) and "keyword" not in graph.x_dict
    assert graph.edge_index_dict["movie", "0", "keyword"][:, 5].tolist() == [5, 1]
    assert graph.y.tolist() == [0, 1] * 5 + [0, -1] and graph.split["test"].tolist() == [8, 9, 10]
    edit(hgb / "label.dat", "0\t0\n", "0\t1,0\n")
    assert read_graph(hgb).y[:2].tolist() == [[1, 1], [0, 1]] and read_graph(hgb).first_label[0] == 1


@pytest.mark.parametrize("top", ["", "Small/", "Small_ini/"])
def test_hgb_archives(hgb, tmp_path, top):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in hgb.iterdir():
            archive.writestr(f"__MACOSX/{top}{file.name}", b"\0\xff")
            archive.writestr(top + file.name, b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert content(read_graph(tmp_path / "a.zip")) == content(read_graph(hgb))


def test_type_names(hgb):
    for info in ('{"node.dat": {"0": "film", "1": "tag"}}', "node.dat\n\tTYPE\tMEANING\n\t0\t\tFILM\n\t1\t\tTAG\n"):
        (hgb / "info.dat").write_text(info)
        assert list(read_graph(hgb).num_nodes) == ["film", "tag"]
    (hgb / "info.dat").unlink()
    assert list(read_graph(hgb).num_nodes) == ["type0", "type1"]


@pytest.mark.parametrize("zero", ["0", "0.0", "0.00"])
def test_runs_of_zeros_are_skipped_exactly(hgb, zero):
    rng = np.random.default_rng(0)
    x = rng.choice([zero, "10.0", "0.5", "100", "-0.0", "1e-3"], (12, 90), p=[0.9] + [0.02] * 5)
    x[0], x[1, -1], x[2, 0] = zero, "20", "10"
    lines = [f"{i}\t\t0\t{','.join(row)}" for i, row in enumerate(x)] + [f"{i}\t\t1" for i in range(12, 16)]
    (hgb / "node.dat").write_text("\n".join(lines))
    assert (read_graph(hgb).x_dict["movie"].toarray() == x.astype(np.float32)).all()
    for wrong, message in (
        (f"{zero},0.O,", "not a number"),
        (f"{zero},,", "not a number"),
        (f"{zero},", "89 features"),
    ):
        (hgb / "node.dat").write_text(
            "\n".join([*lines[:3], lines[3].replace(f"{zero},{zero},", wrong, 1), *lines[4:]])
        )
        with pytest.raises(InputError, match=f"line 4: .*{message}"):
            read_graph(hgb)


def test_half_test_release(cli, hgb):
    (hgb / "label.dat.test_full").write_bytes(b"\xff never read")
    assert "half-test release" in cli.train("--dataset", hgb, "--epochs", 1)["notes"][0] and "half-test" in cli.out


def test_cites(cites):
    graph = read_graph(cites)
    assert graph.classes == ["2", "7", "10"] and graph.y.tolist() == [1, 0, 2]
    assert [e.tolist() for e in graph.edge_index_dict.values()] == [[[0, 0, 1], [2, 2, 1]], [[0], [1]]]


def test_csv(tmp_path):
    (tmp_path / "a.csv").write_text("key,x,label,town,split,flat\n007,1,p|q,Oslo,train,5\n7,,q,Rome,TEST,5\n8,3,,,,5\n")
    (tmp_path / "a__r__b.csv").write_text("from,to,weight\n007,7,1\n007,7,2\nnew,7,1\n")
    graph = read_graph(tmp_path)
    assert graph.ids == {"a": ["007", "7", "8", "new"], "b": ["7"]} and graph.classes == ["p", "q"]
    assert graph.y.tolist() == [[1, 1], [0, 1], [0, 0], [0, 0]] and graph.split["test"].tolist() == [1]
    assert graph.edge_index_dict["a", "r", "b"].tolist() == [[0, 3], [0, 0]]
    assert np.sinh(scaling.fit(graph, "a")(graph.x_dict["a"]).toarray().T) == pytest.approx(np.array([[-1, 0, 0, 0]]))
    assert all(word in " ".join(graph.notes) for word in ("town", "weight", "'new'"))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\n", ",,\r\n,,\r\n"),
        lambda text: "Exported table,,\n\n" + text,
        lambda text: "".join("," + line.replace(",", ",,", 1) + "\n" for line in text.splitlines()),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
        lambda text: text + text.partition("\n")[0],
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    ],
)
def test_csv_as_people_save_it(films, resave):
    want = content(read_graph(films))
    for file in list(films.iterdir()):
        file.write_bytes(resave(file.read_text()).encode())
        file.rename(file.with_name(file.name.upper()))
    assert content(read_graph(films)) == want


def test_scaling_follows_ranks_ignores_units_and_keeps_sparse_columns():
    x = np.array([[i, 3.0 * (i == 4), np.nan, 7, 1e9 if i == 10 else i] for i in range(11)])

    def scaled(x):
        graph = HeteroGraph({"a": x}, {("a", "r", "a"): [[0], [1]]}, columns={"a": list("vwxyz")})
        return np.sinh(scaling.fit(graph, "a")(x).toarray())

    got = scaled(x)
    assert got[:, 0] == pytest.approx((np.arange(11) - 5) / 4, abs=1e-6)  # two thirds of the others lie within 4
    assert got[:, 1] == pytest.approx(np.eye(11)[4]) and got.shape == (11, 3)
    assert got[:10, 2] == pytest.approx(got[:10, 0]) and scaled(x * 1e12) == pytest.approx(got, rel=1e-5)


@pytest.mark.parametrize("name", ["X (1)", "X - Copy", "X copy 2", "Copy of X", "X_copy", "X-2", "X.old"])
def test_a_second_copy_of_a_file_is_refused(cli, films, name):
    shutil.copy(films / "film__about__keyword.csv", films / "film__about__keyword_group.csv")
    assert "keyword_group" in read_graph(films).num_nodes
    shutil.copy(films / "actor__plays_in__film.csv", films / f"{name}.csv".replace("X", "actor__plays_in__film"))
    assert "second copy of actor__plays_in__film.csv" in cli.refusal("--dataset", films)


def test_csv_traps(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\ncafé,1\nTea,2\n", encoding="utf-8")
    (tmp_path / "a__r__b.csv").write_text("s,t\ncafe\u0301,1\ntea,1\n", encoding="utf-8")
    graph = read_graph(tmp_path)
    assert graph.ids["a"] == ["café", "Tea", "tea"] and "'Tea' and 'tea' look alike" in " ".join(graph.notes)
    edit(tmp_path / "a.csv", "2\n", "2\nTotal,3\n")
    with pytest.raises(InputError, match="line 4: 'Total' looks like a row of totals"):
        read_graph(tmp_path)
    (tmp_path / "a__r__b.csv").write_text("s,t\n1,Tea\n")
    edit(tmp_path / "a.csv", "Total,3\n", "")
    with pytest.raises(InputError, match="are the ids spelt alike, and the columns in order"):
        read_graph(tmp_path)


def test_decimal_commas(tmp_path):
    (tmp_path / "a__r__a.csv").write_text("s;t\n1;2\n")
    (tmp_path / "a.csv").write_text("id;x\n1;1,5\n2;1,250\n")
    assert read_graph(tmp_path).x_dict["a"].toarray().tolist() == [[1.5], [1.25]]
    edit(tmp_path / "a.csv", "1,5", "15")
    with pytest.raises(InputError, match="line 3, column 'x'.*decimal comma or a thousands"):
        read_graph(tmp_path)


@pytest.mark.parametrize(
    ("layout", "name", "old", "new", "message"),
    [
        ("hgb", "link.dat", "1\t13", "\n1\t99", "link.dat, line 3: id 99 is out of range"),
        ("hgb", "link.dat", "1\t13", "1\tx", "link.dat, line 2: expected a whole number"),
        ("hgb", "link.dat", "1\t13", "1\t2", "link.dat, line 2: relation 0 joins other"),
        ("hgb", "node.dat", "1,0,0.1", "1,0", "node.dat, line 2: 2 features, but"),
        ("hgb", "node.dat", "1,0,0.1", "1,0,nan", "node.dat, line 2: a feature is NaN"),
        ("hgb", "node.dat", "13\tk", "12\tk", "node.dat, line 14: id 12 is listed twice"),
        ("hgb", "label.dat.test", "8\t", "1\t", "label.dat.test, line 1: node 1 is labelled twice"),
        ("hgb", "info.dat", "}", "", "info.dat is not in HGB's form"),
        ("cites", "x_meta_1.cites", "30 30", "30 31", "line 3: id 31 is out of range"),
        ("films", "film.csv", "f02,", "f01,", "film.csv, line 3: id 'f01' is already on line 2"),
        ("films", "film.csv", "f02,", "f" * 501 + ",", "line 3, column 'id': 'ffff"),
        ("films", "film.csv", "f02,", "f02,x,", "film.csv, line 3: 7 cells"),
        ("films", "film.csv", "f02,", 'f02,"', "a quote is misplaced"),
        ("films", "film.csv", "drama,", "drama,about ", "film.csv, line 3, column 'year'"),
        ("films", "film.csv", "drama,", "drama,1e", "line 3, column 'year'"),
        ("films", "film.csv", "drama,", "Drama,", "differ only in letter case"),
        ("films", "film.csv", "stock", "split", "line 2, column 'split'"),
        ("films", "film.csv", "stock", "Year", "column 6 needs a name"),
        ("films", "film.csv", "label", "genre", "no labels"),
        ("films", "film__about__keyword.csv", "film,keyword\n", "", "the header is missing"),
        ("films", "film__about__keyword.csv", "film,keyword", "Keyword,Film ID", "that film.csv does not list"),
        ("films", "film__about__keyword.csv", "f01,", ",", "line 2, column 'film': '' marks a missing value"),
    ],
)
def test_faults_are_named(cli, request, layout, name, old, new, message):
    edit((folder := request.getfixturevalue(layout)) / name, old, new)
    assert message in cli.refusal("--dataset", folder)


def test_wrong_kinds_of_file(cli, films, hgb, tmp_path):
    (tmp_path / "page.zip").write_text("\n<!DOCTYPE html><html>Quota exceeded")
    assert "HTML page" in cli.refusal("--dataset", tmp_path / "page.zip")
    whole = shutil.make_archive(tmp_path / "cut", "zip", hgb)
    with open(whole, "r+b") as file:
        file.truncate(500)
    assert "cut off" in cli.refusal("--dataset", whole)
    assert "several datasets" in cli.refusal("--dataset", tmp_path)
    (tmp_path / "other").mkdir()
    assert "no dataset in a known layout" in cli.refusal("--dataset", tmp_path / "other")
    (films / "film.csv").write_bytes(b"id,label\nf01,x\nf02,caf\xe9\n")
    assert "film.csv, line 3: the text is not UTF-8" in cli.refusal("--dataset", films)
    (films / "film.csv").write_text("id,label\nf01,x\nf02,x\nf03,x\n")
    assert "one class" in cli.refusal("--dataset", films)
    (films / "film.csv").rename(films / "films.csv")
    assert "no relation has the node type 'films'" in cli.refusal("--dataset", films)


@pytest.mark.parametrize("layout", ["hgb", "cites", "films", "zip"])
def test_fuzzed_files_are_read_or_refused(request, layout, tmp_path):
    path, rng, refused = request.getfixturevalue(layout.replace("zip", "hgb")), random.Random(0), 0
    files = sorted(path.iterdir())
    if layout == "zip":
        files = [path := tmp_path / shutil.make_archive(tmp_path / "a", "zip", path)]
    junk = [
        b"",
        b"\t",
        b"\n",
        b",",
        b'"',
        b"-",
        b"|",
        b"\0",
        b"\xff",
        b"nan",
        b"9" * 25,
        b" ",
        b"1",
        b"\r",
        "²".encode(),
    ]
    for _ in range(400):
        original = (file := rng.choice(files)).read_bytes()
        at = rng.randrange(min(len(original), rng.choice([60, 10**6])) + 1)
        file.write_bytes(original[:at] + rng.choice(junk) + original[at + rng.choice([0, 1, 1, 5, 10**6]) :])
        try:
            assert read_graph(path).edge_index_dict
        except InputError as error:
            refused += 1
            assert path.name in str(error)
        file.write_bytes(original)
    assert 0 < refused < 400


def test_split_is_seeded_and_by_class():
    graph = split_nodes(toy_graph(), 1)
    assert [graph.y[nodes].bincount().tolist() for nodes in graph.split.values()] == [[60] * 3, [20] * 3, [20] * 3]
    assert sorted(torch.cat(list(graph.split.values())).tolist()) == list(range(300))
    given = split_nodes(replace(graph, split={"train": torch.arange(150), "test": torch.arange(200, 300)}), 1)
    assert [len(nodes) for nodes in given.split.values()] == [120, 30, 100]
    pairs = split_nodes(replace(graph, y=torch.arange(300) // 2, classes=[], split={}), 1)  # 150 classes of two
    assert [len(nodes) for nodes in pairs.split.values()] == [180, 60, 60]
    assert len(pairs.y[pairs.split["train"]].unique()) == 150
    assert [split_nodes(toy_graph(), seed).split["val"].equal(graph.split["val"]) for seed in (1, 2)] == [True, False]


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_graph_from_tensors_with_odd_corners(model):
    edges = {
        ("items", "in", "a.b"): torch.tensor([[0, 1, 2], [0, 0, 0]]),
        ("items", "none", "items"): torch.zeros(2, 0, dtype=torch.long),
        ("items", "none", "nothing"): torch.zeros(2, 0, dtype=torch.long),
    }
    y = torch.arange(40) % 2
    graph = HeteroGraph({"items": y[:, None]}, edges, "items", y, {"train": torch.arange(40) < 30})
    run = train.train(graph, model=model, epochs=60)
    assert [label for _, label, _ in run.predictions()][30:] == ["0", "1"] * 5 and run.report["test"] == {}


@pytest.mark.parametrize(
    ("x", "edges", "message"),
    [
        (torch.ones(2, 1), [[0], [2]], "out of range"),
        (torch.ones(2, 1), [[0], [-1]], "whole numbers from 0"),
        (torch.ones(2, 1), [[0, 1]] * 3, "shape"),
        (torch.full((2, 1), torch.nan), [[0], [1]], "NaN"),
    ],
)
def test_graph_from_faulty_tensors(x, edges, message):
    with pytest.raises(InputError, match=message):
        HeteroGraph({"a": x}, {("a", "r", "a"): torch.tensor(edges)})
