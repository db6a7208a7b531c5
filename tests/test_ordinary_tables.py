"""Kinds of ordinary table, each with its right result under the default flags."""

import numpy as np
import pytest
from conftest import same_weights, write_tables

import train
from data import HeteroGraph
from hagnn_tools import catalog
from hagnn_tools.runs import new_nodes
from hagnn_tools.tables import scaling

N = 600
KIND = np.random.default_rng(1).permutation(N) % 3
WORDS = np.array(["ash", "birch", "cedar"])


def shops(folder, label=WORDS[KIND], tags=None, **columns):
    """Shops with these columns, and three random tags each unless others are given."""
    rng, ids = np.random.default_rng(0), [f"s{i}" for i in range(len(label))]
    tags = rng.integers(40, size=(len(ids), 3)) if tags is None else tags
    return write_tables(
        folder,
        shop=[("id", "label", *columns), *zip(ids, label, *columns.values(), strict=True)],
        shop__has__tag=[("shop", "tag"), *((shop, f"t{t}") for shop, own in zip(ids, tags, strict=True) for t in own)],
    )


def accuracy(folder, **settings):
    return train.train(folder, quiet=True, **settings).report["test"]["accuracy"]


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=N).round(2)


@pytest.mark.parametrize("filled", [np.ones(N, int), noise()], ids=["flag", "amount"])
def test_whether_a_cell_is_empty_reaches_the_model(tmp_path, filled):
    assert accuracy(shops(tmp_path, WORDS[KIND % 2], member=np.where(KIND % 2, filled.astype(str), ""))) == 1


def test_one_outlier_does_not_erase_a_column(tmp_path):
    size = 50 + 10 * noise() + 33 * (KIND % 2)
    clean = accuracy(shops(tmp_path, WORDS[KIND % 2], size=size, noise=noise(1)))
    size[7] = 999_999
    assert accuracy(shops(tmp_path, WORDS[KIND % 2], size=size, noise=noise(1))) >= clean - 0.02 > 0.88


@pytest.mark.parametrize("name", ["region_id", "regionId", "Region Code", "zip"])
def test_whole_numbers_that_are_named_like_an_id_are_a_category(tmp_path, name):
    code = 100 + KIND + 3 * (np.arange(N) % 5)
    as_numbers, as_text = (
        train.train(shops(tmp_path, **{name: column}, paid=code, id_score=noise()), epochs=2, device="cpu")
        for column in (code, [f"r{c}" for c in code])
    )
    assert same_weights(as_numbers, as_text) and {"paid", "id_score"} < set(as_numbers.graph.columns["shop"])


def test_a_category_may_have_many_values_but_free_text_is_skipped(cli, tmp_path):
    town = np.arange(1800) % 120
    folder = shops(tmp_path / "a", WORDS[town % 3], town=[f"t{t}" for t in town], motto=[f"m{i}" for i in range(1800)])
    assert cli.train("--dataset", folder, "--epochs", 20)["mean"]["accuracy"] > 0.98
    assert "hardly a value repeats: motto" in cli.out


@pytest.mark.parametrize(
    ("labels", "classes"), [("-1 0 1 2", "0 1 2"), ("-1.0 a b", "a b"), ("-1 1", "1 -1"), ("-2 -1 0", "0 -1 -2")]
)
def test_minus_one_is_unknown_unless_it_must_be_a_class(tmp_path, labels, classes):
    graph = train.train(shops(tmp_path, np.resize(labels.split(), N)), epochs=1).graph
    assert graph.classes == classes.split()
    assert graph.labelled.sum() == N * len(graph.classes) // len(labels.split())


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
@pytest.mark.parametrize("odd", ["alder", "beech", "birch|yew"])
def test_a_test_rows_label_never_changes_the_weights(tmp_path, model, odd):
    runs = []
    for last in ("ash", odd):
        folder = shops(tmp_path, [*WORDS[KIND[1:]], last], split=np.repeat(["train", "test"], [500, 100]), x=noise())
        runs.append(train.train(folder, model=model, epochs=4, device="cpu"))
    assert same_weights(*runs) and runs[0].predictions() == runs[1].predictions()


@pytest.mark.parametrize("scale", ["standard", "none"])
def test_hidden_nodes_never_change_the_columns(tmp_path, scale):
    town = np.array([f"t{i // 3}" for i in range(N)], object)  # three rows each, so each hidden one could tip it

    def trained():
        split = np.repeat(["train", "test"], [200, 400])
        return train.train(
            shops(tmp_path, town=town, split=split), task="inductive", epochs=2, device="cpu", scale=scale
        )

    before = trained()
    town[[int(node[1:]) for node in before.grown.ids["shop"][300:]]] = "elsewhere"
    assert same_weights(before, trained())


def thirty_classes(each):
    """A shop's tags tell its classes, with some noise."""
    rng = np.random.default_rng(0)
    classes = rng.random((900, 30)).argsort(1)[:, :each]
    tags = (
        5 * classes.repeat(3, 1) + rng.integers(5, size=(900, 3 * each)) + 5 * (rng.random((900, 3 * each)) < 0.1)
    ) % 150
    return ["|".join(f"c{c}" for c in own) for own in classes], tags


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_many_labels_are_learnt(tmp_path, model):
    report = train.train(shops(tmp_path, *thirty_classes(2)), model=model).report
    assert report["test"]["micro_f1"] > report["baselines"]["linear model"]["micro_f1"] - 0.08 > 0.75


