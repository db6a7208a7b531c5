"""The settings that were compared for HAGNN's tuned presets, by cross-validation on the training labels alone."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from harness import Lab, Report, cell, main, table

import train
from data import split_nodes

FOLDS = 5
TABLE_XII = dict(metapaths="AMDMA,AMA,KMAMK,KMK", intra_layers=2, attention_dropout=0.2)
SHORT_PATHS = TABLE_XII | dict(metapaths="MDM,MAM,MKM,AMA,KMK")
SHALLOW = dict(intra_layers=1, inter_layers=2, epochs=130, patience=20)
# Each is a change from the preset.
CANDIDATES: dict[str, list[Any]] = {
    "dblp": [{}, dict(beta=0.5), dict(features="given", row_sum=8.0), SHALLOW]
    + [SHALLOW | x for x in (dict(lr=0.02), dict(message_size=2.0), dict(metapaths="APTPA,APCPA,PAP"))],
    "imdb": [{}, SHORT_PATHS, SHORT_PATHS | dict(message_size=0.1), TABLE_XII]
    + [TABLE_XII | x for x in (dict(message_size=0.1), dict(dropout=0.7), dict(stop_on="score"))]
    + [TABLE_XII | dict(unit_logits=True, positive_weight=1.3)]
    + [
        dict(attention_dropout=0.2, **x) for x in (dict(beta=0.8), dict(own_dropout=0.8), dict(inter_layers=4, lr=0.01))
    ],
    "acm": [dict(label_smoothing=s, metapaths=p) for s in (0.0, 0.3) for p in ("PAP,PPP", "PAP,PSP,PP")]
    + [dict(label_smoothing=0.3, message_size=0.1), dict(label_smoothing=0.3, features="target")]
    + [dict(metapaths="PAP,PSP,PP", beta=0.8, dropout=0.7)],
}


def fold(lab: Lab, dataset: str, change: dict[str, Any], number: int) -> Report:
    graph, config = lab.setup(dataset, seed=number, **change)
    nodes = (graph.split or split_nodes(graph, 0).split)["train"]
    nodes = nodes[graph.labelled[nodes]]
    nodes = nodes[np.random.default_rng(0).permutation(len(nodes))]
    nodes, held = nodes[graph.first_label[nodes].argsort(stable=True)], torch.arange(len(nodes)) % FOLDS == number
    graph = replace(graph, split={"train": nodes[~held], "val": nodes[held]})
    return lab.kept(("fold", asdict(config)), lambda: train.train_once(graph, config, lab.progress).report)


def candidates(lab: Lab) -> None:
    """Validation loss and macro-F1 / micro-F1. --seeds says how many of the five folds to run."""
    for dataset in lab.datasets(*CANDIDATES):
        rows = []
        for change in CANDIDATES[dataset][: 2 if lab.quick else None]:
            folds = list(map(partial(fold, lab, dataset, change), range(min(lab.seeds, FOLDS))))
            loss = fmean(r["history"][r["best_epoch"] - 1]["val_loss"] for r in folds)
            rows.append([change or "the preset", f"{loss:.4f}", cell(folds, "macro_f1", "micro_f1", part="val")])
        table([dataset, "Loss", "Score"], rows)


if __name__ == "__main__":
    main(__doc__, candidates)
