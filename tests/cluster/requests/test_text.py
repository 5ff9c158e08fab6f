import functools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SMOL, tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers

from samplepool.cluster.model.tokenizer import Tokenizer as OurTokenizer
from samplepool.cluster.model.tokenizer import _text_alone
from samplepool.cluster.openai.offsets import text_offsets
from samplepool.cluster.requests.text import Detokenizer, StopMatcher


@functools.cache
def backend(kind):
    if kind == "byte-level":
        return tokenizer(SMOL).backend_tokenizer
    # Llama 2's scheme: a marker for spaces that is dropped at the start, and bytes as a fallback.
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    built = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    built.add_special_tokens(["<|im_end|>"])
    return built


def pieces(kind, prompt, output):
    alone = functools.partial(_text_alone, backend(kind))
    detokenizer = Detokenizer(backend(kind).decode, prompt, alone)
    return [*map(detokenizer.add, output), detokenizer.flush()]


TEXT = st.lists(st.sampled_from([*"ab \né日🐝", "👩‍🔬", " a", "<|im_end|>"]), max_size=12).map(
    "".join
)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@settings(max_examples=400)
@given(prompt=TEXT, output=TEXT)
def test_the_pieces_join_to_the_tokenizers_own_text_in_whole_characters(kind, prompt, output):
    encode, decode = backend(kind).encode, backend(kind).decode
    prompt_ids = encode(f"a{prompt}").ids
    for output_ids in (encode(output).ids, encode(f"b{output}").ids[2:]):
        expected = decode(prompt_ids + output_ids)[len(decode(prompt_ids)) :]
        if "\ufffd" not in expected:
            assert "".join(pieces(kind, prompt_ids, output_ids)) == expected


@settings(max_examples=400)
@given(st.lists(st.integers(0, 300), max_size=30))
def test_stray_bytes_become_the_same_replacement_characters(ids):
    assert "".join(pieces("byte-level", [500], ids)) == backend("byte-level").decode(ids)


def test_an_emoji_comes_out_whole_and_a_cut_one_is_replaced():
    ids = backend("byte-level").encode("🐝").ids
    assert len(ids) > 1
    assert pieces("byte-level", [500], ids) == [""] * (len(ids) - 1) + ["🐝", ""]
    assert "".join(pieces("byte-level", [500], ids[:-1])) == "\ufffd"


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_prompt_may_end_inside_a_character(kind):
    text = "a 漢字🐝漢字🐝漢字 b"
    ids = backend(kind).encode(text).ids
    for cut in range(2, len(ids)):
        starts = [backend(kind).decode(ids[:end]) for end in range(cut + 1)]
        whole = max((start for start in starts if text.startswith(start)), key=len)
        whole = max(whole, starts[-1].rstrip("\ufffd"), key=len)
        assert "".join(pieces(kind, ids[:cut], ids[cut:])) == text[len(whole) :]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_prompts_own_replacement_character_is_not_repeated(kind):
    prompt, output = backend(kind).encode("a\ufffd").ids, [backend(kind).token_to_id("b")]
    assert "".join(pieces(kind, prompt, output)) == "b"


def test_a_long_run_of_bad_bytes_is_decoded_in_bounded_windows():
    windows = []
    detokenizer = Detokenizer(lambda ids: windows.append(len(ids)) or "\ufffd" * len(ids), [])
    text = "".join(detokenizer.add(1) for _ in range(5000)) + detokenizer.flush()
    assert len(text) == 5000
    assert max(windows) <= 128


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_tokens_bytes_add_up_to_their_text(kind):
    ours = OurTokenizer(SimpleNamespace(backend_tokenizer=backend(kind), eos_token_id=None))
    token_ids = backend(kind).encode("a a\u00ad🐝 \ufffd語").ids
    assert b"".join(map(ours.token_bytes, token_ids)).decode().lstrip() == "a a\u00ad🐝 \ufffd語"


@settings(max_examples=1000)
@given(
    chunks=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
    least=st.integers(0, 3),
)
def test_the_first_stop_to_complete_wins_and_only_a_possible_start_is_held(
    chunks, stops, include, least
):
    matcher, given_out, text = StopMatcher(stops, include), "", ""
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
    assert given_out + matcher.flush() == text


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_offsets_skip_a_start_token_and_a_space_that_the_text_lacks(kind):
    ours = OurTokenizer(SimpleNamespace(backend_tokenizer=backend(kind), eos_token_id=None))
    token_ids = [backend(kind).token_to_id("<|im_end|>"), *backend(kind).encode("a é a").ids]
    offsets = list(text_offsets("a é a", token_ids, ours))
    assert (offsets[:3], offsets[-1]) == ([0, 0, 1], 3)
