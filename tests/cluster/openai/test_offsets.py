import pytest

from samplepool.cluster.openai.offsets import TextOffsets


class Bytes:
    """A tokenizer whose ids are bytes."""

    def token_bytes(self, token_id):
        return bytes([token_id])

    def decode(self, token_ids, _):
        return bytes(token_ids).decode(errors="replace")


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("aé😀b".encode(), [0, 1, 1, 2, 2, 2, 2, 3]),
        (b"a\x80Tb", [0, 1, 2, 3]),
        (b"\xff\xffT\xf0\x9f", [0, 1, 2, 3, 3]),
        (b"\xf0\x9fTbc", [0, 0, 0, 2, 3]),  # T is what shows that the character is cut short.
    ],
)
def test_offsets_do_not_drift_after_bytes_that_are_no_character(raw, expected):
    assert TextOffsets(Bytes(), 0).add(Bytes().decode(raw, True), raw, is_last=True) == expected
