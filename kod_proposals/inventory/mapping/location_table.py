"""Where the candidates in memory are: by this run's sights, and by what the store knew before it."""

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.geometry import CameraPose, Location
from kod_proposals.inventory.mapping.position_estimation import PRIOR_RANGE_M, MeasurementBuffer, PositionEstimates
from kod_proposals.observation.measurements import BearingRangeMeasurements

# A few candidates span two objects, so the error that covers nine in ten is this much larger.
ERROR_SCALE_90_PERCENT = 1.35
DISPLACED = 0.3  # Metres by which an object must be off to speak against the store's map.
MAX_CONFIRMED_DISPLACED_FRACTION = 0.3
_UNKNOWN = PositionEstimates.make_unknown(1)[0]


def are_displaced(first: PositionEstimates, second: PositionEstimates) -> Array:
    """Row by row, whether two sound estimates are too far apart to be of one place."""
    reach = 0.7 * np.hypot(first.errors, second.errors) + 0.5 * np.minimum(first.diameters, second.diameters)
    return (
        first.is_reliable
        & second.is_reliable
        & (np.linalg.norm(first.positions - second.positions, axis=1) > reach + 0.05)
    )


class LocationTable:
    def __init__(self, slots: int) -> None:
        self.frame_id, self.is_persistent = "", False  # Of this run's poses.
        self.current, self.previous = PositionEstimates.make_unknown(slots), PositionEstimates.make_unknown(slots)
        self.is_comparable = False  # Whether this run's poses are in the store's map, as `previous` is.
        self.goals, self._goal_weights = np.zeros((slots, 4)), np.zeros(slots)  # x, y, z and yaw.
        # Rises while the place `previous` is seen empty, and falls while it is not.
        self.free_space_counts = np.zeros(slots)
        self.gone = np.zeros(slots, bool)  # As the store has it.
        self._samples = MeasurementBuffer(slots)

    def accept_pose(self, pose: CameraPose) -> bool:
        """Whether the pose is in this run's fixed frame. The first one sets that, and a map replaces odometry."""
        if not self.frame_id or (pose.is_persistent and not self.is_persistent):
            self.frame_id, self.is_persistent = pose.frame_id, pose.is_persistent
            self.clear_current()
        return pose.frame_id == self.frame_id

    def clear_current(self) -> None:
        """For when this run's sights do not fit those to come. The locations that are saved stand until then."""
        self._samples.clear_slots(slice(None))
        self.current[:], self._goal_weights[:], self.free_space_counts[:] = _UNKNOWN, 0, 0

    def add_measurements(self, slots: Array, sights: BearingRangeMeasurements, pose: CameraPose) -> None:
        self._samples.add_measurements(slots, sights)
        self.current[slots] = self._samples.estimate_positions(slots)
        weights = sights.weights * np.sqrt(sights.spans)
        better = weights > self._goal_weights[slots]
        self.goals[slots[better]], self._goal_weights[slots[better]] = pose.get_base_position_and_yaw(), weights[better]

    def get_best_estimates(self, slots: Array) -> PositionEstimates:
        """This run's, unless the store's is far more exact and may still hold."""
        now, before = self.current[slots], self.previous[slots]
        if self.is_comparable:
            older = before.is_reliable & ~(now.errors < 2 * before.errors) & ~are_displaced(now, before)
            now[older] = before[older]
        return now

    def is_map_contradicted(self, witnesses: int) -> bool:
        """Whether at least this many objects were recognised, and most of them somewhere else."""
        is_displaced = self._find_displaced()
        return len(is_displaced) >= witnesses and bool(is_displaced.mean() > 0.6)

    def is_confirmed(self, min_match_count: int) -> bool:
        """Return whether at least `min_match_count` objects were recognised, and few of them somewhere else."""
        is_displaced = self._find_displaced()
        return len(is_displaced) >= min_match_count and bool(is_displaced.mean() < MAX_CONFIRMED_DISPLACED_FRACTION)

    def _find_displaced(self) -> Array:
        """Return, for each candidate with a valid estimate both `current` and `previous`, whether the two disagree."""
        now, before = self.current, self.previous
        both = np.flatnonzero(now.is_reliable & before.is_reliable)
        misses = np.linalg.norm(now.positions[both] - before.positions[both], axis=1)
        return misses > DISPLACED + np.hypot(now.errors[both], before.errors[both])

    def get_updated_locations(self, slots: Array) -> dict[int, Location]:
        """Of those to which this run has something to add."""
        best = self.get_best_estimates(slots := slots[self._samples.has_measurements(slots)])
        columns = (
            each[best.is_constrained].round(3).tolist()
            for each in (slots, best.positions, best.sizes, ERROR_SCALE_90_PERCENT * best.errors)
        )
        return {slot: Location(self.frame_id, *rest) for slot, *rest in zip(*columns, strict=True)}

    def restore_location(self, slot: int, location: Location, gone: bool) -> None:
        self.previous[slot] = PositionEstimates(
            *map(
                np.array, (location.position, location.size, location.error / ERROR_SCALE_90_PERCENT, 0, PRIOR_RANGE_M)
            )
        )
        self.gone[slot] = gone

    def merge_slots(self, kept: int, other: int, later: int) -> None:
        """Where the two are in different places, the object has moved to the one that was seen later."""
        pair = np.array([kept, other])
        moved = bool(self.frame_id) and are_displaced(self.current[pair[:1]], self.current[pair[1:]])[0]
        if moved and later == kept:
            self._samples.clear_slots(other)
        elif moved:
            self._samples.clear_slots(kept)
            self._goal_weights[kept] = 0
        if self._samples.has_measurements(pair)[1]:
            self._samples.merge_slots(kept, other)
            self.current[pair[:1]] = self._samples.estimate_positions(pair[:1])
            if self._goal_weights[other] > self._goal_weights[kept]:
                self.goals[kept], self._goal_weights[kept] = self.goals[other], self._goal_weights[other]
        if np.isnan(self.previous.errors[kept]):
            self.previous[kept], self.free_space_counts[kept], self.gone[kept] = (
                self.previous[other],
                self.free_space_counts[other],
                self.gone[other],
            )

    def clear_slot(self, slot: int) -> None:
        self._samples.clear_slots(slot)
        self.current[slot] = self.previous[slot] = _UNKNOWN
        self._goal_weights[slot], self.free_space_counts[slot], self.gone[slot] = 0, 0, False
