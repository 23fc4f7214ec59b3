"""Measures the regions of a key frame as rays in the fixed frame and, with depth, as ranges along them."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import Boxes, FloatArray, Masks, Points, Scores
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.geometry import Sensing, has_same_aspect_ratio, measure_regions
from kod_proposals.observation.view_quality import is_untruncated

# A measurement's weight.
SCORE_OFFSET = 0.01  # Keeps the weight positive at a score of 0.
TRUNCATED_WEIGHT = 0.2  # The factor for a box at the frame's edge.
BEARING_ONLY_WEIGHT = 0.1  # The factor for a region without depth.
MIN_WEIGHTING_DEPTH_M = 0.5  # Beyond this, the weight is inversely proportional to the depth.

MIN_THICKNESS_RATIO = 0.4  # Relative to the shorter side. One view shows only the front of an object.


@dataclass
class BearingRangeMeasurements(StructOfArrays):
    """One measurement for each of N regions, in the fixed frame."""

    origins: Points  # (N, 3): the camera's position.
    directions: Points  # (N, 3): unit vectors.
    ranges: FloatArray  # (N,): metres to the visible surface, or NaN where unknown.
    spans: FloatArray  # (N,): the geometric mean of width and height, per metre of range.
    extents: FloatArray  # (N, 3): the size along the fixed frame's axes, per metre of range.
    weights: FloatArray  # (N,): 0 for no measurement.


def measure_bearings_and_ranges(
    boxes: Boxes, masks: Masks, scores: Scores, image_shape: tuple[int, ...], sensing: Sensing
) -> BearingRangeMeasurements | None:
    """Measure the regions of an image. Return None unless `sensing` has a pose and a camera model that fits."""
    if sensing.pose is None or sensing.lens is None or not has_same_aspect_ratio(sensing.lens.image_shape, image_shape):
        return None
    rays, sizes, depths_m = measure_regions(boxes, masks, image_shape, sensing.lens, sensing.depth)
    ray_lengths = np.linalg.norm(rays, axis=1)
    sizes[:, 2] = np.maximum(sizes[:, 2], MIN_THICKNESS_RATIO * sizes[:, :2].min(1))
    sizes /= ray_lengths[:, None]

    truncation_factors = np.where(is_untruncated(boxes, image_shape), 1, TRUNCATED_WEIGHT)
    depth_factors = np.where(depths_m > 0, 1, BEARING_ONLY_WEIGHT)
    weights = (scores + SCORE_OFFSET) ** 2 * truncation_factors * depth_factors
    # The errors from depth and pose are smaller at close range.
    weights /= np.nan_to_num(depths_m, nan=1).clip(MIN_WEIGHTING_DEPTH_M)

    rotation = sensing.pose.matrix[:3, :3]
    return BearingRangeMeasurements(
        origins=np.tile(sensing.pose.matrix[:3, 3], (len(boxes), 1)),
        directions=rays / ray_lengths[:, None] @ rotation.T,
        ranges=depths_m * ray_lengths,
        spans=np.sqrt(sizes[:, 0] * sizes[:, 1]),
        extents=np.sqrt(sizes**2 @ rotation.T**2),
        weights=weights,
    )
