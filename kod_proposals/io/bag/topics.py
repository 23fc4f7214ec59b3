"""Selects a bag's camera topics, and the calibration, depth and pose topics that belong to them."""

import logging
import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from itertools import combinations
from typing import NamedTuple

from kod_proposals.codecs.ros_depth import is_depth_aligned, is_depth_message
from kod_proposals.codecs.ros_image import get_encoding, is_colour_message
from kod_proposals.codecs.ros_messages import CAMERA_INFO_TYPE, IMAGE_TYPES, POSE_TYPES, TF_TYPES
from kod_proposals.errors import InputError
from kod_proposals.io.bag.storage import BagStorage
from kod_proposals.io.recording import InputOptions, to_name_list

TRANSPORT_SUFFIX_PATTERN = re.compile(r"/(compressed|compressedDepth|zstd|theora|ffmpeg|foxglove|h26[45])$")
PROCESSING_STAGE_PATTERN = re.compile(r"_(raw|rect|color|mono)(?![a-z])")
INFRARED_PATTERN = re.compile(r"(?<![a-z])(ir|infra(red)?)(?![a-z])", re.IGNORECASE)
RECTIFIED_PATTERN = re.compile(r"(?<![a-z])rect(ified)?(?![a-z])")
NON_DISTANCE_PATTERN = re.compile("confidence|disparity|amplitude|intensity|label|segment|mask")
NON_ROBOT_POSE_PATTERN = re.compile("goal|initial|target|setpoint|waypoint|marker|aruco|object|dock")
MESSAGE_COUNT_BIN_COUNT = 4  # Message counts are compared in bins, so that a few dropped frames do not matter.
log = logging.getLogger(__name__)


class CameraTopics(NamedTuple):
    """The topics of one camera."""

    image_topic: str
    camera_info_topic: str | None
    depth_topic: str | None
    is_rectified: bool


def find_camera_topics(bag: BagStorage, options: InputOptions) -> list[CameraTopics]:
    """Return the cameras that `options` names, or else all distinct cameras of the bag."""
    image_topics = _list_topics(bag, IMAGE_TYPES)
    colour_topics = _resolve_image_topics(bag, image_topics, options.topic)
    if not colour_topics:
        colour_topics = _select_distinct_cameras(bag, image_topics, options.rectified)
    depth_topics = _resolve_image_topics(bag, image_topics, options.depth)
    assume_aligned = bool(depth_topics)
    if not depth_topics:
        depth_topics = [topic for topic in image_topics if topic not in colour_topics and _is_distance(bag, topic)]
    cameras = []
    for topic in colour_topics:
        own_depth_topics = [
            depth_topic
            for depth_topic in depth_topics
            if _find_camera_of_depth(bag, depth_topic, colour_topics, assume_aligned) == topic
        ]
        if depth_topics and not own_depth_topics and len(colour_topics) == 1:
            frame_id = _get_frame_id(bag, topic)
            log.warning("no depth is used: %s is not in the frame '%s' of %s", depth_topics[0], frame_id, topic)
        depth_topic = _find_most_similar(_remove_redundant_transports(own_depth_topics), topic)
        is_rectified = options.rectified or bool(RECTIFIED_PATTERN.search(topic))
        cameras.append(CameraTopics(topic, _find_camera_info_topic(bag, topic), depth_topic, is_rectified))
    return cameras


def find_tf_topics(bag: BagStorage, cameras: list[CameraTopics]) -> list[str]:
    """Return the static and dynamic tf topics of the robot that carries `cameras`."""
    return _exclude_other_robots(_list_topics(bag, TF_TYPES), cameras)


def find_pose_topic(bag: BagStorage, cameras: list[CameraTopics], requested_topic: str | None) -> str | None:
    """Return `requested_topic`, or else the topic of the earliest of `POSE_TYPES` with the most messages."""
    pose_topics = _list_topics(bag, POSE_TYPES)
    if requested_topic:
        return _resolve_topic(bag, pose_topics, requested_topic, "pose")

    def get_rank(topic: str) -> tuple[int, int, str]:
        return POSE_TYPES.index(bag.topics[topic].message_type), -_get_message_count(bag, topic), topic

    own_topics = _exclude_other_robots(pose_topics, cameras)
    return min((topic for topic in own_topics if not NON_ROBOT_POSE_PATTERN.search(topic)), key=get_rank, default=None)


