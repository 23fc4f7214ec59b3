"""Topic selection in a bag, and the matching of its frames with calibration, depth and poses."""

import numpy as np
import pytest
from helpers.pose_messages import NS_PER_SECOND, make_pose_message, make_tf_message, make_transform
from helpers.recordings import read_frames
from helpers.sensor_messages import (
    BLACK_IMAGE,
    FRAME_INTERVAL_NS,
    MOUNTING_TF_MESSAGE,
    WIDESCREEN_CAMERA_MODEL,
    make_camera_info,
    make_colour_message,
    make_depth_message,
)
from rosbags.rosbag2 import StoragePlugin, Writer

from kod_proposals.codecs.image import encode_image
from kod_proposals.errors import InputError
from kod_proposals.io.bag.writer import make_header, make_message, write_messages


def write_sorted_bag(directory, messages):
    """Write tuples of topic, arrival time and message in order of arrival, and return the bag's path."""
    path = directory / "bag"
    writer = Writer(path, version=8, storage_plugin=StoragePlugin.MCAP)
    write_messages(writer, sorted(messages, key=lambda message: message[1]))
    return path


def make_image_topic(frame_indices):
    stamps_ns = [index * FRAME_INTERVAL_NS for index in frame_indices]
    return [("/image", stamp_ns, make_colour_message(stamp_ns)) for stamp_ns in stamps_ns]


