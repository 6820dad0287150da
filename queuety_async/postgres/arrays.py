"""Arrays of numbers go to the server as text, which costs a fraction of what the driver spends on each item."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

_encode = msgspec.json.Encoder().encode


def array_text(numbers: Sequence[float | None]) -> str:
    """The text that casts to an array of these numbers."""
    return f"{{{_encode(numbers)[1:-1].decode()}}}"
