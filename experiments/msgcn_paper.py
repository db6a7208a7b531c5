"""The tables and figures of the MSGCN paper, with the default recipe."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from harness import COLORS, MARKERS, Lab, Report, cell, main, percent, picture, table, tsne

from hagnn_tools import catalog
from hagnn_tools.runs.report import paper_scores

SETS = ("acm-1500", "dblp-1500", "aminer-1500")


def names(lab: Lab, *wanted: str) -> list[str]:
    """AMiner without its features stands in if the data folder has it. It is not comparable with the paper."""
    stand_in = catalog.find("aminer-1500-nofeatures", catalog.data_folder())
    return [f"{name}-nofeatures" if name == "aminer-1500" and stand_in else name for name in lab.datasets(*wanted)]


def table3(lab: Lab) -> None:
    """Table 3: the datasets."""
    printed = {
        "acm": "1,500; 4,960 / 6,691 / 26,748",
        "dblp": "1,496; 2,602 / 673,730 / 977,348",
        "aminer": "1,500; 4,360 / 554 / 89,274",
    }
    rows = []
    for dataset in names(lab, *SETS):
        graph, _ = lab.setup(dataset)
        edges = " / ".join(f"{e.shape[1]:,}" for e in graph.edge_index_dict.values())
        rows.append(
            [dataset, f"{sum(graph.num_nodes.values()):,}; {edges}", len(graph.classes), printed[dataset.split("-")[0]]]
        )
    table(["Dataset", "Nodes; edges of each type", "Classes", "Paper"], rows)


def table4(lab: Lab) -> None:
    """Table 4: accuracy."""
    rows = []
    for dataset in names(lab, *SETS):
        for fusion in ("degree", "mean", "edges"):
            scores = paper_scores(lab.setup(dataset, model="msgcn", fusion=fusion)[1])
            here = (
                cell(lab.reports(dataset, model="msgcn", fusion=fusion, preset=p), "accuracy")
                for p in ("tuned", "paper")
            )
            rows.append([dataset, fusion, *here, f"{100 * scores['accuracy']:.2f}" if scores else "none"])
        shares = cell(lab.reports(dataset, model="msgcn", degree_shares=True), "accuracy")
        rows.append([dataset, "`--degree-shares`", shares, "", "none"])
    table(["Dataset", "Fusion", "Default", "Paper preset", "Paper"], rows)


def fig4(lab: Lab) -> None:
    """Fig. 4: t-SNE of the test nodes' embeddings."""
    with picture(lab.out / "msgcn-fig4.png", len(datasets := names(lab, *SETS))) as panels:
        for axes, dataset in zip(panels, datasets, strict=True):
            run = lab.run(dataset, model="msgcn")
            test, z = run.graph.split["test"], run.outputs()[run.graph.target][0]
            tsne(axes, z[test], run.graph.y[test], [f"class {c}" for c in run.graph.classes], dataset, lab.quick)


def _new_nodes(lab: Lab, dataset: str, changes: list[dict[str, Any]]) -> list[list[Report]]:
    """For each change of how new nodes are embedded, the seeds' scores. A seed is trained once."""
    reports: list[list[Report]] = [[] for _ in changes]
    for seed in range(lab.seeds):
        run = lab.run(dataset, model="msgcn", task="inductive", seed=seed)
        config, test = run.config, run.grown.split["test"]
        for change, scores in zip(changes, reports, strict=True):
            run.blueprint.config = replace(config, **change)
            right = run.outputs()[run.graph.target][1][test].argmax(1) == run.grown.y[test]
            scores.append({"test": {"accuracy": float(right.to(torch.float64).mean())}})
    return reports


def _compare(
    lab: Lab, name: str, title: str, xlabel: str, columns: list[str], results: dict[str, list[list[Report]]]
) -> None:
    table(
        [xlabel.capitalize(), *results],
        ([c, *(cell(r[i], "accuracy") for r in results.values())] for i, c in enumerate(columns)),
    )
    with picture(lab.out / f"{name}.png", 1) as (axes,):
        for i, (dataset, reports) in enumerate(results.items()):
            mean, spread = zip(*(percent(r, "accuracy") for r in reports), strict=True)
            x = [column + 0.15 * (i - (len(results) - 1) / 2) for column in range(len(columns))]  # side by side
            axes.errorbar(x, mean, spread, color=COLORS[i], marker=MARKERS[i], capsize=4, ms=8, ls="", label=dataset)
        axes.set(title=title, xlabel=xlabel, ylabel="test accuracy (%)", xticks=range(len(columns)))
        axes.set_xticklabels(columns)
        axes.margins(x=0.1, y=0.15)
        axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)


def fig5(lab: Lab) -> None:
    """Fig. 5: accuracy on hidden nodes. The paper reports over 80%, a little under training with them."""
    ways, results = ["uniform", "weighted", "forward"], {}
    for dataset in names(lab, "acm-1500", "aminer-1500"):
        results[dataset] = [
            *_new_nodes(lab, dataset, [{"new_nodes": way} for way in ways]),
            lab.reports(dataset, model="msgcn"),
        ]
    _compare(lab, "msgcn-fig5", "Half of the nodes arrive after training", "new nodes", [*ways, "none hidden"], results)


def fig6(lab: Lab) -> None:
    """Fig. 6: the weight w₁ of important nodes. The paper finds 1.5 best."""
    weights = [1, 1.25, 1.5, 2, 3, 5, 10]
    results = {
        d: _new_nodes(lab, d, [{"important_weight": w} for w in weights]) for d in names(lab, "acm-1500", "aminer-1500")
    }
    _compare(lab, "msgcn-fig6", "The weight of important nodes (Eq. 13)", "weight", list(map(str, weights)), results)


def fig7(lab: Lab) -> None:
    """Fig. 7: merged relations. The paper finds three subgraphs best, and one worst."""
    results = {}
    for dataset in names(lab, *SETS):
        pairs = ["+".join(r[1] for r in pair) for pair in combinations(lab.setup(dataset)[0].edge_index_dict, 2)]
        results[dataset] = [lab.reports(dataset, model="msgcn", merge=merge) for merge in ["all", *pairs, ""]]
    _compare(
        lab,
        "msgcn-fig7",
        "Relations merged into one subgraph",
        "subgraphs",
        ["ABC", "AB, C", "AC, B", "BC, A", "A, B, C"],
        results,
    )


if __name__ == "__main__":
    main(__doc__, table3, table4, fig4, fig5, fig6, fig7)
