"""The body that answers a call whole."""

from collections.abc import Sequence
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.shapes import response_body, usage
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.server.calls import Call


def whole_answer(
    name: str, model: str, call: Call, results: Sequence[RequestOutput], tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """The choices of the first prompt come first, then those of the second, and so on."""
    request, choices, written = call.request, [], 0
    is_mixed = len({result.system_fingerprint for result in results}) > 1
    for number, result in enumerate(results):
        body = response_body(name, model, result, tokenizer, request.is_chat, request.echo)
        written += body["usage"]["completion_tokens"]
        for choice in body["choices"]:
            choice["index"] += number * call.params.n
            if len(results) > 1:
                choice["seed"] = result.seed
            if is_mixed:
                choice["system_fingerprint"] = result.system_fingerprint
            if request.return_token_ids:  # As in vLLM's server.
                (body if request.is_chat else choice)["prompt_token_ids"] = result.prompt_token_ids
            else:
                del choice["token_ids"]
            choices.append(choice)
    if len(results) > 1:
        del body["seed"]
    return body | {"choices": choices, "usage": usage(call.prompt_tokens, written)}
