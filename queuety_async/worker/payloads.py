"""Reads the payloads that are too long to come with their claims.

A claim's answer is one row of arrays, which PostgreSQL copies a dozen times on its way out. A payload that is a row
of its own costs the server a tenth as much, and that soon outweighs a second round trip.
"""

from __future__ import annotations

from ..core.errors import DatabaseError
from ..postgres.connection import Connection
from .wire import Answer


async def fill_in_payloads(connection: Connection, answer: Answer) -> None:
    """Raises `DatabaseError` as for a lost answer, since the claims have committed and must be undone."""
    runs = answer["runs"]
    if not (runs and runs["ids"]) or all(payloads := runs["payloads"]):
        return
    missing = [index for index, payload in enumerate(payloads) if payload is None]
    try:
        rows = await connection.fetch("large_payloads", [runs["ids"][index] for index in missing])
    except DatabaseError as error:
        raise DatabaseError(f"could not read the claimed jobs' payloads: {error}", may_have_committed=True) from error
    for index, (payload,) in zip(missing, rows, strict=True):
        payloads[index] = payload or ""  # If it has been deleted, its job fails, and holds up no other.
