"""The settings that suit each model, task and named dataset."""

from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

from data import HeteroGraph, InputError
from hagnn_tools.catalog import DATASETS
from hagnn_tools.settings import MSGCN, Config

HELP = "The presets change some of these defaults; results.json has the values that a run took."

# A run takes every row that fits its model, its preset and all of the row's other words, top down; flags come last.
# `benchmark` is any dataset of the catalogue, and `own` any other. docs/results.md says how the rows were chosen.
PRESETS: dict[str, dict[str, Any]] = {
    # Meta-paths from Table XII. ACM has no row there.
    "hagnn * imdb": dict(metapaths="AMDMA,AMA,KMAMK,KMK"),
    "hagnn * dblp": dict(metapaths="APTPA,APA,PAP,PTP"),
    "hagnn * acm": dict(metapaths="PAP,PPP"),
    "hagnn * freebase": dict(metapaths="MBOM,MBOBUM"),
    "hagnn * lastfm": dict(metapaths="UAU,AUA,TAT"),
    "hagnn * pubmed": dict(metapaths="none"),  # as in the authors' code
    "* * benchmark": dict(scale="none"),  # their features are word counts and vectors, on one scale already

    "hagnn tuned": dict(delta="linear"),
    "hagnn tuned own": dict(intra_layers=1, label_smoothing=0.3, own_dropout=0.5, dropout=0.7, weight_decay=1e-3,
                            patience=40),
    "hagnn tuned link": dict(dropout=0.2, own_dropout=0.0, weight_decay=0.0, stop_on="score"),
    "hagnn tuned link own": dict(intra_layers=2, type_bias=0.1, beta=0.8, message_size=0.05, dropout=0.3,
                                 epochs=500, patience=150),
    "hagnn tuned toy": dict(metapaths="APTPA", beta=0.8, message_size=1.0, own_dropout=0.0, dropout=0.2),
    "hagnn tuned imdb": dict(metapaths="MDM,MAM,MKM,AMA,KMK", intra_layers=1, inter_layers=6, dropout=0.6,
                             lr=7e-3, weight_decay=1e-4, average=0.95, patience=10),
    "hagnn tuned dblp": dict(metapaths="APTPA,APCPA", features="ids", inter_layers=3, beta=0.8, message_size=1.0,
                             label_smoothing=0.3, weight_decay=1e-3, epochs=110, patience=110),
    "hagnn tuned acm": dict(inter_layers=3, attention_dropout=0.5, row_sum=1.0, weight_decay=1e-4, patience=15),
    "hagnn tuned freebase": dict(inter_layers=4, attention_dropout=0.3),
    "hagnn tuned lastfm": dict(near_negatives=0.5, epochs=170),
    "hagnn tuned pubmed": dict(features="ids", inter_layers=3, type_bias=0.1, slope=0.01, dropout=0.5,
                               attention_dropout=0.5, weight_decay=1e-4, patience=30),

    # The authors' code. Its output layer counts as one more inter-type layer, and takes the place of Eq. 12.
    "hagnn paper": dict(head_dim=64, inter_layers=3, delta="even", beta=0.5, attention_dropout=0.5,
                        lr=5e-4, weight_decay=1e-4, average=0.0, positive_weight=1.0, epochs=500, patience=30),
    "hagnn paper classify": dict(variant="wo-combine", unit_logits=True),
    "hagnn paper link": dict(features="ids", slope=0.01, beta=0.2),
    "hagnn paper dblp": dict(metapaths="APTPA,APCPA,PAP,PTP", features="target"),
    "hagnn paper imdb": dict(metapaths="AMDMA,KMAMK", inter_layers=6, slope=0.1, lr=1e-3, weight_decay=2e-4),
    "hagnn paper lastfm": dict(metapaths="UAU,UATAU,AUA,TAT", heads=2, inter_layers=4, weight_decay=2e-4),

    "msgcn tuned": dict(hidden=64, degree_shares=True, drop_input=True, lr=0.02, epochs=500, patience=100,
                        stop_on="score"),
    "msgcn tuned benchmark": dict(row_sum=8.0),
    "msgcn tuned own": dict(content="learned"),
    "msgcn tuned link": dict(dropout=0.2, weight_decay=0.0, epochs=200, patience=30),
    "msgcn tuned link own": dict(lr=0.03, epochs=500, patience=150),
    "msgcn tuned acm-1500": dict(hidden=32, row_sum=1.0, lr=0.03, epochs=1000, patience=200),
    "msgcn tuned dblp-1500": dict(hidden=16, row_sum=0.0, dropout=0.6, drop_input=False, weight_decay=1e-3,
                                  average=0.98, epochs=1000, patience=200),
    "msgcn paper": dict(row_sum=1.0, lr=5e-3, average=0.0, epochs=1000, patience=1000),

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
        scopes = {task, *([dataset, "benchmark"] if dataset in DATASETS else ["own", "toy" * (dataset == "toy")])}
        if model in ("*", base.model) and name in ("*", base.preset) and scopes.issuperset(scope):
            preset |= row
    if base.near_negatives:  # it is about how non-links are drawn
        preset["negatives"] = "one"
    return replace(Config(**preset | given), task=task)
