"""The XLA sampler against a sort-based JAX sampler, on one device.

It exits with 1 if a top-p case is under the target.
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sampler_cases import CASES, INPUTS, VOCAB, compare, is_filtered, random_history, seeded_batch

from samplepool.sampling.xla.padded import PaddedLogits, row_bucket
from samplepool.sampling.xla.sampler import XlaSampler

TARGET = 5


def our_step(fields, prompts, outputs):
    sampler = XlaSampler()
    batch = seeded_batch(fields, prompts, outputs)
    sampler.warm_up(VOCAB, [len(batch)], row_bucket(len(batch)))

    def step(logits):
        batch.append(sampler.sample(PaddedLogits(logits, 0, len(batch)), batch).token_ids)

    return step


def sorting_step(fields, prompts, outputs):
    """One sort serves both filters, and its parameters are constants that XLA may fold."""
    rows = jnp.arange(len(prompts))
    empty = jnp.zeros((len(rows), VOCAB), jnp.int32)
    prompted = empty.at[rows[:, None], prompts.numpy()].set(1) > 0

    @functools.partial(jax.jit, donate_argnums=(2, 3))
    def sample(logits, prompted, counts, keys):
        if penalty := fields.get("repetition_penalty"):
            scaled = jnp.where(logits > 0, logits / penalty, logits * penalty)
            logits = jnp.where(prompted | (counts > 0), scaled, logits)
            logits -= fields["frequency_penalty"] * counts
            logits -= fields["presence_penalty"] * (counts > 0)
        if not fields["temperature"]:
            return logits.argmax(1), counts, keys
        logits /= fields["temperature"]
        if "top_k" in fields or "top_p" in fields:
            best = -jnp.sort(-logits, 1, stable=False)[:, : fields.get("top_k")]
            shares = jax.nn.softmax(best, 1)
            kept = shares.cumsum(1) - shares < fields.get("top_p", 2)
            least = jnp.where(kept, best, jnp.inf).min(1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        keys, now = jax.vmap(jax.random.split, out_axes=1)(keys)
        tokens = jax.vmap(jax.random.categorical)(now, logits)
        return tokens, counts.at[rows, tokens].add(1), keys

    state = [empty.at[rows[:, None], outputs.numpy()].add(1), jax.vmap(jax.random.key)(rows)]

    def step(logits):
        tokens, *state[:] = sample(logits, prompted, *state)
        return np.asarray(tokens)

    return step


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--logits", choices=INPUTS, nargs="+", default=list(INPUTS))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    largest = jax.jit(lambda logits: logits.max(1))

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, times in ms")
    print("| logits | rows | case | one read | samplepool | sorting | ratio |\n" + "|---" * 7 + "|")
    worst = float("inf")
    for kind in arguments.logits:
        for rows in arguments.rows:
            logits = jnp.asarray(INPUTS[kind](rows).numpy())
            history = random_history(rows)
            for name, fields in CASES.items():
                if "logprobs" in fields:
                    continue
                steps = [make({"temperature": 0.8, **fields}, *history) for make in MAKERS]
                steps.insert(0, lambda logits: np.asarray(largest(logits)))
                read, ours, theirs = compare(steps, lambda logits=logits: logits)
                figures = f"{read:.2f} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.1f}"
                print(f"| {kind} | {rows} | {name} | {figures} |", flush=True)
                if is_filtered(fields):
                    worst = min(worst, theirs / ours)
    print(f"The worst top-p case is {worst:.1f} times as fast as sorting; the target is {TARGET}.")
    sys.exit(worst < TARGET)


MAKERS = (our_step, sorting_step)

if __name__ == "__main__":
    main()
