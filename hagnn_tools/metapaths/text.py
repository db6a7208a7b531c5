"""Meta-paths as users write them."""

import re
from collections.abc import Sequence

from data import HeteroGraph, InputError
from hagnn import Metapath, check_metapath


def spell(paths: Sequence[Metapath]) -> str:
    """The list in the form that `parse` takes back."""
    return ",".join("-".join(x if isinstance(x, str) else ":".join(x) for x in path) for path in paths) or "none"


def parse(text: str, graph: HeteroGraph, letters: str = "") -> list[Metapath]:
    """Read `AMA`, `actor-movie-actor` or `user-likes:item-likes:user`. `letters` are a benchmark's own initials."""
    if text.lower() == "none":
        return []
    types = {t.lower(): t for t in sorted(graph.num_nodes, key=len, reverse=True)}
    relations = {r.lower(): r for _, r, _ in sorted(graph.edge_index_dict, key=lambda r: -len(r[1]))}
    any_type, any_relation = ("|".join(map(re.escape, names)) for names in (types, relations))
    stop = f"(?:({any_relation})[:-])??({any_type})(?:-|$)"  # a name is a type's if it can be
    initials = dict(zip(letters.lower().split(), graph.num_nodes, strict=False))
    any_initial = "|".join([*sorted(initials, key=len, reverse=True), "."])

    def by_initial(letter: str) -> str:
        fits = [t for t in graph.num_nodes if t.lower().startswith(letter)]
        if letter not in initials and len(fits) != 1:
            fault = f"fits {' and '.join(fits)}" if fits else f"is none of the types {', '.join(graph.num_nodes)}"
            raise InputError(f"meta-path {text!r}: {letter!r} {fault}; join whole names with -")
        return initials.get(letter) or fits[0]

    paths: list[Metapath] = []
    for word in map(str.strip, text.lower().split(",")):
        if re.fullmatch(f"(?:{stop})+", word):
            paths.append(tuple((relations[r], types[t]) if r else types[t] for r, t in re.findall(stop, word)))
        else:
            paths.append(tuple(map(by_initial, word.split("-") if "-" in word else re.findall(any_initial, word))))
        try:
            check_metapath(paths[-1], graph.edge_index_dict)
        except ValueError as error:
            raise InputError(str(error)) from None
    return list(dict.fromkeys(paths))
