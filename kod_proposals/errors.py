"""The errors that are reported to users as one line, without a traceback."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that cannot be used. The message is one line that names the cause."""


# The system's errors are included: a file that cannot be opened, a full disk, a failing store.
USER_FACING_ERRORS = (InputError, OSError, sqlite3.DatabaseError)

# Control characters, bidirectional formatting characters, and the surrogates of an undecodable file name.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@contextmanager
def require_extra(extra: str, feature_name: str) -> Iterator[None]:
    """Convert a failed import in the block to an InputError that tells how to install the package's `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{feature_name} needs {error.name}: pip install '.[{extra}]' in the checkout") from error


def to_printable_line(text: object) -> str:
    """Join the lines of `text` and escape its control characters, since it may quote names from untrusted files."""
    line = " ".join(str(text).splitlines())
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], line)
