"""Matches a camera's frames with their calibration, depth and pose, both live and in recordings.

No call blocks. A frame gets the data that is available now, and `pop_updated_frames` reports later additions.

It is written by hand because `message_filters` needs ROS, and bags must be readable without ROS.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kod_proposals.codecs.camera_info import decode_camera_info
from kod_proposals.codecs.ros_depth import DEPTH_SYNC_TOLERANCE_NS, decode_depth_message, is_depth_aligned
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.array_types import DepthImage
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraModel, Sensing, has_same_aspect_ratio
from kod_proposals.sensing.transform_buffer import TransformBuffer

MAX_BUFFERED_FRAME_COUNT = 64  # Recent frames that can still be updated.
MAX_BUFFERED_DEPTH_COUNT = 150
MAX_BUFFERED_DEPTH_BYTES = 200_000_000
MIN_BUFFERED_DEPTH_COUNT = 2  # Retained even if they exceed `MAX_BUFFERED_DEPTH_BYTES`.
MIN_MISSES_TO_REPORT = 30  # Consecutive frames without depth, or without a pose.


@dataclass
class LazyDepthImage:
    """A depth image that is decoded at most once, when a frame is matched with it."""

    stamp_ns: int
    decode: Callable[[], DepthImage]
    frame_id: str = ""
    arrival_ns: int = 0
    byte_count: int = 0  # The size of the message or, after decoding, of `pixels`.
    pixels: DepthImage | None = None


class DepthOffset(NamedTuple):
    """The absolute time between a frame and a depth image. Offsets sort by stamp first."""

    stamp_ns: float  # Equal to `arrival_ns` if either stamp is 0.
    arrival_ns: float


MAX_DEPTH_OFFSET = DepthOffset(DEPTH_SYNC_TOLERANCE_NS, math.inf)


@dataclass(eq=False)
class SynchronisedFrame:
    """A frame's identity, and the sensor data that has been matched with it so far."""

    number: int
    stamp_ns: int
    image_shape: tuple[int, ...]
    sensing: Sensing
    arrival_ns: int = 0
    depth_offset: DepthOffset = field(default=MAX_DEPTH_OFFSET, repr=False)
    is_depth_final: bool = False  # No later depth image can be nearer in time.
    is_pose_final: bool = False  # No later transform can refine the pose.


