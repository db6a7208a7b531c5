"""Builds a run's model from its settings, on the fast path or the plain one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph, InputError
from hagnn_tools import ablations, check, fast
from hagnn_tools.features import model_inputs
from hagnn_tools.settings import Config


class Model(Protocol):
    """What the training loop and the tasks need of a model."""

    nodes: dict[str, Tensor]
    width: int

    def __call__(self, nodes: Tensor) -> Tensor: ...
    def embed(self, nodes: ops.Nodes = None) -> Tensor: ...
    def classify(self, z: Tensor) -> Tensor: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def train(self) -> Self: ...
    def eval(self) -> Self: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


Encoder = hagnn.HAGNN | msgcn.MSGCN


class LinkModel(nn.Module):
    """Either paper's model, with HAGNN's Eq. 16 on top."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, hagnn.LinkDecoder(encoder.width)
        self.nodes, self.width = encoder.nodes, encoder.width

    def embed(self, nodes: ops.Nodes = None) -> Tensor:
        return self.encoder.embed(nodes)

    def classify(self, z: Tensor) -> Tensor:
        return self.encoder.classify(z)

    def forward(self, nodes: ops.Nodes = None) -> Tensor:
        """The logits of links among these nodes: the mean of the decoder's two ways, so that the check runs both."""
        z = self.embed(nodes)
        pairs = torch.cartesian_prod(*[torch.arange(len(z), device=z.device)] * 2).T
        return (self.decoder(z, z) + self.decoder(z, z, pairs).view(len(z), -1)) / 2


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this machine has no GPU that torch can use")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def criterion(config: Config) -> Callable[[Tensor, Tensor], Tensor]:
    """The model's own loss for classification."""
    aids: Any = {"positive_weight": config.positive_weight, "smoothing": config.label_smoothing}
    return partial(hagnn.classification_loss, **aids) if config.model == "hagnn" else msgcn.loss


@dataclass
class Blueprint:
    """All that decides a model, apart from its weights."""

    config: Config
    graph: HeteroGraph  # all that training saw
    metapaths: Sequence[hagnn.Metapath] = ()
    groups: msgcn.Groups = ()  # MSGCN's subgraphs

    @property
    def types(self) -> list[str]:
        """The node types that the task is about."""
        return list(self.graph.link[::2]) if self.config.task == "link" and self.graph.link else [self.graph.target]

    def build(self, graph: HeteroGraph | None = None) -> Encoder | LinkModel:
        """An untrained model, on the training graph or on one that starts with its nodes."""
        config, graph, classes = self.config, graph or self.graph, max(1, len(self.graph.classes))
        inputs = model_inputs(graph, self.graph, config), graph.edge_index_dict, graph.num_nodes
        encoder: Encoder
        if config.model == "hagnn":
            settings = config.settings(ablations.Settings)
            encoder = (ablations.Variant if config.plain else fast.HAGNN)(*inputs, self.metapaths, classes, settings)
        else:
            settings = config.settings(msgcn.Settings)
            encoder = (msgcn.MSGCN if config.plain else fast.MSGCN)(*inputs, classes, settings, self.groups)
        model = LinkModel(encoder) if config.task == "link" else encoder
        return (model if config.plain else fast.speed_up(model)).to(pick_device(config.device))

    def with_weights(self, weights: Mapping[str, Tensor], graph: HeteroGraph | None = None) -> Encoder | LinkModel:
        with torch.random.fork_rng([]):
            model = self.build(graph)
        shapes = [{(name, w.shape) for name, w in x.items()} for x in (weights, model.state_dict())]
        for name, _ in sorted(shapes[0] ^ shapes[1]):
            raise InputError(f"the run's {name} does not fit {self.config.model}.py; has that file been edited?")
        model.load_state_dict(weights)
        return model.eval()

    def decoder(self, weights: Mapping[str, Tensor]) -> hagnn.LinkDecoder:
        """A link model's decoder alone, on the CPU."""
        decoder = hagnn.LinkDecoder(len(weights["decoder.W_r"]))
        decoder.load_state_dict({name: weights[f"decoder.{name}"] for name in decoder.state_dict()})
        return decoder if self.config.plain else fast.speed_up(decoder)


def checked(config: Config, say: Callable[[str], None]) -> Config:
    """These settings, on the plain path if the fast one does not compute what the model files say."""

    # Many layers or much dropout would blow rounding errors up until they looked like an edit.
    mild = replace(config, intra_layers=min(config.intra_layers, 2), inter_layers=min(config.inter_layers, 4))
    mild = replace(mild, dropout=0.1, attention_dropout=0.2, features="given", scale="none")

    def build(graph: HeteroGraph, plain: bool) -> nn.Module:
        return Blueprint(replace(mild, plain=plain), graph, check.METAPATHS).build()

    if config.plain or check.paths_agree(build, pick_device(config.device)):
        return config
    say(f"note: the fast path differs from {config.model}.py and graph_ops.py, so these run as written (--plain)")
    return replace(config, plain=True)
