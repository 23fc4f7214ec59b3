"""The consolidator node."""

from collections.abc import Callable
from functools import partial

from std_msgs.msg import Empty
from std_srvs.srv import Trigger

import kod_proposals.msg as msg
from kod_proposals.consolidator import Consolidator
from kod_proposals.errors import to_printable_line
from kod_proposals.inventory.storage.connection import StoreBusyError
from kod_proposals.launching.names import join_namespace, parse_camera_names
from kod_proposals.nodes.base_node import LOG_THROTTLE_S, BaseNode, run_node
from kod_proposals.nodes.conversions import read_array_field, read_tracks
from kod_proposals.nodes.key_frame_synchroniser import KEY_FRAME_QUEUE_DEPTH, TRACKS_QUEUE_DEPTH, KeyFrameSynchroniser
from kod_proposals.nodes.model_synchroniser import ModelSynchroniser
from kod_proposals.nodes.parameters import declare_parameter_section
from kod_proposals.nodes.publishers import ConsolidatorPublishers
from kod_proposals.nodes.sensor_subscribers import CameraSensorSubscribers, PoseSubscribers
from kod_proposals.nodes.services import InventoryServices
from kod_proposals.nodes.warm_up import warm_up_consolidator
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.sensing.frames import Frame, FrameTime

SENSOR_POLL_INTERVAL_S = 0.25  # The sensors are also polled on every key frame.
MAINTENANCE_INTERVAL_S = 1.0
BUSY_TIMEOUT_S = 1.0  # A callback that has waited this long for the store's lock is skipped.


class ConsolidatorNode(BaseNode):
    """Consolidates the scored tracks of all cameras into one inventory, and offers its topics and services."""

    def __init__(self) -> None:
        super().__init__("consolidator")
        parameters = declare_parameter_section(self, ConsolidatorParameters, self._apply_parameters)
        cameras = parse_camera_names(parameters.cameras)
        self._consolidator = Consolidator(parameters, source=self.get_namespace())
        warm_up_consolidator()
        self._pose_subscribers = PoseSubscribers(self)
        self._camera_sensors = {
            camera: CameraSensorSubscribers(self, camera, self._pose_subscribers.transform_buffer) for camera in cameras
        }
        self._key_frame_synchronisers = {camera: KeyFrameSynchroniser() for camera in cameras}
        self._model_synchroniser = ModelSynchroniser(self, self._consolidator)
        self._outputs = ConsolidatorPublishers(self, self._consolidator, cameras)
        self._apply_parameters(parameters)
        self._reset_publishers = [
            self.create_publisher(Empty, join_namespace(camera, "resets"), 1) for camera in cameras
        ]
        for camera in cameras:
            self._subscribe_to_camera_nodes(camera)
        InventoryServices(self, self._consolidator, self._outputs)
        self.create_guarded_service(Trigger, "reset", self._handle_reset)
        self.create_steady_timer(SENSOR_POLL_INTERVAL_S, partial(self._run_unless_busy, self._poll_sensors))
        self.create_steady_timer(MAINTENANCE_INTERVAL_S, partial(self._run_unless_busy, self._run_maintenance))
        self._consolidator.inventory.set_busy_timeout(BUSY_TIMEOUT_S)

    def get_problems(self) -> list[str]:
        """Add the problems with models, poses and each camera's sensors, without duplicates."""
        problems = super().get_problems()
        problems += self._model_synchroniser.get_problems()
        problems += self._pose_subscribers.get_problems()
        for sensors in self._camera_sensors.values():
            problems += sensors.get_problems()
        return list(dict.fromkeys(problems))

    def close(self) -> None:
        """Close the store."""
        self._consolidator.close()

    def _subscribe_to_camera_nodes(self, camera: str) -> None:
        callback = partial(self._on_message, camera)
        self.create_required_subscription(
            msg.KeyFrame, join_namespace(camera, "key_frames"), callback, "tracker", KEY_FRAME_QUEUE_DEPTH
        )
        self.create_required_subscription(
            msg.Tracks, join_namespace(camera, "scored_tracks"), callback, "scorer", TRACKS_QUEUE_DEPTH
        )

    def _apply_parameters(self, parameters: ConsolidatorParameters) -> None:
        self._consolidator.parameters = parameters
        self._outputs.has_changes = True
        for sensors in self._camera_sensors.values():
            sensors.synchroniser.rectified = parameters.rectified

    def _on_message(self, camera: str, message: msg.KeyFrame | msg.Tracks) -> None:
        synchroniser = self._key_frame_synchronisers[camera]
        synchroniser.add_message(message)
        for frame, tracks_message in synchroniser.pop_ready_frames():
            self._process_frame(camera, frame, tracks_message)

    def _process_frame(self, camera: str, frame: FrameTime, message: msg.Tracks) -> None:
        tracks = read_tracks(message)
        scores = read_array_field(message, "scores", len(tracks)).clip(0, 1)
        camera_motion = read_array_field(message, "camera_motion", 3, 3)
        self._model_synchroniser.synchronise_model(camera, message.model)
        if isinstance(frame, Frame):
            self._poll_sensors()
            frame = self._camera_sensors[camera].attach_sensor_data(frame)
        events = self._consolidator.update(frame, tracks, scores, camera_motion, camera)
        self._outputs.publish_frame(camera, message.header, frame)
        self._outputs.publish_events(events)
        dropped_count = self.statistics.count_dropped_by_number(message.frame.epoch, message.frame.number, camera)
        self.record_frame(message, dropped_count)

    def _run_unless_busy(self, callback: Callable[[], None]) -> None:
        try:
            callback()
        except StoreBusyError as error:
            self.get_logger().warning(to_printable_line(error), throttle_duration_sec=LOG_THROTTLE_S)

    def _poll_sensors(self) -> None:
        """Read the queued sensor data without waiting. Apply late depth and poses to frames already processed."""
        self._pose_subscribers.poll_messages()
        for sensors in self._camera_sensors.values():
            sensors.poll_messages()
            for frame in sensors.synchroniser.pop_updated_frames():
                self._consolidator.apply_late_sensor_data(frame.number, frame.image_shape, frame.sensing)
                self._outputs.update_fixed_frame(frame.sensing.pose)
                self._outputs.has_changes = True

    def _run_maintenance(self) -> None:
        self._outputs.publish_events(self._consolidator.run_maintenance())
        self._outputs.publish_lists()
        open_query_count = self._outputs.publish_open_query_count()
        self.statistics.counts |= {"candidates": self._outputs.candidate_count, "open_queries": open_query_count}

    def _handle_reset(self, _request: Trigger.Request, _response: Trigger.Response) -> None:
        for publisher in self._reset_publishers:
            publisher.publish(Empty())
        self._consolidator.reset()
        for camera, sensors in self._camera_sensors.items():
            self._key_frame_synchronisers[camera] = KeyFrameSynchroniser()
            sensors.discard_frames()
        self._outputs.clear_markers()
        self._outputs.publish_lists(immediately=True)


def main() -> None:
    """Run the consolidator node."""
    run_node(ConsolidatorNode)
