"""Plays a video through the four nodes in real time, and prints their latency, CPU time and memory. It needs ROS.

live.py VIDEO OUTPUT_DIRECTORY PRESET CORE_COUNT
"""

import os
import sys
import time
from pathlib import Path

import cv2
import kod_proposals.msg as msg
import numpy as np
import rclpy

from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.io.inputs import open_input
from kod_proposals.launching.plan import NODE_NAMES, CameraConfig, plan_pipeline_nodes
from kod_proposals.launching.subprocesses import run_processes
from kod_proposals.nodes.middleware import open_rclpy_context
from kod_proposals.nodes.player import PlayerNode

NAMESPACE = "/live"
IDLE_DURATION_S = 10


class LatencyProbe(PlayerNode):
    """A player that records the time from the publication of each frame to the arrival of its scored tracks."""

    def __init__(self):
        super().__init__(NAMESPACE, [""])
        self.publication_times_s = {}
        self.latencies_s = []
        self.create_subscription(msg.Tracks, "scored_tracks", self.record_latency, 30)

    def record_latency(self, tracks):
        """Record the latency of a Tracks message."""
        self.latencies_s.append(time.monotonic() - self.publication_times_s[get_stamp_ns(tracks)])

    def publish_frame(self, frame, stamp_ns, due_s):
        """Receive messages until the monotonic time `due_s`, and then publish the frame."""
        while (remaining_s := due_s - time.monotonic()) > 0:
            rclpy.spin_once(self, timeout_sec=remaining_s)
        self.publication_times_s[stamp_ns] = time.monotonic()
        super().publish_frame(frame, stamp_ns, due_s)


def read_cpu_times_s(processes):
    """Return the user plus system time of each process in the dict `processes`."""
    tick_counts = []
    for process in processes.values():
        user_ticks, system_ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
        tick_counts.append(int(user_ticks) + int(system_ticks))
    return np.array(tick_counts) / os.sysconf("SC_CLK_TCK")


def read_peak_memory_mb(process):
    """Return the peak resident memory of a running process."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


def measure_playback(processes, video_path, output_directory):
    """Play the video to the nodes, export their result to `output_directory`, and print the costs."""
    player = LatencyProbe()
    player.wait_for_nodes(processes)
    start_cpu_times_s = read_cpu_times_s(processes)
    frame_numbers = player.play_recording(open_input(video_path))
    cpu_times_s = read_cpu_times_s(processes) - start_cpu_times_s
    export_message = player.request_export(output_directory, "live", frame_numbers)
    candidate_summary = export_message.split(". ")[1].split(":")[0]
    median_latency_ms, p95_latency_ms = 1000 * np.percentile(player.latencies_s, (50, 95))
    print("CPU and memory are of:", *NODE_NAMES)
    print(
        f"{len(player.latencies_s) / len(frame_numbers):.3f} tracked;",
        f"latency {median_latency_ms:.0f} ms, 95% under {p95_latency_ms:.0f};",
        f"{cpu_times_s.round(1).tolist()} s, {cpu_times_s.sum():.1f} in all;",
        f"{[read_peak_memory_mb(process) for process in processes.values()]} MB; {candidate_summary}",
        flush=True,
    )
    # The player stays connected during this measurement.
    start_cpu_times_s = read_cpu_times_s(processes)
    time.sleep(IDLE_DURATION_S)
    print(f"idle: {(read_cpu_times_s(processes) - start_cpu_times_s).sum() / IDLE_DURATION_S:.3f} cores")


def main():
    """Start the nodes on the first CORE_COUNT cores, and measure them from the other cores if there are any."""
    video_path, output_directory, preset, core_count = sys.argv[1:]
    cv2.setNumThreads(1)
    all_cores = sorted(os.sched_getaffinity(0))
    node_cores = all_cores[: int(core_count)]
    player_cores = all_cores[int(core_count) :] or all_cores
    nodes = plan_pipeline_nodes([CameraConfig()], NAMESPACE, preset, [f"export_folder={output_directory}"])
    with open_rclpy_context():
        os.sched_setaffinity(0, node_cores)  # The nodes inherit this affinity.
        with run_processes(nodes) as processes:
            os.sched_setaffinity(0, player_cores)
            measure_playback(processes, Path(video_path), Path(output_directory))


if __name__ == "__main__":
    main()
