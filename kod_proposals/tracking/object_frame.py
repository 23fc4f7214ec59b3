"""The object frame: a small grid that holds a region's level set, and a pose that maps the grid to the image.

Grid coordinates (u, v) are in cells from the grid's centre. Image coordinates (x, y) are in pixels of the working
resolution. The region fills the grid except for a margin, so every region costs the same whatever its size.
"""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import AffineMatrix, Box, Boxes, FloatArray, Mask
from kod_proposals.core.jit import inline_kernel, kernel
from kod_proposals.masks import MASK_SIZE

LevelSet: TypeAlias = FloatArray
"""(GRID_SIZE, GRID_SIZE) float32: phi, the signed distance to the contour in cells, positive inside the region."""

LevelSets: TypeAlias = FloatArray
"""(N, GRID_SIZE, GRID_SIZE) float32: one `LevelSet` for each region."""

Pose: TypeAlias = AffineMatrix
"""(2, 3) float64: the affine transform from grid coordinates to image coordinates."""

Poses: TypeAlias = FloatArray
"""(N, 2, 3) float64: one `Pose` for each region."""

AffineMatrices: TypeAlias = FloatArray
"""(N, 2, 3) float64: one affine transform of the image plane for each region."""

MARGIN_CELLS = 4
MARGIN_TOLERANCE_CELLS = 1.5  # A larger error in any margin triggers drift correction.
GRID_SIZE = MASK_SIZE + 2 * MARGIN_CELLS
GRID_CENTRE = (GRID_SIZE - 1) / 2
BAND_HALF_WIDTH_CELLS = np.float32(2.0)  # The smoothed Heaviside function is constant beyond this distance.
MIN_DISTANCE_CELLS = 0.01  # Redistancing keeps phi away from zero, so that no cell changes its sign.
MAX_DISTANCE_CELLS = np.float32(MARGIN_CELLS + 1)
DIAGONAL_STEP_CELLS = np.float32(1.414)


def compute_box_poses(boxes: Boxes) -> Poses:
    """Return the poses that map the grid's inner square, which excludes the margin, onto each box."""
    poses = np.zeros((len(boxes), 2, 3))
    poses[:, 0, 0] = boxes[:, 2] / MASK_SIZE
    poses[:, 1, 1] = boxes[:, 3] / MASK_SIZE
    poses[:, :, 2] = boxes[:, :2] + boxes[:, 2:] / 2
    return poses


@inline_kernel
def smoothed_heaviside(phi: np.float32) -> np.float32:
    """Return H = 1/2 + 3t/4 - t^3/4, where t = phi / BAND_HALF_WIDTH_CELLS, clamped to [-1, 1]."""
    t = min(max(phi / BAND_HALF_WIDTH_CELLS, np.float32(-1)), np.float32(1))
    return np.float32(0.5) + t * (np.float32(0.75) - np.float32(0.25) * t * t)


@inline_kernel
def smoothed_dirac(phi: np.float32) -> np.float32:
    """Return delta = dH/dphi, the derivative of `smoothed_heaviside`."""
    t = min(abs(phi) / BAND_HALF_WIDTH_CELLS, np.float32(1))
    return np.float32(0.75) / BAND_HALF_WIDTH_CELLS * (np.float32(1) - t * t)


@inline_kernel
def transform_point(transform: AffineMatrix, u: float, v: float) -> tuple[float, float]:
    """Return the image of the point (u, v) under `transform`."""
    x = transform[0, 0] * u + transform[0, 1] * v + transform[0, 2]
    y = transform[1, 0] * u + transform[1, 1] * v + transform[1, 2]
    return x, y


@inline_kernel
def assign_affine(target: AffineMatrix, source: AffineMatrix) -> None:
    """Copy `source` into `target`."""
    for row in range(2):
        for column in range(3):
            target[row, column] = source[row, column]


