"""A candidate's location from all its sights: by their ranges where there are any, and else by triangulation."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.observation.measurements import BearingRangeMeasurements

SAMPLES = 24  # The sights that are kept of a candidate, spread over the camera's path.
FIRST_SPACING = 0.02  # Metres between their origins. It doubles whenever they are too many.
ROUNDS = 3  # Of reweighting, by which stray sights lose their say.
PRIOR_RANGE_M, RANGE_DEVIATION = 1.5, 2.0  # What is assumed where the rays do not cross, in metres.
INDEPENDENT = 3.0  # One candidate's sights share their errors, so together they count as this many.
_COLUMNS = {"origins": (3,), "directions": (3,), "ranges": (), "spans": (), "extents": (3,), "weights": ()}


@dataclass
class PositionEstimates(StructOfArrays):
    positions: Array  # Of the visible surface; NaN where unknown.
    sizes: Array  # Along the fixed frame's axes.
    errors: Array  # Metres within which most positions are right.
    scatter: Array  # How far a usual sight misses the position, as a share of the size.
    ranges: Array  # The usual distance from the camera.

    @classmethod
    def make_unknown(cls, count: int) -> "PositionEstimates":
        return cls(np.full((count, 3), np.nan), np.full((count, 3), np.nan), *np.full((3, count), np.nan))

    @property
    def diameters(self) -> Array:
        return np.cbrt(self.sizes.prod(1))

    @property
    def is_reliable(self) -> Array:
        """Whether the distance is known well enough to tell objects apart."""
        return self.errors < 0.6 * self.ranges + 0.7 * self.diameters

    @property
    def is_constrained(self) -> Array:
        """Whether the sights say more of the distance than was assumed without them."""
        return (self.errors < 1.5 * RANGE_DEVIATION) & (self.ranges > 0)


class MeasurementBuffer:
    """The kept sights of each slot."""

    def __init__(self, slots: int) -> None:
        self._kept = BearingRangeMeasurements(
            **{name: np.zeros((slots, SAMPLES, *shape)) for name, shape in _COLUMNS.items()}
        )
        self._counts, self._spacings = np.zeros(slots, int), np.full(slots, FIRST_SPACING)

    def add_measurements(self, slots: Array, sights: BearingRangeMeasurements) -> None:
        """A sight from nearly the same spot as the last one competes with it. Each slot must come once."""
        for slot in slots[self._counts[slots] == SAMPLES].tolist():
            self._thin(slot, self._kept[slot])
        last = self._counts[slots] - 1
        near = np.linalg.norm(sights.origins - self._kept.origins[slots, last], axis=1) < self._spacings[slots]
        near &= last >= 0
        taken = ~near | (sights.weights > 0.9 * self._kept.weights[slots, last])
        self._counts[slots] += ~near
        self._kept[slots[taken], self._counts[slots[taken]] - 1] = sights[taken]

    def merge_slots(self, kept: int, other: int) -> None:
        both = BearingRangeMeasurements.concatenate([self._kept[slot, : self._counts[slot]] for slot in (kept, other)])
        self._spacings[kept] = self._spacings[[kept, other]].max()
        self._thin(kept, both) if len(both) > SAMPLES else self._put(kept, both)

    def clear_slots(self, slots: Array | int | slice) -> None:
        self._kept.weights[slots], self._counts[slots], self._spacings[slots] = 0, 0, FIRST_SPACING

    def has_measurements(self, slots: Array) -> Array:
        return self._counts[slots] > 0

    def estimate_positions(self, slots: Array) -> PositionEstimates:
        """Each slot must have a sight."""
        sights = self._kept[slots]
        ranged = np.any(np.isfinite(sights.ranges) & (sights.weights > 0), axis=1)
        estimates = PositionEstimates.make_unknown(len(slots))
        for rows, method in ((ranged, _by_ranges), (~ranged, _by_rays)):
            if rows.any():
                estimates[rows] = method(sights[rows])
        return estimates

    def _thin(self, slot: int, sights: BearingRangeMeasurements) -> None:
        """Keeps the better of each two."""
        firsts = np.arange(0, len(sights), 2)
        seconds = np.minimum(firsts + 1, len(sights) - 1)
        self._put(slot, sights[np.where(sights.weights[seconds] > sights.weights[firsts], seconds, firsts)])
        self._spacings[slot] *= 2

    def _put(self, slot: int, sights: BearingRangeMeasurements) -> None:
        self._kept.weights[slot], self._counts[slot] = 0, len(sights)
        self._kept[slot, : len(sights)] = sights


def _mean(values: Array, weights: Array) -> Array:
    return np.einsum("nk...,nk->n...", values, weights / weights.sum(1, keepdims=True))


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _by_ranges(sights: BearingRangeMeasurements) -> PositionEstimates:
    """The geometric median of the points that the sights hit."""
    ranges, given = np.nan_to_num(sights.ranges), sights.weights * np.isfinite(sights.ranges)
    points, weights = sights.origins + ranges[..., None] * sights.directions, given
    for _ in range(ROUNDS):
        positions = _mean(points, weights)
        misses = _lengths(points - positions[:, None])
        weights = given / (misses + 0.02)
    sizes, miss, distance = (_mean(each, weights) for each in (sights.extents * ranges[..., None], misses, ranges))
    diameters = np.cbrt(sizes.prod(1))
    errors = np.sqrt((2 * miss) ** 2 + (0.55 * diameters) ** 2 + (0.04 + 0.035 * distance) ** 2)
    return PositionEstimates(positions, sizes, errors, miss / diameters, distance)


def _by_rays(sights: BearingRangeMeasurements) -> PositionEstimates:
    """The point nearest to all rays, by their angles. A weak prior holds it where they are parallel."""
    origins, directions = sights.origins, sights.directions
    given = INDEPENDENT * sights.weights / sights.weights.sum(1, keepdims=True)
    across = np.eye(3) - directions[..., None] * directions[..., None, :]
    guess = _mean(origins + PRIOR_RANGE_M * directions, given)
    noise = 0.12 * sights.spans + 0.012  # Radians: a box's centre wanders over its object, and poses are not exact.
    weights, ranges = given, np.full(given.shape, PRIOR_RANGE_M)
    for _ in range(ROUNDS):
        precisions = across * (weights / (noise * ranges) ** 2)[..., None, None]
        covariances = np.linalg.inv(precisions.sum(1) + np.eye(3) / RANGE_DEVIATION**2)
        pulls = np.einsum("nkij,nkj->ni", precisions, origins) + guess / RANGE_DEVIATION**2
        offsets = (positions := np.einsum("nij,nj->ni", covariances, pulls))[:, None] - origins
        along = np.einsum("nki,nki->nk", offsets, directions)
        misses, ranges = _lengths(offsets - along[..., None] * directions), along.clip(0.2)
        weights = given / (1 + (misses / (noise * ranges)) ** 2)
    sizes, miss, distance = (_mean(each, weights) for each in (sights.extents * ranges[..., None], misses, along))
    diameters = np.cbrt(sizes.prod(1))
    errors = np.sqrt(4 * np.einsum("nii->n", covariances) + (3 * miss) ** 2 + (0.8 * diameters) ** 2 + 0.1**2)
    return PositionEstimates(positions, sizes, errors, miss / diameters, distance)
