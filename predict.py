"""Use a saved run: print its predictions, apply it to a grown graph, or explain one node."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from data import NO_NODES, HeteroGraph, InputError
from hagnn_tools import catalog
from hagnn_tools.flags import Parser
from hagnn_tools.runs import explain, files, new_nodes, predictions
from hagnn_tools.runs.report import new_nodes_line
from hagnn_tools.settings import AFTER_TRAINING
from hagnn_tools.shell import Console, run_command
from trained_run import Run


def explanation(run: Run, graph: HeteroGraph, name: str) -> Iterator[str]:
    head, tail = run.blueprint.types[0], run.blueprint.types[-1]
    t, i = explain.find_node(graph, head, name)
    yield explain.node_names(graph, t)[i]
    rows, best = [], 0
    if t == head:
        _, *rows = run.table(graph, run.outputs(graph), heads=slice(i, i + 1))
        if run.config.task != "link":
            rows = [rows[i]]
        elif rows:
            best = graph.node_ids(tail).index(rows[0][1])
    for _, prediction, confidence, *_ in rows:
        yield f"prediction: {prediction or '(no label)'}, confidence {confidence:.4f}"

    if run.method(graph) != "forward":
        if i >= run.graph.num_nodes[t]:
            important = run.preparation.important if run.method(graph) == "weighted" else NO_NODES
            yield from explain.new_node(run.blueprint, important, graph, t, i)
            return
        graph = new_nodes.known_part(graph, run.graph)
    model = run.blueprint.with_weights(run.weights, graph)
    if rows and best < graph.num_nodes[tail]:
        yield from explain.moves(run.blueprint, model, graph, i, best)
    yield from explain.weights(model, graph, t, i)


def command(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --out folder of a training run")
    add("--dataset", metavar="PATH", help="a grown graph (default: the graph that the run holds)")
    add("--explain", metavar="NODE", help="say what this node's prediction rests on: an id, a name, or TYPE:ID")
    add("--out", type=Path, metavar="DIR", help="write predictions and embeddings here, not to the screen")
    add("--overwrite", action="store_true", help="replace the predictions that are in --out")
    parser.add_settings(*AFTER_TRAINING)
    given = vars(parser.parse_args(arguments))
    folder, dataset, node, out, overwrite = map(given.pop, ("run", "dataset", "explain", "out", "overwrite"))
    if out and node is not None:
        raise InputError("--explain prints its answer, and does not go with --out")
    run = Run.load(folder, **given)
    if run.config.model == "hagnn" and given.keys() - {"device", "plain"}:
        raise InputError("--new-nodes, --samples and --important-weight are MSGCN's; this run is HAGNN's")

    console, graph = Console(), run.grown
    if dataset:
        graph = new_nodes.align(catalog.load(dataset, say=console.say, like=run.graph), run.graph)
        for note in graph.notes:
            console.say(f"note: {note}")
    if node is not None:
        console.show(explanation(run, graph, node))
    elif out:
        with files.claim(out, files.PREDICTION_FILES, overwrite):
            run.write(out, *files.PREDICTION_FILES, graph=graph)
    else:
        print(predictions.as_csv(run.table(graph, run.outputs(graph))), end="")
    if run.arrivals:
        console.say(new_nodes_line(run.arrivals))


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
