"""One CSV file as columns, and what its cells mean: ids, numbers, labels and categories."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NoReturn
from unicodedata import normalize

import numpy as np

from data import File, InputError, Line, read_text

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N", "?"}
AS_NUMBER = dict.fromkeys(map(str.lower, MISSING), "nan") | {"true": "1", "false": "0"}
WHOLE = re.compile(r"-?\d+\.0+|\d(\.\d+)?e\+(0[5-9]|1[0-4])")  # a whole number, as pandas and R write floats


def canonical(cell: str) -> str:
    """One spelling for each id or label: 1.0 is 1 and 1e+05 is 100000, but 007 stays 007."""
    if not WHOLE.fullmatch(cell):
        return cell
    return f"{float(cell):.15g}" if "e" in cell else cell.partition(".")[0]


def parts(cell: str) -> list[str]:
    """The labels or categories in a cell such as `a|b`."""
    return [canonical(part) for part in map(str.strip, cell.split("|")) if part not in MISSING]


def _separator(file: File) -> str:
    """The one on most of the first lines. Commas lose a tie, since they also stand in numbers."""
    start = [re.sub(r'"[^"]*"', "", line) for line in islice(filter(str.strip, read_text(file)), 20)]
    best = max("\t;,|", key=lambda mark: sum(mark in line for line in start))
    return best if best in "".join(start) else ","


def _rows(file: File, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line."""
    # Files that were joined repeat their byte order mark and header.
    lines = (normalize("NFC", line).replace("\ufeff", "").replace("\0", "\ufffd") for line in read_text(file))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        Line(file, reader.line_num).fail(f"a quote is misplaced or left open ({error})")


class Table:
    """`header` has each column's name, in lower case, and `lines` each row's line in the file."""

    def __init__(self, file: File, notes: list[str]) -> None:
        self.file = file
        self.notes = notes
        self.separator = _separator(file)
        rows = _rows(file, self.separator)
        top = list(islice(rows, 6))
        titles = next((i for i, (_, cells) in enumerate(top) if any(cells[1:])), 0)  # they fill one cell only
        line, header = top[titles] if top else (1, [])
        self.header_line = Line(file, line)
        if titles:
            self.note(f"the header is taken from line {line}, under a title")

        named = max((i + 1 for i, name in enumerate(header) if name), default=0)
        self.lines: list[int] = []
        cells: list[str] = []
        pieces: list[list[str]] = [[] for _ in header]  # a column is kept as joined text, which is compact
        for line, row in chain(top[titles + 1 :], rows):
            if len(row) != len(header):
                if len(row) < named or any(row[len(header) :]):
                    Line(file, line).fail(f"{len(row)} cells, but the header has {len(header)}")
                row = (row + [""] * len(header))[: len(header)]
            if row != header:
                if len(cells) > 2**17:
                    _pack(cells, pieces)
                self.lines.append(line)
                cells += row
        if not self.lines:
            self.header_line.fail("the table has no rows; fill it, or remove the file")
        _pack(cells, pieces)
        used = [i for i, name in enumerate(header) if name or "".join(pieces[i]).strip("\0")]
        self.columns = ["\0".join(pieces[i]) for i in used]
        self.titles = [header[i] for i in used]
        self.header = [name.lower() for name in self.titles]

    def cells(self, i: int) -> list[str]:
        return self.columns[i].split("\0")

    def note(self, text: str) -> None:
        self.notes.append(f"{self.file.name}: {text}")

    def fail(self, i: int, cell: str, cause: str) -> NoReturn:
        """Raise an error at the first row that has this cell in column i."""
        line = next(line for line, c in zip(self.lines, self.cells(i), strict=True) if cell in (c, *parts(c)))
        raise InputError(f"{self.file}, line {line}, column {self.titles[i]!r}: {cell[:40]!r} {cause}")

    def ids(self, i: int) -> list[str]:
        return list(map(canonical, self.cells(i))) if re.search(r"\.0|e\+", self.columns[i]) else self.cells(i)

    def numbers(self, i: int) -> np.ndarray | None:
        """A column's numbers, with NaN where they are missing, or None if it is all text."""
        cells, text = self.cells(i), self.columns[i]
        for mark in ",." if self.separator == ";" else ",":
            marked = [cell for cell in cells if mark in cell and re.fullmatch(r"[-+]?[\d.,]+", cell)]
            grouped = all(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+", cell) for cell in marked)
            if marked and mark == ".":  # as 7.685 beside 907
                grouped &= not re.search(r"\d{4}", text) and len(marked) < len(cells) - cells.count("")
            if marked and (grouped or (mark == "," and "." in text)):
                self.fail(i, marked[0], "may have a decimal comma or a thousands separator; write 1234.5")
        with suppress(ValueError):  # the usual case, quickly. Python would read 1_0 as 10.
            values = np.array(cells, float)
            if "_" not in text and not (np.abs(values) >= 1e100).any():
                return values
        number, words = {}, []
        for cell in dict.fromkeys(cells):
            try:
                number[cell] = float(AS_NUMBER.get(cell.lower(), cell).replace(",", ".").replace("_", "?"))
            except ValueError:
                words.append(cell)
        values = np.array([number.get(cell, np.nan) for cell in cells])
        found = np.isfinite(values)
        if words and not found.any():
            return None
        if words and found.sum() < sum(cell not in number for cell in cells):
            self.fail(i, cells[found.argmax()], "is a number in a column of text; remove the column or the number")
        words += [cell for cell in number if abs(number[cell]) >= 1e100]
        if words:
            self.fail(i, words[0], "is not a finite number below 1e100; leave the cell empty if it is unknown")
        return values


def _pack(cells: list[str], pieces: list[list[str]]) -> None:
    """Move these rows' cells to their columns."""
    for i, piece in enumerate(pieces):
        piece.append("\0".join(cells[i :: len(pieces)]))
    cells.clear()
