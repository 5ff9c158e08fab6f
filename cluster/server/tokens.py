"""/tokenize and /detokenize, in vLLM's shapes, and OpenAI's count of a response's input."""

from dataclasses import replace
from typing import Any

from samplepool.cluster.answers.tools import AnswerOptions
from samplepool.cluster.client import PoolClient
from samplepool.cluster.model.prompts import Chat, encode_prompt, require_tokenizer
from samplepool.cluster.openai.requests import (
    read_request,
    refuse_remaining,
    take_prompt,
    take_switch,
)
from samplepool.cluster.openai.responses.request import as_chat
from samplepool.cluster.requests.admission import kept_tokens
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.vocabulary import checked_ids

MAX_TOKENIZED_BYTES = 2 << 20  # Tokenizing takes about a hundred times a text's size in memory.


def tokenize(pool: PoolClient, body: dict[str, Any]) -> dict[str, Any]:
    """Text may be longer than the model takes, since clients ask in order to find that out."""
    body.pop("lora", None)  # An adapter has its base model's tokenizer.
    with_token_strs = take_switch(body, "return_token_strs")
    prompt = take_prompt(body)
    if isinstance(prompt, Chat) and "tools" in body:
        prompt = replace(prompt, options=AnswerOptions(tools=body.pop("tools")))
    refuse_remaining(body, known=("add_special_tokens", "return_token_strs"))
    if isinstance(prompt, dict):
        raise InvalidParameterError("prompt", "should be text")
    _, tokens = encode_prompt(prompt, pool.tokenizer, pool.info.vocab_size, MAX_TOKENIZED_BYTES)
    assert pool.tokenizer
    token_strs = None
    if with_token_strs:
        token_strs = pool.tokenizer.pretrained.convert_ids_to_tokens(tokens)
    return {
        "count": len(tokens),
        "max_model_len": pool.info.max_model_len,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def count_input_tokens(pool: PoolClient, body: dict[str, Any]) -> dict[str, Any]:
    """The `usage.input_tokens` of this request for a response, even if that is too many to run."""
    chat, options = as_chat(body)
    try:
        request = read_request(chat, defaults={})
        params = request.params(pool)
        prompt = request.prompt_for(pool)
        _, tokens = encode_prompt(prompt, pool.tokenizer, pool.info.vocab_size, MAX_TOKENIZED_BYTES)
    except InvalidParameterError as error:
        raise options.as_written(error) from None
    count = kept_tokens(len(tokens), params, pool.info.max_model_len)
    return {"object": "response.input_tokens", "input_tokens": count}


def detokenize(pool: PoolClient, body: dict[str, Any]) -> dict[str, Any]:
    body.pop("lora", None)
    tokens = body.pop("tokens", None)
    refuse_remaining(body, known=("tokens",))
    if not isinstance(tokens, list):
        raise InvalidParameterError("tokens", "should be a list of integers")
    token_ids = checked_ids("tokens", tokens, pool.info.vocab_size)
    tokenizer = require_tokenizer(pool.tokenizer, "tokens")
    return {"prompt": tokenizer.decode(token_ids, skip_special_tokens=False)}
