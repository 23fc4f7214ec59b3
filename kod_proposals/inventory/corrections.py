"""Merging, splitting and hiding candidates in the store."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.errors import InputError
from kod_proposals.inventory.association import place_recognition
from kod_proposals.inventory.candidate_table import l2_normalise
from kod_proposals.inventory.records import NOT_AN_OBJECT
from kod_proposals.inventory.storage import decisions, locations, queries
from kod_proposals.inventory.storage.blob_formats import PLACE_DTYPE
from kod_proposals.inventory.storage.schema import PERSON_NAMED
from kod_proposals.inventory.storage.store import Store

_ASKED = "EXISTS (SELECT 1 FROM queries WHERE candidate = id)"


def merge_candidates(store: Store, candidate: int, into: int) -> None:
    """As a person asks for it, which also undoes a split."""
    if candidate == into:
        raise InputError(f"both are object {into} already")
    if conflict := _different_names(store, candidate, into):
        raise InputError(f"objects {candidate} and {into} are called {conflict}; give them one name first")
    store.execute("DELETE FROM apart WHERE candidate IN (?1, ?2) AND other IN (?1, ?2)", candidate, into)
    (_, sums), (_, added) = store.read_statistics(into), store.read_statistics(candidate)
    for name in ("evidence", "seconds", "novelty", "appearance_sums"):
        sums[name] += added[name]
    sums["best"] = max(sums["best"], added["best"])
    store.write_statistics(into, sums)
    has_hiding_conflict = store.read_candidate(candidate).hidden != store.read_candidate(into).hidden
    _merge_rows(store, candidate, into)
    store.execute("UPDATE candidates SET announced = 1 WHERE id = ?", into)
    if has_hiding_conflict and decisions.is_hidden_by_person(store, into) is False:
        _set_hidden(store, into, is_hidden=False)
    store.add_revision("merged", candidate, into)


def merge_rows(store: Store, candidate: int, into: int) -> None:
    """Store a run's merge, unless an answer or a correction since the vote contradicts it."""
    if not (
        store.has_candidate(candidate) and store.has_candidate(into) and _is_merge_contradicted(store, candidate, into)
    ):
        _merge_rows(store, candidate, into)


def _is_merge_contradicted(store: Store, first_id: int, second_id: int) -> bool:
    if _different_names(store, first_id, second_id) or second_id in store.read_forbidden_merges(first_id):
        return True
    visible_ids = [
        candidate_id for candidate_id in (first_id, second_id) if not store.read_candidate(candidate_id).hidden
    ]
    return len(visible_ids) == 1 and decisions.is_hidden_by_person(store, visible_ids[0]) is False


def _merge_rows(store: Store, candidate: int, into: int) -> None:
    """The result has a person's name if either had one, and otherwise the name with the higher confidence."""
    store.execute("INSERT OR IGNORE INTO candidates (id) VALUES (?)", into)
    locations.copy_location_history(store, candidate, into)
    both = "FROM candidates WHERE id IN (?1, ?2)"
    surer = f"SELECT name, confidence {both} ORDER BY confidence DESC, id LIMIT 1"
    settled = store.execute(f"SELECT 1 {both} AND name NOT NULL AND NOT {_ASKED}", candidate, into).fetchone()
    for statement in (
        f"UPDATE candidates SET (name, confidence) = ({surer}), "
        "(score, announced, hidden, first_seen, last_seen, last_frame) = "
        f"(SELECT max(score), max(announced), max(hidden), min(first_seen), max(last_seen), max(last_frame) {both}) "
        "WHERE id = ?2",
        *(
            f"UPDATE {table} SET candidate = ?2 WHERE candidate = ?1"
            for table in ("sightings", "views", "shown", "apart")
        ),
        "UPDATE OR IGNORE locations SET candidate = ?2 WHERE candidate = ?1 AND lasting NOT NULL",
        "DELETE FROM locations WHERE candidate = ?1 AND candidate != ?2",
        "UPDATE apart SET other = ?2 WHERE other = ?1",
        "UPDATE OR IGNORE queries SET candidate = ?2 WHERE candidate = ?1",
        f"DELETE FROM queries WHERE candidate = ?1 OR (candidate = ?2 AND {bool(settled)})",
        "UPDATE heirs SET heir = ?2 WHERE heir = ?1",
        # Nobody has heard of an id that never had a view.
        "INSERT INTO heirs SELECT ?1, ?2 WHERE EXISTS (SELECT 1 FROM views WHERE candidate = ?2 AND origin = ?1)"
        " OR (SELECT announced FROM candidates WHERE id = ?1)",
        "DELETE FROM candidates WHERE id = ?1 AND id != ?2",
    ):
        store.execute(statement, candidate, into)
    if decisions.has_decision(store, into, PERSON_NAMED):
        _derive_name(store, into)


