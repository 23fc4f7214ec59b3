"""Candidates, views, boxes and events in SQLite: so memory does not grow, and a file outlasts the run."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraFrameLocation, Location
from kod_proposals.inventory.candidate_table import CANDIDATE_STATISTICS_DTYPE, l2_normalise
from kod_proposals.inventory.name_matching import EXACT_MATCH
from kod_proposals.inventory.records import (
    MAX_VIEW_COUNT,
    NOT_AN_OBJECT,
    Answer,
    CandidateRecord,
    Change,
    Event,
    EventKind,
    RunRecord,
)
from kod_proposals.inventory.storage.blob_formats import PLACE_DTYPE, TRACK_HISTORY_DTYPE
from kod_proposals.inventory.storage.connection import BUSY_TIMEOUT_S, StoreConnection
from kod_proposals.inventory.storage.schema import PERSON_LISTED, PERSON_NAMED
from kod_proposals.masks import MASK_SIZE
from kod_proposals.observation.observations import NO_CANDIDATE_ID, PredictedBoxes
from kod_proposals.observation.views import View
from kod_proposals.tracking.tracks import APPEARANCE_DIM

_VIEW = "SELECT frame, stamp, camera, box, window, frame_side, mask, quality, spot, appearance, checked, jpeg, key"
_VIEW += " FROM views"
_OWN_ANSWERS = "FROM answers JOIN views ON key = view WHERE candidate = id"
_IS_CONFIRMED = f"EXISTS (SELECT 1 {_OWN_ANSWERS} AND stands IN ({PERSON_NAMED}, {PERSON_LISTED}))"
# The latest name or decision, if it is a name that was not applied and that contradicts a person's decision.
_SUGGESTION = f"""(SELECT json_array(suggested.name, suggested.confidence) FROM answers AS suggested
    WHERE suggested.number = (SELECT max(number) {_OWN_ANSWERS} AND (answers.name NOT NULL OR stands))
    AND NOT suggested.stands AND {_IS_CONFIRMED} AND iif(
        candidates.name IS NULL,
        suggested.name = '{NOT_AN_OBJECT}',
        match_name(candidates.name, suggested.name) != {EXACT_MATCH}
    ))"""
# A run shows its own locations first, even by odometry.
_LISTED = f"""SELECT id, score, name, confidence, hidden, first_seen, last_seen, coalesce(
    (SELECT location FROM locations WHERE candidate = id AND run = ?1 ORDER BY lasting),
    (SELECT location FROM locations WHERE candidate = id AND lasting NOT NULL ORDER BY lasting DESC)
), (SELECT gone FROM locations WHERE candidate = id AND lasting), {_SUGGESTION} FROM candidates"""
_ON_LIST = """+last_frame >= ?2 AND (score >= ?3 OR announced) AND hidden = ?4
    AND (?5 = '' OR match_name(name, ?5))
    AND EXISTS (SELECT 1 FROM views WHERE candidate = id AND frame >= ?2)"""
_UNCITED = "NOT EXISTS (SELECT 1 FROM events WHERE view = key) AND NOT EXISTS (SELECT 1 FROM answers WHERE view = key)"
_UNCITED += " AND NOT EXISTS (SELECT 1 FROM queries WHERE queries.candidate = views.candidate AND view = key)"


class CandidateStatus(NamedTuple):
    announced: bool
    hidden: bool
    name: str | None
    named_appearance: Array  # Zero without a name, and while the name is being asked about again.
    is_confirmed: bool  # A person has named it, or has listed it again.


def _listed(row: tuple[Any, ...]) -> CandidateRecord:
    candidate, score, name, confidence, hidden, first_seen, last_seen, location, gone, suggestion_json = row
    answer, where = Answer(name, confidence) if name else None, location and Location(*json.loads(location))
    suggestion = Answer(*json.loads(suggestion_json)) if suggestion_json else None
    return CandidateRecord(candidate, score, answer, bool(hidden), first_seen, last_seen, where, bool(gone), suggestion)


def _appearance(blob: bytes | None) -> Array:
    return np.frombuffer(blob, "<f2").astype(np.float32) if blob else np.zeros(APPEARANCE_DIM, np.float32)


class Store(StoreConnection):
    """Shows all runs, end to end, until `begin_run`. From then on it shows that run, in the run's own frame numbers."""

    def __init__(self, path: Path | None, read_only: bool = False, busy_timeout_s: float = BUSY_TIMEOUT_S) -> None:
        super().__init__(path, read_only, busy_timeout_s)
        self.run_number = self.first_frame = self.next_id = 0

    def read_setting(self, name: str, default: object = None) -> Any:
        row = self.execute("SELECT value FROM settings WHERE name = ?", name).fetchone()
        return row[0] if row else default

    def write_setting(self, name: str, value: object) -> None:
        upsert = "INSERT INTO settings VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2"
        self.execute(f"{upsert} WHERE value IS NOT ?2", name, value)

    def begin_run(self, source: str, kept_unannounced: int) -> None:
        """Drops what would otherwise pile up: boxes from before the last run, and stale unannounced candidates."""
        last = "SELECT first_frame, first_frame + max(frames) FROM runs JOIN cameras ON run = number GROUP BY number"
        previous, self.first_frame = self.execute(f"{last} ORDER BY number DESC LIMIT 1").fetchone() or (0, 0)
        # A run that was killed may have saved a view of a frame that it had not yet counted.
        (self.first_frame,) = self.execute(
            "SELECT max(coalesce(max(frame), -1) + 1, ?) FROM views", self.first_frame
        ).fetchone()
        self.execute("DELETE FROM sightings WHERE frame < ?", previous)
        self.execute("DELETE FROM revisions")
        self.execute("DELETE FROM locations WHERE NOT lasting")
        self.execute("DELETE FROM paths WHERE frame_id != ?", self.read_setting("map_frame"))
        self.execute("DELETE FROM runs WHERE number NOT IN (SELECT run FROM cameras UNION SELECT run FROM events)")
        unannounced = "SELECT id FROM candidates WHERE NOT announced"
        unseen = f"{unannounced} AND last_frame < ? AND NOT EXISTS (SELECT 1 FROM views WHERE candidate = id)"
        surplus = f"{unannounced} ORDER BY last_frame DESC LIMIT -1 OFFSET ?"
        for query, value in ((unseen, previous), (surplus, kept_unannounced)):
            for (candidate,) in self.execute(query, value).fetchall():
                self.delete_candidate(candidate)
        row = self.first_frame, time.time(), source.encode(errors="replace").decode()
        self.run_number = (
            self.execute("INSERT INTO runs (first_frame, started, source) VALUES (?, ?, ?)", *row).lastrowid or 0
        )
        self.next_id = max(self.next_id, self.read_setting("next_id"))

    def clear(self) -> None:
        for (candidate,) in self.execute("SELECT id FROM candidates").fetchall():
            self.delete_candidate(candidate)
        for table in ("places", "sightings", "paths"):
            self.execute(f"DELETE FROM {table}")

    def read_runs(self) -> list[RunRecord]:
        rows = self.execute("SELECT number, started, source FROM runs")
        records = {number: RunRecord(number, started, source, {}) for number, started, source in rows}
        for run, camera, frames in self.execute("SELECT * FROM cameras"):
            records[run].frames[camera] = frames
        return list(records.values())

    def save_progress(self, revision: int) -> None:
        self.write_setting("next_id", max(self.next_id, self.read_setting("next_id")))
        self.execute("DELETE FROM revisions WHERE number <= ?", revision)

    def add_revision(self, kind: str, candidate: int = NO_CANDIDATE_ID, other: int = NO_CANDIDATE_ID) -> None:
        self.execute("INSERT INTO revisions VALUES (NULL, ?, ?, ?)", kind, candidate, other)

    def read_revisions(self, after: int) -> list[tuple[int, str, int, int]]:
        return self.execute("SELECT * FROM revisions WHERE number > ?", after).fetchall()

    def read_last_revision_number(self) -> int:
        return self.execute("SELECT coalesce(max(number), 0) FROM revisions").fetchone()[0]

    def save_candidates(self, ids: Array, scores: Array, announced: Array, sums: Array, times: Array) -> None:
        """`times` has when each was first and last seen in this run, where that is finite."""
        seen = np.where(np.isfinite(times), times, np.nan).tolist()
        rows = zip(ids.tolist(), scores.tolist(), announced.tolist(), sums, seen, strict=True)
        self.execute_many(
            "INSERT INTO candidates (id, score, announced, sums, first_seen, last_seen, last_frame) "
            "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (id) DO UPDATE SET score = ?2, sums = ?4, "
            "announced = announced OR ?3, first_seen = coalesce(first_seen, ?5), last_seen = coalesce(?6, last_seen), "
            "last_frame = iif(?6 IS NULL, last_frame, ?7)",
            [(*row, packed.tobytes(), *when, self.first_frame) for *row, packed, when in rows],
        )

    def read_ids_to_preload(self, limit: int) -> list[int]:
        """The announced ones go first, and the latest of those."""
        query = "SELECT id FROM candidates ORDER BY announced DESC, last_frame DESC, score DESC, id LIMIT ?"
        return sorted(candidate for (candidate,) in self.execute(query, limit))

    def has_candidate(self, candidate: int) -> bool:
        return bool(self.execute("SELECT 1 FROM candidates WHERE id = ?", candidate).fetchone())

    def read_statistics(self, candidate: int) -> tuple[float, Array]:
        """Its score, and what it was made from."""
        score, blob = self.execute("SELECT score, sums FROM candidates WHERE id = ?", candidate).fetchone()
        return score, np.frombuffer(
            blob or bytes(CANDIDATE_STATISTICS_DTYPE.itemsize), CANDIDATE_STATISTICS_DTYPE
        ).copy().reshape(())

    def write_statistics(self, candidate: int, sums: Array) -> None:
        self.execute("UPDATE candidates SET sums = ? WHERE id = ?", sums.tobytes(), candidate)

    def read_appearance(self, candidate: int) -> Array:
        return l2_normalise(self.read_statistics(candidate)[1]["appearance_sums"])

    def read_status(self, candidate: int) -> CandidateStatus | None:
        judged = f"SELECT appearance {_OWN_ANSWERS} AND stands AND answers.name NOT NULL"
        settled = "name NOT NULL AND NOT EXISTS (SELECT 1 FROM queries WHERE candidate = id)"
        appearance = f"iif({settled}, ({judged} ORDER BY number DESC LIMIT 1), NULL)"
        row = self.execute(
            f"SELECT announced, hidden, name, {appearance}, {_IS_CONFIRMED} FROM candidates WHERE id = ?", candidate
        ).fetchone()
        return row and CandidateStatus(bool(row[0]), bool(row[1]), row[2], _appearance(row[3]), bool(row[4]))

    def has_query_or_answer(self, candidate_id: int) -> bool:
        has_answer = f"EXISTS (SELECT 1 {_OWN_ANSWERS})"
        has_query = "EXISTS (SELECT 1 FROM queries WHERE candidate = id)"
        query = f"SELECT {has_answer} OR {has_query} FROM candidates WHERE id = ?"
        return bool(self.execute(query, candidate_id).fetchone()[0])

    def read_forbidden_merges(self, candidate: int) -> list[int]:
        return [other for (other,) in self.execute("SELECT other FROM apart WHERE candidate = ?", candidate)]

    def resolve_id(self, candidate: int) -> int:
        """The id that a candidate goes by after its merges."""
        if 0 < candidate < 2**63:
            (heir,) = self.execute("SELECT heir FROM heirs WHERE id = ?", candidate).fetchone() or (candidate,)
            if self.has_candidate(heir):
                return heir
        raise InputError(f"there is no object {candidate}")

    def delete_candidate(self, candidate: int) -> None:
        """Deletes a candidate with all that belongs to it."""
        for rows in (
            "events WHERE id = ?1 OR id IN (SELECT id FROM heirs WHERE heir = ?1)",
            "changes WHERE candidate = ?1 OR candidate IN (SELECT id FROM heirs WHERE heir = ?1)",
            "answers WHERE view IN (SELECT key FROM views WHERE candidate = ?1)",
            "heirs WHERE heir = ?1",
            "apart WHERE candidate = ?1 OR other = ?1",
            *(f"{table} WHERE candidate = ?1" for table in ("sightings", "views", "shown", "queries", "locations")),
            "candidates WHERE id = ?1",
        ):
            self.execute(f"DELETE FROM {rows}", candidate)

    def read_candidate(self, candidate: int) -> CandidateRecord:
        return _listed(self.execute(f"{_LISTED} WHERE id = ?2", self.run_number, self.resolve_id(candidate)).fetchone())

    def read_map_location(self, candidate: int) -> tuple[Location, bool] | None:
        """With whether it is gone from there."""
        row = self.execute("SELECT location, gone FROM locations WHERE candidate = ? AND lasting", candidate).fetchone()
        return row and (Location(*json.loads(row[0])), bool(row[1]))

    def read_ranking(
        self, least_score: float, all_runs: bool, hidden: bool, name: str, limit: int, offset: int
    ) -> list[CandidateRecord]:
        """The candidates that have a view, and that were announced or reach this score. Best first.

        With `name`, only the matches of `match_name`, and the exact ones first.
        """
        values = self.run_number, 0 if all_runs else self.first_frame, least_score, hidden, name, limit, offset
        order = "match_name(name, ?5) DESC, score DESC, id" if name else "score DESC, id"
        rows = self.execute(f"{_LISTED} WHERE {_ON_LIST} ORDER BY {order} LIMIT ?6 OFFSET ?7", *values)
        return list(map(_listed, rows))

    def count_candidates(self, least_score: float, hidden: bool, name: str) -> int:
        values = self.run_number, 0, least_score, hidden, name
        return self.execute(f"SELECT count(*) FROM candidates WHERE {_ON_LIST}", *values).fetchone()[0]

    def add_view(self, candidate: int, view: View, shown: PredictedBoxes) -> None:
        """Keeps the candidate's best few views of this run and of earlier ones, and all that are cited."""
        when = self.first_frame + view.frame, view.stamp, view.camera, view.frame_side_px
        texts = map(json.dumps, (view.box, view.crop_box, view.camera_location))
        blobs = np.packbits(view.mask).tobytes(), view.appearance.astype("<f2").tobytes(), view.jpeg
        row = candidate, candidate, view.quality, view.is_redacted, *when, *texts, *blobs
        view.key = self.execute(f"INSERT INTO views VALUES (NULL{', ?' * len(row)})", *row).lastrowid or 0
        others = zip(shown.ids.tolist(), shown.boxes.tolist(), strict=True)
        self.execute_many(
            "INSERT INTO shown VALUES (?, ?, ?, ?, ?, ?)",
            [(view.key, other, *where) for other, where in others if other not in (candidate, NO_CANDIDATE_ID)],
        )
        for era in (">=", "<"):
            own = f"SELECT key FROM views WHERE candidate = ?1 AND frame {era} ?2 AND key != ?3 ORDER BY quality DESC"
            worse = f"{own} LIMIT -1 OFFSET {MAX_VIEW_COUNT - (era == '>=')}"
            self.execute(
                f"DELETE FROM views WHERE key IN ({worse}) AND {_UNCITED}", candidate, self.first_frame, view.key
            )

    def update_view(self, view: View) -> None:
        row = (
            json.dumps(view.camera_location),
            view.appearance.astype("<f2").tobytes(),
            view.jpeg,
            view.is_redacted,
            view.key,
        )
        self.execute("UPDATE views SET (spot, appearance, jpeg, checked) = (?, ?, ?, ?) WHERE key = ?", *row)

    def read_view(self, key: int, first_frame: int | None = None) -> View | None:
        row = self.execute(f"{_VIEW} WHERE key = ?", key).fetchone()
        return row and self._view(row, self.first_frame if first_frame is None else first_frame)

    def read_views(self, candidate: int, limit: int = -1, all_runs: bool = False) -> list[View]:
        """Best first."""
        query = f"{_VIEW} WHERE candidate = ? AND frame >= ? ORDER BY quality DESC, key LIMIT ?"
        rows = self.execute(query, candidate, 0 if all_runs else self.first_frame, limit)
        return [self._view(row, self.first_frame) for row in rows]

    def read_frame_views(self, frame: int, camera: str) -> list[View]:
        rows = self.execute(f"{_VIEW} WHERE frame = ? AND camera = ?", self.first_frame + frame, camera)
        return [self._view(row, self.first_frame) for row in rows]

    def add_track_history(self, camera: str, frames: int, batches: dict[int, Array]) -> None:
        self.execute("INSERT OR REPLACE INTO cameras VALUES (?, ?, ?)", self.run_number, camera, frames)
        for rows in batches.values():
            rows["frame"] += self.first_frame
        self.execute_many(
            "INSERT INTO sightings VALUES (NULL, ?1, ?1, ?2, ?3, ?4)",
            [(candidate, camera, int(rows["frame"][-1]), rows.tobytes()) for candidate, rows in batches.items()],
        )

    def read_last_batch_number(self) -> int:
        return self.execute("SELECT coalesce(max(batch), 0) FROM sightings").fetchone()[0]

    def delete_batches(self, last: int) -> None:
        self.execute("DELETE FROM sightings WHERE batch <= ?", last)

    def read_track_history(self, candidate: int, all_runs: bool = False) -> dict[str, Array]:
        """By camera, rows of frame, stamp, box and score. Each frame has one: its view's box, or its best track's."""
        own = "WHERE candidate = ? AND frame >= ?", candidate, 0 if all_runs else self.first_frame
        batches = self.execute(f"SELECT camera, rows FROM sightings {own[0]}", *own[1:]).fetchall()
        views = self.execute(
            f"SELECT camera, frame, stamp, box FROM views {own[0]} ORDER BY quality, key DESC", *own[1:]
        ).fetchall()
        result = {}
        for camera in sorted({row[0] for row in batches + views}):
            rows = np.frombuffer(b"".join(blob for name, blob in batches if name == camera), TRACK_HISTORY_DTYPE)
            viewed = np.array(
                [(*when, json.loads(box), 0) for name, *when, box in views if name == camera], TRACK_HISTORY_DTYPE
            )
            rows = np.concatenate([rows[np.argsort(-rows["score"], kind="stable")], viewed])
            rows = rows[np.unique(rows["frame"], return_index=True)[1]]
            rows["box"][np.searchsorted(rows["frame"], viewed["frame"])] = viewed["box"]
            rows["frame"] -= self.first_frame
            result[camera] = rows
        return result

    def save_places(self, places: dict[int, Array]) -> None:
        rows = [(number, self.first_frame, place.tobytes()) for number, place in places.items()]
        self.execute_many("INSERT OR REPLACE INTO places VALUES (?, ?, ?)", rows)

    def read_places(self) -> dict[int, Array]:
        """By number, oldest first. Their landmarks have the ids that they now go by."""
        rows = self.execute("SELECT number, content FROM places ORDER BY age, number").fetchall()
        places = np.frombuffer(b"".join(content for _, content in rows), PLACE_DTYPE).copy()
        distinct, inverse = np.unique(places["ids"], return_inverse=True)
        heir = "coalesce((SELECT heir FROM heirs WHERE id = value), value)"
        heirs = self.execute(f"SELECT {heir} FROM json_each(?) ORDER BY key", json.dumps(distinct.tolist())).fetchall()
        places["ids"] = np.array(heirs, int).ravel()[inverse].reshape(places["ids"].shape)
        return {number: places[index, ...] for index, (number, _) in enumerate(rows)}

    def add_event(self, event: Event) -> None:
        when = self.run_number, self.first_frame + event.frame, event.stamp, event.camera
        row = event.event, event.id, *when, event.score, event.crop and event.crop.key, event.into
        ends = event.change and json.dumps([event.change.origin, event.change.destination])
        self.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row, ends)

    def read_events(self) -> list[Event]:
        """If this run owes a report, those of the earlier runs that still owe theirs come first."""
        owed = "SELECT number FROM runs WHERE report = 'owed' AND (SELECT report FROM runs WHERE number = ?1) = 'owed'"
        query = (
            f"SELECT events.*, first_frame FROM events JOIN runs ON number = run WHERE run IN ({owed} UNION SELECT ?1)"
        )
        events = []
        for kind, candidate, run, frame, stamp, camera, score, key, into, ends, first in self.execute(
            f"{query} OR NOT ?1 ORDER BY events.rowid", self.run_number
        ):
            first, earlier = (first, run if run != self.run_number else None) if self.run_number else (0, None)
            view = self.read_view(key, first) if key else None
            change = ends and Change._make([kind, candidate, *json.loads(ends), run, None, None])
            events.append(
                Event(EventKind(kind), candidate, frame - first, stamp, score, view, into, camera, earlier, change)
            )
        return events

    @staticmethod
    def _view(row: tuple[Any, ...], first_frame: int) -> View:
        frame, stamp, camera, box, window, side, bits, quality, spot, appearance, checked, jpeg, key = row
        where: tuple[Any, Any, Any, Any] = (
            json.loads(box),
            json.loads(window),
            side,
            np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(MASK_SIZE, MASK_SIZE),
        )
        content = CameraFrameLocation(*json.loads(spot)), _appearance(appearance), bool(checked), jpeg
        return View(frame - first_frame, stamp, camera, *where, quality, *content, key)
