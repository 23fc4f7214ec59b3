"""The names that the local recogniser chooses from."""

from pathlib import Path

from kod_proposals.errors import InputError
from kod_proposals.recognition.base import MAX_NAME_LENGTH

HOUSEHOLD_VOCABULARY_PATH = Path(__file__).with_name("household.txt")
MIN_NAME_COUNT = 2
MAX_NAME_COUNT = 10_000


def read_vocabulary(path: Path) -> list[str]:
    """Read one name per line. Skip empty lines and lines that start with #, and merge names that differ by case."""
    try:
        lines = [" ".join(line.split()) for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error
    names_by_folded_name = {line.casefold(): line for line in lines if line and not line.startswith("#")}
    names = list(names_by_folded_name.values())
    if not MIN_NAME_COUNT <= len(names) <= MAX_NAME_COUNT:
        raise InputError(
            f"{path} must have {MIN_NAME_COUNT} to {MAX_NAME_COUNT} names, one per line, and has {len(names)}"
        )
    for name in names:
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(f"{path}: {name[:40]!r} is not a name of at most {MAX_NAME_LENGTH} printable characters")
    return names
