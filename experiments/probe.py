"""One measurement for benchmark.py: probe.py SETTINGS_AS_JSON [predict|set-up] prints a line of JSON."""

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

    import torch  # timed apart, since it is no work of this project's

    m: dict[str, Any] = {"torch": lap()}
    from generated import generate
    from harness import Progress, catalog, presets, train

    from hagnn_tools.fast.graphs import FusedGraph
    from hagnn_tools.runs import planning

    m["imports"] = lap()
    if "generated" in settings:
        graph, own = generate(settings.pop("generated"))
        settings |= own
    else:
        graph = catalog.load(settings["dataset"], say=lambda text: None)
    m["load"] = lap()
    config = planning.on_a_sound_path(presets.configure(graph, **settings), print)
    if step == "set-up":
        lap()
        planning.make_task(graph, config)
        m["set-up"] = lap()
    run = train.train_once(graph, config, Progress(quiet=True))
    m |= {"epoch": run.report["epoch_seconds"], "epochs": len(run.report["history"])}
    m |= {"baselines": run.report.get("baselines"), "history": run.report["history"]}
    m |= {"whole": time.perf_counter() - start, "peak_mb": peak_mb(), "test": run.report["test"]}
    m |= {"nodes": sum(graph.num_nodes.values()), "edges": sum(e.shape[1] for e in graph.edge_index_dict.values())}
    if config.torch_device.type == "cuda":
        m["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20
    m["fused"] = sum(x.pattern.nnz for x in run.model.modules() if isinstance(x, FusedGraph))
    m["parameters"] = sum(w.numel() for w in run.model.parameters())
    if step == "predict":
        lap()
        run.predictions()
        m["predict"] = lap()
    return m


if __name__ == "__main__":
    print(json.dumps(probe(json.loads(sys.argv[1]), *sys.argv[2:])))
