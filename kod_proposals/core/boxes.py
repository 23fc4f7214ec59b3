"""Operations on boxes, as rows of x, y, width and height. Pixel (0, 0) covers the square from (0, 0) to (1, 1)."""

import numpy as np

from kod_proposals.core.array_types import (
    Box,
    Boxes,
    FloatArray,
    FloatMatrix,
    Indices,
    IntArray,
    NumericArray,
    Points,
    Scores,
)
from kod_proposals.core.jit import inline_kernel, kernel

MIN_DIVISOR_AREA_PX2 = 1e-9  # Avoids a division by zero for an empty box.

# An octagon in the unit square: a rotated box's corners overstate most objects, and an ellipse understates them.
_UNIT_OCTAGON = np.array([(0.2, 0), (0.8, 0), (1, 0.2), (1, 0.8), (0.8, 1), (0.2, 1), (0, 0.8), (0, 0.2)])


def to_boxes(boxes: object) -> Boxes:
    """Convert one box, or any array-like of boxes, to a contiguous (N, 4) float64 array."""
    return np.ascontiguousarray(boxes, np.float64).reshape(-1, 4)


def compute_areas(boxes: Boxes) -> FloatArray:
    """Return the areas (...) of `boxes` (..., 4)."""
    return boxes[..., 2] * boxes[..., 3]


def compute_centres(boxes: Boxes) -> Points:
    """Return the centres (..., 2) of `boxes` (..., 4)."""
    return boxes[..., :2] + boxes[..., 2:] / 2


def compute_bounding_boxes(points: Points) -> Boxes:
    """Return the bounding box (..., 4) of each set of P `points` (..., P, 2)."""
    top_left = points.min(-2)
    return np.concatenate([top_left, points.max(-2) - top_left], -1)


def clip_boxes(boxes: Boxes, width: float, height: float) -> Boxes:
    """Return the part of each box that lies in an image of `width` by `height` pixels."""
    top_left = np.clip(boxes[..., :2], 0, (width, height))
    bottom_right = np.clip(boxes[..., :2] + boxes[..., 2:], 0, (width, height))
    return np.concatenate([top_left, bottom_right - top_left], -1)


def expand_boxes(boxes: Boxes, margin_fraction: float) -> Boxes:
    """Add a margin on every side of each box, as a fraction of its width and height."""
    sizes = boxes[..., 2:]
    return np.concatenate([boxes[..., :2] - margin_fraction * sizes, (1 + 2 * margin_fraction) * sizes], -1)


def sum_over_boxes(integral_image: NumericArray, boxes: Boxes) -> tuple[NumericArray, IntArray]:
    """Return the sum over the pixels that each box touches, and their count, from an (H + 1, W + 1) integral image."""
    image_size = np.subtract(integral_image.shape[::-1], 1)
    x0, y0 = boxes[:, :2].astype(int).clip(0, image_size).T
    x1, y1 = np.ceil(boxes[:, :2] + boxes[:, 2:] - 1e-6).astype(int).clip(0, image_size).T
    sums = integral_image[y1, x1] - integral_image[y0, x1] - integral_image[y1, x0] + integral_image[y0, x0]
    return sums, (x1 - x0) * (y1 - y0)


def warp_boxes(boxes: Boxes, matrix: FloatArray) -> Boxes:
    """Return the boxes of the same objects after an affine transform (2, 3) or a homography (3, 3).

    With a leading axis of length N, `matrix` holds one transform for each box.
    """
    points = boxes[:, None, :2] + _UNIT_OCTAGON * boxes[:, None, 2:]
    points = points @ matrix[..., :2].swapaxes(-1, -2) + matrix[..., None, :, 2]
    if points.shape[-1] == 3:
        points = points[..., :2] / np.maximum(points[..., 2:], 1e-6)
    return compute_bounding_boxes(points)


