"""Train HAGNN or MSGCN and print its scores: python train.py --model hagnn --dataset imdb"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn
from torch.optim.adam import adam

import catalog
import graph_ops as ops
import hagnn
import metapath_search
import msgcn
from command_shell import Progress, prepare_folder, run_command
from data import HeteroGraph, InputError, Relation, atomic
from graph_tasks import Classification, LinkPrediction, find_relation
from run_config import Config, Parser
from trained_run import NEW_NODES, OUTPUT_FILES, Run, pick_device

Task = Classification | LinkPrediction
SCORE_NAMES = {
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "accuracy": "accuracy",
    "nmi": "NMI",
    "ari": "ARI",
    "roc_auc": "ROC-AUC",
    "mrr": "MRR",
}

# ---------------------------------------------------------------- The training loop


class Optimizer:
    """Adam, and a running average of the weights, which is what gets validated and kept.

    It calls torch's Adam as a function, since the class takes over a second to load a compiler.
    """

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.config, self.weights, self.steps = config, list(model.parameters()), 0
        self.state = {w: (torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self.weights}
        self.means = [w.detach().clone() for w in self.weights]

    @torch.no_grad()
    def step(self) -> None:
        used: list[Any] = [w for w in self.weights if w.grad is not None]
        first, second, steps = map(list, zip(*(self.state[w] for w in used), strict=True))
        fixed: dict[str, Any] = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)
        gradients = [w.grad for w in used]
        adam(
            used, gradients, first, second, [], steps, lr=self.config.lr, weight_decay=self.config.weight_decay, **fixed
        )
        self.steps += 1
        for w, mean in zip(self.weights, self.means, strict=True):
            mean.lerp_(w, max(1 - self.config.average, 1 / self.steps))
            w.grad = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        own = [w.data for w in self.weights]
        for w, mean in zip(self.weights, self.means, strict=True):
            w.data = mean
        yield
        for w, data in zip(self.weights, own, strict=True):
            w.data = data


def fit(model: nn.Module, task: Task, config: Config, progress: Progress) -> dict[str, Any]:
    """Train until validation stops improving, or Ctrl-C, and restore the best weights."""
    optimizer, history, seconds = Optimizer(model, config), [], []
    best: dict[str, Any] = {}
    try:
        for epoch in range(1, config.epochs + 1):
            start = time.perf_counter()
            loss = task.loss(model.train())
            loss.backward()
            optimizer.step()
            with torch.no_grad(), optimizer.averaged():
                val_loss, scores = task.validate(model.eval())
                if not math.isfinite(loss.item() + val_loss):
                    raise InputError(f"the loss is not finite at epoch {epoch}; lower --lr, or scale the features down")
                merit = (scores[task.score], -val_loss) if config.stop_on == "score" else (-val_loss,)
                if not best or merit > best["merit"]:
                    weights = {name: w.clone() for name, w in model.state_dict().items()}
                    best = {"merit": merit, "weights": weights, "best_epoch": epoch, "val": scores}
            seconds.append(time.perf_counter() - start)
            history.append({"loss": loss.item(), "val_loss": val_loss, f"val_{task.score}": scores[task.score]})
            progress.update(
                f"seed {config.seed}, epoch {epoch}: loss {loss.item():.4f}, validation loss {val_loss:.4f}, "
                f"{SCORE_NAMES[task.score]} {100 * scores[task.score]:.2f}"
            )
            if epoch - best["best_epoch"] >= config.patience:
                break
    except KeyboardInterrupt:
        if not seconds:
            raise
        progress.say(f"interrupted: keeping the model of epoch {best['best_epoch']}")
        best["interrupted"] = True
    model.eval().load_state_dict(best.pop("weights"))
    del best["merit"]
    return best | {"training_seconds": sum(seconds), "epoch_seconds": median(seconds), "history": history}


# ---------------------------------------------------------------- One run


def choose_metapaths(
    graph: HeteroGraph, config: Config, progress: Progress
) -> tuple[list[hagnn.Metapath], hagnn.Adjacency]:
    adjacency = hagnn.type_adjacency(graph.edge_index_dict, graph.num_nodes)
    if config.metapaths.lower() == "auto":
        use_labels = "val" in graph.split and config.task != "link"
        paths, reasons = metapath_search.choose(graph, adjacency, use_labels)
        progress.say("\n  ".join([f"chose --metapaths {metapath_search.spell(paths)}", *reasons]))
    else:
        dataset = catalog.DATASETS.get(config.dataset.lower())
        paths = metapath_search.parse(config.metapaths, graph.num_nodes, adjacency, dataset.letters if dataset else "")
    for t in sorted({path[0] for path in paths} - set(hagnn.large_types(graph.num_nodes))):
        progress.say(f"note: type {t} has at most 1% of the nodes, so Eq. 2 leaves its meta-paths out")
    return paths, adjacency


def choose_subgraphs(graph: HeteroGraph, config: Config) -> list[list[Relation]]:
    """MSGCN's edge types, joined as --merge says."""
    groups = msgcn.edge_types(graph.edge_index_dict, graph.num_nodes)
    for names in filter(None, config.merge.split(",")):
        merged = set(graph.edge_index_dict) if names == "all" else {find_relation(graph, n) for n in names.split("+")}
        joined = [relation for group in groups if merged & set(group) for relation in group]
        groups = [group for group in groups if not merged & set(group)] + [joined]
    return groups


