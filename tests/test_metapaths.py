import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from conftest import random_graph
from test_hagnn import counted

import hagnn
import train
from data import HeteroGraph, InputError, split_nodes, toy_graph
from hagnn_tools.metapaths import search, sizes
from hagnn_tools.metapaths.counts import PathCounter, SumOfProducts
from hagnn_tools.metapaths.text import parse, spell


def hub(n):
    edges = {("user", "in", "club"): torch.stack([torch.arange(n), torch.zeros(n, dtype=torch.long)])}
    return HeteroGraph({}, edges, "user", torch.arange(n) % 2)


def test_parse():
    num_nodes = {"blog": 1, "blog-post": 1, "user": 1}
    graph = HeteroGraph({}, {("user", "writes", "blog-post"): [[0], [0]]}, num_nodes=num_nodes)
    want = [("user", "blog-post", "user")]
    assert parse(" User-blog-post-user", graph) == parse("upu,UPU", graph, "B P U") == want
    faults = {
        "UBU": "blog and blog-post",
        "UXU": "none of the types",
        "user-blog-user": "no such relation joins user and blog",
        "user": "not a closed",
    }
    for text, message in (faults | {"user-blog-post": "not a closed", "": "not a closed"}).items():
        with pytest.raises(InputError, match=message):
            parse(text, graph)


@pytest.mark.parametrize("seed", range(4))
def test_estimate_is_close(seed):
    graph, paths = random_graph(seed, (900, 700, 30)), [tuple("abcba"), tuple("aba")]
    assert PathCounter(graph)(paths).estimate_entries() == pytest.approx(counted(graph, paths).nnz, rel=0.15)


def test_a_hub_is_refused_or_passed_over(monkeypatch):
    monkeypatch.setattr(sizes, "free_memory", lambda: 16e9)
    tracemalloc.start()
    with pytest.raises(InputError, match="user-club-user joins about 10,000,000,000 pairs.*`max_neighbors`"):
        train.train(hub(100_000), metapaths="UCU")
    assert tracemalloc.get_traced_memory()[1] < 3e8
    tracemalloc.stop()
    assert train.train(hub(100_000), epochs=1, hidden=4, heads=1).report["metapaths"] == "none"


def test_a_cap_needs_little_memory(monkeypatch):
    monkeypatch.setattr(SumOfProducts, "BLOCK", 2**16)
    counts = PathCounter(hub(3000))([("user", "club", "user")])
    tracemalloc.start()
    delta = sp.vstack(list(counts.blocks(cap=5)))
    assert tracemalloc.get_traced_memory()[1] < 9e6 and delta.nnz == 15_000  # the whole has 9M entries of 12 bytes
    tracemalloc.stop()
    assert np.mean(delta.indices) == pytest.approx(1500, abs=40)


def test_choice_follows_training_labels_and_no_others():
    i, rng = torch.arange(400), np.random.default_rng(0)
    by = {"team": i % 80, "noise": torch.from_numpy(rng.integers(80, size=400)), "city": i % 8, "world": 0 * i}
    edges = {("person", "in", t): torch.stack([i, group]) for t, group in by.items()}
    graph = split_nodes(HeteroGraph({}, edges, "person", i % 2), 0)
    paths, reasons = search.choose(PathCounter(graph), 0.01, use_labels=True)
    assert [p for p in paths if p[0] == "person"] == [("person", "team", "person"), ("person", "city", "person")]
    y = torch.zeros_like(i).index_put((graph.split["train"],), graph.y[graph.split["train"]])
    assert search.choose(PathCounter(replace(graph, y=y)), 0.01, use_labels=True) == (paths, reasons)


def test_the_printed_choice_repeats_the_run(cli):
    first = cli.train("--epochs", 2, "--device", "cpu", "--metapaths", "auto")
    choice = cli.err.split("chose --metapaths ")[1].split()[0]
    assert parse(choice, toy_graph())
    assert (
        cli.train("--epochs", 2, "--device", "cpu", "--metapaths", choice)["runs"][0]["history"]
        == first["runs"][0]["history"]
    )


def likes_and_dislikes():
    """Everyone rates the same kinds of item, and only which they like tells fans from critics."""
    users, items = torch.arange(200).repeat(6), torch.randint(40, (1200,))
    liked = (users + items) % 2 == 0
    edges = {
        ("user", name, "item"): torch.stack([users, items])[:, kept]
        for name, kept in (("likes", liked), ("hates", ~liked))
    }
    return HeteroGraph(
        {},
        edges | {("item", "liked-by", "user"): edges["user", "likes", "item"].flip(0)},
        "user",
        torch.arange(200) % 2,
    )


def test_a_step_can_name_its_relation():
    graph, path = likes_and_dislikes(), ("user", ("likes", "item"), ("hates", "user"))
    assert parse("user-likes:item-hates:user,User-likes-item-hates-user", graph) == [path]
    assert parse(spell([path]), graph) == [path]
    assert {name for _, name, _ in search.schema(graph)} == {"", "likes", "hates"}
    likes, hates = (
        torch.zeros(200, 40).index_put(tuple(graph.edge_index_dict["user", r, "item"]), torch.tensor(1.0))
        for r in ("likes", "hates")
    )
    assert hagnn.path_counts(graph.edge_index_dict, graph.num_nodes, [path]).to_dense().float().equal(hates @ likes.T)
    assert (counted(graph, [path]).toarray() == (hates @ likes.T).numpy()).all()
    with pytest.raises(InputError, match="no such relation joins user and user"):
        parse("user-likes:user", graph)


def test_train_takes_paths_as_the_model_does():
    paths = [("user", ("likes", "item"), ("hates", "user")), ("item", "user", "item")]
    assert train.train(likes_and_dislikes(), metapaths=paths, epochs=1).blueprint.metapaths == paths


def test_auto_tells_relations_apart(tmp_path):
    run = train.train(likes_and_dislikes(), epochs=40, out=tmp_path)
    assert ":" in run.report["metapaths"] and run.report["test"]["accuracy"] > 0.9
    assert train.Run.load(tmp_path).predictions() == run.predictions()


@pytest.mark.parametrize("hubs", [2, 9])
def test_a_costly_path_must_show_its_worth(hubs):
    i = torch.arange(2600)
    edges = {("shop", "has", "kind"): torch.stack([i, i % hubs]), ("shop", "in", "street"): torch.stack([i, i % 520])}
    graph = split_nodes(HeteroGraph({}, edges, "shop", i % 2), 0)
    paths, _ = search.choose(PathCounter(graph), 0.01, use_labels=True)
    assert ("shop", "street", "shop") in paths and not any("kind" in path for path in paths)


def test_describe_refuses_what_training_refuses(cli):
    path = "-".join(["author"] + ["paper-venue-paper-author"] * 12)
    assert "64 bits" in cli.refusal("--metapaths", path) and "64 bits" in cli.refusal("--metapaths", path, "--describe")


def test_redundancy_is_def_5():
    graph, paths = random_graph(0, (30, 40, 9)), [tuple("aba"), tuple("aaa")]
    a, b = (hagnn.path_counts(graph.edge_index_dict, graph.num_nodes, [path]).to_dense() > 0 for path in paths)
    (line,) = [line for line in sizes.describe(PathCounter(graph), "a", paths) if line.startswith("redundancy")]
    both = int((a & b).sum())
    assert both and f"{both / int((a | b).sum()):.2%} of the union, {both / int(min(a.sum(), b.sum())):.2%} of" in line
