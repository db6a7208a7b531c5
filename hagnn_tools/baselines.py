"""What a classifier's scores should be read against: simple methods on the same split, and signs of trouble."""

import re
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import msgcn
from data import HeteroGraph
from hagnn_tools import metrics
from hagnn_tools.features import scaled
from hagnn_tools.matrices import Matrix
from hagnn_tools.ranking import minimize
from hagnn_tools.settings import Config


def _inputs(graph: HeteroGraph, known: HeteroGraph, config: Config) -> sp.csr_array:
    """For each target node a 1, its features, and in each relation a column for every known neighbour."""
    target, n = graph.target, len(graph.y)
    blocks = [np.ones((n, 1))]
    if target in graph.x_dict:
        blocks += [x for x in [scaled(graph.x_dict[target], known.x_dict[target], config)] if x is not None]
    for (s, _, t), edges in graph.edge_index_dict.items():
        for own, other, (v, u) in ((s, t, edges.numpy()), (t, s, edges.numpy()[::-1])):
            if own == target:
                A = sp.csr_array((np.ones(len(v), bool), (v, u)), (n, graph.num_nodes[other]))[
                    :, : known.num_nodes[other]
                ]
                blocks.append(A / np.sqrt(max(1, A.nnz / n / 8)))  # hundreds of neighbours would drown the features
    return sp.hstack([sp.csr_array(block) for block in blocks], "csr", np.float32)


def simple_scores(graph: HeteroGraph, known: HeteroGraph, config: Config) -> dict[str, metrics.Scores]:
    """Test scores of the majority class, and of logistic regression with the L2 penalty that validates best."""
    X, (train, val, test) = _inputs(graph, known, config), (graph.split[part] for part in ("train", "val", "test"))
    X = X[:, np.flatnonzero(np.bincount(X[train.numpy()].indices))]  # the other columns would stay at 0
    W, inputs, fits = torch.zeros(X.shape[1], len(graph.classes), requires_grad=True), Matrix(X[train.numpy()]), []
    y, terms = graph.y[train], graph.y[train].numel()
    for penalty in (10.0, 1.0, 0.1):
        minimize(lambda p=penalty: msgcn.loss(inputs @ W, y) + p * W[1:].square().sum() / terms / 2, W, 12)  # type: ignore[misc]
        logits = X @ W.detach().numpy()
        fits.append((metrics.classification_scores(graph.y[val].numpy(), logits[val])["micro_f1"], logits[test]))
    majority = graph.label_rows(train).mean(0).expand(len(test), -1).numpy() - 0.5
    guesses = {"majority class": majority, "linear model": max(fits, key=lambda fit: fit[0])[1]}
    return {name: metrics.classification_scores(graph.y[test].numpy(), logits) for name, logits in guesses.items()}


def warnings(graph: HeteroGraph, p: Tensor) -> Iterator[str]:
    """From the target nodes' predicted probabilities p, and the training nodes' columns."""
    train, said = graph.split["train"], p > 0.5 if graph.y.dim() == 2 else p == p.amax(1, keepdim=True)
    taught, said = graph.label_rows(train).any(0), said[graph.split["test"] if len(graph.split["test"]) else ...].any(0)
    for cause, fits in (("no training node has", ~taught), ("the model never predicts", taught & ~said)):
        if names := [repr(graph.classes[c]) for c in fits.nonzero()[:, 0]]:
            yield f"{cause} the class {', '.join(names[:5])}" + f" and {len(names) - 5} more" * (len(names) > 5)
    if not isinstance(x := graph.x_dict.get(graph.target), Tensor) or x.shape[1] > 2000:
        return
    nodes = np.random.default_rng(0).permutation(train.numpy())[: 2**19 // x.shape[1]]
    y, columns = graph.first_label.numpy()[nodes], dict[str, np.ndarray]()
    for j, name in enumerate(graph.columns.get(graph.target) or map(str, range(x.shape[1]))):
        name, _, category = name.partition("=")
        columns[name] = columns.get(name, 0) + x.numpy()[nodes, j] * (j + 1 if category else 1)
        if re.fullmatch(r"(is_?)?(train|val|valid|test)(ing|ation)?(_?mask)?", category or name):
            yield f"column {name!r} looks like a split, but is read as a feature; give the split in a column `split`"
    for name, values in columns.items():
        # Sorted by such a column, the labels change far less often than in a random order.
        changes = np.count_nonzero(np.diff(y[values.argsort(kind="stable")])) - len(np.unique(y)) + 1
        if 10 * (changes + 1) <= np.count_nonzero(np.diff(y)):
            yield f"column {name!r} alone gives the label away; remove it if it will not be known in use"
