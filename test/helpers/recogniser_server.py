"""A mock recogniser on loopback, for the plain HTTP protocol and for OpenAI's chat completions and errors."""

import base64
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

MUG_REPLY = '{"name": "mug", "confidence": 0.9}'


class RecordedRequest(NamedTuple):
    """A request that the server received. `time_s` is from the monotonic clock."""

    jpeg: bytes
    authorisation: str | None
    time_s: float


def make_error_reply(status, message="Something failed", code=None, **headers):
    """Return the status, body and headers of an OpenAI error. Underscores in header names become hyphens."""
    body = {"error": {"message": message, "type": code or "server_error", "param": None, "code": code}}
    return status, json.dumps(body), {name.replace("_", "-"): value for name, value in headers.items()}


def make_chat_completion(text, finish_reason="stop", **message_fields):
    """Return the JSON body of a chat completion whose content is `text`."""
    message = {"role": "assistant", "content": text} | message_fields
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return json.dumps(
        {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    )


def _extract_chat_image(body):
    (image_part,) = (part for part in json.loads(body)["messages"][0]["content"] if "image_url" in part)
    return base64.b64decode(image_part["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))


@contextmanager
def serve_recogniser(make_reply=lambda request: MUG_REPLY, port=0):
    """Start a server, and yield its URL and the list of its `RecordedRequest`s.

    `make_reply(request)` returns the text of an answer, a (status, body, headers) tuple, or None to close the
    connection without a response.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_chat = self.path.endswith("/v1/chat/completions")  # A proxy receives an absolute URL.
            jpeg = _extract_chat_image(body) if is_chat else body
            request = RecordedRequest(jpeg, self.headers["Authorization"], time.monotonic())
            requests.append(request)
            reply = make_reply(request)
            if isinstance(reply, str):
                self.send_reply(200, make_chat_completion(reply) if is_chat else reply, {})
            elif reply is not None:
                self.send_reply(*reply)

        def send_reply(self, status, text, headers):
            with suppress(ConnectionError):
                self.send_response(status)
                default_headers = {"Content-Type": "application/json", "Content-Length": len(text.encode())}
                for name, value in (default_headers | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
