"""Compares the fast path with the model files, so that an edit to them is never ignored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data import HeteroGraph

METAPATHS = [tuple("aba"), tuple("abcba"), tuple("aaba"), tuple("bcb")]


def tiny_graph() -> HeteroGraph:
    """A hub, repeated edges, self loops, lone nodes, and a chain of d's that leads beyond any layer's reach."""
    rng, n = np.random.default_rng(0), {"a": 12, "b": 60, "c": 4, "d": 10}
    ends: Any = {r: [rng.integers(n[t] - 1, size=24) for t in r[::2]] for r in map(tuple, ("arb", "bsa", "btc", "aua"))}
    ends["a", "v", "b"], ends["d", "w", "d"] = [[1] * 52, range(52)], [range(9), range(1, 10)]
    x_dict = {"a": rng.normal(size=(12, 3)), "b": rng.random((60, 8)) < 0.2}
    edges: Any = {relation: np.array(index) for relation, index in ends.items()}
    return HeteroGraph(x_dict, edges, num_nodes=n, classes=["x", "y", "z"])


class NothingDropped(TorchFunctionMode):
    """Every dropout happens to keep all, and still scales it. So the paths can be compared in training mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.dropout:
            return args[0] / (1 - kwargs["p"] * kwargs["training"])
        if function is torch.rand_like:  # the lots of `kernels.attend`
            return torch.full_like(args[0], 0.499)
        return function(*args, **kwargs or {})


def _results(model: nn.Module, device: torch.device) -> list[Tensor]:
    """The outputs in evaluation and in training mode, and the gradients of the second."""
    nodes = torch.tensor([11, 1, 4, 4, 0, 14, 72, 76], device=device)
    with NothingDropped():
        logits = model.train()(nodes)
    total = logits.flatten() @ torch.arange(logits.numel()).cos().to(logits)
    gradients = torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)
    return [model.eval()(nodes).detach(), logits.detach(), torch.cat([x.flatten() for x in gradients])]


@torch.inference_mode(False)
@torch.enable_grad()
def paths_agree(build: Callable[[HeteroGraph, bool], nn.Module], device: torch.device) -> bool:
    """Whether `build(graph, plain)` gives one function, with one gradient, on both paths."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        plain = build(tiny_graph(), True)
        for weight in plain.parameters():  # a weight that starts at 0 or 1 could hide a difference
            weight.data += torch.randn_like(weight) * (weight.data.square().mean().sqrt() / 2 + 0.02)
        weights, want = plain.state_dict(), _results(plain.double(), device)
        try:
            (fast := build(tiny_graph(), False)).load_state_dict(weights)
            # Single precision runs the kernels that training will; double precision shows a small edit.
            found = {3e-2: _results(fast, device), 1e-5: _results(fast.double(), device)}
        except Exception:  # an edit may have removed anything that the fast path builds on
            return False
    return all((a - b).norm() <= limit * b.norm() for limit in found for a, b in zip(found[limit], want, strict=True))
