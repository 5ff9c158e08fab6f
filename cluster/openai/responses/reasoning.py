"""A reasoning item's `encrypted_content`, the only part of it that some clients send back.

The item has the same text in the clear, so there is nothing to hide, and this is only base64.
"""

import base64

_PREFIX = "samplepool.1."  # Clients keep these in their logs, so the form has a version.


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str | None:
    """None unless `pack_reasoning` made it."""
    if not (isinstance(packed, str) and packed.startswith(_PREFIX)):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
