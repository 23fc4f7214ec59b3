"""The shape and colour features of Horbert et al.'s Table I."""

import numpy as np

from kod_proposals.core.array_types import FloatArray, IntArray
from kod_proposals.core.jit import kernel
from kod_proposals.tracking.colour_model import COLOUR_BIN_COUNT, LEVELS_PER_CHANNEL, CellBins
from kod_proposals.tracking.level_set import compute_cell_size
from kod_proposals.tracking.object_frame import GRID_SIZE, LevelSet, Pose

SYMMETRY_AXIS_COUNT = 10
COARSE_LEVELS_PER_CHANNEL = 4
COARSE_BIN_COUNT = COARSE_LEVELS_PER_CHANNEL**3


def _build_coarse_bin_lookup() -> IntArray:
    """Return the coarse bin of each colour bin. OUTSIDE_IMAGE_BIN maps to the extra bin COARSE_BIN_COUNT."""
    levels = np.indices((LEVELS_PER_CHANNEL,) * 3).reshape(3, -1)
    blue, green, red = levels * COARSE_LEVELS_PER_CHANNEL // LEVELS_PER_CHANNEL
    coarse_bins = (blue * COARSE_LEVELS_PER_CHANNEL + green) * COARSE_LEVELS_PER_CHANNEL + red
    return np.append(coarse_bins, COARSE_BIN_COUNT).astype(np.uint8)


COARSE_BIN_LOOKUP = _build_coarse_bin_lookup()


@kernel
def chi_squared_distance(first: FloatArray, second: FloatArray) -> float:
    """Return sum((a - b)^2 / (a + b)) / 2, from 0 to 1, where a and b are the histograms normalised to a sum of 1."""
    epsilon = np.float32(1e-9)
    first_scale = np.float32(1) / (first.sum() + epsilon)
    second_scale = np.float32(1) / (second.sum() + epsilon)
    total = np.float32(0)
    for colour in range(len(first)):
        a = first[colour] * first_scale
        b = second[colour] * second_scale
        total += (a - b) * (a - b) / (a + b + epsilon)
    return float(total) / 2


@kernel
def _sum_upper_envelope(rows: IntArray, extents: IntArray) -> int:
    """Return the sum, over all rows from `rows[0]` to `rows[-1]`, of the upper convex hull of (`rows`, `extents`).

    The hull is Andrew's monotone chain, and is rounded down in each row.
    """
    chain = np.empty(GRID_SIZE, np.int64)
    chain_length = 0
    for c in range(len(rows)):
        while chain_length >= 2:
            a, b = chain[chain_length - 2], chain[chain_length - 1]
            if (extents[b] - extents[a]) * (rows[c] - rows[a]) > (extents[c] - extents[a]) * (rows[b] - rows[a]):
                break
            chain_length -= 1
        chain[chain_length] = c
        chain_length += 1
    total = extents[0]
    for index in range(1, chain_length):
        a, b = chain[index - 1], chain[index]
        for row_offset in range(1, rows[b] - rows[a] + 1):
            total += extents[a] + (extents[b] - extents[a]) * row_offset // (rows[b] - rows[a])
    return total


@kernel
def compute_convexity(phi: LevelSet) -> float:
    """Return the region's area divided by that of its convex hull, both in cells, or 0 for an empty region."""
    rows = np.empty(GRID_SIZE, np.int64)
    extents = np.empty((2, GRID_SIZE), np.int64)  # Of each occupied row: its negated first column, and its last column.
    row_count = area = 0
    for row in range(GRID_SIZE):
        first_column = GRID_SIZE
        last_column = -1
        for column in range(GRID_SIZE):
            if phi[row, column] > 0:
                first_column = min(first_column, column)
                last_column = column
                area += 1
        if last_column >= 0:
            rows[row_count] = row
            extents[0, row_count] = -first_column
            extents[1, row_count] = last_column
            row_count += 1
    if row_count == 0:
        return 0.0
    # Each row of the hull has 1 + last column - first column cells.
    hull_area = rows[row_count - 1] - rows[0] + 1
    for side in range(2):
        hull_area += _sum_upper_envelope(rows[:row_count], extents[side, :row_count])
    return area / hull_area


