"""Ranks the transferred boxes, so that every prefix of the ranking is a good set of proposals."""

import numpy as np

from kod_proposals.core.array_types import Boxes, FloatArray, FloatMatrix, Indices, Scores
from kod_proposals.core.boxes import iou, non_max_suppression
from kod_proposals.core.jit import kernel

MAX_BOX_COUNT = 1500  # The cost of selection by coverage is quadratic in the box count.
DUPLICATE_IOU_THRESHOLD = 0.7
MIN_COVERAGE_GAIN = 1e-12


def select_by_suppression(boxes: Boxes, weights: FloatArray, max_count: int) -> tuple[Boxes, Scores]:
    """Select as the paper does: in descending order of weight, without duplicates. Return the boxes and scores."""
    selected = non_max_suppression(boxes, weights, DUPLICATE_IOU_THRESHOLD, max_count)
    return boxes[selected], weights[selected] / weights.max(initial=1e-9)


def select_by_coverage(boxes: Boxes, weights: FloatArray, max_count: int) -> tuple[Boxes, Scores]:
    """Treat `boxes` as weighted samples of the objects, and greedily maximise their average best overlap (ABO).

    Return the selected boxes and their scores.
    """
    top_rows = np.argsort(-weights, kind="stable")[:MAX_BOX_COUNT]
    top_boxes = boxes[top_rows]
    selected, gains = maximise_coverage(iou(top_boxes, top_boxes), weights[top_rows], max_count)
    return top_boxes[selected], np.sqrt(gains / gains.max(initial=1e-9))


@kernel
def maximise_coverage(overlaps: FloatMatrix, weights: FloatArray, max_count: int) -> tuple[Indices, FloatArray]:
    """Greedily select rows to maximise sum_j weights[j] max_row overlaps[row, j]. Return them and their gains.

    This is the lazy greedy algorithm: gains only decrease, so a stale gain is an upper bound.
    """
    gain_bounds = np.full(len(overlaps), np.inf)
    best_overlaps = np.zeros(len(weights))
    selected = np.empty(max_count, np.int64)
    gains = np.empty(max_count)
    count = 0
    while count < min(max_count, len(overlaps)):
        row = gain_bounds.argmax()
        gain = 0.0
        for column in range(len(weights)):
            gain += weights[column] * max(overlaps[row, column] - best_overlaps[column], 0.0)
        gain_bounds[row] = gain
        if gain >= gain_bounds.max():
            if gain <= MIN_COVERAGE_GAIN:
                break
            for column in range(len(weights)):
                best_overlaps[column] = max(best_overlaps[column], overlaps[row, column])
            selected[count] = row
            gains[count] = gain
            gain_bounds[row] = 0.0
            count += 1
    return selected[:count], gains[:count]
