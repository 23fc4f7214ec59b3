"""The nodes accept what real cameras send, and skip invalid messages."""

import array
import itertools
import signal
import subprocess

import av
import cv2
import kod_proposals.msg as msg
import numpy as np
import pytest
from harness import CAMERA_FRAME_ID
from helpers.image_encodings import ENCODING_NAMES, make_image_fields
from rclpy.qos import qos_profile_sensor_data
from rosbags.image import image_to_cvimage
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from vision_msgs.msg import Detection2D, Detection2DArray

from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.io.bag.writer import make_header, make_message
from kod_proposals.launching.plan import NODE_NAMES
from kod_proposals.nodes.base_node import LATCHED_QOS
from kod_proposals.nodes.conversions import CV_BRIDGE, to_header, to_image_message


def make_image_message(pixels, encoding, header, **layout):
    fields = make_image_fields(pixels, encoding, **layout)
    fields["data"] = array.array("B", fields["data"].tobytes())
    return Image(header=header, **fields)


def make_corrupted_copy(message, rng):
    """Return a copy of `message` in which one array field is truncated, or has extreme values."""
    fields = {name: getattr(message, name) for name in message.get_fields_and_field_types()}
    corrupted_message = type(message)(**fields)
    name = rng.choice([name for name, value in fields.items() if isinstance(value, array.array)])
    values = np.array(fields[name])
    if rng.random() < 0.3:
        values = values[: rng.integers(len(values) + 1)]
    else:
        extreme_value = rng.choice([0, -1, 1e-30, 2e4, 1e30, np.nan] if values.dtype.kind == "f" else [0, 1])
        values[rng.random(len(values)) < 0.5] = extreme_value
    setattr(corrupted_message, name, array.array(fields[name].typecode, values.tobytes()))
    return corrupted_message


@pytest.mark.parametrize("encoding", [name for name in ENCODING_NAMES if not name.startswith(("nv", "yuv422_"))])
def test_decoder_agrees_with_cv_bridge_and_rosbags_image(demo_frames, encoding):
    pixels = demo_frames[0].image
    message = make_image_message(pixels, encoding, to_header(0, ""))
    bag_message = make_message("sensor_msgs/Image", make_header(0, ""), **make_image_fields(pixels, encoding))
    decoded = decode_image_message(message)
    expected = image_to_cvimage(bag_message, "bgr8")
    tolerance = 2 if "16" in encoding else 1
    assert np.abs(decoded - expected.astype(int)).max() <= tolerance
    if encoding in ("bgr8", "mono8"):
        assert (np.atleast_3d(CV_BRIDGE.imgmsg_to_cv2(message)) == decoded).all()


def test_every_encoding_is_tracked(pipeline, demo_frames):
    tracks = pipeline.record_topic(msg.Tracks, "scored_tracks")
    publisher = pipeline.get_publisher(Image, "image")
    pipeline.wait_until(lambda: tracks and len(tracks[-1].ids), pipeline.make_frame_publisher(demo_frames))
    for encoding in ENCODING_NAMES:
        header = pipeline.make_next_header()
        publisher.publish(make_image_message(demo_frames[0].image, encoding, header, padding=6, big_endian=True))
        pipeline.wait_until(lambda: get_stamp_ns(tracks[-1]) == pipeline.stamp_ns)


def test_image_with_inconsistent_width_is_skipped(pipeline, demo_frames):
    message = make_image_message(demo_frames[0].image, "bgr8", pipeline.make_next_header())
    message.width += 1
    pipeline.get_publisher(Image, "image").publish(message)
    pipeline.wait_until(lambda: pipeline.get_diagnostic_count("tracker", "skipped") == 1)