@kernel
def compute_symmetries(phi: LevelSet, pose: Pose, cell_bins: CellBins) -> tuple[float, float]:
    """Return the region symmetry and the colour symmetry, each for its best axis through the centroid.

    The first is the maximum IoU of the region with its mirror image. The second is the minimum chi-squared distance
    between the colours of the two halves. Both sample every second cell, in a chequerboard pattern.
    """
    columns = np.empty(GRID_SIZE**2, np.float32)
    rows = np.empty(GRID_SIZE**2, np.float32)
    colours = np.empty(GRID_SIZE**2, np.uint8)
    sample_count = 0
    for row in range(GRID_SIZE):
        for column in range(row & 1, GRID_SIZE, 2):
            # Branchless: the next sample overwrites this one unless it is inside the region.
            columns[sample_count] = column
            rows[sample_count] = row
            colours[sample_count] = COARSE_BIN_LOOKUP[cell_bins[row, column]]
            sample_count += phi[row, column] > 0
    if sample_count == 0:
        return 0.0, 1.0

    centre_u = columns[:sample_count].mean()
    centre_v = rows[:sample_count].mean()
    dx_du, dx_dv = pose[0, :2] / compute_cell_size(pose)
    dy_du, dy_dv = pose[1, :2] / compute_cell_size(pose)
    max_iou = 0.0
    min_distance = 1.0
    half_histograms = np.empty((2, COARSE_BIN_COUNT + 1), np.float32)
    for axis in range(SYMMETRY_AXIS_COUNT):
        # Reflect in image coordinates, because a cell need not be square there.
        normal_x = np.cos(np.pi * axis / SYMMETRY_AXIS_COUNT)
        normal_y = np.sin(np.pi * axis / SYMMETRY_AXIS_COUNT)
        normal_u = dx_du * normal_x + dy_du * normal_y
        normal_v = dx_dv * normal_x + dy_dv * normal_y
        reflection_u = 2 * (dy_dv * normal_x - dx_dv * normal_y)
        reflection_v = 2 * (dx_du * normal_y - dy_du * normal_x)
        half_histograms[:] = 0
        intersection = 0
        for sample in range(sample_count):
            axis_distance = normal_u * (columns[sample] - centre_u) + normal_v * (rows[sample] - centre_v)
            mirrored_u = columns[sample] - axis_distance * reflection_u + 0.5
            mirrored_v = rows[sample] - axis_distance * reflection_v + 0.5
            if 0 <= mirrored_u < GRID_SIZE and 0 <= mirrored_v < GRID_SIZE:
                intersection += phi[int(mirrored_v), int(mirrored_u)] > 0
            half_histograms[int(axis_distance > 0), colours[sample]] += 1
        max_iou = max(max_iou, intersection / (2 * sample_count - intersection))
        distance = chi_squared_distance(half_histograms[0, :COARSE_BIN_COUNT], half_histograms[1, :COARSE_BIN_COUNT])
        min_distance = min(min_distance, distance)
    return max_iou, min_distance


@kernel
def measure_region_colours(phi: LevelSet, cell_bins: CellBins, descriptor: FloatArray) -> int:
    """Return the number of distinct colour bins in the region, and fill `descriptor` (COARSE_BIN_COUNT,).

    The descriptor is the square root of the region's normalised coarse histogram, so it is a unit vector.
    """
    is_occupied = np.zeros(COLOUR_BIN_COUNT + 1, np.bool_)
    coarse_histogram = np.zeros(COARSE_BIN_COUNT + 1, np.float32)
    occupied_count = 0
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            if phi[row, column] > 0:
                colour = cell_bins[row, column]
                occupied_count += colour < COLOUR_BIN_COUNT and not is_occupied[colour]
                is_occupied[colour] = True
                coarse_histogram[COARSE_BIN_LOOKUP[colour]] += 1
    total = max(coarse_histogram[:COARSE_BIN_COUNT].sum(), 1)
    for colour in range(COARSE_BIN_COUNT):
        descriptor[colour] = np.sqrt(coarse_histogram[colour] / total)
    return occupied_count


@kernel
def region_iou(first: LevelSet, second: LevelSet) -> float:
    """Return the intersection over union of two regions on the same grid."""
    intersection = union = 0
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            intersection += (first[row, column] > 0) & (second[row, column] > 0)
            union += (first[row, column] > 0) | (second[row, column] > 0)
    return intersection / max(union, 1)
