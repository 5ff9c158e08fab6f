"""Build a Lark grammar a rule at a time."""

import re
from collections.abc import Mapping

from samplepool.sampling.grammar.lark import literal

ANY_TEXT = "/(?s:.*)/"


def text_without(*markers: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT})"


class RuleSet:
    """`marker_ids` has the markers that are written as tokens. Any other text may have any."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}  # By body.

    def source(self) -> str:
        return "\n".join(f"{name}: {body}" for name, body in self._bodies.items())

    def reserve(self) -> str:
        """The name of a rule that may refer to itself. `define` gives it its body."""
        name = f"rule_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body.strip() or '""'
        return name

    def add(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return self._names[body]

    def add_terminal(self, body: str) -> str:
        key = f"terminal {body}"
        if key not in self._names:
            self._names[key] = self.define(f"TEXT_{len(self._bodies)}", body)
        return self._names[key]

    def text(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        ids = self._marker_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def closed_by(self, terminal: str, marker: str) -> str:
        """The lexer never goes back, so a marker that is text joins the terminal before it."""
        if marker in self._marker_ids:
            return f"{terminal} {self.text(marker)}"
        return self.add_terminal(f"{terminal} {literal(marker)}")
