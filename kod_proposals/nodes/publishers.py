"""The consolidator node's publishers. Apart from the lists, a message is built only if it has a subscriber."""

import time
from collections.abc import Sequence
from typing import TypeAlias

from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header, UInt32
from vision_msgs.msg import Detection2DArray, Detection3DArray

import kod_proposals.msg as msg
from kod_proposals.consolidator import Consolidator
from kod_proposals.core.images import compute_box_scale
from kod_proposals.geometry import CameraPose, locate_in_camera_frame
from kod_proposals.inventory.records import Answer, CandidateRecord, Event
from kod_proposals.launching.names import join_namespace
from kod_proposals.nodes.base_node import LATCHED_QOS
from kod_proposals.nodes.conversions import (
    get_view_header,
    to_crop_message,
    to_detection_2d,
    to_detection_3d,
    to_event_message,
    to_image_message,
)
from kod_proposals.nodes.markers import LabelledLocation, MarkerPublisher
from kod_proposals.observation.views import View
from kod_proposals.sensing.frames import Frame, FrameTime
from kod_proposals.visualisation.overlay import draw_candidates, draw_contact_sheet, select_candidates_to_draw

# The lists may use this fraction of a core, so a long list is published less often.
MAX_LIST_CPU_FRACTION = 0.05
MAX_URGENT_LIST_CPU_FRACTION = 0.2  # After an answer or a correction, or for a new subscriber.

Catalogue: TypeAlias = list[tuple[CandidateRecord, View]]
"""The listed candidates in rank order, each with its best view."""


