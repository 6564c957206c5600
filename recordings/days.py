"""Calendar days in a time zone, and the spans and dates that users type."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from seamtap.recordings.errors import WrongUsage

QUARTER_SECONDS = 900  # every time zone's days start on a quarter of an hour
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def quarter_of(moment: datetime) -> int:
    return int(moment.timestamp() // QUARTER_SECONDS)


def zone_named(name: str | None) -> tzinfo:
    try:
        return UTC if name in (None, "UTC") else ZoneInfo(name or "")
    except (KeyError, ValueError, OSError):
        raise WrongUsage(f"there is no time zone {name!r}; give one such as Europe/Berlin") from None


def start_of(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone)


def moment_of(text: str, now: datetime, zone: tzinfo, *, is_end: bool = False) -> datetime:
    """A span back from now, or a date. As an end, a date includes its day."""
    try:
        if span := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([mhdw])", text.strip().lower()):
            return now - timedelta(**{_UNITS[span[2]]: float(span[1])})
        return start_of(date.fromisoformat(text.strip()) + timedelta(is_end), zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WrongUsage(f"{text!r} is neither a span, such as 12h, 7d or 4w, nor a date such as 2026-03-01") from None