def test_candidates_survive_irregular_stamps_and_resolution_changes(pipeline, demo_frames):
    events = pipeline.record_topic(msg.Event, "events")
    lists = pipeline.record_topic(Detection2DArray, "candidates", LATCHED_QOS)
    pipeline.wait_until(lambda: events and lists and lists[-1].detections, pipeline.make_frame_publisher(demo_frames))
    initial_ids = {detection.id for detection in lists[-1].detections[:5]}
    initial_frame_count = pipeline.get_diagnostic_count("consolidator", "frames")

    shot = demo_frames[0]
    for stamp_ns in (0, 0, 0, 5 * 10**9, 5 * 10**9, 5 * 10**9 - 1000, 10**9, 1_700_000_000 * 10**9):
        pipeline.publish_frame(shot, to_header(stamp_ns, CAMERA_FRAME_ID))
    for size in [(320, 240)] * 4 + [(1280, 720)] * 4:
        pipeline.publish_frame(shot._replace(image=cv2.resize(shot.image, size)))
    pipeline.wait_until(lambda: get_stamp_ns(lists[-1]) == pipeline.stamp_ns)
    pipeline.wait_until(lambda: pipeline.get_diagnostic_count("consolidator", "frames") > initial_frame_count)

    merged_ids = {str(event.id) for event in events if event.event == msg.Event.MERGED}
    assert initial_ids <= {detection.id for detection in lists[-1].detections} | merged_ids


def test_malformed_messages_on_any_topic_are_skipped(pipeline, demo_frames):
    recorded_types = {
        "proposals": msg.Proposals,
        "tracks": msg.Tracks,
        "scored_tracks": msg.Tracks,
        "key_frames": msg.KeyFrame,
    }
    invalid_messages = {
        "seeds": Detection2DArray(detections=[Detection2D()]),
        "camera_info": CameraInfo(),
        "depth": Image(),
        "verdicts": msg.Verdicts(ended=[-1, 2**63 - 1]),
        "key_frames": msg.KeyFrame(),
    }
    published_types = recorded_types | {topic: type(message) for topic, message in invalid_messages.items()}
    recorded = {topic: pipeline.record_topic(message_type, topic, 1) for topic, message_type in recorded_types.items()}
    publishers = {topic: pipeline.get_publisher(message_type, topic) for topic, message_type in published_types.items()}
    publish_next_frame = pipeline.make_frame_publisher(demo_frames)
    pipeline.wait_until(
        lambda: all(recorded.values()) and all(publisher.get_subscription_count() for publisher in publishers.values()),
        publish_next_frame,
    )
    valid_messages = {topic: messages[-1] for topic, messages in recorded.items()}
    key_frame = valid_messages["key_frames"]
    rng = np.random.default_rng(0)

    def publish_malformed_messages():
        publishers["key_frames"].publish(key_frame)
        publish_next_frame()  # The proposer queues one key frame, so separate the valid from the invalid one.
        for topic, message in invalid_messages.items():
            publishers[topic].publish(message)
        for topic in ("proposals", "tracks", "scored_tracks"):
            message = make_corrupted_copy(valid_messages[topic], rng)
            message.frame = recorded["tracks"][-1].frame if topic == "proposals" else key_frame.frame
            publishers[topic].publish(message)
        pipeline.spin_for(0.03)

    for _ in range(60):
        publish_malformed_messages()
    pipeline.wait_until(
        lambda: all(pipeline.get_diagnostic_count(name, "skipped") > 5 for name in NODE_NAMES),
        publish_malformed_messages,
    )
    for topic in publishers:
        pipeline.close_publisher(topic)
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(lambda: len(visible) > 20 and visible[-1].detections, publish_next_frame)


def test_missing_camera_is_reported_with_alternative_topics(pipeline):
    pipeline.close_publisher("image")
    pipeline.get_publisher(Image, "elsewhere/image_raw")
    pipeline.wait_until(lambda: pipeline.has_status_text("tracker", "no publisher on", "elsewhere/image_raw"))


def test_late_compressed_best_effort_camera_is_tracked(pipeline, demo_frames):
    pipeline.close_publisher("image")
    publisher = pipeline.get_publisher(CompressedImage, "image", qos_profile_sensor_data)
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(lambda: pipeline.has_status_text("tracker", "has a publisher, but nothing arrives"))
    message = CV_BRIDGE.cv2_to_compressed_imgmsg(demo_frames[0].image, "jpg")

    def publish_image():
        message.header = pipeline.make_next_header()
        publisher.publish(message)
        pipeline.spin_for(0.05)

    pipeline.wait_until(lambda: len(visible) > 10 and visible[-1].detections, publish_image)
    assert float(pipeline.get_diagnostic_value("tracker", "rate_hz")) > 0


