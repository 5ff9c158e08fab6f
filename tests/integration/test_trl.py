"""`samplepool.trl`, under TRL's real GRPOTrainer."""

import hashlib
import json
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from family_folders import save_with_tokenizer
from models import SMOL, load
from processes import wait_until

from samplepool import InvalidParameterError, Pool, PoolError
from samplepool.testing import kill_shard, make_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"
TEXTS = ["one", "two and", "three or so", "four"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
# Rounding in float32 gives 5e-5 at most on these models.
TOLERANCE = 1e-3


@pytest.fixture(autouse=True)
def quiet_trainer(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tiny_pool(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("trl") / "model")
    with Pool(folder, max_loras=1, name="trl") as pool:
        yield pool


def tiny_trainer(pool, folder, *, prompts=TEXTS, extras=None, sleep_level=0, **settings):
    """`extras` are for the trainer itself, and `settings` for its config."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from samplepool.trl import rollout_func

    def mean_id(completion_ids, **_):
        return [sum(ids) / len(ids) for ids in completion_ids]

    defaults = {
        "max_steps": 2,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 8,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    dataset = Dataset.from_dict({"prompt": prompts})
    return GRPOTrainer(
        **{"model": pool and pool.model, **(extras or {})},
        args=GRPOConfig(str(folder), **{**defaults, **settings}),
        train_dataset=dataset,
        eval_dataset=dataset.select([0, 0]),
        reward_funcs=mean_id,
        rollout_func=rollout_func(pool, sleep_level=sleep_level),
    )


def with_lora(**options):
    from peft import LoraConfig

    return {"peft_config": LoraConfig(r=4, target_modules="all-linear", **options)}


class Watched:
    """Records a trainer's rollouts, and how far their logprobs are from those in its loss."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.rollouts = {"train": [], "eval": []}
        self._gaps = []
        self._rollout = trainer.rollout_func
        self._loss = trainer.compute_loss
        self._logprobs = trainer._get_per_token_logps_and_entropies
        trainer.rollout_func = self._record_rollout
        trainer.compute_loss = self._record_inputs
        trainer._get_per_token_logps_and_entropies = self._record_gaps

    @property
    def gaps(self):
        return torch.cat(self._gaps)

    def completions(self, mode):
        return [tuple(ids) for rollout in self.rollouts[mode] for ids in rollout["completion_ids"]]

    def _record_rollout(self, prompts, trainer):
        rollout = self._rollout(prompts, trainer)
        self.rollouts["train" if trainer.model.training else "eval"].append(rollout)
        return rollout

    def _record_inputs(self, model, inputs, **options):
        self._inputs = inputs
        return self._loss(model, inputs, **options)

    def _record_gaps(self, *arguments, **options):
        computed = self._logprobs(*arguments, **options)
        gaps = (computed[0].detach() - self._inputs["sampling_per_token_logps"]).abs()
        self._gaps.append(gaps[self._inputs["completion_mask"].bool()])
        return computed


def digest(model):
    hashed = hashlib.sha256()
    for tensor in model.state_dict().values():
        hashed.update(tensor.numpy())
    return hashed.hexdigest()


def count_calls(monkeypatch, pool, method):
    """The list of the versions that `method` gets from now on."""
    versions = []
    original = getattr(pool, method)

    def counted(*arguments, **options):
        versions.append(options["version"])
        return original(*arguments, **options)

    monkeypatch.setattr(pool, method, counted)
    return versions


def test_rollouts_follow_the_trainers_weights_and_repeat_after_a_resume(
    tiny_pool, tmp_path, monkeypatch
):
    # Two rounds a step, all of one prompt, so that only their seeds tell completions apart.
    settings = {"prompts": CHATS[:1] * 4, "gradient_accumulation_steps": 2}
    settings |= {"steps_per_generation": 1, "temperature": 1.3, "top_p": 0.9}
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    pushes = count_calls(monkeypatch, tiny_pool, "update_weights")
    whole = Watched(tiny_trainer(tiny_pool, tmp_path, **settings, **saving))
    whole.trainer.train()
    assert pushes == ["step-0", "step-1", "step-2"]
    assert whole.gaps.max() < TOLERANCE
    assert len(set(whole.completions("train") + whole.completions("eval"))) == 32

    resumed = Watched(tiny_trainer(tiny_pool, tmp_path, **settings, sleep_level=2))
    resumed.trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert resumed.rollouts["train"] == whole.rollouts["train"][2:]
    assert digest(resumed.trainer.model) == digest(whole.trainer.model)
    resumed.trainer.evaluate()
    resumed.trainer.evaluate()
    assert resumed.rollouts["eval"] == whole.rollouts["eval"][2:] * 2
    assert tiny_pool.status().asleep
    tiny_pool.wake_up()


@pytest.mark.long
@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe_text"])
def test_rollouts_follow_a_mixture_of_experts_and_an_adapter_on_its_experts(name, tmp_path):
    folder = save_with_tokenizer(name, tmp_path / "model")
    adapter = with_lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    # Qwen's class would add a padding token that the tiny embedding lacks.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
    with Pool(folder, max_loras=1) as pool:
        for extras in ({}, adapter):
            extras = extras | {"model": load(folder, torch.float32), "processing_class": tokenizer}
            watched = Watched(tiny_trainer(pool, tmp_path, extras=extras, max_steps=3))
            before = digest(watched.trainer.model)
            watched.trainer.train()
            assert digest(watched.trainer.model) != before
            assert watched.gaps.max() < TOLERANCE


@pytest.mark.long
def test_steps_and_seeds_differ_though_the_weights_do_not(tiny_pool, tmp_path):
    completions = []
    for seed in (1, 2):
        trainer = tiny_trainer(tiny_pool, tmp_path, prompts=["a"] * 2, learning_rate=0, seed=seed)
        watched = Watched(trainer)
        trainer.train()
        completions += watched.completions("train")
    assert len(set(completions)) == 16


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"], "use_rslora": True}])
def test_an_adapter_is_pushed_each_step_and_its_base_once(
    tiny_pool, tmp_path, monkeypatch, options
):
    other_base = str(make_tiny_model(tmp_path / "base", seed=5))
    weights = count_calls(monkeypatch, tiny_pool, "update_weights")
    adapters = count_calls(monkeypatch, tiny_pool, "load_lora")
    extras = {"model": other_base, **with_lora(**options)}
    watched = Watched(tiny_trainer(tiny_pool, tmp_path, extras=extras, max_steps=3))
    watched.trainer.train()
    assert weights == ["step-0"]
    assert adapters == ["step-0", "step-1", "step-2"]
    assert watched.gaps.max() < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True])
