"""Prepares an image as a network's input."""

import cv2

from kod_proposals.core.array_types import BgrImage, ByteArray

SIZE_MULTIPLE_PX = 32  # The networks' largest stride.


def resize_for_network(image: BgrImage, scale: float) -> ByteArray:
    """Return a BGR image as BGRA, resized by about `scale` so that its sides are multiples of SIZE_MULTIPLE_PX."""
    size = tuple(SIZE_MULTIPLE_PX * max(1, round(side * scale / SIZE_MULTIPLE_PX)) for side in image.shape[1::-1])
    if size != image.shape[1::-1]:
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)
    return cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)
