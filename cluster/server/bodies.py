"""Bodies in and out. Python's JSON code holds the GIL, so what it is given at once is bounded."""

import asyncio
import io
import json
from typing import Any

import numpy as np
from starlette.requests import Request

from samplepool.cluster.openai.requests import load_object
from samplepool.cluster.server.errors import ApiError
from samplepool.sampling.errors import InvalidParameterError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
MAX_VALUES = 2**20
BODY_SECONDS = 60

_SLICE_BYTES = 1 << 18
# ASCII only, since some readers split lines at U+2028, and a name may hold a lone surrogate.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def too_large(limit: int) -> ApiError:
    problem = f"body: is over {limit} bytes"
    return ApiError(413, "too_large", problem, param="body", refusal="too_large")


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES)
    parts = []
    size = 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                size += len(part)
                if size > MAX_BODY_BYTES:
                    raise too_large(MAX_BODY_BYTES)
                parts.append(part)
    except TimeoutError:
        problem = f"body: did not arrive within {BODY_SECONDS} s"
        raise ApiError(408, "timeout", problem, param="body", refusal="invalid_request") from None
    return b"".join(parts)


def parse_body(raw: bytes) -> dict[str, Any]:
    """As in OpenAI's API, a null field is a missing one."""
    if len(raw) > MAX_VALUES or raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
        _check_structure(raw)
    body = load_object(raw.decode("utf-8-sig", "surrogateescape"), "body")
    return {name: value for name, value in body.items() if value is not None}


def _check_structure(raw: bytes) -> None:
    """Count the brackets and commas outside strings, without building any object."""
    unescaped = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = False
    depth = 0
    values = 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        codes = unescaped[start : start + _SLICE_BYTES]
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        in_string = quoted[-1]
        codes = codes[~quoted]
        opens = (codes == ord("[")) | (codes == ord("{"))
        closes = (codes == ord("]")) | (codes == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int8) - closes)
        if depths.max(initial=0) > MAX_DEPTH:
            raise InvalidParameterError("body", f"is nested more than {MAX_DEPTH} deep")
        depth += int(opens.sum()) - int(closes.sum())
        values += int(opens.sum()) + int((codes == ord(",")).sum())
        if values > MAX_VALUES:
            raise InvalidParameterError("body", f"has more than {MAX_VALUES} values")


def encode(data: object, is_large: bool = False) -> bytes:
    """Large data goes through the encoder that is written in Python, so other threads can run."""
    if not is_large:
        return _ENCODER.encode(data).encode()
    text = io.StringIO()
    for fragment in _ENCODER.iterencode(data):
        text.write(fragment)
    return text.getvalue().encode()
