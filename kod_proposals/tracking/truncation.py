"""Boxes that the image border truncates. On a truncated side, the object may extend any distance beyond its box."""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, FloatArray, FloatMatrix

TruncatedSides: TypeAlias = BoolArray
"""(N, 4) bool: whether each box is truncated at the left, top, right and bottom."""

_Extents: TypeAlias = FloatArray
"""(..., 4) float: -left, -top, right and bottom, so that a larger value is farther out on every side."""

BORDER_WIDTH_PX = 4


def _to_extents(boxes: Boxes) -> _Extents:
    return np.hstack([-boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _compute_extent_areas(extents: _Extents) -> FloatArray:
    return np.maximum(extents[..., 0] + extents[..., 2], 0) * np.maximum(extents[..., 1] + extents[..., 3], 0)


def find_truncated_sides(boxes: Boxes, image_shape: tuple[int, ...]) -> TruncatedSides:
    """Return which sides of each box lie within BORDER_WIDTH_PX of the image border, or beyond it."""
    return _to_extents(boxes) > np.array([0, 0, image_shape[1], image_shape[0]]) - BORDER_WIDTH_PX


def compute_truncated_iou(boxes: Boxes, truncated_sides: TruncatedSides, other_boxes: Boxes) -> FloatMatrix:
    """Return the IoU (N, M) of `boxes` with `other_boxes`, ignoring the area beyond the truncated sides of `boxes`."""
    extents = _to_extents(boxes)[:, None]
    other_extents = _to_extents(other_boxes)
    intersection_extents = np.minimum(extents, other_extents)
    intersections = _compute_extent_areas(intersection_extents)
    other_areas = _compute_extent_areas(np.where(truncated_sides[:, None], intersection_extents, other_extents))
    return intersections / (_compute_extent_areas(extents) + other_areas - intersections + 1e-9)


def move_boxes_towards(boxes: Boxes, truncated_sides: TruncatedSides, targets: Boxes, fractions: FloatArray) -> Boxes:
    """Interpolate each box towards its target by `fractions` (N, 1). A truncated side moves outwards in full."""
    extents = _to_extents(boxes)
    target_extents = _to_extents(targets)
    side_fractions = np.where(truncated_sides & (target_extents > extents), 1, fractions)
    moved = extents + side_fractions * (target_extents - extents)
    return np.hstack([-moved[:, :2], moved[:, :2] + moved[:, 2:]])
