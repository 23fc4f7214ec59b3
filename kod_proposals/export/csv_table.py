"""Exports a CSV table with one row for each object."""

import csv
from datetime import datetime, timezone
from pathlib import Path

from kod_proposals.core.atomic_write import write_atomically
from kod_proposals.export.sources import ObjectRecord

COLUMNS = (
    "id,name,confidence,score,frame_id,x,y,z,size_x,size_y,size_z,error,gone,first_seen,last_seen,camera,frame,crop"
)
# The byte-order mark and the complete header, so a table to which a user has added a column does not match.
CSV_FILE_SIGNATURE = r'\A\xef\xbb\xbf"' + COLUMNS.replace(",", '","') + '"\r\n'
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # Spreadsheets also accept the full-width forms.


def write_csv_table(path: Path, objects: list[ObjectRecord]) -> None:
    """Write `objects` as UTF-8 with a byte-order mark, which Excel needs to detect the encoding."""
    with (
        write_atomically(path, CSV_FILE_SIGNATURE) as staged_path,
        staged_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.DictWriter(file, COLUMNS.split(","), extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(map(_make_row, objects))


def _make_row(record: ObjectRecord) -> ObjectRecord:
    row: ObjectRecord = record | {"frame_id": None}  # The record's `frame_id` is the camera's, not the location's.
    if location := record.get("location"):
        row |= location
        row["x"], row["y"], row["z"] = location["position"]
        row["size_x"], row["size_y"], row["size_z"] = location["size"]
    for column in ("first_seen", "last_seen"):
        if row.get(column) is not None:
            row[column] = datetime.fromtimestamp(row[column], timezone.utc).isoformat(timespec="seconds")
    return {column: _escape_formula(value) if isinstance(value, str) else value for column, value in row.items()}


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
