"""Locations, goals and changes, for a robot that moves parallel to a shelf at a distance of two metres."""

import csv
import itertools
import json
import subprocess
from collections import defaultdict
from typing import NamedTuple

import kod_proposals.msg as msg
import kod_proposals.srv as srv
import numpy as np
import pytest
from harness import CAMERA_FRAME_ID
from helpers.pose_messages import make_tf_message, make_transform
from helpers.shelf_scenes import (
    FRAME_HEIGHT_PX,
    FRAME_WIDTH_PX,
    make_carton_image,
    make_wall_image,
    paste_on_shelf,
    render_frames,
)
from nav_msgs.msg import Odometry
from rosbags.rosbag2 import Writer
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from kod_proposals.geometry import CameraModel, Sensing
from kod_proposals.io.bag.writer import make_frame_messages, write_messages
from kod_proposals.launching.subprocesses import find_executable
from kod_proposals.nodes.base_node import LATCHED_QOS
from kod_proposals.nodes.conversions import to_header, to_point
from kod_proposals.nodes.player import to_transform_message

CAMERA_MODEL = CameraModel(
    (FRAME_HEIGHT_PX, FRAME_WIDTH_PX),
    np.array([[500, 0, FRAME_WIDTH_PX / 2], [0, 500, FRAME_HEIGHT_PX / 2], [0, 0, 1]]),
    np.zeros(5),
)
METRES_PER_PIXEL = 2 / 500  # At the distance of the shelf.
POSITION_TOLERANCE_M = 0.1
BASE_FROM_CAMERA = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 1], [0, 0, 0, 1.0]])
MAP_FROM_ODOM = make_transform(5, -3, 0, np.pi / 2)
CARTON_X_BY_DESIGN = {30: 90, 35: 230, 32: 370, 33: 510}  # In the pixels of the wall image.
NAMED_DESIGN = 35


class Visit(NamedTuple):
    list_3d: Detection3DArray  # The latest message of `candidates_3d`.
    candidate_ids: list  # Of the cartons.
    positions: list  # Of the cartons, in `map`.


@pytest.fixture(scope="module")
def node_options(tmp_path_factory):
    return ["-p", f"store:={tmp_path_factory.mktemp('map') / 'store'}"]


def render_visit(carton_x_by_design, frame_id=CAMERA_FRAME_ID):
    """Return pairs of a frame with depth and the base's pose, and the cartons' positions. Both are in `odom`."""
    wall = make_wall_image(760)
    boxes = [paste_on_shelf(wall, make_carton_image(design), x) for design, x in carton_x_by_design.items()]
    positions = []
    for x, y, width, height in boxes:
        left_m = (FRAME_WIDTH_PX / 2 - x - width / 2) * METRES_PER_PIXEL
        up_m = 1 + (FRAME_HEIGHT_PX / 2 - y - height / 2) * METRES_PER_PIXEL
        positions.append(np.array([2, left_m, up_m]))
    frames = []
    for shot, shift in render_frames(lambda _: wall, np.linspace(0, 50, 14)):
        depth = np.full((FRAME_HEIGHT_PX, FRAME_WIDTH_PX), 2500, np.uint16)
        for box in boxes:
            x, y, width, height = np.rint(box + shift).astype(int)
            depth[y : y + height, x : x + width] = 2000
        base_pose = make_transform(0, *shift[:2] * METRES_PER_PIXEL)
        frames.append((shot._replace(sensing=Sensing(frame_id, CAMERA_MODEL, depth)), base_pose))
    return [*frames, *frames[::-1]], positions


def to_map_frame(odom_position):
    return (MAP_FROM_ODOM @ np.append(odom_position, 1))[:3]


def to_array(point):
    return np.array([point.x, point.y, point.z])


def is_near(position, expected_position):
    return np.linalg.norm(position - expected_position) < POSITION_TOLERANCE_M


def publish_tf_pose(pipeline, stamp_ns, base_pose):
    transforms = [
        to_transform_message(stamp_ns, "odom", "base_link", base_pose),
        to_transform_message(stamp_ns, "map", "odom", MAP_FROM_ODOM),
    ]
    pipeline.get_publisher(TFMessage, "/tf").publish(TFMessage(transforms=transforms))


