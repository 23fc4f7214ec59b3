"""The recogniser protocol and its errors."""

import math
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urljoin, urlsplit

from kod_proposals.errors import InputError, to_printable_line
from kod_proposals.inventory.records import Answer
from kod_proposals.observation.views import View

MAX_NAME_LENGTH = 120
MAX_SAMPLE_LENGTH = 200  # Characters of a reply that an error message quotes.
MAX_SERVER_MESSAGE_LENGTH = 300  # Characters of a server's error message that are quoted.
RETRYABLE_STATUSES = (  # In addition to all server errors (5xx).
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_EARLY,
    HTTPStatus.TOO_MANY_REQUESTS,
)
REJECTION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class Recogniser(Protocol):
    """Names the object in a crop."""

    def recognise(self, view: View) -> Answer | None:
        """Return the name of the object in `view`, or None if the recogniser cannot identify it.

        Raises `RecogniserUnavailableError`, `RequestRejectedError`, `UnparsableReplyError` or, if a retry cannot
        succeed, `InputError`.
        """


class RecogniserUnavailableError(Exception):
    """A transient failure: a timeout, a rate limit or an outage."""

    def __init__(self, cause: str, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class RequestRejectedError(Exception):
    """The server rejected the request. The cause is either the image or the parameters."""


class UnparsableReplyError(Exception):
    """The request succeeded, but `reply_text` holds no valid answer. `reply_text` must not contain the API key."""

    def __init__(self, reason: object, reply_text: str) -> None:
        sample = reply_text.strip()
        if len(sample) > MAX_SAMPLE_LENGTH:
            sample = f"{sample[:MAX_SAMPLE_LENGTH]}..."
        super().__init__(f"the recogniser's reply cannot be parsed ({reason}): '{to_printable_line(sample)}'")


def describe_redirect(status: int, request_url: str, location: str) -> str:
    """Return an error message with the redirect's target, without its credentials and query, which may be secret."""
    try:
        parts = urlsplit(urljoin(request_url, location))
        target = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        target = "a malformed address"
    return f"the recogniser answered {status}, a redirect to {target}; redirects are not followed, so correct the url"


def make_http_error(status: int, message: str, retry_after: str | None) -> Exception:
    """Return the exception for an HTTP error `status`. `retry_after` is the value of the Retry-After header."""
    cause = f"the recogniser answered {status}: {message[:MAX_SERVER_MESSAGE_LENGTH]}"
    if status in RETRYABLE_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return RecogniserUnavailableError(cause, _parse_retry_after(retry_after))
    if status in REJECTION_STATUSES:
        return RequestRejectedError(cause)
    return InputError(cause)


def _parse_retry_after(header: str | None) -> float:
    """Return the delay in seconds. A missing header or an HTTP date gives 0, so the worker's own backoff applies."""
    try:
        delay_s = float(header or 0)
    except ValueError:
        return 0
    return delay_s if math.isfinite(delay_s) else 0
