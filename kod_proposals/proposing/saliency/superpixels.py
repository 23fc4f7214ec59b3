"""Felzenszwalb and Huttenlocher's graph-based superpixels, on the 4-connected pixel grid."""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import FloatArray, IntArray
from kod_proposals.core.jit import inline_kernel, kernel

LabelImage: TypeAlias = IntArray
"""(H, W) int32: each pixel's superpixel, numbered from 0."""

# Edge weights are rounded to a quarter of a grey level, so that a counting sort can order them.
WEIGHT_STEPS_PER_GREY_LEVEL = 4
# Exceeds the largest colour distance, 255 sqrt(3). It is the weight of the edges that would leave the image.
MISSING_EDGE_WEIGHT = 442 * WEIGHT_STEPS_PER_GREY_LEVEL


@kernel
def _sort_edges(image: FloatArray) -> tuple[IntArray, IntArray]:
    """Return the edges in ascending order of weight, and the weights indexed by edge.

    Edge 2p joins the pixel with flat index p to its right neighbour, and edge 2p + 1 joins it to the one below.
    """
    height, width = image.shape[:2]
    weights = np.full(2 * height * width, MISSING_EDGE_WEIGHT, np.uint16)
    for y in range(height):
        for dy in range(2 if y + 1 < height else 1):
            dx = 1 - dy
            for x in range(width - dx):
                squared_distance = np.float32(0)
                for channel in range(3):
                    squared_distance += (image[y, x, channel] - image[y + dy, x + dx, channel]) ** 2
                weight = np.uint16(np.sqrt(squared_distance) * WEIGHT_STEPS_PER_GREY_LEVEL + 0.5)
                weights[2 * (y * width + x) + dy] = weight
    counts = np.zeros(MISSING_EDGE_WEIGHT + 2, np.uint32)
    for weight in weights:
        counts[weight + 1] += 1
    offsets = np.cumsum(counts)
    edge_count = offsets[MISSING_EDGE_WEIGHT]
    edges = np.empty(len(weights), np.uint32)
    for edge, weight in enumerate(weights):
        edges[offsets[weight]] = edge
        offsets[weight] += 1
    return edges[:edge_count], weights


@inline_kernel
def _find_root(parents: IntArray, pixel: int) -> int:
    """Return the root of `pixel` in the union-find forest `parents`, with path halving."""
    node = np.uint32(pixel)
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return int(node)


@kernel
def _label_components(parents: IntArray) -> tuple[IntArray, int]:
    """Number the trees of `parents` in order of their first pixels. Return each pixel's label, and the label count."""
    root_labels = np.full(len(parents), -1, np.int32)
    labels = np.empty(len(parents), np.int32)
    label_count = 0
    for pixel in range(len(parents)):
        root = _find_root(parents, pixel)
        if root_labels[root] < 0:
            root_labels[root] = label_count
            label_count += 1
        labels[pixel] = root_labels[root]
    return labels, label_count


@kernel
def segment_superpixels(image: FloatArray, scale: float, min_area: int) -> tuple[LabelImage, int]:
    """Segment a smoothed (H, W, 3) float32 image. Return the labels and their count.

    In ascending order of weight, an edge merges two components if weight <= Int(C) + `scale` / |C| for both, where
    Int(C) is the weight of the edge that last merged C. A second pass merges components smaller than `min_area`.
    """
    height, width = image.shape[:2]
    edges, weights = _sort_edges(image)
    parents = np.arange(height * width).astype(np.uint32)
    areas = np.ones(height * width, np.uint32)
    thresholds = np.full(height * width, scale * WEIGHT_STEPS_PER_GREY_LEVEL, np.float32)
    for is_second_pass in (False, True):
        remaining_count = 0
        for edge in edges:
            a = _find_root(parents, edge >> 1)
            b = _find_root(parents, (edge >> 1) + (width if edge & 1 else 1))
            if a == b:
                continue
            if is_second_pass:
                should_merge = min(areas[a], areas[b]) < min_area
            else:
                should_merge = weights[edge] <= min(thresholds[a], thresholds[b])
            if should_merge:
                if areas[a] < areas[b]:
                    a, b = b, a
                parents[b] = a
                areas[a] += areas[b]
                thresholds[a] = weights[edge] + scale * WEIGHT_STEPS_PER_GREY_LEVEL / areas[a]
            else:
                edges[remaining_count] = edge
                remaining_count += 1
        edges = edges[:remaining_count]
    labels, label_count = _label_components(parents)
    return labels.reshape(height, width), label_count
