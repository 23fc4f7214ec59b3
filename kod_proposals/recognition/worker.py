"""Leases the open queries, best first, sends them to a recogniser, and stores the answers.

The retry logic uses no library, because each retry must release or defer the lease of its query.
"""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kod_proposals.errors import InputError
from kod_proposals.inventory.records import Answer, Query
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.base import (
    Recogniser,
    RecogniserUnavailableError,
    RequestRejectedError,
    UnparsableReplyError,
)
from kod_proposals.recognition.deferred_queries import DeferredQueries

MAX_BACKOFF_FACTOR = 30  # The maximum backoff, in multiples of the `pause` parameter.
MAX_RETRY_AFTER_S = 600.0  # Caps the delay that a server requests.
MAX_CONSECUTIVE_REJECTIONS = 4  # The cause is then the parameters and not the images, so the worker stops.
MAX_CONSECUTIVE_UNPARSABLE_COUNT = 4  # Of different views. The worker then stops.
DEFERRAL_S = 300.0  # How long a query with an unparsable reply is held back, so that other queries go first.
POLL_INTERVAL_S = 0.25  # Between checks for a new query or a stop request.
SHUTDOWN_GRACE_S = 2.0  # How long a stop waits for the request in flight.

log = logging.getLogger(__name__)


class QueryQueue(Protocol):
    """The query methods of an `Inventory`, or of a client for a consolidator node's services."""

    def open_queries(self) -> int:
        """Return the number of open queries, including the leased ones."""

    def take_query(self, lease_s: float, twins: bool, /) -> Query | None:
        """Lease the best query that is due, or return None if there is none."""

    def put_off(self, candidate_id: int, delay_s: float, /) -> None:
        """Release a leased query, so that it is due again after `delay_s`."""

    def answer(self, candidate_id: int, answer: Answer | None, view_key: int | None, /) -> int:
        """Store `answer`, close the query, and return the candidate's canonical id."""


class RecognitionResult(NamedTuple):
    """A stored answer. `answer` is None if the recogniser could not identify candidate `id`."""

    id: int
    answer: Answer | None


@dataclass
class _RetryState:
    """The consecutive failures since the last reply."""

    first_failure_time_s: float
    backoff_s: float
    last_error: str = ""
    rejection_count: int = 0
    last_candidate_id: int | None = None


