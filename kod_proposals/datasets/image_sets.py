"""Reads data sets of labelled still images."""

from pathlib import Path

from kod_proposals.datasets.image_labels import ImageLabels
from kod_proposals.datasets.labels import read_labels
from kod_proposals.datasets.layouts import find_image_directory, index_dataset_images
from kod_proposals.errors import InputError


def read_image_set(path: Path) -> list[tuple[Path, ImageLabels]]:
    """Return each labelled image's file with its labels. Raises `InputError` if an image is missing."""
    labels_by_image = read_labels(path)
    image_paths = index_dataset_images(path)
    missing_names = sorted(labels_by_image.keys() - image_paths.keys())
    if missing_names:
        raise InputError(
            f"{find_image_directory(path)} lacks {len(missing_names)} labelled images, such as {missing_names[0]}"
        )
    return [(image_paths[image_name], labels) for image_name, labels in labels_by_image.items()]
