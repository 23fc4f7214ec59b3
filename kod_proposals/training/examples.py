"""Training images and their labels, in memory."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import BgrImage, BoolArray, Boxes, ByteArray, Ids, IntArray, Scores
from kod_proposals.core.images import compute_box_scale, resize_to_working_resolution
from kod_proposals.datasets.image_labels import ImageLabels
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.errors import InputError
from kod_proposals.io.image_listing import list_images

NO_INSTANCE_ID = -1
PERSON_CLASSES = ("person", "1")  # VOC's name, and COCO's category id.


@dataclass
class Example:
    """One (H, W, 3) BGR image with N objects."""

    image: BgrImage
    regions: IntArray  # (H, W) uint16: row + 1 on the mask of each object that has one.
    boxes: Boxes  # (N, 4): x, y, width and height in pixels.
    trust: (
        Scores  # (N,): the score that a perfect box should get; 0 where a proposal is neither rewarded nor penalised.
    )
    is_person: BoolArray  # (N,) bool.
    people: ByteArray | None = None  # (H, W, 2) uint8: 255 on persons and on faces. None if people are not labelled.
    instance_ids: Ids | None = None  # (N,): for a video frame, ids from 0 that hold across frames, or NO_INSTANCE_ID.
    weight: float = 1.0  # The relative frequency with which training draws this example.

    @classmethod
    def from_image(cls, image: BgrImage) -> "Example":
        """Return an example without labels, at the working resolution."""
        small = resize_to_working_resolution(image)
        return cls(small, np.zeros(small.shape[:2], np.uint16), np.zeros((0, 4)), np.zeros(0), np.zeros(0, bool))

    def compute_digest(self) -> str:
        """Return a hash of the image and its labels."""
        arrays = [np.asarray(value) for value in vars(self).values() if value is not None]
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:24]

    def select_objects(self, is_selected: BoolArray) -> "Example":
        """Return a copy in which the other objects are background."""
        new_values = np.append(0, is_selected * np.cumsum(is_selected)).astype(np.uint16)
        return replace(
            self,
            regions=new_values[self.regions],
            boxes=self.boxes[is_selected],
            trust=self.trust[is_selected],
            is_person=self.is_person[is_selected],
            instance_ids=None if self.instance_ids is None else self.instance_ids[is_selected],
        )

    def paint_persons(self) -> ByteArray:
        """Return an (H, W) uint8 image that is 255 on the masks of the objects that are persons."""
        return np.append(0, 255 * self.is_person).astype(np.uint8)[self.regions]


def read_labelled_examples(image_sets: Sequence[Path], background_classes: Collection[str] = ()) -> Iterator[Example]:
    """Read labelled image sets. A set that labels one person is taken to label all of its people."""
    for path in image_sets:
        labelled_files = list(read_image_set(path))
        has_people_labels = any(name in PERSON_CLASSES for _, labels in labelled_files for name in labels.names)
        for file, labels in labelled_files:
            example = _read_example(file, labels)
            if has_people_labels:
                persons = example.paint_persons()
                example.people = np.dstack([persons, np.zeros_like(persons)])
            yield example.select_objects(np.array([name not in background_classes for name in labels.names], bool))


def read_unlabelled_examples(directories: Sequence[Path]) -> Iterator[Example]:
    """Read all images in `directories`."""
    return (Example.from_image(read_image(file)) for directory in directories for file in list_images(directory))


def _read_example(file: Path, labels: ImageLabels) -> Example:
    image = read_image(file)
    regions = labels.rasterise_masks(image.shape[:2])
    if regions.shape != image.shape[:2]:
        raise InputError(f"{file} has the shape {image.shape[:2]}, but its label image has {regions.shape}")
    small = resize_to_working_resolution(image)
    return Example(
        image=small,
        regions=cv2.resize(regions, small.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT),
        boxes=labels.boxes * compute_box_scale(image, small),
        trust=labels.is_evaluated.astype(float),
        is_person=np.array([name in PERSON_CLASSES for name in labels.names], bool),
    )
