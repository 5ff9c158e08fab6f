"""Allow-lists, bad words, min_tokens and grammars, with real tokenizers."""

import json

import jsonschema
import numpy as np
import pytest
import transformers
from models import SMOL, tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers

from samplepool import InvalidParameterError
from samplepool.sampling import (
    SamplingBatch,
    SamplingParams,
    SamplingRequest,
    create_sampler,
)
from samplepool.sampling.grammar import grammar

VOCAB = 49_152
END = 2


def batch_with(fields, output=(), prompt=(), words=None, vocab=VOCAB):
    request = SamplingRequest(SamplingParams(**fields), prompt, output)
    return SamplingBatch.from_requests([request], vocab, tokenizer=words or tokenizer(SMOL))


def allowed(sampler, *arguments, **options):
    batch = batch_with(*arguments, **options)
    return set(
        sampler.probabilities(np.zeros((1, batch.vocab_size)), batch)[0].nonzero()[0].tolist()
    )


def banned(sampler, *arguments, **options):
    return set(range(options.get("vocab", VOCAB))) - allowed(sampler, *arguments, **options)


def spelled(token_ids):
    return {tokenizer(SMOL).decode(token) for token in token_ids}


def test_a_bad_word_is_banned_bare_and_after_a_space(sampler):
    bare, spaced = (tokenizer(SMOL).encode(text) for text in ("elephant", " elephant"))
    assert len(bare) > len(spaced) == 1  # vLLM bans only the bare form of such a word.
    fields = {"bad_words": ["elephant"]}
    assert banned(sampler, fields) == {spaced[0]}
    assert banned(sampler, fields, output=[9, *bare[:-1]]) == {spaced[0], bare[-1]}
    assert banned(sampler, fields, prompt=bare[:-1]) == {spaced[0]}


