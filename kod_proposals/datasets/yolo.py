"""Reads YOLO text: one file for each image and one line for each object, in normalised coordinates."""

from pathlib import Path

import numpy as np

from kod_proposals.codecs.image import read_upright_size
from kod_proposals.core.array_types import FloatArray, IntArray
from kod_proposals.datasets.image_labels import ImageLabels, ObjectAnnotation, build_image_labels, compute_bounding_box


def read_yolo(path: Path, image_path: Path | None) -> ImageLabels:
    """Read the label file `path`, and scale its coordinates to the size of the image at `image_path`."""
    if image_path is None:
        raise ValueError("YOLO's labels need their image for its size, and there is none of this name")
    image_size = np.array(read_upright_size(image_path))
    annotations = []
    for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        fields = line.split()
        if not fields:
            continue
        try:
            annotations.append(_parse_annotation(fields[0], np.array(fields[1:], float), image_size))
        except ValueError:
            raise ValueError(
                f"line {line_number} is not 'class x y w h' or 'class x y x y x y ...', from 0 to 1"
            ) from None
    return build_image_labels(annotations)


def _parse_annotation(class_name: str, values: FloatArray, image_size: IntArray) -> ObjectAnnotation:
    """Parse the `values` after the class: a box's centre and size, or a polygon's vertices."""
    name = class_name
    if len(values) % 2:  # The last value is a track id or a detector's confidence.
        if values[-1].is_integer():
            name = str(int(values[-1]))
        values = values[:-1]
    normalised_points = values.reshape(-1, 2)
    if len(normalised_points) < 2 or not (np.abs(normalised_points - 0.5) < 1).all():
        raise ValueError("expected at least four coordinates between -0.5 and 1.5")
    points = normalised_points * image_size
    if len(points) == 2:
        centre, size = points
        return ObjectAnnotation(name, [*(centre - size / 2), *size])
    return ObjectAnnotation(name, compute_bounding_box(points), (points,))
