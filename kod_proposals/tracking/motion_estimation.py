"""The scene's motion between two frames, from one coarse optical flow field that serves all regions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import FloatArray, FlowField, GreyImage, Matrix3
from kod_proposals.core.images import THUMBNAIL_STRIDE_PX
from kod_proposals.core.jit import inline_kernel, kernel
from kod_proposals.core.optical_flow import estimate_global_shift
from kod_proposals.geometry import Sensing
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.object_frame import AffineMatrices, Poses, transform_point

# Motion hypotheses. Lengths are in pixels of the thumbnail.
MIN_THUMBNAIL_SIDE_PX = 12  # Optical flow cannot run on a smaller image.
MIN_HYPOTHESIS_SHIFT_PX = 1.5  # Optical flow follows a smaller shift without a hypothesis of its own.
MIN_ROTATION_COSINE = 0.7  # Beyond 45 degrees, the views hardly overlap.
# On repetitive scenes several hypotheses fit. Constant velocity is likelier than a new motion, and a pose is likeliest.
NEW_MOTION_PRIOR = 1.0
CONSTANT_VELOCITY_PRIOR = 1.1
CAMERA_POSE_PRIOR = 1.2

# The fit of a region's own motion.
FLOW_SAMPLES_PER_AXIS = 5
FLOW_SAMPLE_RADIUS_CELLS = 9.0
# Flow this coarse cannot resolve a small region's rotation or scale change, so those follow the camera.
REGULARISATION_VARIANCE_PX2 = 30.0**2


@dataclass
class SceneMotion:
    """The motion from the previous frame to the current one."""

    flow: FlowField  # In pixels of the thumbnail.
    camera_transform: Matrix3  # The affine transform that fits the flow best, in pixels of the working resolution.

    def compute_local_transforms(self, poses: Poses) -> AffineMatrices:
        """Return the scene's motion at each region, in pixels of the working resolution."""
        return fit_local_transforms(self.flow, self.camera_transform, poses)


NO_MOTION = SceneMotion(np.zeros((1, 1, 2), np.float32), np.eye(3))


class _Hypothesis(NamedTuple):
    homography: Matrix3  # From the previous thumbnail to the current one.
    prior: float  # Divides the photometric error.


