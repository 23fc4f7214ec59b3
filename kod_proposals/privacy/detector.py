"""Finds the pixels that show people: one pass screens every image, and two more at other sizes confirm a suspicion."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, FloatArray, GreyImage, PixelMask
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.errors import InputError
from kod_proposals.networks.preprocessing import resize_for_network
from kod_proposals.networks.runtime import open_network


class LogitThresholds(NamedTuple):
    """One threshold for each of the network's two output channels."""

    person: float
    face: float


class DetectorThresholds(NamedTuple):
    """One network's thresholds. A region needs a cell above `seed`, and extends over the cells above `growth`."""

    screening: LogitThresholds
    seed: LogitThresholds
    growth: LogitThresholds
    rotated_screening: LogitThresholds  # Higher, because clutter on its side raises more false alarms.


# Both were chosen on voc-val and the six rooms, and the second also on ADE20K's validation homes.
COLOUR_THRESHOLDS = DetectorThresholds(
    screening=LogitThresholds(0.0, -2.2),
    seed=LogitThresholds(0.5, -1.7),
    growth=LogitThresholds(-0.7, -3.0),
    rotated_screening=LogitThresholds(2.5, -0.5),
)
MONOCHROME_THRESHOLDS = DetectorThresholds(
    screening=LogitThresholds(0.5, -1.5),
    seed=LogitThresholds(1.5, -0.7),
    growth=LogitThresholds(-0.7, -3.0),
    rotated_screening=LogitThresholds(3.0, 1.0),
)
MAX_MONOCHROME_DEVIATION = 2.0  # Grey levels. It allows for a video codec's noise in the colour channels.
# The long side of the network's input in each pass. A smaller image is treated as if it had MIN_IMAGE_SIDE_PX.
COARSE_SIDE_PX = 256
SCREENING_SIDE_PX = 416
FINE_SIDE_PX = 640
MIN_IMAGE_SIDE_PX = 320
FACE_MARGIN_KERNEL = np.ones((3, 3), np.uint8)


class PersonDetector:
    """Segments people and their faces. It holds no state but the networks, so threads may share one.

    Monochrome images go to a network that was fine-tuned on night cameras. In colour it loses more objects.
    """

    def __init__(
        self,
        network: Path = MODELS_DIRECTORY / "people.onnx",
        monochrome_network: Path = MODELS_DIRECTORY / "people_monochrome.onnx",
    ) -> None:
        self._colour_segmenter = _Segmenter(network, COLOUR_THRESHOLDS)
        self._monochrome_segmenter = _Segmenter(monochrome_network, MONOCHROME_THRESHOLDS)

    def mask(self, image: BgrImage) -> PixelMask:
        """Return True on people and their parts, for an image of any size. Raise `InputError` if it cannot check."""
        return self._select_segmenter(image).segment_upright(image)

    def detect_at_any_roll(self, image: BgrImage) -> PixelMask:
        """Like `mask`, but also find people who lie or lean, or whom a rolled camera shows on their side."""
        return self._select_segmenter(image).segment_at_any_roll(image)

    def _select_segmenter(self, image: BgrImage) -> "_Segmenter":
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise InputError(f"an image of type {image.dtype} and shape {image.shape} cannot be checked for people")
        return self._monochrome_segmenter if is_monochrome(image) else self._colour_segmenter


def is_monochrome(image: BgrImage) -> bool:
    """Return whether the differences between the channels are nearly constant: the image is grey, or evenly tinted."""
    samples = image[::8, ::8].reshape(-1, 3).astype(np.int16)
    return bool(np.diff(samples).std(0).max() <= MAX_MONOCHROME_DEVIATION)


class _Segmenter:
    """One network with its thresholds."""

    def __init__(self, network_path: Path, thresholds: DetectorThresholds) -> None:
        self._network = open_network(network_path)
        self._thresholds = thresholds

    def segment_upright(self, image: BgrImage) -> PixelMask:
        screening, seed, growth, _ = self._thresholds
        screening_logits = self._compute_logits(image, SCREENING_SIDE_PX)
        if (screening_logits.max((0, 1)) < screening).all():
            return np.zeros(image.shape[:2], bool)
        fine_logits = self._compute_logits(image[:, ::-1], FINE_SIDE_PX)[:, ::-1]
        grid_size = fine_logits.shape[1::-1]
        coarse_logits = cv2.resize(self._compute_logits(image, COARSE_SIDE_PX), grid_size)
        screening_logits = cv2.resize(screening_logits, grid_size)
        # A body should show at every size. A large face may show only in the coarse pass, a small one in the fine.
        person_logits = (coarse_logits + screening_logits + fine_logits)[..., 0] / 3
        face_logits = (np.maximum(coarse_logits, fine_logits) + screening_logits)[..., 1] / 2
        persons = _apply_hysteresis(person_logits, seed.person, growth.person)
        faces = _apply_hysteresis(face_logits, seed.face, growth.face)
        return cv2.resize(persons | cv2.dilate(faces, FACE_MARGIN_KERNEL), image.shape[1::-1]) > 100

    def segment_at_any_roll(self, image: BgrImage) -> PixelMask:
        person_mask = self.segment_upright(image)
        for right_angle_count in (1, -1):
            rotated = np.ascontiguousarray(np.rot90(image, right_angle_count))
            max_logits = self._compute_logits(rotated, SCREENING_SIDE_PX).max((0, 1))
            if (max_logits >= self._thresholds.rotated_screening).any():
                person_mask |= np.rot90(self.segment_upright(rotated), -right_angle_count)
        return person_mask

    def _compute_logits(self, image: BgrImage, side_px: int) -> FloatArray:
        """Return the (rows, columns, 2) logits of person and of face, with the long side resized to `side_px`."""
        pixels = resize_for_network(image, side_px / max(*image.shape, MIN_IMAGE_SIDE_PX))
        logits = self._network.run(None, {"image": pixels[None]})[0][0]
        if not np.isfinite(logits).all():
            raise InputError("the person detector's network returned logits that are not finite")
        return logits


def _apply_hysteresis(logits: FloatArray, seed_threshold: float, growth_threshold: float) -> GreyImage:
    """Return 255 on the connected components above `growth_threshold` that contain a cell above `seed_threshold`."""
    labels = cv2.connectedComponents((logits > growth_threshold).view(np.uint8))[1]
    return np.isin(labels, labels[logits > seed_threshold]) * np.uint8(255)
