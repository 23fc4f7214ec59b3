"""The numba kernels that initialise, move, segment and measure the regions of a `TrackState`.

They take its columns as separate arrays and update them in place. Those that begin with `start` and `stop` process
that range of rows, so that `run_in_chunks` can divide the work between threads.
"""

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, FloatArray, Indices, Masks
from kod_proposals.core.jit import kernel
from kod_proposals.tracking.colour_model import (
    COLOUR_BIN_COUNT,
    BinImage,
    Histograms,
    compute_confidence,
    compute_posteriors,
    sample_bins,
    update_histograms,
)
from kod_proposals.tracking.features import (
    chi_squared_distance,
    compute_convexity,
    compute_symmetries,
    measure_region_colours,
    region_iou,
)
from kod_proposals.tracking.level_set import (
    apply_depth_prior,
    apply_shape_prior,
    compute_foreground_fraction,
    evolve_contour,
    register_pose,
)
from kod_proposals.tracking.object_frame import (
    BAND_HALF_WIDTH_CELLS,
    GRID_SIZE,
    AffineMatrices,
    LevelSets,
    Poses,
    assign_affine,
    clip_level_set,
    compose_affine,
    compute_contour_box,
    correct_drift,
    initialise_level_set,
    invert_affine,
    rasterise_level_set,
    redistance_level_set,
    resample_level_set,
)

# The correction of a track by its proposal.
TRACKED_SHAPE_WEIGHT = np.float32(0.3)  # The proposal's mask has the remaining weight.
CORRECTION_COLOUR_RATE = 0.3
CORRECTED_BOX_TOLERANCE_CELLS = 0.5  # How far segmentation may then move the contour out of the corrected box.


@kernel
def predict_poses(frame_motions: AffineMatrices, accumulated_motions: AffineMatrices, poses: Poses) -> None:
    """Apply the scene's motion over one frame to each region's pose and to its accumulated motion."""
    for row in range(len(frame_motions)):
        assign_affine(poses[row], compose_affine(frame_motions[row], poses[row]))
        assign_affine(accumulated_motions[row], compose_affine(frame_motions[row], accumulated_motions[row]))


@kernel
def extract_boxes_and_masks(
    poses: Poses, level_sets: LevelSets, width: float, height: float, boxes: Boxes, masks: Masks
) -> None:
    """Write each region's box and mask, clipped to a `width` x `height` image, to `boxes` and `masks`."""
    for row in range(len(poses)):
        compute_contour_box(level_sets[row], poses[row], width, height, boxes[row])
        rasterise_level_set(level_sets[row], poses[row], boxes[row], masks[row])


@kernel
def initialise_regions(
    start: int,
    stop: int,
    poses: Poses,
    level_sets: LevelSets,
    histograms: Histograms,
    masks: Masks,
    bins: BinImage,
    step_count: int,
) -> None:
    """Initialise each region's level set and histograms from its mask, then segment it for `step_count` steps."""
    for row in range(start, stop):
        phi = level_sets[row]
        initialise_level_set(masks[row], phi)
        cell_bins = sample_bins(bins, poses[row])
        update_histograms(phi, cell_bins, histograms[row], 1.0, 1.0)
        if step_count:
            posteriors = compute_posteriors(cell_bins, histograms[row], compute_foreground_fraction(phi))
            evolve_contour(phi, posteriors, step_count)
            update_histograms(phi, cell_bins, histograms[row], 1.0, 1.0)


@kernel
def register_regions(
    start: int, stop: int, poses: Poses, level_sets: LevelSets, histograms: Histograms, bins: BinImage, stiffness: float
) -> None:
    """Refine each region's pose with `register_pose`."""
    for row in range(start, stop):
        assign_affine(poses[row], register_pose(level_sets[row], poses[row], bins, histograms[row], stiffness))


