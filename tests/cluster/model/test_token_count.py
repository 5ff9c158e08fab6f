"""A prompt that is far too long is refused after little work, and one that fits never is."""

from random import Random
from unittest import mock

import pytest
from models import SMOL, tokenizer
from text_tokenizers import STYLES, byte_level, ours, pretrained, random_text, wrap
from tokenizers import Regex, pre_tokenizers

from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model import token_count
from samplepool.cluster.model.token_count import has_more_tokens
from samplepool.cluster.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(tokenizer(SMOL))


@pytest.mark.parametrize(
    "unit", ["The bees make honey. ", "a", "日本語", "🐝", " ", "-", "\n", "7"]
)
def test_12_megabytes_are_refused_after_a_small_part_is_tokenized(smol, unit):
    text = unit * (12_000_000 // len(unit.encode()))
    with (
        mock.patch.object(smol, "_backend", wraps=smol._backend) as backend,
        pytest.raises(PromptTooLongError, match=r"cannot fit in max_model_len \(65536 tokens\)"),
    ):
        smol.encode(text, 65536)
    windows = [call.args[0][0] for call in backend.encode_batch.call_args_list]
    assert not backend.encode_batch_fast.called
    assert max(map(len, windows)) < 20_000
    assert sum(map(len, windows)) < 400_000


def test_text_that_never_repeats_is_counted_only_as_far_as_the_limit(smol):
    text = Random(0).randbytes(2_000_000).hex()
    backend = mock.Mock(wraps=smol._backend)
    assert has_more_tokens(backend, text, 65536)
    assert backend.encode_batch.call_count < 10


def test_whitespace_counts_unless_an_added_token_takes_it_in():
    spaces = " " * 300_000
    assert len(ours("byte-level").encode(f"a{spaces}<mask>{spaces}b", 3)) == 3
    with pytest.raises(PromptTooLongError):
        ours("byte-level").encode(f"<mask>a{spaces}b", 1000)


def test_text_that_a_normalizer_shrinks_is_taken_at_any_length():
    text = "a" + " " * 100_000 + "\u200b" * 100_000 + "b"
    assert ours("normalizing").encode(text, 4) == pretrained("normalizing").encode("a b")


def test_a_window_does_not_shift_groups_of_digits():
    backend = byte_level()
    groups = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([groups, backend.pre_tokenizer])
    assert not has_more_tokens(wrap(backend).backend_tokenizer, "a" + "123" * 30_000, 30_001)


def test_the_end_of_a_huge_unknown_word_is_not_counted():
    text = "a" * (token_count._WINDOW - token_count._MARGIN + 99) + " " * 20_000
    assert ours("word-piece").encode(text, 1) == [pretrained("word-piece").vocab["<unk>"]]


@pytest.mark.parametrize("style", STYLES)
def test_a_text_that_just_fits_is_never_refused(style, monkeypatch):
    # With small windows, a short text has many cuts.
    monkeypatch.setattr(token_count, "_WINDOW", 512)
    monkeypatch.setattr(token_count, "_MARGIN", 128)
    random = Random(0)
    backend = pretrained(style).backend_tokenizer
    refused_at_half = 0
    for _ in range(25):
        units = [random_text(random, 3), random_text(random, 60), " ", "\u200b", "<mask>", "a"]
        runs = random.choices(units, k=6)
        text = "".join(unit * random.randint(1, 1500 // len(unit) + 1) for unit in runs)
        count = len(backend.encode(text, add_special_tokens=False))
        assert not has_more_tokens(backend, text, count)
        refused_at_half += has_more_tokens(backend, text, count // 2)
    assert refused_at_half > 5
