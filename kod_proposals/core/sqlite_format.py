"""Identifies the package's SQLite files by the application id and the format version in their headers."""

import sqlite3
from pathlib import Path
from typing import NamedTuple

from kod_proposals.errors import InputError

SQLITE_FILE_SIGNATURE = b"SQLite format 3\0"


def is_sqlite_file(path: Path) -> bool:
    """Return whether the file at `path` begins with SQLite's signature."""
    with path.open("rb") as file:
        return file.read(len(SQLITE_FILE_SIGNATURE)) == SQLITE_FILE_SIGNATURE


class SqliteFormat(NamedTuple):
    """A file format that is built on SQLite."""

    name: str  # With its article, as in the message "FILE is not NAME".
    tag: bytes  # The four bytes of the application id.
    version: int  # The version that is written, and the newest that is read.

    @property
    def application_id(self) -> int:
        return int.from_bytes(self.tag, "big")

    def make_header_pragmas(self) -> str:
        """Return the SQL statements that write the application id and the version."""
        return f"PRAGMA application_id = {self.application_id}; PRAGMA user_version = {self.version};"

    def check_header(self, path: Path) -> None:
        """Raise InputError for a directory, and for a one-byte file, which SQLite would overwrite as an empty one."""
        if path.is_dir() or path.stat().st_size == 1:
            raise InputError(f"{path} is not {self.name}")

    def read_version(self, database: sqlite3.Connection, path: Path) -> int:
        """Return the format version, or 0 for an empty database. Raise InputError for another or a newer format."""
        (application_id,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (schema_entry_count,) = database.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if not (application_id or version or schema_entry_count):
            return 0
        if application_id != self.application_id or version < 1:
            raise InputError(f"{path} is not {self.name}")
        if version > self.version:
            raise InputError(f"{path} has format {version} from a newer version; this one reads format {self.version}")
        return version
