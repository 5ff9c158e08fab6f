"""The body that answers a call whole."""

from collections.abc import Sequence
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.shapes import (
    provenance,
    reasoning_usage,
    response_body,
    served_usage,
)
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.server.calls import CompletionCall


def whole_answer(
    request_id: str,
    model: str,
    call: CompletionCall,
    results: Sequence[RequestOutput],
    tokenizer: Tokenizer | None,
) -> dict[str, Any]:
    """The choices of the first prompt come first, then those of the second, and so on."""
    request = call.request
    provenances = [provenance(result) for result in results]
    differing = _differing_fields(provenances)
    choices = []
    completion_tokens = 0
    for number, result in enumerate(results):
        body = response_body(
            result,
            tokenizer,
            request_id=request_id,
            model=model,
            is_chat=request.is_chat,
            echo=request.echo,
            tokens_as_ids=request.return_tokens_as_token_ids,
        )
        completion_tokens += body["usage"]["completion_tokens"]
        for choice in body["choices"]:
            choice["index"] += number * call.params.n
            if len(results) > 1:
                choice["seed"] = result.seed
            for name in differing:
                choice[name] = provenances[number].get(name)
            if request.return_token_ids:
                holder = body if request.is_chat else choice  # As in vLLM's server.
                holder["prompt_token_ids"] = result.prompt_token_ids
            else:
                del choice["token_ids"]
            choices.append(choice)
    # The last prompt's body gives the fields that they all share.
    if len(results) > 1:
        del body["seed"]
    cached_tokens = sum(result.num_cached_tokens for result in results)
    usage = served_usage(call.prompt_tokens, completion_tokens, cached_tokens)
    usage |= reasoning_usage(output.num_reasoning_tokens for output in results[0].outputs)
    return body | {"choices": choices, "usage": usage}


def _differing_fields(provenances: Sequence[dict[str, str]]) -> list[str]:
    """Prompts may have run on different device kinds, or on either side of an update."""
    names = sorted({name for fields in provenances for name in fields})
    return [name for name in names if len({fields.get(name) for fields in provenances}) > 1]
