"""Decodes a topic whose messages are the packets of a video, such as H.264."""

from typing import Any, NamedTuple

import av
import numpy as np

from kod_proposals.codecs.ros_messages import FrameTag, TaggedImage
from kod_proposals.errors import InputError

MAX_DELAYED_FRAME_COUNT = 17  # Frames that a decoder may buffer.


class _PendingPacket(NamedTuple):
    """A packet whose image has not been output yet."""

    number: int
    tag: FrameTag


class VideoPacketDecoder:
    """Decodes the packets of one video stream to BGR images.

    Images may be output later than their packets and in another order, so each gets the earliest pending tag.
    """

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._context: Any = av.CodecContext.create("libdav1d" if codec == "av1" else codec, "r")
        self._context.thread_count = 1
        self._packet_count = 0
        self._pending: list[_PendingPacket] = []

    def decode_packet(self, data: bytes, tag: FrameTag) -> list[TaggedImage]:
        """Return the images that the packet `data` completes."""
        if not data:  # FFmpeg would treat it as the end of the stream.
            raise InputError(f"a packet of {self._codec} is empty")
        self._packet_count += 1
        packet = av.Packet(data)
        packet.pts = self._packet_count
        self._pending = [*self._pending[-MAX_DELAYED_FRAME_COUNT:], _PendingPacket(self._packet_count, tag)]
        return self._run_decoder(packet)

    def flush(self) -> list[TaggedImage]:
        """End the stream, and return the images that are still buffered."""
        return self._run_decoder(None)

    def _run_decoder(self, packet: av.Packet | None) -> list[TaggedImage]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            del self._pending[-1:]
            raise InputError(f"a packet of {self._codec} is damaged, or comes before the first key frame") from error
        tagged_images = []
        for frame in frames:
            if frame.pts and not self._context.has_b_frames:
                # Without reordering, earlier packets can no longer produce an image.
                self._pending = [pending for pending in self._pending if pending.number >= frame.pts]
            if self._pending:
                earliest = min(self._pending, key=lambda pending: pending.tag)
                self._pending.remove(earliest)
                image = np.ascontiguousarray(frame.to_ndarray(format="bgr24", threads=1))
                tagged_images.append((earliest.tag, image))
        return tagged_images
