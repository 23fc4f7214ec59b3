"""Converts between sensor_msgs/CameraInfo and `CameraModel`, without rclpy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kod_proposals.core.array_types import FloatArray
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraModel

FISHEYE_MODEL_NAMES = ("equidistant", "fisheye")
FISHEYE_COEFFICIENT_COUNT = 4
PLUMB_BOB_COEFFICIENT_COUNT = 5
MAX_COEFFICIENT_COUNT = 14  # The length of OpenCV's most general distortion vector.


def decode_camera_info(camera_info: Any, rectified: bool) -> CameraModel:
    """Convert a CameraInfo, with its region of interest applied. `rectified` selects P instead of K and D."""
    if rectified:
        camera_matrix = _get_array_field(camera_info, "p").reshape(3, 4)[:, :3]
    else:
        camera_matrix = _get_array_field(camera_info, "k").reshape(3, 3)
    image_shape = (camera_info.height, camera_info.width)
    roi = camera_info.roi
    if roi.width and roi.height:
        image_shape = (roi.height, roi.width)
        camera_matrix[:2, 2] -= (roi.x_offset, roi.y_offset)
    if rectified:
        return make_camera_model(image_shape, camera_matrix, [], "")
    distortion = _get_array_field(camera_info, "d")
    return make_camera_model(image_shape, camera_matrix, distortion, camera_info.distortion_model)


def make_camera_model(
    image_shape: tuple[int, int], camera_matrix: ArrayLike, distortion: ArrayLike, distortion_model: str
) -> CameraModel:
    """Validate a calibration, and pad or truncate `distortion` to the length that OpenCV expects.

    `image_shape` is (height, width), and `camera_matrix` has nine values in row-major order.
    """
    matrix = np.array(camera_matrix, float).reshape(3, 3)
    coefficients = np.array(distortion, float)
    is_finite = np.isfinite(matrix).all() and np.isfinite(coefficients).all()
    if not (is_finite and min(matrix[0, 0], matrix[1, 1], *image_shape) > 0):
        raise InputError(
            f"the camera is not calibrated: its size ({image_shape[1]}x{image_shape[0]}) and focal lengths "
            f"({matrix[0, 0]:g}, {matrix[1, 1]:g}) must be positive, and all its coefficients finite"
        )
    is_fisheye = distortion_model in FISHEYE_MODEL_NAMES
    coefficient_count = FISHEYE_COEFFICIENT_COUNT if is_fisheye else MAX_COEFFICIENT_COUNT
    padded_coefficients = np.append(coefficients, np.zeros(coefficient_count))[:coefficient_count]
    return CameraModel(image_shape, matrix, padded_coefficients, is_fisheye)


def to_camera_info_fields(camera_model: CameraModel) -> dict[str, Any]:
    """Return the fields of the CameraInfo that describes `camera_model`, with matrices as flat lists."""
    distortion = camera_model.distortion
    if camera_model.is_fisheye:
        distortion_model = "equidistant"
    elif distortion[PLUMB_BOB_COEFFICIENT_COUNT:].any():
        distortion_model = "rational_polynomial"
    else:
        distortion_model = "plumb_bob"
        distortion = distortion[:PLUMB_BOB_COEFFICIENT_COUNT]
    matrices = {
        "d": distortion,
        "k": camera_model.camera_matrix,
        "r": np.eye(3),
        "p": np.column_stack([camera_model.camera_matrix, np.zeros(3)]),
    }
    height, width = camera_model.image_shape
    fields = {"height": height, "width": width, "distortion_model": distortion_model}
    return fields | {name: matrix.astype(float).ravel().tolist() for name, matrix in matrices.items()}


def _get_array_field(camera_info: Any, name: str) -> FloatArray:
    """Return a copy of the field `name`, which ROS 1 spells in upper case."""
    return np.array(getattr(camera_info, name if hasattr(camera_info, name) else name.upper()), float)
