"""The server's socket. It is bound before the model loads, so that a busy port shows at once."""

import ipaddress
import logging
import os
import socket
import ssl
import stat
from contextlib import suppress

from vllm_lora.entrypoints.server.settings import ServerArgs

logger = logging.getLogger(__name__)


def bind(settings: ServerArgs) -> socket.socket:
    """It refuses connections until the server listens on it."""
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
