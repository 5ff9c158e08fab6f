"""The three calls of NCCL that answer vLLM's PyNcclCommunicator.

torch's own NCCL group cannot: it insists on passing the id in its own way.
"""

import ctypes

import torch

from samplepool.cluster.server.admin.nccl_id import ID_BYTES


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * ID_BYTES),)


_POINTER = ctypes.c_void_p
_INT = ctypes.c_int
# Send buffer, receive buffer, count, data type, operation or root, communicator, stream.
_COLLECTIVE = [_POINTER, _POINTER, ctypes.c_size_t, _INT, _INT, _POINTER, _POINTER]
SIGNATURES = {
    "ncclCommInitRank": [ctypes.POINTER(_POINTER), _INT, UniqueId, _INT],
    "ncclAllReduce": _COLLECTIVE,
    "ncclBroadcast": _COLLECTIVE,
}
DATA_TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.bool: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_SUM = 0


class Communicator:
    """It uses the current GPU, and raises RuntimeError if NCCL fails."""

    def __init__(self, unique_id: bytes, rank: int, world_size: int) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it.
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle = _POINTER()
        warm_up = torch.zeros(1, device="cuda")  # It also gives NCCL a CUDA context.
        own_id = UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._handle), world_size, own_id, rank)
        self._run("ncclAllReduce", warm_up, _SUM)  # vLLM's end waits for this.

    def receive(self, tensor: torch.Tensor, root: int) -> None:
        self._run("ncclBroadcast", tensor, root)

    def _run(self, collective: str, tensor: torch.Tensor, operation_or_root: int) -> None:
        """It works in place."""
        stream = torch.cuda.current_stream()
        self._call(
            collective,
            tensor.data_ptr(),
            tensor.data_ptr(),
            tensor.numel(),
            DATA_TYPES[tensor.dtype],
            operation_or_root,
            self._handle,
            stream.cuda_stream,
        )
        stream.synchronize()

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.argtypes = SIGNATURES[name]
        if result := function(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(result).decode()}")
