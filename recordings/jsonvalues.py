"""Reading JSON that other programs wrote, where any value may be missing or of the wrong type."""

import json
from typing import Any

import msgspec
import orjson

Json = dict[str, Any]
_decode = msgspec.json.Decoder().decode
_encode_text = json.JSONEncoder(ensure_ascii=False).encode


def parse(data: bytes | str) -> Any:
    """The value, or None if it is not JSON."""
    try:
        try:
            return _decode(data)
        except ValueError:
            # Agents and servers do send NaN and lone surrogates, which only the standard parser accepts.
            return json.loads(data if isinstance(data, str) else data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def parse_texts(data: bytes | str) -> Any:
    """Quicker than `parse` on long texts, but an integer of over 64 bits becomes a float."""
    try:
        return orjson.loads(data)
    except ValueError:
        return parse(data)


def as_object(value: Any) -> Json:
    return value if type(value) is dict else {}


def as_objects(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def as_text(value: Any) -> str:
    return value if type(value) is str else ""


def as_count(value: Any) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 1 << 38 else None


def as_json_text(value: Any) -> str:
    """Tool arguments, which one API sends as a string and another as an object."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return _encode_text(value)
    except RecursionError:
        return ""


def well_formed(text: str) -> str:
    """Join surrogate halves that arrived apart and replace lone ones, so that the text can be stored."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def storable(value: Any) -> Any:
    """`value` without lone surrogates, which a record cannot hold."""
    if isinstance(value, dict):
        return {well_formed(key): storable(item) for key, item in value.items()}
    return (
        list(map(storable, value))
        if isinstance(value, list)
        else well_formed(value)
        if isinstance(value, str)
        else value
    )