def _exclude_other_robots(topics: list[str], cameras: list[CameraTopics]) -> list[str]:
    """Exclude /b/tf if /a/tf exists and a camera is under /a, because different robots use the same frame ids."""
    own_namespaces = {_get_namespace(camera.image_topic) for camera in cameras}
    own_topics = [topic for topic in topics if _get_namespace(topic) in own_namespaces]
    own_relative_names = {_strip_namespace(topic) for topic in own_topics}
    return [topic for topic in topics if topic in own_topics or _strip_namespace(topic) not in own_relative_names]


def _list_topics(bag: BagStorage, message_types: Collection[str]) -> list[str]:
    return sorted(topic for topic, info in bag.topics.items() if info.message_type in message_types)


def _resolve_image_topics(
    bag: BagStorage, image_topics: list[str], requested_topics: str | Iterable[str] | None
) -> list[str]:
    topics = [_resolve_topic(bag, image_topics, topic, "image") for topic in to_name_list(requested_topics)]
    return list(dict.fromkeys(topics))


def _resolve_topic(bag: BagStorage, topics: list[str], requested_topic: str, noun: str) -> str:
    """Find `requested_topic` in `topics`, ignoring a leading slash. The error calls their messages `noun`."""
    for topic in topics:
        if topic.lstrip("/") == requested_topic.lstrip("/"):
            return topic
    available_topics = ", ".join(topics) or "none"
    raise InputError(f"{bag.path} has no {noun}s on {requested_topic}; its {noun} topics are: {available_topics}")


def _select_distinct_cameras(bag: BagStorage, image_topics: list[str], rectified: bool) -> list[str]:
    """Return one colour or grey topic for each physical camera."""
    colour_topics = [
        topic
        for topic in image_topics
        if is_colour_message(bag.topics[topic].first_message) and not _is_depth(bag, topic)
    ]
    if not colour_topics:
        raise InputError(f"{bag.path} has no colour or grey image topic")
    selected_topics: list[str] = []
    for topic in _sort_by_preference(bag, _exclude_auxiliary_streams(bag, colour_topics), rectified):
        if not any(_is_same_camera(bag, topic, selected_topic) for selected_topic in selected_topics):
            selected_topics.append(topic)
    # Two topics with one frame id are ambiguous: a camera and an overlay on it, or two cameras with a default id.
    if any(_has_same_frame_id(bag, first, second) for first, second in combinations(selected_topics, 2)):
        raise InputError(
            f"{bag.path} has several image topics that may show one camera; "
            f"choose with --topic: {', '.join(colour_topics)}"
        )
    selected_topics.sort()
    if ignored_topics := [topic for topic in colour_topics if topic not in selected_topics]:
        log.warning("reading %s, and not %s; --topic chooses", ", ".join(selected_topics), ", ".join(ignored_topics))
    return selected_topics


def _exclude_auxiliary_streams(bag: BagStorage, topics: list[str]) -> list[str]:
    """Exclude infrared and depth previews if other topics exist, and grey topics of a device that has colour."""
    topics = [topic for topic in topics if not INFRARED_PATTERN.search(topic) and "depth" not in topic] or topics
    colour_namespaces = {_get_namespace(topic) for topic in topics if not _is_grey(bag, topic)}
    return [topic for topic in topics if not (_is_grey(bag, topic) and _get_namespace(topic) in colour_namespaces)]


def _sort_by_preference(bag: BagStorage, topics: list[str], rectified: bool) -> list[str]:
    """Prefer topics whose name agrees with `rectified`, then those with more messages, then the raw transport."""
    max_message_count = max(1, *(_get_message_count(bag, topic) for topic in topics))

    def get_rank(topic: str) -> tuple[bool, int, bool]:
        count_bin = round(MESSAGE_COUNT_BIN_COUNT * _get_message_count(bag, topic) / max_message_count)
        return bool(RECTIFIED_PATTERN.search(topic)) != rectified, -count_bin, topic != _strip_transport(topic)

    return sorted(topics, key=get_rank)


