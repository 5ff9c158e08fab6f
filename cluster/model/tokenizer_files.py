"""Load a folder's tokenizer with transformers, and name any setting that is not applied."""

import logging
from pathlib import Path
from typing import Any

import tokenizers

from samplepool.cluster.model.pieces import decoder_steps

logger = logging.getLogger("samplepool")

# Text on which the usual normalizers and pre-tokenizers disagree.
_PROBE = "It's  12345 HelloWorld, I'LL say:\n\n\tcafe\u0301 \ufb01ne \uff21 日本語 🐝 (x_y)!\r\nEnd"
_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def load_pretrained(folder: Path) -> Any:
    """One of transformers' tokenizers, of a class that does not depend on what is installed."""
    # transformers warns on import that torch is missing, which its tokenizers do not need.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # Where mistral_common is installed, as it is with vLLM, it would take over Mistral's models.
    pretrained: Any = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False
    )
    path = folder / "tokenizer.json"
    stored = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else None
    # DeepSeek's byte-level tokenizers name Llama 2's class, with which older releases of
    # transformers lose every space. vLLM holds transformers to such a release.
    if stored and "ByteLevel" in decoder_steps(stored) - decoder_steps(
        pretrained.backend_tokenizer
    ):
        pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
    _turn_off_dropout(pretrained)
    _warn_of_clean_up(pretrained)
    if stored:
        _name_replaced_rules(pretrained, stored)
    return pretrained


def _turn_off_dropout(pretrained: Any) -> None:
    model = pretrained.backend_tokenizer.model
    if getattr(model, "dropout", None):
        logger.warning("The tokenizer's dropout is not applied: it would split prompts at random")
        model.dropout = None


def _warn_of_clean_up(pretrained: Any) -> None:
    """transformers itself ignores this setting for BPE, unless it is forced."""
    is_bpe = isinstance(pretrained.backend_tokenizer.model, tokenizers.models.BPE)
    is_forced = getattr(pretrained, _FORCED_CLEAN_UP, False)
    if pretrained.clean_up_tokenization_spaces and (is_forced or not is_bpe):
        logger.warning(
            "The tokenizer's clean_up_tokenization_spaces is not applied: "
            "text keeps any space that the model writes before punctuation"
        )


def _name_replaced_rules(pretrained: Any, stored: Any) -> None:
    """Most of transformers' classes take only the vocabulary from the file, and bring the rules."""
    if hasattr(stored.model, "dropout"):
        stored.model.dropout = None
    splits = []
    for backend in (stored, pretrained.backend_tokenizer):
        backend.no_truncation()
        backend.no_padding()
        try:
            splits.append(backend.encode(_PROBE, add_special_tokens=False).ids)
        except Exception:  # It lacks some of these characters, and a token for unknown ones.
            return
    if splits[0] == splits[1]:
        return
    # Another split of the same text is common, as with SmolLM2's digits. Another text is not.
    is_same_text = stored.decode(splits[0]) == stored.decode(splits[1])
    logger.log(
        logging.INFO if is_same_text else logging.WARNING,
        "As in transformers, %s brings its own %s, and that of tokenizer.json is not applied",
        type(pretrained).__name__,
        "pre_tokenizer" if is_same_text else "normalizer",
    )
