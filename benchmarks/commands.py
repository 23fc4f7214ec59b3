"""The cost of the other inputs and commands, on data that nothing was tuned on."""

import time
from contextlib import closing

import cv2
import numpy as np
from common import VIDEO_RATE_HZ, BenchmarkContext, make_view, print_row, run_kod
from rosbags.rosbag2 import Writer

from kod_proposals.inventory.candidate_table import CANDIDATE_STATISTICS_DTYPE
from kod_proposals.inventory.storage.store import Store
from kod_proposals.io.bag.writer import make_header, make_message, write_bag, write_messages
from kod_proposals.io.recording import Shot
from kod_proposals.observation.observations import PredictedBoxes
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.tracking.tracks import APPEARANCE_DIM


def write_compressed_bag(path, shots):
    """Write the input frames as JPEG images on the topic /image."""
    messages = []
    for number, shot in enumerate(shots):
        _, jpeg = cv2.imencode(".jpg", shot.image)
        message = make_message("sensor_msgs/CompressedImage", make_header(shot.stamp, ""), "jpeg", jpeg)
        messages.append(("/image", number, message))
    write_messages(Writer(path, version=8), messages)


def benchmark_input_types(context: BenchmarkContext):
    """Print the time per frame of `kod run` for each input type and its main options."""
    images = [shot.image for shot in context.read_frames("hololens")]
    shots = [Shot(image, number * (10**9 // VIDEO_RATE_HZ)) for number, image in enumerate(images)]
    output_directory = context.output_directory
    raw_bag_path = context.scratch_directory / "raw"
    write_bag(raw_bag_path, shots)
    compressed_bag_path = context.scratch_directory / "jpeg"
    write_compressed_bag(compressed_bag_path, shots)
    video_path = context.write_video("video.mp4", images)
    cases: dict[str, list] = {
        "a video": [video_path],
        "a raw bag": [raw_bag_path],
        "a compressed bag": [compressed_bag_path],
        "a directory of PNGs": [context.write_image_directory("pngs", images)],
        "a video, with --video": [video_path, "--video", output_directory / "overlay.mp4"],
        "a video, with --store": [video_path, "--store", output_directory / "store"],
        "a video, on one thread": [video_path, "--set", "threads=1"],
    }
    for name, arguments in cases.items():
        result = run_kod("run", *arguments, "-o", output_directory)
        print_row(
            f"kod run on {name}",
            f"{1000 * result.wall_time_s / len(images):.1f} ms a frame",
            f"{result.cpu_time_s / result.wall_time_s:.2f} cores",
        )
    result = run_kod("run", video_path, raw_bag_path, "-o", output_directory)
    print_row("kod run on two inputs", f"{1000 * result.wall_time_s / (2 * len(images)):.1f} ms a frame")


def benchmark_commands(context: BenchmarkContext):
    """Print the times of `kod run` on each input type, of `kod eval` and of `kod train svm`."""
    benchmark_input_types(context)
    output_directory = context.output_directory
    video_path = context.get_video_path("uw-kitchen")
    run_kod("run", video_path, "-o", output_directory)
    result = run_kod("eval", output_directory, video_path.with_name("labels"), "-o", output_directory)
    print_row("kod eval, with plots", f"{result.wall_time_s:.1f} s")
    image_set_directory = context.data_directory / "images/osd-train"
    result = run_kod("train", "svm", image_set_directory, "--stills", 40, "-o", output_directory / "svm")
    print_row("kod train svm, 40 stills", f"{result.wall_time_s:.0f} s")


def fill_store(path, image, object_count):
    """Create a store of `object_count` announced objects, each with one view that is cropped from `image`."""
    view = make_view(image, [100.0, 100, 60, 60], [94, 94, 72, 72])
    no_neighbours = PredictedBoxes(np.zeros(0, int), np.zeros((0, 4)), np.zeros(0))
    with Pipeline(load_parameters("default", [f"store={path}"])) as pipeline:
        pipeline.update(Shot(image, 0))
    with closing(Store(path)) as store, store.open_write_transaction():
        ids = store.read_setting("next_id") + np.arange(1, object_count + 1)
        store.write_setting("next_id", int(ids[-1]) + 1)
        statistics = np.zeros(object_count, CANDIDATE_STATISTICS_DTYPE)
        statistics["appearance_sums"] = np.random.default_rng(0).random((object_count, APPEARANCE_DIM), np.float32)
        scores = ids / ids[-1]
        store.save_candidates(ids, scores, np.ones(object_count, bool), statistics, np.zeros((object_count, 2)))
        for candidate_id in ids.tolist():
            store.add_view(candidate_id, view, no_neighbours)


def benchmark_large_stores(context: BenchmarkContext):
    """Print the time and the peak memory of the store commands on large stores."""
    image = next(context.read_frames("office")).image
    for object_count in (5_000, 100_000):
        path = context.scratch_directory / f"{object_count}.store"
        start_s = time.perf_counter()
        fill_store(path, image, object_count)
        print_row(
            f"a store of {object_count}",
            f"filled in {time.perf_counter() - start_s:.1f} s",
            f"{path.stat().st_size / 1e6:.0f} MB",
        )
        commands = {
            "list": ["store", "list", path],
            "the first page": ["store", "list", path, "--limit", 60],
            "name": ["store", "name", path, 505, "mug"],
            "find a name": ["store", "list", path, "--name", "mug"],
            "forget": ["store", "forget", path, 507],
            "export, with the report": ["store", "export", path, "-o", context.scratch_directory / "export"],
            "csv": ["export", path, "--csv", path.with_suffix(".csv")],
            "coco": ["export", path, "--coco", path.with_suffix(".coco")],
            "mcap": ["export", path, "--mcap", path.with_suffix(".mcap")],
            "kod run on office": [
                "run",
                context.get_video_path("office"),
                "-o",
                context.output_directory,
                "--store",
                path,
            ],
        }
        for name, arguments in commands.items():
            result = run_kod(*arguments)
            print_row(f"  {name}", f"{result.wall_time_s:.1f} s", f"{result.peak_memory_mb:.0f} MB")
