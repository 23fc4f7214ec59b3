"""Surveys: key frames that are kept with their depth and pose, so that a later run can tell what was not there."""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.geometry import Viewpoint
from kod_proposals.inventory.mapping.free_space import EMPTY, OCCUPIED, UNOBSERVED, classify_occupancy
from kod_proposals.inventory.mapping.position_estimation import PositionEstimates
from kod_proposals.inventory.storage import map_tables
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation.views import compute_crop_box, crop_image

MAX_DEPTH_KEY_FRAME_COUNT = 1000
STEP, TURN = 0.2, 0.25  # Metres and radians between a run's surveys.
ASKED = 8  # Of the surveys that have a place in view, the nearest ones are looked at.
CROP_MARGIN_FRACTION = 1.0  # A picture of a place has this margin, as a share of its object's size.


class OccupancyResult(NamedTuple):
    occupancy: int
    key_frame_key: int | None  # The key of the one that shows it best.


def _near(matrices: Array, matrix: Array, slack: float = 1.0) -> Array:
    close = np.linalg.norm(matrices[:, :3, 3] - matrix[:3, 3], axis=1) < slack * STEP
    return close & (matrices[:, :3, 2] @ matrix[:3, 2] > np.cos(slack * TURN))


def crop_around_position(place: PositionEstimates, viewpoint: Viewpoint, image: Array) -> Array | None:
    """The part of the image around one place."""
    (share,), (depth,) = viewpoint.project_points(place.positions)
    if np.isnan(share).any():
        return None
    side = (
        place.sizes.max()
        / depth
        * viewpoint.camera_model.camera_matrix[0, 0]
        * image.shape[1]
        / viewpoint.camera_model.image_shape[1]
    )
    where = np.array([*(share * image.shape[1::-1] - side / 2), side, side])
    return crop_image(image, compute_crop_box(where, CROP_MARGIN_FRACTION, image.shape)).copy()


class DepthKeyFrameSet:
    def __init__(self, store: Store) -> None:
        self._store, self._earlier = store, self._thinned(store)
        self._taken = np.zeros((0, 4, 4))
        self._unsaved: list[map_tables.DepthKeyFrame] = []
        self._uncommitted_keys: deque[int] = deque(maxlen=MAX_DEPTH_KEY_FRAME_COUNT)
        self._depth = lru_cache(64)(lambda key: map_tables.read_key_frame_depth(store, key))

    def is_new_viewpoint(self, viewpoint: Viewpoint) -> bool:
        """Return whether this run has no survey from nearby."""
        return not _near(self._taken, viewpoint.matrix).any()

    def add_key_frame(self, survey: map_tables.DepthKeyFrame) -> None:
        self._taken = np.concatenate([self._taken[1 - MAX_DEPTH_KEY_FRAME_COUNT :], survey.viewpoint.matrix[None]])
        self._unsaved.append(survey)

    def drop_unsaved_images(self) -> None:
        self._unsaved = [survey._replace(jpeg=None) for survey in self._unsaved]

    def save(self) -> None:
        for survey in self._unsaved:
            key = map_tables.add_depth_key_frame(self._store, survey, MAX_DEPTH_KEY_FRAME_COUNT)
            self._uncommitted_keys.append(key)
        self._unsaved.clear()

    def commit(self) -> None:
        self._uncommitted_keys.clear()

    def roll_back(self) -> None:
        """Delete the surveys taken since `commit`, which would otherwise replace valid ones in the next run."""
        for key in self._uncommitted_keys:
            map_tables.delete_depth_key_frame(self._store, key)
        self._uncommitted_keys.clear()
        self._unsaved.clear()
        self._taken = np.zeros((0, 4, 4))

    def get_previous_occupancy(self, place: PositionEstimates) -> OccupancyResult:
        """What the latest earlier run that saw this one place saw there."""
        views = []
        for key, run, viewpoint in self._facing(place.positions[0]):
            if np.isfinite((projected := viewpoint.project_points(place.positions))[0]).all():
                views.append((-run, float(projected[1][0]), key, viewpoint))
        for run in sorted({view[0] for view in views}):
            nearest = sorted(view[1:] for view in views if view[0] == run)[:ASKED]
            depths = [(key, viewpoint, self._depth(key)) for _, key, viewpoint in nearest]
            found = [
                (int(classify_occupancy(place, at, depth)[0]), key) for key, at, depth in depths if depth is not None
            ]
            empty, occupied = ([key for seen, key in found if seen == kind] for kind in (EMPTY, OCCUPIED))
            if len(empty) > 2 * len(occupied):
                return OccupancyResult(EMPTY, empty[0])
            if occupied:
                return OccupancyResult(OCCUPIED if len(occupied) > len(empty) else UNOBSERVED, occupied[0])
        return OccupancyResult(UNOBSERVED, None)

    def crop_key_frame(self, key: int | None, place: PositionEstimates) -> Array | None:
        viewpoint = next((viewpoint for each, _, viewpoint in self._earlier if each == key), None)
        image = map_tables.read_key_frame_image(self._store, key) if key else None
        return None if viewpoint is None or image is None else crop_around_position(place, viewpoint, image)

    def _facing(self, position: Array) -> list[tuple[int, int, Viewpoint]]:
        matrices = np.array([viewpoint.matrix for _, _, viewpoint in self._earlier]).reshape(-1, 4, 4)
        offsets = position - matrices[:, :3, 3]
        distances = np.linalg.norm(offsets, axis=1)
        facing = ((offsets * matrices[:, :3, 2]).sum(1) > 0.5 * distances) & (distances < 5)
        return [self._earlier[index] for index in np.flatnonzero(facing)]

    @staticmethod
    def _thinned(store: Store) -> list[tuple[int, int, Viewpoint]]:
        """Deletes those that a later run has taken anew, and those beyond the bound."""
        kept: list[tuple[int, int, Viewpoint]] = []
        surveys = map_tables.read_key_frame_viewpoints(store)
        matrices, runs = np.zeros((len(surveys), 4, 4)), np.zeros(len(surveys))
        for key, run, viewpoint in surveys:
            count = len(kept)
            if (
                count >= MAX_DEPTH_KEY_FRAME_COUNT
                or (_near(matrices[:count], viewpoint.matrix) & (runs[:count] > run)).any()
            ):
                map_tables.delete_depth_key_frame(store, key)
            else:
                matrices[count], runs[count] = viewpoint.matrix, run
                kept.append((key, run, viewpoint))
        return kept
