"""A node that plays a recording to the pipeline's nodes in real time, and requests the export of their results."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import Popen

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Quaternion, TransformStamped
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage

import kod_proposals.srv as srv
from kod_proposals.codecs.camera_info import to_camera_info_fields
from kod_proposals.core.array_types import Matrix4
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraPose
from kod_proposals.io.recording import Recording
from kod_proposals.launching.names import derive_camera_names, join_namespace
from kod_proposals.launching.plan import CAMERA_NODE_NAMES
from kod_proposals.nodes.conversions import to_depth_message, to_header, to_image_message, to_vector3
from kod_proposals.sensing.frames import Frame, Framer
from kod_proposals.sensing.transform_buffer import BASE_FRAME_ID

NODE_TIMEOUT_S = 300.0  # The first start compiles the kernels.
SPIN_TIMEOUT_S = 0.05
DIAGNOSTICS_DRAIN_S = 0.1
SENSOR_TOPIC_TYPES = {"image": Image, "camera_info": CameraInfo, "depth": Image}


def to_transform_message(stamp_ns: int, parent_frame_id: str, child_frame_id: str, matrix: Matrix4) -> TransformStamped:
    """Convert `matrix`, which maps points from the child frame to the parent frame."""
    x, y, z, w = Rotation.from_matrix(np.array(matrix[:3, :3])).as_quat().tolist()
    message = TransformStamped(header=to_header(stamp_ns, parent_frame_id), child_frame_id=child_frame_id)
    message.transform.translation = to_vector3(matrix[:3, 3])
    message.transform.rotation = Quaternion(x=x, y=y, z=z, w=w)
    return message


def _to_tf_message(pose: CameraPose, stamp_ns: int, camera_frame_id: str) -> TFMessage:
    """Link the camera to the fixed frame, through the robot's base if that is known, because goals are base poses."""
    if pose.base_matrix is None or camera_frame_id == BASE_FRAME_ID:
        links = [(pose.frame_id, camera_frame_id, pose.matrix)]
    else:
        links = [
            (pose.frame_id, BASE_FRAME_ID, pose.base_matrix),
            (BASE_FRAME_ID, camera_frame_id, np.linalg.inv(pose.base_matrix) @ pose.matrix),
        ]
    return TFMessage(transforms=[to_transform_message(stamp_ns, *link) for link in links])


