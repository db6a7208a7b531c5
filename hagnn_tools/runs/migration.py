"""Brings what older releases saved to today's format, in place, so that it gives the same predictions."""

import re
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import graph_ops as ops
import hagnn
import msgcn
from hagnn_tools.tables.scaling import Scaling

Saved = dict[str, Any]  # what a model.pt holds, or a part of that


def from_format_1(saved: Saved) -> None:
    """Format 1 numbered the types in the weights' names, and standardised only features from CSV files."""
    config, weights = saved["config"], {}
    types = list(map(ops.ByType().key, saved["graph"].num_nodes))
    for name, weight in saved["weights"].items():
        name = re.sub(r"^content\.W\.(\d+)", r"content.\1.W", name)
        name = re.sub(r"^(projections|intra|content)\.(\d+)", lambda m: f"{m[1]}.{types[int(m[2])]}", name)
        if config["task"] == "link" and not name.startswith("decoder."):
            name = "encoder." + name
        if re.search(r"\d\.attention\.a$", name):
            weights[name + "_v"], weights[name + "_u"] = weight
        elif re.search(r"\d\.attention\.W$", name):
            weights[name.removesuffix("attention.W") + "W.weight"] = weight.T
        else:
            weights[name] = weight
    saved["weights"] = weights
    config.pop("hide_links", None)  # only training read it
    config.update(scale="columns" if saved["graph"].columns else "none", content="random")
    config["own_share"] = "row_normalize" not in config  # the first runs had that setting, and no such share


def from_format_2(saved: Saved) -> None:
    """Format 2 fitted the scaling anew on loading, and a meta-path's start listened to its end."""
    config, graph = saved["config"], saved["graph"]
    saved.update(classes=list(range(max(1, len(graph.classes)))), scalings={}, method="weighted")
    saved["metapaths"] = [
        [path[0], *([step.relation, step.start] if step.relation else step.start for step in hagnn.steps(path)[::-1])]
        for path in saved["metapaths"]
    ]
    prefix = "encoder." if config["task"] == "link" else ""
    for i, (t, n) in enumerate(graph.num_nodes.items()):
        read = t in graph.x_dict and config["features"] in ("given", t == graph.target and "target")
        scaling = _old_scaling(graph.x_dict[t], config) if read else None
        if scaling and scaling.columns:
            saved["scalings"][t] = vars(scaling)
        elif config["model"] == "msgcn" and config["content"] == "random" and config["features"] != "ids":
            # Random content had another seed. Times its weights, it is a learned vector for each node.
            name = f"{prefix}content.{ops.ByType().key(t)}.W"
            saved["weights"][name] = msgcn.random_content(n, (config["seed"], i)) @ saved["weights"][name]
    if config["model"] == "msgcn":
        saved["weights"][prefix + "mean_degree"] = torch.tensor(1.0)
        config["output_bias"] = True
    config.pop("row_normalize", None)
    config.update(content="learned", allow_empty=True, prior=False, penalty=0.0)
    config["scale"] = config["scale"].replace("columns", "standard")


def _old_scaling(features: ops.Array, config: Saved) -> Scaling:
    """Mean and deviation. A column that was over 80% zeros kept them, and the others got a root mean square of 1."""
    x = sp.csc_array(features, dtype=float)
    scaling = Scaling([], [], [])
    for j in range(x.shape[1]):
        values = x[:, [j]].toarray()
        values = values[~np.isnan(values)]
        if config["scale"] == "standard" and not (values != values[:1]).any():
            continue
        if config["scale"] == "none":
            centre, spread = 0.0, 1.0
        elif 0 < np.count_nonzero(values) < 0.2 * len(values) and "row_normalize" not in config:
            centre, spread = 0.0, np.sqrt(np.mean(values[values != 0] ** 2))
        else:
            centre, spread = values.mean(), values.std()
        scaling.columns.append(j)
        scaling.centre.append(centre)
        scaling.spread.append(spread if spread > 1e-12 * abs(centre) else np.inf)
    if config["scale"] == "standard" and scaling.columns:
        scaling.tame(x)
    scaling.row_sum = config.get("row_sum", 0.0)
    if config.get("row_normalize"):  # every row summed to 1
        scaling.factor, scaling.row_sum = 1e12, 1.0
    return scaling
