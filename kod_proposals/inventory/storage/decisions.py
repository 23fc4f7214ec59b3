"""A person's decisions about a candidate, which only a person can change.

Each is a row of `answers` on one of the candidate's views, so it follows that view through merges and splits.
"""

import time

from kod_proposals.inventory.records import NOT_AN_OBJECT
from kod_proposals.inventory.storage.schema import PERSON_HID, PERSON_LISTED, PERSON_NAMED, RECOGNISER_NAMED
from kod_proposals.inventory.storage.store import Store

_CANDIDATE_ANSWERS = "FROM answers JOIN views ON key = view WHERE candidate = ?"


def record_visibility(store: Store, candidate_id: int, is_hidden: bool) -> None:
    """Record that a person has hidden the candidate, or has listed it again."""
    best_view = "FROM views WHERE candidate = ? ORDER BY quality DESC, key LIMIT 1"
    state = PERSON_HID if is_hidden else PERSON_LISTED
    store.execute(
        f"INSERT INTO answers SELECT NULL, key, NULL, NULL, ?, ? {best_view}", time.time(), state, candidate_id
    )


def has_decision(store: Store, candidate_id: int, state: int) -> bool:
    """Return whether one of the candidate's rows has `state`: `PERSON_NAMED`, `PERSON_LISTED` or `PERSON_HID`."""
    return bool(store.execute(f"SELECT 1 {_CANDIDATE_ANSWERS} AND stands = ?", candidate_id, state).fetchone())


def is_hidden_by_person(store: Store, candidate_id: int) -> bool | None:
    """Return whether the latest decision hides the candidate, or None if there is no decision."""
    states = f"{PERSON_NAMED}, {PERSON_LISTED}, {PERSON_HID}"
    query = f"SELECT stands, name {_CANDIDATE_ANSWERS} AND stands IN ({states}) ORDER BY number DESC"
    row = store.execute(f"{query} LIMIT 1", candidate_id).fetchone()
    if row is None:
        return None
    state, name = row
    return state == PERSON_HID or name == NOT_AN_OBJECT


def find_name(store: Store, candidate_id: int) -> tuple[str | None, float | None]:
    """Return the name and confidence of the latest answer in force. A person's takes precedence over a recogniser's."""
    states = f"{PERSON_NAMED}, {RECOGNISER_NAMED}"
    query = f"SELECT name, confidence {_CANDIDATE_ANSWERS} AND stands IN ({states})"
    order = f"ORDER BY stands = {PERSON_NAMED} DESC, number DESC LIMIT 1"
    return store.execute(f"{query} {order}", candidate_id).fetchone() or (None, None)
