"""A draft model changes nothing that a user sees, and is idle when it would not help."""

import shutil
from itertools import pairwise

import late_masks
import local_shards
import pytest
import user_plugins
from model_folders import describe, edit_json, warnings_for
from models import TINY, save_tiny
from threaded_pool import ThreadedPool
from trainers import bits, retrained, trained_adapter

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.config import PoolConfig
from samplepool.testing import make_tiny_model
from samplepool.workers.cpu import capacity
from samplepool.workers.cpu.kernels.matrices.tile import STORED_ROWS
from samplepool.workers.step.draft_model import DraftModel

PROMPT = {"prompt_token_ids": list(range(3, 73))}
TOLD = {"seed": 3, "max_tokens": 40, "logprobs": 2, "ignore_eos": True}
REGEX = {"structured_outputs": {"regex": "([a-c]{3}[0-9]){8}"}, "ignore_eos": False}
CONTROLS = [
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.9, "n": 3, "logprobs_mode": "processed_logprobs"},
    {"temperature": 0.1, "frequency_penalty": 0.5, "return_sampling_mask": True},
    {"temperature": 0.1, "allowed_token_ids": [5, 6, 7], "bad_words_token_ids": [[5, 5], [6, 7]]},
    {"temperature": 0.01, "observers": ["row_start"], **REGEX},
]
COUNTING = {"logits_processors": [{"name": "count_up", "args": {"start": 0, "fail_at": 9}}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts") / "model"
    make_tiny_model(folder)
    return folder


@pytest.fixture
def tokens_read(monkeypatch):
    """How many tokens each forward pass of a draft model has had."""
    counts, execute = [], DraftModel._execute

    def counting(self, chunks, *rest, **named):
        counts.append(sum(len(tokens) for _, tokens in chunks))
        return execute(self, chunks, *rest, **named)

    monkeypatch.setattr(DraftModel, "_execute", counting)
    return counts


def drafting(folder, **keys):
    """A tiny draft model is no cheaper than its target, so it has to be said to be."""
    on_any_cpu = {"relative_cost": 0, "max_step_tokens": 9}
    return {"speculative_config": {"model": folder, **on_any_cpu, **keys}}


def outcome(pool, controls, prompt=PROMPT):
    each = [SamplingParams(**TOLD | own) for own in controls]
    results = pool.generate([prompt] * len(each), each)
    return [(result.outputs, result.error, result.system_fingerprint) for result in results]


def counts(pool):
    return [pool.metric(f"spec_decode_num_{x}_tokens_total") for x in ("draft", "accepted")]


def test_drafts_follow_every_control_and_leave_plugins_to_the_target(model):
    options = {**drafting(model, max_step_tokens=64), "tensor_parallel_size": 2}
    with (
        ThreadedPool(model, **user_plugins.REGISTERED) as plain,
        ThreadedPool(model, **options, **user_plugins.REGISTERED) as pool,
    ):
        assert outcome(pool, CONTROLS[:-1]) == outcome(plain, CONTROLS[:-1])
        drafted, accepted = counts(pool)
        assert accepted == drafted > 100
        assert outcome(pool, CONTROLS[-1:]) == outcome(plain, CONTROLS[-1:])
        assert counts(pool)[1] - accepted > 15  # Without the grammar's masks hardly any is kept.
        assert outcome(pool, [COUNTING]) == outcome(plain, [COUNTING])


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "kv_cache_dtype": "bfloat16"}])
def test_a_quantized_draft_model_is_smaller_and_changes_no_token(model, options):
    with (
        ThreadedPool(model, **options) as plain,
        ThreadedPool(model, **drafting(model, quantization="int4"), **options) as pool,
    ):
        assert outcome(pool, CONTROLS[:1]) == outcome(plain, CONTROLS[:1])
        assert counts(pool)[1] > 5
        info = pool.living[0].local.runners[0].info
        assert info.draft_weight_bytes < 0.8 * info.weight_bytes


def test_late_masks_only_cut_drafts_short(model, monkeypatch):
    controls = [REGEX | {"temperature": 0.01}, REGEX | {"n": 2}, {}]
    with ThreadedPool(model) as plain:
        expected = outcome(plain, controls)
    monkeypatch.setattr(local_shards, "load_shard", late_masks.load)
    with ThreadedPool(model, **drafting(model, max_step_tokens=20)) as pool:
        before = late_masks.count(None)
        assert outcome(pool, controls) == expected
        assert late_masks.count(None) > before
        assert counts(pool)[1] > 10


