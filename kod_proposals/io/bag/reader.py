"""Reads a bag as a recording: its cameras' frames in time order, each with its calibration, depth and pose."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kod_proposals.codecs.ros_image import ImageTopicDecoder, describe_unsupported_encoding, is_colour_message
from kod_proposals.codecs.ros_messages import FrameTag, TaggedImage, get_stamp_ns
from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.images import check_image
from kod_proposals.errors import InputError
from kod_proposals.io.bag.storage import BagStorage
from kod_proposals.io.bag.topics import CameraTopics, find_camera_topics, find_pose_topic, find_tf_topics
from kod_proposals.io.recording import InputOptions, Recording, Shot
from kod_proposals.sensing.synchroniser import MAX_BUFFERED_FRAME_COUNT, SensorSynchroniser, SynchronisedFrame
from kod_proposals.sensing.transform_buffer import TransformBuffer

SYNC_TIMEOUT_NS = 10**9  # The maximum bag time for which a frame waits for its depth and pose.
MAX_LISTED_SKIP_COUNT = 5  # Skipped frames whose numbers appear in the warning.
# The fraction of frames that may lack an input without a warning, as happens at the start and the end of a bag.
MAX_INCOMPLETE_FRAME_FRACTION = 0.05
log = logging.getLogger(__name__)

MessageHandler = Callable[[Any, int], None]
"""Receives a message and its arrival time in nanoseconds."""


def open_bag(path: Path, options: InputOptions) -> Recording:
    """Open a bag file or directory. If it has several cameras, they are named after their image topics."""
    bag = BagStorage(path)
    cameras = find_camera_topics(bag, options)
    message_counts = [bag.topics[camera.image_topic].message_count or 0 for camera in cameras]
    frame_count = sum(message_counts) if all(message_counts) else None
    camera_names = [camera.image_topic for camera in cameras] if len(cameras) > 1 else [""]
    return Recording(_BagReader(bag, cameras, camera_names, options).read_frames(), frame_count, camera_names)


class _SkippedFrame(NamedTuple):
    number: int
    cause: str


class _CameraQueue:
    """One camera's decoded frames, queued until their calibration, depth and pose have been read."""

    def __init__(self, topics: CameraTopics, synchroniser: SensorSynchroniser, expects_poses: bool) -> None:
        self.synchroniser = synchroniser
        self.pending_frames: deque[tuple[SynchronisedFrame, BgrImage]] = deque()
        self._topics = topics
        self._expects_poses = expects_poses
        self._decoder = ImageTopicDecoder()
        self._frame_id = ""
        self._message_count = 0
        self._decoded_count = 0
        self._first_skipped_frames: list[_SkippedFrame] = []
        self._miss_counts_by_input: Counter[str] = Counter()
        self._first_problems_by_input: dict[str, str] = {}

    @property
    def head(self) -> SynchronisedFrame:
        """The oldest pending frame."""
        frame, _ = self.pending_frames[0]
        return frame

    def add_message(self, message: Any | None, arrival_ns: int) -> None:
        """Decode and queue an image message. None stands for one that could not be deserialised."""
        number = self._message_count
        self._message_count += 1
        try:
            if message is None:
                raise InputError("the message is damaged")
            self._frame_id = message.header.frame_id
            tag = FrameTag(get_stamp_ns(message), arrival_ns, number)
            self._enqueue_images(self._decoder.decode_images(message, tag))
        except InputError as error:
            if len(self._first_skipped_frames) < MAX_LISTED_SKIP_COUNT:
                self._first_skipped_frames.append(_SkippedFrame(number, str(error)))

    def flush_decoder(self) -> None:
        """Queue the images that a video decoder still buffers."""
        with suppress(InputError):
            self._enqueue_images(self._decoder.flush())

    def is_head_complete(self) -> bool:
        """Return whether the oldest frame has the final value of each input that the bag provides."""
        frame = self.head
        if self._topics.camera_info_topic and not frame.sensing.lens:
            return False
        if self._topics.depth_topic and not frame.is_depth_final:
            return False
        # An odometry pose is provisional, because a map may still appear.
        pose = frame.sensing.pose
        return not self._expects_poses or bool(pose and pose.is_persistent and frame.is_pose_final)

    def is_head_overdue(self, now_ns: int) -> bool:
        """Return whether the oldest frame has timed out, or the queue is full."""
        has_timed_out = abs(now_ns - self.head.arrival_ns) > SYNC_TIMEOUT_NS
        return has_timed_out or len(self.pending_frames) >= MAX_BUFFERED_FRAME_COUNT

    def pop_frame(self) -> Shot:
        """Remove and return the oldest frame, and count the inputs that it lacks."""
        frame, image = self.pending_frames.popleft()
        sensing = frame.sensing
        values_by_input = {"camera_info": sensing.lens, "depth": sensing.depth, "pose": sensing.pose}
        for input_name, problem in self.synchroniser.get_problems(min_miss_count=0).items():
            if values_by_input[input_name] is None:
                self._miss_counts_by_input[input_name] += 1
                self._first_problems_by_input.setdefault(input_name, problem)
        self.synchroniser.discard_frame(frame)
        return Shot(image, frame.stamp_ns, frame.arrival_ns, frame.number, sensing)

    def log_skipped_frames(self) -> None:
        """Warn of the messages that gave no frame."""
        skipped_count = self._message_count - self._decoded_count
        if not skipped_count:
            return
        if self._first_skipped_frames:
            numbers = [str(skipped.number) for skipped in self._first_skipped_frames]
            if skipped_count > len(numbers):
                numbers.append("...")
            cause = f"{', '.join(numbers)}: {self._first_skipped_frames[0].cause}"
        else:
            cause = "those before the first key frame"
        log.warning("skipped %d frames of %s (%s)", skipped_count, self._topics.image_topic, cause)

    def log_missing_inputs(self) -> None:
        """Warn of each input that more than `MAX_INCOMPLETE_FRAME_FRACTION` of the frames lacked."""
        topics_by_input = {"camera_info": self._topics.camera_info_topic, "depth": self._topics.depth_topic}
        for input_name, miss_count in self._miss_counts_by_input.items():
            if miss_count > MAX_INCOMPLETE_FRAME_FRACTION * self._decoded_count:
                topic = topics_by_input.get(input_name)
                problem = self._first_problems_by_input[input_name]
                log.warning(
                    "%d of the %d frames of %s have no %s (%s)",
                    miss_count,
                    self._decoded_count,
                    self._topics.image_topic,
                    input_name,
                    f"{topic}: {problem}" if topic else problem,
                )

    def _enqueue_images(self, tagged_images: list[TaggedImage]) -> None:
        for tag, image in tagged_images:
            check_image(image)
            self._decoded_count += 1
            frame = self.synchroniser.add_frame(tag.number, tag.stamp_ns, image.shape, self._frame_id, tag.arrival_ns)
            self.pending_frames.append((frame, image))


