"""`samplepool run` under the real `ray job submit`."""

import http.client
import ipaddress
import subprocess
from contextlib import closing, suppress

import psutil
from job_cluster import RAY, JobCluster, family, kill_node, listens
from job_runs import responses, run_job, write_lines
from processes import SAMPLEPOOL, wait_until

from samplepool import Pool
from samplepool.testing import make_tiny_model

# On the worker node it stops in mid-text, so the node is sure to die with requests under way.
STALL = """
import os, pathlib, time

def stall(logits, rows):
    if "STALL_NOTICE" in os.environ and len(rows[0].output_token_ids) == 10:
        pathlib.Path(os.environ["STALL_NOTICE"]).touch()
        time.sleep(600)
"""


def listening(*nodes):
    for process in (process for node in nodes for process in family(node)):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address


def test_a_submitted_job_loses_a_node_and_gives_the_same_responses(tmp_path):
    model, upload = make_tiny_model(tmp_path / "model"), tmp_path / "upload"
    upload.mkdir()
    (upload / "stall.py").write_text(STALL)
    source = write_lines(upload / "in.jsonl", [{"prompt": f"row {n}"} for n in range(60)])
    job = [*SAMPLEPOOL, "run", model, "-i", "in.jsonl", "-o", tmp_path / "out", "--seed=1"]
    job += ["--max-tokens=30", "--ignore-eos", "--data-parallel-size=2", "--max-num-seqs=8"]
    job += ["--register-logits-processors=stall=stall.py:stall", "--logits-processors=stall"]
    job += ["--heartbeat-timeout=8", "--placement-timeout=40"]

    with JobCluster() as cluster:
        head = cluster.start_head()
        worker = cluster.start_worker(STALL_NOTICE=str(tmp_path / "stalled"))
        with Pool(model) as pool:
            run_job(pool, source, tmp_path / "expected", {"max_tokens": 30, "ignore_eos": True}, 1)
        wait_until(lambda: all(map(listens, [cluster.dashboard_port, cluster.agent_port])), 120)
        with closing(http.client.HTTPConnection("127.0.0.1", cluster.dashboard_port)) as stranger:
            stranger.request("GET", "/api/jobs/")
            assert stranger.getresponse().status == 401

        command = [RAY, "job", "submit", f"--address=http://127.0.0.1:{cluster.dashboard_port}"]
        command += [f"--working-dir={upload}", "--", *job]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        submit = cluster.enter_context(subprocess.Popen(command, env=cluster.environment, **output))
        cluster.callback(submit.kill)
        wait_until(lambda: (tmp_path / "stalled").exists() or submit.poll() is not None, 180)
        addresses = set(listening(head, worker))
        kill_node(worker)
        logs, _ = submit.communicate(timeout=180)

    assert (submit.returncode, (tmp_path / "stalled").exists()) == (0, True), logs
    assert {address.is_loopback for address in addresses} == {True}
    for line in ("Sampling: 0/60 done, 0 failed\n", "is lost", "60 requests, 0 failed; 1800"):
        assert line in logs
    found, expected = (responses((tmp_path / name).read_bytes()) for name in ("out", "expected"))
    assert found == expected
