"""What the scheduler knows of one row: a choice of a request, while it is on this replica."""

from collections.abc import Sequence

from samplepool.cluster.driver.speculation import Drafter
from samplepool.cluster.messages import Admit
from samplepool.workers.messages import StateMark


class Row:
    """Steps are planned ahead, so some counts include what steps in flight have yet to do."""

    def __init__(self, admit: Admit, drafter: Drafter | None) -> None:
        prompt = admit.request.prompt_token_ids
        self.id = admit.row
        self.admit = admit
        self.flow = admit.flow
        self.drafter = drafter
        self.has_grammar = admit.request.params.structured_outputs is not None
        self.prompt_length = len(prompt)
        self.final_length = len(prompt) + admit.max_tokens
        self.given_length = len(prompt) + len(admit.given_token_ids)
        self.tokens = [*prompt, *admit.request.output_token_ids]  # Those that have come back.
        # The first token of the prompt that no step has been asked to score.
        self.score_from = admit.score_from or len(prompt)
        self.experts_from = admit.experts_from  # It moves on as steps return.

        # Tokens whose keys and values are in the KV cache, or will be after the steps in flight.
        self.scheduled = 0
        self.steps_in_flight = 0
        self.tokens_in_flight = 0  # Those steps are sure to sample this many.
        self.drafts_in_flight = 0  # Each draft may bring one more.
        self.is_stalled = False  # Its mask was late. It sits out until every shard has made it.
        self.retried_at: int | None = None  # Its length when it last came back from that.

        self.blocks: list[int] = []
        self.cached_blocks = 0  # How many of them, from the first, the prefix cache knows of.
        self.block_hashes: list[bytes] = []
        self.cache_salt = b""  # The salt that those hashes start from.

        self.window_blocks: list[int] = []  # As `blocks`, for the layers with a sliding window.
        self.window_start = 0  # It has released those before this index.
        self.states: list[StateMark] = []  # The recurrent states that it holds, oldest first.
        self.state_length = 0  # How many tokens have gone into them, counted as `scheduled` is.
        self.output_snapshot = b""  # The hash of the last state that its output left in the cache.

    @property
    def length(self) -> int:
        """Prompt plus output, once the steps in flight have returned."""
        return len(self.tokens) + self.tokens_in_flight

    @property
    def room_for_drafts(self) -> int:
        """A step draws one more token than it has drafts."""
        return self.final_length - self.length - 1

    @property
    def sits_out(self) -> bool:
        """Whether it waits in the batch, for a late mask or to hear whether its last one was."""
        return self.is_stalled or (self.tokens_in_flight > 0 and self.length == self.final_length)

    @property
    def has_slow_masks(self) -> bool:
        """Whether it has yet to draw a token on time since its last late mask."""
        return self.retried_at is not None and len(self.tokens) <= self.retried_at + 1

    @property
    def replays(self) -> bool:
        """Whether some of the output that came with it has yet to run."""
        return len(self.tokens) < self.given_length

    @property
    def is_scoring(self) -> bool:
        """Whether some of its prompt still needs logprobs."""
        return self.score_from < self.prompt_length

    @property
    def skippable(self) -> int:
        """How many leading tokens need no logits and no experts, and so may come from a cache."""
        first_predicted = self.score_from if self.is_scoring else len(self.tokens)
        if self.experts_from is not None:
            return min(first_predicted - 1, self.experts_from)
        return first_predicted - 1

    def note_experts(self, end: int) -> None:
        """A step has reported the experts of the tokens before `end`.

        They count only up to the last token that has come back, since the rest may run again.
        """
        if self.experts_from is not None:
            self.experts_from = max(self.experts_from, min(end, len(self.tokens) - 1))

    def append_until_end(self, drawn: Sequence[int]) -> bool:
        """Take the drawn tokens, up to one that ends the row. Returns whether one did."""
        for token in drawn:
            self.tokens.append(token)
            if token in self.admit.end_token_ids or len(self.tokens) == self.final_length:
                return True
        return False

    def propose_drafts(self) -> list[int]:
        room = self.room_for_drafts
        if self.replays and room > 0:
            first = len(self.tokens) - self.prompt_length
            return list(self.admit.given_token_ids[first : first + room])
        if self.drafter is None or room <= 0:
            return []
        return self.drafter.propose(self.tokens)[:room]
