"""Reads annotated images for a box-transfer database, from a data set or from a run's output directory."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import BgrImage, Boxes
from kod_proposals.core.boxes import to_boxes
from kod_proposals.datasets.labels import read_labels
from kod_proposals.datasets.layouts import find_image_directory, index_dataset_images
from kod_proposals.errors import InputError
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import InputOptions
from kod_proposals.results.run_reader import read_run_results

MIN_CANDIDATE_SCORE = 0.25  # Of the candidates of a run whose boxes are used.
FRAME_INTERVAL_S = 0.5  # One frame of a run is used in each such interval.

AnnotatedImages: TypeAlias = Iterator[tuple[BgrImage, Boxes]]

log = logging.getLogger(__name__)


def read_annotated_images(path: Path, source: Path | None = None) -> tuple[AnnotatedImages, int]:
    """Return a lazy iterator over images with their boxes, and an upper bound on its length.

    `path` is a data set or a run's output directory. `source` overrides the input that the run recorded.
    """
    if (path / "candidates.json").is_file():
        return _read_run_frames(path, source)
    return _read_dataset_images(path)


def _read_dataset_images(path: Path) -> tuple[AnnotatedImages, int]:
    """Skip unreadable images and labels with a warning, unless there are no others."""
    errors: list[Exception] = []
    labels_by_image = read_labels(path, errors.append)
    image_paths = index_dataset_images(path)

    def generate_images() -> AnnotatedImages:
        has_valid_image = False
        for image_name, labels in labels_by_image.items():
            try:
                if image_name not in image_paths:
                    raise InputError(f"{find_image_directory(path)} has no image named {image_name}")
                image = read_image(image_paths[image_name])
            except (InputError, OSError) as error:
                errors.append(error)
                continue
            has_valid_image = True
            yield image, labels.boxes[labels.is_evaluated]
        if errors and not has_valid_image:
            raise InputError(f"nothing in {path} is usable: {errors[0]}")
        for skipped_error in errors:
            log.warning("skipped: %s", skipped_error)

    return generate_images(), len(labels_by_image)


def _read_run_frames(directory: Path, source: Path | None) -> tuple[AnnotatedImages, int]:
    """Read the frames from the run's input, because `directory` contains only crops."""
    run = read_run_results(directory)
    if source is None and run.source and Path(run.source).exists():
        source = Path(run.source)
    if source is None:
        raise InputError(f"the input of the run in {directory} cannot be found; name it with --input")
    boxes_by_frame = defaultdict(list)
    for candidate in run.candidates:
        if candidate["score"] >= MIN_CANDIDATE_SCORE:
            for frame, box in run.tracks.get(candidate["id"], {}).items():
                boxes_by_frame[frame].append(box)
    last_frame_by_interval = {run.frame_times_s[frame] // FRAME_INTERVAL_S: frame for frame in sorted(boxes_by_frame)}
    selected_frames = set(last_frame_by_interval.values())
    shots = open_input(source, InputOptions(run.topic)).enumerate_frames()
    images = ((shot.image, to_boxes(boxes_by_frame[frame])) for frame, shot in shots if frame in selected_frames)
    return images, len(selected_frames)
