"""A region's colour model: a foreground and a background histogram over quantised colours."""

from typing import TypeAlias

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, DepthImage, FloatArray, IntArray
from kod_proposals.core.jit import kernel
from kod_proposals.tracking.object_frame import GRID_CENTRE, GRID_SIZE, LevelSet, Pose, smoothed_heaviside

BinImage: TypeAlias = IntArray
"""(H, W) uint16: the histogram bin of each pixel of the working resolution."""

CellBins: TypeAlias = IntArray
"""(GRID_SIZE, GRID_SIZE) uint16: the histogram bin under each cell of a region's grid."""

Histograms: TypeAlias = FloatArray
"""(2, COLOUR_BIN_COUNT + 1) float32: a region's foreground and background histograms, or (N, 2, ...) for N regions."""

Posteriors: TypeAlias = FloatArray
"""(2, GRID_SIZE, GRID_SIZE) float32: the pixel-wise posteriors Pf and Pb, multiplied by the number of cells."""

LEVELS_PER_CHANNEL = 12
COLOUR_BIN_COUNT = LEVELS_PER_CHANNEL**3
# The bin of cells beyond the image. It stays empty in both histograms, so it favours neither.
OUTSIDE_IMAGE_BIN = COLOUR_BIN_COUNT
LIKELIHOOD_FLOOR = np.float32(1e-4)
FLUSH_TO_ZERO_THRESHOLD = 1e-12  # Smaller histogram values would decay to denormal numbers, which are slow.

MAX_DEPTH_MM = 65535
LOG_DEPTH_BIN_WIDTH = 0.02  # Each bin spans 2% of its depth.
# Maps millimetres to a bin. A depth of zero is unknown, so it favours neither histogram.
DEPTH_BIN_LOOKUP = np.append(OUTSIDE_IMAGE_BIN, np.log(np.arange(1, MAX_DEPTH_MM + 1)) / LOG_DEPTH_BIN_WIDTH).astype(
    np.uint16
)

ONE = np.float32(1)  # A literal would promote float32 arithmetic to float64.


@kernel
def quantise_colours(image: BgrImage) -> BinImage:
    """Return each pixel's colour bin, with LEVELS_PER_CHANNEL uniform levels of blue, green and red."""
    values = image.ravel()
    bins = np.empty(image.shape[0] * image.shape[1], np.uint16)
    for pixel in range(len(bins)):
        blue = values[3 * pixel] * LEVELS_PER_CHANNEL >> 8
        green = values[3 * pixel + 1] * LEVELS_PER_CHANNEL >> 8
        red = values[3 * pixel + 2] * LEVELS_PER_CHANNEL >> 8
        bins[pixel] = (blue * LEVELS_PER_CHANNEL + green) * LEVELS_PER_CHANNEL + red
    return bins.reshape(image.shape[:2])


def quantise_depth(depth: DepthImage, image_shape: tuple[int, ...]) -> BinImage:
    """Resize `depth` to `image_shape` and return its logarithmic bins, so that the colour kernels can model it."""
    resized = cv2.resize(depth, image_shape[1::-1], interpolation=cv2.INTER_NEAREST)
    if resized.dtype.kind == "f":
        resized = np.nan_to_num(1000 * resized, posinf=0).clip(0, MAX_DEPTH_MM).astype(np.uint16)
    return DEPTH_BIN_LOOKUP.take(resized)


@kernel
def sample_bins(bins: BinImage, pose: Pose) -> CellBins:
    """Return the bin of the pixel under each cell's centre, or OUTSIDE_IMAGE_BIN."""
    height, width = bins.shape
    cell_bins = np.empty((GRID_SIZE, GRID_SIZE), np.uint16)
    step_x, step_y = pose[0, 0], pose[1, 0]
    for row in range(GRID_SIZE):
        start_x = pose[0, 1] * (row - GRID_CENTRE) + pose[0, 2] - step_x * GRID_CENTRE
        start_y = pose[1, 1] * (row - GRID_CENTRE) + pose[1, 2] - step_y * GRID_CENTRE
        for column in range(GRID_SIZE):
            x = start_x + step_x * column
            y = start_y + step_y * column
            is_in_image = 0 <= x < width and 0 <= y < height
            cell_bins[row, column] = bins[np.uint32(y), np.uint32(x)] if is_in_image else OUTSIDE_IMAGE_BIN
    return cell_bins


