from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from foreign_models import scrambled_steps, use_the_gpus_runner


@pytest.mark.parametrize(
    ("model", "prepare", "runner"),
    [
        pytest.param("dense", None, "cpu_model_runner", id="V1"),
        pytest.param("dense", use_the_gpus_runner, "cpu.model_runner", id="V2"),
        pytest.param("experts", use_the_gpus_runner, "cpu.model_runner", id="V2 with experts"),
    ],
)
def test_any_sequence_of_flat_batches_gives_the_logits_of_transformers(
    foreign_model, model, prepare, runner
):
    with ProcessPoolExecutor(1, get_context("spawn"), prepare) as process:
        worst, reordered, module = process.submit(scrambled_steps, foreign_model(model)).result()
    assert module == f"vllm.v1.worker.{runner}"
    assert worst < 1e-4
    assert reordered > 20
