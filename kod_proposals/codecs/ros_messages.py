"""Type names and header stamps of the ROS messages that are read from rclpy and from bags."""

from typing import Any, NamedTuple

from kod_proposals.core.array_types import BgrImage

FOXGLOVE_VIDEO_TYPE = "foxglove_msgs/msg/CompressedVideo"
FFMPEG_PACKET_TYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", FOXGLOVE_VIDEO_TYPE, FFMPEG_PACKET_TYPE)
CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
# In order of preference.
POSE_TYPES = ("nav_msgs/msg/Odometry", "geometry_msgs/msg/PoseWithCovarianceStamped", "geometry_msgs/msg/PoseStamped")


class FrameTag(NamedTuple):
    """Identifies the message that an image is decoded from. Tags sort in the order of time."""

    stamp_ns: int = 0
    arrival_ns: int = 0
    number: int = 0


TaggedImage = tuple[FrameTag, BgrImage]


def get_stamp_ns(message: Any) -> int:
    """Return the stamp in the message's header."""
    return int(message.header.stamp.sec) * 10**9 + int(message.header.stamp.nanosec)
