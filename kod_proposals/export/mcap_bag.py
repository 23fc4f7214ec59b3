"""Exports an MCAP bag of standard ROS 2 messages: markers for the objects and trajectories, and each object's crop."""

import json
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from mcap.writer import Writer

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.atomic_write import make_file_signature, open_spooled_output
from kod_proposals.export.sources import ExportSource, ObjectRecord
from kod_proposals.inventory.records import Trajectory
from kod_proposals.io.bag.writer import (
    TYPESTORE,
    make_header,
    make_image_message,
    make_message,
    make_transform_message,
    make_translation_and_rotation,
)
from kod_proposals.visualisation.overlay import get_candidate_colour
from kod_proposals.visualisation.top_down_map import JsonMapping, select_in_main_frame

GENERATOR_NAME = make_file_signature("export")
# Matches the header record, whose `library` field is `GENERATOR_NAME`.
MCAP_FILE_SIGNATURE = rf"(?s)\A\x89MCAP0\r\n.{{13}}ros2.{{4}}{GENERATOR_NAME}"
OBJECT_INTERVAL_NS = 500_000_000
SCENE_REPEAT_COUNT = 10  # All markers are republished about this often, for viewers that join late or seek.
MIN_BOX_SIDE_M = 0.01
CURRENT_BOX_SCALE = 1.1
CURRENT_BOX_COLOUR = (1.0, 1.0, 1.0, 0.7)
TRAJECTORY_COLOUR = (0.6, 0.6, 0.6, 1.0)

Rgba: TypeAlias = tuple[float, float, float, float]
Message: TypeAlias = Any  # rosbags generates its message classes at run time.


class _MarkerType(IntEnum):
    """Constants of visualization_msgs/Marker."""

    CUBE = 1
    LINE_STRIP = 4
    TEXT_VIEW_FACING = 9


def write_mcap_bag(path: Path, objects: list[ObjectRecord], source: ExportSource) -> None:
    """Write a bag that presents `objects` in order, one every `OBJECT_INTERVAL_NS`."""
    with open_spooled_output(path, MCAP_FILE_SIGNATURE) as file:
        writer = Writer(file)
        writer.start("ros2", GENERATOR_NAME)
        channel_ids: dict[str, int] = {}
        for topic, stamp_ns, message in _generate_messages(objects, source):
            message_type = message.__msgtype__
            if topic not in channel_ids:
                definition = TYPESTORE.generate_msgdef(message_type, ros_version=2)[0].encode()
                schema_id = writer.register_schema(message_type, "ros2msg", definition)
                channel_ids[topic] = writer.register_channel(topic, "cdr", schema_id, {"offered_qos_profiles": ""})
            payload = bytes(TYPESTORE.serialize_cdr(message, message_type))
            writer.add_message(channel_ids[topic], stamp_ns, payload, stamp_ns)
        writer.finish()


def _generate_messages(objects: list[ObjectRecord], source: ExportSource) -> Iterator[tuple[str, int, Message]]:
    """Yield each message with its topic and stamp. Stamps start at 0, because the runs may be weeks apart."""
    frame_id, located_objects = select_in_main_frame(objects)
    located_ids = {record["id"] for record in located_objects}
    scene_markers = _make_scene_markers(frame_id, located_objects, source.read_trajectories())
    scene_interval = len(objects) // SCENE_REPEAT_COUNT + 1
    for index, record in enumerate(objects):
        stamp_ns = index * OBJECT_INTERVAL_NS
        # Viewers offer only the frames that occur in tf.
        transform = make_transform_message(stamp_ns, frame_id, "kod_inventory", np.eye(4))
        yield "/tf", stamp_ns, make_message("tf2_msgs/TFMessage", [transform])
        if index % scene_interval == 0 or index == len(objects) - 1:
            yield "/kod/markers", stamp_ns, make_message("visualization_msgs/MarkerArray", scene_markers)
        current_markers = [_make_current_marker(record)] if record["id"] in located_ids else []
        yield "/kod/current", stamp_ns, make_message("visualization_msgs/MarkerArray", current_markers)
        summary = {key: record.get(key) for key in ("id", "name", "confidence", "score", "location")}
        yield "/kod/object", stamp_ns, make_message("std_msgs/String", json.dumps(summary))
        for crop in source.read_crops(record, 1):
            image = decode_image(np.frombuffer(crop.jpeg, np.uint8), crop.file_name)
            yield "/kod/crop", stamp_ns, make_image_message(make_header(stamp_ns, frame_id), image, "bgr8")