def spacing_tokenizer():
    """Like Llama 2's, it starts every text with a space. It has no ids 4 and 5."""
    pieces = {"</s>": 0, "▁": 1, "\n": 2, "x": 3, "▁x": 6}
    backend = Tokenizer(models.BPE(pieces, [("▁", "x")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_a_tokenizer_that_adds_a_space_and_has_holes(sampler):
    options = {"words": spacing_tokenizer(), "vocab": 9}
    assert banned(sampler, {}, **options) == {4, 5, 7, 8}
    assert allowed(sampler, {"bad_words": ["x"]}, **options) == {0, 1, 2}
    assert allowed(sampler, {"allowed_token_ids": [3, 4, 8]}, **options) == {3}


def test_min_tokens_holds_back_end_and_stop_ids(sampler):
    fields = {"min_tokens": 2, "stop_token_ids": [9]}
    assert banned(sampler, fields, output=[5], prompt=[5, 5]) == {END, 9}
    assert banned(sampler, fields, output=[5, 5]) == set()


def test_min_tokens_gives_way_only_to_a_grammar_that_has_nothing_else(sampler):
    fields = {"min_tokens": 9}
    yes = tokenizer(SMOL).encode("yes")
    assert allowed(sampler, fields | {"structured_outputs": {"regex": "yes"}}, yes) == {END}
    optional = fields | {"structured_outputs": {"regex": "yes!?"}}
    assert spelled(allowed(sampler, optional, yes)) == {"!"}
    assert allowed(sampler, optional | {"bad_words": ["!"]}, yes) == {END}
    assert allowed(sampler, fields | {"allowed_token_ids": [END]}) == set()


def test_the_row_that_takes_an_allow_lists_slot_is_unconstrained(sampler):
    logits = np.zeros((1, VOCAB))
    batch = batch_with({"allowed_token_ids": [5], "logit_bias": {5: 9}})
    assert sampler.sample(logits, batch).token_ids == [5]
    batch.filter([])
    batch.merge(batch_with({}))
    assert list(batch.slots) == [0]
    np.testing.assert_allclose(sampler.probabilities(logits, batch), 1 / VOCAB, rtol=1e-6)


@pytest.mark.parametrize("choices", [["hello", "help me"], ['"\\/', "a\nb\x7f", "é😀"], ["", "|x"]])
def test_a_grammar_allows_exactly_the_tokens_that_can_start_it(sampler, choices):
    alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = ["".join(piece for piece, _ in alphabet.pre_tokenize_str(text)) for text in choices]
    pieces = tokenizer(SMOL).get_vocab().items()
    expected = {id_ for piece, id_ in pieces if any(text.startswith(piece) for text in texts)}
    expected |= {END} if "" in choices else set()
    assert allowed(sampler, {"structured_outputs": {"choice": choices}}) == expected


def accepts(structure, value):
    output = tokenizer(SMOL).encode(json.dumps(value))
    batch = batch_with({"structured_outputs": structure}, output)
    return bool(create_sampler("cpu").probabilities(np.zeros((1, VOCAB)), batch)[0, END])


def test_dates_and_times_are_those_of_the_calendar():
    def listed(kind):
        return {"json": {"type": "array", "items": {"type": "string", "format": kind}}}

    years = (0, 4, 400, 1900, 2000, 2023, 2024)
    days = ("02-28", "02-29", "04-30", "04-31", "12-31")
    for text in (f"{year:04}-{day}" for year in years for day in days):
        real = jsonschema.FormatChecker().conforms(text, "date")
        assert accepts(listed("date"), [text]) == real
        assert accepts(listed("date-time"), [f"{text}T10:20:59Z"]) == real
    assert [accepts(listed("time"), [f"10:20:{second}Z"]) for second in (59, 60)] == [True, False]


def test_additional_properties_can_be_disabled_without_touching_data():
    inner = {"properties": {"properties": {"const": {"properties": 1}}}}
    schema = {"json": {"properties": {"a": inner}}}
    value = {"properties": {"properties": 1}}
    closed = schema | {"disable_additional_properties": True}
    assert accepts(schema, {"a": value | {"more": 1}})
    assert not accepts(closed, {"a": value | {"more": 1}})
    assert accepts(closed, {"a": value})


def test_wide_bounds_and_schemas_in_odd_places_are_enforced():
    int64 = {"json": {"type": "integer", "maximum": 2**63 - 1}}
    assert [accepts(int64, value) for value in (2**52, 2**63)] == [True, False]
    date = {"json": {"$ref": "#/parts/day", "parts": {"day": {"type": "string", "format": "date"}}}}
    assert [accepts(date, f"{year}-02-29") for year in (2024, 2023)] == [True, False]
    assert accepts({"grammar": '?start: "1" | "2"'}, 2)


def test_padding_left_on_a_tokenizer_does_not_change_bad_words(sampler):
    padding = transformers.AutoTokenizer.from_pretrained(SMOL)
    padding(["a", "a b c"], padding=True, truncation=True, max_length=2)
    fields = {"bad_words": ["Paris", "supercalifragilistic"]}
    assert banned(sampler, fields, words=padding) == banned(sampler, fields) != set()


def test_a_row_that_exhausts_the_shared_lexer_harms_neither_itself_nor_others():
    fields = {"structured_outputs": {"regex": r"(\w+\s?){1,200}"}}
    sampler = create_sampler("cpu")
    text = tokenizer(SMOL).encode("hello there my friend " * 12)
    logits = np.zeros((1, VOCAB))
    early = batch_with(fields, text[:2])
    wordy = batch_with(fields)
    before = sampler.probabilities(logits, early)
    for token in text:
        assert not sampler.sample(
            logits.repeat(3, 0), wordy.snapshot(drafts=[text[:2]])
        ).errors.get(0)
        wordy.append([token])
    shared = wordy.history(0).grammar.grammar.shared()
    assert not shared.consume_token(text[0]), "the lexer was not exhausted, so this shows nothing"
    for batch in (early, batch_with(fields, text[:2])):
        np.testing.assert_array_equal(sampler.probabilities(logits, batch), before)
    expected = create_sampler("reference").probabilities(logits, wordy)
    np.testing.assert_array_equal(sampler.probabilities(logits, wordy) > 0, expected > 0)


def test_a_row_whose_masks_keep_delaying_the_step_fails_alone(monkeypatch):
    monkeypatch.setattr(grammar, "MOST_SLOW_SECONDS", 0.3)
    ambiguous = {"structured_outputs": {"grammar": "start: a\na: a a | /[a-z ]/"}}
    batch = batch_with(ambiguous)
    [word] = tokenizer(SMOL).encode(" the")
    batch.merge(batch_with({"structured_outputs": {"regex": "[a-z ]*"}}))
    while not (errors := create_sampler("cpu").sample(np.zeros((2, VOCAB)), batch).errors):
        batch.append([word, word])
    assert list(errors) == [0]
    assert "too slow" in errors[0]


def test_the_choices_of_a_request_share_one_budget_for_slow_masks(monkeypatch):
    monkeypatch.setattr(grammar, "SLOW_SECONDS", 0)
    monkeypatch.setattr(grammar, "MOST_SLOW_SECONDS_A_REQUEST", 0)
    batch = SamplingBatch.from_requests([], VOCAB, tokenizer=tokenizer(SMOL))
    for seed, choice in [(1, 0), (2, 0), (1, 1)]:
        params = SamplingParams(structured_outputs={"regex": "[a-z]+"}, seed=seed)
        batch.add(SamplingRequest(params, [5], choice=choice))
    for _ in range(2):  # The first call only finds that the masks have to be timed.
        errors = create_sampler("cpu").sample(np.zeros((3, VOCAB)), batch).errors
    assert list(errors) == [2]
    assert "the request's choices" in errors[2]


def test_a_history_that_breaks_its_grammar_fails_alone(sampler):
    fields = {"structured_outputs": {"regex": "a+"}}
    batch = batch_with(fields, tokenizer(SMOL).encode("b"))
    batch.merge(batch_with(fields, tokenizer(SMOL).encode("a")))
    result = sampler.sample(np.zeros((2, VOCAB)), batch)
    assert [(row, error.code) for row, error in result.errors.items()] == [(0, "grammar_failed")]


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "[^\\s\\S]"}, "no token can satisfy it"),
        ({"json": {"type": "objec"}}, "Invalid type"),
        ({"json": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": json.dumps({"$ref": "#/nowhere"})}, "nowhere"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "anything"}, "GBNF"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(?x) a # c\n b"}, "flag x"),
        ({"json": {"enum": [{"id": 1234567890123456789}]}}, "enum has an integer beyond"),
        ({"json": {"minimum": 2**60}}, "minimum has an integer beyond"),
    ],
)
def test_a_bad_grammar_is_refused_in_one_line(structure, cause):
    with pytest.raises(InvalidParameterError, match=f"^structured_outputs: [^\n]*{cause}[^\n]*$"):
        batch_with({"structured_outputs": structure})
