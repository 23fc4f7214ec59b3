"""The checks that detect a tracking failure, whether or not the tracked region is an object."""

import cv2
import numpy as np

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import BoolArray, Boxes, GreyImage, IntArray
from kod_proposals.core.boxes import compute_areas, expand_boxes, sum_over_boxes
from kod_proposals.core.images import THUMBNAIL_STRIDE_PX
from kod_proposals.core.paths import expand_user_path
from kod_proposals.parameters import TrackerParameters
from kod_proposals.tracking.track_state import TrackState
from kod_proposals.tracking.tracks import Tracks

MIN_TRACK_SIDE_PX = 8
IGNORE_MASK_SIDE_PX = 256
MIN_EDGE_GREY_LEVELS = 4
TEXTURE_MARGIN_FRACTION = 0.1  # Of a box's width and height, so that the object's outline counts as an edge.


class IgnoreMask:
    """The part of the frame where nothing is tracked: the white pixels of an image that is stretched over the frame."""

    def __init__(self, path: str) -> None:
        """Read the image at `path`. An empty `path` ignores nothing."""
        self._integral_image: IntArray | None = None
        if path:
            is_white = read_image(expand_user_path(path)).max(2) > 127
            resized = cv2.resize(is_white.view(np.uint8), (IGNORE_MASK_SIDE_PX, IGNORE_MASK_SIDE_PX))
            self._integral_image = cv2.integral(resized)

    def are_ignored(self, boxes: Boxes, image_shape: tuple[int, ...]) -> BoolArray:
        """Return whether more than half of each box, in an image of `image_shape`, is masked."""
        if self._integral_image is None:
            return np.zeros(len(boxes), bool)
        scaled_boxes = boxes * IGNORE_MASK_SIDE_PX / np.tile(image_shape[1::-1], 2)
        masked_areas, areas = sum_over_boxes(self._integral_image, scaled_boxes)
        return 2 * masked_areas > areas


def are_textureless(boxes: Boxes, thumbnail: GreyImage) -> BoolArray:
    """Return whether each box has no edge in or around it, as on a bare wall or with a covered lens.

    `boxes` are in pixels of the working resolution.
    """
    is_edge = cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, None) >= MIN_EDGE_GREY_LEVELS
    thumbnail_boxes = expand_boxes(boxes, TEXTURE_MARGIN_FRACTION) / THUMBNAIL_STRIDE_PX
    edge_counts, _ = sum_over_boxes(cv2.integral(is_edge.view(np.uint8)), thumbnail_boxes)
    return edge_counts == 0


def are_consistent(
    state: TrackState, tracks: Tracks, image_shape: tuple[int, ...], elapsed_s: float, parameters: TrackerParameters
) -> BoolArray:
    """Return whether each track passes all consistency checks, `elapsed_s` after the previous measurement.

    A track's speed is relative to the scene's motion, in image widths per second.
    """
    motions = state.accumulated_motions
    predicted_centres = motions[:, :, :2] @ state.previous_poses[:, :, 2:] + motions[:, :, 2:]
    speeds = np.linalg.norm(state.poses[:, :, 2] - predicted_centres[:, :, 0], axis=1) / image_shape[1] / elapsed_s
    return (
        (compute_areas(state.boxes) <= parameters.max_area * image_shape[0] * image_shape[1])
        & ((speeds <= parameters.max_speed) | state.proposed)
        & (tracks.get_feature("confidence") >= parameters.min_confidence)
        & (tracks.get_feature("backward_confidence") >= parameters.min_confidence)
        & (tracks.get_feature("convexity") >= parameters.min_convexity)
        & (tracks.get_feature("backward_overlap") >= parameters.min_backward_overlap)
    )
