"""The tracker node."""

import secrets
import time
from collections import deque
from typing import NamedTuple

import numpy as np
from std_msgs.msg import Empty
from vision_msgs.msg import Detection2DArray

import kod_proposals.msg as msg
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.images import compute_box_scale
from kod_proposals.errors import InputError
from kod_proposals.nodes.base_node import BaseNode, run_node
from kod_proposals.nodes.camera_subscriber import CameraSubscriber, ReceivedImage
from kod_proposals.nodes.conversions import (
    read_detections,
    read_model_info,
    read_proposals,
    to_key_frame_message,
    write_array_fields,
)
from kod_proposals.nodes.parameters import declare_parameter_section
from kod_proposals.nodes.sensor_subscribers import TrackerSensorSubscribers
from kod_proposals.nodes.warm_up import warm_up_tracker
from kod_proposals.parameters import TrackerParameters
from kod_proposals.sensing.frames import Frame, Framer
from kod_proposals.tracking.tracker import MAX_PROPOSAL_LAG_FRAMES, Tracker
from kod_proposals.tracking.tracks import TRACK_NUMBER_BITS

EPOCH_BITS = 30  # The epoch is the upper part of each track id, which must be a positive int64.


class _FrameStamp(NamedTuple):
    stamp_ns: int
    number: int


class TrackerNode(BaseNode):
    """Tracks regions in a camera's images. As the only subscriber, it numbers the frames and forwards key frames."""

    def __init__(self) -> None:
        super().__init__("tracker")
        parameters = declare_parameter_section(self, TrackerParameters, self._apply_parameters)
        self._epoch = 1 + secrets.randbits(EPOCH_BITS)
        self._framer = Framer(parameters.key_interval)
        self._tracker = Tracker(parameters, self._epoch << TRACK_NUMBER_BITS)
        warm_up_tracker()
        self._latest_frame: Frame | None = None
        self._model_message = msg.Model()
        self._recent_frames: deque[_FrameStamp] = deque(maxlen=MAX_PROPOSAL_LAG_FRAMES - 1)
        self._key_frames_publisher = self.create_required_publisher(msg.KeyFrame, "key_frames", "proposer", 4)
        self._tracks_publisher = self.create_required_publisher(msg.Tracks, "tracks", "scorer")
        self.create_required_subscription(msg.Proposals, "proposals", self._on_proposals, "proposer", 2)
        self.create_required_subscription(msg.Verdicts, "verdicts", self._on_verdicts, "scorer")
        self.create_subscription(Empty, "resets", lambda _: self._tracker.reset(), 1)
        self.create_sensor_subscription("seeds", {"vision_msgs/msg/Detection2DArray": 3}, self._on_seeds)
        self._sensor_subscribers = TrackerSensorSubscribers(self)
        CameraSubscriber(self, self._on_image)

    def _apply_parameters(self, parameters: TrackerParameters) -> None:
        self._tracker.set_parameters(parameters)
        self._framer.key_interval = parameters.key_interval

    def _on_proposals(self, message: msg.Proposals) -> None:
        frame = self._latest_frame
        if frame is None or message.frame.epoch != self._epoch:
            return
        if (message.height, message.width) != frame.image.shape[:2]:
            return
        proposals = read_proposals(message)
        proposals.boxes *= compute_box_scale(frame.image, frame.small)
        if message.model != self._model_message:
            self._switch_model(message.model)
        self._tracker.accept(message.frame.number, proposals)

    def _switch_model(self, model_message: msg.Model) -> None:
        self._tracker.thresholds = read_model_info(model_message).thresholds
        if self._model_message.name:  # The tracks hold embeddings of the previous model.
            self._tracker.reset()
        self._model_message = model_message

    def _on_seeds(self, message: Detection2DArray) -> None:
        """Seed tracks on the recent frame whose stamp is nearest, or on the latest frame if the stamp is zero."""
        frame = self._latest_frame
        if frame is None:
            return
        stamp_ns = get_stamp_ns(message)
        seeds = read_detections(message)
        if 0 < stamp_ns < min(recent.stamp_ns for recent in self._recent_frames):
            raise InputError(f"seeds are for a frame that is more than {len(self._recent_frames)} frames old")
        seeds.boxes *= compute_box_scale(frame.image, frame.small)
        nearest_frame = min(reversed(self._recent_frames), key=lambda recent: abs(recent.stamp_ns - stamp_ns))
        self._tracker.seed(nearest_frame.number if stamp_ns else frame.number, seeds)

    def _on_verdicts(self, verdicts: msg.Verdicts) -> None:
        self._tracker.end_tracks(verdicts.ended)

    def _on_image(self, image: ReceivedImage) -> None:
        stamp_ns = get_stamp_ns(image)
        sensor_data = self._sensor_subscribers.get_sensor_data(stamp_ns, image.pixels.shape, image.header.frame_id)
        frame = self._framer.update(image.pixels, stamp_ns, time.monotonic_ns(), sensing=sensor_data)
        self._latest_frame = frame
        self._recent_frames.append(_FrameStamp(frame.stamp_ns, frame.number))
        frame_info = msg.FrameInfo(epoch=self._epoch, number=frame.number, time=frame.time_s)
        if frame.is_key_frame:
            self._key_frames_publisher.publish(to_key_frame_message(frame_info, image.to_message()))
        tracks = self._tracker.update(frame)
        message = msg.Tracks(header=image.header, frame=frame_info, key=frame.is_key_frame, model=self._model_message)
        write_array_fields(message, tracks)
        message.camera_motion = np.ravel(self._tracker.camera_motion)
        self._tracks_publisher.publish(message)
        self.statistics.counts["tracks"] = len(tracks)
        self.record_frame(image, self.statistics.estimate_dropped_by_stamp(frame.stamp_ns))


def main() -> None:
    """Run the tracker node."""
    run_node(TrackerNode)
