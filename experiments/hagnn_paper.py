"""The tables and figures of the HAGNN paper, with the default recipe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from benchmark import measure
from harness import COLORS, Lab, cell, main, percent, picture, table, tsne, validation_loss

from hagnn_tools import catalog
from hagnn_tools.fast.graphs import FusedGraph
from hagnn_tools.metapaths import sizes
from hagnn_tools.metapaths.counts import PathCounter
from hagnn_tools.metapaths.text import parse
from hagnn_tools.runs.blueprint import encoder_of
from hagnn_tools.tasks.metrics import NAMES

F1, LINKS = ("macro_f1", "micro_f1"), ("roc_auc", "mrr")


def keys(dataset: str) -> tuple[str, str]:
    return LINKS if dataset in ("lastfm", "pubmed") else F1


def paper(dataset: str, *names: str, paths: str = "") -> str:
    """The published scores for these meta-paths, by default Table XII's."""
    published = catalog.DATASETS[dataset].paper
    scores = published.get(paths or next(iter(published), ""))
    return " / ".join(f"{100 * scores[name]:.2f}" for name in names) if scores else "none"


def _sizes(lab: Lab, dataset: str, text: str) -> list[int]:
    """The edges of each meta-path's graph, and then of their fused graph."""
    graph, config = lab.setup(dataset, metapaths=text)
    paths = parse(config.metapaths, graph, catalog.DATASETS[dataset].letters * (not lab.quick))
    paths = [path for path in paths if path[0] == paths[0][0]]
    return [sizes.count_edges(PathCounter(graph), some) for some in [*([path] for path in paths), paths]]


def table1(lab: Lab) -> None:
    """Table I: the redundancy of DBLP's meta-path graphs."""
    rows = []
    for pair, printed in (("APCPA,APTPA", "5,000,495 and 7,043,572; 61.84%"), ("APCPA,APA", ""), ("APTPA,APA", "")):
        a, b, union = _sizes(lab, "dblp", pair)
        rows.append(
            [pair, f"{a:,} and {b:,}", f"{(a + b - union) / union:.2%}", f"{(a + b - union) / min(a, b):.2%}", printed]
        )
    table(["Meta-paths", "Edges", "Shared, of the union (Def. 5)", "Of the smaller", "Paper"], rows)


def table4(lab: Lab) -> None:
    """Table IV: edges in separate meta-path graphs and in the fused one."""
    cases = {"dblp": ("APA,APTPA,APCPA", "12,055,180 → 7,043,572"), "imdb": ("AMDMA,AMA", "172,478 → 138,272")}
    rows = []
    for dataset in lab.datasets(*cases):
        *apart, fused = _sizes(lab, dataset, cases[dataset][0])
        rows.append(
            [
                dataset,
                cases[dataset][0],
                f"{sum(apart):,} → {fused:,}",
                f"{1 - fused / sum(apart):.2%}",
                cases[dataset][1],
            ]
        )
    table(["Dataset", "Meta-paths", "Apart → fused", "Saved", "Paper"], rows)


def table5(lab: Lab) -> None:
    """Table V: the datasets. Edges include the test links."""
    printed = {
        "dblp": (26128, 4, 239566),
        "imdb": (21420, 4, 86642),
        "lastfm": (20612, 3, 141521),
        "pubmed": (63109, 4, 244989),
    }
    rows, form = [], "{:,} / {} / {:,}"
    for dataset in lab.datasets(*printed):
        graph, _ = lab.setup(dataset)
        edges = sum(e.shape[1] for e in [*graph.edge_index_dict.values(), graph.held_out])
        rows.append(
            [
                dataset,
                form.format(sum(graph.num_nodes.values()), len(graph.num_nodes), edges),
                form.format(*printed[dataset]),
            ]
        )
    table(["Dataset", "Nodes / types / edges", "Paper"], rows)


def table6(lab: Lab) -> None:
    """Table VI: node classification."""
    rows = ([d, cell(lab.reports(d), *F1), paper(d, *F1)] for d in lab.datasets("imdb", "dblp", "acm"))
    table(["Dataset", "Macro-F1 / micro-F1", "Paper"], rows)


