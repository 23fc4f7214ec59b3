"""One camera's part of the consolidator: maps tracks to candidates, votes on overlaps, and rates the views."""

from collections.abc import Callable

import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, FloatArray, Ids, Indices, Matrix3, PixelMask, Scores
from kod_proposals.core.boxes import expand_boxes, iou, warp_boxes
from kod_proposals.observation.observations import NO_CANDIDATE_ID, Observation, PredictedBoxes, VisibleCandidates
from kod_proposals.observation.overlap_votes import compute_overlap_votes
from kod_proposals.observation.person_filter import PersonFilter
from kod_proposals.observation.screen_detector import ScreenDetector
from kod_proposals.observation.view_quality import VIEW_RATERS
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.sensing.frames import NOMINAL_FRAME_INTERVAL_S, Frame, FrameTime
from kod_proposals.tracking.tracks import Tracks

# Observations.
MAX_KEY_FRAME_DURATION_S = 0.5  # The maximum time that one key frame represents.
REDACTED_QUALITY_FACTOR = 0.5  # A view with any redacted pixels has at most this fraction of its quality.
MIN_VIEW_QUALITY = 1e-6

# Lost candidates.
PREDICTION_HORIZON_S = 10.0  # How long a lost candidate's box is predicted. A screen is detected within this time.
OCCLUDED_AGEING_RATE = 0.1  # Behind a person, a lost candidate ages ten times more slowly.

# Pooling.
MIN_RELATIVE_STRENGTH = 0.3  # Below this fraction of its candidate's mean strength, a track has drifted off it.
POOLING_IOU_THRESHOLD = 0.3  # A candidate's tracks are averaged if they overlap its strongest one by more than this.


