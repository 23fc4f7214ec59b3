"""Creates the recogniser that `RecogniserParameters.method` selects."""

from urllib.parse import urlsplit

from kod_proposals.errors import InputError, require_extra
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.base import Recogniser
from kod_proposals.recognition.http_client import HttpRecogniser


def open_recogniser(parameters: RecogniserParameters) -> Recogniser:
    """Validate `parameters` and return their recogniser.

    `url` has no default, so no image leaves the machine unless the user has configured a server.
    """
    if parameters.method == "local":
        with require_extra("local", "the local recogniser"):
            from kod_proposals.recognition.local_model import LocalRecogniser
        return LocalRecogniser(parameters)
    _check_url(parameters.url)
    if parameters.vocabulary:
        raise InputError(
            f"vocabulary={parameters.vocabulary} has no effect with method={parameters.method}: "
            "only the local recogniser takes a vocabulary"
        )
    if parameters.method == "http":
        return HttpRecogniser(parameters)
    if not parameters.model:
        raise InputError("model is empty, but an OpenAI-compatible recogniser needs the name of a model")
    with require_extra("openai", "an OpenAI-compatible recogniser"):
        from kod_proposals.recognition.openai_client import OpenAiRecogniser
    return OpenAiRecogniser(parameters)


def _check_url(url: str) -> None:
    """Raise `InputError` unless `url` is a valid HTTP URL. No message quotes it, because it may contain a secret."""
    try:
        parts = urlsplit(url)
        is_http_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http_url = False
    if not (is_http_url and url.isascii() and url.isprintable() and " " not in url):
        raise InputError(
            "url is not a valid HTTP or HTTPS URL; name a recogniser by its url, such as http://localhost:8000/recognise"
        )
    if parts.username:
        raise InputError("a recogniser's url must not contain a user name or a password")
