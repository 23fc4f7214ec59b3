"""Open queries and their answers. A query stays in the store until it is answered."""

import time
import unicodedata

from kod_proposals.errors import InputError
from kod_proposals.inventory.rate_limiter import RateLimiter
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer, AnswerRecord
from kod_proposals.inventory.storage import decisions
from kod_proposals.inventory.storage.schema import PERSON_HID, PERSON_LISTED, PERSON_NAMED, RECOGNISER_NAMED
from kod_proposals.inventory.storage.store import Store

LONGEST_NAME = 500
LONGEST_WAIT = (
    3600.0  # Seconds. A query that is due later than this was put off by a clock that has since been set back.
)
_NOT_IN_NAMES = {"Cc", "Cs", "Zl", "Zp"}  # Control codes, surrogates and line breaks.
_OPEN = "FROM queries JOIN candidates ON id = candidate WHERE NOT hidden"


def open_query(store: Store, candidate: int, view: int) -> None:
    """An open one only gets the new view, so that whoever holds it is not doubled."""
    store.execute("INSERT INTO queries VALUES (?1, ?2, 0) ON CONFLICT DO UPDATE SET view = ?2", candidate, view)


def withdraw_query(store: Store, candidate: int) -> None:
    store.execute("DELETE FROM queries WHERE candidate = ?", candidate)
    store.execute("UPDATE candidates SET announced = 0, score = 0 WHERE id = ?", candidate)


def count_open_queries(store: Store) -> int:
    return store.execute(f"SELECT count(*) {_OPEN}").fetchone()[0]


def find_next_due_query(store: Store) -> tuple[int, float, int] | None:
    """The id, score and view of the best query that nobody holds."""
    now = time.time()
    due = f"SELECT id, score, view {_OPEN} AND due NOT BETWEEN ? AND ? ORDER BY score DESC, id LIMIT 1"
    return store.execute(due, now, now + LONGEST_WAIT).fetchone()


def lease_next_query(store: Store, lease: float) -> tuple[int, float, int] | None:
    """The best query that is due, if the budget allows one."""
    now = time.time()
    if (row := find_next_due_query(store)) is None:
        return None
    earlier = store.execute("SELECT time FROM handouts WHERE time <= ? ORDER BY time", now)
    if not RateLimiter(when for (when,) in earlier).try_acquire(
        now, per_minute := store.read_setting("queries_per_minute")
    ):
        return None
    store.execute("DELETE FROM handouts WHERE time NOT BETWEEN ? AND ?", now - 60, now)
    if per_minute:
        store.execute("INSERT INTO handouts VALUES (?)", now)
    release_query(store, row[0], lease)
    return row


def release_query(store: Store, candidate: int, seconds: float) -> None:
    if not 0 <= seconds <= LONGEST_WAIT:
        raise InputError(f"a query can be held for 0 to {LONGEST_WAIT:.0f} seconds, not {seconds}")
    store.execute("UPDATE queries SET due = ? WHERE candidate = ?", time.time() + seconds if seconds else 0, candidate)


def check_answer(answer: Answer) -> None:
    kinds = {unicodedata.category(letter) for letter in answer.name[: LONGEST_NAME + 1]}
    if len(answer.name) > LONGEST_NAME or kinds & _NOT_IN_NAMES or kinds <= {"Zs", "Cf"}:
        raise InputError(f"a name must be one line of 1 to {LONGEST_NAME} printable characters")
    if not 0 <= answer.confidence <= 1:
        raise InputError(f"a confidence must be from 0 to 1, not {answer.confidence}")


def record_answer(store: Store, candidate: int, answer: Answer | None, view: int | None) -> None:
    """Store an answer: a recogniser's if it has the key of the `view` that it judged, or else a person's.

    A recogniser's answer that is not applied stays in `read_answers`, where it may be the candidate's suggestion.
    """
    if answer:
        check_answer(answer)
    asked = store.execute("SELECT view FROM queries WHERE candidate = ?", candidate).fetchone()
    own = [
        key for (key,) in store.execute("SELECT key FROM views WHERE candidate = ? ORDER BY quality DESC", candidate)
    ]
    if not own:
        raise InputError(f"there is no view of object {candidate}")
    judged = view if view and view in own else asked[0] if asked else own[0]
    if answer and view is None:
        _apply_person_answer(store, candidate, answer, judged)
    elif answer and _can_apply_recogniser_answer(store, candidate, answer, has_open_query=bool(asked)):
        is_hidden = answer.name == NOT_AN_OBJECT or store.read_candidate(candidate).hidden
        _add_answer(store, judged, answer, RECOGNISER_NAMED)
        _set_name(store, candidate, answer, is_hidden)
    else:
        _add_answer(store, judged, answer, 0)
    if answer or (asked and view in (None, asked[0])):
        store.execute("DELETE FROM queries WHERE candidate = ?", candidate)
    else:  # A better view has come since.
        release_query(store, candidate, 0)
    store.add_revision("answered", candidate)


def reopen_query(store: Store, candidate: int) -> None:
    """Takes the candidate's name away, and asks about it again."""
    own_views = "SELECT key FROM views WHERE candidate = ?"
    store.execute(f"UPDATE answers SET stands = 0 WHERE name NOT NULL AND view IN ({own_views})", candidate)
    hidden = "hidden AND (name IS NOT ? OR ?)"
    store.execute(
        f"UPDATE candidates SET hidden = {hidden}, name = NULL, confidence = NULL, announced = 1 WHERE id = ?",
        *(NOT_AN_OBJECT, bool(decisions.is_hidden_by_person(store, candidate)), candidate),
    )
    for view in store.read_views(candidate, 1, all_runs=True):
        open_query(store, candidate, view.key)
    store.add_revision("answered", candidate)


def read_answers(store: Store, candidate: int) -> list[AnswerRecord]:
    """Oldest first."""
    query = "SELECT name, confidence, view, time FROM answers JOIN views ON key = view WHERE candidate = ?"
    rows = store.execute(f"{query} AND stands NOT IN (?, ?) ORDER BY number", candidate, PERSON_LISTED, PERSON_HID)
    return [AnswerRecord(Answer(name, confidence) if name else None, *rest) for name, confidence, *rest in rows]


def _can_apply_recogniser_answer(store: Store, candidate_id: int, answer: Answer, has_open_query: bool) -> bool:
    if decisions.has_decision(store, candidate_id, PERSON_NAMED):
        return False
    if answer.name == NOT_AN_OBJECT and decisions.has_decision(store, candidate_id, PERSON_LISTED):
        return False
    return has_open_query or store.read_candidate(candidate_id).answer is None


def _apply_person_answer(store: Store, candidate_id: int, answer: Answer, view_key: int) -> None:
    is_hidden = answer.name == NOT_AN_OBJECT
    if store.read_candidate(candidate_id).hidden and not is_hidden:
        decisions.record_visibility(store, candidate_id, is_hidden=False)
    _add_answer(store, view_key, answer, PERSON_NAMED)
    _set_name(store, candidate_id, answer, is_hidden)


def _set_name(store: Store, candidate_id: int, answer: Answer, is_hidden: bool) -> None:
    statement = "UPDATE candidates SET name = ?, confidence = ?, hidden = ?, announced = 1 WHERE id = ?"
    store.execute(statement, answer.name, answer.confidence, is_hidden, candidate_id)


def _add_answer(store: Store, view: int, answer: Answer | None, stands: int) -> None:
    name, confidence = answer or (None, None)
    store.execute("INSERT INTO answers VALUES (NULL, ?, ?, ?, ?, ?)", view, name, confidence, time.time(), stands)
