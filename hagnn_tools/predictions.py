"""From a model's outputs to predictions.csv and embeddings.npz."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from data import HeteroGraph
from hagnn_tools import ranking
from hagnn_tools.grown import Outputs
from hagnn_tools.matrices import joined

Row = tuple[Any, ...]  # id, prediction and confidence, and for a class also split, true label and probabilities


def class_rows(graph: HeteroGraph, labelled: HeteroGraph, p: Tensor) -> Iterator[Row]:
    """A header, and a row for each target node of `graph`, which starts with the nodes of `labelled`."""
    classes, n = labelled.classes, len(labelled.y)

    def names(rows: Tensor) -> list[str]:
        return ["|".join(classes[c] for c in np.flatnonzero(row)) for row in rows.numpy()]

    split, truth = np.full(len(p), "", object), names(labelled.label_rows(torch.arange(n))) + [""] * (len(p) - n)
    for part, nodes in labelled.split.items():
        split[nodes.numpy()] = part
    if labelled.y.dim() == 1:
        said, confidence = [classes[c] for c in p.argmax(1).tolist()], p.amax(1)
    else:  # several labels: the confidence is that of the least certain yes or no
        said, confidence = names(p > 0.5), torch.maximum(p, 1 - p).amin(1)
    yield "id", "prediction", "confidence", "split", "label", *(f"p_{c}" for c in classes)
    yield from zip(graph.node_ids(labelled.target), said, confidence.tolist(), split, truth, *p.T.tolist(), strict=True)


def link_rows(
    graph: HeteroGraph, old: HeteroGraph, decoder: nn.Module, outputs: Outputs, calibration: list[float], only: slice
) -> Iterator[Row]:
    """A header, and a row for each of the best new links of these heads."""
    assert old.link
    (head, _, tail), links = old.link, torch.cat([graph.edge_index_dict[old.link], old.held_out], 1)
    known = joined(replace(graph, edge_index_dict={old.link: links}), head, tail)
    best, index = ranking.best_tails(decoder, outputs[head][0][only], outputs[tail][0], known[only])
    heads, tails, found = graph.node_ids(head)[only], graph.node_ids(tail), best.isfinite()
    p = (calibration[0] * best[found] + calibration[1]).sigmoid()
    yield "id", "prediction", "confidence"
    for i, j, confidence in zip(found.nonzero()[:, 0].tolist(), index[found].tolist(), p.tolist(), strict=True):
        yield heads[i], tails[j], confidence


def as_csv(rows: Iterable[Row]) -> str:
    @cache
    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
        return "'" + cell if re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell) else cell

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([as_text(x) if isinstance(x, str) else f"{x:.4f}" for x in row] for row in rows)
    return text.getvalue()


def write_embeddings(file: IO[bytes], types: list[str], graph: HeteroGraph, outputs: Outputs) -> None:
    """As `np.savez`. numpy pads every id to the longest one's length, so the ids are compressed one by one."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for prefix, t in zip(("", "tail_"), types, strict=False):
            width = max(map(len, ids := graph.node_ids(t)))
            with archive.open(f"{prefix}ids.npy", "w", force_zip64=True) as entry:
                header = {"descr": f"<U{width}", "fortran_order": False, "shape": (len(ids),)}
                np.lib.format.write_array_header_1_0(entry, header)
                entry.writelines(node.encode("utf-32-le").ljust(4 * width, b"\0") for node in ids)
            with archive.open(zipfile.ZipInfo(f"{prefix}embeddings.npy"), "w", force_zip64=True) as entry:
                np.save(entry, outputs[t][0].numpy())
