"""The candidates that a run holds in memory, kept in step with their store.

Nothing is written before `save`, so a frame that announces nothing does not wait for the disk.
"""

import time as clock
from typing import NamedTuple

import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.core.array_types import Array
from kod_proposals.inventory import corrections
from kod_proposals.inventory.association import place_recognition
from kod_proposals.inventory.association.place_recognition import PlaceRecogniser
from kod_proposals.inventory.association.vote_matrix import VoteMatrix
from kod_proposals.inventory.candidate_table import NO_SLOT, CandidateTable
from kod_proposals.inventory.mapping.location_table import LocationTable
from kod_proposals.inventory.storage.locations import LocationWriter
from kod_proposals.inventory.storage.store import Store
from kod_proposals.inventory.storage.track_history import TrackHistoryBuffer
from kod_proposals.observation.observations import NO_CANDIDATE_ID, PredictedBoxes
from kod_proposals.observation.views import View

HALF_LIFE = 600.0  # Seconds out of sight after which a candidate has half the claim to its slot.
BUSY = 0.6  # Seconds for which a candidate that was just seen keeps its slot in any case.
RESTORED = 0.75  # The share of the slots that a store's candidates get at the start.
EVICTED = 0.02  # The share of the slots that is cleared at once, since each clearing writes to the disk.
_BLANK = CandidateTable.allocate(1)[0]


class UnsavedView(NamedTuple):
    view: View
    beside: PredictedBoxes  # The candidates on its frame, some of which its crop may show.


class CacheRemoval(NamedTuple):
    """An announced candidate that has left memory: into another one, or else into the store alone."""

    id: int
    score: float
    into: int | None


