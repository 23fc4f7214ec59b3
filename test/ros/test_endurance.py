"""Restarts, overload, two machines, and complete replays."""

import os
import signal
import subprocess
from pathlib import Path

import kod_proposals.msg as msg
import kod_proposals.srv as srv
import pytest
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.boxes import iou
from kod_proposals.io.bag.writer import write_bag
from kod_proposals.launching.plan import NODE_NAMES
from kod_proposals.launching.subprocesses import find_executable
from kod_proposals.nodes.conversions import to_image_message
from kod_proposals.results.run_reader import read_run_results


@pytest.fixture(scope="module")
def node_options(tmp_path_factory):
    return ["-p", f"store:={tmp_path_factory.mktemp('endurance') / 'store'}"]


def get_new_ids(events):
    return [event.id for event in events if event.event == msg.Event.NEW]


def get_boxes_at_frame(run, frame_number):
    """Return each candidate's box, or a one-pixel box if it is not visible on that frame."""
    return [run.tracks[candidate["id"]].get(frame_number, [0, 0, 1, 1]) for candidate in run.candidates]


def read_link_byte_count():
    """Return the bytes received and sent on the link to the second host."""
    counters = Path("/proc/self/net/dev").read_text().split("near:")[1].split()
    return int(counters[0]) + int(counters[8])


def test_candidates_keep_their_ids_when_any_node_is_killed_and_restarted(pipeline, node_options, demo_frames):
    events = pipeline.record_topic(msg.Event, "events")
    visible = pipeline.record_topic(Detection2DArray, "visible")
    publish_next_frame = pipeline.make_frame_publisher(demo_frames[:5])
    pipeline.wait_until(lambda: len(events) > 8, publish_next_frame)
    initial_ids = set(get_new_ids(events))

    def is_majority_visible():
        visible_ids = {int(detection.id) for detection in visible[-1].detections} if visible else set()
        return len(initial_ids & visible_ids) > len(initial_ids) / 2

    def restart_node(name):
        pipeline.stop_node(name, signal.SIGKILL)
        pipeline.start_nodes(name, options=node_options)
        pipeline.wait_until(lambda: pipeline.get_diagnostic_count(name, "frames") > 5, publish_next_frame)

    for name in NODE_NAMES:
        restart_node(name)
        visible.clear()
        pipeline.wait_until(is_majority_visible, publish_next_frame)
    new_ids = get_new_ids(events)
    assert len(new_ids) == len(set(new_ids))
    for candidate_id in initial_ids:
        assert pipeline.call_service(srv.GetCandidate, "get_candidate", id=candidate_id).success


def test_overload_drops_old_frames_and_processes_the_newest(pipeline, demo_frames):
    visible = pipeline.record_topic(Detection2DArray, "visible")
    pipeline.wait_until(lambda: visible, pipeline.make_frame_publisher(demo_frames[:5]))
    visible.clear()
    image = to_image_message(demo_frames[0].image, pipeline.make_next_header())
    for _ in range(200):
        image.header = pipeline.make_next_header()
        pipeline.get_publisher(Image, "image").publish(image)
    pipeline.wait_until(lambda: visible and get_stamp_ns(visible[-1]) == pipeline.stamp_ns)
    assert len(visible) < 150


def test_sigint_ends_every_node_cleanly(pipeline):
    """This stops the module's nodes, so it must be the last test that uses `pipeline`."""
    assert [pipeline.stop_node(name) for name in NODE_NAMES] == [0] * 4


def test_replay_of_a_bag_agrees_with_kod_run(demo_frames, tmp_path):
    write_bag(tmp_path / "bag", [shot._replace(stamp=2 * shot.stamp) for shot in demo_frames])
    subprocess.run([find_executable("replay"), tmp_path / "bag", "-o", tmp_path / "live"], check=True, timeout=300)
    subprocess.run([find_executable("kod"), "run", tmp_path / "bag", "-o", tmp_path / "offline"], check=True)
    live_run = read_run_results(tmp_path / "live")
    offline_run = read_run_results(tmp_path / "offline")

    overlaps = iou(get_boxes_at_frame(offline_run, 20)[:10], get_boxes_at_frame(live_run, 20))
    assert (overlaps.max(1) > 0.5).mean() >= 0.7
    for candidate in live_run.candidates:
        assert candidate["frame"] in live_run.tracks[candidate["id"]]
        assert (tmp_path / "live" / candidate["crop"]).is_file()
    located_count = sum(candidate["position"] is not None for candidate in live_run.candidates)
    assert located_count > 0.8 * len(live_run.candidates)
    assert live_run.events


def test_nodes_run_on_two_machines_without_shared_memory(second_host_prefix, harness, demo_frames, tmp_path):
    environment = os.environ | {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}
    harness.start_nodes("proposer", "tracker", env=environment)
    options = ["-p", f"export_folder:={tmp_path}"]
    harness.start_nodes("scorer", "consolidator", options=options, prefix=second_host_prefix, env=environment)
    shots = [*demo_frames, *demo_frames[::-1]] * 2
    write_bag(
        tmp_path / "bag", [shot._replace(stamp=index * 33_333_333, sensing=None) for index, shot in enumerate(shots)]
    )
    command = [find_executable("replay"), tmp_path / "bag", "--attach", "-o", tmp_path / "out"]
    command += ["--ros-args", "-r", f"__ns:={harness.get_namespace()}"]
    subprocess.run(command, env=environment, check=True, timeout=120)
    print(f"{read_link_byte_count() / 4e6:.1f} MB between the machines per second of video")
    run = read_run_results(tmp_path / "out")
    assert len(run.candidates) > 15
    assert run.events
    assert all((tmp_path / "out" / candidate["crop"]).is_file() for candidate in run.candidates)
