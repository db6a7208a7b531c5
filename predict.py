"""Use a saved run: print its predictions, apply it to a grown graph, or explain one node."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from data import HeteroGraph, InputError
from hagnn_tools import catalog, explain, grown, predictions, run_files
from hagnn_tools.report import new_nodes_line
from hagnn_tools.settings import AFTER_TRAINING, Parser
from hagnn_tools.shell import Progress, run_command
from trained_run import Run


def explanation(run: Run, graph: HeteroGraph, name: str) -> Iterator[str]:
    head, tail = run.blueprint.types[0], run.blueprint.types[-1]
    t, i = explain.find_node(graph, head, name)
    yield explain.node_names(graph, t)[i]
    table = run.table(graph, run.outputs(graph), heads=slice(i, i + 1))[1:] if t == head else []
    rows = table if run.config.task == "link" else table[i : i + 1]
    yield from (f"prediction: {row[1] or '(no label)'}, confidence {row[2]:.4f}" for row in rows)
    best = graph.node_ids(tail).index(rows[0][1]) if rows and run.config.task == "link" else 0
    if run.samples_new_nodes(graph):
        if i >= run.graph.num_nodes[t]:
            yield from explain.new_node(run.blueprint, run.important, graph, t, i)
            return
        graph = grown.known_part(graph, run.graph)
    model = run.model_on(graph)
    if rows and best < graph.num_nodes[tail]:
        yield from explain.moves(run.blueprint, model, graph, i, best)
    yield from explain.weights(model, graph, t, i)


def command(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --out folder of a training run")
    add("--dataset", metavar="PATH", help="a grown graph (default: the graph that the run holds)")
    add("--explain", metavar="NODE", help="say what this node's prediction rests on: an id, a name, or TYPE:ID")
    add("--out", type=Path, metavar="DIR", help="write predictions and embeddings here, not to the screen")
    add("--overwrite", action="store_true", help="replace the predictions that are in --out")
    parser.add_settings(*AFTER_TRAINING)
    given, progress = vars(parser.parse_args(arguments)), Progress()
    folder, dataset, node, out, overwrite = (given.pop(k) for k in ("run", "dataset", "explain", "out", "overwrite"))
    if out and node is not None:
        raise InputError("--explain prints its answer, and does not go with --out")
    run = Run.load(folder, **given)
    if run.config.model == "hagnn" and given.keys() - {"device", "plain"}:
        raise InputError("--new-nodes, --samples and --important-weight are MSGCN's; this run is HAGNN's")
    graph = run.grown or run.graph
    if dataset:
        graph = run.align(catalog.load(dataset, say=progress.say, like=run.graph.columns))
        progress.say_all(f"note: {note}" for note in graph.notes)
    if node is not None:
        progress.show(explanation(run, graph, node))
    elif out:
        with run_files.claim(out, names := ("predictions.csv", "embeddings.npz"), overwrite):
            run_files.write(out, run.files(*names, graph=graph))
    else:
        print(predictions.as_csv(run.table(graph, run.outputs(graph))), end="")
    if run.new_nodes:
        progress.say(new_nodes_line(run.new_nodes))


def main() -> int:
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
