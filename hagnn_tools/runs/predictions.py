"""From a model's outputs to the rows of predictions.csv."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from torch import Tensor

from data import HeteroGraph
from hagnn_tools.runs.blueprint import Blueprint, Weights
from hagnn_tools.tasks import decisions, ranking
from hagnn_tools.tasks.link_split import as_matrix, not_new
from hagnn_tools.tasks.links import Scorer, tail_prior


def class_rows(
    graph: HeteroGraph, labelled: HeteroGraph, p: Tensor, calibration: list[float], allow_empty: bool
) -> Iterator[tuple]:
    """A header, and a row for each target node of `graph`, which starts with the nodes of `labelled`."""

    def names(rows: Tensor) -> list[str]:
        return ["|".join(labelled.classes[c] for c in np.flatnonzero(row)) for row in rows.numpy()]

    split = np.full(len(p), "", object)
    for part, nodes in labelled.split.items():
        split[nodes.numpy()] = part
    truth = names(labelled.label_rows()) + [""] * (len(p) - len(labelled.y))
    said = decisions.decide(p, labelled, allow_empty)
    confidence = decisions.confidence(decisions.certainty(p, said), calibration)
    yield "id", "prediction", "confidence", "split", "label", *(f"p_{c}" for c in labelled.classes)
    yield from zip(graph.node_ids(labelled.target), names(said), confidence, split, truth, *p.T.tolist(), strict=True)


def link_rows(
    graph: HeteroGraph,
    blueprint: Blueprint,
    weights: Weights,
    outputs: decisions.Outputs,
    calibration: list[float],
    only: slice,
) -> Iterator[tuple]:
    """A header, and a row for each of the best new links of these heads."""
    relation = blueprint.graph.link
    assert relation
    links = as_matrix(graph, relation, graph.edge_index_dict[relation])
    known = not_new(links + as_matrix(graph, relation, blueprint.graph.held_out), relation)
    z_head, z_tail = (outputs[t][0] for t in blueprint.types)
    decoder = blueprint.decoder(z_head.shape[1])
    decoder.load_state_dict({name: weights[f"decoder.{name}"] for name in decoder.state_dict()})
    of_tail = tail_prior(links, blueprint.config)
    best, index = ranking.best_tails(Scorer(decoder, z_head, z_tail, of_tail), np.arange(len(z_head))[only], known)
    heads, tails = graph.node_ids(relation[0])[only], graph.node_ids(relation[2])
    found = best.isfinite()
    confidence = decisions.confidence(best[found], calibration)
    yield "id", "prediction", "confidence"
    for i, j, p in zip(found.nonzero()[:, 0].tolist(), index[found].tolist(), confidence, strict=True):
        yield heads[i], tails[j], p


def as_csv(rows: Iterable[tuple]) -> str:
    @cache
    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
        return "'" + cell if re.match(r"(?!-\d+(\.\d+)?\Z)\s*[=+\-@]", cell) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([as_text(x) if isinstance(x, str) else f"{x:.4f}" for x in row] for row in rows)
    return text.getvalue()
