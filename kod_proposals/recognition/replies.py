"""Extracts the answer {"name": "mug", "confidence": 0.9} from the text of a recogniser's reply."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer
from kod_proposals.recognition.base import MAX_NAME_LENGTH

# Names with which a recogniser says that it cannot identify the object.
PLACEHOLDER_NAMES = {"unknown", "unknown object", "unclear", "unsure", "object", "none", "null", "n/a"}
# The example in the chat prompt. Models quote it before or after their own answer.
EXAMPLE_ANSWER = Answer("coffee mug", 0.9)
MAX_DECODE_ATTEMPT_COUNT = 1000  # Bounds the time for a reply that consists of opening braces.
MAX_RATING = 10  # A confidence above 1 and up to this value may be a rating or a percentage, so it is invalid.

_REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|\[/THINK\]|<\|channel\|>final", re.IGNORECASE)
_FLAT_OBJECT = re.compile(r"\{[^{}\[\]]{1,500}\}")


class ParseError(ValueError):
    """The text has no single valid answer. The message gives the reason, and never quotes the text."""


def parse_answer(text: str, max_word_count: int, reasoning: str = "") -> Answer | None:
    """Return the answer in `text`, or None if it says "unknown" or its name exceeds `max_word_count` words.

    The JSON object may be inside prose, a Markdown fence or another object. A null name gives `NOT_AN_OBJECT`.
    Reasoning, tagged in `text` or passed as `reasoning`, holds drafts, so it is read only if no text follows it.
    Raises `ParseError` if there is no valid answer, or if there are several different ones.
    """
    *tagged_reasoning, final_text = _REASONING_END.split(_unquote_json_string(text))
    if _REASONING_START.search(final_text):
        raise ParseError("it ends inside its reasoning")
    if final_text.strip():
        answer = _parse_final_text(final_text)
    else:
        answer = _parse_reasoning("".join(tagged_reasoning).strip() or reasoning)
    return answer if _is_usable_name(answer.name, max_word_count) else None


def _unquote_json_string(text: str) -> str:
    """Undo double encoding, which results when a web framework serialises a string that is JSON already."""
    with suppress(ValueError):
        if text.lstrip().startswith('"'):
            return json.loads(text)
    return text


def _parse_final_text(text: str) -> Answer:
    """Return the only valid answer in `text`. Invalid objects, such as a quoted schema, are skipped."""
    answers = set[Answer]()
    last_error = ParseError('it has no JSON object with "name" and "confidence"')
    for fields in _find_answer_objects(text):
        try:
            answers.add(_to_answer(fields))
        except ParseError as error:
            last_error = error
    if not answers:
        raise last_error
    if len(answers) > 1:
        answers.discard(EXAMPLE_ANSWER)
    if len(answers) > 1:
        raise ParseError(f"it has {len(answers)} different answers")
    return answers.pop()


def _parse_reasoning(text: str) -> Answer:
    """Return the last answer in `text`. `EXAMPLE_ANSWER` counts only if `text` ends with it."""
    answer_objects = list(_find_answer_objects(text))
    if not text.rstrip("`. \r\n").endswith("}"):
        answer_objects = [fields for fields in answer_objects if fields != EXAMPLE_ANSWER._asdict()]
    if not answer_objects:
        raise ParseError("it has no answer text")
    return _to_answer(answer_objects[-1])


def _find_answer_objects(text: str) -> Iterator[dict[str, object]]:
    """Yield the outermost objects that have the keys `name` and `confidence`, with their keys in lower case."""
    search_index = 0
    for _ in range(MAX_DECODE_ATTEMPT_COUNT):
        start_index = text.find("{", search_index)
        if start_index < 0:
            return
        decoded, end_index = _decode_object(text, start_index)
        fields = {str(key).lower(): value for key, value in decoded.items()}
        if fields.keys() >= {"name", "confidence"}:
            yield fields
            search_index = end_index
        else:
            search_index = start_index + 1


def _decode_object(text: str, start_index: int) -> tuple[dict[object, object], int]:
    """Return the object at `start_index` and the index after it. The object is empty if none starts there."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, start_index)
    # A YAML flow mapping allows single quotes, unquoted keys and a trailing comma.
    if match := _FLAT_OBJECT.match(text, start_index):
        with suppress(yaml.YAMLError, ValueError):
            return yaml.load(match[0], yaml.BaseLoader), match.end()
    return {}, start_index


def _to_answer(fields: dict[str, object]) -> Answer:
    name = NOT_AN_OBJECT if fields["name"] is None else fields["name"]
    if not isinstance(name, str):
        raise ParseError('its "name" is neither a string nor null')
    return Answer(name.strip(), _parse_confidence(fields["confidence"]))


def _parse_confidence(value: object) -> float:
    """Accept a fraction or a percentage, as a number or a string: 0.9, "0.9", 90 or "90%"."""
    with suppress(ValueError):
        text = str(value).strip()
        confidence = float(text.removesuffix("%"))
        if text.endswith("%") or confidence > MAX_RATING:
            confidence /= 100
        if 0 <= confidence <= 1:
            return confidence
    raise ParseError('its "confidence" is not a number from 0 to 1')


def _is_usable_name(name: str, max_word_count: int) -> bool:
    is_short = len(name) <= MAX_NAME_LENGTH and len(name.split()) <= max_word_count
    is_readable = name.isprintable() and any(character.isalnum() for character in name)
    return is_short and is_readable and name.casefold() not in PLACEHOLDER_NAMES
