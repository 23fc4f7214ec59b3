"""Shared by the benchmarks: the data set, a scratch directory, the cost of a command, and the peer implementations."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.datasets.labels import read_key_frame_labels
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.geometry import CameraFrameLocation
from kod_proposals.io.inputs import open_input
from kod_proposals.io.video_writer import VideoWriter
from kod_proposals.masks import DEFAULT_MASK, to_region
from kod_proposals.observation.views import View, crop_image
from kod_proposals.results.run_reader import read_run_results
from kod_proposals.tracking.tracks import APPEARANCE_DIM

ROOM_NAMES = ("redkitchen", "uw-kitchen", "uw-meeting", "tum-rpy", "hololens", "lab")
DEFAULT_ROOM_NAME = "redkitchen"
VIDEO_RATE_HZ = 30
# Runs a command, and prints its peak memory in MB and its CPU time in seconds.
# A child's peak memory starts from its parent's, so this small process is the parent.
RESOURCE_USAGE_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)"""


class CommandResult(NamedTuple):
    """The cost and the output of a command. Results sort by wall time."""

    wall_time_s: float
    peak_memory_mb: float
    cpu_time_s: float
    stdout: str

    @property
    def candidate_summary(self) -> str:
        """The candidate count that `kod run` prints before the colon."""
        return self.stdout.partition(":")[0]


def run_kod(*arguments, **subprocess_options) -> CommandResult:
    """Run `kod` in a subprocess, and measure it."""
    kod_command = [sys.executable, "-m", "kod_proposals", *map(str, arguments)]
    command = [sys.executable, "-S", "-c", RESOURCE_USAGE_SCRIPT, *kod_command]
    start_s = time.perf_counter()
    *output_lines, usage_line = subprocess.check_output(command, text=True, **subprocess_options).splitlines()
    wall_time_s = time.perf_counter() - start_s
    peak_memory_mb, cpu_time_s = map(float, usage_line.split())
    return CommandResult(wall_time_s, peak_memory_mb, cpu_time_s, "\n".join(output_lines))


def measure_mean_time_s(function, items):
    """Return the mean wall time of `function` on `items`, after one warm-up call."""
    function(items[0])
    start_s = time.perf_counter()
    for item in items:
        function(item)
    return (time.perf_counter() - start_s) / len(items)


def compute_mask_iou(mask, box, true_pixel_mask):
    """Return the IoU of `mask`, stretched over `box`, with the (H, W) bool `true_pixel_mask`."""
    height, width = true_pixel_mask.shape
    pixel_mask = to_region(mask, box, (0, 0, width, height)) > 0
    return np.count_nonzero(pixel_mask & true_pixel_mask) / np.count_nonzero(pixel_mask | true_pixel_mask)


def make_view(image, box, crop_box) -> View:
    """Return a view of `box` in `image` that skips the person check, with placeholders for its metadata."""
    return View(
        frame=0,
        stamp=0,
        camera="",
        box=box,
        crop_box=crop_box,
        frame_side_px=640,
        mask=DEFAULT_MASK,
        quality=1.0,
        camera_location=CameraFrameLocation(),
        appearance=np.zeros(APPEARANCE_DIM),
        is_redacted=True,
        image=crop_image(image, crop_box),
    )


def print_row(name, *cells):
    """Print one table row, with three decimals for floats."""
    print(f"{name:44}", *(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells), sep="  ", flush=True)


@dataclass
class BenchmarkContext:
    """The paths that a benchmark reads and writes."""

    data_directory: Path
    peer_python: Path
    scratch_directory: Path
    release_checkout: Path | None = None
    detector_paths: tuple[Path, ...] = ()

    @property
    def output_directory(self) -> Path:
        """The default output directory for `kod run`."""
        return self.scratch_directory / "out"

    def get_video_path(self, room=DEFAULT_ROOM_NAME) -> Path:
        """Return the path of a room's video. Its labels and sensor data are in the same directory."""
        return self.data_directory / "sequences" / room / "video.mp4"

    def read_frames(self, room=DEFAULT_ROOM_NAME):
        """Return an iterator over the input frames of a room's video."""
        return open_input(self.get_video_path(room)).shots

    def read_key_frame_labels(self, room=DEFAULT_ROOM_NAME):
        """Return a room's labels by frame number."""
        return read_key_frame_labels(self.get_video_path(room).with_name("labels"))

    def read_labelled_images(self, room=DEFAULT_ROOM_NAME, first_frame=0):
        """Return the (image, true boxes) of a room's labelled frames, from the number `first_frame` on."""
        labels = self.read_key_frame_labels(room)
        return [
            (shot.image, labels[number].boxes)
            for number, shot in enumerate(self.read_frames(room))
            if number in labels and number >= first_frame
        ]

    def evaluate_run(self, output_directory, room=DEFAULT_ROOM_NAME) -> SequenceEvaluation:
        """Compare the output of a run with a room's labels."""
        return SequenceEvaluation(read_run_results(output_directory), self.read_key_frame_labels(room))

    def run_peer(self, *arguments):
        """Run peers.py in its own environment, and return its parsed JSON output."""
        command = [self.peer_python, Path(__file__).with_name("peers.py"), *arguments]
        return json.loads(subprocess.check_output(command))

    def write_video(self, name, images) -> Path:
        """Write `images` as a video in the scratch directory, and return its path."""
        path = self.scratch_directory / name
        with closing(VideoWriter(path)) as writer:
            for number, image in enumerate(images):
                writer.write(image, number / VIDEO_RATE_HZ)
        return path

    def write_image_directory(self, name, images, suffix=".png") -> Path:
        """Write `images` as numbered files below the scratch directory, and return their directory."""
        directory = self.scratch_directory / name
        directory.mkdir(exist_ok=True)
        for number, image in enumerate(images):
            cv2.imwrite(str(directory / f"{number:06d}{suffix}"), image)
        return directory
