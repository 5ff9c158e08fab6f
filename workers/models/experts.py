"""A layer's experts and router, in each of the ways in which checkpoints store them."""

from collections.abc import Set
from dataclasses import dataclass

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.ops import Activation, ClampedSwiglu, Experts
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Linear, Stacked, Stripe, Weight, linear


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """The sizes of a model's experts. Its methods name one layer's weights for one shard."""

    count: int
    top_k: int
    hidden: int
    inner: int
    activation: Activation | ClampedSwiglu
    split: Split

    def logits(self, name: str, bias: bool = False) -> Linear:
        """The router's layer, of which every shard has all."""
        return linear(name, (self.count, self.hidden), range(self.count), bias)

    def stored(self, name: str, names: Set[str]) -> Experts:
        """The experts under `name`, in whichever of the two usual ways the checkpoint has them."""
        if f"{name}.gate_up_proj" in names:
            return self.stacked(f"{name}.gate_up_proj", f"{name}.down_proj")
        return self.separate(name, "gate_proj", "up_proj", "down_proj")

    def separate(self, name: str, gate: str, up: str, down: str) -> Experts:
        """Each expert has three tensors of its own."""

        def layers(part: str, outputs: int, inputs: int) -> tuple[Linear, ...]:
            rows = self.split.columns(outputs)
            names = (f"{name}.{expert}.{part}" for expert in range(self.count))
            return tuple(linear(own, (outputs, inputs), rows) for own in names)

        return Experts(
            gate=layers(gate, self.inner, self.hidden),
            up=layers(up, self.inner, self.hidden),
            down=layers(down, self.hidden, self.inner),
            activation=self.activation,
        )

    def stacked(self, gate_up: str, down: str, *, as_gpt_oss: bool = False) -> Experts:
        """Two tensors hold all experts. In the first, an expert's gate comes before its up.

        gpt-oss has them transposed and with biases, and the gate and up take turns by the row.
        """

        def layers(name: str, shape: tuple[int, int], stripe: Stripe | None) -> tuple[Linear, ...]:
            rows = self.split.columns(self.inner if stripe else self.hidden)
            found = []
            for expert in range(self.count):
                stacked = Stacked(expert, self.count)
                weight = Weight(name, shape, rows, as_gpt_oss, stripe=stripe, stacked=stacked)
                bias = Weight(f"{name}_bias", shape[:1], rows, stripe=stripe, stacked=stacked)
                found.append(Linear(weight, bias if as_gpt_oss else None))
            return tuple(found)

        run = 1 if as_gpt_oss else self.inner
        fused_shape = 2 * self.inner, self.hidden
        return Experts(
            gate=layers(gate_up, fused_shape, Stripe(0, run, 2 * run)),
            up=layers(gate_up, fused_shape, Stripe(run, run, 2 * run)),
            down=layers(down, (self.hidden, self.inner), None),
            activation=self.activation,
        )


def read_experts(
    config: ModelConfig,
    split: Split,
    activation: Activation | ClampedSwiglu,
    *,
    inner_option: str,
    top_k_option: str = "num_experts_per_tok",
) -> ExpertLayout:
    count = _read_count(config)
    top_k = config.size(top_k_option)
    if top_k > count:
        problem = f"config {top_k_option}={top_k} is more than its {count} experts"
        raise InvalidParameterError("model", problem)
    return ExpertLayout(
        count=count,
        top_k=top_k,
        hidden=config.size("hidden_size"),
        inner=config.size(inner_option),
        activation=activation,
        split=split,
    )


def _read_count(config: ModelConfig) -> int:
    """Releases of transformers differ in which of these names they save it under."""
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    given = {name: config.size(name) for name in names if config.values.get(name) is not None}
    if len(set(given.values())) > 1:
        raise InvalidParameterError("model", f"config {' and '.join(given)} disagree")
    return next(iter(given.values())) if given else config.size("num_experts")
