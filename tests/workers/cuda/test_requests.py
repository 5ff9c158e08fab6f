"""Whole requests, through the real driver to shards in their own processes.

On a GPU that takes in CUDA graphs, steps that overlap, and NCCL between two shards that share it.
"""

import itertools
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import late_masks
import numpy as np
import pytest
import torch
import transformers
from cuda_shards import cuda_spec, long_without_gpu, reserved_bytes
from device_models import Spooler, random_adapter
from memory_source import MemorySource
from shard_processes import ShardProcesses

from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit
from samplepool.cluster.testing.tiny_model import write_llama
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.cuda.target import INTERPRETED
from samplepool.workers.messages import Control, Step

pytestmark = [pytest.mark.slow, long_without_gpu]

ROWS, LONGEST, NEW_TOKENS, STEP_TOKENS = (6, 70, 7, 32) if INTERPRETED else (48, 700, 40, 1024)
CONTROLS = [
    {"top_k": 50, "top_p": 0.9, "frequency_penalty": 0.5},
    {"temperature": 0},
    {"allowed_token_ids": [3, 4]},  # It repeats itself, so that some drafts are right.
    {"structured_outputs": {"regex": "[a-z ]{50}"}},
    {"top_p": 0.8, "logprobs_mode": "processed_logprobs"},
    {"temperature": 1.3},
]
ROW_IDS = itertools.count()


