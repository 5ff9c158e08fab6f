"""Processors with which a test decides how a server's requests go."""

import os
import time


def slow(logits, rows):
    time.sleep(0.02)


def hold(logits, rows):
    """Stops the whole batch after `at` of a row's tokens, or two, until a file exists."""
    for row in rows:
        is_there = len(row.output_token_ids) == row.args.get("at", 2)
        while is_there and not os.path.exists(row.args["until"]):
            time.sleep(0.01)


def fail(logits, rows):
    if any(len(row.output_token_ids) == 3 for row in rows):
        raise RuntimeError("as asked")


def best(logits, rows):
    return [int(values.argmax()) for values in logits]
