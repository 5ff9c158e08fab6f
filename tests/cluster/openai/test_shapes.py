"""What an answer says of its tokens: their names, their bytes and their number."""

from dataclasses import replace

import pytest
from text_tokenizers import CHAT, STYLES, Scripted, byte_level, ours, pretrained, wrap

from samplepool.cluster.jobs.lines import RequestOrigin, result_line
from samplepool.cluster.model.tokenizer import Tokenizer

LETTER, BYTE = pretrained("llama-2").convert_tokens_to_ids(["A", "<0x41>"])


@pytest.mark.parametrize("drawn", [LETTER, BYTE])
def test_a_letter_and_its_byte_token_both_keep_their_logprob(drawn):
    request = Scripted(ours("llama-2"), "a b", [drawn], top=[LETTER, BYTE], echo=True)
    table = request.choice()["logprobs"]
    expected = {"A": -LETTER / 1000, "bytes:\\x41": -BYTE / 1000}
    assert table["top_logprobs"][-1] == expected
    assert expected.items() < table["top_logprobs"][1].items()
    assert expected[table["tokens"][-1]] == table["token_logprobs"][-1]


def test_a_chat_tells_them_apart_and_gives_the_bytes_of_each():
    request = Scripted(ours("llama-2"), CHAT, [LETTER], top=[LETTER, BYTE])
    [entry] = request.choice()["logprobs"]["content"]
    top = [(item["token"], item["bytes"]) for item in entry["top_logprobs"]]
    assert top == [("A", [65]), ("bytes:\\x41", [65])]


@pytest.mark.parametrize("style", STYLES)
def test_no_two_tokens_have_the_same_name(style):
    token_ids = range(len(pretrained(style)) + 2)  # A model may have more ids than its tokenizer.
    assert len(set(map(ours(style).pieces.name, token_ids))) == len(token_ids)


def test_a_byte_token_with_no_namesake_keeps_its_text():
    assert (
        ours("llama-2").pieces.name(pretrained("llama-2").convert_tokens_to_ids("<0x0A>")) == "\n"
    )


def test_an_added_token_takes_the_name_of_the_one_that_it_replaces():
    backend = byte_level()
    replaced = backend.token_to_id("ĠĠ")
    backend.add_tokens(["  ", f"token_id:{replaced}"])
    added = backend.token_to_id("  ")
    names = map(Tokenizer(wrap(backend)).pieces.name, [added, replaced, added + 1])
    assert list(names) == ["  ", f"token_id:{replaced}", f"token_id:{added + 1}"]


@pytest.mark.parametrize("style", ["byte-level", "legacy"])
def test_tokens_bytes_add_up_to_their_text(style):
    text = "a a\u00ad🐝 \ufffd語"
    output = pretrained(style).encode(text, add_special_tokens=False)
    content = Scripted(ours(style), CHAT, output).choice()["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode().lstrip() == text


def test_a_jobs_line_is_the_same_with_and_without_a_cache_hit():
    result = Scripted(ours("llama-2"), "a b", [LETTER]).result()
    origin = RequestOrigin(number=1, place="line 1", custom_id="1")
    hit = replace(result, num_cached_tokens=2)
    assert result_line(origin, "m", hit, None) == result_line(origin, "m", result, None)


def test_tokens_are_written_as_ids_on_request():
    options = {"top": [BYTE], "as_ids": True}
    choice = Scripted(ours("llama-2"), [LETTER], [LETTER], echo=True, **options).choice()
    assert choice["text"] == "AA"
    assert choice["logprobs"]["tokens"] == [f"token_id:{LETTER}"] * 2
    assert choice["logprobs"]["text_offset"] == [0, 1]
    assert list(choice["logprobs"]["top_logprobs"][1]) == [f"token_id:{x}" for x in (LETTER, BYTE)]

    [entry] = Scripted(ours("llama-2"), CHAT, [LETTER], **options).choice()["logprobs"]["content"]
    assert (entry["token"], entry["bytes"]) == (f"token_id:{LETTER}", [65])
    assert [item["token"] for item in entry["top_logprobs"]] == [f"token_id:{BYTE}"]
