"""Renders a camera motion with true parallax and true depth from a stereo photograph and its disparity.

The photograph is "Motorcycle" of the Middlebury 2014 stereo set (Scharstein et al.), as scikit-image ships it.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage
from skimage.data import stereo_motorcycle

from kod_proposals.core.array_types import BgrImage, FloatArray
from kod_proposals.geometry import CameraModel, Sensing
from kod_proposals.io.recording import Shot
from kod_proposals.sensing.timestamps import NS_PER_SECOND

IMAGE_SHAPE = (480, 640)  # Height and width.
FRAME_RATE_HZ = 30
LOOP_PERIOD_S = 8.0  # The period of the camera's motion.
CAMERA_MODEL = CameraModel(IMAGE_SHAPE, np.array([[1500, 0, 319.5], [0, 1500, 239.5], [0, 0, 1]]), np.zeros(5))

# The photograph's calibration.
PHOTOGRAPH_CAMERA_MATRIX = np.array([[994.978, 0, 311.193], [0, 994.978, 254.877], [0, 0, 1]])
STEREO_BASELINE_M = 0.193001
DISPARITY_OFFSET_PX = 31.086  # Must be added to the stored disparities.

DISPARITY_DILATION_SIZE_PX = 5
DISPARITY_BLUR_SIGMA_PX = 2
WARP_ITERATION_COUNT = 3


class WorkshopRenderer:
    """Synthesises views of the photograph for `camera_model`, whose image shape must be `IMAGE_SHAPE`."""

    def __init__(self, camera_model: CameraModel) -> None:
        rgb_photograph, _, disparity = stereo_motorcycle()
        self._camera_model = camera_model
        self._photograph = cv2.cvtColor(rgb_photograph, cv2.COLOR_RGB2BGR)
        self._disparity = _fill_and_smooth_disparity(disparity) + DISPARITY_OFFSET_PX
        rows, columns = np.indices(IMAGE_SHAPE, np.float32)
        self._homogeneous_pixels = np.dstack([columns, rows, np.ones(IMAGE_SHAPE, np.float32)])

    def render_view(self, rotation_vector: FloatArray, translation: Sequence[float]) -> tuple[BgrImage, FloatArray]:
        """Return the image and the depth, (H, W) float32 metres, for a pose in the photograph's optical frame.

        `rotation_vector` (3,) is in radians, and `translation` (3,) is in stereo baselines.
        """
        rotation, _ = cv2.Rodrigues(rotation_vector)
        homography = PHOTOGRAPH_CAMERA_MATRIX @ rotation @ np.linalg.inv(self._camera_model.camera_matrix)
        rays = cv2.transform(self._homogeneous_pixels, homography)
        x = rays[..., 0] / rays[..., 2]
        y = rays[..., 1] / rays[..., 2]
        (focal_length, _, centre_x), (_, _, centre_y), _ = PHOTOGRAPH_CAMERA_MATRIX.tolist()
        parallax_x = translation[0] - translation[2] * (x - centre_x) / focal_length
        parallax_y = translation[1] - translation[2] * (y - centre_y) / focal_length
        # A translation shifts each point in proportion to its disparity. Fixed-point iteration inverts that warp.
        source_x, source_y = x, y
        for _ in range(WARP_ITERATION_COUNT):
            disparity = cv2.remap(
                self._disparity, source_x, source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )
            source_x = x + parallax_x * disparity
            source_y = y + parallax_y * disparity
        image = cv2.remap(self._photograph, source_x, source_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
        depth = (focal_length * STEREO_BASELINE_M / disparity - translation[2] * STEREO_BASELINE_M) / rays[..., 2]
        return image, depth


def render_demo_frames(duration_s: float) -> Iterator[Shot]:
    """Yield at least one frame of a camera that pans across the workshop, with calibration and depth."""
    renderer = WorkshopRenderer(CAMERA_MODEL)
    for number in range(max(1, round(duration_s * FRAME_RATE_HZ))):
        phase = 2 * np.pi * number / FRAME_RATE_HZ / LOOP_PERIOD_S
        tilt_rad = 0.045 + 0.025 * np.cos(phase)
        pan_rad = 0.06 + 0.1 * np.sin(phase)
        roll_rad = 0.04 * np.sin(3 * phase)
        translation = [0.2 * float(np.sin(phase)), 0, 0]
        image, depth = renderer.render_view(np.array([tilt_rad, pan_rad, roll_rad]), translation)
        stamp_ns = round(number * NS_PER_SECOND / FRAME_RATE_HZ)
        yield Shot(image, stamp_ns, sensing=Sensing("camera", CAMERA_MODEL, depth))


def _fill_and_smooth_disparity(disparity: FloatArray) -> FloatArray:
    """Fill each unknown pixel from the nearest known one, then dilate the foreground and blur."""
    nearest_indices = ndimage.distance_transform_edt(
        ~np.isfinite(disparity), return_distances=False, return_indices=True
    )
    dilation_kernel = np.ones((DISPARITY_DILATION_SIZE_PX, DISPARITY_DILATION_SIZE_PX))
    dilated = cv2.dilate(disparity[tuple(nearest_indices)], dilation_kernel)
    return cv2.GaussianBlur(dilated, (0, 0), DISPARITY_BLUR_SIGMA_PX)
