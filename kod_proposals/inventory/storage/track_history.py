"""The candidates' boxes on every frame. They are stored in batches, one blob for each candidate and camera."""

from collections import defaultdict

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.inventory.storage.blob_formats import TRACK_HISTORY_DTYPE
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation.observations import NO_CANDIDATE_ID, VisibleCandidates
from kod_proposals.sensing.frames import FrameTime


class TrackHistoryBuffer:
    """Those that are not yet in the store."""

    def __init__(self) -> None:
        self._frames: dict[str, list[tuple[Array, Array]]] = defaultdict(list)  # By camera: ids and rows.
        self._counts: dict[str, int] = {}

    def add_frame(self, now: FrameTime, camera: str, seen: VisibleCandidates) -> None:
        rows = np.empty(len(seen), TRACK_HISTORY_DTYPE)
        rows["frame"], rows["stamp"], rows["box"], rows["score"] = now.number, now.stamp_ns, seen.boxes, seen.scores
        self._frames[camera].append((seen.ids, rows))
        self._counts[camera] = now.number + 1

    def flush(self, store: Store, heirs: dict[int, int]) -> list[int]:
        """Returns the ids that have got rows."""
        written: list[int] = []
        for camera, frames in self._frames.items():
            ids, rows = map(np.concatenate, zip(*frames, strict=True))
            distinct, inverse = np.unique(ids, return_inverse=True)
            ids = np.array([heirs.get(each, each) for each in distinct.tolist()], int)[inverse]
            order = np.argsort(ids, kind="stable")
            owners, starts = np.unique(ids[order], return_index=True)
            batches = dict(zip(owners.tolist(), np.split(rows[order], starts[1:]), strict=False))
            batches.pop(NO_CANDIDATE_ID, None)
            store.add_track_history(camera, self._counts[camera], batches)
            written += batches
        self._frames.clear()
        return written
