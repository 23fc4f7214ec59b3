"""SIFT flow (Liu, Yuen and Torralba): coarse-to-fine belief propagation, with u and v in two coupled layers.

The integer flow w = (u, v) between the descriptor images s1 and s2 minimises

    sum over samples p of    min(|s1(p) - s2(p + w)|_1, t) + eta (|u| + |v|)
    + sum over neighbours of min(alpha |du|, d) + min(alpha |dv|, d)

where eta is DISPLACEMENT_WEIGHT, alpha is SMOOTHNESS_WEIGHT, d is MAX_SMOOTHNESS_COST, and t is the median L1 cost.
"""

import numpy as np

from kod_proposals.core.array_types import ByteArray, FloatArray, IntArray
from kod_proposals.core.jit import inline_kernel, kernel

# The authors' weights, for descriptors from 0 to 255.
SMOOTHNESS_WEIGHT = np.float32(2 * 255)
MAX_SMOOTHNESS_COST = np.float32(40 * 255)
DISPLACEMENT_WEIGHT = np.float32(0.005 * 255)
REFERENCE_SIDE_PX = 256  # DISPLACEMENT_WEIGHT is per pixel of an image this wide, so a coarser step costs more.

MIN_PYRAMID_SIDE_SAMPLES = 16
COARSEST_SEARCH_RADIUS_SAMPLES = 6
COARSEST_ITERATION_COUNT = 8
REFINEMENT_SEARCH_RADIUS_SAMPLES = 2
REFINEMENT_ITERATION_COUNT = 3
MEDIAN_SAMPLE_STRIDE = 7
INFINITE_COST = np.float32(1e9)


def build_pyramid(descriptors: ByteArray) -> list[ByteArray]:
    """Halve (H, W, D) `descriptors` repeatedly by averaging 2x2 samples. Return the levels, finest first."""
    levels = [descriptors]
    while len(levels[-1]) >= 2 * MIN_PYRAMID_SIDE_SAMPLES:
        finer = levels[-1]
        total = finer[::2, ::2].astype(np.uint16) + finer[1::2, ::2] + finer[::2, 1::2] + finer[1::2, 1::2]
        levels.append((total >> 2).astype(np.uint8))
    return levels


def compute_sift_flow(source_pyramid: list[ByteArray], target_pyramid: list[ByteArray]) -> IntArray:
    """Return (H, W, 2): the displacement in x and y from each source sample to its match, at the finest level."""
    zero_flow = np.zeros((*source_pyramid[-1].shape[:2], 2), np.int64)
    flow = _refine_flow(
        source_pyramid[-1], target_pyramid[-1], zero_flow, COARSEST_SEARCH_RADIUS_SAMPLES, COARSEST_ITERATION_COUNT
    )
    for source, target in zip(reversed(source_pyramid[:-1]), reversed(target_pyramid[:-1]), strict=True):
        upsampled = 2 * flow.repeat(2, 0).repeat(2, 1)
        flow = _refine_flow(source, target, upsampled, REFINEMENT_SEARCH_RADIUS_SAMPLES, REFINEMENT_ITERATION_COUNT)
    return flow


def _refine_flow(
    source: ByteArray, target: ByteArray, initial_flow: IntArray, radius: int, iteration_count: int
) -> IntArray:
    costs = _compute_matching_costs(source, target, initial_flow, radius)
    # Truncate at the median, as the authors' code does. A displacement out of the image then costs the same.
    sampled_costs = costs.ravel()[::MEDIAN_SAMPLE_STRIDE]
    np.minimum(costs, np.median(sampled_costs[sampled_costs < INFINITE_COST]), out=costs)
    return propagate_beliefs(costs, initial_flow, iteration_count)