def _is_same_camera(bag: BagStorage, first_topic: str, second_topic: str) -> bool:
    """Return whether the topics are variants of one, as are image_raw, image_raw/compressed and image_rect_color."""
    first_stem = PROCESSING_STAGE_PATTERN.sub("", _strip_transport(first_topic))
    second_stem = PROCESSING_STAGE_PATTERN.sub("", _strip_transport(second_topic))
    if first_stem != second_stem:
        return False
    return is_depth_aligned(_get_frame_id(bag, first_topic), _get_frame_id(bag, second_topic))


def _is_depth(bag: BagStorage, topic: str) -> bool:
    """Return whether `topic` has a depth encoding. For mono16, which may be grey, the name must also say so."""
    message = bag.topics[topic].first_message
    return is_depth_message(message) and (not is_colour_message(message) or "depth" in topic)


def _is_distance(bag: BagStorage, topic: str) -> bool:
    """Return whether `topic` measures distance. Depth cameras also publish other images in depth encodings."""
    name_tail = "/".join(_strip_transport(topic).split("/")[-2:])
    if not _is_depth(bag, topic) or NON_DISTANCE_PATTERN.search(name_tail):
        return False
    return "depth" in name_tail or not INFRARED_PATTERN.search(name_tail)


def _is_grey(bag: BagStorage, topic: str) -> bool:
    return get_encoding(bag.topics[topic].first_message).startswith(("mono", "8UC1"))


def _find_camera_info_topic(bag: BagStorage, image_topic: str) -> str | None:
    """Return the sibling camera_info topic, or else the most similarly named one with the same frame id."""
    topics = _list_topics(bag, [CAMERA_INFO_TYPE])
    sibling_topic = _strip_transport(image_topic).rpartition("/")[0] + "/camera_info"
    if sibling_topic in topics:
        return sibling_topic
    return _find_most_similar([topic for topic in topics if _has_same_frame_id(bag, topic, image_topic)], image_topic)


def _find_camera_of_depth(
    bag: BagStorage, depth_topic: str, colour_topics: list[str], assume_aligned: bool
) -> str | None:
    """Return the most similarly named of the `colour_topics` that `depth_topic` is aligned with."""
    if not assume_aligned:
        frame_id = _get_frame_id(bag, depth_topic)
        colour_topics = [topic for topic in colour_topics if is_depth_aligned(frame_id, _get_frame_id(bag, topic))]
    return _find_most_similar(colour_topics, depth_topic)


def _remove_redundant_transports(topics: list[str]) -> list[str]:
    """Remove each compressed topic whose raw topic, which is cheaper to read, is also in `topics`."""
    return [topic for topic in topics if topic == _strip_transport(topic) or _strip_transport(topic) not in topics]


def _find_most_similar(topics: list[str], reference_topic: str) -> str | None:
    def compute_similarity(topic: str) -> float:
        return SequenceMatcher(a=_strip_transport(topic), b=_strip_transport(reference_topic)).ratio()

    return max(topics, key=compute_similarity, default=None)


def _strip_transport(topic: str) -> str:
    return TRANSPORT_SUFFIX_PATTERN.sub("", topic)


def _get_namespace(topic: str) -> str:
    """Return the first component of `topic`, which usually names a robot or a device."""
    return topic.lstrip("/").partition("/")[0]


def _strip_namespace(topic: str) -> str:
    return topic.lstrip("/").partition("/")[2]


def _get_frame_id(bag: BagStorage, topic: str) -> str:
    return str(bag.topics[topic].first_message.header.frame_id).lstrip("/")


def _has_same_frame_id(bag: BagStorage, first_topic: str, second_topic: str) -> bool:
    """Return whether the frame ids are equal and not empty."""
    return _get_frame_id(bag, first_topic) == _get_frame_id(bag, second_topic) != ""


def _get_message_count(bag: BagStorage, topic: str) -> int:
    return bag.topics[topic].message_count or 0
