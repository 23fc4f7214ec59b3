"""The topics and services of the four nodes, on the demo scene."""

import signal
import subprocess

import kod_proposals.msg as msg
import kod_proposals.srv as srv
import numpy as np
import pytest
import yaml
from harness import CAMERA_FRAME_ID
from rcl_interfaces.srv import DescribeParameters
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.boxes import iou
from kod_proposals.core.paths import PRESETS_DIRECTORY
from kod_proposals.io.recording import Shot
from kod_proposals.launching.subprocesses import find_executable
from kod_proposals.nodes.base_node import LATCHED_QOS
from kod_proposals.nodes.conversions import read_detections, to_detection_2d, to_header
from kod_proposals.results.run_reader import read_run_results

UNIFORM_FRAME = Shot(np.full((480, 640, 3), 128, np.uint8), 0)
SEED_BOX = [200.0, 150.0, 80.0, 60.0]


@pytest.fixture(scope="module")
def events(module_pipeline, demo_frames):
    """The module's events, once there are at least eight."""
    messages = module_pipeline.record_topic(msg.Event, "events")
    module_pipeline.wait_until(lambda: len(messages) >= 8, module_pipeline.make_frame_publisher(demo_frames))
    return messages


def wait_for_candidates(pipeline, predicate=lambda detection: True):
    """Return the detections of `candidates`, once one of them satisfies `predicate`."""
    lists = pipeline.record_topic(Detection2DArray, "candidates", LATCHED_QOS)
    pipeline.wait_until(lambda: lists and any(map(predicate, lists[-1].detections)))
    return lists[-1].detections


def make_seed_message(header):
    return Detection2DArray(header=header, detections=[to_detection_2d(header, 1, SEED_BOX, 0.9, None)])


def publish_frame_then_depth(pipeline, shot, depth, depth_frame_id=CAMERA_FRAME_ID, delay_s=0):
    header = pipeline.publish_frame(shot, with_camera_info=True)
    pipeline.spin_for(delay_s)
    header.frame_id = depth_frame_id
    pipeline.publish_depth(depth, header)


def test_event_crop_is_from_the_frame_that_its_header_names(pipeline, events):
    for crop in (event.crop for event in events if event.event == msg.Event.NEW):
        x, y, width, height = crop.crop_box
        pixels = decode_image_message(crop.image).astype(float)
        error_by_stamp = {
            stamp_ns: np.abs(pixels - image[y : y + height, x : x + width]).mean()
            for stamp_ns, image in pipeline.sent_images.items()
        }
        assert error_by_stamp[get_stamp_ns(crop.image)] == min(error_by_stamp.values())
        assert crop.image.header.frame_id == CAMERA_FRAME_ID
        assert len(crop.position) == 0
        assert decode_image_message(crop.mask).shape == pixels.shape


def test_late_subscribers_get_the_ranked_list_and_its_crops(pipeline, events):
    crops = pipeline.record_topic(msg.Crops, "crops", LATCHED_QOS)
    lists = pipeline.record_topic(Detection2DArray, "candidates", LATCHED_QOS)

    def have_equal_ids():
        return [str(crop.id) for crop in crops[-1].crops] == [detection.id for detection in lists[-1].detections]

    pipeline.wait_until(lambda: crops and lists and have_equal_ids() and len(crops[-1].crops) >= 8)
    scores = [detection.results[0].hypothesis.score for detection in lists[-1].detections]
    assert scores == sorted(scores, reverse=True)
    assert all(get_stamp_ns(detection) in pipeline.sent_images for detection in lists[-1].detections)


def test_visible_has_the_image_header_and_the_listed_ids(pipeline, events, demo_frames):
    listed_ids = {detection.id for detection in wait_for_candidates(pipeline)}
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(lambda: visible, pipeline.make_frame_publisher(demo_frames))
    assert get_stamp_ns(visible[0]) in pipeline.sent_images
    assert visible[0].header.frame_id == CAMERA_FRAME_ID
    assert len(listed_ids & {detection.id for detection in visible[0].detections}) > 5


def test_visible_is_empty_for_an_empty_scene(pipeline, events):
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(lambda: visible and not visible[-1].detections, pipeline.make_frame_publisher([UNIFORM_FRAME]))


