"""What the training loop keeps track of: an average of the weights, the history, and the best epoch."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch

from data import InputError
from hagnn_tools.metrics import NAMES, Scores
from hagnn_tools.models import Model
from hagnn_tools.settings import Config
from hagnn_tools.shell import Progress


class RunningAverage:
    """Beyond the paper: what is validated and kept is an average of the recent weights. A decay of 0 turns it off."""

    def __init__(self, model: Model, decay: float) -> None:
        self.weights, self.decay, self.steps = list(model.parameters()), decay, 0
        self.means = [w.detach().clone() for w in self.weights]

    @torch.no_grad()
    def update(self) -> None:
        self.steps += 1
        for w, mean in zip(self.weights, self.means, strict=True):
            mean.lerp_(w, max(1 - self.decay, 1 / self.steps))

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        own = [w.data for w in self.weights]
        for w, mean in zip(self.weights, self.means, strict=True):
            w.data = mean
        yield
        for w, data in zip(self.weights, own, strict=True):
            w.data = data


class History:
    def __init__(self, config: Config, progress: Progress) -> None:
        self.config, self.score, self.progress, self.times = config, config.score, progress, [time.perf_counter()]
        self.epochs: list[dict[str, float]] = []
        self.best: dict[str, Any] = {}

    def record(self, model: Model, loss: float, val_loss: float, scores: Scores) -> None:
        """Note an epoch's results, and the model's weights if they are the best so far."""
        epoch, score = len(self.epochs) + 1, scores[self.score]
        if not math.isfinite(loss + val_loss):
            raise InputError(f"the loss is not finite at epoch {epoch}; lower --lr, or scale the features down")
        merit = (-val_loss,) if self.config.stop_on == "loss" else (score, -val_loss)
        self.epochs.append({"loss": loss, "val_loss": val_loss, f"val_{self.score}": score})
        self.times.append(time.perf_counter())
        if not self.best or merit > self.best["merit"]:
            weights = {name: w.clone() for name, w in model.state_dict().items()}
            self.best = {"merit": merit, "weights": weights, "best_epoch": epoch, "val": scores}
        losses = f"loss {loss:.4f}, validation loss {val_loss:.4f}"
        self.progress.update(f"seed {self.config.seed}, epoch {epoch}: {losses}, {NAMES[self.score]} {100 * score:.2f}")

    def out_of_patience(self) -> bool:
        return len(self.epochs) - self.best["best_epoch"] >= self.config.patience

    @contextmanager
    def until_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self.best:
                raise
            self.progress.say(f"interrupted: keeping the model of epoch {self.best['best_epoch']}")
            self.best["interrupted"] = True

    def report(self) -> dict[str, Any]:
        seconds = [after - before for before, after in zip(self.times, self.times[1:], strict=False)]
        best = {key: value for key, value in self.best.items() if key not in ("merit", "weights")}
        limit = self.config.epochs
        best["still_improving"] = len(self.epochs) == limit and best["best_epoch"] > 0.97 * limit
        return best | {"training_seconds": sum(seconds), "epoch_seconds": median(seconds), "history": self.epochs}
