"""Random walks through a grammar's masks, with a token for each byte."""

import functools
import random

import numpy as np
from llguidance import LLTokenizer

from samplepool.sampling.grammar.grammar import Grammar
from samplepool.sampling.grammar.lark import to_lark
from samplepool.sampling.structured import StructuredOutputsParams

_WEIGHTS = np.ones(256)
_WEIGHTS[0x80:] = 0.05
_WEIGHTS[list(b'"')] = 12
_WEIGHTS[list(b",]}@")] = 8
_WEIGHTS[list(b" \t\r\n")] = 0.2


@functools.cache
def _bytes():
    return LLTokenizer("byte")


def compiled(schema, **options):
    return Grammar(_bytes(), to_lark(StructuredOutputsParams(json=schema, **options)))


def accepts(schema, text, **options):
    matcher = compiled(schema, **options).shared()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walks(schema, count, seed=0, longest=400, **options):
    """The texts of those walks that end. One that reaches a dead end fails the test."""
    grammar = compiled(schema, **options)
    rng = random.Random(seed)
    texts = []
    for _ in range(count):
        matcher = grammar.shared()
        text = bytearray()
        while len(text) < longest:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256])
            assert not matcher.is_error(), (bytes(text), matcher.get_error())
            if matcher.is_accepting() and (not len(allowed) or rng.random() < 0.3):
                texts.append(text.decode())
                break
            [byte] = rng.choices(allowed.tolist(), _WEIGHTS[allowed].tolist())
            matcher.consume_token(byte)
            text.append(byte)
    return texts
