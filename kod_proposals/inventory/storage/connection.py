"""A store's SQLite file: versioned, private, shared between processes, and never written if it is not sound."""

import fcntl
import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from kod_proposals.core.sqlite_format import SqliteFormat
from kod_proposals.errors import InputError
from kod_proposals.inventory.name_matching import match_name
from kod_proposals.inventory.storage import schema
from kod_proposals.inventory.storage.migration_v1 import migrate_from_v1

STORE = SqliteFormat("a store", b"kods", schema.SCHEMA_VERSION)
BUSY_TIMEOUT_S = 30.0  # Default wait for another process's transaction.
BUSY_RETRY_INTERVAL_S = 0.05  # SQLite's own timeout. Python handles signals between the retries.
BUSY_WARNING_DELAY_S = 5.0
# A rollback journal leaves every commit in the one file, and neither it nor a freed page keeps a forgotten picture.
_DURABLE = "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON;"
_Result = TypeVar("_Result")
log = logging.getLogger(__name__)


class StoreBusyError(InputError):
    """Another process held the store's lock for longer than `busy_timeout_s`. Nothing was written."""


def _connect(name: str | Path) -> sqlite3.Connection:
    """With an empty name, SQLite spills to a private temporary file that goes with the connection."""
    connection = sqlite3.connect(name, timeout=BUSY_RETRY_INTERVAL_S, isolation_level=None, check_same_thread=False)
    connection.create_function("match_name", 2, match_name, deterministic=True)
    return connection


class StoreConnection:
    """Threads and processes may share it. Each works within `open_read_transaction` or `open_write_transaction`."""

    def __init__(self, path: Path | None, read_only: bool = False, busy_timeout_s: float = BUSY_TIMEOUT_S) -> None:
        """With `read_only`, a file of an older format is left as it is, and a copy is migrated.

        A transaction that cannot begin within `busy_timeout_s` raises `StoreBusyError`. A commit has no timeout.
        """
        self.busy_timeout_s = busy_timeout_s
        self.path, self.lock = path, threading.RLock()
        self._sound = path is None
        self._claim: int | None = None
        if path is not None:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            STORE.check_header(path)
        self._connection = _connect(path.absolute() if path else "")
        try:
            with self._naming_faults():
                self._current = self._retry_while_busy(self._version, busy_timeout_s) == schema.SCHEMA_VERSION
                pragmas = _DURABLE if path else "PRAGMA journal_mode = MEMORY"
                self._retry_while_busy(lambda: self._connection.executescript(pragmas), busy_timeout_s)
                if read_only and not self._current:
                    self._detach()
        except InputError:
            self._connection.close()
            raise

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._connection.execute(statement, values)

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(statement, rows)

    @contextmanager
    def open_read_transaction(self) -> Iterator[None]:
        with self._transaction("BEGIN") if self._current else self.open_write_transaction():
            yield

    @contextmanager
    def open_write_transaction(self) -> Iterator[None]:
        """All of it is on the disk when this ends, or after an error none of it: not even a migration."""
        with self._transaction("BEGIN IMMEDIATE") as outermost:
            if outermost and not (self._sound and self._current):
                with self._naming_faults():
                    self._prepare()
            yield
        self._current |= outermost

    def acquire_run_lock(self) -> None:
        """Only one run at a time may add to a store."""
        if self.path is not None and self._claim is None:
            self._claim = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"{self.path} is in use by another run") from error

    def is_in_transaction(self) -> bool:
        return self._connection.in_transaction

    def count_row_changes(self) -> int:
        return self._connection.total_changes

    def copy_to(self, other: "StoreConnection") -> None:
        with self.lock:
            self._connection.backup(other._connection)

    def _detach(self) -> None:
        with closing(self._connection) as original:
            self._connection = _connect("")
            original.backup(self._connection)
        self.path = None

    def close(self) -> None:
        with self.lock:
            self._connection.close()
            if self._claim is not None:
                os.close(self._claim)
                self._claim = None

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[bool]:
        with self.lock:
            if self._connection.in_transaction:
                yield False
                return
            before = self.count_row_changes()
            self._retry_while_busy(lambda: self._begin_transaction(begin), self.busy_timeout_s)
            try:
                yield True
                if self.count_row_changes() != before:
                    self._retry_while_busy(self._connection.commit, math.inf)
            finally:
                self._connection.rollback()  # Unlike an empty commit, this waits for no reader.

    def _begin_transaction(self, begin_statement: str) -> None:
        """Begin a transaction and take its lock now. A deferred `BEGIN` alone takes it at the first read."""
        self.execute(begin_statement)
        try:
            self.execute("PRAGMA schema_version").fetchall()
        except BaseException:
            self._connection.rollback()
            raise

    def _retry_while_busy(self, operation: Callable[[], _Result], timeout_s: float) -> _Result:
        start_time_s = time.monotonic()
        has_warned = False
        while True:
            try:
                return operation()
            except sqlite3.OperationalError as error:
                if "database is locked" not in str(error):
                    raise
                elapsed_s = time.monotonic() - start_time_s
                if elapsed_s >= timeout_s:
                    raise StoreBusyError(f"{self.path} is in use by another process") from error
                if math.isinf(timeout_s) and elapsed_s >= BUSY_WARNING_DELAY_S and not has_warned:
                    log.warning("waiting for another process to release its lock on %s", self.path)
                    has_warned = True

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.path} cannot be used as a store: {error}") from error

    def _version(self) -> int:
        return STORE.read_version(self._connection, self.path or Path())

    def _prepare(self) -> None:
        if not self._sound and (verdict := self.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise InputError(f"{self.path} is damaged: {' '.join(verdict.split())}")
        self._sound = True
        if (version := self._version()) == schema.SCHEMA_VERSION:
            return
        if version:
            migrate_from_v1(self._connection)
        else:
            schema.create_tables(self._connection)
            if self.path:
                self.path.chmod(0o600)
        for statement in STORE.make_header_pragmas().split(";"):
            self.execute(statement)
