"""The recurrent states of a hybrid model's rows, and their snapshots in the prefix cache.

A row updates one state in place. To keep that state as it is at some position, the row gets a mark
there, and goes on in a new one. The old state is then a snapshot if the mark is at a block's edge,
or the place to go back to if the mark is before drafts. A row needs only one state to go on, so a
lack of states preempts nobody.
"""

from collections.abc import Sequence

from samplepool.cluster.driver.block_pool import BlockPool
from samplepool.cluster.driver.rows import Row
from samplepool.workers.messages import StateMark


class RecurrentStates:
    """Keeps `Row.states`. `KVCacheManager` asks whether there is room before it takes."""

    def __init__(self, num_states: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._prefix_caching = prefix_caching

    def can_start(self, row: Row, hit: Sequence[bytes], branch: int) -> bool:
        positions = self._first_marks(row, len(hit), branch)
        return self.pool.has_room(len(positions), self.pool.longest_prefix(hit[-1:]))

    def start(self, row: Row, hit: Sequence[bytes], branch: int) -> None:
        """`hit` has the hashes of the blocks that it skips. `branch` blocks' keys are cached."""
        snapshot = self.pool.longest_prefix(hit[-1:])
        positions = self._first_marks(row, len(hit), branch)
        states = self.pool.take(len(positions), snapshot)
        row.states = list(map(StateMark, [0] * len(snapshot) + positions, states))
        row.state_length = positions[0]

    def extend(self, row: Row, tokens: int) -> list[StateMark]:
        """The row will run up to this many tokens. If states abound, it leaves a snapshot."""
        edge = self._last_edge(tokens)
        is_ahead = edge >= row.state_length and edge > row.states[-1].position
        row.state_length = max(row.state_length, tokens)
        if self._prefix_caching and is_ahead and self.pool.available > self.pool.in_use:
            return self._mark(row, edge)
        return []

    def extend_for_drafts(self, row: Row, drafts: int) -> list[StateMark]:
        """Drafts run in a new state, since some may be refused."""
        row.state_length = row.length + drafts
        return self._mark(row, row.length)

    def rewind(self, row: Row, length: int) -> None:
        """Go back to the state of its first `length` tokens. No step may have overwritten that."""
        while row.states[-1].position >= length:
            self.pool.release([row.states.pop().state])
        row.state_length = length

    def advance(self, row: Row, computed: int, hashes: Sequence[bytes]) -> None:
        """Cache and release the states that the row's first `computed` tokens have left behind."""
        while len(row.states) > 1 and (length := row.states[1].position) <= computed:
            state = row.states[0].state
            is_snapshot = bool(hashes) and length % self._block_size == 0
            if is_snapshot:
                self.pool.cache(state, hashes[length // self._block_size - 1])
            if length == computed:  # The next token has yet to read it.
                return
            self.pool.release([state])
            del row.states[0]
            if is_snapshot and length > row.prompt_length:
                # Of an output's snapshots, only the latest is likely to be of use.
                self.pool.evict(row.output_snapshot)
                row.output_snapshot = hashes[length // self._block_size - 1]

    def held(self, row: Row) -> list[int]:
        return [mark.state for mark in row.states]

    def free(self, row: Row) -> None:
        self.pool.release(self.held(row))
        row.states = []
        row.output_snapshot = b""

    def _mark(self, row: Row, position: int) -> list[StateMark]:
        [state] = self.pool.take(1)
        row.states.append(StateMark(position, state))
        return row.states[-1:]

    def _last_edge(self, tokens: int) -> int:
        """Where the block of the last of so many tokens begins."""
        return (tokens - 1) // self._block_size * self._block_size

    def _first_marks(self, row: Row, hit: int, branch: int) -> list[int]:
        """Where it starts, and the two places at which other rows are likely to.

        One is where it parts from an earlier row, as after a system prompt. The other is the end
        of its prompt, for the request's other choices.
        """
        start = hit * self._block_size
        if not self._prefix_caching:
            return [start]
        wanted = {branch * self._block_size, self._last_edge(row.prompt_length)}
        return [start, *sorted(position for position in wanted if position > start)]
