import json
import os
import subprocess

import pytest
from models import SMOL
from processes import SAMPLEPOOL

from samplepool import SamplingParams
from samplepool.cluster.config import PoolConfig


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", SMOL, "hi", "--top-p", "2"], "top_p"),
        (["generate", SMOL, "hi", "--top-k", "many"], "--top-k"),
        (["generate", SMOL, "hi", "--topk", "1"], "--topk"),
        (["generate", SMOL, "hi", "--logprobs", "1"], "logprobs: not supported"),
        (["generate", SMOL, "hi", "--device", "\x1b[31m"], "device"),
        (["generate", SMOL, "hi", "--config", "missing.yaml"], "missing.yaml"),
        (["generate", SMOL, "hi", "--config", "typo.yaml"], "did you mean tensor_parallel_size"),
        (["generate", SMOL, "hi", "--config", "twice.yaml"], "top_k: is given twice"),
        (["generate", SMOL], "prompts"),
        (["generate", "./no/such/folder", "hi"], "not a folder"),
        (["run", SMOL, "-i", "missing.jsonl", "-o", "out.jsonl"], "missing.jsonl"),
        (["run", SMOL, "-i", "typo.yaml", "-o", "no/such/out.jsonl"], "output"),
    ],
)
def test_a_mistake_gives_one_clear_line_and_status_2(arguments, cause, tmp_path):
    (tmp_path / "typo.yaml").write_text("tensor_paralel_size: 2")
    (tmp_path / "twice.yaml").write_text("top_k: 1\ntop-k: 2")
    done = subprocess.run([*SAMPLEPOOL, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert line.isprintable()
    assert cause.lower() in line.lower()


def test_json_output_holds_the_pools_own_results(pool):
    flags = ["--json", "--chat", "--seed=3", "--n=2", "--stop=.", "--stop=!", "--ignore-eos"]
    printed = subprocess.check_output([*SAMPLEPOOL, "generate", SMOL, "Hi", "Bye", *flags])
    params = SamplingParams(seed=3, n=2, stop=[".", "!"], ignore_eos=True)
    results = pool.chat([[{"role": "user", "content": text}] for text in ("Hi", "Bye")], params)
    for line, result in zip(map(json.loads, printed.splitlines()), results, strict=True):
        assert SamplingParams(**line["params"]) == params
        assert [output["text"] for output in line["outputs"]] == [o.text for o in result.outputs]


def test_text_that_the_locale_lacks_is_escaped_and_not_lost():
    command = [*SAMPLEPOOL, "generate", SMOL, "café", "--max-tokens=1", "--temperature=0"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"caf\xe9")


@pytest.mark.parametrize("command", ["generate", "run"])
def test_help_spells_out_a_flag_for_every_option(command):
    narrow = {**os.environ, "COLUMNS": "80"}
    words = subprocess.check_output([*SAMPLEPOOL, command, "--help"], env=narrow, text=True).split()
    names = [*SamplingParams.model_fields, *PoolConfig.model_fields]
    assert [name for name in names if f"--{name.replace('_', '-')}" not in words] == []
