"""Place memory: past views with their candidates' boxes, transferred into a new view of the same place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.core.array_types import Array
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.inventory.association import layout_alignment
from kod_proposals.inventory.candidate_table import NO_SLOT, l2_normalise
from kod_proposals.inventory.storage.blob_formats import (
    APPEARANCE_QUANTISATION_SCALE,
    MAX_LANDMARK_COUNT,
    PLACE_DTYPE,
)
from kod_proposals.observation.observations import NO_CANDIDATE_ID
from kod_proposals.tracking.tracks import APPEARANCE_DIM

SHORTLIST, TRIED = 16, 4
SURE = 3.0  # The weight of agreeing look-alikes from which a view is surely of this place. A third of it counts.
FEW = 8  # Up to this many distinctive candidates in sight may have no layout.
KNOWN = 0.5  # A view is not kept if its candidates overlap their boxes in a kept one by this much.


@dataclass
class LandmarkLayout(StructOfArrays):
    """The candidates of one view."""

    ids: Array
    boxes: Array
    appearances: Array


def erase_landmarks(places: Array, candidate: int) -> Array:
    """Takes a candidate out of the places, and blanks each thumbnail that may show it. Returns those that changed."""
    own, present = places["ids"] == candidate, places["boxes"][..., 2] > 0
    neighbours = np.setdiff1d(places["ids"][own.any(1)], NO_CANDIDATE_ID)
    # A view of its neighbours may show it untracked, and a landmark without an id may have been it.
    changed = (np.isin(places["ids"], neighbours) | (present & (places["ids"] == NO_CANDIDATE_ID))).any(1)
    places["ids"][own], places["boxes"][own], places["appearances"][own], places["picture"][changed] = (
        NO_CANDIDATE_ID,
        0,
        0,
        0,
    )
    return np.flatnonzero(changed)


def split_landmarks(places: Array, ids: tuple[int, int], appearances: Array) -> Array:
    """After a split, give each landmark of the first id to the more similar part. Return as `erase_landmarks`."""
    own = places["ids"] == ids[0]
    places["ids"][own] = np.array(ids)[(places["appearances"][own] @ appearances.T).argmax(1)]
    return np.flatnonzero(own.any(1))


class PlaceRecogniser:
    def __init__(self, capacity: int) -> None:
        self._views = np.zeros(capacity, PLACE_DTYPE)
        self._count = 0
        # Compact copies for the searches over all views. A candidate that is not in memory has the slot NO_SLOT.
        self._ids, self._slots = (
            np.full((capacity, MAX_LANDMARK_COUNT), NO_CANDIDATE_ID),
            np.full((capacity, MAX_LANDMARK_COUNT), NO_SLOT),
        )
        self._gists = np.zeros((capacity, APPEARANCE_DIM), np.float32)
        self._used = np.full(capacity, -np.inf)
        self._mentioned: set[int] = set()
        self._changed: set[int] = set()

    @property
    def is_enabled(self) -> bool:
        return len(self._views) > 0

    @property
    def views(self) -> Array:
        return self._views[: self._count]

    def set_view(self, index: int, view: Array, slots: Array, time: float) -> None:
        self._views[index], self._ids[index], self._slots[index], self._used[index] = view, view["ids"], slots, time
        self._gists[index] = l2_normalise(view["appearances"].sum(0, np.float32))
        self._mentioned.update(view["ids"].tolist())
        self._count = max(self._count, index + 1)

    def refresh_views(self, indices: Array, slot_of: dict[int, int]) -> None:
        """Takes note of changes that were made through `views`."""
        for index in indices.tolist():
            slots = np.array([slot_of.get(each, NO_SLOT) for each in self._views["ids"][index].tolist()])
            self.set_view(index, self._views[index], slots, self._used[index])
            self._changed.add(index)

    def replace_id(self, candidate: int, into: int, slot: int) -> None:
        """Follows a merge or, with the same id twice, a move into or out of memory."""
        if candidate in self._mentioned:
            indices, rows = np.divmod(np.flatnonzero(self._ids[: self._count] == candidate), MAX_LANDMARK_COUNT)
            self._slots[indices, rows] = slot
            if into != candidate:
                self._ids[indices, rows] = self._views["ids"][indices, rows] = into
                self._changed.update(indices.tolist())
                self._mentioned.remove(candidate)
                self._mentioned.add(into)

    def pop_changed_views(self) -> dict[int, Array]:
        changed, self._changed = sorted(self._changed), set()
        return {index: self._views[index] for index in changed}

    def add_view(
        self, now: LandmarkLayout, slots: Array, image_side: int, get_image: Callable[[], Array], time: float
    ) -> None:
        """Keeps a view that is new, in the place of the one that has been of no use for longest."""
        now, slots = now[:MAX_LANDMARK_COUNT], slots[:MAX_LANDMARK_COUNT]
        boxes = now.boxes / image_side
        view, index = np.zeros((), PLACE_DTYPE), int(self._used.argmin())
        for kept in _best(np.isin(self._ids[: self._count], now.ids).sum(1), TRIED).tolist():
            same = self._ids[kept, :, None] == now.ids
            if (box.iou(self._views["boxes"][kept], boxes) * same).max(0).mean() >= KNOWN:
                self._used[kept] = time
                if self._views["picture"][kept].any():
                    return
                index = kept  # Its thumbnail has been erased.
        view["picture"] = layout_alignment.make_place_thumbnail(get_image())
        for name, column in (
            ("ids", now.ids),
            ("boxes", boxes),
            ("appearances", np.rint(APPEARANCE_QUANTISATION_SCALE * now.appearances)),
        ):
            view[name][: len(now)] = column
        self.set_view(index, view, np.pad(slots, (0, MAX_LANDMARK_COUNT - len(slots)), constant_values=NO_SLOT), time)
        self._changed.add(index)

    def find_matching_views(
        self, now: LandmarkLayout, has_twin: Array, image: Array, familiar: Array, look_alike: float, time: float
    ) -> Iterator[tuple[LandmarkLayout, float]]:
        """Old views of this place, each with its boxes moved into the present one, and how sure that is.

        `familiar` gives each slot's similarity to the nearest candidate in sight.
        """
        now, has_twin, side = now[:MAX_LANDMARK_COUNT], has_twin[:MAX_LANDMARK_COUNT], max(image.shape)
        shortlist = self._shortlist(now, familiar - look_alike)
        views = self._views[shortlist]
        appearances = views["appearances"] / APPEARANCE_QUANTISATION_SCALE
        similarities = (appearances.reshape(-1, APPEARANCE_DIM) @ now.appearances.T).reshape(
            -1, MAX_LANDMARK_COUNT, len(now)
        )
        # A view is worth trying for the look-alikes in it that are not already in sight under their own id.
        unseen = (similarities * ~np.isin(views["ids"], now.ids)[..., None]).max(1)
        nearest = similarities.max(1)
        for row in _best(((nearest - look_alike).clip(0) * (unseen >= nearest - 0.1)).sum(1), TRIED):
            present = views["boxes"][row, :, 2] > 0
            old = LandmarkLayout(views["ids"][row], views["boxes"][row].astype(float) * side, appearances[row])[present]
            excess = (similarities[row, present] - look_alike) / (1 - look_alike)
            moved, weight = layout_alignment.align_by_layout(old.boxes, now.boxes, excess, has_twin)
            if weight < SURE / 3 and np.count_nonzero(~has_twin) <= FEW:
                size, pictures = (
                    np.tile(image.shape[1::-1], 2),
                    (views["picture"][row], layout_alignment.make_place_thumbnail(image)),
                )
                found = layout_alignment.align_by_background(
                    old.boxes / size, now.boxes / size, excess, has_twin, *pictures
                )
                moved, weight = (moved, 0) if found is None else (found * size, SURE)
            if weight >= SURE / 3:
                self._used[shortlist[row]] = time
                yield LandmarkLayout(old.ids, moved, old.appearances)[old.ids != NO_CANDIDATE_ID], min(weight / SURE, 1)

    def _shortlist(self, now: LandmarkLayout, familiar: Array) -> Array:
        """The views with most look-alikes. Those whose candidates have left memory are judged by their gist."""
        slots = self._slots[: self._count]
        resemblance = np.append((familiar + 0.1).clip(0), 0)[slots].sum(1)
        absent = ((slots == NO_SLOT) & (self._ids[: self._count] != NO_CANDIDATE_ID)).sum(1) > (slots != NO_SLOT).sum(1)
        by_gist = _best(absent * (self._gists[: self._count] @ now.appearances.sum(0)), TRIED)
        return np.array(list(dict.fromkeys([*_best(resemblance, SHORTLIST), *by_gist])), int)


def _best(values: Array, count: int) -> Array:
    """The indices of the largest few values above 0."""
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]
