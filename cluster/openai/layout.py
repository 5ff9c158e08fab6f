"""How a completion's text is laid out: the echo of its prompt, and where each token starts."""

from typing import NamedTuple

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.offsets import TextOffsets, decoded_offsets
from samplepool.cluster.outputs import CompletionOutput, RequestOutput
from samplepool.cluster.requests.text import Detokenizer, PromptEnd, is_left_out, prompt_end


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # For the prompt's tokens. They may be missing unless logprobs are asked.


class CompletionLayout:
    """What the choices of one prompt share. Without a tokenizer, all texts are empty."""

    def __init__(self, result: RequestOutput, tokenizer: Tokenizer | None) -> None:
        self._result = result
        self._params = result.params
        self._tokenizer = tokenizer
        self._prompt_end = PromptEnd()
        if tokenizer:
            self._prompt_end = prompt_end(tokenizer.pieces, result.prompt_token_ids, result.params)
        self._usual_echo: Echo | None = None

    def echo(self, output: CompletionOutput) -> Echo | None:
        """The prompt before a choice that begins with `output`, or None if it is too soon to tell.

        A prompt of token ids may end inside a character. If the choice finishes that, its own text
        has the character, and so the echo must not end in a replacement for it.
        """
        tokenizer = self._tokenizer
        if tokenizer is None or not self._prompt_end.unfinished:
            return self._whole_prompt()
        detokenizer = self._new_detokenizer(tokenizer)
        prompt = self._result.prompt_token_ids
        token_ids = list(prompt)
        for token_id in self._tokens_in_text(output):
            is_shown = not is_left_out(tokenizer.pieces[token_id], self._params.skip_special_tokens)
            if is_shown and detokenizer.to_omit:
                detokenizer.add(token_id)
                token_ids.append(token_id)
        if output.finish_reason:
            detokenizer.flush()
        if detokenizer.omitted:
            return self._whole_prompt()
        if detokenizer.to_omit:
            return None
        text = tokenizer.decode(token_ids, skip_special_tokens=False)
        offsets = decoded_offsets(tokenizer.pieces, text, token_ids)
        return Echo(text=text[: offsets[len(prompt)]], offsets=offsets[: len(prompt)])

    def start_offsets(self, start: int) -> TextOffsets | None:
        """For one choice, whose text follows an echo of `start` characters."""
        tokenizer = self._tokenizer
        return TextOffsets(self._new_detokenizer(tokenizer), start) if tokenizer else None

    def next_offsets(self, offsets: TextOffsets | None, output: CompletionOutput) -> list[int]:
        """The offsets that `output`, the choice's next part or all of it, makes certain."""
        if offsets is None:
            return [0] * len(output.token_ids)
        token_ids = self._tokens_in_text(output)
        found = offsets.add(output.text, token_ids, is_last=output.finish_reason is not None)
        return found + [offsets.end] * (len(output.token_ids) - len(token_ids))

    def _whole_prompt(self) -> Echo:
        # Not a cached_property: in Python 3.11 one lock would make all requests take turns at it.
        if self._usual_echo is None:
            self._usual_echo = self._read_prompt()
        return self._usual_echo

    def _read_prompt(self) -> Echo:
        tokenizer = self._tokenizer
        text = self._result.prompt
        token_ids = self._result.prompt_token_ids
        needs_offsets = self._params.logprobs is not None
        if tokenizer is None:
            return Echo(text="", offsets=[0] * len(token_ids))
        if text is not None:
            offsets = tokenizer.offsets(text, token_ids) if needs_offsets else []
        else:
            text = tokenizer.decode(token_ids, skip_special_tokens=False)
            offsets = decoded_offsets(tokenizer.pieces, text, token_ids) if needs_offsets else []
        return Echo(text=text, offsets=offsets)

    def _new_detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        return Detokenizer(tokenizer.pieces, self._params.skip_special_tokens, self._prompt_end)

    def _tokens_in_text(self, output: CompletionOutput) -> list[int]:
        """All but an end or stop id that the text leaves out."""
        ends_at_token = output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
        if ends_at_token and not self._params.include_stop_str_in_output:
            return output.token_ids[:-1]
        return output.token_ids
