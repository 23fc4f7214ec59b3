"""Pairs scored tracks with their key frames, which arrive on a separate topic."""

from collections import deque
from collections.abc import Iterator

import kod_proposals.msg as msg
from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.images import resize_to_working_resolution
from kod_proposals.geometry import Sensing
from kod_proposals.nodes.conversions import get_key_frame_image
from kod_proposals.sensing.frames import MAX_FRAME_INTERVAL_S, NOMINAL_FRAME_INTERVAL_S, Frame, FrameTime

MAX_PENDING_FRAME_COUNT = 10  # Frames that may queue behind one whose image has not arrived.
MAX_FRAME_NUMBER_GAP = 100_000
# The consolidator works in bursts, such as when it checks many crops for people. Each queue holds two seconds.
TRACKS_QUEUE_DEPTH = 60
KEY_FRAME_QUEUE_DEPTH = 12


class KeyFrameSynchroniser:
    """Pairs one camera's messages, and keeps frame numbers and times increasing across tracker restarts."""

    def __init__(self) -> None:
        self._tracks_messages: deque[msg.Tracks] = deque()
        self._key_frames: deque[msg.KeyFrame] = deque(maxlen=2 * KEY_FRAME_QUEUE_DEPTH)
        self._last_frame_time = FrameTime(-1, 0, -NOMINAL_FRAME_INTERVAL_S)
        self._last_frame_info = msg.FrameInfo()

    def add_message(self, message: msg.KeyFrame | msg.Tracks) -> None:
        """Queue a message of either type."""
        if isinstance(message, msg.Tracks):
            self._tracks_messages.append(message)
        else:
            self._key_frames.append(message)

    def pop_ready_frames(self) -> Iterator[tuple[FrameTime, msg.Tracks]]:
        """Yield the tracks in order, with a `Frame` for a key frame and a `FrameTime` for any other frame.

        A key frame whose image was lost gets a `FrameTime`. It is never paired with another image.
        """
        while self._tracks_messages:
            message = self._tracks_messages[0]
            key_frame = next((queued for queued in self._key_frames if queued.frame == message.frame), None)
            if message.key and key_frame is None and len(self._tracks_messages) <= MAX_PENDING_FRAME_COUNT:
                return
            self._tracks_messages.popleft()
            frame_time = self._advance_frame_time(message)
            if key_frame is None:
                yield frame_time, message
            else:
                self._discard_key_frames_through(key_frame)
                yield _decode_key_frame(key_frame, frame_time, message.header.frame_id), message

    def _discard_key_frames_through(self, key_frame: msg.KeyFrame) -> None:
        while self._key_frames[0] is not key_frame:
            self._key_frames.popleft()
        self._key_frames.popleft()

    def _advance_frame_time(self, message: msg.Tracks) -> FrameTime:
        """Advance by the tracker's own step, or by one nominal frame after a restart or an implausible step."""
        frame_step = message.frame.number - self._last_frame_info.number
        interval_s = message.frame.time - self._last_frame_info.time
        is_plausible = 0 < frame_step < MAX_FRAME_NUMBER_GAP and 0 < interval_s < frame_step * MAX_FRAME_INTERVAL_S
        if message.frame.epoch != self._last_frame_info.epoch or not is_plausible:
            frame_step = 1
            interval_s = NOMINAL_FRAME_INTERVAL_S
        self._last_frame_time = FrameTime(
            self._last_frame_time.number + frame_step, get_stamp_ns(message), self._last_frame_time.time_s + interval_s
        )
        self._last_frame_info = message.frame
        return self._last_frame_time


def _decode_key_frame(key_frame: msg.KeyFrame, frame_time: FrameTime, frame_id: str) -> Frame:
    image = decode_image_message(get_key_frame_image(key_frame))
    return Frame(
        frame_time.number,
        frame_time.stamp_ns,
        frame_time.time_s,
        image,
        resize_to_working_resolution(image),
        is_key_frame=True,
        sensing=Sensing(frame_id),
    )
