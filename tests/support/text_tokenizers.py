"""Small tokenizers of each style, and a way to pass given tokens through a request."""

import functools
import json

import transformers
from live_server import events, join
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from samplepool import SamplingParams
from samplepool.cluster.jobs.lines import RequestOrigin, result_line
from samplepool.cluster.messages import Progress
from samplepool.cluster.model.prompts import Chat, encode_prompt
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.requests import OpenAIRequest
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.server.answers import whole_answer
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.chunks import ChunkEncoder
from samplepool.sampling.results import Logprobs
from samplepool.workers.messages import TokenDetails

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>"]
END = SPECIAL.index("</s>")
WORDS = [" Hi", " a", " the", "ab", " .", " é", "  ", "123", "A", "b", "c", "d", "f", "e", "n"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CHAT = Chat([{"role": "user", "content": "Hi"}])


def _bpe(alphabet, words, **options):
    """Each word is merged from left to right."""
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    pieces = [*SPECIAL, *alphabet, *"".join(words), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    return Backend(models.BPE(vocabulary, list(dict.fromkeys(merges)), **options))


def byte_level(trim_offsets=False):
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [split.pre_tokenize_str(word)[0][0] for word in [*WORDS, "日本"]]
    backend = _bpe(sorted(split.alphabet()), words)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=trim_offsets)
    backend.decoder = decoders.ByteLevel()
    return backend


def llama_2(legacy=False):
    """A marker for spaces that is dropped at the start, and bytes as a fallback."""
    words = [word.replace(" ", "▁") for word in WORDS]
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)]
    backend = _bpe(alphabet, words, byte_fallback=True, unk_token="<unk>", fuse_unk=True)
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def normalizing():
    """Its normalizer joins characters, splits them, and drops any number of them."""
    backend = llama_2()
    squeeze = normalizers.Replace(Regex(" {2,}"), " ")
    steps = [normalizers.NFKC(), normalizers.Replace("\u200b", ""), normalizers.Strip(), squeeze]
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def word_piece():
    pieces = [*SPECIAL, "a", "b", "Hi", "the", ".", "é", "##b", "##a", "##."]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.WordPiece(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def word_ends():
    """A token marks the end of a word, so the space before the next depends on it."""
    backend = _bpe(["a</w>", "b</w>"], ["ab"], end_of_word_suffix="</w>", unk_token="<unk>")
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.BPEDecoder()
    return backend


STYLES = {
    "byte-level": byte_level,
    "trimming": functools.partial(byte_level, trim_offsets=True),
    "llama-2": llama_2,
    "legacy": functools.partial(llama_2, legacy=True),
    "normalizing": normalizing,
    "word-piece": word_piece,
    "word-ends": word_ends,
}


def wrap(backend, **options):
    backend.add_special_tokens(SPECIAL)
    absorbing = AddedToken("<mask>", lstrip=True, rstrip=True, normalized=False)
    backend.add_tokens([AddedToken("<think>", normalized=False), absorbing])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE, **options
    )


@functools.cache
def pretrained(style):
    # transformers ignores this setting for BPE, and so must we.
    return wrap(STYLES[style](), clean_up_tokenization_spaces=style != "word-piece")


@functools.cache
def ours(style):
    return Tokenizer(pretrained(style))


class Scripted:
    """A request whose model writes `output`, with `top` as the alternatives to every token."""

    def __init__(self, tokenizer, prompt, output, top=(), echo=False, as_ids=False, **fields):
        if isinstance(prompt, list):
            prompt = {"prompt_token_ids": prompt}
        self.tokenizer = tokenizer
        self.output = output
        self.top = list(top)
        self.request = OpenAIRequest(
            prompt=prompt,
            fields={},
            echo=echo,
            return_token_ids=True,
            return_tokens_as_token_ids=as_ids,
        )
        scores = {"logprobs": len(top), "prompt_logprobs": len(top) if echo else None}
        self.params = SamplingParams(max_tokens=len(output), **scores, **fields)
        self.encoded = encode_prompt(prompt, tokenizer, 10**6, 10**6)

    def result(self):
        *_, state = self._steps()
        return state.take_output(state.choices)

    def deltas(self):
        return [state.take_output(state.choices) for state in self._steps()]

    def whole(self):
        return whole_answer("r", "m", self._call(), [self.result()], self.tokenizer)

    def streamed(self):
        encoder = ChunkEncoder("r", "m", self._call(), self.tokenizer)
        sent = [encoder.events([(0, delta)], is_large=False) for delta in self.deltas()]
        return join(events(b"".join([*sent, encoder.ending()]).decode()))

    def job_body(self):
        origin = RequestOrigin(
            number=1,
            place="line 1",
            custom_id="1",
            is_chat=self.request.is_chat,
            echo=self.request.echo,
            return_tokens_as_token_ids=self.request.return_tokens_as_token_ids,
        )
        line = result_line(origin, "m", self.result(), self.tokenizer)
        return json.loads(line)["response"]["body"]

    def choice(self):
        """The choice of the whole answer, which a stream and a job have to agree with."""
        whole = self.whole()
        assert self.streamed() == whole
        [choice] = whole["choices"]
        [in_job] = self.job_body()["choices"]
        assert in_job == {name: choice[name] for name in in_job}
        return choice

    def _state(self):
        return RequestState(
            request_id="r",
            prompt=self.encoded.text,
            prompt_token_ids=self.encoded.token_ids,
            params=self.params,
            seed=1,
            max_tokens=len(self.output),
            end_token_ids=frozenset([] if self.params.ignore_eos else [END]).union(
                self.params.stop_token_ids
            ),
            tokenizer=self.tokenizer,
            continues_prompt=not self.request.is_chat,
        )

    def _call(self):
        options = {"stream": True, "include_usage": True, "continuous_usage": False}
        return CompletionCall(request=self.request, states=[self._state()], **options)

    def _scored(self, token_id):
        logprobs = [-token / 1000 for token in self.top]
        ranks = list(range(1, len(self.top) + 1))
        return Logprobs(-token_id / 1000, 1, self.top, logprobs, ranks)

    def _steps(self):
        state = self._state()
        [choice] = state.choices
        choice.start_on(row=0, epoch=0)
        scores = list(map(self._scored, state.prompt_token_ids[1:])) if self.request.echo else ()
        while not choice.finish_reason:
            index = len(choice.token_ids)
            drawn = self.output[index : index + 1]
            details = [TokenDetails(self._scored(token), None, None) for token in drawn]
            progress = Progress(0, index, drawn, details=details, prompt_index=1)
            choice.accept(0, progress._replace(prompt_logprobs=() if index else scores))
            state.unfinished = 0 if choice.finish_reason else 1
            yield state


def random_tokens(style, random, most):
    """Parts of real text, with now and then any token at all."""
    tokenizer = pretrained(style)
    tokens = []
    for _ in range(random.randint(1, most)):
        if random.random() < 0.2:
            tokens.append(random.randrange(len(tokenizer)))
        else:
            tokens += tokenizer.encode(random_text(random, 2), add_special_tokens=False)[
                random.randrange(2) :
            ]
    return tokens or [1]


def random_text(random, most):
    parts = [*WORDS, *SPECIAL[1:], *" \né日本🐝\ufffd\ufb01", "e\u0301", "<think>", " <mask> "]
    return "".join(random.choices(parts, k=random.randint(1, most)))