def requests():
    rng = np.random.default_rng(0)
    stem = rng.integers(1, 257, size=LONGEST).tolist()
    for seed in range(ROWS):
        prompt = stem[: LONGEST // (seed + 1)] + rng.integers(1, 257, size=3).tolist() + [3, 4, 3]
        params = SamplingParams(**CONTROLS[seed % len(CONTROLS)], seed=seed, logprobs=seed % 2)
        yield SamplingRequest(params, prompt)


def run(shards, control=None, **limits):
    """Each request's tokens with their logprobs, and the scheduler's counts at the end.

    If `control` has an adapter, the odd requests use it.
    """
    driver = shards.driver(**limits)
    commands = [Admit(next(ROW_IDS), request, NEW_TOKENS, frozenset()) for request in requests()]
    rows = [command.row for command in commands]
    if control:
        commands[1::2] = [replace(x, adapter=max(control.adapters)) for x in commands[1::2]]
        commands.insert(0, control)
    outputs = defaultdict(list)
    while True:
        report = driver.step(commands)
        commands = []
        for news in report.progress:
            assert not news.error
            logprobs = (details.logprobs for details in news.details)
            outputs[news.row] += zip(news.token_ids, logprobs, strict=True)
        if not report.busy:
            break
    # The next driver starts with an empty batch.
    shards.submit(Step(epoch=0, number=0, left=driver._scheduler._changes.left))
    shards.collect()
    return [outputs[row] for row in rows], report.load


def make_it_a_moe(folder, hidden):
    """Put a Qwen3-MoE with a sliding window in the place of the Llama, beside its tokenizer."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=json.loads((folder / "config.json").read_text())["vocab_size"],
        hidden_size=hidden,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4 if INTERPRETED else 32,
        num_experts_per_tok=2 if INTERPRETED else 4,
        moe_intermediate_size=hidden // 2,
        use_sliding_window=True,
        sliding_window=LONGEST // 7,
        initializer_range=1.6 / hidden**0.5,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


@pytest.fixture(scope="module", params=["llama", "moe"])
def spec(request, tmp_path_factory):
    hidden = 64 if INTERPRETED else 1024
    folder = write_llama(tmp_path_factory.mktemp(request.param), seed=0, hidden=hidden, layers=2)
    if request.param == "moe":
        make_it_a_moe(folder, hidden)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return cuda_spec(
        folder,
        vocabulary=Vocabulary.of(size, frozenset([0]), tokenizer).without_encoder(),
        max_model_len=1024,
        max_num_seqs=ROWS,
        max_num_batched_tokens=STEP_TOKENS,
        kv_cache_tokens=16_384,
    )


@pytest.fixture(scope="module")
def one_shard(spec):
    with ShardProcesses(spec) as shards:
        yield shards


@pytest.fixture(scope="module")
def plain(one_shard):
    """One request at a time, and one step at a time."""
    return run(one_shard, steps_in_flight=1, max_rows=1)[0]


def assert_logprobs_of_transformers(folder, asked, outputs):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors = []
    for request, output in zip(asked, outputs, strict=True):
        if request.params.logprobs_mode == "raw_logprobs":
            tokens = [token for token, _ in output]
            with torch.no_grad():
                logits = model(torch.tensor([[*request.prompt_token_ids, *tokens]])).logits[0]
            theirs = logits.log_softmax(1)[-NEW_TOKENS - 1 : -1][range(NEW_TOKENS), tokens]
            errors += (theirs - torch.tensor([found.logprob for _, found in output])).tolist()
    assert np.abs(errors).mean() < 0.05  # Of bfloat16. A wrong token or position is off by over 1.


def test_logprobs_are_those_of_transformers(spec, plain):
    assert_logprobs_of_transformers(spec.folder, requests(), plain)


def test_no_bit_depends_on_the_batch_the_cache_preemption_or_drafts(one_shard, plain):
    batched, load = run(one_shard)
    assert batched == plain
    assert load.compilations == 0
    blocks = (LONGEST + NEW_TOKENS) // 64 + 3
    disturbed, load = run(
        one_shard,
        steps_in_flight=3,
        max_tokens=STEP_TOKENS // 3,
        num_blocks=blocks,
        prefix_caching=True,
        speculation=PromptLookup(4, 1, 3),
    )
    assert disturbed == plain
    assert load.drafted > 0
    assert INTERPRETED or min(load.preemptions, load.prefix_hits, load.accepted) > 0


def test_two_shards_give_the_bits_of_one_though_masks_are_late_on_either(spec, plain):
    with ShardProcesses(replace(spec, shards=2), late_masks.load) as shards:
        outputs, load = run(shards)
        assert outputs == plain
        assert load.compilations == 0
        assert min(shards.on_each(late_masks.count)) > 0
        assert [info.warnings for info in shards.infos] == [(), ()]


@pytest.mark.parametrize("count", [1, 2])
def test_an_update_an_adapter_and_sleep_give_the_bits_of_a_fresh_start(
    count, spec, plain, tmp_path
):
    folder = Path(spec.folder)
    first = MemorySource.of_folder(folder)
    second = first.retrained()
    factors, config, merged = random_adapter(first.tensors, ("_proj",))
    # The shards start with the second weights, and are updated to those of `plain`.
    start = second.save(tmp_path / "second", folder)
    own = replace(spec, model=str(start), folder=str(start), shards=count, max_loras=2)
    with Spooler(start) as spooler, ShardProcesses(own) as shards:
        adapters = {2: spooler.adapter(factors, config)}
        control = Control(number=1, weights=spooler.weights(first.tensors), adapters=adapters)
        shards.stage(control)
        outputs, load = run(shards, control)
        assert outputs[::2] == plain[::2]
        assert all(one != other for one, other in zip(outputs[1::2], plain[1::2], strict=True))
        oracle = MemorySource(first.tensors | merged).save(tmp_path / "merged", folder)
        assert_logprobs_of_transformers(oracle, [*requests()][1::2], outputs[1::2])
        assert load.compilations == 0

        awake = shards.on_each(reserved_bytes)
        for level in (1, 2):
            shards.driver().step([replace(control, sleep_level=level)])
            freed = np.subtract(awake, shards.on_each(reserved_bytes))
            woken, load = run(shards, control)
            assert (woken, load.compilations) == (outputs, 0)
        info = shards.infos[0]
        blocks = info.num_window_blocks if info.window else info.num_blocks
        keys_and_values = 2 * 2 * 16 * blocks * info.block_size  # At least, in one layer.
        assert min(freed) > info.weight_bytes + keys_and_values
