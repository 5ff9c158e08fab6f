"""Structured outputs: JSON Schemas, regexes and grammars become masks of the allowed tokens."""
