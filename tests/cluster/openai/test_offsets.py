"""Echoes and offsets are the tokenizer's own, whole, streamed and in a job."""

from random import Random

import pytest
from text_tokenizers import (
    END,
    STYLES,
    Scripted,
    llama_2,
    ours,
    pretrained,
    random_text,
    random_tokens,
    wrap,
)
from tokenizers import processors

from samplepool.cluster.model.prompts import Text
from samplepool.cluster.model.tokenizer import Tokenizer

BYTE_STYLES = ["byte-level", "llama-2"]


def echoed(style, prompt, output=(), **fields):
    choice = Scripted(ours(style), prompt, list(output), echo=True, **fields).choice()
    return choice["text"], choice["logprobs"]["text_offset"]


def byte_tokens(style, raw):
    pieces = ours(style).pieces
    by_bytes = {pieces[token].raw: token for token in range(4, 260)}
    return [by_bytes[bytes([byte])] for byte in raw]


def test_a_start_token_in_the_text_is_told_from_the_one_that_is_added():
    assert echoed("llama-2", "<s> Hi") == ("<s> Hi", [0, 0, 3])
    assert echoed("llama-2", Text("<s> Hi", add_special_tokens=False)) == ("<s> Hi", [0, 3])


def test_an_empty_prompt_echoes_as_nothing():
    assert echoed("llama-2", "") == ("", [0])


def test_an_end_token_that_is_added_lies_at_the_end_of_the_text():
    backend = llama_2()
    backend.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", END)]
    )
    tokenizer = Tokenizer(wrap(backend))
    assert tokenizer.offsets("Hi a", tokenizer.encode("Hi a", 99)) == [0, 2, 4]


@pytest.mark.parametrize("style", STYLES)
def test_an_echoed_text_has_the_offsets_of_its_encoding(style):
    random = Random(0)
    # A token starts at its leading space, also where the tokenizer would trim that from its span.
    oracle = pretrained("byte-level" if style == "trimming" else style)
    for _ in range(60):
        prompt = "a" + random_text(random, 8).replace(" <mask> ", "<mask>" * (style != "trimming"))
        add = random.random() < 0.5
        spans = oracle(prompt, add_special_tokens=add, return_offsets_mapping=True).offset_mapping
        assert echoed(style, Text(prompt, add)) == (prompt, [start for start, _ in spans])


@pytest.mark.parametrize("style", BYTE_STYLES)
def test_a_text_has_the_offsets_of_its_encoding_wherever_its_prompt_ends(style):
    random = Random(1)
    for _ in range(25):
        text = "a" + random_text(random, 5).replace(" <mask> ", "") + "🐝"
        encoded = pretrained(style)(text, add_special_tokens=False, return_offsets_mapping=True)
        ids = encoded.input_ids
        expected = (text, [start for start, _ in encoded.offset_mapping])
        options = {"ignore_eos": True, "skip_special_tokens": False}
        for cut in range(1, len(ids) + 1):
            assert echoed(style, ids[:cut], ids[cut:], **options) == expected


@pytest.mark.parametrize("style", STYLES)
def test_any_tokens_start_where_the_text_before_them_ends(style):
    random = Random(2)
    decode = pretrained(style).decode
    compared = 0
    for _ in range(120):
        ids = random_tokens(style, random, 6)
        cut = random.randint(1, len(ids))
        options = {"ignore_eos": True, "skip_special_tokens": False}
        text, offsets = echoed(style, ids[:cut], ids[cut:], **options)
        assert offsets == sorted(offsets)
        # With byte fallback, bad bytes in the output would spoil good ones in the prompt.
        if text != decode(ids):
            assert all(ours(style).pieces[token].is_byte for token in ids[cut - 1 : cut + 1])
            assert "\ufffd" in text
            continue
        compared += 1
        for index, offset in enumerate(offsets):
            before = decode(ids[:index])
            if ours(style).pieces[ids[index]].is_plain:
                assert offset == len(before)
    assert compared > 90


@pytest.mark.parametrize("style", BYTE_STYLES)
def test_a_token_that_is_left_out_takes_no_room(style):
    output = pretrained(style).convert_tokens_to_ids(["b", "<s>", "c", "<s>", "<s>", "A", "</s>"])
    assert echoed(style, output[:1], output) == ("bbcA", [0, 1, 2, 2, 3, 3, 3, 4])


@pytest.mark.parametrize("style", BYTE_STYLES)
def test_tokens_past_a_stop_lie_at_the_end_of_the_text(style):
    output = pretrained(style).convert_tokens_to_ids(["b", "c", "<s>", "d", "e"])
    assert echoed(style, output[:1], output, stop="c<s>d") == ("bb", [0, 1, 2, 2, 2])


def test_a_stop_id_that_is_a_bad_byte_spoils_nothing():
    *output, bad = byte_tokens("llama-2", "éé".encode() + b"\xff")
    prompt = [pretrained("llama-2").convert_tokens_to_ids("b")]
    found = echoed("llama-2", prompt, [*output, bad], stop_token_ids=[bad])
    assert found == ("béé", [0, 1, 1, 2, 2, 3])


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("aé😀b".encode(), [0, 1, 1, 2, 2, 2, 2, 3]),
        (b"a\x80Tb", [0, 1, 2, 3]),
        (b"\xff\xffT\xf0\x9f", [0, 1, 2, 3, 3]),
        (b"\xf0\x9fTbc", [0, 0, 1, 2, 3]),
    ],
)
def test_offsets_do_not_drift_after_bytes_that_are_no_character(raw, expected):
    ids = byte_tokens("byte-level", raw)
    for cut in (2, len(ids)):
        assert echoed("byte-level", ids[:cut], ids[cut:]) == (
            raw.decode(errors="replace"),
            expected,
        )


def test_a_long_run_that_is_cut_short_echoes_as_the_tokenizer_reads_it():
    ids = byte_tokens("llama-2", ("日" * 50).encode()[:-1])
    assert echoed("llama-2", ids) == (pretrained("llama-2").decode(ids), list(range(149)))


def test_a_model_without_a_tokenizer_has_no_text_and_names_tokens_by_id():
    choice = Scripted(None, [5, 6], [7], echo=True).choice()
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("", [0, 0, 0])
    assert choice["logprobs"]["tokens"] == ["token_id:5", "token_id:6", "token_id:7"]
