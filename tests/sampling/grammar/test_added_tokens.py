"""Any token whose text fits is allowed, by the tokenizer's own decoding."""

import functools
import json
import random
import re

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from samplepool.sampling.grammar.grammar import Grammars
from samplepool.sampling.structured import StructuredOutputsParams

ADDED = ["<think>", "</think>", "<a b>", "<\uff5cUser\uff5c>", "[TOOL]", "  ", "<b>"]
STYLES = ["byte level", "llama 2", "unigram"]


@functools.cache
def tokenizer_and_grammars(style):
    if style == "byte level":
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa", "<b>"]
        decoder = decoders.ByteLevel()
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<", "ab", "▁a", "<b>"]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    if style == "unigram":
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    else:
        tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<end>", "<special>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    tokenizer.add_special_tokens(["<last>"])
    return tokenizer, Grammars(tokenizer.to_str(), 320, [tokenizer.token_to_id("<end>")])


def allowed(style, structure, output):
    grammar = tokenizer_and_grammars(style)[1].compile(StructuredOutputsParams(**structure))
    return set(
        np.flatnonzero(np.unpackbits(grammar.mask_after(output), bitorder="little")).tolist()
    )


def text_of(tokenizer, token_ids):
    return tokenizer.decode([tokenizer.token_to_id("ab"), *token_ids]).removeprefix("ab")


@pytest.mark.parametrize("style", STYLES)
def test_an_added_token_is_allowed_where_its_text_fits(style):
    tokenizer, _ = tokenizer_and_grammars(style)
    start, word, stop, end = map(tokenizer.token_to_id, ["<think>", "ab", "</think>", "<end>"])
    structure = {"regex": "<think>[a-z]{1,3}</think>"}
    assert start in allowed(style, structure, [])
    assert stop in allowed(style, structure, [start, word])
    assert allowed(style, structure, [start, word, stop]) == {end}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", ["choice", "regex", "json", "grammar"])
def test_exactly_the_tokens_whose_text_fits_are_allowed(style, kind):
    tokenizer, _ = tokenizer_and_grammars(style)
    rng = random.Random(0)
    end = tokenizer.token_to_id("<end>")
    text_by_id = {at: text_of(tokenizer, [at]) for at in range(tokenizer.get_vocab_size())}
    whole = {at for at, text in text_by_id.items() if "\ufffd" not in text} - {end}
    for _ in range(10):
        words = ["".join(rng.choices([*ADDED, "ab", " a", "<special>"], k=3)) for _ in range(3)]
        quoted = [json.dumps(word, ensure_ascii=False) for word in words]
        structure = {
            "choice": words,
            "regex": "|".join(re.sub(r"[][]", r"\\\g<0>", word) for word in words),
            "json": {"enum": words},
            "grammar": f"start: {' | '.join(quoted)}",
        }[kind]
        texts = quoted if kind == "json" else words
        output = []
        while (text := text_of(tokenizer, output)) not in texts:
            fitting = {
                at
                for at in whole
                if text_by_id[at] and any(each.startswith(text + text_by_id[at]) for each in texts)
            }
            assert allowed(style, {kind: structure}, output) & whole == fitting
            # Spelling a token out could lead into a character of several bytes.
            longest = max(fitting, key=lambda at: len(text_by_id[at]))
            is_wide = not text_by_id[longest].isascii()
            output.append(longest if is_wide else rng.choice(sorted(fitting)))
        assert end in allowed(style, {kind: structure}, output)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_lark_grammar_can_still_name_an_added_token(by_id):
    tokenizer, _ = tokenizer_and_grammars("byte level")
    word, stop, last = map(tokenizer.token_to_id, ["ab", "</think>", "!"])
    structure = {"grammar": f'start: /.*/ {f"<[{stop}]>" if by_id else "</think>"} "!"'}
    assert stop in allowed("byte level", structure, [word])
    assert allowed("byte level", structure, [word, stop]) == {last}
