"""The nodes' base class and entry point: error handling in callbacks, diagnostics, start-up and shutdown."""

import logging
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import cv2
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSCompatibility, QoSProfile, qos_check_compatible
from rclpy.subscription import Subscription

from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.errors import USER_FACING_ERRORS, InputError, to_printable_line
from kod_proposals.launching.plan import EXIT_CODE_CRASHED, EXIT_CODE_START_FAILED
from kod_proposals.nodes.adaptive_subscription import AdaptiveSubscription
from kod_proposals.nodes.diagnostics import FrameStatistics
from kod_proposals.nodes.middleware import open_rclpy_context

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
DEFAULT_QUEUE_DEPTH = 15  # Half a second of frames. During a longer overload, the oldest are dropped.
MAX_DROPPED_FRACTION = 0.25
DIAGNOSTICS_INTERVAL_S = 0.5
LOG_THROTTLE_S = 5


class _RosLogHandler(logging.Handler):
    """Forwards the warnings of the ROS-independent packages to a node's logger."""

    def __init__(self, node: Node) -> None:
        super().__init__(logging.WARNING)
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(to_printable_line(record.getMessage()))


class BaseNode(Node):
    """A node that skips invalid messages, and reports its metrics and missing connections on /diagnostics."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        logging.getLogger("kod_proposals").addHandler(_RosLogHandler(self))
        self.statistics = FrameStatistics()
        self._camera_subscription: AdaptiveSubscription | None = None
        self._sensor_subscriptions: list[AdaptiveSubscription] = []
        # Each is paired with the name of the node that is expected at the other end.
        self._required_subscriptions: list[tuple[Subscription, str]] = []
        self._required_publishers: list[tuple[Publisher, str]] = []
        self._status_text = ""
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_steady_timer(DIAGNOSTICS_INTERVAL_S, self._update_diagnostics)

    def create_steady_timer(self, interval_s: float, callback: Callable[[], None]) -> None:
        """Create a timer on the steady clock, because simulated time does not advance until a bag plays."""
        self.create_timer(interval_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def wrap_callback(self, callback: Callable[[Any], object]) -> Callable[[Any], None]:
        """Return a callback that logs and skips a message for which `callback` raises `InputError`."""

        def on_message(message: Any) -> None:
            try:
                callback(message)
            except InputError as error:
                self.statistics.counts["skipped"] += 1
                warning = to_printable_line(f"skipped a message: {error}")
                self.get_logger().warning(warning, throttle_duration_sec=LOG_THROTTLE_S)

        return on_message

    def create_sensor_subscription(
        self, topic: str, queue_depths: Mapping[str, int], callback: Callable[[Any], None] | None = None
    ) -> AdaptiveSubscription:
        """Subscribe to an optional external topic. `AdaptiveSubscription` describes the arguments."""
        wrapped_callback = self.wrap_callback(callback) if callback else None
        subscription = AdaptiveSubscription(self, topic, queue_depths, wrapped_callback)
        self._sensor_subscriptions.append(subscription)
        return subscription

    def create_camera_subscription(
        self, queue_depths: Mapping[str, int], callback: Callable[[Any], None]
    ) -> AdaptiveSubscription:
        """Subscribe to `image`. The diagnostics report a problem while no images arrive."""
        self._camera_subscription = self.create_sensor_subscription("image", queue_depths, callback)
        return self._camera_subscription

    def create_guarded_service(self, service_type: type, name: str, handler: Callable[[Any, Any], None]) -> None:
        """Create a service whose `handler` fills in the response. A user-facing error becomes `response.message`."""

        def on_request(request: Any, response: Any) -> Any:
            try:
                handler(request, response)
                response.success = True
            except USER_FACING_ERRORS as error:
                response.message = to_printable_line(error)
            return response

        self.create_service(service_type, name, on_request)

    def create_required_subscription(
        self,
        message_type: type,
        topic: str,
        callback: Callable[[Any], None],
        peer_name: str,
        qos: int | QoSProfile = DEFAULT_QUEUE_DEPTH,
    ) -> None:
        """Subscribe to a topic of the node `peer_name`. The diagnostics report a missing publisher."""
        subscription = self.create_subscription(message_type, topic, self.wrap_callback(callback), qos)
        self._required_subscriptions.append((subscription, peer_name))

    def create_required_publisher(
        self, message_type: type, topic: str, peer_name: str, queue_depth: int = DEFAULT_QUEUE_DEPTH
    ) -> Publisher:
        """Create a publisher for the node `peer_name`. The diagnostics report a missing subscriber."""
        publisher = self.create_publisher(message_type, topic, queue_depth)
        self._required_publishers.append((publisher, peer_name))
        return publisher

    def record_frame(self, message: Any, dropped_count: int = 0) -> None:
        """Count a processed frame. Its latency is measured from the header stamp of `message`."""
        latency_s = (self.get_clock().now().nanoseconds - get_stamp_ns(message)) / 1e9
        self.statistics.record_frame(latency_s, dropped_count)

    def get_problems(self) -> list[str]:
        """Return the warnings for the diagnostics, apart from missing connections to other nodes."""
        problems = self._camera_subscription.get_problems() if self._camera_subscription else []
        if self.statistics.get_dropped_fraction() > MAX_DROPPED_FRACTION:
            problem = "over a quarter of the frames go missing"
            if self._camera_subscription:
                problem += "; if the cores are not busy, give the camera's driver the profile fastdds.xml"
            problems.append(problem)
        return problems

    def close(self) -> None:
        """Release resources. `run_node` calls this on a clean shutdown."""

    def _get_connection_problems(self) -> list[str]:
        problems = []
        for subscription, peer_name in self._required_subscriptions:
            topic = subscription.topic_name
            compatibilities = [
                qos_check_compatible(publisher.qos_profile, subscription.qos_profile)[0]
                for publisher in self.get_publishers_info_by_topic(topic)
            ]
            if not compatibilities:
                problems.append(f"waiting for the {peer_name} node on {topic}")
            elif all(compatibility == QoSCompatibility.ERROR for compatibility in compatibilities):
                problems.append(f"incompatible QoS on {topic}: its publisher must be reliable")
        for publisher, peer_name in self._required_publishers:
            if not publisher.get_subscription_count():
                problems.append(f"waiting for the {peer_name} node on {publisher.topic_name}")
        return problems

    def _update_diagnostics(self) -> None:
        for subscription in self._sensor_subscriptions:
            subscription.match_publishers()
        connection_problems = self._get_connection_problems()
        problems = self.get_problems() + connection_problems
        self._set_status_text(problems)
        has_camera_input = self._camera_subscription is None or self._camera_subscription.is_connected
        metrics = self.statistics.get_metrics() | {"connected": has_camera_input and not connection_problems}
        status = DiagnosticStatus(
            name=self.get_fully_qualified_name(),
            level=DiagnosticStatus.WARN if problems else DiagnosticStatus.OK,
            message=self._status_text,
            hardware_id="kod_proposals",
            values=[KeyValue(key=name, value=str(value)) for name, value in metrics.items()],
        )
        diagnostics = DiagnosticArray(status=[status])
        diagnostics.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(diagnostics)

    def _set_status_text(self, problems: list[str]) -> None:
        """Summarise `problems` in one line, and log it if it has changed."""
        status_text = to_printable_line("; ".join(problems)) or "ready"
        if status_text == self._status_text:
            return
        self._status_text = status_text
        # rclpy allows only one severity per call site, so these must be separate calls.
        if problems:
            self.get_logger().warning(status_text)
        else:
            self.get_logger().info(status_text)


def _set_shutdown_handler(handler: Callable[[], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: handler())


def _spin_until_shutdown(node: Node) -> None:
    executor = SingleThreadedExecutor()
    stop_event = threading.Event()
    _set_shutdown_handler(stop_event.set)
    executor.add_node(node)
    while not stop_event.is_set():
        executor.spin_once()  # The diagnostics timer bounds this wait.


def run_node(make_node: Callable[[], BaseNode]) -> None:
    """Create a node and spin it until SIGINT or SIGTERM, which take effect between two callbacks.

    The exit code tells a launch whether to respawn the node: it distinguishes a failed start from a later crash.
    """
    cv2.setNumThreads(1)
    _set_shutdown_handler(lambda: sys.exit(0))
    failure_exit_code = EXIT_CODE_START_FAILED
    try:
        with open_rclpy_context():
            node = make_node()
            failure_exit_code = EXIT_CODE_CRASHED
            _spin_until_shutdown(node)
            node.close()
    except USER_FACING_ERRORS as error:
        print(to_printable_line(f"kod: {error}"), file=sys.stderr)
        sys.exit(failure_exit_code)
    except Exception:
        traceback.print_exc()
        sys.exit(failure_exit_code)
