"""Lays out the top-down map for the HTML templates: camera trajectories, objects and changes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kod_proposals.core.array_types import FloatArray
from kod_proposals.inventory.records import Trajectory

# Lengths in pixels are in the SVG's own units.
MAX_SIDE_PX = 480
MIN_SIDE_PX = 360
MARGIN_PX = 40
MIN_EXTENT_M = 1.0
MAX_GRID_CELL_COUNT = 6  # Across the longer side of the content.

MIN_UNNAMED_SCORE = 0.1  # An object without a name is drawn from this score.
MAX_MARKER_COUNT = 500
CHANGE_MARKER_RADIUS_PX = 7
MAX_TRAJECTORY_COUNT = 12
MAX_TRAJECTORY_POINT_COUNT = 1500

MAX_LABEL_COUNT = 14
MAX_LABEL_LENGTH = 20
CHARACTER_WIDTH_PX = 7.5
LINE_HEIGHT_PX = 13

JsonMapping: TypeAlias = Mapping[str, Any]
"""A serialised candidate or change."""


class MapMarker(NamedTuple):
    """An object on the map. Its positions are in metres until they are projected, and then in pixels."""

    id: int
    position: list[float]
    radius_px: float
    name: str | None
    state: str  # "appeared", "moved", "gone" or "".
    origin: list[float] | None = None  # The previous position of a moved object.
    label: str = ""
    label_y_px: float = 0


class MapPolyline(NamedTuple):
    """A camera's trajectory on the map."""

    is_last_run: bool
    points_px: list[list[float]]


class TopDownMap(NamedTuple):
    """The shapes of the map. The x axis of `frame_id` points right, and its y axis points up."""

    frame_id: str
    width_px: int
    height_px: int
    grid_spacing_px: float
    grid_spacing_m: float
    polylines: list[MapPolyline]
    markers: list[MapMarker]


def build_top_down_map(
    candidates: Sequence[JsonMapping], trajectories: Sequence[Trajectory], changes: Sequence[JsonMapping]
) -> TopDownMap | None:
    """Return the map of the first `candidates` and the last run's `changes`, or None if no candidate is located."""
    frame_id, located_candidates = select_in_main_frame(candidates)
    if not located_candidates:
        return None
    trajectories = [trajectory for trajectory in trajectories if trajectory.frame_id == frame_id and trajectory.points]
    trajectories = trajectories[-MAX_TRAJECTORY_COUNT:]
    last_run = max([trajectory.run for trajectory in trajectories] + [change["run"] for change in changes], default=0)
    markers = _make_markers(located_candidates, [change for change in changes if change["run"] == last_run])
    trajectory_points = [_subsample_points(trajectory) for trajectory in trajectories]

    positions = [marker.position for marker in markers]
    origins = [marker.origin for marker in markers if marker.origin]
    projection = _Projection(np.vstack([*trajectory_points, *positions, *origins]))
    labelled_markers: list[MapMarker] = []
    for marker in markers:
        labelled_markers.append(_add_label(projection.project_marker(marker), labelled_markers))
    polylines = [
        MapPolyline(trajectory.run == last_run, projection.project_points(points).tolist())
        for trajectory, points in zip(trajectories, trajectory_points, strict=True)
    ]
    grid_spacing_m = _round_up_spacing(projection.max_extent_m / MAX_GRID_CELL_COUNT)
    grid_spacing_px = round(grid_spacing_m * projection.pixels_per_metre, 2)
    return TopDownMap(
        frame_id,
        projection.width_px,
        projection.height_px,
        grid_spacing_px,
        grid_spacing_m,
        polylines,
        labelled_markers,
    )


def select_in_main_frame(candidates: Sequence[JsonMapping]) -> tuple[str, list[JsonMapping]]:
    """Return the most common coordinate frame of the candidates' locations, and the candidates located in it."""
    located = [candidate for candidate in candidates if candidate.get("location")]
    frame_counts = Counter(candidate["location"]["frame_id"] for candidate in located)
    frame_id = max(frame_counts, key=frame_counts.__getitem__, default="map")
    return frame_id, [candidate for candidate in located if candidate["location"]["frame_id"] == frame_id]


