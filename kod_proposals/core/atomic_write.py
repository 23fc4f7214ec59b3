"""Writes a file atomically, and never over a file that the same command did not write.

Each output format has a signature: a regular expression that matches near the start or the end of such a file only.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from kod_proposals.core.staging import STAGING_PREFIX, create_staging_directory
from kod_proposals.errors import InputError

SIGNATURE_SEARCH_BYTES = 16384  # At each end of a file.


def make_file_signature(command: str) -> str:
    """Return the signature of `kod COMMAND`, for the formats that can hold a comment."""
    return f"Written by kod {command}"


def check_output_path(path: Path, signature: str) -> None:
    """Create the parent directory, and raise InputError if `path` holds anything else than an earlier output.

    Call this before a long computation, so that it fails early.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not _is_replaceable_file(path, signature):
        raise InputError(f"{path} is not from an earlier run of this command; move it, or write elsewhere")


@contextmanager
def write_atomically(path: Path, signature: str) -> Iterator[Path]:
    """Yield a temporary path. A file that is written there replaces `path` if the block succeeds."""
    check_output_path(path, signature)
    target_path = path.resolve()
    legacy_staged_path = target_path.with_name(STAGING_PREFIX + target_path.name)  # Left by a stopped version 0.1.0.
    with suppress(OSError):
        if _is_replaceable_file(legacy_staged_path, signature):
            legacy_staged_path.unlink()
    with create_staging_directory(target_path.parent) as staging_directory:
        staged_path = staging_directory / path.name
        yield staged_path
        if staged_path.exists():
            check_output_path(path, signature)
            with suppress(OSError):  # The target is new, or the file system has no permissions.
                shutil.copymode(target_path, staged_path)
            staged_path.replace(target_path)


@contextmanager
def open_spooled_output(path: Path, signature: str) -> Iterator[IO[bytes]]:
    """Yield a binary file whose content replaces `path` if the block succeeds and the file is not empty.

    The file has no name, so even SIGKILL in the block leaves no data on the disk. Use this instead of
    `write_atomically` for images that take long to write.
    """
    check_output_path(path, signature)
    with tempfile.TemporaryFile(dir=path.resolve().parent) as spool_file:
        yield spool_file
        size_bytes = spool_file.seek(0, os.SEEK_END)
        if size_bytes:
            spool_file.seek(0)
            with write_atomically(path, signature) as staged_path, staged_path.open("wb") as staged_file:
                shutil.copyfileobj(spool_file, staged_file)


def _is_replaceable_file(path: Path, signature: str) -> bool:
    """Return whether `path` is a regular file that is empty or has the `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(SIGNATURE_SEARCH_BYTES)
        size_bytes = file.seek(0, os.SEEK_END)
        file.seek(max(len(head), size_bytes - SIGNATURE_SEARCH_BYTES))
        tail = file.read()
    return not head or re.search(signature.encode(), head + tail) is not None