def test_a_change_within_a_step_is_pushed_whoever_made_it(tiny_pool, tmp_path, lora):
    trainer = tiny_trainer(tiny_pool, tmp_path, extras=with_lora() if lora else None)
    watched = Watched(trainer)
    trainer.evaluate()
    # As load_best_model_at_end does.
    changed = {name: tensor * 1.1 + 0.01 for name, tensor in trainer.model.state_dict().items()}
    trainer.model.load_state_dict(changed)
    trainer.evaluate()
    tiny_pool.update_weights(tiny_pool.model, version="step-0")
    trainer.evaluate()
    if lora:
        tiny_pool.unload_lora("trl")
        trainer.evaluate()
    assert watched.rollouts["eval"][0] != watched.rollouts["eval"][2]
    assert watched.gaps.max() < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("prompts", [TEXTS, CHATS], ids=["texts", "chats"])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1, "repetition_penalty": 1.5},
        {"top_p": 1e-6, "chat_template_kwargs": {"greeting": "Hello"}},
        {"min_p": 1.0, "max_completion_length": 3},
        {"generation_kwargs": {"do_sample": False, "max_new_tokens": 12, "use_cache": True}},
        {"top_k": 1, "generation_kwargs": {"suppress_tokens": list(range(1, 200))}},
        {"top_k": 1, "generation_kwargs": {"bad_words_ids": [[id_] for id_ in range(1, 200)]}},
        {"top_k": 1, "ends": list(range(100))},
        {"top_k": 1, "ends": list(range(100)), "generation_kwargs": {"min_new_tokens": 4}},
    ],
    ids=lambda settings: "-".join([*settings, *settings.get("generation_kwargs", ())]),
)
def test_settings_that_leave_one_token_give_what_trl_itself_generates(
    tiny_pool, tmp_path, prompts, settings
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = dict(settings)
    model = AutoModelForCausalLM.from_pretrained(tiny_pool.model)
    model.generation_config.eos_token_id = settings.pop("ends", 0)
    tokenizer = AutoTokenizer.from_pretrained(tiny_pool.model, padding_side="left")
    tokenizer.chat_template = "{{ greeting }}!" + tokenizer.chat_template
    extras = {"model": model, "processing_class": tokenizer}
    trainer = tiny_trainer(tiny_pool, tmp_path, extras=extras, **settings)
    trainer.model.eval()
    ours = trainer._generate(prompts)
    trainer.rollout_func = None
    assert ours[:2] == trainer._generate(prompts)[:2]


@pytest.mark.long
def test_generation_kwargs_take_vllms_names_and_replace_the_end_tokens(tiny_pool, tmp_path):
    def completions(**generation_kwargs):
        trainer = tiny_trainer(tiny_pool, tmp_path, generation_kwargs=generation_kwargs)
        return trainer._generate(TEXTS)

    assert set(completions(structured_outputs={"choice": ["yes", "no"]})[3]) <= {"yes", "no"}
    assert completions(allowed_token_ids=[0])[1] == [[0]] * 4
    assert completions(allowed_token_ids=[0], eos_token_id=7)[1] == [[0] * 8] * 4
    assert completions(allowed_token_ids=[0], ignore_eos=True, max_tokens=2)[1] == [[0, 0]] * 4
    assert completions(allowed_token_ids=[7], stop_token_ids=[7])[1] == [[7]] * 4


@pytest.mark.long
def test_what_a_pool_cannot_do_is_refused_by_name_and_changes_nothing(tiny_pool, tmp_path):
    from samplepool.trl import rollout_func

    def refused(match, prompts=TEXTS, attributes=None, **options):
        trainer = tiny_trainer(tiny_pool, tmp_path, **options)
        vars(trainer).update(attributes or {})
        with pytest.raises(InvalidParameterError, match=match):
            trainer.rollout_func(prompts, trainer)

    tiny_pool.update_weights(tiny_pool.model, version="untouched")
    refused("'image'", [[{"role": "user", "content": [{"type": "image", "image": None}]}]])
    refused("'num_beams'", generation_kwargs={"num_beams": 2})
    refused("'seed'", generation_kwargs={"seed": 2})
    refused("top_p", top_p=0.0)
    refused("use_dora", extras=with_lora(use_dora=True))
    # These need a GPU, or a template with tools, to be set up in earnest.
    refused("tools", attributes={"tools": [print]})
    refused("use_vllm", attributes={"use_vllm": True})
    refused("FSDP", attributes={"is_fsdp_enabled": True})
    refused("main process", attributes={"rollout_func": rollout_func(None)})
    merged = tiny_trainer(tiny_pool, tmp_path, extras=with_lora())
    merged.model.merge_adapter()
    with pytest.raises(InvalidParameterError, match="adapter merged"):
        merged.rollout_func(TEXTS, merged)
    assert tiny_pool.status().weight_version == "untouched"
    with Pool(tiny_pool.model) as plain:
        attributes = {"rollout_func": rollout_func(plain)}
        refused("max_loras=1", attributes=attributes, extras=with_lora())
        assert plain.status().weight_version is None
    with pytest.raises(InvalidParameterError, match="pool"):
        rollout_func(tiny_pool.model)
    with pytest.raises(InvalidParameterError, match="sleep_level"):
        rollout_func(tiny_pool, sleep_level=3)


@contextmanager
def once_running(pool, action):
    """Calls `action` on another thread, with the pool paused in the midst of some requests."""

    def interrupt():
        deadline = time.monotonic() + 120
        while not pool.status().running:
            assert time.monotonic() < deadline
            time.sleep(0.002)
        pool.pause()
        try:
            assert pool.status().running
            action()
        finally:
            pool.resume()

    with ThreadPoolExecutor(1) as thread:
        interruption = thread.submit(interrupt)
        try:
            yield
        finally:
            interruption.result()


@pytest.mark.long
def test_a_rollout_that_fails_is_aborted_or_mixes_weights_raises(tiny_pool, tmp_path):
    endless = {"ignore_eos": True, "max_tokens": 1500}
    trainer = tiny_trainer(tiny_pool, tmp_path, generation_kwargs=endless)
    other = make_tiny_model(tmp_path / "other", seed=9)
    actions = {
        "was aborted": lambda: tiny_pool.pause(in_flight="abort"),
        "changed the pool's weights": lambda: tiny_pool.update_weights(other, in_flight="continue"),
    }
    for message, action in actions.items():
        with pytest.raises(PoolError, match=message), once_running(tiny_pool, action):
            trainer.rollout_func(TEXTS, trainer)

    dead_end = {"allowed_token_ids": [7], "bad_words_ids": [[7, 7]]}
    trainer = tiny_trainer(tiny_pool, tmp_path, generation_kwargs=dead_end)
    with pytest.raises(PoolError, match="index 0 failed with"):
        trainer.train()


def train_as_one_of_two(model, folder):
    """Run under torchrun. The main process connects to the test's pool, and the other has none."""
    from accelerate import PartialState

    from samplepool.trl import rollout_func

    state = PartialState(cpu=True)
    pool = Pool.connect("trl") if state.is_main_process else None
    options = {"extras": {"model": model}, "per_device_train_batch_size": 2}
    watched = Watched(tiny_trainer(pool, folder, **options))
    watched.trainer.train()
    watched.trainer.rollout_func = rollout_func(pool)
    watched.trainer.args.generation_kwargs = {"num_beams": 2}
    with pytest.raises(InvalidParameterError, match="num_beams"):
        watched.trainer.train()
    report = {"rollouts": watched.rollouts["train"], "gap": watched.gaps.max().item()}
    Path(folder, f"{state.process_index}.json").write_text(json.dumps(report))
    state.destroy_process_group()


@pytest.mark.long
def test_two_processes_share_the_rollouts_of_one_and_its_errors(tiny_pool, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=":")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, __file__, tiny_pool.model, tmp_path], check=True, timeout=400)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert max(first["gap"], second["gap"]) < TOLERANCE

    alone = Watched(tiny_trainer(tiny_pool, tmp_path, max_steps=1))
    alone.trainer.train()
    for name, values in alone.rollouts["train"][0].items():
        assert first["rollouts"][0][name] + second["rollouts"][0][name] == values