class _BagReader:
    """Reads a bag in one pass, dispatches its messages by topic, and merges the cameras' frames by stamp."""

    def __init__(
        self, bag: BagStorage, cameras: list[CameraTopics], camera_names: list[str], options: InputOptions
    ) -> None:
        self._bag = bag
        self._queues_by_topic: dict[str, _CameraQueue] = {}
        self._handlers_by_topic: dict[str, list[MessageHandler]] = {}
        transform_buffer = TransformBuffer(prefer_pose_topic=bool(options.poses))
        pose_topic = find_pose_topic(bag, cameras, options.poses)
        has_motion = self._add_pose_handlers(transform_buffer, find_tf_topics(bag, cameras), pose_topic)
        for camera, camera_name in zip(cameras, camera_names, strict=True):
            first_message = bag.topics[camera.image_topic].first_message
            if not is_colour_message(first_message):
                raise InputError(f"{bag.path}, {camera.image_topic}: {describe_unsupported_encoding(first_message)}")
            synchroniser = SensorSynchroniser(
                transform_buffer, camera.is_rectified, camera_name, assume_depth_aligned=bool(options.depth)
            )
            self._queues_by_topic[camera.image_topic] = _CameraQueue(camera, synchroniser, has_motion)
            self._add_sensor_handlers(synchroniser, camera)

    def read_frames(self) -> Iterator[Shot]:
        """Yield all frames, and then log what was skipped or missing."""
        damaged_counts_by_topic: Counter[str] = Counter()
        for record in self._bag.read_records({*self._queues_by_topic, *self._handlers_by_topic}):
            message = record.deserialise_message()
            if queue := self._queues_by_topic.get(record.topic):
                queue.add_message(message, record.arrival_ns)
                yield from self._pop_ready_frames(record.arrival_ns)
            elif message is None:
                damaged_counts_by_topic[record.topic] += 1
            else:
                for handle_message in self._handlers_by_topic[record.topic]:
                    handle_message(message, record.arrival_ns)
        for queue in self._queues_by_topic.values():
            queue.flush_decoder()
        yield from self._pop_ready_frames(None)
        for queue in self._queues_by_topic.values():
            queue.log_skipped_frames()
            queue.log_missing_inputs()
        for topic, damaged_count in damaged_counts_by_topic.items():
            log.warning("skipped %d damaged messages of %s", damaged_count, topic)

    def _add_handler(self, topic: str, handler: MessageHandler) -> None:
        self._handlers_by_topic.setdefault(topic, []).append(handler)

    def _add_pose_handlers(self, buffer: TransformBuffer, tf_topics: list[str], pose_topic: str | None) -> bool:
        """Route the topics to `buffer`, and return whether any of them can describe motion."""
        static_topics = [topic for topic in tf_topics if topic.endswith("tf_static")]
        dynamic_topics = [topic for topic in tf_topics if topic not in static_topics]
        for topic in static_topics:
            # A static transform is valid from the start, however late it was recorded.
            buffer.add_tf_message(self._bag.topics[topic].first_message, static=True)
            self._add_handler(topic, lambda message, _: buffer.add_tf_message(message, static=True))
        for topic in dynamic_topics:
            self._add_handler(topic, lambda message, _: buffer.add_tf_message(message))
        if pose_topic:
            self._add_handler(pose_topic, lambda message, _: buffer.add_pose_message(message))
        return bool(dynamic_topics or pose_topic)

    def _add_sensor_handlers(self, synchroniser: SensorSynchroniser, camera: CameraTopics) -> None:
        if camera.camera_info_topic:
            synchroniser.add_camera_info(self._bag.topics[camera.camera_info_topic].first_message)
            self._add_handler(camera.camera_info_topic, lambda message, _: synchroniser.add_camera_info(message))
        if camera.depth_topic:
            self._add_handler(camera.depth_topic, synchroniser.add_depth_message)

    def _pop_ready_frames(self, now_ns: int | None) -> Iterator[Shot]:
        """Yield the frames that are complete or overdue. At the end of the bag, `now_ns` is None and all are due."""
        for queue in self._queues_by_topic.values():
            queue.synchroniser.pop_updated_frames()  # Updates the pending frames in place.
        while ready_queue := self._find_ready_queue(now_ns):
            yield ready_queue.pop_frame()

    def _find_ready_queue(self, now_ns: int | None) -> _CameraQueue | None:
        """Return the queue that has the next frame to output, or None if more messages must be read first."""
        queues = [queue for queue in self._queues_by_topic.values() if queue.pending_frames]
        if not queues:
            return None
        first_by_stamp = min(queues, key=lambda queue: (queue.head.stamp_ns, queue.head.arrival_ns))
        overdue_queues = [queue for queue in queues if now_ns is None or queue.is_head_overdue(now_ns)]
        if overdue_queues:
            first_by_arrival = min(overdue_queues, key=lambda queue: queue.head.arrival_ns)
            has_common_clock = first_by_arrival.head.stamp_ns - first_by_stamp.head.stamp_ns < SYNC_TIMEOUT_NS
            return first_by_stamp if has_common_clock else first_by_arrival
        # A camera whose queue is empty may still deliver an earlier frame.
        if len(queues) == len(self._queues_by_topic) and first_by_stamp.is_head_complete():
            return first_by_stamp
        return None
