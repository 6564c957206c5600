"""The names that servers and gateways give to token counts. They belong to version 2 of the meter."""

from functools import cache, lru_cache

from seamtap.recordings.dialects.base import Usage
from seamtap.recordings.jsonvalues import Json, as_count

_PROMPT = ("prompt_tokens", "input_tokens", "tokens_evaluated", "prompt_eval_count", "promptTokenCount")
_COMPLETION = ("completion_tokens", "output_tokens", "tokens_predicted", "eval_count", "candidatesTokenCount")
_TOTAL = ("total_tokens", "totalTokenCount")
_CACHED = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",  # DeepSeek
    "cache_read_input_tokens",  # gateways to Anthropic
    "cached_tokens",
    "cachedContentTokenCount",
)
_WRITTEN = (
    "prompt_tokens_details.created_cache_tokens",
    "prompt_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_tokens",
    "input_tokens_details.cache_write_tokens",
    "cache_creation_input_tokens",
)
_REASONING = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "reasoning_tokens",  # SGLang
    "thoughtsTokenCount",
)
_KINDS = (_PROMPT, _COMPLETION, _CACHED, _WRITTEN, _REASONING, _TOTAL)
_KEYS = frozenset(place.partition(".")[0] for places in _KINDS for place in places)


@cache
def _split(places: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    return [(outer, inner) for outer, *inner in (place.split(".") for place in places)]


def count_in(values: Json, *places: str) -> int | None:
    """From the first of these dotted places that has a count."""
    return _first_count(values, _split(places))


def _first_count(values: Json, places: list[tuple[str, list[str]]]) -> int | None:
    for outer, inner in places:
        value = values.get(outer)
        for key in inner:
            value = value.get(key) if type(value) is dict else None
        if value is not None and (count := as_count(value)) is not None:
            return count
    return None


@lru_cache(maxsize=64)
def _places_among(keys: tuple[str, ...]) -> list[list[tuple[str, list[str]]]]:
    """For each count, the places that an object with these keys can have. A server always sends the same keys."""
    return [[place for place in _split(places) if place[0] in keys] for places in _KINDS]


def usage_in(values: Json, /) -> Usage:
    """Where a stated total shows that reasoning or cached tokens were left out of their count, they are put back."""
    known = _places_among(tuple(filter(_KEYS.__contains__, values)))
    *counts, total = [_first_count(values, places) if places else None for places in known]
    usage = Usage._make(counts)
    if total is None or usage.prompt is None or usage.completion is None:
        return usage
    if (rest := total - usage.prompt - usage.completion) and rest == usage.reasoning:
        return usage._replace(completion=usage.completion + rest)
    if rest and rest == (usage.cached or 0) + (usage.cache_write or 0):
        return usage._replace(prompt=usage.prompt + rest)
    return usage


def adds_up(values: Json, usage: Usage | None = None) -> bool:
    """`usage` is what `usage_in` gives for them, if that is at hand."""
    if not (total := count_in(values, *_TOTAL)):
        return True
    usage = usage or usage_in(values)
    return total == (usage.prompt or 0) + (usage.completion or 0)


def is_placeholder(values: Json) -> bool:
    return not any(usage_in(values))
