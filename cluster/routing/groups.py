"""A pool's replicas come in groups that are alike. Most pools have one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.routing.step_times import Pace
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.replicas.supervisor import MakeReplica


@dataclass(eq=False)
class Group:
    name: str
    config: PoolConfig
    make: "MakeReplica"
    kind: str = ""  # The first replica settles it, and every later one has to agree.
    pace: Pace = field(default_factory=Pace)

    @property
    def window(self) -> int:
        """The most choices with one driver. The rest wait in the pool, free to go elsewhere."""
        return self.config.max_num_seqs + self.config.max_num_seqs // 4 + 2

    def delay(self, rows: Sequence[int], in_line: int) -> tuple[float, int]:
        """The time a token for one more choice, given each replica's rows; then a tie-breaker.

        A full group counts the wait for room, since that can beat starting at once on a slow one.
        """
        least, most = min(rows), self.config.max_num_seqs
        ahead = least + 1 + (in_line / len(rows) if least >= self.window else 0)
        return self.pace.seconds(min(least + 1, most)) * max(ahead / most, 1), least


@contextmanager
def blaming(name: str, groups: int) -> Iterator[None]:
    """Where there are several groups, an error has to say whose it is."""
    whose = f" (in the group {name!r})"
    try:
        yield
    except (InvalidParameterError, PoolError) as error:
        if groups == 1:
            raise
        if isinstance(error, PoolError):
            raise type(error)(f"{error}{whose}") from error
        raise InvalidParameterError(error.field, error.problem + whose) from None


class Offers:
    """The fingerprint of each device kind in a pool, and the words that a request may call it."""

    def __init__(self, groups: Sequence[Group], fingerprint: Callable[[str], str]) -> None:
        self.all = {group.kind: fingerprint(group.kind) for group in groups}
        self._by_word: dict[str, dict[str, str]] = {}
        for group in groups:
            for word in (group.config.device, group.config.backend, group.kind):
                self._by_word.setdefault(word, {})[group.kind] = self.all[group.kind]

    def matching(self, word: str | None) -> Mapping[str, str]:
        """A result's fingerprint counts too. It may go on with the version of a grammar library."""
        for kind, fingerprint in self.all.items():
            if word and f"{word}-".startswith(f"{fingerprint}-"):
                return {kind: fingerprint}
        if word is not None and word not in self._by_word:
            problem = f"no replica is {word!r}; choose {' or '.join(self._by_word)}"
            raise InvalidParameterError("device_kind", problem)
        return self.all if word is None else self._by_word[word]
