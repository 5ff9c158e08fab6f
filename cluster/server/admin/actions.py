"""What each admin route does to the pool, and its answer in vLLM's or SGLang's shape."""

from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import blaming
from samplepool.cluster.model.served import InFlight
from samplepool.cluster.server.admin import arguments
from samplepool.cluster.server.admin.folders import AllowedFolders
from samplepool.cluster.server.admin.transfer import WeightTransfer
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.settings import ServerSettings
from samplepool.sampling.errors import InvalidParameterError

Answer = dict[str, Any]

_IN_FLIGHT: dict[arguments.PauseMode, InFlight] = {
    "abort": "abort",
    "wait": "finish",
    "keep": "continue",
}


class Admin:
    """Its methods block. Raises InvalidParameterError if an allowed folder does not exist."""

    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self._service = service
        self._folders = AllowedFolders(settings.allowed_weights_dir)
        self._transfer_timeout = settings.weight_transfer_timeout

    @property
    def _pool(self) -> PoolClient:
        return self._service.pool

    def pause(self, given: arguments.Pause) -> Answer:
        self._pool.set_paused(True, _IN_FLIGHT[given.mode])
        if given.clear_cache and given.mode != "keep":
            self._pool.reset_prefix_cache()
        return {"status": "paused"}

    def resume(self, _: arguments.Nothing) -> Answer:
        self._pool.set_paused(False)
        return {"status": "resumed"}

    def is_paused(self, _: arguments.Nothing) -> Answer:
        return {"is_paused": self._pool.status().paused}

    def sleep(self, given: arguments.Sleep) -> Answer:
        """In vLLM a sleep begins with a pause, and level 0 is only that."""
        self._pool.set_paused(True, _IN_FLIGHT[given.mode])
        if given.level:
            self._pool.sleep(given.level)
        return {"status": "sleeping", "level": given.level}

    def wake_up(self, given: arguments.WakeUp) -> Answer:
        parts = [tag for tag in given.tags if tag != "scheduling"]
        if parts or not given.tags:
            self._pool.wake_up(parts or None)
        is_awake = not self._pool.status().asleep
        if is_awake:
            self._pool.set_paused(False)
        return {"status": "awake" if is_awake else "sleeping", "tags": list(given.tags) or None}

    def is_sleeping(self, _: arguments.Nothing) -> Answer:
        return {"is_sleeping": self._is_idle()}

    def reset_prefix_cache(self, _: arguments.ResetPrefixCache) -> Answer:
        self._pool.reset_prefix_cache()
        return {"success": True}

    def server_info(self, _: arguments.ServerInfo) -> Answer:
        """The part of vLLM's config that TRL looks at before it sends weights."""
        info = self._pool.info
        model = {"model": info.model, "max_model_len": info.max_model_len}
        transfer = {"backend": "nccl"}  # vLLM's name for the protocol, which Gloo follows too.
        return {"vllm_config": {"model_config": model, "weight_transfer_config": transfer}}

    def world_size(self, _: arguments.WorldSize) -> Answer:
        """One process receives for all shards, so a trainer's group outlives any of them."""
        return {"world_size": 1}

    def weight_info(self, _: arguments.Nothing) -> Answer:
        return {"weight_version": self._pool.status().weight_version or "default"}

    def init_transfer(self, given: arguments.InitTransfer) -> Answer:
        self._transfer("join", given.init_info)
        return {"message": "Weight transfer initialized"}

    def shut_down_transfer(self, _: arguments.Nothing) -> Answer:
        self._transfer("close")
        return {"message": "Weight transfer shut down"}

    def start_update(self, _: arguments.Nothing) -> Answer:
        self._transfer("start")
        return {"message": "Weight update started"}

    def update_weights(self, given: arguments.UpdateWeights) -> Answer:
        with blaming("update_info"):
            self._transfer("receive", given.update_info)
        return {"message": "Weights updated"}

    def finish_update(self, given: arguments.FinishUpdate) -> Answer:
        with blaming("update_info"):
            self._transfer("finish", given.weight_version)
        return {"message": "Weight update finished"}

    def update_version(self, given: arguments.NewVersion) -> Answer:
        self._pool.set_weight_version(given.new_version)
        return {"success": True, "new_version": given.new_version}

    def update_from_disk(self, given: arguments.UpdateFromDisk) -> Answer:
        """As in SGLang, running requests finish first, unless they are paused or to be aborted."""
        in_flight: InFlight = "continue" if self._is_idle() else "finish"
        if given.abort_all_requests:
            in_flight = "abort"
        try:
            with blaming("model_path"):
                folder = self._folders.checkpoint(given.model_path)
                version = self._pool.update_weights(folder, given.weight_version, in_flight, True)
        except InvalidParameterError as error:
            return {"success": False, "message": str(error), "num_paused_requests": 0}
        if given.keep_pause:
            self._pool.set_paused(True)
        message = f"The weights are now {version!r}."
        return {"success": True, "message": message, "num_paused_requests": 0}

    def load_adapter(self, given: arguments.LoadAdapter) -> str:
        name = given.lora_name
        if name == self._service.model_name:
            raise InvalidParameterError("lora_name", f"{name!r} is the name of the served model")
        if not given.load_inplace and name in self._service.adapters():
            problem = f"{name!r} has already been loaded; set load_inplace to replace it"
            raise InvalidParameterError("lora_name", problem)
        with blaming("lora_path"):
            self._pool.load_lora(name, self._folders.adapter(given.lora_path), None, None)
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload_adapter(self, given: arguments.UnloadAdapter) -> str:
        self._pool.unload_lora(self._service.require_adapter(given.lora_name, "lora_name"))
        return f"Success: LoRA adapter '{given.lora_name}' removed successfully."

    def _transfer(self, method: str, *arguments: object) -> None:
        self._pool.call_resident(WeightTransfer, self._transfer_timeout, method, *arguments)

    def _is_idle(self) -> bool:
        status = self._pool.status()
        return status.paused or status.asleep
