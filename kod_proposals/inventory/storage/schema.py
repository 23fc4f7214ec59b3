"""The store's tables.

Views, answers and corrections are the truth. Appearances are a cache for the model that the setting `model` names.
Frames are numbered through all runs: each camera of a run counts from that run's `first_frame`.
"""

import sqlite3

SCHEMA_VERSION = 2
# Values of `answers.stands`. It is 0 for an answer that is not in force.
PERSON_NAMED = 1  # Also every name from a release that did not record the source, since it may be a person's.
RECOGNISER_NAMED = 2  # Also a name copied from a twin.
PERSON_LISTED = 3  # A row without a name: a person has listed the candidate again.
PERSON_HID = 4  # A row without a name: a person has hidden the candidate.
# The settings `queries_per_minute` and `list_score` are the last run's, for those who use the store between runs.
# So are `twins` and `same_object`, its model's similarity thresholds, which a store may lack.
_TABLES = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
INSERT INTO settings VALUES ('next_id', 1), ('model', ''), ('queries_per_minute', 0), ('list_score', 0.02);
INSERT INTO settings VALUES ('map_frame', '');

-- `report` is `owed` until the run's events are in `folder`, and then `partial` or `whole`. It is null for no folder.
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, first_frame INTEGER, started REAL, source TEXT, folder BLOB, report TEXT
);
CREATE TABLE cameras (run INTEGER, name TEXT, frames INTEGER, PRIMARY KEY (run, name));

CREATE TABLE candidates (
    id INTEGER PRIMARY KEY, score REAL DEFAULT 0, announced INTEGER DEFAULT 0, hidden INTEGER DEFAULT 0,
    name TEXT, confidence REAL, first_seen REAL, last_seen REAL, last_frame INTEGER DEFAULT 0, sums BLOB
);
CREATE INDEX candidates_by_frame ON candidates (last_frame);
CREATE INDEX candidates_by_score ON candidates (score DESC, id);
CREATE TABLE heirs (id INTEGER PRIMARY KEY, heir INTEGER);
CREATE INDEX heirs_by_heir ON heirs (heir);

-- `origin` is the id that a row was written under, by which a merge can be undone.
CREATE TABLE sightings (
    batch INTEGER PRIMARY KEY AUTOINCREMENT, candidate INTEGER, origin INTEGER, camera TEXT, frame INTEGER, rows BLOB
);
CREATE INDEX sightings_by_candidate ON sightings (candidate, frame);
CREATE TABLE views (
    key INTEGER PRIMARY KEY AUTOINCREMENT, candidate INTEGER, origin INTEGER, quality REAL, checked INTEGER,
    frame INTEGER, stamp INTEGER, camera TEXT, frame_side INTEGER, box TEXT, window TEXT, spot TEXT,
    mask BLOB, appearance BLOB, jpeg BLOB
);
CREATE INDEX views_by_candidate ON views (candidate, quality, frame);
CREATE INDEX views_by_frame ON views (frame);
-- Where a crop shows other candidates, so that one that is forgotten can be blanked there.
CREATE TABLE shown (view INTEGER, candidate INTEGER, x REAL, y REAL, w REAL, h REAL);
CREATE INDEX shown_by_view ON shown (view);
CREATE INDEX shown_by_candidate ON shown (candidate);
CREATE TRIGGER view_deleted AFTER DELETE ON views BEGIN DELETE FROM shown WHERE view = old.key; END;
CREATE TABLE places (number INTEGER PRIMARY KEY, age INTEGER, content BLOB);

-- A location that is not `lasting` is by odometry or from misaligned poses, and holds for its own run only.
-- With a null `lasting` it is a former location, at which stored images may show the candidate.
CREATE TABLE locations (
    candidate INTEGER, lasting INTEGER, run INTEGER, x REAL, y REAL, location TEXT, goal TEXT, gone INTEGER,
    PRIMARY KEY (candidate, lasting)
);
CREATE INDEX locations_by_x ON locations (x);
CREATE TABLE paths (run INTEGER, frame_id TEXT, camera TEXT, x REAL, y REAL, z REAL);
-- `depth` is deflated 16-bit millimetres.
CREATE TABLE surveys (
    key INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER, camera TEXT, height INTEGER, depth BLOB, jpeg BLOB
);
CREATE TABLE changes (run INTEGER, change TEXT, candidate INTEGER, origin TEXT, destination TEXT, jpeg BLOB);

CREATE TABLE events (
    event TEXT, id INTEGER, run INTEGER, frame INTEGER, stamp INTEGER, camera TEXT, score REAL, view INTEGER,
    heir INTEGER, ends TEXT
);
CREATE INDEX events_by_view ON events (view);
CREATE INDEX events_by_id ON events (id);
CREATE INDEX events_by_run ON events (run);

-- A query is offered from the Unix time `due` on. `handouts` has the times of the last minute's, for the budget.
CREATE TABLE queries (candidate INTEGER PRIMARY KEY, view INTEGER, due REAL);
CREATE TABLE handouts (time REAL);
-- An answer belongs to the candidate that has its view. The values of `stands` are defined above.
CREATE TABLE answers (number INTEGER PRIMARY KEY, view INTEGER, name TEXT, confidence REAL, time REAL, stands INTEGER);
CREATE INDEX answers_by_view ON answers (view);
-- Pairs that a person has split, in both orders.
CREATE TABLE apart (candidate INTEGER, other INTEGER);
CREATE INDEX apart_by_candidate ON apart (candidate);
-- Answers and corrections that a run's memory has yet to follow.
CREATE TABLE revisions (number INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, candidate INTEGER, other INTEGER);
-- Folders in which an export has put crops that it has not yet moved or removed.
CREATE TABLE staging (folder BLOB);
"""


def run_script(database: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this stays within the open transaction."""
    for statement in script.split(";\n"):
        database.execute(statement)


def create_tables(database: sqlite3.Connection) -> None:
    run_script(database, _TABLES)
