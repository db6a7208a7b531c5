"""One measurement for benchmark.py: probe.py SETTINGS_AS_JSON [predict] prints a line of JSON."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any


def peak_mb() -> float:
    """On Linux, getrusage would also count the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def probe(settings: dict[str, Any], step: str = "") -> dict[str, Any]:
    start = last = time.perf_counter()

    def lap() -> float:
        nonlocal last
        before, last = last, time.perf_counter()
        return last - before

    import torch  # noqa: F401 (timed apart, since it is no work of this project's)

    m: dict[str, Any] = {"torch": lap()}
    from generated import generate
    from harness import Progress, catalog, presets, train

    from hagnn_tools.fast import FusedBlocks
    from hagnn_tools.models import checked

    m["imports"] = lap()
    if "generated" in settings:
        graph, own = generate(settings.pop("generated"))
        settings |= own
    else:
        graph = catalog.load(settings["dataset"], say=lambda text: None)
    m["load"] = lap()
    config = checked(presets.configure(graph, **settings), print)
    m["check"] = lap()
    run = train.train_once(graph, config, Progress(quiet=True))
    m |= {
        "build": run.report["build_seconds"],
        "epoch": run.report["epoch_seconds"],
        "epochs": len(run.report["history"]),
    }
    m |= {"whole": time.perf_counter() - start, "peak_mb": peak_mb(), "test": run.report["test"]}
    m |= {"nodes": sum(graph.num_nodes.values()), "edges": sum(e.shape[1] for e in graph.edge_index_dict.values())}
    m["fused"] = sum(x.pattern.nnz for x in run.model.modules() if isinstance(x, FusedBlocks))
    m["parameters"] = sum(w.numel() for w in run.model.parameters())
    if step == "predict":
        lap()
        run.predictions()
        m["predict"] = lap()
    return m


if __name__ == "__main__":
    print(json.dumps(probe(json.loads(sys.argv[1]), *sys.argv[2:])))
