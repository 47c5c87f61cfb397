"""Reads a table of GEMM shapes, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from tileweld.errors import TileweldError

_HEADINGS = {"m": "M", "n": "N", "k": "K", "b": "B", "batch": "B", "batches": "B", "batchsize": "B"}
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_FORM = "Give rows of M,N,K,B, where B may be left out"

Rows = list[tuple[int, list[str]]]


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1


def read_shapes(path: Path) -> list[GemmShape]:
    """Takes columns by their headings where there are any, and otherwise as M, N, K and perhaps B."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TileweldError(f"Can't read {path}: {error.strerror}. Name a CSV file") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TileweldError(f"{path} is a workbook. Save its sheet as CSV")
    text = unicodedata.normalize("NFKC", data.decode(json.detect_encoding(data), "replace"))
    try:
        tables = {delimiter: _rows(text, delimiter) for delimiter in ",;\t| "}
    except csv.Error as error:
        raise TileweldError(f"{path} is no CSV file ({error}). {_FORM}") from None
    delimiter = max(tables, key=lambda delimiter: _fit(tables[delimiter]))
    rows = tables[delimiter]

    start = next((index for index, (_, cells) in enumerate(rows) if _columns(cells)), None)
    if start is None:
        start = next((index for index, (_, cells) in enumerate(rows) if _is_numeric(cells)), len(rows))
        # A title or a heading may come first, but a row that holds a size is a shape with a fault.
        while start and any(cell.isdecimal() for cell in rows[start - 1][1]):
            start -= 1
        for line, cells in rows[:start]:
            if sum(_heading(cell) is not None for cell in cells) > 1:
                raise TileweldError(f"{path}, line {line} names only some of the columns. Head them M, N and K")
        # A label to the left of the table, as a row of sums has, doesn't move the columns.
        sized = [cells for _, cells in rows[start:] if not _label(cells)] or [cells for _, cells in rows[start:]]
        first = min((next(n for n, cell in enumerate(cells) if cell) for cells in sized), default=0)
        columns, headed = dict(zip("MNKB", range(first, first + 4), strict=True)), False
    else:
        columns, headed = {}, True
        start = next((index for index in range(start) if _is_numeric(rows[index][1])), start)

    shapes: list[GemmShape] = []
    for line, cells in rows[start:]:
        where = f"{path}, line {line}"
        if heading := _columns(cells):
            if len(heading) < sum(_heading(cell) is not None for cell in cells):
                raise TileweldError(f"{where} names a column twice. Keep one of each of M, N, K and B")
            columns, width = heading, len(cells)
            continue
        if not columns:
            raise TileweldError(f"{where} holds sizes, but lies above the headings. Move it below them")
        if shapes and sum(map(bool, cells)) == 1 and not any(cell[:1].isdecimal() for cell in cells):
            continue  # A note under the table.
        if any(map(_TOTAL.fullmatch, cells)):
            raise TileweldError(f"{where} is a row of totals, not a shape. Remove it")
        if (label := _label(cells)) and (not headed or cells.index(label) in columns.values()):
            raise TileweldError(f"{where} begins with {label!r}, not with a size. {_FORM}")
        if any(cell[:1].isdecimal() for cell in cells[width if headed else columns["B"] + 1 :]):
            raise TileweldError(f"{where} has more numbers than columns. {_FORM}, with no thousands separators")
        values = {name: cells[column] if column < len(cells) else "" for name, column in columns.items()}
        values["B"] = values.get("B") or "1"
        shapes.append(GemmShape(*(_size(values[name], delimiter, f"{where}: {name}") for name in "MNKB")))
    if not shapes:
        raise TileweldError(f"{path} holds no shapes. {_FORM}")
    return shapes


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip().strip("\ufeff\u200b\x1a") for cell in cells]) for cells in reader]
    labelled = any((columns := _columns(cells)) and 0 not in columns.values() for _, cells in rows)
    return [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells, labelled)]


def _is_comment(cells: list[str], labelled: bool) -> bool:
    """Headings, a spreadsheet's errors, such as #REF!, and a row's label, such as #1, may begin with "#" too."""
    if not cells[0].startswith("#") or _columns(cells):
        return False
    error = re.fullmatch(r"#[A-Z/0]+[!?]?|#{3,}", cells[0]) and any(cell.isdecimal() for cell in cells)
    return not (error or (labelled and re.fullmatch(r"#\d+", cells[0])))


def _label(cells: list[str]) -> str | None:
    """The word that a row begins with, if any."""
    first = next(filter(None, cells))
    return first if first[0].isalpha() else None


def _heading(cell: str) -> str | None:
    return _HEADINGS.get(re.sub(r"\(.*\)|\[.*\]|[\W_]", "", cell.lower()))


def _columns(cells: list[str]) -> dict[str, int]:
    found = {name: column for column, cell in enumerate(cells) if (name := _heading(cell))}
    return found if found.keys() >= set("MNK") else {}


def _is_numeric(cells: list[str]) -> bool:
    return sum(bool(re.fullmatch(r"[-+']?\d[\d.,' ’eE+]*", cell)) for cell in cells) >= 3


def _fit(rows: Rows) -> tuple[int, bool]:
    return sum(_is_numeric(cells) for _, cells in rows), any(_columns(cells) for _, cells in rows)


def _size(cell: str, delimiter: str, what: str) -> int:
    text = cell.lstrip("'+=").strip('"')
    value = None
    if re.fullmatch(r"\d{1,3}[.,]000", text) and not (delimiter == "," and "," in text):
        raise TileweldError(f"{what} is {cell!r}, which may mean {text[:-4]} or {text[:-4]}000. Write plain digits")
    if delimiter == "," and re.fullmatch(r"0\d\d", text):
        raise TileweldError(f"{what} is {cell!r}, which looks like the end of a number. Remove thousands separators")
    if match := re.fullmatch(r"([1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text):
        value = int(match[1].replace(match[2], ""))
    elif match := re.fullmatch(r"(\d{1,18})(?:[.,]0*)?", text):
        value = int(match[1])
    elif re.fullmatch(r"\d(?:[.,]\d+)?[eE]\+?\d{1,2}", text):
        number = Decimal(text.replace(",", "."))
        if int(number.as_tuple().exponent) > 0:
            raise TileweldError(f"{what} is {cell!r}, which may have been rounded. Write all of its digits")
        value = int(number) if number == int(number) else None
    if not value:
        raise TileweldError(f"{what} is {repr(cell) if cell else 'missing'}. It must be a whole number of at least 1")
    return value
