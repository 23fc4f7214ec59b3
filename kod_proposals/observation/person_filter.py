"""Excludes people from a camera's observations: their tracks get no candidate, and their pixels are redacted."""

from functools import cache

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, BoolArray, Boxes, FloatArray, Ids, Masks, Matrix3, PixelMask
from kod_proposals.core.images import compute_box_scale, rescale_motion
from kod_proposals.masks import MASK_SIZE, sample_at_mask_cells
from kod_proposals.observation.views import REDACTION_GREY_LEVEL, View, crop_image
from kod_proposals.privacy.detector import PersonDetector
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.tracks import Tracks

PERSON_COVERAGE_THRESHOLD = 0.6  # A region with this fraction of its pixels on people is a person, or a part of one.
COOLDOWN_KEY_FRAME_COUNT = 2  # A track is excluded until this many have no person on it, since one may be a miss.
MIN_CONTEXT_SIDE_PX = 200  # Of the area that is checked around a crop. With less, blur gives false positives.
MIN_PADDED_SIDE_PX = 128  # A stored crop has no context, so its border is replicated up to this side instead.


@cache
def get_person_detector() -> PersonDetector:
    """Return the process's person detector, which is loaded on the first call."""
    return PersonDetector()


class PersonFilter:
    """Detects the people in one camera's key frames, and keeps a list of the tracks that are on them."""

    def __init__(self) -> None:
        get_person_detector()  # Fail now if the network cannot be loaded.
        # Both masks are at the working resolution, and None instead of empty.
        self._detection_mask: PixelMask | None = None  # The people in the last key frame.
        self._redaction_mask: PixelMask | None = None  # Those, and the people in the key frame before it.
        self._cooldown_by_track_id: dict[int, int] = {}  # The remaining key frames.

    def process_key_frame(self, frame: Frame, motion: Matrix3, tracks: Tracks) -> None:
        """Detect the people in `frame`. Those of the previous key frame, warped by `motion`, are redacted too."""
        previous_mask = self._detection_mask
        person_mask = get_person_detector().mask(frame.small)
        box_scale = compute_box_scale(frame.image, frame.small)
        self._detection_mask = person_mask if person_mask.any() else None
        self._redaction_mask = self._detection_mask
        if previous_mask is not None and previous_mask.shape == person_mask.shape:
            matrix = rescale_motion(motion, box_scale)
            warped_mask = cv2.warpAffine(previous_mask.view(np.uint8), matrix, person_mask.shape[::-1])
            self._redaction_mask = person_mask | warped_mask.view(bool)

        active_track_ids = set(tracks.ids.tolist())
        self._cooldown_by_track_id = {
            track_id: cooldown - 1
            for track_id, cooldown in self._cooldown_by_track_id.items()
            if cooldown > 1 and track_id in active_track_ids
        }
        if self._detection_mask is not None:
            coverages = _compute_coverages(person_mask, tracks.boxes * box_scale, tracks.masks)
            for track_id in tracks.ids[coverages >= PERSON_COVERAGE_THRESHOLD].tolist():
                self._cooldown_by_track_id[track_id] = COOLDOWN_KEY_FRAME_COUNT

    def are_on_people(self, track_ids: Ids) -> BoolArray:
        """Return for each track whether it was on a person in a recent key frame."""
        return np.array([track_id in self._cooldown_by_track_id for track_id in track_ids.tolist()], bool)

    def redact_image(self, image: BgrImage) -> tuple[BgrImage, PixelMask | None]:
        """Return a redacted copy of the last key frame's `image` and the redacted pixels; or `image` and None."""
        if self._redaction_mask is None:
            return image, None
        mask = cv2.resize(self._redaction_mask.view(np.uint8) * np.uint8(255), image.shape[1::-1])
        return cv2.copyTo(np.full_like(image, REDACTION_GREY_LEVEL), mask, image.copy()), mask > 0

    def compute_redacted_fractions(self, boxes: Boxes, image: BgrImage) -> FloatArray:
        """Return the redacted fraction of each box of the last key frame's `image`."""
        if self._redaction_mask is None:
            return np.zeros(len(boxes))
        full_masks = np.ones((len(boxes), MASK_SIZE, MASK_SIZE), bool)
        box_scale = compute_box_scale(image, self._redaction_mask)
        return _compute_coverages(self._redaction_mask, boxes * box_scale, full_masks)


