"""Hidden staging directories that the next writer removes if their owner was killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".partial-"
LOCK_FILE_NAME = ".kod-staging.lock"


@contextmanager
def create_staging_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a new directory in `parent_directory`, and remove it on exit. Abandoned ones are removed first.

    Its owner holds a lock on a file in it, which the kernel releases when the process ends.
    """
    _remove_abandoned_directories(parent_directory)
    directory = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=parent_directory))
    try:
        with (directory / LOCK_FILE_NAME).open("xb", buffering=0) as lock_file:
            with suppress(OSError):  # Without file locks the file stays empty, so no other process removes it.
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                lock_file.write(f"{os.getpid()}\n".encode())
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_abandoned_directories(parent_directory: Path) -> None:
    for lock_path in parent_directory.glob(f"{STAGING_PREFIX}*/{LOCK_FILE_NAME}"):
        # An OSError means that the owner is running, or that the directory is another user's.
        with suppress(OSError), lock_path.open("r+b") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock_file.read():  # The file is empty until its owner has the lock.
                shutil.rmtree(lock_path.parent)
