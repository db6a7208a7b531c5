"""Tables as pandas, R and spreadsheets write them give the clean files' graph, or an error that names the cause."""

import csv
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from conftest import ROOT, doc_program, edit, same_weights
from test_readers import content, read_graph

import train
from data import HeteroGraph, InputError
from hagnn_tools import catalog
from hagnn_tools.tables import scaling

CAST = "actor__plays_in__film"


def frames():
    """The films' ids are their row numbers, shuffled, so that a counter fits the edges just as well."""
    rng = np.random.default_rng(0)
    film = pd.DataFrame(
        {"film_id": rng.permutation(60), "label": np.arange(60) % 3, "year": rng.integers(1950, 2020, size=60)}
    )
    film["sequel"], film["stock"] = rng.integers(2, size=60), rng.choice(["colour", "grey"], 60)
    cast = pd.DataFrame({"actor": 100_000 * rng.integers(20, size=150), "film": rng.integers(60, size=150)})
    return {"film": film, CAST: cast}


def write(folder, tables, save=lambda table, file: table.to_csv(file, index=False)):
    folder.mkdir(exist_ok=True)
    for name, table in tables.items():
        save(table, folder / f"{name}.csv")
    return folder


def as_r(table, file):
    table.set_axis(map(str, range(1, len(table) + 1))).to_csv(file, quoting=csv.QUOTE_NONNUMERIC, na_rep="NA")
    file.write_text(re.sub(r",(\d)00000,", r",\1e+05,", file.read_text()))


def twice(table, file):
    table.to_csv(file)
    pd.read_csv(file).to_csv(file)


SAVES = {
    "default": lambda t, f: t.to_csv(f),
    "filtered": lambda t, f: t.set_axis(t.index[::-1] * 3).to_csv(f),
    "reset": lambda t, f: t.reset_index().to_csv(f, index=False),
    "reset-twice": lambda t, f: t.reset_index().reset_index().to_csv(f),
    "read-back": twice,
    "r": as_r,
    "r-read-back": lambda t, f: as_r(t.assign(X=t.index + 1)[["X", *t]], f),
    "floats": lambda t, f: t.astype({c: float for c in t if c != "stock"}).to_csv(f, index=False),
    "booleans": lambda t, f: t.astype({"sequel": bool} if "sequel" in t else {}).to_csv(f, index=False),
    "reversed": lambda t, f: t[t.columns[::-1]].to_csv(f),
    "camel-case": lambda t, f: t.rename(columns={"film": "filmId", "film_id": "FilmID", "actor": "Actors"}).to_csv(f),
    "own-id": lambda t, f: t.rename_axis("id").to_csv(f),
    "other-names": lambda t, f: t.rename(columns={"film": "work", "film_id": "key", "actor": "who"}).to_csv(f),
    "unnamed-index": lambda t, f: t.set_index(t.columns[0]).rename_axis(None).to_csv(f),
    "tsv": lambda t, f: t.to_csv(f.with_suffix(".tsv"), sep="\t", index=False),
    "joined": lambda t, f: f.write_bytes(b"".join(p.to_csv().encode("utf-8-sig") for p in (t[:9], t[9:]))),
}


@pytest.mark.parametrize("name", SAVES)
def test_saved_any_way_is_one_graph(tmp_path, name):
    want = read_graph(write(tmp_path / "clean", frames()))
    assert want.ids["film"] == list(map(str, frames()["film"].film_id))
    assert want.columns == {"film": ["sequel", "stock=colour", "stock=grey", "year"]}
    assert content(read_graph(write(tmp_path / "other", frames(), SAVES[name]))) == content(want)


@pytest.mark.parametrize("marker", ["NA", "NaN", "null", "#N/A", "None", "\\N"])
def test_missing_values(tmp_path, marker):
    tables = frames()
    tables["film"].loc[3:5, ["label", "year", "stock"]] = None
    want = read_graph(write(tmp_path / "empty", tables))
    marked = lambda table, file: table.to_csv(file, na_rep=marker)  # noqa: E731
    assert content(read_graph(write(tmp_path / "a", tables, marked))) == content(want) and want.classes == list("012")
    tables[CAST].loc[4, "actor"] = None
    with pytest.raises(InputError, match=f"{CAST}.csv, line 6, column 'actor': .* marks a missing value"):
        read_graph(write(tmp_path / "b", tables, marked))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {CAST: t[CAST].assign(film=t[CAST].film + 50)}, f"{CAST}.csv, line .* that film.csv does not list"),
        (lambda t: {CAST: t[CAST][:0]}, f"{CAST}.csv, line 1: the table has no rows"),
        (lambda t: {CAST: t[CAST].set_axis(["a", "b"], axis=1).reset_index(names="nr")}, "Name them actor and film"),
        (lambda t: {"films__about__word": t[CAST].set_axis(["a", "b"], axis=1)}, "films__about__word.csv: no chain"),
        (lambda t: {"film__has__cover": pd.DataFrame({"7": [8], "c1": ["c2"]})}, "the header is missing"),
        (lambda t: {"film": t["film"].assign(label=np.arange(60) / 7)}, "column 'label': 60 different labels"),
        (lambda t: {"film": t["film"].assign(label=1990 + np.arange(60) % 15)}, "look like measurements"),
    ],
)
def test_refusals(cli, tmp_path, change, message):
    assert re.search(message, cli.refusal("--dataset", write(tmp_path / "a", frames() | change(frames()))))