def build_run(task: Task, config: Config, progress: Progress) -> Run:
    """An untrained model on the task's graph."""
    graph = task.graph
    if config.model == "msgcn":
        return Run(config, graph, groups=choose_subgraphs(graph, config), grown=task.grown)
    paths, adjacency = choose_metapaths(graph, config, progress)
    if config.variant != "wo-intra":
        edges = metapath_search.check_size(adjacency, hagnn.select_types(graph.num_nodes, paths), config.max_neighbors)
        cap = f", each node's {config.max_neighbors} strongest" if config.max_neighbors else ""
        progress.say(f"building the fused graphs: about {edges:,.0f} edges{cap}")
    return Run(config, graph, paths, report={"metapaths": metapath_search.spell(paths)})


def find_important_nodes(run: Run, task: Classification) -> None:
    """MSGCN's Eq. 10-12. Takes the k with which validation nodes, treated as new, fare best."""
    graph, config, model = run.graph, run.config, run.model
    A = ops.undirected(graph.edge_index_dict, graph.num_nodes)
    A = sp.csr_array(sp.triu(A, 1) + sp.tril(A, -1))  # a node is no neighbour of its own
    attention: Any = msgcn.NeighborAttention(model.content.contents, A, len(graph.classes))
    attention.to(pick_device(config.device)).nodes = model.nodes
    if "interrupted" in fit(attention, task, replace(config, epochs=100, patience=20, lr=0.01), Progress(quiet=True)):
        run.report["interrupted"] = True

    val = graph.split["val"]
    rows = A[model.nodes[graph.target][val].numpy()]
    linked = np.diff(rows.indptr) > 0
    A_sample = msgcn.sample_neighbors(rows[linked], config.samples, np.random.default_rng(config.seed))
    H, W_att = run.known_vectors()[:, model.width :], attention.matrix()
    choices = {k: msgcn.important_nodes(W_att, k) for k in (1, 2, 3, 5, 10)}
    truth = graph.label_rows(val)[linked]
    k = min(choices, key=lambda k: float((msgcn.embed_new_nodes(H, A_sample, choices[k]) - truth).square().sum()))
    run.important = choices[k].nonzero()[:, 0]
    run.report["important_nodes"] = {"k": k, "count": len(run.important)}


def make_task(graph: HeteroGraph, config: Config) -> Task:
    return (LinkPrediction if config.task == "link" else Classification)(graph, config, config.seed)


def train_once(graph: HeteroGraph, config: Config, progress: Progress, for_new_nodes: bool = False) -> Run:
    """Split, build, train and score, with `config.seed`."""
    start, task = time.perf_counter(), make_task(graph, config)
    torch.manual_seed(config.seed)
    run = build_run(task, config, progress)
    run.report |= {"seed": config.seed, "build_seconds": time.perf_counter() - start}
    run.report |= fit(run.model, task, config, progress)
    try:
        if config.model == "msgcn" and isinstance(task, Classification) and (for_new_nodes or task.grown):
            find_important_nodes(run, task)
        with torch.no_grad():
            run.report["test"] = task.test(run)
    except KeyboardInterrupt:  # the trained model is still worth keeping
        run.report |= {"test": {}, "interrupted": True}
    if run.new_nodes:
        run.report["new_nodes"] = run.new_nodes
    run.report["seconds"] = time.perf_counter() - start
    return run


def train(graph: HeteroGraph, quiet: bool = False, **settings: Any) -> Run:
    """Train from Python. `settings` are the command's flags, as in `train(graph, model="msgcn")`."""
    return train_once(graph, catalog.configure(graph, **settings), Progress(quiet), for_new_nodes=True)


# ---------------------------------------------------------------- The command