def publish_odometry(pipeline, stamp_ns, base_pose):
    odometry = Odometry(header=to_header(stamp_ns, "odom"), child_frame_id="base_link")
    odometry.pose.pose.position = to_point(base_pose[:3, 3])
    pipeline.get_publisher(Odometry, "wheels").publish(odometry)


def publish_camera_mount(pipeline):
    transform = to_transform_message(pipeline.stamp_ns, "base_link", CAMERA_FRAME_ID, BASE_FROM_CAMERA)
    pipeline.get_publisher(TFMessage, "/tf_static", LATCHED_QOS).publish(TFMessage(transforms=[transform]))


def make_visit_publisher(pipeline, frames, publish_pose=publish_tf_pose):
    """Return a function that publishes the next frame, and then its pose."""
    frame_cycle = itertools.cycle(frames)

    def publish_next_frame():
        shot, base_pose = next(frame_cycle)
        pipeline.publish_frame(shot, with_depth=True)
        publish_pose(pipeline, pipeline.stamp_ns, base_pose)

    return publish_next_frame


def find_ids_at(lists_3d, positions):
    """Return the id of the best candidate at each position in the latest list, or None if a position has none."""
    detections = lists_3d[-1].detections if lists_3d else []
    candidate_ids = []
    for position in positions:
        nearby = [detection for detection in detections if is_near(to_array(detection.bbox.center.position), position)]
        if not nearby:
            return None
        candidate_ids.append(int(nearby[0].id))
    return candidate_ids


def test_missing_transform_is_reported_and_does_not_block_tracking(pipeline):
    visible = pipeline.record_topic(Detection2DArray, "visible")
    frames, _ = render_visit(CARTON_X_BY_DESIGN)
    pipeline.wait_until(
        lambda: pipeline.has_status_text("consolidator", f"tf: nothing links '{CAMERA_FRAME_ID}'"),
        make_visit_publisher(pipeline, frames),
    )
    assert len(visible[-1].detections) >= 4


@pytest.fixture(scope="module")
def first_visit(module_pipeline):
    """Map the cartons, and name the second one."""
    pipeline = module_pipeline
    publish_camera_mount(pipeline)
    frames, odom_positions = render_visit(CARTON_X_BY_DESIGN)
    positions = [to_map_frame(position) for position in odom_positions]
    publish_next_frame = make_visit_publisher(pipeline, frames)
    with pipeline.limit_recordings():
        lists_3d = pipeline.record_topic(Detection3DArray, "candidates_3d", LATCHED_QOS)
        pipeline.wait_until(
            lambda: find_ids_at(lists_3d, positions) and pipeline.has_status_text("consolidator", "ready"),
            publish_next_frame,
        )
        for _ in frames:
            publish_next_frame()
        pipeline.wait_until_idle()
    candidate_ids = find_ids_at(lists_3d, positions)
    assert pipeline.call_service(srv.SetName, "set_name", id=candidate_ids[1], name="Tea box").success
    return Visit(lists_3d[-1], candidate_ids, positions)


def test_candidates_3d_are_in_the_map_frame(first_visit):
    assert first_visit.list_3d.header.frame_id == "map"
    assert {detection.header.frame_id for detection in first_visit.list_3d.detections} == {"map"}


def test_late_subscriber_gets_box_markers_in_the_map_frame(pipeline, first_visit):
    markers = pipeline.record_topic(MarkerArray, "markers")
    first_message = pipeline.wait_until(lambda: markers)[0]
    cubes = {marker.id: marker for marker in first_message.markers if marker.type == Marker.CUBE}
    cube = cubes[first_visit.candidate_ids[0]]
    assert cube.header.frame_id == "map"
    assert to_array(cube.pose.position) == pytest.approx(first_visit.positions[0], abs=POSITION_TOLERANCE_M)


def test_where_is_returns_a_location_and_a_goal_in_the_map_frame(pipeline, first_visit):
    response = pipeline.call_service(srv.WhereIs, "where_is", name="tea")
    assert response.id == first_visit.candidate_ids[1]
    assert response.location.frame_id == response.goal.header.frame_id == "map"
    assert to_array(response.location.position) == pytest.approx(first_visit.positions[1], abs=POSITION_TOLERANCE_M)
    assert response.last_seen.sec
    goal = response.goal.pose
    assert to_array(goal.position) == pytest.approx(to_map_frame([0, -0.1, 0]), abs=0.15)
    assert 2 * np.arctan2(goal.orientation.z, goal.orientation.w) == pytest.approx(np.pi / 2, abs=0.3)


