"""Accuracy on the six rooms: for each preset, on transformed copies, and with each component disabled."""

from collections import deque
from dataclasses import replace

import cv2
import numpy as np
from common import ROOM_NAMES, BenchmarkContext, print_row
from joblib import Parallel, delayed

from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.results.run_reader import read_run_results
from kod_proposals.results.run_writer import write_run_results
from kod_proposals.training.svm.candidate_samples import collect_candidate_samples, fit_ranker, list_all_candidates

WORKER_COUNT = 2
METRIC_NAMES = (
    "found@1x",
    "found@2x",
    "found",
    "crop_found@2x",
    "queries",
    "asked",
    "copies",
    "followed",
    "query_delay",
)
# The parameter overrides that disable each component.
ABLATIONS = {
    "proposals correct their tracks": ["correction=0"],
    "the level set's steps": ["segmentation_steps=0"],
    "DINOv2 after the first frames": ["context_interval=1000"],
    "the SVM ends tracks": ["patience=1000"],
    "links over gaps": ["max_gap=0"],
    "links of copies": ["copy_overlap=1"],
    "place memory": ["places=0"],
    "pooling of tracks": ["pool_tracks=false"],
    "ranking by novelty": ["ranking=svm", "pool_tracks=false"],
    "choice of view": ["view=svm"],
}


def number_frames(shots):
    """Return the input frames with explicit frame numbers."""
    return [shot._replace(number=number) for number, shot in enumerate(shots)]


def mirror_sequence(shots, labels):
    """Return the input frames and their labels, flipped horizontally."""
    width = shots[0].image.shape[1]
    flip_matrix = np.array([[-1, 0, 0, 0], [0, 1, 0, 0], [-1, 0, 1, 0], [0, 0, 0, 1]])
    flipped_labels = {
        number: replace(frame_labels, boxes=frame_labels.boxes @ flip_matrix + (width, 0, 0, 0))
        for number, frame_labels in labels.items()
    }
    return [shot._replace(image=cv2.flip(shot.image, 1)) for shot in number_frames(shots)], flipped_labels


def reverse_sequence(shots, labels):
    """Return the input frames and their labels, with the images in reverse order and the stamps unchanged."""
    last_number = len(shots) - 1
    reversed_shots = [shot._replace(image=shots[last_number - shot.number].image) for shot in number_frames(shots)]
    return reversed_shots, {last_number - number: frame_labels for number, frame_labels in reversed(labels.items())}


def downscale_sequence(shots, labels, scale=0.75):
    """Return the input frames and their labels, resized by `scale`."""
    scaled_shots = [
        shot._replace(image=cv2.resize(shot.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
        for shot in number_frames(shots)
    ]
    scaled_labels = {
        number: replace(frame_labels, boxes=scale * frame_labels.boxes) for number, frame_labels in labels.items()
    }
    return scaled_shots, scaled_labels


def drop_frames(shots, labels, probability=0.3):
    """Return the input frames and their labels. Each unlabelled frame is dropped with `probability`."""
    generator = np.random.default_rng(0)
    return [shot for shot in number_frames(shots) if shot.number in labels or generator.random() > probability], labels


def evaluate_room(
    context: BenchmarkContext, case_name, room, preset="default", overrides=(), transform=None
) -> SequenceEvaluation:
    """Run the pipeline on a room and evaluate it. `transform` maps (input frames, labels) to the pair to use."""
    cv2.setNumThreads(1)
    shots = list(context.read_frames(room))
    labels = context.read_key_frame_labels(room)
    if transform:
        shots, labels = transform(shots, labels)
    output_directory = context.scratch_directory / case_name / room
    with Pipeline(load_parameters(preset, [*overrides, "threads=1"])) as pipeline:
        deque(pipeline.run(shots), maxlen=0)
        write_run_results(pipeline.consolidator.inventory, output_directory, case_name)
    return SequenceEvaluation(read_run_results(output_directory), labels)


def collect_ranker_samples(context: BenchmarkContext, room):
    """Return a room's training samples for the ranker."""
    cv2.setNumThreads(1)
    labels = context.read_key_frame_labels(room)
    with Pipeline(list_all_candidates(load_parameters("default", ["threads=1"]))) as pipeline:
        return collect_candidate_samples(
            pipeline.consolidator, pipeline.run(context.read_frames(room)), labels, ROOM_NAMES.index(room)
        )


def fit_held_out_rankers(context: BenchmarkContext):
    """Return, for each room, the parameter override that selects a ranker fitted on the other five."""
    samples = Parallel(WORKER_COUNT)(delayed(collect_ranker_samples)(context, room) for room in ROOM_NAMES)
    ranker_overrides = {}
    for index, room in enumerate(ROOM_NAMES):
        path = context.scratch_directory / f"{room}.npz"
        ranker = fit_ranker(samples[:index] + samples[index + 1 :])[0]
        ranker.save(path)
        ranker_overrides[room] = f"ranker={path}"
    return ranker_overrides


def compute_room_metrics(context: BenchmarkContext, case_name, room, ranker_override, overrides=(), **options):
    """Return the values of `METRIC_NAMES` for one case on one room."""
    evaluation = evaluate_room(context, case_name, room, overrides=[ranker_override, *overrides], **options)
    metrics = evaluation.compute_metrics()
    return [metrics.get(name, np.nan) for name in METRIC_NAMES]


def print_metrics_table(context: BenchmarkContext, cases, detailed_case=None):
    """Print the mean metrics of each case, and those of each room for the case named `detailed_case`.

    `cases` maps a name to the keyword arguments for `evaluate_room`.
    """
    print_row("", *METRIC_NAMES)
    ranker_overrides = fit_held_out_rankers(context)
    for case_name, options in cases.items():
        rows = Parallel(WORKER_COUNT)(
            delayed(compute_room_metrics)(context, case_name, room, ranker_overrides[room], **options)
            for room in ROOM_NAMES
        )
        print_row(case_name, *np.nanmean(rows, 0))
        if case_name == detailed_case:
            for room, row in zip(ROOM_NAMES, rows, strict=True):
                print_row(f"  {room}", *map(float, row))


def benchmark_presets(context: BenchmarkContext):
    """Print the accuracy of each preset."""
    cases = {preset: {"preset": preset} for preset in ("default", "thorough", "paper")}
    print_metrics_table(context, cases, detailed_case="default")


def benchmark_copies(context: BenchmarkContext):
    """Print the accuracy on transformed copies of the videos."""
    transforms = {
        "mirrored": mirror_sequence,
        "reversed": reverse_sequence,
        "at 75% size": downscale_sequence,
        "30% of frames dropped": drop_frames,
    }
    print_metrics_table(context, {name: {"transform": transform} for name, transform in transforms.items()})


def benchmark_ablations(context: BenchmarkContext):
    """Print the accuracy without each component."""
    print_metrics_table(context, {f"without: {name}": {"overrides": values} for name, values in ABLATIONS.items()})