def describe(graph: HeteroGraph, config: Config, progress: Progress) -> Iterator[str]:
    """The figures of HAGNN's Tables I, IV and V for this graph, as lines."""
    edges = {"__".join(relation): e.shape[1] for relation, e in graph.edge_index_dict.items()}
    yield f"{sum(graph.num_nodes.values()):,} nodes, {sum(edges.values()):,} edges"
    for t, n in graph.num_nodes.items():
        yield f"type {t}: {n:,} nodes, {graph.x_dict[t].shape[1] if t in graph.x_dict else 0:,} features"
    yield from (f"relation {name}: {count:,} edges" for name, count in edges.items())
    if graph.target or config.task == "link":
        task = make_task(graph, config)
        if isinstance(task, LinkPrediction):
            counts = task.train.shape[1], int(task.val[2].sum()), int(task.pairs[2].sum())
            yield "links from {} to {}: {:,} train, {:,} val, {:,} test".format(task.head, task.tail, *counts)
        else:
            sizes = ", ".join(f"{len(nodes):,} {part}" for part, nodes in (task.grown or task.graph).split.items())
            kind = "classes" if graph.y.dim() == 1 else "classes, several to a node"
            yield f"labels of {graph.target}: {len(graph.classes)} {kind}; {sizes}"
            graph = task.graph
    if config.model == "hagnn":
        paths, adjacency = choose_metapaths(graph, config, progress)
        yield from metapath_search.describe(adjacency, graph.num_nodes, paths)


def summarize(config: Config, reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """results.json. An interrupted run counts towards the mean only if it is the only one."""
    tests = [report["test"] for report in reports if not report.get("interrupted")] or [reports[0]["test"]]
    mean = {key: fmean(test[key] for test in tests) for key in tests[0]}
    std = {key: stdev(test[key] for test in tests) if len(tests) > 1 else 0.0 for key in mean}
    return {"config": asdict(config), "runs": reports, "mean": mean, "std": std}


def show_run(report: dict[str, Any]) -> None:
    epochs = f"best epoch {report['best_epoch']} of {len(report['history'])}"
    print(f"seed {report['seed']}: {epochs}, {report['seconds']:.1f} s")
    for part, title in (("val", "validation"), ("test", "test")):
        scores = ", ".join(f"{SCORE_NAMES[key]} {100 * score:.2f}" for key, score in report[part].items())
        print(f"  {title}: {scores or 'not scored'}", flush=True)
    if "new_nodes" in report:
        print(f"  {NEW_NODES.format(**report['new_nodes'])}. Training took {report['training_seconds']:.1f} s")


def show_means(results: dict[str, Any], paper: dict[str, float]) -> None:
    for key, mean in results["mean"].items():
        spread = f" ± {100 * results['std'][key]:.2f}" if len(results["runs"]) > 1 else ""
        published = f"   paper: {100 * paper[key]:.2f}" if key in paper else ""
        print(f"test {SCORE_NAMES[key]:9}{100 * mean:6.2f}{spread}{published}")


def train_seeds(graph: HeteroGraph, config: Config, progress: Progress, out: Path | None) -> int:
    """Train every seed, print the scores, and keep the model with the best validation score."""
    reports: list[dict[str, Any]] = []
    best, score, status = None, (LinkPrediction if config.task == "link" else Classification).score, 0
    try:
        for seed in range(config.seed, config.seed + config.runs):
            run = train_once(graph, replace(config, seed=seed), progress, for_new_nodes=bool(out))
            if out and all(run.report["val"][score] > report["val"][score] for report in reports):
                best = run
            reports.append(run.report)
            del run  # or its fused graphs would stay while the next are built
            progress.clear()
            show_run(reports[-1])
            if "interrupted" in reports[-1]:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        if not reports:
            raise
        status = 130
    results = summarize(config, reports) | {"notes": graph.notes}
    if out and best:
        progress.say(f"writing seed {best.config.seed}'s model and predictions to {out}")
        best.save(out)
        best.write_predictions(out)
        with atomic(out / "results.json") as file:
            file.write(json.dumps(results | {"saved_seed": best.config.seed}, indent=1).encode())
    show_means(results, catalog.paper_scores(config))
    return status


def command(arguments: Sequence[str] | None = None) -> int:
    epilog = f"Datasets: toy, {', '.join(catalog.DATASETS)}. Presets change some defaults for a model, task or dataset."
    parser = Parser(description=__doc__, epilog=epilog)
    parser.add_settings()
    add = parser.add_argument_group("files").add_argument
    add("--data-dir", type=Path, metavar="DIR", help="holds named datasets (default: $HAGNN_DATA, else the cache)")
    add("--out", type=Path, metavar="DIR", help="write results, predictions, embeddings and the model here")
    add("--overwrite", action="store_true", help="replace a run that is in --out")
    add("--describe", action="store_true", help="print the graph's statistics and stop")
    given, progress = vars(parser.parse_args(arguments)), Progress()
    data_dir, out, overwrite, only_describe = (given.pop(k) for k in ("data_dir", "out", "overwrite", "describe"))
    config = Config(**given)
    device = pick_device(config.device)
    graph = catalog.load(config.dataset, data_dir, progress.say)
    config = catalog.configure(graph, **given | {"device": device.type})
    for note in graph.notes:
        print(f"note: {note}")
    if only_describe:
        print(*describe(graph, config, progress), sep="\n")
        return 0
    if out:
        prepare_folder(out, OUTPUT_FILES, overwrite)
    return train_seeds(graph, config, progress, out)


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
