"""Camera models and poses, and the conversion of image regions to bearings and, with depth, to positions.

In the camera's optical frame, x points right, y down and z forward. Lengths are in metres.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import Box, Boxes, DepthImage, FloatArray, Mask, Masks, Matrix3, Matrix4, Points
from kod_proposals.masks import MASK_CELL_CENTRES, sample_at_mask_cells

ASPECT_RATIO_TOLERANCE = 0.02  # The relative difference up to which one image can be a scaled copy of another.
METRES_PER_MILLIMETRE = 0.001

MIN_PROJECTION_DEPTH_M = 0.1
MAX_RAY_SLOPE = 10  # Bounds x / z and y / z for a field of view near 180 degrees.
RAY_SLOPE_MARGIN_FACTOR = 1.1

DEPTH_SAMPLE_STRIDE = 2  # In mask cells.
MIN_DEPTH_SAMPLE_COUNT = 3  # With fewer valid samples, a region's depth is unknown.
MIN_REGION_SIDE = 1e-3  # At z = 1.

# The midpoints of a box's left, right, top and bottom edges, as fractions of its size.
_EDGE_MIDPOINTS = ((0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1))


def has_same_aspect_ratio(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether images of these two shapes (height, width, ...) can show the same field of view."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < ASPECT_RATIO_TOLERANCE


@dataclass(frozen=True)
class CameraModel:
    """A camera's intrinsics in OpenCV's conventions, as `cv2.calibrateCamera` or a ROS `CameraInfo` gives them.

    The model also applies to resized images of the same aspect ratio. For a camera without distortion:

        CameraModel((480, 640), np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]]), np.zeros(5))

    Attributes:
        image_shape: The height and the width, in this order, of the calibration's images.
        camera_matrix: K, (3, 3) float64, in pixels. The centre of the top left pixel is at (0, 0).
        distortion: float64 coefficients (k1, k2, p1, p2[, k3, ...]), or (k1, k2, k3, k4) for a fisheye.
        is_fisheye: Whether `distortion` is for the equidistant model of `cv2.fisheye`.
    """

    image_shape: tuple[int, int]
    camera_matrix: Matrix3
    distortion: FloatArray
    is_fisheye: bool = False

    def unproject_points(self, points: Points, shape: tuple[int, ...]) -> Points:
        """Return the rays (N, 3) at z = 1 through `points` (N, 2), which are box coordinates in an image of `shape`."""
        pixels = (points * np.divide(self.image_shape, shape[:2])[::-1] - 0.5).reshape(-1, 1, 2)
        undistort_points = cv2.fisheye.undistortPoints if self.is_fisheye else cv2.undistortPoints
        slopes = undistort_points(pixels, self.camera_matrix, self.distortion).reshape(-1, 2)
        return np.column_stack([slopes, np.ones(len(slopes))])

    def project_points(self, points: Points) -> Points:
        """Project `points` (..., 3) in the optical frame to fractions (..., 2) of the image's width and height.

        A point outside the field of view gives NaN.
        """
        depths_m = np.where(points[..., 2:] > MIN_PROJECTION_DEPTH_M, points[..., 2:], np.nan)
        slopes = (points[..., :2] / depths_m).reshape(-1, 1, 2)
        # Far outside the field of view, the distortion polynomial maps points back into the image.
        is_projectable = np.abs(slopes[:, 0]).max(1) < RAY_SLOPE_MARGIN_FACTOR * self._max_ray_slope
        pixels = np.full((len(slopes), 2), np.nan)
        if is_projectable.any():
            pixels[is_projectable] = self._distort_points(slopes[is_projectable])
        coordinates = (pixels + 0.5) / self.image_shape[::-1]
        is_in_image = ((coordinates >= 0) & (coordinates < 1)).all(1)
        coordinates[~is_in_image] = np.nan
        return coordinates.reshape(*points.shape[:-1], 2)

    def _distort_points(self, slopes: FloatArray) -> Points:
        """Return the pixels (N, 2) of the rays with `slopes` (N, 1, 2), which are x / z and y / z."""
        if self.is_fisheye:
            return cv2.fisheye.distortPoints(slopes, self.camera_matrix, self.distortion)[:, 0]
        rays = cv2.convertPointsToHomogeneous(slopes)
        pixels, _ = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), self.camera_matrix, self.distortion)
        return pixels[:, 0]

    @cached_property
    def _max_ray_slope(self) -> float:
        """The largest x / z or y / z in the field of view."""
        grid_points = np.array([(x, y) for x in (0, 0.5, 1) for y in (0, 0.5, 1)]) * self.image_shape[::-1]
        slopes = self.unproject_points(grid_points, self.image_shape)[:, :2]
        return min(float(np.abs(slopes).max()), MAX_RAY_SLOPE)


class CameraPose(NamedTuple):
    """A camera's pose in a fixed frame whose z axis points up, at the time of one image.

    For a camera that is 1 m above the origin and faces along the x axis:

        CameraPose("map", np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 1], [0, 0, 0, 1.0]]))

    Attributes:
        frame_id: The fixed frame's name. From tf, it is `map` if that exists, else the root of the camera's tree.
        matrix: The (4, 4) transform of points from the camera's optical frame to the fixed frame, in metres.
        is_persistent: False for odometry, which drifts and has a new origin after each boot.
        base_matrix: The (4, 4) transform from the robot's base, whose x axis points forward, to the fixed frame.
    """

    frame_id: str
    matrix: Matrix4
    is_persistent: bool = True
    base_matrix: Matrix4 | None = None

    def get_base_position_and_yaw(self) -> FloatArray:
        """Return x, y, z and the yaw in radians of the base or, if that is unknown, of the camera."""
        if self.base_matrix is None:
            position = self.matrix[:3, 3]
            forward_axis = self.matrix[:3, 2]
        else:
            position = self.base_matrix[:3, 3]
            forward_axis = self.base_matrix[:3, 0]
        return np.append(position, np.arctan2(forward_axis[1], forward_axis[0]))


class Location(NamedTuple):
    """A candidate's location in the fixed frame, in metres. The field names are JSON keys."""

    frame_id: str
    position: list[float]  # The centre of the observed surface.
    size: list[float]  # Along the fixed frame's axes.
    error: float  # 90% of positions are within this distance of the true one.


