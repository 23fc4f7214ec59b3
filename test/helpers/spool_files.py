"""Finds the unnamed files in which a process spools its output."""

from contextlib import suppress
from pathlib import Path


def has_spooled_data(process_id, directory):
    """Return whether the process has written to an unlinked file in `directory`."""
    with suppress(OSError):  # The process may close a descriptor, or exit, during the scan.
        for descriptor in Path(f"/proc/{process_id}/fd").iterdir():
            status = descriptor.stat()
            if descriptor.readlink().parent == directory and status.st_size and not status.st_nlink:
                return True
    return False
