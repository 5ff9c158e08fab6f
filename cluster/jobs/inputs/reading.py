"""Which rules an input is read by, and what the user should be told of it."""

import re
from collections import Counter

# A job keeps the version that it began with, since its saved lines are tied to entries' numbers.
# Version 1 takes each line of JSON alone, and nearly every row or line for a request. Version 3
# takes more of a table's columns for fields.
LATEST_VERSION = 3

_DOUBTFUL_WORDS = {
    r"(?s).*\\[nrt].*": "has a backslash and a letter, not a line break or a tab",
    r"""(?s)\s*[\[(]\s*['"\u2018\u201c].*[\])]\s*""": "is one string, not a list",
    r"(?s)[\u2018\u201c\u201e].+[\u2019\u201c\u201d]": "has curly quotes as part of its text",
}
_MISSING_VALUES = ("None", "NULL", "NA", "N/A", "#N/A", "NaN", "nan", "\\N")


class Reading:
    """Goes along with one pass over an input."""

    def __init__(self, version: int = LATEST_VERSION) -> None:
        self.version = version
        self.version_needed = 1  # The oldest that gives the same entries.
        self.notes: set[str] = set()
        self._first_cases: dict[str, str] = {}  # By problem, so that memory stays flat.
        self._counts = Counter[str]()

    def use_version(self, version: int) -> bool:
        """Whether a rule of this version applies. Ask just before it would change an entry."""
        if version > self.version:
            return False
        self.version_needed = max(self.version_needed, version)
        return True

    def warn(self, number: int, text: str, problem: str, unit: str = "Line") -> None:
        """`problem` holds nothing from the input, and its cases become one warning."""
        self._first_cases.setdefault(problem, f"{unit} {number} of the input, {excerpt(text)},")
        self._counts[problem] += 1

    def skip(self, line_number: int, text: str, kind: str) -> bool:
        """Whether to leave out a line that is no request. The user is told either way."""
        is_skipped = self.use_version(2)
        outcome = "is skipped" if is_skipped else "is kept, as it was when this job began"
        self.warn(line_number, text, f"is {kind}, and {outcome}")
        return is_skipped

    def doubt(self, line_number: int, text: str, kind: str) -> None:
        """For a line that may be no request. Running it costs less than losing it."""
        self.warn(line_number, text, f"looks like {kind}, but is read as a request")

    def warnings(self) -> list[str]:
        found = []
        for problem, case in self._first_cases.items():
            count = self._counts[problem]
            found.append(f"{case} {problem}" + (f" ({count} in all)" if count > 1 else ""))
        return found


def excerpt(text: str, length: int = 40) -> str:
    """A user's text, short and on one line."""
    text = text.rstrip("\n")
    return repr(text if len(text) <= length else f"{text[:length]}...")


def doubt_about_word(word: str, is_alone: bool = True) -> str | None:
    """How a stop string or a bad word may differ from what was meant. It would never match."""
    if is_alone and word in _MISSING_VALUES:
        return "is that text, not a missing value"
    matches = (doubt for pattern, doubt in _DOUBTFUL_WORDS.items() if re.fullmatch(pattern, word))
    return next(matches, None)
