"""Weights and adapters for a back end's tests, read and served as a pool does, but with no Ray."""

import gc
import hashlib
from functools import partial

import numpy as np
from memory_source import MemorySource

from samplepool.cluster.weights.peft import read_adapter
from samplepool.cluster.weights.sources import open_adapter_source
from samplepool.cluster.weights.spool import Spool
from samplepool.workers.messages import Control
from samplepool.workers.step.model_state import ModelState
from samplepool.workers.weights.checkpoint import read_json
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import FolderSource
from samplepool.workers.weights.spooled import SpooledWeights

# By tiny model, the options of `trainers.trained_adapter`. The first of each has only factors.
ADAPTERS = {
    "llama-biased": [
        {"rank_pattern": {"k_proj": 20, "up_proj": 1}},
        {
            "target_modules": ["v_proj", "gate_proj", "embed_tokens"],
            "modules_to_save": ["norm", "input_layernorm", "lm_head", "up_proj"],
        },
    ],
    # Its output layer is tied to its embedding, and an adapter changes one of them.
    "gpt2": [
        {"target_modules": ["c_attn", "c_proj", "c_fc", "lm_head"], "fan_in_fan_out": True},
        {
            "target_modules": ["c_fc", "wpe"],
            "modules_to_save": ["wte", "ln_2", "c_attn"],
            "fan_in_fan_out": True,
        },
    ],
}


class Spooler:
    """Makes the `SpooledWeights` of a `Control` for the model in `folder`. Use it in `with`."""

    def __init__(self, folder):
        self._config = read_json(folder / "config.json")
        self._source = FolderSource(folder)
        self._spool = Spool("127.0.0.1")
        self._kept = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._spool.close()

    def weights(self, changed):
        """The folder's tensors, except for those in the mapping `changed`."""
        original = self._source.names - changed.keys()
        arrays = {name: self._source.read_whole(name) for name in original} | changed
        kept = {name: self._spool.add(np.ascontiguousarray(x)) for name, x in arrays.items()}
        return self._spooled(kept, original)

    def adapter(self, source, config=None):
        model = ModelTensors(self._config, self._source)
        with open_adapter_source(source, config) as incoming:
            return self._spooled(
                read_adapter(
                    incoming,
                    model,
                    self._spool,
                    max_rank=256,
                    held_as="float32",
                    is_served=lambda *_: False,
                )
            )

    def _spooled(self, kept, original=frozenset()):
        self._kept.append(kept)
        tensors = {name: one.tensor for name, one in sorted(kept.items())}
        return SpooledWeights(
            digest=hashlib.sha256(repr(tensors).encode()).hexdigest(),
            spool=self._spool.address,
            tensors=tensors,
            config=self._config,
            original=original,
        )


def random_adapter(tensors, modules, rank=4):
    """An adapter's tensors and config, made without PEFT, and the weights that it merges into."""
    rng = np.random.default_rng(0)
    factors = {}
    merged = {}
    for name, weight in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        if module.endswith(modules) and weight.ndim == 2:
            spread = 0.4 * weight.astype(np.float32).std()
            down = rng.standard_normal((rank, weight.shape[1]), np.float32)
            up = rng.standard_normal((len(weight), rank), np.float32) * spread
            factors[f"base_model.model.{module}.lora_A.weight"] = down
            factors[f"base_model.model.{module}.lora_B.weight"] = up
            merged[name] = weight.astype(np.float32) + up @ down
    return factors, {"r": rank, "lora_alpha": rank}, merged


def check_updates_and_sleep(load, folder, scratch, *, held_bytes, compilations):
    """Take a Llama through updates and sleep, and compare it with fresh loads.

    `load` makes a model with one slot from a folder. `held_bytes` measures the device's memory.
    Returns the model, and how much of that memory its sleep gave back.
    """
    text = [3, 1, 4]
    first = MemorySource.of_folder(folder)
    second = first.retrained()
    # One part of a fused matrix, and one that the adapter's replacement is fused with.
    some = {name: x for name, x in second.tensors.items() if "k_proj" in name or "gate" in name}
    factors, config, _ = random_adapter(first.tensors, ("q_proj", "down_proj"))
    replaced = "model.layers.0.mlp.up_proj.weight"
    factors[replaced] = second.tensors[replaced] * 2
    bias = replaced.replace("weight", "bias")
    if bias in second.tensors:
        factors[bias] = second.tensors[bias] * 2
    config |= {"modules_to_save": ["0.mlp.up_proj"]}

    def logits(model):
        mixed = model.logits([(0, 0, text), (1, 0, text)], [[1], [2]], [0, 1])
        return model.prefill(text).tobytes(), mixed.tobytes()

    with Spooler(folder) as spooler:
        adapters = {1: spooler.adapter(factors, config)}
        fresh = load(second.save(scratch / "second", folder))
        controller(fresh)(adapters=adapters)
        on_second = logits(fresh)
        fresh = load(MemorySource(first.tensors | some).save(scratch / "some", folder))
        controller(fresh)(adapters=adapters)
        on_some = logits(fresh)
        assert on_some != on_second

        model = load(folder)
        control = partial(controller(model), adapters=adapters)
        compiled = compilations()
        partly = spooler.weights(some)
        wholly = spooler.weights(second.tensors)
        control()
        control(weights=partly)
        assert logits(model) == on_some
        control(weights=wholly)
        assert logits(model) == on_second

        gc.collect()
        awake = held_bytes()
        control(weights=wholly, sleep_level=1)
        control(weights=wholly)
        assert logits(model) == on_second
        control(weights=wholly, sleep_level=1)
        control(weights=partly, sleep_level=1)
        control(weights=partly)
        assert logits(model) == on_some
        control(weights=partly, sleep_level=1)
        control(weights=partly, sleep_level=2)
        freed = awake - held_bytes()
        control(weights=wholly, sleep_level=2)
        control(weights=wholly)
        assert logits(model) == on_second
        assert held_bytes() <= awake
    assert compilations() == compiled
    return model, freed


def controller(model):
    """A function that brings a `CudaShards` or a `JaxModel` to a `Control` with given fields."""
    states = [ModelState(model.spec, backend) for backend in model.backends]

    def control(**fields):
        wanted = Control(**fields)
        for state in states:
            if not wanted.sleep_level:
                state.stage(wanted)
            state.apply(wanted)

    return control
