"""Ray's private names: all are there in the tested Ray, and a missing one is named."""

from contextlib import ExitStack

import pytest
import ray

from samplepool import PoolError
from samplepool.cluster.runtime import ray_internals


def enter(context):
    with ExitStack() as stack:
        stack.enter_context(context)


def test_the_installed_ray_is_the_tested_one():
    assert ray.__version__.startswith(f"{ray_internals.TESTED_RAY}.")


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("ray._private.state.available_resources_per_node", ray_internals.free_resources_by_node),
        ("ray._private.services.find_gcs_addresses", ray_internals.heads_on_this_machine),
        ("ray._private.services.get_ray_address_from_environment", ray_internals.address_of_auto),
        ("ray._private.node.Node.start_log_monitor", ray_internals.start_bare_head),
        ("ray._common.constants.HEAD_NODE_RESOURCE_NAME", ray_internals.head_node_resource),
        (
            "ray._private.accelerators.TPUAcceleratorManager",
            lambda: ray_internals.count_accelerators("tpu"),
        ),
        (
            "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
            lambda: enter(ray_internals.staying_on_loopback()),
        ),
        (
            "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
            lambda: enter(ray_internals.without_uv_hook()),
        ),
        (
            "ray._private.ray_constants.NUM_REDIS_GET_RETRIES",
            lambda: enter(ray_internals.connecting_once()),
        ),
        (
            "ray._common.utils.reset_ray_address",
            lambda: enter(ray_internals.keeping_default_cluster()),
        ),
        (
            "ray._private.worker.print_to_stdstream",
            lambda: enter(ray_internals.printing_to_stderr()),
        ),
    ],
)
def test_a_name_that_is_gone_is_named_with_the_remedy(monkeypatch, name, use):
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it went on to start Ray"))
    with pytest.raises(PoolError, match=rf"lacks {name}.* pip install 'ray==2\.\d+\.\*'"):
        use()


def test_an_argument_that_is_gone_is_named(monkeypatch):
    def job_config(runtime_env=None):
        pytest.fail("it was called")

    monkeypatch.setattr(ray_internals, "JobConfig", job_config)
    with pytest.raises(PoolError, match="lacks the argument _client_job"):
        ray_internals.job_config(search_working_directory=True)


def test_a_job_whose_hook_adds_local_files_has_them_uploaded():
    job = ray_internals.job_config(search_working_directory=False)
    assert job._client_job
    job.set_runtime_env({"working_dir": "."})
    assert not job._client_job


def test_a_replaced_name_is_put_back():
    constants = ray._private.ray_constants
    usual = constants.ENABLE_RAY_CLUSTER
    with ray_internals.staying_on_loopback():
        assert constants.ENABLE_RAY_CLUSTER is False
    assert constants.ENABLE_RAY_CLUSTER is usual
