"""Jobs' fields and results, to and from JSON.

One rule decides what is accepted: a value is written, read back as its declared type, and compared with what was given.
"""

from .codec import decode, decode_value, encode_job, encode_value
from .fingerprints import fingerprint
from .kinds import return_type
from .parts import unknown_key
from .text import MAX_BYTES, MAX_DEPTH

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "decode",
    "decode_value",
    "encode_job",
    "encode_value",
    "fingerprint",
    "return_type",
    "unknown_key",
]