def table7(lab: Lab) -> None:
    """Table VII: clustering of the test nodes."""
    printed = {"dblp": paper("dblp", "nmi", "ari"), "imdb": "16.44 / 13.05, on 3 classes: not comparable"}
    table(
        ["Dataset", "NMI / ARI", "Paper"],
        ([d, cell(lab.reports(d), "nmi", "ari"), printed[d]] for d in lab.datasets(*printed)),
    )


def table8(lab: Lab) -> None:
    """Table VIII: link prediction."""
    rows = ([d, cell(lab.reports(d), *LINKS), paper(d, *LINKS)] for d in lab.datasets("lastfm", "pubmed"))
    table(["Dataset", "ROC-AUC / MRR", "Paper"], rows)


def plain_links(lab: Lab) -> None:
    """Table VIII again, trained as HGB trains: uniform negatives."""
    plain: dict[str, Any] = {"near_negatives": 0.0}
    rows = ([d, cell(lab.reports(d, **plain), *LINKS), paper(d, *LINKS)] for d in lab.datasets("lastfm"))
    table(["Dataset", "ROC-AUC / MRR", "Paper"], rows)


def paper_preset(lab: Lab) -> None:
    """--preset paper, which follows the authors' code, as macro-F1 / micro-F1 and NMI / ARI."""
    rows = []
    for d in lab.datasets("imdb", "dblp"):
        paths, reports = lab.setup(d, preset="paper")[1].metapaths, lab.reports(d, preset="paper")
        rows.append([d, paths, cell(reports, *F1), cell(reports, "nmi", "ari"), paper(d, *F1, paths=paths)])
    table(["Dataset", "Meta-paths", "F1", "NMI / ARI", "Paper's F1 for those paths"], rows)


def _fair(lab: Lab, dataset: str, variant: str) -> dict[str, Any]:
    """Of the default's features and depth and two others, those with the lowest validation loss on seed 0."""
    depth = {"intra_layers": 1} if variant in ("wo-inter", "han") else {"inter_layers": 3}
    others: list[Any] = [{"features": "ids"} | depth, depth] if dataset == "dblp" else [depth, {"features": "target"}]
    candidates = [{"variant": variant} | change for change in [dict[str, Any](), *others]][: 1 if lab.quick else None]
    return min(candidates, key=lambda change: validation_loss(lab.report(dataset, seed=0, **change)))


def _flags(change: dict[str, Any]) -> str:
    return " ".join(f"`--{name.replace('_', '-')} {value}`" for name, value in change.items() if name != "variant")


def others(lab: Lab) -> None:
    """Table VI's GCN, GAT and HAN, made from this project's parts, beside MSGCN and HAGNN on the same splits."""
    models: dict[str, Any] = {
        "GCN": ({"model": "msgcn", "merge": "all", "fusion": "mean"}, "59.95 / 65.35", "90.54 / 91.18"),
        "GAT": ({"variant": "wo-intra"}, "56.95 / 64.24", "92.96 / 93.46"),
        "HAN": ({"variant": "han"}, "59.70 / 65.61", "93.17 / 93.64"),
        "MSGCN": ({"model": "msgcn"}, "none", "none"),
        "HAGNN": ({}, paper("imdb", *F1), paper("dblp", *F1)),
    }
    # HAN has no second phase, so it needs paths that start at the labelled type: those of its own paper.
    han_paths = {"imdb": "MDM,MAM", "dblp": "APA,APCPA,APTPA", "acm": "PAP,PSP"}
    names, rows = lab.datasets(*han_paths), []
    for name, (settings, *printed) in models.items():
        own = [{"metapaths": han_paths[d], "intra_layers": 1} if name == "HAN" else {} for d in names]
        rows.append(
            [name, *(cell(lab.reports(d, **settings, **x), *F1) for d, x in zip(names, own, strict=True)), *printed]
        )
    table(["Model", *names, "Table VI, IMDB", "Table VI, DBLP"], rows)


