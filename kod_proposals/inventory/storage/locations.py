"""Writes the candidates' locations, so that a run can revert them and `forget` can find the former ones."""

import json
import math
from typing import Any

from kod_proposals.core.array_types import Array
from kod_proposals.geometry import Location
from kod_proposals.inventory.storage.store import Store

MIN_FORMER_LOCATION_DISTANCE_M = 0.25  # A closer position counts as the same location.


class LocationWriter:
    """A run's writer of locations. It keeps the rows that it has replaced until `commit` or `roll_back`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._replaced_rows: dict[int, tuple[Any, ...] | None] = {}  # By candidate id. None if it had no row.

    def write(self, candidate_id: int, location: Location, is_persistent: bool, goal: Array) -> None:
        """Write a location in the store's map if `is_persistent`, and otherwise one that holds for this run only."""
        store = self._store
        if is_persistent:
            row = store.execute("SELECT * FROM locations WHERE candidate = ? AND lasting", candidate_id).fetchone()
            self._replaced_rows.setdefault(candidate_id, row)
            stored = store.read_map_location(candidate_id)
            if stored and not _is_same_location(stored[0], location):
                add_former_location(store, candidate_id, stored[0])
            store.execute("DELETE FROM locations WHERE candidate = ? AND NOT lasting", candidate_id)
        texts = json.dumps(location), json.dumps(goal.round(3).tolist())
        values = candidate_id, is_persistent, store.run_number, *location.position[:2], *texts
        store.execute("INSERT OR REPLACE INTO locations VALUES (?, ?, ?, ?, ?, ?, ?, 0)", *values)

    def commit(self) -> None:
        self._replaced_rows.clear()

    def roll_back(self) -> None:
        """Restore the replaced rows. The locations written since `commit` then hold for this run only."""
        for candidate_id, row in self._replaced_rows.items():
            if not self._store.has_candidate(candidate_id):
                continue
            demotion = "UPDATE OR REPLACE locations SET lasting = 0 WHERE candidate = ? AND lasting AND run = ?"
            self._store.execute(demotion, candidate_id, self._store.run_number)
            if row:
                self._store.execute("INSERT OR REPLACE INTO locations VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)
        self._replaced_rows.clear()

    def discard_temporary_locations(self) -> None:
        """Delete this run's temporary locations of the candidates that have one in the store's map."""
        located = "SELECT candidate FROM locations WHERE lasting"
        self._store.execute(f"DELETE FROM locations WHERE NOT lasting AND candidate IN ({located})")


def get_former_locations(store: Store, candidate_id: int) -> list[Location]:
    rows = store.execute("SELECT location FROM locations WHERE candidate = ? AND lasting IS NULL", candidate_id)
    return [Location(*json.loads(location_json)) for (location_json,) in rows]


def get_location_history(store: Store, candidate_id: int) -> list[Location]:
    """Return the candidate's former locations and its current one, all in the store's map."""
    history = get_former_locations(store, candidate_id)
    if stored := store.read_map_location(candidate_id):
        history.append(stored[0])
    return history


def add_former_location(store: Store, candidate_id: int, location: Location) -> None:
    if not any(_is_same_location(former, location) for former in get_former_locations(store, candidate_id)):
        store.execute("INSERT INTO locations (candidate, location) VALUES (?, ?)", candidate_id, json.dumps(location))


def copy_location_history(store: Store, source_id: int, target_id: int) -> None:
    """Add all locations of `source_id` to the former locations of `target_id`."""
    for location in get_location_history(store, source_id):
        add_former_location(store, target_id, location)


def _is_same_location(first: Location, second: Location) -> bool:
    return math.dist(first.position, second.position) < MIN_FORMER_LOCATION_DISTANCE_M
