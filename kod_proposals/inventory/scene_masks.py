"""Finds the surveys, and the pixels of the images of changes, that may show a candidate, from its locations."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import Array
from kod_proposals.geometry import Location, Viewpoint
from kod_proposals.inventory.mapping.depth_key_frames import CROP_MARGIN_FRACTION
from kod_proposals.inventory.records import ChangeKind
from kod_proposals.inventory.storage import locations, map_tables
from kod_proposals.inventory.storage.store import Store

MAX_CAMERA_DISTANCE_M = 5.0  # The image of a change is taken from at most this distance.
MIN_VIEW_ANGLE_COSINE = 0.5
MAX_SOURCE_SURVEY_COUNT = 16
MASK_SIDE_PX = 64
MIN_SUPPORT_DISTANCE_M = 0.06  # A surface this far below an object's 3D box is the floor or the table under it.
MAX_BOX_MARGIN_M = 0.1  # A large object's position error is mostly its own extent, which its size already covers.
FALLBACK_RADIUS_M = 1.5  # Without a survey of a change, its image may show any object within this distance.
FALLBACK_SIZE_M = 0.5  # For a candidate that has changes but no location.
_UNIT_GRID = 0.5 * np.indices((5, 5, 5)).reshape(3, -1).T - 1
_OWN_IDS = "SELECT ?1 UNION SELECT id FROM heirs WHERE heir = ?1"


class ChangeMask(NamedTuple):
    row_id: int
    candidate_id: int  # The object that changed.
    run: int
    mask: Array  # Boolean, at the size of the image.


class SceneLocator:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._surveys = map_tables.read_key_frame_viewpoints(store)
        self._runs = np.array([run for _, run, _ in self._surveys], int)
        self._poses = np.array([viewpoint.matrix for _, _, viewpoint in self._surveys]).reshape(-1, 4, 4)

    def find_key_frame_keys(self, candidate_id: int) -> set[int]:
        """Return the surveys whose images may show the candidate: all, if one of its locations is unknown."""
        keys = {key for (key,) in self._store.execute("SELECT key FROM surveys WHERE jpeg NOT NULL")}
        if not self._has_complete_history(candidate_id):
            return keys
        grids = []
        for location in self._get_history(candidate_id):
            radius_m = max(location.size) / 2 + location.error + locations.MIN_FORMER_LOCATION_DISTANCE_M
            grids.append(location.position + radius_m * _UNIT_GRID)
        points = np.concatenate(grids)
        return keys & {
            key for key, _, viewpoint in self._surveys if np.isfinite(viewpoint.project_points(points)[0]).any()
        }

    def find_change_masks(self, candidate_id: int, neighbour_ids: set[int]) -> Iterator[ChangeMask]:
        """Yield the non-empty masks of the candidate in the images of changes.

        If one of its locations is unknown, a change of one of `neighbour_ids` that no known location explains is masked
        completely.
        """
        history = self._get_history(candidate_id)
        is_complete = self._has_complete_history(candidate_id)
        owner = "coalesce((SELECT heir FROM heirs WHERE id = candidate), candidate)"
        query = f"SELECT rowid, {owner}, run, change, origin, destination, jpeg FROM changes WHERE jpeg NOT NULL"
        for row_id, owner_id, run, change_type, origin_json, destination_json, jpeg in self._store.execute(query):
            height, width = decode_image(np.frombuffer(jpeg, np.uint8), f"the image of change {row_id}").shape[:2]
            position = np.array(json.loads(origin_json if change_type == ChangeKind.GONE else destination_json))
            surveys = self._find_source_surveys(position, run, change_type)
            mask = self._draw_locations(history, position, max(self._get_size(owner_id)), surveys, (height, width))
            if not is_complete and owner_id in neighbour_ids and not mask.any():
                mask[:] = True
            if mask.any():
                yield ChangeMask(row_id, owner_id, run, mask)

    def _has_complete_history(self, candidate_id: int) -> bool:
        """Earlier releases dropped the location of a merged candidate, and kept no former location."""
        if locations.get_former_locations(self._store, candidate_id):
            return True
        was_merged = self._store.execute("SELECT 1 FROM heirs WHERE heir = ?", candidate_id).fetchone()
        return not was_merged and self._store.read_map_location(candidate_id) is not None

    def _get_size(self, candidate_id: int) -> list[float]:
        history = locations.get_location_history(self._store, candidate_id)
        return history[-1].size if history else [FALLBACK_SIZE_M] * 3

    def _get_history(self, candidate_id: int) -> list[Location]:
        """Return the candidate's stored locations, and those at both ends of its changes."""
        history = locations.get_location_history(self._store, candidate_id)
        size = self._get_size(candidate_id)
        query = f"SELECT origin, destination FROM changes WHERE candidate IN ({_OWN_IDS})"
        for row in self._store.execute(query, candidate_id).fetchall():
            history += [Location("", position, size, 0.0) for position in map(json.loads, row) if position]
        return history

    def _find_source_surveys(self, position: Array, run: int, change_type: str) -> list[tuple[int, Viewpoint]]:
        """Return the keys and viewpoints from which the image of a change may be. The store does not record which."""
        offsets = position - self._poses[:, :3, 3]
        distances_m = np.linalg.norm(offsets, axis=1)
        is_ahead = (offsets * self._poses[:, :3, 2]).sum(1) > MIN_VIEW_ANGLE_COSINE * distances_m
        is_facing = is_ahead & (distances_m < MAX_CAMERA_DISTANCE_M)
        is_source_run = self._runs == run if change_type == ChangeKind.GONE else self._runs < run
        for indices in (np.flatnonzero(is_facing & is_source_run), np.flatnonzero(is_facing)):
            stride = len(indices) // MAX_SOURCE_SURVEY_COUNT + 1
            sources = []
            for index in indices[::stride].tolist():
                key, _, viewpoint = self._surveys[index]
                if np.isfinite(viewpoint.project_points(position[None])[0]).all():
                    sources.append((key, viewpoint))
            if sources:
                return sources
        return []

    def _draw_locations(
        self,
        history: list[Location],
        position: Array,
        size_m: float,
        surveys: list[tuple[int, Viewpoint]],
        shape: tuple[int, int],
    ) -> Array:
        """Return the mask of the unoccluded 3D boxes of `history`, for an image of `shape` centred on `position`."""
        mask = np.zeros(shape, bool)
        if not surveys:
            clearances_m = [math.dist(location.position, position) - max(location.size) / 2 for location in history]
            mask[:] = min(clearances_m, default=math.inf) < FALLBACK_RADIUS_M
        for key, viewpoint in surveys:
            if not any(_can_overlap(location, position, size_m, viewpoint) for location in history):
                continue
            rays = _create_window_rays(position, size_m, viewpoint)
            entry_depths = _compute_entry_depths(rays, viewpoint, history)
            is_hit = np.isfinite(entry_depths)
            if is_hit.any() and (depth := map_tables.read_key_frame_depth(self._store, key)) is not None:
                measured_depths = _sample_depth(depth, rays, viewpoint)
                is_occluded = (measured_depths > 0) & (measured_depths < entry_depths)
                heights_m = measured_depths * (rays @ viewpoint.matrix[2, :3]) + viewpoint.matrix[2, 3]
                min_height_m = min(location.position[2] - location.size[2] / 2 for location in history)
                is_support = (measured_depths > 0) & (heights_m < min_height_m - MIN_SUPPORT_DISTANCE_M)
                centre_in_frame = viewpoint.project_points(position[None])[0][0]
                mask |= _fit_mask(is_hit & ~is_occluded & ~is_support, shape, centre_in_frame)
        return mask


