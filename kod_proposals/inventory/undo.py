"""Takes corrections back, from a record of how their candidates stood before."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from kod_proposals.inventory import corrections
from kod_proposals.inventory.storage.store import Store

_OWN_VIEWS = "SELECT key FROM views WHERE candidate = ?1"
_ORIGINS = "origin IN (SELECT value FROM json_each(?3))"


class CandidateSnapshot(NamedTuple):
    id: int
    standing: tuple[Any, ...]  # Its name, confidence, and whether it was hidden.
    sums: tuple[Any, ...]  # What a merge pools.
    views: dict[int, int]  # By key, the id that each was written under.
    origins: list[int]  # Those ids, and its boxes' too.
    apart: list[int]
    standing_answers: dict[int, int]  # `answers.stands` by number.
    last_answer: int
    asked: int | None  # The view of its open query.
    locations: list[tuple[Any, ...]]


def take_snapshot(store: Store, candidate: int) -> CandidateSnapshot:
    def column(query: str) -> list[int]:
        return [value for (value,) in store.execute(query, candidate)]

    own = "SELECT name, confidence, hidden, score, first_seen, last_seen, sums FROM candidates WHERE id = ?"
    row = store.execute(own, candidate).fetchone()
    return CandidateSnapshot(
        candidate,
        row[:3],
        row[3:],
        dict(store.execute("SELECT key, origin FROM views WHERE candidate = ?", candidate)),
        column("SELECT origin FROM views WHERE candidate = ?1 UNION SELECT origin FROM sightings WHERE candidate = ?1"),
        store.read_forbidden_merges(candidate),
        dict(store.execute(f"SELECT number, stands FROM answers WHERE view IN ({_OWN_VIEWS})", candidate)),
        max(column(f"SELECT number FROM answers WHERE view IN ({_OWN_VIEWS})"), default=0),
        next(iter(column("SELECT view FROM queries WHERE candidate = ?")), None),
        store.execute("SELECT * FROM locations WHERE candidate = ?", candidate).fetchall(),
    )


def restore_snapshots(store: Store, before: Sequence[CandidateSnapshot], split_off: int | None) -> None:
    """`split_off` is a candidate that has been split from the first one since."""
    merged = [each for each in before if store.resolve_id(each.id) != each.id]
    if split_off is not None:
        part = store.resolve_id(split_off)
        store.execute("UPDATE candidates SET name = NULL, confidence = NULL WHERE id = ?", part)
        corrections.merge_candidates(store, part, before[0].id)
    for each in merged:
        _unmerge(store, each)
    for each in before:
        if merged or split_off is not None:
            _restore_pooled(store, each)
        _restore_standing(store, each)


def _unmerge(store: Store, before: CandidateSnapshot) -> None:
    """It gets back those that it had itself absorbed, too."""
    values = before.id, store.resolve_id(before.id), json.dumps(before.origins)
    store.execute(f"UPDATE views SET origin = ?1 WHERE candidate = ?2 AND {_ORIGINS}", *values)
    store.execute(f"UPDATE sightings SET candidate = ?1 WHERE candidate = ?2 AND {_ORIGINS}", *values)
    corrections.split_candidate(store, before.id, ())
    store.execute("UPDATE heirs SET heir = ?1 WHERE heir = ?2 AND id IN (SELECT value FROM json_each(?3))", *values)


def _restore_pooled(store: Store, before: CandidateSnapshot) -> None:
    pooled = "UPDATE candidates SET (score, first_seen, last_seen, sums) = (?, ?, ?, ?) WHERE id = ?"
    store.execute(pooled, *before.sums, before.id)
    store.execute_many("UPDATE views SET origin = ?2 WHERE key = ?1", before.views.items())
    store.execute("DELETE FROM locations WHERE candidate = ?", before.id)
    for row in before.locations:
        store.execute(f"INSERT INTO locations VALUES ({', '.join('?' * len(row))})", *row)


def _restore_standing(store: Store, before: CandidateSnapshot) -> None:
    candidate = before.id
    store.execute(
        "UPDATE candidates SET (name, confidence, hidden) = (?, ?, ?) WHERE id = ?", *before.standing, candidate
    )
    store.execute(f"DELETE FROM answers WHERE view IN ({_OWN_VIEWS}) AND number > ?2", candidate, before.last_answer)
    store.execute_many("UPDATE answers SET stands = ?2 WHERE number = ?1", before.standing_answers.items())
    store.execute("DELETE FROM queries WHERE candidate = ?", candidate)
    if before.asked is not None:
        view = f"{_OWN_VIEWS} ORDER BY key = ?2 DESC, quality DESC LIMIT 1"  # Its own may have been dropped since.
        store.execute(f"INSERT INTO queries VALUES (?1, ({view}), 0)", candidate, before.asked)
    store.execute("DELETE FROM apart WHERE candidate = ?1 OR other = ?1", candidate)
    for other in filter(store.has_candidate, before.apart):
        store.execute("INSERT INTO apart VALUES (?1, ?2), (?2, ?1)", candidate, other)
    store.add_revision("answered", candidate)
