"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Any

from samplepool.cluster.openai.requests import take_prompt, take_switch
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.server.chats import check_chat
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import unknown_name

MAX_TOKENIZED_BYTES = 2 << 20  # Tokenizing takes about a hundred times a text's size in memory.


def tokenize(admission: Admission, max_model_len: int, body: dict[str, Any]) -> dict[str, Any]:
    """Text may be longer than the model takes, since clients ask in order to find that out."""
    check_chat(body)
    with_pieces = take_switch(body, "return_token_strs")
    prompt = take_prompt(body)
    for name in body:
        raise unknown_name(name, ("add_special_tokens", "return_token_strs"))
    if isinstance(prompt, dict):
        raise InvalidParameterError("prompt", "should be text")
    _, tokens = admission.tokenize(prompt, MAX_TOKENIZED_BYTES)
    assert admission.tokenizer
    pieces = admission.tokenizer.pretrained.convert_ids_to_tokens(tokens) if with_pieces else None
    counts = {"count": len(tokens), "max_model_len": max_model_len}
    return {**counts, "tokens": tokens, "token_strs": pieces}


def detokenize(admission: Admission, body: dict[str, Any]) -> dict[str, Any]:
    tokens = body.pop("tokens", None)
    for name in body:
        raise unknown_name(name, ("tokens",))
    if not isinstance(tokens, list):
        raise InvalidParameterError("tokens", "should be a list of integers")
    return {"prompt": admission.detokenize(tokens)}
