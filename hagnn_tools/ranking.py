"""Each head's best tails among all, recall@10, and the confidence of a proposed link."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from hagnn_tools.shell import Progress

TOP, GROUP = 10, 64  # tails listed for each head; tails that share a maximum


@torch.no_grad()
def best_tails(
    decoder: Callable[[Tensor, Tensor], Tensor], z_head: Tensor, z_tail: Tensor, known: sp.csr_array
) -> tuple[Tensor, Tensor]:
    """Each head's largest logits outside `known`, and their tails: (heads, TOP), filled up with −inf."""
    tails, progress = len(z_tail), Progress(wait=True)
    best, index = z_head.new_empty(len(z_head), TOP), z_head.new_empty(len(z_head), TOP, dtype=torch.long)
    z_tail, step = F.pad(z_tail, (0, 0, 0, -tails % GROUP)), max(64, 2**21 // tails)
    for start in range(0, len(z_head), step):
        logits = decoder(z_head[start : start + step], z_tail).T  # (tails, step)
        logits[tails:] = -torch.inf
        heads, known_tails = (torch.from_numpy(index).long() for index in known[start : start + step].nonzero())
        logits[known_tails, heads] = -torch.inf
        # topk is slow. The best tails lie in the groups with the best maxima, so only those are searched.
        maxima = logits.unflatten(0, (-1, GROUP)).amax(1).T
        groups = maxima.topk(min(TOP, maxima.shape[1])).indices
        columns = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=groups.device)).flatten(1)
        best[start : start + step], place = logits.T.gather(1, columns).topk(TOP)
        index[start : start + step] = columns.gather(1, place).clamp(max=tails - 1)
        progress.update(f"ranking the tails: {start:,} of {len(z_head):,} heads")
    return best.cpu(), index.cpu()


def hits(best: Tensor, tails: Tensor, truth: sp.csr_array) -> Tensor:
    """Which of the listed tails are true links: (heads, TOP)."""
    return torch.from_numpy(truth[np.arange(len(tails))[:, None], tails.numpy().copy()].toarray()) & best.isfinite()


def recall(best: Tensor, tails: Tensor, truth: sp.csr_array) -> float:
    """The share of a head's true links that its list has, on average."""
    return float(np.mean(hits(best, tails, truth).sum(1).numpy() / np.diff(truth.indptr)))


def calibrate(logits: Tensor, hit: Tensor) -> list[float]:
    """The slope and intercept with which σ(slope·logit + intercept) best foretells a hit (Platt scaling)."""
    centre, spread = logits.mean(), logits.std(correction=0) + 1e-6
    x, y = (logits - centre) / spread, (hit.sum() + 0.5) / (len(hit) + 1)
    weights = torch.stack([0 * y, y.logit()]).requires_grad_()  # the slope's logarithm: the order must stay

    def loss() -> Tensor:
        fit = F.binary_cross_entropy_with_logits(weights[0].exp() * x + weights[1], hit.float(), reduction="sum")
        return (fit + 0.1 * (weights[0].square() + (weights[1] - y.logit()).square())) / len(x)

    minimize(loss, weights, 30)
    slope = weights[0].exp() / spread
    return [slope.item(), (weights[1] - slope * centre).item()]


def minimize(loss: Callable[[], Tensor], weights: Tensor, steps: int) -> None:
    def with_gradient() -> Tensor:
        weights.grad = None
        (value := loss()).backward()
        return value.detach()

    torch.optim.LBFGS([weights], max_iter=steps, history_size=5, line_search_fn="strong_wolfe").step(with_gradient)
