"""One run's side of the inventory: takes the observations, links and ranks the candidates, and announces them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.errors import InputError
from kod_proposals.geometry import Sensing, locate_in_camera_frame
from kod_proposals.inventory.association.associator import DataAssociator
from kod_proposals.inventory.candidate_cache import CandidateCache, UnsavedView
from kod_proposals.inventory.candidate_table import TOP_SCORE_COUNT, l2_normalise
from kod_proposals.inventory.mapping.mapper import Mapper
from kod_proposals.inventory.ranking import RANKING_FACTORIES, Ranking, compute_candidate_features, compute_novelty
from kod_proposals.inventory.rate_limiter import RateLimiter
from kod_proposals.inventory.records import Event, EventKind
from kod_proposals.inventory.storage import queries
from kod_proposals.inventory.storage.store import Store
from kod_proposals.networks.model import SimilarityThresholds
from kod_proposals.observation import person_filter
from kod_proposals.observation.observations import Observation, VisibleCandidates
from kod_proposals.observation.screen_detector import SCREEN_SCORE, are_screen_tracks
from kod_proposals.observation.view_quality import is_untruncated
from kod_proposals.observation.views import View
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.sensing.frames import FrameTime
from kod_proposals.tracking.tracks import TRACK_NUMBER_BITS

# A candidate that may yet turn out to be a known one waits up to this many times the delay.
PENDING_MERGE_DELAY_FACTOR = 3
# Under this score, a candidate in sight waits up to this many times the delay.
HIGH_SCORE_THRESHOLD, LOW_SCORE_DELAY_FACTOR = 0.35, 6
SAVE_INTERVAL = 10.0  # Seconds, while no event forces a save.
CAMERA_LAG = 1.0  # Seconds by which a camera's clock may trail the others' before it is moved up.
FIRST_UNIX_STAMP = 10**18  # Smaller stamps count from the start of a video or a simulation.
LASTING = 6.0  # With this much evidence, a thing stands in front of a screen and is not shown by it.
MIN_OBSERVED_DURATION_S = 1.0  # Seconds.
CLEAR_SIGHT = 1.0  # The evidence on one visit from which a named candidate should have looked like itself.


class InventorySession:
    def __init__(
        self, store: Store, parameters: ConsolidatorParameters, calibration: SimilarityThresholds, place_capacity: int
    ) -> None:
        self.parameters, self._store, self._calibration = parameters, store, calibration
        self._memory = CandidateCache(store, parameters.max_candidates, place_capacity)
        self._table, self._linker = self._memory.table, DataAssociator(self._memory, calibration)
        self._mapper = Mapper(store, self._memory, calibration)
        self._budget, self._events = RateLimiter(), list[Event]()
        self._now, self._camera = FrameTime(0, 0, 0.0), ""
        self._time = self._saved = 0.0  # On one clock for all cameras.
        self._offsets: dict[str, float] = {}
        self._marks: deque[tuple[float, int]] = deque()  # Times, each with the last batch of boxes saved by then.
        self._key_frames = 0
        self.has_unsaved_changes = self.has_failed = False
        self.revision_count = 0  # Counts the times that answers or corrections have come in.

    @property
    def ranking(self) -> Ranking:
        return RANKING_FACTORIES[self.parameters.ranking](self.parameters.ranker or self._calibration.ranker)

    def compute_candidate_features(self) -> tuple[Array, Array]:
        slots = np.flatnonzero(np.isfinite(self._table.last_seen))
        return self._table.ids[slots], compute_candidate_features(self._table, slots)

    @contextmanager
    def open_step(self, now: FrameTime | None = None, camera: str = "") -> Iterator[None]:
        """All work on a frame happens within this. Its events are on the disk when it ends."""
        if now is not None:
            offset = self._offsets.get(camera, self._time - now.time_s if self._offsets else 0)
            self._offsets[camera] = offset = max(offset, self._time - now.time_s - CAMERA_LAG)
            self._now, self._camera, self._time = now, camera, max(self._time, now.time_s + offset)
            if now.stamp_ns >= FIRST_UNIX_STAMP:
                self._memory.start_time_s = now.stamp_ns / 1e9 - self._time
        if self.has_failed:
            raise InputError("the run cannot go on, since an error has left its last changes unwritten")
        before = self._store.count_row_changes()
        try:
            with self._store.open_write_transaction():
                self.apply_revisions()
                yield
                departures, self._memory.removals = self._memory.removals, []
                for candidate, score, into in departures:
                    self._emit(EventKind.MERGED if into else EventKind.RETIRED, candidate, score, into=into)
                if departures or self._time - self._saved >= SAVE_INTERVAL:
                    self.save(self._out_of_sight())
                self.has_unsaved_changes |= now is not None
        except BaseException:
            self.has_failed = self._store.count_row_changes() != before
            raise

    def apply_revisions(self) -> None:
        self.revision_count += self._memory.apply_revisions(self._time)
        if self._memory.pop_erasure_flag():
            self._mapper.drop_unsaved_images()

    def pop_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def pop_id_changes(self) -> dict[int, int]:
        return self._memory.pop_id_changes()

    def allocate_ids(self, track_ids: Array) -> Array:
        # Ids keep up with the tracks' numbers, so they go on counting when only this stage is started anew.
        return self._memory.allocate_ids(track_ids % (1 << TRACK_NUMBER_BITS) + 1, self._time)

    def get_mean_strengths(self, ids: Array) -> Array:
        slots = self._memory.get_slots(ids)
        return self._table.evidence[slots] / np.maximum(self._table.seconds[slots], 1e-9)

    def record_boxes(self, seen: VisibleCandidates) -> VisibleCandidates:
        """Keeps a frame's boxes. Returns those of the listed candidates, with the candidates' scores."""
        self._memory.track_history.add_frame(self._now, self._camera, seen)
        slots = self._memory.get_slots(seen.ids)
        return VisibleCandidates(seen.ids, seen.boxes, seen.masks, self._table.scores[slots])[self._listed(slots)]

    def add_observation(self, seen: Observation) -> None:
        slots, self._key_frames = self._memory.get_slots(seen.ids), self._key_frames + 1
        self._add_evidence(seen, slots)
        sights = self._mapper.measure_observation(seen, seen.frame.sensing)
        if sights is not None and self._mapper.has_pose_jumped(slots, sights):
            self.save(self._out_of_sight())
            self._mapper.restart_estimates()
        self._linker.cast_votes(seen, slots, sights, self._time, self.parameters.max_gap)
        if reviewing := self._mapper.is_review_due(self._time):
            self._linker.cast_colocation_votes(slots)
            self._mapper.review_map(self._time, is_final=False)
        slots = self._link()[slots]
        self._mapper.add_observation(seen, seen.frame.sensing, slots, sights)
        self._keep_views(seen, slots)
        table = self._table
        similarity = (table.named_appearances[slots] * seen.tracks.appearances).sum(1)
        np.maximum.at(table.self_similarity, slots, similarity)
        table.best[slots] = np.maximum(table.best[slots], table.top_scores[slots].mean(1))
        self.ranking.update_scores(table, slots)
        screens = slots[are_screen_tracks(seen.tracks.ids)]
        table.scores[screens] = np.maximum(table.scores[screens], SCREEN_SCORE)
        self.announce(self.parameters.query_delay, seen.frame.is_static)
        self._ask_again(seen, slots)
        if reviewing:
            self._report_changes()

    def finish(self) -> None:
        self._mapper.review_map(self._time, is_final=True)
        self._link()
        self._mapper.check_alignment()
        if 0 < self._key_frames < TOP_SCORE_COUNT:  # In an input this short, nothing could be confirmed more often.
            table, slots = self._table, np.flatnonzero(np.isfinite(self._table.last_seen))
            table.best[slots] = np.maximum(table.best[slots], table.top_scores[slots, -self._key_frames :].mean(1))
            table.is_dirty[slots] = True
            self.ranking.update_scores(table, slots)
        self.announce(0)
        self._report_changes()
        self.has_unsaved_changes = True

    def announce(self, delay: float, still: bool = False) -> None:
        """Opens a query for each candidate that is worth one and has waited this long."""
        table, settings = self._table, self.parameters
        age = self._time - table.first_seen
        # A doubtful one waits until it has passed: it may yet turn out a part or a copy, or show a better view.
        passed = (
            (self._time - table.last_seen >= min(delay, settings.max_gap))
            | (age >= LOW_SCORE_DELAY_FACTOR * delay)
            | still
        )
        worthy = (
            (passed | (table.scores >= HIGH_SCORE_THRESHOLD))
            & (table.quality > 0)
            & (age >= delay)
            & (table.scores >= settings.query_score)
            & ~table.is_query_closed
        )
        better = table.announced & passed & (table.quality > settings.better_view * table.announced_quality)
        chosen = []
        for kind, due in ((EventKind.NEW, worthy & ~table.announced), (EventKind.BETTER_VIEW, worthy & better)):
            for slot in sorted(np.flatnonzero(due).tolist(), key=lambda slot: -table.scores[slot]):
                waits = kind is EventKind.NEW and age[slot] < PENDING_MERGE_DELAY_FACTOR * delay
                if waits and self._memory.votes.is_merge_likely(slot, table.announced):
                    continue
                if self._drop_view_of_person(slot):
                    continue
                if not self._budget.try_acquire(self._time, settings.queries_per_minute):
                    break
                chosen.append((kind, slot))
                table.announced[slot], table.is_dirty[slot] = True, True
                table.announced_quality[slot] = table.quality[slot]
        if chosen:
            self.save(np.append(self._out_of_sight(), [slot for _, slot in chosen]))
        for kind, slot in chosen:
            for view in self._store.read_views(int(table.ids[slot]), 1):
                self._ask(kind, slot, view)

    def apply_late_sensor_data(self, frame: int, shape: tuple[int, ...], sensing: Sensing) -> None:
        camera, self.has_unsaved_changes = sensing.camera, True
        self._mapper.add_late_sensor_data(frame, sensing)
        unsaved = [
            view for view, _ in self._memory.unsaved_views.values() if (view.frame, view.camera) == (frame, camera)
        ]
        for view in unsaved + self._store.read_frame_views(frame, camera):
            view.camera_location = locate_in_camera_frame(np.array(view.box), view.mask, shape, sensing)
            if view.key:
                self._store.update_view(view)

    def save(self, view_slots: Array | None = None) -> None:
        """Writes all that has changed. By default that includes the best view so far of each listed candidate."""
        if view_slots is None:
            view_slots, self.has_unsaved_changes = np.array(list(self._memory.unsaved_views), int), False
        view_slots = view_slots[self._listed(view_slots)]
        for slot in view_slots.tolist():
            self._drop_view_of_person(slot)
        self._memory.save(view_slots)
        self._mapper.save()
        for name in ("queries_per_minute", "list_score"):
            self._store.write_setting(name, getattr(self.parameters, name))
        self._saved = self._time

    def trim_history(self) -> None:
        """Drops the per-frame boxes that are older than `history`."""
        if not self._marks or self._time - self._marks[-1][0] >= self.parameters.history / 100:
            self._marks.append((self._time, self._store.read_last_batch_number()))
        while self._marks and self._time - self._marks[0][0] > self.parameters.history:
            self._store.delete_batches(self._marks.popleft()[1])

    def _listed(self, slots: Array) -> Array:
        table, least = self._table, max(min(self.parameters.list_score, self.parameters.query_score), 1e-9)
        return ((table.scores[slots] >= least) | table.announced[slots]) & ~table.hidden[slots]

    def _out_of_sight(self) -> Array:
        """The slots whose unsaved views will not be bettered soon. Those of unlisted candidates are dropped."""
        slots = np.array(list(self._memory.unsaved_views), int)
        slots = slots[self._time - self._table.last_seen[slots] > self.parameters.max_gap]
        listed = self._listed(slots)
        for slot in slots[~listed].tolist():
            del self._memory.unsaved_views[slot]
            self._table.quality[slot] = 0
        return slots[listed]

    def _add_evidence(self, seen: Observation, slots: Array) -> None:
        table, weights = self._table, self.ranking.compute_evidence(seen.tracks, seen.scores)
        if len(
            seen.ids_on_people
        ):  # One that has been seen for longer is an object that someone has stepped in front of.
            suspects = self._memory.get_slots(seen.ids_on_people)
            self._withdraw(suspects[table.seconds[suspects] < MIN_OBSERVED_DURATION_S])
        if len(seen.ids_on_screens):
            shown = self._memory.get_slots(seen.ids_on_screens)
            shown = shown[table.evidence[shown] < LASTING]
            self._withdraw(shown)
            weights = weights * ~np.isin(slots, shown)
        table.last_seen[slots], table.is_dirty[slots] = self._time, True
        table.appearance_sums[slots] += weights[:, None] * seen.tracks.appearances
        table.appearances[slots] = l2_normalise(table.appearance_sums[slots])
        table.top_scores[slots] = np.sort(np.column_stack([table.top_scores[slots], weights]))[:, 1:]
        table.evidence[slots] += seen.duration_s * weights
        table.visit_evidence[slots] += seen.duration_s * weights
        table.seconds[slots] += seen.duration_s
        features = (
            seen.tracks.features,
            is_untruncated(seen.tracks.boxes, seen.redacted_image.shape),
            np.ones(len(slots)),
        )
        table.feature_sums[slots] += seen.duration_s * weights[:, None] * np.column_stack(features)
        strengths = table.evidence[slots] / (table.seconds[slots] + 1)
        table.novelty[slots] += seen.duration_s * weights * compute_novelty(seen.tracks.boxes, strengths)

    def _withdraw(self, slots: Array) -> None:
        """Takes what has turned out to be no object off the list, unless someone has answered for it."""
        table = self._table
        table.evidence[slots] = table.novelty[slots] = table.scores[slots] = 0
        table.is_dirty[slots] = True
        is_answered = (table.name_hashes[slots] != 0) | table.hidden[slots] | table.is_confirmed[slots]
        for slot in slots[table.announced[slots] & ~is_answered].tolist():
            queries.withdraw_query(self._store, int(table.ids[slot]))
            table.announced[slot], table.is_query_closed[slot] = False, True

    def _link(self) -> Array:
        """Returns each slot's heir. Of two candidates, the one that was announced first keeps its id."""
        table, votes, heirs = self._table, self._memory.votes, np.arange(len(self._table))
        while links := votes.pop_accepted_pairs():
            for pair in (pair for pair in links if votes.has_enough_votes(*pair) and self._memory.can_merge(*pair)):
                kept, other = sorted(pair, key=lambda slot: (not table.announced[slot], table.ids[slot]))
                self._memory.merge_slots(kept, other)
                heirs[heirs == other] = kept
        return heirs

    def _keep_views(self, seen: Observation, slots: Array) -> None:
        best = self._table.quality
        beside = seen.get_all_boxes()
        better = seen.view_qualities > np.maximum(best[slots], self._table.min_quality[slots])
        for row in sorted(np.flatnonzero(better).tolist(), key=seen.view_qualities.__getitem__):
            self._memory.unsaved_views[int(slots[row])] = UnsavedView(self._cut(seen, row), beside)
            best[slots[row]] = seen.view_qualities[row]

    def _drop_view_of_person(self, slot: int) -> bool:
        """Checks the unsaved view. If little of the object is left, it falls back on a stored one, or is not listed."""
        table, views = self._table, self._memory.unsaved_views
        if dropped := slot in views and views[slot].view.ensure_redacted():
            # A poorer view is not tried, since blur and distance hide people from the check.
            table.min_quality[slot] = views.pop(slot).view.quality
            table.quality[slot] = sum(view.quality for view in self._store.read_views(int(table.ids[slot]), 1))
        return dropped

    def _cut(self, seen: Observation, row: int) -> View:
        view = seen.make_view(row, self.parameters.crop_margin)
        return (
            view
            if self.parameters.allow_people
            else person_filter.attach_redactor(view, seen.redacted_image, seen.redaction_mask)
        )

    def _ask_again(self, seen: Observation, slots: Array) -> None:
        """A named candidate that no longer looks like itself may be another object in its place."""
        table = self._table
        named = table.named_appearances[slots].any(1) & ~table.hidden[slots]
        unlike = named & (table.self_similarity[slots] < self._calibration.look_alike)
        good_view = seen.view_qualities >= 0.7 * table.quality[slots]
        for row in np.flatnonzero(unlike & good_view & (table.visit_evidence[slots] >= CLEAR_SIGHT)).tolist():
            slot = int(slots[row])
            view, limit = self._cut(seen, row), self.parameters.queries_per_minute
            if (
                table.named_appearances[slot].any()
                and not view.ensure_redacted()
                and self._budget.try_acquire(self._time, limit)
            ):
                self._memory.unsaved_views[slot], table.named_appearances[slot] = (
                    UnsavedView(view, seen.get_all_boxes()),
                    0,
                )
                self.save(np.array([slot]))
                self._ask(EventKind.BETTER_VIEW, slot, view)

    def _report_changes(self) -> None:
        if changes := self._mapper.record_changes():
            self.save(self._out_of_sight())
        for change in changes:
            score = float(self._table.scores[self._memory.get_slots(np.array([change.id]))[0]])
            self._emit(EventKind(change.change), change.id, score, change=change)

    def _ask(self, kind: EventKind, slot: int, view: View) -> None:
        candidate = int(self._table.ids[slot])
        queries.open_query(self._store, candidate, view.key)
        self._emit(kind, candidate, float(self._table.scores[slot]), view)

    def _emit(self, kind: EventKind, candidate: int, score: float, crop: View | None = None, **details: Any) -> None:
        when = self._now.number, self._now.stamp_ns
        self._events.append(Event(kind, candidate, *when, score, crop, camera=self._camera, **details))
        self._store.add_event(self._events[-1])
