"""The types that are common to videos, image directories, bags and streams."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kod_proposals.core.array_types import BgrImage
from kod_proposals.errors import InputError
from kod_proposals.geometry import Sensing

BAG_SUFFIXES = (".mcap", ".db3", ".bag")
STREAM_ADDRESS_PATTERN = re.compile(r"(rtsps?|rtmps?|https?|rtp|srt|tcp|udp)://|/dev/(video|v4l/)", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class StreamSource:
    """A webcam such as /dev/video0, or a stream's URL."""

    address: str

    @staticmethod
    def is_address(text: str) -> bool:
        """Return whether `text` names a webcam or a stream instead of a file."""
        return bool(STREAM_ADDRESS_PATTERN.match(text))

    @property
    def is_device(self) -> bool:
        """Whether the address is a device path instead of a URL."""
        return self.address.startswith("/")

    def __repr__(self) -> str:
        """Return the address without its credentials, and without its query, which may also contain a secret."""
        return re.sub(r"(?<=://).*@", "", self.address).partition("?")[0]


class InputOptions(NamedTuple):
    """Options for reading an input. They supply or override what the input itself specifies."""

    topic: str | Sequence[str] | None = None  # A bag's colour topic, or one for each camera.
    depth: str | Sequence[str] | None = None  # A bag's depth topics, which are then assumed to be aligned.
    frame_rate_hz: float = 30.0  # For images whose file names are not stamps.
    rectified: bool = False
    poses: str | None = None  # A bag's odometry or pose topic; for other inputs, a TUM trajectory file.
    calibration: str | Path | None = None  # For a video or an image directory: a ROS camera file, or JSON.


class Shot(NamedTuple):
    """An input frame: an image with its stamp and its sensor data."""

    image: BgrImage
    stamp: int  # Nanoseconds. A float may be seconds.
    arrival: int = 0  # Nanoseconds on a second clock, which is used where the stamps are implausible.
    number: int | None = None  # The input's own frame number, which may have gaps.
    sensing: Sensing | None = None


@dataclass
class Recording:
    """An open input, whose frames can be iterated once."""

    shots: Iterator[Shot]
    frame_count: int | None  # An estimate from before reading, or None if unknown.
    camera_names: Sequence[str] = ("",)  # The values of `sensing.camera` in its frames.

    def enumerate_frames(self) -> Iterator[tuple[int, Shot]]:
        """Yield each frame with its number. Raise `InputError` for several cameras, which are numbered separately."""
        for index, shot in enumerate(self.shots):
            if shot.sensing and shot.sensing.camera:
                raise InputError(f"the input has several cameras; choose one, such as --topic {shot.sensing.camera}")
            yield shot.number or index, shot


def to_name_list(names: str | Iterable[str] | None) -> list[str]:
    """Convert one name or several to a list. None and the empty string give an empty list."""
    if not names:
        return []
    return [names] if isinstance(names, str) else list(names)


def is_bag_file(path: Path) -> bool:
    """Return whether `path` is named as a bag file, compressed or not. Hidden files are excluded."""
    return path.name.lower().removesuffix(".zstd").endswith(BAG_SUFFIXES) and not path.name.startswith(".")
