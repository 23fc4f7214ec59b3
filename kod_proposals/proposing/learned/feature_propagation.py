"""Runs DINOv2 only on the new and sharp views of a video, and propagates its tokens to the others by optical flow."""

from collections.abc import Callable
from concurrent.futures import Future

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, FloatArray, GreyImage
from kod_proposals.core.optical_flow import DenseOpticalFlow
from kod_proposals.core.thread_pool import submit_background_task
from kod_proposals.proposing.learned.dino_features import (
    GRID_SIZE,
    IDENTITY_COORDINATES,
    NO_DINO_FEATURES,
    DinoFeatures,
)

FLOW_SIZE = (4 * GRID_SIZE[0], 4 * GRID_SIZE[1])
FLOW_PIXEL_COORDINATES = np.ascontiguousarray(np.indices(FLOW_SIZE, np.float32).T)
MAX_RESIDUAL_GREY_LEVELS = 22  # From this mean residual after warping, a cell shows something new.
# A token bucket limits DINOv2's rate: one credit accrues per interval, and one inference spends one.
MAX_INFERENCE_CREDIT = 3
MIN_INFERENCE_PRIORITY = 0.15  # The priority is the view's novelty times the credit.
NOVELTY_PER_S = 0.02  # Accounts for changes that are too slow to show between two frames.
MIN_SHARPNESS_RATIO = 0.6  # Below this ratio to the recent sharpness, a view is blurred.
BLURRED_PRIORITY_FACTOR = 0.3


class FeaturePropagator:
    """Gives DINOv2 features for one camera's key frames. `interval_s` is the minimum mean time between inferences."""

    def __init__(self, compute_tokens: Callable[[BgrImage], FloatArray], interval_s: float) -> None:
        self._compute_tokens = compute_tokens
        self._interval_s = interval_s
        self._flow = DenseOpticalFlow()
        self.reset()

    def reset(self) -> None:
        """Discard the tokens and the previous frame."""
        self._features = NO_DINO_FEATURES
        self._credit = float(MAX_INFERENCE_CREDIT)
        self._mean_sharpness = 0.0
        self._previous_grey: GreyImage | None = None
        self._previous_time_s = 0.0
        self._inference_time_s = 0.0
        self._pending_tokens: Future[FloatArray] | None = None
        self._pending_coordinates = IDENTITY_COORDINATES

    def update(self, image: BgrImage, time_s: float, wait: bool = True) -> DinoFeatures:
        """Return the features for `image`. Without `wait`, DINOv2 runs in the background for a later frame."""
        full_size_grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        self._propagate_features(cv2.resize(full_size_grey, FLOW_SIZE, interpolation=cv2.INTER_AREA))
        elapsed_s = abs(time_s - self._previous_time_s)
        earned_credit = elapsed_s / self._interval_s if self._interval_s else MAX_INFERENCE_CREDIT
        self._credit = min(self._credit + earned_credit, MAX_INFERENCE_CREDIT)
        sharpness = cv2.norm(cv2.Laplacian(full_size_grey[::2, ::2], cv2.CV_16S), cv2.NORM_L1)
        priority = self._compute_novelty(time_s) * self._credit
        if sharpness < MIN_SHARPNESS_RATIO * self._mean_sharpness:
            priority *= BLURRED_PRIORITY_FACTOR
        if self._credit >= 1 and priority >= MIN_INFERENCE_PRIORITY and not self._pending_tokens:
            self._credit -= 1
            self._inference_time_s = time_s
            if wait:
                self._features = DinoFeatures(self._compute_tokens(image))
            else:
                self._pending_tokens = submit_background_task(lambda: self._compute_tokens(image))
                self._pending_coordinates = IDENTITY_COORDINATES
        self._previous_time_s = time_s
        self._mean_sharpness = 0.7 * self._mean_sharpness + 0.3 * sharpness
        return self._features

    def _propagate_features(self, grey: GreyImage) -> None:
        """Move the current and the pending features to the frame `grey`, and adopt the latter if they are ready."""
        if self._previous_grey is not None:
            origins = self._compute_origins(self._previous_grey, grey)
            coordinates = _compose_coordinates(self._features.coordinates, origins)
            self._features = self._features._replace(coordinates=coordinates)
            if self._pending_tokens:
                self._pending_coordinates = _compose_coordinates(self._pending_coordinates, origins)
        if self._pending_tokens and self._pending_tokens.done():
            self._features = DinoFeatures(self._pending_tokens.result(), self._pending_coordinates)
            self._pending_tokens = None
        self._previous_grey = grey

    def _compute_novelty(self, time_s: float) -> float:
        """Return the fraction of the view that the tokens do not cover, plus a term for their age."""
        uncovered_fraction = np.isnan(self._features.coordinates[..., 0]).mean()
        return uncovered_fraction + NOVELTY_PER_S * abs(time_s - self._inference_time_s)

    def _compute_origins(self, previous_grey: GreyImage, grey: GreyImage) -> FloatArray:
        """Return each grid point's coordinates in the previous frame, or NaN where it shows something new."""
        flow = self._flow.compute_flow(grey, previous_grey)
        positions = FLOW_PIXEL_COORDINATES + flow
        warped = cv2.remap(previous_grey, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        exposure_ratio = (cv2.mean(grey)[0] + 1) / (cv2.mean(warped)[0] + 1)
        residuals = cv2.absdiff(grey, cv2.convertScaleAbs(warped, alpha=exposure_ratio))
        cell_residuals = cv2.resize(residuals, GRID_SIZE, interpolation=cv2.INTER_AREA)
        cell_flow = cv2.resize(flow, GRID_SIZE, interpolation=cv2.INTER_AREA)
        origins = IDENTITY_COORDINATES + cell_flow / np.array(FLOW_SIZE, np.float32)
        return np.where(cell_residuals[..., None] < MAX_RESIDUAL_GREY_LEVELS, origins, np.nan)


def _compose_coordinates(coordinates: FloatArray, origins: FloatArray) -> FloatArray:
    """Sample the previous frame's `coordinates` at `origins`, by nearest neighbour, as blending would spread NaNs."""
    cells = np.nan_to_num(origins) * np.array(GRID_SIZE, np.float32) - 0.5
    shifts = cv2.remap(coordinates - IDENTITY_COORDINATES, cells, None, cv2.INTER_NEAREST, borderValue=[np.nan] * 2)
    return origins + shifts
