"""Reads text tables of numbers, such as those of TUM and MOT, including the variants that spreadsheets export."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from kod_proposals.errors import InputError

SPREADSHEET_ERROR_PATTERN = re.compile(r"#([A-Z/0]+[!?]|N/A)")  # A cell such as #DIV/0!, which is not a comment.
DELIMITERS = ";\t,"  # In order of precedence. A line without any of them is split at spaces.


def read_table_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number, from 1, and its cells. Empty lines, comments and a header are skipped."""
    is_before_first_row = True
    for line_number, line in enumerate(_read_lines(path), 1):
        cells = _split_cells(line)
        is_comment = line.startswith("#") and not SPREADSHEET_ERROR_PATTERN.match(line)
        if not cells or is_comment or (is_before_first_row and _is_header(cells)):
            continue
        is_before_first_row = False
        yield line_number, cells


def read_column_names(path: Path) -> list[str]:
    """Return the lower-case names in the last header or comment before the first row, or an empty list."""
    column_names: list[str] = []
    for line in _read_lines(path):
        cells = _split_cells(line.lstrip("# ").lower())
        if _is_header(cells):
            column_names = cells
        elif cells and not line.startswith("#"):
            break
    return column_names


def _read_lines(path: Path) -> Iterator[str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not utf-8 text: {error.reason} at byte {error.start}") from error
    return (line.strip(" ") for line in text.splitlines())


def _split_cells(line: str) -> list[str]:
    delimiter = next((delimiter for delimiter in DELIMITERS if delimiter in line), " ")
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # The caller reports the line as malformed.
        return [line]
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    if delimiter != "\t":
        return cells
    # A line may mix tabs and spaces. An empty cell between two tabs is retained.
    split_cells = []
    for cell in cells:
        split_cells.extend(cell.split() or [""])
    return split_cells


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell[:1].isalpha() for cell in cells)
