"""A whole `Pool` with real drivers and real shards, on threads of this process and with no Ray."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from local_shards import LocalShards

from samplepool import Pool, PoolError
from samplepool.cluster import local_client
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.replicas.ray_replica import _scheduler_limits


class ThreadedReplica:
    driver_pid, shards, timings = 1, (), ()

    def __init__(self, pool, model, config):
        self.pool, self.model, self.config = pool, model, config
        self.is_dead = False

    def start(self, min_cache_tokens, weights):
        spec = replace(self.model.shard_spec(self.config, self.pool.threads), weights=weights)
        self.local = LocalShards(spec.folder, spec=spec)
        infos = [runner.info for runner in self.local.all_runners]
        self.limits = _scheduler_limits(self.config, spec, infos)
        self.device_kind = infos[0].device_kind
        self.kv_blocks = self.limits.num_blocks - 1
        self.cache_tokens = self.kv_blocks * self.limits.block_size
        self.pool.lives.append(self)
        self.pool.after_loading()

    def begin(self, epoch, control):
        self.driver = Driver(Scheduler(self.limits, epoch), self.local, self.config.steps_in_flight)
        self.driver.step([control])

    def step(self, commands):
        self.pool.before_step(self)
        if self.is_dead:
            raise PoolError("it was killed")
        return self.driver.step(commands)

    def stage(self, control):
        with ThreadPoolExecutor() as threads:
            calls = [threads.submit(runner.stage, control) for runner in self.local.all_runners]
        errors = [repr(call.exception()) for call in calls if call.exception()]
        return lambda: next(iter(errors), None)

    def lost_nodes(self):
        return ["here"]  # So that no request is blamed.

    def close(self):
        self.is_dead = True


class ThreadedPool(Pool):
    """`before_step` and `after_loading` are a test's hooks, and run on a replica's thread."""

    def __init__(self, folder, threads=1, **options):
        self.threads, self.lives = threads, []
        self.before_step = lambda replica: None
        self.after_loading = lambda: None

        def factory(model, groups, own_ray):
            return lambda group, stop: ThreadedReplica(self, model, group.config)

        with mock.patch.multiple(
            local_client,
            SESSION=mock.Mock(is_local=False),
            own_host=lambda: "127.0.0.1",
            resolve_hardware=lambda config, _: config,
            _replica_factory=factory,
        ):
            limits = {"kv_cache_tokens": 2048, "max_num_seqs": 16, "check_recompilation": True}
            super().__init__(folder, device="cpu", backend="native", **limits | options)

    @property
    def living(self):
        return [replica for replica in self.lives if not replica.is_dead]

    def metric(self, name, **labels):
        families = self._client._metrics.registry.collect()
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"samplepool:{name}" and labels.items() <= sample.labels.items()
        )
