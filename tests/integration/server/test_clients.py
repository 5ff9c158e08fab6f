"""Other people's clients, unmodified, against a real model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pydantic
import pytest
import torch
import yaml
from live_server import KEY, NAME
from models import SMOL, oracle_greedy, oracle_logits, tokenizer
from processes import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions.

PROGRAMS = Path(sys.executable).parent
BEES = [{"role": "user", "content": "What do bees eat? 🐝"}]


@pytest.fixture(scope="module")
def client(smol):
    # Strict validation holds every answer to OpenAI's own types.
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key=KEY, **options) as client:
        yield client


def test_the_model_is_listed_under_its_served_name(client):
    [listed] = client.models.list()
    assert (listed.id, listed.root, listed.max_model_len) == (NAME, SMOL, 8192)
    assert client.models.retrieve(NAME) == listed
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.models.retrieve("another")


def test_completions_of_texts_and_of_ids_are_those_of_transformers(client):
    texts = ["The capital of France is", "Bees make"]
    ids = [tokenizer(SMOL).encode(text) for text in texts]
    expected = [tokenizer(SMOL).decode(oracle_greedy(SMOL, tuple(one), 5)) for one in ids]
    asked = {"model": NAME, "temperature": 0, "max_tokens": 5, "n": 2}
    for prompts in (texts, ids):
        answer = client.completions.create(prompt=prompts, **asked)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in answer.choices] == [x for x in expected for _ in "12"]
        assert answer.usage.prompt_tokens == sum(map(len, ids))
        assert answer.usage.completion_tokens == 20
    # OpenAI's type for these chunks lacks the null finish_reason that its own server sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=KEY)
    stream = lenient.completions.create(prompt=ids[0], stream=True, **asked | {"n": 1})
    assert "".join(chunk.choices[0].text for chunk in stream) == expected[0]


def test_the_clients_own_joining_of_a_chat_stream_gives_the_whole_answer(client):
    asked = {"model": NAME, "seed": 3, "n": 2, "max_completion_tokens": 12}
    asked |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(messages=BEES, **asked)
    parts = [{"role": "user", "content": [{"type": "text", "text": BEES[0]["content"]}]}]
    usage = {"include_usage": True}
    with client.chat.completions.stream(messages=parts, stream_options=usage, **asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    cached = {"prompt_tokens_details"}
    assert streamed.usage.model_dump(exclude=cached) == whole.usage.model_dump(exclude=cached)
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.content, ours.logprobs) == (theirs.message.content, theirs.logprobs)
        assert ours.finish_reason == theirs.finish_reason
        assert {len(entry.top_logprobs) for entry in ours.logprobs.content} == {2}


def test_a_pydantic_model_comes_back_parsed(client):
    class Verdict(pydantic.BaseModel):
        edible: bool

    answer = client.chat.completions.parse(
        model=NAME, messages=BEES, response_format=Verdict, temperature=0, max_tokens=40
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_tokens_are_those_of_the_models_tokenizer(client, smol):
    def post(path, **body):
        return client.post(f"{smol.url}{path}", body={"model": NAME, **body}, cast_to=object)

    ours, text = tokenizer(SMOL), "Café 🐝<|im_end|>" * 1500
    answer = post("/tokenize", prompt=text, return_token_strs=True)
    assert (answer["tokens"], answer["token_strs"]) == (ours.encode(text), ours.tokenize(text))
    assert answer["count"] == len(answer["tokens"]) > answer["max_model_len"] == 8192
    assert post("/detokenize", tokens=answer["tokens"]) == {"prompt": text}
    for opens in (True, False):
        expected = ours.apply_chat_template(BEES, add_generation_prompt=opens)["input_ids"]
        assert post("/tokenize", messages=BEES, add_generation_prompt=opens)["tokens"] == expected


def test_errors_become_the_clients_own_exceptions(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(
            model=NAME, prompt="a", top_p=2, extra_headers={"X-Request-Id": "mine"}
        )
    assert (caught.value.param, caught.value.request_id) == ("top_p", "mine")


def run(command, folder):
    homes = dict.fromkeys(("HF_DATASETS_CACHE", "VLLM_CONFIG_ROOT"), str(folder))
    environment = {**os.environ, **homes, "OPENAI_API_KEY": KEY, "VLLM_NO_USAGE_STATS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
    program, *arguments = command.split()
    done = subprocess.run(
        [PROGRAMS / program, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_our_metrics_agree_with_vllms_benchmark(smol, tmp_path):
    names = ["prompt_tokens_total", "generation_tokens_total"]
    names += [f"time_to_first_token_seconds_{part}" for part in ("sum", "count")]
    before = [smol.metric(name) for name in names]
    run(
        f"vllm bench serve --base-url {smol.url} --model {SMOL} --served-model-name {NAME} "
        "--top-k 8 --top-p 0.5 --dataset-name random "
        "--random-input-len 128 --random-output-len 16 --num-prompts 12 --max-concurrency 4 "
        "--save-result --result-filename figures.json",
        tmp_path,
    )
    read, written, seconds, count = (smol.metric(n) - x for n, x in zip(names, before, strict=True))
    theirs = json.loads((tmp_path / "figures.json").read_text())
    print(f"Mean TTFT: {theirs['mean_ttft_ms']:.1f} ms by vLLM, {seconds / count * 1000:.1f} ours")
    assert (theirs["completed"], theirs["failed"], count) == (12, 0, 12)
    assert theirs["total_input_tokens"] == read == pytest.approx(12 * 128, abs=12)
    assert theirs["total_output_tokens"] == written == 12 * 16
    assert 0.85 * theirs["mean_ttft_ms"] < seconds / count * 1000 < theirs["mean_ttft_ms"]


QUESTIONS = [
    {"question": "The capital of France is", "options": ["Paris", "a café in Rome"], "answer": 0},
    {"question": "Bees 🐝 make", "options": ["steel girders", "honey"], "answer": 1},
    {"question": "One, two, three,", "options": ["four", "purple"], "answer": 0},
]


def test_lm_eval_gets_the_likelihoods_and_texts_of_transformers(smol, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "options"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{options[answer]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.dump({"task": name, **common, **task}))
    run(
        f"lm_eval --model local-completions --model_args model={NAME},tokenizer={SMOL},"
        f"base_url={smol.url}/v1/completions --include_path . --tasks choose,write "
        "--batch_size 4 --log_samples --output_path results",
        tmp_path,
    )
    chosen, written = (
        [json.loads(line) for line in next(tmp_path.rglob(f"samples_{name}_*")).open()]
        for name in tasks
    )
    ours, errors = tokenizer(SMOL), []
    for entry, choices, text in zip(QUESTIONS, chosen, written, strict=True):
        context = ours.encode(entry["question"])
        for option, (found, is_greedy) in zip(
            entry["options"], choices["filtered_resps"], strict=True
        ):
            ids = ours.encode(f"{entry['question']} {option}")
            logprobs = oracle_logits(SMOL, ids).log_softmax(-1)[len(context) - 1 : -1]
            targets = torch.tensor(ids[len(context) :])
            errors.append(abs(float(found) - logprobs.gather(1, targets[:, None]).sum().item()))
            assert str(is_greedy) == str(torch.equal(logprobs.argmax(-1), targets))
        greedy = ours.decode(oracle_greedy(SMOL, tuple(context), 6))
        assert text["filtered_resps"] == [greedy.partition(".")[0]]
    print(f"The largest difference in log-likelihood is {max(errors):.1e}")
    assert max(errors) < 1e-3


def test_a_client_is_told_when_the_drain_timeout_cuts_its_request(client, smol):
    """This comes last, since it stops the server."""
    endless = {"max_tokens": 8000, "ignore_eos": True}
    stream = client.chat.completions.create(
        model=NAME, messages=BEES, stream=True, extra_body=endless
    )
    with smol.send({"prompt": "a", **endless}) as whole:
        wait_until(lambda: smol.metric("num_requests_running") == 2)
        smol.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the pool is closed"):
            list(stream)
        assert whole.recv(12) == b"HTTP/1.1 503"
    assert smol.process.wait(20) == 0
    assert "Cutting 2 requests short" in smol.log
