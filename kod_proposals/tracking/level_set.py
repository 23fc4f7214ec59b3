"""Segmentation and registration by pixel-wise posteriors (Bibby and Reid).

Both steps maximise the sum over cells of log P, where P = H Pf + (1 - H) Pb. H is the smoothed Heaviside function of
the level set phi, delta is its derivative, and Pf and Pb are the foreground and background posteriors.
"""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import FloatArray
from kod_proposals.core.jit import kernel
from kod_proposals.masks import MASK_SIZE
from kod_proposals.tracking.colour_model import ONE, BinImage, Histograms, Posteriors, compute_posteriors, sample_bins
from kod_proposals.tracking.object_frame import (
    GRID_CENTRE,
    GRID_SIZE,
    LevelSet,
    Pose,
    compose_affine,
    invert_affine,
    smoothed_dirac,
    smoothed_heaviside,
)

SimilarityParameters: TypeAlias = FloatArray
"""(4,) float64: translation in x and y, scale change and rotation. A unit of each moves the contour about one cell."""

MIN_FOREGROUND_FRACTION = 0.01
MAX_FOREGROUND_FRACTION = 0.99

# Segmentation.
REGULARISATION_WEIGHT = np.float32(1 / 50)  # Bibby and Reid's 1 / sigma^2.
SQUARED_GRADIENT_EPSILON = np.float32(1e-6)

# Registration.
DAMPING_WEIGHT = 1.0  # Without damping, the rotation of a round object is undetermined.
MAX_ITERATION_COUNT = 6
CONVERGENCE_STEP_CELLS = 0.08
MIN_HEAVISIDE = np.float32(0.05)  # Lower bound on H and 1 - H where they are divisors.


@kernel
def compute_foreground_fraction(phi: LevelSet) -> float:
    """Return the mean of H over the grid, clamped away from 0 and 1."""
    area = np.float32(0)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            area += smoothed_heaviside(phi[row, column])
    return min(max(float(area) / GRID_SIZE**2, MIN_FOREGROUND_FRACTION), MAX_FOREGROUND_FRACTION)


@kernel
def compute_log_posterior(phi: LevelSet, posteriors: Posteriors) -> float:
    """Return the sum over cells of log P. Only one logarithm is taken for each pair of columns."""
    column_products = np.ones(GRID_SIZE)
    for row in range(GRID_SIZE):
        for column in range(GRID_SIZE):
            h = smoothed_heaviside(phi[row, column])
            column_products[column] *= h * posteriors[0, row, column] + (ONE - h) * posteriors[1, row, column]
    total = 0.0
    for column in range(0, GRID_SIZE, 2):
        total += np.log(column_products[column] * column_products[column + 1])
    return total


@kernel
def evolve_contour(phi: LevelSet, posteriors: Posteriors, step_count: int) -> None:
    """Apply `step_count` steps of gradient ascent to `phi` in place. The grid's border cells do not change.

    phi += clamp(delta (Pf - Pb) / P, -1, 1) + REGULARISATION_WEIGHT (laplacian phi - div(grad phi / |grad phi|))
    """
    normals = np.zeros((2, GRID_SIZE, GRID_SIZE), np.float32)
    update = np.zeros((GRID_SIZE, GRID_SIZE), np.float32)
    for _ in range(step_count):
        for y in range(1, GRID_SIZE - 1):
            for x in range(1, GRID_SIZE - 1):
                gradient_x = phi[y, x + 1] - phi[y, x - 1]
                gradient_y = phi[y + 1, x] - phi[y - 1, x]
                normaliser = ONE / np.sqrt(gradient_x * gradient_x + gradient_y * gradient_y + SQUARED_GRADIENT_EPSILON)
                normals[0, y, x] = gradient_x * normaliser
                normals[1, y, x] = gradient_y * normaliser
        for y in range(1, GRID_SIZE - 1):
            for x in range(1, GRID_SIZE - 1):
                h = smoothed_heaviside(phi[y, x])
                foreground, background = posteriors[0, y, x], posteriors[1, y, x]
                data_term = (
                    smoothed_dirac(phi[y, x]) * (foreground - background) / (h * foreground + (ONE - h) * background)
                )
                laplacian = phi[y, x + 1] + phi[y, x - 1] + phi[y + 1, x] + phi[y - 1, x] - np.float32(4) * phi[y, x]
                curvature = normals[0, y, x + 1] - normals[0, y, x - 1] + normals[1, y + 1, x] - normals[1, y - 1, x]
                update[y, x] = min(max(data_term, -ONE), ONE) + REGULARISATION_WEIGHT * (
                    laplacian - np.float32(0.5) * curvature
                )
        for y in range(GRID_SIZE):
            for x in range(GRID_SIZE):
                phi[y, x] += update[y, x]


