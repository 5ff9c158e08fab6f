"""Where a shard's weights come from: a folder of safetensors files, or spooled.py's tensors."""

import json
import math
import mmap
import re
from collections.abc import Callable, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.checkpoint import MERGE_ADVICE, weight_files

# What torch.compile, DistributedDataParallel, FSDP and PEFT put into the names of a model that is
# saved from inside their wrappers.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_LFS_POINTER = b"version https://git-lfs"
# NumPy's names for the types, by safetensors' names.
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
FLOAT8_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
TYPES = FLOAT_TYPES | {
    **FLOAT8_TYPES,
    "BOOL": "bool",
    "U8": "uint8",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "BF16" or name in FLOAT8_TYPES:
        # It gives NumPy these types, and takes over half a second.
        import ml_dtypes  # noqa: F401
    return np.dtype(TYPES[name])


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


class TensorHeader(NamedTuple):
    """What a source can tell of a whole tensor without reading it."""

    shape: tuple[int, ...]  # As it is stored.
    dtype: str  # As safetensors names it, such as "BF16".

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


class WeightReader(Protocol):
    def read(self, weight: Weight) -> NDArray[Any]:
        """The weight's rows in the stored dtype, in its `read_shape`. See `slice_rows`."""


class WeightSource(WeightReader, Protocol):
    """A model's tensors by name, of which each shard reads only its own slices.

    A source validates nothing: `WeightStore.fill` calls `check_weight` before it reads.
    """

    @property
    def names(self) -> Set[str]: ...

    @property
    def nbytes(self) -> int:
        """The size of all the tensors, for estimates of the memory that they will take."""

    def header(self, name: str) -> TensorHeader: ...

    def read_whole(self, name: str) -> NDArray[Any]:
        """The tensor as it is stored."""


class FolderSource:
    """The safetensors files in a folder: those named in `files`, or else the model's.

    Raises InvalidParameterError if it cannot open them.
    """

    def __init__(self, folder: Path, files: Sequence[str] = ()) -> None:
        paths = [folder / name for name in files or weight_files(folder)]
        # By a tensor's name without wrappers: its file, and its name there.
        self._places: dict[str, tuple[_TensorFile, str]] = {}
        for path in paths:
            file = _TensorFile(path)
            for stored_name in file.opened.keys():  # noqa: SIM118 (it is no dict)
                self._add(file, stored_name)
        self.names = frozenset(self._places)
        self.nbytes = sum(path.stat().st_size for path in paths)

    def header(self, name: str) -> TensorHeader:
        file, stored_name = self._places[name]
        return file.header(stored_name)

    def read(self, weight: Weight) -> NDArray[Any]:
        """The rest of the tensor stays on disk."""
        file, stored_name = self._places[weight.name]
        return file.read(stored_name, lambda tensor: slice_rows(tensor, weight))

    def read_whole(self, name: str) -> NDArray[Any]:
        file, stored_name = self._places[name]
        return file.read(stored_name, np.asarray)

    def _add(self, file: "_TensorFile", stored_name: str) -> None:
        """Of two files that have the same name, the later one wins, as in transformers."""
        name = without_wrappers(stored_name)
        _, earlier_name = self._places.get(name, (file, stored_name))
        if earlier_name != stored_name:
            problem = f"the checkpoint has one tensor twice, as {earlier_name} and {stored_name}"
            raise InvalidParameterError("model", problem)
        self._places[name] = file, stored_name


class _TensorFile:
    """safetensors checks the file and reads its header. The tensors are mapped here.

    That library cannot give NumPy an 8-bit float. It also keeps every page that it has read in the
    process's memory, which would add the whole checkpoint to a shard's peak.
    """

    def __init__(self, path: Path) -> None:
        self.opened = _open(path)
        with path.open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._data_start = 8 + int.from_bytes(self._content[:8], "little")

    def header(self, name: str) -> TensorHeader:
        tensor = self.opened.get_slice(name)
        return TensorHeader(tuple(tensor.get_shape()), tensor.get_dtype())

    def read(self, name: str, cut: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
        """A copy of what `cut` takes from the tensor."""
        shape, stored_as = self.header(name)
        start, stop = (self._data_start + at for at in self._entries[name]["data_offsets"])
        tensor = np.ndarray(shape, numpy_dtype(stored_as), self._content, start)
        values = np.require(cut(tensor), requirements=["OWNDATA"])
        if start < stop:
            first_page = start - start % mmap.PAGESIZE
            self._content.madvise(mmap.MADV_DONTNEED, first_page, stop - first_page)
        return values

    @cached_property
    def _entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = json.loads(self._content[8 : self._data_start])
        return entries


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except OSError as error:
        reason = str(error)
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
        reason = "it is a Git LFS pointer; run git lfs pull" if is_pointer else str(error)
    raise InvalidParameterError("model", f"cannot read {path}: {reason}")


def slice_rows(tensor: Any, weight: Weight) -> NDArray[Any]:
    """Cut the weight from a whole tensor as it is stored, which only has to take slices.

    No back end computes in float64, so that is rounded to float32.
    """
    rows = weight.stored_rows
    first = rows[0] if rows else 0
    index = [slice(first, rows[-1] + 1 if rows else 0)]
    if len(weight.shape) == 2:
        columns = range(weight.shape[1]) if weight.columns is None else weight.columns
        index.insert(0 if weight.transposed else 1, slice(columns.start, columns.stop))
    values: NDArray[Any]
    if weight.stacked:
        expert = weight.stacked.expert
        values = tensor[(slice(expert, expert + 1), *index)][0]
    else:
        values = tensor[tuple(index)]
    if weight.transposed:
        values = values.T
    if len(values) > len(rows):  # Other layers' stripes lie between.
        values = values[np.subtract(rows, first)]
    if weight.shift:
        values = values.astype(np.float32) + np.float32(weight.shift)
    elif values.dtype == np.float64:
        values = values.astype(np.float32)
    return np.asarray(values)


def check_weight(source: WeightSource, weight: Weight) -> None:
    """Raise InvalidParameterError unless the source has the tensor, in a usable shape and dtype."""
    if weight.name not in source.names:
        problem = f"the checkpoint lacks {weight.name}"
        if any(".lora_" in name for name in source.names):
            problem += f", and has the tensors of a LoRA adapter; {MERGE_ADVICE}"
        raise InvalidParameterError("model", problem)
    header = source.header(weight.name)
    if header.shape != weight.stored_shape:
        problem = f"has shape {header.shape}, but the config implies {weight.stored_shape}"
        raise InvalidParameterError("model", f"{weight.name} {problem}")
    if header.dtype not in FLOAT_TYPES:
        supported = "without a quantization_config, BF16, F16, F32 and F64 are supported"
        problem = f"is stored as {header.dtype}; {supported}"
        raise InvalidParameterError("model", f"{weight.name} {problem}")