class Observer:
    """Turns one camera's scored tracks into observations.

    For each frame, call `filter_tracks`, `assign_candidate_ids`, `make_observation` if it is a key frame, and
    `pool_tracks`, in this order. A track's strength is the ranking's evidence that it is an object.
    """

    def __init__(self, camera: str) -> None:
        self._camera = camera
        self._track_ids: Ids = np.zeros(0, int)
        self._candidate_ids: Ids = np.zeros(0, int)  # For each of `_track_ids`; may be NO_CANDIDATE_ID.
        self._candidate_ids_on_people: Ids = np.zeros(0, int)
        self._predictions = PredictedBoxes.from_current_boxes(np.zeros(0, int), np.zeros((0, 4)))
        self._key_frame_time_s = -NOMINAL_FRAME_INTERVAL_S
        self._motion_since_key_frame: Matrix3 = np.eye(3)
        self._screen_detector = ScreenDetector()
        self._person_filter: PersonFilter | None = None

    def filter_tracks(
        self,
        frame: FrameTime,
        tracks: Tracks,
        scores: Scores,
        camera_motion: Matrix3,
        parameters: ConsolidatorParameters,
    ) -> tuple[Tracks, Scores]:
        """Return `tracks` and `scores` without the tracks on people, and with one track for each playing screen."""
        self._motion_since_key_frame = camera_motion @ self._motion_since_key_frame
        key_frame = frame if isinstance(frame, Frame) and frame.is_key_frame else None
        if parameters.allow_people:
            self._person_filter = None
        else:
            tracks, scores = self._remove_tracks_on_people(key_frame, tracks, scores)
        if parameters.screens:
            self._screen_detector.apply_camera_motion(camera_motion)
            if key_frame:
                elapsed_s = frame.time_s - self._key_frame_time_s
                self._screen_detector.process_key_frame(key_frame, self._motion_since_key_frame, elapsed_s)
            tracks, scores = self._screen_detector.append_screen_tracks(tracks, scores)
        return tracks, scores

    def assign_candidate_ids(self, tracks: Tracks, allocate_ids: Callable[[Ids], Ids]) -> None:
        """Map each track to a candidate id. Tracks without one get a new id from `allocate_ids`."""
        candidate_id_by_track_id = dict(zip(self._track_ids.tolist(), self._candidate_ids.tolist(), strict=True))
        self._track_ids = tracks.ids
        self._candidate_ids = np.array(
            [candidate_id_by_track_id.get(track_id, NO_CANDIDATE_ID) for track_id in tracks.ids.tolist()], int
        )
        is_unassigned = self._candidate_ids == NO_CANDIDATE_ID
        if is_unassigned.any():
            self._candidate_ids[is_unassigned] = allocate_ids(tracks.ids[is_unassigned])

    def apply_id_changes(self, new_id_by_old_id: dict[int, int]) -> None:
        """Apply the inventory's merges. A candidate that the inventory has removed maps to NO_CANDIDATE_ID."""
        for candidate_ids in (self._candidate_ids, self._predictions.ids, self._candidate_ids_on_people):
            candidate_ids[:] = [new_id_by_old_id.get(old_id, old_id) for old_id in candidate_ids.tolist()]

    def make_observation(
        self, frame: Frame, tracks: Tracks, scores: Scores, strengths: Scores, parameters: ConsolidatorParameters
    ) -> Observation:
        """Return the observation of a key frame, and begin the interval up to the next one."""
        elapsed_s = frame.time_s - self._key_frame_time_s
        rows = self._find_strongest_rows(strengths)
        candidate_ids = self._candidate_ids[rows]
        tracks = tracks[rows]
        scores = scores[rows]

        crop_boxes = expand_boxes(tracks.boxes, parameters.crop_margin)
        redacted_fractions = self._compute_redacted_fractions(crop_boxes, frame.image)
        qualities = VIEW_RATERS[parameters.view].rate_views(frame, tracks, scores)
        qualities = qualities * (1 - redacted_fractions) * np.where(redacted_fractions, REDACTED_QUALITY_FACTOR, 1)

        # A passing person drags tracks along, so next to one a candidate keeps its earlier prediction.
        is_reliable = (redacted_fractions == 0) | ~np.isin(candidate_ids, self._predictions.ids)
        observed = PredictedBoxes.from_current_boxes(candidate_ids, tracks.boxes)[is_reliable]
        predicted = self._predict_boxes(observed.ids, frame.image, elapsed_s, parameters.max_gap)
        self._predictions = PredictedBoxes.concatenate([observed, predicted])
        is_lost = (predicted.ages_s <= parameters.max_gap) & ~np.isin(predicted.ids, candidate_ids)

        ids_on_people = np.setdiff1d(self._candidate_ids_on_people, [NO_CANDIDATE_ID, *candidate_ids])
        self._candidate_ids_on_people = np.zeros(0, int)
        self._key_frame_time_s = frame.time_s
        self._motion_since_key_frame = np.eye(3)

        redacted_image, redaction_mask = self._redact_image(frame.image)
        return Observation(
            frame=frame,
            camera=self._camera,
            redacted_image=redacted_image,
            redaction_mask=redaction_mask,
            duration_s=min(elapsed_s, MAX_KEY_FRAME_DURATION_S),
            ids=candidate_ids,
            tracks=tracks,
            scores=scores,
            view_qualities=np.maximum(qualities, MIN_VIEW_QUALITY),
            votes=compute_overlap_votes(tracks.boxes, tracks.get_feature("objectness"), parameters.copy_overlap),
            lost=predicted[is_lost],
            ids_on_screens=self._predictions.ids[self._screen_detector.are_on_screen(self._predictions.boxes)],
            ids_on_people=ids_on_people,
            checks_people=self._person_filter is not None,
        )

    def pool_tracks(
        self,
        tracks: Tracks,
        scores: Scores,
        strengths: Scores,
        get_mean_strengths: Callable[[Ids], Scores],
        should_average: bool,
    ) -> VisibleCandidates:
        """Return one row for each visible candidate, with the mask and the score of its strongest track.

        With `should_average`, the box is the weighted mean of its tracks' boxes, and a candidate is omitted if its
        strongest track is far weaker than its mean strength.
        """
        rows = self._find_strongest_rows(strengths)
        if should_average:
            rows = rows[strengths[rows] >= MIN_RELATIVE_STRENGTH * get_mean_strengths(self._candidate_ids[rows])]
        visible = VisibleCandidates(self._candidate_ids[rows], tracks.boxes[rows], tracks.masks[rows], scores[rows])
        if should_average:
            is_same_candidate = visible.ids[:, None] == self._candidate_ids
            is_pooled = is_same_candidate & (iou(visible.boxes, tracks.boxes) > POOLING_IOU_THRESHOLD)
            weights = is_pooled * (strengths + 1e-9)
            visible.boxes = weights @ tracks.boxes / (weights.sum(1, keepdims=True) + 1e-30)
        return visible

    def _remove_tracks_on_people(
        self, key_frame: Frame | None, tracks: Tracks, scores: Scores
    ) -> tuple[Tracks, Scores]:
        if self._person_filter is None:
            self._person_filter = PersonFilter()
        if key_frame:
            self._person_filter.process_key_frame(key_frame, self._motion_since_key_frame, tracks)
        is_on_person = self._person_filter.are_on_people(tracks.ids)
        if not is_on_person.any():
            return tracks, scores
        self._candidate_ids_on_people = self._candidate_ids[np.isin(self._track_ids, tracks.ids[is_on_person])]
        return tracks[~is_on_person], scores[~is_on_person]

    def _find_strongest_rows(self, strengths: Scores) -> Indices:
        """Return the row of each visible candidate's strongest track, in descending order of strength."""
        order = np.argsort(-strengths, kind="stable")
        order = order[self._candidate_ids[order] != NO_CANDIDATE_ID]
        return order[_find_first_occurrences(self._candidate_ids[order])]

    def _predict_boxes(self, observed_ids: Ids, image: BgrImage, elapsed_s: float, max_gap_s: float) -> PredictedBoxes:
        """Advance the predictions to this key frame, except the expired ones and those of `observed_ids`."""
        # The most recent rows come first, so the later observation of two merged candidates remains.
        previous = self._predictions[_find_first_occurrences(self._predictions.ids)]
        is_recent = previous.ages_s <= max(PREDICTION_HORIZON_S, max_gap_s)
        previous = previous[is_recent & ~np.isin(previous.ids, [NO_CANDIDATE_ID, *observed_ids])]
        boxes = warp_boxes(previous.boxes, self._motion_since_key_frame)
        ageing_rates = np.where(self._compute_redacted_fractions(boxes, image), OCCLUDED_AGEING_RATE, 1)
        return PredictedBoxes(previous.ids, boxes, previous.ages_s + elapsed_s * ageing_rates)

    def _compute_redacted_fractions(self, boxes: Boxes, image: BgrImage) -> FloatArray:
        if self._person_filter is None:
            return np.zeros(len(boxes))
        return self._person_filter.compute_redacted_fractions(boxes, image)

    def _redact_image(self, image: BgrImage) -> tuple[BgrImage, PixelMask | None]:
        if self._person_filter is None:
            return image, None
        return self._person_filter.redact_image(image)


def _find_first_occurrences(ids: Ids) -> Indices:
    """Return the index of the first occurrence of each id, in ascending order."""
    return np.sort(np.unique(ids, return_index=True)[1])
