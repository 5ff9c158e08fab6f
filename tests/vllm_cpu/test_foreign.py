"""vLLM's models, through a real pool."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from foreign_models import VOCABULARY
from models import oracle_greedy, oracle_logits
from safetensors.torch import load_file, save_file

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.pool import client_of
from samplepool.sampling import SamplingBatch, SamplingRequest, create_sampler
from samplepool.testing import kill_shard

PROMPTS = [tuple(range(3, 3 + length)) for length in (1, 57, 120)]
LONG = SamplingParams(seed=5, top_p=0.9, max_tokens=300, ignore_eos=True)


def generate(pool, prompts, params):
    return pool.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


def check_greedy(pool, folder):
    results = generate(pool, PROMPTS, SamplingParams(temperature=0, max_tokens=30))
    assert tokens(results) == [oracle_greedy(folder, prompt, 30) for prompt in PROMPTS]


@pytest.mark.parametrize(("name", "backend"), [("dense", "vllm"), ("wrapped", "auto")])
def test_vllm_gives_the_greedy_tokens_of_transformers(foreign_model, name, backend):
    with Pool(foreign_model(name), backend=backend) as pool:
        assert "vllm" in pool.status().replicas[0].device_kind
        check_greedy(pool, foreign_model(name))


def test_a_job_that_began_on_vllm_resumes_there_though_auto_now_has_the_model(
    foreign_model, tmp_path
):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"prompt": [3, 4]}))

    def run(options, on_progress):
        with (
            Job(InputSpec(str(source)), target, {}) as job,
            job.open_pool(options, lambda own: Pool(foreign_model("dense"), **own)) as pool,
        ):
            job.run(client_of(pool), on_progress)

    with pytest.raises(ZeroDivisionError):
        run({"backend": "vllm", "kv_cache_tokens": 512}, lambda _: 1 / 0)
    run({"kv_cache_tokens": 512}, lambda _: None)
    assert "vllm" in json.loads(target.read_text())["response"]["body"]["system_fingerprint"]


@pytest.fixture(scope="class")
def experts(foreign_model):
    options = {"tensor_parallel_size": 2, "kv_cache_tokens": 512, "max_num_batched_tokens": 50}
    options |= {"backend": "vllm"}
    with Pool(foreign_model("experts"), observers={"logits": lambda x, _: x}, **options) as pool:
        yield pool


class TestTwoShardsOfExperts:
    def test_greedy_tokens_are_those_of_transformers(self, experts, foreign_model):
        check_greedy(experts, foreign_model("experts"))

    def test_routed_experts_are_refused_by_name(self, experts):
        with pytest.raises(InvalidParameterError, match=r"^return_routed_experts: backend vllm"):
            generate(experts, PROMPTS, SamplingParams(return_routed_experts=True))

    def test_a_prompts_logprobs_are_those_of_transformers(self, experts, foreign_model):
        prompt = PROMPTS[2]
        [result] = generate(experts, [prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
        expected = oracle_logits(foreign_model("experts"), prompt).log_softmax(1)
        found = [result.prompt_logprobs[at][prompt[at]].logprob for at in range(1, len(prompt))]
        assert found == pytest.approx(expected[range(119), prompt[1:]].tolist(), abs=1e-4)

    def test_the_reference_sampler_draws_the_same_token_from_the_same_logits(self, experts):
        rng, reference = np.random.default_rng(0), create_sampler("reference")
        for seed in range(8):
            fields = {"seed": seed, "temperature": rng.uniform(0.3, 2), "max_tokens": 25}
            fields |= {"top_k": rng.choice([0, 9]), "top_p": rng.choice([1, 0.8]), "n": 2}
            observed = SamplingParams(**fields, ignore_eos=True, observers=["logits"])
            for output in generate(experts, PROMPTS[1:2], observed)[0].outputs:
                ids, params = output.token_ids, SamplingParams(**fields)
                rows = [SamplingRequest(params, (), ids[:at], output.index) for at in range(25)]
                batch = SamplingBatch.from_requests(rows, VOCABULARY)
                logits = np.array(output.observations["logits"], np.float32)
                assert reference.sample(logits, batch).token_ids.tolist() == ids

    def test_preempted_rows_go_on_with_the_same_tokens(self, experts):
        alone = [tokens(generate(experts, [prompt], LONG))[0] for prompt in PROMPTS]
        before = experts.status().preemptions
        assert tokens(generate(experts, PROMPTS, LONG)) == alone
        assert experts.status().preemptions > before

    def test_a_stream_survives_a_killed_shard(self, experts):
        [expected], received = tokens(generate(experts, PROMPTS[1:2], LONG)), []
        for number, chunk in enumerate(experts.stream({"prompt_token_ids": PROMPTS[1]}, LONG)):
            received += chunk.outputs[0].token_ids
            if number == 3:
                kill_shard(experts, shard=1)
        assert received == expected
        assert experts.status().replicas[0].restarts == 1
        assert not list(Path("/dev/shm").glob("*samplepool*"))


def test_a_row_with_broken_logits_fails_alone_and_spoils_no_block(foreign_model, tmp_path):
    folder = shutil.copytree(foreign_model("experts"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    params = SamplingParams(temperature=0, max_tokens=10)
    expected = [oracle_greedy(foreign_model("experts"), prompt, 10) for prompt in PROMPTS]
    unused = max(set(range(VOCABULARY)).difference(*PROMPTS, *expected))
    weights["model.embed_tokens.weight"][unused] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with Pool(folder, backend="vllm", kv_cache_tokens=640) as pool:
        *whole, broken = generate(pool, [*PROMPTS, (unused,) * 100], params)
        assert broken.error.code == "bad_logits"
        assert tokens(whole) == expected
        generate(pool, [(unused,) * 127] * 5, params)  # Now every block holds NaN.
        assert tokens(generate(pool, PROMPTS, params)) == expected


def test_an_architecture_that_vllm_lacks_too_is_refused_by_name(foreign_model, tmp_path):
    folder = shutil.copytree(foreign_model("dense"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["UnheardOfForCausalLM"], "model_type": "unheard_of"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidParameterError, match="cannot serve UnheardOfForCausalLM"):
        Pool(folder)