def test_every_display_of_the_rviz_configuration_receives_messages(pipeline, events, demo_frames):
    displays = yaml.safe_load((PRESETS_DIRECTORY / "kod.rviz").read_text())["Visualization Manager"]["Displays"]
    message_types = {"rviz_default_plugins/Image": Image, "rviz_default_plugins/MarkerArray": MarkerArray}
    recorded = {}
    for display in displays:
        topic = display["Topic"]["Value"]
        recorded[topic] = pipeline.record_topic(message_types[display["Class"]], topic, 1)
    pipeline.wait_until(
        lambda: all(recorded.values()) and len(recorded["markers"][-1].markers) >= 2,
        pipeline.make_frame_publisher(demo_frames, with_camera_info=True),
    )
    assert all(decode_image_message(recorded[topic][-1]).std() > 10 for topic in ("overlay", "saliency", "sheet"))
    ray, label = recorded["markers"][-1].markers[:2]
    assert ray.type == Marker.LINE_LIST
    assert ray.header.frame_id == CAMERA_FRAME_ID
    assert ray.points[1].z == pytest.approx(1, abs=0.05)
    assert label.text.split()[0] == str(ray.id)
    assert 0 < label.scale.x < label.scale.z


def test_name_is_stored_fetched_listed_and_exported(pipeline, events, tmp_path):
    named_id = pipeline.call_service(srv.SetName, "set_name", id=events[0].id, name="mug", confidence=0.75).id
    response = pipeline.call_service(srv.GetCandidate, "get_candidate", id=events[0].id)
    assert (response.name, response.confidence, response.crop.id) == ("mug", 0.75, named_id)
    assert decode_image_message(response.crop.image).size
    wait_for_candidates(
        pipeline, lambda detection: detection.id == str(named_id) and detection.results[0].hypothesis.class_id == "mug"
    )
    assert pipeline.call_service(srv.Export, "export", folder=str(tmp_path)).success
    exported_names = {candidate["id"]: candidate["name"] for candidate in read_run_results(tmp_path).candidates}
    assert exported_names[named_id] == "mug"


def test_get_candidate_rejects_an_unknown_id(pipeline):
    assert "no object" in pipeline.call_service(srv.GetCandidate, "get_candidate", id=10**9).message


def test_set_name_rejects_an_empty_name(pipeline, events):
    assert not pipeline.call_service(srv.SetName, "set_name", id=events[0].id, name="").success


def test_export_rejects_a_directory_under_a_file(pipeline, tmp_path):
    (tmp_path / "file").touch()
    assert not pipeline.call_service(srv.Export, "export", folder=str(tmp_path / "file/run")).success


def test_export_rejects_paths_outside_export_folder(pipeline, tmp_path):
    export_root = tmp_path.parent
    outside_directory = export_root.with_name(export_root.name + "-outside")
    (tmp_path / "link").symlink_to(outside_directory)
    for path in (outside_directory, f"../{outside_directory.name}", tmp_path / "link/run", "~/kod-test-export"):
        assert "export_folder" in pipeline.call_service(srv.Export, "export", folder=str(path)).message
    assert not outside_directory.exists()


def test_export_resolves_a_relative_path_against_export_folder(pipeline, events, tmp_path):
    assert pipeline.call_service(srv.Export, "export", folder=f"{tmp_path.name}/relative").success
    assert (tmp_path / "relative/candidates.json").is_file()


def test_parameter_has_a_description_and_a_range(pipeline):
    response = pipeline.call_service(DescribeParameters, "tracker/describe_parameters", names=["max_tracks"])
    (descriptor,) = response.descriptors
    assert descriptor.description
    assert descriptor.integer_range[0].from_value == 1


@pytest.mark.parametrize(
    ("name", "value", "expected_reason"),
    [
        ("max_tracks", 0, "max_tracks"),
        ("max_tracks", "many", "tracker.max_tracks must be"),
        ("ignore_mask", "nowhere.png", "nowhere.png"),
    ],
)
def test_invalid_parameter_change_is_rejected(pipeline, name, value, expected_reason):
    assert expected_reason in pipeline.set_node_parameter("tracker", name, value).reason


