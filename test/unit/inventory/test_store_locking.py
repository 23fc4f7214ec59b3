"""Another process's lock on the store delays a run and never ends it."""

import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest
from helpers.synthetic_tracks import make_shelf_objects, start_run

from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.storage import connection as store_connection

LOCK_SCRIPTS = {
    "reader": "BEGIN; SELECT count(*) FROM views",
    "writer": "BEGIN IMMEDIATE",
    "exclusive": "BEGIN EXCLUSIVE",
}


def start_shelf_run(store_path):
    return start_run(store_path, make_shelf_objects(0, range(3)), allow_people=True)


@contextmanager
def hold_lock(store_path, lock_type):
    with closing(sqlite3.connect(store_path, isolation_level=None, check_same_thread=False)) as connection:
        connection.executescript(LOCK_SCRIPTS[lock_type])
        yield connection


@pytest.mark.parametrize("lock_type", LOCK_SCRIPTS)
@pytest.mark.parametrize("is_locked_at_start", [False, True])
def test_run_waits_for_a_lock_without_timeout(tmp_path, monkeypatch, lock_type, is_locked_at_start):
    store_path = tmp_path / "store"
    run = start_shelf_run(store_path)
    if is_locked_at_start:
        run.consolidator.close()
    was_released = threading.Event()
    with hold_lock(store_path, lock_type) as connection:

        def release_lock(*_):
            connection.rollback()
            was_released.set()

        # Only a wait without timeout logs this warning.
        monkeypatch.setattr(store_connection, "BUSY_WARNING_DELAY_S", 0.1)
        monkeypatch.setattr(store_connection.log, "warning", release_lock)
        if is_locked_at_start:
            run = start_shelf_run(store_path)
        ids = run.observe_view(0, 1)
    run.consolidator.close()
    assert was_released.is_set()
    with closing(Inventory(store_path)) as inventory:
        assert {record.id for record in inventory.ranking()} == set(ids.values())


@pytest.mark.parametrize("lock_type", ["writer", "exclusive"])
def test_run_with_a_timeout_continues_after_a_skipped_frame(tmp_path, lock_type):
    run = start_shelf_run(tmp_path / "store")
    with closing(run.consolidator) as consolidator:
        consolidator.inventory.set_busy_timeout(0)
        ids = run.observe_view(0, 1)
        with hold_lock(tmp_path / "store", lock_type):
            for call in (
                lambda: run.observe_view(0, 0.1),
                consolidator.run_maintenance,
                consolidator.ranking,
                consolidator.reset,
            ):
                with pytest.raises(store_connection.StoreBusyError, match="in use by another process"):
                    call()
        assert run.observe_view(0, 1) == ids
        assert {record.id for record in consolidator.ranking()} == set(ids.values())
