import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from models import SMOL
from processes import SAMPLEPOOL

from samplepool import SamplingParams
from samplepool.cluster.checks.devices import check_cluster
from samplepool.cluster.config import PoolConfig
from samplepool.sampling.conformance.cases import CASES


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", SMOL, "hi", "--top-p", "2"], "top_p"),
        (["generate", SMOL, "hi", "--top-k", "many"], "--top-k"),
        (["generate", SMOL, "hi", "--topk", "1"], "--topk"),
        (["generate", SMOL, "hi", "--logprobs", "999"], "logprobs"),
        (["generate", SMOL, "hi", "--logit-bias", "5=1"], "logit_bias: should be JSON"),
        (["generate", SMOL, "hi", "--register-observers", "entropy"], "NAME=MODULE:FUNCTION"),
        (["generate", SMOL, "hi", "--register-observers", "e=no.py:f"], "cannot register 'e'"),
        (["generate", SMOL, "hi", "--speculative-config", '{"method": "eagle"}'], "method"),
        (["check", "--device", "abacus"], "abacus"),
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


def test_every_kind_of_flag_reaches_the_request():
    plugins = Path(__file__).parents[2] / "examples" / "plugins.py"
    flags = {
        "register-logits-processors": f"no_repeats={plugins}:no_repeated_ngrams",
        "register-observers": f"entropy={plugins}:entropy",
        "logits-processors": '{"name": "no_repeats", "args": {"size": 1}}',
        "observers": "entropy",
        "structured-outputs": '{"regex": "( [a-z]+)+"}',
        "logit-bias": '{"260": 100}',
        "bad-words": "cat",
        "speculative-config": "{}",
        "logprobs": 2,
        "min-tokens": 16,
    }
    command = [*SAMPLEPOOL, "generate", SMOL, "Hi", "--json"]
    result = json.loads(subprocess.check_output(command + [f"--{k}={v}" for k, v in flags.items()]))
    [output] = result["outputs"]
    assert re.fullmatch("( [a-z]+)+ ?", output["text"])
    assert (output["token_ids"][0], len(set(output["token_ids"]))) == (260, 16)
    assert len(output["observations"]["entropy"]) == len(output["logprobs"]) == 16
    assert output["logprobs"][0]["260"]["decoded_token"] == " the"
    assert SamplingParams(**result["params"]).bad_words == ("cat",)


def test_plugins_are_found_as_python_would_find_them(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "near.py").write_text("def see(logits, rows): return ['near'] * len(rows)")
    (tmp_path / "far" / "sibling.py").write_text("def word(): return 'far'")
    (tmp_path / "far" / "mine.py").write_text("import sibling\nsee = lambda *_: [sibling.word()]")
    flags = ["--register-observers=a=near:see", "--register-observers=b=far/mine.py:see"]
    flags += ["--observers=a", "--observers=b", "--max-tokens=1", "--json"]
    command = [sys.executable, "-P", *SAMPLEPOOL[1:], "generate", SMOL, "Hi", *flags]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert result["outputs"][0]["observations"] == {"a": ["near"], "b": ["far"]}


def test_check_passes_here_and_on_a_clusters_nodes(pool):
    lines = subprocess.check_output([*SAMPLEPOOL, "check"], text=True).splitlines()
    passes = f"{len(CASES)} of {len(CASES)} cases pass"
    assert lines == [f"local, cpu: {passes}", f"local, cpu in 3 slices: {passes}"]
    [findings] = dict(check_cluster("auto", "cpu")).values()
    assert [[verdict.problem for verdict in x] for x in findings.values()] == [
        [None] * len(CASES)
    ] * 2


def test_check_names_the_cases_that_fail():
    sabotage = "import samplepool.sampling.primitives as r; r.UNIT_MASS *= 1.01"
    script = f"{sabotage}; from samplepool.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "check"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "FAILED logprobs: row 0: logprobs is" in done.stdout


def test_text_that_the_locale_lacks_is_escaped_and_not_lost():
    command = [*SAMPLEPOOL, "generate", SMOL, "café", "--max-tokens=1", "--temperature=0"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"caf\xe9")


@pytest.mark.parametrize("command", ["generate", "run"])
def test_help_spells_out_a_flag_for_every_option(command):
    narrow = {**os.environ, "COLUMNS": "80"}
    words = subprocess.check_output([*SAMPLEPOOL, command, "--help"], env=narrow, text=True).split()
    names = [*SamplingParams.model_fields, *PoolConfig.model_fields]
    names.remove("answer_format")  # Only a chat fills it in.
    assert [name for name in names if f"--{name.replace('_', '-')}" not in words] == []
