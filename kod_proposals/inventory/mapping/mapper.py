"""A run's work in the fixed frame: locates the candidates, keeps the path and the surveys, and reports changes."""

import logging
from collections import deque

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.geometry import Sensing, Viewpoint, has_same_aspect_ratio
from kod_proposals.inventory.candidate_cache import CandidateCache
from kod_proposals.inventory.candidate_table import NO_SLOT
from kod_proposals.inventory.mapping.change_detection import ChangeDetector, DetectedChange
from kod_proposals.inventory.mapping.depth_key_frames import DepthKeyFrameSet
from kod_proposals.inventory.mapping.free_space import MAX_DEPTH_M, downsample_depth
from kod_proposals.inventory.mapping.gating import GATE_SQUARED_RESIDUAL, compute_squared_residuals
from kod_proposals.inventory.records import Change, ChangeKind
from kod_proposals.inventory.storage import map_tables, scene_images
from kod_proposals.inventory.storage.store import Store
from kod_proposals.networks.model import SimilarityThresholds
from kod_proposals.observation import person_filter
from kod_proposals.observation.measurements import BearingRangeMeasurements, measure_bearings_and_ranges
from kod_proposals.observation.observations import Observation

WAITING = 8  # Key frames that may still get a pose or depth.
PATH_STEP = 0.05  # Metres.
MIN_MATCHES_TO_REPLACE_MAP = 6  # Recognised objects from which it can be told whether the map is still the store's.
REVIEW_INTERVAL = 1.0
log = logging.getLogger(__name__)


