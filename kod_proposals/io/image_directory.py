"""Reads a directory of images, a TUM RGB-D directory or one image file as a recording."""

import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.codecs.image import BitDepthReducer, read_image_pages, try_decode_image
from kod_proposals.core.array_types import DepthImage
from kod_proposals.core.images import check_image
from kod_proposals.errors import InputError
from kod_proposals.io.image_listing import list_images
from kod_proposals.io.recording import InputOptions, Recording, Shot
from kod_proposals.io.sidecar_files import attach_sidecar_data
from kod_proposals.io.text_tables import read_table_rows
from kod_proposals.io.tum_trajectory import parse_stamp_ns
from kod_proposals.sensing.synchroniser import LazyDepthImage
from kod_proposals.sensing.timestamps import NS_PER_SECOND

TUM_DEPTH_UNITS_PER_M = 5000
# Ten digits of seconds, followed by a decimal fraction or by 3, 6 or 9 more digits.
UNIX_TIME_PATTERN = re.compile(r"(?P<seconds>[0-8][0-9]{9})(?P<fraction>\.[0-9]+|(?:[0-9]{3}){1,3})")
log = logging.getLogger(__name__)


class _StampedFile(NamedTuple):
    stamp_ns: int  # 0 if unknown.
    path: Path


def open_image_directory(path: Path, options: InputOptions) -> Recording:
    """Open a directory or a single image. A directory that contains rgb.txt is read in the TUM RGB-D layout."""
    depth_images = []
    if (path / "rgb.txt").is_file():
        files = _read_tum_index(path / "rgb.txt")
        if (path / "depth.txt").is_file():
            depth_files = _read_tum_index(path / "depth.txt")
            depth_images = [LazyDepthImage(file.stamp_ns, partial(_read_tum_depth, file.path)) for file in depth_files]
    else:
        files = [_StampedFile(_parse_stamp_from_name(file.stem), file) for file in list_images(path)]
    frame_count = len(files) if path.is_dir() else None
    recording = Recording(_read_frames(files, options.frame_rate_hz), frame_count)
    return attach_sidecar_data(path, recording, options, depth_images)


def _read_frames(files: list[_StampedFile], frame_rate_hz: float) -> Iterator[Shot]:
    """Yield each page of each file. An unreadable file uses up a frame number, and is an error only if all are."""
    reduce_bit_depth = BitDepthReducer()
    errors = []
    number = 0
    has_frames = False
    for stamp_ns, path in files:
        try:
            for image in read_image_pages(path, reduce_bit_depth):
                check_image(image, path)
                has_frames = True
                nominal_stamp_ns = round(number * NS_PER_SECOND / frame_rate_hz)
                yield Shot(image, stamp_ns or nominal_stamp_ns, nominal_stamp_ns, number)
                number += 1
        except (InputError, OSError) as error:
            errors.append(error)
            number += 1
    if errors and not has_frames:
        raise errors[0]
    for read_error in errors:
        log.warning("skipped: %s", read_error)


def _parse_stamp_from_name(name: str) -> int:
    """Return the Unix time that `name` spells, in nanoseconds, or 0 if it does not match `UNIX_TIME_PATTERN`."""
    match = UNIX_TIME_PATTERN.fullmatch(name)
    if match is None:
        return 0
    return parse_stamp_ns(f"{match['seconds']}.{match['fraction'].removeprefix('.')}")


def _read_tum_index(index_path: Path) -> list[_StampedFile]:
    files = []
    for line_number, cells in read_table_rows(index_path):
        try:
            stamp_text, name = cells
            files.append(_StampedFile(parse_stamp_ns(stamp_text), index_path.parent / name))
        except ValueError as error:
            raise InputError(f"{index_path}, line {line_number}, is not 'timestamp filename'") from error
    return sorted(files)


def _read_tum_depth(path: Path) -> DepthImage:
    """Read a TUM depth image as float32 metres."""
    depth = try_decode_image(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH) if path.is_file() else None
    if depth is None or depth.dtype != np.uint16:
        raise InputError(f"{path} is not a 16-bit depth image")
    return depth * np.float32(1 / TUM_DEPTH_UNITS_PER_M)