@kernel
def compose_affine(outer: AffineMatrix, inner: AffineMatrix) -> AffineMatrix:
    """Return the transform that applies `inner`, then `outer`."""
    composed = np.empty((2, 3))
    for row in range(2):
        for column in range(3):
            composed[row, column] = outer[row, 0] * inner[0, column] + outer[row, 1] * inner[1, column]
        composed[row, 2] += outer[row, 2]
    return composed


@kernel
def invert_affine(transform: AffineMatrix) -> AffineMatrix:
    """Return the inverse of `transform`."""
    determinant = transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]
    inverse = np.empty((2, 3))
    inverse[0, 0] = transform[1, 1] / determinant
    inverse[0, 1] = -transform[0, 1] / determinant
    inverse[1, 0] = -transform[1, 0] / determinant
    inverse[1, 1] = transform[0, 0] / determinant
    for row in range(2):
        inverse[row, 2] = -inverse[row, 0] * transform[0, 2] - inverse[row, 1] * transform[1, 2]
    return inverse


@kernel
def resample_level_set(phi: LevelSet, output_to_input: AffineMatrix, output: FloatArray) -> None:
    """Fill the square array `output` with bilinear samples of `phi`. Samples beyond the grid are background.

    `output_to_input` maps coordinates relative to the centre of `output` to coordinates relative to that of `phi`.
    """
    output_centre = (len(output) - 1) / 2
    for row in range(len(output)):
        for column in range(len(output)):
            u, v = transform_point(output_to_input, column - output_centre, row - output_centre)
            value = -MAX_DISTANCE_CELLS
            if abs(u) < GRID_CENTRE and abs(v) < GRID_CENTRE:
                left = min(int(u + GRID_CENTRE), GRID_SIZE - 2)
                top = min(int(v + GRID_CENTRE), GRID_SIZE - 2)
                fraction_u = u + GRID_CENTRE - left
                fraction_v = v + GRID_CENTRE - top
                upper = phi[top, left] + fraction_u * (phi[top, left + 1] - phi[top, left])
                lower = phi[top + 1, left] + fraction_u * (phi[top + 1, left + 1] - phi[top + 1, left])
                value = upper + fraction_v * (lower - upper)
            output[row, column] = value


@kernel
def redistance_level_set(phi: LevelSet) -> None:
    """Restore `phi` to a signed distance in place, by two chamfer sweeps that start from its zero crossings."""
    distance = np.full((GRID_SIZE + 2, GRID_SIZE + 2), MAX_DISTANCE_CELLS, np.float32)  # Padded by one cell.
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            for next_y, next_x in ((y, min(x + 1, GRID_SIZE - 1)), (min(y + 1, GRID_SIZE - 1), x)):
                if (phi[y, x] > 0) != (phi[next_y, next_x] > 0):
                    crossing = phi[y, x] / (phi[y, x] - phi[next_y, next_x])
                    distance[y + 1, x + 1] = min(distance[y + 1, x + 1], max(crossing, MIN_DISTANCE_CELLS))
                    distance[next_y + 1, next_x + 1] = min(
                        distance[next_y + 1, next_x + 1], max(1 - crossing, MIN_DISTANCE_CELLS)
                    )
    for start, step in ((1, 1), (GRID_SIZE, -1)):
        for y in range(start, start + step * GRID_SIZE, step):
            for x in range(start, start + step * GRID_SIZE, step):
                straight = min(distance[y - step, x], distance[y, x - step]) + np.float32(1)
                diagonal = min(distance[y - step, x - 1], distance[y - step, x + 1]) + DIAGONAL_STEP_CELLS
                distance[y, x] = min(distance[y, x], straight, diagonal)
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            phi[y, x] = distance[y + 1, x + 1] if phi[y, x] > 0 else -distance[y + 1, x + 1]


@kernel
def initialise_level_set(mask: Mask, phi: LevelSet) -> None:
    """Fill `phi` with the signed distance of `mask`, which covers the grid's inner square."""
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            is_in_square = min(x, y) >= MARGIN_CELLS and max(x, y) < MARGIN_CELLS + MASK_SIZE
            phi[y, x] = 1 if is_in_square and mask[y - MARGIN_CELLS, x - MARGIN_CELLS] else -1
    redistance_level_set(phi)


