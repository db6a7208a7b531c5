"""Time and memory. Each measurement is a fresh process; run nothing else meanwhile.

`peers` needs HAGNN_PEER, a command that times the model in docs/speed.md on another library.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Lab, Report, main, table

import catalog
from command_shell import ALLOCATOR
from data import InputError


def _json_from(command: list[str], **environment: str) -> Report:
    done = subprocess.run(command, env=os.environ | ALLOCATOR | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise InputError(f"{command[0]} failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(settings: dict[str, Any], *steps: str, **environment: str) -> Report:
    """Run probe.py, which see."""
    return _json_from(
        [sys.executable, str(Path(__file__).with_name("probe.py")), json.dumps(settings), *steps], **environment
    )


def _cold_then_warm(settings: dict[str, Any]) -> Report:
    with tempfile.TemporaryDirectory() as cache:
        place = {"XDG_CACHE_HOME": cache, "HAGNN_DATA": str(catalog.data_folder())}
        return {"cold": measure(settings, "load", **place)["load"]} | measure(settings, "predict", **place)


def stages(lab: Lab) -> None:
    """Seconds for each stage of a default run, and its peak memory."""
    rows = []
    for dataset in lab.datasets("toy", "imdb", "dblp", "lastfm", "pubmed", "dbis"):
        for model in ("hagnn", "msgcn"):
            lab.progress.say(f"timing {model} on {dataset}")
            settings = asdict(lab.setup(dataset, model=model)[1])
            m = lab.kept(("stages", settings), partial(_cold_then_warm, settings))
            seconds = [f"{m[key]:.2f}" for key in ("torch", "imports", "cold", "load", "build")]
            rows.append(
                [
                    dataset,
                    model,
                    *seconds,
                    f"{m['epoch']:.3f}",
                    m["epochs"],
                    f"{m['whole']:.1f}",
                    f"{m['predict']:.2f}",
                    f"{m['peak_mb']:,.0f}",
                ]
            )
    table(
        [
            "Dataset",
            "Model",
            "Import torch",
            "Import the rest",
            "Cold load",
            "Warm load",
            "Build",
            "Epoch",
            "Epochs",
            "Whole run",
            "Predict",
            "MB",
        ],
        rows,
    )


def _side_by_side(settings: dict[str, Any], libraries: list[str], rounds: int) -> Report:
    """Take turns with the peer, since a machine's speed drifts."""
    shape = [f"--{k.replace('_', '-')}={settings[k]}" for k in ("dataset", "head_dim", "inter_layers")]
    times: dict[str, list[Report]] = {}
    for _ in range(rounds):
        for delta in ("linear", "softmax"):
            times.setdefault(delta, []).append(measure(settings | {"delta": delta}))
        for library in libraries:
            peer = _json_from([*shlex.split(os.environ["HAGNN_PEER"]), f"--library={library}", *shape])
            times.setdefault(library, []).append({"epoch": peer["epoch_seconds"], "peak_mb": peer["peak_mb"]})
    result = {name: {key: median(m[key] for m in ms) for key in ("epoch", "peak_mb")} for name, ms in times.items()}
    return result | {"floor": measure(settings | {"epochs": 1}, "floor")["floor"]}


def peers(lab: Lab) -> None:
    """An epoch beside DGL and PyTorch Geometric, with Table XII's meta-paths; --seeds sets the rounds."""
    if not (peer := os.environ.get("HAGNN_PEER")):
        lab.progress.say("HAGNN_PEER is not set, so only this project is timed")
    shapes = {
        "imdb": [(8, 3, "dgl pyg"), (64, 5, "dgl")],
        "dblp": [(8, 3, "dgl")],
    }  # PyG needs too much memory for the rest
    rows = []
    for dataset in lab.datasets(*shapes):
        for head_dim, layers, libraries in shapes[dataset][: 1 if lab.quick else None]:
            lab.progress.say(f"timing {dataset} with heads of {head_dim}")
            shape: dict[str, Any] = dict(
                hidden=64,
                heads=8,
                head_dim=head_dim,
                intra_layers=2,
                inter_layers=layers,
                dropout=0.5,
                attention_dropout=0.0,
                features="given",
            )
            paths = catalog.PRESETS[f"hagnn * {dataset}"]
            settings = asdict(
                lab.setup(
                    dataset, **shape, **paths, device="cpu", epochs=12 if dataset == "imdb" and head_dim == 8 else 5
                )[1]
            )
            others = libraries.split() if peer and not lab.quick else []
            m = lab.kept(("peers", settings, others, lab.seeds), partial(_side_by_side, settings, others, lab.seeds))
            for name in ("linear", "softmax", *others):
                ratio = f"{m['dgl']['epoch'] / m[name]['epoch']:.1f}x" if others else ""
                floor = f"{m['floor']:.3f} s, {m[name]['epoch'] / m['floor']:.1f}x away" if name == "linear" else ""
                label = name if name in others else f"here, {name} δ̃"
                rows.append(
                    [
                        f"{dataset}, 8 heads of {head_dim}, {layers} layers",
                        label,
                        f"{m[name]['epoch']:.3f} s",
                        ratio,
                        f"{m[name]['peak_mb']:,.0f}",
                        floor,
                    ]
                )
    table(["Shape", "Code", "Epoch", "Against DGL", "MB", "Floor"], rows)


def scale(lab: Lab) -> None:
    """Generated graphs with the schemas and sizes of the paper's largest, for three epochs."""
    rows = []
    for name in lab.datasets("freebase/10", "freebase/4", "freebase", "rcdd", "trd"):
        lab.progress.say(f"timing a generated {name}")
        settings = {"generated": "freebase/1000" if lab.quick else name, "epochs": 3}
        m = lab.kept(("scale", settings), partial(measure, settings))
        rows.append(
            [
                name,
                *(f"{m[k]:,}" for k in ("nodes", "edges", "fused")),
                f"{m['build']:.1f} s",
                f"{m['epoch']:.2f} s",
                f"{m['peak_mb']:,.0f}",
            ]
        )
    table(["Like", "Nodes", "Edges", "Fused edges", "Build", "Epoch", "MB"], rows)


if __name__ == "__main__":
    main(__doc__, stages, peers, scale)
