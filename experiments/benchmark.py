"""Time and memory. Each measurement is a fresh process; run nothing else meanwhile.

`peers` and `gpu` need HAGNN_PEER, a command that times the model in docs/speed.md on another library.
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

import numpy as np
import torch
from harness import ROOT, Lab, Report, main, table

from data import InputError
from hagnn_tools.shell import ALLOCATOR

OURS: dict[str, Any] = {"here": {}, "plain": {"plain": True}}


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
    forms = dict(torch=".2f", imports=".2f", load=".2f", epoch=".3f", epochs="d", whole=".1f")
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
    shape = [f"--{k.replace('_', '-')}={settings[k]}" for k in ("dataset", "head_dim", "inter_layers", "device")]
    times: dict[str, list[Report]] = {code: [] for code in codes}
    for code in codes * rounds:
        if code in OURS:
            times[code].append(measure(settings | OURS[code]))
        else:
            peer = _json_from([*shlex.split(os.environ["HAGNN_PEER"]), f"--library={code}", *shape])
            times[code].append({"epoch": peer["epoch_seconds"], "peak_mb": peer["peak_mb"]})
    return {code: {key: median(m[key] for m in ms) for key in ("epoch", "peak_mb")} for code, ms in times.items()}


def _compare(lab: Lab, shapes: dict[str, list[Any]], device: str, against: str) -> None:
    if not (peer := os.environ.get("HAGNN_PEER") and not lab.quick):
        lab.progress.say("HAGNN_PEER is not set, so only this project is timed")
    rows = []
    for dataset in lab.datasets(*shapes):
        for head_dim, layers, others in shapes[dataset][: 1 if lab.quick else None]:
            lab.progress.say(f"timing {(name := f'{dataset}, 8 heads of {head_dim}, {layers} layers')}")
            epochs = 12 if device == "cuda" or (dataset == "imdb" and head_dim == 8) else 5
            shape: Any = dict(head_dim=head_dim, inter_layers=layers, device=device, epochs=epochs, patience=epochs)
            settings = asdict(lab.setup(dataset, **shape)[1])
            codes = [code for code in ["here", *others.split()] if peer or code in OURS]
            m = lab.kept(("peers", settings, codes, lab.seeds), partial(_side_by_side, settings, codes, lab.seeds))
            for code in codes:
                ratio = f"{m[against]['epoch'] / m[code]['epoch']:.1f}x" if peer else ""
                rows.append([name, code, f"{m[code]['epoch']:.3f} s", ratio, f"{m[code]['peak_mb']:,.0f}"])
    table(["Shape", "Code", "Epoch", f"Against {against}", "MB"], rows)


def peers(lab: Lab) -> None:
    """An epoch beside DGL and PyTorch Geometric, with Table XII's meta-paths; --seeds sets the rounds."""
    _compare(lab, {"imdb": [(8, 3, "plain dgl pyg"), (64, 5, "dgl")], "dblp": [(8, 3, "dgl")]}, "cpu", "dgl")


def gpu(lab: Lab) -> None:
    """On a GPU: the tests, every default run twice over, and both paths beside PyTorch Geometric."""
    if not (lab.quick or torch.cuda.is_available()):
        lab.progress.say("this machine has no GPU that torch can use")
        return
    device = "cpu" if lab.quick else "cuda"
    if not lab.quick:
        tests = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=ROOT)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: pytest's status is {tests.returncode}\n")
    rows = []
    for dataset in lab.datasets("toy", "imdb", "dblp", "acm", "lastfm", "pubmed", "acm-1500", "dblp-1500"):
        for model in ("hagnn", "msgcn"):
            first, again = (measure(asdict(lab.setup(dataset, model=model, device=device)[1])) for _ in range(2))
            scores = ", ".join(f"{key} {100 * score:.2f}" for key, score in first["test"].items())
            rows.append([dataset, model, scores, f"{again['whole']:.1f} s", first["history"] == again["history"]])
    table(["Dataset", "Model", "Test", "Whole run", "The seed repeats"], rows)
    _compare(lab, {dataset: [(8, 3, "plain pyg")] for dataset in ("imdb", "dblp")}, device, "pyg")


def shops(lab: Lab) -> None:
    """Default link runs on generated shops, which --datasets names by their links."""
    rows = []
    for links in lab.datasets("200000", "2000000"):
        for model in ("hagnn", "msgcn"):
            settings: Any = {"generated": "shop/2000", "epochs": 2} if lab.quick else {"generated": f"shop/{links}"}
            m = lab.kept(("shops", settings, model), partial(measure, settings | {"model": model}, "set-up"))
            recalls = (m["test"], m["baselines"]["item-to-item cosine"], m["baselines"]["popularity"])
            times = f"{m['set-up']:.2f} s", f"{m['epoch']:.2f} s", m["epochs"], f"{m['whole']:.0f} s"
            scores = (f"{100 * found['recall_at_10']:.1f}" for found in recalls)
            rows.append([f"{m['edges']:,}", model, *scores, *times, f"{m['peak_mb']:,.0f}"])
    table(["Links", "Model", "Recall@10", "Cosine", "Popularity", "Set-up", "Epoch", "Epochs", "Whole", "MB"], rows)


def categories(lab: Lab) -> None:
    """Three epochs on a CSV table of 20 category columns with 100 values each, and three tags for each row."""
    rng, n = np.random.default_rng(0), 300 if lab.quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        header = ",".join(["id", "label", *(f"column{j}" for j in range(20))])
        cells = np.column_stack([np.arange(n), rng.integers(3, size=n), rng.integers(100, size=(n, 20))])
        np.savetxt(Path(folder, "row.csv"), cells, "v%d", ",", header=header, comments="")
        tags = np.column_stack([np.arange(n).repeat(3), rng.integers(n // 10, size=3 * n)])
        np.savetxt(Path(folder, "row__has__tag.csv"), tags, "v%d", ",", header="row,tag", comments="")
        found = {model: measure({"dataset": folder, "model": model, "epochs": 3}) for model in ("hagnn", "msgcn")}
    rows = (
        [f"{n:,}", model, f"{m['load']:.1f} s", f"{m['whole']:.1f} s", f"{m['peak_mb']:,.0f}"]
        for model, m in found.items()
    )
    table(["Rows", "Model", "Reading", "Whole", "MB"], rows)


def scale(lab: Lab) -> None:
    """Generated graphs with the schemas and sizes of the paper's largest, for three epochs."""
    rows = []
    for name in lab.datasets("freebase/10", "freebase/4", "freebase", "rcdd", "trd"):
        lab.progress.say(f"timing a generated {name}")
        settings = {"generated": "freebase/200" if lab.quick else name, "epochs": 3}
        m = lab.kept(("scale", settings), partial(measure, settings))
        rows.append(
            [
                name,
                *(f"{m[k]:,}" for k in ("nodes", "edges", "fused")),
                f"{m['epoch']:.2f} s",
                f"{m['whole']:.0f} s",
                f"{m['peak_mb']:,.0f}",
            ]
        )
    table(["Like", "Nodes", "Edges", "Fused edges", "Epoch", "Whole", "MB"], rows)


if __name__ == "__main__":
    main(__doc__, stages, peers, shops, categories, scale, gpu)