@kernel
def correct_regions(
    start: int,
    stop: int,
    poses: Poses,
    level_sets: LevelSets,
    histograms: Histograms,
    rows: Indices,
    proposal_masks: Masks,
    new_poses: Poses,
    bins: BinImage,
) -> None:
    """Move the regions in `rows` to `new_poses`, and blend their proposals' masks and colours into them.

    `start` and `stop` index `rows`, `proposal_masks` and `new_poses`, which have one entry for each match.
    """
    tracked_phi = np.empty((GRID_SIZE, GRID_SIZE), np.float32)
    for match in range(start, stop):
        row = rows[match]
        phi = level_sets[row]
        pose = poses[row]
        resample_level_set(phi, compose_affine(invert_affine(pose), new_poses[match]), tracked_phi)
        assign_affine(pose, new_poses[match])
        initialise_level_set(proposal_masks[match], phi)
        for y in range(GRID_SIZE):
            for x in range(GRID_SIZE):
                phi[y, x] += TRACKED_SHAPE_WEIGHT * (max(tracked_phi[y, x], -BAND_HALF_WIDTH_CELLS) - phi[y, x])
        update_histograms(phi, sample_bins(bins, pose), histograms[row], CORRECTION_COLOUR_RATE, CORRECTION_COLOUR_RATE)


@kernel
def segment_regions(
    start: int,
    stop: int,
    poses: Poses,
    level_sets: LevelSets,
    histograms: Histograms,
    is_corrected: BoolArray,
    bins: BinImage,
    depth_bins: BinImage,
    step_count: int,
    shape_weight: float,
    depth_weight: float,
    foreground_rate: float,
    background_rate: float,
) -> None:
    """Evolve each contour by colour, shape and depth, then update its histograms and correct its drift.

    `depth_bins` is empty if there is no depth.
    """
    depth_histograms = np.zeros((2, COLOUR_BIN_COUNT + 1), np.float32)
    for row in range(start, stop):
        phi = level_sets[row]
        cell_bins = sample_bins(bins, poses[row])
        posteriors = compute_posteriors(cell_bins, histograms[row], compute_foreground_fraction(phi))
        if shape_weight:
            apply_shape_prior(phi, posteriors, shape_weight)
        if depth_bins.size:
            cell_depth_bins = sample_bins(depth_bins, poses[row])
            update_histograms(phi, cell_depth_bins, depth_histograms, 1.0, 1.0)
            apply_depth_prior(compute_posteriors(cell_depth_bins, depth_histograms, 0.5), posteriors, depth_weight)
        evolve_contour(phi, posteriors, step_count)
        if is_corrected[row]:  # Otherwise the contour would leak into a neighbour of similar colour.
            clip_level_set(phi, CORRECTED_BOX_TOLERANCE_CELLS)
        if shape_weight:  # The shape prior steepens phi faster than the regulariser flattens it.
            redistance_level_set(phi)
        update_histograms(phi, cell_bins, histograms[row], foreground_rate, background_rate)
        correct_drift(phi, poses[row])


@kernel
def measure_features(
    start: int,
    stop: int,
    poses: Poses,
    level_sets: LevelSets,
    histograms: Histograms,
    accumulated_motions: AffineMatrices,
    boxes: Boxes,
    previous_poses: Poses,
    previous_level_sets: LevelSets,
    bins: BinImage,
    previous_bins: BinImage,
    stiffness: float,
    region_features: FloatArray,
    colour_descriptors: FloatArray,
) -> None:
    """Fill `region_features`, whose columns are REGION_FEATURE_NAMES, and `colour_descriptors`.

    The backward features register each region on the previously measured frame, and compare it with the region there.
    """
    previous_phi = np.empty((GRID_SIZE, GRID_SIZE), np.float32)
    for row in range(start, stop):
        phi = level_sets[row]
        pose = poses[row]
        model = histograms[row]
        cell_bins = sample_bins(bins, pose)
        predicted_backward_pose = compose_affine(invert_affine(accumulated_motions[row]), pose)
        backward_pose = register_pose(phi, predicted_backward_pose, previous_bins, model, stiffness)
        backward_to_previous = compose_affine(invert_affine(previous_poses[row]), backward_pose)
        resample_level_set(previous_level_sets[row], backward_to_previous, previous_phi)

        features = region_features[row]
        features[0] = np.log(max(boxes[row, 2], 1.0))
        features[1] = np.log(max(boxes[row, 3], 1.0))
        features[2] = features[0] - features[1]
        features[3] = chi_squared_distance(model[0], model[1])
        features[4], features[5] = compute_symmetries(phi, pose, cell_bins)
        features[6] = compute_convexity(phi)
        features[7] = np.log(1.0 + measure_region_colours(phi, cell_bins, colour_descriptors[row]))
        features[8] = compute_confidence(phi, cell_bins, model)
        features[9] = compute_confidence(phi, sample_bins(previous_bins, backward_pose), model)
        features[10] = region_iou(phi, previous_phi)
