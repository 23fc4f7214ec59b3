"""The history of one link of a transform tree: a child frame's pose in its parent over time.

Transforms are tuples of floats instead of arrays, because tf messages are small and frequent.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from kod_proposals.core.array_types import Matrix4
from kod_proposals.sensing.timestamps import NS_PER_SECOND

RigidTransform = tuple[float, ...]
"""The translation x, y and z in metres, followed by a unit quaternion as x, y, z and w."""

MIN_QUATERNION_NORM = 0.9
MAX_QUATERNION_NORM = 1.1
MAX_TRANSLATION_M = 1e8  # Larger than any map, and far from an overflow.

MAX_INTERPOLATION_GAP_NS = NS_PER_SECOND
MAX_NEAREST_SAMPLE_OFFSET_NS = NS_PER_SECOND // 20  # Applies where interpolation is not possible.
CLOCK_RESET_THRESHOLD_NS = NS_PER_SECOND  # A larger step backwards means that a bag has looped or a clock was set.
MIN_SLERP_ANGLE_RAD = 1e-6  # Up to this, quaternions are interpolated linearly.
# Faster motion between two samples is a relocalisation.
MAX_LINEAR_SPEED_M_PER_S = 20.0
MAX_ANGULAR_SPEED_RAD_PER_S = 15.0


def make_rigid_transform(values: Sequence[float]) -> RigidTransform | None:
    """Return the seven `values` with the quaternion normalised, or None if they are not a rigid transform."""
    translation = values[:3]
    quaternion = values[3:]
    norm = math.hypot(*quaternion)
    # NaN fails both comparisons.
    if not (MIN_QUATERNION_NORM < norm < MAX_QUATERNION_NORM and math.hypot(*translation) < MAX_TRANSLATION_M):
        return None
    return (*translation, *(component / norm for component in quaternion))


def to_matrix(transform: RigidTransform) -> Matrix4:
    """Convert `transform` to a homogeneous matrix."""
    tx, ty, tz, x, y, z, w = transform
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), tx],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), ty],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), tz],
            [0, 0, 0, 1],
        ]
    )


def interpolate_transforms(
    start: RigidTransform, end: RigidTransform, fraction: float, interval_s: float
) -> RigidTransform:
    """Interpolate between two transforms that are `interval_s` apart, linearly and by slerp.

    Across a relocalisation, return the one that is nearer in time, because the camera was never in between.
    """
    cosine = sum(a * b for a, b in zip(start[3:], end[3:], strict=True))
    half_angle = math.acos(min(abs(cosine), 1))
    distance_m = math.dist(start[:3], end[:3])
    if distance_m > MAX_LINEAR_SPEED_M_PER_S * interval_s or 2 * half_angle > MAX_ANGULAR_SPEED_RAD_PER_S * interval_s:
        return start if fraction < 0.5 else end
    start_weight = 1 - fraction
    end_weight = fraction
    if half_angle > MIN_SLERP_ANGLE_RAD:
        start_weight = math.sin(start_weight * half_angle) / math.sin(half_angle)
        end_weight = math.sin(end_weight * half_angle) / math.sin(half_angle)
    end_weight = math.copysign(end_weight, cosine)  # Selects the shorter arc.
    translation = (a + fraction * (b - a) for a, b in zip(start[:3], end[:3], strict=True))
    quaternion = (start_weight * a + end_weight * b for a, b in zip(start[3:], end[3:], strict=True))
    return (*translation, *quaternion)


class TransformHistory:
    """The samples of one link, sorted by stamp. Retains at least the last `capacity`, and at most twice as many."""

    def __init__(self, parent_frame_id: str, is_static: bool = False, capacity: int = 2000) -> None:
        self.parent_frame_id = parent_frame_id
        self.is_static = is_static
        self.has_moved = False
        self._capacity = capacity
        self._stamps_ns: list[int] = []
        self._transforms: list[RigidTransform] = []

    def add_sample(self, stamp_ns: int, transform: RigidTransform) -> None:
        """Insert a sample. It replaces one with the same stamp and, after a clock reset, all later ones."""
        if self.is_static:
            self._stamps_ns = [stamp_ns]
            self._transforms = [transform]
            return
        if self._transforms and transform != self._transforms[-1]:
            self.has_moved = True
        stamps_ns = self._stamps_ns
        is_clock_reset = bool(stamps_ns) and stamp_ns < stamps_ns[-1] - CLOCK_RESET_THRESHOLD_NS
        start = bisect_left(stamps_ns, stamp_ns)
        stop = len(stamps_ns) if is_clock_reset else bisect_right(stamps_ns, stamp_ns)
        stamps_ns[start:stop] = [stamp_ns]
        self._transforms[start:stop] = [transform]
        if len(stamps_ns) > 2 * self._capacity:
            del stamps_ns[: self._capacity]
            del self._transforms[: self._capacity]

    def get_latest(self, stamp_ns: int) -> RigidTransform:
        """Return the last sample at or before `stamp_ns`, or the first sample if all are later."""
        return self._transforms[max(bisect_right(self._stamps_ns, stamp_ns) - 1, 0)]

    def interpolate_at(self, stamp_ns: int) -> RigidTransform | None:
        """Interpolate between the samples around `stamp_ns`. Fall back to a single nearby sample, and then to None."""
        stamps_ns = self._stamps_ns
        next_index = bisect_left(stamps_ns, stamp_ns)
        previous_index = next_index - 1
        if 0 < next_index < len(stamps_ns):
            gap_ns = stamps_ns[next_index] - stamps_ns[previous_index]
            if gap_ns <= MAX_INTERPOLATION_GAP_NS:
                fraction = (stamp_ns - stamps_ns[previous_index]) / gap_ns
                return interpolate_transforms(
                    self._transforms[previous_index], self._transforms[next_index], fraction, gap_ns / NS_PER_SECOND
                )
        neighbour_indices = [index for index in (previous_index, next_index) if 0 <= index < len(stamps_ns)]
        nearest_index = min(neighbour_indices, key=lambda index: abs(stamps_ns[index] - stamp_ns))
        if abs(stamps_ns[nearest_index] - stamp_ns) > MAX_NEAREST_SAMPLE_OFFSET_NS:
            return None
        return self._transforms[nearest_index]

    def covers_stamp(self, stamp_ns: int) -> bool:
        """Return whether there is a sample at or after `stamp_ns`, so that later ones cannot change its transform."""
        return stamp_ns <= self._stamps_ns[-1]