@pytest.mark.parametrize("model", ["hagnn", "msgcn"])
def test_one_row_with_two_labels_costs_little_and_no_prediction_is_empty(tmp_path, model):
    labels, tags = thirty_classes(1)
    split = np.repeat(["train", "test"], [700, 200])
    single = accuracy(shops(tmp_path, labels, tags, split=split), model=model)
    folder = shops(tmp_path, ["c1|c2"] * 4 + labels[4:], tags, split=split)
    run = train.train(folder, model=model)
    assert run.graph.y.dim() == 2 and run.report["test"]["accuracy"] > single - 0.08
    assert all(prediction for _, prediction, _ in train.train(folder, model=model, epochs=20).predictions())


@pytest.mark.parametrize("flags", ["--model hagnn --label-smoothing 0.5", "--model msgcn"])
def test_confidence_is_the_chance_of_being_right(cli, tmp_path, flags):
    kind = np.arange(9000) % 3
    x = {f"x{c}": 2.5 * (kind == c) + np.random.default_rng(c).normal(size=9000) for c in range(3)}
    cli.train("--dataset", shops(tmp_path / "a", WORDS[kind], **x), "--epochs", 25, *flags.split())
    rows = sorted((row for row in cli.rows() if row["split"] == "test"), key=lambda row: float(row["confidence"]))
    for half in (rows[:900], rows[900:]):
        right = np.mean([row["prediction"] == row["label"] for row in half])
        assert np.mean([float(row["confidence"]) for row in half]) == pytest.approx(right, abs=0.05)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (dict(code=KIND + noise() / 20), ["column 'code'"]),
        (dict(tree=WORDS[KIND]), ["column 'tree'"]),
        ({f"is_{w}": (c == KIND).astype(int) for c, w in enumerate(WORDS)}, [f"column 'is_{w}'" for w in WORDS]),
        (dict(tags=KIND[:, None]), ["relation shop__has__tag"]),
        (dict(hint=KIND + noise(2) / 2), []),
    ],
    ids=["number", "category", "dummies", "relation", "none"],
)
def test_a_label_that_is_given_away_is_traced(tmp_path, source, named):
    warnings = train.train(shops(tmp_path, **source, other=noise(1)), epochs=1).report["warnings"]
    found = [w.partition("given away by ")[2].partition(";")[0].split(", ") for w in warnings if "given away" in w]
    assert sorted(sum(found, [])) == named


def test_a_baseline_that_clearly_wins_is_named(cli, tmp_path):
    """The class is whether an account pays or is paid, and the models follow edges both ways."""
    drawn = np.random.default_rng(0).integers(400, size=(4000, 2))
    pays = [(f"a{i}", f"a{j}") if i % 2 < j % 2 else (f"a{j}", f"a{i}") for i, j in drawn]
    accounts = [(f"a{i}", WORDS[i % 2]) for i in range(400)]
    write_tables(tmp_path / "a", account=[("id", "label"), *accounts], account__pays__account=[("from", "to"), *pays])
    cli.train("--dataset", tmp_path / "a", "--epochs", 1)
    assert "warning: the baseline 'linear model' clearly wins" in cli.out
    cli.train()
    assert "warning" not in cli.out


def test_msgcn_chooses_how_to_embed_new_nodes(cli, tmp_path):
    """Only a shop's own column tells its class, and Eq. 13 would average its tags."""
    x = {f"x{c}": 3 * (c == KIND) + noise(c) for c in range(3)}
    shops(tmp_path / "old", WORDS[KIND][:400], **{name: column[:400] for name, column in x.items()})
    cli.train("--dataset", tmp_path / "old", "--model", "msgcn")
    assert "new nodes will be embedded as with --new-nodes forward" in cli.out
    right = {}
    for flags in ("", "--new-nodes weighted"):
        rows = cli.predict("--dataset", shops(tmp_path / "grown", **x), *flags.split()).splitlines()[401:]
        right[flags] = np.mean([row.split(",")[1] for row in rows] == WORDS[KIND][400:])
    assert right[""] > 0.8 > 0.6 > right["--new-nodes weighted"]


def test_msgcn_takes_eq_13_where_that_validates_better(monkeypatch):
    embed = new_nodes.embed

    def spoilt(blueprint, weights, graph, method, important):
        rows = embed(blueprint, weights, graph, method, important)
        return {t: -x for t, x in rows.items()} if method == "forward" else rows

    monkeypatch.setattr(new_nodes, "embed", spoilt)
    assert train.train("toy", model="msgcn", epochs=30).preparation.method == "weighted"


def test_a_category_needs_three_rows(tmp_path):
    graph = catalog.load(str(shops(tmp_path, town=["two"] * 2 + ["three"] * 3 + ["many"] * (N - 5))))
    assert graph.columns["shop"] == ["town=many", "town=three"]


def test_a_normal_column_is_scaled_by_its_mean_and_deviation():
    x = np.random.default_rng(0).normal(50, 7, size=(20_000, 1))
    fitted = scaling.fit(HeteroGraph({"a": x}, {("a", "r", "a"): [[0], [1]]}), "a")
    assert [*fitted.centre, *fitted.spread] == pytest.approx([50, 7], abs=0.35)