def test_drafts_go_on_after_a_sleep_a_kill_an_adapter_and_an_update(tiny_model):
    folder = tiny_model("deep")
    adapter = trained_adapter(folder, 0)
    with (
        ThreadedPool(folder, max_loras=1) as plain,
        ThreadedPool(folder, max_loras=1, **drafting(folder)) as pool,
    ):

        def new_counts(**fields):
            before, params = counts(pool), SamplingParams(**TOLD | fields)
            assert bits(pool.generate(PROMPT, params)) == bits(plain.generate(PROMPT, params))
            return [now - then for now, then in zip(counts(pool), before, strict=True)]

        awake = new_counts()
        assert awake[0] == awake[1] > 10
        for level in (1, 2):
            pool.sleep(level)
            assert not pool.living[0].local.runners[0]._draft._backend.weights.is_filled
            pool.wake_up()
            assert new_counts() == awake

        def kill_the_first_life(replica):
            replica.is_dead = replica is pool.lives[0] and counts(pool)[0] > 3 * awake[0] + 4

        pool.before_step = kill_the_first_life
        drafted, accepted = new_counts()
        assert len(pool.lives) == 2
        assert drafted == accepted > 10

        for one in (plain, pool):
            one.load_lora("one", adapter)
        drafted, accepted = new_counts(lora="one")
        assert 0 < accepted < drafted
        for one in (plain, pool):
            one.update_weights(retrained(folder, 1))
        drafted, accepted = new_counts()
        assert 0 < accepted < drafted


@pytest.mark.parametrize(("target", "draft"), [("qwen2", "llama"), ("mistral", "mistral")])
def test_either_model_may_have_a_sliding_window(tiny_model, target, draft):
    prompt, controls = {"prompt_token_ids": [5, 6, 7]}, [{"max_tokens": 120, "temperature": 3}]
    with (
        ThreadedPool(tiny_model(target)) as plain,
        ThreadedPool(tiny_model(target), **drafting(tiny_model(draft))) as pool,
    ):
        assert outcome(pool, controls, prompt) == outcome(plain, controls, prompt)
        assert counts(pool)[1] > 5


@pytest.mark.parametrize(("target_size", "draft_size"), [(260, 400), (400, 260)])
def test_the_output_layers_may_be_padded_differently(model, tmp_path, target_size, draft_size):
    folders = {size: tmp_path / str(size) for size in (target_size, draft_size)}
    model_type, dtype, options = TINY["llama"]
    for size, folder in folders.items():
        shutil.copytree(model, folder)
        save_tiny("llama", folder, {"llama": (model_type, dtype, options | {"vocab_size": size})})
    prompt = {"prompt_token_ids": [4, target_size - 1, 9]}
    controls = [{"temperature": 3, "repetition_penalty": 1.1}, REGEX]
    options = {**drafting(folders[draft_size]), "tensor_parallel_size": 3}
    with (
        ThreadedPool(folders[target_size]) as plain,
        ThreadedPool(folders[target_size], **options) as pool,
    ):
        assert outcome(pool, controls, prompt) == outcome(plain, controls, prompt)
        assert counts(pool)[1] > 5


def test_the_draft_model_reads_only_what_it_will_draft_for(tiny_model, tokens_read):
    folder, prompt_length = tiny_model("deep"), len(PROMPT["prompt_token_ids"])
    with ThreadedPool(folder, **drafting(folder)) as pool:
        in_flight = []
        pool.before_step = lambda life: in_flight.append(life.driver._scheduler.steps_in_flight)
        outcome(pool, [{"n": 12}], {"prompt_token_ids": [5, 6, 7]})  # The batch is too full.
        assert in_flight.count(1) > 30  # Steps still overlap.
        outcome(pool, [{"max_tokens": 4}])  # The output would not repay reading the prompt.
        assert tokens_read == []

        outcome(pool, [{"n": 3, "max_tokens": 8}])
        outcome(pool, [{"max_tokens": 8}])
        assert counts(pool)[1] > 4
        assert prompt_length < sum(tokens_read) < 2 * prompt_length  # They share its full blocks.


