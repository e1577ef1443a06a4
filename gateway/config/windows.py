"""`tuning.windows`: the times of the week at which the tuner may restart engines."""

import re
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator

from gateway.config.fields import Section

MAX_WINDOWS = 64

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def _day(word: str) -> int:
    found = [at for at, day in enumerate(_DAYS) if len(word) > 2 and day.startswith(word)]
    if not found:
        raise ValueError("name the days like [sat, sun] or mon-fri")
    return found[0]


def _days(value: Any) -> Any:
    words = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    days = []
    for span in re.split(r"[,\s]+", re.sub(r"\s*[-–]\s*", "-", words.lower().strip(", "))):
        first, last = (_day(word) for word in (span.split("-", 1) * 2)[:2])
        days += [(first + step) % 7 for step in range((last - first) % 7 + 1)]
    return days


def _clock(value: Any) -> time:
    match = re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(:00)?|24:00", str(value).strip())
    if not match:
        raise ValueError("write the time on a 24-hour clock, like 22:30")
    return time(int(match[1] or 0), int(match[2] or 0))


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name.strip()).key
    except (LookupError, ValueError, OSError):
        raise ValueError("this is not a time zone's name, like Europe/Berlin or UTC") from None


class Window(Section):
    """One that does not end after it starts runs into the next day."""

    days: Annotated[tuple[int, ...], BeforeValidator(_days)] = ()  # it starts on; none: every day
    start: Annotated[time, BeforeValidator(_clock)]
    end: Annotated[time, BeforeValidator(_clock)]
    timezone: Annotated[str, AfterValidator(_zone)]

    def next_opening(self, now: datetime) -> datetime:
        """The start of the first span that has not ended. It is in the past if that is open."""
        zone = ZoneInfo(self.timezone)
        dates = (now.astimezone(zone).date() + timedelta(ahead) for ahead in range(-1, 8))
        spans = (
            (
                datetime.combine(date, self.start, zone),
                datetime.combine(date + timedelta(self.end <= self.start), self.end, zone),
            )
            for date in dates
            if not self.days or date.weekday() in self.days
        )
        return next(start for start, end in spans if end.astimezone(UTC) > now)
