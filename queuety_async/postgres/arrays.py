"""Arrays go to the server as text wherever that costs a fraction of what the driver would spend on them."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

_encode = msgspec.json.Encoder().encode


def array_text(numbers: Sequence[float | None]) -> str:
    """The text that casts to an array of these numbers."""
    return f"{{{_encode(numbers)[1:-1].decode()}}}"


def text_array_text(texts: Sequence[str]) -> str:
    """The text that casts to an array of these strings, of which there is at least one."""
    return '{"' + '","'.join([text.replace("\\", "\\\\").replace('"', '\\"') for text in texts]) + '"}'