def split_candidate(store: Store, candidate: int, views: Sequence[int]) -> int:
    """Makes a candidate of some of another's views. Without `views`, an id that was merged gets its own back."""
    whole = store.resolve_id(candidate)
    origins = dict(store.execute("SELECT key, origin FROM views WHERE candidate = ?", whole))
    if views:
        if foreign := set(views) - origins.keys():
            raise InputError(f"object {whole} has no view {min(foreign)}")
        part = store.read_setting("next_id")
        store.write_setting("next_id", part + 1)
    elif candidate == whole:
        merged = ", ".join(map(str, sorted(set(origins.values()) - {whole}))) or "none"
        raise InputError(f"name the views to take from object {whole}, or an id that was merged into it: {merged}")
    else:
        part, views = candidate, [key for key, origin in origins.items() if origin == candidate]
    if not 0 < len(set(views)) < len(origins):
        raise InputError(f"a split must leave a view for each of the two, and object {whole} has {len(origins)}")

    copied = "score, hidden, first_seen, last_seen, last_frame, sums"
    store.execute(f"INSERT INTO candidates (id, {copied}) SELECT ?, {copied} FROM candidates WHERE id = ?", part, whole)
    store.execute("DELETE FROM heirs WHERE id = ?", part)
    for target_id in (whole, part):
        locations.copy_location_history(store, whole, target_id)
    store.execute("DELETE FROM locations WHERE candidate = ? AND lasting NOT NULL", whole)  # It may have been either's.
    store.execute("DELETE FROM events WHERE id = ? AND event = 'merged'", part)
    store.execute("UPDATE sightings SET candidate = ?1 WHERE candidate = ?2 AND origin = ?1", part, whole)
    store.execute("INSERT INTO shown SELECT view, ?, x, y, w, h FROM shown WHERE candidate = ?", part, whole)
    chosen = json.dumps(list(views))
    store.execute(
        "UPDATE views SET candidate = ?1, origin = ?1 WHERE key IN (SELECT value FROM json_each(?2))", part, chosen
    )
    store.execute("INSERT INTO apart VALUES (?1, ?2), (?2, ?1)", whole, part)
    appearances = np.array([_rederive(store, each) for each in (whole, part)])
    edit_places(store, lambda stored: place_recognition.split_landmarks(stored, (whole, part), appearances))
    store.add_revision("split", whole, part)
    return part


def set_hidden(store: Store, candidate: int, hidden: bool) -> None:
    decisions.record_visibility(store, candidate, hidden)
    _set_hidden(store, candidate, hidden)
    store.add_revision("answered", candidate)


def _set_hidden(store: Store, candidate_id: int, is_hidden: bool) -> None:
    answer = store.read_candidate(candidate_id).answer
    if not is_hidden and answer and answer.name == NOT_AN_OBJECT:
        queries.reopen_query(store, candidate_id)
    store.execute("UPDATE candidates SET hidden = ?, announced = 1 WHERE id = ?", is_hidden, candidate_id)


def _derive_name(store: Store, candidate_id: int) -> str | None:
    """Set the candidate's name from the answers on its views, and return it."""
    name, confidence = decisions.find_name(store, candidate_id)
    store.execute("UPDATE candidates SET name = ?, confidence = ? WHERE id = ?", name, confidence, candidate_id)
    return name


def edit_places(store: Store, edit: Callable[[Array], Array]) -> None:
    """`edit` changes an array of all places, and returns the indices of those that it changed."""
    stored = store.read_places()
    numbers, array = list(stored), np.array(list(stored.values()), PLACE_DTYPE)
    rows = [(array[index].tobytes(), numbers[index]) for index in edit(array).tolist()]
    store.execute_many("UPDATE places SET content = ? WHERE number = ?", rows)


def _different_names(store: Store, first: int, second: int) -> str:
    names = [each.name for each in (store.read_candidate(first).answer, store.read_candidate(second).answer) if each]
    return " and ".join(map(repr, names)) if len({name.casefold() for name in names}) > 1 else ""


def _rederive(store: Store, candidate: int) -> Array:
    """Gives a candidate the appearance and the name of the views that it now has. Returns the appearance."""
    views, (_, sums) = store.read_views(candidate, all_runs=True), store.read_statistics(candidate)
    appearance = l2_normalise(np.sum([view.appearance for view in views], 0))
    sums["appearance_sums"] = appearance * np.linalg.norm(sums["appearance_sums"]) / 2
    store.write_statistics(candidate, sums)
    name = _derive_name(store, candidate)
    is_hidden = decisions.is_hidden_by_person(store, candidate)
    _set_hidden(store, candidate, name == NOT_AN_OBJECT if is_hidden is None else is_hidden)
    store.execute("DELETE FROM queries WHERE candidate = ?", candidate)
    if store.read_candidate(candidate).answer is None:
        queries.open_query(store, candidate, views[0].key)
    return appearance
