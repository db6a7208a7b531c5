"""The recipes for each model and task, and what the papers give for their datasets."""

from dataclasses import asdict
from typing import Any

import msgcn
from data import HeteroGraph, InputError
from hagnn_tools.settings import BeyondHagnn, BeyondMsgcn, Config, ForHagnn, ForMsgcn, names_in

# A run takes, top down, every row whose words all describe it; flags come last. With none, it is HAGNN's recipe for
# classes, which is `Config`'s defaults. docs/results.md says how the recipes were chosen.
PRESETS: dict[str, dict[str, Any]] = {
    "msgcn": dict(lr=0.02, average=0.95, epochs=500, patience=100, stop_on="score"),
    "link": dict(negatives="all", stop_on="recall", dropout=0.2, own_dropout=0.0, average=0.8,
                 penalty=0.3, patience=50),
    "msgcn link": dict(drop_input=False, lr=0.01),

    # HAGNN's Table XII, and §V-A3. ACM has no row there. On DBLP, the paper's T is the conference, C.
    "imdb": dict(metapaths="AMDMA,AMA,KMAMK,KMK", inter_layers=5, allow_empty=True),  # as HGB scores
    "dblp": dict(metapaths="APCPA,APA,PAP,PCP"),
    "acm": dict(metapaths="PAP,PPP"),
    "freebase": dict(metapaths="MBOM,MBOBUM"),
    # HGB scores links against non-links that end two steps from the head, so training meets such ones too.
    "lastfm": dict(metapaths="UAU,AUA,TAT", negatives="one", near_negatives=0.5, prior=False, stop_on="score",
                   patience=20),
    "hagnn pubmed": dict(metapaths="none", features="ids", inter_layers=3, type_bias=0.1, slope=0.01, dropout=0.5,
                         attention_dropout=0.5, negatives="one", prior=False, stop_on="score", average=0.9,
                         penalty=0.0, weight_decay=1e-4, patience=30),
    "acm-1500|dblp-1500|aminer-1500": dict(new_nodes="weighted"),

    # The authors' code. HAGNN's output layer counts as one more inter-type layer, and takes the place of Eq. 12.
    "hagnn paper": dict(head_dim=64, inter_layers=3, delta="even", beta=0.5, attention_dropout=0.5, own_dropout=0.0,
                        dropout=0.5, variant="wo-combine", unit_logits=True, positive_weight=1.0, label_smoothing=0.0,
                        scale="none", prior=False, lr=5e-4, penalty=0.0, weight_decay=1e-4, average=0.0,
                        epochs=500, patience=30),
    "hagnn paper link": dict(features="ids", slope=0.01, beta=0.2, variant="full", unit_logits=False, type_bias=0.0,
                             negatives="one", near_negatives=0.0, stop_on="loss"),
    "hagnn paper dblp": dict(metapaths="APTPA,APCPA,PAP,PCP", features="target"),
    "hagnn paper imdb": dict(metapaths="AMDMA,KMAMK", inter_layers=6, slope=0.1, lr=1e-3, weight_decay=2e-4,
                             stop_on="score"),
    "hagnn paper lastfm": dict(metapaths="UAU,UATAU,AUA,TAT", heads=2, inter_layers=4, weight_decay=2e-4),
    "msgcn paper": dict(hidden=16, dropout=0.5, drop_input=False, content="random", new_nodes="weighted",
                        scale="none", row_sum=1.0, prior=False, lr=5e-3, penalty=0.0, weight_decay=5e-4, average=0.0,
                        epochs=1000, patience=1000, stop_on="loss"),
}  # fmt: skip

# The nodes of each type, and the edges. So a graph from Python or from a path gets the rows of its name.
BENCHMARKS = {
    "imdb": "[4932, 2393, 6124, 7971] 86642",
    "dblp": "[4057, 14328, 7723, 20] 239566",
    "acm": "[3025, 5959, 56, 1902] 547872",
    "freebase": "[40402, 19427, 82351, 1025, 17641, 9368, 2731, 7153] 1057688",
    "lastfm": "[1892, 17632, 1088] 122954",
    "pubmed": "[13561, 20163, 26522, 2863] 236458",
    "acm-1500": "[1500] 38399",
    "dblp-1500": "[1496] 1653680",
    "aminer-1500": "[1500] 94188",
    "none": "",
}


def configure(graph: HeteroGraph, **given: Any) -> Config:
    """The full settings of a run on this graph, from those that the user gave."""
    asked = Config.of(given)
    task, benchmark = asked.task, asked.benchmark
    if task == "auto":
        task = "link" if asked.link or (graph.link and not graph.target) else "classify"
    if benchmark == "auto":
        sizes = f"{list(graph.num_nodes.values())} {graph.num_edges}"
        fits = (name for name in BENCHMARKS if name == asked.dataset.lower() or BENCHMARKS[name] == sizes)
        benchmark = next(fits, "none")
    if benchmark not in BENCHMARKS:
        raise InputError(f"`benchmark` must be one of {', '.join(BENCHMARKS)}")

    values = asdict(msgcn.Settings()) if asked.model == "msgcn" else {}
    for words, row in PRESETS.items():
        if all({asked.model, asked.preset, task, benchmark} & set(word.split("|")) for word in words.split()):
            values |= row
    changed = {name for name in given if given[name] != getattr(Config(**values), name)}
    if "weight_decay" in given:
        values["penalty"] = 0.0
    if asked.near_negatives:
        values["negatives"] = "one"
    config = Config.of(values | given | {"task": task, "benchmark": benchmark})
    refuse_idle_settings(changed, config, graph)
    return config


def refuse_idle_settings(changed: set[str], config: Config, graph: HeteroGraph) -> None:
    """A change that this run would not read is a mistake."""
    hagnn_reads, msgcn_reads = names_in(ForHagnn, BeyondHagnn), names_in(ForMsgcn, BeyondMsgcn)
    links = config.task == "link"
    several = graph.label_rows(graph.split.get("train", slice(None))).sum(1).gt(1).any()
    needs = [
        (" ".join(hagnn_reads - msgcn_reads), config.model == "hagnn", '`model="hagnn"`'),
        (" ".join(msgcn_reads - hagnn_reads), config.model == "msgcn", '`model="msgcn"`'),
        ("link negatives", links, '`task="link"`'),
        ("stop_on", links or config.stop_on != "recall", '`task="link"` for recall'),
        ("near_negatives", links and config.negatives == "one", '`task="link"` and `negatives="one"`'),
        ("label", graph.files and not links, "a column to classify in CSV files"),
        ("unit_logits output_bias", not links, "classes to predict"),
        ("positive_weight allow_empty", several and not links, "nodes with several labels"),
        ("prior", several or links, "links, or nodes with several labels"),
        ("label_smoothing", not (several or links), "nodes with one label"),
        ("scale row_sum", graph.x_dict and config.features != "ids", "features"),
        ("beta delta", config.variant not in ("wo-intra", "wo-sw"), "a variant with structural weights"),
        ("degree_shares", config.fusion == "degree", '`fusion="degree"`'),
        ("own_share", config.degree_shares, "`degree_shares`"),
    ]
    for names, met, need in needs:
        idle = changed.intersection(names.split())
        if idle and not met:
            raise InputError(f"`{min(idle)}` needs {need}, and would change nothing here")
