"""One CSV file as columns, and what its cells mean: ids, numbers, labels and categories."""

import csv
import re
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from unicodedata import normalize

import numpy as np

from data import File, InputError, read_lines

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N", "?"}
AS_NUMBER = dict.fromkeys(map(str.lower, MISSING), "nan") | {"true": "1", "false": "0"}
WHOLE = re.compile(r"-?\d+\.0+|\d(\.\d+)?e\+(0[5-9]|1[0-4])")  # a whole number, as pandas and R write floats


def canonical(cell: str) -> str:
    """One spelling for each id or label: 1.0 is 1 and 1e+05 is 100000, but 007 stays 007."""
    if not WHOLE.fullmatch(cell):
        return cell
    return f"{float(cell):.15g}" if "e" in cell else cell.partition(".")[0]


class Table:
    """`header` has each column's name, in lower case, and `lines` each row's line in the file."""

    def __init__(self, file: File, notes: list[str]) -> None:
        start = [re.sub(r'"[^"]*"', "", line) for line in islice(filter(str.strip, read_lines(file)), 20)]
        # The separator is the one on most lines. Commas lose a tie, since they also stand in numbers.
        self.separator = max("\t;,|", key=lambda c: (n := sum(c in line for line in start), n == 0 and c == ","))
        self.file, self.lines = file, list[int]()
        # Files that were joined repeat their byte order mark and header.
        lines = (normalize("NFC", line).replace("\ufeff", "").replace("\0", "\ufffd") for line in read_lines(file))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        rows = ((reader.line_num, cells) for cells in map(list, map(partial(map, str.strip), reader)) if any(cells))
        try:
            top = list(islice(rows, 6))
            titles = next((i for i, (_, cells) in enumerate(top) if any(cells[1:])), 0)  # they fill one cell only
            self.header_line, header = top[titles] if top else (1, [])
            body, named = (
                chain(top[titles + 1 :], rows),
                max((i + 1 for i, name in enumerate(header) if name), default=0),
            )
            pieces: list[list[str]] = [[] for _ in header]  # a column is kept as joined text, which is compact
            while chunk := list(islice(body, 256)):
                for line, cells in (row for row in chunk if len(row[1]) != len(header)):
                    if len(cells) < named or any(cells[len(header) :]):
                        raise InputError(f"{file}, line {line}: {len(cells)} cells, but the header has {len(header)}")
                    cells += [""] * (len(header) - len(cells))
                chunk = [row for row in chunk if row[1] != header]
                self.lines += [line for line, _ in chunk]
                for piece, column in zip(pieces, zip(*(cells for _, cells in chunk), strict=False), strict=False):
                    piece.append("\0".join(column))
        except csv.Error as error:
            raise InputError(f"{file}, line {reader.line_num}: a quote is misplaced or left open ({error})") from None
        if not self.lines:
            raise self.header_fault("the table has no rows; fill it, or remove the file")
        if titles:
            notes.append(f"{file.name}: the header is taken from line {self.header_line}, under a title")
        used = [
            (name, text) for name, text in zip(header, map("\0".join, pieces), strict=True) if name or text.strip("\0")
        ]
        self.titles, self.columns = [name for name, _ in used], [text for _, text in used]
        self.header = [name.lower() for name in self.titles]

    def cells(self, i: int) -> list[str]:
        return self.columns[i].split("\0")

    def fault(self, i: int, cell: str, cause: str) -> InputError:
        """An error at the first row that has this cell in column i."""
        line = next(line for line, c in zip(self.lines, self.cells(i), strict=True) if cell in (c, *self.parts(c)))
        return InputError(f"{self.file}, line {line}, column {self.titles[i]!r}: {cell[:40]!r} {cause}")

    def header_fault(self, cause: str) -> InputError:
        return InputError(f"{self.file}, line {self.header_line}: {cause}")

    def ids(self, i: int) -> list[str]:
        return list(map(canonical, self.cells(i))) if re.search(r"\.0|e\+", self.columns[i]) else self.cells(i)

    @staticmethod
    def parts(cell: str) -> list[str]:
        """The labels or categories in a cell such as `a|b`."""
        return [canonical(part) for part in map(str.strip, cell.split("|")) if part not in MISSING]

    def numbers(self, i: int) -> np.ndarray | None:
        """A column's numbers, with NaN where they are missing, or None if it is all text."""
        cells, text = self.cells(i), self.columns[i]
        for mark in (mark for mark in ("," + "." * (self.separator == ";")) if mark in text):
            marked = [cell for cell in cells if mark in cell and re.fullmatch(r"[-+]?[\d.,]+", cell)]
            grouped = all(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+", cell) for cell in marked)
            small = not re.search(r"\d{4}", text) and len(marked) < len(cells) - cells.count("")  # 907 beside 7.685
            if marked and (grouped or "." in text if mark == "," else grouped and small):
                raise self.fault(i, marked[0], "may have a decimal comma or a thousands separator; write 1234.5")
        with suppress(ValueError):  # the usual case, quickly. Python would read 1_0 as 10.
            if "_" not in text and not (np.abs(values := np.array(cells, float)) >= 1e100).any():
                return values
        number, words = {}, []
        for cell in dict.fromkeys(cells):
            try:
                number[cell] = float(AS_NUMBER.get(cell.lower(), cell).replace(",", ".").replace("_", "?"))
            except ValueError:
                words.append(cell)
        values = np.array([number.get(cell, np.nan) for cell in cells])
        if words and not (found := np.isfinite(values)).any():
            return None
        if words and found.sum() < sum(cell not in number for cell in cells):
            raise self.fault(
                i, cells[found.argmax()], "is a number in a column of text; remove the column or the number"
            )
        for cell in words + [cell for cell in number if abs(number[cell]) >= 1e100]:
            raise self.fault(i, cell, "is not a finite number below 1e100; leave the cell empty if it is unknown")
        return values