def test_a_file_of_labels_alone_may_list_few_nodes(tmp_path):
    tables = frames()
    assert (
        read_graph(write(tmp_path, tables | {"film": tables["film"][["film_id", "label"]][:12]})).labelled.sum() == 12
    )


@pytest.mark.parametrize("name", ["actor.xlsx", "film__about__word.parquet", "film__about__word.csv.gz", "Actors.txt"])
def test_a_table_that_would_go_unread_is_refused(cli, tmp_path, name):
    for other in ("film.xlsx", "film.png", "notes.txt"):  # the source of a table that is read, and no tables
        (write(tmp_path / "a", frames()) / other).write_text("x")
    read_graph(tmp_path / "a")
    (tmp_path / "a" / name).write_text("x")
    assert f"{name} is named like a table" in cli.refusal("--dataset", tmp_path / "a")


def test_dots_that_may_group_thousands(tmp_path):
    (tmp_path / "a__r__a.csv").write_text("s;t\n1;2\n")
    (tmp_path / "a.csv").write_text("id;x\n1;7.685\n2;907\n3;1.25\n")
    assert read_graph(tmp_path).x_dict["a"].toarray()[:, 0].tolist() == [7.685, 907, 1.25]
    edit(tmp_path / "a.csv", "1.25", "1.250")
    with pytest.raises(InputError, match="line 2, column 'x'.*thousands"):
        read_graph(tmp_path)


