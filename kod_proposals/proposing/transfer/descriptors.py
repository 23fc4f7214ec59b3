"""Histograms of gradient orientations: dense SIFT and HOG."""

import cv2
import numpy as np

from kod_proposals.core.array_types import ByteArray, FloatArray, GreyImage
from kod_proposals.core.jit import kernel

ORIENTATION_COUNT = 8
# Added to a descriptor's norm, so that normalisation does not amplify the noise where gradients are weak.
NORM_OFFSET_GREY_LEVELS = 4.0

SIFT_CELL_SIDE_SAMPLES = 3
SIFT_CELL_COUNT = 16  # 4x4.
SIFT_DIM = SIFT_CELL_COUNT * ORIENTATION_COUNT
SIFT_MAX_COMPONENT = 0.2
SIFT_QUANTISATION_SCALE = 512

HOG_GRID_SIZE = 8


@kernel
def compute_orientation_maps(grey: GreyImage, period: float) -> FloatArray:
    """Return (H, W, ORIENTATION_COUNT): each pixel's gradient magnitude, split linearly between two adjacent bins.

    The bins span `period` radians: 2 pi for signed gradients, or pi for unsigned ones.
    """
    height, width = grey.shape
    maps = np.zeros((height, width, ORIENTATION_COUNT), np.float32)
    for y in range(height):
        for x in range(width):
            gradient_x = np.float32(grey[y, min(x + 1, width - 1)]) - np.float32(grey[y, max(x - 1, 0)])
            gradient_y = np.float32(grey[min(y + 1, height - 1), x]) - np.float32(grey[max(y - 1, 0), x])
            position = np.arctan2(gradient_y, gradient_x) % period / period * ORIENTATION_COUNT
            lower_bin = int(position)
            magnitude = np.sqrt(gradient_x * gradient_x + gradient_y * gradient_y)
            maps[y, x, lower_bin % ORIENTATION_COUNT] = magnitude * (lower_bin + 1 - position)
            maps[y, x, (lower_bin + 1) % ORIENTATION_COUNT] = magnitude * (position - lower_bin)
    return maps


def _pool_orientation_maps(maps: FloatArray, grid_size: int) -> FloatArray:
    """Average the maps over a `grid_size` x `grid_size` grid."""
    halves = np.split(maps, 2, axis=2)  # OpenCV's area interpolation takes at most four channels.
    return np.dstack([cv2.resize(half, (grid_size, grid_size), interpolation=cv2.INTER_AREA) for half in halves])


def compute_dense_sift(grey: GreyImage, grid_size: int) -> ByteArray:
    """Return (`grid_size`, `grid_size`, SIFT_DIM): a SIFT descriptor at each sample of a grid over the image."""
    samples = _pool_orientation_maps(compute_orientation_maps(grey, 2 * np.pi), grid_size)
    return _assemble_sift_descriptors(cv2.blur(samples, (SIFT_CELL_SIDE_SAMPLES, SIFT_CELL_SIDE_SAMPLES)))


@kernel
def _assemble_sift_descriptors(cell_histograms: FloatArray) -> ByteArray:
    """Concatenate the 4x4 cells around each sample, then L2-normalise, clamp and quantise the result."""
    grid_size = len(cell_histograms)
    descriptors = np.empty((grid_size, grid_size, SIFT_DIM), np.uint8)
    values = np.empty(SIFT_DIM, np.float32)
    max_value = np.float32(SIFT_MAX_COMPONENT * SIFT_QUANTISATION_SCALE)
    for y in range(grid_size):
        for x in range(grid_size):
            for cell in range(SIFT_CELL_COUNT):
                row = min(max(y + (2 * (cell // 4) - 3) * SIFT_CELL_SIDE_SAMPLES // 2, 0), grid_size - 1)
                column = min(max(x + (2 * (cell % 4) - 3) * SIFT_CELL_SIDE_SAMPLES // 2, 0), grid_size - 1)
                for k in range(ORIENTATION_COUNT):
                    values[cell * ORIENTATION_COUNT + k] = cell_histograms[row, column, k]
            squared_norm = np.float32(0)
            for k in range(SIFT_DIM):
                squared_norm += values[k] * values[k]
            scale = np.float32(SIFT_QUANTISATION_SCALE / (np.sqrt(squared_norm) + NORM_OFFSET_GREY_LEVELS))
            for k in range(SIFT_DIM):
                descriptors[y, x, k] = np.uint8(min(values[k] * scale, max_value))
    return descriptors


def compute_hog(grey: GreyImage) -> FloatArray:
    """Return Dalal and Triggs's descriptor as a flat vector: overlapping blocks of 2x2 cells, with the L1-sqrt norm."""
    cells = _pool_orientation_maps(compute_orientation_maps(grey, np.pi), HOG_GRID_SIZE)
    blocks = np.dstack([cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]])
    return np.sqrt(blocks / (blocks.sum(2, keepdims=True) + NORM_OFFSET_GREY_LEVELS)).ravel()
