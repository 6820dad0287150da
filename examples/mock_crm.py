"""A mock CRM for the tutorial and the demo, with rate limits and faults. `python mock_crm.py` serves it on port 8100.

    GET  /shops/7/contacts?page=1    a page of names, which is empty past the last one
    POST /shops/7/webhook            takes {"name": …}
    GET  /shops/7/webhook            the names that it has taken, in order

It serves 20 pages a second, and 10 to any one shop, and answers 429 beyond that. Shop 3 is unlucky: the first request
for its third page fails, and so does the first delivery to its webhook.
"""

import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGES_A_SECOND, PAGES_A_SECOND_FOR_A_SHOP = 20, 10
LARGE_SHOPS, LARGE_PAGES, SMALL_PAGES = range(100, 200), 30, 3


@dataclass
class PageRequest:
    at: float
    shop: int
    page: int
    status: HTTPStatus


class MockCrm(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int = 0, *, is_quiet: bool = True) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_quiet = is_quiet
        self.lock = threading.Lock()
        self.requests: list[PageRequest] = []
        self.delivered: dict[int, list[str]] = defaultdict(list)
        self._troubles: dict[int, tuple[HTTPStatus, float]] = {}
        self._faults: set[tuple[int, object]] = {(3, 3), (3, "webhook")}

    def __enter__(self) -> "MockCrm":
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def refuse(self, shop: int, status: HTTPStatus, seconds: float) -> None:
        """Answer all of this shop's requests for pages with `status`, for a while."""
        self._troubles[shop] = status, time.monotonic() + seconds

    def get_page(self, shop: int, page: int) -> tuple[HTTPStatus, list[str]]:
        status = self._status_of(shop, page)
        self.requests.append(PageRequest(time.monotonic(), shop, page, status))
        exists = 1 <= page <= (LARGE_PAGES if shop in LARGE_SHOPS else SMALL_PAGES)
        return status, [f"contact {2 * page - 1}", f"contact {2 * page}"] if exists else []

    def deliver(self, shop: int, name: str) -> HTTPStatus:
        if self._fails_once(shop, "webhook"):
            return HTTPStatus.INTERNAL_SERVER_ERROR
        self.delivered[shop].append(name)
        return HTTPStatus.OK

    def _status_of(self, shop: int, page: int) -> HTTPStatus:
        now = time.monotonic()
        trouble, until = self._troubles.get(shop, (HTTPStatus.OK, 0))
        if now < until:
            return trouble
        served = [r.shop for r in self.requests if r.at > now - 1 and r.status == HTTPStatus.OK]
        if len(served) >= PAGES_A_SECOND or served.count(shop) >= PAGES_A_SECOND_FOR_A_SHOP:
            return HTTPStatus.TOO_MANY_REQUESTS
        return HTTPStatus.INTERNAL_SERVER_ERROR if self._fails_once(shop, page) else HTTPStatus.OK

    def _fails_once(self, shop: int, what: object) -> bool:
        fails = (shop, what) in self._faults
        self._faults.discard((shop, what))
        return fails


class Handler(BaseHTTPRequestHandler):
    server: MockCrm

    def do_GET(self) -> None:
        with self.server.lock:
            if match := re.fullmatch(r"/shops/(\d+)/contacts\?page=(\d+)", self.path):
                self._reply(*self.server.get_page(int(match[1]), int(match[2])))
            elif match := re.fullmatch(r"/shops/(\d+)/webhook", self.path):
                self._reply(HTTPStatus.OK, self.server.delivered[int(match[1])])
            else:
                self._reply(HTTPStatus.NOT_FOUND, [])

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            match = re.fullmatch(r"/shops/(\d+)/webhook", self.path)
            status = self.server.deliver(int(match[1]), json.loads(body)["name"]) if match else HTTPStatus.NOT_FOUND
            self._reply(status, [])

    def _reply(self, status: HTTPStatus, names: list[str]) -> None:
        with suppress(ConnectionError):  # The demo kills a worker, which may be waiting for this.
            self.send_response(status)
            if status == HTTPStatus.TOO_MANY_REQUESTS:
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(json.dumps(names if status == HTTPStatus.OK else status.phrase).encode())

    def log_request(self, code: object = "-", size: object = "-") -> None:
        if not self.server.is_quiet:
            print(self.command, self.path, code, flush=True)


if __name__ == "__main__":
    crm = MockCrm(8100, is_quiet=False)
    print(f"The mock CRM is at {crm.url}. Ctrl-C stops it.", flush=True)
    with suppress(KeyboardInterrupt):
        crm.serve_forever()
