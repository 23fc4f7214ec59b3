"""Moves the boxes of an old view into a new view of the same place.

`alike` has a row for each old box and a column for each new one: above 0 for look-alikes, and 1 for the same look.
"""

import cv2
import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.core.array_types import Array, Indices
from kod_proposals.core.jit import kernel
from kod_proposals.core.matching import match_greedily
from kod_proposals.inventory.storage.blob_formats import THUMBNAIL_SIDE_PX

PAIRS = 40
TOLERANCE = 0.5  # The squared distance, in box areas, at which a pair no longer fits a layout.
SAME_SURROUNDINGS = 0.7  # A correlation.


def align_by_layout(old: Array, new: Array, alike: Array, twins: Array) -> tuple[Array, float]:
    """The old boxes by the layout on which most look-alikes agree, and the weight of those; 0 if under three do.

    A row of identical things fits itself at any shift, so the new boxes that are `twins` add no weight.
    """
    best = np.argsort(-alike, axis=None, kind="stable")[:PAIRS]
    rows: Indices
    columns: Indices
    rows, columns = np.unravel_index(best[alike.ravel()[best] > 0], alike.shape)
    fit = np.zeros(alike.shape)
    fit[rows, columns] = _find_consensus(old[rows], new[columns], alike[rows, columns].astype(float), rows, columns)
    rows, columns = match_greedily(fit, 0.1)
    if len(rows) < 3:
        return old, 0.0
    source, target = box.compute_centres(old[rows]), box.compute_centres(new[columns])
    weights = fit[rows, columns]
    total = float(weights[~twins[columns]].sum())
    return box.warp_boxes(old, box.fit_local_similarity_transforms(old, source, target, weights)), total


def make_place_thumbnail(image: Array) -> Array:
    stride = max(1, min(image.shape[:2]) // (2 * THUMBNAIL_SIDE_PX))
    grey = cv2.cvtColor(cv2.resize(image, None, fx=1 / stride, fy=1 / stride), cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), interpolation=cv2.INTER_AREA)


def align_by_background(
    old: Array, new: Array, alike: Array, twins: Array, old_picture: Array, new_picture: Array
) -> Array | None:
    """For too few objects to have a layout: the old boxes by the most alike pair, if the thumbnails agree around it.

    The objects themselves are left out, since each would match its twin in any other place too.
    """
    row, column = np.unravel_index(alike.argmax(), alike.shape)
    if alike[row, column] <= 0:
        return None
    scale = np.sqrt(box.compute_areas(new[column]) / box.compute_areas(old[row]))
    matrix = np.column_stack(
        [scale * np.eye(2), box.compute_centres(new[column]) - scale * box.compute_centres(old[row])]
    )
    in_cells = matrix * (1, 1, THUMBNAIL_SIDE_PX) + np.array([0, 0, (scale - 1) / 2])
    before, after = (_detail(picture) for picture in (old_picture, new_picture))
    before = cv2.warpAffine(before, in_cells, before.shape, borderValue=(np.nan,))
    for x, y, w, h in (new * THUMBNAIL_SIDE_PX + (-3, -3, 7, 7)).tolist():
        cv2.rectangle(before, (int(x), int(y), int(w), int(h)), (np.nan,), cv2.FILLED)
    # A shelf's edge looks the same all along a row of twins, so for those the agreement must hold across and down.
    parts = [(before, after)]
    if twins[column]:
        parts = [(np.diff(before, axis=axis), np.diff(after, axis=axis)) for axis in (0, 1)]
    return box.warp_boxes(old, matrix) if all(_agree(*part) for part in parts) else None


def _agree(before: Array, after: Array) -> bool:
    shared = np.isfinite(before)
    a, b = before[shared], after[shared]
    if shared.mean() < 0.2:
        return False
    return bool((a * b).mean() >= SAME_SURROUNDINGS * np.sqrt((a * a).mean() * (b * b).mean()) + 1)


def _detail(picture: Array) -> Array:
    """Without the shading, which any two walls share."""
    grey = picture.astype(np.float32)
    return cv2.GaussianBlur(grey, (0, 0), 0.8) - cv2.GaussianBlur(grey, (0, 0), 3)


@kernel
def _find_consensus(old: Array, new: Array, weights: Array, rows: Array, columns: Array) -> Array:
    """Every two pairs give a similarity transform. Returns each pair's weighted fit under the best of them."""
    source, target = np.empty(len(old), np.complex128), np.empty(len(old), np.complex128)
    for k in range(len(old)):
        source[k] = complex(old[k, 0] + old[k, 2] / 2, old[k, 1] + old[k, 3] / 2)
        target[k] = complex(new[k, 0] + new[k, 2] / 2, new[k, 1] + new[k, 3] / 2)
    best, fit, best_total = np.zeros(len(old)), np.zeros(len(old)), 0.0
    for i in range(len(old)):
        for j in range(i):
            if rows[i] == rows[j] or columns[i] == columns[j] or source[i] == source[j]:
                continue
            factor = (target[i] - target[j]) / (source[i] - source[j])
            if not 0.33 < abs(factor) < 3 or factor.real < 0.5 * abs(factor):
                continue
            growth, total = abs(factor) ** 2, 0.0
            for k in range(len(old)):
                expected, seen = growth * old[k, 2] * old[k, 3], new[k, 2] * new[k, 3]
                error = target[i] + factor * (source[k] - source[i]) - target[k]
                miss = (error.real**2 + error.imag**2) / (TOLERANCE * seen)
                fit[k] = weights[k] * max(0.0, 1 - miss) * np.sqrt(min(expected / seen, seen / expected))
                total += fit[k]
            if total > best_total:
                best, fit, best_total = fit, best, total
    return best