def fit_local_similarity_transforms(boxes: Boxes, source: Points, target: Points, weights: FloatArray) -> FloatArray:
    """Fit a similarity transform (N, 2, 3) for each box that maps the `source` points to the `target` points (P, 2).

    A point's weight is its entry of `weights` (P,), attenuated by its squared distance from the box.
    """
    # With points as complex numbers, a rotation and a scaling are one multiplication.
    centres = compute_centres(boxes) @ (1, 1j)
    source_points = source @ (1, 1j)
    target_points = target @ (1, 1j)
    local_weights = weights / (np.abs(centres[:, None] - source_points) ** 2 + compute_areas(boxes)[:, None])
    local_weights /= local_weights.sum(1, keepdims=True)

    source_centroids = local_weights @ source_points
    target_centroids = local_weights @ target_points
    source_offsets = source_points - source_centroids[:, None]
    target_offsets = target_points - target_centroids[:, None]
    covariances = (local_weights * target_offsets * source_offsets.conj()).sum(1)
    variances = (local_weights * np.abs(source_offsets) ** 2).sum(1)
    factors = covariances / (variances + 1e-9)
    shifts = target_centroids - factors * source_centroids
    matrices = np.array([[factors.real, -factors.imag, shifts.real], [factors.imag, factors.real, shifts.imag]])
    return matrices.transpose(2, 0, 1)


@inline_kernel
def _compute_intersection_area(first: Box, second: Box) -> float:
    width = min(first[0] + first[2], second[0] + second[2]) - max(first[0], second[0])
    height = min(first[1] + first[3], second[1] + second[3]) - max(first[1], second[1])
    return max(width, 0.0) * max(height, 0.0)


@inline_kernel
def _compute_pair_iou(first: Box, second: Box) -> float:
    intersection = _compute_intersection_area(first, second)
    return intersection / max(first[2] * first[3] + second[2] * second[3] - intersection, MIN_DIVISOR_AREA_PX2)


@kernel
def _compute_intersection_areas(first: Boxes, second: Boxes) -> FloatMatrix:
    intersections = np.empty((len(first), len(second)))
    for row in range(len(first)):
        for column in range(len(second)):
            intersections[row, column] = _compute_intersection_area(first[row], second[column])
    return intersections


def iou(first: object, second: object) -> FloatMatrix:
    """Return the intersection over union (N, M) of each of N `first` boxes with each of M `second` boxes."""
    first_boxes = to_boxes(first)
    second_boxes = to_boxes(second)
    intersections = _compute_intersection_areas(first_boxes, second_boxes)
    unions = compute_areas(first_boxes)[:, None] + compute_areas(second_boxes) - intersections
    return intersections / np.maximum(unions, MIN_DIVISOR_AREA_PX2)


def intersection_over_area(first: Boxes, second: Boxes) -> FloatMatrix:
    """Return the fraction (N, M) of each of N `first` boxes that lies in each of M `second` boxes."""
    intersections = _compute_intersection_areas(to_boxes(first), to_boxes(second))
    return intersections / np.maximum(compute_areas(first), MIN_DIVISOR_AREA_PX2)[:, None]


def non_max_suppression(boxes: Boxes, scores: Scores, iou_threshold: float, limit: int | None = None) -> Indices:
    """Return the indices of at most `limit` boxes, in descending order of score.

    A box is suppressed if its IoU with a selected box of a higher score exceeds `iou_threshold`.
    """
    order = np.argsort(-scores, kind="stable")
    max_count = len(boxes) if limit is None else limit
    return order[_suppress_sorted_boxes(to_boxes(boxes[order]), float(iou_threshold), max_count)]


@kernel
def _suppress_sorted_boxes(boxes: Boxes, iou_threshold: float, max_count: int) -> Indices:
    selected_indices = np.empty(min(max_count, len(boxes)), np.int64)
    selected_count = 0
    for index in range(len(boxes)):
        if selected_count == max_count:
            break
        for selected_index in selected_indices[:selected_count]:
            if _compute_pair_iou(boxes[index], boxes[selected_index]) > iou_threshold:
                break
        else:
            selected_indices[selected_count] = index
            selected_count += 1
    return selected_indices[:selected_count]
