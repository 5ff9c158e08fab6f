"""Processors that make the tiny model write what a test needs. All else in the pool is real."""

import re

from tokenizers import decoders, pre_tokenizers

_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())  # The tiny model's tokens, from id 1 on.
_TO_PIECES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_END = 0

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = "The tool will know."


def say(logits, rows):
    """Writes the argument `text`, and ends."""
    for values, row in zip(logits, rows, strict=True):
        _force(values, row, row.args["text"])


def forecaster(logits, rows):
    """Reasons and calls the tool if its prompt offers that, and then repeats the tool's result."""
    for values, row in zip(logits, rows, strict=True):
        pieces = [_ALPHABET[token - 1] for token in row.prompt_token_ids if token != _END]
        prompt = decoders.ByteLevel().decode(pieces)
        asked = re.search(r"weather in (\w+)\?", prompt)
        if result := re.search(r"It is \d+ degrees[^.]*\.", prompt):
            text = f"<think>Now I know.</think>\n\n{result[0]}"
        elif asked and "get_weather" in prompt:
            text = f"<think>{THOUGHT}</think>\n\n{CALL % asked[1]}"
        else:
            text = "I do not know."
        _force(values, row, text)


def _force(values, row, text):
    pieces = "".join(piece for piece, _ in _TO_PIECES.pre_tokenize_str(text))
    position = len(row.output_token_ids)
    values[_ALPHABET.index(pieces[position]) + 1 if position < len(pieces) else _END] += 1000
