"""Scores for classification, clustering and link prediction, as fractions of 1."""

from typing import Any

import numpy as np

Scores = dict[str, float]
Report = dict[str, Any]  # results.json, or a part of it such as one seed's entry
NAMES = {
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "accuracy": "accuracy",
    "nmi": "NMI",
    "ari": "ARI",
    "roc_auc": "ROC-AUC",
    "mrr": "MRR",
    "recall_at_10": "recall@10",
}


def classification_scores(true: np.ndarray, said: np.ndarray) -> Scores:
    """F1 and accuracy, from a row of 0 and 1 for each node: (N, C) each."""
    hits, total = (true * said).sum(0), true.sum(0) + said.sum(0)
    seen = total > 0  # a class that is neither true nor predicted anywhere has no F1
    return {
        "macro_f1": float(np.mean(2 * hits[seen] / total[seen])),
        "micro_f1": float(2 * hits.sum() / total.sum()),
        "accuracy": float((true == said).all(1).mean()),
    }


def _contingency(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many nodes each pair of groups has in common."""
    table = np.zeros((a.max() + 1, b.max() + 1))
    np.add.at(table, (a, b), 1)
    return table


def nmi(a: np.ndarray, b: np.ndarray) -> float:
    """The mutual information of two partitions, over the mean of their entropies."""
    joint = _contingency(a, b) / len(a)
    h_a, h_b, h_ab = (-(p[p > 0] * np.log(p[p > 0])).sum() for p in (joint.sum(1), joint.sum(0), joint))
    return float(2 * (h_a + h_b - h_ab) / (h_a + h_b)) if h_ab else 1.0


def ari(a: np.ndarray, b: np.ndarray) -> float:
    """The adjusted Rand index: agreement on which pairs belong together, above chance."""
    table = _contingency(a, b)
    in_a, in_b, in_both, pairs = ((n * (n - 1) / 2).sum() for n in (table.sum(1), table.sum(0), table, table.sum()))
    if in_a == in_b == in_both:
        return 1.0
    chance = in_a * in_b / pairs
    return float((in_both - chance) / ((in_a + in_b) / 2 - chance))


def clustering_scores(y: np.ndarray, z: np.ndarray, k: int, seed: int) -> Scores:
    """NMI and ARI of k-means on the embeddings z: the tightest of 10 starts, chosen without y."""
    from scipy.cluster.vq import kmeans, vq  # slow to import, and not needed until training ends

    # An embedding's length mostly tells how sure the model is, so only directions are compared.
    z = z.astype(float) / np.linalg.norm(z, axis=1, keepdims=True).clip(min=1e-30)
    centres, _ = kmeans(z, min(k, len(z)), iter=10, seed=seed)
    clusters, _ = vq(z, centres)
    return {"nmi": nmi(y, clusters), "ari": ari(y, clusters)}


def roc_auc(y: np.ndarray, score: np.ndarray) -> float:
    """The chance that a positive outscores a negative. A tie counts half."""
    positives, negatives = score[y > 0], np.sort(score[y == 0])
    below, not_above = np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")
    return float((below + not_above).mean() / 2 / len(negatives))


def mrr(heads: np.ndarray, y: np.ndarray, score: np.ndarray) -> float:
    """The mean over heads of 1 / the rank of the best positive, averaged over all orders of ties."""
    head = np.unique(heads, return_inverse=True)[1]
    best = np.full(head.max() + 1, -np.inf)
    np.maximum.at(best, head[y > 0], score[y > 0])
    tied = score == best[head]
    above, positives, negatives = (
        np.bincount(head[which], minlength=len(best))[best > -np.inf]
        for which in (score > best[head], tied & (y > 0), tied & (y == 0))
    )
    total, waiting = np.zeros(len(above)), np.ones(len(above))  # waiting: P(i tied negatives came first)
    for i in range(negatives.max() + 1):
        hit = positives / (positives + np.maximum(negatives - i, 0))
        total += waiting * hit / (above + i + 1)
        waiting *= 1 - hit
    return float(total.mean())
