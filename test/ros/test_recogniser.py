"""The recogniser node, against a server on loopback."""

import itertools
import signal
import subprocess

import kod_proposals.msg as msg
import kod_proposals.srv as srv
import numpy as np
from helpers.portrait_scene import make_portrait_scene
from helpers.recogniser_server import MUG_REPLY, make_error_reply, serve_recogniser
from vision_msgs.msg import Detection2DArray

from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.nodes.base_node import LATCHED_QOS
from kod_proposals.observation.views import REDACTION_GREY_LEVEL

INTERRUPTED_REQUEST_INDEX = 4


def compute_unredacted_fraction(crop, face_box):
    """Return the fraction of `face_box` that is inside the crop and not redacted."""
    x, y, width, height = np.rint(face_box - (*crop.crop_box[:2], 0, 0)).astype(int)
    face_pixels = decode_image_message(crop.image)[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    is_unredacted = np.abs(face_pixels - float(REDACTION_GREY_LEVEL)).max(2, initial=0) > 12
    return np.count_nonzero(is_unredacted) / (width * height)


def count_mugs(message):
    return sum(detection.results[0].hypothesis.class_id == "mug" for detection in message.detections)


def test_recogniser_does_not_start_without_a_url(harness):
    harness.start_nodes("recogniser", stderr=subprocess.PIPE, text=True)
    _, stderr = harness.processes["recogniser"].communicate(timeout=60)
    assert "name a recogniser by its url" in stderr
    assert harness.processes["recogniser"].returncode == 1


def test_no_topic_or_service_exposes_a_face(pipeline):
    frames, _, face_box = make_portrait_scene()
    shot, _ = frames[0]
    events = pipeline.record_topic(msg.Event, "events")
    crop_lists = pipeline.record_topic(msg.Crops, "crops", LATCHED_QOS)
    pipeline.wait_until(
        lambda: sum(event.event == msg.Event.NEW for event in events) >= 3, pipeline.make_frame_publisher([shot])
    )
    pipeline.wait_until_idle()

    crops = []
    for listed_crop in crop_lists[-1].crops:
        response = pipeline.call_service(srv.GetCandidate, "get_candidate", id=listed_crop.id, all_views=True)
        crops += [response.crop, *response.views]
    crops.append(pipeline.call_service(srv.TakeQuery, "take_query", lease=0.0).crop)
    crops += [event.crop for event in events]
    crops += [crop for message in crop_lists for crop in message.crops]
    assert len(crops) > 10
    assert max(compute_unredacted_fraction(crop, face_box) for crop in crops if crop.image.data) < 0.05


def test_late_recogniser_answers_every_query_once_despite_errors_and_a_restart(pipeline, demo_frames):
    pipeline.wait_until(
        lambda: pipeline.get_diagnostic_count("consolidator", "open_queries") > 10,
        pipeline.make_frame_publisher(demo_frames),
    )
    pipeline.wait_until_idle()
    query_count = pipeline.get_diagnostic_count("consolidator", "open_queries")
    request_indices = itertools.count()
    answered_jpegs = []

    def make_reply(request):
        request_index = next(request_indices)
        if request_index == INTERRUPTED_REQUEST_INDEX:
            # Suspend the recogniser, so that it is killed while it holds this query's lease.
            pipeline.processes["recogniser"].send_signal(signal.SIGSTOP)
            return make_error_reply(503)
        if request_index % 3 == 0:
            return make_error_reply(503)
        answered_jpegs.append(request.jpeg)
        return MUG_REPLY

    with serve_recogniser(make_reply) as (url, requests):
        options = ["-p", f"url:={url}/recognise", "-p", "pause:=0.01", "-p", "timeout:=2", "-p", "twins:=false"]
        pipeline.start_nodes("recogniser", options=options)
        pipeline.wait_until(lambda: len(requests) > INTERRUPTED_REQUEST_INDEX)
        pipeline.stop_node("recogniser", signal.SIGKILL)
        pipeline.start_nodes("recogniser", options=options)
        pipeline.wait_until(lambda: pipeline.get_diagnostic_value("consolidator", "open_queries") == "0")
        assert not pipeline.set_node_parameter("recogniser", "url", f"{url}/elsewhere").successful
        assert pipeline.stop_node("recogniser") == 0
    assert len(set(answered_jpegs)) == len(answered_jpegs) == query_count
    lists = pipeline.record_topic(Detection2DArray, "candidates", LATCHED_QOS)
    pipeline.wait_until(lambda: lists and count_mugs(lists[-1]) == query_count)
