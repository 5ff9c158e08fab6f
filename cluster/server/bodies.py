"""Bodies in and out. Python's JSON code holds the GIL, so what it is given at once is bounded."""

import io
import json
from typing import Any

from samplepool.cluster.openai.requests import load_object
from samplepool.cluster.server.errors import ApiError

# ASCII only, since some readers split lines at U+2028, and a name may hold a lone surrogate.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def too_large(limit: int) -> ApiError:
    problem = f"body: is over {limit} bytes"
    return ApiError(413, "too_large", problem, param="body", refusal="too_large")


def parse_body(raw: bytes) -> dict[str, Any]:
    """As in OpenAI's API, a null field is a missing one."""
    body = load_object(raw.decode("utf-8-sig", "surrogateescape"), "body")
    return {name: value for name, value in body.items() if value is not None}


def encode(data: object, is_large: bool = False) -> bytes:
    """Large data goes through the encoder that is written in Python, so other threads can run."""
    if not is_large:
        return _ENCODER.encode(data).encode()
    text = io.StringIO()
    for fragment in _ENCODER.iterencode(data):
        text.write(fragment)
    return text.getvalue().encode()
