"""Bookkeeping for the queries whose replies could not be parsed. They stay open, and their cost is bounded."""

from collections import Counter

from kod_proposals.inventory.records import Query

MAX_REQUEST_COUNT_PER_VIEW = 2


class DeferredQueries:
    """Counts the unparsable replies for each view, and lists the candidates whose queries the worker holds back."""

    def __init__(self) -> None:
        self._failure_counts = Counter[int]()  # By view key.
        self._view_keys: dict[int, int] = {}  # By candidate id.

    def __len__(self) -> int:
        return len(self._view_keys)

    def add(self, query: Query) -> None:
        """List the candidate of `query`, and count a failure of its view."""
        self._failure_counts[query.view.key] += 1
        self._view_keys[query.id] = query.view.key

    def discard(self, query: Query) -> None:
        """Stop listing the candidate of `query`."""
        self._view_keys.pop(query.id, None)

    def has_failed(self, query: Query) -> bool:
        """Return whether the view of `query` has had an unparsable reply."""
        return query.view.key in self._failure_counts

    def can_request(self, view_key: int) -> bool:
        """Return whether the view may be sent to the recogniser again."""
        return self._failure_counts[view_key] < MAX_REQUEST_COUNT_PER_VIEW

    def get_candidate_ids(self) -> list[int]:
        """Return the ids of all listed candidates."""
        return list(self._view_keys)

    def pop_retryable_ids(self) -> list[int]:
        """Remove and return the ids of the candidates whose views may be sent again."""
        candidate_ids = [candidate_id for candidate_id, key in self._view_keys.items() if self.can_request(key)]
        for candidate_id in candidate_ids:
            del self._view_keys[candidate_id]
        return candidate_ids
