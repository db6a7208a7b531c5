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
from hagnn_tools.runs.migration import Saved, from_format_1, from_format_2
from hagnn_tools.shell import out_of_memory

FORMAT = 3
AS_TEXT = ("target", "num_nodes", "classes", "ids", "names", "columns", "link", "notes")  # of a graph's fields
AS_TENSORS = ("edge_index_dict", "y", "first", "split", "held_out", "test_pairs")


def _pack(graph: HeteroGraph) -> Saved:
    x_dict = {
        t: x if isinstance(x, Tensor) else [*map(torch.from_numpy, (x.data, x.indices, x.indptr)), x.shape[1]]
        for t, x in graph.x_dict.items()
    }
    text = json.dumps({name: getattr(graph, name) for name in AS_TEXT}, default=list)
    return {name: getattr(graph, name) for name in AS_TENSORS} | {"text": text, "x_dict": x_dict}


def _unpack(packed: Saved) -> HeteroGraph:
    fields = json.loads(packed.pop("text")) | packed
    for t, x in packed["x_dict"].items():
        if not isinstance(x, Tensor):
            fields["x_dict"][t] = sp.csr_array(tuple(part.numpy() for part in x[:3]), shape=(len(x[2]) - 1, x[3]))
            fields["x_dict"][t].check_format()
    return HeteroGraph(**fields | {"link": fields["link"] and tuple(fields["link"])})


def write(file: IO[bytes], parts: Saved, **tensors: Any) -> None:
    """The parts are graphs, or become JSON."""
    graphs = {name: _pack(part) for name, part in parts.items() if isinstance(part, HeteroGraph)}
    text = json.dumps({name: parts[name] for name in parts if name not in graphs}, default=asdict)
    content = io.BytesIO()
    torch.save({"format": FORMAT, "text": text, **graphs, **tensors}, content)
    file.write(content.getbuffer())  # torch would hide a full disk behind a RuntimeError


def read(path: Path) -> Saved:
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
                for upgrade in [from_format_1, from_format_2][saved["format"] - 1 :]:
                    upgrade(saved)
                return saved
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged, or is not a model file of this project") from None
    raise InputError(f"{path} has format {saved['format']}, from a newer release; upgrade to read it")
