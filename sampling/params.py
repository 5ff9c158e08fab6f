"""What a request asks of the sampler."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answer_format import AnswerFormat
from samplepool.sampling.results import MAX_NAMED_TOKENS
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.validation import (
    FAIL_FAST,
    NAMED,
    FrozenDict,
    Integer,
    Options,
    Real,
    at_most,
    check_text,
    plain_json,
)

MAX_CHOICES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LISTED_TOKENS = 2**18
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 128  # In characters, or in ids.
MAX_LOGPROBS = 256
MAX_NGRAM_SIZE = 256
MAX_PATTERN_SIZE = 4096
MAX_PATTERN_COUNT = 2**31
MAX_PLUGINS = 16
MAX_ARGUMENT_CHARACTERS = 2**16

TokenId = Annotated[Integer, Field(ge=0)]
Bias = Annotated[Real, Field(ge=-100, le=100)]
Word = Annotated[
    str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH), AfterValidator(check_text)
]
Ids = Annotated[tuple[TokenId, ...], FAIL_FAST]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
WordIds = Annotated[Ids, Field(min_length=1), at_most(MAX_BAD_WORD_LENGTH)]

# Fields of vllm.SamplingParams that never change the tokens, and so can be ignored.
_VLLM_IGNORED = {
    "detokenize",
    "output_kind",
    "output_text_buffer_length",
    "skip_clone",
    "skip_reading_prefix_cache",
}


class PluginCall(Options):
    """A logits processor or an observer, by the name that it was registered under."""

    name: str = Field(min_length=1, max_length=100)
    args: dict[str, Any] = Field(default_factory=FrozenDict)

    @field_validator("args")
    @classmethod
    def _only_data(cls, args: dict[str, Any]) -> Any:
        return plain_json(args, MAX_ARGUMENT_CHARACTERS)


def _as_call(value: object) -> object:
    if callable(value):
        raise ValueError("should name a function that is registered with the pool")
    return {"name": value} if isinstance(value, str) else value


PluginCalls = Annotated[
    tuple[Annotated[PluginCall, NAMED, BeforeValidator(_as_call)], ...], at_most(MAX_PLUGINS)
]


class RepetitionDetectionParams(Options):
    """Ends an output whose last tokens are one pattern, `min_count` times in a row.

    A pattern has `min_pattern_size` to `max_pattern_size` tokens. A maximum of 0 turns this off.
    """

    max_pattern_size: Integer = Field(default=0, ge=0, le=MAX_PATTERN_SIZE)
    min_pattern_size: Integer = Field(default=0, ge=0, le=MAX_PATTERN_SIZE)
    min_count: Integer = Field(default=0, ge=0, le=MAX_PATTERN_COUNT)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            problem = f"is more than max_pattern_size ({self.max_pattern_size})"
            raise InvalidParameterError("min_pattern_size", problem)
        if self.max_pattern_size and self.min_count < 2:
            raise InvalidParameterError("min_count", "should be at least 2")
        return self


class SamplingParams(Options):
    """How to sample one request. Names and defaults are vLLM's; see docs/sampling.md.

    It takes the fields below as keywords. It is frozen: `model_copy(update=...)` gives a changed
    copy. Token ids are checked against a vocabulary only when the request joins a pool or a batch.

    Raises:
        InvalidParameterError: For an unknown name, or a value of the wrong type or out of range.
    """

    temperature: Real = Field(default=1.0, ge=0, description="Divides the logits; 0 is greedy.")
    top_k: Integer = Field(default=0, ge=-1, description="Keep the k best tokens; 0 keeps all.")
    top_p: Real = Field(
        default=1.0, gt=0, le=1, description="Keep the best tokens up to this mass."
    )
    min_p: Real = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Drop tokens below this share of the best one's probability.",
    )
    top_n_sigma: Real = Field(
        default=0.0,
        ge=0,
        description="Keep logits within this many standard deviations of the best; 0 keeps all.",
    )
    typical_p: Real = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Keep the tokens whose surprise is nearest the entropy, up to this mass.",
    )
    epsilon_cutoff: Real = Field(
        default=0.0, ge=0, lt=1, description="Drop tokens below this probability."
    )
    eta_cutoff: Real = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="As epsilon_cutoff, but lower when the entropy is high.",
    )
    no_repeat_ngram_size: Integer = Field(
        default=0,
        ge=0,
        le=MAX_NGRAM_SIZE,
        description="Ban a token that would repeat a run of this many tokens; 0 bans none.",
    )
    repetition_penalty: Real = Field(
        default=1.0, gt=0, description="Scales down tokens seen in the prompt or the output."
    )
    presence_penalty: Real = Field(
        default=0.0, ge=-2, le=2, description="Subtracted from tokens seen in the output."
    )
    frequency_penalty: Real = Field(
        default=0.0, ge=-2, le=2, description="Subtracted for each time a token was output."
    )
    seed: Integer | None = Field(default=None, description="The same seed gives the same tokens.")
    n: Integer = Field(default=1, ge=1, le=MAX_CHOICES, description="Completions for each prompt.")
    max_tokens: Integer | None = Field(
        default=16, ge=0, description="The most tokens to generate; 0 only scores the prompt."
    )
    min_tokens: Integer = Field(
        default=0, ge=0, description="No stop or end token before this many."
    )
    stop: Annotated[tuple[Stop, ...], FAIL_FAST] = Field(
        default=(), max_length=MAX_STOPS, description="A string that ends the output."
    )
    stop_token_ids: Ids = Field(
        default=(), max_length=MAX_STOP_TOKEN_IDS, description="A token id that ends the output."
    )
    repetition_detection: Annotated[RepetitionDetectionParams, NAMED] | None = Field(
        default=None, description="Ends a loop: max_pattern_size, min_pattern_size and min_count."
    )
    truncate_prompt_tokens: Integer | None = Field(
        default=None, ge=-1, description="Keep this many tokens of the prompt; -1 keeps what fits."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, description="Which end of the prompt is cut: left, the default, or right."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's end tokens.")
    include_stop_str_in_output: bool = Field(
        default=False, description="Keep the stop in the text."
    )
    skip_special_tokens: bool = Field(
        default=True, description="Leave special tokens out of the text."
    )
    logit_bias: Annotated[dict[TokenId, Bias], FAIL_FAST, at_most(MAX_LISTED_TOKENS)] | None = (
        Field(default=None, description="Added to the logits of these token ids.")
    )
    allowed_token_ids: Annotated[Ids, Field(min_length=1), at_most(MAX_LISTED_TOKENS)] | None = (
        Field(default=None, description="The only token ids that may be drawn.")
    )
    bad_words: Annotated[tuple[Word, ...], at_most(MAX_BAD_WORDS)] = Field(
        default=(), description="A word that is banned, bare and after a space."
    )
    bad_words_token_ids: Annotated[tuple[WordIds, ...], at_most(MAX_BAD_WORDS)] = Field(
        default=(), description="Sequences of token ids that are banned."
    )
    logprobs: Integer | None = Field(
        default=None,
        ge=0,
        le=MAX_LOGPROBS,
        description="Give logprobs, with this many alternatives.",
    )
    logprob_token_ids: Annotated[Ids, at_most(MAX_NAMED_TOKENS)] = Field(
        default=(), description="A token id to give logprobs for, in place of the likeliest."
    )
    prompt_logprobs: Integer | None = Field(
        default=None, ge=0, le=MAX_LOGPROBS, description="The same for the prompt's tokens."
    )
    logprobs_mode: Literal["raw_logprobs", "temperature_logprobs", "processed_logprobs"] = Field(
        default="raw_logprobs",
        description="raw_logprobs, temperature_logprobs or processed_logprobs.",
    )
    return_sampling_mask: bool = Field(
        default=False, description="Give the ids that each draw chose from."
    )
    return_routed_experts: bool = Field(
        default=False, description="Give the experts that each token went to."
    )
    routed_experts_prompt_start: Integer = Field(
        default=0, ge=0, description="Leave out the experts of this many tokens of the prompt."
    )
    structured_outputs: Annotated[StructuredOutputsParams, NAMED] | None = Field(
        default=None, description="One of json, json_object, regex, choice and grammar."
    )
    thinking_token_budget: Integer | None = Field(
        default=None, ge=-1, description="The most tokens of reasoning; it is then made to end."
    )
    answer_format: Annotated[AnswerFormat, NAMED] | None = Field(
        default=None, description="How the output divides. A chat fills it in, for its replays."
    )
    logits_processors: PluginCalls = Field(
        default=(), description="A registered processor: its name, or a name and args."
    )
    observers: PluginCalls = Field(
        default=(), description="A registered observer: its name, or a name and args."
    )
    convention: Literal["transformers", "vllm", "sglang"] = Field(
        default="transformers",
        description="Whose distribution to draw from: transformers, vllm or sglang.",
    )
    device_kind: Annotated[str, AfterValidator(check_text)] | None = Field(
        default=None,
        max_length=200,
        description="Run only on this device, back end or exact device kind.",
    )
    lora: Annotated[str, AfterValidator(check_text)] | None = Field(
        default=None, min_length=1, max_length=200, description="The name of a loaded adapter."
    )
    priority: Integer = Field(
        default=0, ge=-(2**63), lt=2**63, description="Requests with a lower one are served first."
    )
    cache_salt: Annotated[str, AfterValidator(check_text)] | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="Share cached prefixes only with requests that have the same text here.",
    )

    @field_validator("seed")
    @classmethod
    def _check_seed(cls, seed: int | None) -> int | None:
        if seed is not None and not -(2**63) <= seed < 2**64:
            raise ValueError("should fit in 64 bits")
        return None if seed == -1 else seed  # In vLLM, -1 means no seed.

    @field_validator(
        "stop",
        "stop_token_ids",
        "bad_words",
        "bad_words_token_ids",
        "logprob_token_ids",
        "logits_processors",
        "observers",
        mode="before",
    )
    @classmethod
    def _as_sequence(cls, value: object) -> object:
        if value is None or (isinstance(value, dict) and not value):
            return ()
        return (value,) if isinstance(value, str | dict) else value

    @field_validator(
        "top_n_sigma",
        "typical_p",
        "epsilon_cutoff",
        "eta_cutoff",
        "no_repeat_ngram_size",
        "min_tokens",
        "logprobs_mode",
        "return_sampling_mask",
        "return_routed_experts",
        "routed_experts_prompt_start",
        "convention",
        mode="before",
    )
    @classmethod
    def _none_is_the_default(cls, value: object, info: ValidationInfo) -> object:
        return cls.model_fields[str(info.field_name)].default if value is None else value

    @field_validator("structured_outputs", "repetition_detection", mode="before")
    @classmethod
    def _from_vllm(cls, value: object) -> object:
        if not type(value).__module__.startswith("vllm"):
            return value
        return {
            name: setting
            for name, setting in vars(value).items()
            if name[0] != "_" and setting not in (None, False)
        }

    @field_validator("thinking_token_budget")
    @classmethod
    def _no_budget_is_none(cls, budget: int | None) -> int | None:
        return None if budget == -1 else budget  # As in vLLM.

    @field_validator("repetition_detection")
    @classmethod
    def _no_pattern_is_none(
        cls, detection: RepetitionDetectionParams | None
    ) -> RepetitionDetectionParams | None:
        if detection is None or not detection.max_pattern_size:
            return None
        return RepetitionDetectionParams._plain(detection)

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _check_truncation(cls, kept: int | None) -> int | None:
        if kept == 0:
            raise ValueError("should be at least 1, or -1")
        return kept

    @field_validator("logprob_token_ids")
    @classmethod
    def _each_once(cls, token_ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(token_ids))

    @field_validator("logit_bias")
    @classmethod
    def _no_bias_is_none(cls, bias: dict[int, float] | None) -> dict[int, float] | None:
        return FrozenDict(bias) if bias else None

    @field_validator("logits_processors", "observers")
    @classmethod
    def _check_names(cls, calls: tuple[PluginCall, ...]) -> tuple[PluginCall, ...]:
        if len({call.name for call in calls}) < len(calls):
            raise ValueError("should use no name twice")
        return calls

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            problem = f"{self.min_tokens} is more than max_tokens ({self.max_tokens})"
            raise InvalidParameterError("min_tokens", problem)
        return self

    @property
    def num_logprobs(self) -> int | None:
        """How many other tokens come with each token's logprob. None means no logprobs."""
        return len(self.logprob_token_ids) or self.logprobs

    @classmethod
    def coerce(cls, params: object) -> Self:
        """Accept this class, or convert a `vllm.SamplingParams`.

        Raises:
            InvalidParameterError: For any other type, or if vLLM's sets a field that this lacks.
        """
        if isinstance(params, cls):
            return params
        kind: Any = type(params)
        if not (kind.__module__.startswith("vllm") and hasattr(kind, "__struct_fields__")):
            raise InvalidParameterError("params", f"should be SamplingParams, got {kind.__name__}")
        defaults = kind()
        return cls(
            **{
                name: getattr(params, name)
                for name in kind.__struct_fields__
                if not name.startswith("_")
                and name not in _VLLM_IGNORED
                and getattr(params, name) != getattr(defaults, name)
            }
        )
