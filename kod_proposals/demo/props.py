"""Renders labelled cartons and tins into an image and its depth image.

The labels show "Coffee" (Rachel Michetti), "Chelsea" (Stefan van der Walt) and "Rocket" (SpaceX), as scikit-image ships
them.
"""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from skimage.data import chelsea, coffee, rocket

from kod_proposals.core.array_types import BgrImage, ByteArray, FloatArray, IntArray, Matrix4, PixelMask, Points
from kod_proposals.geometry import CameraModel

CARTON_SIDE_COUNT = 4
TIN_SIDE_COUNT = 24
TIN_LABEL_COUNT = 3  # Copies around a tin. A carton has one on each side.

LABEL_WIDTH_PX = 96
LABEL_HEIGHT_PX = 128
PHOTOGRAPH_BOX_PX = (10, 44, 76, 72)  # x, y, width and height on the label.
TEXT_FONT = cv2.FONT_HERSHEY_DUPLEX
TEXT_SCALE = 0.65
TEXT_BASELINE_PX = 30
TEXT_COLOUR = (250, 250, 250)
LID_GREY_LEVEL = 160  # Mixed in equal parts with the prop's colour.

LIGHT_DIRECTION = np.array([-0.35, -0.75, 0.56])  # Towards the light, in the map frame.
AMBIENT_WEIGHT = 0.55
DIFFUSE_WEIGHT = 0.45
SHADOW_OPACITY = 0.55
SHADOW_DECAY_M = 0.035
ANTIALIAS_SIGMA_PX = 0.6


class Prop(NamedTuple):
    """An upright regular prism: a carton, or with many sides a tin."""

    side_count: int
    inradius_m: float  # From the axis to a side.
    height_m: float
    colour: tuple[int, int, int]  # BGR.
    label: BgrImage


class PropPose(NamedTuple):
    """A prop's pose in the map frame, whose floor is at z = 0."""

    x_m: float
    y_m: float
    yaw_rad: float


def make_props() -> dict[str, Prop]:
    """Return the demo's props by name."""
    return {
        "coffee": _make_prop(TIN_SIDE_COUNT, 0.07, 0.19, (30, 150, 225), "COFFEE", coffee()[20:390, 100:490]),
        "cat food": _make_prop(CARTON_SIDE_COUNT, 0.07, 0.22, (140, 50, 130), "KITTY", chelsea()[:, 70:390]),
        "model kit": _make_prop(CARTON_SIDE_COUNT, 0.075, 0.21, (190, 100, 20), "ROCKET", rocket()[100:, 160:490]),
    }


def draw_prop(
    image: BgrImage, depth: FloatArray, camera_model: CameraModel, camera_pose: Matrix4, prop: Prop, prop_pose: PropPose
) -> None:
    """Ray-cast `prop` and its shadow into `image` and `depth`, (H, W) metres, in place.

    `camera_pose` maps the camera's optical frame to the map frame.
    """
    # From here on, coordinates have the map's axes and their origin at the centre of the prop's base.
    rotation = camera_pose[:3, :3]
    camera_position = camera_pose[:3, 3] - (prop_pose.x_m, prop_pose.y_m, 0)
    (left, top), (right, bottom) = _compute_pixel_bounds(prop, camera_model, rotation, camera_position)
    if left >= right or top >= bottom:
        return
    image = image[top:bottom, left:right]
    depth = depth[top:bottom, left:right]
    rows, columns = np.mgrid[top:bottom, left:right]
    rays = np.dstack([columns, rows, np.ones_like(rows)]) @ (rotation @ np.linalg.inv(camera_model.camera_matrix)).T

    normals = _compute_face_normals(prop, prop_pose.yaw_rad)
    face_indices, prop_depth, is_hit = _intersect_rays(prop, normals, camera_position, rays)
    is_visible = is_hit & (prop_depth < depth)
    shadow_gain = _compute_shadow_gain(prop, normals, camera_position + rays * depth[..., None])

    colours = _sample_label(prop, camera_position + rays * prop_depth[..., None], prop_pose.yaw_rad).astype(float)
    is_lid = face_indices == prop.side_count
    colours[is_lid] = np.add(prop.colour, LID_GREY_LEVEL) / 2
    colours *= AMBIENT_WEIGHT + DIFFUSE_WEIGHT * (normals @ LIGHT_DIRECTION).clip(0)[face_indices, None]

    alpha = _antialias_image(is_visible.astype(float))[..., None]
    image[:] = alpha * _antialias_image(colours) + (1 - alpha) * image * shadow_gain[..., None]
    depth[is_visible] = prop_depth[is_visible]


