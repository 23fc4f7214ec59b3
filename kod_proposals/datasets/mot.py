"""Reads MOT text: the rows `frame,id,x,y,w,h[,considered]`, which count frames and pixels from 1."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from kod_proposals.core.boxes import compute_areas, to_boxes
from kod_proposals.datasets.image_labels import ImageLabels, is_large_enough
from kod_proposals.io.text_tables import read_column_names, read_table_rows


def read_mot(path: Path) -> dict[str, ImageLabels]:
    """Return the labels by zero-based frame number, formatted with six digits."""
    column_names = read_column_names(path)
    if column_names and len(column_names) > 5 and not column_names[0].startswith("frame"):
        raise ValueError(f"its first column is '{column_names[0]}', but MOT text is 'frame,id,x,y,w,h'")
    rows_by_frame = defaultdict(list)
    for line_number, cells in read_table_rows(path):
        try:
            frame, track_id, x, y, width, height = map(float, cells[:6])
            considered = float(cells[6]) if len(cells) > 6 else 1.0
        except ValueError as error:
            raise ValueError(f"line {line_number} is not 'frame,id,x,y,w,h': {error}") from None
        if frame < 1:
            raise ValueError(f"line {line_number} has frame {frame:g}, but MOT text counts frames from 1")
        rows_by_frame[int(frame) - 1].append((track_id, x - 1, y - 1, width, height, considered))
    if not rows_by_frame:
        raise ValueError("it has no rows")
    return {f"{frame:06d}": _build_frame_labels(rows) for frame, rows in rows_by_frame.items()}


def _build_frame_labels(rows: list[tuple[float, float, float, float, float, float]]) -> ImageLabels:
    table = np.array(rows)
    boxes = to_boxes(table[:, 1:5])
    names = [str(int(track_id)) for track_id in table[:, 0]]
    is_considered = table[:, 5] != 0
    return ImageLabels(boxes, names, is_large_enough(boxes, compute_areas(boxes)) & is_considered)
