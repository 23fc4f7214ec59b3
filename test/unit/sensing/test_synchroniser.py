"""`SensorSynchroniser` matches frames with their calibration, depth and pose."""

import numpy as np
import pytest
from helpers.pose_messages import NS_PER_SECOND, make_tf_message, make_transform
from helpers.sensor_messages import (
    BLACK_IMAGE,
    FRAME_INTERVAL_NS,
    MOUNTING_TF_MESSAGE,
    WIDESCREEN_CAMERA_MODEL,
    make_camera_info,
    make_depth_message,
)

from kod_proposals.geometry import CameraModel, Sensing
from kod_proposals.sensing.synchroniser import MAX_BUFFERED_DEPTH_COUNT, MIN_MISSES_TO_REPORT, SensorSynchroniser
from kod_proposals.sensing.transform_buffer import TransformBuffer


@pytest.fixture
def transform_buffer():
    return TransformBuffer()


@pytest.fixture
def synchroniser(transform_buffer):
    return SensorSynchroniser(transform_buffer)


@pytest.fixture
def misconfigured_synchroniser(synchroniser, transform_buffer):
    """A synchroniser whose calibration, depth and transform tree all fail to match its frames."""
    transform_buffer.add_tf_message(MOUNTING_TF_MESSAGE, static=True)
    synchroniser.add_camera_info(make_camera_info(WIDESCREEN_CAMERA_MODEL))
    synchroniser.add_depth_message(make_depth_message(NS_PER_SECOND, 900, "other"))
    for number in range(MIN_MISSES_TO_REPORT):
        add_frame(synchroniser, NS_PER_SECOND, number)
    return synchroniser


def add_frame(synchroniser, stamp_ns, number=0):
    return synchroniser.add_frame(number, stamp_ns, BLACK_IMAGE.shape, "eye")


def add_late_calibration_and_depth(synchroniser):
    """Add three depth images around 1 s, of which that at 900 mm is the nearest in time."""
    synchroniser.add_camera_info(make_camera_info())
    for offset_ms, depth_mm in ((-33, 800), (11, 900), (33, 1000)):
        synchroniser.add_depth_message(make_depth_message(NS_PER_SECOND + offset_ms * 10**6, depth_mm))


def assert_updated_once(synchroniser, frame):
    assert synchroniser.pop_updated_frames() == [frame]
    assert not synchroniser.pop_updated_frames()


def test_frame_without_other_inputs_has_only_its_frame_id(synchroniser):
    assert add_frame(synchroniser, NS_PER_SECOND).sensing == Sensing("eye")
    assert not synchroniser.pop_updated_frames()


def test_late_calibration_and_depth_are_reported_once(synchroniser):
    frame = add_frame(synchroniser, NS_PER_SECOND)
    add_late_calibration_and_depth(synchroniser)
    assert_updated_once(synchroniser, frame)
    assert frame.sensing.depth[0, 0] == 900
    assert frame.sensing.lens


def test_late_odometry_and_a_later_map_are_each_reported_once(synchroniser, transform_buffer):
    frame = add_frame(synchroniser, NS_PER_SECOND)
    add_late_calibration_and_depth(synchroniser)
    synchroniser.pop_updated_frames()

    transform_buffer.add_tf_message(MOUNTING_TF_MESSAGE, static=True)
    for time_s in (0.9, 1.1):
        transform_buffer.add_tf_message(make_tf_message(time_s, ("odom", "base_link", make_transform(time_s))))
    assert_updated_once(synchroniser, frame)
    assert frame.sensing.pose.frame_id == "odom"

    transform_buffer.add_tf_message(make_tf_message(1.5, ("map", "odom", make_transform(1))))
    assert_updated_once(synchroniser, frame)
    assert frame.sensing.pose.matrix[:3, 3] == pytest.approx([2, 0, 1])
    assert not synchroniser.get_problems()


def test_delayed_frame_finds_its_depth_until_that_is_evicted(synchroniser):
    for index in range(1, MAX_BUFFERED_DEPTH_COUNT + 20):
        synchroniser.add_depth_message(make_depth_message(index * FRAME_INTERVAL_NS, depth_mm=index))
    assert add_frame(synchroniser, 50 * FRAME_INTERVAL_NS).sensing.depth[0, 0] == 50
    assert add_frame(synchroniser, 5 * FRAME_INTERVAL_NS, number=1).sensing.depth is None


def test_problems_name_their_causes(misconfigured_synchroniser):
    problems = misconfigured_synchroniser.get_problems()
    assert "1280x720" in problems["camera_info"]
    assert "'other'" in problems["depth"]
    assert "'base_link'" in problems["pose"]


def test_problems_are_cleared_by_valid_inputs(misconfigured_synchroniser, transform_buffer):
    synchroniser = misconfigured_synchroniser
    synchroniser.add_camera_info(make_camera_info())
    # An empty calibration must not replace the valid one.
    synchroniser.add_camera_info(make_camera_info(CameraModel((0, 0), np.zeros((3, 3)), np.zeros(5))))
    synchroniser.add_depth_message(make_depth_message(2 * NS_PER_SECOND, 900))
    transform_buffer.add_tf_message(make_tf_message(2, ("odom", "base_link", make_transform(0))))
    assert add_frame(synchroniser, 2 * NS_PER_SECOND, number=99).sensing.lens
    assert not synchroniser.get_problems()
