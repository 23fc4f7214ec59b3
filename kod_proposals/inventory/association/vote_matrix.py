"""The tally of votes on which candidates are one object. A pair is linked at a sum of 1."""

import numpy as np

from kod_proposals.core.array_types import Array

SUSPECT = 0.3
NEVER = -np.inf


class VoteMatrix:
    def __init__(self, slots: int) -> None:
        self._sums = np.zeros((slots, slots), np.float32)
        self._backed: set[tuple[int, int]] = set()  # The pairs that have won votes since the last links were made.

    def add_votes(self, firsts: Array, seconds: Array, votes: Array) -> None:
        for first, second, vote in zip(firsts.tolist(), seconds.tolist(), votes.tolist(), strict=True):
            if first != second:
                self._sums[first, second] = self._sums[second, first] = self._sums[first, second] + vote
                self._backed.add((first, second))

    def add_vote_matrix(self, slots: Array, votes: Array) -> None:
        """Takes a symmetric matrix with a row for each of the slots."""
        self._sums[np.ix_(slots, slots)] += votes
        rows, columns = np.nonzero(np.triu(votes > 0))
        self._backed.update(zip(slots[rows].tolist(), slots[columns].tolist(), strict=True))

    def forbid_pair(self, first: int, second: int) -> None:
        self._sums[first, second] = self._sums[second, first] = NEVER

    def between(self, firsts: Array, seconds: Array) -> Array:
        return self._sums[np.ix_(firsts, seconds)]

    def has_enough_votes(self, first: int, second: int) -> bool:
        return bool(self._sums[first, second] >= 1)

    def pop_accepted_pairs(self) -> list[tuple[int, int]]:
        """The pairs that have just won enough votes, best first. Each link changes the votes of the later ones."""
        backed, self._backed = sorted(self._backed), set()
        return sorted((pair for pair in backed if self.has_enough_votes(*pair)), key=lambda pair: -self._sums[pair])

    def is_merge_likely(self, slot: int, others: Array) -> bool:
        """Whether the candidate is well on its way to a link with one of the others, given as a mask of slots."""
        return bool(self._sums[slot, others].max(initial=0) >= SUSPECT)

    def merge_slots(self, kept: int, other: int) -> None:
        voters = np.flatnonzero(self._sums[other])
        voters = voters[voters != kept]
        self._sums[kept, voters] = self._sums[voters, kept] = sums = (
            self._sums[kept, voters] + self._sums[other, voters]
        )
        self._backed.update((kept, slot) for slot in voters[sums >= 1].tolist())
        self.clear_slot(other)

    def clear_slot(self, slot: int) -> None:
        voters = np.flatnonzero(self._sums[slot])
        self._sums[slot, voters] = self._sums[voters, slot] = 0