class Sensing(NamedTuple):
    """The sensor data that accompanies an image. Every field is optional.

    `lens` gives each view a bearing, `depth` adds a position in the camera's frame, and `pose` adds locations in the
    fixed frame:

        Shot(image, stamp, Sensing("camera_optical_frame", lens=camera_model, depth=depth_image, pose=camera_pose))

    Attributes:
        frame_id: The name of the camera's optical frame.
        lens: The camera's intrinsics. They are ignored if their aspect ratio differs from the image's.
        depth: (H, W) uint16 millimetres or float32 metres along the optical axis, with zero or NaN where unknown.
            It must be aligned with the image, and may have any resolution of the same aspect ratio.
        pose: The camera's pose when the image was taken.
        camera: A name that distinguishes the cameras of one run.
    """

    frame_id: str = ""
    lens: CameraModel | None = None
    depth: DepthImage | None = None
    pose: CameraPose | None = None
    camera: str = ""


class CameraFrameLocation(NamedTuple):
    """The location of a view's object in the optical frame, with None where unknown. The field names are JSON keys."""

    frame_id: str = ""
    bearing: list[float] | None = None  # A unit vector.
    position: list[float] | None = None  # The centre of its visible surface, in metres.
    size: list[float] | None = None  # Its width, height and thickness, in metres.


class RegionMeasurements(NamedTuple):
    """The geometry of N image regions in the optical frame. Multiply a ray or a size by its depth to get metres."""

    rays: Points  # (N, 3): the centroid at z = 1.
    sizes: FloatArray  # (N, 3): the width, height and thickness at z = 1.
    depths_m: FloatArray  # (N,): the median z, or NaN where unknown.