class CandidateCache:
    def __init__(self, store: Store, capacity: int, place_capacity: int) -> None:
        self._store, self.table, self.votes = store, CandidateTable.allocate(capacity), VoteMatrix(capacity)
        self.location_table, self.track_history = LocationTable(capacity), TrackHistoryBuffer()
        self.is_persistent = store.path is not None
        self.location_writer = LocationWriter(store)
        self.unsaved_views: dict[int, UnsavedView] = {}  # By slot, the best one that is not yet in the store.
        self.removals: list[CacheRemoval] = []
        self.renamed: dict[int, int] = {}  # For the observers: heirs by id, or NO_CANDIDATE_ID.
        self.start_time_s = clock.time()  # The Unix time of the run's second 0.
        self._slot_of: dict[int, int] = {}
        self._heirs: dict[int, int] = {}  # For what is not yet saved, likewise.
        self._merges: list[tuple[int, int]] = []  # Those that the store has yet to follow.
        self._claimed = np.full(capacity, -np.inf)  # When each slot was last given out or called for.
        self._erased = False
        self._revision = store.read_last_revision_number()
        stored = store.read_places()
        self.place_recogniser = PlaceRecogniser(max(place_capacity, max(stored, default=-1) + 1))
        remembered = store.read_ids_to_preload(int(RESTORED * capacity))
        # The store may have candidates that are not here.
        self.is_partial = len(remembered) == int(RESTORED * capacity)
        for candidate in remembered:
            self._load(candidate)
        for age, (number, view) in enumerate(stored.items()):
            self.place_recogniser.set_view(number, view, self.get_slots(view["ids"]), -1 / (1 + age))

    def get_slots(self, ids: Array) -> Array:
        return np.array([self._slot_of.get(each, NO_SLOT) for each in ids.tolist()], int)

    def allocate_ids(self, least_ids: Array, time: float) -> Array:
        """Ids for new candidates; NO_CANDIDATE_ID where there is no room."""
        ids = np.full(len(least_ids), NO_CANDIDATE_ID)
        for row, slot in enumerate(self._free_slots(len(ids), time).tolist()):
            ids[row] = self.table.ids[slot] = candidate = max(self._store.next_id, int(least_ids[row]))
            self._store.next_id, self._slot_of[candidate] = candidate + 1, slot
            self.table.first_seen[slot] = self._claimed[slot] = time
        return ids

    def load_candidates(self, ids: Array, time: float) -> None:
        """Loads those of the candidates that only the store has, as far as there is room."""
        slots = self.get_slots(ids)
        self._claimed[slots[slots != NO_SLOT]] = time
        for candidate in dict.fromkeys(ids[slots == NO_SLOT].tolist()):
            if candidate in self._heirs or not self._store.has_candidate(candidate):
                self.place_recogniser.replace_id(candidate, NO_CANDIDATE_ID, NO_SLOT)
            elif len(self._free_slots(1, time)):
                self._claimed[self._load(candidate)] = time

    def can_merge(self, first: int, second: int) -> bool:
        """Not two with different names, and not junk with something that has a name or that a person has listed."""
        names, hidden = self.table.name_hashes[[first, second]], self.table.hidden[[first, second]]
        if names.all() and names[0] != names[1]:
            return False
        must_stay_listed = (names != 0) | self.table.is_confirmed[[first, second]]
        return hidden[0] == hidden[1] or not must_stay_listed[~hidden].any()

    def merge_slots(self, kept: int, other: int) -> None:
        table = self.table
        candidate, into = int(table.ids[other]), int(table.ids[kept])
        if table.announced[other]:
            self.removals.append(CacheRemoval(candidate, float(table.scores[other]), into))
        if table.is_stored[other]:
            self._merges.append((candidate, into))
        if other in self.unsaved_views and table.quality[other] > table.quality[kept]:
            self.unsaved_views[kept] = self.unsaved_views[other]
        self.location_table.merge_slots(kept, other, max(kept, other, key=table.last_seen.__getitem__))
        table.merge_slots(kept, other)
        self.votes.merge_slots(kept, other)
        self.place_recogniser.replace_id(candidate, into, kept)
        self._inherit(candidate, into)
        self._clear(other)

    def is_retired(self, candidate: int) -> bool:
        return candidate not in self._slot_of and candidate not in self._heirs and self._store.has_candidate(candidate)

    def pop_erasure_flag(self) -> bool:
        """Whether pictures have been erased from the store since the last call. Unsaved ones must then go too."""
        erased, self._erased = self._erased, False
        return erased

    def pop_id_changes(self) -> dict[int, int]:
        renamed, self.renamed = self.renamed, {}
        return _followed(renamed)

    def save(self, view_slots: Array) -> None:
        """Writes all that has changed, and the unsaved views of these slots."""
        store, table = self._store, self.table
        for candidate, into in self._merges:
            corrections.merge_rows(store, candidate, into)
        slots = np.flatnonzero(table.is_dirty)
        times = self.start_time_s + np.column_stack([table.first_seen[slots], table.last_seen[slots]])
        store.save_candidates(
            table.ids[slots], table.scores[slots], table.announced[slots], table.pack_statistics(slots), times
        )
        table.is_stored[slots], table.is_dirty[slots] = True, False
        for slot, location in self.location_table.get_updated_locations(slots).items():
            self.location_writer.write(
                int(table.ids[slot]), location, self.location_table.is_comparable, self.location_table.goals[slot]
            )
        heirs, self._heirs, self._merges = _followed(self._heirs), {}, []
        for ids in {
            id(beside): beside.ids for _, beside in self.unsaved_views.values()
        }.values():  # Once for each frame.
            ids[:] = [heirs.get(each, each) for each in ids.tolist()]
        wanted = set(view_slots.tolist())
        for slot in [slot for slot in self.unsaved_views if slot in wanted]:
            view, beside = self.unsaved_views.pop(slot)
            shown = beside[box.intersection_over_area(beside.boxes, np.array([view.crop_box]))[:, 0] > 0]
            store.add_view(int(table.ids[slot]), view, shown)
        written = self.track_history.flush(store, heirs)
        table.is_stored[np.isin(table.ids, written)] = True
        store.save_places(self.place_recogniser.pop_changed_views())
        store.save_progress(self._revision)

    def apply_revisions(self, time: float) -> bool:
        """Follows the answers and corrections that the store has had since. Returns whether there were any."""
        revisions = self._store.read_revisions(self._revision)
        for self._revision, kind, candidate, other in revisions:
            self._erased |= kind == "forgotten"
            if kind == "merged":
                self._follow_merge(candidate, other, time)
            elif kind == "split":
                self._let_go(candidate, other)
            elif kind == "forgotten":
                self._follow_forget(candidate)
            elif kind == "apart" and {candidate, other} <= self._slot_of.keys():
                self.votes.forbid_pair(self._slot_of[candidate], self._slot_of[other])
            elif kind == "thumbnail_erased":
                # This revision has a place number, not a candidate id.
                self.place_recogniser.views["picture"][candidate] = 0
            elif kind == "redacted" and candidate in self._slot_of:
                self.table.quality[self._slot_of[candidate]] = 0
                self.table.announced_quality[self._slot_of[candidate]] = 0
            elif candidate in self._slot_of:
                self._read_answer(self._slot_of[candidate])
        # These save, which any earlier would write back what a later correction has merged or forgotten.
        for _, kind, candidate, other in revisions:
            if kind == "split":
                self._follow_split(candidate, other, time)
        return bool(revisions)

    def _follow_merge(self, candidate: int, into: int, time: float) -> None:
        if candidate in self._slot_of:
            self.load_candidates(np.array([candidate, into]), time)
        if candidate in self._slot_of and into in self._slot_of:
            self.table.is_stored[self._slot_of[candidate]] = False  # The store has already followed.
            self.merge_slots(self._slot_of[into], self._slot_of[candidate])
        else:
            self.place_recogniser.replace_id(candidate, into, self._slot_of.get(into, NO_SLOT))
            self._drop(candidate)
        if into in self._slot_of:
            self._read_answer(self._slot_of[into])

    def _let_go(self, candidate: int, part: int) -> None:
        """After a split its tracks start afresh, since they may be on either of the two."""
        if (slot := self._slot_of.get(candidate)) is not None:
            self._clear(slot)
            self.renamed[candidate] = NO_CANDIDATE_ID
        if part in self._slot_of:  # The store has given out an id that this run had used since its last save.
            self.place_recogniser.replace_id(part, NO_CANDIDATE_ID, NO_SLOT)
            self._drop(part)
        self._store.next_id = max(self._store.next_id, part + 1)
        self.removals = [each for each in self.removals if each.id != part]

    def _follow_split(self, candidate: int, part: int, time: float) -> None:
        self.save(np.zeros(0, int))
        self.load_candidates(np.array([candidate, part]), time)
        if self._store.has_candidate(candidate) and self._store.has_candidate(part):
            appearances = np.array([self._store.read_appearance(each) for each in (candidate, part)])
            self.place_recogniser.refresh_views(
                place_recognition.split_landmarks(self.place_recogniser.views, (candidate, part), appearances),
                self._slot_of,
            )

    def _follow_forget(self, candidate: int) -> None:
        self.place_recogniser.refresh_views(
            place_recognition.erase_landmarks(self.place_recogniser.views, candidate), self._slot_of
        )
        self._drop(candidate)
        self.table.quality[list(self.unsaved_views)] = 0  # Any unsaved view may show it.
        self.unsaved_views.clear()

    def _drop(self, candidate: int) -> None:
        self._inherit(candidate, NO_CANDIDATE_ID)
        if candidate in self._slot_of:
            self._clear(self._slot_of[candidate])

    def _inherit(self, candidate: int, heir: int) -> None:
        self._heirs[candidate] = self.renamed[candidate] = heir

    def _free_slots(self, count: int, time: float) -> Array:
        table = self.table
        if (needed := count - np.count_nonzero(table.ids == NO_CANDIDATE_ID)) > 0:
            latest = np.maximum(table.last_seen, self._claimed)
            idle = np.flatnonzero((table.ids != NO_CANDIDATE_ID) & (time - latest > BUSY))
            claims = (table.scores[idle] + table.announced[idle]) / (1 + (time - latest[idle].clip(0)) / HALF_LIFE)
            self._evict(idle[np.argsort(claims, kind="stable")[: max(needed, int(EVICTED * len(table)))]])
        return np.flatnonzero(table.ids == NO_CANDIDATE_ID)[:count]

    def _evict(self, slots: Array) -> None:
        """An announced candidate stays in the store, and comes back when its place is recognised."""
        table = self.table
        if len(slots):
            self.is_partial = True
            self.save(slots[table.announced[slots]])
        for slot, candidate in zip(slots.tolist(), table.ids[slots].tolist(), strict=True):
            if table.announced[slot] and np.isfinite(table.last_seen[slot]):
                self.removals.append(CacheRemoval(candidate, float(table.scores[slot]), None))
            elif not table.announced[slot] and np.isfinite(table.last_seen[slot]):
                self._store.delete_candidate(candidate)
            self.place_recogniser.replace_id(candidate, candidate, NO_SLOT)
            self.renamed[candidate] = NO_CANDIDATE_ID
            self._clear(slot)

    def _clear(self, slot: int) -> None:
        del self._slot_of[int(self.table.ids[slot])]
        self.table[slot], self._claimed[slot] = _BLANK, -np.inf
        self.votes.clear_slot(slot)
        self.location_table.clear_slot(slot)
        self.unsaved_views.pop(slot, None)

    def _load(self, candidate: int) -> int:
        table, slot = self.table, int(np.argmax(self.table.ids == NO_CANDIDATE_ID))
        table.ids[slot], table.is_stored[slot], self._slot_of[candidate] = candidate, True, slot
        table.scores[slot], sums = self._store.read_statistics(candidate)
        table.unpack_statistics(slot, sums)
        if stored := self._store.read_map_location(candidate):
            self.location_table.restore_location(slot, *stored)
        self._read_answer(slot)
        table.is_query_closed[slot] |= table.announced[slot] and self._store.has_query_or_answer(candidate)
        self.place_recogniser.replace_id(candidate, candidate, slot)
        for other in self._store.read_forbidden_merges(candidate):
            if other in self._slot_of:
                self.votes.forbid_pair(slot, self._slot_of[other])
        return slot

    def _read_answer(self, slot: int) -> None:
        table = self.table
        if (standing := self._store.read_status(int(table.ids[slot]))) is not None:
            table.announced[slot], table.hidden[slot] = standing.announced or table.announced[slot], standing.hidden
            table.is_confirmed[slot] = standing.is_confirmed
            table.name_hashes[slot] = hash(standing.name.casefold()) | 1 if standing.name else 0
            table.is_query_closed[slot] |= standing.hidden or bool(standing.name)
            table.named_appearances[slot], table.self_similarity[slot] = standing.named_appearance, 1


def _followed(heirs: dict[int, int]) -> dict[int, int]:
    """Each id's last heir. They are given in the order of the merges."""
    for candidate, heir in reversed(heirs.items()):
        heirs[candidate] = heirs.get(heir, heir)
    return heirs
