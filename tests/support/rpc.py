"""A daemon's gRPC front end, through Triton's client and through bare HTTP/2 frames."""

import re
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from support.client import Array
from support.daemon import Daemon, wait_until

FLAGS = ["--grpc", "127.0.0.1:0"]
SERVICE = "/inference.GRPCInferenceService/"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM, ACK, END_HEADERS = 1, 1, 4


def address_of(daemon: Daemon) -> str:
    """For a daemon that was started with FLAGS."""
    return str(wait_until(lambda: re.search(r"listening on grpcs?://(\S+)", daemon.log))[1])


def tensors(**arrays: Array) -> list[Any]:
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def request(model: str, **arrays: Array) -> Any:
    """A ModelInferRequest with raw contents."""
    inputs = [
        {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
        for name, x in arrays.items()
    ]
    raw = [x.tobytes() for x in arrays.values()]
    return service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw)


def prefixed(message: bytes, compressed: int = 0) -> bytes:
    return struct.pack(">BI", compressed, len(message)) + message


def frame(kind: int, flags: int = 0, stream: int = 0, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def literals(headers: Mapping[str, str]) -> bytes:
    """HPACK without its tables, for names and values of under 127 bytes."""
    texts = ((name.encode(), value.encode()) for name, value in headers.items())
    return b"".join(b"\0%c%s%c%s" % (len(name), name, len(value), value) for name, value in texts)


def opening(stream: int, method: str, more: Mapping[str, str] | None = None) -> bytes:
    """The frame that starts a call."""
    headers = {":method": "POST", ":scheme": "http", ":path": SERVICE + method, ":authority": "a"}
    headers |= {"content-type": "application/grpc", **(more or {})}
    return frame(HEADERS, END_HEADERS, stream, literals(headers))


@dataclass
class Frame:
    kind: int
    flags: int
    stream: int
    payload: bytes


class Frames:
    """An HTTP/2 connection that sends only what it is told to."""

    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self.socket.makefile("rb")
        self.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", frame(SETTINGS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self.socket.close()

    def __iter__(self) -> Iterator[Frame]:
        """Until the daemon closes the connection."""
        with suppress(ConnectionResetError):
            while len(head := self._reader.read(9)) == 9:
                payload = self._reader.read(int.from_bytes(head[:3], "big"))
                yield Frame(head[3], head[4], int.from_bytes(head[5:], "big"), payload)

    def send(self, *frames: bytes) -> None:
        self.socket.sendall(b"".join(frames))

    def next(self, kind: int) -> Frame:
        return next(each for each in self if each.kind == kind)

    def messages(self) -> list[bytes]:
        """Those of the one open call, once it has ended."""
        data, messages = b"", []
        for each in self:
            data += each.payload if each.kind == DATA else b""
            if each.kind == HEADERS and each.flags & END_STREAM:
                break
        while data:
            end = 5 + int.from_bytes(data[1:5], "big")
            messages.append(data[5:end])
            data = data[end:]
        return messages
