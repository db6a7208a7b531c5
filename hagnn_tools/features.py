"""The features that a model reads: which types', and how they are scaled."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

import msgcn
from data import HeteroGraph
from hagnn_tools.settings import Config

RARE = 0.2  # a column with a smaller share of non-zero cells is not centred
ROW_SIZE = 8.0  # the most that the sizes in an average row sum to


def standardize(x: Any, known: Any) -> Any:
    """Bring each column to mean 0 and deviation 1 over `known`, with 0 in empty cells.

    A column that is mostly 0, such as a word's count, keeps its zeros, and its other values get a
    root mean square of 1. Centred, a rare word would outweigh all common ones.
    """
    if sp.issparse(known):
        x, known = sp.csc_array(x, dtype=float), sp.csc_array(known, dtype=float)
        non_zero = (known != 0).sum(0)
        common, rare = np.flatnonzero(non_zero >= RARE * known.shape[0]), non_zero < RARE * known.shape[0]
        scale = np.sqrt(non_zero / (known * known).sum(0).clip(min=1e-300))
        dense = standardize(*(torch.from_numpy(m[:, common].toarray()) for m in (x, known))).numpy()
        joined = sp.hstack([sp.csc_array(dense), sp.csc_array((x * scale).tocsc()[:, rare])], "csc", np.float32)
        return joined[:, np.argsort(np.append(common, np.flatnonzero(rare)))].tocsr()
    x, known = (torch.from_numpy(x.toarray()) if sp.issparse(x) else x).double(), known.double()
    filled = (~known.isnan()).sum(0)
    non_zero = filled - (known == 0).sum(0)
    centre = torch.where(non_zero < RARE * filled, 0, known.nanmean(0))
    deviation = ((known - centre).square_().nansum(0) / torch.where(non_zero < RARE * filled, non_zero, filled)).sqrt()
    scale = torch.where(deviation > 1e-12 * centre.abs(), 1 / deviation, 0)
    return (x - centre).mul_(scale).nan_to_num_(0).clamp_(-1e30, 1e30).float()


def varying(x: Any) -> np.ndarray:
    """The columns that tell some nodes apart."""
    if sp.issparse(x):
        return np.flatnonzero((x.max(axis=0) != x.min(axis=0)).toarray())
    return np.flatnonzero(np.fmax.reduce(x.numpy(), initial=-np.inf) > np.fmin.reduce(x.numpy(), initial=np.inf))


def scaled(x: Any, known: Any, config: Config) -> Any:
    """Whatever is fitted to the features comes from `known` alone. None if no column is left."""
    if config.scale == "standard":
        if not len(columns := varying(known)):
            return None
        same, known = x is known, known[:, columns]
        # asinh tames outliers and keeps their order. One factor for the type lets one learning rate suit any width.
        fitted = standardize(known, known).arcsinh()
        x = fitted if same else standardize(x[:, columns], known).arcsinh()
        x = x * min(1, ROW_SIZE / float(abs(fitted).sum(1).mean()))
    elif config.scale == "columns":
        x = standardize(x, known)
    elif isinstance(x, Tensor):
        x = x.nan_to_num(0)
    if config.row_sum:
        scale = (config.row_sum / np.asarray(abs(x).sum(1)).clip(min=config.row_sum))[:, None]
        x = x * torch.from_numpy(scale) if isinstance(x, Tensor) else sp.csr_array(x * scale)
    return x


def reads_features(graph: HeteroGraph, t: str, config: Config) -> bool:
    return t in graph.x_dict and (config.features == "given" or (config.features == "target" and t == graph.target))


def feature_names(graph: HeteroGraph, t: str, config: Config) -> list[str]:
    """The names of the columns that a model reads for type t."""
    if not reads_features(graph, t, config):
        return []
    every = range(graph.x_dict[t].shape[1])
    return [
        str(graph.columns.get(t, every)[j]) for j in (varying(graph.x_dict[t]) if config.scale == "standard" else every)
    ]


def model_inputs(graph: HeteroGraph, trained_on: HeteroGraph, config: Config) -> dict[str, Any]:
    """The model's x_dict for `graph`, which starts with the nodes of `trained_on`."""
    x_dict = {}
    for i, (t, n) in enumerate(graph.num_nodes.items()):
        known = trained_on.num_nodes[t]
        if (
            reads_features(trained_on, t, config)
            and (x := scaled(graph.x_dict[t], trained_on.x_dict[t], config)) is not None
        ):
            x_dict[t] = x
        elif (
            config.model == "msgcn" and config.features != "ids" and config.content == "random"
        ):  # a new node gets the mean of random content, 0
            x_dict[t] = F.pad(msgcn.random_content(known, (config.seed, i)), (0, 0, 0, n - known))
        elif config.model == "msgcn" or n > known:  # a vector is learned for each known node, and a new one gets 0
            x_dict[t] = sp.eye_array(n, known, dtype=np.float32, format="csr")
    return x_dict