@kernel
def clip_level_set(phi: LevelSet, tolerance_cells: float) -> None:
    """Remove the part of the region that lies more than `tolerance_cells` outside the grid's inner square."""
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            phi[y, x] = min(
                phi[y, x], MASK_SIZE / 2 + tolerance_cells - max(abs(x - GRID_CENTRE), abs(y - GRID_CENTRE))
            )


@kernel
def compute_contour_box(phi: LevelSet, pose: Pose, width: float, height: float, box: Box) -> None:
    """Write to `box` the bounds of the region's part inside a `width` x `height` image, or zeros if it has none."""
    left, top = width, height
    right = bottom = 0.0
    half_cell_width = (abs(pose[0, 0]) + abs(pose[0, 1])) / 2
    half_cell_height = (abs(pose[1, 0]) + abs(pose[1, 1])) / 2
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            if phi[row, column] > 0:
                x, y = transform_point(pose, column - GRID_CENTRE, row - GRID_CENTRE)
                if 0 <= x < width and 0 <= y < height:
                    extent = 2 * min(phi[row, column], 1.0)  # From the cell's centre to the contour, in half cells.
                    left = min(left, x - extent * half_cell_width)
                    right = max(right, x + extent * half_cell_width)
                    top = min(top, y - extent * half_cell_height)
                    bottom = max(bottom, y + extent * half_cell_height)
    box[:] = 0
    if right > left:
        box[0] = max(left, 0.0)
        box[1] = max(top, 0.0)
        box[2] = min(right, width) - box[0]
        box[3] = min(bottom, height) - box[1]


@kernel
def _compute_box_pose(box: Box, origin: float) -> Pose:
    """Return the pose of one box, in coordinates whose origin is the point (`origin`, `origin`)."""
    pose = np.zeros((2, 3))
    for axis in range(2):
        pose[axis, axis] = box[2 + axis] / MASK_SIZE
        pose[axis, 2] = box[axis] + box[2 + axis] / 2 - origin
    return pose


@kernel
def rasterise_level_set(phi: LevelSet, pose: Pose, box: Box, mask: Mask) -> None:
    """Write to `mask` the part of the region that lies in `box`, which is in image coordinates."""
    samples = np.empty((MASK_SIZE, MASK_SIZE), np.float32)
    resample_level_set(phi, compose_affine(invert_affine(pose), _compute_box_pose(box, 0.0)), samples)
    for row in range(MASK_SIZE):
        for column in range(MASK_SIZE):
            mask[row, column] = samples[row, column] > 0


@kernel
def correct_drift(phi: LevelSet, pose: Pose) -> None:
    """Re-centre and re-scale the grid if a margin is out of tolerance. The region does not move in the image."""
    grid_pose = np.zeros((2, 3))  # Treats the grid as an image with one pixel for each cell.
    grid_pose[0, 0] = grid_pose[1, 1] = 1
    grid_pose[0, 2] = grid_pose[1, 2] = GRID_SIZE / 2
    box = np.empty(4)
    compute_contour_box(phi, grid_pose, float(GRID_SIZE), float(GRID_SIZE), box)
    margins = box[0], box[1], GRID_SIZE - box[0] - box[2], GRID_SIZE - box[1] - box[3]
    has_drifted = (
        min(margins) < MARGIN_CELLS - MARGIN_TOLERANCE_CELLS or max(margins) > MARGIN_CELLS + MARGIN_TOLERANCE_CELLS
    )
    if min(box[2], box[3]) > 1 and has_drifted:
        new_to_old = _compute_box_pose(box, GRID_SIZE / 2)
        resample_level_set(phi.copy(), new_to_old, phi)
        redistance_level_set(phi)
        assign_affine(pose, compose_affine(pose, new_to_old))