class PlayerNode(Node):
    """Publishes a recording's images, calibration, depth and poses.

    `cameras` are the recording's camera names. If there are several, each is played in its own sub-namespace.
    """

    def __init__(
        self, namespace: str | None, cameras: Sequence[str], publish_clock: bool = False, tf_topic: str = "tf"
    ) -> None:
        super().__init__("replay", namespace=namespace)
        self.camera_namespaces = dict(zip(cameras, derive_camera_names(cameras), strict=True))
        self._pipeline_node_names = [
            join_namespace(join_namespace(self.get_namespace(), camera_namespace), node_name)
            for camera_namespace in self.camera_namespaces.values()
            for node_name in CAMERA_NODE_NAMES
        ]
        self._pipeline_node_names.append(join_namespace(self.get_namespace(), "consolidator"))
        self._processes: Mapping[str, Popen[bytes]] = {}
        self._discovered_node_names: set[str] = set()
        self._metrics_by_node: dict[str, dict[str, str]] = {}
        self._sensor_publishers = {
            (camera, topic): self.create_publisher(message_type, join_namespace(camera_namespace, topic), 10)
            for camera, camera_namespace in self.camera_namespaces.items()
            for topic, message_type in SENSOR_TOPIC_TYPES.items()
        }
        self._tf_publisher = self.create_publisher(TFMessage, tf_topic, 100)
        self._clock_publisher = self.create_publisher(Clock, "/clock", 10) if publish_clock else None
        self._export_client = self.create_client(srv.Export, "export")
        self.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 50)

    def wait_for_nodes(self, processes: Mapping[str, Popen[bytes]]) -> None:
        """Wait until the pipeline is connected. `processes` are those that the caller started, by node name."""
        self._processes = processes
        self.wait_until(lambda: all(map(self._is_connected, self._pipeline_node_names)))
        publishers = self._sensor_publishers.values()
        self.wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))

    def play_recording(self, recording: Recording) -> dict[int, int]:
        """Publish all frames in real time. Return the frame numbers by their published stamps, in nanoseconds."""
        framers = {camera: Framer(0) for camera in self.camera_namespaces}
        start_times_s: dict[str, float] = {}
        last_stamps_ns = dict.fromkeys(self.camera_namespaces, -1)
        frame_numbers: dict[int, int] = {}
        for shot in recording.shots:
            camera = shot.sensing.camera if shot.sensing else ""
            frame = framers[camera].update(*shot)
            stamp_ns = max(last_stamps_ns[camera] + 1, frame.stamp_ns)
            while stamp_ns in frame_numbers:  # A stamp must identify one frame, across all cameras.
                stamp_ns += 1
            last_stamps_ns[camera] = stamp_ns
            frame_numbers[stamp_ns] = frame.number
            start_time_s = start_times_s.setdefault(camera, time.monotonic())
            self.publish_frame(frame, stamp_ns, start_time_s + frame.time_s)
            self._check_nodes()
        return frame_numbers

    def publish_frame(self, frame: Frame, stamp_ns: int, due_time_s: float) -> None:
        """Sleep until `due_time_s` on the monotonic clock. Then publish the frame's sensor data, and its image last."""
        frame_id, camera_model, depth, pose, camera = frame.sensing
        header = to_header(stamp_ns, frame_id or self.camera_namespaces[camera] or "camera")
        image = to_image_message(frame.image, header)
        time.sleep(max(0, due_time_s - time.monotonic()))
        if self._clock_publisher:
            self._clock_publisher.publish(Clock(clock=header.stamp))
        if pose:
            self._tf_publisher.publish(_to_tf_message(pose, stamp_ns, header.frame_id))
        if camera_model:
            camera_info = CameraInfo(header=header, **to_camera_info_fields(camera_model))
            self._sensor_publishers[camera, "camera_info"].publish(camera_info)
        if depth is not None:
            self._sensor_publishers[camera, "depth"].publish(to_depth_message(depth, header))
        self._sensor_publishers[camera, "image"].publish(image)

    def request_export(self, output_directory: Path, title: str, frame_numbers: dict[int, int]) -> str:
        """Call `export` once the nodes are idle, and return a summary. `frame_numbers` is from `play_recording`."""
        frame_counts = self._wait_until_idle()
        request = srv.Export.Request(
            folder=str(output_directory.resolve()),
            title=title,
            finish=True,
            stamps=list(frame_numbers),
            numbers=list(frame_numbers.values()),
        )
        self.wait_until(self._export_client.service_is_ready)
        future = self._export_client.call_async(request)
        self.wait_until(future.done)
        response = future.result()
        if not response.success:
            raise InputError(response.message)
        tracked_count = sum(count for node_name, count in frame_counts.items() if node_name.endswith("/scorer"))
        return f"Tracked {tracked_count} of {len(frame_numbers)} frames. {response.message}"

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Spin until `condition` holds. Raise `InputError` on a timeout, or if a node exits."""
        deadline_s = time.monotonic() + NODE_TIMEOUT_S
        while not condition():
            self._check_nodes()
            if time.monotonic() > deadline_s:
                raise InputError(f"the nodes did not answer within {NODE_TIMEOUT_S:.0f} s")
            rclpy.spin_once(self, timeout_sec=SPIN_TIMEOUT_S)

    def _is_connected(self, node_name: str) -> bool:
        return self._metrics_by_node.get(node_name, {}).get("connected") == "True"

    def _check_nodes(self) -> None:
        """Raise `InputError` if a child process has exited, or if a discovered node has left the ROS graph."""
        graph_names = {join_namespace(namespace, name) for name, namespace in self.get_node_names_and_namespaces()}
        self._discovered_node_names |= graph_names.intersection(self._pipeline_node_names)
        exited_names = {name for name, process in self._processes.items() if process.poll() is not None}
        exited_names |= self._discovered_node_names - graph_names
        if exited_names:
            raise InputError(f"the node {min(exited_names)} has ended")

    def _on_diagnostics(self, diagnostics: DiagnosticArray) -> None:
        for status in diagnostics.status:
            self._metrics_by_node[status.name] = {entry.key: entry.value for entry in status.values}

    def _wait_until_idle(self) -> dict[str, int]:
        """Wait until two consecutive reports have equal frame counts, and return those by node name."""
        previous_counts = None
        frame_counts = self._wait_for_frame_counts()
        while frame_counts != previous_counts:
            previous_counts = frame_counts
            frame_counts = self._wait_for_frame_counts()
        return frame_counts

    def _wait_for_frame_counts(self) -> dict[str, int]:
        """Discard the queued diagnostics, and return each node's frame count from its next report."""
        drain_end_s = time.monotonic() + DIAGNOSTICS_DRAIN_S
        self.wait_until(lambda: time.monotonic() > drain_end_s)
        self._metrics_by_node.clear()
        self.wait_until(lambda: all(name in self._metrics_by_node for name in self._pipeline_node_names))
        return {name: int(self._metrics_by_node[name]["frames"]) for name in self._pipeline_node_names}