@pytest.fixture(scope="module")
def two_camera_bag(tmp_path_factory):
    """A bag with 20 frames of each camera. The front one's images are recorded late."""
    messages = []
    cameras = [("front", 0, 3 * FRAME_INTERVAL_NS, 700), ("rear", FRAME_INTERVAL_NS // 2, 0, 900)]
    for name, offset_ns, delay_ns, depth_mm in cameras:
        messages.append((f"/{name}/camera_info", 0, make_camera_info(frame_id=name)))
        for stamp_ns in range(NS_PER_SECOND + offset_ns, 3 * NS_PER_SECOND, FRAME_INTERVAL_NS):
            messages += [
                (f"/{name}/image_raw", stamp_ns + delay_ns, make_colour_message(stamp_ns, name)),
                (f"/{name}/image_rect_color", stamp_ns + delay_ns, make_colour_message(stamp_ns, name)),
                (f"/{name}/infra1/image", stamp_ns, make_colour_message(stamp_ns, "infra", "mono8")),
                (f"/{name}/depth", stamp_ns, make_depth_message(stamp_ns, depth_mm, name)),
            ]
    return write_sorted_bag(tmp_path_factory.mktemp("two_cameras"), messages)


@pytest.mark.parametrize("stamp_indices", [[1, 2, 2, 2, 5, 6], [0] * 6, [11, 12, 13, 1, 2, 3]])
def test_depth_is_matched_when_stamps_repeat_are_zero_or_loop(tmp_path, stamp_indices):
    messages = [("/camera_info", 0, make_camera_info())]
    for number, stamp_index in enumerate(stamp_indices):
        stamp_ns = stamp_index * FRAME_INTERVAL_NS
        arrival_ns = number * FRAME_INTERVAL_NS
        messages.append(("/image", arrival_ns, make_colour_message(stamp_ns)))
        messages.append(("/depth", arrival_ns + FRAME_INTERVAL_NS // 9, make_depth_message(stamp_ns, 900 + number)))
    shots = read_frames(write_sorted_bag(tmp_path, messages))
    assert [shot.sensing.depth[0, 0] for shot in shots] == list(range(900, 906))


@pytest.mark.parametrize("pose_source", ["tf", "Odometry", "PoseStamped"])
def test_poses_recorded_after_their_frames_are_matched(tmp_path, caplog, pose_source):
    messages = [
        ("/camera_info", 0, make_camera_info()),
        ("/tf_static", 4 * NS_PER_SECOND, MOUNTING_TF_MESSAGE),
        *make_image_topic(range(10, 40)),
        ("/tf", 18 * FRAME_INTERVAL_NS, make_tf_message(1.5, ("map", "odom", make_transform(0, 2)))),
    ]
    for index in range(50):
        goal = make_pose_message("PoseStamped", index / 10, "map", make_transform(9))
        messages.append(("/goal_pose", index * FRAME_INTERVAL_NS, goal))
    for time_s in np.arange(0.93, 4.2, 0.2):
        if pose_source == "tf":
            message = make_tf_message(time_s, ("odom", "base_link", make_transform(time_s)))
        else:
            message = make_pose_message(pose_source, time_s, "odom", make_transform(time_s))
        messages.append((f"/{pose_source}", round((time_s + 0.3) * NS_PER_SECOND), message))
    poses = [shot.sensing.pose for shot in read_frames(write_sorted_bag(tmp_path, messages))]
    assert {pose.frame_id for pose in poses} == {"map"}
    assert np.allclose([pose.matrix[:3, 3] for pose in poses], [(index / 10, 2, 1) for index in range(10, 40)])
    assert not caplog.text


def test_disconnected_tree_gives_frames_without_poses_and_one_warning(tmp_path, caplog):
    messages = [
        ("/camera_info", 0, make_camera_info()),
        ("/tf", 0, make_tf_message(0, ("odom", "base_link", make_transform(0)))),
        *make_image_topic(range(20)),
    ]
    shots = read_frames(write_sorted_bag(tmp_path, messages))
    assert [shot.sensing.pose for shot in shots] == [None] * 20
    assert caplog.text.count("nothing links 'eye'") == 1


def test_tf_of_another_robot_and_a_confidence_map_are_ignored(tmp_path):
    messages = [
        ("/a/camera_info", 0, make_camera_info()),
        ("/a/image", NS_PER_SECOND, make_colour_message(NS_PER_SECOND)),
        ("/a/image_confidence", NS_PER_SECOND, make_depth_message(NS_PER_SECOND, 3)),
        ("/a/stereo/depth_map", NS_PER_SECOND, make_depth_message(NS_PER_SECOND, 900)),
        ("/a/tf", 1, make_tf_message(1, ("odom", "eye", make_transform(1)))),
        ("/b/tf", 2, make_tf_message(1, ("odom", "eye", make_transform(2)))),
    ]
    (shot,) = read_frames(write_sorted_bag(tmp_path, messages))
    assert shot.sensing.depth[0, 0] == 900
    assert shot.sensing.pose.matrix[0, 3] == 1


def test_warnings_count_the_frames_without_depth_or_a_matching_calibration(tmp_path, caplog):
    messages = [("/camera_info", 0, make_camera_info(WIDESCREEN_CAMERA_MODEL)), *make_image_topic(range(1, 31))]
    depth_stamps_ns = [index * FRAME_INTERVAL_NS for index in range(1, 31) if index % 3]
    messages += [("/depth", stamp_ns, make_depth_message(stamp_ns, 900)) for stamp_ns in depth_stamps_ns]
    read_frames(write_sorted_bag(tmp_path, messages))
    assert "30 of the 30 frames of /image have no camera_info (/camera_info: it is for 1280x720" in caplog.text
    assert "10 of the 30 frames of /image have no depth" in caplog.text


def test_cameras_are_interleaved_by_stamp_with_their_own_numbers_and_depth(two_camera_bag):
    expected = []
    for number in range(20):
        expected += [("/front/image_raw", number, 700), ("/rear/image_raw", number, 900)]
    shots = read_frames(two_camera_bag)
    assert [(shot.sensing.camera, shot.number, shot.sensing.depth[0, 0]) for shot in shots] == expected


def test_several_topics_can_be_requested(two_camera_bag):
    assert len(read_frames(two_camera_bag, topic=["front/image_raw", "/rear/infra1/image"])) == 40


def test_single_requested_camera_has_no_name(two_camera_bag):
    assert {shot.sensing.camera for shot in read_frames(two_camera_bag, topic="rear/image_raw")} == {""}


def test_unknown_topic_is_rejected(two_camera_bag):
    with pytest.raises(InputError, match="no images on /left"):
        read_frames(two_camera_bag, topic="/left")


def test_overlay_topic_is_not_read_as_a_second_camera(tmp_path):
    png = np.frombuffer(encode_image(BLACK_IMAGE, ".png"), np.uint8)
    overlay = make_message("sensor_msgs/CompressedImage", make_header(1, "eye"), "png", png)
    path = write_sorted_bag(tmp_path, [("/camera/image", 1, make_colour_message(1)), ("/debug/compressed", 1, overlay)])
    with pytest.raises(InputError, match=r"--topic: /camera/image, /debug/compressed$"):
        read_frames(path)
