"""Denies access to other origins in the same browser, and to other users of the machine.

Every URL starts with a secret. A cookie is unsuitable, because browsers send it to every port of localhost.
"""

import secrets

from flask import Flask, Response, abort, request

LOOPBACK_HOSTS = ["localhost", "127.0.0.1"]
MAX_REQUEST_SIZE_BYTES = 2**20
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # The image of a forgotten object must not remain in the browser's cache.
}


def install_security_hooks(app: Flask, secret: str) -> None:
    """Make `app` check each request's host, `secret` and origin, and add `SECURITY_HEADERS` to each response."""
    app.config.update(TRUSTED_HOSTS=LOOPBACK_HOSTS, MAX_CONTENT_LENGTH=MAX_REQUEST_SIZE_BYTES)

    @app.before_request
    def check_request() -> None:
        if not secrets.compare_digest(request.path.split("/")[1].encode(), secret.encode()):
            abort(403, "Open the whole address that kod review printed. It is new at each start.")
        if request.method == "POST" and request.origin != f"http://{request.host}":
            abort(403, "Only the page itself may change the store.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response