def table9(lab: Lab) -> None:
    """Table IX: the ablations, as macro-F1 / micro-F1."""
    printed = {
        "full": ("95.06 / 95.40", "65.57 / 68.62"),
        "wo-inter": ("93.85 / 93.27", "57.03 / 63.46"),
        "wo-intra": ("93.11 / 93.61", "57.34 / 62.62"),
        "wo-sw": ("94.52 / 94.62", "65.08 / 67.90"),
        "wo-fused": ("94.22 / 94.59", "60.91 / 63.21"),
        "wo-combine": ("94.77 / 95.15", "65.31 / 68.11"),
        "combine-add": ("95.00 / 95.25", "65.32 / 68.21"),
        "reverse": ("94.04 / 94.37", "58.88 / 63.32"),
        "wo-alpha": ("none", "none"),
    }
    names = ("dblp", "imdb")
    for d in lab.datasets(*names):
        chosen = {variant: {} if variant == "full" else _fair(lab, d, variant) for variant in printed}
        rows = ([v, cell(lab.reports(d, **x), *F1), _flags(x), printed[v][names.index(d)]] for v, x in chosen.items())
        table(["Variant", d, "With", "Paper"], rows)


def table11(lab: Lab) -> None:
    """Table XI: parameters, peak memory and epoch time. The paper's are for its sizes, on a V100."""
    printed = {
        "dblp": {"full": "2.012M, 4,209 MB, 0.161 s", "wo-fused": "3.118M, 5,306 MB, 0.342 s"},
        "imdb": {"full": "3.313M, 2,822 MB, 0.146 s", "wo-fused": "4.419M, 4,128 MB, 0.270 s"},
    }
    rows = []
    for dataset in lab.datasets(*printed):
        for variant, figures in printed[dataset].items():
            settings = asdict(lab.setup(dataset, variant=variant, epochs=6)[1])
            m = lab.kept(("cost", settings), partial(measure, settings))
            rows.append(
                [dataset, variant, f"{m['parameters'] / 1e6:.3f}M, {m['peak_mb']:,.0f} MB, {m['epoch']:.3f} s", figures]
            )
    table(["Dataset", "Variant", "Here", "Paper"], rows)


def table13(lab: Lab) -> None:
    """Table XIII: other sets of meta-paths, as macro-F1 / micro-F1."""
    rows = (
        [d, paths, cell(lab.reports(d, metapaths=paths), *F1), paper(d, *F1, paths=paths)]
        for d in lab.datasets("dblp", "imdb")
        for paths in catalog.DATASETS[d].paper
    )
    table(["Dataset", "Meta-paths", "Here", "Paper"], rows)


def auto(lab: Lab) -> None:
    """Beyond the paper: --metapaths auto against the presets' lists, as micro-F1."""
    rows = []
    for dataset in lab.datasets("imdb", "dblp", "acm"):
        graph, _ = lab.setup(dataset)
        listed, chosen = lab.reports(dataset), lab.reports(dataset, metapaths="auto")
        paths = parse(chosen[0]["metapaths"], graph)
        initials = ",".join("".join(t[0][0].upper() for t in path) for path in paths)
        rows.append([dataset, cell(listed, "micro_f1"), cell(chosen, "micro_f1"), initials])
    table(["Dataset", "Preset's list", "auto", "Seed 0's choice"], rows)


def _phases(lab: Lab) -> tuple[Any, Any, list[str]]:
    run = lab.run("dblp")
    test = run.graph.split["test"]
    return run.outputs()[run.graph.target][0][test], run.graph.y[test], run.graph.classes


def fig5(lab: Lab) -> None:
    """Fig. 5: t-SNE of the embeddings of DBLP's test authors."""
    with picture(lab.out / "hagnn-fig5.png", 1) as (axes,):
        tsne(axes, *_phases(lab), "HAGNN's embeddings of DBLP's test authors", lab.quick)


