"""The speed of `kod run`, measured from process start to exit."""

import os
import time
from collections import deque
from itertools import islice

import cv2
import numpy as np
from common import BenchmarkContext, measure_mean_time_s, print_row, run_kod

from kod_proposals.io.inputs import open_input
from kod_proposals.networks.runtime import import_onnx_runtime


def measure_inference_time_s(network_path):
    """Return the mean time of an ONNX network on a 640 x 480 image, on one thread."""
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(network_path, options)
    inputs = {session.get_inputs()[0].name: np.random.default_rng(0).random((1, 3, 480, 640), np.float32)}
    return measure_mean_time_s(lambda _: session.run(None, inputs), range(30))


def measure_decoding_time_s(video_path):
    """Return the time to decode all frames of a video."""
    start_s = time.perf_counter()
    deque(open_input(video_path).shots, maxlen=0)
    return time.perf_counter() - start_s


def benchmark_speed(context: BenchmarkContext):
    """Print each preset's cost per frame, relative to Selective Search."""
    sample_images = (shot.image for shot in islice(context.read_frames(), 50, None, 125))
    sample_directory = context.write_image_directory("sample", sample_images)
    peer_time_s = context.run_peer("search", "fast", *sample_directory.iterdir())["seconds"]
    print_row("Selective Search, fast", f"{1000 * peer_time_s:.0f} ms a frame")
    for path in context.detector_paths:
        print_row(f"{path.stem}, the network alone", f"{1000 * measure_inference_time_s(path):.1f} ms of CPU")

    video_path = context.get_video_path()
    frame_count = open_input(video_path).frame_count
    assert frame_count, f"{video_path} has no frame count"
    presets = {name: name for name in ("default", "thorough", "paper")}
    if context.release_checkout:
        presets["the release"] = "default"
    for name, preset in presets.items():
        checkout = context.release_checkout if name == "the release" else None
        options = ["-o", context.scratch_directory / name, "--preset", preset]
        run_kod("run", sample_directory, *options, cwd=checkout)  # Compiles the kernels.
        result = min(run_kod("run", video_path, *options, "--timing", cwd=checkout) for _ in range(2))
        frame_time_s = result.wall_time_s / frame_count
        frame_cpu_time_s = result.cpu_time_s / frame_count
        print_row(
            f"kod run, {name}",
            f"{1000 * frame_time_s:.1f} ms a frame",
            f"{peer_time_s / frame_time_s:.0f} times faster",
            f"{1000 * frame_cpu_time_s:.1f} ms of CPU",
            f"{peer_time_s / frame_cpu_time_s:.0f} times less",
            f"{result.peak_memory_mb:.0f} MB",
        )
        print(*result.stdout.splitlines()[:-1], sep="\n")


def benchmark_sizes_and_startup(context: BenchmarkContext):
    """Print the start-up times, and the cost per frame at three resolutions."""
    images = [shot.image for shot in islice(context.read_frames(), 150)]
    output_options = ["-o", context.output_directory]
    office_path = context.get_video_path("office")
    empty_cache_environment = os.environ | {"NUMBA_CACHE_DIR": str(context.scratch_directory)}
    result = run_kod("run", office_path, *output_options, env=empty_cache_environment)
    print_row("a first run, compiling", f"{result.wall_time_s:.0f} s")
    run_kod("run", office_path, *output_options)  # Fills the default kernel cache.
    print_row("kod --help", f"{run_kod('--help').wall_time_s:.2f} s")
    startup_time_s = run_kod("run", context.write_image_directory("one", images[:1]), *output_options).wall_time_s
    print_row("kod run on one frame", f"{startup_time_s:.2f} s")

    for width, height in ((640, 480), (1920, 1080), (3840, 2160)):
        video_path = context.write_video("sized.mp4", (cv2.resize(image, (width, height)) for image in images))
        decoding_time_ms = 1000 * measure_decoding_time_s(video_path) / len(images)
        result = run_kod("run", video_path, *output_options)
        frame_time_ms = 1000 * (result.wall_time_s - startup_time_s) / len(images)
        print_row(
            f"{width}x{height}",
            f"{frame_time_ms:.1f} ms a frame after the start; decoding alone {decoding_time_ms:.1f} ms",
            f"{result.peak_memory_mb:.0f} MB",
        )
