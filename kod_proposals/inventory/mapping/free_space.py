"""Whether a depth image shows a place as empty. Only what is seen *through* the place proves that."""

import cv2
import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.geometry import Viewpoint
from kod_proposals.inventory.mapping.position_estimation import PositionEstimates

EMPTY, UNOBSERVED, OCCUPIED = 1, 0, -1
MAX_DEPTH_M = 4.0  # Metres.
_DISC = 0.2 * np.array([(0, 0), *((np.cos(angle), np.sin(angle)) for angle in np.arange(8) * np.pi / 4)])  # Diameters.


def classify_occupancy(places: PositionEstimates, viewpoint: Viewpoint, depth: Array) -> Array:
    """EMPTY, UNOBSERVED or OCCUPIED for each place. `depth` is in metres, and 0 where it is unknown."""
    diameters = places.diameters[:, None]
    disc = places.positions[:, None] + diameters[..., None] * (_DISC @ viewpoint.matrix[:3, :2].T)
    shares, expected = viewpoint.project_points(disc)
    inside = np.isfinite(shares).all(2) & (expected < MAX_DEPTH_M)
    x, y = (np.nan_to_num(shares) * depth.shape[::-1]).astype(int).transpose(2, 0, 1)
    measured = np.where(inside, depth[y, x], 0)
    beyond, margin = measured - expected, 0.02 + 0.01 * expected + 0.15 * diameters
    valid = measured > 0
    empty = (valid & (beyond > margin)).sum(1) >= 7
    occupied = (valid & (beyond <= margin) & (beyond > -margin - diameters)).sum(1) >= 5
    return np.where(empty, EMPTY, np.where(occupied, OCCUPIED, UNOBSERVED))


def downsample_depth(depth: Array, side: int = 160) -> Array:
    """A sensor's depth in metres, with at most this many pixels on its long side."""
    step = max(1, round(max(depth.shape) / side))
    metres = depth[step // 2 :: step, step // 2 :: step] * np.float32(0.001 if depth.dtype.kind == "u" else 1)
    return cv2.patchNaNs(np.where(metres < 65, metres, 0).astype(np.float32).clip(0), 0)
