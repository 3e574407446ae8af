"""Requests as frames, and replies as results. A large bin is sent from the memory that it is in."""

import struct
from typing import Any

import msgpack
import numpy as np

from opd._errors import InvalidArgumentError, TooLargeError, from_code, malformed
from opd._tensors import Map

GREETING = b"\0SP\0\0\x30\0\0"
ID_BIT = 1 << 31

Part = bytes | bytearray | memoryview

_LEAST_BORROWED = 4096
_LONGEST_BIN = (1 << 32) - 1
_TIMEOUT_KEY = msgpack.packb("timeout_ms")


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be sent")


class Message:
    """A request that is packed once, and framed for each attempt."""

    def __init__(self, fields: Map) -> None:
        self._count = len(fields)
        self._parts: list[Part] = []
        packer = msgpack.Packer(autoreset=False, default=_plain)
        for key, value in fields.items():
            try:
                packer.pack(key)
                self._pack(packer, value)
            except (OverflowError, RecursionError, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{key}: {error}") from None
        self._parts.append(packer.bytes())
        self._size = sum(map(len, self._parts))

    def _pack(self, packer: Any, value: object) -> None:
        if isinstance(value, dict):
            packer.pack_map_header(len(value))
            for key, item in value.items():
                packer.pack(key)
                self._pack(packer, item)
        elif isinstance(value, list):
            packer.pack_array_header(len(value))
            for item in value:
                self._pack(packer, item)
        elif isinstance(value, Part) and memoryview(value).nbytes >= _LEAST_BORROWED:
            data = memoryview(value).cast("B")
            if len(data) > _LONGEST_BIN:
                raise TooLargeError(f"{len(data)} bytes are past msgpack's limit of {_LONGEST_BIN}")
            self._parts += [packer.bytes() + struct.pack(">BI", 0xC6, len(data)), data]
            packer.reset()
        else:
            packer.pack(value)

    def frame(self, request_id: int, ipc: bool, timeout_ms: int | None) -> list[memoryview]:
        timeout = _TIMEOUT_KEY + msgpack.packb(timeout_ms) if timeout_ms else b""
        opening = struct.pack(">IBI", ID_BIT | request_id, 0xDF, self._count + bool(timeout))
        length = struct.pack(">Q", len(opening) + len(timeout) + self._size)
        head = b"".join([b"\1" * ipc, length, opening, timeout, self._parts[0]])
        return [memoryview(part) for part in (head, *self._parts[1:]) if len(part)]


def unwrap_reply(reply: Any) -> Map:
    """The keys of a successful reply, less its envelope. A failure is raised."""
    if not isinstance(reply, dict) or not isinstance(reply.get("ok"), bool):
        raise malformed('expected a map with a boolean "ok"')
    if not reply.pop("ok"):
        error = reply["error"] if isinstance(reply.get("error"), dict) else {}
        raise from_code(str(error.get("code")), str(error.get("message", "no reason was given")))
    reply.pop("v", None)
    return reply
