"""Subscribers for calibration, depth and poses. They are polled, so a busy node reads all queued messages at once."""

from collections import deque
from dataclasses import replace

from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.subscription import Subscription
from tf2_msgs.msg import TFMessage

from kod_proposals.codecs.ros_messages import CAMERA_INFO_TYPE, POSE_TYPES
from kod_proposals.geometry import Sensing
from kod_proposals.launching.names import join_namespace
from kod_proposals.nodes.adaptive_subscription import PolledCallbackGroup, take_queued_messages
from kod_proposals.nodes.base_node import BaseNode
from kod_proposals.sensing.frames import Frame
from kod_proposals.sensing.synchroniser import MAX_BUFFERED_FRAME_COUNT, SensorSynchroniser, SynchronisedFrame
from kod_proposals.sensing.transform_buffer import TransformBuffer

MIN_REPORTED_FAILURE_COUNT = 15  # Consecutive key frames without depth or a pose before that is reported.
POSE_QUEUE_DEPTH = 1000
DEPTH_IMAGE_QUEUE_DEPTH = 75  # Longer than the queues of the frames that the depth images belong to.
DEPTH_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
TF_STATIC_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def _create_tf_subscription(node: BaseNode, topic: str, qos: int | QoSProfile) -> Subscription:
    return node.create_subscription(TFMessage, topic, lambda _: None, qos, callback_group=PolledCallbackGroup())


class PoseSubscribers:
    """Fills `transform_buffer` from tf and from the topic `pose`, which takes precedence if it is remapped."""

    def __init__(self, node: BaseNode) -> None:
        self._pose_subscription = node.create_sensor_subscription("pose", dict.fromkeys(POSE_TYPES, POSE_QUEUE_DEPTH))
        self._tf_subscription = _create_tf_subscription(node, "/tf", POSE_QUEUE_DEPTH)
        self._tf_static_subscription = _create_tf_subscription(node, "/tf_static", TF_STATIC_QOS)
        self.transform_buffer = TransformBuffer(prefer_pose_topic=self._pose_subscription.is_remapped)

    def poll_messages(self) -> None:
        """Move the queued messages into `transform_buffer`."""
        for message in take_queued_messages(self._tf_static_subscription):
            self.transform_buffer.add_tf_message(message, static=True)
        for message in take_queued_messages(self._tf_subscription):
            self.transform_buffer.add_tf_message(message)
        for message in self._pose_subscription.take_messages():
            self.transform_buffer.add_pose_message(message)

    def get_problems(self) -> list[str]:
        """Return the problems of the topic `pose`, if the user has remapped it."""
        return self._pose_subscription.get_problems() if self._pose_subscription.is_remapped else []


class TrackerSensorSubscribers:
    """The calibration and the pose, which let the tracker follow fast rotations. Depth arrives too late for it."""

    def __init__(self, node: BaseNode) -> None:
        self._pose_subscribers = PoseSubscribers(node)
        self._synchroniser = SensorSynchroniser(self._pose_subscribers.transform_buffer)
        self._camera_info_subscription = node.create_sensor_subscription("camera_info", {CAMERA_INFO_TYPE: 1})

    def get_sensor_data(self, stamp_ns: int, image_shape: tuple[int, ...], frame_id: str) -> Sensing:
        """Read the queued messages, and return the sensor data that is available for the image at `stamp_ns`."""
        self._pose_subscribers.poll_messages()
        for message in self._camera_info_subscription.take_messages():
            self._synchroniser.add_camera_info(message)
        return self._synchroniser.add_frame(0, stamp_ns, image_shape, frame_id).sensing


class CameraSensorSubscribers:
    """One camera's calibration and depth, for the consolidator."""

    def __init__(self, node: BaseNode, camera: str, transform_buffer: TransformBuffer) -> None:
        self.synchroniser = SensorSynchroniser(transform_buffer, camera=camera)
        self._camera_info_subscription = node.create_sensor_subscription(
            join_namespace(camera, "camera_info"), {CAMERA_INFO_TYPE: 1}
        )
        self._depth_subscription = node.create_sensor_subscription(
            join_namespace(camera, "depth"), dict.fromkeys(DEPTH_IMAGE_TYPES, DEPTH_IMAGE_QUEUE_DEPTH)
        )
        self._frames: deque[SynchronisedFrame] = deque(maxlen=MAX_BUFFERED_FRAME_COUNT)

    def attach_sensor_data(self, frame: Frame) -> Frame:
        """Return `frame` with the sensor data that has arrived so far, and register it for data that arrives later."""
        synchronised_frame = self.synchroniser.add_frame(
            frame.number, frame.stamp_ns, frame.image.shape, frame.sensing.frame_id
        )
        self._frames.append(synchronised_frame)
        return replace(frame, sensing=synchronised_frame.sensing)

    def discard_frames(self) -> None:
        """Stop waiting for the sensor data of all registered frames."""
        while self._frames:
            self.synchroniser.discard_frame(self._frames.pop())

    def poll_messages(self) -> None:
        """Move the queued messages into `synchroniser`."""
        for message in self._camera_info_subscription.take_messages():
            self.synchroniser.add_camera_info(message)
        for message in self._depth_subscription.take_messages():
            self.synchroniser.add_depth_message(message)

    def get_problems(self) -> list[str]:
        """Return the reasons why frames lack calibration, depth or a pose, each with its topic."""
        topics = {
            "camera_info": self._camera_info_subscription.topic,
            "depth": self._depth_subscription.topic,
            "pose": "tf",
        }
        problem_by_sensor = self.synchroniser.get_problems(MIN_REPORTED_FAILURE_COUNT)
        problems = [f"{topics[sensor]}: {problem}" for sensor, problem in problem_by_sensor.items()]
        if self._depth_subscription.is_remapped:
            problems += self._depth_subscription.get_problems()
        return problems
