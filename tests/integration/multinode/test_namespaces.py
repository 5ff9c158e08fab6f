"""The same faults, and a partition, on nodes that `ray start` joins across network namespaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# All links lie inside these namespaces, and there is no route out. Every process ends with them.
SANDBOX = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--map-root-user"]


def test_streams_survive_faults_and_a_partition():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "nft")))
    if not tools or subprocess.run([*SANDBOX, "nft", "list", "ruleset"]).returncode:
        pytest.skip("needs unshare, nsenter, ip, nft, and root or user namespaces")
    support = Path(__file__).parents[2] / "support"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    # The shell is process 1 there, and reaps the orphans.
    command = [
        *SANDBOX,
        "bash",
        "-c",
        '"$@"; exit',
        "bash",
        sys.executable,
        support / "namespaced.py",
    ]
    subprocess.run(command, check=True, timeout=560, env=environment)
