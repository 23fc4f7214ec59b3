"""Bearings and positions in the camera's frame."""

import cv2
import numpy as np
import pytest

from kod_proposals.demo.scene import CAMERA_MODEL as DEMO_CAMERA_MODEL
from kod_proposals.geometry import CameraModel, Sensing, locate_in_camera_frame
from kod_proposals.masks import DEFAULT_MASK
from kod_proposals.parameters import Parameters
from kod_proposals.pipeline import Pipeline

IMAGE_SHAPE = (480, 640, 3)
CAMERA_MATRIX = np.array([[500, 0, 319.5], [0, 500, 239.5], [0, 0, 1]])
PINHOLE_MODEL = CameraModel((480, 640), CAMERA_MATRIX, np.zeros(5))
BOX = np.array([370.0, 140, 100, 50])  # Its centre is 100 pixels right of the optical axis and 75 above it.


def locate_box(depth):
    return locate_in_camera_frame(BOX, DEFAULT_MASK, IMAGE_SHAPE, Sensing("camera", PINHOLE_MODEL, depth))


@pytest.mark.parametrize(
    ("depth", "invalid_value"),
    [(np.full((480, 640), 2000, np.uint16), 0), (np.full((120, 160), 2, np.float32), np.nan)],
    ids=["millimetres", "metres at a lower resolution"],
)
def test_a_flat_object_is_located_despite_invalid_depth_at_its_centre(depth, invalid_value):
    width = depth.shape[1]
    depth[:, width * 400 // 640 : width * 460 // 640] = invalid_value
    location = locate_box(depth)
    assert location.position == pytest.approx([0.4, -0.3, 2], abs=1e-3)
    assert location.bearing == pytest.approx(np.array([0.4, -0.3, 2]) / np.hypot(0.5, 2), abs=1e-3)
    assert location.size == pytest.approx([0.4, 0.2, 0], abs=1e-3)


@pytest.mark.parametrize(
    "depth",
    [None, np.zeros((480, 640), np.uint16), np.ones((480, 480), np.float32)],
    ids=["missing", "invalid", "wrong aspect ratio"],
)
def test_without_usable_depth_only_the_bearing_is_known(depth):
    location = locate_box(depth)
    assert location.bearing
    assert location.position is None
    assert location.size is None


@pytest.mark.parametrize("is_fisheye", [False, True])
def test_unprojection_inverts_the_distortion_in_a_resized_image(is_fisheye):
    points = np.array([[[0.5, -0.3, 1.0]]])
    distortion = np.array([-0.2, 0.05, 0.001, 0.002])
    project_points = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    pixels = project_points(points, np.zeros(3), np.zeros(3), CAMERA_MATRIX, distortion)[0][0]
    camera_model = CameraModel((480, 640), CAMERA_MATRIX, distortion, is_fisheye)
    rays = camera_model.unproject_points((pixels + 0.5) / 2, (240, 320))
    assert rays == pytest.approx(points[0], abs=2e-3)


def add_depth_noise(shot, rng):
    """Return `shot` with its depth in millimetres, with 1% noise and invalid patches."""
    is_invalid = cv2.resize(rng.random((24, 32)), (640, 480)) < 0.4
    noisy_depth_mm = 1000 * shot.sensing.depth * rng.normal(1, 0.01, is_invalid.shape)
    depth = np.where(is_invalid, 0, noisy_depth_mm).astype(np.uint16)
    return shot._replace(sensing=shot.sensing._replace(depth=depth))


def compute_true_position(view, exact_depth):
    """Return the median of the exact points under the view's mask."""
    rows, columns = (np.argwhere(view.rasterise_mask()) + view.crop_box[1::-1]).T
    rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(DEMO_CAMERA_MODEL.camera_matrix).T
    return np.median(rays * exact_depth[rows, columns, None], axis=0)


def test_positions_in_the_demo_scene_are_within_three_percent_with_noisy_depth(demo_frames):
    rng = np.random.default_rng(0)
    with Pipeline(Parameters()) as pipeline:
        for shot in demo_frames:
            pipeline.update(add_depth_noise(shot, rng))
        views = [pipeline.consolidator.fetch(record.id)[1] for record in pipeline.consolidator.ranking()]
    relative_errors = []
    for view in views:
        expected_position = compute_true_position(view, demo_frames[view.frame].sensing.depth)
        error_m = np.linalg.norm((view.camera_location.position or 0) - expected_position)
        relative_errors.append(error_m / np.linalg.norm(expected_position))
    assert len(relative_errors) > 15
    assert np.median(relative_errors) < 0.03