class ConsolidatorPublishers:
    """Publishes a consolidator's state. Set `has_changes` to have the next `publish_lists` send the lists."""

    def __init__(self, node: Node, consolidator: Consolidator, cameras: Sequence[str]) -> None:
        self.has_changes = True
        self.candidate_count = 0
        self._consolidator = consolidator
        self._header = Header()  # Of the latest frame.
        self._fixed_frame = ""

        # The state at the last publication of the lists.
        self._answers: dict[int, Answer] = {}
        self._subscriber_count = 0
        self._revision_count = consolidator.revision_count
        self._publication_time_s = 0.0
        self._publication_cpu_time_s = 0.0
        self._has_latched_crops = False

        self._candidates_publisher = node.create_publisher(Detection2DArray, "candidates", LATCHED_QOS)
        self._candidates_3d_publisher = node.create_publisher(Detection3DArray, "candidates_3d", LATCHED_QOS)
        self._crops_publisher = node.create_publisher(msg.Crops, "crops", LATCHED_QOS)
        self._open_queries_publisher = node.create_publisher(UInt32, "open_queries", LATCHED_QOS)
        self._events_publisher = node.create_publisher(msg.Event, "events", 200)
        self._sheet_publisher = node.create_publisher(Image, "sheet", 1)
        self._visible_publishers = {
            camera: node.create_publisher(Detection2DArray, join_namespace(camera, "visible"), 10) for camera in cameras
        }
        self._overlay_publishers = {
            camera: node.create_publisher(Image, join_namespace(camera, "overlay"), 1) for camera in cameras
        }
        self._marker_publisher = MarkerPublisher(node)

    def publish_frame(self, camera: str, header: Header, frame: FrameTime) -> None:
        """Publish the per-frame topics. Call this after `Consolidator.update` has processed `frame`."""
        self._header = header
        self.has_changes = True
        if self._visible_publishers[camera].get_subscription_count():
            self._publish_visible(camera)
        if isinstance(frame, Frame):
            self.update_fixed_frame(frame.sensing.pose)
            self._publish_key_frame_visualisations(camera, frame)

    def update_fixed_frame(self, pose: CameraPose | None) -> None:
        """Use the fixed frame of `pose` for later messages, unless `pose` is None."""
        if pose:
            self._fixed_frame = pose.frame_id

    def publish_events(self, events: list[Event]) -> None:
        """Publish `events`, and the number of open queries if one of them opened a query."""
        for event in events:
            self._events_publisher.publish(to_event_message(self._header, event, self._fixed_frame))
            self.has_changes = True
        if any(event.crop for event in events):
            self.publish_open_query_count()

    def publish_open_query_count(self) -> int:
        """Publish and return the count, even if unchanged, to wake clients for a query whose lease has expired."""
        count = self._consolidator.inventory.open_queries()
        self._open_queries_publisher.publish(UInt32(data=count))
        return count

    def clear_markers(self) -> None:
        """Delete all RViz markers."""
        self._marker_publisher.delete_all(self._header)

    def publish_lists(self, immediately: bool = False) -> None:
        """Publish the lists if they have changed or have a new subscriber, and their CPU budget allows it.

        With `immediately`, publish them unconditionally.
        """
        crops_subscriber_count = self._crops_publisher.get_subscription_count()
        sheet_subscriber_count = self._sheet_publisher.get_subscription_count()
        subscriber_count = crops_subscriber_count + sheet_subscriber_count + self._marker_publisher.subscriber_count
        revision_count = self._consolidator.revision_count
        has_new_subscriber = subscriber_count > self._subscriber_count
        is_revised = revision_count != self._revision_count
        self._subscriber_count = min(subscriber_count, self._subscriber_count)
        if not immediately and not self._are_lists_due(is_urgent=has_new_subscriber or is_revised):
            return

        self._publication_time_s = time.monotonic()
        start_cpu_time_s = time.thread_time()
        ranking = self._consolidator.ranking(all_runs=True)
        catalogue = list(self._consolidator.inventory.catalogue(limit=self._consolidator.parameters.max_candidates))
        self._answers = {record.id: record.answer for record in ranking if record.answer}
        self._publish_candidates(catalogue)
        self._publish_locations(catalogue, has_new_subscriber)
        # The latched message must not give a late subscriber the crop of a candidate that has been forgotten.
        if crops_subscriber_count or (self._has_latched_crops and is_revised):
            self._publish_crops(catalogue)
        if sheet_subscriber_count:
            self._publish_sheet(catalogue)

        self.has_changes = False
        self.candidate_count = len(ranking)
        self._subscriber_count = subscriber_count
        self._revision_count = revision_count
        self._publication_cpu_time_s = time.thread_time() - start_cpu_time_s

    def _are_lists_due(self, is_urgent: bool) -> bool:
        if not (self.has_changes or is_urgent):
            return False
        cpu_fraction = MAX_URGENT_LIST_CPU_FRACTION if is_urgent else MAX_LIST_CPU_FRACTION
        return time.monotonic() >= self._publication_time_s + self._publication_cpu_time_s / cpu_fraction

    def _publish_visible(self, camera: str) -> None:
        visible = self._consolidator.visible
        rows = zip(visible.ids.tolist(), visible.boxes.tolist(), visible.scores.tolist(), strict=True)
        detections = [
            to_detection_2d(self._header, candidate_id, box, score, self._answers.get(candidate_id))
            for candidate_id, box, score in rows
        ]
        self._visible_publishers[camera].publish(Detection2DArray(header=self._header, detections=detections))

    def _publish_candidates(self, catalogue: Catalogue) -> None:
        detections = [
            to_detection_2d(get_view_header(view), record.id, view.box, record.score, record.answer)
            for record, view in catalogue
        ]
        self._candidates_publisher.publish(Detection2DArray(header=self._header, detections=detections))

    def _publish_crops(self, catalogue: Catalogue) -> None:
        self._crops_publisher.publish(msg.Crops(crops=[to_crop_message(record.id, view) for record, view in catalogue]))
        self._has_latched_crops = bool(catalogue)

    def _publish_sheet(self, catalogue: Catalogue) -> None:
        labelled_jpegs = [(self._format_label(record.id, record.score), view.jpeg) for record, view in catalogue]
        self._sheet_publisher.publish(to_image_message(draw_contact_sheet(labelled_jpegs), self._header))

    def _publish_locations(self, catalogue: Catalogue, has_new_subscriber: bool) -> None:
        """Publish `candidates_3d` and the persistent markers, in the fixed frame if there has ever been one."""
        records = [record for record, _ in catalogue if not record.gone]
        stored_frame_ids = (record.location.frame_id for record in records if record.location)
        fixed_frame = self._fixed_frame or next(stored_frame_ids, "")
        if fixed_frame:
            self._publish_fixed_frame_locations(records, fixed_frame, has_new_subscriber)
        else:
            self._publish_camera_frame_locations(catalogue)

    def _publish_fixed_frame_locations(
        self, records: list[CandidateRecord], fixed_frame: str, has_new_subscriber: bool
    ) -> None:
        header = Header(stamp=self._header.stamp, frame_id=fixed_frame)
        detections = []
        marker_boxes = {}
        for record in records:
            location = record.location
            if location is None or location.frame_id != fixed_frame:
                continue
            detections.append(to_detection_3d(header, record, location.position, location.size))
            if record.score >= self._consolidator.parameters.query_score or record.answer:
                marker_boxes[record.id] = LabelledLocation(self._format_label(record.id, record.score), location)
        self._marker_publisher.publish_located(header, marker_boxes, resend_all=has_new_subscriber)
        self._candidates_3d_publisher.publish(Detection3DArray(header=header, detections=detections))

    def _publish_camera_frame_locations(self, catalogue: Catalogue) -> None:
        """Publish each candidate in the camera frame at the stamp of its view."""
        detections = []
        for record, view in catalogue:
            location = view.camera_location
            if location.position and location.size:
                detections.append(to_detection_3d(get_view_header(view), record, location.position, location.size))
        self._marker_publisher.delete_unlisted(self._header, {record.id for record, _ in catalogue})
        self._candidates_3d_publisher.publish(Detection3DArray(header=self._header, detections=detections))

    def _publish_key_frame_visualisations(self, camera: str, frame: Frame) -> None:
        overlay_subscriber_count = self._overlay_publishers[camera].get_subscription_count()
        marker_subscriber_count = self._marker_publisher.subscriber_count
        if not (overlay_subscriber_count or marker_subscriber_count):
            return
        visible = select_candidates_to_draw(self._consolidator.visible, self._consolidator.parameters.query_score)
        candidate_ids = visible.ids.tolist()
        labels = [
            self._format_label(candidate_id, score)
            for candidate_id, score in zip(candidate_ids, visible.scores.tolist(), strict=True)
        ]
        if marker_subscriber_count:
            locations = [
                locate_in_camera_frame(box, mask, frame.image.shape, frame.sensing)
                for box, mask in zip(visible.boxes, visible.masks, strict=True)
            ]
            rows = zip(candidate_ids, labels, locations, strict=True)
            self._marker_publisher.publish_visible(camera, self._header, rows, has_pose=bool(self._fixed_frame))
        if overlay_subscriber_count:
            visible.boxes = visible.boxes * compute_box_scale(frame.image, frame.small)
            overlay = draw_candidates(frame.small, visible, labels)
            self._overlay_publishers[camera].publish(to_image_message(overlay, self._header))

    def _format_label(self, candidate_id: int, score: float) -> str:
        answer = self._answers.get(candidate_id)
        return f"{candidate_id} {answer.name}" if answer else f"{candidate_id} {score:.2f}"
