"""Which candidates are one object. Every key frame casts votes on pairs, and enough votes link a pair."""

from collections import defaultdict
from functools import partial

import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.core.array_types import Array
from kod_proposals.core.matching import match_greedily
from kod_proposals.inventory.association.place_recognition import LandmarkLayout
from kod_proposals.inventory.candidate_cache import CandidateCache
from kod_proposals.inventory.candidate_table import NO_SLOT
from kod_proposals.inventory.mapping.gating import GATE_SQUARED_RESIDUAL, compute_squared_residuals
from kod_proposals.networks.model import SimilarityThresholds
from kod_proposals.observation.measurements import BearingRangeMeasurements
from kod_proposals.observation.observations import Observation, PredictedBoxes
from kod_proposals.observation.overlap_votes import are_disjoint

GAP_VOTE, PLACE_VOTE = 2.0, 0.7  # The most that one frame gives for each reason.
LOCATION_VOTES = 3.0  # Likewise, a second.
LEAST_VOTE, LEAST_FIT = 0.1, 0.3
COINCIDENCE_VOTE = 0.6
COINCIDENT = 1.0  # In diameters, since the surface that is seen is on the near side.
SETTLED = 0.5  # The most scatter of a location that is relied on.
# How much less similar than two unrelated regions an object's front and back may be.
OPPOSITE_VIEW_SIMILARITY_MARGIN = 0.15
SLACK = 0.25  # Boxes grow by this before they are compared, for the sake of small ones.
RECALL_INTERVAL = 0.19  # Seconds. Every other recall also remembers.
REPETITIVE = 0.5  # The share of twins among the things in sight from which a place may be any of a row.
MIN_MATCHES_TO_DISTRUST_MAP = 3  # With this many objects recognised, and most of them displaced, the map may be wrong.
CONTRADICTED = 0.7  # If a sure layout contradicts this share of the locations, it is the poses that are wrong.
CLEAR_LEAD = 0.05  # Of similarity. With less, two that look alike are told apart by their places alone.


