"""The settings that suit each model, task and named dataset."""

from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

from data import HeteroGraph, InputError
from hagnn_tools.catalog import DATASETS
from hagnn_tools.settings import MSGCN, Config

HELP = "The presets change some of these defaults; results.json has the values that a run took."

# A run takes every row that fits its model, preset, and task or dataset, top down; flags come last.
# The tuned rows were chosen on validation scores.
PRESETS: dict[str, dict[str, Any]] = {
    # Meta-paths from Table XII. ACM has no row there: PAP is strong and PPP (two citations) weaker, as §V-G advises.
    "hagnn * imdb": dict(metapaths="AMDMA,AMA,KMAMK,KMK"),
    "hagnn * dblp": dict(metapaths="APTPA,APA,PAP,PTP"),
    "hagnn * acm": dict(metapaths="PAP,PPP"),
    "hagnn * freebase": dict(metapaths="MBOM,MBOBUM"),
    "hagnn * lastfm": dict(metapaths="UAU,AUA,TAT"),
    "hagnn * pubmed": dict(metapaths="GSDG,GCG,CGDC,CSDC"),

    "* * benchmark": dict(scale="none"),  # their features are word counts and vectors, on one scale already
    "hagnn tuned *": dict(inter_layers=4, delta="linear", attention_dropout=0.3),
    "hagnn tuned toy": dict(metapaths="APTPA", intra_layers=1, inter_layers=2, beta=0.8, message_size=1.0,
                            dropout=0.2, attention_dropout=0.0, label_smoothing=0.0, own_dropout=0.0),
    "hagnn tuned link": dict(inter_layers=2, dropout=0.2, attention_dropout=0.0, weight_decay=0.0, stop_on="score"),
    "hagnn tuned imdb": dict(inter_layers=6, dropout=0.6, attention_dropout=0.2,
                             lr=7e-3, weight_decay=1e-4, average=0.95, patience=10),
    "hagnn tuned dblp": dict(metapaths="APTPA,APCPA", features="ids", inter_layers=3, attention_dropout=0.0,
                             label_smoothing=0.3, weight_decay=1e-3, epochs=80),
    "hagnn tuned acm": dict(inter_layers=3, attention_dropout=0.5, row_sum=1.0, weight_decay=1e-4, patience=15),
    "hagnn tuned lastfm": dict(near_negatives=0.5, epochs=130),
    "hagnn tuned pubmed": dict(hidden=32, heads=4, intra_layers=1, type_bias=0.5, dropout=0.0, lr=0.03,
                               weight_decay=1e-3),

    # The authors' output layer counts as one more inter-type layer.
    "hagnn paper *": dict(head_dim=64, inter_layers=3, delta="softmax", attention_dropout=0.5,
                          lr=5e-4, weight_decay=1e-4, average=0.0, positive_weight=1.0, epochs=300, patience=30),
    "hagnn paper link": dict(features="ids", slope=0.01, inter_layers=2),
    "hagnn paper dblp": dict(features="target"),
    "hagnn paper imdb": dict(inter_layers=6, slope=0.1, lr=1e-3, weight_decay=2e-4),
    "hagnn paper lastfm": dict(heads=2, inter_layers=3),

    "msgcn tuned *": dict(hidden=64, degree_shares=True, drop_input=True, lr=0.02,
                          epochs=500, patience=100, stop_on="score"),
    "msgcn tuned benchmark": dict(row_sum=8.0),
    "msgcn tuned own": dict(content="learned"),
    "msgcn tuned link": dict(dropout=0.2, weight_decay=0.0, epochs=200, patience=30),
    "msgcn tuned acm-1500": dict(hidden=32, row_sum=1.0, lr=0.03, epochs=1000, patience=200),
    "msgcn tuned dblp-1500": dict(hidden=32, row_sum=8.0, dropout=0.8, weight_decay=1e-3, average=0.98,
                                  epochs=1000, patience=200),
    "msgcn paper *": dict(row_sum=1.0, lr=5e-3, average=0.0, epochs=1000, patience=1000),
    "* tuned link own": dict(negatives="all", stop_on="recall"),
}  # fmt: skip


def configure(graph: HeteroGraph, **given: Any) -> Config:
    """The full settings of a run on this graph, from those that the user gave."""
    names = [setting.name for setting in fields(Config)]
    for name in given.keys() - names:
        hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, names, 1))
        raise InputError(f"{name!r} is no setting of a run{hint}")
    base = Config(**given)
    if not given.keys() >= {"dataset", "task", "runs", "beta", "fusion"}:  # results.json has both models' settings
        base.check_model()
    task, dataset = base.task, base.dataset.lower()
    if task == "auto":
        task = "link" if base.link or (graph.link and not graph.target) else "classify"
    if task != "link" and (base.stop_on == "recall" or base.negatives == "all"):
        raise InputError("--stop-on recall and --negatives all are for --task link")
    if base.label and (task == "link" or not graph.files):
        raise InputError("--label names the column to classify in CSV files, so it would change nothing here")
    if base.link and task != "link":
        raise InputError(f"--link does not go with --task {task}")
    preset: dict[str, Any] = {name: value for name, value in vars(MSGCN).items() if name in names}
    preset = preset if base.model == "msgcn" else {}
    for key, row in PRESETS.items():
        model, name, *scope = key.split()
        scopes = {"*", task, *([dataset, "benchmark"] if dataset in DATASETS else ["own", "toy" * (dataset == "toy")])}
        if model in ("*", base.model) and name in ("*", base.preset) and scopes.issuperset(scope):
            preset |= row
    if base.near_negatives:  # it is about how non-links are drawn
        preset["negatives"] = "one"
    return replace(Config(**preset | given), task=task)