def _make_prop(
    side_count: int,
    inradius_m: float,
    height_m: float,
    colour: tuple[int, int, int],
    text: str,
    rgb_photograph: ByteArray,
) -> Prop:
    label = np.full((LABEL_HEIGHT_PX, LABEL_WIDTH_PX, 3), colour, np.uint8)
    x, y, width, height = PHOTOGRAPH_BOX_PX
    photograph = cv2.resize(rgb_photograph[..., ::-1], (width, height), interpolation=cv2.INTER_AREA)
    label[y : y + height, x : x + width] = photograph
    (text_width, _), _ = cv2.getTextSize(text, TEXT_FONT, TEXT_SCALE, 1)
    text_origin = ((LABEL_WIDTH_PX - text_width) // 2, TEXT_BASELINE_PX)
    cv2.putText(label, text, text_origin, TEXT_FONT, TEXT_SCALE, TEXT_COLOUR, 1, cv2.LINE_AA)
    return Prop(side_count, inradius_m, height_m, colour, label)


def _compute_pixel_bounds(
    prop: Prop, camera_model: CameraModel, rotation: FloatArray, camera_position: FloatArray
) -> IntArray:
    """Return [[left, top], [right, bottom]] around the prop and its shadow, clipped to the image."""
    half_extent_m = 1.5 * prop.inradius_m + 3 * SHADOW_DECAY_M
    limits_m = (-half_extent_m, half_extent_m)
    corners = np.array(list(product(limits_m, limits_m, (0, prop.height_m))))
    projected = (corners - camera_position) @ rotation @ camera_model.camera_matrix.T
    pixels = projected[:, :2] / projected[:, 2:]
    return np.clip([pixels.min(0), pixels.max(0) + 1], 0, camera_model.image_shape[::-1]).astype(int)


def _compute_face_normals(prop: Prop, yaw_rad: float) -> Points:
    """Return the outward normals (side_count + 2, 3) of the sides, the lid and the base, in that order."""
    angles = yaw_rad + 2 * np.pi * np.arange(prop.side_count) / prop.side_count
    side_normals = np.column_stack([np.sin(angles), -np.cos(angles), np.zeros_like(angles)])
    return np.vstack([side_normals, (0, 0, 1), (0, 0, -1)])


def _intersect_rays(
    prop: Prop, normals: Points, origin: FloatArray, rays: FloatArray
) -> tuple[IntArray, FloatArray, PixelMask]:
    """Return for each of `rays` (H, W, 3) the face that it enters, the depth there, and whether it hits the prop.

    A ray is inside a convex solid from the last half-space that it enters to the first that it leaves.
    """
    face_offsets_m = np.append(np.full(prop.side_count, prop.inradius_m), (prop.height_m, 0))
    normal_components = rays @ normals.T + 1e-12  # The offset prevents a division by zero.
    plane_depths = (face_offsets_m - normals @ origin) / normal_components
    entry_depths = np.where(normal_components < 0, plane_depths, -np.inf)
    entry_depth = entry_depths.max(-1)
    exit_depth = np.where(normal_components > 0, plane_depths, np.inf).min(-1)
    return entry_depths.argmax(-1), entry_depth, entry_depth < exit_depth


def _compute_shadow_gain(prop: Prop, normals: Points, background_points: FloatArray) -> FloatArray:
    """Return the brightness factor (H, W) for `background_points` (H, W, 3). The floor darkens near the prop."""
    distance_m = (background_points[..., :2] @ normals[: prop.side_count, :2].T).max(-1) - prop.inradius_m
    is_on_floor = background_points[..., 2] < SHADOW_DECAY_M
    return np.where(is_on_floor, 1 - SHADOW_OPACITY * np.exp(-distance_m.clip(0) / SHADOW_DECAY_M), 1)


def _sample_label(prop: Prop, surface_points: FloatArray, yaw_rad: float) -> BgrImage:
    """Return the label's colour at `surface_points` (H, W, 3)."""
    is_carton = prop.side_count == CARTON_SIDE_COUNT
    label_count = CARTON_SIDE_COUNT if is_carton else TIN_LABEL_COUNT
    azimuth_rad = np.arctan2(surface_points[..., 0], -surface_points[..., 1]) - yaw_rad
    # The horizontal texture coordinate, from -0.5 to 0.5 across each copy of the label.
    u = (azimuth_rad * label_count / (2 * np.pi) + 0.5) % 1 - 0.5
    if is_carton:  # Converts an angle to a position on a flat side.
        u = np.tan(u * np.pi / 2) / 2
    v = 1 - surface_points[..., 2] / prop.height_m
    label_pixels = (np.dstack([u + 0.5, v]) * (LABEL_WIDTH_PX, LABEL_HEIGHT_PX)).astype(np.float32)
    return cv2.remap(prop.label, label_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _antialias_image(image: FloatArray) -> FloatArray:
    return cv2.GaussianBlur(image, (3, 3), ANTIALIAS_SIGMA_PX)