def test_zip_with_windows_separators(films, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in films.iterdir():
            archive.writestr(f"films\\{file.name}", file.read_bytes())
    assert content(read_graph(tmp_path / "a.zip")) == content(read_graph(films))


def quick(graph, **settings):
    return train.train(graph, epochs=3, device="cpu", **settings)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_a_constant_column_is_no_feature(tmp_path, model):
    bare = frames() | {"film": frames()["film"][["film_id", "label"]]}
    graphs = (read_graph(write(tmp_path, tables)) for tables in (bare, bare | {"film": bare["film"].assign(one=1)}))
    assert same_weights(*(quick(graph, model=model) for graph in graphs))


def test_a_test_row_with_two_labels_does_not_change_training(tmp_path):
    tables = frames()
    tables["film"] = tables["film"].astype({"label": str}).assign(split=["train"] * 50 + ["test"] * 10)
    plain = quick(read_graph(write(tmp_path, tables)))
    tables["film"].loc[55, "label"] = "1|2"
    assert same_weights(plain, quick(read_graph(write(tmp_path, tables))))


def test_label_names_the_target_and_categories_follow_the_run(cli, tmp_path):
    tables = frames()
    cli.train("--dataset", write(tmp_path / "a", tables), "--label", "Stock", "--epochs", 2)
    assert cli.predict().startswith("id,prediction,confidence,split,label,p_colour,p_grey\n")
    assert "no node file has values in a column 'genre'" in cli.refusal("--dataset", tmp_path / "a", "--label", "genre")
    cli.train("--dataset", tmp_path / "a", "--epochs", 2)
    before = cli.predict()
    tables["film"] = pd.concat([tables["film"], pd.DataFrame({"film_id": [77], "stock": "sepia"})]).drop(
        columns="label"
    )
    assert cli.predict("--dataset", write(tmp_path / "b", tables)).startswith(before)


def test_the_docs_recipe_makes_a_dataset(cli, tmp_path, monkeypatch):
    recipe = doc_program("your-graph.md", "explode")
    raw = pd.read_csv(ROOT / "examples" / "films" / "film.csv").rename(columns={"label": "genre"})
    cast = pd.read_csv(ROOT / "examples" / "films" / f"{CAST}.csv").groupby("film").actor.agg("|".join)
    raw.assign(actor=raw.id.map(cast), director=raw.index % 9).drop(columns="id").to_csv(
        tmp_path / "raw.csv", index=False
    )
    monkeypatch.chdir(tmp_path)
    exec("import os, pandas as pd\n" + recipe, {})
    assert len(recipe.strip().splitlines()) <= 5 and cli.train("--dataset", "films", "--label", "genre", "--epochs", 2)
    assert catalog.load("films", label="genre").num_nodes == {"actor": 36, "director": 9, "film": 90}


# ---------------------------------------------------------------- From Python


def people(x):
    edges = {("person", "in", "town"): np.stack([np.arange(x.shape[0]), np.arange(x.shape[0]) % 7])}
    return dict(x_dict={"person": x}, edge_index_dict=edges, target="person", y=np.arange(x.shape[0]) % 2)


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_python_and_csv_give_one_result_and_keep_an_age(tmp_path, model):
    age = np.random.default_rng(0).integers(18, 48, size=300) + 32 * (np.arange(300) % 2)
    graph = people(age[:, None])
    table = pd.DataFrame({"id": range(300), "label": graph["y"], "age": age})
    edges = pd.DataFrame(graph["edge_index_dict"]["person", "in", "town"].T, columns=["person", "town"])
    graphs = HeteroGraph(**graph), read_graph(write(tmp_path, {"person": table, "person__in__town": edges}))
    runs = [train.train(g, model=model, epochs=40, device="cpu") for g in graphs]
    assert same_weights(*runs) and runs[0].report["test"]["accuracy"] > 0.9


def test_default_scaling_keeps_rows_apart_in_any_container():
    x = np.c_[np.arange(1, 41)[:, None] * np.ones(30), np.arange(40) == 3, 1.7e9 + np.arange(40), np.ones(40)]
    kinds = (x, torch.from_numpy(x).to_sparse(), sp.csr_matrix(x), pd.DataFrame(x).astype({30: bool}))
    graphs = [HeteroGraph(**people(k)) for k in kinds]
    want, *others = (torch.tensor(scaling.fit(g, "person")(g.x_dict["person"]).toarray()) for g in graphs)
    assert want.shape == (40, 32) and len(want[:, :30].unique(dim=0)) == len(want[:, 31].unique()) == 40
    for other in others:
        torch.testing.assert_close(other, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(edge_index_dict={("person", "knows", "person"): sp.eye(8)}), r"numpy.stack\(A.nonzero\(\)\)"),
        (dict(edge_index_dict={("person", "knows", "person"): pd.DataFrame(np.eye(2, dtype=int))}), "to_numpy"),
        (dict(edge_index_dict={("person", "person"): [[0], [1]]}), r"\(source type, name, target type\)"),
        (dict(x_dict={"person": pd.DataFrame({"a": list("abababab")})}), "get_dummies"),
        (dict(x_dict={"Person": np.eye(8)}), "'Person' has features, but is in no relation"),
        (dict(y=pd.Series(list("abababab"))), "pandas.factorize"),
        (dict(classes=["only"]), "1 names, but y has 2 classes"),
        (dict(split={"train": np.ones(5, bool)}), "masks of the 8 nodes"),
        (dict(x_dict=object(), edge_index_dict={}), "a HeteroData has"),
    ],
)
def test_python_inputs_that_say_what_to_pass(change, message):
    with pytest.raises(InputError, match=message):
        quick(HeteroGraph(**people(np.eye(8)) | change))


def test_python_inputs_that_work():
    pair, mask = (torch.arange(8), torch.arange(8) % 2), torch.arange(8) < 6
    graph = HeteroGraph({}, {("a", "r", "b"): pair}, "a", pd.Series([0, 1] * 4), {"train": mask.to(torch.uint8)})
    assert graph.edge_index_dict["a", "r", "b"].equal(torch.stack(pair)) and graph.split["train"].equal(torch.arange(6))


def test_train_takes_the_commands_flags(tmp_path):
    graph = HeteroGraph(**people(np.eye(40)))
    run = quick(graph, runs=np.int64(3), out=tmp_path / "run")
    assert [r["seed"] for r in run.results["runs"]] == [0, 1, 2] and run.config.dataset == ""
    assert run.report["val"]["micro_f1"] == max(r["val"]["micro_f1"] for r in run.results["runs"])
    assert train.Run.load(tmp_path / "run", device="cpu").predictions() == run.predictions()
    faults = {
        "already holds": dict(out=tmp_path / "run"),
        "did you mean heads": dict(head=2),
        "like 8": dict(heads="2"),
    }
    for message, settings in faults.items():
        with pytest.raises(InputError, match=message):
            quick(graph, **settings)
    with pytest.raises(InputError, match="cannot read a dict"):
        quick({})


def test_a_feature_that_is_named_like_an_id_or_a_counter_stays(tmp_path):
    tables = frames()
    tables["film"] = tables["film"][["film_id", "year", "label"]].assign(index=np.arange(60) % 7, film_x=1.5, films=2.5)
    assert read_graph(write(tmp_path, tables, SAVES["default"])).columns["film"] == ["film_x", "films", "index", "year"]
