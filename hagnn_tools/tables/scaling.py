"""How a type's features are scaled. It is fitted to the training graph, and saved with the run."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

import graph_ops as ops
from data import HeteroGraph
from hagnn_tools.tables.columns import CATEGORY_ROWS

ROW_SIZE = 8.0  # the most that the sizes in an average row sum to


@dataclass
class Scaling:
    columns: list[int]  # those that the model reads
    centre: list[float]  # for each of them; an empty cell gets it too
    spread: list[float]
    squash: bool = False  # asinh tames outliers, and keeps their order
    factor: float = 1.0  # one for the type, so that one learning rate suits any width
    row_sum: float = 0.0

    def __call__(self, features: ops.Array) -> sp.csr_array:
        x = sp.csr_array(features, dtype=float)[:, self.columns]
        x = x - sp.csr_array([self.centre])[np.zeros(x.shape[0], int)]
        x.data = np.nan_to_num(x.data / np.take(self.spread, x.indices)).clip(-1e30, 1e30)
        x.data = self.factor * (np.arcsinh(x.data) if self.squash else x.data)
        if self.row_sum:
            x.data *= self.row_sum / abs(x).sum(1).clip(min=self.row_sum).repeat(np.diff(x.indptr))
        x.eliminate_zeros()
        return x.astype(np.float32)

    def tame(self, features: ops.Array) -> None:
        """Squash these features, and bring an average row down to ROW_SIZE."""
        self.squash = True
        self.factor = ROW_SIZE / max(ROW_SIZE, float(abs(self(features)).sum(1).mean()))


def _centre_and_distances(stored: np.ndarray, rows: int) -> tuple[float, np.ndarray]:
    """A column's median, and how far its other values lie from it, sorted. Zeros need not be stored."""
    values, centre = stored[~np.isnan(stored)], 0.0
    if rows - len(stored) < len(values):  # or the median is 0, and the column stays sparse
        values = np.sort(np.append(values, np.zeros(rows - len(stored))))
        centre = float(values[len(values) // 2])
    distances = np.abs(values - centre)
    return centre, np.sort(distances[distances > 1e-12 * abs(centre)])


def fit(graph: HeteroGraph, t: str, standard: bool = True, row_sum: float = 0.0) -> Scaling:
    """Keeps the columns that tell some nodes apart. Ranks give their centre and spread, so an outlier moves neither."""
    x = sp.csc_array(graph.x_dict[t], dtype=float)
    scaling = Scaling([], [], [])
    for j, (start, stop) in enumerate(pairwise(x.indptr)):
        centre, distances = _centre_and_distances(x.data[start:stop], x.shape[0])
        rare = t in graph.columns and "=" in graph.columns[t][j] and stop - start < CATEGORY_ROWS
        if len(distances) and not rare:
            scaling.columns.append(j)
            scaling.centre.append(centre if standard else 0.0)
            scaling.spread.append(float(distances[2 * len(distances) // 3]) if standard else 1.0)  # σ, if normal
    if standard and scaling.columns:
        scaling.tame(x)
    scaling.row_sum = row_sum
    return scaling


def names(scaling: Scaling, graph: HeteroGraph, t: str) -> list[str]:
    """Of the columns that it keeps."""
    return [graph.columns[t][j] if t in graph.columns else str(j) for j in scaling.columns]
