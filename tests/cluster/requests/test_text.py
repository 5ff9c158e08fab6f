"""A choice's text is the tokenizer's own. transformers' `decode` is the oracle."""

from random import Random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SMOL, tokenizer
from text_tokenizers import CHAT, STYLES, Scripted, ours, pretrained, random_tokens

from samplepool import SamplingParams
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.requests.text import MAX_RUN, Detokenizer, prompt_end

BYTE_STYLES = ["byte-level", "legacy"]


def encode(style, text):
    return pretrained(style).encode(text, add_special_tokens=False)


def parts(our_tokenizer, prompt, output):
    after = prompt_end(our_tokenizer.pieces, prompt, SamplingParams())
    detokenizer = Detokenizer(our_tokenizer.pieces, True, after)
    return [*map(detokenizer.add, output), detokenizer.flush()]


def byte_tokens(raw):
    return pretrained("llama-2").convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in raw])


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(tokenizer(SMOL))


@pytest.mark.parametrize("style", STYLES)
def test_a_chats_answer_is_the_decode_of_its_tokens(style):
    random = Random(0)
    for _ in range(100):
        output = random_tokens(style, random, 6)
        skip = random.random() < 0.5
        chat = Scripted(ours(style), CHAT, output, ignore_eos=True, skip_special_tokens=skip)
        expected = pretrained(style).decode(output, skip_special_tokens=skip)
        assert chat.choice()["message"]["content"] == expected


@pytest.mark.parametrize("style", STYLES)
def test_a_completion_continues_a_prompt_that_ends_anywhere(style):
    random = Random(1)
    compared = 0
    for _ in range(300):
        tokens = random_tokens(style, random, 6)
        cut = random.randint(1, len(tokens))
        skip = random.random() < 0.5
        options = {"ignore_eos": True, "skip_special_tokens": skip}
        [output] = Scripted(ours(style), tokens[:cut], tokens[cut:], **options).result().outputs
        whole = pretrained(style).decode(tokens, skip_special_tokens=skip)
        before = pretrained(style).decode(tokens[:cut], skip_special_tokens=skip)
        assert whole.endswith(output.text) or "\ufffd" in whole
        # Otherwise the output changes how the prompt reads, which other tests cover.
        if whole.startswith(before) and "\ufffd" not in before[-1:]:
            assert output.text == whole.removeprefix(before)
            compared += 1
    assert compared > 150


TEXT = st.lists(st.sampled_from([*"ab \né日🐝", "👩‍🔬", " a", "</s>"]), max_size=12).map("".join)


@pytest.mark.parametrize("style", BYTE_STYLES)
@settings(max_examples=400)
@given(prompt=TEXT, output=TEXT)
def test_the_pieces_join_to_the_tokenizers_own_text_in_whole_characters(style, prompt, output):
    decode = pretrained(style).backend_tokenizer.decode
    prompt_ids = encode(style, f"a{prompt}")
    for output_ids in (encode(style, output), encode(style, f"b{output}")[2:]):
        expected = decode(prompt_ids + output_ids)[len(decode(prompt_ids)) :]
        if "\ufffd" not in expected:
            assert "".join(parts(ours(style), prompt_ids, output_ids)) == expected


@settings(max_examples=400)
@given(st.lists(st.integers(0, 300), max_size=30))
def test_stray_bytes_become_the_same_replacement_characters(smol, ids):
    assert "".join(parts(smol, [500], ids)) == tokenizer(SMOL).backend_tokenizer.decode(ids)


def test_an_emoji_comes_out_whole_and_a_cut_one_is_replaced(smol):
    ids = tokenizer(SMOL).encode("🐝")
    assert len(ids) > 1
    assert parts(smol, [500], ids) == [""] * (len(ids) - 1) + ["🐝", ""]
    assert "".join(parts(smol, [500], ids[:-1])) == "\ufffd"


@pytest.mark.parametrize("style", BYTE_STYLES)
def test_a_prompt_may_end_inside_a_character(style):
    text = "a 漢字🐝漢字\ufffd🐝漢字 b"
    ids = encode(style, text)
    for cut in range(2, len(ids)):
        raw = b"".join(ours(style).pieces[token].raw for token in ids[:cut])
        whole = raw.decode(errors="ignore").lstrip()
        assert "".join(parts(ours(style), ids[:cut], ids[cut:])) == text[len(whole) :]


@pytest.mark.parametrize("style", BYTE_STYLES)
def test_a_prompts_own_replacement_character_is_not_repeated(style):
    output = [pretrained(style).convert_tokens_to_ids("b")]
    for prompt in (encode(style, "a\ufffd"), encode(style, "a🐝")[:-1]):
        assert "".join(parts(ours(style), prompt, output)) == "b"


def test_a_word_keeps_its_space_after_any_number_of_special_tokens():
    prompt = encode("llama-2", "a" + "<|im_start|>" * 100)
    assert "".join(parts(ours("llama-2"), prompt, encode("llama-2", "Hi"))) == " Hi"


def test_an_answer_keeps_a_leading_space_that_its_grammar_asks_for():
    grammar = {"structured_outputs": {"choice": [" Hi"]}}
    output = encode("llama-2", "Hi")
    assert Scripted(ours("llama-2"), CHAT, output, **grammar).result().outputs[0].text == " Hi"
    assert Scripted(ours("llama-2"), CHAT, output).result().outputs[0].text == "Hi"


def test_a_stream_waits_only_so_long_for_a_run_of_byte_tokens_to_end():
    given_out = parts(ours("llama-2"), encode("llama-2", "a"), byte_tokens(b"\n" * 1000))
    assert "".join(given_out) == "\n" * 1000
    assert max(map(len, given_out)) == MAX_RUN


@pytest.mark.parametrize("style", BYTE_STYLES)
@pytest.mark.parametrize("text", ["<|im_start|>", "🐝"], ids=["left out", "bad bytes"])
def test_a_long_run_costs_the_same_for_each_token(style, text):
    output = encode(style, text)[-1:] * 5000
    pieces = Tokenizer(pretrained(style)).pieces
    detokenizer = Detokenizer(pieces, True, prompt_end(pieces, [10], SamplingParams()))
    given_out = []
    with mock.patch.object(pieces, "_backend", wraps=pieces._backend) as backend:
        for token in output:
            given_out.append(detokenizer.add(token))
            assert len(detokenizer.buffer) < 4
    assert backend.decode.call_count < 10
    assert "".join(given_out) == pretrained(style).decode(output, skip_special_tokens=True)
