"""Finds the pixels of other candidates' crops that may show a candidate."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals import masks
from kod_proposals.core.array_types import Array
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation.views import View, compute_crop_box, crop_image

MARGIN_FRACTION = 0.08  # Dilation of a mask, as a fraction of the mean side of its box.
TRANSFERRED_MARGIN_FRACTION = 0.2  # The same where the box is inferred from another crop.
MIN_MARGIN_PX = 3
MIN_SAME_VIEWPOINT_CORRELATION = 0.7
CORRELATION_SIDE_PX = 32
MIN_NESTED_FRACTION = 0.5  # With this fraction of its mask inside a neighbour's, an object lies on that neighbour.
MAX_PART_SCORE = 0.8  # A neighbour inside an object's mask that scores higher stands in front of it.
MAX_OCCLUDED_FRACTION = 0.1  # The most of an object's mask that may be attributed to a neighbour instead.


class CropMask(NamedTuple):
    candidate_id: int  # The owner of the view.
    view: View
    mask: Array  # Boolean, at the size of the crop.


class _Reference(NamedTuple):
    """A neighbour's view from a frame in which the candidate was tracked at `box`."""

    view: View
    box: Array
    is_nested: bool  # The candidate lies on the neighbour.
    is_separate: bool  # The neighbour is not a part of the candidate, and covers little of it.


def find_crop_masks(store: Store, candidate_id: int) -> Iterator[CropMask]:
    """Yield non-empty masks of the candidate in its neighbours' views. A view may get several."""
    silhouette = _compute_silhouette(store, candidate_id)
    references_by_id = defaultdict(list)
    tracked_view_keys = set()
    query = "SELECT views.candidate, key, x, y, w, h FROM shown JOIN views ON key = view WHERE shown.candidate = ?"
    for neighbour_id, view_key, *box in store.execute(query, candidate_id).fetchall():
        tracked_view_keys.add(view_key)
        view = store.read_view(view_key)
        if neighbour_id == candidate_id or view is None:
            continue
        reference = _create_reference(silhouette, np.array(box), view, store.read_candidate(neighbour_id).score)
        mask = _draw_mask(silhouette, reference.box, view, MARGIN_FRACTION)
        if mask.any():
            references_by_id[neighbour_id].append(reference)
        mask = _exclude_neighbour(mask, view, reference)
        if mask.any():
            yield CropMask(neighbour_id, view, mask)

    sightings = store.read_track_history(candidate_id, all_runs=True)
    for neighbour_id, references in references_by_id.items():
        for view in store.read_views(neighbour_id, all_runs=True):
            if view.key in tracked_view_keys:
                continue
            sighting_box = _find_sighting_box(sightings, view)
            if sighting_box is None:
                mask = _transfer_mask(silhouette, references, view)
            else:
                mask = _draw_mask(silhouette, sighting_box, view, MARGIN_FRACTION)
                reference = _create_reference(silhouette, sighting_box, view, store.read_candidate(neighbour_id).score)
                mask = _exclude_neighbour(mask, view, reference)
            if mask.any():
                yield CropMask(neighbour_id, view, mask)


def _compute_silhouette(store: Store, candidate_id: int) -> Array:
    """Return the union of the candidate's masks, since the store has only its box for other frames."""
    view_masks = [view.mask for view in store.read_views(candidate_id, all_runs=True) if view.mask.any()]
    return np.any(view_masks, axis=0) if view_masks else np.ones((masks.MASK_SIZE, masks.MASK_SIZE), bool)


def _find_sighting_box(sightings: dict[str, Array], view: View) -> Array | None:
    rows = sightings.get(view.camera)
    if rows is None:
        return None
    boxes = rows["box"][rows["frame"] == view.frame]
    return boxes[0].astype(float) if len(boxes) else None


def _create_reference(silhouette: Array, box: Array, view: View, neighbour_score: float) -> _Reference:
    neighbour_region = view.rasterise_mask() > 0
    x, y, width, height = view.crop_box
    overlap_area = np.count_nonzero(masks.to_region(silhouette, box, (x, y, width, height))[neighbour_region])
    candidate_area = silhouette.mean() * box[2:].prod()
    is_nested = overlap_area >= MIN_NESTED_FRACTION * candidate_area
    is_inside = overlap_area >= MIN_NESTED_FRACTION * np.count_nonzero(neighbour_region)
    is_part = is_inside and neighbour_score <= MAX_PART_SCORE
    is_separate = not is_part and overlap_area <= MAX_OCCLUDED_FRACTION * candidate_area
    return _Reference(view, box, bool(is_nested), bool(is_separate))


def _exclude_neighbour(mask: Array, view: View, reference: _Reference) -> Array:
    """Return `mask` without the view's own object, if that is separate from the candidate."""
    return mask & (view.rasterise_mask() == 0) if reference.is_separate else mask


def _draw_mask(silhouette: Array, box: Array, view: View, margin_fraction: float) -> Array:
    """Return `silhouette`, stretched over `box` in frame pixels and dilated, at the size of the view's crop."""
    margin_px = max(round(margin_fraction * box[2:].mean()), MIN_MARGIN_PX)
    x, y, width, height = view.crop_box
    padded_window = x - margin_px, y - margin_px, width + 2 * margin_px, height + 2 * margin_px
    region = masks.to_region(silhouette, box, padded_window)
    if not region.any():
        return np.zeros((height, width), bool)
    distances = cv2.distanceTransform(255 - region, cv2.DIST_L2, 3)
    return crop_image(distances, [margin_px, margin_px, width, height]) <= margin_px


def _transfer_mask(silhouette: Array, references: list[_Reference], view: View) -> Array:
    """Return the mask for a view from a frame in which the candidate was not tracked.

    From a reference's viewpoint, the candidate has the same position relative to the neighbour. From another, it may
    be anywhere in the background or, if it lies on the neighbour, anywhere in the crop.
    """
    correlations = [_compute_correlation(reference.view, view) for reference in references]
    reference = references[int(np.argmax(correlations))]
    source_box = np.array(reference.view.box)
    target_box = np.array(view.box)
    scale = target_box[2:] / np.maximum(source_box[2:], 1)
    origin = target_box[:2] + (reference.box[:2] - source_box[:2]) * scale
    mask = _draw_mask(silhouette, np.append(origin, reference.box[2:] * scale), view, TRANSFERRED_MARGIN_FRACTION)
    if max(correlations) < MIN_SAME_VIEWPOINT_CORRELATION:
        mask |= reference.is_nested | (view.rasterise_mask() == 0)
    return _exclude_neighbour(mask, view, reference)


def _compute_correlation(first: View, second: View) -> float:
    """Return the normalised cross-correlation of the two views' boxes."""
    patches = []
    for view in (first, second):
        crop = cv2.cvtColor(view.decode_unredacted_pixels(), cv2.COLOR_BGR2GRAY)
        box_in_crop = np.array(view.box) - (*view.crop_box[:2], 0, 0)
        patch = crop_image(crop, compute_crop_box(box_in_crop, 0, crop.shape))
        patch = cv2.resize(patch, (CORRELATION_SIDE_PX, CORRELATION_SIDE_PX), interpolation=cv2.INTER_AREA)
        patches.append(patch.ravel() - patch.mean())
    return float(patches[0] @ patches[1] / (np.linalg.norm(patches[0]) * np.linalg.norm(patches[1]) + 1e-9))
