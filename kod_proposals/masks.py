"""Object masks: boolean squares of MASK_SIZE cells per side, each stretched over its box."""

from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from kod_proposals.core.array_types import BoolArray, Box, Boxes, GreyImage, IntArray, Mask, NumericArray

ScalarT = TypeVar("ScalarT", bound=np.generic)

MASK_SIZE = 24
MASK_CELL_CENTRES = (np.arange(MASK_SIZE) + 0.5) / MASK_SIZE  # Along one side, as fractions of the box.
CONTOUR_RASTER_SIDE_PX = 4 * MASK_SIZE

_CENTRED_COORDINATES = MASK_CELL_CENTRES * 2 - 1
# A superellipse: the mask of a box whose content is unknown.
DEFAULT_MASK = _CENTRED_COORDINATES[:, None] ** 4 + _CENTRED_COORDINATES**4 <= 1


def extract_box_and_mask(region: BoolArray | NumericArray) -> tuple[Box, Mask]:
    """Return the bounding box and the mask of the positive pixels of `region` (H, W)."""
    pixels = (region > 0).astype(np.uint8) * 255
    x, y, width, height = cv2.boundingRect(pixels)
    coverage = cv2.resize(pixels[y : y + height, x : x + width], (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)
    return np.array([x, y, width, height], float), coverage >= min(128, coverage.max())


def to_region(mask: Mask, box: Box, window: tuple[int, int, int, int]) -> GreyImage:
    """Rasterise `mask`, stretched over `box`, as 0 and 255 in a `window` (x, y, width, height) of the image."""
    cell_size = box[2:] / MASK_SIZE
    mask_to_window = np.column_stack([np.diag(cell_size), box[:2] - window[:2] + (cell_size - 1) / 2])
    coverage = cv2.warpAffine(mask.astype(np.uint8) * 255, mask_to_window, window[2:])
    return cv2.threshold(coverage, 127, 255, cv2.THRESH_BINARY)[1]


def find_contours(mask: Mask, box: Box) -> list[IntArray]:
    """Return the outer contours of `mask`, stretched over `box`, each as (P, 2) int32 pixels of the image."""
    window = (0, 0, CONTOUR_RASTER_SIDE_PX, CONTOUR_RASTER_SIDE_PX)
    region = to_region(mask, np.array(window), window)
    contours = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    normalised_contours = [(contour[:, 0] + 0.5) / CONTOUR_RASTER_SIDE_PX for contour in contours]
    return [(box[:2] + contour * box[2:]).astype(np.int32) for contour in normalised_contours]


def sample_at_mask_cells(image: NDArray[ScalarT], boxes: Boxes, stride: int = 1) -> NDArray[ScalarT]:
    """Return the pixel of `image` (H, W) under every `stride`-th mask cell of each box.

    The result has the shape of `masks[:, ::stride, ::stride]`. A cell outside the image gets the nearest border pixel.
    """
    cell_centres = MASK_CELL_CENTRES[::stride]
    height, width = image.shape[:2]
    columns = (boxes[:, 0, None] + cell_centres * boxes[:, 2, None]).astype(int).clip(0, width - 1)
    rows = (boxes[:, 1, None] + cell_centres * boxes[:, 3, None]).astype(int).clip(0, height - 1)
    return image[rows[:, :, None], columns[:, None]]
