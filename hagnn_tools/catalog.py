"""The named datasets: where they come from, their terms, and the papers' scores on them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graph_ops as ops
from data import HeteroGraph, InputError, read_graph, toy_graph
from hagnn_tools.csv_graph import read_csv
from hagnn_tools.matrices import undirected
from hagnn_tools.settings import Config

TIMEOUT = 30  # seconds of silence after which a source is given up
DRIVE = "https://drive.usercontent.google.com/download?id={}&confirm=t"
GITHUB = "https://raw.githubusercontent.com/"
MIRROR = GITHUB + "Gcjh/HP-HGCL/e477d14d5162e890e0a6901baac36e0ed4cafda6/data/{file}"
PSHGCN = GITHUB + "ivam-he/PSHGCN/f87406ce56ba3780d19aa540d3d1081ff085cca5/hgb-lp/data/LastFM/{file}"
MUSDAC = GITHUB + "PKUterran/MuSDAC/e42845e18630958590d967b308f84dc5f551015e/data/{file}"
HGB_NODES = "https://drive.google.com/drive/folders/10-pf2ADCjq_kpJKFHHLHxr_czNNCJ3aX"
HGB_LINKS = "https://drive.google.com/drive/folders/1RNOPAQ_jrHlNWMhfNT4wqclnW_O1PqYL"
MUSDAC_PAGE = "https://github.com/PKUterran/MuSDAC"
HGB_TERMS = "From HGB (Lv et al., KDD 2021). No licence is stated: ask its makers before any use but research."
MUSDAC_TERMS = (
    "From MuSDAC (Yang et al., IJCAI 2020). No licence is stated: ask its makers before any use but research."
)


@dataclass(frozen=True)
class Dataset:
    place: str  # its zip or folder in the data folder
    files: dict[str, str]  # name → SHA-256, empty where it is unknown
    sources: tuple[str, ...]  # tried in order
    page: str  # for a download by hand
    terms: str
    letters: str = ""  # the paper's letter for each node type, in the files' order
    paper: dict[str, dict[str, float]] = field(default_factory=dict)  # the published scores, by model


def _sums(text: str) -> dict[str, str]:
    return {name: checksum.strip("?") for checksum, name in map(str.split, text.strip().splitlines())}


DATASETS = {
    "imdb": Dataset(
        "IMDB.zip", _sums("dc98438c28f738ab1e7ba07aaeca4fc2e035d837b7bb3955fdd4f61f14dd81e1 IMDB.zip"),
        (DRIVE.format("18qXmmwKJBrEJxVQaYwKTL3Ny3fPqJeJ2"), MIRROR), HGB_NODES, HGB_TERMS, "M D A K",
        {"hagnn": {"macro_f1": 0.6557, "micro_f1": 0.6862}},
    ),
    "dblp": Dataset(
        "DBLP.zip", _sums("0d3ea4a74399f9cd3e83af206e8e0b67e1844fe2c8463b424189884dd58ad7c8 DBLP.zip"),
        (DRIVE.format("1fLLoy559V7jJaQ_9mQEsC06VKd6Qd3SC"), MIRROR), HGB_NODES,
        "From HGB (Lv et al., KDD 2021), labelled by Jing Gao and Yizhou Sun. "
        "Academic and educational use only, and no redistribution.", "A P T C",
        {"hagnn": {"macro_f1": 0.9506, "micro_f1": 0.9540, "nmi": 0.8351, "ari": 0.8851}},
    ),
    "acm": Dataset(
        "ACM.zip", _sums("787766fef7526310321b8ac94eb220209c0876a536f6603640d812220ca62134 ACM.zip"),
        (DRIVE.format("1xbJ4QE9pcDJOcALv7dYhHDCPITX2Iddz"), MIRROR), HGB_NODES, HGB_TERMS, "P A S T",
    ),
    "freebase": Dataset(
        "Freebase.zip", _sums("? Freebase.zip"),
        (DRIVE.format("1vw-uqbroJZfFsWpriC1CWbtHCJMGdWJ7"),), HGB_NODES, HGB_TERMS, "B F M S P L O BU",
        {"hagnn": {"macro_f1": 0.4957, "micro_f1": 0.6631}},
    ),
    "lastfm": Dataset(
        "LastFM", _sums("""
        e33de4b55db2a3fec85e48a1cec1ce94fccec3039cc973d55a2e8b7b7858f48e LastFM_ini_0_label.txt
        139eca58e603384fa36bdc2a26fdcf2bb16d603b699c2266352516d1aae3e916 info.dat
        1f9de21a1cb7d9f2a4ef281bca06148fd1f04fe9d54e3702fb31c6db2963f0a6 link.dat
        3258374c070b65072de06219ae89233d6830d3b3547c6ea9b45975a2051e066b link.dat.test
        8121a005181538ce9cda4668b6e1ff93ea30249fd1a64c4f655a88c94abef601 node.dat
        """),
        (PSHGCN,), HGB_LINKS, "From HetRec 2011 (Cantador et al.) through HGB. Non-commercial use only.", "U A T",
        {"hagnn": {"roc_auc": 0.6733, "mrr": 0.8684}},
    ),
    "pubmed": Dataset(
        "PubMed.zip", _sums("? PubMed.zip"),
        (DRIVE.format("1hJHKN5SW8Fv61GRF3Adr6MPOpNA5j0YI"),), HGB_LINKS,
        "Made for HNE (Yang et al.). " + HGB_TERMS, "G D C S",
        {"hagnn": {"roc_auc": 0.8400, "mrr": 0.9463}},
    ),
    "acm-1500": Dataset(
        "acm-1500", _sums("""
        3510298de89e9a8e0096d5c937de4d860d82c8316c1783f18c0efafe74176eba acm_4_1500_a.content
        e96dd91ff7d121a1f646e924a4cbf7d1f2f78c4a363b2ea7de5fd57ea9fed3b0 acm_4_1500_a_meta_1.cites
        8b0d0e1f1709b784aebf5e148cec3dcf82ca1c96a1125ea6e1ddcc81c0143eaa acm_4_1500_a_meta_2.cites
        b5bbf252868556c21acd07686e26c36152e7251cb329acdd262b5cdb9fb019c4 acm_4_1500_a_meta_3.cites
        """),
        (MUSDAC,), MUSDAC_PAGE, MUSDAC_TERMS,
        paper={"msgcn-degree": {"accuracy": 0.8594}, "msgcn-mean": {"accuracy": 0.8695}},
    ),
    "dblp-1500": Dataset(
        "dblp-1500", _sums("""
        884ec01e78d43553214af277cf31f1aa97d2b75b57c05e01899ae6c208477ae3 dblp_4_1500_a.content
        99ea5de681bce5061e2ed872d9358c08ec0f4ed609feec550ae08efcbf9ed00a dblp_4_1500_a_meta_1.cites
        40d9f4990654c7c0f3640864a04e0bc4971d365f64cef7020ee8ef3408049296 dblp_4_1500_a_meta_2.cites
        955f45b442056329b9558111b22c6fa429d5b4ae402d8043ed681e7a598ee833 dblp_4_1500_a_meta_3.cites
        """),
        (MUSDAC,), MUSDAC_PAGE, MUSDAC_TERMS + " DBLP's data is for academic and educational use only.",
        paper={"msgcn-degree": {"accuracy": 0.9096}, "msgcn-mean": {"accuracy": 0.8203}},
    ),
    "aminer-1500": Dataset(
        "aminer-1500", _sums("""
        ? am_4_1500_a.content
        f7f8d0c0de2cc0668b622f26f66b81328889f1f1eab26272a4890a068f1be5e2 am_4_1500_a_meta_1.cites
        c850fc0719a1edc73ab8fc14bf677f7799d9d01b3553f74c5d48b2ef0b3c626d am_4_1500_a_meta_2.cites
        1bcd20d16b86f002fc6dfbfe32c68de3432c34c42039f8f70f81b9e066db5a21 am_4_1500_a_meta_3.cites
        """),
        (MUSDAC,), MUSDAC_PAGE, MUSDAC_TERMS,
        paper={"msgcn-degree": {"accuracy": 0.9277}, "msgcn-mean": {"accuracy": 0.9327}},
    ),
}  # fmt: skip


def paper_scores(config: Config) -> dict[str, float]:
    """What the paper reports for this model and dataset, if it does."""
    dataset = DATASETS.get(config.dataset.lower())
    whole = config.variant == "full" or (config.preset, config.variant) == ("paper", "wo-combine")
    if not dataset or config.task == "inductive" or not whole or config.merge:
        return {}
    return dataset.paper.get(f"msgcn-{config.fusion}" if config.model == "msgcn" else config.model, {})


def load(name: str, data_dir: Path | None = None, say: Callable[[str], None] = print, **csv: Any) -> HeteroGraph:
    """The dataset with this name or path. A named one that is missing is downloaded. `csv` goes to `read_csv`."""
    if name.lower() == "toy":
        return toy_graph()
    data_dir, path = data_dir or data_folder(), Path(name).expanduser()
    if dataset := DATASETS.get(name.lower()):
        path = find(dataset.place, data_dir) or download(dataset, data_dir, say)
    elif not name or not (path := path if path.exists() else find(name, data_dir) or path).exists():
        raise InputError(f"{name!r} is not a folder, a zip or a known dataset: toy, {', '.join(DATASETS)}")
    say(f"reading {path}")
    graph = read_graph(path, {"*__*.[ct]sv": partial(read_csv, **csv)})
    return without_scrambled_labels(graph) if "test" in graph.split and not graph.files else graph


def without_scrambled_labels(graph: HeteroGraph) -> HeteroGraph:
    """One release of HGB has random test labels. They show by ignoring the graph, as no real ones do.

    Half of the training labels are spread along the edges. If what arrives agrees clearly with the
    other half, but hardly with the test labels, the test labels are dropped.
    """
    train, test, nodes = graph.split["train"], graph.split["test"], ops.number_nodes(graph.num_nodes)[graph.target]
    if min(len(train), len(test)) < 100 or "val" in graph.split:  # too few to tell, or not HGB's split
        return graph
    A, y = undirected(graph), graph.label_rows(torch.arange(len(nodes))).numpy()
    spread, arrived = np.zeros((A.shape[0], y.shape[1])), np.zeros(y.shape)
    spread[nodes[train[::2]]] = y[train[::2]] - y[train[::2]].mean(0)
    for _ in range(4):
        spread = A @ spread / A.sum(1).clip(min=1)[:, None]
        arrived += spread[nodes]
    arrived /= np.linalg.norm(arrived, axis=1, keepdims=True).clip(min=1e-30)
    real, given = ((arrived[part] * (y[part] - y[part].mean(0))).sum(1) for part in (train[1::2], test))
    if real.mean() <= 5 * real.std() / len(real) ** 0.5 or given.mean() > real.mean() / 4:
        return graph
    note = "label.dat.test looks scrambled, as in one of HGB's releases, so it is not scored. Fetch the current one"
    return replace(graph, y=graph.y.index_fill(0, test, -1 if graph.y.dim() == 1 else 0), notes=[*graph.notes, note])


def data_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HAGNN_DATA") or cache / "hagnn" / "data")


def find(name: str, data_dir: Path) -> Path | None:
    """The zip or folder of this name in any letter case, also as HGB's `Name_ini`."""
    present = {path.name.lower(): path for path in data_dir.glob("*")}
    names = (name.lower().removesuffix(".zip") + end for end in (".zip", "", "_ini.zip", "_ini"))
    return next((present[name] for name in names if name in present), None)


