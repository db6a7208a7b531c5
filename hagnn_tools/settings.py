"""Every setting of a run, once. A field is a flag, a keyword of `train` and an entry of results.json.

Its comment is the flag's help, and its class's docstring the heading. The models' own are in their files.
"""

from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

import torch

import hagnn
import msgcn
from data import InputError

Variant = Literal[
    "full", "wo-inter", "wo-intra", "wo-sw", "wo-fused", "wo-combine", "combine-add", "reverse", "wo-alpha", "han"
]


@dataclass(frozen=True)
class Basics:
    model: Literal["hagnn", "msgcn"] = "hagnn"  # which paper's model
    dataset: str = "toy"  # a name (see below), or the path of a folder or zip
    label: str = ""  # the CSV column to predict, such as genre or film:genre
    link: str = ""  # the relation to predict, such as writes
    runs: int = 1  # how many seeds to run
    epochs: int = 200  # the most epochs


@dataclass(frozen=True)
class Training:
    """training"""

    task: Literal["auto", "classify", "link", "inductive"] = "auto"  # inductive hides half of the nodes
    preset: Literal["tuned", "paper"] = "tuned"  # paper follows the authors' code
    seed: int = 0  # the first seed
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if there is one
    plain: bool = False  # run the model files without the fast path
    features: Literal["given", "ids", "target"] = "given"  # all types', none, or the labelled type's
    lr: float = 0.01  # Adam's learning rate
    penalty: float = 0.1  # the L2 penalty on the summed loss
    weight_decay: float = 0.0  # the L2 penalty on the mean loss, in place of that
    patience: int = 10  # stop after so many epochs without a better validation result
    stop_on: Literal["loss", "score", "recall"] = "loss"  # score is micro-F1 or ROC-AUC


@dataclass(frozen=True)
class ForHagnn(hagnn.Settings):
    """HAGNN"""

    metapaths: str = "auto"  # auto, none, or a list such as AMA,KMK or actor-movie-actor
    variant: Variant = "full"  # Table IX's ablations; wo-alpha fixes α at a mean


@dataclass(frozen=True)
class ForMsgcn(msgcn.Settings):
    """MSGCN"""

    merge: str = ""  # relations that share a subgraph, such as meta_1+meta_2, or all
    new_nodes: Literal["auto", "weighted", "uniform", "forward"] = "auto"  # Eq. 13, Eq. 9, or the convolution
    samples: int = 10  # m, the neighbours sampled for a new node
    important_weight: float = 1.5  # w₁ in Eq. 13


@dataclass(frozen=True)
class Beyond:
    """beyond the papers"""

    benchmark: str = "auto"  # whose presets to take, or none; auto knows a graph by its sizes
    average: float = 0.9  # decay of the weights' running average; 0 for none
    scale: Literal["standard", "none"] = "standard"  # how feature columns are scaled
    row_sum: float = 0.0  # above 0, scale each node's features down to this sum
    prior: bool = True  # add to the logits how common a tail is, or a rare one of several labels
    allow_empty: bool = False  # with several labels, a node may be given none
    negatives: Literal["one", "all"] = "one"  # a step's non-links: one for each link, or blocks of all pairs
    near_negatives: float = 0.0  # the share of `one`'s non-links that end two steps away


@dataclass(frozen=True)
class BeyondHagnn:
    """beyond HAGNN"""

    positive_weight: float = 2.0  # the weight of a true label in Eq. 15
    label_smoothing: float = 0.3  # the share of Eq. 14's y that is spread over all classes
    max_neighbors: int = 0  # above 0, each node keeps so many fused neighbours
    delta: Literal["softmax", "linear", "even"] = "softmax"  # δ̃: Eq. 6, δ/Σδ, or a plain mean
    message_size: float = 0.0  # above 0, the root mean square of Eq. 9's sum
    type_bias: float = 0.0  # above 0, the starting size of a bias in Eq. 3
    unit_logits: bool = False  # scale the logits to length 1, as the authors' code does


@dataclass(frozen=True)
class BeyondMsgcn:
    """beyond MSGCN"""

    content: Literal["random", "learned"] = "learned"  # for a type without features; random is Eq. 1's
    degree_shares: bool = False  # scale a node's weights in Eq. 7 to sum to 1
    output_bias: bool = False  # a bias in the logits, after the fusion
    own_share: bool = True  # those shares count a self loop in each subgraph


AFTER_TRAINING = ("device", "plain", "new_nodes", "samples", "important_weight")  # what a saved run lets change
LIMITS = {
    "runs epochs patience samples hidden heads head_dim intra_layers inter_layers": (1, 10**6),
    "seed max_neighbors penalty weight_decay row_sum message_size type_bias": (0, 2**31),
    "lr slope positive_weight important_weight": (1e-9, 1e9),
    "average dropout attention_dropout own_dropout label_smoothing": (0, 0.9999),
    "beta threshold near_negatives": (0, 1),
}


@dataclass(frozen=True)
class Config(BeyondMsgcn, BeyondHagnn, Beyond, ForHagnn, ForMsgcn, Training, Basics):
    """All of them, so it also serves as either model's `Settings`. `presets.configure` fills it for a graph."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            kind: Any = type(setting.default)
            if not isinstance(value, {int: Integral, float: Real}.get(kind, kind)):
                raise InputError(f"`{name}` takes a value like {setting.default!r}, not {value!r}")
            choices = get_args(setting.type)
            if choices and value not in choices:
                raise InputError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
            object.__setattr__(self, name, kind(value))  # numpy's numbers are no JSON
        for names, (lowest, highest) in LIMITS.items():
            for name in names.split():
                if not lowest <= getattr(self, name, lowest) <= highest:
                    raise InputError(f"`{name}` must be from {lowest} to {highest}, not {getattr(self, name)}")

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        for name in values:
            if name not in names_in(cls):
                (nearest,) = get_close_matches(name, names_in(cls), 1, 0)
                raise InputError(f"{name!r} is no setting of a run; did you mean {nearest}?")
        return cls(**values)

    @property
    def score(self) -> str:
        """The validation score that chooses among epochs and seeds."""
        if self.task != "link":
            return "micro_f1"
        return "recall_at_10" if self.stop_on == "recall" else "roc_auc"

    @property
    def torch_device(self) -> torch.device:
        if self.device != "cpu" and torch.cuda.is_available():
            return torch.device("cuda")
        if self.device == "cuda":
            raise InputError('`device="cuda"`: this machine has no GPU that torch can use')
        return torch.device("cpu")


def names_in(*kinds: Any) -> set[str]:
    return {setting.name for kind in kinds for setting in fields(kind)}
