"""What a GRPOTrainer asks of sampling, as SamplingParams, and what of it a pool cannot do."""

from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

# TRL's generation_kwargs have transformers' names or vLLM's. Ours are vLLM's.
_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "bad_words_ids": "bad_words_token_ids",
}
_CHANGE_NO_TOKEN = (
    "bos_token_id",
    "cache_implementation",
    "disable_compile",
    "pad_token_id",
    "use_cache",
)
_RESERVED = {
    "n": "set num_generations",
    "num_return_sequences": "set num_generations",
    "seed": "set the trainer's seed, from which each completion gets its own",
    "lora": "the trainer's own adapter is used",
    "logprobs": "TRL takes only those of the drawn tokens",
}


def refuse_unsupported(trainer: Any, prompts: list[Any]) -> None:
    if trainer.tools:
        problem = "are not supported: TRL samples the turns after a tool's call without the pool"
        raise InvalidParameterError("tools", problem)
    if trainer.use_vllm:
        raise InvalidParameterError("use_vllm", "should be False, since the pool does the sampling")
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    if deepspeed and deepspeed.zero_stage == 3:
        raise _sharded_by("DeepSpeed ZeRO-3")
    if trainer.is_fsdp_enabled:
        raise _sharded_by("FSDP")
    if any(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters()):
        raise _sharded_by("DTensor")

    messages = (message for prompt in prompts if not isinstance(prompt, str) for message in prompt)
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else ():
            if part.get("type") != "text":
                problem = f"should be text only, and one has a part of type {part.get('type')!r}"
                raise InvalidParameterError("prompts", problem)


def sampling_params_of(trainer: Any) -> SamplingParams:
    """They have no seed yet. As in TRL, `generation_kwargs` win over the config's own fields."""
    fields = {
        "temperature": trainer.temperature,
        "top_p": trainer.top_p,
        "top_k": trainer.top_k,
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty,
        "max_tokens": trainer.max_completion_length,
        "eos_token_id": trainer.eos_token_ids,
        # TRL's own logprobs are over the whole vocabulary, after the temperature.
        "logprobs_mode": "temperature_logprobs",
        "logprobs": 0,
        **_renamed(trainer.args.generation_kwargs or {}),
    }
    end_token_ids = _as_list(fields.pop("eos_token_id"))
    if fields.pop("ignore_eos", False):
        end_token_ids = []
    # The trainer's end tokens take the place of those in the pool's files.
    fields["ignore_eos"] = True
    fields["stop_token_ids"] = end_token_ids + _as_list(fields.get("stop_token_ids"))
    if suppressed := _as_list(fields.pop("suppress_tokens", None)):
        banned = _as_list(fields.get("bad_words_token_ids"))
        fields["bad_words_token_ids"] = banned + [[token] for token in suppressed]
    if fields.pop("do_sample", True) is False:
        fields["temperature"] = 0
    given = {name: value for name, value in fields.items() if value is not None}
    given.setdefault("max_tokens", None)  # No limit, where our default is 16.
    return SamplingParams(**given)


def _renamed(generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in generation_kwargs.items():
        ours = _OUR_NAMES.get(name, name)
        if name in _RESERVED:
            problem = f"should not have {name!r}; {_RESERVED[name]}"
            raise InvalidParameterError("generation_kwargs", problem)
        if ours in (*SamplingParams.model_fields, "eos_token_id", "suppress_tokens", "do_sample"):
            fields[ours] = value
        elif name not in _CHANGE_NO_TOKEN and value is not None:
            raise InvalidParameterError("generation_kwargs", f"a pool does not apply {name!r}")
    return fields


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _sharded_by(method: str) -> InvalidParameterError:
    problem = f"its parameters are sharded by {method}, and rollout_func does not gather them"
    return InvalidParameterError("trainer", f"{problem}; keep a whole model in each process")