class DataAssociator:
    def __init__(self, memory: CandidateCache, calibration: SimilarityThresholds) -> None:
        self._memory, self._calibration = memory, calibration
        self._recalled: dict[str, float] = defaultdict(lambda: -np.inf)  # By camera, the time when it last was.
        self._remembered: dict[str, float] = defaultdict(lambda: -np.inf)

    def cast_votes(
        self, seen: Observation, slots: Array, sights: BearingRangeMeasurements | None, time: float, max_gap: float
    ) -> None:
        if not len(slots):
            return
        memory, table = self._memory, self._memory.table
        now = LandmarkLayout(seen.ids, seen.tracks.boxes, seen.tracks.appearances)
        memory.votes.add_vote_matrix(slots, seen.votes)
        twins = (now.appearances @ now.appearances.T >= self._calibration.twins) & (seen.votes < 0)
        table.has_twin[slots] |= twins.any(1)
        if len(seen.lost):
            self._match_lost(now, slots, seen.lost, max_gap)
        if sights is not None:
            self._match_locations(now, slots, sights, seen.duration_s)
        if memory.place_recogniser.is_enabled and time - self._recalled[seen.camera] >= RECALL_INTERVAL:
            self._recalled[seen.camera] = time
            # A view whose candidates are about to get their old ids would be kept a second time.
            known = self._recall(now, slots, sights, seen.redacted_image, time) > len(now) / 2
            if not known and time - self._remembered[seen.camera] >= 2 * RECALL_INTERVAL:
                self._remembered[seen.camera] = time
                memory.place_recogniser.add_view(
                    now, slots, max(seen.redacted_image.shape), partial(self._get_place_image, seen), time
                )

    def _get_place_image(self, observation: Observation) -> Array:
        """A thumbnail needs the person check only if it is written to a store file."""
        return observation.storable_image if self._memory.is_persistent else observation.redacted_image

    def _match_locations(
        self, now: LandmarkLayout, slots: Array, sights: BearingRangeMeasurements, seconds: float
    ) -> None:
        """Votes for the candidates that are known to be where these are seen, which need look only roughly alike."""
        memory, table = self._memory, self._memory.table
        others = np.setdiff1d(np.flatnonzero(table.seconds), slots)
        known = memory.location_table.get_best_estimates(others)
        others, known = others[usable := np.isfinite(known.errors)], known[usable]
        place, size = compute_squared_residuals(sights, known)
        near = (place < GATE_SQUARED_RESIDUAL).any(0)
        others, fit = others[near], np.exp(-(place[:, near] + size[:, near]) / 2)
        similarity = table.appearances[slots] @ table.appearances[others].T
        unlike = self._calibration.unrelated - OPPOSITE_VIEW_SIMILARITY_MARGIN
        fit *= ((similarity - unlike) / (self._calibration.look_alike - unlike)).clip(0, 1)
        # On a later day, what stands in an object's place may be another one, which it resembles clearly more.
        if (earlier := np.isinf(table.last_seen[others])).any():
            missing = np.flatnonzero(np.isinf(table.last_seen) & table.announced)
            rival = (table.appearances[slots] @ table.appearances[missing].T).max(1, initial=0, keepdims=True)
            fit[(rival >= np.maximum(similarity + CLEAR_LEAD, self._calibration.same_object)) & earlier] = 0
        rows, columns = match_greedily(fit, LEAST_FIT)
        memory.votes.add_votes(slots[rows], others[columns], LOCATION_VOTES * seconds * fit[rows, columns])

    def cast_colocation_votes(self, slots: Array) -> None:
        """Links those of this run that are in one place and of one size, and were never seen apart.

        The front and the back of one object need not look alike at all.
        """
        memory, now = self._memory, self._memory.location_table.current
        settled = (
            now.is_reliable
            & (now.scatter < SETTLED)
            & (now.errors < now.diameters + 0.15)
            & (memory.table.evidence > 0.2)
        )
        firsts, seconds = np.unique(slots[settled[slots]]), np.flatnonzero(settled)
        first, second = now.diameters[firsts, None], now.diameters[seconds]
        distances = np.linalg.norm(now.positions[firsts, None] - now.positions[seconds], axis=2)
        same = (distances < COINCIDENT * np.minimum(first, second)) & (np.abs(np.log(first / second)) < 0.4)
        rows, columns = np.nonzero(same & ~np.isin(seconds, slots))
        memory.votes.add_votes(firsts[rows], seconds[columns], np.full(len(rows), COINCIDENCE_VOTE))

    def _recall(
        self, now: LandmarkLayout, slots: Array, sights: BearingRangeMeasurements | None, image: Array, time: float
    ) -> int:
        """Returns the most candidates that one old view has other ids for."""
        memory, table, most = self._memory, self._memory.table, 0
        known, familiar = np.flatnonzero(table.seconds), np.zeros(len(table))
        similarity = table.appearances[known] @ now.appearances.T
        familiar[known] = similarity.max(1)
        has_twin = (similarity[table.has_twin[known]] >= self._calibration.twins).any(0) | table.has_twin[slots]
        # Where most things repeat, so do their parts and fragments, even if each is tracked only now and then.
        strengths = (table.evidence[slots] / table.seconds[slots]) ** 2
        has_twin |= strengths[has_twin].sum() > REPETITIVE * strengths.sum()
        look_alike = self._calibration.look_alike
        for old, sureness in memory.place_recogniser.find_matching_views(
            now, has_twin, image, familiar, look_alike, time
        ):
            memory.load_candidates(old.ids, time)
            if len(old := old[memory.get_slots(old.ids) != NO_SLOT]):
                most = max(most, self._match_place(now, slots, sights, old, sureness))
        return most

    def _match_place(
        self,
        now: LandmarkLayout,
        slots: Array,
        sights: BearingRangeMeasurements | None,
        old: LandmarkLayout,
        sureness: float,
    ) -> int:
        """Returns how many candidates the old view has other ids for."""
        others = self._memory.get_slots(old.ids)
        similarity, position = self._compare(now, slots, old, others)
        known = self._memory.location_table.get_best_estimates(others)
        for row, column in self._moved(now, old, similarity, position):
            # With a location, the map checks first that it has left its place: this may be a twin.
            position[row], position[:, column] = 0, 0
            position[row, column] = sights is None or not known.is_reliable[column]
        fit = self._fit(similarity, position) * PLACE_VOTE * sureness
        rows, columns = match_greedily(fit, LEAST_VOTE)
        if sights is not None:
            elsewhere = known.is_reliable[columns] & (
                compute_squared_residuals(sights, known)[0][rows, columns] > GATE_SQUARED_RESIDUAL
            )
            if elsewhere.any() and self._trusts_locations(elsewhere.sum() / known.is_reliable[columns].sum(), sureness):
                rows, columns = rows[~elsewhere], columns[~elsewhere]
        self._memory.votes.add_votes(slots[rows], others[columns], fit[rows, columns])
        return int(np.count_nonzero(slots[rows] != others[columns]))

    def _trusts_locations(self, share_elsewhere: float, sureness: float) -> bool:
        """Whether they may cancel the votes of a place that was recalled this surely."""
        return (sureness < 1 or share_elsewhere < CONTRADICTED) and not self._memory.location_table.is_map_contradicted(
            MIN_MATCHES_TO_DISTRUST_MAP
        )

    def _match_lost(self, now: LandmarkLayout, slots: Array, lost: PredictedBoxes, max_gap: float) -> None:
        others = self._memory.get_slots(lost.ids)
        expected = LandmarkLayout(lost.ids, lost.boxes, self._memory.table.appearances[others])
        fit = self._fit(*self._compare(now, slots, expected, others)) * GAP_VOTE * (1 - lost.ages_s / max_gap / 2)
        rows, columns = match_greedily(fit, LEAST_VOTE)
        self._memory.votes.add_votes(slots[rows], others[columns], fit[rows, columns])

    def _compare(
        self, now: LandmarkLayout, slots: Array, expected: LandmarkLayout, others: Array
    ) -> tuple[Array, Array]:
        """For each pair, the similarity and the overlap."""
        usual = self._memory.table.appearances[slots] @ self._memory.table.appearances[others].T
        similarity = np.maximum(now.appearances @ expected.appearances.T, usual)
        return similarity, box.iou(box.expand_boxes(now.boxes, SLACK), box.expand_boxes(expected.boxes, SLACK))

    def _fit(self, similarity: Array, overlap: Array) -> Array:
        return overlap * (similarity - self._calibration.unrelated) / (1 - self._calibration.unrelated)

    def _moved(
        self, now: LandmarkLayout, expected: LandmarkLayout, similarity: Array, position: Array
    ) -> list[tuple[int, int]]:
        """The pairs that are in different places, and yet clearly resemble each other more than any third."""
        rows, columns = np.nonzero((similarity >= self._calibration.same_object) & (position < LEAST_VOTE))
        if not len(rows):
            return []
        rivals = np.maximum(
            (similarity[rows] * are_disjoint(expected.boxes)[columns]).max(1),
            (similarity[:, columns].T * are_disjoint(now.boxes)[rows]).max(1),
        )
        clear = similarity[rows, columns] >= rivals + CLEAR_LEAD
        return list(zip(rows[clear].tolist(), columns[clear].tolist(), strict=True))