def fig6(lab: Lab) -> None:
    """Fig. 6: t-SNE of each phase's half of those embeddings."""
    with picture(lab.out / "hagnn-fig6.png", 3) as (left, middle, right):
        z, y, classes = _phases(lab)
        intra, inter = z.chunk(2, 1)
        tsne(left, intra, y, classes, "Intra-type phase", lab.quick)
        tsne(middle, inter, y, classes, "Inter-type phase", lab.quick)
        both = torch.cat([intra[::2], inter[::2]])
        tsne(
            right,
            both,
            np.arange(len(both)) >= len(both) / 2,
            ["intra-type", "inter-type"],
            "Both in one space",
            lab.quick,
        )


def fig8(lab: Lab) -> None:
    """Fig. 8: the effect of β. The paper finds it slight."""
    betas, names = (0.1, 0.3, 0.8), lab.datasets("dblp", "imdb")
    reports = {d: [lab.reports(d, beta=beta) for beta in betas] for d in names}
    table(["β", *names], ([beta, *(cell(reports[d][i], *keys(d)) for d in names)] for i, beta in enumerate(betas)))
    with picture(lab.out / "hagnn-fig8.png", len(names)) as panels:
        for axes, d in zip(panels, names, strict=True):
            for key, color, marker in zip(keys(d), COLORS, "os", strict=False):
                mean, spread = zip(*(percent(r, key) for r in reports[d]), strict=True)
                axes.errorbar(betas, mean, spread, color=color, marker=marker, capsize=4, label=NAMES[key])
            axes.set(title=f"{d}, {lab.seeds} seeds", xlabel="β", ylabel="test score (%)", xticks=betas)
            axes.margins(y=0.5)
            axes.legend(frameon=False)


@torch.no_grad()
def _layer_statistics(run: Any) -> Iterator[list[str]]:
    model: Any = encoder_of(run.model)
    inputs, phases = model.layer_inputs(), dict(model.intra.items()) | {"inter-type": model.inter}
    for name, layers in phases.items():
        for depth in sorted({0, len(layers) - 1}):
            h, graph = inputs[layer := layers[depth]]
            added = f"{(layer(h, graph) - h).norm() / h.norm():.2f}" if name != "inter-type" or depth else ""
            nodes = np.random.default_rng(0).permutation(len(h))[:300]
            graph = graph.part(nodes) if isinstance(graph, FusedGraph) else graph
            rows = [row for row in (graph.v == v for v in nodes) if row.sum() > 1]
            # exp(entropy) / degree is 1 for equal weights, and 1 / degree when one neighbour has all.
            flat = {
                key: f"{np.mean([torch.special.entr(w[row]).sum(0).exp().mean() / row.sum() for row in rows]):.2f}"
                for key, w in layer.weights(layer.W(h), graph).items()
            }
            saturated = f"{np.mean([graph.delta_tilde[row].max() > 0.9 for row in rows]):.0%}" if "eta" in flat else ""
            yield [name, str(depth + 1), saturated, flat["alpha"], flat.get("eta", ""), added]


def toy(lab: Lab) -> None:
    """Accuracy on the toy graph, which is built so that every part matters."""
    variants = ["full", "wo-intra", "wo-inter", "wo-sw", "wo-alpha"]
    table(variants, [[cell(lab.reports("toy", variant=variant), "accuracy") for variant in variants]])


def weights(lab: Lab) -> None:
    """Beyond the paper: what the first and last trained layer of each phase do, on 300 nodes."""
    header = ["Dataset", "Phase", "Layer", "Eq. 6 saturates", "Flatness of α", "Flatness of η", "‖added‖ / ‖h‖"]
    table(header, ([d, *row] for d in lab.datasets("imdb", "dblp", "acm") for row in _layer_statistics(lab.run(d))))


if __name__ == "__main__":
    main(
        __doc__,
        table1,
        table4,
        table5,
        table6,
        table7,
        table8,
        plain_links,
        paper_preset,
        others,
        table9,
        table11,
        table13,
        fig5,
        fig6,
        fig8,
        auto,
        weights,
        toy,
    )
