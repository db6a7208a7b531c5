"""The tables and figures of the HAGNN paper, with the tuned presets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from benchmark import measure
from harness import COLORS, Lab, cell, main, percent, picture, table, tsne

from hagnn_tools import catalog, metapaths
from hagnn_tools.explain import edges_into
from hagnn_tools.matrices import PathCounter
from hagnn_tools.metrics import NAMES

F1, LINKS = ("macro_f1", "micro_f1"), ("roc_auc", "mrr")


def keys(dataset: str) -> tuple[str, str]:
    return LINKS if dataset in ("lastfm", "pubmed") else F1


def paper(dataset: str, *names: str) -> str:
    scores = catalog.DATASETS[dataset].paper.get("hagnn", {})
    return " / ".join(f"{100 * scores[name]:.2f}" for name in names) if scores else "none"


def _sizes(lab: Lab, dataset: str, text: str) -> list[int]:
    """The edges of each meta-path's graph, and then of their fused graph."""
    graph, config = lab.setup(dataset, metapaths=text)
    paths = metapaths.parse(config.metapaths, graph, catalog.DATASETS[dataset].letters * (not lab.quick))
    paths = [path for path in paths if path[0] == paths[0][0]]
    counter = PathCounter(graph.edge_index_dict, graph.num_nodes)
    return [counter(some).result().nnz for some in [*([path] for path in paths), paths]]


def table1(lab: Lab) -> None:
    """Table I: the redundancy of DBLP's meta-path graphs."""
    rows = []
    for pair, printed in (("APTPA,APCPA", "5,000,495 and 7,043,572; 61.84%"), ("APTPA,APA", ""), ("APCPA,APA", "")):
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
    """From the printed model to --preset paper, which follows the authors' code, step by step."""
    steps: dict[str, dict[str, Any]] = {"Without Eq. 12, and with an even δ̃ (--preset paper)": {}}
    printed: dict[str, Any] = dict(variant="full", delta="softmax", beta=0.3)
    steps = {"The code's meta-paths": printed | {"unit_logits": False}, "Logits of length 1": printed} | steps
    for d in lab.datasets("imdb", "dblp"):
        # PTP's 20 million edges triple the time, so only the last step has them.
        lean = {"metapaths": "APTPA,APCPA,PAP"} if d == "dblp" else {}
        reports = {
            name: lab.reports(d, preset="paper", **(step and step | lean)) for name, step in reversed(steps.items())
        }
        table(["Step", d], ([name, cell(reports[name], *F1)] for name in steps))


def intra_on_links(lab: Lab) -> None:
    """The link sets with and without the intra-type phase. PubMed's preset has none, so it gets Table XII's."""
    phase: Any = {"lastfm": {}, "pubmed": dict(metapaths="GSDG,GCG,CGDC,CSDC", intra_layers=1, message_size=0.1)}
    without: Any = {"lastfm": {"variant": "wo-intra"}, "pubmed": {}}
    rows = ([d, *(cell(lab.reports(d, **x[d]), *LINKS) for x in (phase, without))] for d in lab.datasets(*phase))
    table(["Dataset", "With", "Without"], rows)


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
    }
    names = ("dblp", "imdb")
    for d in lab.datasets(*names):
        table(
            ["Variant", d, "Paper"],
            ([v, cell(lab.reports(d, variant=v), *keys(d)), row[names.index(d)]] for v, row in printed.items()),
        )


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
    printed = {
        "dblp": {"APTPA,APA,PAP,PTP": "95.06 / 95.40", "APTPA": "93.53 / 94.02", "PAP,PTP,APA": "94.43 / 94.80",
                 "APTPA,APCPA": "none"},
        "imdb": {"AMDMA,AMA,KMAMK,KMK": "65.57 / 68.62", "AMDMA,KMAMK": "64.08 / 67.21", "AMA,KMK": "64.59 / 67.73",
                 "MDM,MAM,MKM,AMA,KMK": "none"},
    }  # fmt: skip
    rows = (
        [d, p, cell(lab.reports(d, metapaths=p), *F1), scores]
        for d in lab.datasets(*printed)
        for p, scores in printed[d].items()
    )
    table(["Dataset", "Meta-paths", "Here", "Paper"], rows)


def auto(lab: Lab) -> None:
    """Beyond the paper: --metapaths auto against the presets' lists, as micro-F1."""
    rows = []
    for dataset in lab.datasets("imdb", "dblp", "acm"):
        graph, _ = lab.setup(dataset)
        listed, chosen = lab.reports(dataset), lab.reports(dataset, metapaths="auto")
        paths = metapaths.parse(chosen[0]["metapaths"], graph)
        initials = ",".join("".join(t[0].upper() for t in path) for path in paths)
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
    betas, names = (0.1, 0.3, 0.5, 0.8), lab.datasets("dblp", "imdb")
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
    model, rng = getattr(run.model, "encoder", run.model).eval(), np.random.default_rng(0)
    phases = {t: (layers, len(model.nodes[t])) for t, layers in model.intra.items()}
    for name, (layers, n) in (phases | {"inter-type": (model.inter, sum(model.num_nodes.values()))}).items():
        for depth in sorted({0, len(layers) - 1}):
            calls: list[Any] = []
            with layers[depth].register_forward_hook(
                lambda _, inputs, out, calls=calls: calls.append((inputs[0], out))
            ):
                w = edges_into(model, layers[depth], rng.permutation(n)[:300].tolist())
            (h, out), rows = calls[0], [w["v"] == v for v in w["v"].unique()]
            rows = [row for row in rows if row.sum() > 1]
            # exp(entropy) / degree is 1 for equal weights, and 1 / degree when one neighbour has all.
            flat = {
                k: np.mean([torch.special.entr(w[k][r]).sum(0).exp().mean() / r.sum() for r in rows])
                for k in w
                if k in ("alpha", "eta")
            }
            saturated = (
                f"{np.mean([w['delta'][r].double().softmax(0).max() > 0.9 for r in rows]):.0%}" if "eta" in w else ""
            )
            added = f"{(out - h).norm() / h.norm():.2f}" if "eta" in w or depth else ""
            yield [
                name,
                str(depth + 1),
                saturated,
                f"{flat['alpha']:.2f}",
                f"{flat['eta']:.2f}" if "eta" in w else "",
                added,
            ]


def weights(lab: Lab) -> None:
    """Beyond the paper: what the first and last trained layer of each phase do, on 300 nodes."""
    header = ["Dataset", "Phase", "Layer", "Eq. 6 saturates", "Flatness of α", "Flatness of η", "‖added‖ / ‖h‖"]
    table(header, ([d, *row] for d in lab.datasets("imdb", "dblp", "lastfm") for row in _layer_statistics(lab.run(d))))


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
        intra_on_links,
        table9,
        table11,
        table13,
        fig5,
        fig6,
        fig8,
        auto,
        weights,
    )
