"""The format of model.pt: tensors and JSON text alone, which `torch.load(weights_only=True)` reads."""

import io
import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import scipy.sparse as sp
import torch
from torch import Tensor

from data import HeteroGraph, InputError
from hagnn_tools.runs import migration
from hagnn_tools.shell import out_of_memory

FORMAT = 3


def _pack(graph: HeteroGraph) -> dict[str, Any]:
    text = {
        k: getattr(graph, k) for k in ("target", "num_nodes", "classes", "ids", "names", "columns", "link", "notes")
    }
    packed = {k: getattr(graph, k) for k in ("edge_index_dict", "y", "first", "split", "held_out", "test_pairs")}
    x_dict = {
        t: x if isinstance(x, Tensor) else [*map(torch.from_numpy, (x.data, x.indices, x.indptr)), x.shape[1]]
        for t, x in graph.x_dict.items()
    }
    return packed | {"text": json.dumps(text, default=list), "x_dict": x_dict}


def _unpack(packed: dict[str, Any]) -> HeteroGraph:
    fields = json.loads(packed.pop("text")) | packed
    for t, x in packed["x_dict"].items():
        if not isinstance(x, Tensor):
            fields["x_dict"][t] = sp.csr_array(tuple(part.numpy() for part in x[:3]), shape=(len(x[2]) - 1, x[3]))
            fields["x_dict"][t].check_format()
    return HeteroGraph(**fields | {"link": fields["link"] and tuple(fields["link"])})


def write(file: IO[bytes], parts: dict[str, Any], **tensors: Any) -> None:
    """The parts are graphs, or become JSON."""
    graphs = {name: _pack(part) for name, part in parts.items() if isinstance(part, HeteroGraph)}
    text = json.dumps({name: parts[name] for name in parts if name not in graphs}, default=asdict)
    content = io.BytesIO()
    torch.save({"format": FORMAT, "text": text, **graphs, **tensors}, content)
    file.write(content.getbuffer())  # torch would hide a full disk behind a RuntimeError


def read(path: Path) -> dict[str, Any]:
    """The parts and tensors that `write` took, in today's format."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not read its own checksums
                raise zipfile.BadZipFile
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
            if saved["format"] <= FORMAT:
                saved |= json.loads(saved["text"])
                saved |= {name: _unpack(saved[name]) for name in ("graph", "grown") if saved[name]}
                for upgrade in [migration.from_format_1, migration.from_format_2][saved["format"] - 1 :]:
                    upgrade(saved)
                return saved
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged, or is not a model file of this project") from None
    raise InputError(f"{path} has format {saved['format']}, from a newer release; upgrade to read it")
