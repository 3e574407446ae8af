"""A daemon's HTTP front end, through the standard library and through a bare socket."""

import http.client
import json
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from typing import Any

from support.daemon import Daemon, wait_until

FLAGS = ["--http", "127.0.0.1:0"]
JSON_SIZE = "Inference-Header-Content-Length"


@dataclass
class Answer:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body[: int(self.headers.get(JSON_SIZE, len(self.body)))])

    @property
    def binary(self) -> bytes:
        return self.body[int(self.headers[JSON_SIZE]) :]

    def refused(self, status: int, text: str) -> bool:
        assert (self.status, self.headers["Content-Type"]) == (status, "application/json"), self
        assert text in self.json["error"], self
        return True


def read_answer(connection: socket.socket) -> Answer:
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Answer(response.status, response.headers, response.read())


def head(method: str, path: str, headers: Mapping[str, object]) -> bytes:
    headers = {"Host": "localhost", **headers}
    lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


class Web:
    """For a daemon that was started with FLAGS. Each request has a connection of its own."""

    def __init__(self, daemon: Daemon) -> None:
        pattern = r"listening on https?://127\.0\.0\.1:(\d+)"
        self.daemon = daemon
        self.port = int(wait_until(lambda: re.search(pattern, daemon.log))[1])
        self.address = f"127.0.0.1:{self.port}"

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(
        self, method: str, path: str, body: Any = b"", headers: Mapping[str, object] | None = None
    ) -> socket.socket:
        """Starts a request. A body that is not bytes goes as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        length = {"Content-Length": len(data)} if data else {}
        connection = self.connect()
        connection.sendall(head(method, path, {**length, **(headers or {})}) + data)
        return connection

    def get(self, path: str, headers: Mapping[str, object] | None = None) -> Answer:
        with self.send("GET", path, b"", headers) as connection:
            return read_answer(connection)

    def post(
        self, path: str, body: Any = b"", headers: Mapping[str, object] | None = None
    ) -> Answer:
        with self.send("POST", path, body, headers) as connection:
            return read_answer(connection)

    def metrics(self) -> dict[str, float]:
        """By each series as it is written, such as 'opd_queue_depth{model="a",version="1"}'."""
        lines = self.get("/metrics").body.decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in pairs}
