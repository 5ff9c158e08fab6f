"""docs/models.md says what runs where."""

import re
from pathlib import Path

import pytest
from families import FAMILIES, VARIANTS
from models import TINY

from samplepool import InvalidParameterError
from samplepool.workers.models.supported import ARCHITECTURES
from samplepool.workers.registry import find_backend
from samplepool.workers.weights.checkpoint import read_config

PAGE = (Path(__file__).parents[3] / "docs/models.md").read_text()
ROWS = re.findall(r"^\| `?(\w+)`? \|[^|]+\| (yes|no) \| (yes|no) \| (yes|no) \|", PAGE, re.M)
COLUMNS = [("native", "cpu"), ("native", "cuda"), ("jax", "tpu")]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def test_it_has_a_row_for_each_family():
    families = [family.model_type for family in ARCHITECTURES.values()]
    assert sorted(row[0] for row in ROWS) == sorted([*families, "quantized"])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_each_back_end_takes_or_names_the_model_as_the_row_says(row, tiny_model):
    model_type, *cells = row
    if model_type == "quantized":
        config = read_config(tiny_model("llama")) | {"quantization_config": FP8}
    else:
        recipes = TINY | FAMILIES | VARIANTS
        name = next(name for name, own in recipes.items() if own[0] == model_type)
        config = read_config(tiny_model(name))
    for (backend, device), cell in zip(COLUMNS, cells, strict=True):
        description = find_backend(backend, device)
        if cell == "yes":
            assert description.outline(config, 2, 2).vocab_size == 211
        else:
            with pytest.raises(
                InvalidParameterError, match=f"{device}.* cannot run .*{model_type}"
            ):
                description.outline(config, 2, 2)
