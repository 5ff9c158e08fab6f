"""Text to token ids and back, by way of transformers' tokenizers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samplepool.cluster.answers.formats import Parsers, find_formats
from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model.chat import ChatTemplate
from samplepool.cluster.model.chat_program import TemplateFailedError, TemplateProgram
from samplepool.cluster.model.pieces import Pieces, PiecesShowing
from samplepool.cluster.model.token_count import has_more_tokens
from samplepool.cluster.model.tokenizer_files import load_pretrained
from samplepool.sampling.errors import InvalidParameterError

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_USUAL_BYTES_PER_TOKEN = 6  # Few texts have more, so few that fit are tokenized twice.
_MANY_TOKENS = 1024  # Worth the cost of letting go of the GIL.
_MODELS_OWN = Parsers()
MAX_TEMPLATE_BYTES = 1 << 20


class Tokenizer:
    """Wraps a fast tokenizer of transformers. Any thread may use it."""

    def __init__(
        self, pretrained: Any, chat_date: str | None = None, parsers: Parsers = _MODELS_OWN
    ) -> None:
        self.pretrained = pretrained
        self.parsers = parsers
        self.formats = find_formats(pretrained, parsers)
        self.chat = ChatTemplate(pretrained, chat_date)
        self._backend = pretrained.backend_tokenizer
        # transformers sets these three at each call. A pickle loses the last.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = pretrained.split_special_tokens
        # A model may pad its vocabulary past this.
        self.limit: int = max(self._backend.get_vocab().values()) + 1
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.pieces = Pieces(self._backend)
        self.pieces_with_markers = PiecesShowing(self.pieces, self.formats.special_ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.pretrained, self.chat.date, self.parsers)  # The rest is made again.

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Text that has far more than `max_tokens` is refused without being tokenized in full."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            problem = f"character {error.start} is a lone surrogate, which is not valid text"
            raise InvalidParameterError("prompt", problem) from None
        looks_too_long = size > max_tokens * _USUAL_BYTES_PER_TOKEN
        if looks_too_long and has_more_tokens(self._backend, text, max_tokens):
            problem = f"{len(text)} characters cannot fit in max_model_len ({max_tokens} tokens)"
            raise PromptTooLongError("prompt", problem)
        # The batch form lets go of the GIL, so a long prompt stalls nobody's tokens.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """The character of `text` at which each token starts. `encode` made `token_ids` of it."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=True)
        has_added_tokens = len(encoding) == len(token_ids)
        tokens = zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
        offsets = []
        previous_end = 0
        for token_id, (start, end), sequence in tokens:
            if sequence is None:  # The tokenizer has put it before or after the text.
                if has_added_tokens:
                    offsets.append(len(text) if previous_end else 0)
                continue
            if self.pieces.is_byte_level and start > previous_end:
                # With `trim_offsets`, a token's span leaves out the spaces that it starts with.
                raw = self.pieces[token_id].raw
                start = max(start - (len(raw) - len(raw.lstrip(b" "))), previous_end)
            offsets.append(start)
            previous_end = end
        return offsets

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > _MANY_TOKENS:
            return str(self._backend.decode_batch([token_ids], skip_special_tokens)[0])
        return str(self._backend.decode(token_ids, skip_special_tokens))


def load_tokenizer(
    folder: Path,
    required: bool,
    chat_date: str | None = None,
    parsers: Parsers = _MODELS_OWN,
    chat_template: str | None = None,
) -> Tokenizer | None:
    """None for a folder without one. Such a model takes and gives token ids only.

    `chat_template` is the text of one that takes the place of the folder's.
    """
    if not any((folder / name).exists() for name in _FILES):
        if required:
            raise InvalidParameterError("tokenizer", f"{folder} has none of {', '.join(_FILES)}")
        return None
    try:
        pretrained = load_pretrained(folder)
        if chat_template is not None:
            pretrained.chat_template = chat_template
        return Tokenizer(pretrained, chat_date, parsers)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split())[:300]
        raise InvalidParameterError("tokenizer", f"cannot load {folder}: {reason}") from error


def read_chat_template(path: str) -> str:
    """The text of a user's file. Raises InvalidParameterError unless it is a chat template."""

    def refuse(problem: str) -> InvalidParameterError:
        return InvalidParameterError("chat_template", f"{path[:200]!r} {problem}")

    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise refuse(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(raw) > MAX_TEMPLATE_BYTES:
        raise refuse(f"is over {MAX_TEMPLATE_BYTES} bytes")
    try:
        source = raw.decode(json.detect_encoding(raw))
        program = TemplateProgram(source, {})
    except UnicodeDecodeError:
        raise refuse("has bytes that are not UTF-8") from None
    except TemplateFailedError as error:
        raise refuse(f"is not a Jinja template: {str(error)[:300]}") from None
    if "messages" not in program.variables:
        raise refuse("never reads `messages`, so it is not a chat template")
    return source
