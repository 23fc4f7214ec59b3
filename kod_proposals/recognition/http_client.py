"""Client for a service that receives a JPEG by POST and replies with {"name": "mug", "confidence": 0.9}."""

import json
import re
from http.client import HTTPException, HTTPResponse
from urllib.request import HTTPErrorProcessor, ProxyHandler, Request, build_opener

from kod_proposals.core.loopback import is_loopback_url
from kod_proposals.errors import InputError
from kod_proposals.inventory.records import Answer
from kod_proposals.observation.views import View
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.base import (
    RecogniserUnavailableError,
    UnparsableReplyError,
    describe_redirect,
    make_http_error,
)
from kod_proposals.recognition.replies import ParseError, parse_answer

MAX_REPLY_SIZE_BYTES = 2**20
MAX_WORD_COUNT = 15  # Of a name. Product names from a catalogue are long.
_HTML_START = re.compile(r"<(!doctype|html|head|body)\b", re.IGNORECASE)


class _ResponsePassthrough(HTTPErrorProcessor):
    """Returns responses of every status to the caller, so urllib follows no redirect."""

    def http_response(self, request: Request, response: HTTPResponse) -> HTTPResponse:
        return response

    https_response = http_response


class HttpRecogniser:
    """A `Recogniser` that posts each crop to `url`. It follows no redirect, and uses no proxy for loopback."""

    def __init__(self, parameters: RecogniserParameters) -> None:
        self._parameters = parameters
        proxy_handler = ProxyHandler({}) if is_loopback_url(parameters.url) else ProxyHandler()
        self._opener = build_opener(proxy_handler, _ResponsePassthrough)

    def recognise(self, view: View) -> Answer | None:
        """Post the crop of `view`, and return the answer in the reply."""
        body = self._post_jpeg(view.jpeg)
        encoding = json.detect_encoding(body)
        try:
            text = body.decode(encoding)
        except UnicodeDecodeError:
            raise UnparsableReplyError(f"it is not {encoding} text", body.decode(encoding, "replace")) from None
        if _HTML_START.match(text.lstrip()):
            raise UnparsableReplyError("it is a web page", text)
        try:
            return parse_answer(text, MAX_WORD_COUNT)
        except ParseError as error:
            raise UnparsableReplyError(error, text) from None

    def _post_jpeg(self, jpeg: bytes) -> bytes:
        """Return the body of a successful response."""
        request = Request(self._parameters.url, jpeg, {"Content-Type": "image/jpeg"})
        try:
            with self._opener.open(request, timeout=self._parameters.timeout) as response:
                location = response.headers["Location"]
                if 300 <= response.status < 400 and location:
                    raise InputError(describe_redirect(response.status, request.full_url, location))
                if response.status >= 300:
                    raise make_http_error(response.status, response.reason, response.headers["Retry-After"])
                body = response.read(MAX_REPLY_SIZE_BYTES)
                if response.length and len(body) < MAX_REPLY_SIZE_BYTES:
                    raise RecogniserUnavailableError("the recogniser's reply was cut off")
                return body
        except (OSError, HTTPException) as error:
            raise RecogniserUnavailableError(f"the recogniser cannot be reached: {error}") from None
