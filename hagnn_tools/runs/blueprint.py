"""All that decides a model apart from its weights, and how the model is built from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

import graph_ops as ops
import hagnn
import msgcn
from data import HeteroGraph, InputError
from hagnn_tools import variants
from hagnn_tools.fast import models as fast
from hagnn_tools.settings import Config
from hagnn_tools.tables.scaling import Scaling
from hagnn_tools.tasks.decisions import label_prior, probabilities
from hagnn_tools.tasks.links import Encoder, LinkModel

Model = Encoder | LinkModel
Weights = Mapping[str, Tensor]


def encoder_of(model: Model) -> Encoder:
    return model.encoder if isinstance(model, LinkModel) else model


@dataclass
class Blueprint:
    config: Config
    graph: HeteroGraph  # all that training saw
    classes: list[int]  # those of the graph's that get a logit
    scalings: dict[str, Scaling] = field(default_factory=dict)  # for the types whose features are read
    metapaths: Sequence[hagnn.Metapath] = ()
    groups: msgcn.Groups = ()  # MSGCN's subgraphs

    @property
    def types(self) -> list[str]:
        """The node types that the task is about."""
        return list(self.graph.link[::2]) if self.config.task == "link" and self.graph.link else [self.graph.target]

    def features(self, graph: HeteroGraph) -> ops.Features:
        """The model's x_dict. A new node of a type without features gets zeros."""
        x_dict = {}
        for t, n in graph.num_nodes.items():
            known = self.graph.num_nodes[t]
            if t in self.scalings:
                x_dict[t] = self.scalings[t](graph.x_dict[t])
            elif self.config.model == "msgcn" and self.config.content == "random" and self.config.features != "ids":
                x_dict[t] = F.pad(msgcn.random_content(known, t), (0, 0, 0, n - known))
            elif self.config.model == "msgcn" or n > known:  # a learned vector for each known node
                x_dict[t] = sp.eye_array(n, known, dtype=np.float32, format="csr")
        return x_dict

    def build(self, graph: HeteroGraph | None = None) -> Model:
        """An untrained model, on the training graph or on one that starts with its nodes."""
        config, graph = self.config, graph or self.graph
        inputs = self.features(graph), graph.edge_index_dict, graph.num_nodes
        kinds: tuple
        if config.model == "hagnn":
            kinds = (variants.HAGNN, fast.HagnnVariant) if variants.in_use(config) else (hagnn.HAGNN, fast.HAGNN)
            # Eq. 2 judges the training graph: a type keeps its layers, whatever its share grows to.
            chosen = hagnn.select_types(self.graph.num_nodes, self.metapaths, config.threshold)
            rest: tuple = sum(chosen.values(), []), len(self.classes), replace(config, threshold=0.0)
        else:
            kinds = (variants.MSGCN, fast.MsgcnVariant) if variants.in_use(config) else (msgcn.MSGCN, fast.MSGCN)
            rest = len(self.classes), config, self.groups
        encoder = kinds[0 if config.plain else 1](*inputs, *rest)
        model = LinkModel(encoder, self.decoder(encoder.width), self.types) if config.task == "link" else encoder
        if not config.plain:
            fast.speed_up(model)
        return model.to(config.torch_device)

    def decoder(self, width: int) -> hagnn.LinkDecoder:
        return hagnn.LinkDecoder(width) if self.config.plain else fast.LinkDecoder(width)

    def with_weights(self, weights: Weights, graph: HeteroGraph | None = None) -> Model:
        with torch.random.fork_rng([]):
            model = self.build(graph)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"the run does not fit {self.config.model}.py; has that been edited? {error}") from None
        return model.eval()

    @torch.no_grad()
    def vectors(self, model: Model) -> Tensor:
        """Each node's embedding, and then its class probabilities."""
        encoder = encoder_of(model.eval())
        z = encoder.embed()
        logits = encoder.classify(z) + label_prior(self.graph, self.classes, self.config)
        return torch.cat([z.cpu(), probabilities(logits, self.graph, self.classes)], 1)
