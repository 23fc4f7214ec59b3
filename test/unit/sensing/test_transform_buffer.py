"""Pose lookup in the transform tree, and interpolation along one link."""

import numpy as np
import pytest
from helpers.pose_messages import NS_PER_SECOND, make_pose_message, make_tf_message, make_transform
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from kod_proposals.sensing.transform_buffer import MAX_TF_FRAME_COUNT, PoseLookup, TransformBuffer
from kod_proposals.sensing.transform_history import TransformHistory, interpolate_transforms, to_matrix

CAMERA_TO_BASE = make_transform(0.2, 0, 1, 0.5)
FRAME_IDS = st.sampled_from(["map", "odom", "base_link", "eye", ""])


def make_odometry_buffer(duration_s=2.0, speed=1.0):
    """Return the transforms of a robot that drives along x."""
    buffer = TransformBuffer()
    buffer.add_tf_message(make_tf_message(0, ("base_link", "eye", CAMERA_TO_BASE)), static=True)
    add_odometry(buffer, 0, duration_s, speed)
    return buffer


def add_odometry(buffer, start_s, stop_s, speed):
    for time_s in np.arange(start_s, stop_s + 0.01, 0.1):
        buffer.add_tf_message(make_tf_message(time_s, ("/odom", "base_link", make_transform(speed * time_s))))


def look_up_camera(buffer, time_s):
    return buffer.look_up_pose("eye", round(time_s * NS_PER_SECOND))


def get_camera_x(buffer, time_s):
    return look_up_camera(buffer, time_s).pose.matrix[0, 3]


@given(st.integers(0, 999), st.floats(0, 1))
def test_interpolation_agrees_with_scipy(seed, fraction):
    rotations = Rotation.random(2, seed)
    start_quaternion, end_quaternion = rotations.as_quat()
    matrix = to_matrix(interpolate_transforms((0, 0, 0, *start_quaternion), (1, 0, 0, *end_quaternion), fraction, 1.0))
    assert matrix[:3, :3] == pytest.approx(Slerp([0, 1], rotations)(fraction).as_matrix(), abs=1e-6)
    assert matrix[0, 3] == pytest.approx(fraction)


