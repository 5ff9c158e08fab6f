"""samplepool generate"""

import json
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.commands.common import ConfigFile, Model, open_pool, stderr
from samplepool.flags import split_options, with_option_flags


@with_option_flags
def generate(
    model: Model,
    prompts: Annotated[list[str], typer.Argument(help="The texts to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send each as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a prompt.")] = False,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Print completions."""
    options, sampling = split_options(config, flags, seed_of="request")
    with open_pool(model, options) as pool:
        params = pool.sampling_params(**sampling)
        started = time.perf_counter()
        if chat:
            results = pool.chat([[{"role": "user", "content": text}] for text in prompts], params)
        else:
            results = pool.generate(prompts, params)
        seconds = time.perf_counter() - started
        for result in results:
            print(_as_json(result) if as_json else _as_text(result, echo=not chat), flush=True)
        for result in results:
            if result.error:
                raise PoolError(result.error.message)
        stderr.print(_figures(results, seconds))
        if not as_json and _has_more_than_text(results[0]):
            stderr.print("Add --json to see the logprobs, masks, experts or observations.")


def _as_text(result: RequestOutput, echo: bool) -> str:
    return "\n".join(f"{result.prompt if echo else ''}{output.text}" for output in result.outputs)


def _has_more_than_text(result: RequestOutput) -> bool:
    output = result.outputs[0]
    details = (result.prompt_logprobs, output.logprobs, output.sampling_mask, output.observations)
    return any(detail is not None for detail in (*details, output.routed_experts))


def _as_json(result: RequestOutput) -> str:
    from samplepool.cluster.openai.shapes import as_json_data

    return json.dumps(as_json_data(result))


def _figures(results: Sequence[RequestOutput], seconds: float) -> str:
    tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    ttft = sum(result.metrics.time_to_first_token or 0 for result in results) / len(results)
    seeds = ", ".join(dict.fromkeys(str(result.seed) for result in results))
    return (
        f"{tokens} tokens, {tokens / seconds:.1f} tokens/s, TTFT {ttft * 1000:.0f} ms, seed {seeds}"
    )
