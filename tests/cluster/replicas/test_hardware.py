"""What a group's options come to on clusters that this machine cannot provide."""

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.replicas import hardware
from samplepool.cluster.replicas.tpu_slices import whole_slices
from samplepool.workers.cuda.description import NativeCuda

GPUS, CHIPS = {"CPU": 8, "GPU": 2}, {"CPU": 8, "TPU": 4}


@pytest.fixture
def resolve(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def on(nodes, probed=(True, None), own_ray=False, **options):
        listed = [{"NodeID": n, "Alive": True, "Resources": has} for n, has in enumerate(nodes)]
        monkeypatch.setattr(hardware.ray, "nodes", lambda: listed)
        monkeypatch.setattr(hardware, "_probe_node", lambda *_: hardware.Probe(*probed))
        config = hardware.resolve_hardware(PoolConfig(**options), own_ray)
        return config.device, config.backend, config.shards, config.resources_per_shard

    return on


@pytest.mark.parametrize(
    ("nodes", "options", "resolved"),
    [
        ([{"CPU": 2}], {}, ("cpu", "native", 1, None)),
        ([GPUS, CHIPS], {"tensor_parallel_size": 2}, ("cuda", "native", 2, {"GPU": 1})),
        ([GPUS, CHIPS], {"tensor_parallel_size": 4}, ("tpu", "jax", 1, {"TPU": 4})),
        ([GPUS, CHIPS], {"backend": "jax"}, ("tpu", "jax", 1, {"TPU": 1})),
        ([CHIPS] * 4, {"tensor_parallel_size": 16}, ("tpu", "jax", 4, {"TPU": 4})),
        ([GPUS], {"device": "cpu"}, ("cpu", "native", 1, None)),
        ([GPUS], {"data_parallel_size": 9, "min_replicas": 2}, ("cuda", "native", 1, {"GPU": 1})),
        ([GPUS], {"tensor_parallel_size": 2, "devices_per_shard": 2}, ("cpu", "jax", 1, None)),
        (
            [GPUS],
            {"data_parallel_size": 4, "resources_per_shard": {"GPU": 0.5}},
            ("cuda", "native", 1, {"GPU": 0.5}),
        ),
        # An autoscaler may add these.
        ([], {"device": "cuda"}, ("cuda", "native", 1, {"GPU": 1})),
        ([], {"device": "tpu", "tensor_parallel_size": 8}, ("tpu", "jax", 2, {"TPU": 4})),
        # Options that ran on CPUs before there were other devices, and fit no other.
        ([GPUS], {"tensor_parallel_size": 3}, ("cpu", "native", 3, None)),
        ([CHIPS], {"tensor_parallel_size": 3}, ("cpu", "native", 3, None)),
        ([CHIPS], {"resources_per_shard": {"TPU": 2}}, ("cpu", "native", 1, {"TPU": 2})),
        ([GPUS, {"ssd": 1}], {"resources_per_shard": {"ssd": 1}}, ("cpu", "native", 1, {"ssd": 1})),
    ],
)
def test_auto_takes_the_best_device_that_fits(resolve, nodes, options, resolved):
    assert resolve(nodes, **options) == resolved


@pytest.mark.parametrize(
    ("probed", "warnings"),
    [((False, None), []), ((True, "no triton"), ["Not using the GPUs: no triton"])],
)
def test_auto_warns_of_real_chips_that_it_cannot_use(resolve, caplog, probed, warnings):
    assert (resolve([GPUS], probed)[0], caplog.messages) == ("cpu", warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda", "data_parallel_size": 3}, "needs 3 GPUs here, and this machine has 2"),
        ({"device": "tpu", "tensor_parallel_size": 3}, "tensor_parallel_size: should be 1, 2, 4"),
        ({"device": "tpu", "tensor_parallel_size": 6}, "whole hosts of 4"),
        ({"device": "tpu", "resources_per_shard": {"TPU": 2}}, "leave TPU out"),
        ({"device": "tpu", "tensor_parallel_size": 4, "devices_per_shard": 2}, "leave it out"),
        ({"device": "tpu", "dtype": "float16"}, "no float16"),
        ({"device": "tpu", "backend": "vllm"}, "vllm runs on cpu or cuda"),
        ({"dtype": "bfloat16", "device": "cpu"}, "compute in float32"),
        ({"device": "cuda", "tensor_parallel_size": 2, "devices_per_shard": 2}, "backend jax"),
    ],
)
def test_what_cannot_fit_is_refused(resolve, options, message):
    with pytest.raises(InvalidParameterError, match=message):
        resolve([GPUS | CHIPS], own_ray=True, **options)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"device": "cpu"}, 512),
        ({"device": "cuda"}, 4096),
        ({"device": "cuda", "max_num_batched_tokens": 512}, 512),
    ],
)
def test_gpus_have_larger_steps_unless_told_otherwise(options, tokens, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(hardware.ray, "nodes", list)
    [config] = PoolConfig(replica_groups=[options]).groups().values()
    assert hardware.resolve_hardware(config, own_ray=False).max_num_batched_tokens == tokens


def test_a_gpu_is_of_no_use_without_what_triton_builds_with(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "install gcc" in NativeCuda().accelerator_problem()
    (tmp_path / "clang").touch(0o700)
    assert "install python3-dev" in NativeCuda().accelerator_problem()
    (tmp_path / "Python.h").touch()
    assert NativeCuda().accelerator_problem() is None


def test_groups_inherit_what_they_do_not_set():
    listed = [{"device": "cuda", "data-parallel-size": 2}, {"name": "pod", "max_num_seqs": 8}]
    groups = PoolConfig(device="tpu", max_num_seqs=64, replica_groups=listed).groups()
    found = {name: (x.device, x.data_parallel_size, x.max_num_seqs) for name, x in groups.items()}
    assert found == {"0": ("cuda", 2, 64), "pod": ("tpu", 1, 8)}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([], "at least one"),
        ([{}] * 17, "16"),
        ([{}, {"devise": "tpu"}], "group 1: devise.*device"),
        ([{"device": "abacus"}], "group 0: device: 'abacus'"),
        ([{"seed": 1}], "cannot differ by group"),
        ([{"name": "a"}, {"name": "a"}], "group 1: name"),
        ([{"name": ["a"]}], "group 0: name"),
        ([{"min_replicas": 2}], "more than data_parallel_size"),
        ([{"min_replicas": 1, "min-replicas": 1}], "given once"),
        (["cuda"], "replica_groups"),
        ({"name": "a"}, "should be a valid list"),
    ],
)
def test_a_wrong_group_is_refused_by_its_number(groups, message):
    with pytest.raises(InvalidParameterError, match=message):
        PoolConfig(replica_groups=groups)


def test_only_whole_slices_are_taken_and_their_hosts_come_in_order():
    sizes = {"busy": 2, "large": 4, "pair": 2, "spare": 2}
    labels = {
        f"{name}{worker}": {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(worker)}
        for name, hosts in sizes.items()
        for worker in reversed(range(hosts))
    } | {"plain": {}}
    usable = labels.keys() - {"busy1"}
    assert whole_slices(labels, usable, 2, 2) == ["pair0", "pair1", "spare0", "spare1"]
    assert whole_slices(labels, usable, 4, 1) == ["large0", "large1", "large2", "large3"]
    assert whole_slices(labels, usable, 2, 3) is None
    assert whole_slices(labels, usable, 3, 1) is None
