"""An aiohttp app with a worker inside it.

QUEUETY_DSN=embedded python -m examples.aiohttp_app
curl -X POST 'localhost:8000/reports?pages=3'
curl localhost:8000/reports/1
curl localhost:8000/reports/1/result
"""

import asyncio
import os

from aiohttp import web

from queuety_async import Job, JobNotFound, NoResult, Queuety, current_job


class BuildReport(Job):
    pages: int

    async def handle(self) -> str:
        for page in range(1, self.pages + 1):
            await asyncio.sleep(0.1)
            current_job().progress(page, self.pages)
        return f"a report of {self.pages} pages"


app = Queuety()
routes = web.RouteTableDef()


@routes.post("/reports")
async def request_report(request: web.Request) -> web.Response:
    pages = request.query.get("pages", "")
    if not (pages.isdecimal() and len(pages) < 5 and 1 <= int(pages) <= 1000):
        raise web.HTTPUnprocessableEntity(text="pages must be from 1 to 1000")
    ref = await BuildReport(int(pages)).dispatch(unique=True)
    return web.json_response({"id": ref.id, "created": ref.created}, status=202)


@routes.get(r"/reports/{id:\d{1,18}}")
async def show_progress(request: web.Request) -> web.Response:
    try:
        info = await app.job(int(request.match_info["id"])).info()
    except JobNotFound:
        raise web.HTTPNotFound() from None
    return web.json_response({"status": info.status, "pages_done": info.progress.done if info.progress else 0})


@routes.get(r"/reports/{id:\d{1,18}}/result")
async def wait_for_report(request: web.Request) -> web.Response:
    try:
        return web.json_response({"report": await app.job(int(request.match_info["id"])).result(timeout=20)})
    except (JobNotFound, NoResult):
        raise web.HTTPNotFound() from None
    except TimeoutError:
        raise web.HTTPGatewayTimeout() from None


web_app = web.Application()
web_app.add_routes(routes)
web_app.cleanup_ctx.append(app.cleanup_ctx(concurrency=10, shutdown_grace=2))

if __name__ == "__main__":
    web.run_app(web_app, host="127.0.0.1", port=int(os.environ.get("PORT", 8000)))
