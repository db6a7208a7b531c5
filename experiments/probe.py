"""One measurement for benchmark.py: probe.py SETTINGS_AS_JSON [load|predict|floor] prints a line of JSON."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def peak_mb() -> float:
    """On Linux, getrusage would also count the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def best_time(work: Callable[[], Any]) -> float:
    import timeit

    return min(timeit.repeat(work, number=1, repeat=10))


def floor(epoch: Callable[[], Any]) -> float:
    """The seconds that an epoch's dense and sparse products would take at this machine's best rates.

    Each product needs its multiply-adds, and must move its operands once: whichever takes longer.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from graph_ops import matmul

    a, big = torch.randn(2048, 2048), torch.randn(2, 2**26)
    flops = 2 * 2048**3 / min(best_time(lambda: a @ a), best_time(lambda: matmul(a, a)))
    bandwidth = big.nbytes / best_time(lambda: big[0].copy_(big[1]))
    total = 0.0

    def dense(x: Any, W: Any, out: Any) -> float:
        return max(2 * out.numel() * x.shape[1] / flops, (x.nbytes + W.nbytes + out.nbytes) / bandwidth)

    class Tally(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal total
            out = function(*args, **kwargs or {})
            if function.__name__ in ("mm.default", "convolution.default"):  # `graph_ops.matmul` is the second
                total += dense(args[0], args[1], out)
            elif function.__name__ == "convolution_backward.default":
                total += 2 * dense(args[1], args[2], args[0])
            elif "embedding_bag" in function.__name__:
                table, columns = args[:2]
                total += max(2 * len(columns) * table.shape[1] / flops, (columns.nbytes + out[0].nbytes) / bandwidth)
            return out

    with Tally():
        epoch()
    return total


def probe(settings: dict[str, Any], step: str = "") -> dict[str, Any]:
    start = last = time.perf_counter()

    def lap() -> float:
        nonlocal last
        before, last = last, time.perf_counter()
        return last - before

    import torch  # noqa: F401 (timed apart, since it is no work of this project's)

    m: dict[str, Any] = {"torch": lap()}
    from generated import generate
    from harness import Progress, catalog, train

    m["imports"] = lap()
    if "generated" in settings:
        graph, own = generate(settings.pop("generated"))
        settings |= own
    else:
        graph = catalog.load(settings["dataset"], say=lambda text: None)
    m["load"] = lap()
    if step == "load":
        return m
    config = catalog.configure(graph, **settings)
    run = train.train_once(graph, config, Progress(quiet=True))
    m |= {
        "build": run.report["build_seconds"],
        "epoch": run.report["epoch_seconds"],
        "epochs": len(run.report["history"]),
    }
    m |= {"whole": time.perf_counter() - start, "peak_mb": peak_mb(), "test": run.report["test"]}
    m |= {"nodes": sum(graph.num_nodes.values()), "edges": sum(e.shape[1] for e in graph.edge_index_dict.values())}
    m["fused"] = sum(fused.graph.pattern.nnz for fused in {x.fused for x in run.model.modules() if hasattr(x, "fused")})
    m["parameters"] = sum(w.numel() for w in run.model.parameters())
    if step == "predict":
        lap()
        run.predictions()
        m["predict"] = lap()
    if step == "floor":
        task = train.make_task(graph, config)
        m["floor"] = floor(lambda: train.fit(run.model, task, config, Progress(quiet=True)))
    return m


if __name__ == "__main__":
    print(json.dumps(probe(json.loads(sys.argv[1]), *sys.argv[2:])))
