"""From logits to what is predicted, and how sure that is."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from data import HeteroGraph
from hagnn_tools.settings import Config
from hagnn_tools.tasks import metrics

Outputs = dict[str, tuple[Tensor, Tensor]]  # for each of a task's types, every node's embedding and class probabilities


def label_prior(graph: HeteroGraph, classes: list[int], config: Config) -> Tensor:
    """Beyond the papers: of several labels, one that under a tenth of the training nodes have starts at that share.

    Otherwise a model spends its first epochs, and much of its width, on learning that such labels are rare.
    """
    if graph.one_label or config.task == "link" or not config.prior:
        return torch.zeros(())
    share = graph.label_rows(graph.split["train"])[:, classes].mean(0)
    return (share.logit(1e-3) * (share < 0.1)).to(config.torch_device)


def probabilities(logits: Tensor, graph: HeteroGraph, classes: list[int]) -> Tensor:
    """For all of the graph's classes, from logits for these. The others get 0."""
    p = torch.zeros(len(logits), max(1, len(graph.classes)))
    p[:, classes] = (logits.softmax(1) if graph.one_label else logits.sigmoid()).to(p)
    return p


def decide(p: Tensor, graph: HeteroGraph, allow_empty: bool) -> Tensor:
    """True for each node's likeliest class, or with several labels for all that are likelier than not."""
    likeliest = p.argmax(1, keepdim=True) == torch.arange(p.shape[1])
    if graph.one_label:
        return likeliest
    return p > 0.5 if allow_empty else (p > 0.5) | likeliest


def scores(p: Tensor, graph: HeteroGraph, nodes: Tensor, allow_empty: bool) -> metrics.Scores:
    """Of the probabilities p for these nodes."""
    return metrics.classification_scores(graph.label_rows(nodes).long().numpy(), decide(p, graph, allow_empty).numpy())


def certainty(p: Tensor, said: Tensor) -> Tensor:
    """The logit of each node's least certain yes or no."""
    return torch.where(said, p, 1 - p).amin(1).logit(1e-6)


def calibrate(logits: Tensor, right: Tensor) -> list[float]:
    """The slope and intercept with which σ(slope·logit + intercept) best foretells being right (Platt scaling)."""
    centre, spread = logits.mean(), logits.std(correction=0) + 0.1
    x = (logits - centre) / spread
    start = torch.tensor([0, ((right.sum() + 0.5) / (len(right) + 1)).logit()])  # the slope's logarithm: order stays
    weights = start.clone().requires_grad_()

    def loss() -> Tensor:
        fit = F.binary_cross_entropy_with_logits(weights[0].exp() * x + weights[1], right.float(), reduction="sum")
        return (fit + 0.1 * (weights - start).square().sum()) / len(x)

    minimize(loss, weights, 30)
    slope = weights[0].exp() / spread
    return [slope.item(), (weights[1] - slope * centre).item()]


def confidence(logits: Tensor, calibration: list[float]) -> list[float]:
    slope, intercept = calibration
    return (slope * logits + intercept).sigmoid().tolist()


def minimize(loss: Callable[[], Tensor], weights: Tensor, steps: int) -> None:
    def with_gradient() -> Tensor:
        weights.grad = None
        value = loss()
        value.backward()
        return value.detach()

    torch.optim.LBFGS([weights], max_iter=steps, history_size=5, line_search_fn="strong_wolfe").step(with_gradient)
