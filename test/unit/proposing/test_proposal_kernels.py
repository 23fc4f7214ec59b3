"""Each proposal kernel against a NumPy reference of its formula."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from kod_proposals.core.boxes import iou
from kod_proposals.masks import MASK_SIZE
from kod_proposals.proposing.learned.decoding import (
    FIRST_BASIS_CHANNEL,
    FIRST_COEFFICIENT_CHANNEL,
    MASK_BASIS_COUNT,
    POOLING_FRACTIONS,
    decode_boxes,
    decode_masks,
    pool_embeddings,
    suppress_with_box_voting,
)
from kod_proposals.proposing.saliency.region_growing import (
    compute_superpixel_extents,
    grow_salient_regions,
    rasterise_region_masks,
    select_distinct_regions,
)
from kod_proposals.proposing.saliency.superpixels import WEIGHT_STEPS_PER_GREY_LEVEL, segment_superpixels

RANDOM_GENERATORS = st.integers(0, 10**6).map(np.random.default_rng)
CHANNEL_COUNT = FIRST_BASIS_CHANNEL + 4 * MASK_BASIS_COUNT


def list_sorted_edges(image):
    """Return (weight, pixel, neighbour) for each edge of the 4-connected grid, in ascending order."""
    height, width = image.shape[:2]
    edges = []
    for y, x in np.ndindex(height, width):
        for neighbour in ((y, x + 1), (y + 1, x)):
            if neighbour[0] < height and neighbour[1] < width:
                steps = int(np.linalg.norm(image[y, x] - image[neighbour]) * WEIGHT_STEPS_PER_GREY_LEVEL + 0.5)
                edges.append((steps / WEIGHT_STEPS_PER_GREY_LEVEL, (y, x), neighbour))
    return sorted(edges)


def compute_reference_superpixels(image, scale, min_area):
    labels = np.arange(image[..., 0].size).reshape(image.shape[:2])
    edges = list_sorted_edges(image)
    internal_weights = {}
    for is_second_pass in (False, True):
        for weight, pixel, neighbour in edges:
            a, b = labels[pixel], labels[neighbour]
            areas = {label: (labels == label).sum() for label in (a, b)}
            if is_second_pass:
                should_merge = min(areas.values()) < min_area
            else:
                should_merge = all(weight <= internal_weights.get(label, 0) + scale / areas[label] for label in areas)
            if a != b and should_merge:
                labels[labels == b] = a
                internal_weights[a] = weight
    return labels


def sample_bilinearly(maps, x, y):
    """Sample (C, H, W) `maps`, whose element (0, 0) lies at (0.5, 0.5). Channels are the result's last axis."""
    samples = [ndimage.map_coordinates(channel, [y - 0.5, x - 0.5], order=1, mode="nearest") for channel in maps]
    return np.stack(samples, -1)


@given(RANDOM_GENERATORS)
def test_superpixels_match_the_reference(rng):
    image = rng.integers(0, 30, (rng.integers(1, 9), rng.integers(1, 9), 3)).astype(np.float32)
    labels, label_count = segment_superpixels(image, 20.3, 3)
    expected = compute_reference_superpixels(image, 20.3, 3)
    assert len(set(zip(labels.flat, expected.flat, strict=True))) == label_count == len(np.unique(expected))
    assert len(np.unique(labels)) == label_count


@given(RANDOM_GENERATORS)
def test_blobs_grow_between_the_thresholds_and_select_covered_superpixels(rng):
    saliency = rng.uniform(1, 2, (6, 7)).astype(np.float32)
    labels = rng.integers(0, 20, (12, 14), np.int32)
    areas = np.bincount(labels.ravel()).clip(1)
    seed = rng.integers(saliency.size)
    peak = saliency.flat[seed]
    fractions = np.array([0.6, 0.7])
    memberships, mean_saliencies = grow_salient_regions(saliency, np.array([seed]), fractions, labels, areas)
    for fraction, membership, mean_saliency in zip(fractions, memberships, mean_saliencies, strict=True):
        components, _ = ndimage.label((saliency >= fraction * peak) & (saliency <= peak))
        blob = components == components.flat[seed]
        covered_areas = np.bincount(labels[np.kron(blob, np.ones((2, 2), bool))], minlength=len(areas))
        assert np.array_equal(membership, covered_areas >= 0.3 * areas)
        assert np.isclose(mean_saliency, saliency[blob].mean())


def select_random_regions(rng):
    """Select among 12 random unions of 3x3 square superpixels. Return the inputs, then the selected rows and boxes."""
    labels = np.kron(np.arange(9, dtype=np.int32).reshape(3, 3), np.ones((8, 8), np.int32))
    memberships = rng.random((12, 9)) < 0.8
    extents = compute_superpixel_extents(labels, 9)
    selected, boxes = select_distinct_regions(memberships, np.arange(12), np.full(9, 64), extents, 1.0, 12)
    return labels, memberships, selected, boxes


