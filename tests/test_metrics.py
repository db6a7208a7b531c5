from itertools import permutations

import numpy as np
import pytest
from sklearn import metrics as oracle

from hagnn_tools.tasks import metrics


@pytest.mark.parametrize("seed", range(10))
def test_scores_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    logits, y, rows = rng.normal(size=(30, 5)), rng.integers(4, size=30), rng.integers(2, size=(30, 5))
    logits[:, 4] -= 9 * (seed % 2)  # a class that is never true and never predicted
    for true, said in ((y, logits.argmax(1)), (rows, logits > 0)):
        want = {f"{kind}_f1": oracle.f1_score(true, said, average=kind) for kind in ("macro", "micro")}
        want["accuracy"] = oracle.accuracy_score(true, said)
        as_rows = (x if x.ndim == 2 else np.eye(5)[x] for x in (true, said))
        assert metrics.classification_scores(*as_rows) == pytest.approx(want)
    for a, b in ((y, logits.argmax(1)), (y, 0 * y), (0 * y, 0 * y), (y, 3 - y)):
        assert metrics.nmi(a, b) == pytest.approx(oracle.normalized_mutual_info_score(a, b), abs=1e-9)
        assert metrics.ari(a, b) == pytest.approx(oracle.adjusted_rand_score(a, b), abs=1e-9)
    tied = logits[:, 0].round()
    assert metrics.roc_auc(rows[:, 0], tied) == pytest.approx(oracle.roc_auc_score(rows[:, 0], tied))


@pytest.mark.parametrize("seed", range(10))
def test_mrr_is_the_mean_over_all_orders_of_ties(seed):
    rng = np.random.default_rng(seed)
    heads, y, score = rng.permutation(np.arange(20) % 4 * 7), rng.integers(2, size=20), rng.integers(3, size=20) / 2
    want = []
    for head in np.unique(heads[y == 1]):
        orders = (sorted(order, key=lambda i: -score[i]) for order in permutations(np.flatnonzero(heads == head)))
        want.append(np.mean([1 / (1 + list(y[order]).index(1)) for order in orders]))
    assert metrics.mrr(heads, y, score) == pytest.approx(np.mean(want))


def test_clustering_finds_separate_groups():
    y = np.arange(90) % 3
    z = 9 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(90, 3))
    assert metrics.clustering_scores(y, z, 3, 0) == pytest.approx({"nmi": 1, "ari": 1})
    lengths = np.geomspace(0.01, 100, 90)[:, None]
    assert metrics.clustering_scores(y, lengths * z, 3, 0) == pytest.approx({"nmi": 1, "ari": 1})
    assert metrics.clustering_scores(y, 0 * z, 3, 0) == pytest.approx({"nmi": 0, "ari": 0})
