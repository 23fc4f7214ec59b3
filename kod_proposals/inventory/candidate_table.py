"""The candidates in memory: a table with a fixed number of slots."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.tracking.tracks import APPEARANCE_DIM, FEATURES

NO_SLOT = -1  # In the place of a slot.
TOP_SCORE_COUNT = 5
VISIT_GAP = 3.0  # Seconds out of sight that end a visit.
# What a later run needs to know a candidate again. This is part of the store's format.
CANDIDATE_STATISTICS_DTYPE = np.dtype(
    [
        ("evidence", "<f4"),
        ("seconds", "<f4"),
        ("novelty", "<f4"),
        ("best", "<f4"),
        ("appearance_sums", "<f4", APPEARANCE_DIM),
    ]
)
_SHAPES = {"appearance_sums": (APPEARANCE_DIM,), "appearances": (APPEARANCE_DIM,), "top_scores": (TOP_SCORE_COUNT,)}
_SHAPES |= {"named_appearances": (APPEARANCE_DIM,), "feature_sums": (len(FEATURES) + 2,)}
_TYPES = dict.fromkeys(
    ("announced", "is_query_closed", "hidden", "is_confirmed", "is_stored", "is_dirty", "has_twin"), "?"
)
_TYPES |= {"ids": "i8", "name_hashes": "i8", "appearances": "f4", "named_appearances": "f4"}


def l2_normalise(vectors: Array) -> Array:
    return (vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)).astype(np.float32)


@dataclass
class CandidateTable(StructOfArrays):
    ids: Array  # NOBODY in a free slot.
    first_seen: Array  # Seconds into the run, or minus infinity.
    last_seen: Array
    appearance_sums: Array  # Weighted by their scores.
    appearances: Array  # The same as unit vectors.
    has_twin: Array  # Something that looks the same was seen beside it.

    top_scores: Array  # Its highest few on the latest visit, in rising order.
    visit_evidence: Array  # The part of the evidence from that visit.
    feature_sums: Array  # Of its tracks in this run, weighted by the evidence; then its wholeness, and the weights.
    best: Array  # The mean of those on its best visit. So walking past it again and again does not raise it.
    evidence: Array  # Its score, summed over the seconds on which it was seen.
    seconds: Array
    novelty: Array  # The part of the evidence that no better candidate explains.
    scores: Array

    quality: Array  # Of its best view in this run.
    min_quality: Array  # That a new view must beat: that of the last one which showed a person.
    announced: Array
    announced_quality: Array  # Of the view that was last announced.
    is_query_closed: Array  # No better view is worth another query.
    name_hashes: Array  # A hash of its name, or 0.
    hidden: Array
    is_confirmed: Array  # A person has named it, or has listed it again.
    named_appearances: Array  # How it looked when it was named.
    self_similarity: Array  # The highest to that on the latest visit.

    is_stored: Array  # The store has rows under its id.
    is_dirty: Array  # Since it was last saved.

    @classmethod
    def allocate(cls, count: int) -> "CandidateTable":
        names = cls.__dataclass_fields__
        table = cls(**{name: np.zeros((count, *_SHAPES.get(name, ())), _TYPES.get(name, "f8")) for name in names})
        table.first_seen[:] = table.last_seen[:] = -np.inf
        return table

    def merge_slots(self, kept: int, other: int) -> None:
        earlier, later = sorted((kept, other), key=self.last_seen.__getitem__)
        best, evidence = self.top_scores[later].tolist(), self.visit_evidence[later]
        if self.last_seen[earlier] >= self.last_seen[later] - VISIT_GAP:
            best, evidence = best + self.top_scores[earlier].tolist(), evidence + self.visit_evidence[earlier]
        else:
            self.self_similarity[earlier] = 0
        self.top_scores[kept], self.visit_evidence[kept] = sorted(best)[-TOP_SCORE_COUNT:], evidence
        self.first_seen[kept] = min(self.first_seen[kept], self.first_seen[other])
        if not self.name_hashes[kept]:
            self.name_hashes[kept], self.named_appearances[kept] = (
                self.name_hashes[other],
                self.named_appearances[other],
            )
        for column in (
            *(self.last_seen, self.has_twin, self.best, self.quality, self.min_quality, self.announced_quality),
            *(
                self.announced,
                self.is_query_closed,
                self.hidden,
                self.is_confirmed,
                self.self_similarity,
                self.is_stored,
            ),
        ):
            column[kept] = max(column[kept], column[other])
        for column in (self.appearance_sums, self.feature_sums, self.evidence, self.seconds, self.novelty):
            column[kept] += column[other]
        self.appearances[kept], self.is_dirty[kept] = l2_normalise(self.appearance_sums[kept]), True

    def pack_statistics(self, slots: Array) -> Array:
        sums = np.empty(len(slots), CANDIDATE_STATISTICS_DTYPE)
        for name in CANDIDATE_STATISTICS_DTYPE.names or ():
            sums[name] = getattr(self, name)[slots]
        return sums

    def unpack_statistics(self, slot: int, sums: Array) -> None:
        for name in CANDIDATE_STATISTICS_DTYPE.names or ():
            getattr(self, name)[slot] = sums[name]
        self.appearances[slot] = l2_normalise(sums["appearance_sums"])