@kernel
def apply_shape_prior(phi: LevelSet, posteriors: Posteriors, weight: float) -> None:
    """Multiply Pf by exp(`weight` phi), so that a larger move of the contour needs stronger colour evidence."""
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            posteriors[0, y, x] *= np.exp(np.float32(weight) * phi[y, x])


@kernel
def apply_depth_prior(depth_posteriors: Posteriors, posteriors: Posteriors, weight: float) -> None:
    """Multiply Pf by min(odds, 1)^`weight`, where odds = Pf / Pb of `depth_posteriors`.

    Depth never raises Pf, because a supporting surface has the same depth as the object on it.
    """
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            odds = depth_posteriors[0, y, x] / depth_posteriors[1, y, x]
            if odds < 1:
                posteriors[0, y, x] *= odds ** np.float32(weight)


@kernel
def compute_cell_size(pose: Pose) -> float:
    """Return the square root of a cell's area, in pixels."""
    return np.sqrt(abs(pose[0, 0] * pose[1, 1] - pose[0, 1] * pose[1, 0]))


@kernel
def apply_similarity_transform(pose: Pose, motion: SimilarityParameters) -> Pose:
    """Return `pose` after `motion`, whose scaling and rotation are about the grid's centre."""
    linear_part = np.empty((2, 3))
    linear_part[0, 0] = linear_part[1, 1] = 1 + motion[2] * 2 / MASK_SIZE
    linear_part[0, 1] = -motion[3] * 2 / MASK_SIZE
    linear_part[1, 0] = motion[3] * 2 / MASK_SIZE
    linear_part[0, 2] = linear_part[1, 2] = 0
    new_pose = compose_affine(linear_part, pose)
    new_pose[0, 2] = pose[0, 2] + motion[0] * compute_cell_size(pose)
    new_pose[1, 2] = pose[1, 2] + motion[1] * compute_cell_size(pose)
    return new_pose


@kernel
def compute_jacobians(phi: LevelSet, pose: Pose) -> FloatArray:
    """Return J (4, GRID_SIZE, GRID_SIZE): the derivative of H at each cell by each of the `SimilarityParameters`."""
    inverse = invert_affine(pose)
    cell_size = compute_cell_size(pose)
    du_dx, du_dy = np.float32(inverse[0, 0]), np.float32(inverse[0, 1])
    dv_dx, dv_dy = np.float32(inverse[1, 0]), np.float32(inverse[1, 1])
    jacobians = np.zeros((4, GRID_SIZE, GRID_SIZE), np.float32)
    for y in range(1, GRID_SIZE - 1):
        for x in range(1, GRID_SIZE - 1):
            # The negative gradient of H, in grid coordinates and then in image coordinates.
            weight = np.float32(-0.5) * smoothed_dirac(phi[y, x])
            gradient_u = weight * (phi[y, x + 1] - phi[y, x - 1])
            gradient_v = weight * (phi[y + 1, x] - phi[y - 1, x])
            gradient_x = du_dx * gradient_u + dv_dx * gradient_v
            gradient_y = du_dy * gradient_u + dv_dy * gradient_v
            # The cell's displacement in pixels for one unit of scale change.
            u = (x - GRID_CENTRE) * 2 / MASK_SIZE
            v = (y - GRID_CENTRE) * 2 / MASK_SIZE
            radial_x = pose[0, 0] * u + pose[0, 1] * v
            radial_y = pose[1, 0] * u + pose[1, 1] * v
            jacobians[0, y, x] = gradient_x * cell_size
            jacobians[1, y, x] = gradient_y * cell_size
            jacobians[2, y, x] = gradient_x * radial_x + gradient_y * radial_y
            jacobians[3, y, x] = gradient_y * radial_x - gradient_x * radial_y
    return jacobians


