"""What a chat template's `strftime_now` returns: text that depends on a date and nothing else."""

import calendar
import re
from datetime import date

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = (
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
)
# The directives that stand for several others, as the C locale has them.
_COMPOSITES = {"c": "%a %b %e %H:%M:%S %Y", "x": "%m/%d/%y", "X": "%H:%M:%S", "r": "%I:%M:%S %p"}
_DIRECTIVE = re.compile(r"%(?P<flags>[-_0^#]*)(?P<width>\d{0,3})[EO]?(?P<letter>[A-Za-z%])")


def today() -> str:
    """In this machine's time zone, as in transformers."""
    return date.today().isoformat()


def format_date(day: date, pattern: str) -> str:
    """`strftime` at the day's midnight, in English, whatever the locale and the time zone are."""
    fixed = {
        "A": _DAYS[day.weekday()],
        "a": _DAYS[day.weekday()][:3],
        "B": _MONTHS[day.month - 1],
        "b": _MONTHS[day.month - 1][:3],
        "h": _MONTHS[day.month - 1][:3],
        "p": "AM",
        "P": "am",
        "s": str(calendar.timegm(day.timetuple())),
    }

    def expand(directive: re.Match[str]) -> str:
        flags, width, letter = directive.groups()
        if letter in _COMPOSITES:
            text = format_date(day, _COMPOSITES[letter])
        elif letter in fixed:
            text = fixed[letter]
        else:
            return day.strftime(f"%{flags}{width}{letter}")
        return (text.upper() if "^" in flags else text).rjust(int(width or 0))

    return _DIRECTIVE.sub(expand, pattern)
