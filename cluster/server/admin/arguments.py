"""What the admin routes take. The names and defaults are vLLM 0.32's, or SGLang's."""

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from samplepool.cluster.config import check_label
from samplepool.cluster.server.admin.nccl_id import ID_BYTES
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import FAIL_FAST, Integer, Options, at_most

PauseMode = Literal["abort", "wait", "keep"]

_MAX_TENSORS = 2**15  # In one call. A body may not have many more lists than that.
_Name = Annotated[str, Field(min_length=1, max_length=512)]
_Path = Annotated[str, Field(min_length=1, max_length=4096)]
_Shape = Annotated[tuple[Annotated[Integer, Field(ge=1, lt=2**40)], ...], at_most(8)]
_Dtype = Literal[
    "bfloat16", "float16", "float32", "float64", "bool", "uint8", "int8", "int32", "int64"
]


class _Labelled(Options):
    """It checks labels at once, since the pool would do so only after a long transfer."""

    @field_validator("weight_version", "new_version", "lora_name", check_fields=False)
    @classmethod
    def _check_label(cls, label: str, info: ValidationInfo) -> str:
        check_label(str(info.field_name), label)
        return label


class Nothing(Options):
    pass


class Pause(Options):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class Sleep(Options):
    level: Integer = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class WakeUp(Options):
    tags: Annotated[tuple[Literal["weights", "kv_cache", "scheduling"], ...], FAIL_FAST] = ()


class ResetPrefixCache(Options):
    # Neither has an effect: running requests never stand in the way, and no cache is external.
    reset_running_requests: bool = False
    reset_external: bool = False


class ServerInfo(Options):
    config_format: Literal["text", "json"] = "json"


class WorldSize(Options):
    include_dp: bool = True


class InitInfo(Options):
    """How to meet the trainer. `backend` is our addition: by default NCCL if there is a GPU."""

    master_address: _Name | None = None
    master_port: Integer | None = Field(None, ge=1, le=65_535)
    nccl_unique_id_b64: _Name | None = None
    rank_offset: Integer = 1
    world_size: Integer = 2
    packed: bool = False
    packed_buffer_size_bytes: Integer = Field(1 << 30, ge=1)
    packed_num_buffers: Integer = Field(2, ge=1)  # It does not change what is sent.
    backend: Literal["nccl", "gloo"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, expected in (("rank_offset", 1), ("world_size", 2)):
            if getattr(self, name) != expected:
                problem = f"should be {expected}: the trainer is rank 0, and the server rank 1 of 2"
                raise InvalidParameterError(name, problem)
        address = (self.master_address, self.master_port)
        if self.nccl_unique_id_b64 is None:
            if None in address:
                problem = "is required with master_port, unless there is a nccl_unique_id_b64"
                raise InvalidParameterError("master_address", f"{problem}; IPC is not supported")
        elif any(address) or self.backend == "gloo":
            problem = "cannot go with master_address, master_port or Gloo"
            raise InvalidParameterError("nccl_unique_id_b64", problem)
        elif not _is_nccl_id(self.nccl_unique_id_b64):
            problem = f"should be {ID_BYTES} bytes in standard base64"
            raise InvalidParameterError("nccl_unique_id_b64", problem)
        return self


def _is_nccl_id(text: str) -> bool:
    try:
        return len(base64.b64decode(text, validate=True)) == ID_BYTES
    except ValueError:
        return False


class InitTransfer(Options):
    init_info: InitInfo


class UpdateInfo(Options):
    """The tensors that the trainer is about to broadcast, in order."""

    names: Annotated[tuple[_Name, ...], FAIL_FAST, at_most(_MAX_TENSORS)]
    dtype_names: Annotated[tuple[_Dtype, ...], FAIL_FAST, at_most(_MAX_TENSORS)]
    shapes: Annotated[tuple[_Shape, ...], FAIL_FAST, at_most(_MAX_TENSORS)]
    packed: bool | None = None  # Before 0.28, vLLM had it here and not in `init_info`.

    @model_validator(mode="before")
    @classmethod
    def _refuse_pickles(cls, values: Any) -> Any:
        for name in ("ipc_handles", "ipc_handles_pickled"):
            if name in values:
                problem = "not supported, since the server never unpickles; use NCCL or Gloo"
                raise InvalidParameterError(name, problem)
        return values

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for name in ("dtype_names", "shapes"):
            if len(getattr(self, name)) != len(self.names):
                raise InvalidParameterError(name, "should have as many items as names")
        return self


class UpdateWeights(Options):
    update_info: Any  # The transfer checks it, since a refusal must also release the sender.


class FinishUpdate(_Labelled):
    weight_version: str | None = None


class NewVersion(_Labelled):
    new_version: str


class UpdateFromDisk(_Labelled):
    model_path: _Path
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    weight_version: str | None = None
    keep_pause: bool = False
    # These have no effect. No cached prefix outlives its weights, and no graph has to be redone.
    flush_cache: bool = True
    is_async: bool = False
    recapture_cuda_graph: bool = False
    torch_empty_cache: bool = False
    token_step: Integer = 0


class LoadAdapter(_Labelled):
    lora_name: str
    lora_path: _Path
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapter(_Labelled):
    lora_name: str
    lora_int_id: Integer | None = None  # vLLM does not use it either.