@kernel
def update_histograms(
    phi: LevelSet, cell_bins: CellBins, histograms: Histograms, foreground_rate: float, background_rate: float
) -> None:
    """Blend the current colours into `histograms` in place: h = (1 - rate) h + rate h_current.

    In h_current, a cell has the weight H for the foreground and 1 - H for the background.
    """
    foreground_area = background_area = np.float32(0)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            in_image = np.float32(cell_bins[row, column] != OUTSIDE_IMAGE_BIN)
            foreground_area += in_image * smoothed_heaviside(phi[row, column])
            background_area += in_image * (ONE - smoothed_heaviside(phi[row, column]))

    foreground_decay = np.float32(1 - foreground_rate)
    background_decay = np.float32(1 - background_rate)
    for colour in range(COLOUR_BIN_COUNT):
        histograms[0, colour] *= foreground_decay if histograms[0, colour] > FLUSH_TO_ZERO_THRESHOLD else np.float32(0)
        histograms[1, colour] *= background_decay if histograms[1, colour] > FLUSH_TO_ZERO_THRESHOLD else np.float32(0)

    foreground_gain = foreground_rate / max(foreground_area, ONE)
    background_gain = background_rate / max(background_area, ONE)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            weight = smoothed_heaviside(phi[row, column])
            histograms[0, cell_bins[row, column]] += foreground_gain * weight
            histograms[1, cell_bins[row, column]] += background_gain * (1 - weight)
    histograms[:, OUTSIDE_IMAGE_BIN] = 0


@kernel
def compute_posteriors(cell_bins: CellBins, histograms: Histograms, foreground_fraction: float) -> Posteriors:
    """Return Pf = Lf / (f Lf + (1 - f) Lb) and Pb = Lb / (f Lf + (1 - f) Lb) for each cell.

    Lf and Lb are the likelihoods of the cell's bin in `histograms`, and f is `foreground_fraction`.
    """
    posteriors = np.empty((2, GRID_SIZE, GRID_SIZE), np.float32)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            posteriors[0, row, column] = histograms[0, cell_bins[row, column]]
            posteriors[1, row, column] = histograms[1, cell_bins[row, column]]
    prior = np.float32(foreground_fraction)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            foreground = posteriors[0, row, column] + LIKELIHOOD_FLOOR
            background = posteriors[1, row, column] + LIKELIHOOD_FLOOR
            normaliser = ONE / (prior * foreground + (ONE - prior) * background)
            posteriors[0, row, column] = foreground * normaliser
            posteriors[1, row, column] = background * normaliser
    return posteriors


@kernel
def compute_confidence(phi: LevelSet, cell_bins: CellBins, histograms: Histograms) -> float:
    """Return how well the colours agree with the contour, from 0 to 1.

    This is the average of two means: of Lf / (Lf + Lb) inside the contour, and of Lb / (Lf + Lb) outside it.
    """
    inner_sum = outer_sum = inner_count = outer_count = np.float32(0)
    posteriors = compute_posteriors(cell_bins, histograms, 0.5)  # Twice those ratios.
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            in_image = np.float32(cell_bins[row, column] != OUTSIDE_IMAGE_BIN)
            in_region = np.float32(phi[row, column] > 0) * in_image
            inner_sum += in_region * posteriors[0, row, column]
            inner_count += in_region
            outer_sum += (in_image - in_region) * posteriors[1, row, column]
            outer_count = outer_count + in_image - in_region
    return float(inner_sum / max(inner_count, ONE) + outer_sum / max(outer_count, ONE)) / 4
