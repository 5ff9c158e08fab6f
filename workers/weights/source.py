"""Where a shard's weights come from. Today that is always a folder of safetensors files."""

from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.checkpoint import weight_files


class TensorHeader(NamedTuple):
    """What a source can tell of a whole tensor without reading it."""

    shape: tuple[int, ...]  # As it is stored.
    dtype: str  # As safetensors names it, such as "BF16".


class WeightSource(Protocol):
    """A model's tensors by name, of which each shard reads only its own slices.

    A source validates nothing: `WeightStore.fill` calls `check_weight` before it reads.
    """

    @property
    def names(self) -> Set[str]: ...

    @property
    def nbytes(self) -> int:
        """The size of all the tensors, for estimates of the memory that they will take."""

    def header(self, name: str) -> TensorHeader: ...

    def read(self, weight: Weight) -> NDArray[Any]:
        """The weight's rows in the stored dtype, as [rows] or [rows, inputs]. See `slice_rows`."""


class FolderSource:
    """The safetensors files in a folder. Raises InvalidParameterError if it cannot open them."""

    def __init__(self, folder: Path) -> None:
        # It gives NumPy the bfloat16 that safetensors asks for, and takes half a second to load.
        import ml_dtypes  # noqa: F401

        paths = weight_files(folder)
        self._file_of: dict[str, Any] = {}  # By tensor name.
        for path in paths:
            try:
                file = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
            self._file_of.update(dict.fromkeys(file.keys(), file))
        self.names = frozenset(self._file_of)
        self.nbytes = sum(path.stat().st_size for path in paths)

    def header(self, name: str) -> TensorHeader:
        tensor = self._file_of[name].get_slice(name)
        return TensorHeader(tuple(tensor.get_shape()), tensor.get_dtype())

    def read(self, weight: Weight) -> NDArray[Any]:
        """The rest of the tensor stays on disk."""
        return slice_rows(self._file_of[weight.name].get_slice(weight.name), weight)


def slice_rows(tensor: Any, weight: Weight) -> NDArray[Any]:
    """Cut the weight's rows from a whole tensor as it is stored, which may be transposed."""
    rows = slice(weight.rows.start, weight.rows.stop)
    values: NDArray[Any] = tensor[:, rows].T if weight.transposed else tensor[rows]
    return values


def check_weight(source: WeightSource, weight: Weight) -> None:
    """Raise InvalidParameterError unless the source has the tensor, in a usable shape and dtype."""
    if weight.name not in source.names:
        raise InvalidParameterError("model", f"the checkpoint lacks {weight.name}")
    header = source.header(weight.name)
    expected_shape = weight.shape[::-1] if weight.transposed else weight.shape
    if header.shape != expected_shape:
        problem = f"has shape {header.shape}, but the config implies {expected_shape}"
        raise InvalidParameterError("model", f"{weight.name} {problem}")
    if header.dtype not in ("BF16", "F16", "F32"):
        problem = f"is stored as {header.dtype}; BF16, F16 and F32 are supported"
        raise InvalidParameterError("model", f"{weight.name} {problem}")
