"""A user's own file, which the shards cannot import."""

import numpy as np


def _token_for(row):
    return row.args["start"] + len(row.output_token_ids)


def count_up(logits, rows):
    for values, row in zip(logits, rows, strict=True):
        if len(row.output_token_ids) == row.args.get("fail_at"):
            raise RuntimeError("as asked")
        values[_token_for(row)] = 1000


def refuse(logits, rows):
    if any(list(row.output_token_ids) == row.args["output"] for row in rows):
        raise ValueError("not this one")


def row_start(logits, rows):
    return [[len(values), float(values[-1]), np.inf] for values in logits]


REGISTERED = {
    "logits_processors": {"count_up": count_up, "refuse": refuse},
    "observers": {"row_start": row_start},
}
