"""Runs stages on synthetic input, so that their kernels are compiled before a node reports that it is ready.

Each function imports its stage, so that a node loads only the kernels that it uses.
"""

import numpy as np

from kod_proposals.core.boxes import iou, non_max_suppression, to_boxes
from kod_proposals.parameters import TrackerParameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.sensing.frames import Framer

_TILE_COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
WARM_UP_IMAGE = np.kron(_TILE_COLOURS, np.ones((20, 20, 1), np.uint8))
WARM_UP_BOXES = to_boxes([(0, 0, 20, 20), (40, 20, 20, 20), (80, 80, 40, 20)])


def warm_up_tracker() -> None:
    """Compile the tracker's kernels. The image moves and the proposals arrive a frame late, as on a live camera."""
    from kod_proposals.tracking.tracker import Tracker

    framer = Framer(0)
    tracker = Tracker(TrackerParameters())
    for frame_number in range(4):
        tracker.accept(max(frame_number - 1, 0), Proposals.from_boxes(WARM_UP_BOXES, [1, 1, 1]))
        tracker.update(framer.update(np.roll(WARM_UP_IMAGE, 4 * frame_number, axis=1), 0))


def warm_up_consolidator() -> None:
    """Compile the consolidator's kernels."""
    from kod_proposals.inventory.association.layout_alignment import align_by_layout

    box_count = len(WARM_UP_BOXES)
    align_by_layout(WARM_UP_BOXES, WARM_UP_BOXES, np.eye(box_count, dtype=np.float32), np.zeros(box_count, bool))
    iou(WARM_UP_BOXES, WARM_UP_BOXES)
    non_max_suppression(WARM_UP_BOXES, np.ones(box_count), 0.5)