def download(dataset: Dataset, data_dir: Path, say: Callable[[str], None]) -> Path:
    """Fetch the dataset from the first source that works. Nothing appears until all is checked."""
    from http.client import HTTPException  # slow to import, and seldom needed
    from urllib.request import urlopen

    say(f"Terms of use: {dataset.terms}")
    target, failures = data_dir / dataset.place, []
    for source in dataset.sources:
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=data_dir) as scratch:
                staged = Path(scratch, dataset.place)
                for name, checksum in dataset.files.items():
                    say(f"downloading {(url := source.format(file=name))}")
                    path = staged if name == dataset.place else staged / name
                    path.parent.mkdir(exist_ok=True)
                    with urlopen(url, timeout=TIMEOUT) as response, path.open("wb") as file:  # it verifies TLS
                        shutil.copyfileobj(response, file)
                    if checksum and hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
                        raise InputError(f"{name} has the wrong checksum")
                if not all(dataset.files.values()):
                    read_graph(staged)
                return staged.replace(target)
        except (OSError, HTTPException, InputError) as error:
            failures.append(f"  {source.format(file='')}: {error}")
    folder = data_dir if dataset.place in dataset.files else target
    advice = f"Fetch {', '.join(dataset.files)} by hand from {dataset.page} into {folder}"
    raise InputError("\n".join([f"could not download {dataset.place}:", *failures, advice]))
