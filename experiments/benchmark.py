"""Time and memory. Each measurement is a fresh process; run nothing else meanwhile.

`peers` needs HAGNN_PEER, a command that times the model in docs/speed.md on another library.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Lab, Report, main, table

import hagnn
from data import InputError
from hagnn_tools.presets import PRESETS
from hagnn_tools.shell import ALLOCATOR

OURS: dict[str, Any] = {"linear": {"delta": "linear"}, "softmax": {}, "plain": {"plain": True}}


def _json_from(command: list[str]) -> Report:
    done = subprocess.run(command, env=os.environ | ALLOCATOR, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise InputError(f"{command[0]} failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(settings: dict[str, Any], *steps: str) -> Report:
    """Run probe.py, which see."""
    return _json_from([sys.executable, str(Path(__file__).with_name("probe.py")), json.dumps(settings), *steps])


def stages(lab: Lab) -> None:
    """Seconds for each stage of a default run, and its peak memory."""
    forms = dict(torch=".2f", imports=".2f", load=".2f", check=".2f", build=".2f", epoch=".3f", epochs="d", whole=".1f")
    forms |= dict(predict=".2f", peak_mb=",.0f")
    rows = []
    for dataset in lab.datasets("toy", "imdb", "dblp", "lastfm", "pubmed", "dbis"):
        for model in ("hagnn", "msgcn"):
            lab.progress.say(f"timing {model} on {dataset}")
            settings = asdict(lab.setup(dataset, model=model)[1])
            m = lab.kept(("stages", settings), partial(measure, settings, "predict"))
            rows.append([dataset, model, *(format(m[key], form) for key, form in forms.items())])
    table(["Dataset", "Model", *map(str.capitalize, forms)], rows)


def _side_by_side(settings: dict[str, Any], codes: list[str], rounds: int) -> Report:
    """Take turns with the peer, since a machine's speed drifts."""
    shape = [f"--{k.replace('_', '-')}={settings[k]}" for k in ("dataset", "head_dim", "inter_layers")]
    times: dict[str, list[Report]] = {code: [] for code in codes}
    for code in codes * rounds:
        if code in OURS:
            times[code].append(measure(settings | OURS[code]))
        else:
            peer = _json_from([*shlex.split(os.environ["HAGNN_PEER"]), f"--library={code}", *shape])
            times[code].append({"epoch": peer["epoch_seconds"], "peak_mb": peer["peak_mb"]})
    return {code: {key: median(m[key] for m in ms) for key in ("epoch", "peak_mb")} for code, ms in times.items()}


def peers(lab: Lab) -> None:
    """An epoch beside DGL and PyTorch Geometric, with Table XII's meta-paths; --seeds sets the rounds."""
    if not (peer := os.environ.get("HAGNN_PEER") and not lab.quick):
        lab.progress.say("HAGNN_PEER is not set, so only this project is timed")
    shapes = {"imdb": [(8, 3, "plain dgl pyg"), (64, 5, "plain dgl")], "dblp": [(8, 3, "dgl")]}
    rows = []
    for dataset in lab.datasets(*shapes):
        for head_dim, layers, others in shapes[dataset][: 1 if lab.quick else None]:
            lab.progress.say(f"timing {(name := f'{dataset}, 8 heads of {head_dim}, {layers} layers')}")
            shape = asdict(hagnn.Settings(head_dim=head_dim, inter_layers=layers)) | PRESETS[f"hagnn * {dataset}"]
            epochs = 12 if dataset == "imdb" and head_dim == 8 else 5
            settings = asdict(
                lab.setup(dataset, **shape, features="given", own_dropout=0.0, device="cpu", epochs=epochs)[1]
            )
            codes = [code for code in ["linear", "softmax", *others.split()] if peer or code in OURS]
            m = lab.kept(("peers", settings, codes, lab.seeds), partial(_side_by_side, settings, codes, lab.seeds))
            for code in codes:
                ratio = f"{m['dgl']['epoch'] / m[code]['epoch']:.1f}x" if peer else ""
                rows.append([name, code, f"{m[code]['epoch']:.3f} s", ratio, f"{m[code]['peak_mb']:,.0f}"])
    table(["Shape", "Code", "Epoch", "Against DGL", "MB"], rows)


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
