"""Collects the SVM's samples as Horbert et al. do: every region is tracked until it fails, and none is scored."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import Boxes, FloatArray
from kod_proposals.core.boxes import iou
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.datasets.labels import read_key_frame_labels
from kod_proposals.evaluation.proposal_metrics import MATCH_IOU_THRESHOLD
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import Shot
from kod_proposals.parameters import Parameters, TrackerParameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.sensing.frames import Framer
from kod_proposals.tracking.tracker import Tracker
from kod_proposals.tracking.tracks import FEATURES
from kod_proposals.training.svm.camera_simulation import simulate_clip
from kod_proposals.training.svm.fit import Samples

BIRTH_INTERVAL_FRAMES = 5
CLIP_FRAME_COUNT = 10
FRAME_RATES_HZ = (30, 10, 5)
GROUP_FRAME_COUNT = 150  # Neighbouring frames show the same regions, so a video's frames are grouped in intervals.
RELAXED_THRESHOLD_FACTOR = 0.8
UNLIMITED_TRACK_COUNT = 5000

Clip = Iterable[tuple[Shot, Boxes | None]]  # Input frames, each with its objects' boxes if it is labelled.


def simulate_still_clips(image_sets: Iterable[Path], max_count: int, times_s: FloatArray | None = None) -> list[Clip]:
    """Return clips of at most `max_count` stills, drawn evenly from all sets. Each is rendered as it is read."""
    stills = [still for path in image_sets for still in read_image_set(path)]

    def render_clip(index: int) -> Iterator[tuple[Shot, Boxes]]:
        file, labels = stills[index]
        default_times_s = np.arange(CLIP_FRAME_COUNT) / FRAME_RATES_HZ[index % len(FRAME_RATES_HZ)]
        clip_times_s = default_times_s if times_s is None else times_s
        boxes = labels.boxes[labels.is_evaluated]
        yield from simulate_clip(read_image(file), boxes, clip_times_s, np.random.default_rng(index))

    return [render_clip(index) for index in np.random.default_rng(0).permutation(len(stills))[:max_count].tolist()]


def open_video_clip(video_path: Path, labels_path: Path) -> Clip:
    """Return a labelled video as a clip."""
    boxes_by_frame = {number: labels.boxes for number, labels in read_key_frame_labels(labels_path).items()}
    return ((shot, boxes_by_frame.get(number)) for number, shot in open_input(video_path).enumerate_frames())


def _relax_checks(parameters: TrackerParameters) -> TrackerParameters:
    relaxed = replace(
        parameters,
        max_tracks=UNLIMITED_TRACK_COUNT,
        min_confidence=RELAXED_THRESHOLD_FACTOR * parameters.min_confidence,
        min_convexity=RELAXED_THRESHOLD_FACTOR * parameters.min_convexity,
        min_backward_overlap=RELAXED_THRESHOLD_FACTOR * parameters.min_backward_overlap,
    )
    # Tracks that proposals correct depend on their matches, so duplicates are kept only for uncorrected tracks.
    return relaxed if relaxed.correction else replace(relaxed, match_overlap=1.0, merge_overlap=1.0)


def collect_track_samples(clips: Iterable[Clip], parameters: Parameters) -> Samples:
    """Track all clips, and return one sample for each track on each labelled frame."""
    proposer = Proposer(parameters.proposer)
    tracker_parameters = _relax_checks(parameters.tracker)
    parts = [Samples(np.zeros((0, len(FEATURES)), np.float32), np.zeros(0, bool), np.zeros(0, int))]
    for clip_index, clip in enumerate(clips):
        proposer.reset()
        framer = Framer(tracker_parameters.key_interval)
        tracker = Tracker(tracker_parameters)
        for shot, true_boxes in clip:
            frame = framer.update(*shot)
            if frame.is_key_frame and (tracker_parameters.correction or frame.number % BIRTH_INTERVAL_FRAMES == 0):
                tracker.accept(frame.number, proposer.propose_in_sequence(frame.small, frame.time_s))
            tracks = tracker.update(frame)
            if true_boxes is not None:
                is_object = iou(tracks.boxes, true_boxes).max(1, initial=0) >= MATCH_IOU_THRESHOLD
                group = (clip_index << 32) + frame.number // GROUP_FRAME_COUNT
                parts.append(Samples(tracks.features, is_object, np.full(len(tracks), group)))
    return Samples.concatenate(parts)
