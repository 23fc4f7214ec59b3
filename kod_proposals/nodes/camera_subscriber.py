"""Subscribes to a camera's images, in any supported message type and encoding, and decodes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from kod_proposals.codecs.ros_image import ImageTopicDecoder, get_encoding, is_video_message, normalise_video_message
from kod_proposals.codecs.ros_messages import IMAGE_TYPES, FrameTag, TaggedImage, get_stamp_ns
from kod_proposals.core.array_types import BgrImage
from kod_proposals.nodes.base_node import BaseNode
from kod_proposals.nodes.conversions import to_header, to_image_message

MAX_BACKLOG_FRAME_COUNT = 3  # Covers a short stall. During a sustained overload, older frames are dropped.
ENCODED_QUEUE_DEPTH = 90  # Video packets depend on each other, so even those of dropped frames must be decoded.


class ReceivedImage(NamedTuple):
    """A decoded camera image."""

    header: Header
    pixels: BgrImage
    original_message: Image | CompressedImage | None  # None if decoding it depends on earlier messages.

    def to_message(self) -> Image | CompressedImage:
        """Return a message that another node can decode without any earlier message."""
        return self.original_message or to_image_message(self.pixels, self.header)


def _is_self_contained(message: Any) -> bool:
    """Return whether `message` is a standard image message that can be decoded without earlier messages."""
    # The intensity scale of a 16-bit image also depends on earlier images.
    if is_video_message(message) or get_encoding(message).endswith("16"):
        return False
    return isinstance(message, Image | CompressedImage)


class CameraSubscriber:
    """Passes each image on the topic `image` to `callback`, and drops the oldest if the node falls behind."""

    def __init__(self, node: BaseNode, callback: Callable[[ReceivedImage], None]) -> None:
        self._decoder = ImageTopicDecoder()
        self._callback = callback
        self._try_process_message = node.wrap_callback(self._process_message)
        self._try_decode_message = node.wrap_callback(self._decode_message)
        queue_depths = dict.fromkeys(IMAGE_TYPES, ENCODED_QUEUE_DEPTH)
        queue_depths["sensor_msgs/msg/Image"] = MAX_BACKLOG_FRAME_COUNT
        self._subscription = node.create_camera_subscription(queue_depths, self._on_message)

    def _on_message(self, first_message: Any) -> None:
        queued_messages = [first_message, *self._subscription.take_messages()]
        messages = [normalise_video_message(message) for message in queued_messages]
        for message in messages[:-MAX_BACKLOG_FRAME_COUNT]:
            if is_video_message(message):
                self._try_decode_message(message)
        for message in messages[-MAX_BACKLOG_FRAME_COUNT:]:
            self._try_process_message(message)

    def _decode_message(self, message: Any) -> list[TaggedImage]:
        return self._decoder.decode_images(message, FrameTag(get_stamp_ns(message)))

    def _process_message(self, message: Any) -> None:
        original_message = message if _is_self_contained(message) else None
        for tag, pixels in self._decode_message(message):
            header = to_header(tag.stamp_ns, message.header.frame_id)
            self._callback(ReceivedImage(header, pixels, original_message))
