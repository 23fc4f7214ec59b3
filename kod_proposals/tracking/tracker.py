"""The second stage: follows regions from frame to frame with level sets."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kod_proposals.core.array_types import BoolArray, DepthImage, FloatArray, FloatMatrix, Ids, Indices, Matrix3
from kod_proposals.core.boxes import clip_boxes, compute_areas, iou, non_max_suppression, warp_boxes
from kod_proposals.core.images import compute_box_scale
from kod_proposals.core.jit import Kernel
from kod_proposals.core.matching import match_greedily
from kod_proposals.core.thread_pool import run_in_chunks
from kod_proposals.geometry import has_same_aspect_ratio
from kod_proposals.networks.model import SimilarityThresholds
from kod_proposals.parameters import TrackerParameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.sensing.frames import NOMINAL_FRAME_INTERVAL_S, Frame
from kod_proposals.tracking.colour_model import BinImage, quantise_colours, quantise_depth
from kod_proposals.tracking.kernels import (
    correct_regions,
    extract_boxes_and_masks,
    initialise_regions,
    measure_features,
    predict_poses,
    register_regions,
    segment_regions,
)
from kod_proposals.tracking.motion_estimation import NO_MOTION, MotionEstimator, SceneMotion
from kod_proposals.tracking.object_frame import compute_box_poses
from kod_proposals.tracking.track_state import TrackState
from kod_proposals.tracking.tracks import Tracks, compute_appearances
from kod_proposals.tracking.truncation import compute_truncated_iou, find_truncated_sides, move_boxes_towards
from kod_proposals.tracking.validation import MIN_TRACK_SIDE_PX, IgnoreMask, are_consistent, are_textureless

BACKGROUND_RATE_FACTOR = 1.25  # The background histogram's learning rate, as a multiple of `colour_rate`.
MIN_ELAPSED_S = 1e-3
MIN_PROPOSAL_SIDE_PX = 10
MAX_PROPOSAL_LAG_FRAMES = 30
PROPOSAL_TIMEOUT_S = 0.5  # After this long without proposals, the tracker stops expecting more.
SUPPORT_RATE = 0.3  # The weight of the latest objectness in a track's support.
MATCH_SCORE_OFFSET = 0.02  # Added to scores in matching, so that a track without support can still match a proposal.


class _PendingProposals(NamedTuple):
    frame_number: int
    proposals: Proposals


class Tracker:
    """Tracks the regions of one camera. Proposals start, confirm and correct the tracks."""

    def __init__(
        self,
        parameters: TrackerParameters,
        first_id: int = 0,
        thresholds: SimilarityThresholds = SimilarityThresholds(),
    ) -> None:
        self.thresholds = thresholds
        self.set_parameters(parameters)
        self._next_id = first_id
        self.reset()

    def set_parameters(self, parameters: TrackerParameters) -> None:
        """Use `parameters` from the next update on. Nothing changes if their `ignore_mask` cannot be read."""
        self._ignore_mask = IgnoreMask(parameters.ignore_mask)
        self.parameters = parameters

    def reset(self) -> None:
        """End all tracks. Their ids are not reused."""
        # From the previous frame to the frame of the latest update, in pixels of the input image.
        self.camera_motion: Matrix3 = np.eye(3)
        self._state = TrackState.allocate(0)
        self._ended_ids: Ids = np.zeros(0, np.int64)
        self._motion_estimator = MotionEstimator()
        self._motion_history: deque[tuple[int, SceneMotion]] = deque(maxlen=MAX_PROPOSAL_LAG_FRAMES)
        self._pending_proposals: _PendingProposals | None = None
        self._pending_seeds: _PendingProposals | None = None
        self._last_proposals_time_s = -np.inf
        self._are_proposals_late = False
        # The frame on which the features were last measured, and the camera's motion since then.
        self._measured_bins: BinImage | None = None
        self._measured_time_s = -NOMINAL_FRAME_INTERVAL_S
        self._accumulated_camera_motion: Matrix3 = np.eye(3)

    def accept(self, number: int, proposals: Proposals) -> None:
        """Queue `proposals` for the next update.

        `number` is that of the next frame or of a recent one. The boxes are in pixels of that frame's `small`.
        """
        self._pending_proposals = _PendingProposals(number, proposals)

    def seed(self, number: int, proposals: Proposals) -> None:
        """Queue another detector's boxes, as `accept` does.

        They are merged with the next proposals, or used alone if no proposals are expected.
        """
        self._pending_seeds = _PendingProposals(number, proposals)

    def end_tracks(self, ids: Iterable[int]) -> None:
        """End these tracks at the next update. Unknown ids are ignored."""
        self._ended_ids = np.append(self._ended_ids, np.fromiter(ids, np.int64))

    def update(self, frame: Frame) -> Tracks:
        """Advance the tracks to `frame` and return them.

        Regions move with the optical flow on every frame. The level sets run on key frames and when proposals arrive.
        """
        self._reset_if_resized(frame)
        motion = self._estimate_motion(frame)
        if len(self._ended_ids):
            self._state = self._state[~np.isin(self._state.ids, self._ended_ids)]
        state = self._state
        state.proposed[:] = False
        if motion is not NO_MOTION:
            predict_poses(motion.compute_local_transforms(state.poses), state.accumulated_motions, state.poses)

        expects_proposals = frame.time_s - self._last_proposals_time_s <= PROPOSAL_TIMEOUT_S
        has_proposals = bool(self._pending_proposals or (self._pending_seeds and not expects_proposals))
        # If proposals lag, the level sets run once, on their arrival, and not on their key frame as well.
        defers_key_frame = expects_proposals and self._are_proposals_late
        if has_proposals or (frame.is_key_frame and not defers_key_frame) or self._measured_bins is None:
            return self._refine_tracks(frame, motion, has_proposals)

        self._accumulated_camera_motion = motion.camera_transform @ self._accumulated_camera_motion
        if motion is not NO_MOTION:
            self._update_boxes_and_masks(frame.small.shape)
        is_visible = self._are_visible(frame)
        self._ended_ids = state.ids[~is_visible]
        return self._make_tracks(frame)[is_visible]

    def _reset_if_resized(self, frame: Frame) -> None:
        """Reset if the image size has changed, keeping only the proposals for `frame` itself."""
        if self._measured_bins is None or self._measured_bins.shape == frame.small.shape[:2]:
            return
        pending = self._pending_proposals
        self.reset()
        if pending and pending.frame_number == frame.number:
            self._pending_proposals = pending

    def _estimate_motion(self, frame: Frame) -> SceneMotion:
        """Return the scene's motion up to `frame`, and record it in the history and in `camera_motion`."""
        motion = self._motion_estimator.update(frame)
        self._motion_history.append((frame.number, motion))
        scale = compute_box_scale(frame.small, frame.image)[:2]
        self.camera_motion = motion.camera_transform * np.outer([*scale, 1], [*1 / scale, 1])
        return motion

    def _refine_tracks(self, frame: Frame, motion: SceneMotion, has_proposals: bool) -> Tracks:
        """Register, correct, segment, measure and validate the regions, and start new ones."""
        bins = quantise_colours(frame.small)
        elapsed_s = max(frame.time_s - self._measured_time_s, MIN_ELAPSED_S)
        self._run_kernel(register_regions, self._state, bins, self.parameters.stiffness)
        birth_proposals = Proposals.from_boxes()
        if has_proposals:
            self._update_boxes_and_masks(bins.shape)
            birth_proposals = self._apply_proposals(self._take_pending_proposals(frame), bins)
        self._segment_regions(bins, frame.sensing.depth, elapsed_s)
        if len(birth_proposals):
            self._state = TrackState.concatenate([self._state, self._start_tracks(birth_proposals, motion, bins)])
        self._update_boxes_and_masks(bins.shape)
        self._measure_features(bins)

        tracks = self._make_tracks(frame)
        is_consistent = are_consistent(self._state, tracks, bins.shape, elapsed_s, self.parameters)
        is_valid = self._are_visible(frame) & is_consistent
        valid_tracks = tracks[is_valid]
        self._ended_ids = np.concatenate([tracks.ids[~is_valid], self._find_duplicate_ids(valid_tracks)])
        self._record_measured_frame(bins, frame.time_s)
        return valid_tracks

    def _segment_regions(self, bins: BinImage, depth: DepthImage | None, elapsed_s: float) -> None:
        parameters = self.parameters
        depth_bins: BinImage = np.zeros((0, 0), np.uint16)
        if parameters.depth_weight and depth is not None and has_same_aspect_ratio(depth.shape, bins.shape):
            depth_bins = quantise_depth(depth, bins.shape)
        rates_per_frame = parameters.colour_rate * np.array([1, BACKGROUND_RATE_FACTOR])
        foreground_rate, background_rate = 1 - (1 - rates_per_frame) ** (elapsed_s / NOMINAL_FRAME_INTERVAL_S)
        is_corrected = self._state.proposed & (parameters.correction > 0)
        self._run_kernel(
            segment_regions,
            self._state,
            is_corrected,
            bins,
            depth_bins,
            parameters.segmentation_steps,
            parameters.shape_weight,
            parameters.depth_weight,
            foreground_rate,
            background_rate,
        )

    def _measure_features(self, bins: BinImage) -> None:
        state = self._state
        previous_bins = bins if self._measured_bins is None else self._measured_bins
        self._run_kernel(
            measure_features,
            state,
            state.accumulated_motions,
            state.boxes,
            state.previous_poses,
            state.previous_level_sets,
            bins,
            previous_bins,
            self.parameters.stiffness,
            state.region_features,
            state.colour_descriptors,
        )

    def _record_measured_frame(self, bins: BinImage, time_s: float) -> None:
        """Make the current frame the reference for the next measurement's backward features and speeds."""
        state = self._state
        state.previous_poses[:] = state.poses
        state.previous_level_sets[:] = state.level_sets
        state.accumulated_motions[:] = np.eye(2, 3)
        self._measured_bins = bins
        self._measured_time_s = time_s
        self._accumulated_camera_motion = np.eye(3)

    def _run_kernel(self, kernel: Kernel, state: TrackState, *arguments: object, count: int | None = None) -> None:
        """Run `kernel` in chunks over `count` items, by default over all rows of `state`."""
        if count is None:
            count = len(state)
        thread_count = self.parameters.threads
        run_in_chunks(kernel, count, thread_count, state.poses, state.level_sets, state.histograms, *arguments)

    def _update_boxes_and_masks(self, image_shape: tuple[int, ...]) -> None:
        state = self._state
        height, width = image_shape[:2]
        extract_boxes_and_masks(state.poses, state.level_sets, float(width), float(height), state.boxes, state.masks)

    def _are_visible(self, frame: Frame) -> BoolArray:
        """Return whether each region has texture or a proposal, is large enough, and is not in the ignore mask."""
        boxes = self._state.boxes
        has_evidence = self._state.proposed | ~are_textureless(boxes, frame.grey_thumbnail)
        is_large_enough = boxes[:, 2:].min(1) >= MIN_TRACK_SIDE_PX
        return has_evidence & is_large_enough & ~self._ignore_mask.are_ignored(boxes, frame.small.shape)

    def _take_pending_proposals(self, frame: Frame) -> Proposals:
        """Remove the queued proposals and seeds, and return the usable ones in the coordinates of `frame`."""
        if self._pending_proposals:
            self._last_proposals_time_s = frame.time_s
            self._are_proposals_late = self._pending_proposals.frame_number < frame.number
        proposals = self._propagate_proposals(self._pending_proposals)
        if self._pending_seeds:
            proposals = Proposals.concatenate([proposals, self._propagate_proposals(self._pending_seeds)])
            proposals = proposals[non_max_suppression(proposals.boxes, proposals.scores, self.parameters.merge_overlap)]
        self._pending_proposals = None
        self._pending_seeds = None
        height, width = frame.small.shape[:2]
        clipped_boxes = clip_boxes(proposals.boxes, width, height)
        is_large_enough = clipped_boxes[:, 2:].min(1) >= MIN_PROPOSAL_SIDE_PX
        return proposals[is_large_enough & ~self._ignore_mask.are_ignored(clipped_boxes, frame.small.shape)]

    def _propagate_proposals(self, pending: _PendingProposals | None) -> Proposals:
        """Warp proposals to the latest frame. Drop them if their own frame is not in the motion history."""
        if pending is None or pending.frame_number not in (number for number, _ in self._motion_history):
            return Proposals.from_boxes()
        proposals = pending.proposals[np.isfinite(pending.proposals.boxes).all(1)]
        for frame_number, motion in self._motion_history:
            if frame_number > pending.frame_number:
                transforms = motion.compute_local_transforms(compute_box_poses(proposals.boxes))
                proposals.boxes = warp_boxes(proposals.boxes, transforms)
        return proposals

    def _apply_proposals(self, proposals: Proposals, bins: BinImage) -> Proposals:
        """Confirm and correct the tracks that match a proposal. Return the proposals that are to start new tracks."""
        parameters = self.parameters
        state = self._state
        area_penalties = parameters.area_penalty * compute_areas(proposals.boxes) / bins.size
        proposals.scores = (proposals.scores - area_penalties).clip(0)
        overlaps = iou(state.boxes, proposals.boxes)
        track_rows, proposal_rows = self._match_proposals(proposals, overlaps)
        matches = proposals[proposal_rows]

        state.objectness[:] = 0
        state.objectness[track_rows] = matches.scores
        state.proposed[track_rows] = True
        has_embedding = matches.embeddings.any(1)
        state.embeddings[track_rows[has_embedding]] = matches.embeddings[has_embedding]
        if parameters.correction:
            self._correct_tracks(track_rows, matches, bins)
        state.support += SUPPORT_RATE * (state.objectness - state.support)

        is_untracked = overlaps.max(0, initial=0) <= parameters.merge_overlap
        can_start_track = (proposals.scores >= parameters.birth_score) & is_untracked
        can_start_track[proposal_rows] = False
        remaining_capacity = max(0, parameters.max_tracks - len(state))
        return proposals[np.flatnonzero(can_start_track)[:remaining_capacity]]

    def _match_proposals(self, proposals: Proposals, overlaps: FloatMatrix) -> tuple[Indices, Indices]:
        """Match tracks to proposals one to one, given their IoU `overlaps`. Return the matched rows of both."""
        state = self._state
        gating_overlaps = overlaps
        if self.parameters.correction:
            gating_overlaps = compute_truncated_iou(state.boxes, state.truncated_sides, proposals.boxes)
        similarities = state.embeddings @ proposals.embeddings.T
        have_embeddings = np.outer(state.embeddings.any(1), proposals.embeddings.any(1))
        is_similar = (similarities >= self.thresholds.same_track) | ~have_embeddings
        can_match = (gating_overlaps >= self.parameters.match_overlap) & is_similar
        weights = (MATCH_SCORE_OFFSET + proposals.scores) * (MATCH_SCORE_OFFSET + state.support[:, None])
        return match_greedily(can_match * (overlaps + similarities.clip(0)) * weights)

    def _correct_tracks(self, rows: Indices, matches: Proposals, bins: BinImage) -> None:
        """Move the tracks in `rows` towards their matched proposals."""
        state = self._state
        # A proposal that scores below the track's support is more likely a part of the object, or a neighbour.
        relative_scores = np.minimum(matches.scores / np.maximum(state.support[rows], 1e-6), 1)
        gains: FloatArray = self.parameters.correction * relative_scores[:, None]
        boxes = move_boxes_towards(state.boxes[rows], state.truncated_sides[rows], matches.boxes, gains)
        state.truncated_sides[rows] = find_truncated_sides(matches.boxes, bins.shape)
        self._run_kernel(correct_regions, state, rows, matches.masks, compute_box_poses(boxes), bins, count=len(rows))

    def _start_tracks(self, proposals: Proposals, motion: SceneMotion, bins: BinImage) -> TrackState:
        """Return the state of one new track for each proposal."""
        state = TrackState.allocate(len(proposals))
        state.poses = compute_box_poses(proposals.boxes + self.parameters.birth_margin * np.array([-0.5, -0.5, 1, 1]))
        self._run_kernel(initialise_regions, state, proposals.masks, bins, self.parameters.birth_steps)
        state.ids = self._next_id + np.arange(len(state))
        self._next_id += len(state)
        state.objectness = proposals.scores
        state.support = proposals.scores
        state.embeddings = proposals.embeddings
        state.proposed[:] = True
        state.truncated_sides = find_truncated_sides(proposals.boxes, bins.shape)
        # A new region has no history, so its previous pose is its current one with the scene's motion inverted.
        motions = motion.compute_local_transforms(state.poses) @ self._accumulated_camera_motion
        state.accumulated_motions = motions
        state.previous_level_sets = state.level_sets
        state.previous_poses = np.linalg.solve(motions[:, :, :2], state.poses - motions * (0, 0, 1))
        return state

    def _make_tracks(self, frame: Frame) -> Tracks:
        state = self._state
        return Tracks(
            ids=state.ids,
            boxes=state.boxes * compute_box_scale(frame.small, frame.image),
            masks=state.masks,
            features=np.column_stack([state.region_features, state.objectness, state.support]).astype(np.float32),
            appearances=compute_appearances(state.embeddings, state.colour_descriptors),
            proposed=state.proposed,
        )

    def _find_duplicate_ids(self, tracks: Tracks) -> Ids:
        """Return the tracks that overlap an older one by more than `merge_overlap`. They are reported one last time."""
        priorities = (tracks.ids.max(initial=0) - tracks.ids).astype(float)  # Older tracks have lower ids.
        distinct_rows = non_max_suppression(tracks.boxes, priorities, self.parameters.merge_overlap)
        return np.delete(tracks.ids, distinct_rows)
