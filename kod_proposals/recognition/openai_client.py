"""Client for a vision model behind an OpenAI-compatible chat endpoint: Ollama, llama.cpp, vLLM or a hosted one."""

import base64
import json
import os
import ssl
from typing import Any

import cv2
import openai

from kod_proposals.codecs.image import encode_image
from kod_proposals.core.loopback import is_loopback_url
from kod_proposals.errors import InputError
from kod_proposals.inventory.records import Answer
from kod_proposals.observation.views import View
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.base import (
    MAX_SERVER_MESSAGE_LENGTH,
    RecogniserUnavailableError,
    UnparsableReplyError,
    describe_redirect,
    make_http_error,
)
from kod_proposals.recognition.replies import EXAMPLE_ANSWER, ParseError, parse_answer

PROMPT = (
    "This is a crop from a robot's camera. Name the one object that fills most of it, in one to four words. "
    f"Reply with JSON alone, such as {json.dumps(EXAMPLE_ANSWER._asdict())}. The confidence is from 0 to 1. "
    'If it shows only a bare wall, a floor or a shadow, the name is null. If you cannot tell, it is "unknown".'
)
ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": ["string", "null"]}, "confidence": {"type": "number"}},
    "required": ["name", "confidence"],
    "additionalProperties": False,
}
MAX_WORD_COUNT = 6  # Of a name.
MIN_IMAGE_SIDE_PX = 64  # Some models reject an image that is smaller than their patches.
MIN_SECRET_KEY_LENGTH = 8  # A shorter API key is a placeholder, and may occur inside any word.


class OpenAiRecogniser:
    """A `Recogniser` that sends each crop in a chat request. No error message or answer contains the API key."""

    def __init__(self, parameters: RecogniserParameters) -> None:
        self._model_name = parameters.model
        self._api_key = os.environ.get(parameters.key_variable, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError(f"the key in {parameters.key_variable} has characters that are not printable ASCII")
        self._client = openai.OpenAI(
            base_url=parameters.url,
            api_key=self._api_key or "none",  # The client requires a key. Local servers ignore it.
            timeout=parameters.timeout,
            max_retries=0,  # `RecognitionWorker` retries.
            http_client=_create_http_client(parameters.url),
        )

    def recognise(self, view: View) -> Answer | None:
        """Send the crop of `view` with `PROMPT`, and return the answer in the completion."""
        answer = self._parse_completion(self._request_completion(_encode_crop(view)))
        if answer and self._redact_key(answer.name) != answer.name:
            return None
        return answer

    def _request_completion(self, jpeg: bytes) -> str:
        """Return the body of a successful response."""
        image_url = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
        content: Any = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": image_url}]
        json_schema = {"name": "answer", "schema": ANSWER_SCHEMA, "strict": True}
        response_format: Any = {"type": "json_schema", "json_schema": json_schema}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._model_name, messages=[{"role": "user", "content": content}], response_format=response_format
            )
        except openai.APIStatusError as error:
            raise self._translate_status_error(error) from None
        except openai.APIConnectionError as error:
            cause = self._redact_key(error.__cause__ or error)
            raise RecogniserUnavailableError(f"the recogniser cannot be reached: {cause}") from None
        return response.text

    def _translate_status_error(self, error: openai.APIStatusError) -> Exception:
        location = error.response.headers.get("Location")
        if error.status_code < 400 and location:
            return InputError(self._redact_key(describe_redirect(error.status_code, str(error.request.url), location)))
        message = self._redact_key(error.body.get("message") if isinstance(error.body, dict) else error.body)
        if "insufficient_quota" in (error.code, error.type):  # It has the status of a rate limit, but is permanent.
            return InputError(f"the recogniser's account has no credit: {message[:MAX_SERVER_MESSAGE_LENGTH]}")
        return make_http_error(error.status_code, message, error.response.headers.get("Retry-After"))

    def _parse_completion(self, body: str) -> Answer | None:
        try:
            choice = json.loads(body)["choices"][0]
            text = _get_message_text(choice["message"])
            reasoning = _get_reasoning(choice["message"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            reason = "it is no chat completion; the url usually ends in /v1"
            raise UnparsableReplyError(reason, self._redact_key(body)) from None
        is_truncated = choice.get("finish_reason") == "length"
        try:
            # Truncated reasoning holds drafts only.
            return parse_answer(text, MAX_WORD_COUNT, "" if is_truncated else reasoning)
        except ParseError as error:
            reason = "it was truncated at the server's token limit" if is_truncated else str(error)
            raise UnparsableReplyError(reason, self._redact_key(text.strip() or reasoning or body)) from None

    def _redact_key(self, message: object) -> str:
        """Return `message` as text without the API key. Servers quote a key that they reject."""
        if len(self._api_key) < MIN_SECRET_KEY_LENGTH:
            return str(message)
        return str(message).replace(self._api_key, "[key]")


def _create_http_client(url: str) -> openai.DefaultHttpxClient:
    """Return a client that follows no redirect, and that uses no proxy if `url` is on loopback."""
    if is_loopback_url(url):
        # `trust_env=False` also disables SSL_CERT_FILE and SSL_CERT_DIR, which the default SSL context reads.
        return openai.DefaultHttpxClient(follow_redirects=False, trust_env=False, verify=ssl.create_default_context())
    return openai.DefaultHttpxClient(follow_redirects=False)


def _get_message_text(message: dict[str, Any]) -> str:
    """Return the content of an assistant message. Some servers return structured output as a tool call."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    tool_arguments = [tool_call["function"]["arguments"] for tool_call in message.get("tool_calls") or ()]
    parts = [content, *tool_arguments, message.get("refusal") or ""]
    return "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)


def _get_reasoning(message: dict[str, Any]) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def _encode_crop(view: View) -> bytes:
    """Return the crop as a JPEG, enlarged if a side is shorter than `MIN_IMAGE_SIDE_PX`."""
    scale = MIN_IMAGE_SIDE_PX / min(view.crop_box[2:])
    if scale <= 1:
        return view.jpeg
    enlarged = cv2.resize(view.decode_pixels(), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    return encode_image(enlarged, ".jpg")