class Mapper:
    def __init__(self, store: Store, memory: CandidateCache, calibration: SimilarityThresholds) -> None:
        self._store, self._memory, self._atlas = store, memory, memory.location_table
        # That of the store's locations.
        self._map = map_tables.read_map_frame_id(store) if map_tables.has_map_content(store) else ""
        self._surveys = DepthKeyFrameSet(store)
        self._finder = ChangeDetector(memory, self._surveys, calibration)
        self._waiting: deque[Observation] = deque(maxlen=WAITING)
        self._path: list[tuple[str, Array]] = []
        self._last_points: dict[str, Array] = {}
        self._reported: dict[int, str] = {}  # The kind of change, by id.
        self._is_misaligned = False  # Whether this run's poses contradict the store's map.
        self._reviewed = 0.0
        self._checks_people = True  # As in the latest observation.

    def measure_observation(self, seen: Observation, sensing: Sensing) -> BearingRangeMeasurements | None:
        """None unless the frame has a pose in this run's fixed frame."""
        if sensing.pose is None or not self._atlas.accept_pose(sensing.pose):
            return None
        if self._atlas.is_persistent and not self._map:
            self._map = self._atlas.frame_id
            self._store.write_setting("map_frame", self._map)
        if self._atlas.is_persistent and self._atlas.frame_id != self._map:
            self._mark_misaligned(
                f"the poses are in frame '{self._atlas.frame_id}', and the store's map is '{self._map}'"
            )
        self._atlas.is_comparable = self._atlas.is_persistent and not self._is_misaligned
        tracks = seen.tracks
        return measure_bearings_and_ranges(
            tracks.boxes, tracks.masks, tracks.get_feature("objectness"), seen.redacted_image.shape, sensing
        )

    def has_pose_jumped(self, slots: Array, sights: BearingRangeMeasurements) -> bool:
        """Whether nearly all that has been followed into this frame is suddenly elsewhere, as at a relocalisation."""
        known = self._atlas.current[slots]
        if len(rows := np.flatnonzero(known.is_reliable & (known.scatter < 0.5))) < 3:
            return False
        return bool(
            (compute_squared_residuals(sights[rows], known[rows])[0].diagonal() > GATE_SQUARED_RESIDUAL).mean() >= 0.8
        )

    def add_observation(
        self, seen: Observation, sensing: Sensing, slots: Array, sights: BearingRangeMeasurements | None
    ) -> None:
        self._checks_people = seen.checks_people
        if sensing is seen.frame.sensing and (sensing.pose is None or sensing.depth is None):
            self._waiting.append(seen)
        if sights is None or sensing.pose is None or sensing.lens is None:
            return
        rows = np.unique(slots, return_index=True)[1]
        if len(rows := rows[slots[rows] != NO_SLOT]):
            self._atlas.add_measurements(slots[rows], sights[rows], sensing.pose)
        point = sensing.pose.matrix[:3, 3]
        if np.linalg.norm(point - self._last_points.get(seen.camera, np.inf)) >= PATH_STEP:
            self._last_points[seen.camera] = point
            self._path.append((seen.camera, point))
        if self._store.path and self._atlas.is_comparable and sensing.depth is not None:
            self._survey(seen, Viewpoint(sensing.lens, sensing.pose.matrix), sensing.depth)

    def add_late_sensor_data(self, frame: int, sensing: Sensing) -> None:
        for seen in [each for each in self._waiting if (each.camera, each.frame.number) == (sensing.camera, frame)]:
            self.add_observation(
                seen, sensing, self._memory.get_slots(seen.ids), self.measure_observation(seen, sensing)
            )

    def is_review_due(self, time: float) -> bool:
        return time - self._reviewed >= REVIEW_INTERVAL

    def _fetch_neighbours(self, time: float) -> None:
        """In a store that is larger than the memory, those around the camera come back."""
        for point in self._last_points.values() if self._atlas.is_comparable and self._memory.is_partial else ():
            near = map_tables.find_candidates_near(self._store, point, MAX_DEPTH_M, len(self._memory.table) // 4)
            self._memory.load_candidates(np.array(near, int), time)

    def review_map(self, time: float, is_final: bool) -> None:
        """Checks the store's map against this run's, and votes for the objects that have been moved."""
        self._reviewed = time
        self._fetch_neighbours(time)
        self.check_alignment()
        if self._atlas.is_comparable and (pairs := self._finder.find_moved_pairs(is_final)):
            missing, new = np.transpose(pairs)
            self._memory.votes.add_votes(missing, new, np.full(len(pairs), 2.0))

    def check_alignment(self) -> None:
        """Commit the run's locations and surveys if recognised objects confirm its poses, or revert them if not."""
        if not self._atlas.is_persistent or self._atlas.frame_id != self._map:
            return
        if self._atlas.is_map_contradicted(MIN_MATCHES_TO_REPLACE_MAP):
            self._mark_misaligned("most recognised objects are not at their stored locations")
        elif self._is_misaligned:
            self._is_misaligned = False
            self._atlas.is_comparable = True
            self._memory.location_writer.discard_temporary_locations()
            self._memory.table.is_dirty |= self._atlas.current.is_constrained
        elif self._atlas.is_confirmed(MIN_MATCHES_TO_REPLACE_MAP):
            self._commit()

    def restart_estimates(self) -> None:
        """After a jump of the poses, which makes later observations no evidence about the earlier locations."""
        self.check_alignment()
        self._commit()
        self._atlas.clear_current()

    def record_changes(self) -> list[Change]:
        """Stores the changes as they now stand. Returns those that are news."""
        ids, found = self._memory.table.ids, self._finder.detect_changes() if self._atlas.is_comparable else []
        kinds = {int(ids[each.slot]): each.kind for each in found}
        for candidate, kind in list(self._reported.items()):
            # One that has only left memory is not taken back.
            if kinds.get(candidate) != kind and not self._memory.is_retired(candidate):
                map_tables.retract_change(self._store, candidate)
                del self._reported[candidate]
        news = []
        for each in found:
            change = self._change(each)
            if change.id not in self._reported:
                self._reported[change.id] = change.change
                news.append(change)
                jpeg = None if each.image is None else self._encode_change_image(each.image)
                map_tables.add_change(self._store, change, jpeg)
            map_tables.update_change_positions(self._store, change)
        return news

    def drop_unsaved_images(self) -> None:
        """After `forget`, since they may show the forgotten object."""
        self._surveys.drop_unsaved_images()
        self._finder.drop_images()

    def save(self) -> None:
        self._surveys.save()
        map_tables.add_trajectory_points(self._store, self._atlas.frame_id, self._path)
        self._path.clear()

    def _survey(self, seen: Observation, viewpoint: Viewpoint, sensed: Array) -> None:
        if not has_same_aspect_ratio(sensed.shape, seen.redacted_image.shape):
            return
        depth = downsample_depth(sensed)
        if seen.redacted_image is not seen.frame.image:
            scene_images.erase_redacted_depth(depth, seen.working_image)
        if self._surveys.is_new_viewpoint(viewpoint):
            image = seen.storable_image
            if image is not seen.working_image:
                scene_images.erase_redacted_depth(depth, image)
            jpeg = scene_images.encode_scene_image(image, scene_images.KEY_FRAME_JPEG_QUALITY, seen.checks_people)
            self._surveys.add_key_frame(map_tables.DepthKeyFrame(viewpoint, depth, jpeg))
        self._finder.update_free_space(viewpoint, depth, lambda: seen.storable_image)

    def _encode_change_image(self, image: Array) -> bytes:
        if self._checks_people:
            image = person_filter.redact_people(image)
        return scene_images.encode_scene_image(image, scene_images.CHANGE_JPEG_QUALITY, self._checks_people)

    def _commit(self) -> None:
        self._memory.location_writer.commit()
        self._surveys.commit()

    def _mark_misaligned(self, cause: str) -> None:
        if self._is_misaligned:
            return
        log.warning("%s, so the stored locations are kept; if the map is a new one, use `kod store reset-map`", cause)
        self._is_misaligned = True
        self._atlas.is_comparable = False
        self._memory.location_writer.roll_back()
        self._surveys.roll_back()

    def _change(self, found: DetectedChange) -> Change:
        before, now = (
            each.positions[found.slot].round(3).tolist() for each in (self._atlas.previous, self._atlas.current)
        )
        origin = None if found.kind is ChangeKind.APPEARED else before
        destination = None if found.kind is ChangeKind.GONE else now
        return Change(found.kind, int(self._memory.table.ids[found.slot]), origin, destination, self._store.run_number)
