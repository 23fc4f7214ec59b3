"""Renders two visits to the demo's workshop, with true poses. Between them one prop moves, one goes and one appears."""

from collections.abc import Iterator

import cv2
import numpy as np

from kod_proposals.core.array_types import FloatArray, Matrix4
from kod_proposals.demo.props import PropPose, draw_prop, make_props
from kod_proposals.demo.scene import IMAGE_SHAPE, LOOP_PERIOD_S, STEREO_BASELINE_M, WorkshopRenderer
from kod_proposals.geometry import CameraModel, CameraPose, Sensing
from kod_proposals.io.recording import Shot
from kod_proposals.sensing.timestamps import NS_PER_SECOND

FRAME_RATE_HZ = 10
SECONDS_PER_DAY = 86_400
CAMERA_MODEL = CameraModel(IMAGE_SHAPE, np.array([[1300, 0, 319.5], [0, 1300, 239.5], [0, 0, 1]]), np.zeros(5))

# The map's origin is on the floor below the photograph's camera, with y forward and z up.
# The height and the pitch are those of a plane fitted to the floor.
PHOTOGRAPH_HEIGHT_M = 1.059
PHOTOGRAPH_PITCH_RAD = 0.2495
PHOTOGRAPH_TO_MAP_ROTATION = cv2.Rodrigues(np.array([-np.pi / 2 - PHOTOGRAPH_PITCH_RAD, 0, 0]))[0]

PROP_POSES_BY_DAY = {
    1: {"coffee": PropPose(-0.16, 2.2, 0.0), "cat food": PropPose(0.12, 2.2, 0.35)},
    2: {"coffee": PropPose(0.38, 2.2, -0.2), "model kit": PropPose(-0.38, 2.22, -0.2)},
}


def render_visit_frames(day: int, duration_s: float) -> Iterator[Shot]:
    """Yield at least one frame of `day` 1 or 2, with calibration, depth and a pose in the map."""
    renderer = WorkshopRenderer(CAMERA_MODEL)
    props = make_props()
    start_ns = (day - 1) * SECONDS_PER_DAY * NS_PER_SECOND
    for number in range(max(1, round(duration_s * FRAME_RATE_HZ))):
        rotation_vector, position = _compute_camera_motion(day, number)
        image, depth = renderer.render_view(rotation_vector, (position / STEREO_BASELINE_M).tolist())
        camera_pose = _to_map_pose(rotation_vector, position)
        for name, prop_pose in PROP_POSES_BY_DAY[day].items():
            draw_prop(image, depth, CAMERA_MODEL, camera_pose, props[name], prop_pose)
        stamp_ns = start_ns + number * NS_PER_SECOND // FRAME_RATE_HZ
        yield Shot(image, stamp_ns, sensing=Sensing("camera", CAMERA_MODEL, depth, CameraPose("map", camera_pose)))


def _compute_camera_motion(day: int, frame_number: int) -> tuple[FloatArray, FloatArray]:
    """Return the camera's rotation vector and its position in metres, both in the photograph's optical frame.

    The view follows a loop: along the floor, and back along the shelves.
    """
    phase = 2 * np.pi * frame_number / FRAME_RATE_HZ / LOOP_PERIOD_S + 0.3 * day
    pan = -np.cos(phase)  # From -1 on the left to 1 on the right.
    tilt = np.clip(-1.6 * np.sin(phase), -1, 1)  # From -1 on the floor to 1 on the shelves.
    rotation_vector = np.array([0.002 + 0.066 * tilt, 0.055 + 0.08 * pan, 0])
    map_offset_m = np.array([(0.045 + 0.01 * day) * pan, 0.07 - 0.07 * np.sin(phase), 0])
    return rotation_vector, map_offset_m @ PHOTOGRAPH_TO_MAP_ROTATION


def _to_map_pose(rotation_vector: FloatArray, position: FloatArray) -> Matrix4:
    """Convert a pose in the photograph's optical frame to the map frame."""
    rotation, _ = cv2.Rodrigues(rotation_vector)
    pose = np.eye(4)
    pose[:3, :3] = PHOTOGRAPH_TO_MAP_ROTATION @ rotation
    pose[:3, 3] = PHOTOGRAPH_TO_MAP_ROTATION @ position + (0, 0, PHOTOGRAPH_HEIGHT_M)
    return pose
