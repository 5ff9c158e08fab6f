"""Agent libraries, as they come, each finish a conversation with a tool against a real server.

scripts/test-agents runs them all. Otherwise those that are not installed are skipped.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import scripted_outputs
from live_server import KEY, NAME, Server

from samplepool.testing import make_tiny_model

PROGRAMS = Path(__file__).with_name("programs")
PYTHON = os.environ.get("AGENTS_PYTHON", sys.executable)
# For each program: the module that it needs, and how many conversations it has.
LIBRARIES = {
    "openai": ("openai", 2),
    "agents_sdk": ("agents", 2),
    "pydantic_ai": ("pydantic_ai", 2),
    "langchain": ("langchain_openai", 4),
    "litellm": ("litellm", 4),
    "inspect": ("inspect_ai", 1),
}
# Otherwise they send traces, ask for updates, and download lists of prices and features.
NO_OTHER_HOSTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "DO_NOT_TRACK": "1",
}
SCRIPTED = [
    "--tool-call-parser=hermes",
    "--reasoning-parser=qwen3",
    f"--register-logits-processors=forecaster={scripted_outputs.__file__}:forecaster",
    "--logits-processors=forecaster",
]
REAL = ["--temperature=0", "--thinking-token-budget=48", "--max-tokens=200", "--max-model-len=2048"]


def is_installed(module):
    script = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    return subprocess.run([PYTHON, "-c", script]).returncode == 0


@pytest.fixture(
    scope="module",
    params=["scripted", pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.long)],
)
def runs(request, tmp_path_factory):
    """Each installed library's process and its log. They run at once, and share the batch."""
    folder = tmp_path_factory.mktemp("agents")
    is_scripted = request.param == "scripted"
    model = make_tiny_model(folder / "model") if is_scripted else request.param
    flags = SCRIPTED if is_scripted else REAL
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(Server(model, folder, "--kv-cache-tokens=16384", *flags))
        server.ready()
        pointed = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
        started = {}
        for library in (name for name, (module, _) in LIBRARIES.items() if is_installed(module)):
            log = folder / f"{library}.log"
            process = subprocess.Popen(
                [PYTHON, PROGRAMS / f"with_{library}.py", NAME],
                env=os.environ | NO_OTHER_HOSTS | pointed,
                cwd=folder,
                stdout=cleanup.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            started[library] = process, log
        yield started
    assert "Traceback" not in server.log


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_finishes_a_conversation_with_a_tool(runs, library):
    if library not in runs:
        assert "AGENTS_PYTHON" not in os.environ, f"{PYTHON} lacks {library}"
        pytest.skip("needs an environment of its own: run scripts/test-agents")
    process, log = runs[library]
    assert process.wait() == 0, log.read_text()
    lines = log.read_text().splitlines()
    reports = [json.loads(x.removeprefix("REPORT ")) for x in lines if x.startswith("REPORT ")]
    assert len(reports) == LIBRARIES[library][1]
    for report in reports:
        assert report["cities"] == ["Paris"], report
        assert "17" in report["answer"], report  # Only the tool's result says that.
        assert "think>" not in report["answer"], report
