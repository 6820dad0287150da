"""An LLM pipeline: fetch a document, embed its chunks, summarise it, wait for approval, and publish.

Run it with `python examples/llm_pipeline.py`. Kill its worker at any point: no finished call is paid for again.
"""

import asyncio
import os
from datetime import timedelta

import llm_provider as provider

from queuety_async import Job, Queuety, current_job, steps
from queuety_async.middleware import HonoursRetryAfter, RateLimited


def llm_limits(text: str) -> list:
    """Every call to the provider shares these, whichever job or web request makes it."""
    return [
        HonoursRetryAfter("llm"),
        RateLimited(500, 1, key="llm"),
        RateLimited(200_000, 60, key="llm:tokens", cost=len(text) // 3),
    ]


async def embed(chunk: str) -> list[float]:
    reply = await provider.embed(chunk, steps.idempotency_key())
    current_job().settle("llm:tokens", reply.tokens)
    return reply.value


async def summarise(text: str) -> str:
    reply = await provider.complete(text, steps.idempotency_key())
    current_job().settle("llm:tokens", reply.tokens)
    return reply.value


class Embed(Job):
    chunk: str

    async def handle(self) -> list[float]:
        return await steps.run("embed", embed, self.chunk, middleware=llm_limits(self.chunk))


class Publish(Job):
    doc_id: int

    async def handle(self) -> str:
        text = await steps.run("fetch", provider.fetch, self.doc_id)
        vectors = await steps.gather("embed", [Embed(chunk) for chunk in text.splitlines()])
        summary = await steps.run("summarise", summarise, text, middleware=llm_limits(text))
        if not await steps.wait_for("approved", timeout=timedelta(days=3)):
            return "rejected"
        return await steps.run("publish", provider.publish, summary, vectors)


async def main() -> None:
    async with Queuety(os.environ.get("QUEUETY_DSN", "embedded")).worker():
        ref = await Publish(doc_id=7).dispatch()
        async for info in ref.watch():
            print(f"{info.status:<10} {info.reason or ''}")
            if info.reason == "waits for the signal 'approved'":
                await ref.signal("approved", True)
        print(await ref.result())


if __name__ == "__main__":
    asyncio.run(main())