def _fit_mask(square_mask: Array, shape: tuple[int, int], centre_in_frame: Array) -> Array:
    """Scale `square_mask` to an image of `shape`, which the frame's nearest border may have clipped.

    `centre_in_frame` is the square's centre in normalised image coordinates (x, y).
    """
    height, width = shape
    side_px = max(height, width)
    dilated = cv2.dilate(square_mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    scaled = cv2.resize(dilated, (side_px, side_px), interpolation=cv2.INTER_NEAREST) > 0
    left = side_px - width if centre_in_frame[0] < 0.5 else 0
    top = side_px - height if centre_in_frame[1] < 0.5 else 0
    return scaled[top : top + height, left : left + width]


def _can_overlap(location: Location, position: Array, size_m: float, viewpoint: Viewpoint) -> bool:
    """Return whether the bounding spheres of `location` and of the image around `position` overlap in the view."""
    offsets = np.array([location.position, position]) - viewpoint.matrix[:3, 3]
    distances_m = np.linalg.norm(offsets, axis=1) + 1e-9
    location_radius_m = math.hypot(*(side_m / 2 + MAX_BOX_MARGIN_M for side_m in location.size))
    window_radius_m = math.sqrt(2) * (0.5 + CROP_MARGIN_FRACTION) * size_m
    half_angles = np.arcsin(np.minimum(np.array([location_radius_m, window_radius_m]) / distances_m, 1))
    return bool(offsets[0] @ offsets[1] / distances_m.prod() >= np.cos(half_angles.sum()))


def _create_window_rays(position: Array, size_m: float, viewpoint: Viewpoint) -> Array:
    """Return (MASK_SIDE_PX, MASK_SIDE_PX, 3) camera-frame rays with z = 1 through the image of a change."""
    centre = (position - viewpoint.matrix[:3, 3]) @ viewpoint.matrix[:3, :3]
    offsets_m = np.linspace(-1, 1, MASK_SIDE_PX) * (0.5 + CROP_MARGIN_FRACTION) * size_m
    x, y = np.meshgrid(centre[0] + offsets_m, centre[1] + offsets_m)
    return np.dstack([x, y, np.full_like(x, centre[2])]) / centre[2]


def _compute_entry_depths(rays: Array, viewpoint: Viewpoint, history: list[Location]) -> Array:
    """Return the depth in metres at which each ray first enters a 3D box of `history`, or infinity."""
    directions = rays @ viewpoint.matrix[:3, :3].T
    directions[directions == 0] = 1e-9
    entry_depths = np.full(rays.shape[:2], np.inf)
    for location in history:
        half_size = np.array(location.size) / 2 + min(location.error, MAX_BOX_MARGIN_M)
        offset = location.position - viewpoint.matrix[:3, 3]
        plane_depths = np.array([(offset - half_size) / directions, (offset + half_size) / directions])
        entry = plane_depths.min(0).max(-1).clip(0)
        is_hit = entry < plane_depths.max(0).min(-1)
        entry_depths[is_hit] = np.minimum(entry_depths, entry)[is_hit]
    return entry_depths


def _sample_depth(depth: Array, rays: Array, viewpoint: Viewpoint) -> Array:
    """Return the measured depth along each ray, or 0 where it is unknown."""
    coordinates = viewpoint.camera_model.project_points(rays)
    x, y = (np.nan_to_num(coordinates) * depth.shape[::-1]).astype(int).transpose(2, 0, 1)
    return np.where(np.isfinite(coordinates).all(2), depth[y, x], 0)