def test_h264_key_frames_match_their_stamps_after_a_stall(pipeline, demo_frames):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width = 640
    encoder.height = 480
    encoder.pix_fmt = "yuv420p"
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10000"}
    publisher = pipeline.get_publisher(CompressedImage, "image")
    key_frames = pipeline.record_topic(msg.KeyFrame, "key_frames")
    shot_cycle = itertools.cycle([*demo_frames, *demo_frames[::-1]])

    def publish_packet():
        header = pipeline.make_next_header()
        image = next(shot_cycle).image
        pipeline.sent_images[pipeline.stamp_ns] = image
        for packet in encoder.encode(av.VideoFrame.from_ndarray(image, "bgr24")):
            publisher.publish(CompressedImage(header=header, format="h264", data=array.array("B", bytes(packet))))
        pipeline.spin_for(0.03)

    pipeline.wait_until(publisher.get_subscription_count)
    pipeline.wait_until(lambda: key_frames, publish_packet)
    pipeline.processes["tracker"].send_signal(signal.SIGSTOP)
    for _ in range(8):
        publish_packet()
    pipeline.processes["tracker"].send_signal(signal.SIGCONT)
    key_frames.clear()
    pipeline.wait_until(lambda: len(key_frames) > 2, publish_packet)
    for key_frame in key_frames:
        expected = pipeline.sent_images[get_stamp_ns(key_frame.image)].astype(int)
        assert np.abs(decode_image_message(key_frame.image) - expected).mean() < 6


def test_escape_codes_in_a_message_do_not_reach_the_log(harness):
    publisher = harness.get_publisher(Image, "image")
    harness.start_nodes("proposer", options=["-p", "alone:=true"], stderr=subprocess.PIPE, text=True)
    stderr = harness.processes["proposer"].stderr

    def publish_image():
        publisher.publish(Image(encoding="\x1b]0;title\x07"))
        harness.spin_for(0.1)

    harness.wait_until(lambda: harness.get_diagnostic_count("proposer", "skipped"), publish_image)
    harness.stop_node("proposer")
    log = stderr.read()
    assert "title" in log
    assert "\x1b]" not in log


def test_standalone_proposer_publishes_proposals_and_reports_dropped_frames(harness, demo_frames):
    publisher = harness.get_publisher(Image, "image")
    proposals = harness.record_topic(msg.Proposals, "proposals")
    harness.start_nodes("proposer", options=["-p", "alone:=true"])
    rng = np.random.default_rng(0)

    def publish_image_with_gaps():
        harness.stamp_ns += 50_000_000 * int(rng.choice([0, 3]))
        publisher.publish(to_image_message(demo_frames[0].image, harness.make_next_header()))
        harness.spin_for(0.06)

    harness.wait_until(
        lambda: proposals and harness.has_status_text("proposer", "fastdds.xml"), publish_image_with_gaps
    )
    assert len(proposals[0].scores) == 100
    assert proposals[0].header.frame_id == CAMERA_FRAME_ID


def test_node_reports_a_missing_peer_and_then_incompatible_qos(harness):
    harness.start_nodes("scorer")
    harness.wait_until(lambda: harness.has_status_text("scorer", "waiting for the tracker node"))
    harness.get_publisher(msg.Tracks, "tracks", qos_profile_sensor_data)
    harness.wait_until(lambda: harness.has_status_text("scorer", "incompatible QoS"))


def test_invalid_parameter_is_rejected_by_name(harness):
    harness.start_nodes("scorer", options=["-p", "patience:=-1"], stderr=subprocess.PIPE, text=True)
    _, stderr = harness.processes["scorer"].communicate(timeout=30)
    assert stderr == "kod: scorer.patience must be a number from 0 to 1000, not -1.0\n"
    assert harness.processes["scorer"].returncode == 1
