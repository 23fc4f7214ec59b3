"""What has appeared, moved and gone since the earlier runs.

Gone means that the place was seen, and is empty. What was not looked at, or only not noticed, is no change.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.core.matching import match_greedily
from kod_proposals.geometry import Viewpoint
from kod_proposals.inventory.candidate_cache import CandidateCache
from kod_proposals.inventory.mapping.depth_key_frames import DepthKeyFrameSet, OccupancyResult, crop_around_position
from kod_proposals.inventory.mapping.free_space import EMPTY, OCCUPIED, classify_occupancy
from kod_proposals.inventory.mapping.location_table import are_displaced
from kod_proposals.inventory.mapping.position_estimation import PositionEstimates
from kod_proposals.inventory.records import ChangeKind
from kod_proposals.networks.model import SimilarityThresholds
from kod_proposals.observation.observations import NO_CANDIDATE_ID

VACANT, MOST_VACANCY = 3, 6  # In key frames that saw the place empty, less those that saw it occupied.
LEAST_SCORE = 0.25  # A doubtful candidate's coming and going is not worth telling.
SETTLED = 0.25  # The evidence from which an object has been seen on this visit.
SIZE_RATIO = 0.4  # The logarithm of how much two measurements of one object's size may differ.
MOST_SCATTER = 0.5  # With more, a candidate's sights are of several places, and so of no new one.
NESTED = 0.5  # A change this near to a better one of its kind, as a share of that one's size, is of a part or a copy.


class DetectedChange(NamedTuple):
    kind: ChangeKind
    slot: int
    image: Array | None  # Of the empty place: before it appeared, or after it went.


def _of_like_size(first: PositionEstimates, second: PositionEstimates) -> Array:
    return np.abs(np.log(first.diameters / second.diameters)) < 2 * SIZE_RATIO


def _coincide(place: PositionEstimates, others: PositionEstimates) -> bool:
    """Whether one of the others, of about its size, is in the place."""
    near = np.linalg.norm(others.positions - place.positions, axis=1) < 0.7 * place.diameters
    return bool((near & _of_like_size(place, others)).any())


class ChangeDetector:
    def __init__(self, memory: CandidateCache, surveys: DepthKeyFrameSet, calibration: SimilarityThresholds) -> None:
        self._memory, self._surveys, self._calibration = memory, surveys, calibration
        self._emptied: dict[int, Array | None] = {}  # By id, a picture of its place as it is now.
        self._verdicts: dict[tuple[int, ...], OccupancyResult] = {}  # By place, to the nearest few centimetres.
        self._met = np.full(len(memory.table), NO_CANDIDATE_ID)  # By slot, the id that this run has surely seen in it.

    def update_free_space(self, viewpoint: Viewpoint, depth: Array, get_image: Callable[[], Array]) -> None:
        """Takes a key frame's look at the places where the earlier runs had objects."""
        atlas, ids = self._memory.location_table, self._memory.table.ids
        slots = np.flatnonzero(atlas.previous.is_reliable & self._memory.table.announced)
        seen = classify_occupancy(atlas.previous[slots], viewpoint, depth)
        atlas.free_space_counts[slots] = (atlas.free_space_counts[slots] + seen).clip(-MOST_VACANCY, MOST_VACANCY)
        for slot in slots[(seen == EMPTY) & (atlas.free_space_counts[slots] == VACANT)].tolist():
            self._emptied[int(ids[slot])] = crop_around_position(atlas.previous[[slot]], viewpoint, get_image())

    def drop_images(self) -> None:
        self._emptied.clear()

    def find_moved_pairs(self, final: bool) -> list[tuple[int, int]]:
        """A missing object and a newcomer that resemble each other more than any third.

        Before the end the third may not have been seen yet, so they must be very much alike.
        """
        table, atlas = self._memory.table, self._memory.location_table
        new = np.flatnonzero(self._here() & np.isnan(atlas.previous.errors))
        away = np.flatnonzero(atlas.previous.is_reliable & self._worthy() & ~self._here())
        if not (len(new) and len(away)):
            return []
        similarity = table.appearances[away] @ table.appearances[new].T
        similarity *= np.abs(np.log(atlas.previous.diameters[away, None] / atlas.current.diameters[new])) < SIZE_RATIO
        least = self._calibration.look_alike + 0.05 if final else self._calibration.same_object
        pairs = [
            (int(away[row]), int(new[column])) for row, column in zip(*match_greedily(similarity, least), strict=True)
        ]
        return [
            (old, fresh)
            for old, fresh in pairs
            if are_displaced(atlas.previous[[old]], atlas.current[[fresh]])[0]
            and (atlas.gone[old] or self._has_left(old))
            and self._is_newcomer(fresh)
        ]

    def detect_changes(self) -> list[DetectedChange]:
        """As things stand, best first."""
        table, atlas, here = self._memory.table, self._memory.location_table, self._here()
        known, elsewhere = atlas.previous.is_reliable & ~atlas.gone, are_displaced(atlas.current, atlas.previous)
        steady, same_size = atlas.current.scatter < MOST_SCATTER, _of_like_size(atlas.current, atlas.previous)
        slots, found = np.flatnonzero(self._worthy() & table.announced), []
        for slot in slots[np.argsort(-table.scores[slots], kind="stable")].tolist():
            if known[slot] and here[slot] and elsewhere[slot]:
                # A thing keeps its size. If it seems not to, one of the two locations has another thing's depth.
                if steady[slot] and same_size[slot] and self._has_left(slot) and self._is_newcomer(slot):
                    found.append(DetectedChange(ChangeKind.MOVED, slot, None))
            elif known[slot]:
                if not here[slot] and self._is_vacant(slot):
                    found.append(DetectedChange(ChangeKind.GONE, slot, self._emptied.get(int(table.ids[slot]))))
            elif here[slot] and steady[slot] and (verdict := self._before(atlas.current[[slot]])).occupancy == EMPTY:
                found.append(
                    DetectedChange(
                        ChangeKind.APPEARED,
                        slot,
                        self._surveys.crop_key_frame(verdict.key_frame_key, atlas.current[[slot]]),
                    )
                )
        return self._without_nested(found)

    def _worthy(self) -> Array:
        return (self._memory.table.scores >= LEAST_SCORE) & ~self._memory.table.hidden

    def _here(self) -> Array:
        """Which candidates this run has surely seen and located."""
        table = self._memory.table
        # A visit's evidence starts anew when the camera comes back, and that takes no change back.
        self._met = np.where(table.visit_evidence >= SETTLED, table.ids, self._met)
        return self._memory.location_table.current.is_reliable & self._worthy() & (self._met == table.ids)

    def _before(self, place: PositionEstimates) -> OccupancyResult:
        if (cell := tuple(np.rint(place.positions[0] / 0.03).astype(int).tolist())) not in self._verdicts:
            if len(self._verdicts) > 10_000:
                self._verdicts.clear()
            self._verdicts[cell] = self._surveys.get_previous_occupancy(place)
        return self._verdicts[cell]

    def _is_vacant(self, slot: int) -> bool:
        """The middle of a chair or a plant is empty while it stands there, so that must be news."""
        atlas = self._memory.location_table
        return atlas.free_space_counts[slot] >= VACANT and self._before(atlas.previous[[slot]]).occupancy == OCCUPIED

    def _has_left(self, slot: int) -> bool:
        """Whether its old place is empty, or something else has come there."""
        atlas = self._memory.location_table
        come = self._here() & (np.isnan(atlas.previous.errors) | are_displaced(atlas.current, atlas.previous))
        return self._is_vacant(slot) or _coincide(atlas.previous[[slot]], atlas.current[come])

    def _is_newcomer(self, slot: int) -> bool:
        """Whether its place was empty or unknown before, or had something else that is not there now."""
        atlas = self._memory.location_table
        away = (
            atlas.previous.is_reliable & self._worthy() & (~self._here() | are_displaced(atlas.current, atlas.previous))
        )
        return (
            _coincide(atlas.current[[slot]], atlas.previous[away])
            or self._before(atlas.current[[slot]]).occupancy != OCCUPIED
        )

    def _without_nested(self, found: list[DetectedChange]) -> list[DetectedChange]:
        """Moves come first, since each explains a place that is empty and one that is newly occupied."""
        atlas, kept = self._memory.location_table, []
        claimed: dict[str, list[tuple[Array, float]]] = {"previous": [], "current": []}
        for change in sorted(found, key=lambda change: change.kind is not ChangeKind.MOVED):
            sides = {
                ChangeKind.MOVED: ("previous", "current"),
                ChangeKind.GONE: ("previous",),
                ChangeKind.APPEARED: ("current",),
            }[change.kind]
            places = {side: getattr(atlas, side)[change.slot] for side in sides}
            if not any(
                np.linalg.norm(place.positions - position) < NESTED * (size + place.sizes.max())
                for side, place in places.items()
                for position, size in claimed[side]
            ):
                kept.append(change)
                for side, place in places.items():
                    claimed[side].append((place.positions, place.sizes.max()))
        return kept
