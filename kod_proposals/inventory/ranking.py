"""How likely a candidate is to be a new object."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

import numpy as np

from kod_proposals.core import boxes as box
from kod_proposals.core.array_types import Array
from kod_proposals.inventory.candidate_table import CandidateTable
from kod_proposals.scoring.svm import Svm
from kod_proposals.tracking.tracks import FEATURES, Tracks

MAX_EVIDENCE = 3.0  # Evidence. Staring at a doubtful region for longer does not make it an object.
# Its tracks' mean features and how often they were whole; its best proposals; and how much, how steady and how novel
# its evidence is.
CANDIDATE_FEATURES = (*FEATURES, "whole", "best", "evidence", "steadiness", "novelty")


class Ranking(Protocol):
    def compute_strengths(self, tracks: Tracks, scores: Array) -> Array:
        """How firmly each track holds an object."""

    def compute_evidence(self, tracks: Tracks, scores: Array) -> Array:
        """What a second of this key frame adds to the evidence of each track's candidate."""

    def update_scores(self, table: CandidateTable, slots: Array) -> None:
        """Sets these candidates' scores, from 0 to 1."""


class SummedScores:
    """The SVM's scores for its tracks, summed over time, as in Horbert et al."""

    def compute_strengths(self, tracks: Tracks, scores: Array) -> Array:
        return scores

    def compute_evidence(self, tracks: Tracks, scores: Array) -> Array:
        return scores

    def update_scores(self, table: CandidateTable, slots: Array) -> None:
        table.scores[slots] = table.evidence[slots] / (table.evidence[slots] + 1)


class Novelty:
    """The chance of being an object and no part, group or copy of a better one, by an SVM."""

    def __init__(self, svm: Svm) -> None:
        self._svm = svm

    def compute_strengths(self, tracks: Tracks, scores: Array) -> Array:
        # Over a whole track, how steadily proposals confirm it tells more than the SVM's score for one frame.
        return tracks.get_feature("support").astype(float)

    def compute_evidence(self, tracks: Tracks, scores: Array) -> Array:
        return tracks.get_feature("objectness") + 1e-3

    def update_scores(self, table: CandidateTable, slots: Array) -> None:
        decisions = self._svm.compute_decisions(compute_candidate_features(table, slots), CANDIDATE_FEATURES)
        table.scores[slots] = self._svm.to_probabilities(decisions) * (table.evidence[slots] > 0)


RANKING_FACTORIES: dict[str, Callable[[str], Ranking]] = {
    "novelty": cache(lambda ranker: Novelty(Svm.load(ranker, CANDIDATE_FEATURES))),
    "svm": lambda _: SummedScores(),
}


def compute_candidate_features(table: CandidateTable, slots: Array) -> Array:
    """One column for each of CANDIDATE_FEATURES."""
    sums, best, evidence = table.feature_sums[slots], table.best[slots].clip(1e-3, 1 - 1e-3), table.evidence[slots]
    means = sums[:, :-1] / (sums[:, -1:] + 1e-9)
    steadiness, share = evidence / table.seconds[slots], table.novelty[slots] / (evidence + 1e-9)
    own = np.log(best / (1 - best)), np.log(evidence.clip(0.02, MAX_EVIDENCE)), steadiness, share
    return np.column_stack([means, *own]).astype(np.float32)


def compute_novelty(boxes: Array, strengths: Array) -> Array:
    """Per region of one frame: 1, less as far as it is a part, a group or a copy of a stronger region.

    A small thing on a large one keeps half or more, so an apple on a plate is still listed.
    """
    within = box.intersection_over_area(boxes, boxes)
    nested = np.maximum(within, within.T) ** 2 * (1 + np.sqrt(box.iou(boxes, boxes))) / 2
    return 1 - (nested * (strengths > strengths[:, None])).max(1, initial=0)
