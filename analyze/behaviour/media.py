"""A short name for an image or another part that is not text, so that two of them can be told apart."""

import hashlib
import re
from typing import Any

from seamtap.recordings.jsonvalues import Json, as_json_text

MEDIA = re.compile(r"\[\w{1,40} #[g-v]{8}\]")
_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")  # digits would be masked as an id or a counter


def unmarked(value: Json) -> Json:
    return {key: each for key, each in value.items() if key != "cache_control" and each is not None}


def media_name(kind: str, value: Any) -> str:
    digest = hashlib.sha256(as_json_text(value).encode(errors="replace")).hexdigest()
    return f"[{kind or 'part'} #{digest[:8].translate(_LETTERS)}]"