def run_example(folder, lora, shards, lose_shard_at=None):
    """Returns the rollouts, a digest of the final weights, and each step's reward."""
    make_trainer = runpy.run_path(str(EXAMPLE))["make_trainer"]
    with Pool(SMOL, tensor_parallel_size=shards, max_loras=int(lora)) as pool:
        trainer = make_trainer(pool, str(folder), lora, steps=8)
        rollout = trainer.rollout_func

        def lose_shard():
            kill_shard(pool, shard=1)
            wait_until(lambda: pool.status().replicas[0].restarts, 120)

        def disturbed(prompts, trainer):
            if trainer.state.global_step != lose_shard_at:
                return rollout(prompts, trainer)
            with once_running(pool, lose_shard):
                return rollout(prompts, trainer)

        trainer.rollout_func = disturbed
        watched = Watched(trainer)
        trainer.train()
        assert pool.status().replicas[0].restarts == (lose_shard_at is not None)
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    gaps = watched.gaps
    print(f"\nrewards {[round(reward, 3) for reward in rewards]}")
    print(f"logprob gap over {len(gaps)} tokens: mean {gaps.mean():.1e}, max {gaps.max():.1e}")
    assert gaps.max() < TOLERANCE
    return watched.rollouts, digest(trainer.model), rewards


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_example_learns_the_same_on_another_split_that_loses_a_shard(tmp_path, lora):
    rollouts, weights, rewards = run_example(tmp_path, lora, shards=1)
    assert rewards[-1] > rewards[0] + 0.3
    assert run_example(tmp_path, lora, shards=2, lose_shard_at=3) == (rollouts, weights, rewards)


if __name__ == "__main__":
    train_as_one_of_two(*sys.argv[1:])
