"""Which columns of a table hold ids, and whether they make sense as ids."""

import re
from collections.abc import Collection
from itertools import takewhile

import numpy as np
import torch

from data import Line
from hagnn_tools.tables.table import MISSING, Table, canonical

COUNTER = re.compile(r"|index|level_0|unnamed: 0[.\d]*|\.\.\.1|row(_?id|names)?|#")  # names of row numbers
LONGEST_ID = 500  # embeddings.npz pads every id to the longest one's length


def _naming(table: Table, *words: str) -> list[int]:
    """The columns whose header is one of these words, as in `film`, `Films`, `film_id`, `filmId` or `film_2`."""
    stems = "|".join(re.escape(re.sub(r"[\W_]", "", word).removesuffix("s")) for word in words)
    pattern = re.compile(rf"(id)?({stems})(e?s)?(id)?[12xy]?(id)?")
    return [i for i, name in enumerate(table.header) if pattern.fullmatch(re.sub(r"[\W_]", "", name))]


def _counts_rows(table: Table, i: int) -> bool:
    return any(table.ids(i) == list(map(str, range(first, first + len(table.lines)))) for first in (0, 1))


def checked_ids(table: Table, i: int) -> list[str]:
    ids = table.ids(i)
    markers = MISSING.intersection(ids)
    if markers:
        table.fail(i, min(markers), "marks a missing value, so it is no id; remove the row, or rename the node")
    longest = max(ids, key=len)
    if len(longest) > LONGEST_ID:
        table.fail(i, longest, f"is an id of over {LONGEST_ID} characters; shorten it")
    return ids


def edge_columns(table: Table, s: str, t: str) -> list[int]:
    """The source's and the target's column: by the header, and by position where that does not say."""
    sources, targets = _naming(table, s), _naming(table, t)
    if s == t:
        sources, targets = (sources[:1], sources[1:]) if len(sources) == 2 else ([], [])
    sources = sources or _naming(table, "source", "src", "from", f"source{s}", f"from{s}")
    targets = targets or _naming(table, "target", "dst", "to", f"target{t}", f"to{t}")
    for found in (sources, targets):
        found.sort(key=lambda i: "id" not in table.header[i].replace(s, "").replace(t, ""))  # film_id before film
    if sources and targets and sources[0] != targets[0]:
        return [sources[0], targets[0]]
    every = range(len(table.header))
    ends = [i for i in every if not COUNTER.fullmatch(table.header[i]) or len(every) == 2][:2]
    misplaced = len(ends) < 2 or (sources and ends[0] not in sources) or (targets and ends[1] not in targets)
    if misplaced or (ends[1] < every[-1] and len(table.lines) > 2 and _counts_rows(table, ends[0])):
        names = f"{s} and {t}" if s != t else "source and target"
        table.header_line.fail(f"which columns hold the ids? Name them {names}")
    return ends


def id_column(table: Table, t: str, used: Collection[str]) -> tuple[int, list[int]]:
    """A node file's id column, and its other columns. `used` are the ids that the relations have."""
    header, every = table.header, range(len(table.header))
    own = [i for i in _naming(table, t) if header[i] == t or header[i][-1] not in "12xy"]  # point_x is a feature
    without_id = [i for i in own if "id" not in header[i].replace(t, "")]
    named = sorted(own, key=without_id.count) + [i for i in every if header[i] in ("id", "_id", "node_id")]
    # Row numbers lead the table, or count its rows. R reads its own back as X.
    counters = list(takewhile(lambda i: COUNTER.fullmatch(header[i]), every))
    counters += [i for i in every if (COUNTER.fullmatch(header[i]) or header[i] == "x") and _counts_rows(table, i)]
    rest = [i for i in every if i not in named + counters]
    first = [i for i in rest[:1] if not counters or len(set(table.cells(i))) == len(table.lines)]
    hits = {i: sum(node in used for node in set(table.ids(i))) for i in named + first + counters}
    # A named column stands unless it misses the relations. A counter fits small numbers by chance, so it comes last.
    tried = named if any(hits[i] for i in named) else list(hits)
    column = next(i for i in tried if 2 * hits[i] >= max(map(hits.__getitem__, tried)))
    if named and column in counters:
        column = named[0]
    return column, [i for i in rest + without_id if i != column]


def listed_ids(table: Table, column: int, used: Collection[str]) -> dict[str, int]:
    """A node file's ids, each with its line."""
    listed: dict[str, int] = {}
    for node, line in zip(checked_ids(table, column), table.lines, strict=True):
        if listed.setdefault(node, line) != line:
            Line(table.file, line).fail(f"id {node!r} is already on line {listed[node]}")
    if re.fullmatch(r"(grand )?totals?:?", node.lower()) and node not in used:
        Line(table.file, line).fail(f"{node!r} looks like a row of totals; remove it")
    title = canonical(table.titles[column])
    if title in used and title not in listed:
        table.header_line.fail(f"the header is missing: {title!r} is an id")
    return listed


def end_numbers(table: Table, i: int, t: str, index: dict[str, int], listed: int, whole: bool) -> torch.Tensor:
    """One end of a relation, as node numbers. The node file lists the first few, and is `whole` if it has features."""
    ids, title = table.ids(i), canonical(table.titles[i])
    same_shape = re.sub(r"\d+", "0", title) == re.sub(r"\d+", "0", ids[0])  # they differ in their digits only
    like_an_id = index.get(title, listed) < listed or same_shape
    if like_an_id and i not in _naming(table, t, "source", "target", "from", "to"):
        table.header_line.fail(f"the header is missing: {title!r} is an id")
    numbers = np.fromiter(map(index.get, ids), np.int64)
    distinct = np.flatnonzero(np.bincount(numbers))
    found = np.count_nonzero(distinct < listed)
    if listed and 2 * found < len(distinct) and (whole or 2 * found < listed):  # labels alone may cover few nodes
        cause = f"is one of {len(distinct) - found:,} ids, of {len(distinct):,}, that {t}.csv does not list"
        table.fail(i, list(index)[distinct[-1]], f"{cause}; are the ids spelt alike, and the columns in order?")
    return torch.from_numpy(numbers)
