"""The standard library's dates, times and durations."""

from __future__ import annotations

import re
import sys
import zoneinfo
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any, TypeVar

from packcall._values.problems import ValueProblem, quoted, type_name
from packcall._values.well_known.parts import NONE, Reserve, items, matched

# `fromisoformat` takes more spellings with each Python, so these say which are the protocol's.
_DATE = r"\d{4}-\d\d-\d\d"
_FRACTION = r"\.\d{1,6}"
_SECONDS = rf"[0-5]\d(?:{_FRACTION})?"
# It takes an offset of under a second for none, so that is a group.
_TIME = rf"(?!24)\d\d:\d\d:{_SECONDS}(?:Z|([+-])00:00:00({_FRACTION})|[+-]\d\d:[0-5]\d(?::{_SECONDS})?)?"
_DATETIME = f"{_DATE}T{_TIME}"
_CLOCK_PARTS = (str, (str, NONE), bool, (str, NONE))

Clock = TypeVar("Clock", datetime, time)


def pack_date(value: date) -> str:
    return date.isoformat(value)


def unpack_date(packed: Any, reserve: Reserve) -> date:
    return date.fromisoformat(matched(_DATE, packed, "a date")[0])


def pack_datetime(value: datetime) -> tuple[Any, ...]:
    # pandas' Timestamp is a subclass that is finer and reaches further, and so is its NaT.
    if getattr(value, "nanosecond", 0) or not 1 <= value.year <= 9999:
        raise ValueProblem(f"cannot send this {type_name(value)} as a datetime", "send .to_datetime64()")
    return datetime.isoformat(value), *zone_parts(value)


def unpack_datetime(packed: Any, reserve: Reserve) -> datetime:
    text, zone, fold, label = items(packed, *_CLOCK_PARTS)
    stated = _stated(datetime, matched(_DATETIME, text, "a date and time"), fold, label)
    if zone is None:
        return stated
    # A sender that has no notion of fold says which hour it means by the offset alone.
    for each in (fold, not fold):
        if (local := stated.replace(tzinfo=_zone(zone), fold=each)).utcoffset() == stated.utcoffset():
            return local
    raise ValueError(f"{text} is not a time in {zone} by this end's rules; update tzdata on both ends")


def pack_time(value: time) -> tuple[Any, ...]:
    return time.isoformat(value), *zone_parts(value)


def unpack_time(packed: Any, reserve: Reserve) -> time:
    text, zone, fold, label = items(packed, *_CLOCK_PARTS)
    stated = _stated(time, matched(_TIME, text, "a time"), fold, label)
    return stated if zone is None else stated.replace(tzinfo=_zone(zone))


def pack_timedelta(value: timedelta) -> tuple[int, int]:
    if timedelta(value.days, value.seconds, value.microseconds) != value:
        raise ValueProblem(f"cannot send this {type_name(value)} as a timedelta", "send .to_timedelta64()")
    return value.days * 86400 + value.seconds, value.microseconds


def unpack_timedelta(packed: Any, reserve: Reserve) -> timedelta:
    seconds, microseconds = items(packed, int, int)
    if not 0 <= microseconds < 1_000_000:
        raise ValueError("its microseconds are not from 0 to 999999")
    return timedelta(seconds=seconds, microseconds=microseconds)


def zone_parts(value: datetime | time) -> tuple[str | None, bool, str | None]:
    """The zone's key, the fold, and the name of a fixed offset."""
    zone, fold = value.tzinfo, bool(value.fold)
    if zone is None or zone is timezone.utc:
        return None, fold, None
    offset = zone.utcoffset(None)
    # The key is zoneinfo's, or pytz's. UTC by pytz needs no database.
    key = getattr(zone, "key", None) or (getattr(zone, "zone", None) if offset is None else None)
    if key is not None:
        return key, fold, None
    if offset is None:
        raise ValueProblem(
            f"cannot send {type_name(value)} in a zone of type {type_name(zone)}",
            "use a zoneinfo.ZoneInfo with a key, or a datetime.timezone",
        )
    label = zone.tzname(None)
    return None, fold, None if label == timezone(offset).tzname(None) else label


def _stated(cls: type[Clock], match: re.Match[str], fold: bool, label: str | None) -> Clock:
    text, (sign, fraction) = match[0], match.groups()
    if sys.version_info < (3, 11):
        text = re.sub(_FRACTION, lambda digits: digits[0].ljust(7, "0"), text).replace("Z", "+00:00")
    stated = cls.fromisoformat(text)
    if (sign or label is not None) and (offset := stated.utcoffset()) is not None:
        offset = timedelta(seconds=float(sign + fraction)) if sign else offset
        stated = stated.replace(tzinfo=timezone(offset) if label is None else timezone(offset, label))
    return stated.replace(fold=1) if fold else stated


def _zone(key: str) -> tzinfo:
    matched(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", key, "the key of a time zone")
    try:
        return zoneinfo.ZoneInfo(key)
    except (zoneinfo.ZoneInfoNotFoundError, OSError, ValueError):
        raise ValueError(f"this end knows no time zone {quoted(key)}; install or update tzdata") from None
