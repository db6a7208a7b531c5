"""From settings and a graph to a model's blueprint, and `--describe`, which prints the same steps."""

from collections.abc import Callable, Iterator

import hagnn
import msgcn
from data import HeteroGraph
from hagnn_tools import catalog, metapaths
from hagnn_tools.links import LinkPrediction, find_relation
from hagnn_tools.matrices import PathCounter
from hagnn_tools.models import Blueprint
from hagnn_tools.settings import Config
from hagnn_tools.tasks import make_task

Say = Callable[[str], None]


def choose_metapaths(graph: HeteroGraph, config: Config, counter: PathCounter, say: Say) -> list[hagnn.Metapath]:
    if config.metapaths.lower() == "auto":
        paths, reasons = metapaths.choose(graph, counter, use_labels="val" in graph.split and config.task != "link")
        say("\n  ".join([f"chose --metapaths {metapaths.spell(paths)}", *reasons]))
    else:
        dataset = catalog.DATASETS.get(config.dataset.lower())
        paths = metapaths.parse(config.metapaths, graph, dataset.letters if dataset else "")
    for t in sorted({path[0] for path in paths} - set(hagnn.large_types(graph.num_nodes))):
        say(f"note: type {t} has at most 1% of the nodes, so Eq. 2 leaves its meta-paths out")
    return paths


def choose_subgraphs(graph: HeteroGraph, config: Config) -> msgcn.Groups:
    """MSGCN's edge types, joined as --merge says."""
    groups = msgcn.edge_types(graph.edge_index_dict, graph.num_nodes)
    for names in filter(None, config.merge.split(",")):
        merged = set(graph.edge_index_dict) if names == "all" else {find_relation(graph, n) for n in names.split("+")}
        joined = [relation for group in groups if merged & set(group) for relation in group]
        groups = [group for group in groups if not merged & set(group)] + [joined]
    return groups


def plan(graph: HeteroGraph, config: Config, say: Say) -> Blueprint:
    if config.model == "msgcn":
        return Blueprint(config, graph, groups=choose_subgraphs(graph, config))
    counter = PathCounter(graph.edge_index_dict, graph.num_nodes)
    paths = choose_metapaths(graph, config, counter, say)
    if config.variant != "wo-intra":
        edges = metapaths.check_size(counter, paths, config.max_neighbors, config.plain)
        cap = f", each node's {config.max_neighbors} strongest" if config.max_neighbors else ""
        say(f"building the fused graphs: about {edges:,.0f} edges{cap}")
    return Blueprint(config, graph, paths)


def describe(graph: HeteroGraph, config: Config, say: Say) -> Iterator[str]:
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
            graph = task.graph
            kind = "classes" if graph.y.dim() == 1 else "classes, several to a node"
            yield f"labels of {graph.target}: {len(graph.classes)} {kind}; {sizes}"
    if config.model == "hagnn":
        counter = PathCounter(graph.edge_index_dict, graph.num_nodes)
        yield from metapaths.describe(counter, choose_metapaths(graph, config, counter, say))
