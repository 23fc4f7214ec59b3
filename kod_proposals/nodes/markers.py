"""RViz markers: a ray to each visible object, and a persistent, labelled box for each located object."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point
from rclpy.node import Node
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from kod_proposals.geometry import CameraFrameLocation, Location
from kod_proposals.launching.names import join_namespace
from kod_proposals.nodes.conversions import to_point, to_vector3
from kod_proposals.visualisation.overlay import get_candidate_colour

DEFAULT_RAY_LENGTH_M = 1.0  # For an object whose distance is unknown.
RAY_SCALE_M = (0.003, 0.0, 0.0)  # RViz takes x as the line width.
TEXT_SCALE_M = (0.02, 0.0, 0.05)  # RViz takes x as the width of a space, and z as the height.
MIN_BOX_SIDE_M = 0.01
BOX_OPACITY = 0.4
TRANSIENT_LIFETIME = Duration(nanosec=500_000_000)
PERSISTENT_NAMESPACES = ("objects", "names")
MARKER_ID_MODULUS = 2**31  # `Marker.id` is an int32.


class LabelledLocation(NamedTuple):
    """The content of a persistent box in the fixed frame."""

    label: str
    location: Location


class MarkerPublisher:
    """Publishes `markers`, and records which persistent boxes RViz is displaying."""

    def __init__(self, node: Node) -> None:
        self._publisher = node.create_publisher(MarkerArray, "markers", 10)
        self._published_boxes: dict[int, LabelledLocation | None] = {}  # By candidate id; None in a camera frame.

    @property
    def subscriber_count(self) -> int:
        """The number of subscribers to `markers`."""
        return self._publisher.get_subscription_count()

    def publish_visible(
        self, camera: str, header: Header, rows: Iterable[tuple[int, str, CameraFrameLocation]], has_pose: bool
    ) -> None:
        """Publish a ray and a label for each row of candidate id, label and location in the camera frame.

        Without poses, also publish a box, which stays at the position where RViz last displayed it.
        """
        markers = []
        for candidate_id, label, location in rows:
            if location.bearing is None:
                continue
            end_point = to_point(location.position or DEFAULT_RAY_LENGTH_M * np.array(location.bearing))
            ray = _make_marker(header, join_namespace(camera, "bearings"), candidate_id, Marker.LINE_LIST, RAY_SCALE_M)
            ray.points = [Point(), end_point]
            markers.append(ray)
            if location.size and not has_pose:
                markers += _make_labelled_box(header, candidate_id, label, end_point, location.size)
                self._published_boxes[candidate_id] = None
            elif candidate_id not in self._published_boxes:
                markers.append(_make_text(header, join_namespace(camera, "labels"), candidate_id, label, end_point))
        self._publisher.publish(MarkerArray(markers=markers))

    def publish_located(self, header: Header, boxes: Mapping[int, LabelledLocation], resend_all: bool) -> None:
        """Update RViz to display exactly `boxes`, by candidate id. Send only changed ones, unless `resend_all`."""
        self.delete_unlisted(header, set(boxes))
        changed_boxes = {
            candidate_id: box
            for candidate_id, box in boxes.items()
            if resend_all or box != self._published_boxes.get(candidate_id)
        }
        if not changed_boxes or not self.subscriber_count:
            return
        markers = []
        for candidate_id, (label, location) in changed_boxes.items():
            unstamped_header = Header(frame_id=location.frame_id)
            centre = to_point(location.position)
            markers += _make_labelled_box(unstamped_header, candidate_id, label, centre, location.size)
        self._publisher.publish(MarkerArray(markers=markers))
        self._published_boxes |= changed_boxes

    def delete_unlisted(self, header: Header, listed_ids: set[int]) -> None:
        """Delete the boxes of candidates outside `listed_ids`: those that are merged, hidden, forgotten or gone."""
        unlisted_ids = self._published_boxes.keys() - listed_ids
        if not unlisted_ids:
            return
        deletions = [
            Marker(header=header, ns=namespace, id=candidate_id % MARKER_ID_MODULUS, action=Marker.DELETE)
            for candidate_id in unlisted_ids
            for namespace in PERSISTENT_NAMESPACES
        ]
        self._publisher.publish(MarkerArray(markers=deletions))
        for candidate_id in unlisted_ids:
            del self._published_boxes[candidate_id]

    def delete_all(self, header: Header) -> None:
        """Delete every marker."""
        self._publisher.publish(MarkerArray(markers=[Marker(header=header, action=Marker.DELETEALL)]))
        self._published_boxes.clear()


def _make_marker(header: Header, namespace: str, candidate_id: int, marker_type: int, scale: Sequence[float]) -> Marker:
    blue, green, red = (value / 255 for value in get_candidate_colour(candidate_id))
    marker_id = candidate_id % MARKER_ID_MODULUS
    marker = Marker(header=header, ns=namespace, id=marker_id, type=marker_type, scale=to_vector3(scale))
    marker.color = ColorRGBA(r=red, g=green, b=blue, a=BOX_OPACITY if marker_type == Marker.CUBE else 1.0)
    if namespace not in PERSISTENT_NAMESPACES:
        marker.lifetime = TRANSIENT_LIFETIME
    return marker


def _make_text(header: Header, namespace: str, candidate_id: int, label: str, centre: Point) -> Marker:
    marker = _make_marker(header, namespace, candidate_id, Marker.TEXT_VIEW_FACING, TEXT_SCALE_M)
    marker.text = label
    marker.pose.position = centre
    return marker


def _make_labelled_box(
    header: Header, candidate_id: int, label: str, centre: Point, size: Sequence[float]
) -> list[Marker]:
    cube = _make_marker(header, "objects", candidate_id, Marker.CUBE, [max(side, MIN_BOX_SIDE_M) for side in size])
    cube.pose.position = centre
    return [_make_text(header, "names", candidate_id, label, centre), cube]
