"""Each tracking kernel against a NumPy reference of its formula, or against a case with a known result."""

from typing import NamedTuple

import numpy as np
from helpers.synthetic_images import draw_ellipses, make_background
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.morphology import convex_hull_image

from kod_proposals.core.boxes import to_boxes
from kod_proposals.core.images import THUMBNAIL_STRIDE_PX
from kod_proposals.masks import DEFAULT_MASK
from kod_proposals.tracking.colour_model import (
    COLOUR_BIN_COUNT,
    LIKELIHOOD_FLOOR,
    OUTSIDE_IMAGE_BIN,
    compute_confidence,
    compute_posteriors,
    quantise_colours,
    sample_bins,
    update_histograms,
)
from kod_proposals.tracking.features import (
    COARSE_BIN_COUNT,
    COARSE_BIN_LOOKUP,
    chi_squared_distance,
    compute_convexity,
    compute_symmetries,
    measure_region_colours,
    region_iou,
)
from kod_proposals.tracking.level_set import (
    apply_similarity_transform,
    build_normal_equations,
    compute_foreground_fraction,
    compute_jacobians,
    compute_log_posterior,
    evolve_contour,
    register_pose,
)
from kod_proposals.tracking.motion_estimation import fit_local_transforms
from kod_proposals.tracking.object_frame import (
    BAND_HALF_WIDTH_CELLS,
    GRID_CENTRE,
    GRID_SIZE,
    MAX_DISTANCE_CELLS,
    compose_affine,
    compute_box_poses,
    compute_contour_box,
    correct_drift,
    initialise_level_set,
    invert_affine,
    rasterise_level_set,
    redistance_level_set,
    resample_level_set,
)

RANDOM_GENERATORS = st.integers(0, 10**6).map(np.random.default_rng)
USED_BIN_COUNT = 30
GRID_SHAPE = (GRID_SIZE, GRID_SIZE)
V, U = np.indices(GRID_SHAPE) - GRID_CENTRE
DISC = np.hypot(U, V) < 11


class Region(NamedTuple):
    """A level set with its colours and colour model, and the reference values of H, (Pf, Pb) and P."""

    phi: np.ndarray
    cell_bins: np.ndarray
    histograms: np.ndarray
    h: np.ndarray
    posteriors: np.ndarray
    p: np.ndarray


def compute_reference_heaviside(phi):
    t = np.clip(phi / BAND_HALF_WIDTH_CELLS, -1, 1)
    return 0.5 + 0.75 * t - 0.25 * t**3


def compute_reference_dirac(phi):
    phi = phi.astype(float)
    return (compute_reference_heaviside(phi + 1e-5) - compute_reference_heaviside(phi - 1e-5)) / 2e-5


def transform_grid(transform):
    """Return (2, GRID_SIZE, GRID_SIZE): the image of each cell's centre under a 2x3 transform."""
    return np.tensordot(transform, [U, V, np.ones_like(U)], 1)


def make_disc_level_set(radius):
    return (radius - np.hypot(U, V)).astype(np.float32)


def make_random_level_set(rng):
    noise = 12 * ndimage.gaussian_filter(rng.normal(size=GRID_SHAPE), 3)
    return (rng.uniform(6, 9) - np.hypot(U, V) + noise).astype(np.float32)


def make_random_region(rng):
    phi = make_random_level_set(rng)
    cell_bins = rng.integers(0, USED_BIN_COUNT, GRID_SHAPE).astype(np.uint16)
    histograms = np.zeros((2, COLOUR_BIN_COUNT + 1), np.float32)
    histograms[:, :USED_BIN_COUNT] = rng.dirichlet(np.ones(USED_BIN_COUNT), 2)
    h = compute_reference_heaviside(phi)
    likelihoods = histograms[:, cell_bins] + LIKELIHOOD_FLOOR
    posteriors = likelihoods / (h.sum() * likelihoods[0] + (1 - h).sum() * likelihoods[1])
    return Region(phi, cell_bins, histograms, h, posteriors, h * posteriors[0] + (1 - h) * posteriors[1])


