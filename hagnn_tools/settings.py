"""Every setting of a run, once: its default, its range, and its flag."""

import argparse
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NoReturn

import msgcn
from data import InputError
from hagnn_tools import ablations

HAGNN, MSGCN = ablations.Settings(), msgcn.Settings()  # a model's own defaults stand in its file
TASKS = ("classify", "link", "inductive")
AFTER_TRAINING = ("device", "plain", "new_nodes", "samples", "important_weight")  # what a saved run lets change


def option(default: Any, group: str, text: str, *allowed: Any) -> Any:
    """A setting. `allowed` is its choices, or its lowest and highest number."""
    return field(default=default, metadata={"group": group, "help": text, "allowed": allowed})


@dataclass(frozen=True)
class Config:
    """`presets.configure` changes some of these defaults for a model, task or dataset."""

    model: str = option("hagnn", "what to run", "the model", "hagnn", "msgcn")
    dataset: str = option("toy", "what to run", "a name (see below), or the path of a folder or zip")
    task: str = option("auto", "what to run", "auto takes what the dataset holds", "auto", *TASKS)
    label: str = option("", "what to run", "the CSV column to predict, such as genre or film:genre, if not `label`")
    link: str = option("", "what to run", "the relation to predict, such as writes or author__writes__paper")
    preset: str = option("tuned", "what to run", "small and quick, or the authors' settings", "tuned", "paper")
    seed: int = option(0, "what to run", "the first seed", 0, 2**31)
    runs: int = option(1, "what to run", "how many seeds to run", 1, 1000)
    device: str = option("auto", "what to run", "auto takes a GPU if there is one", "auto", "cpu", "cuda")
    plain: bool = option(False, "what to run", "run the model files as written, without the fast path")

    epochs: int = option(200, "training", "the most epochs", 1, 10**6)
    patience: int = option(20, "training", "stop after so many epochs without a better validation result", 1, 10**6)
    stop_on: str = option(
        "loss", "training", "score is micro-F1 or ROC-AUC, recall is links'", "loss", "score", "recall"
    )
    lr: float = option(1e-2, "training", "Adam's learning rate", 1e-9, 1e9)
    weight_decay: float = option(5e-4, "training", "the L2 penalty", 0, 1)
    average: float = option(0.9, "training", "decay of the weights' running average; 0 for none", 0, 0.9999)
    features: str = option("given", "training", "the files', none, or the labelled type's", "given", "ids", "target")
    scale: str = option("standard", "training", "how feature columns are scaled", "standard", "columns", "none")
    row_sum: float = option(0.0, "training", "above 0, scale each node's features down to this sum of sizes", 0, 1e9)
    negatives: str = option("one", "training", "the non-links of a step: one for each link, or all", "one", "all")
    near_negatives: float = option(0.0, "training", "the share of training non-links that end two steps away", 0, 1)
    hidden: int = option(HAGNN.hidden, "training", "the hidden width d", 1, 4096)
    dropout: float = option(HAGNN.dropout, "training", "dropout on hidden vectors", 0, 0.99)

    metapaths: str = option("auto", "HAGNN", "auto, or a list such as AMA,KMK or actor-movie-actor")
    max_neighbors: int = option(HAGNN.max_neighbors, "HAGNN", "keep each node's K largest δ; 0 keeps all", 0, 2**31)
    heads: int = option(HAGNN.heads, "HAGNN", "inter-type attention heads K", 1, 64)
    head_dim: int = option(HAGNN.head_dim, "HAGNN", "the width of a head", 1, 1024)
    intra_layers: int = option(HAGNN.intra_layers, "HAGNN", "intra-type layers", 1, 32)
    inter_layers: int = option(HAGNN.inter_layers, "HAGNN", "inter-type layers", 1, 32)
    beta: float = option(HAGNN.beta, "HAGNN", "β, the share of structure in Eq. 8", 0, 1)
    delta: str = option(HAGNN.delta, "HAGNN", "δ̃: Eq. 6, δ/Σδ, or a plain mean", "softmax", "linear", "even")
    message_size: float = option(HAGNN.message_size, "HAGNN", "above 0, the size of Eq. 9's sum", 0, 100)
    unit_logits: bool = option(HAGNN.unit_logits, "HAGNN", "scale the logits to length 1, as the authors' code does")
    type_bias: float = option(
        HAGNN.type_bias, "HAGNN", "the starting size of a bias for each type in Eq. 3; 0 for none", 0, 10
    )
    slope: float = option(HAGNN.slope, "HAGNN", "the LeakyReLU's slope", 1e-6, 1)
    attention_dropout: float = option(HAGNN.attention_dropout, "HAGNN", "dropout on the inter-type attention", 0, 0.99)
    own_dropout: float = option(HAGNN.own_dropout, "HAGNN", "dropout of whole h^intra in Eq. 12", 0, 0.99)
    positive_weight: float = option(2.0, "HAGNN", "the weight of a true label in the multi-label loss", 0.01, 100)
    label_smoothing: float = option(0.0, "HAGNN", "in the single-label loss, the share spread over all classes", 0, 0.9)
    variant: str = option(HAGNN.variant, "HAGNN", "an ablation from Table IX", *ablations.VARIANTS)

    fusion: str = option(MSGCN.fusion, "MSGCN", "Eq. 7, MSGCN-mean, or Eq. 5-6", "degree", "mean", "edges")
    degree_shares: bool = option(
        MSGCN.degree_shares, "MSGCN", "count self loops in Eq. 7's degrees, and scale them to sum to 1"
    )
    content: str = option("random", "MSGCN", "for a type without features: as Eq. 1, or learned", "random", "learned")
    drop_input: bool = option(MSGCN.drop_input, "MSGCN", "dropout on the projected content too")
    merge: str = option("", "MSGCN", "relations that share a subgraph, such as meta_1+meta_2, or all")
    new_nodes: str = option("weighted", "MSGCN", "Eq. 13, Eq. 9, or the convolution", "weighted", "uniform", "forward")
    samples: int = option(10, "MSGCN", "m, the neighbours sampled for a new node", 1, 1000)
    important_weight: float = option(1.5, "MSGCN", "w₁ in Eq. 13", 0.01, 1000)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, allowed, flag = getattr(self, setting.name), setting.metadata["allowed"], _flag(setting.name)
            cast: Any = type(setting.default)
            kind = {int: Integral, float: Real}.get(cast, cast)
            if not isinstance(value, kind):
                raise InputError(f"{flag} takes a value like {setting.default!r}, not {value!r}")
            object.__setattr__(self, setting.name, cast(value))  # numpy's numbers are no JSON
            if allowed and kind is str:
                if value not in allowed:
                    raise InputError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}")
            elif allowed and not allowed[0] <= value <= allowed[1]:
                raise InputError(f"{flag} must be from {allowed[0]} to {allowed[1]}, not {value}")

    @property
    def score(self) -> str:
        """The validation score that chooses among epochs and seeds."""
        return "micro_f1" if self.task != "link" else "recall_at_10" if self.stop_on == "recall" else "roc_auc"

    @property
    def w1(self) -> float:
        """w₁ in MSGCN's Eq. 13. At 1 it is Eq. 9."""
        return self.important_weight if self.new_nodes == "weighted" else 1.0

    def check_model(self) -> None:
        """Refuse a setting that only the other model would read."""
        for setting in fields(self):
            owner = setting.metadata["group"].lower()
            if owner in {"hagnn", "msgcn"} - {self.model} and getattr(self, setting.name) != setting.default:
                raise InputError(f"{_flag(setting.name)} needs --model {owner}")

    def settings(self, kind: Any) -> Any:
        """A model's own `Settings`, filled from the fields of the same names."""
        return kind(**{s.name: getattr(self, s.name) for s in fields(kind) if hasattr(self, s.name)})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_settings(self, *names: str) -> None:
        """Add flags for these fields of `Config` (default: all). Those not given stay unset."""
        groups: dict[str, Any] = {}
        for setting in (s for s in fields(Config) if s.name in names or not names):
            title, kind, allowed = setting.metadata["group"], type(setting.default), setting.metadata["allowed"]
            how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
            if kind is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif kind is str and allowed:
                how = {"type": str.lower, "metavar": "|".join(allowed)}
            text = setting.metadata["help"] + f" (default: {setting.default})" * (setting.default != "")
            groups[title] = groups.get(title) or self.add_argument_group(title)
            groups[title].add_argument(_flag(setting.name), default=argparse.SUPPRESS, help=text, **how)
