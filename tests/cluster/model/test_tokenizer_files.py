"""A tokenizer's settings are applied or named, whatever else is installed."""

import json
import pickle
from pathlib import Path

import pytest
import transformers
from models import GPT2, SMOL
from text_tokenizers import byte_level, llama_2, normalizing, word_piece, wrap
from transformers.integrations.mistral import tokenizer as mistral_support
from transformers.models.auto import tokenization_auto

from samplepool.cluster.model.tokenizer import load_tokenizer

TEXT = "Hi the 日本 a"


def save(folder, backend, model_type="llama", **settings):
    wrap(backend).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def folder_of(model):
    return Path(transformers.utils.cached_file(model, "tokenizer.json")).parent


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "samplepool"]


def test_mistral_common_does_not_take_over_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    monkeypatch.setattr(mistral_support, "is_mistral_common_available", lambda: True)
    backend = byte_level()
    save(tmp_path, backend, "mistral", tokenizer_class="PreTrainedTokenizerFast")
    (tmp_path / "tekken.json").write_text("{}")
    assert load_tokenizer(tmp_path, required=True).encode(TEXT, 99) == backend.encode(TEXT).ids


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tmp_path, monkeypatch):
    """DeepSeek's do. Older releases of transformers take them at their word."""
    monkeypatch.setattr(
        tokenization_auto.AutoTokenizer,
        "from_pretrained",
        transformers.LlamaTokenizer.from_pretrained,
    )
    backend = byte_level()
    loaded = load_tokenizer(save(tmp_path, backend, tokenizer_class="LlamaTokenizerFast"), True)
    assert loaded.encode(TEXT, 99) == backend.encode(TEXT).ids
    assert loaded.decode(loaded.encode(TEXT, 99), False) == TEXT


def test_dropout_is_turned_off_and_named(tmp_path, caplog):
    backend = byte_level()
    expected = backend.encode(TEXT * 20).ids
    backend.model.dropout = 0.5
    assert load_tokenizer(save(tmp_path, backend), True).encode(TEXT * 20, 999) == expected
    [warning] = warnings(caplog)
    assert "dropout" in warning


@pytest.mark.parametrize(("make", "count"), [(word_piece, 1), (byte_level, 0)])
def test_a_clean_up_that_transformers_would_do_is_named(tmp_path, caplog, make, count):
    load_tokenizer(save(tmp_path, make(), clean_up_tokenization_spaces=True), True)
    assert ["clean_up_tokenization_spaces" in text for text in warnings(caplog)] == [True] * count


def test_a_normalizer_that_transformers_drops_is_named(tmp_path, caplog):
    load_tokenizer(save(tmp_path, normalizing(), tokenizer_class="LlamaTokenizer"), True)
    [warning] = warnings(caplog)
    assert "normalizer" in warning


def test_ordinary_tokenizers_load_without_a_warning(tmp_path, caplog):
    load_tokenizer(save(tmp_path, llama_2(legacy=True), tokenizer_class="LlamaTokenizer"), True)
    load_tokenizer(folder_of(GPT2), True)
    assert warnings(caplog) == []


def test_a_pre_tokenizer_that_transformers_drops_is_logged(caplog):
    with caplog.at_level("INFO", "samplepool"):
        load_tokenizer(folder_of(SMOL), True)
    [record] = [record for record in caplog.records if record.name == "samplepool"]
    assert (record.levelname, "pre_tokenizer" in record.getMessage()) == ("INFO", True)


def test_split_special_tokens_holds_in_a_connected_process_too(tmp_path):
    loaded = load_tokenizer(save(tmp_path, byte_level(), split_special_tokens=True), True)
    expected = loaded.pretrained.encode("<s>")
    assert len(expected) == 3
    assert pickle.loads(pickle.dumps(loaded)).encode("<s>", 99) == expected