class _Projection:
    """Maps x and y in metres to pixels, so that the given `points` (N, 3) fit into the drawing."""

    def __init__(self, points: FloatArray) -> None:
        points = points[:, :2]
        extent_m = np.ptp(points, axis=0).clip(MIN_EXTENT_M)
        self._centre_m = (points.min(0) + points.max(0)) / 2
        self.max_extent_m = extent_m.max()
        self.pixels_per_metre = (MAX_SIDE_PX - 2 * MARGIN_PX) / self.max_extent_m
        self.width_px, self.height_px = (
            max(round(side_m * self.pixels_per_metre) + 2 * MARGIN_PX, MIN_SIDE_PX) for side_m in extent_m
        )

    def project_points(self, points: FloatArray | list[float]) -> FloatArray:
        """Convert (..., 3) in metres to (..., 2) in pixels."""
        offsets_m = np.array(points)[..., :2] - self._centre_m
        offsets_px = offsets_m * (self.pixels_per_metre, -self.pixels_per_metre)
        return np.round(offsets_px + np.array([self.width_px / 2, self.height_px / 2]), 1)

    def project_marker(self, marker: MapMarker) -> MapMarker:
        """Return `marker` with its positions in pixels."""
        origin = self.project_points(marker.origin).tolist() if marker.origin else None
        return marker._replace(position=self.project_points(marker.position).tolist(), origin=origin)


def _make_markers(candidates: list[JsonMapping], changes: list[JsonMapping]) -> list[MapMarker]:
    """Return one marker for each id. The changes come first, and take precedence."""
    markers = {change["id"]: _make_change_marker(change) for change in changes}
    # A distant false positive would reduce the scale of the whole map.
    confident = [candidate for candidate in candidates if candidate["score"] >= MIN_UNNAMED_SCORE or candidate["name"]]
    for candidate in (confident or candidates)[:MAX_MARKER_COUNT]:
        markers.setdefault(candidate["id"], _make_candidate_marker(candidate))
    return list(markers.values())


def _make_candidate_marker(candidate: JsonMapping) -> MapMarker:
    radius_px = 2 + 4 * math.sqrt(candidate["score"])
    state = "gone" if candidate.get("gone") else ""
    return MapMarker(candidate["id"], candidate["location"]["position"], radius_px, candidate["name"], state)


def _make_change_marker(change: JsonMapping) -> MapMarker:
    position = change["to"] or change["from"]
    origin = change["from"] if change["change"] == "moved" else None
    return MapMarker(change["id"], position, CHANGE_MARKER_RADIUS_PX, change["name"], change["change"], origin)


def _subsample_points(trajectory: Trajectory) -> FloatArray:
    stride = len(trajectory.points) // MAX_TRAJECTORY_POINT_COUNT + 1
    return np.array(trajectory.points[::stride])


def _add_label(marker: MapMarker, earlier_markers: list[MapMarker]) -> MapMarker:
    """Return `marker` with a label below or above it, or unchanged if both would overlap an earlier label."""
    label = marker.name or marker.state
    if not label:
        return marker
    labelled_markers = [earlier for earlier in earlier_markers if earlier.label]
    if len(labelled_markers) >= MAX_LABEL_COUNT:
        return marker
    if len(label) > MAX_LABEL_LENGTH:
        label = label[: MAX_LABEL_LENGTH - 1] + "…"
    x_px, y_px = marker.position
    for baseline_px in (y_px + marker.radius_px + LINE_HEIGHT_PX, y_px - marker.radius_px - 4):
        if not any(_overlaps_label(label, x_px, baseline_px, labelled) for labelled in labelled_markers):
            return marker._replace(label=label, label_y_px=round(baseline_px, 1))
    return marker


def _overlaps_label(label: str, centre_x_px: float, baseline_px: float, marker: MapMarker) -> bool:
    min_distance_px = CHARACTER_WIDTH_PX * (len(label) + len(marker.label)) / 2
    is_same_line = abs(marker.label_y_px - baseline_px) < LINE_HEIGHT_PX
    return is_same_line and abs(marker.position[0] - centre_x_px) <= min_distance_px


def _round_up_spacing(min_spacing: float) -> float:
    """Return the smallest value of the series 1, 2, 5, 10, 20, ... (and its decimal fractions) from `min_spacing`."""
    decade = 10.0 ** math.floor(math.log10(min_spacing))
    return next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= min_spacing)