@pytest.mark.parametrize(
    ("keys", "step_tokens"), [({}, STORED_ROWS), ({"num_speculative_tokens": 11}, 12)]
)
def test_drafts_fill_the_cpus_first_tile_unless_more_are_asked_for(keys, step_tokens, tiny_model):
    folder = tiny_model("deep")
    with ThreadedPool(folder, **drafting(folder, max_step_tokens=None, **keys)) as pool:
        totals = [0]
        pool.before_step = lambda life: totals.append(counts(pool)[0])
        outcome(pool, [{"temperature": 0.01}])
    assert max(later - earlier for earlier, later in pairwise(totals)) == step_tokens - 1


def test_a_useless_draft_model_is_soon_left_alone(tiny_model, tokens_read):
    options = drafting(tiny_model("deep-gpt2"), relative_cost=0.1)
    with ThreadedPool(tiny_model("deep"), **options) as pool:
        for token in range(20):
            outcome(pool, [{"temperature": 0, "max_tokens": 100}], {"prompt_token_ids": [token]})
            if token == 9:
                tokens_read.clear()
        assert 0 < len(tokens_read) < 20  # In 1,000 steps.


def test_the_cache_leaves_room_for_the_draft_models_weights_and_cache(tiny_model, monkeypatch):
    folder = tiny_model("deep")
    weights = (folder / "model.safetensors").stat().st_size

    def blocks(free, **options):
        monkeypatch.setattr(capacity, "free_memory", lambda: free)
        with ThreadedPool(folder, kv_cache_tokens=None, max_num_seqs=256, **options) as pool:
            return pool.living[0].kv_blocks

    alone = blocks(weights + 8_000_000)
    assert 20 < alone < 256 * 8
    assert blocks(2 * weights + 8_000_000, **drafting(folder)) == alone // 2
    assert blocks(weights + 8_000_000, **drafting(folder)) < alone // 2


@pytest.mark.parametrize(
    ("keys", "options", "named"),
    [
        ({"method": "draft_model"}, {}, "model: is needed"),
        ({"method": "ngram", "model": "m"}, {}, "model: applies only to the method draft_model"),
        ({"model": "m", "prompt_lookup_max": 9}, {}, "prompt_lookup_max: applies only"),
        ({"model": ""}, {}, "model: "),
        ({"model": "m"}, {"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"model": "m"}, {"device": "cuda"}, "backend native on device cuda runs no draft model"),
        ({"model": "m"}, {"backend": "vllm"}, "backend vllm"),
        ({"model": "m"}, {"replica_groups": [{}, {"backend": "jax"}]}, "group 1: .*backend jax"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(keys, options, named):
    with pytest.raises(InvalidParameterError, match=named):
        PoolConfig(speculative_config=keys, **options)


def test_models_that_do_not_fit_together_are_refused_by_name(model, tiny_model, tmp_path, caplog):
    other = shutil.copytree(model, tmp_path / "other")
    path = other / "tokenizer.json"
    swapped = {'"a":': '"?!":', '"b":': '"a":', '"?!":': '"b":'}
    text = path.read_text()
    for old, new in swapped.items():
        text = text.replace(old, new)
    path.write_text(text)
    broken = shutil.copytree(model, tmp_path / "broken")
    edit_json(broken / "config.json", architectures=["Unheard"])
    hybrid, llama = tiny_model("qwen3_5_text"), tiny_model("llama")
    for target, draft, options, named in [
        (model, other, {}, f"draft model {other}: tokenizer: .* is 'b', and the model's is 'a'"),
        (model, llama, {}, "vocab_size: is 211, and the model's"),
        (model, broken, {}, f"draft model {broken}: .*Unheard"),
        (llama, hybrid, {}, "qwen3_5_text has recurrent layers"),
        (hybrid, llama, {}, "cannot serve qwen3_5_text"),
        (
            llama,
            tiny_model("gpt2"),
            {"tensor_parallel_size": 6},
            "draft model .* 5 attention heads",
        ),
    ]:
        with pytest.raises(InvalidParameterError, match=named) as refusal:
            describe(target, **drafting(draft), **options)
        assert refusal.value.field == "speculative_config"
    assert "reads up to 41 tokens" in warnings_for(llama, caplog, **drafting(tiny_model("mistral")))
