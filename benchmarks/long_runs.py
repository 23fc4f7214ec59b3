"""Long-term behaviour: stores across runs, repeated and novel scenes, and the live nodes."""

import shutil
import subprocess
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
from common import BenchmarkContext, print_row, run_kod

from kod_proposals.codecs.image import read_image
from kod_proposals.demo.visits import SECONDS_PER_DAY, render_visit_frames
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.io.bag.writer import write_bag
from kod_proposals.io.image_listing import list_images
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.results.run_reader import RunResults, read_run_results

REPOSITORY_ROOT = Path(__file__).parent.parent
VIDEO_FRAME_COUNT = 1000  # Of the default room.
VISIT_DURATION_S = 8
FRAMES_PER_SLIDE = 15


def get_best_candidate_ids(evaluation: SequenceEvaluation):
    """Return the id of the highest-ranked candidate of each labelled object."""
    best_ids = {}
    for object_id, candidate in zip(evaluation.matched_objects, evaluation.run.candidates, strict=True):
        if object_id and object_id not in best_ids:
            best_ids[object_id] = candidate["id"]
    return best_ids


def get_event_ids(results: RunResults, event_type):
    """Return the candidate id of each event of `event_type`."""
    return [event["id"] for event in results.events if event["event"] == event_type]


def benchmark_video_halves(context: BenchmarkContext):
    """Process the two halves of a video as two runs on one store, and print how many objects keep their id."""
    labels = context.read_key_frame_labels()
    half_count = VIDEO_FRAME_COUNT // 2
    best_ids_by_half = []
    merged_into_ids: dict[int, int] = {}
    for start in (0, half_count):
        stop = start + half_count
        images = (shot.image for shot in islice(context.read_frames(), start, stop))
        image_directory = context.write_image_directory(f"from {start}", images)
        run_kod("run", image_directory, "-o", context.output_directory, "--store", context.scratch_directory / "halves")
        results = read_run_results(context.output_directory)
        merged_into_ids |= {event["id"]: event["into"] for event in results.events if event["event"] == "merged"}
        half_labels = {number - start: labels[number] for number in labels if start <= number < stop}
        best_ids_by_half.append(get_best_candidate_ids(SequenceEvaluation(results, half_labels)))

    first_ids, second_ids = best_ids_by_half
    id_pairs = [(first_ids[object_id], second_ids[object_id]) for object_id in first_ids.keys() & second_ids.keys()]
    same_id_count = sum(first_id == second_id for first_id, second_id in id_pairs)
    merged_count = sum(merged_into_ids.get(first_id) == second_id for first_id, second_id in id_pairs)
    print_row(
        "objects found in both halves",
        len(id_pairs),
        f"{same_id_count} keep their id ({same_id_count / len(id_pairs):.2f})",
        f"{merged_count} more by a merge",
    )


def benchmark_stores(context: BenchmarkContext):
    """Print how well a store re-identifies objects: across the halves of a video, and when it is repeated."""
    benchmark_video_halves(context)
    store_path = context.scratch_directory / "twice"
    for ordinal in ("first", "second"):
        run_kod("run", context.get_video_path(), "-o", context.output_directory, "--store", store_path)
        new_ids = get_event_ids(read_run_results(context.output_directory), "new")
        print_row(f"new objects in the {ordinal} run", len(new_ids))