def test_read_only_parameter_cannot_be_changed(pipeline):
    assert not pipeline.set_node_parameter("consolidator", "max_candidates", 50).successful


def test_parameter_change_takes_effect(pipeline, demo_frames):
    proposals = pipeline.record_topic(msg.Proposals, "proposals")
    assert pipeline.set_node_parameter("proposer", "count", 3).successful
    assert pipeline.set_node_parameter("tracker", "correction", 1).successful
    pipeline.wait_until(
        lambda: proposals and len(proposals[-1].scores) == 3, pipeline.make_frame_publisher(demo_frames)
    )
    assert pipeline.set_node_parameter("proposer", "count", 100).successful
    assert pipeline.set_node_parameter("tracker", "correction", 0.3).successful


def test_detection_box_survives_a_round_trip():
    assert read_detections(make_seed_message(to_header(0, ""))).boxes.tolist() == [SEED_BOX]


def test_external_detections_seed_tracks(pipeline):
    tracks = pipeline.record_topic(msg.Tracks, "tracks")
    publisher = pipeline.get_publisher(Detection2DArray, "seeds")

    def publish_frame_and_seed():
        publisher.publish(make_seed_message(pipeline.publish_frame(UNIFORM_FRAME)))

    pipeline.wait_until(lambda: tracks and iou(SEED_BOX, tracks[-1].boxes).max(initial=0) > 0.9, publish_frame_and_seed)


def test_invalid_depth_is_reported_and_does_not_block_tracking(pipeline, demo_frames):
    shot = demo_frames[0]
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(
        lambda: pipeline.has_status_text("consolidator", "depth: it is in the frame 'other_camera'"),
        lambda: publish_frame_then_depth(pipeline, shot, shot.sensing.depth, "other_camera"),
    )
    pipeline.wait_until(
        lambda: pipeline.has_status_text("consolidator", "do not fit"),
        lambda: publish_frame_then_depth(pipeline, shot, shot.sensing.depth[:100]),
    )
    assert visible[-1].detections


def test_late_depth_gives_positions_after_a_reset(pipeline, events, demo_frames):
    shot = demo_frames[0]
    assert pipeline.call_service(Trigger, "reset").success
    lists_3d = pipeline.record_topic(Detection3DArray, "candidates_3d", LATCHED_QOS)
    pipeline.wait_until(
        lambda: lists_3d and len(lists_3d[-1].detections) > 5,
        lambda: publish_frame_then_depth(pipeline, shot, shot.sensing.depth, delay_s=0.1),
    )
    for detection in lists_3d[-1].detections:
        assert 2 < detection.bbox.center.position.z < 5.5
        assert detection.bbox.size.x > 0
        assert int(detection.id) > max(event.id for event in events[:8])


def test_timely_depth_gives_box_markers_and_clears_the_warning(pipeline, demo_frames):
    markers = pipeline.record_topic(MarkerArray, "markers")
    publish_next_frame = pipeline.make_frame_publisher(demo_frames[:1], with_depth=True)
    pipeline.wait_until(
        lambda: any(marker.type == Marker.CUBE for message in markers for marker in message.markers), publish_next_frame
    )
    pipeline.wait_until(lambda: pipeline.has_status_text("consolidator", "ready"), publish_next_frame)


def test_repeatedly_stalled_consolidator_still_gives_positions(pipeline, demo_frames):
    publish_next_frame = pipeline.make_frame_publisher(demo_frames, with_depth=True)
    crops = pipeline.record_topic(msg.Crops, "crops", LATCHED_QOS)
    pipeline.wait_until(pipeline.get_publisher(Image, "depth").get_subscription_count, publish_next_frame)
    pipeline.call_service(Trigger, "reset")
    consolidator = pipeline.processes["consolidator"]
    for _ in range(6):
        consolidator.send_signal(signal.SIGSTOP)
        for _ in range(9):
            publish_next_frame()
        consolidator.send_signal(signal.SIGCONT)
        publish_next_frame()
    pipeline.wait_until_idle()
    assert len(crops[-1].crops) > 5
    assert all(len(crop.position) for crop in crops[-1].crops)


def test_colcon_install_provides_kod():
    assert "propose" in subprocess.check_output([find_executable("kod").parents[2] / "bin/kod", "--help"], text=True)
