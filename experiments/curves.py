"""Draw the learning curves of a saved run into its folder, as curves.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from harness import COLORS, picture

from data import InputError
from hagnn_tools.flags import Parser
from hagnn_tools.shell import run_command
from hagnn_tools.tasks.metrics import NAMES


def command() -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the --out folder of a training run")
    folder = parser.parse_args().run
    try:
        results = json.loads((folder / "results.json").read_text())
        runs, config = results["runs"], results["config"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / 'results.json'} is not a training run's") from None
    score = list(runs[0]["history"][0])[-1].removeprefix("val_")
    with picture(folder / "curves.png", 2) as (left, right):
        for i, run in enumerate(runs):
            epochs, color = range(1, len(run["history"]) + 1), COLORS[i % len(COLORS)]
            for key, style, label in (("loss", "--", "training"), ("val_loss", "-", "validation")):
                left.plot(
                    epochs, [epoch[key] for epoch in run["history"]], style, color=color, label=None if i else label
                )
            scores = [100 * epoch[f"val_{score}"] for epoch in run["history"]]
            right.plot(
                epochs, scores, "o-", color=color, markevery=[run["best_epoch"] - 1], label=f"seed {run['seed']}"
            )
        left.set(title=f"{config['model'].upper()} on {Path(config['dataset']).name}", xlabel="epoch", ylabel="loss")
        right.set(title="A dot marks the epoch kept", xlabel="epoch", ylabel=f"validation {NAMES[score]} (%)")
        left.legend(frameon=False)
        right.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run_command(command))
