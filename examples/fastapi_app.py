"""A FastAPI app with a worker inside it.

QUEUETY_DSN=embedded uvicorn examples.fastapi_app:api
curl -X POST 'localhost:8000/reports?pages=3'
curl localhost:8000/reports/1
curl localhost:8000/reports/1/result
"""

import asyncio
from typing import Annotated

from fastapi import FastAPI, HTTPException, Path, Query

from queuety_async import Job, JobNotFound, NoResult, Queuety, current_job

ReportId = Annotated[int, Path(ge=1, lt=2**63)]


class BuildReport(Job):
    pages: int

    async def handle(self) -> str:
        for page in range(1, self.pages + 1):
            await asyncio.sleep(0.1)
            current_job().progress(page, self.pages)
        return f"a report of {self.pages} pages"


app = Queuety()
api = FastAPI(lifespan=app.lifespan(concurrency=10, shutdown_grace=2))


@api.post("/reports", status_code=202)
async def request_report(pages: Annotated[int, Query(ge=1, le=1000)]) -> dict[str, object]:
    ref = await BuildReport(pages).dispatch(unique=True)
    return {"id": ref.id, "created": ref.created}


@api.get("/reports/{id}")
async def show_progress(id: ReportId) -> dict[str, object]:
    try:
        info = await app.job(id).info()
    except JobNotFound:
        raise HTTPException(404) from None
    return {"status": info.status, "pages_done": info.progress.done if info.progress else 0}


@api.get("/reports/{id}/result")
async def wait_for_report(id: ReportId) -> dict[str, object]:
    try:
        return {"report": await app.job(id).result(timeout=20)}
    except (JobNotFound, NoResult):
        raise HTTPException(404) from None
    except TimeoutError:
        raise HTTPException(504) from None
