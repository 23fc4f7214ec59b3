"""Detects whether a scene has changed by more than sensor noise and lighting flicker."""

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage

# In 8-bit levels of one channel of one thumbnail pixel. Noise of 10 levels in each image pixel stays below it.
CHANGE_THRESHOLD = 10
MAX_FLICKER_RATIO = 1.25  # The largest ratio of brightness that is attributed to the lighting.
# The width and height, in thumbnail pixels, over which flicker is uniform. A rolling shutter shows horizontal bands.
FLICKER_WINDOW_SIZE_PX = (15, 5)


class StaticSceneDetector:
    """Compares each thumbnail with the last one that had changed, so that slow changes accumulate."""

    def __init__(self) -> None:
        self._reference = np.zeros((0, 0, 3), np.float32)
        self._reference_brightness = self._reference

    def update(self, thumbnail: BgrImage) -> bool:
        """Return whether the scene is static. If it is not, `thumbnail` becomes the reference."""
        pixels = thumbnail.astype(np.float32)
        brightness = cv2.blur(pixels, FLICKER_WINDOW_SIZE_PX) + 1
        if pixels.shape == self._reference.shape:
            gain = (brightness / self._reference_brightness).clip(1 / MAX_FLICKER_RATIO, MAX_FLICKER_RATIO)
            expected = np.minimum(self._reference * gain, 255)
            if cv2.norm(pixels, expected, cv2.NORM_INF) < CHANGE_THRESHOLD:
                return True
        self._reference = pixels
        self._reference_brightness = brightness
        return False
