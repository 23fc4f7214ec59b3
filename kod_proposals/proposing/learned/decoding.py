"""Decodes boxes, masks and embeddings from the network's output maps. Boxes are in pixels of the network's input."""

from typing import TypeAlias

import numpy as np

from kod_proposals.core.array_types import Boxes, Embeddings, FloatArray, Indices, Mask, Masks, Scores
from kod_proposals.core.jit import inline_kernel, kernel
from kod_proposals.masks import MASK_SIZE

CellMap: TypeAlias = FloatArray
"""(rows, columns, channels) float32: the network's output for each cell of CELL_STRIDE_PX x CELL_STRIDE_PX pixels.

The channels are an objectness logit, the log distances in cells to the box's left, top, right and bottom, the mask
coefficients, and 2x2 samples of the mask bases.
"""

CELL_STRIDE_PX = 8
MASK_BASIS_COUNT = 10
MASK_COEFFICIENT_COUNT = MASK_BASIS_COUNT + 2  # Also a bias, and the weight of the squared distance from the centre.
FIRST_COEFFICIENT_CHANNEL = 5
FIRST_BASIS_CHANNEL = FIRST_COEFFICIENT_CHANNEL + MASK_COEFFICIENT_COUNT

VOTING_IOU_THRESHOLD = np.float32(0.6)
# An IoU and its index are packed into one int32, because a maximum vectorises and an argmax does not.
PACKED_INDEX_BITS = 14
PACKED_IOU_SCALE = np.float32(2**16)

POOLING_FRACTIONS = (0.25, 0.5, 0.75)  # Of a box's width and height.


@kernel
def decode_boxes(cells: CellMap) -> tuple[Boxes, Scores]:
    """Return each cell's box, clipped to the image, and its objectness, in row-major order."""
    row_count, column_count = cells.shape[:2]
    boxes = np.empty((row_count * column_count, 4))
    scores = np.empty(row_count * column_count)
    for row in range(row_count):
        for column in range(column_count):
            left = max(column + 0.5 - np.exp(cells[row, column, 1]), 0.0)
            top = max(row + 0.5 - np.exp(cells[row, column, 2]), 0.0)
            right = min(column + 0.5 + np.exp(cells[row, column, 3]), column_count)
            bottom = min(row + 0.5 + np.exp(cells[row, column, 4]), row_count)
            cell = row * column_count + column
            boxes[cell, 0] = left
            boxes[cell, 1] = top
            boxes[cell, 2] = right - left
            boxes[cell, 3] = bottom - top
            scores[cell] = 1 / (1 + np.exp(-cells[row, column, 0]))
    return boxes * CELL_STRIDE_PX, scores


@kernel
def suppress_with_box_voting(
    boxes: Boxes, scores: Scores, order: Indices, max_count: int
) -> tuple[Indices, Boxes, Scores]:
    """Apply soft non-maximum suppression in `order`. Return the selected rows, their voted boxes and decayed scores.

    A box whose IoU with a selected one exceeds VOTING_IOU_THRESHOLD is averaged into it with the weight score^2. Any
    other box is selected, and its score is multiplied by exp(-sum IoU^2) over the boxes selected before it.
    """
    selected = np.empty(max_count, np.int64)
    decayed_scores = np.empty(max_count)
    anchors = np.empty((4, max_count), np.float32)  # The selected boxes before voting, one in each column.
    voted_boxes = np.zeros((max_count, 4))
    vote_weights = np.zeros(max_count)
    ious = np.empty(max_count, np.float32)
    boxes_float32 = boxes.astype(np.float32)
    count = 0
    zero = np.float32(0)
    for row in order:
        if count == max_count:
            break
        x, y = boxes_float32[row, 0], boxes_float32[row, 1]
        width, height = boxes_float32[row, 2], boxes_float32[row, 3]
        squared_iou_sum = zero
        max_packed = np.int32(0)
        for j in range(count):
            overlap_width = max(min(x + width, anchors[0, j] + anchors[2, j]) - max(x, anchors[0, j]), zero)
            overlap_height = max(min(y + height, anchors[1, j] + anchors[3, j]) - max(y, anchors[1, j]), zero)
            intersection = overlap_width * overlap_height
            ious[j] = intersection / (width * height + anchors[2, j] * anchors[3, j] - intersection)
            squared_iou_sum += ious[j] * ious[j]
            packed = np.int32(np.int32(ious[j] * PACKED_IOU_SCALE) << PACKED_INDEX_BITS | np.int32(j))
            max_packed = max(max_packed, packed)
        cluster = max_packed & (2**PACKED_INDEX_BITS - 1)
        if count == 0 or ious[cluster] <= VOTING_IOU_THRESHOLD:
            cluster = count
            selected[count] = row
            decayed_scores[count] = scores[row] * np.exp(-squared_iou_sum)
            anchors[0, count] = x
            anchors[1, count] = y
            anchors[2, count] = width
            anchors[3, count] = height
            count += 1
        vote_weights[cluster] += scores[row] ** 2
        for coordinate in range(4):
            voted_boxes[cluster, coordinate] += scores[row] ** 2 * boxes[row, coordinate]
    for j in range(count):
        for coordinate in range(4):
            voted_boxes[j, coordinate] /= vote_weights[j]
    return selected[:count], voted_boxes[:count], decayed_scores[:count]


@inline_kernel
def _find_adjacent_samples(position: float, sample_count: int) -> tuple[int, int, float]:
    """Return the two samples around `position`, and the second's interpolation weight. Sample i lies at i + 0.5."""
    clamped = min(max(position - 0.5, 0.0), sample_count - 1.0)
    return int(clamped), min(int(clamped) + 1, sample_count - 1), clamped - int(clamped)