class RecognitionWorker:
    """Answers the queries of a `QueryQueue` with a `Recogniser`, and retries failures with exponential backoff."""

    def __init__(
        self,
        queries: QueryQueue,
        recogniser: Recogniser,
        parameters: RecogniserParameters,
        is_stop_requested: Callable[[], bool],
    ) -> None:
        self._queries = queries
        self._recogniser = recogniser
        self._parameters = parameters
        self._is_stop_requested = is_stop_requested
        self._retry_state: _RetryState | None = None
        self._has_answered = False
        self._deferred = DeferredQueries()
        self._consecutive_unparsable_count = 0
        self._last_parse_error = ""

    @property
    def last_error(self) -> str:
        """The error message of the last request, or an empty string if it succeeded."""
        if self._retry_state:
            return self._retry_state.last_error
        return self._last_parse_error if self._consecutive_unparsable_count else ""

    def run(self, follow: bool = False) -> Iterator[RecognitionResult]:
        """Yield the stored answers until no query is open or, with `follow`, until a stop is requested.

        Unanswered queries stay open. Raises `InputError` when further retries are pointless.
        """
        try:
            yield from self._serve_queries(follow)
        finally:
            self._release_queries(self._deferred.get_candidate_ids())

    def _serve_queries(self, follow: bool) -> Iterator[RecognitionResult]:
        lease_s = self._parameters.timeout + 2 * SHUTDOWN_GRACE_S
        retry_timeout_s = math.inf if follow else self._parameters.patience
        while not self._is_stop_requested():
            query = self._queries.take_query(lease_s, self._parameters.twins)
            if query:
                yield from self._serve_query(query, retry_timeout_s)
            elif follow:
                self._sleep(POLL_INTERVAL_S)
            else:
                open_count = self._queries.open_queries()
                if not open_count:
                    return
                self._wait_for_open_queries(open_count)

    def _wait_for_open_queries(self, open_count: int) -> None:
        """Wait for a query that is not due yet. If only deferred queries remain, release them for their retry."""
        if open_count > len(self._deferred):
            self._sleep(POLL_INTERVAL_S)
            return
        retryable_ids = self._deferred.pop_retryable_ids()
        if not retryable_ids:
            raise InputError(f"{self._last_parse_error}; {open_count} of the queries stay open")
        self._release_queries(retryable_ids)

    def _serve_query(self, query: Query, retry_timeout_s: float) -> Iterator[RecognitionResult]:
        if not self._deferred.can_request(query.view.key):
            self._defer_query(query)
            return
        self._deferred.discard(query)
        try:
            answer = self._request_answer(query)
        except InputError:
            self._release_query(query.id)
            raise
        except UnparsableReplyError as error:
            self._handle_unparsable_reply(query, error)
        except RecogniserUnavailableError as error:
            retry_state = self._record_failure(query, error, retry_timeout_s)
            self._back_off(query, retry_state, error.retry_after_s)
        except RequestRejectedError as error:
            retry_state = self._record_failure(query, error, retry_timeout_s)
            if self._has_answered:  # The parameters have worked, so the cause is this image.
                yield from self._store_answer(query, None)
            else:
                self._back_off(query, retry_state)
        else:
            self._retry_state = None
            self._has_answered = True
            self._consecutive_unparsable_count = 0
            is_confident = answer is not None and answer.confidence >= self._parameters.min_confidence
            yield from self._store_answer(query, answer if is_confident else None)

    def _handle_unparsable_reply(self, query: Query, error: UnparsableReplyError) -> None:
        """Leave `query` open. Raises `InputError` after `MAX_CONSECUTIVE_UNPARSABLE_COUNT` views without an answer."""
        self._retry_state = None
        self._last_parse_error = str(error)
        if not self._deferred.has_failed(query):
            self._consecutive_unparsable_count += 1
        self._defer_query(query)
        if self._consecutive_unparsable_count >= MAX_CONSECUTIVE_UNPARSABLE_COUNT:
            summary = f"stopped after {self._consecutive_unparsable_count} such replies in a row"
            raise InputError(f"{error}; {summary}, and the queries stay open") from None
        log.warning("object %d stays open: %s", query.id, error)

    def _defer_query(self, query: Query) -> None:
        self._deferred.add(query)
        self._release_query(query.id, DEFERRAL_S)

    def _release_queries(self, candidate_ids: list[int]) -> None:
        for candidate_id in candidate_ids:
            self._release_query(candidate_id)

    def _release_query(self, candidate_id: int, delay_s: float = 0) -> None:
        with suppress(InputError):  # The candidate was forgotten during the request.
            self._queries.put_off(candidate_id, delay_s)

    def _store_answer(self, query: Query, answer: Answer | None) -> Iterator[RecognitionResult]:
        try:
            candidate_id = self._queries.answer(query.id, answer, query.view.key)
        except InputError as error:  # The candidate may have been forgotten during the request.
            log.warning("the answer for object %d is not stored: %s", query.id, error)
        else:
            yield RecognitionResult(candidate_id, answer)

    def _request_answer(self, query: Query) -> Answer | None:
        """Call the recogniser in a daemon thread, so that a slow response delays neither the timeout nor a stop."""
        future: Future[Answer | None] = Future()

        def call_recogniser() -> None:
            try:
                future.set_result(self._recogniser.recognise(query.view))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call_recogniser, daemon=True).start()
        deadline_s = time.monotonic() + self._parameters.timeout
        while not wait([future], POLL_INTERVAL_S).done:
            if self._is_stop_requested():
                deadline_s = min(deadline_s, time.monotonic() + SHUTDOWN_GRACE_S)
            if time.monotonic() > deadline_s:
                raise RecogniserUnavailableError(
                    f"the recogniser has not answered in time (timeout={self._parameters.timeout:g} s)"
                )
        return future.result()

    def _record_failure(self, query: Query, error: Exception, retry_timeout_s: float) -> _RetryState:
        """Update and return the retry state.

        Raises `InputError` after `MAX_CONSECUTIVE_REJECTIONS`, or once the failures have lasted `retry_timeout_s`.
        """
        if self._retry_state is None:
            self._retry_state = _RetryState(time.monotonic(), self._parameters.pause)
        state = self._retry_state
        if isinstance(error, RequestRejectedError):
            state.rejection_count += 1
        has_timed_out = time.monotonic() - state.first_failure_time_s >= retry_timeout_s
        if state.rejection_count >= MAX_CONSECUTIVE_REJECTIONS or has_timed_out:
            self._release_query(query.id)
            raise InputError(f"{error}; the queries stay open") from None
        if str(error) != state.last_error and not self._is_stop_requested():
            log.warning("object %d: %s", query.id, error)
        state.last_error = str(error)
        return state

    def _back_off(self, query: Query, state: _RetryState, retry_after_s: float = 0) -> None:
        """Release `query`, sleep for the jittered backoff or for `retry_after_s`, and double the backoff."""
        # After its second consecutive failure a query lets the next one go first, in case its image is the cause.
        is_repeated_failure = query.id == state.last_candidate_id
        self._release_query(query.id, 2 * state.backoff_s if is_repeated_failure else 0)
        jittered_backoff_s = state.backoff_s * random.uniform(0.75, 1)
        self._sleep(max(min(retry_after_s, MAX_RETRY_AFTER_S), jittered_backoff_s))
        state.last_candidate_id = query.id
        state.backoff_s = min(2 * state.backoff_s, MAX_BACKOFF_FACTOR * self._parameters.pause)

    def _sleep(self, duration_s: float) -> None:
        """Sleep for `duration_s`, or until a stop is requested."""
        deadline_s = time.monotonic() + duration_s
        while not self._is_stop_requested():
            remaining_s = deadline_s - time.monotonic()
            if remaining_s <= 0:
                return
            time.sleep(min(remaining_s, POLL_INTERVAL_S))
