"""The settings as flags."""

import argparse
import linecache
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

import hagnn
import msgcn
from data import InputError
from hagnn_tools import settings
from hagnn_tools.presets import BENCHMARKS, PRESETS
from hagnn_tools.settings import Basics, Beyond, BeyondHagnn, BeyondMsgcn, ForHagnn, ForMsgcn, Training, names_in


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, epilog: str = "") -> None:
        layout = partial(argparse.HelpFormatter, max_help_position=36, width=120)
        super().__init__(usage=argparse.SUPPRESS, description=description, epilog=epilog, formatter_class=layout)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_settings(self, *names: str) -> None:
        """Add flags for these settings (default: all). Those not given stay unset."""
        source = "".join(line for file in (msgcn, hagnn, settings) for line in linecache.getlines(str(file.__file__)))
        comments = dict(re.findall(r"^    (\w+): .+ = .+?  # (.*)", source, re.M))
        varying = names_in(ForHagnn) & names_in(ForMsgcn)
        varying.update(*(row for words, row in PRESETS.items() if "paper" not in words))
        left = set(names) or names_in(settings.Config)
        for kind in (Basics, Training, ForHagnn, ForMsgcn, Beyond, BeyondHagnn, BeyondMsgcn):
            group = self if kind is Basics else self.add_argument_group(kind.__doc__)
            for setting in (setting for setting in fields(kind) if setting.name in left):
                left.remove(setting.name)
                text = comments.get(setting.name, "").replace("%", "%%")
                if setting.name not in varying and setting.default:
                    text += f" (default: {setting.default})"
                how: dict[str, Any] = {"type": type(setting.default), "metavar": "X"}
                if how["type"] is bool:
                    how = {"action": argparse.BooleanOptionalAction}
                elif get_args(setting.type):
                    how = {"type": str.lower, "metavar": "|".join(get_args(setting.type))}
                group.add_argument("--" + setting.name.replace("_", "-"), default=argparse.SUPPRESS, help=text, **how)


def training_flags(description: str | None, arguments: Sequence[str] | None) -> dict[str, Any]:
    defaults = "A default that is not shown follows the model, the task and the dataset; results.json has its value."
    parser = Parser(description, f"Datasets: toy, {', '.join(BENCHMARKS).removesuffix(', none')}. {defaults}")
    parser.add_settings()
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="write results, predictions, embeddings and the model here")
    add("--overwrite", action="store_true", help="replace a run that is in --out")
    add("--describe", action="store_true", help="print the graph's statistics and stop")
    add("--data-dir", type=Path, metavar="DIR", help="holds named datasets (default: $HAGNN_DATA, else the cache)")
    return vars(parser.parse_args(arguments))
