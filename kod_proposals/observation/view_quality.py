"""View quality: how useful each view of an object is to a recogniser."""

from typing import Protocol

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, BoolArray, Boxes, FloatArray, GreyImage, Scores
from kod_proposals.core.boxes import compute_areas, intersection_over_area
from kod_proposals.core.images import compute_box_scale
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.tracks import Tracks

# Truncation. A box's clearance is its distance from the frame's edge, as a fraction of the frame's long side.
TRUNCATED_CLEARANCE = 0.008  # Up to this, a box counts as truncated.
SAFE_CLEARANCE = 0.1  # Below this, a box may be only the visible part of its object.
TRUNCATED_QUALITY_FACTOR = 0.25
NEAR_EDGE_QUALITY_FACTOR = 0.54  # At TRUNCATED_CLEARANCE. The factor rises linearly to 1 at SAFE_CLEARANCE.

# Occlusion.
OCCLUSION_WEIGHT = 0.5  # The fraction of its quality that an entirely covered view loses.
MIN_OCCLUDER_OBJECTNESS_RATIO = 0.7  # A region with less of the other's objectness counts as a part of it.

COARSE_GRADIENT_STEP_PX = 4


class ViewRater(Protocol):
    """A strategy for the `view` parameter."""

    def rate_views(self, frame: Frame, tracks: Tracks, scores: Scores) -> Scores:
        """Return a quality for each track. A candidate's best view is that of the highest quality."""


class ScoreRater:
    """Prefers the view with the highest SVM score, as in Horbert et al."""

    def rate_views(self, frame: Frame, tracks: Tracks, scores: Scores) -> Scores:
        return scores


class UsabilityRater:
    """Prefers the view with the highest `compute_usability`."""

    def rate_views(self, frame: Frame, tracks: Tracks, scores: Scores) -> Scores:
        # A box that proposals have confirmed repeatedly is more reliable than one with a single high score.
        return compute_usability(frame, tracks.boxes, tracks.get_feature("objectness")) * tracks.get_feature("support")


VIEW_RATERS: dict[str, ViewRater] = {"usable": UsabilityRater(), "svm": ScoreRater()}


def is_untruncated(boxes: Boxes, image_shape: tuple[int, ...]) -> BoolArray:
    """Return for each box whether it is clear of the image's edge."""
    return _compute_clearances(boxes, image_shape) > TRUNCATED_CLEARANCE


def compute_usability(frame: Frame, boxes: Boxes, objectness: Scores) -> Scores:
    """Return a quality for each box that is higher for a confident, untruncated, large, sharp and unoccluded view."""
    relative_sizes = np.sqrt(compute_areas(boxes)) / max(frame.image.shape)
    sharpness = _compute_sharpness(boxes * compute_box_scale(frame.image, frame.small), frame.small)
    edge_factors = np.interp(
        _compute_clearances(boxes, frame.image.shape),
        (TRUNCATED_CLEARANCE, SAFE_CLEARANCE),
        (NEAR_EDGE_QUALITY_FACTOR, 1),
        left=TRUNCATED_QUALITY_FACTOR,
    )
    occlusion_factors = 1 - OCCLUSION_WEIGHT * _compute_occluded_fractions(boxes, objectness)
    return objectness * edge_factors * np.sqrt(relative_sizes * sharpness) * occlusion_factors


def _compute_clearances(boxes: Boxes, image_shape: tuple[int, ...]) -> FloatArray:
    top_left_gaps = boxes[:, :2]
    bottom_right_gaps = image_shape[1::-1] - boxes[:, :2] - boxes[:, 2:]
    return np.minimum(top_left_gaps, bottom_right_gaps).min(1) / max(image_shape)


def _compute_occluded_fractions(boxes: Boxes, objectness: Scores) -> FloatArray:
    """Return the largest fraction of each box that a nearer one covers. A box whose bottom is lower is nearer."""
    bottoms = boxes[:, 1] + boxes[:, 3]
    is_occluder = (bottoms > bottoms[:, None]) & (objectness > MIN_OCCLUDER_OBJECTNESS_RATIO * objectness[:, None])
    return (intersection_over_area(boxes, boxes) * is_occluder).max(1, initial=0)


def _compute_sharpness(boxes: Boxes, image: BgrImage) -> FloatArray:
    """Return each box's ratio of fine to coarse gradients along the more blurred axis, from 0 to about 1."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    step = COARSE_GRADIENT_STEP_PX
    sharpness = np.zeros(len(boxes))
    for row, (x, y, width, height) in enumerate(boxes.astype(int).tolist()):
        patch: GreyImage = grey[y : y + height, x : x + width]
        if min(patch.shape) > step:
            vertical_ratio = cv2.norm(patch[1:], patch[:-1]) / (cv2.norm(patch[step:], patch[:-step]) + 1)
            horizontal_ratio = cv2.norm(patch[:, 1:], patch[:, :-1]) / (cv2.norm(patch[:, step:], patch[:, :-step]) + 1)
            sharpness[row] = 2 * min(vertical_ratio, horizontal_ratio)
    return sharpness
