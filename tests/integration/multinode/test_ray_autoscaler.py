"""Ray's own autoscaler, whose fake provider starts nodes on this machine."""

import json
import subprocess
import sys
import textwrap

from job_cluster import JobCluster
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

PROGRAM = """
    import sys, time
    from concurrent.futures import ThreadPoolExecutor
    import ray
    from samplepool import Pool, SamplingParams

    def wait_for(nodes, replicas):
        deadline = time.monotonic() + 120
        while (found := (sum(x["Alive"] for x in ray.nodes()), states())) != (nodes, replicas):
            assert time.monotonic() < deadline, found
            time.sleep(0.2)

    def states():
        return [replica.state for replica in pool.status().replicas]

    options = dict(max_replicas=2, scale_up_delay=1, scale_down_delay=2, cpus_per_shard=1)
    options |= dict(max_num_seqs=2, kv_cache_tokens=1024, placement_timeout=120)
    options["logits_processors"] = {"slow": lambda *_: time.sleep(0.02)}
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logits_processors=["slow"])
    with Pool(sys.argv[1], address=sys.argv[2], **options) as pool, ThreadPoolExecutor() as threads:
        [expected] = pool.generate("Hi", params)
        wait_for(nodes=1, replicas=["healthy"])
        is_loaded = True
        prompts = iter(lambda: "Hi" if is_loaded else None, None)
        results = threads.submit(list, pool.generate_iter(prompts, params))
        try:
            wait_for(nodes=2, replicas=["healthy", "healthy"])
            while not pool.status().replicas[1].running:
                time.sleep(0.05)
        finally:
            is_loaded = False
        assert {repr(result.outputs) for result in results.result()} == {repr(expected.outputs)}
        wait_for(nodes=1, replicas=["healthy"])
        assert pool.status().replicas[0].restarts == 0
"""


def test_a_node_comes_under_load_and_goes_afterwards(model, tmp_path):
    worker = {"CPU": 1, "object_store_memory": 99_000_000}
    with JobCluster() as cluster:
        address = f"127.0.0.1:{cluster.port}"
        config = {
            "cluster_name": "fake",
            "max_workers": 1,
            "idle_timeout_minutes": 0.05,
            "provider": {
                # Ray's wheel lacks the file of defaults that the type fake_multinode reads.
                "type": "external",
                "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
                "gcs_address": address,
                "head_node_id": FAKE_HEAD_NODE_ID,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker, "node_config": {}, "max_workers": 1},
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        for stage in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        ):
            config[f"{stage}_commands"] = []
        (tmp_path / "cluster.json").write_text(json.dumps(config))
        cluster.start_head(
            f"--autoscaling-config={tmp_path / 'cluster.json'}",
            "--include-dashboard=false",
            RAY_FAKE_CLUSTER="1",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        )
        command = [sys.executable, "-c", textwrap.dedent(PROGRAM), model, address]
        ran = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr[-4000:]
