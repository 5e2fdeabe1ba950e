"""Clients that leave, at every stage of a request."""

import json
import socket
import struct
import time

from tests.support.brakes import SECONDS

STAGES = ["sending", "sent", "waiting", "headers", "streaming", "streaming"]


def hang_up(server, rng, route, body, stage):
    content = json.dumps(body)
    request = (
        f"POST {route} HTTP/1.1\r\nHost: soak\r\nAuthorization: Bearer {server.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}"
    ).encode()
    with socket.create_connection(("127.0.0.1", server.port), SECONDS) as connection:
        if rng.random() < 0.5:  # A reset, as from a client that was killed.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.sendall(request[: rng.randrange(len(request)) if stage == "sending" else None])
        if stage == "waiting":
            time.sleep(rng.uniform(0, 0.1))
        elif stage in ("headers", "streaming"):
            with connection.makefile("rb") as lines:
                status = int(lines.readline().split()[1])
                if status == 200 and stage == "streaming":
                    _read_events(lines, rng.randint(1, 40))
                return status
    return None


def _read_events(lines, count):
    for _ in range(count):
        if next(line for line in lines if line.startswith(b"data: ")).startswith(b"data: [DONE]"):
            break
