"""What a request asks of the sampler."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import Integer, Options, Real

MAX_CHOICES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024

# Controls that no sampler applies, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "logit_bias": ({},),
    "allowed_token_ids": (),
    "bad_words": ([], ()),
    "bad_words_token_ids": ([], ()),
    "min_tokens": (0,),
    "logprobs": (),
    "prompt_logprobs": (),
    "logprobs_mode": ("raw_logprobs",),
    "return_sampling_mask": (False,),
    "structured_outputs": (),
    "logits_processors": ([], (), {}),
    "convention": ("transformers",),
}

# Fields of vllm.SamplingParams that steer vLLM's own plumbing and never the output.
_VLLM_PLUMBING = {"output_kind", "output_text_buffer_length", "skip_clone"}
_VLLM_PLUMBING |= {"skip_reading_prefix_cache"}


class SamplingParams(Options):
    """How to sample one request. Names and defaults are vLLM's; see docs/sampling.md."""

    temperature: Real = Field(1.0, ge=0, description="Divides the logits; 0 is greedy.")
    top_k: Integer = Field(0, ge=-1, description="Keep the k best tokens; 0 keeps all.")
    top_p: Real = Field(1.0, gt=0, le=1, description="Keep the best tokens up to this mass.")
    min_p: Real = Field(
        0.0, ge=0, le=1, description="Drop tokens below this share of the best one's probability."
    )
    repetition_penalty: Real = Field(
        1.0, gt=0, description="Scales down tokens seen in the prompt or the output."
    )
    presence_penalty: Real = Field(
        0.0, ge=-2, le=2, description="Subtracted from tokens seen in the output."
    )
    frequency_penalty: Real = Field(
        0.0, ge=-2, le=2, description="Subtracted for each time a token was output."
    )
    seed: Integer | None = Field(None, description="The same seed gives the same tokens.")
    n: Integer = Field(1, ge=1, le=MAX_CHOICES, description="Completions for each prompt.")
    max_tokens: Integer | None = Field(16, ge=0, description="The most tokens to generate.")
    stop: tuple[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)], ...] = Field(
        (), max_length=MAX_STOPS, description="A string that ends the output."
    )
    stop_token_ids: tuple[Annotated[Integer, Field(ge=0)], ...] = Field(
        (), max_length=MAX_STOP_TOKEN_IDS, description="A token id that ends the output."
    )
    ignore_eos: bool = Field(False, description="Go on past the model's end tokens.")
    include_stop_str_in_output: bool = Field(False, description="Keep the stop in the text.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, harmless in UNSUPPORTED.items():
            value = values.get(name)
            if value is not None and value not in harmless:
                raise InvalidParameterError(name, "not supported yet")
        return {name: value for name, value in values.items() if name not in UNSUPPORTED}

    @field_validator("seed")
    @classmethod
    def _check_seed(cls, seed: int | None) -> int | None:
        if seed is not None and not -(2**63) <= seed < 2**64:
            raise ValueError("should fit in 64 bits")
        return None if seed == -1 else seed

    @field_validator("max_tokens")
    @classmethod
    def _refuse_scoring(cls, max_tokens: int | None) -> int | None:
        if max_tokens == 0:
            raise InvalidParameterError("max_tokens", "0 (scoring a prompt) is not supported yet")
        return max_tokens

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_sequence(cls, value: object) -> object:
        if value is None:
            return ()
        return (value,) if isinstance(value, str) else value

    @classmethod
    def coerce(cls, params: object) -> Self:
        """Accept this class or `vllm.SamplingParams`, refusing what the latter asks beyond ours."""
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
                and name not in _VLLM_PLUMBING
                and getattr(params, name) != getattr(defaults, name)
            }
        )
