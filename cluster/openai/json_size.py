"""Refuse JSON that would take too long or too much memory to parse, without parsing it."""

import numpy as np

from samplepool.cluster.limits import MAX_JSON_ARRAYS, MAX_JSON_NESTING, MAX_JSON_VALUES
from samplepool.sampling.errors import InvalidParameterError

_SLICE_BYTES = 1 << 18


def check_json_size(raw: bytes, name: str) -> None:
    """Raises InvalidParameterError, in which `name` stands for the text."""
    if len(raw) > MAX_JSON_VALUES or raw.count(b"[") + raw.count(b"{") > MAX_JSON_NESTING:
        _check_structure(raw, name)


def _check_structure(raw: bytes, name: str) -> None:
    """Count the brackets and commas outside strings."""
    unescaped = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = False
    depth = 0
    values = 0
    arrays = 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        codes = unescaped[start : start + _SLICE_BYTES]
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        in_string = quoted[-1]
        codes = codes[~quoted]
        opens = (codes == ord("[")) | (codes == ord("{"))
        closes = (codes == ord("]")) | (codes == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int8) - closes)
        if depths.max(initial=0) > MAX_JSON_NESTING:
            raise InvalidParameterError(name, f"is nested more than {MAX_JSON_NESTING} deep")
        depth += int(opens.sum()) - int(closes.sum())
        values += int(opens.sum()) + int((codes == ord(",")).sum())
        if values > MAX_JSON_VALUES:
            raise InvalidParameterError(name, f"has more than {MAX_JSON_VALUES} values")
        arrays += int((codes == ord("[")).sum())
    if arrays > MAX_JSON_ARRAYS:
        raise InvalidParameterError(name, f"has more than {MAX_JSON_ARRAYS} arrays")
