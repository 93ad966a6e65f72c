"""Serves the latest report to Prometheus and pprof."""

import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from memtrace.errors import MemtraceError
from memtrace.report import pprof
from memtrace.report.model import Report
from memtrace.tracer.sampling import metrics

MOST_CLIENTS = 16
_PATIENCE = 5.0  # seconds to wait for a fresh report, during a long scan
_PAGES = {
    "/metrics": ("text/plain; version=0.0.4; charset=utf-8", metrics.render),
    "/debug/pprof/heap": ("application/octet-stream", pprof.render),
}


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        """Takes the address at once, so that a bad one fails before any process is touched."""
        self.wants_report = False
        self._report: Report | None = None
        self._published = threading.Condition()
        self._clients = threading.Semaphore(MOST_CLIENTS)
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                host, port, type=self.socket_type
            )[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise MemtraceError(
                f"cannot listen on {host}:{port}: {cause}; give --listen another address"
            ) from error

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def start(self, report: Report) -> None:
        self._report = report
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def publish(self, report: Report | None) -> None:
        """The answer to `wants_report`. None means that the last one is still fresh."""
        with self._published:
            self._report, self.wants_report = report or self._report, False
            self._published.notify_all()

    def fresh_report(self) -> Report:
        """Only the sampler's own thread may make one, and it does so only on demand."""
        with self._published:
            self.wants_report = True
            self._published.wait(_PATIENCE)
            assert self._report
            return self._report

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._clients.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the client has gone
        finally:
            self._clients.release()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        page = _PAGES.get(self.path.partition("?")[0])
        if page is None:
            self.send_error(HTTPStatus.NOT_FOUND, explain=f"Try {' or '.join(_PAGES)}")
            return
        content_type, render = page
        body = render(self.server.fresh_report())
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