def measure_regions(
    boxes: Boxes, masks: Masks, image_shape: tuple[int, ...], camera_model: CameraModel, depth: DepthImage | None
) -> RegionMeasurements:
    """Measure the regions of an image of `image_shape`. An empty mask counts as its entire box."""
    masks = masks | ~masks.any((1, 2), keepdims=True)
    rays = _unproject_centroids_and_edges(boxes, masks, image_shape, camera_model)
    sides = np.linalg.norm(rays[:, 2::2] - rays[:, 1::2], axis=2).clip(MIN_REGION_SIDE)
    sizes = np.column_stack([sides, sides.min(1)])
    if depth is None or not has_same_aspect_ratio(depth.shape, image_shape):
        return RegionMeasurements(rays[:, 0], sizes, np.full(len(boxes), np.nan))

    depth_boxes = boxes * np.tile(np.divide(depth.shape, image_shape[:2])[::-1], 2)
    lower_quartiles_m, depths_m, upper_quartiles_m = _compute_depth_quartiles(depth_boxes, masks, depth)
    # A mask's border covers some background, so only the quartile that is closer to the median gives the thickness.
    thicknesses = 4 * np.minimum(depths_m - lower_quartiles_m, upper_quartiles_m - depths_m) / depths_m
    sizes[:, 2] = np.where(np.isnan(depths_m), sizes[:, 2], thicknesses.clip(0, sides.max(1)))
    return RegionMeasurements(rays[:, 0], sizes, depths_m)


def _unproject_centroids_and_edges(
    boxes: Boxes, masks: Masks, image_shape: tuple[int, ...], camera_model: CameraModel
) -> FloatArray:
    """Return the rays (N, 5, 3) at z = 1 through each mask's centroid and its box's four `_EDGE_MIDPOINTS`."""
    if not len(boxes):
        return np.zeros((0, 5, 3))
    moments = np.column_stack([masks.sum(axis) @ MASK_CELL_CENTRES for axis in (1, 2)])
    centroids = moments / masks.sum((1, 2))[:, None]
    box_fractions = np.concatenate([centroids[:, None], np.tile(_EDGE_MIDPOINTS, (len(boxes), 1, 1))], 1)
    points = boxes[:, None, :2] + box_fractions * boxes[:, None, 2:]
    return camera_model.unproject_points(points.reshape(-1, 2), image_shape).reshape(-1, 5, 3)


def _compute_depth_quartiles(boxes: Boxes, masks: Masks, depth: DepthImage) -> FloatArray:
    """Return the quartiles (3, N) in metres of the valid depth under each mask, or NaN for too few samples."""
    samples = sample_at_mask_cells(depth, boxes, DEPTH_SAMPLE_STRIDE)
    is_valid = masks[:, ::DEPTH_SAMPLE_STRIDE, ::DEPTH_SAMPLE_STRIDE] & (samples > 0) & np.isfinite(samples)
    metres_per_unit = METRES_PER_MILLIMETRE if depth.dtype.kind == "u" else 1.0
    # Invalid samples become infinite, so they sort last.
    samples_m = np.where(is_valid, samples * metres_per_unit, np.inf).reshape(-1, samples.shape[1] ** 2)
    valid_counts = is_valid.sum((1, 2))
    quartiles_m = np.sort(samples_m)[np.arange(len(boxes)), np.outer((1, 2, 3), valid_counts) // 4]
    return np.where(valid_counts >= MIN_DEPTH_SAMPLE_COUNT, quartiles_m, np.nan)


def locate_in_camera_frame(box: Box, mask: Mask, shape: tuple[int, ...], sensing: Sensing) -> CameraFrameLocation:
    """Locate one region of an image of `shape` in the optical frame, as far as `sensing` allows."""
    if sensing.lens is None or not has_same_aspect_ratio(sensing.lens.image_shape, shape):
        return CameraFrameLocation(sensing.frame_id)
    (ray,), (size,), (depth_m,) = measure_regions(box[None], mask[None] > 0, shape, sensing.lens, sensing.depth)
    bearing = (ray / np.linalg.norm(ray)).round(5).tolist()
    if np.isnan(depth_m):
        return CameraFrameLocation(sensing.frame_id, bearing)
    position_m = (ray * depth_m).round(4).tolist()
    size_m = (size * depth_m).round(4).tolist()
    return CameraFrameLocation(sensing.frame_id, bearing, position_m, size_m)


class Viewpoint(NamedTuple):
    """A calibrated camera at one pose."""

    camera_model: CameraModel
    matrix: Matrix4  # From the optical frame to the fixed frame.

    def project_points(self, positions: Points) -> tuple[Points, FloatArray]:
        """Project `positions` (..., 3) in the fixed frame as `CameraModel.project_points` does. Also return their z."""
        points = (positions - self.matrix[:3, 3]) @ self.matrix[:3, :3]
        return self.camera_model.project_points(points), points[..., 2]