def _make_scene_markers(frame_id: str, objects: list[JsonMapping], trajectories: list[Trajectory]) -> list[Message]:
    markers = []
    for record in objects:
        if not record.get("gone"):
            markers += _make_object_markers(record)
    for index, trajectory in enumerate(trajectories):
        if trajectory.frame_id == frame_id:
            markers.append(_make_trajectory_marker(index, trajectory))
    return markers


def _make_object_markers(record: JsonMapping) -> list[Message]:
    """Return the object's box and its label."""
    blue, green, red = (channel / 255 for channel in get_candidate_colour(record["id"]))
    marker_id = record["id"] % 2**31  # The field is an int32.
    location = record["location"]
    label = _make_marker(
        location["frame_id"],
        "names",
        marker_id,
        _MarkerType.TEXT_VIEW_FACING,
        position=location["position"],
        scale=[0.02, 0, 0.05],
        colour=(red, green, blue, 1.0),
    )
    label.text = record["name"] or str(record["id"])
    return [_make_box_marker(location, "objects", marker_id, (red, green, blue, 0.4)), label]


def _make_current_marker(record: JsonMapping) -> Message:
    """Return the box that highlights an object while its crop is shown."""
    marker = _make_box_marker(record["location"], "current", 0, CURRENT_BOX_COLOUR, CURRENT_BOX_SCALE)
    marker.lifetime.nanosec = OBJECT_INTERVAL_NS
    return marker


def _make_box_marker(
    location: JsonMapping, namespace: str, marker_id: int, colour: Rgba, size_factor: float = 1.0
) -> Message:
    scale = [size_factor * max(side_m, MIN_BOX_SIDE_M) for side_m in location["size"]]
    return _make_marker(
        location["frame_id"], namespace, marker_id, _MarkerType.CUBE, location["position"], scale, colour
    )


def _make_trajectory_marker(marker_id: int, trajectory: Trajectory) -> Message:
    marker = _make_marker(
        trajectory.frame_id, "paths", marker_id, _MarkerType.LINE_STRIP, [0, 0, 0], [0.01, 0, 0], TRAJECTORY_COLOUR
    )
    points = trajectory.points
    if len(points) == 1:  # RViz rejects a line strip with one point.
        points = [points[0], points[0]]
    marker.points = [make_message("geometry_msgs/Point", *point) for point in points]
    return marker


def _make_marker(
    frame_id: str,
    namespace: str,
    marker_id: int,
    marker_type: _MarkerType,
    position: list[float],
    scale: list[float],
    colour: Rgba,
) -> Message:
    """Return a marker with `position` and `scale` in metres. Its stamp is 0, which selects the latest transform."""
    pose = np.eye(4)
    pose[:3, 3] = position
    empty_data = np.zeros(0, np.uint8)
    return make_message(
        "visualization_msgs/Marker",
        header=make_header(0, frame_id),
        ns=namespace,
        id=marker_id,
        type=marker_type.value,
        action=0,
        pose=make_message("geometry_msgs/Pose", *make_translation_and_rotation("Point", pose)),
        scale=make_message("geometry_msgs/Vector3", *scale),
        color=make_message("std_msgs/ColorRGBA", *colour),
        lifetime=make_message("builtin_interfaces/Duration", 0, 0),
        frame_locked=False,
        points=[],
        colors=[],
        texture_resource="",
        texture=make_message("sensor_msgs/CompressedImage", make_header(0, ""), "", empty_data),
        uv_coordinates=[],
        text="",
        mesh_resource="",
        mesh_file=make_message("visualization_msgs/MeshFile", "", empty_data),
        mesh_use_embedded_materials=False,
    )