def test_where_is_accepts_an_id(pipeline, first_visit):
    assert pipeline.call_service(srv.WhereIs, "where_is", id=first_visit.candidate_ids[1]).name == "Tea box"


def test_where_is_rejects_an_unknown_name(pipeline, first_visit):
    assert "no object is called" in pipeline.call_service(srv.WhereIs, "where_is", name="mug").message


def test_second_visit_reports_a_removed_object_as_gone(pipeline, first_visit):
    removed_id = first_visit.candidate_ids[1]
    lists_3d = pipeline.record_topic(Detection3DArray, "candidates_3d", LATCHED_QOS)
    events = pipeline.record_topic(msg.Event, "events")
    pipeline.call_service(Trigger, "reset")
    frames, _ = render_visit({design: x for design, x in CARTON_X_BY_DESIGN.items() if design != NAMED_DESIGN})
    gone_event = pipeline.wait_until(
        lambda: next((event for event in events if event.event == msg.Event.GONE and event.id == removed_id), None),
        make_visit_publisher(pipeline, frames),
    )
    assert gone_event.fixed_frame == "map"
    assert len(gone_event.to_position) == 0
    assert list(gone_event.from_position) == pytest.approx(first_visit.positions[1], abs=POSITION_TOLERANCE_M)
    assert "is gone" in pipeline.call_service(srv.WhereIs, "where_is", name="tea").message
    pipeline.wait_until(lambda: str(removed_id) not in [detection.id for detection in lists_3d[-1].detections])


def test_odometry_topic_replaces_tf(pipeline):
    publish_camera_mount(pipeline)
    pipeline.stop_node("consolidator")
    pipeline.start_nodes("consolidator", options=["-r", "pose:=wheels"])
    pipeline.wait_until(lambda: pipeline.has_status_text("consolidator", "no publisher on", "wheels"))
    frames, positions = render_visit(CARTON_X_BY_DESIGN)
    lists_3d = pipeline.record_topic(Detection3DArray, "candidates_3d", LATCHED_QOS)
    pipeline.wait_until(
        lambda: find_ids_at(lists_3d, positions), make_visit_publisher(pipeline, frames, publish_odometry)
    )
    assert lists_3d[-1].header.frame_id == "odom"


def write_two_camera_bag(path):
    """Write a visit as recorded by two cameras with the same mount. Return the cartons' positions in `odom`."""
    mounts = [("base_link", camera, BASE_FROM_CAMERA) for camera in ("left", "right")]
    records = [("/tf_static", 0, make_tf_message(0, *mounts))]
    for camera in ("left", "right"):
        frames, positions = render_visit(CARTON_X_BY_DESIGN, camera)
        for frame_number, (shot, base_pose) in enumerate(frames):
            stamp_ns = (frame_number + 10) * 150_000_000
            if camera == "left":
                tf_message = make_tf_message(stamp_ns / 1e9, ("map", "base_link", MAP_FROM_ODOM @ base_pose))
                records.append(("/tf", stamp_ns, tf_message))
            for topic, *stamp_and_message in make_frame_messages(shot._replace(stamp=stamp_ns)):
                records.append((topic.replace("camera/", f"{camera}/", 1), *stamp_and_message))
    write_messages(Writer(path, version=8), sorted(records, key=lambda record: record[1]))
    return positions


def test_replay_merges_two_cameras_into_one_list_in_the_map_frame(tmp_path):
    positions = write_two_camera_bag(tmp_path / "bag")
    subprocess.run([find_executable("replay"), tmp_path / "bag", "-o", tmp_path / "out"], check=True, timeout=300)

    candidates = json.loads((tmp_path / "out/candidates.json").read_text())["candidates"]
    cameras_by_id = defaultdict(set)
    for row in csv.DictReader((tmp_path / "out/tracks.csv").read_text().splitlines()):
        cameras_by_id[int(row["id"])].add(row["camera"])
    for position in map(to_map_frame, positions):
        best_candidate = next(
            candidate
            for candidate in candidates
            if candidate["location"] and is_near(candidate["location"]["position"], position)
        )
        assert cameras_by_id[best_candidate["id"]] == {"0", "1"}
