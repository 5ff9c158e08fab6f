"""A source of weights that has no files, as a trainer's would have none."""

import shutil

import numpy as np
from ml_dtypes import bfloat16  # noqa: F401 (safetensors needs NumPy to know it)
from safetensors.numpy import load_file, save_file

from samplepool.workers.weights.source import TensorHeader, slice_rows

_DTYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int8": "I8"}


class MemorySource:
    def __init__(self, tensors):
        self.tensors = tensors
        self.names = frozenset(tensors)
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())

    @classmethod
    def of_folder(cls, folder):
        return cls(load_file(folder / "model.safetensors"))

    def header(self, name):
        tensor = self.tensors[name]
        return TensorHeader(tensor.shape, _DTYPE_NAMES[tensor.dtype.name])

    def read(self, weight):
        return slice_rows(self.tensors[weight.name], weight)

    def read_whole(self, name):
        return self.tensors[name]

    def retrained(self, dtype=None, zeros=0.0):
        """The same model with other values in every tensor, of which a share of `zeros` are 0."""
        rng = np.random.default_rng(0)
        tensors = {}
        for name, tensor in sorted(self.tensors.items()):
            values = tensor.astype(np.float32) * rng.uniform(0.5, 1.5, tensor.shape)
            values[rng.random(tensor.shape) < zeros] = 0
            tensors[name] = values.astype(dtype or tensor.dtype)
        return MemorySource(tensors)

    def save(self, folder, config_from):
        """Write a model that loads in the usual way, and return its folder."""
        shutil.copytree(config_from, folder)
        save_file(self.tensors, folder / "model.safetensors")
        return folder