@given(RANDOM_GENERATORS)
def test_regions_are_suppressed_only_by_mutual_overlap(rng):
    labels, memberships, selected, _ = select_random_regions(rng)
    regions = memberships[:, labels]
    expected = []
    for row, region in enumerate(regions):
        if all((region & other).sum() <= 0.8 * max(region.sum(), other.sum()) for other in regions[expected]):
            expected.append(row)
    assert selected.tolist() == expected


@given(RANDOM_GENERATORS)
def test_boxes_and_masks_match_their_regions(rng):
    labels, memberships, selected, boxes = select_random_regions(rng)
    masks = rasterise_region_masks(memberships[selected], boxes, labels)
    for region, box, mask in zip(memberships[selected][:, labels], boxes, masks, strict=True):
        rows, columns = ndimage.find_objects(region.astype(int))[0]
        assert box.tolist() == [columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start]
        assert np.isclose(mask.mean(), region[rows, columns].mean())


@given(RANDOM_GENERATORS)
def test_decoded_boxes_match_the_reference(rng):
    cells = rng.normal(size=(4, 5, CHANNEL_COUNT)).astype(np.float32)
    boxes, scores = decode_boxes(cells)
    centres = (np.indices((4, 5))[::-1].reshape(2, -1).T + 0.5) * 8
    distances = np.exp(cells[..., 1:5]).reshape(-1, 4) * 8
    top_left = (centres - distances[:, :2]).clip(0)
    bottom_right = np.minimum(centres + distances[:, 2:], (40, 32))
    assert np.allclose(boxes, np.hstack([top_left, bottom_right - top_left]), atol=1e-4)
    assert np.allclose(scores, special.expit(cells[..., 0]).ravel(), atol=1e-6)


def test_box_voting_averages_duplicates_and_decays_overlapping_scores():
    boxes = np.array([[0.0, 0, 10, 10], [1, 0, 10, 10], [5, 0, 10, 10], [50, 0, 5, 5]])
    scores = np.array([4.0, 3, 2, 1])
    selected, voted_boxes, decayed_scores = suppress_with_box_voting(boxes, scores, np.arange(4), 9)
    assert selected.tolist() == [0, 2, 3]
    assert np.allclose(voted_boxes, [[9 / 25, 0, 10, 10], boxes[2], boxes[3]])
    assert np.allclose(decayed_scores, [4, 2 * np.exp(-(iou(boxes[0], boxes[2])[0, 0] ** 2)), 1])


@given(RANDOM_GENERATORS)
def test_masks_are_linear_combinations_of_the_bases(rng):
    cells = rng.normal(size=(8, 8, CHANNEL_COUNT)).astype(np.float32)
    cell_index = 3
    coefficients = cells[0, cell_index, FIRST_COEFFICIENT_CHANNEL:FIRST_BASIS_CHANNEL]
    # With these, the mask touches all sides and is not stretched.
    bias = 1
    radial_weight = 0.3
    coefficients[MASK_BASIS_COUNT:] = bias, radial_weight
    box = np.array([*rng.uniform(0, 10, 2), *rng.uniform(40, 54, 2)])
    bases = cells[..., FIRST_BASIS_CHANNEL:].reshape(8, 8, 2, 2, -1).transpose(4, 0, 2, 1, 3).reshape(-1, 16, 16)
    v, u = (np.indices((MASK_SIZE, MASK_SIZE)) + 0.5) / MASK_SIZE
    samples = sample_bilinearly(bases, (box[0] + u * box[2]) / 4, (box[1] + v * box[3]) / 4)
    logits = samples @ coefficients[:MASK_BASIS_COUNT] + bias + radial_weight * ((2 * u - 1) ** 2 + (2 * v - 1) ** 2)
    expected = logits >= min(0, logits.mean())
    (mask,) = decode_masks(cells, np.array([cell_index]), box[None])
    assert (mask == expected).mean() > 0.995


@given(RANDOM_GENERATORS)
def test_pooled_embedding_matches_the_reference(rng):
    appearance = rng.normal(size=(4, 5, 6)).astype(np.float32)
    box = rng.uniform(1, 50, 4)
    u, v = np.meshgrid(POOLING_FRACTIONS, POOLING_FRACTIONS)
    samples = sample_bilinearly(appearance.transpose(2, 0, 1), (box[0] + u * box[2]) / 16, (box[1] + v * box[3]) / 16)
    total = samples.sum((0, 1))
    assert np.allclose(pool_embeddings(appearance, box[None])[0], total / np.linalg.norm(total), atol=1e-4)
