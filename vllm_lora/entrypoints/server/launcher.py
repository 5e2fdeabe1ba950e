"""The server's process: its socket, its log, its start, and the two ways that it ends."""

import asyncio
import gc
import ipaddress
import logging
import os
import queue
import signal
import socket
import ssl
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn

from vllm_lora import checks
from vllm_lora.engine.arg_utils import AsyncEngineArgs
from vllm_lora.entrypoints.server.app import Service, assemble
from vllm_lora.entrypoints.server.auth import Keys
from vllm_lora.entrypoints.server.middleware import access_logger
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.host.memory import return_freed_memory

logger = logging.getLogger(__name__)

_LOG_LEVELS = "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
# Once the engine is down: how long /health still answers, and clients get to read their errors.
_GRACE_SECONDS = 2
_EXIT_SECONDS = 5
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
# Each thread has a heap of its own, in which an unloaded adapter would stay resident. Having
# glibc return large blocks at once instead costs every step its logits' page faults.
_TRIM_TICKS = 50  # uvicorn ticks ten times a second.
_KEYS_SECONDS = 0.5  # Between looks at the keys file.


def serve(engine_args: AsyncEngineArgs, settings: ServerArgs) -> int:
    """Run the server until it is stopped, and return the exit status."""
    _set_up_logging()
    keys = Keys(settings.api_key or (), settings.api_keys_file)
    with bind(settings) as bound, following(keys):
        if not settings.uds:
            warn_if_open(bound.getsockname()[0], bool(keys))
        service = assemble(engine_args, settings, keys)
        # A full collection would otherwise walk torch and transformers while every stream waits.
        gc.collect()
        gc.freeze()
        try:
            Server(service, settings).run([bound])
        finally:
            service.engine.shutdown(timeout=0)
    status = int(service.engine.dead_error.__cause__ is not None)
    _leave_stuck_threads(status)
    service.models.close()
    return status


@contextmanager
def following(keys: Keys) -> Iterator[None]:
    """Read the keys file when it changes and on SIGHUP, on a thread that no request holds up."""
    signals: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Its `put` is safe in a handler.

    def follow() -> None:
        while True:
            try:
                if not signals.get(timeout=_KEYS_SECONDS):
                    return
                keys.refresh(at_once=True)
            except queue.Empty:
                keys.refresh()

    before = signal.signal(signal.SIGHUP, lambda *_: signals.put(True))
    threading.Thread(target=follow, name="keys-file", daemon=True).start()
    try:
        yield
    finally:
        signals.put(False)
        signal.signal(signal.SIGHUP, before)


class Server(uvicorn.Server):
    """uvicorn's server, which drains on a signal and exits soon after the engine has died."""

    def __init__(self, service: Service, settings: ServerArgs) -> None:
        config = uvicorn.Config(
            service.app,
            lifespan="off",
            ws="none",
            log_level=settings.uvicorn_log_level,
            access_log=False,  # The middleware's has the key's name and the request's id.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=settings.ssl_cert_reqs,
        )
        shows_info = logging.getLogger("uvicorn.error").isEnabledFor(logging.INFO)
        logs_access = shows_info and not settings.disable_uvicorn_access_log
        access_logger.setLevel(logging.INFO if logs_access else logging.WARNING)
        logging.getLogger("uvicorn.asgi").disabled = True  # Its trace has the query string.
        super().__init__(config)
        self._engine, self._app, self._settings = service.engine, service.app, settings
        self._models = service.models
        self._down_since: float | None = None
        self._is_hurried = False  # By a second Ctrl-C.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except OSError as error:  # Another process bound the port too, and listened first.
            raise cannot_listen(self._settings, error) from None
        for bound in sockets or ():
            logger.info("Serving at %s", describe(bound, self._settings))

    async def main_loop(self) -> None:
        following = asyncio.create_task(self._models.follow_folders())
        await super().main_loop()
        following.cancel()

    async def on_tick(self, counter: int) -> bool:
        if counter and counter % _TRIM_TICKS == 0:
            await asyncio.to_thread(return_freed_memory)
        return await super().on_tick(counter) or self._is_grace_over()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain. Unlike uvicorn's, it does not re-raise the signal: a drain succeeds."""
        self._is_hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = self._app.state.is_draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Take no new requests, and give the others until the time-out."""
        deadline = time.monotonic() + self._settings.shutdown_timeout
        draining = asyncio.create_task(super().shutdown(sockets))
        while (await asyncio.wait([draining], timeout=0.05))[1]:
            if self._engine.is_running and (self._is_hurried or time.monotonic() > deadline):
                self._engine.shutdown(timeout=0)
            if self._is_grace_over():
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await draining

    def _is_grace_over(self) -> bool:
        if self._engine.is_running:
            return False
        self._down_since = self._down_since or time.monotonic()
        return time.monotonic() - self._down_since > _GRACE_SECONDS


def _set_up_logging() -> None:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() or "INFO"
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in "vllm_lora", "vllm_lora_cpu", "vllm_lora_cuda", "vllm_lora_neuron":
        logging.getLogger(name).setLevel(checks.choice("VLLM_LOGGING_LEVEL", level, _LOG_LEVELS))


def _leave_stuck_threads(status: int) -> None:
    """End the process a little later if a download or a step that hangs still keeps it alive."""

    def leave() -> None:
        sys.stderr.flush()
        os._exit(status)

    timer = threading.Timer(_EXIT_SECONDS, leave)
    timer.daemon = True
    timer.start()


def bind(settings: ServerArgs) -> socket.socket:
    """Bind the socket before the model loads, so that a busy port shows at once."""
    _check_certificates(settings)
    try:
        return (
            _bind_file(settings.uds) if settings.uds else _bind_port(settings.host, settings.port)
        )
    except (OSError, UnicodeError) as error:
        raise cannot_listen(settings, error) from None


def cannot_listen(settings: ServerArgs, error: Exception) -> ValueError:
    where = repr(settings.uds) if settings.uds else f"{settings.host!r}, port {settings.port}"
    flags = "--uds" if settings.uds else "--host or --port"
    return ValueError(f"Cannot listen on {where}: {error}. Change {flags}.")


def describe(listener: socket.socket, settings: ServerArgs) -> str:
    if settings.uds:
        return f"unix:{settings.uds}"
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if settings.ssl_certfile else 'http'}://{host}:{port}"


def warn_if_open(address: str, has_keys: bool) -> None:
    if not (has_keys or ipaddress.ip_address(address).is_loopback):
        logger.warning(
            "The server listens on %s with no API key, so anyone who can reach it can use every "
            "route. Pass --api-key or --api-keys-file.",
            address,
        )


def _bind_port(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    # Only for a socket that names its protocol does asyncio turn off Nagle's delay.
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return _bound(listener, address)


def _bind_file(path: str) -> socket.socket:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path):
            os.unlink(path)  # Left by an earlier run.
    return _bound(socket.socket(socket.AF_UNIX), path)


def _bound(listener: socket.socket, address: str | tuple[object, ...]) -> socket.socket:
    try:
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def _check_certificates(settings: ServerArgs) -> None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs:
            raise ValueError("The other --ssl flags need --ssl-certfile.")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
    except OSError as error:
        raise ValueError(f"A file of the --ssl flags cannot be used: {error}.") from None
