"""A model that only vLLM runs has one identity, from memory or from its folder."""

from contextlib import closing

import pytest
import torch
import transformers

from samplepool import InvalidParameterError
from samplepool.cluster.weights.sources import open_model_source
from samplepool.cluster.weights.spool import Spool
from samplepool.cluster.weights.updates import describe_tensors, read_update
from samplepool.workers.weights.checkpoint import read_config
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import FolderSource

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
        ("mixtral", {"num_local_experts": 3, "tie_word_embeddings": True}),
    ],
)
def test_fused_experts_are_taken_apart_as_when_they_are_saved(model_type, options, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **HEADS, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    tensors = ModelTensors(read_config(tmp_path), FolderSource(tmp_path), is_ours=False)
    fused = next(name for name in model.state_dict() if name.endswith("gate_up_proj"))
    assert fused not in tensors.headers

    def described(source):
        with closing(Spool("127.0.0.1")) as spool, open_model_source(source) as incoming:
            return describe_tensors(read_update(incoming, tensors, spool, True, "float32"), tensors)

    assert described(model) == described(model.named_parameters()) == described(tmp_path)
    for spoiled in (model.state_dict()[fused][..., 1:], torch.ones(3)):
        with pytest.raises(InvalidParameterError, match="experts"):
            described({fused: spoiled})