@kernel
def build_normal_equations(phi: LevelSet, jacobians: FloatArray, posteriors: Posteriors) -> FloatArray:
    """Return the (4, 5) augmented matrix [sum (Pf / H + Pb / (1 - H)) J'J / 2P | sum (Pf - Pb) J' / P]."""
    flat_phi = phi.ravel()
    flat_jacobians = jacobians.reshape(4, -1)
    foreground, background = posteriors[0].ravel(), posteriors[1].ravel()
    hessian_weights = np.empty(GRID_SIZE**2, np.float32)
    gradient_weights = np.empty(GRID_SIZE**2, np.float32)
    for cell in range(GRID_SIZE**2):
        h = smoothed_heaviside(flat_phi[cell])
        inverse_p = ONE / (h * foreground[cell] + (ONE - h) * background[cell])
        ratio_sum = foreground[cell] / max(h, MIN_HEAVISIDE) + background[cell] / max(ONE - h, MIN_HEAVISIDE)
        gradient_weight = (foreground[cell] - background[cell]) * inverse_p
        hessian_weights[cell] = np.float32(0.5) * ratio_sum * inverse_p
        gradient_weights[cell] = gradient_weight
    system = np.empty((4, 5))
    for i in range(4):
        for j in range(i + 1):
            total = np.float32(0)
            for cell in range(GRID_SIZE**2):
                total += hessian_weights[cell] * flat_jacobians[i, cell] * flat_jacobians[j, cell]
            system[i, j] = system[j, i] = total
        total = np.float32(0)
        for cell in range(GRID_SIZE**2):
            total += gradient_weights[cell] * flat_jacobians[i, cell]
        system[i, 4] = total
    return system


@kernel
def _solve_damped_step(system: FloatArray, motion: SimilarityParameters, stiffness: float) -> SimilarityParameters:
    """Solve (A + (DAMPING_WEIGHT + `stiffness`) I) step = b - `stiffness` `motion`, overwriting `system` = [A | b].

    The matrix is positive definite, so Gauss-Jordan elimination needs no pivoting.
    """
    for i in range(4):
        system[i, i] += DAMPING_WEIGHT + stiffness
        system[i, 4] -= stiffness * motion[i]
    for i in range(4):
        for j in range(4):
            factor = 0.0 if j == i else system[j, i] / system[i, i]
            for k in range(5):
                system[j, k] -= factor * system[i, k]
    step = np.empty(4)
    for i in range(4):
        step[i] = system[i, 4] / system[i, i]
    return step


@kernel
def register_pose(
    phi: LevelSet, predicted_pose: Pose, bins: BinImage, histograms: Histograms, stiffness: float
) -> Pose:
    """Return the pose near `predicted_pose` that maximises sum log P - `stiffness` |motion|^2 / 2.

    The optimiser is damped Gauss-Newton. It halves a step that does not raise the objective.
    """
    foreground_fraction = compute_foreground_fraction(phi)
    jacobians = compute_jacobians(phi, predicted_pose)
    posteriors = compute_posteriors(sample_bins(bins, predicted_pose), histograms, foreground_fraction)
    best_objective = compute_log_posterior(phi, posteriors)
    motion = np.zeros(4)
    trial_motion = np.zeros(4)
    step = _solve_damped_step(build_normal_equations(phi, jacobians, posteriors), motion, stiffness)
    for _ in range(MAX_ITERATION_COUNT):
        squared_step = squared_motion = 0.0
        for i in range(4):
            trial_motion[i] = motion[i] + step[i]
            squared_step += step[i] ** 2
            squared_motion += trial_motion[i] ** 2
        if not squared_step > CONVERGENCE_STEP_CELLS**2:  # The negation also stops on NaN.
            break
        trial_pose = apply_similarity_transform(predicted_pose, trial_motion)
        posteriors = compute_posteriors(sample_bins(bins, trial_pose), histograms, foreground_fraction)
        objective = compute_log_posterior(phi, posteriors) - stiffness * squared_motion / 2
        if objective > best_objective:
            best_objective = objective
            motion, trial_motion = trial_motion, motion  # Swap the buffers instead of copying.
            step = _solve_damped_step(build_normal_equations(phi, jacobians, posteriors), motion, stiffness)
        else:
            for i in range(4):
                step[i] /= 2
    return apply_similarity_transform(predicted_pose, motion)
