import pytest
import transformers

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.backend_choice import choose_backend
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models import Outline
from samplepool.workers.vllm.outline import outline


def config_of(model_type, architecture="SomeForCausalLM", **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return config, {**config.to_dict(), "architectures": [architecture]}


@pytest.mark.parametrize(
    "model_type",
    [
        *("phi3", "gemma2", "gemma3", "olmo2", "gpt_neox", "gptj", "gpt_bigcode", "falcon", "opt"),
        *("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4", "qwen2_5_vl", "mistral3"),
    ],
)
def test_sizes_are_those_that_transformers_reads(model_type):
    config, stored = config_of(model_type)
    text = config.get_text_config()
    expected = text.vocab_size, text.max_position_embeddings, text.num_hidden_layers
    assert outline(stored, 1) == Outline(*expected)


def test_a_size_that_is_left_out_is_the_default_of_its_class():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    assert outline(config, 2) == Outline(262208, 131072, 34)


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({}, 2048),
        ({"seq_length": 100, "max_position_embeddings": 300}, 100),
        ({"n_positions": 100, "rope_scaling": {"type": "linear", "factor": 4}}, 400),
        ({"n_positions": 100, "rope_parameters": {"rope_type": "yarn", "factor": 4}}, 100),
    ],
)
def test_the_context_is_what_vllm_allows(options, positions):
    config = {"architectures": ["ChatGLMModel"], "padded_vocab_size": 9, "num_layers": 2}
    assert outline({**config, **options}, 1) == Outline(9, positions, 2)


@pytest.mark.parametrize(
    ("model_type", "architecture", "reason"),
    [
        *(
            (kind, "SomeForCausalLM", "recurrent")
            for kind in (
                *("mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "bamba", "zamba2"),
                *("qwen3_next", "nemotron_h", "recurrent_gemma", "minimax", "granitemoehybrid"),
            )
        ),
        ("t5", "T5ForConditionalGeneration", "encoder-decoder"),
        ("whisper", "WhisperForConditionalGeneration", "encoder-decoder"),
        ("bert", "BertModel", "generates no text"),
        ("qwen2", "Qwen2ForRewardModel", "generates no text"),
        ("llama", "LlamaForSequenceClassification", "generates no text"),
        ("vit", "ViTForMaskedImageModeling", "not a language model"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(model_type, architecture, reason):
    with pytest.raises(InvalidParameterError, match=f"^model: .*{architecture}: it .*{reason}"):
        outline(config_of(model_type, architecture)[1], 1)


def test_a_hybrid_family_s_member_with_attention_only_is_served():
    options = {"num_hidden_layers": 2, "layer_types": ["attention"] * 2}
    assert outline(config_of("granitemoehybrid", **options)[1], 1).layers == 2


@pytest.mark.parametrize(("heads", "kv_heads", "even"), [(9, 3, [1, 3, 9]), (12, 2, [1, 2, 4, 6])])
def test_only_even_splits_are_accepted(heads, kv_heads, even):
    options = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = config_of("olmo2", **options)[1]
    for shards in range(1, 10):
        if shards in even:
            outline(config, shards)
        else:
            with pytest.raises(InvalidParameterError, match=f"^tensor_parallel_size: .* {heads} a"):
                outline(config, shards)


@pytest.mark.parametrize("name", ["vocab_size", "num_hidden_layers", "max_position_embeddings"])
def test_a_size_that_is_no_count_is_named(name):
    with pytest.raises(InvalidParameterError, match=name):
        outline({**config_of("olmo2")[1], name: "many"}, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "backend: vllm runs on cpu or cuda, and not on tpu"),
        ({"device": "cpu", "pipeline_parallel_size": 2}, "pipeline_parallel"),
        ({"device": "cuda", "devices_per_shard": 2, "tensor_parallel_size": 2}, "devices_"),
    ],
)
def test_options_that_vllm_cannot_follow_are_named(options, message):
    model = config_of("olmo2")[1]
    choose_backend(model, PoolConfig(backend="vllm", device="cuda"))
    with pytest.raises(InvalidParameterError, match=f"^{message}"):
        choose_backend(model, PoolConfig(backend="vllm", **options))
