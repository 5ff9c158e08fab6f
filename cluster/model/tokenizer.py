"""Text to token ids and back, by way of transformers' tokenizers."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel

from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model.chat import ChatTemplate
from samplepool.sampling.errors import InvalidParameterError

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_NORMALIZER_SHRINKAGE = 4  # Unicode normalization may join this many characters into one.
_MANY_TOKENS = 1024  # Worth the cost of letting go of the GIL.
# Byte-level tokenizers write a visible byte as itself, and the others as U+0100 onward.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(n): byte for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}), 0x100)}


class Tokenizer:
    """Wraps a fast tokenizer of transformers. Any thread may use it."""

    def __init__(self, pretrained: Any, chat_date: str | None = None) -> None:
        self.pretrained = pretrained
        self.chat = ChatTemplate(pretrained, chat_date)
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.limit: int = max(vocabulary.values()) + 1  # A model may pad its vocabulary past it.
        self.eos_token_id: int | None = pretrained.eos_token_id
        self._most_characters = _NORMALIZER_SHRINKAGE * max(map(len, vocabulary))
        # Any ordinary token, to decode another one after.
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self.text_alone = functools.cache(functools.partial(_text_alone, self._backend))
        self._texts: dict[int, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.pretrained, self.chat.date)  # The caches cannot be pickled.

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Text that cannot come to `max_tokens` or fewer is refused without being tokenized."""
        if len(text) > max_tokens * self._most_characters:
            problem = f"{len(text)} characters cannot fit in max_model_len ({max_tokens} tokens)"
            raise PromptTooLongError("prompt", problem)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"character {error.start} is a lone surrogate, which is not valid text"
            raise InvalidParameterError("prompt", problem) from None
        # The batch form lets go of the GIL, so a long prompt stalls nobody's tokens.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > _MANY_TOKENS:
            return str(self._backend.decode_batch([token_ids], skip_special_tokens)[0])
        return str(self._backend.decode(token_ids, skip_special_tokens))

    def token_text(self, token_id: int) -> str:
        """A token as it reads in the middle of a text, where it keeps its leading space."""
        if token_id not in self._texts:
            text = self.decode([*self._anchor, token_id], False)
            self._texts[token_id] = text.removeprefix(self.decode(self._anchor, False))
        return self._texts[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """A token may hold part of a character, which its text cannot show."""
        text = self.token_text(token_id)
        piece = self._backend.id_to_token(token_id)
        if "\ufffd" in text and (byte := re.fullmatch("<0x([0-9A-F]{2})>", piece)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()


def _text_alone(backend: Any, token_id: int) -> str | None:
    """With a byte-level decoder, an ordinary token of whole characters needs no context."""
    text = backend.decode([token_id], True) if isinstance(backend.decoder, ByteLevel) else ""
    return text if text and "\ufffd" not in text else None


def load_tokenizer(folder: Path, required: bool, chat_date: str | None = None) -> Tokenizer | None:
    """None for a folder without one. Such a model takes and gives token ids only."""
    if not any((folder / name).exists() for name in _FILES):
        if required:
            raise InvalidParameterError("tokenizer", f"{folder} has none of {', '.join(_FILES)}")
        return None
    # transformers warns on import that torch is missing, which its tokenizers do not need.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())
    from transformers import AutoTokenizer

    try:
        return Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), chat_date)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split())[:300]
        raise InvalidParameterError("tokenizer", f"cannot load {folder}: {reason}") from error
