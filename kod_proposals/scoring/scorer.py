"""The third stage: scores every track by its features, and ends those whose decision stays negative."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, FloatArray, Scores
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.parameters import ScorerParameters
from kod_proposals.scoring.svm import Svm
from kod_proposals.tracking.tracks import FEATURES, Tracks


@dataclass
class Verdicts(StructOfArrays):
    """The scorer's output, with one row for each row of the tracks."""

    scores: Scores  # The probability that the region is an object.
    ended: BoolArray  # Whether the tracker is to end the track.


class Scorer:
    """Classifies the tracks of one camera with an SVM."""

    def __init__(self, parameters: ScorerParameters) -> None:
        self.parameters = parameters
        self._svm = Svm.load(parameters.model)
        self.reset()

    def reset(self) -> None:
        """Discard the history of all tracks."""
        self._negative_durations_s: dict[int, float] = {}  # By track id.
        self._previous_time_s = 0.0
        self._previous_boxes: Boxes = np.zeros((0, 4))
        self._previous_features: FloatArray = np.zeros((0, len(FEATURES)))
        self._decisions: FloatArray = np.zeros(0)

    def update(self, tracks: Tracks, time: float) -> Verdicts:
        """Score `tracks` at `time`, in seconds.

        A track ends after `patience` seconds of negative decisions, which replace the paper's M consecutive negatives.
        A positive decision or a matching proposal restarts that duration.
        """
        has_new_features = not np.array_equal(tracks.features, self._previous_features)
        if has_new_features:
            self._previous_features = tracks.features
            self._decisions = self._svm.compute_decisions(tracks.features)
        # Key frames are rare in a static scene, and the time until the next one must not count against a track.
        has_changed = has_new_features or not np.array_equal(tracks.boxes, self._previous_boxes)
        elapsed_s = time - self._previous_time_s if has_changed else 0.0
        self._previous_time_s = time
        self._previous_boxes = tracks.boxes

        is_negative = (self._decisions < 0) & ~tracks.proposed
        durations_s = self._negative_durations_s
        self._negative_durations_s = {
            track_id: durations_s[track_id] + elapsed_s if track_id in durations_s else 0.0
            for track_id in tracks.ids[is_negative].tolist()
        }
        ended = np.zeros(len(tracks), bool)
        ended[is_negative] = np.array(list(self._negative_durations_s.values())) >= self.parameters.patience
        return Verdicts(self._svm.to_probabilities(self._decisions), ended)
