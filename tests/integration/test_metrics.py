import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import ray
import yaml
from models import SMOL
from processes import SAMPLEPOOL, wait_until
from prometheus_client.parser import text_string_to_metric_families

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.testing import kill_shard, make_tiny_model

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
[ALERTS] = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in ALERTS["rules"]}

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus is not installed",
)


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


def test_the_docs_list_every_metric_and_no_other(pool):
    pool.generate("Hello")
    served = re.findall(r"# TYPE samplepool:(\w+)", get(pool.status().metrics_port, "/metrics"))
    listed = re.findall(r"`([a-z]\w+)[`{]", "".join(first_cells(ROOT / "docs/metrics.md")))
    assert set(listed) == {name for name in served if not name.endswith("_created")}


def first_cells(path):
    return re.findall(r"^\|([^|]+)\| (?:counter|gauge|histogram) ", path.read_text(), re.MULTILINE)


@needs_prometheus
def test_promtool_objects_only_to_the_colon_of_vllms_names(pool):
    pool.generate("Hello")
    text = get(pool.status().metrics_port, "/metrics")
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    findings = {line.partition(" ")[2] for line in (result.stdout + result.stderr).splitlines()}
    assert findings == {"metric names should not contain ':'"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(*command, cwd):
    with subprocess.Popen(command, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.terminate()


class Prometheus:
    """Runs deploy/'s configuration, with other ports and a short interval."""

    def __init__(self, folder, ports, cleanup):
        shutil.copytree(ROOT / "deploy/prometheus", folder)
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        [job] = config["scrape_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self.port = free_port()
        address = f"--web.listen-address=127.0.0.1:{self.port}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        cleanup.enter_context(running("prometheus", address, *flags, cwd=folder))

    def values(self, query):
        """By pool. NaN is left out, since a panel draws nothing for it."""
        try:
            reply = get(self.port, f"/api/v1/query?{urlencode({'query': query})}")
        except (URLError, ConnectionError) as error:
            if isinstance(error, HTTPError) and error.code != 503:
                pytest.fail(f"{query}: {error.read().decode()}")
            return {}  # It is still starting.
        found = json.loads(reply)["data"]["result"]
        pairs = ((series["metric"]["pool"], float(series["value"][1])) for series in found)
        return {pool: value for pool, value in pairs if math.isfinite(value)}


@pytest.fixture(scope="module")
def watched(pool, tmp_path_factory):
    """A Prometheus, a pool that it watches, and what each query gave while a job ran as well."""
    folder, job_port = tmp_path_factory.mktemp("watched"), free_port()
    tiny = make_tiny_model(folder / "model")
    (folder / "in.jsonl").write_text('{"prompt": "Hello", "max_tokens": 50}\n' * 20_000)
    job = [*SAMPLEPOOL, "run", tiny, "-i", "in.jsonl", "-o", "out.jsonl", "--name", "job"]
    job += ["--metrics-port", str(job_port), "--max-num-seqs", "8"]
    job += ["--address", ray.get_runtime_context().gcs_address]
    with ExitStack() as cleanup:
        with running(*job, cwd=folder):
            options = {"tensor_parallel_size": 2, "metrics_port": free_port(), "name": "served"}
            ports = [job_port, options["metrics_port"]]
            prometheus = Prometheus(folder / "prometheus", ports, cleanup)
            served = cleanup.enter_context(Pool(tiny, **options))

            def both_at_work():
                served.generate(["Hello"] * 4, SamplingParams(max_tokens=8, ignore_eos=True))
                rate = "rate(samplepool:e2e_request_latency_seconds_count[1m]) > 0"
                return len(prometheus.values(rate)) == 2 and prometheus.values(DONE)

            wait_until(both_at_work, 120)
            snapshot = {query: prometheus.values(query) for query in QUERIES}
        yield prometheus, served, snapshot


def of_panel(target):
    return target["expr"].replace("$pool", ".*").replace("$__rate_interval", "1m")


def operands(rule):
    """A healthy pool meets no threshold, so `bool` makes each comparison return its verdict."""
    parts = re.split(r"\n(?:and|unless)(?: on \(.*?\))? ", rule.strip())
    return [re.sub(r" (>|<|==) ", r" \1 bool ", part) for part in parts]


DONE = 'samplepool:job_requests{state="done"} > 0'
QUERIES = [
    *(of_panel(target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())),
    *(operand for rule in RULES.values() for operand in operands(rule)),
    re.fullmatch(r"label_values\((.*), pool\)", DASHBOARD["templating"]["list"][1]["query"])[1],
]


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_alerts_returns_data(watched):
    _, _, snapshot = watched
    for query, pools in snapshot.items():
        assert set(pools) >= ({"job"} if "job_requests" in query else {"job", "served"}), query


@needs_prometheus
def test_counters_survive_a_restart_and_the_alerts_follow_the_pool_to_its_end(watched):
    prometheus, served, _ = watched

    def after_a_request():
        served.generate("Hello", SamplingParams(max_tokens=8, ignore_eos=True))
        families = text_string_to_metric_families(get(served.status().metrics_port, "/metrics"))
        samples = [x for family in families if family.type != "gauge" for x in family.samples]
        return {(x.name.removeprefix("samplepool:"), str(x.labels)): x.value for x in samples}

    before = after_a_request()
    kill_shard(served)
    wait_until(lambda: "served" in prometheus.values(RULES["SamplepoolNoReplica"]))
    after = after_a_request()
    rise = {key: after[key] - value for key, value in before.items()}
    assert min(rise.values()) == 0
    by_name = {name: value for (name, _), value in rise.items()}
    assert by_name["replica_restarts_total"] == 1
    assert by_name["generation_tokens_total"] == 8
    assert by_name["prefix_cache_queries_total"] == 5  # The driver counts these, from 0 each life.
    wait_until(lambda: prometheus.values("samplepool:replica_restarts_total").get("served") == 1)

    wait_until(lambda: "job" not in prometheus.values("samplepool:wanted_replicas"))
    assert not prometheus.values(RULES["SamplepoolGone"])
    served.close()
    pending = 'ALERTS{alertname="SamplepoolGone"}'
    assert list(wait_until(lambda: prometheus.values(pending))) == ["served"]
