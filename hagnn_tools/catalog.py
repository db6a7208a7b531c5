"""Finds a dataset by its name or path, fetches it if need be, and reads it."""

import hashlib
import os
import shutil
import tempfile
import tomllib
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from data import HeteroGraph, InputError, read_graph, toy_graph
from hagnn_tools.shell import Say
from hagnn_tools.tables.csv_graph import read_csv

TIMEOUT = 30  # seconds of silence after which a source is given up
CERTIFICATES = (
    "Python could not check a server's certificate. On macOS, run Install Certificates.command in Python's folder. "
    "Behind a company's proxy, set SSL_CERT_FILE to the file of its certificate."
)


@dataclass(frozen=True)
class Dataset:
    place: str  # its zip or folder in the data folder
    files: dict[str, str]  # name → SHA-256, empty where it is unknown
    sources: list[str]  # tried in order
    page: str  # for a download by hand
    terms: str
    letters: str = ""  # a letter for each node type, in the files' order
    paper: dict[str, dict[str, float]] = field(default_factory=dict)  # the published scores


_ENTRIES = tomllib.loads(Path(__file__).with_name("datasets.toml").read_text("utf-8"))
DATASETS = {name: Dataset(**entry) for name, entry in _ENTRIES.items()}


def load(
    name: str, data_dir: Path | None = None, say: Say = print, label: str = "", like: HeteroGraph | None = None
) -> HeteroGraph:
    """The dataset with this name or path. A named one that is missing is downloaded. The rest is `read_csv`'s."""
    if name.lower() == "toy":
        return toy_graph()
    data_dir, path = Path(data_dir or data_folder()), Path(name).expanduser()
    dataset = DATASETS.get(name.lower())
    if dataset:
        path = find(dataset.place, data_dir) or download(dataset, data_dir, say)
    elif not path.exists():
        path = find(name, data_dir) or path
    if not name or not path.exists():
        raise InputError(f"{name!r} is not a folder, a zip or a known dataset: toy, {', '.join(DATASETS)}")
    say(f"reading {path}")
    graph = read_graph(path, {"*__*.[ct]sv": partial(read_csv, label=label, like=like)})
    return without_scrambled_labels(graph) if "test" in graph.split and not graph.files else graph


def without_scrambled_labels(graph: HeteroGraph) -> HeteroGraph:
    """One release of HGB has random test labels. They show by ignoring the graph, as no real ones do.

    Half of the training labels are spread along the edges. If what arrives agrees clearly with the
    other half, but hardly with the test labels, the test labels are dropped.
    """
    train, test = graph.split["train"], graph.split["test"]
    if min(len(train), len(test)) < 100 or "val" in graph.split:  # too few to tell, or not HGB's split
        return graph
    A, y = graph.undirected(), graph.label_rows().numpy()
    nodes = graph.numbers(graph.target)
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
    return replace(graph, y=graph.y.index_fill(0, test, -1 if graph.one_label else 0), notes=[*graph.notes, note])


def data_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HAGNN_DATA") or cache / "hagnn/data")


def find(name: str, data_dir: Path) -> Path | None:
    """The zip or folder of this name in any letter case, also as HGB's `Name_ini`."""
    present = {path.name.lower(): path for path in data_dir.glob("*")}
    names = (name.lower().removesuffix(".zip") + end for end in (".zip", "", "_ini.zip", "_ini"))
    return next((present[name] for name in names if name in present), None)


def download(dataset: Dataset, data_dir: Path, say: Say) -> Path:
    """Fetch the dataset from the first source that works. Nothing appears until all is checked."""
    from http.client import HTTPException  # slow to import, and seldom needed
    from urllib.request import urlopen

    say(f"Terms of use: {dataset.terms}")
    target, message = data_dir / dataset.place, f"could not download {dataset.place}:\n"
    for source in dataset.sources:
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=data_dir) as scratch:
                staged = Path(scratch, dataset.place)
                for name, checksum in dataset.files.items():
                    url = source.format(file=name)
                    say(f"downloading {url}")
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
            message += f"  {source.format(file='')}: {error}\n"
    if "CERTIFICATE_VERIFY_FAILED" in message:
        message += CERTIFICATES + "\n"
    folder = data_dir if dataset.place in dataset.files else target
    raise InputError(f"{message}Fetch {', '.join(dataset.files)} by hand from {dataset.page} into {folder}")