def make_random_pose(rng):
    linear_part = np.eye(2) * rng.uniform(0.5, 3, 2) + rng.normal(0, 0.2, (2, 2))
    return np.column_stack([linear_part, rng.uniform(-20, 90, 2)])


def compute_kernel_posteriors(region):
    return compute_posteriors(region.cell_bins, region.histograms, compute_foreground_fraction(region.phi))


@given(RANDOM_GENERATORS)
def test_sampled_bins_match_the_reference_inside_and_outside_the_image(rng):
    height, width = 50, 70
    image = rng.integers(0, 256, (height, width, 3), np.uint8)
    pose = make_random_pose(rng)
    bins = (image.astype(int) * 12 // 256) @ (144, 12, 1)
    x, y = np.floor(transform_grid(pose)).astype(int)
    is_in_image = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    expected = np.where(is_in_image, bins[y % height, x % width], OUTSIDE_IMAGE_BIN)
    assert np.array_equal(sample_bins(quantise_colours(image), pose), expected)


@given(RANDOM_GENERATORS)
def test_posteriors_match_the_reference(rng):
    region = make_random_region(rng)
    posteriors = compute_kernel_posteriors(region)
    assert np.allclose(posteriors / GRID_SIZE**2, region.posteriors, rtol=1e-3)
    assert np.isclose(compute_log_posterior(region.phi, posteriors), np.log(region.p * GRID_SIZE**2).sum(), atol=0.01)


@given(RANDOM_GENERATORS)
def test_confidence_matches_the_reference(rng):
    region = make_random_region(rng)
    foreground = region.posteriors[0] / region.posteriors.sum(0)
    expected = (foreground[region.phi > 0].mean() + 1 - foreground[region.phi <= 0].mean()) / 2
    assert np.isclose(compute_confidence(region.phi, region.cell_bins, region.histograms), expected)


@given(RANDOM_GENERATORS)
def test_histogram_update_is_a_moving_average(rng):
    region = make_random_region(rng)
    current_histograms = [
        np.bincount(region.cell_bins.ravel(), weights.ravel(), COLOUR_BIN_COUNT + 1) / weights.sum()
        for weights in (region.h, 1 - region.h)
    ]
    expected = region.histograms + np.array([[0.02], [0.025]]) * (current_histograms - region.histograms)
    update_histograms(region.phi, region.cell_bins, region.histograms, 0.02, 0.025)
    assert np.allclose(region.histograms, expected, atol=1e-5)


@given(RANDOM_GENERATORS)
def test_segmentation_step_matches_the_reference(rng):
    region = make_random_region(rng)
    phi = region.phi
    gradient_y, gradient_x = np.gradient(phi)
    magnitude = np.sqrt(gradient_y**2 + gradient_x**2 + 2.5e-7)
    curvature = np.gradient(gradient_x / magnitude, axis=1) + np.gradient(gradient_y / magnitude, axis=0)
    data_term = (compute_reference_dirac(phi) * (region.posteriors[0] - region.posteriors[1]) / region.p).clip(-1, 1)
    expected = phi + data_term + (ndimage.laplace(phi) - curvature) / 50
    evolve_contour(phi, compute_kernel_posteriors(region), 1)
    assert np.allclose(phi[2:-2, 2:-2], expected[2:-2, 2:-2], atol=2e-3)


@given(RANDOM_GENERATORS)
def test_jacobians_match_the_numerical_gradient(rng):
    pose = make_random_pose(rng)
    radius = 9

    def compute_heaviside_after(motion):
        moved_pose = apply_similarity_transform(pose, motion)
        u, v = transform_grid(compose_affine(invert_affine(moved_pose), pose))
        return compute_reference_heaviside(radius - np.hypot(u, v))

    jacobians = compute_jacobians(make_disc_level_set(radius), pose)
    for jacobian, step in zip(jacobians, 1e-4 * np.eye(4), strict=True):
        expected = (compute_heaviside_after(step) - compute_heaviside_after(-step)) / 2e-4
        assert np.allclose(jacobian, expected, atol=0.02)


@given(RANDOM_GENERATORS)
def test_normal_equations_match_the_reference(rng):
    region = make_random_region(rng)
    foreground, background = region.posteriors
    jacobians = compute_jacobians(region.phi, make_random_pose(rng))
    weights = (foreground / region.h.clip(0.05) + background / (1 - region.h).clip(0.05)) / (2 * region.p)
    hessian = np.einsum("yx,iyx,jyx->ij", weights, jacobians, jacobians)
    gradient = np.einsum("yx,iyx->i", (foreground - background) / region.p, jacobians)
    system = build_normal_equations(region.phi, jacobians, region.posteriors.astype(np.float32))
    assert np.allclose(system, np.column_stack([hessian, gradient]), rtol=1e-3, atol=1e-2)


def test_registration_recovers_translation_scale_and_rotation():
    box = (40, 70, 120, 60)
    bins = quantise_colours(draw_ellipses(make_background(200, 200), [box]))
    true_pose = compute_box_poses(to_boxes(box))[0]
    phi = make_disc_level_set(12)
    histograms = np.zeros((2, COLOUR_BIN_COUNT + 1), np.float32)
    update_histograms(phi, sample_bins(bins, true_pose), histograms, 1.0, 1.0)
    pose = apply_similarity_transform(true_pose, np.array([1.5, -1, 0.8, 1.5]))
    for _ in range(3):
        pose = register_pose(phi, pose, bins, histograms, 0.0)
    assert np.allclose(pose[:, 2], true_pose[:, 2], atol=1)
    assert np.allclose(pose[:, :2], true_pose[:, :2], atol=0.2)


@given(RANDOM_GENERATORS)
def test_redistancing_approximates_the_euclidean_distance(rng):
    phi = 3 * make_random_level_set(rng)
    mask = phi > 0
    expected = np.where(mask, ndimage.distance_transform_edt(mask) - 0.5, 0.5 - ndimage.distance_transform_edt(~mask))
    redistance_level_set(phi)
    assert np.array_equal(phi > 0, mask)
    assert np.allclose(phi, expected.clip(-MAX_DISTANCE_CELLS, MAX_DISTANCE_CELLS), atol=0.95)


@given(RANDOM_GENERATORS)
def test_resampling_is_bilinear(rng):
    phi = make_random_level_set(rng)
    transform = make_random_pose(rng) * (0.3, 0.3, 0.01)
    resampled = np.empty(GRID_SHAPE, np.float32)
    resample_level_set(phi, transform, resampled)
    u, v = transform_grid(transform) + GRID_CENTRE
    assert np.allclose(resampled, ndimage.map_coordinates(phi, [v, u], order=1, cval=-MAX_DISTANCE_CELLS), atol=1e-4)


def make_default_region(box):
    """Return the level set and the pose of DEFAULT_MASK in `box`."""
    phi = np.empty(GRID_SHAPE, np.float32)
    initialise_level_set(DEFAULT_MASK, phi)
    return phi, compute_box_poses(to_boxes(box))[0]


def test_box_and_mask_survive_a_round_trip_through_the_grid():
    phi, pose = make_default_region((10, 20, 96, 30))
    box = np.empty(4)
    mask = np.empty_like(DEFAULT_MASK)
    compute_contour_box(phi, pose, 640.0, 480.0, box)
    rasterise_level_set(phi, pose, box, mask)
    assert np.allclose(box, (10, 20, 96, 30))
    assert np.array_equal(mask, DEFAULT_MASK)


def test_contour_box_is_clipped_to_the_image():
    phi, pose = make_default_region((10, 20, 96, 30))
    box = np.empty(4)
    compute_contour_box(phi, pose, 60.0, 480.0, box)
    assert np.allclose(box, (10, 20, 50, 30))


def test_drift_correction_restores_the_margin_without_moving_the_region():
    phi = (6 - np.hypot(U - 5, V + 3)).astype(np.float32)
    pose = np.array([[2.0, 0, 100], [0, 2, 100]])
    correct_drift(phi, pose)
    assert np.allclose(pose, [[1, 0, 110], [0, 1, 94]], atol=0.1)
    assert region_iou(phi, make_disc_level_set(12)) > 0.9


@given(RANDOM_GENERATORS)
def test_chi_squared_distance_normalises_its_histograms(rng):
    first, second = make_random_region(rng).histograms
    expected = ((first - second)[:USED_BIN_COUNT] ** 2 / (first + second)[:USED_BIN_COUNT]).sum() / 2
    assert np.isclose(chi_squared_distance(3 * first, second), expected, atol=1e-5)


@given(RANDOM_GENERATORS)
def test_convexity_matches_scikit_image(rng):
    phi = make_random_level_set(rng)
    mask = phi > 0
    assert np.isclose(compute_convexity(phi), mask.sum() / convex_hull_image(mask, offset_coordinates=False).sum())


@given(RANDOM_GENERATORS)
def test_region_iou_matches_the_reference(rng):
    first = make_random_level_set(rng)
    second = make_random_level_set(rng)
    expected = ((first > 0) & (second > 0)).sum() / ((first > 0) | (second > 0)).sum()
    assert np.isclose(region_iou(first, second), expected)


@given(RANDOM_GENERATORS)
def test_region_colours_match_the_reference(rng):
    region = make_random_region(rng)
    region_bins = region.cell_bins[region.phi > 0]
    descriptor = np.empty(COARSE_BIN_COUNT, np.float32)
    assert measure_region_colours(region.phi, region.cell_bins, descriptor) == len(np.unique(region_bins))
    expected = np.bincount(COARSE_BIN_LOOKUP[region_bins], minlength=COARSE_BIN_COUNT) / len(region_bins)
    assert np.allclose(descriptor**2, expected)


def measure_symmetries(mask, colours):
    """Return the symmetries of a region, given each cell's colour as a number from 0 to 1."""
    phi = np.where(mask, 1, -1).astype(np.float32)
    return compute_symmetries(phi, np.eye(2, 3), (1700 * colours).astype(np.uint16))


def test_two_coloured_disc_is_symmetric():
    region_symmetry, colour_distance = measure_symmetries(DISC, U > 0)
    assert region_symmetry > 0.95
    assert colour_distance < 0.01


def test_spiral_has_low_region_symmetry():
    spiral = DISC & (np.sin(3 * np.arctan2(V, U) + 0.5 * np.hypot(U, V)) > 0)
    region_symmetry, _ = measure_symmetries(spiral, U > 0)
    assert region_symmetry < 0.6


def test_four_coloured_disc_has_low_colour_symmetry():
    _, colour_distance = measure_symmetries(DISC, (V > 0) / 2 + (U > 0) / 3)
    assert colour_distance > 0.2


def test_empty_region_has_no_symmetry():
    assert measure_symmetries(np.zeros(GRID_SHAPE, bool), U > 0) == (0, 1)


def test_local_transform_adds_a_regions_own_translation_to_the_camera_motion():
    camera = np.array([[1.02, 0.01, 4], [-0.01, 1.02, -2], [0, 0, 1]])
    y, x = (np.indices((30, 40)) + 0.5) * THUMBNAIL_STRIDE_PX
    flow = (np.tensordot(camera[:2], [x, y, np.ones_like(x)], 1) - [x, y]).transpose(1, 2, 0) / THUMBNAIL_STRIDE_PX
    flow[:, 20:] += np.array([6, 0]) / THUMBNAIL_STRIDE_PX
    # A static region, one in the moving half, and one outside the image.
    poses = compute_box_poses(to_boxes([[20, 50, 60, 60], [220, 50, 60, 60], [900, 0, 20, 20]]))
    expected = np.tile(camera[:2], (3, 1, 1))
    expected[1, 0, 2] += 6
    assert np.allclose(fit_local_transforms(np.ascontiguousarray(flow, np.float32), camera, poses), expected, atol=0.1)
