"""ROS namespaces and camera names. The system's Python imports this module, so it uses only the standard library."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import PurePosixPath

from kod_proposals.errors import InputError

CAMERA_NAME_PATTERN = re.compile(r"[A-Za-z]\w*", re.ASCII)


def join_namespace(namespace: str, name: str) -> str:
    """Return `name` within `namespace`. Either may be empty."""
    return str(PurePosixPath(namespace, name))


def split_comma_list(text: str) -> list[str]:
    """Split `text` at commas and strip the items. An empty text gives one empty item."""
    return [item.strip() for item in text.split(",")]


def _are_valid_camera_names(names: Sequence[str]) -> bool:
    return len(set(names)) == len(names) and all(map(CAMERA_NAME_PATTERN.fullmatch, names))


def derive_camera_names(topics: Sequence[str]) -> list[str]:
    """Name cameras by the first segment in which their topics differ: `left` for /head/left/image_raw.

    A single camera gets the empty name. If the segments are not valid names, the cameras are numbered.
    """
    if len(topics) == 1:
        return [""]
    segments_by_topic = [topic.strip("/").split("/") for topic in topics]
    prefix_length = len(commonprefix(segments_by_topic))  # noqa: RUF071 (the items are lists of segments)
    names = [segments[prefix_length] if prefix_length < len(segments) else "" for segments in segments_by_topic]
    if _are_valid_camera_names(names):
        return names
    return [f"camera{number}" for number in range(1, len(topics) + 1)]


def parse_camera_names(text: str) -> list[str]:
    """Parse a comma-separated list of camera names. An empty text gives one camera with the empty name."""
    names = split_comma_list(text)
    if text and not _are_valid_camera_names(names):
        raise InputError(f"cameras must be different names of letters, digits and underscores, not {text!r}")
    return names
