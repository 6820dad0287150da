"""A mock of the services that llm_pipeline.py calls. If LLM_BILL names a file, each call adds a line to it."""

import asyncio
import json
import os
import random
from dataclasses import dataclass
from typing import Any

CHUNKS = 200


@dataclass
class Reply:
    value: Any
    tokens: int


async def fetch(doc_id: int) -> str:
    await _serve("fetch", str(doc_id))
    return "\n".join(f"Paragraph {number} of document {doc_id}." for number in range(CHUNKS))


async def embed(text: str, idempotency_key: str) -> Reply:
    await _serve("embed", idempotency_key)
    return Reply([len(text) / 100, sum(text.encode()) / 1000], len(text.split()))


async def complete(prompt: str, idempotency_key: str) -> Reply:
    await _serve("complete", idempotency_key)
    return Reply(f"a summary of {len(prompt.splitlines())} paragraphs", len(prompt.split()))


async def publish(summary: str, vectors: list[list[float]]) -> str:
    await _serve("publish", summary)
    return f"Published {summary}, with {len(vectors)} vectors"


async def _serve(call: str, key: str) -> None:
    if path := os.environ.get("LLM_BILL"):
        with open(path, "a") as bill:
            bill.write(json.dumps([call, key, os.getpid()]) + "\n")
    await asyncio.sleep(random.uniform(0.01, 0.05))