class MotionEstimator:
    """Estimates the scene's motion between consecutive frames.

    Dense optical flow follows only small displacements. It therefore starts from each of several hypotheses, and the
    result with the lowest photometric error wins.
    """

    def __init__(self) -> None:
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._optical_flow.setFinestScale(0)
        self._optical_flow.setPatchStride(3)
        self._optical_flow.setGradientDescentIterations(6)
        self._previous_thumbnail: GreyImage | None = None
        self._previous_sensing = Sensing()
        self._previous_shift = np.zeros(2)

    def update(self, frame: Frame) -> SceneMotion:
        """Return the motion since the previous frame, or NO_MOTION for a first, static or very small frame."""
        previous = self._previous_thumbnail
        if frame.is_static and previous is not None:
            return NO_MOTION
        current = frame.grey_thumbnail
        previous_sensing = self._previous_sensing
        self._previous_thumbnail = current
        self._previous_sensing = frame.sensing
        if previous is None or min(current.shape) < MIN_THUMBNAIL_SIDE_PX:
            return NO_MOTION

        hypotheses = self._make_translation_hypotheses(previous, current)
        rotation_homography = _compute_rotation_homography(previous_sensing, frame.sensing, current.shape)
        if rotation_homography is not None:
            hypotheses.append(_Hypothesis(rotation_homography, CAMERA_POSE_PRIOR))
        correspondences = self._find_best_correspondences(previous, current, hypotheses)

        pixel_grid = _get_pixel_grid(current.shape)
        camera_transform = _fit_camera_transform(pixel_grid, correspondences)
        # The third coordinate scales the transform's translation to pixels of the thumbnail.
        centre = np.array([current.shape[1] / 2, current.shape[0] / 2, 1 / THUMBNAIL_STRIDE_PX])
        self._previous_shift = (camera_transform @ centre - centre)[:2]
        return SceneMotion(correspondences - pixel_grid, camera_transform)

    def _make_translation_hypotheses(self, previous: GreyImage, current: GreyImage) -> list[_Hypothesis]:
        hypotheses = [_Hypothesis(_make_translation(self._previous_shift), CONSTANT_VELOCITY_PRIOR)]
        shift = estimate_global_shift(previous, current)
        if np.abs(shift - self._previous_shift).max() > MIN_HYPOTHESIS_SHIFT_PX:
            hypotheses.append(_Hypothesis(_make_translation(shift), NEW_MOTION_PRIOR))
        return hypotheses

    def _find_best_correspondences(
        self, previous: GreyImage, current: GreyImage, hypotheses: list[_Hypothesis]
    ) -> FloatArray:
        results = [self._find_correspondences(previous, current, hypothesis.homography) for hypothesis in hypotheses]
        costs = [
            _compute_photometric_error(previous, current, correspondences) / hypothesis.prior
            for correspondences, hypothesis in zip(results, hypotheses, strict=True)
        ]
        return results[costs.index(min(costs))]

    def _find_correspondences(self, previous: GreyImage, current: GreyImage, homography: Matrix3) -> FloatArray:
        """Return (H, W, 2): for each pixel of `previous`, its x and y in `current`."""
        aligned = cv2.warpPerspective(
            current,
            homography,
            previous.shape[::-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        residual_flow = self._optical_flow.calc(previous, aligned, None)
        return cv2.perspectiveTransform(_get_pixel_grid(previous.shape) + residual_flow, homography)


def _make_translation(shift: FloatArray) -> Matrix3:
    """Return the translation by `shift`, rounded to integer pixels so that warping needs no interpolation."""
    return np.array([[1, 0, np.rint(shift[0])], [0, 1, np.rint(shift[1])], [0, 0, 1]])


@lru_cache(maxsize=8)
def _get_pixel_grid(shape: tuple[int, int]) -> FloatArray:
    """Return (H, W, 2): each pixel's own x and y."""
    rows, columns = np.indices(shape, np.float32)
    return np.dstack([columns, rows])


def _compute_rotation_homography(
    previous: Sensing, current: Sensing, thumbnail_shape: tuple[int, ...]
) -> Matrix3 | None:
    """Return the homography K R K^-1 between thumbnails, or None if the rotation is unknown or out of range."""
    if not (current.lens and current.pose and previous.pose and current.pose.frame_id == previous.pose.frame_id):
        return None
    rotation = current.pose.matrix[:3, :3].T @ previous.pose.matrix[:3, :3]
    scale_x = thumbnail_shape[1] / current.lens.image_shape[1]
    scale_y = thumbnail_shape[0] / current.lens.image_shape[0]
    camera_matrix = np.diag([scale_x, scale_y, 1]) @ current.lens.camera_matrix
    cosine = (np.trace(rotation) - 1) / 2
    max_cosine = np.cos(MIN_HYPOTHESIS_SHIFT_PX / max(camera_matrix[0, 0], 1))
    if not MIN_ROTATION_COSINE < cosine < max_cosine:
        return None
    return camera_matrix @ rotation @ np.linalg.inv(camera_matrix)


def _compute_photometric_error(previous: GreyImage, current: GreyImage, correspondences: FloatArray) -> float:
    """Return the mean absolute difference between the pixels of `previous` and their correspondences in `current`."""
    warped = cv2.remap(
        current, correspondences[..., 0], correspondences[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return cv2.norm(previous, warped, cv2.NORM_L1) / previous.size


def _fit_camera_transform(pixel_grid: FloatArray, correspondences: FloatArray) -> Matrix3:
    """Fit an affine transform robustly to every fourth row and column, in pixels of the working resolution."""
    source = (pixel_grid[2::4, 2::4].reshape(-1, 2) + 0.5) * THUMBNAIL_STRIDE_PX
    target = (correspondences[2::4, 2::4].reshape(-1, 2) + 0.5) * THUMBNAIL_STRIDE_PX
    transform, _ = cv2.estimateAffine2D(source, target, method=cv2.LMEDS, maxIters=50, refineIters=0)
    return np.eye(3) if transform is None else np.vstack([transform, (0, 0, 1)])


@inline_kernel
def _sample_flow(flow: FlowField, x: float, y: float) -> tuple[float, float]:
    """Interpolate `flow` bilinearly at (x, y). The point and the result are in pixels of the working resolution."""
    u = min(max(x / THUMBNAIL_STRIDE_PX - 0.5, 0), flow.shape[1] - 1)
    v = min(max(y / THUMBNAIL_STRIDE_PX - 0.5, 0), flow.shape[0] - 1)
    dx = dy = 0.0
    for row, row_weight in ((int(v), 1 - v % 1), (min(int(v) + 1, flow.shape[0] - 1), v % 1)):
        for column, column_weight in ((int(u), 1 - u % 1), (min(int(u) + 1, flow.shape[1] - 1), u % 1)):
            dx += row_weight * column_weight * flow[row, column, 0]
            dy += row_weight * column_weight * flow[row, column, 1]
    return dx * THUMBNAIL_STRIDE_PX, dy * THUMBNAIL_STRIDE_PX


@kernel
def fit_local_transforms(flow: FlowField, camera: Matrix3, poses: Poses) -> AffineMatrices:
    """Return, for each region, the transform `camera` followed by the similarity that fits the residual flow there.

    With points p and residuals d as complex numbers relative to their means, the regularised least-squares fit is
    scale_change + i rotation = mean(conj(p) d) / (mean(|p|^2) + REGULARISATION_VARIANCE_PX2).
    """
    transforms = np.empty((len(poses), 2, 3))
    for region in range(len(poses)):
        count = sum_x = sum_y = sum_dx = sum_dy = sum_squares = sum_dot = sum_cross = 0.0
        for row in range(FLOW_SAMPLES_PER_AXIS):
            for column in range(FLOW_SAMPLES_PER_AXIS):
                u = FLOW_SAMPLE_RADIUS_CELLS * (2 * column / (FLOW_SAMPLES_PER_AXIS - 1) - 1)
                v = FLOW_SAMPLE_RADIUS_CELLS * (2 * row / (FLOW_SAMPLES_PER_AXIS - 1) - 1)
                x, y = transform_point(poses[region], u, v)
                if 0 <= x < flow.shape[1] * THUMBNAIL_STRIDE_PX and 0 <= y < flow.shape[0] * THUMBNAIL_STRIDE_PX:
                    flow_x, flow_y = _sample_flow(flow, x, y)
                    observed_x, observed_y = x + flow_x, y + flow_y
                    x, y = transform_point(camera, x, y)
                    dx, dy = observed_x - x, observed_y - y
                    count += 1
                    sum_x += x
                    sum_y += y
                    sum_dx += dx
                    sum_dy += dy
                    # The compiler may reassociate sums, so the order of these statements affects the rounding.
                    sum_cross = sum_cross + x * dy - y * dx
                    sum_dot = sum_dot + x * dx + y * dy
                    sum_squares = sum_squares + x * x + y * y
        count = max(count, 1.0)
        mean_x, mean_y = sum_x / count, sum_y / count
        mean_dx, mean_dy = sum_dx / count, sum_dy / count
        variance = sum_squares / count - mean_x * mean_x - mean_y * mean_y + REGULARISATION_VARIANCE_PX2
        scale_change = (sum_dot / count - mean_x * mean_dx - mean_y * mean_dy) / variance
        rotation = (sum_cross / count - mean_x * mean_dy + mean_y * mean_dx) / variance
        for column in range(3):
            transforms[region, 0, column] = (1 + scale_change) * camera[0, column] - rotation * camera[1, column]
            transforms[region, 1, column] = rotation * camera[0, column] + (1 + scale_change) * camera[1, column]
        transforms[region, 0, 2] += mean_dx - scale_change * mean_x + rotation * mean_y
        transforms[region, 1, 2] += mean_dy - rotation * mean_x - scale_change * mean_y
    return transforms