@kernel
def _compute_matching_costs(source: ByteArray, target: ByteArray, initial_flow: IntArray, radius: int) -> FloatArray:
    """Return the L1 descriptor distances, indexed by (y, x, v, u), of the flows within `radius` of `initial_flow`."""
    height, width, descriptor_dim = source.shape
    costs = np.full((height, width, 2 * radius + 1, 2 * radius + 1), INFINITE_COST, np.float32)
    for y in range(height):
        for x in range(width):
            for v in range(2 * radius + 1):
                for u in range(2 * radius + 1):
                    row = y + initial_flow[y, x, 1] + v - radius
                    column = x + initial_flow[y, x, 0] + u - radius
                    if 0 <= row < height and 0 <= column < width:
                        total = np.int32(0)
                        for k in range(descriptor_dim):
                            total = np.int32(total + abs(np.int32(source[y, x, k]) - np.int32(target[row, column, k])))
                        costs[y, x, v, u] = total
    return costs


@inline_kernel
def _compute_message(beliefs: FloatArray, shift: int, message: FloatArray) -> None:
    """Set message[b] = min over a of (beliefs[a] + min(alpha |a - b - shift|, d)) - min(beliefs).

    The distance transform overwrites `beliefs`.
    """
    last = len(beliefs) - 1
    min_belief = beliefs[0]
    for a in range(1, last + 1):
        min_belief = min(min_belief, beliefs[a])
        beliefs[a] = min(beliefs[a], beliefs[a - 1] + SMOOTHNESS_WEIGHT)
    for a in range(last - 1, -1, -1):
        beliefs[a] = min(beliefs[a], beliefs[a + 1] + SMOOTHNESS_WEIGHT)
    for b in range(last + 1):
        a = min(max(b + shift, 0), last)
        message[b] = min(
            beliefs[a] - min_belief + SMOOTHNESS_WEIGHT * np.float32(abs(b + shift - a)), MAX_SMOOTHNESS_COST
        )


@kernel
def propagate_beliefs(costs: FloatArray, initial_flow: IntArray, iteration_count: int) -> IntArray:
    """Return the (H, W, 2) flow after min-sum belief propagation. Each iteration sweeps forwards, then backwards.

    `costs` is (H, W, L, L), indexed by (y, x, v, u). The middle one of the L labels stands for `initial_flow`.
    """
    height, width, label_count, _ = costs.shape
    # The incoming messages by y, x, layer (u, v), sender (left, above, right, below) and label.
    messages = np.zeros((height, width, 2, 4, label_count), np.float32)
    layer_costs = np.empty((2, label_count), np.float32)
    min_marginals = np.empty((2, label_count), np.float32)
    beliefs = np.empty(label_count, np.float32)
    best_labels = np.empty_like(initial_flow)
    displacement_weight = DISPLACEMENT_WEIGHT * np.float32(REFERENCE_SIDE_PX / width)
    for sweep in range(2 * iteration_count):
        backward = sweep & 1
        step = 1 - 2 * backward
        for index in range(height * width):
            y, x = divmod(height * width - 1 - index if backward else index, width)
            for layer in range(2):
                for label in range(label_count):
                    total = displacement_weight * np.float32(abs(initial_flow[y, x, layer] + label - label_count // 2))
                    for sender in range(4):
                        total += messages[y, x, layer, sender, label]
                    layer_costs[layer, label] = total
                    min_marginals[layer, label] = INFINITE_COST

            min_total = INFINITE_COST
            for v in range(label_count):
                for u in range(label_count):
                    total = costs[y, x, v, u] + layer_costs[0, u] + layer_costs[1, v]
                    min_marginals[0, u] = min(min_marginals[0, u], total)
                    min_marginals[1, v] = min(min_marginals[1, v], total)
                    if total < min_total:
                        min_total = total
                        best_labels[y, x, 0] = u
                        best_labels[y, x, 1] = v

            # Send to the next sample along x (axis 0) and along y (axis 1), excluding that sample's own message.
            for axis in range(2):
                row = y + axis * step
                column = x + (1 - axis) * step
                if 0 <= row < height and 0 <= column < width:
                    incoming = axis + 2 - 2 * backward
                    outgoing = axis + 2 * backward
                    for layer in range(2):
                        for label in range(label_count):
                            beliefs[label] = min_marginals[layer, label] - messages[y, x, layer, incoming, label]
                        shift = initial_flow[row, column, layer] - initial_flow[y, x, layer]
                        _compute_message(beliefs, shift, messages[row, column, layer, outgoing])
    return best_labels + initial_flow - label_count // 2
