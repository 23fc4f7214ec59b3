"""A mock HTTP proxy on loopback."""

from contextlib import contextmanager

from helpers.recogniser_server import serve_recogniser


@contextmanager
def serve_proxy(monkeypatch):
    """Point all proxy variables at a server that replies like a recogniser, and yield the list of its requests."""
    with serve_recogniser() as (url, requests):
        for variable in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(variable, url.removesuffix("/v1"))
            monkeypatch.setenv(variable.upper(), url.removesuffix("/v1"))
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        yield requests
