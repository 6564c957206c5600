"""Letting go of a long run's old text, so that the rest is small enough to keep from one reading to the next."""

from typing import Any, NoReturn


class TextIsGone(Exception):
    """Something that was let go is needed after all, so the run has to be read whole."""


class _Gone:
    """Stands for it. Any use raises, so a rule that looks far back is never given a wrong answer."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TextIsGone

    __getattr__ = __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __getitem__ = __contains__ = __repr__ = _refuse

    def __reduce__(self) -> str:
        return "GONE"


GONE: Any = _Gone()
