import re
from pathlib import Path


def test_the_example_in_the_docs_passes(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "clusters.md").read_text()
    [example] = [
        code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "def test_" in code
    ]
    exec(example, names := {})
    names["test_a_stream_survives_its_node"](tmp_path)
