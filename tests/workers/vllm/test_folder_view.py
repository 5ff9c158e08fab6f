import shutil

import pytest

from samplepool.workers.vllm.folder_view import viewing_own_weights


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_an_ordinary_folder_is_shown_as_it_is(name, tiny_model):
    with viewing_own_weights(tiny_model(name)) as view:
        assert view == tiny_model(name)


def test_stale_shards_and_an_adapter_are_hidden_from_vllm(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    (folder / "model.safetensors").write_text("newer")
    (folder / "adapter_model.safetensors").write_text("adapter")
    with viewing_own_weights(folder) as view:
        assert [path.read_text() for path in view.glob("*.safetensors*")] == ["newer"]
        assert (view / "config.json").samefile(folder / "config.json")
    assert not view.exists()
