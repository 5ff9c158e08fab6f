"""Stop strings end a choice where transformers' `StopStringCriteria` does."""

from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SMOL, tokenizer
from text_tokenizers import CHAT, Scripted, ours, pretrained, random_tokens
from transformers import StopStringCriteria

from samplepool import SamplingParams
from samplepool.cluster.model.pieces import TokenPiece
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.requests import stops as stops_module
from samplepool.cluster.requests.stops import StoppingDetokenizer, StopStrings
from samplepool.cluster.requests.text import PromptEnd

STYLES = ["byte-level", "llama-2"]


def run(style, output, stop, prompt="a", **fields):
    if isinstance(output, str):
        output = pretrained(style).encode(output, add_special_tokens=False)
    return Scripted(ours(style), prompt, output, stop=stop, ignore_eos=True, **fields).choice()


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "text", "length"),
    [("<|im_start|>", "\n", 2), ("\n<|im_start|>user", "", 3), ("start|>", "\n<|im_", 2)],
)
def test_a_stop_may_be_or_contain_a_special_token(stop, text, length, skip):
    output = tokenizer(SMOL).encode("\n<|im_start|>user\nHello")
    request = Scripted(Tokenizer(tokenizer(SMOL)), "a", output, stop=stop, skip_special_tokens=skip)
    choice = request.choice()
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["token_ids"] == output[:length]
    assert choice["text"] == (text.removesuffix("<|im_") if skip else text)


@pytest.mark.parametrize("style", STYLES)
def test_a_choice_stops_at_the_token_where_transformers_does(style):
    random = Random(0)
    stops = ["<|im_start|>", "</s> ", "b<s>", "s><", "\n", "é", " Hi", "🐝", "<think>A", "12"]
    criteria = {stop: StopStringCriteria(pretrained(style), stop) for stop in stops}
    stopped = 0
    for _ in range(80):
        output = random_tokens(style, random, 10)
        listed = random.sample(stops, 4)
        ends = range(1, len(output) + 1)
        prefixes = ((end, torch.tensor([output[:end]])) for end in ends)
        hits = (end for end, ids in prefixes if any(criteria[x](ids, None) for x in listed))
        expected = next(hits, None)
        skip = random.random() < 0.5
        options = {"skip_special_tokens": skip, "include_stop_str_in_output": random.random() < 0.3}
        choice = run(style, output, listed, random.choice(["a", CHAT]), **options)
        assert choice["token_ids"] == output[:expected]
        assert choice["finish_reason"] == ("stop" if expected else "length")
        stopped += bool(expected)
    assert 15 < stopped < 70


@pytest.mark.parametrize("style", STYLES)
def test_any_part_of_a_text_stops_it_there(style):
    """That includes replacement characters, and what only leaving out a token has joined."""
    random = Random(1)
    compared = 0
    for _ in range(250):
        output = random_tokens(style, random, 8)
        text = pretrained(style).decode(output, skip_special_tokens=True)
        start = random.randrange(len(text) + 1)
        stop = text[start : start + random.randint(2, 4)]
        include = random.random() < 0.5
        if not stop:
            continue
        choice = run(style, output, stop, CHAT, include_stop_str_in_output=include)
        assert choice["stop_reason"] == stop
        content = choice["message"]["content"]
        raw = b"".join(ours(style).pieces[token].raw for token in output)
        # The tokens' bytes can have it sooner, in a part that the text does not show.
        if raw.count(stop.encode()) <= text.count(stop):
            expected = text[: text.index(stop) + include * len(stop)]
            is_cut_from_bad_run = "\ufffd" in text and style == "llama-2" and "\ufffd" not in stop
            assert content == expected or (is_cut_from_bad_run and stop not in content[:-1])
            compared += 1
    assert compared > 150


@pytest.mark.parametrize("style", STYLES)
def test_a_stop_may_end_a_character_that_the_prompt_began(style):
    ids = pretrained(style).encode("a🐝b")
    choice = run(style, ids[-2:], "🐝", prompt=ids[:-2])
    assert (choice["text"], choice["token_ids"]) == ("", ids[-2:-1])


def test_a_stop_within_min_tokens_stays_in_text_that_was_held_back():
    output = pretrained("llama-2").convert_tokens_to_ids(["<0x0A>", "b", "<0x0A>", "c"])
    choice = run("llama-2", output, ["\n", "\ufffd"], min_tokens=1)
    assert (choice["text"], choice["token_ids"]) == ("\nb", output[:3])


class Chunks(dict):
    """Pieces whose ids are their own texts."""

    has_byte_fallback = needs_context = False

    def __missing__(self, text):
        return TokenPiece(
            text=text, raw=text.encode(), is_special=False, is_byte=False, is_plain=True
        )


def stopping(stops, include=False):
    params = SamplingParams(stop=stops, include_stop_str_in_output=include)
    return StoppingDetokenizer(Chunks(), params, StopStrings(stops), PromptEnd(last_token=0))


@settings(max_examples=1000)
@given(
    chunks=st.lists(st.text("abé", max_size=4), max_size=8),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
    least=st.integers(0, 3),
)
def test_the_first_stop_to_complete_wins_and_only_a_possible_start_is_held(
    chunks, stops, include, least
):
    matcher, given_out, text = stopping(stops, include), "", ""
    protected = len("".join(chunks[:least]))  # A stop that ends within min_tokens does not count.
    for count, chunk in enumerate(chunks, 1):
        given_out, text = given_out + matcher.add(chunk, count > least), text + chunk
        places = range(protected + 1, len(text) + 1)
        ends = [(end, s) for end in places for s in stops if text[:end].endswith(s)]
        if ends:
            end, stop = ends[0]
            assert matcher.matched == stop
            assert given_out == text[: end if include else end - len(stop)]
            return
        starts = [at for at in range(len(text)) if any(s[:-1].startswith(text[at:]) for s in stops)]
        assert given_out == (text[: starts[0]] if starts and not include else text)
    assert matcher.matched is None
    assert given_out + matcher.flush(may_stop=True) == text


def test_many_long_stops_cost_a_few_searches_for_each_byte():
    stops = ["a" * 1023 + "b", *(f"a{number}".ljust(1024, "c") for number in range(63))]
    matcher = stopping(stops)
    with mock.patch.object(stops_module, "bisect_right", wraps=stops_module.bisect_right) as search:
        text = "".join(matcher.add("a", may_stop=True) for _ in range(3000))
    assert text == "a" * (3000 - 1023)
    assert search.call_count <= 2 * 3000
