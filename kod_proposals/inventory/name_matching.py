"""Matches a search text against object names by whole words, ignoring case, diacritics and Unicode form."""

import re
import unicodedata
from functools import lru_cache

NO_MATCH = 0
WORD_MATCH = 1
EXACT_MATCH = 2
# Latin, Greek and Cyrillic diacritics, and Hebrew and Arabic vowel points. Other combining marks distinguish words.
_DIACRITICS = re.compile("[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652]")
# Letters with a stroke, and ligatures, that have no Unicode decomposition.
_BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"})
# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces between words.
_UNSPACED_SCRIPTS = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]+)")


@lru_cache(maxsize=4096)
def split_words(text: str) -> tuple[str, ...]:
    """Return the normalised words of `text`. Punctuation and white space separate words, and a symbol is a word."""
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())
    folded = unicodedata.normalize("NFC", _DIACRITICS.sub("", decomposed)).translate(_BASE_LETTERS)
    spaced = "".join(map(_space_character, folded))
    return tuple(_UNSPACED_SCRIPTS.sub(r" \1 ", spaced).split())


def _space_character(character: str) -> str:
    category = unicodedata.category(character)[0]
    if category in "LMN":
        return character
    return f" {character} " if category == "S" else " "


def match_name(name: str | None, query: str) -> int:
    """Return `EXACT_MATCH` for equal words, `WORD_MATCH` if `name` has every word of `query`, or else `NO_MATCH`."""
    if name is None:
        return NO_MATCH
    query_words = split_words(query)
    if not query_words:
        return EXACT_MATCH if name == query else NO_MATCH
    name_words = split_words(name)
    if name_words == query_words:
        return EXACT_MATCH
    return WORD_MATCH if all(_has_word(name_words, word) for word in query_words) else NO_MATCH


def _has_word(name_words: tuple[str, ...], query_word: str) -> bool:
    if _UNSPACED_SCRIPTS.fullmatch(query_word):
        return any(query_word in name_word for name_word in name_words)
    return query_word in name_words
