"""Tiny models with each family's markers and chat template. The templates are those TRL ships."""

import functools
import importlib.util
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from samplepool import SamplingParams
from samplepool.cluster.answers.tools import AnswerOptions
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.prompts import Chat
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.cluster.server.deltas import join_deltas
from samplepool.cluster.testing import tiny_model

QUESTION = [{"role": "user", "content": "Rain?"}]
# Some of these cross a marker's edge, as a real vocabulary's do.
WORDS = ['{"', '"}', "}}", ">\n", ">{", ".<", "</", "\n\n", "name", "think", "_call", "é", "ab"]

_TEXT = {"type": "string"}
_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
_MISTRAL_TURNS = """\
{%- for m in messages %}
{%- if m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}[/TOOL_RESULTS]
{%- elif m.role == 'assistant' %}{{ m.content or '' }}CALLS{{ eos_token }}
{%- else %}{{ tools | tojson if loop.first }}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}"""
_MISTRAL_LIST = """{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}\
{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}\
{% endfor %}]{% endif %}"""
_MISTRAL_IDS = """{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}\
[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"""

# Like the real one, it leaves the writing of calls to the pool.
_GRANITE = """{{ 'Write <|tool_call|> and a list.' + tools | tojson if tools }}\
{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{{ eos_token }}\
{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"""


class Family(NamedTuple):
    template: str  # The name of one of TRL's, or the text.
    ends: tuple = ("<|im_end|>",)
    special: tuple = ()
    added: tuple = ()  # Tokens that are not special.
    has_parallel_calls: bool = True
    has_text_beside_calls: bool = True
    reasons: bool = False


_QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_MISTRAL = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]")
_DEEPSEEK = tuple(
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DEEPSEEK_END = ("<\uff5cend\u2581of\u2581sentence\uff5c>",)
FAMILIES = {
    "qwen2.5": Family("qwen2_5"),  # It gets no token for any marker.
    "qwen3": Family("qwen3", added=_QWEN, reasons=True),
    "qwen3 in pieces": Family("qwen3", reasons=True),
    "qwen3.5": Family("qwen3_5_think", added=_QWEN, reasons=True),
    "qwen3 coder": Family("qwen3_coder", special=_QWEN),
    "llama3": Family(
        "llama3_1",
        ends=("<|eot_id|>", "<|eom_id|>"),
        special=("<|python_tag|>",),
        has_parallel_calls=False,
        has_text_beside_calls=False,
    ),
    "mistral": Family("mistral_medium_3_5", ("</s>",), _MISTRAL, reasons=True),
    "mistral with ids": Family(
        _MISTRAL_TURNS.replace("CALLS{", _MISTRAL_IDS + "{"), ("</s>",), _MISTRAL
    ),
    "mistral as list": Family(
        _MISTRAL_TURNS.replace("CALLS{", _MISTRAL_LIST + "{"), ("</s>",), _MISTRAL
    ),
    "granite": Family(_GRANITE, ("<|end_of_text|>",), ("<|tool_call|>",)),
    "gemma4": Family(
        "gemma4",
        ends=("<turn|>", "<|tool_response>"),
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        has_text_beside_calls=False,
        reasons=True,
    ),
    "gpt-oss": Family(
        "gptoss",
        ends=("<|return|>", "<|call|>"),
        special=("<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|start|>"),
        has_parallel_calls=False,
        has_text_beside_calls=False,
        reasons=True,
    ),
    "deepseek v3": Family("deepseekv3_v2", _DEEPSEEK_END, added=_DEEPSEEK),
    "deepseek v3.1": Family("deepseekv3_v5", _DEEPSEEK_END, added=(*_DEEPSEEK, *_QWEN[:2])),
}


def template_of(name):
    if "{" in name:
        return name
    spec = importlib.util.find_spec("trl") or pytest.skip("trl is not installed")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def write_model(folder, family, **settings):
    """A Llama with random weights, which has the family's tokens and template."""
    tiny_model.make_tiny_model(folder)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    for word in WORDS:
        [(spelled, _)] = spell.pre_tokenize_str(word)
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in pieces:
                pieces.append(spelled[:end])
                merges.append((spelled[: end - 1], spelled[end - 1]))
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = spell
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*family.ends, *family.special, "<s>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.added])
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    tiny_model._write_weights(folder, 0, size, 64, 4)

    def update(name, **values):
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    ends = [tokenizer.token_to_id(end) for end in family.ends]
    update("config.json", vocab_size=size, eos_token_id=ends, max_position_embeddings=8192)
    settings = {"chat_template": template_of(family.template), **settings}
    update("tokenizer_config.json", eos_token=family.ends[0], bos_token="<s>", **settings)
    return folder


class Model:
    """Real admission and real choices, whose tokens the test supplies."""

    def __init__(self, family, settings=None, **options):
        self.family = family
        self._folder = tempfile.TemporaryDirectory()
        folder = write_model(Path(self._folder.name), family, **settings or {})
        config = PoolConfig(**options)
        self.description = ModelDescription(str(folder), config)
        self.tokenizer = self.description.tokenizer
        self.end_ids = self.description.end_token_ids
        self.admission = Admission(
            AdmissionRules.of(self.description, 8192, Fingerprints([("none", config)], str), 0)
        )
        self.admission._grammars.check = self._compile  # Its own takes a process and a second.

    def _compile(self, spec, *_):
        self.description.vocabulary.grammars.compile(spec)

    def admit(self, messages=QUESTION, variables=None, params=None, **options):
        chat = Chat(messages, variables or {}, options=AnswerOptions(**options))
        params = SamplingParams(**{"max_tokens": None, "seed": 1, **(params or {})})
        return self.admission.admit(chat, params, None)

    def encode(self, text):
        return self.tokenizer.encode(text, 2**20, add_special_tokens=False)

    def tokens_of_turn(self, message, tools):
        """What a model writes if it writes `message` as its template does."""
        opened = self.admit(tools=tools).prompt
        variables = {"add_generation_prompt": False}
        whole = self.admit([*QUESTION, message], variables, tools=tools).prompt
        assert whole.startswith(opened), (opened[-80:], whole[len(opened) - 80 :])
        tokens = self.encode(whole.removeprefix(opened))
        ends = [index for index, token in enumerate(tokens) if token in self.end_ids]
        return tokens[: ends[0] + 1] if ends else [*tokens, min(self.end_ids)]

    def read(self, text, **options):
        return read_tokens(self.admit(**options), [*self.encode(text), min(self.end_ids)])

    def grammar_of(self, request):
        return self.description.vocabulary.grammars.compile(request.shard_params.structured_outputs)


@functools.cache
def model_of(name):
    return Model(FAMILIES[name])


def read_tokens(request, tokens, cuts=()):
    """The output of a choice that draws these tokens, joined from chunks that end at `cuts`."""
    [choice] = request.choices
    chunks = []
    for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        choice.extend(tokens[start:end])
        chunks.append(choice.take_output())
    if not choice.finish_reason:
        choice.finish("length")
        chunks.append(choice.take_output())
    return join_deltas(chunks)


def tool(name, parameters=None, **fields):
    function = {"name": name, "description": "Does it.", **fields}
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def _closed(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | {"additionalProperties": False}


# Even a model with random weights soon finishes a call to one of these.
SMALL_TOOLS = [
    tool("weather", _closed(city={"enum": ["Oslo", "Tromsø"]}, note={"maxLength": 5} | _TEXT)),
    tool("add", _closed(a=_DIGIT, b=_DIGIT)),
]
SMALL_ANSWER = _closed(rain={"type": "boolean"})
