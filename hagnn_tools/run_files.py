"""A run's folder, which is written whole or not at all, and the format of model.pt."""

import io
import json
import os
import re
import shutil
import signal
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import scipy.sparse as sp
import torch
from torch import Tensor

import graph_ops as ops
from data import HeteroGraph, InputError
from hagnn_tools.shell import out_of_memory

FORMAT = 2  # of model.pt
OUTPUT_FILES = ("model.pt", "predictions.csv", "embeddings.npz", "results.json")
PARTIAL, WHOLE = ".partial", ".whole"  # the new files' folder, while they are written and once all are
Writers = Mapping[str, Callable[[IO[bytes]], Any]]  # for each file's name, what writes it

# ---------------------------------------------------------------- The folder


@contextmanager
def claim(folder: Path, names: Sequence[str], overwrite: bool) -> Iterator[None]:
    """Make sure now that these files can be written later, and keep other processes out until then."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if sys.platform != "win32":
                import fcntl

                stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:  # any other error is from a file system without locks
                    if isinstance(error, BlockingIOError):
                        raise
            _move_in(folder)  # a process may have been killed in the middle of this
            shutil.rmtree(folder / PARTIAL, ignore_errors=True)
            (folder / PARTIAL).mkdir()
        except BlockingIOError:
            raise InputError(f"another process is writing to {folder}; choose another --out") from None
        except OSError as error:
            raise InputError(f"--out {folder} cannot be written: {error.strerror}") from None
        stack.callback(shutil.rmtree, folder / PARTIAL, ignore_errors=True)
        for name in names:
            if (folder / name).is_dir():
                raise InputError(f"--out {folder} cannot be used: {name} in it is a folder")
            if (folder / name).exists() and not overwrite:
                raise InputError(f"{folder} already holds {name}; choose another --out, or add --overwrite")
        if "predictions.csv" in names and any(folder.glob("*__*__*.csv")):
            raise InputError(f"--out {folder} holds a dataset, whose reader would take predictions.csv for a type")
        yield


def write(folder: Path, writers: Writers) -> None:
    """Write these files into a claimed folder. One rename decides whether the old ones or the new ones count."""
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread gets signals
            before = signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, before))
            stack.callback(signal.signal, signal.SIGINT, before)  # the first Ctrl-C lets the saving finish
        try:
            for name, writer in writers.items():
                with (folder / PARTIAL / name).open("wb") as file:
                    writer(file)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"{folder} cannot be written, and is as it was: {error.strerror or error}") from None
        (folder / PARTIAL).rename(folder / WHOLE)
        _move_in(folder)


def _move_in(folder: Path) -> None:
    if (folder / WHOLE / "model.pt").exists():  # no file of an old model may stand beside the new one
        for name in OUTPUT_FILES[1:]:
            (folder / name).unlink(missing_ok=True)
    for name in OUTPUT_FILES:
        with suppress(FileNotFoundError):
            (folder / WHOLE / name).replace(folder / name)
    shutil.rmtree(folder / WHOLE, ignore_errors=True)


# ---------------------------------------------------------------- model.pt


def _pack(graph: HeteroGraph) -> dict[str, Any]:
    """The graph as tensors and text alone, which `torch.load(weights_only=True)` reads."""
    text = ("target", "num_nodes", "classes", "ids", "names", "columns", "link", "notes")
    packed = {k: getattr(graph, k) for k in ("edge_index_dict", "y", "first", "split", "held_out", "test_pairs")}
    x_dict = {
        t: x if isinstance(x, Tensor) else [*map(torch.from_numpy, (x.data, x.indices, x.indptr)), x.shape[1]]
        for t, x in graph.x_dict.items()
    }
    return packed | {"text": json.dumps({k: getattr(graph, k) for k in text}, default=list), "x_dict": x_dict}


def _unpack(packed: dict[str, Any]) -> HeteroGraph:
    fields = json.loads(packed.pop("text")) | packed
    for t, x in packed["x_dict"].items():
        if not isinstance(x, Tensor):
            fields["x_dict"][t] = sp.csr_array(tuple(part.numpy() for part in x[:3]), shape=(len(x[2]) - 1, x[3]))
            fields["x_dict"][t].check_format()
    return HeteroGraph(**fields | {"link": fields["link"] and tuple(fields["link"])})


def write_model(file: IO[bytes], text: dict[str, Any], **parts: Any) -> None:
    packed = {name: _pack(part) if isinstance(part, HeteroGraph) else part for name, part in parts.items()}
    torch.save({"format": FORMAT, "text": json.dumps(text), **packed}, content := io.BytesIO())
    file.write(content.getbuffer())  # torch would hide a full disk behind a RuntimeError


def read_model(folder: Path) -> dict[str, Any]:
    """The parts that `write_model` took, in today's format."""
    path = next((p for p in (folder, folder / WHOLE / "model.pt", folder / "model.pt") if p.is_file()), None)
    if path is None:
        raise InputError(f"{folder} holds no model.pt; name the --out folder of a training run")
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not read its own checksums
                raise zipfile.BadZipFile
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
            if (version := saved["format"]) <= FORMAT:
                saved |= json.loads(saved["text"])
                saved |= {"graph": _unpack(saved["graph"]), "grown": saved["grown"] and _unpack(saved["grown"])}
                return _from_format_1(saved) if version == 1 else saved
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged, or is not a model file of this project") from None
    raise InputError(f"{path} has format {version}, from a newer release; upgrade to read it")


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 numbered the types in the weights' names, and standardised only features from CSV files."""
    config, types, weights = saved["config"], list(map(ops.ByType().key, saved["graph"].num_nodes)), {}
    for name, weight in saved["weights"].items():
        name = re.sub(r"^content\.W\.(\d+)", r"content.\1.W", name)
        name = re.sub(r"^(projections|intra|content)\.(\d+)", lambda m: f"{m[1]}.{types[int(m[2])]}", name)
        name = "encoder." + name if config["task"] == "link" and not name.startswith("decoder.") else name
        if re.search(r"\d\.attention\.a$", name):
            weights[name + "_v"], weights[name + "_u"] = weight
        elif re.search(r"\d\.attention\.W$", name):
            weights[name.removesuffix("attention.W") + "W.weight"] = weight.T
        else:
            weights[name] = weight
    del config["hide_links"]  # only training read it
    config["scale"] = "columns" if saved["graph"].columns else "none"
    return saved | {"weights": weights, "known": None}
