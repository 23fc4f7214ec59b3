"""An observer's outputs: the observation of a key frame, for the inventory, and the visible candidates of a frame."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, FloatArray, FloatMatrix, Ids, Masks, PixelMask, Scores
from kod_proposals.core.boxes import iou
from kod_proposals.core.images import resize_to_working_resolution
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.geometry import locate_in_camera_frame
from kod_proposals.masks import MASK_SIZE
from kod_proposals.observation.person_filter import redact_people
from kod_proposals.observation.views import View, compute_crop_box, crop_image
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.tracks import Tracks

NO_CANDIDATE_ID = 0  # Candidate ids start at 1.
REPLACED_IOU_THRESHOLD = 0.3  # From this IoU, a visible candidate has replaced a lost one at its position.


@dataclass
class VisibleCandidates(StructOfArrays):
    """The listed candidates in one frame, with one row for each."""

    ids: Ids
    boxes: Boxes
    masks: Masks
    scores: Scores

    @classmethod
    def make_empty(cls) -> "VisibleCandidates":
        """Return an instance without rows."""
        return cls(np.zeros(0, int), np.zeros((0, 4)), np.zeros((0, MASK_SIZE, MASK_SIZE), bool), np.zeros(0))


@dataclass
class PredictedBoxes(StructOfArrays):
    """The expected boxes of the candidates that a camera has observed recently."""

    ids: Ids
    boxes: Boxes  # The last observed box, warped by the camera's motion since then.
    ages_s: FloatArray  # The time since that observation.

    @classmethod
    def from_current_boxes(cls, ids: Ids, boxes: Boxes) -> "PredictedBoxes":
        """Return rows of age 0."""
        return cls(ids, boxes, np.zeros(len(ids)))


@dataclass
class Observation:
    """The N candidates in a key frame, strongest first. Row i of each array belongs to the candidate `ids[i]`."""

    frame: Frame
    camera: str
    redacted_image: BgrImage  # The frame's image, with people redacted.
    redaction_mask: PixelMask | None  # The redacted pixels, or None if there are none.
    duration_s: float  # The time that this key frame represents.
    ids: Ids
    tracks: Tracks  # Each candidate's strongest track.
    scores: Scores  # From the scorer.
    view_qualities: Scores
    votes: FloatMatrix  # (N, N): positive is evidence that two rows are one object, and negative that they are not.
    lost: PredictedBoxes  # The candidates that were visible recently, and are not now.
    ids_on_screens: Ids  # The visible or lost candidates that are only displayed on a screen.
    ids_on_people: Ids  # The candidates whose tracks have since been detected on people.
    checks_people: bool  # Whether person detection is enabled.

    @cached_property
    def working_image(self) -> BgrImage:
        """`redacted_image` at the working resolution."""
        if self.redacted_image is self.frame.image:
            return self.frame.small
        return resize_to_working_resolution(self.redacted_image)

    @cached_property
    def storable_image(self) -> BgrImage:
        """`working_image` after the same person check as a crop's. It is that array itself if nothing was redacted."""
        return redact_people(self.working_image) if self.checks_people else self.working_image

    def get_all_boxes(self) -> PredictedBoxes:
        """Return the visible candidates, followed by the lost ones that no visible candidate has replaced."""
        is_vacant = iou(self.lost.boxes, self.tracks.boxes).max(1, initial=0) < REPLACED_IOU_THRESHOLD
        visible = PredictedBoxes.from_current_boxes(self.ids, self.tracks.boxes)
        return PredictedBoxes.concatenate([visible, self.lost[is_vacant]])

    def make_view(self, row: int, margin: float) -> View:
        """Return the view of the candidate in `row`. The crop's `margin` is a fraction of the box."""
        box = self.tracks.boxes[row]
        mask = self.tracks.masks[row]
        image_shape = self.redacted_image.shape
        crop_box = compute_crop_box(box, margin, image_shape)
        return View(
            frame=self.frame.number,
            stamp=self.frame.stamp_ns,
            camera=self.camera,
            box=box.round(1).tolist(),
            crop_box=crop_box,
            frame_side_px=max(image_shape),
            mask=mask.copy(),
            quality=float(self.view_qualities[row]),
            camera_location=locate_in_camera_frame(box, mask, image_shape, self.frame.sensing),
            appearance=self.tracks.appearances[row].copy(),
            is_redacted=False,
            image=crop_image(self.redacted_image, crop_box).copy(),
        )
