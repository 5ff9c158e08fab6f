"""What a shard that is starting is busy with. The pool asks for it while it waits."""

from collections import deque

_latest = deque([""], maxlen=1)


def progress(text: str) -> None:
    _latest.append(text)


def latest_progress() -> str:
    return _latest[0]
