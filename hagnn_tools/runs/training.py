"""What the training loop keeps track of: an average of the weights, the history, and the best epoch."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from data import InputError
from hagnn_tools.settings import Config
from hagnn_tools.shell import Progress
from hagnn_tools.tasks.metrics import NAMES, Report, Scores


class RunningAverage:
    """Beyond the paper: what is validated and kept is an average of the recent weights. A decay of 0 turns it off."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.weights = model.state_dict(keep_vars=True)
        self.means = {name: w.detach().clone() for name, w in self.weights.items()}
        self.steps = 0

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        """Take in the last step, and put the model in evaluation mode with the average."""
        self.steps += 1
        with torch.no_grad():
            for name, w in self.weights.items():
                self.means[name].lerp_(w, max(1 - self.decay, 1 / self.steps))
            self.model.eval().load_state_dict(self.means, assign=True)
            yield
        self.model.load_state_dict(self.weights, assign=True)


class History:
    def __init__(self, config: Config, progress: Progress) -> None:
        self.config, self.progress = config, progress
        self.times = [time.perf_counter()]
        self.epochs: list[Scores] = []
        self.merits: list[tuple[float, ...]] = []
        self.facts: Report = {"seed": config.seed, "best_epoch": 0, "history": self.epochs, "test": {}}

    def record(self, model: nn.Module, loss: float, val_loss: float, scores: Scores) -> None:
        """Note an epoch's mean losses and scores, and the model's weights if they are the best so far."""
        epoch, key = len(self.epochs) + 1, self.config.score
        if not math.isfinite(loss + val_loss):
            raise InputError(f"the loss is not finite at epoch {epoch}; lower `lr`, or scale the features down")
        self.epochs.append({"loss": loss, "val_loss": val_loss, f"val_{key}": scores[key]})
        self.times.append(time.perf_counter())
        self.merits.append((-val_loss,) if self.config.stop_on == "loss" else (scores[key], -val_loss))
        if epoch == 1 or self.merits[-1] > self.merits[self.facts["best_epoch"] - 1]:
            self.best_weights = {name: w.clone() for name, w in model.state_dict().items()}
            self.facts.update(best_epoch=epoch, val=scores)
        losses = f"loss {loss:.4f}, validation {val_loss:.4f}"
        self.progress.update(f"seed {self.config.seed}, epoch {epoch}: {losses}, {NAMES[key]} {100 * scores[key]:.2f}")

    def finished(self) -> bool:
        return len(self.epochs) >= min(self.config.epochs, self.facts["best_epoch"] + self.config.patience)

    @contextmanager
    def until_ctrl_c(self) -> Iterator[None]:
        """Around the loop. It completes the `facts` at the end."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.facts["best_epoch"]:
                raise
            self.progress.say(f"interrupted: keeping the model of epoch {self.facts['best_epoch']}")
            self.facts["interrupted"] = True
        seconds = np.diff(self.times)
        self.facts.update(training_seconds=seconds.sum(), epoch_seconds=np.median(seconds))
        # More epochs are worth a try if the last tenth of them still gained a hundredth.
        before, best = max(self.merits[: max(1, len(seconds) * 9 // 10)])[0], max(self.merits)[0]
        self.facts["still_improving"] = len(seconds) == self.config.epochs and best - before > 0.01 * abs(before)
