"""The ways in which model families mark their reasoning."""

from dataclasses import dataclass
from typing import Literal

Place = Literal["before", "inside", "after"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    opening: str
    closing: str
    markers: tuple[str, ...]  # The parts that a tokenizer may have special tokens for.
    content_opening: str = ""  # What comes before an answer's text.
    markup: str | None = None  # A pattern for what is neither reasoning nor text.

    @property
    def is_tagged(self) -> bool:
        """Whether two tags enclose it, in what is otherwise plain text."""
        return self.markers == (self.opening, self.closing)

    @property
    def closes_on_new_line(self) -> bool:
        """Models learn this tag after a line break. In mid-line it derails them."""
        return self.closing == "</think>"

    def place_after(self, prompt: str, continued_characters: int | None) -> Place:
        """Where a prompt leaves off. Only a message that is continued can hold an open marker."""
        if prompt.rstrip().endswith(self.opening):
            return "inside"
        if continued_characters:
            end = prompt[-continued_characters - len(self.opening) - 4 :]
            is_open = self.closing not in end.rpartition(self.opening)[2] and self.opening in end
            return "inside" if is_open else "after"
        # With channels, the marker that ends the reasoning is also the one that opens a turn.
        is_closed = prompt.rstrip().endswith(self.closing) and not self.content_opening
        return "after" if is_closed else "before"


def tagged(opening: str, closing: str) -> ReasoningFormat:
    return ReasoningFormat(opening=opening, closing=closing, markers=(opening, closing))


THINK = tagged("<think>", "</think>")
MISTRAL_THINK = tagged("[THINK]", "[/THINK]")
GEMMA_CHANNEL = ReasoningFormat(
    opening="<|channel>thought", closing="<channel|>", markers=("<|channel>", "<channel|>")
)
HARMONY_CHANNELS = ReasoningFormat(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant",
    markers=("<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|start|>"),
    content_opening="<|channel|>final<|message|>",
    markup=(
        r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{0,32})?<\|message\|>"
        r"|<\|end\|><\|start\|>assistant"
    ),
)

# By vLLM's names for them.
REASONING_FORMATS = {
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "mistral": MISTRAL_THINK,
    "gemma4": GEMMA_CHANNEL,
    "openai_gptoss": HARMONY_CHANNELS,
}
_SIGNS = {
    "<|channel|>analysis": HARMONY_CHANNELS,
    "<|channel>thought": GEMMA_CHANNEL,
    "[THINK]": MISTRAL_THINK,
    "</think>": THINK,
    "<think>": THINK,
}


def reasoning_in(template: str) -> ReasoningFormat | None:
    """The format in which a chat template writes reasoning, if it is one of ours."""
    return next((form for sign, form in _SIGNS.items() if sign in template), None)
