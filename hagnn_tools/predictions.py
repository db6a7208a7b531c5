"""From a model's outputs to predictions.csv and embeddings.npz."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO

import numpy as np
import torch
from torch import Tensor

from data import HeteroGraph
from hagnn_tools.grown import Outputs
from hagnn_tools.matrices import joined
from hagnn_tools.models import Blueprint

CANDIDATES = 10  # new links listed for each head
Row = tuple[str, str, float]  # id, prediction, confidence


def rows(blueprint: Blueprint, weights: Mapping[str, Tensor], graph: HeteroGraph, outputs: Outputs) -> Iterator[Row]:
    """A row for each target node, or for each of a head's best new links."""
    ids, classes, p = graph.node_ids(blueprint.types[0]), blueprint.graph.classes, outputs[blueprint.types[0]][1]
    if blueprint.config.task == "link":
        yield from _best_links(blueprint, weights["decoder.W_r"].cpu(), graph, outputs)
    elif blueprint.graph.y.dim() == 1:
        yield from zip(ids, (classes[c] for c in p.argmax(1).tolist()), p.amax(1).tolist(), strict=True)
    else:  # several labels: the confidence is that of the least certain yes or no
        labels = ("|".join(classes[c] for c in np.flatnonzero(row)) for row in p.numpy() > 0.5)
        yield from zip(ids, labels, torch.maximum(p, 1 - p).amin(1).tolist(), strict=True)


def _best_links(blueprint: Blueprint, W_r: Tensor, graph: HeteroGraph, outputs: Outputs) -> Iterator[Row]:
    (head, tail), link = blueprint.types, blueprint.graph.link
    assert link
    links = torch.cat([graph.edge_index_dict[link], blueprint.graph.held_out], 1)
    known = joined(replace(graph, edge_index_dict={link: links}), head, tail)
    z_head, z_tail = outputs[head][0] @ W_r, outputs[tail][0]
    heads, tails, step = graph.node_ids(head), graph.node_ids(tail), 2**22 // len(z_tail) + 1
    for start in range(0, len(z_head), step):
        logits = z_head[start : start + step] @ z_tail.T
        logits.numpy()[known[start : start + step].nonzero()] = -np.inf
        best, index = logits.topk(min(CANDIDATES, len(z_tail)))
        found = best.isfinite()
        rows = zip(found.nonzero()[:, 0].tolist(), index[found].tolist(), best[found].sigmoid().tolist(), strict=True)
        yield from ((heads[start + i], tails[j], p) for i, j, p in rows)


def as_csv(predictions: Iterable[Row]) -> str:
    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
        return "'" + cell if re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell) else cell

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["id", "prediction", "confidence"])
    writer.writerows((as_text(node), as_text(label), f"{p:.4f}") for node, label, p in predictions)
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
