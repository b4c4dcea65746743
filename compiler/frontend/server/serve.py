"""Runs the application under uvicorn, from warm-up until a signal has drained it."""

import gc
import resource
import signal
import socket
import sys
from types import FrameType

import uvicorn

from compiler.frontend.server.access import Access
from compiler.frontend.server.admission import Admission
from compiler.frontend.server.app import App
from compiler.frontend.server.service import Service
from compiler.quoting import visible

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that none sends on one that is closing."""
_DRAIN_SECONDS = 600
_SPARE_FILES = 1024


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again after draining, and waits for open streams even when forced."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def serve(service: Service, listener: socket.socket, access: Access, max_queue: int) -> None:
    print("Warming up", file=sys.stderr, flush=True)
    service.model.warm_up()
    gc.freeze()  # Tracing leaves millions of objects, and each full collection of them would stall every stream.
    service.model._lead_or_follow()
    admission = Admission(service.model.program.options.max_sequences + max_queue)
    _allow_open_files(admission.capacity + _SPARE_FILES)
    config = uvicorn.Config(
        App(service, access, admission),
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn does this too, but after the port has opened.
        signal.signal(number, server.handle_exit)
    listener.listen(config.backlog)
    print(f"Serving {visible(service.name)} at {_url(listener)}", file=sys.stderr, flush=True)
    server.run([listener])


def _allow_open_files(count: int) -> None:
    """Each waiting request holds a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if listener.family == socket.AF_INET6 else f"http://{host}:{port}/v1"