def _compute_coverages(person_mask: PixelMask, boxes: Boxes, masks: Masks) -> FloatArray:
    """Return the fraction of each region's mask that lies on `person_mask`."""
    is_on_person = sample_at_mask_cells(person_mask, boxes)
    return (is_on_person & masks).sum((1, 2)) / np.maximum(masks.sum((1, 2)), 1)


def attach_redactor(view: View, frame_image: BgrImage, redaction_mask: PixelMask | None) -> View:
    """Make a new `view` run a second person check on its first use, with the context around its crop. Return `view`.

    `redaction_mask` holds the pixels of `frame_image` that are redacted already.
    """
    x, y, width, height = view.crop_box
    margin_x = max(MIN_CONTEXT_SIDE_PX - width, 0) // 2
    margin_y = max(MIN_CONTEXT_SIDE_PX - height, 0) // 2
    left = max(x - margin_x, 0)
    top = max(y - margin_y, 0)
    context_image = frame_image[top : y + height + margin_y, left : x + width + margin_x].copy()
    box_in_context = [x - left, y - top, width, height]
    known_person_mask = None if redaction_mask is None else crop_image(redaction_mask, view.crop_box).copy()

    def redact_with_context(unchecked_view: View) -> bool:
        person_mask = crop_image(get_person_detector().detect_at_any_roll(context_image), box_in_context)
        if known_person_mask is not None:
            person_mask = person_mask | known_person_mask
        return _apply_redaction(unchecked_view, person_mask)

    view.image = crop_image(context_image, box_in_context)
    view.redactor = redact_with_context
    return view


def redact_view(view: View) -> bool:
    """Redact the people in a stored view's crop. Return whether its object is a person."""
    return _apply_redaction(view, _detect_people_in_crop(view.decode_unredacted_pixels()))


def redact_people(image: BgrImage) -> BgrImage:
    """Apply the check of a stored crop to `image`, and return a redacted copy; or `image` itself if it shows nobody."""
    person_mask = _detect_people_in_crop(image)
    return _redact_and_recheck(person_mask, image) if person_mask.any() else image


def _detect_people_in_crop(image: BgrImage) -> PixelMask:
    height, width = image.shape[:2]
    padding_x = max(MIN_PADDED_SIDE_PX - width, 0) // 2
    padding_y = max(MIN_PADDED_SIDE_PX - height, 0) // 2
    padded_image = cv2.copyMakeBorder(image, padding_y, padding_y, padding_x, padding_x, cv2.BORDER_REPLICATE)
    return crop_image(get_person_detector().detect_at_any_roll(padded_image), [padding_x, padding_y, width, height])


def _apply_redaction(view: View, person_mask: PixelMask) -> bool:
    """Redact `person_mask` in the view's crop, and flag the view as checked. Return whether its object is a person."""
    is_person = False
    if person_mask.any():
        view.image = _redact_and_recheck(person_mask, view.decode_unredacted_pixels())
        object_mask = view.rasterise_mask() > 0
        covered_pixel_count = np.count_nonzero(person_mask & object_mask)
        is_person = bool(covered_pixel_count >= PERSON_COVERAGE_THRESHOLD * np.count_nonzero(object_mask))
    view.is_redacted = True
    view.redactor = None
    return is_person


def _redact_and_recheck(person_mask: PixelMask, image: BgrImage) -> BgrImage:
    """Redact `person_mask`, and then what a second pass detects: next to one person there is often another."""
    redacted_image = _redact_pixels(person_mask, image)
    return _redact_pixels(get_person_detector().mask(redacted_image), redacted_image)


def _redact_pixels(person_mask: PixelMask, image: BgrImage) -> BgrImage:
    return np.where(person_mask[..., None], np.uint8(REDACTION_GREY_LEVEL), image)
