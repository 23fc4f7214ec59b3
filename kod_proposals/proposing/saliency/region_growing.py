"""From saliency maps to regions: seeded region growing, superpixel selection and non-maximum suppression."""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, FloatArray, Indices, IntArray, Masks
from kod_proposals.core.jit import kernel
from kod_proposals.masks import MASK_SIZE
from kod_proposals.proposing.saliency.superpixels import LabelImage

Memberships: TypeAlias = BoolArray
"""(N, superpixel count) bool: which superpixels belong to each region."""

MIN_COVERED_FRACTION = 0.3  # Of a superpixel's area, for it to join a blob's region.
DUPLICATE_OVERLAP_THRESHOLD = 0.8  # The intersection, as a fraction of the larger region.
MAX_COORDINATE_PX = 1 << 30


@kernel
def _grow_blob(
    saliency: FloatArray, seed: int, threshold_fraction: float, is_visited: BoolArray, blob: IntArray
) -> int:
    """Flood-fill from `seed` over the pixels with `threshold_fraction` <= saliency / seed's saliency <= 1.

    Write their flat indices to `blob` and return their count. The buffer `is_visited` is all False before and after.
    """
    height, width = saliency.shape
    values = saliency.ravel()
    peak = values[seed]
    blob[0] = seed
    is_visited[seed] = True
    expanded_count = 0
    pixel_count = 1
    while expanded_count < pixel_count:
        pixel = np.int64(blob[expanded_count])
        x = pixel % width
        expanded_count += 1
        for neighbour in (pixel - (x > 0), pixel + (x < width - 1), pixel - width, pixel + width):
            if (
                0 <= neighbour < height * width
                and not is_visited[neighbour]
                and threshold_fraction * peak <= values[neighbour] <= peak
            ):
                blob[pixel_count] = neighbour
                is_visited[neighbour] = True
                pixel_count += 1
    for pixel in blob[:pixel_count]:
        is_visited[pixel] = False
    return pixel_count


@kernel
def grow_salient_regions(
    saliency: FloatArray,
    seeds: Indices,
    threshold_fractions: FloatArray,
    labels: LabelImage,
    superpixel_areas: IntArray,
) -> tuple[Memberships, FloatArray]:
    """Grow one blob for each seed and threshold. Return the superpixels that each covers, and its mean saliency.

    `seeds` are flat indices into `saliency`, which may have a lower resolution than `labels`.
    """
    height, width = saliency.shape
    row_bounds = np.arange(height + 1) * labels.shape[0] // height
    column_bounds = np.arange(width + 1) * labels.shape[1] // width
    threshold_count = len(threshold_fractions)
    memberships = np.zeros((len(seeds) * threshold_count, len(superpixel_areas)), np.bool_)
    mean_saliencies = np.zeros(len(memberships))
    is_visited = np.zeros(saliency.size, np.bool_)
    blob = np.empty(saliency.size, np.uint32)
    covered_areas = np.zeros(len(superpixel_areas), np.int32)
    for region in range(len(memberships)):
        seed = seeds[region // threshold_count]
        pixel_count = _grow_blob(saliency, seed, threshold_fractions[region % threshold_count], is_visited, blob)
        for pixel in blob[:pixel_count]:
            y, x = divmod(np.int64(pixel), width)
            mean_saliencies[region] += saliency[y, x] / pixel_count
            for row in range(row_bounds[y], row_bounds[y + 1]):
                for column in range(column_bounds[x], column_bounds[x + 1]):
                    covered_areas[labels[row, column]] += 1
        for label in range(len(superpixel_areas)):
            memberships[region, label] = covered_areas[label] >= MIN_COVERED_FRACTION * superpixel_areas[label]
            covered_areas[label] = 0
    return memberships, mean_saliencies


@kernel
def compute_superpixel_extents(labels: LabelImage, label_count: int) -> IntArray:
    """Return (`label_count`, 4): the left, top, right and bottom of each superpixel. The last two are exclusive."""
    extents = np.zeros((label_count, 4), np.int32)
    extents[:, :2] = max(labels.shape)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            extents[label, 0] = min(extents[label, 0], x)
            extents[label, 1] = min(extents[label, 1], y)
            extents[label, 2] = max(extents[label, 2], x + 1)
            extents[label, 3] = y + 1
    return extents


@kernel
def select_distinct_regions(
    memberships: Memberships,
    order: Indices,
    superpixel_areas: IntArray,
    extents: IntArray,
    min_side_px: float,
    max_count: int,
) -> tuple[Indices, Boxes]:
    """Select regions greedily in `order`, skipping thin ones and duplicates of a selected one.

    Return the selected rows of `memberships`, and their boxes in pixels of the label image.
    """
    selected = np.empty(max_count, np.int64)
    selected_areas = np.empty(max_count)
    boxes = np.empty((max_count, 4))
    region_labels = np.empty(len(superpixel_areas), np.int64)
    selected_count = 0
    for region in order:
        if selected_count == max_count:
            break
        label_count = area = 0
        left = top = MAX_COORDINATE_PX
        right = bottom = 0
        for label in range(len(superpixel_areas)):
            if memberships[region, label]:
                region_labels[label_count] = label
                label_count += 1
                area += superpixel_areas[label]
                left = min(left, extents[label, 0])
                top = min(top, extents[label, 1])
                right = max(right, extents[label, 2])
                bottom = max(bottom, extents[label, 3])
        if min(right - left, bottom - top) < min_side_px:
            continue
        for index in range(selected_count):
            intersection = 0
            for label in region_labels[:label_count]:
                intersection += superpixel_areas[label] * memberships[selected[index], label]
            if intersection > DUPLICATE_OVERLAP_THRESHOLD * max(area, selected_areas[index]):
                break
        else:
            selected[selected_count] = region
            selected_areas[selected_count] = area
            boxes[selected_count, 0] = left
            boxes[selected_count, 1] = top
            boxes[selected_count, 2] = right - left
            boxes[selected_count, 3] = bottom - top
            selected_count += 1
    return selected[:selected_count], boxes[:selected_count]


@kernel
def rasterise_region_masks(memberships: Memberships, boxes: Boxes, labels: LabelImage) -> Masks:
    """Return each region's mask over its box, which is in pixels of `labels`."""
    masks = np.empty((len(boxes), MASK_SIZE, MASK_SIZE), np.bool_)
    for region in range(len(boxes)):
        x, y, width, height = boxes[region, 0], boxes[region, 1], boxes[region, 2], boxes[region, 3]
        for row in range(MASK_SIZE):
            for column in range(MASK_SIZE):
                label = labels[int(y + (row + 0.5) * height / MASK_SIZE), int(x + (column + 0.5) * width / MASK_SIZE)]
                masks[region, row, column] = memberships[region, label]
    return masks
