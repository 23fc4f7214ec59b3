"""Reads and writes the JSON file of `kod propose`."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kod_proposals.core.array_types import Boxes
from kod_proposals.core.atomic_write import write_atomically
from kod_proposals.core.boxes import to_boxes
from kod_proposals.errors import InputError
from kod_proposals.proposing.proposals import Proposals

PROPOSAL_FILE_SIGNATURE = r'\A\[\n(\{"file_name": ".*", "bbox": \[.*\], "score": [^,]*\},?\n|\n\]\n\Z)'


def write_proposals(path: Path, images: Iterable[tuple[str, Proposals]]) -> None:
    """Write one JSON object per line for each proposal. `images` yields file names with their proposals."""
    lines = []
    for file_name, proposals in images:
        boxes = proposals.boxes.round(1).tolist()
        scores = proposals.scores.round(6).tolist()
        for box, score in zip(boxes, scores, strict=True):
            lines.append(json.dumps({"file_name": file_name, "bbox": box, "score": score}))
    with write_atomically(path, PROPOSAL_FILE_SIGNATURE) as staged_path:
        staged_path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def read_proposals(path: Path) -> dict[str, Boxes]:
    """Return each image's boxes in descending order of score, keyed by the stem of its file name."""
    boxes_by_image = defaultdict(list)
    try:
        for row in sorted(json.loads(path.read_bytes()), key=lambda row: -row["score"]):
            boxes_by_image[Path(row["file_name"]).stem].append(row["bbox"])
        return {image_name: to_boxes(boxes) for image_name, boxes in boxes_by_image.items()}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a JSON list of file_name, bbox and score: {error!r}") from error