def benchmark_year_of_visits(context: BenchmarkContext):
    """Add 2 s of a demo visit to a store on each of 365 days, with a random gain. Time a complete visit on copies."""
    visits = [list(render_visit_frames(day, VISIT_DURATION_S)) for day in (1, 2)]
    frame_rate_hz = len(visits[0]) // VISIT_DURATION_S
    generator = np.random.default_rng(0)
    bag_path = context.scratch_directory / "bag"
    write_bag(bag_path, visits[0])
    store_path = context.scratch_directory / "store"
    for day in range(1, 366):
        start = int(generator.integers((VISIT_DURATION_S - 2) * frame_rate_hz))
        gain = generator.uniform(0.7, 1)
        shots = visits[day % 2]
        if day > 1:
            shots = shots[start : start + 2 * frame_rate_hz]
        offset_ns = (day - day % 2) * SECONDS_PER_DAY * 10**9
        shots = [
            shot._replace(image=(shot.image * gain).astype(np.uint8), stamp=shot.stamp + offset_ns) for shot in shots
        ]
        with Pipeline(load_parameters("default", ["threads=1", f"store={store_path}"])) as pipeline:
            deque(pipeline.run(shots), maxlen=0)
        if day in (1, 30, 365):
            copy_path = shutil.copy(store_path, context.scratch_directory / "copy")
            result = run_kod("run", bag_path, "-o", context.output_directory, "--store", copy_path)
            print_row(
                f"after {day} visits",
                f"{result.cpu_time_s:.1f} s of CPU",
                f"{result.peak_memory_mb:.0f} MB",
                f"a store of {store_path.stat().st_size / 1e6:.0f} MB",
                result.candidate_summary,
            )


def benchmark_repeated_runs(context: BenchmarkContext):
    """Print the cost and the candidate count of one run on a video that repeats."""
    for repeat_count in (1, 10):
        images = (shot.image for _ in range(repeat_count) for shot in context.read_frames())
        result = run_kod("run", context.write_video("repeated.mp4", images), "-o", context.output_directory)
        print_row(
            f"{repeat_count} walks",
            f"{1000 * result.wall_time_s / (repeat_count * VIDEO_FRAME_COUNT):.1f} ms a frame",
            f"{result.peak_memory_mb:.0f} MB",
            result.candidate_summary,
        )


def benchmark_novel_scenes(context: BenchmarkContext):
    """Print the cost of a slide show of different rooms, and how many announced objects the final list lacks."""
    image_paths = list_images(context.data_directory / "images/nyu-train/images")
    for room_count in (100, 400):
        slides = map(read_image, image_paths[:room_count])
        video_path = context.write_video("rooms.mp4", (slide for slide in slides for _ in range(FRAMES_PER_SLIDE)))
        result = run_kod("run", video_path, "-o", context.output_directory)
        run_results = read_run_results(context.output_directory)
        new_ids = set(get_event_ids(run_results, "new"))
        listed_ids = {candidate["id"] for candidate in run_results.candidates}
        lost_ids = new_ids - set(get_event_ids(run_results, "merged")) - listed_ids
        print_row(
            f"{room_count} rooms",
            f"{1000 * result.wall_time_s / (room_count * FRAMES_PER_SLIDE):.1f} ms a frame",
            f"{result.peak_memory_mb:.0f} MB",
            f"{len(new_ids)} announced, {len(lost_ids)} lost",
        )


def benchmark_live_nodes(context: BenchmarkContext):
    """Print the cost and the accuracy of the ROS nodes in real time, beside those of `kod run`."""
    video_path = context.get_video_path()
    live_command = [REPOSITORY_ROOT / "tools/with-ros", "python", REPOSITORY_ROOT / "benchmarks/live.py"]
    for preset, core_count in (("default", 2), ("default", 1), ("thorough", 2)):
        result = run_kod("run", video_path, "-o", context.output_directory, "--preset", preset)
        live_directory = context.scratch_directory / f"{preset} on {core_count}"
        subprocess.run(list(map(str, [*live_command, video_path, live_directory, preset, core_count])), check=True)
        offline_recall = context.evaluate_run(context.output_directory).compute_metrics()["found@2x"]
        live_recall = context.evaluate_run(live_directory).compute_metrics()["found@2x"]
        print_row(
            f"{preset} on {core_count} of the cores", f"found@2x {live_recall:.3f}, and offline {offline_recall:.3f}"
        )
        print_row("kod run", f"{result.cpu_time_s:.1f} s of CPU")
