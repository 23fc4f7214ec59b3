"""Lists the colour images of a directory in natural sort order."""

import logging
import re
from decimal import Decimal
from pathlib import Path

from kod_proposals.codecs.image import IMAGE_SUFFIXES, read_header_field
from kod_proposals.errors import InputError

# Raw photographs, videos and other image formats, whose presence causes a warning.
UNSUPPORTED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".raf"),
    *(".avi", ".mkv", ".mov", ".mp4"),
    *(".exr", ".jxl", ".tga"),
}
AUXILIARY_NAME_PATTERN = re.compile(
    r"(?<![a-z])(depth|disparity|confidence|mask|label|normal)s?(?![a-z])", re.IGNORECASE
)
MAX_SUGGESTED_DIRECTORY_COUNT = 5
log = logging.getLogger(__name__)

NaturalSortKey = tuple[list[Decimal | str], str]


def list_images(path: Path) -> list[Path]:
    """Return the images of a directory in natural sort order, or `path` itself if it is a file.

    Depth images and masks that are stored beside the colour images are excluded.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    entries = sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), key=get_natural_sort_key)
    image_files = [entry for entry in entries if entry.suffix.lower() in IMAGE_SUFFIXES]
    if not image_files:
        message = f"{path} holds no images"
        if directory_names := [entry.name for entry in entries if entry.is_dir()]:
            message += f"; give one of its subdirectories: {', '.join(directory_names[:MAX_SUGGESTED_DIRECTORY_COUNT])}"
        raise InputError(message)
    auxiliary_files = _find_auxiliary_images(image_files)
    unsupported_files = [entry for entry in entries if entry.suffix.lower() in UNSUPPORTED_SUFFIXES]
    _log_excluded_files(path, sorted(auxiliary_files), "depth images or masks")
    _log_excluded_files(path, unsupported_files, "files of other formats")
    return [file for file in image_files if file not in auxiliary_files]


def get_natural_sort_key(path: Path) -> NaturalSortKey:
    """Return a key that compares numbers by value: 2.png before 10.png, and 1.25.png before 1.5.png."""
    tokens = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.stem)  # The numbers are at the odd indices.
    return [Decimal(token) if index % 2 else token for index, token in enumerate(tokens)], path.name


def _log_excluded_files(directory: Path, files: list[Path], description: str) -> None:
    if files:
        log.warning("%s: left out %d %s, such as %s", directory, len(files), description, files[0].name)


def _find_auxiliary_images(files: list[Path]) -> set[Path]:
    """Return the files that have a colour image's number, and either an auxiliary name or 16-bit grey pixels."""
    files_by_number: dict[tuple[str, ...], list[Path]] = {}
    for file in files:
        numbers = tuple(re.findall("[0-9]+", file.stem)) or (file.stem,)
        files_by_number.setdefault(numbers, []).append(file)
    auxiliary_files: set[Path] = set()
    for group in files_by_number.values():
        if len(group) == 1:
            continue
        matches = list(filter(_has_auxiliary_name, group)) or list(filter(_is_16_bit_grey, group))
        if len(matches) < len(group):
            auxiliary_files.update(matches)
    # Depth that was captured at other times has its own numbers.
    depth_files = {file for file in files if _has_auxiliary_name(file) and _is_16_bit_grey(file)}
    if len(depth_files) < len(files):
        auxiliary_files.update(depth_files)
    return auxiliary_files


def _has_auxiliary_name(file: Path) -> bool:
    return bool(AUXILIARY_NAME_PATTERN.search(file.stem))


def _is_16_bit_grey(file: Path) -> bool:
    return str(read_header_field(file, "mode")).startswith("I")
