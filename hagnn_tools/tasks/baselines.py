"""What a score should be read against: simple methods on the same split, and what they show."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from data import HeteroGraph
from hagnn_tools.fast.products import Matrix
from hagnn_tools.tables import scaling
from hagnn_tools.tasks import decisions, metrics


def _inputs(graph: HeteroGraph, known: HeteroGraph) -> tuple[sp.csr_array, np.ndarray]:
    """For each target node a 1, its features, and a column for every known neighbour; and each column's source."""
    target, n = graph.target, len(graph.y)
    blocks, sources = [sp.csr_array(np.ones((n, 1)))], [""]
    if target in graph.x_dict:
        fitted = scaling.fit(known, target)
        blocks.append(fitted(graph.x_dict[target]))
        sources += [f"column {name.partition('=')[0]!r}" for name in scaling.names(fitted, known, target)]
    for (s, name, t), edges in graph.edge_index_dict.items():
        for own, other, (v, u) in ((s, t, edges.numpy()), (t, s, edges.numpy()[::-1])):
            if own == target:
                A = sp.csr_array((np.ones(len(v), bool), (v, u)), (n, graph.num_nodes[other]))
                # Rows of length 1 on average, or hundreds of neighbours would drown the features.
                blocks.append(A[:, : known.num_nodes[other]] / np.sqrt(max(1, A.nnz / n)))
                sources += [f"relation {s}__{name}__{t}"] * known.num_nodes[other]
    return sp.hstack(blocks, "csr", np.float32), np.array(sources, object)


def linear_model(graph: HeteroGraph, known: HeteroGraph, allow_empty: bool) -> tuple[Tensor, list[str]]:
    """Logistic regression, with the inputs and L2 penalty that validate best. Gives probabilities and main sources."""
    train, val, _ = graph.split.values()
    X, sources = _inputs(graph, known)
    used = np.flatnonzero(np.bincount(X[train.numpy()].indices))  # the other columns' weights would stay at 0
    X = X[:, used]
    inputs, y = Matrix(X[train.numpy()]), graph.label_rows(train)
    W = torch.zeros(len(used), y.shape[1], requires_grad=True)
    criterion = F.cross_entropy if graph.one_label else F.binary_cross_entropy_with_logits

    def loss() -> Tensor:
        return (criterion(inputs @ (W * read), y, reduction="sum") + penalty * W[1:].square().sum() / 2) / len(y)

    fits = []
    own = torch.tensor([[not source.startswith("relation")] for source in sources[used]])
    # Each fit starts from the last. The first leaves out the neighbours, which a few labels can overfit.
    for read, penalty in ((own, 0.1), (1, 10.0), (1, 1.0), (1, 0.1), (1, 0.01)):  # noqa: B007 (`loss` reads them)
        decisions.minimize(loss, W, 15)
        p = decisions.probabilities(torch.tensor(X @ W.detach().numpy()), graph, list(range(y.shape[1])))
        fits.append((decisions.scores(p[val], graph, val, allow_empty)["micro_f1"], p))
    weight: Counter = Counter()
    for source, size in zip(sources[used][1:], W[1:].square().sum(1).tolist(), strict=True):
        weight[source] += size
    main = [source for source, size in weight.most_common(5) if 3 * size > max(weight.values())]
    return max(fits, key=lambda fit: fit[0])[1], main


def beaten(ours: metrics.Scores, baselines: dict[str, metrics.Scores], key: str, count: int) -> Iterator[str]:
    """A warning for each baseline that wins by over a point and two standard errors, on so many test cases."""
    for name, theirs in baselines.items():
        if theirs[key] - ours[key] > max(0.01, 2 * (ours[key] * (1 - ours[key]) / count) ** 0.5):
            yield f"the baseline {name!r} clearly wins in {metrics.NAMES[key]}, so this model adds nothing here"
