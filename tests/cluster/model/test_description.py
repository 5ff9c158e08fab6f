import json
import shutil

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.description import ModelDescription


def test_the_fingerprint_follows_what_changes_tokens_and_not_the_folder(tiny_model, tmp_path):
    def fingerprint(folder, **options):
        return ModelDescription(str(folder), PoolConfig(**options)).fingerprint("cpu")

    copy = shutil.copytree(tiny_model("llama"), tmp_path / "copy")
    seen = [fingerprint(copy, tensor_parallel_size=3, max_num_seqs=1)]
    assert seen == [fingerprint(tiny_model("llama"))]

    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    seen.append(fingerprint(copy))
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert len({*seen, fingerprint(copy)}) == 3
