"""Makes a store of format 1 one of format 2."""

import json
import sqlite3
from collections import defaultdict

import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.inventory.candidate_table import CANDIDATE_STATISTICS_DTYPE, l2_normalise
from kod_proposals.inventory.records import NOT_AN_OBJECT
from kod_proposals.inventory.storage import schema
from kod_proposals.inventory.storage.blob_formats import PLACE_DTYPE
from kod_proposals.networks.model import ModelInfo
from kod_proposals.observation.observations import NO_CANDIDATE_ID
from kod_proposals.proposing.proposals import EMBEDDING_DIM
from kod_proposals.scoring.svm import sigmoid

_OLD_TABLES = ("progress", "candidates", "heirs", "sightings", "views", "events", "places")
_OLD_SIGHTING = np.dtype([("frame", "<i8"), ("stamp", "<i8"), ("box", "<f4", 4), ("score", "<f4")])
_BEST_VIEW = "(SELECT key FROM views WHERE candidate = id ORDER BY quality DESC, key LIMIT 1)"
# Format 1 did not tell its runs apart, so they become one. What was announced and never answered is an open query.
_COPY = f"""
UPDATE settings SET value = (SELECT next_id FROM old_progress) WHERE name = 'next_id';
INSERT INTO runs (number, first_frame, source) VALUES (1, 0, '');
INSERT INTO cameras SELECT 1, '', next_frame FROM old_progress;
INSERT INTO candidates (id, score, announced, hidden, name, confidence, last_frame, sums)
    SELECT id, score, announced, name IS '{NOT_AN_OBJECT}', name, confidence, last_frame, memory FROM old_candidates;
INSERT INTO heirs SELECT * FROM old_heirs;
INSERT INTO sightings SELECT NULL, candidate, candidate, '', frame, rows FROM old_sightings;
INSERT INTO events SELECT event, id, 1, frame, stamp, '', score, view, heir, NULL FROM old_events ORDER BY frame, rowid;
INSERT INTO views SELECT key, candidate, coalesce((SELECT id FROM events WHERE view = key), candidate), quality, 0,
    frame, stamp, '', 0, box, window, spot, mask, NULL, jpeg FROM old_views;
INSERT INTO answers SELECT NULL, {_BEST_VIEW}, name, confidence, NULL, 1 FROM candidates WHERE name IS NOT NULL;
INSERT INTO queries SELECT id, {_BEST_VIEW}, 0 FROM candidates
    WHERE announced AND name IS NULL AND {_BEST_VIEW} IS NOT NULL;
UPDATE candidates SET (first_seen, last_seen) =
    (SELECT min(stamp) / 1e9, max(stamp) / 1e9 FROM views WHERE candidate = id AND stamp >= 1e18);
"""


def migrate_from_v1(database: sqlite3.Connection) -> None:
    for (index,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND sql NOT NULL").fetchall():
        database.execute(f'DROP INDEX "{index}"')
    for table in _OLD_TABLES:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    schema.create_tables(database)
    schema.run_script(database, _COPY)
    _copy_places(database)
    _fill_appearances(database)
    _fill_views(database)
    for table in _OLD_TABLES:
        database.execute(f"DROP TABLE old_{table}")


def _copy_places(database: sqlite3.Connection) -> None:
    for number, frame, content in database.execute("SELECT * FROM old_places").fetchall():
        place = np.frombuffer(content, PLACE_DTYPE).copy()
        place["ids"] = place["ids"].clip(NO_CANDIDATE_ID)
        database.execute("INSERT INTO places VALUES (?, ?, ?)", (number, frame, place.tobytes()))


def _fill_appearances(database: sqlite3.Connection) -> None:
    """Each view gets its candidate's. Format 1 did not name its network, but one without embeddings can be told."""
    rows, embedded = database.execute("SELECT id, sums FROM candidates").fetchall(), False
    for candidate, sums in rows:
        (record,) = np.frombuffer(sums, CANDIDATE_STATISTICS_DTYPE).copy()
        # In the place of `best`, format 1 had the chance whose logit is 1.99 logit(best) + 0.75.
        chance = float(record["best"].clip(1e-6, 1 - 1e-6))
        record["best"] = sigmoid((np.log(chance / (1 - chance)) - 0.75) / 1.99)
        database.execute("UPDATE candidates SET sums = ? WHERE id = ?", (record.tobytes(), candidate))
        appearance = l2_normalise(record["appearance_sums"])
        embedded |= bool(appearance[:EMBEDDING_DIM].any())
        database.execute(
            "UPDATE views SET appearance = ? WHERE candidate = ?", (appearance.astype("<f2").tobytes(), candidate)
        )
    if rows and not embedded:
        database.execute("UPDATE settings SET value = ? WHERE name = 'model'", (ModelInfo().name,))


def _fill_views(database: sqlite3.Connection) -> None:
    """The frames' size is taken from how far the crops reach, and what a crop shows from the per-frame boxes."""
    windows = defaultdict(list)
    for key, frame, window in database.execute("SELECT key, frame, window FROM views"):
        windows[frame].append((key, json.loads(window)))
    side = max((max(x + w, y + h) for views in windows.values() for _, (x, y, w, h) in views), default=0)
    database.execute("UPDATE views SET frame_side = ?", (side,))
    for candidate, blob in database.execute("SELECT candidate, rows FROM old_sightings"):
        rows = np.frombuffer(blob, _OLD_SIGHTING)
        for frame, where in zip(rows["frame"].tolist(), rows["box"].tolist(), strict=True):
            for key, window in windows.get(frame, ()):
                if box.iou(where, window)[0, 0] > 0:
                    database.execute("INSERT INTO shown VALUES (?, ?, ?, ?, ?, ?)", (key, candidate, *where))
