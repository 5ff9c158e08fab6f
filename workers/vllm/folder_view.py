"""Show vLLM only the weights that the pool has taken its fingerprint from.

vLLM reads a folder's index if it has one, and otherwise every safetensors file. So it would load
stale shards in place of a newer single file, or an adapter's tensors along with the model's.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samplepool.workers.weights.checkpoint import weight_files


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
