"""From what was asked for to a task and a model's blueprint; and `--describe`, which prints the same steps."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import hagnn
import msgcn
from data import FROM_PYG, HeteroGraph, InputError, toy_graph
from hagnn_tools import catalog, presets
from hagnn_tools.fast import released
from hagnn_tools.metapaths import search, sizes, text
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.runs.blueprint import Blueprint
from hagnn_tools.settings import Config
from hagnn_tools.shell import Progress, Say
from hagnn_tools.tables import scaling
from hagnn_tools.tasks.classification import Classification
from hagnn_tools.tasks.link_split import find_relation
from hagnn_tools.tasks.links import LinkPrediction

Task = Classification | LinkPrediction
Source = HeteroGraph | Path | str


def set_up(
    source: Source, progress: Progress, data_dir: Path | None = None, **given: Any
) -> tuple[HeteroGraph, Config]:
    """The graph with this name or path, and the run's full settings."""
    if isinstance(given.get("metapaths"), list | tuple):
        given["metapaths"] = text.spell(given["metapaths"])
    asked = Config.of(given)
    device = asked.torch_device
    if isinstance(source, Path | str):
        given["dataset"] = str(source)
        source = catalog.load(str(source), data_dir, progress.say, asked.label)
    if not isinstance(source, HeteroGraph):
        raise InputError(f"train() cannot read a {type(source).__name__}: {FROM_PYG}")
    config = presets.configure(source, **{"dataset": ""} | given | {"device": device.type})
    progress.show(f"note: {note}" for note in source.notes)
    if (config.model, config.benchmark, config.preset) == ("hagnn", "pubmed", "tuned"):
        progress.show(["note: PubMed takes the authors' recipe, which has no intra-type phase"])
    return source, on_a_sound_path(config, progress.say)


def on_a_sound_path(config: Config, say: Say) -> Config:
    """These settings, on the plain path unless the fast one computes what the model files say."""
    if config.plain:
        return config
    edited = [module.__name__ for module in released.DIGESTS if not released.is_released(module)]
    if edited:
        say(f"note: {edited[0]}.py is not as released, so the model files run without the fast path")
    elif config.torch_device.type != "cpu" and not paths_agree(config):
        say("note: the fast path errs on this device, so the model files run as written")
    else:
        return config
    return replace(config, plain=True)


def paths_agree(config: Config) -> bool:
    """A short comparison on the GPU, until the tests have passed on one. A wrong logit shows in the gradients too."""
    paths = [("author", "paper", "term", "paper", "author")]

    def gradients(plain: bool) -> torch.Tensor:
        torch.manual_seed(0)
        model = Blueprint(Config(model=config.model, plain=plain), toy_graph(), [0], {}, paths).build().eval()
        found = torch.autograd.grad(model().sin().sum(), list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    with torch.random.fork_rng(), torch.enable_grad():
        want = gradients(plain=True)
        return bool(gradients(plain=False).dist(want) <= 1e-2 * want.norm())


def make_task(graph: HeteroGraph, config: Config) -> Task:
    task = LinkPrediction(graph, config) if config.task == "link" else Classification(graph, config)
    reached = set(task.types)
    for _ in graph.num_nodes:
        reached |= {end for s, _, t in graph.edge_index_dict if {s, t} & reached for end in (s, t)}
    for relation in graph.edge_index_dict:
        if relation[0] not in reached:
            raise InputError(
                f"{graph.files.get(relation, relation)}: no chain of relations joins {relation[0]} and {relation[2]} "
                f"to {task.types[0]}. Check how the types are spelt, or leave this relation out"
            )
    for t in graph.x_dict:
        if t not in reached:
            raise InputError(f"type {t!r} has features, but is in no relation. The others are {sorted(reached)}")
    return task


def choose_metapaths(counter: PathCounter, config: Config, say: Say) -> list[hagnn.Metapath]:
    graph = counter.graph
    if config.metapaths.lower() == "auto":
        paths, reasons = search.choose(counter, config.threshold, "val" in graph.split and config.task != "link")
        say("\n  ".join([f'chose `metapaths="{text.spell(paths)}"`', *reasons]))
        return paths
    dataset = catalog.DATASETS.get(config.benchmark)
    return text.parse(config.metapaths, graph, dataset.letters if dataset else "")


def choose_subgraphs(graph: HeteroGraph, config: Config) -> msgcn.Groups:
    """MSGCN's edge types, joined as `merge` says."""
    groups = msgcn.edge_types(graph.edge_index_dict, graph.num_nodes)
    for names in filter(None, config.merge.split(",")):
        merged = set(graph.edge_index_dict) if names == "all" else {find_relation(graph, n) for n in names.split("+")}
        joined = [relation for group in groups if merged & set(group) for relation in group]
        groups = [group for group in groups if not merged & set(group)] + [joined]
    return groups


def plan(task: Task, config: Config, say: Say) -> Blueprint:
    graph = task.graph
    blueprint = Blueprint(config, graph, task.classes)
    for t in graph.x_dict:
        if config.features == "given" or (config.features == "target" and t == graph.target):
            fitted = scaling.fit(graph, t, config.scale == "standard", config.row_sum)
            if fitted.columns:
                blueprint.scalings[t] = fitted
    if config.model == "msgcn":
        return replace(blueprint, groups=choose_subgraphs(graph, config))
    counter = PathCounter(graph)
    paths = choose_metapaths(counter, config, say)
    chosen = hagnn.select_types(graph.num_nodes, paths, config.threshold)
    for path in paths:
        if path[0] not in chosen:
            say(f"note: {text.spell([path])} is left out, since its type has too few nodes for Eq. 2's `threshold`")
    if config.variant != "wo-intra":
        say(f"building the fused graphs: about {sizes.check_size(counter, chosen.values(), config):,.0f} edges")
    return replace(blueprint, metapaths=paths)


def describe(graph: HeteroGraph, config: Config, say: Say) -> Iterator[str]:
    """The figures of HAGNN's Tables I, IV and V for this graph, as lines."""
    yield repr(graph)
    if graph.target or config.task == "link":
        task = make_task(graph, config)
        if isinstance(task, LinkPrediction):
            counts = task.links.shape[1], task.val_pairs[2].sum(), task.test_pairs[2].sum()
            yield "links from {} to {}: {:,} train, {:,} val, {:,} test".format(*task.types, *counts)
        else:
            graph = task.graph
            kind = "classes" if graph.one_label else "classes, several to a node"
            parts = ", ".join(f"{len(nodes):,} {part}" for part, nodes in task.whole.split.items())
            yield f"labels of {graph.target}: {len(graph.classes)} {kind}; {parts}"
    if config.model == "hagnn":
        counter = PathCounter(graph)
        paths = choose_metapaths(counter, config, say)
        for t, own in hagnn.select_types(graph.num_nodes, paths, config.threshold).items():
            yield from sizes.describe(counter, t, own)
