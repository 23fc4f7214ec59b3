"""Centre-surround saliency maps (Frintrop et al., VOCUS2)."""

import cv2
import numpy as np

from kod_proposals.core.array_types import FloatArray
from kod_proposals.core.images import halve_image

OCTAVE_COUNT = 4
OCTAVE_SCALES = (1, 2**0.5)
BLUR_RADIUS_SIGMAS = 2.5
# The rows are intensity, red-green and blue-yellow.
BGR_TO_OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [0, -1, 1], [1, -0.5, -0.5]], np.float32)
CHANNEL_MEAN = np.full((1, 3), 1 / 3, np.float32)


def _blur_image(image: FloatArray, sigma: float) -> FloatArray:
    size = 2 * round(BLUR_RADIUS_SIGMAS * sigma) + 1
    return cv2.GaussianBlur(image, (size, size), sigma, borderType=cv2.BORDER_REPLICATE)


def compute_octave_maps(image: FloatArray, centre_sigma: float, surround_sigma: float) -> list[FloatArray]:
    """Return one saliency map for each octave of the float32 BGR `image`, finest first.

    A map is |centre - surround|, summed over the octave's two scales and averaged over the opponent colour channels.
    """
    level = cv2.transform(image, BGR_TO_OPPONENT)
    octave_maps = []
    for _ in range(OCTAVE_COUNT):
        fine_contrast, coarse_contrast = (
            cv2.absdiff(_blur_image(level, centre_sigma * scale), _blur_image(level, surround_sigma * scale))
            for scale in OCTAVE_SCALES
        )
        octave_maps.append(cv2.transform(fine_contrast + coarse_contrast, CHANNEL_MEAN))
        level = halve_image(level)
    return octave_maps


def sum_octave_maps(octave_maps: list[FloatArray]) -> FloatArray:
    """Return the sum of the maps, at the size of the first."""
    size = octave_maps[0].shape[::-1]
    return np.sum([cv2.resize(octave_map, size) for octave_map in octave_maps], axis=0)