class SensorSynchroniser:
    """Synchronises the inputs of one camera. Several cameras may use the same `transform_buffer`.

    `camera` is copied to each `Sensing`. With `assume_depth_aligned`, the depth's frame id is not checked.
    """

    def __init__(
        self,
        transform_buffer: TransformBuffer,
        rectified: bool = False,
        camera: str = "",
        assume_depth_aligned: bool = False,
    ) -> None:
        self.rectified = rectified
        self.camera_model: CameraModel | None = None  # The latest valid calibration.
        self._transform_buffer = transform_buffer
        self._camera_name = camera
        self._assume_depth_aligned = assume_depth_aligned
        self._depth_images: deque[LazyDepthImage] = deque()
        self._depth_byte_count = 0
        self._recent_frames: deque[SynchronisedFrame] = deque(maxlen=MAX_BUFFERED_FRAME_COUNT)
        self._updated_frames: dict[SynchronisedFrame, None] = {}  # An ordered set.
        self._errors_by_input: dict[str, str] = {}
        self._last_pose_problem = ""
        self._depth_miss_count = 0
        self._pose_miss_count = 0

    def add_camera_info(self, camera_info: Any) -> None:
        """Add a CameraInfo. An invalid one does not replace an earlier valid one."""
        try:
            camera_model = decode_camera_info(camera_info, self.rectified)
        except InputError as error:
            if self.camera_model is None:
                self._errors_by_input["camera_info"] = str(error)
            return
        if self.camera_model is None or not _is_same_camera_model(camera_model, self.camera_model):
            self.camera_model = camera_model

    def add_depth_message(self, message: Any, arrival_ns: int = 0) -> None:
        """Add an Image or a CompressedImage. It is matched by `arrival_ns` where stamps are 0 or repeat."""
        decode = partial(decode_depth_message, message)
        self.add_depth_image(
            LazyDepthImage(get_stamp_ns(message), decode, message.header.frame_id, arrival_ns, len(message.data))
        )

    def add_depth_image(self, depth: LazyDepthImage) -> None:
        """Buffer `depth`, and attach it to each recent frame for which it is the best match so far."""
        self._depth_images.append(depth)
        self._depth_byte_count += depth.byte_count
        while self._is_depth_buffer_over_capacity():
            self._depth_byte_count -= self._depth_images.popleft().byte_count
        for frame in self._recent_frames:
            if not frame.is_depth_final and self._attach_depth(frame, depth):
                self._updated_frames[frame] = None

    def add_frame(
        self, number: int, stamp_ns: int, image_shape: tuple[int, ...], frame_id: str, arrival_ns: int = 0
    ) -> SynchronisedFrame:
        """Add a colour frame, and return it with the sensor data that is available now. It is updated in place."""
        if len(self._recent_frames) == MAX_BUFFERED_FRAME_COUNT:
            self._updated_frames.pop(self._recent_frames[0], None)
        sensing = Sensing(frame_id, camera=self._camera_name)
        frame = SynchronisedFrame(number, stamp_ns, image_shape, sensing, arrival_ns)
        self._recent_frames.append(frame)
        self._depth_miss_count += 1
        self._pose_miss_count += 1
        self._attach_camera_model(frame)
        if self._depth_images:
            nearest_depth = min(reversed(self._depth_images), key=partial(_compute_depth_offset_ns, frame))
            self._attach_depth(frame, nearest_depth)
        self._attach_pose(frame)
        return frame

    def pop_updated_frames(self) -> list[SynchronisedFrame]:
        """Return the recent frames whose `sensing` has changed since `add_frame`, or since the previous call."""
        for frame in self._recent_frames:
            has_new_camera_model = self._attach_camera_model(frame)
            has_new_pose = self._attach_pose(frame)
            if has_new_camera_model or has_new_pose:
                self._updated_frames[frame] = None
        updated_frames = list(self._updated_frames)
        self._updated_frames.clear()
        return updated_frames

    def discard_frame(self, frame: SynchronisedFrame) -> None:
        """Stop updating `frame`."""
        if frame in self._recent_frames:
            self._recent_frames.remove(frame)
        self._updated_frames.pop(frame, None)

    def get_problems(self, min_miss_count: int = MIN_MISSES_TO_REPORT) -> dict[str, str]:
        """Return the current problem of each of "camera_info", "depth" and "pose" that has one.

        An input that was never received is not a problem. One that may only be late is reported once
        `min_miss_count` consecutive frames have lacked it.
        """
        problems = dict(self._errors_by_input)
        if self._depth_images and self._depth_miss_count >= min_miss_count:
            problems.setdefault("depth", "its stamps are too late, or too far from the images'")
        if self._last_pose_problem and self._pose_miss_count >= min_miss_count:
            problems["pose"] = self._last_pose_problem
        has_recent_pose = self._pose_miss_count < len(self._recent_frames)
        if self.camera_model is None and (self._depth_images or has_recent_pose):
            problems.setdefault("camera_info", "there is none, and depth and poses are of no use without it")
        return problems

    def _is_depth_buffer_over_capacity(self) -> bool:
        depth_count = len(self._depth_images)
        if depth_count > MAX_BUFFERED_DEPTH_COUNT:
            return True
        return depth_count > MIN_BUFFERED_DEPTH_COUNT and self._depth_byte_count > MAX_BUFFERED_DEPTH_BYTES

    def _attach_camera_model(self, frame: SynchronisedFrame) -> bool:
        """Attach the calibration if `frame` has none and the aspect ratios match. Return whether `frame` changed."""
        if frame.sensing.lens or self.camera_model is None:
            return False
        calibrated_shape = self.camera_model.image_shape
        if not has_same_aspect_ratio(calibrated_shape, frame.image_shape):
            if frame is self._recent_frames[-1]:
                self._errors_by_input["camera_info"] = _describe_shape_mismatch(calibrated_shape, frame.image_shape)
            return False
        self._errors_by_input.pop("camera_info", None)
        frame.sensing = frame.sensing._replace(lens=self.camera_model)
        return True

    def _attach_depth(self, frame: SynchronisedFrame, depth: LazyDepthImage) -> bool:
        """Attach `depth` if it is valid and nearer in time than the current one. Return whether it was attached."""
        offset = DepthOffset(*_compute_depth_offset_ns(frame, depth))
        frame.is_depth_final = _is_at_or_after(depth, frame) and offset.stamp_ns <= DEPTH_SYNC_TOLERANCE_NS
        if offset >= frame.depth_offset:
            return False
        try:
            pixels = self._decode_depth_for_frame(frame, depth)
        except InputError as error:
            self._errors_by_input["depth"] = str(error)
            return False
        self._errors_by_input.pop("depth", None)
        self._depth_miss_count = 0
        frame.sensing = frame.sensing._replace(depth=pixels)
        frame.depth_offset = offset
        return True

    def _decode_depth_for_frame(self, frame: SynchronisedFrame, depth: LazyDepthImage) -> DepthImage:
        """Return the pixels of `depth`. Raise `InputError` if they are invalid or not aligned with `frame`."""
        if not (self._assume_depth_aligned or is_depth_aligned(depth.frame_id, frame.sensing.frame_id)):
            raise InputError(f"it is in the frame '{depth.frame_id}', not aligned to '{frame.sensing.frame_id}'")
        if depth.pixels is None:
            depth.pixels = depth.decode()
            self._depth_byte_count += depth.pixels.nbytes - depth.byte_count
            depth.byte_count = depth.pixels.nbytes
        if not has_same_aspect_ratio(depth.pixels.shape, frame.image_shape):
            raise InputError(_describe_shape_mismatch(depth.pixels.shape, frame.image_shape))
        return depth.pixels

    def _attach_pose(self, frame: SynchronisedFrame) -> bool:
        """Attach the first pose, or replace it by one that is newly persistent or final. Return whether it changed."""
        old_pose = frame.sensing.pose
        if old_pose and frame.is_pose_final and (old_pose.is_persistent or not self._transform_buffer.has_map):
            return False
        lookup_time_ns = frame.stamp_ns or frame.arrival_ns
        pose, is_final, problem = self._transform_buffer.look_up_pose(frame.sensing.frame_id, lookup_time_ns)
        if problem:
            self._last_pose_problem = problem
        elif pose:
            self._pose_miss_count = 0
        if pose is None:
            return False
        if old_pose:
            has_become_persistent = pose.is_persistent and not old_pose.is_persistent
            has_become_final = is_final and not frame.is_pose_final
            if not (has_become_persistent or has_become_final):
                return False
        frame.sensing = frame.sensing._replace(pose=pose)
        frame.is_pose_final = is_final
        return True


def _compute_depth_offset_ns(frame: SynchronisedFrame, depth: LazyDepthImage) -> tuple[int, int]:
    """Return the fields of a `DepthOffset`. A plain tuple is faster, and each frame scans the entire depth buffer."""
    arrival_offset_ns = abs(depth.arrival_ns - frame.arrival_ns)
    if depth.stamp_ns and frame.stamp_ns:
        return abs(depth.stamp_ns - frame.stamp_ns), arrival_offset_ns
    return arrival_offset_ns, arrival_offset_ns


def _is_at_or_after(depth: LazyDepthImage, frame: SynchronisedFrame) -> bool:
    """Compare by stamp or, if the stamps are 0 or equal, by arrival time."""
    if depth.stamp_ns and frame.stamp_ns and depth.stamp_ns != frame.stamp_ns:
        return depth.stamp_ns > frame.stamp_ns
    return depth.arrival_ns >= frame.arrival_ns


def _is_same_camera_model(first: CameraModel, second: CameraModel) -> bool:
    return all(map(np.array_equal, vars(first).values(), vars(second).values()))


def _describe_shape_mismatch(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> str:
    return f"it is for {shape[1]}x{shape[0]} images, which do not fit the camera's {image_shape[1]}x{image_shape[0]}"
