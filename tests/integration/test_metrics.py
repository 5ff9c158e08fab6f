import json
import shutil
import socket
import subprocess
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest
from models import SMOL
from processes import wait_until
from prometheus_client.parser import text_string_to_metric_families

from samplepool import InvalidParameterError, Pool, SamplingParams


def get(port, path):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=10) as reply:
        return reply.read().decode()


def scrape(pool):
    totals = {}
    for family in text_string_to_metric_families(get(pool.status().metrics_port, "/metrics")):
        for sample in family.samples:
            assert sample.labels["model_name"] == SMOL
            assert sample.labels["pool"] == 'a "quoted"\nname'
            name = sample.name.removeprefix("samplepool:")
            totals[name] = totals.get(name, 0) + sample.value
    return totals


def test_the_metrics_agree_with_the_results(pool):
    before = scrape(pool)
    results = pool.generate(
        ["One", "Two words"], SamplingParams(n=2, max_tokens=5, ignore_eos=True)
    )
    rise = {name: value - before.get(name, 0) for name, value in scrape(pool).items()}
    assert rise["generation_tokens_total"] == 20
    assert rise["prompt_tokens_total"] == 3
    assert rise["request_success_total"] == 4
    assert rise["inter_token_latency_seconds_count"] == 16
    assert rise["time_to_first_token_seconds_count"] == 2
    ttft = sum(result.metrics.time_to_first_token for result in results)
    assert rise["time_to_first_token_seconds_sum"] == pytest.approx(ttft)


def test_a_taken_port_is_refused_by_name(pool):
    with pytest.raises(InvalidParameterError, match="metrics_port: cannot listen"):
        Pool(SMOL, metrics_port=pool.status().metrics_port)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_a_real_prometheus_scrapes_the_pool(pool, tmp_path):
    pool.generate("Hello")
    targets = [{"targets": [f"127.0.0.1:{pool.status().metrics_port}"]}]
    job = {"job_name": "pool", "scrape_interval": "1s", "static_configs": targets}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def query():
        try:
            reply = get(port, "/api/v1/query?query=samplepool:generation_tokens_total")
        except (URLError, ConnectionError):
            return None
        return json.loads(reply)["data"]["result"]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            [series] = wait_until(query)
        finally:
            server.kill()
    assert float(series["value"][1]) == scrape(pool)["generation_tokens_total"] > 0
