"""Each head's best new tails among all, and recall@10."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from hagnn_tools.fast.products import Matrix
from hagnn_tools.shell import Progress

TOP = 10  # tails listed for each head
GROUP = 64  # tails that share a maximum
Scorer = Callable[[np.ndarray], Tensor]  # from some heads to their scores for all tails: (heads, tails)


@torch.no_grad()
def best_tails(score: Scorer, heads: np.ndarray, known: sp.csr_array) -> tuple[Tensor, Tensor]:
    """These heads' largest scores outside `known`, and their tails: (heads, TOP), filled up with −inf."""
    tails, progress = known.shape[1], Progress(wait=True)
    step = max(64, 2**21 // max(known.shape))
    best, index = [], []
    for start in range(0, len(heads), step):
        some = heads[start : start + step]
        logits = F.pad(score(some), (0, -tails % GROUP), value=-torch.inf)
        logits[known[some].nonzero()] = -torch.inf
        # topk is slow. The best tails lie in the groups with the best maxima, so only those are searched.
        maxima = logits.unflatten(1, (-1, GROUP)).amax(2)
        groups = maxima.topk(min(TOP, maxima.shape[1])).indices
        columns = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=groups.device)).flatten(1)
        values, place = logits.gather(1, columns).topk(TOP)
        best.append(values)
        index.append(columns.gather(1, place).clamp(max=tails - 1))
        progress.update(f"ranking the tails: {start:,} of {len(heads):,} heads")
    return torch.cat(best).cpu(), torch.cat(index).cpu()


def hits(best: Tensor, tails: Tensor, truth: sp.csr_array) -> Tensor:
    """Which of the listed tails are true links: (heads, TOP)."""
    return torch.from_numpy(truth[np.arange(len(tails))[:, None], tails.numpy().copy()].toarray()) & best.isfinite()


def recall(score: Scorer, heads: np.ndarray, known: sp.csr_array, truth: sp.csr_array) -> float:
    """The share of a head's true links that its list has, on average."""
    found = hits(*best_tails(score, heads, known), truth[heads])
    return float(np.mean(found.sum(1).numpy() / truth[heads].sum(1)))


def item_cosine(links: sp.csr_array) -> Scorer:
    """A baseline: the sum of a tail's cosines with the head's own tails, as columns of the links' matrix."""
    unit = Matrix(links / np.sqrt(links.sum(0).clip(min=1)))

    def score(heads: np.ndarray) -> Tensor:
        own = torch.from_numpy(links[heads].T.toarray()).float()
        return unit.times(unit @ own, transpose=True).T

    return score
