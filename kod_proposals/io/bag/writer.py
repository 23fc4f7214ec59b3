"""Writes frames as a ROS 2 bag, with their calibration, depth and poses."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final

import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from kod_proposals.codecs.camera_info import to_camera_info_fields
from kod_proposals.core.array_types import Matrix4, NumericArray
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraModel, Sensing
from kod_proposals.io.recording import Shot
from kod_proposals.sensing.timestamps import NS_PER_SECOND

TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
BAG_FORMAT_VERSION: Final = 8

BagMessage = tuple[str, int, Any]
"""A topic, an arrival time in nanoseconds, and a message."""


def make_message(message_type: str, *values: Any, **fields: Any) -> Any:
    """Construct a rosbags message. `message_type` has the form "std_msgs/Header"."""
    return TYPESTORE.types[message_type.replace("/", "/msg/")](*values, **fields)


def make_header(stamp_ns: int, frame_id: str) -> Any:
    """Construct a std_msgs/Header."""
    stamp = make_message("builtin_interfaces/Time", *divmod(stamp_ns, NS_PER_SECOND))
    return make_message("std_msgs/Header", stamp, frame_id)


def make_image_message(header: Any, pixels: NumericArray, encoding: str) -> Any:
    """Construct a little-endian sensor_msgs/Image from `pixels`, (H, W) or (H, W, channels)."""
    rows = np.ascontiguousarray(pixels).view(np.uint8)
    height, width = pixels.shape[:2]
    return make_message(
        "sensor_msgs/Image", header, height, width, encoding, is_bigendian=0, step=rows[0].size, data=rows.ravel()
    )


def make_camera_info_message(header: Any, camera_model: CameraModel) -> Any:
    """Construct a sensor_msgs/CameraInfo without binning or a region of interest."""
    fields = {
        name: np.array(value) if isinstance(value, list) else value
        for name, value in to_camera_info_fields(camera_model).items()
    }
    roi = make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    return make_message("sensor_msgs/CameraInfo", header=header, binning_x=0, binning_y=0, roi=roi, **fields)


def make_translation_and_rotation(translation_type: str, matrix: Matrix4) -> tuple[Any, Any]:
    """Convert `matrix` to a translation, whose `translation_type` is "Point" or "Vector3", and a Quaternion."""
    translation = make_message(f"geometry_msgs/{translation_type}", *matrix[:3, 3].tolist())
    rotation = make_message("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
    return translation, rotation


def make_transform_message(stamp_ns: int, parent_frame_id: str, child_frame_id: str, matrix: Matrix4) -> Any:
    """Construct a geometry_msgs/TransformStamped. `matrix` maps the child frame to the parent frame."""
    header = make_header(stamp_ns, parent_frame_id)
    transform = make_message("geometry_msgs/Transform", *make_translation_and_rotation("Vector3", matrix))
    return make_message("geometry_msgs/TransformStamped", header, child_frame_id, transform)


def make_frame_messages(shot: Shot) -> list[BagMessage]:
    """Return the tf, image, calibration and depth messages of `shot`, in that order, omitting what it lacks."""
    sensing = shot.sensing or Sensing()
    header = make_header(shot.stamp, sensing.frame_id)
    messages_by_topic = {}
    if sensing.pose:
        transform = make_transform_message(shot.stamp, sensing.pose.frame_id, sensing.frame_id, sensing.pose.matrix)
        messages_by_topic["/tf"] = make_message("tf2_msgs/TFMessage", [transform])
    messages_by_topic["/camera/image"] = make_image_message(header, shot.image, "bgr8")
    if sensing.lens:
        messages_by_topic["/camera/camera_info"] = make_camera_info_message(header, sensing.lens)
    if sensing.depth is not None:
        depth_mm = sensing.depth if sensing.depth.dtype.kind == "u" else np.rint(1000 * sensing.depth).astype(np.uint16)
        messages_by_topic["/camera/depth"] = make_image_message(header, depth_mm, "16UC1")
    return [(topic, shot.stamp, message) for topic, message in messages_by_topic.items()]


def write_messages(writer: Writer, messages: Iterable[BagMessage]) -> None:
    """Open `writer`, write `messages` in order, and close it."""
    connections_by_topic = {}
    with writer:
        for topic, arrival_ns, message in messages:
            if topic not in connections_by_topic:
                connections_by_topic[topic] = writer.add_connection(topic, message.__msgtype__, typestore=TYPESTORE)
            writer.write(connections_by_topic[topic], arrival_ns, TYPESTORE.serialize_cdr(message, message.__msgtype__))


def write_bag(path: Path, shots: Iterable[Shot]) -> None:
    """Write `shots` as an MCAP bag in the directory `path`, which must not exist."""
    if path.exists():
        raise InputError(f"{path} already exists")
    writer = Writer(path, version=BAG_FORMAT_VERSION, storage_plugin=StoragePlugin.MCAP)
    write_messages(writer, (message for shot in shots for message in make_frame_messages(shot)))
