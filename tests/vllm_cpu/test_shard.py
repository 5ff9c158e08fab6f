from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from foreign_models import scrambled_steps


def test_any_sequence_of_flat_batches_gives_the_logits_of_transformers(foreign_model):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        worst, reordered = process.submit(scrambled_steps, foreign_model("dense")).result()
    assert worst < 1e-4
    assert reordered > 20
