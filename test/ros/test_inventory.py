"""Queries, corrections and the store, while the nodes run."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing

import kod_proposals.msg as msg
import kod_proposals.srv as srv
import pytest
from sensor_msgs.msg import Image
from std_msgs.msg import UInt32
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.launching.subprocesses import find_executable
from kod_proposals.nodes.base_node import LATCHED_QOS


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    return tmp_path_factory.mktemp("inventory") / "store"


@pytest.fixture(scope="module")
def node_options(store_path):
    return ["-p", f"store:={store_path}"]


@pytest.fixture(scope="module")
def module_pipeline(module_pipeline, demo_frames):
    """The nodes after they have processed the demo scene without any subscriber."""
    module_pipeline.wait_until(
        lambda: module_pipeline.get_diagnostic_count("consolidator", "open_queries") >= 14,
        module_pipeline.make_frame_publisher(demo_frames, with_depth=True),
    )
    module_pipeline.wait_until_idle()
    return module_pipeline


@pytest.fixture
def get_names(pipeline):
    """A function that returns the names on the latest `candidates` message by id, in rank order."""
    lists = pipeline.record_topic(Detection2DArray, "candidates", LATCHED_QOS)
    pipeline.wait_until(lambda: lists)
    return lambda: {int(detection.id): detection.results[0].hypothesis.class_id for detection in lists[-1].detections}


def get_detection_ids(messages):
    return {int(detection.id) for message in messages for detection in message.detections}


def get_box_marker_ids(messages, action):
    markers = [marker for message in messages for marker in message.markers]
    return {marker.id for marker in markers if marker.ns == "objects" and marker.action == action}


def encode_onnx_metadata(key, value):
    """Return bytes that set a metadata entry when appended to an ONNX file, because protocol buffers merge."""
    entry = bytes([0x0A, len(key), *key, 0x12, len(value), *value])
    return bytes([0x72, len(entry), *entry])


def test_each_query_is_answered_once_despite_failing_clients_and_a_restart(pipeline, node_options):
    counts = pipeline.record_topic(UInt32, "open_queries", LATCHED_QOS)
    query_count = pipeline.wait_until(lambda: counts)[-1].data
    slow = pipeline.call_service(srv.TakeQuery, "take_query", lease=900.0)
    expired = pipeline.call_service(srv.TakeQuery, "take_query", lease=3.0)
    released = pipeline.call_service(srv.TakeQuery, "take_query", lease=900.0)
    abstained = pipeline.call_service(srv.TakeQuery, "take_query", lease=900.0)
    assert slow.score >= expired.score >= released.score
    assert decode_image_message(slow.crop.image).size
    assert pipeline.call_service(srv.PutOff, "put_off", id=released.crop.id).success
    assert pipeline.call_service(srv.SetName, "set_name", id=abstained.crop.id, view=abstained.crop.view).success
    pipeline.stop_node("consolidator", signal.SIGKILL)
    pipeline.start_nodes("consolidator", options=node_options)
    pipeline.wait_until(lambda: "consolidator" in pipeline.statuses)

    answered_ids = []

    def answer_next_query():
        query = pipeline.call_service(srv.TakeQuery, "take_query")
        if not query.found:
            pipeline.spin_for(0.05)
            return
        answered_ids.append(query.crop.id)
        response = pipeline.call_service(srv.SetName, "set_name", id=query.crop.id, name="part", view=query.crop.view)
        assert response.success

    pipeline.wait_until(lambda: counts[-1].data == 1, answer_next_query)
    assert len(set(answered_ids)) == len(answered_ids) == query_count - 2
    assert {expired.crop.id, released.crop.id} <= set(answered_ids)
    assert pipeline.call_service(srv.SetName, "set_name", id=slow.crop.id, name="tank").success
    assert pipeline.call_service(srv.SetName, "set_name", id=slow.crop.id, name="too late", view=slow.crop.view).success
    assert pipeline.call_service(srv.GetCandidate, "get_candidate", id=slow.crop.id).name == "tank"
    pipeline.wait_until(lambda: counts[-1].data == 0)
    assert not pipeline.call_service(srv.TakeQuery, "take_query").found


def test_put_off_rejects_a_delay_that_is_not_a_number(pipeline, get_names):
    candidate_id = next(iter(get_names()))
    assert "seconds" in pipeline.call_service(srv.PutOff, "put_off", id=candidate_id, seconds=float("nan")).message


def test_merges_and_splits_update_the_list(pipeline, get_names):
    events = pipeline.record_topic(msg.Event, "events")
    target_id, source_id = list(get_names())[1:3]
    pipeline.call_service(srv.SetName, "set_name", id=target_id, name="box")
    pipeline.call_service(srv.SetName, "set_name", id=source_id, name="tin")
    assert "'tin'" in pipeline.call_service(srv.Merge, "merge", ids=[source_id], into=target_id).message

    pipeline.call_service(srv.SetName, "set_name", id=source_id, name="box")
    assert pipeline.call_service(srv.Merge, "merge", ids=[source_id], into=target_id).id == target_id
    pipeline.wait_until(lambda: source_id not in get_names())
    pipeline.wait_until(lambda: any(event.id == source_id and event.into == target_id for event in events))

    assert pipeline.call_service(srv.Split, "split", id=source_id).id == source_id
    pipeline.wait_until(lambda: source_id in get_names())

    pipeline.call_service(srv.Merge, "merge", ids=[source_id], into=target_id)
    view_key = pipeline.call_service(srv.GetCandidate, "get_candidate", id=target_id, all_views=True).views[-1].view
    split_id = pipeline.call_service(srv.Split, "split", id=target_id, views=[view_key]).id
    pipeline.wait_until(lambda: {split_id, target_id} <= get_names().keys())


def test_rejected_and_hidden_candidates_stay_off_all_topics_until_unhidden(pipeline, get_names, demo_frames):
    publish_next_frame = pipeline.make_frame_publisher(demo_frames[:4], with_depth=True)
    markers = pipeline.record_topic(MarkerArray, "markers")
    sheets = pipeline.record_topic(Image, "sheet", 1)
    lists_3d = pipeline.record_topic(Detection3DArray, "candidates_3d", LATCHED_QOS)
    visible = pipeline.record_topic(Detection2DArray, "visible")

    def get_top_ids_with_markers():
        marker_ids = get_box_marker_ids(markers, Marker.ADD)
        return [candidate_id for candidate_id in list(get_names())[:8] if candidate_id in marker_ids]

    pipeline.wait_until(lambda: len(get_top_ids_with_markers()) >= 2 and sheets, publish_next_frame)
    pipeline.wait_until_idle()
    rejected_id, hidden_id = get_top_ids_with_markers()[:2]
    removed_ids = {rejected_id, hidden_id}
    initial_sheet = sheets[-1].data
    not_an_object = srv.SetName.Request.NOT_AN_OBJECT
    assert pipeline.call_service(srv.SetName, "set_name", id=rejected_id, name=not_an_object).success
    assert pipeline.call_service(srv.Hide, "hide", ids=[hidden_id]).success
    pipeline.wait_until(lambda: removed_ids <= get_box_marker_ids(markers, Marker.DELETE))
    pipeline.wait_until(lambda: sheets[-1].data != initial_sheet)

    markers.clear()
    visible.clear()
    pipeline.wait_until(lambda: len(visible) > 15 and markers, publish_next_frame)
    assert not removed_ids & get_detection_ids([*visible, lists_3d[-1]])
    assert not removed_ids & get_box_marker_ids(markers, Marker.ADD)
    assert not removed_ids & get_names().keys()

    pipeline.wait_until_idle()
    # A hidden candidate is still re-identified, so it may have been merged and have another canonical id.
    response = pipeline.call_service(srv.GetCandidate, "get_candidate", id=hidden_id)
    assert response.hidden
    assert pipeline.call_service(srv.Hide, "hide", ids=[hidden_id], hidden=False).success
    pipeline.wait_until(lambda: response.crop.id in get_names())


def test_late_subscriber_gets_no_forgotten_crop(pipeline):
    pipeline.wait_until_idle()  # A new subscriber is detected only after the previous test's have been counted out.
    with pipeline.limit_recordings():
        crops = pipeline.record_topic(msg.Crops, "crops", LATCHED_QOS)
        forgotten_id = pipeline.wait_until(lambda: crops)[-1].crops[0].id
    # The first call to a service waits for discovery, so `crops` has no subscriber when this request arrives.
    assert pipeline.call_service(srv.Forget, "forget", ids=[forgotten_id]).success
    late_crops = pipeline.record_topic(msg.Crops, "crops", LATCHED_QOS)
    assert forgotten_id not in [crop.id for crop in pipeline.wait_until(lambda: late_crops)[0].crops]
    assert not pipeline.call_service(srv.GetCandidate, "get_candidate", id=forgotten_id).success


def test_change_by_kod_store_is_published_while_the_nodes_run(pipeline, get_names, store_path):
    candidate_id = next(iter(get_names()))
    subprocess.run([find_executable("kod"), "store", "name", store_path, str(candidate_id), "saddle"], check=True)
    pipeline.wait_until(lambda: get_names().get(candidate_id) == "saddle")


def test_consolidator_continues_after_the_store_was_locked(pipeline, get_names, store_path):
    candidate_id = next(iter(get_names()))
    with closing(sqlite3.connect(store_path, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "in use" in pipeline.call_service(srv.SetName, "set_name", id=candidate_id, name="pump").message
    assert pipeline.call_service(srv.SetName, "set_name", id=candidate_id, name="pump").success
    pipeline.wait_until(lambda: get_names().get(candidate_id) == "pump")


def test_named_objects_are_reidentified_after_a_model_change(pipeline, get_names, demo_frames, tmp_path):
    network_path = tmp_path / "other.onnx"
    metadata = encode_onnx_metadata(b"embeddings", b"other")
    metadata += encode_onnx_metadata(b"calibration", b'{"same_track": 0.69}')
    network_path.write_bytes((MODELS_DIRECTORY / "proposer.onnx").read_bytes() + metadata)
    named_ids = {candidate_id for candidate_id, name in get_names().items() if name != "unknown"}
    tracks = pipeline.record_topic(msg.Tracks, "scored_tracks")
    publish_next_frame = pipeline.make_frame_publisher(demo_frames[:4])
    initial_model_name = pipeline.wait_until(lambda: tracks, publish_next_frame)[-1].model.name

    assert pipeline.set_node_parameter("proposer", "network", str(network_path)).successful
    pipeline.wait_until(lambda: tracks[-1].model.name != initial_model_name, publish_next_frame)
    assert json.loads(tracks[-1].model.calibration)["same_track"] == 0.69
    pipeline.wait_until_idle()
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(
        lambda: len(named_ids & get_detection_ids(visible)) > len(named_ids) / 2,
        pipeline.make_frame_publisher(demo_frames),
    )


def test_method_without_embeddings_is_reported_as_incompatible_with_the_store(pipeline, demo_frames):
    assert pipeline.set_node_parameter("proposer", "method", "saliency").successful
    pipeline.wait_until(
        lambda: pipeline.has_status_text("consolidator", "use the method `learned`"),
        pipeline.make_frame_publisher(demo_frames[:4]),
    )
