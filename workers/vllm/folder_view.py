"""Show vLLM only the weights that the pool has taken its fingerprint from.

vLLM reads a folder's index if it has one, and otherwise every safetensors file. So it would load
stale shards in place of a newer single file, or an adapter's tensors along with the model's.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from samplepool.workers.weights.checkpoint import CONFIG, SINGLE, weight_files
from samplepool.workers.weights.source import numpy_dtype
from samplepool.workers.weights.spooled import SpooledWeights


@contextmanager
def viewing_own_weights(folder: Path) -> Iterator[Path]:
    """`folder` if it has no other weights, or else a temporary folder of links without them."""
    names = weight_files(folder)
    indexes = {path.name for path in folder.glob("*.safetensors.index*.json")}
    present = {path.name for path in folder.glob("*.safetensors")}
    if present == set(names) and not (indexes and len(names) == 1):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="samplepool-model-") as temporary:
        view = Path(temporary)
        for path in folder.iterdir():
            if path.name not in present and path.name not in indexes:
                (view / path.name).symlink_to(path)
        for number, name in enumerate(names):
            (view / f"model-{number:05}.safetensors").symlink_to(folder / name)
        yield view


@contextmanager
def viewing_headers(weights: SpooledWeights) -> Iterator[Path]:
    """A folder with the config of updated weights, and their tensors' names and dtypes only.

    vLLM reads those before it loads anything, for example to see whether to tie the output layer.
    """
    with tempfile.TemporaryDirectory(prefix="samplepool-model-") as temporary:
        view = Path(temporary)
        (view / CONFIG).write_text(json.dumps(dict(weights.config)))
        dtypes = {name: numpy_dtype(one.header.dtype) for name, one in weights.tensors.items()}
        save_file({name: np.empty(0, dtype) for name, dtype in dtypes.items()}, view / SINGLE)
        yield view