def test_odometry_pose_is_final_but_not_persistent():
    pose, is_final, problem = make_odometry_buffer().look_up_pose("/eye", NS_PER_SECOND // 4)
    assert (pose.frame_id, pose.is_persistent, is_final, problem) == ("odom", False, True, "")
    assert pose.matrix == pytest.approx(make_transform(0.25) @ CAMERA_TO_BASE)


@pytest.mark.parametrize("time_s", [0.25, 1.95])
def test_single_map_correction_applies_before_and_after_its_stamp(time_s):
    buffer = make_odometry_buffer()
    odometry_to_map = make_transform(0, 5, 0, 1)
    buffer.add_tf_message(make_tf_message(0.5, ("map", "odom", odometry_to_map)))
    pose = look_up_camera(buffer, time_s).pose
    assert (pose.frame_id, pose.is_persistent) == ("map", True)
    assert pose.matrix == pytest.approx(odometry_to_map @ make_transform(time_s) @ CAMERA_TO_BASE)


def test_map_need_not_be_the_root_or_an_ancestor():
    buffer = make_odometry_buffer()
    message = make_tf_message(0, ("earth", "map", make_transform(3)), ("earth", "odom", make_transform(10)))
    buffer.add_tf_message(message, static=True)
    assert look_up_camera(buffer, 1).pose.frame_id == "map"
    assert get_camera_x(buffer, 1) == pytest.approx(8.2)


def test_relocalisation_is_not_interpolated():
    buffer = make_odometry_buffer(speed=0)
    buffer.add_tf_message(make_tf_message(0, ("map", "odom", make_transform(0))))
    buffer.add_tf_message(make_tf_message(1, ("map", "odom", make_transform(4))))
    buffer.add_tf_message(make_tf_message(2.1, ("odom", "base_link", make_transform(9))))
    assert [get_camera_x(buffer, time_s) for time_s in (0.9, 1.1, 2.04, 2.06)] == pytest.approx([0.2, 4.2, 4.2, 13.2])


def test_clock_reset_discards_later_samples():
    buffer = make_odometry_buffer(duration_s=5)
    add_odometry(buffer, 0.05, 1, speed=-1)
    assert get_camera_x(buffer, 0.5) == pytest.approx(-0.3)
    assert look_up_camera(buffer, 4).pose is None


def test_empty_buffer_has_neither_a_pose_nor_a_problem():
    assert look_up_camera(TransformBuffer(), 0) == PoseLookup(pose=None, is_final=False, problem="")


def test_problem_names_a_link_without_a_nearby_sample():
    assert "'odom' -> 'base_link'" in look_up_camera(make_odometry_buffer(), 3).problem


def test_problem_names_an_unknown_frame():
    assert "nothing links 'other'" in make_odometry_buffer().look_up_pose("other", NS_PER_SECOND).problem


def test_problem_names_a_disconnected_map():
    buffer = make_odometry_buffer()
    buffer.add_tf_message(make_tf_message(0, ("map", "elsewhere", make_transform(0))))
    assert look_up_camera(buffer, 1).problem == "nothing links 'odom' to 'map'"


def test_problem_names_a_loop():
    buffer = make_odometry_buffer()
    buffer.add_tf_message(make_tf_message(0, ("eye", "odom", make_transform(0))))
    assert "loop" in look_up_camera(buffer, 1).problem


@pytest.mark.parametrize("is_static", [True, False])
def test_rigid_tree_of_the_camera_gives_no_pose(is_static):
    buffer = TransformBuffer()
    for time_s in (0, 1):
        buffer.add_tf_message(make_tf_message(time_s, ("camera_link", "eye", CAMERA_TO_BASE)), is_static)
    assert look_up_camera(buffer, 1).pose is None


@pytest.mark.parametrize("message_type", ["Odometry", "PoseStamped", "PoseWithCovarianceStamped"])
def test_pose_topic_links_the_camera_to_the_map(message_type):
    buffer = TransformBuffer()
    message = make_tf_message(0, ("base_link", "eye", CAMERA_TO_BASE), ("map", "odom", make_transform(0, 1)))
    buffer.add_tf_message(message, static=True)
    for time_s in (0, 1):
        buffer.add_pose_message(make_pose_message(message_type, time_s, "odom", make_transform(time_s)))
    pose = look_up_camera(buffer, 0.5).pose
    assert pose.frame_id == "map"
    assert pose.matrix == pytest.approx(make_transform(0.5, 1) @ CAMERA_TO_BASE)


@given(
    links=st.lists(st.tuples(FRAME_IDS, FRAME_IDS, st.floats(0, 5), st.floats(), st.booleans())),
    stamp_ns=st.integers(0, 5 * NS_PER_SECOND),
)
def test_any_transforms_give_a_rigid_pose_or_a_problem(links, stamp_ns):
    buffer = make_odometry_buffer(duration_s=0.5)
    for parent_id, child_id, time_s, x, is_static in links:
        buffer.add_tf_message(make_tf_message(time_s, (parent_id, child_id, make_transform(x))), is_static)
        pose, _, problem = buffer.look_up_pose("eye", stamp_ns)
        if pose:
            assert np.linalg.det(pose.matrix) == pytest.approx(1)
        else:
            assert problem


def test_history_evicts_old_samples():
    history = TransformHistory("odom", capacity=10)
    for index in range(100):
        history.add_sample(index * NS_PER_SECOND, (index, 0, 0, 0, 0, 0, 1))
    assert history.interpolate_at(70 * NS_PER_SECOND) is None
    assert history.interpolate_at(90 * NS_PER_SECOND)[0] == 90


def test_frames_beyond_the_limit_are_ignored():
    buffer = make_odometry_buffer()
    links = [("odom", f"tag{index}", make_transform(0)) for index in range(MAX_TF_FRAME_COUNT)]
    buffer.add_tf_message(make_tf_message(0, *links))
    assert buffer.look_up_pose("tag0", 0).pose
    assert not buffer.look_up_pose(f"tag{MAX_TF_FRAME_COUNT - 1}", 0).pose