@kernel
def decode_masks(cells: CellMap, cell_indices: Indices, boxes: Boxes) -> Masks:
    """Return the mask that each cell in `cell_indices` (row-major) predicts for its box.

    A mask's logits are coefficients . (bases, 1, r^2). The bases are interpolated bilinearly, and r is the distance
    from the box's centre in coordinates that span [-1, 1].
    """
    row_count, column_count = cells.shape[:2]
    masks = np.empty((len(cell_indices), MASK_SIZE, MASK_SIZE), np.bool_)
    # The bases have coordinates (u, v), at twice the resolution of the cells.
    combined_row = np.empty(2 * column_count, np.float32)
    resampled_rows = np.empty((2 * row_count, MASK_SIZE), np.float32)
    left_samples = np.empty(MASK_SIZE, np.uint32)
    right_samples = np.empty(MASK_SIZE, np.uint32)
    right_weights = np.empty(MASK_SIZE, np.float32)
    logits = np.empty((MASK_SIZE, MASK_SIZE), np.float32)
    squared_offsets = (((2 * np.arange(MASK_SIZE) + 1) / MASK_SIZE - 1) ** 2).astype(np.float32)
    for index, cell in enumerate(cell_indices):
        coefficients = cells[cell // column_count, cell % column_count, FIRST_COEFFICIENT_CHANNEL:FIRST_BASIS_CHANNEL]
        x, y, width, height = boxes[index] * (2 / CELL_STRIDE_PX)
        for column in range(MASK_SIZE):
            left_samples[column], right_samples[column], right_weights[column] = _find_adjacent_samples(
                x + (column + 0.5) / MASK_SIZE * width, 2 * column_count
            )
        next_v = 0  # Rows of the bases before this one are already in `resampled_rows`, or are not needed.
        for row in range(MASK_SIZE):
            top, bottom, bottom_weight = _find_adjacent_samples(y + (row + 0.5) / MASK_SIZE * height, 2 * row_count)
            for v in range(max(top, next_v), bottom + 1):
                for u in range(np.int64(left_samples[0]), np.int64(right_samples[-1]) + 1):
                    first_channel = np.uint64(FIRST_BASIS_CHANNEL + MASK_BASIS_COUNT * (2 * (v & 1) + (u & 1)))
                    total = coefficients[MASK_BASIS_COUNT]
                    for basis in range(MASK_BASIS_COUNT):
                        total += coefficients[basis] * cells[v >> 1, u >> 1, first_channel + np.uint64(basis)]
                    combined_row[u] = total
                for column in range(MASK_SIZE):
                    left = combined_row[left_samples[column]]
                    resampled_rows[v, column] = left + right_weights[column] * (
                        combined_row[right_samples[column]] - left
                    )
            next_v = bottom + 1
            for column in range(MASK_SIZE):
                upper = resampled_rows[top, column]
                interpolated = upper + np.float32(bottom_weight) * (resampled_rows[bottom, column] - upper)
                logits[row, column] = interpolated + coefficients[MASK_BASIS_COUNT + 1] * (
                    squared_offsets[row] + squared_offsets[column]
                )
        _threshold_and_stretch(logits, masks[index])
    return masks


@kernel
def _threshold_and_stretch(logits: FloatArray, mask: Mask) -> None:
    """Threshold `logits` into `mask`, and stretch the foreground until it touches all four sides.

    The network's boxes are more accurate than its masks, and the tracker derives a track's box from its mask.
    """
    threshold = min(np.float32(0), np.float32(logits.mean()))
    left = top = MASK_SIZE - 1
    right = bottom = 0
    for row in range(MASK_SIZE):
        for column in range(MASK_SIZE):
            if logits[row, column] >= threshold:
                left = min(left, column)
                top = min(top, row)
                right = max(right, column)
                bottom = max(bottom, row)
    for row in range(MASK_SIZE):
        source_row = top + (2 * row + 1) * (bottom + 1 - top) // (2 * MASK_SIZE)
        for column in range(MASK_SIZE):
            source_column = left + (2 * column + 1) * (right + 1 - left) // (2 * MASK_SIZE)
            mask[row, column] = logits[source_row, source_column] >= threshold


@kernel
def pool_embeddings(appearance: FloatArray, boxes: Boxes) -> Embeddings:
    """Return, for each box, the L2-normalised sum of 3x3 bilinear samples of `appearance`.

    `appearance` is (rows, columns, channels), with a stride of 2 CELL_STRIDE_PX.
    """
    row_count, column_count, channel_count = appearance.shape
    embeddings = np.zeros((len(boxes), channel_count), np.float32)
    for index in range(len(boxes)):
        x, y, width, height = boxes[index] / (2 * CELL_STRIDE_PX)
        for fraction_y in POOLING_FRACTIONS:
            top, bottom, weight_y = _find_adjacent_samples(y + fraction_y * height, row_count)
            for fraction_x in POOLING_FRACTIONS:
                left, right, weight_x = _find_adjacent_samples(x + fraction_x * width, column_count)
                for k in range(channel_count):
                    upper = appearance[top, left, k] * (1 - weight_x) + appearance[top, right, k] * weight_x
                    lower = appearance[bottom, left, k] * (1 - weight_x) + appearance[bottom, right, k] * weight_x
                    embeddings[index, k] += upper * (1 - weight_y) + lower * weight_y
        embeddings[index] /= np.sqrt((embeddings[index] ** 2).sum()) + 1e-9
    return embeddings
