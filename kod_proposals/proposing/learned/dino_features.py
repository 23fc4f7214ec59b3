"""DINOv2's tokens, the second input of a fusion network."""

from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import Array, ByteArray, FloatArray, IntArray
from kod_proposals.networks.runtime import open_dino

PATCH_SIDE_PX = 14  # The side of a token, in the pixels of DINOv2's input.
TOKEN_CHANNEL_COUNT = 1152
LOOKUP_CELL_SIDE_PX = 16  # The side of the cells for which the network looks up tokens, in the pixels of its input.
GRID_SIZE = (40, 30)  # The columns and rows of `DinoFeatures.coordinates`.
IDENTITY_COORDINATES = ((np.indices(GRID_SIZE).T + 0.5) / GRID_SIZE).astype(np.float32)


class DinoFeatures(NamedTuple):
    """The tokens of one image, and how they map onto that image or a later one."""

    tokens: FloatArray  # (1, rows, columns, TOKEN_CHANNEL_COUNT).
    # (30, 40, 2): each grid point's x and y in the tokens' image, from 0 to 1; NaN if that image does not show it.
    coordinates: FloatArray = IDENTITY_COORDINATES

    def to_network_inputs(self, pixels: ByteArray) -> dict[str, Array]:
        """Return the inputs `tokens` and `sources` for a network whose input `image` is `pixels`."""
        size = (pixels.shape[1] // LOOKUP_CELL_SIDE_PX, pixels.shape[0] // LOOKUP_CELL_SIDE_PX)
        shifts = cv2.resize(self.coordinates - IDENTITY_COORDINATES, size) * size
        return {"tokens": self.tokens, "sources": to_cell_indices(np.indices(size).T + shifts)[None, ..., None]}


NO_DINO_FEATURES = DinoFeatures(np.zeros((1, 1, 1, TOKEN_CHANNEL_COUNT), np.float32), IDENTITY_COORDINATES * np.nan)


def compute_tokens(pixels: ByteArray, token_side_px: float) -> FloatArray:
    """Run DINOv2 on a BGR or BGRA image, resized so that a token covers `token_side_px` of its pixels."""
    size = [PATCH_SIDE_PX * max(1, round(side / token_side_px)) for side in pixels.shape[1::-1]]
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return open_dino().run(None, {"patches": np.ascontiguousarray(resized[None, ..., :3])})[0]


def to_cell_indices(positions: FloatArray) -> IntArray:
    """Map a (rows, columns, 2) grid of (column, row) positions to row-major cell numbers from 1, or to 0 outside."""
    row_count, column_count = positions.shape[:2]
    columns, rows = np.rint(positions).transpose(2, 0, 1)
    is_inside = (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
    return np.where(is_inside, rows * column_count + columns + 1, 0).astype(np.int64)
