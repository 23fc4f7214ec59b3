"""A test node that starts the installed nodes in a private namespace, publishes camera data, and records topics."""

import itertools
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from unittest.mock import patch

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import ListParameters, SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo, Image

from kod_proposals.codecs.camera_info import to_camera_info_fields
from kod_proposals.launching.plan import NODE_NAMES
from kod_proposals.launching.subprocesses import find_executable
from kod_proposals.nodes.consolidator_node import MAINTENANCE_INTERVAL_S
from kod_proposals.nodes.conversions import to_depth_message, to_header, to_image_message
from kod_proposals.nodes.middleware import get_transport_profile_environment

CAMERA_FRAME_ID = "camera_optical"
FRAME_PERIOD_S = 0.05  # Longer than a camera's, so that a busy machine keeps up.
DEFAULT_TIMEOUT_S = 40
COMPILATION_TIMEOUT_S = 200  # Starting a node, or changing its proposal method, may compile kernels.
EXIT_TIMEOUT_S = 20
PROBE_INTERVAL_S = 1.0

_namespace_numbers = itertools.count()


class NodeTestHarness(Node):
    """A context manager that kills the nodes it has started."""

    def __init__(self):
        # Use the profile that the manual requires of a camera driver, without passing it on to the nodes.
        with patch.dict(os.environ, get_transport_profile_environment(os.environ)):
            super().__init__("harness", namespace=f"/test_{os.getpid()}_{next(_namespace_numbers)}")
        self.processes = {}  # By node name.
        self.statuses = {}  # The latest `DiagnosticStatus`, by node name.
        self.sent_images = {}  # By stamp, in nanoseconds.
        self.stamp_ns = 10**9  # Of the latest header.
        self._publisher_by_topic = {}
        self._client_by_name = {}
        self._recordings = []
        self._test_executor = SingleThreadedExecutor()
        self._test_executor.add_node(self)
        self.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 50)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()
        self._test_executor.shutdown()
        self.destroy_node()

    def start_nodes(self, *names, options=(), prefix=(), alias=None, **popen_options):
        """Start the executables `names`, or all four. `alias` replaces the name as the key in `processes`."""
        for name in names or NODE_NAMES:
            command = [*prefix, find_executable(name), "--ros-args", "-r", f"__ns:={self.get_namespace()}", *options]
            self.processes[alias or name] = subprocess.Popen(command, **popen_options)
            self.statuses.pop(name, None)
        for client in self._client_by_name.values():  # A restarted node has not discovered them yet.
            self.destroy_client(client)
        self._client_by_name.clear()

    def stop_node(self, name, signal_number=signal.SIGINT):
        """Send a signal to a node, and return its exit code."""
        process = self.processes.pop(name)
        process.send_signal(signal_number)
        return process.wait(EXIT_TIMEOUT_S)

    def wait_until(self, condition, on_poll=None, timeout_s=DEFAULT_TIMEOUT_S):
        """Spin, or call `on_poll`, until `condition` returns a true value. Return that value."""
        deadline_s = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline_s, {name: status.message for name, status in self.statuses.items()}
            assert not [name for name, process in self.processes.items() if process.poll() is not None]
            if on_poll:
                on_poll()
            else:
                self._test_executor.spin_once(0.05)
        return result

    def spin_for(self, duration_s):
        """Process callbacks for `duration_s`."""
        end_time_s = time.monotonic() + duration_s
        while (remaining_s := end_time_s - time.monotonic()) > 0:
            self._test_executor.spin_once(remaining_s)

    def get_diagnostic_value(self, node_name, key):
        """Return a value of the node's latest status, or an empty string."""
        if node_name not in self.statuses:
            return ""
        return next((entry.value for entry in self.statuses[node_name].values if entry.key == key), "")

    def get_diagnostic_count(self, node_name, key):
        """Return an integer value of the node's latest status, or zero."""
        return int(self.get_diagnostic_value(node_name, key) or 0)

    def has_status_text(self, node_name, *phrases):
        """Return whether the node's latest status message contains all `phrases`."""
        return node_name in self.statuses and all(phrase in self.statuses[node_name].message for phrase in phrases)

    def wait_until_connected(self):
        """Advertise `image`, and wait until all four nodes report that they are connected."""
        self.get_publisher(Image, "image")
        self.statuses.clear()
        self.wait_until(
            lambda: all(self.get_diagnostic_value(name, "connected") == "True" for name in NODE_NAMES),
            timeout_s=COMPILATION_TIMEOUT_S,
        )

    def wait_until_idle(self):
        """Wait until the consolidator has processed no frame for one maintenance cycle, which publishes the lists."""
        while True:
            frame_count = self.get_diagnostic_value("consolidator", "frames")
            self.spin_for(1.1 * MAINTENANCE_INTERVAL_S)
            self.statuses.pop("consolidator", None)
            self.wait_until(lambda: "consolidator" in self.statuses)
            if self.get_diagnostic_value("consolidator", "frames") == frame_count:
                return

    def get_publisher(self, message_type, topic, qos=10):
        """Return the publisher of `topic`, which is created on first use."""
        if topic not in self._publisher_by_topic:
            self._publisher_by_topic[topic] = self.create_publisher(message_type, topic, qos)
        return self._publisher_by_topic[topic]

    def close_publisher(self, topic):
        """Destroy the publisher of `topic`, if there is one."""
        if topic in self._publisher_by_topic:
            self.destroy_publisher(self._publisher_by_topic.pop(topic))

    def record_topic(self, message_type, topic, qos=200):
        """Return a list to which the topic's messages are appended while the harness spins."""
        messages = []
        self._recordings.append(self.create_subscription(message_type, topic, messages.append, qos))
        return messages

    @contextmanager
    def limit_recordings(self):
        """On exit, unsubscribe the recordings that were started within the context."""
        initial_count = len(self._recordings)
        try:
            yield
        finally:
            while len(self._recordings) > initial_count:
                self.destroy_subscription(self._recordings.pop())

    def set_node_parameter(self, node_name, name, value):
        """Set one parameter, and return the `SetParametersResult`."""
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call_service(SetParameters, f"{node_name}/set_parameters", parameters=parameters).results[0]

    def call_service(self, service_type, name, /, **request_fields):
        """Send a request exactly once, and return the response.

        `name` is a service of the consolidator, or has the form `node_name/service`.
        """
        if name not in self._client_by_name:
            self._client_by_name[name] = self.create_client(service_type, name)
            self._wait_for_discovery(name.rpartition("/")[0] or "consolidator")
        client = self._client_by_name[name]
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**request_fields))
        self.wait_until(future.done, timeout_s=COMPILATION_TIMEOUT_S)
        return future.result()

    def make_next_header(self):
        """Advance `stamp_ns` by one frame period, and return a header with it."""
        self.stamp_ns += round(FRAME_PERIOD_S * 1e9)
        return to_header(self.stamp_ns, CAMERA_FRAME_ID)

    def publish_frame(self, shot, header=None, with_camera_info=False, with_depth=False):
        """Publish one frame, spin for a frame period, and return the header. Depth implies the camera info."""
        header = header or self.make_next_header()
        self.sent_images[self.stamp_ns] = shot.image
        if with_depth:
            self.publish_depth(shot.sensing.depth, header)
        if with_camera_info or with_depth:
            camera_info = CameraInfo(header=header, **to_camera_info_fields(shot.sensing.lens))
            self.get_publisher(CameraInfo, "camera_info").publish(camera_info)
        self.get_publisher(Image, "image").publish(to_image_message(shot.image, header))
        self.spin_for(FRAME_PERIOD_S)
        return header

    def publish_depth(self, depth, header):
        """Publish a depth image."""
        self.get_publisher(Image, "depth").publish(to_depth_message(depth, header))

    def make_frame_publisher(self, shots, **options):
        """Return a function that publishes the next of `shots`, cycling forwards and backwards."""
        shot_cycle = itertools.cycle([*shots, *shots[::-1]])
        return lambda: self.publish_frame(next(shot_cycle), **options)

    def _wait_for_discovery(self, node_name):
        """Wait until the node has discovered all existing clients. A request or response sent earlier can be lost.

        DDS announces endpoints in the order of their creation, so a round trip through a newer client proves this.
        The probe is read-only, so it is safe to repeat.
        """
        self.wait_until(lambda: node_name in self.statuses)
        client = self.create_client(ListParameters, f"{node_name}/list_parameters")
        futures = []

        def send_probe():
            futures.append(client.call_async(ListParameters.Request()))
            self._test_executor.spin_until_future_complete(futures[-1], PROBE_INTERVAL_S)

        self.wait_until(client.service_is_ready)
        self.wait_until(lambda: any(future.done() for future in futures), send_probe)
        self.destroy_client(client)

    def _on_diagnostics(self, diagnostics):
        for status in diagnostics.status:
            if status.name.startswith(self.get_namespace() + "/"):
                self.statuses[status.name.rpartition("/")[2]] = status
