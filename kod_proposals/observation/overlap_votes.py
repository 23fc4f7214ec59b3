"""Overlap votes: the evidence from one frame on which of its regions are the same object."""

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, FloatMatrix, Scores
from kod_proposals.core.boxes import intersection_over_area, iou

# Two candidates are merged when their votes sum to 1.
DUPLICATE_VOTE = 0.5  # Multiplied by the IoU.
DISJOINT_VOTE = -1.0
UNCONFIRMED_VOTE_WEIGHT = 0.05  # Scales DISJOINT_VOTE for a track without a proposal, which may have drifted.

DISJOINT_OVERLAP_THRESHOLD = 0.3  # Boxes are disjoint if their intersection is below this fraction of the smaller one.

# Two regions that both have confident proposals, such as a mouse and its pad, need a higher IoU to be duplicates.
CONFIDENT_OBJECTNESS_THRESHOLD = 0.3
CONFIDENT_IOU_MARGIN = 0.2


def are_disjoint(boxes: Boxes) -> BoolArray:
    """Return for each pair (N, N) whether less than DISJOINT_OVERLAP_THRESHOLD of either box lies in the other."""
    contained_fractions = intersection_over_area(boxes, boxes)
    return np.maximum(contained_fractions, contained_fractions.T) < DISJOINT_OVERLAP_THRESHOLD


def compute_overlap_votes(boxes: Boxes, objectness: Scores, copy_overlap: float) -> FloatMatrix:
    """Return a vote for each pair (N, N): positive above an IoU of `copy_overlap`, negative if disjoint, else 0."""
    overlaps = iou(boxes, boxes)
    min_objectness = np.minimum.outer(objectness, objectness)
    iou_thresholds = copy_overlap + CONFIDENT_IOU_MARGIN * (min_objectness > CONFIDENT_OBJECTNESS_THRESHOLD)
    duplicate_votes = DUPLICATE_VOTE * overlaps * (overlaps > iou_thresholds)
    disjoint_votes = DISJOINT_VOTE * np.where(min_objectness > 0, 1, UNCONFIRMED_VOTE_WEIGHT)
    votes = np.where(are_disjoint(boxes), disjoint_votes, duplicate_votes)
    np.fill_diagonal(votes, 0)
    return votes
