"""The HTML report of an evaluation: which objects were missed, and which candidates are duplicates."""

import base64
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from kod_proposals.codecs.image import encode_image
from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.boxes import clip_boxes, compute_areas, expand_boxes, to_boxes
from kod_proposals.datasets.labels import read_object_names
from kod_proposals.evaluation.plots import plot_sequence_curves
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.io.recording import Recording
from kod_proposals.visualisation.report import write_report

CROP_MARGIN_FRACTION = 0.2  # Of the box of a missed object, on each side.


class _CandidateOutcome(NamedTuple):
    category: str  # The CSS class of the candidate's card.
    text: str


class _MissedObject(NamedTuple):
    name: str
    frame: int
    box: list[float]
    image_url: str | None = None


def write_evaluation_report(
    evaluation: SequenceEvaluation,
    metrics: dict[str, float],
    run_directory: Path,
    labels_path: Path,
    recording: Recording | None,
    output_directory: Path,
) -> None:
    """Write evaluation.html and its plots. With the run's input as `recording`, each missed object gets a crop."""
    object_names = read_object_names(labels_path)
    missed_objects = _find_missed_objects(evaluation, object_names)
    write_report(
        output_directory / "evaluation.html",
        run_directory.resolve().name,
        evaluation.run.candidates,
        run_url=quote(os.path.relpath(run_directory, output_directory)) + "/",
        metrics=metrics,
        plots=plot_sequence_curves(evaluation, output_directory),
        outcomes=_classify_candidates(evaluation, object_names),
        missed_objects=_add_crops(missed_objects, recording) if recording and missed_objects else missed_objects,
    )


def _classify_candidates(evaluation: SequenceEvaluation, object_names: dict[str, str]) -> list[_CandidateOutcome]:
    outcomes = []
    first_ids: dict[str, int] = {}  # The best candidate of each object.
    rows = zip(evaluation.run.candidates, evaluation.matched_objects, evaluation.match_counts, strict=True)
    for candidate, label, match_counts in rows:
        if not match_counts:
            outcome = _CandidateOutcome("unjudged", "on no keyframe")
        elif label is None:
            outcome = _CandidateOutcome("none", "no labelled object")
        elif label in first_ids:
            outcome = _CandidateOutcome("copy", f"copy of id {first_ids[label]}: {object_names.get(label, label)}")
        else:
            first_ids[label] = candidate["id"]
            outcome = _CandidateOutcome("first", object_names.get(label, f"object {label}"))
        outcomes.append(outcome)
    return outcomes


def _find_missed_objects(evaluation: SequenceEvaluation, object_names: dict[str, str]) -> list[_MissedObject]:
    """Return the largest labelled box of each object that has no candidate."""
    missed_labels = []
    for frame, labels in evaluation.key_frame_labels.items():
        for label, box, area in zip(labels.names, labels.boxes, compute_areas(labels.boxes), strict=True):
            if label not in evaluation.matched_objects:
                missed_labels.append((area, frame, label, box.tolist()))
    missed_objects = {}
    for _, frame, label, box in sorted(missed_labels):  # A larger box replaces a smaller one.
        missed_objects[label] = _MissedObject(object_names.get(label, f"object {label}"), frame, box)
    return list(missed_objects.values())


def _add_crops(missed_objects: list[_MissedObject], recording: Recording) -> list[_MissedObject]:
    objects_with_crops = list(missed_objects)
    for frame, shot in recording.enumerate_frames():
        for index, missed_object in enumerate(missed_objects):
            if missed_object.frame == frame:
                image_url = _encode_crop_url(shot.image, missed_object.box)
                objects_with_crops[index] = missed_object._replace(image_url=image_url)
    return objects_with_crops


def _encode_crop_url(image: BgrImage, box: list[float]) -> str | None:
    """Return a data URL of the crop around `box`, or None if the crop is empty."""
    image_height, image_width = image.shape[:2]
    crop_boxes = clip_boxes(expand_boxes(to_boxes(box), CROP_MARGIN_FRACTION), image_width, image_height)
    x, y, width, height = crop_boxes[0].astype(int)
    if not (width and height):
        return None
    jpeg = encode_image(image[y : y + height, x : x + width], ".jpg")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
