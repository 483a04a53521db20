"""The HTTP server for /metrics, /healthz and /readyz of a long-running command."""

import errno
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Protocol, override

from prometheus_client import CollectorRegistry, MetricsHandler

from moodwire.config.monitoring import DEFAULT_METRICS_PORT
from moodwire.errors import ConfigurationError

_DEFAULT_PORTS = range(DEFAULT_METRICS_PORT, DEFAULT_METRICS_PORT + 64)
log = logging.getLogger(__name__)


class HealthProbes(Protocol):
    """The state behind /healthz and /readyz. The server's threads call its methods."""

    def get_liveness_failure(self) -> str | None:
        """Return why the process is not live, or None if it is."""

    def get_readiness_failure(self) -> str | None:
        """Return why the process is not ready, or None if it is."""


@contextmanager
def serve_probes(
    health: HealthProbes, metric_registry: CollectorRegistry, host: str, port: int | None
) -> Iterator[int]:
    """Serve the endpoints on a background thread, and yield the bound port. None selects a free default port."""
    probes = {"/healthz": health.get_liveness_failure, "/readyz": health.get_readiness_failure}

    class Handler(MetricsHandler):
        registry = metric_registry
        timeout = 10

        @override
        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path in probes:
                failure = probes[path]()
                self.send_response(503 if failure else 200)
                self.send_header("Content-Type", "text/plain; charset=utf-8")
                self.end_headers()
                self.wfile.write(f"{failure or 'ok'}\n".encode())
            else:
                self.send_error(404)

    with _bind_server(host, port, Handler) as server:
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        log.info("Metrics are at http://%s:%d/metrics.", host, server.server_port)
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _bind_server(host: str, port: int | None, handler: type[MetricsHandler]) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        @override
        def handle_error(self, *_: object) -> None:
            """Suppress the traceback when a client disconnects."""

    for candidate_port in _DEFAULT_PORTS if port is None else [port]:
        try:
            return Server((host, candidate_port), handler)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigurationError(f"cannot serve metrics on {host}:{candidate_port}: {error.strerror}") from None
    raise ConfigurationError(
        f"metrics port {port or DEFAULT_METRICS_PORT} is in use; choose another with --metrics-port"
    )
