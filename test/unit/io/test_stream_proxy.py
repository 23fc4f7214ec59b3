"""Network streams and the proxy environment variables."""

import pytest
from helpers.proxy_server import serve_proxy
from helpers.recogniser_server import make_error_reply, serve_recogniser

from kod_proposals.errors import InputError
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import StreamSource


def test_the_password_of_a_loopback_stream_bypasses_the_proxy(monkeypatch):
    with (
        serve_proxy(monkeypatch) as proxy_requests,
        serve_recogniser(lambda _: make_error_reply(404)) as (url, requests),
        pytest.raises(InputError, match="404"),
    ):
        open_input(StreamSource(url.replace("//", "//user:password@")))
    assert requests
    assert not proxy_requests
