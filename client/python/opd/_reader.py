"""Turns a connection's bytes into replies. It does no I/O.

msgpack would copy each tensor out of a whole message. So a large message is skimmed as it arrives:
each large bin is received straight into an array of its own, and msgpack reads what remains.
"""

import struct
from collections.abc import Generator
from typing import Any

import msgpack
import numpy as np

from opd._errors import UnavailableError, malformed
from opd._message import ID_BIT
from opd._tensors import Array

_Steps = Generator[None, None, None]

_GREETING = b"\0SP\0\0\x31\0\0"
_BUFFER_SIZE = 64 << 10
_LEAST_DIVERTED = 16 << 10
_ALIGNMENT = 64
_LONGEST_FRAME = (1 << 32) - 1
_LONGEST_HEAD = 5  # of an item: its marker and its length
_BINS = (0xC5, 0xC6)
_DIVERTED = 0  # the extension type that stands for a bin

# By marker: the width of the item's length, if it has one, and its size apart from that length.
_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_SIZES = (
    [1] * 0xA0  # small integers, maps and arrays
    + [1 + length for length in range(32)]  # short strings
    + [1, 1, 1, 1, 2, 3, 5, 3, 4, 6]  # nil and booleans, bins, extensions
    + [5, 9, 2, 3, 5, 9, 2, 3, 5, 9]  # floats, integers
    + [3, 4, 6, 10, 18, 2, 3, 5, 3, 5, 3, 5]  # short extensions, strings, arrays, maps
    + [1] * 32  # small negative integers
)


def _aligned_bytes(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


def _unpack(message: bytearray | memoryview, bins: list[Array]) -> Any:
    def restore(code: int, data: bytes) -> Any:
        return bins[int.from_bytes(data)] if code == _DIVERTED else msgpack.ExtType(code, data)

    try:
        return msgpack.unpackb(message, ext_hook=restore, unicode_errors="replace")
    except (IndexError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise malformed(repr(error)) from error


class Reader:
    """Receive into `space()`, and tell `fill()` how much came. After a failure it is of no use."""

    def __init__(self, url: str, ipc: bool) -> None:
        self.greeted = False
        self._buffer = memoryview(bytearray(_BUFFER_SIZE))
        self._start = self._end = 0
        self._target = self._buffer[:0]  # what is to be filled before the buffer again
        self._replies: list[tuple[int, Any]] = []
        self._steps = self._read_frames(url, ipc)

    @property
    def is_between_frames(self) -> bool:
        return self._start == self._end and not self._target

    def space(self) -> memoryview:
        if self._target:
            return self._target
        held = self._end - self._start
        if self._start:
            self._buffer[:held] = self._buffer[self._start : self._end]
            self._start, self._end = 0, held
        return self._buffer[held:]

    def fill(self, size: int) -> list[tuple[int, Any]]:
        """The replies that are now whole, each with its id."""
        if self._target:
            self._target = self._target[size:]
        else:
            self._end += size
        next(self._steps, None)
        replies, self._replies = self._replies, []
        return replies

    def close(self) -> None:
        """Frees a reply that is partway, without waiting for the garbage collector."""
        self._steps.close()

    def _await(self, size: int) -> _Steps:
        while self._end - self._start < size:
            yield

    def _take(self, size: int) -> memoryview:
        self._start += size
        return self._buffer[self._start - size : self._start]

    def _read_into(self, target: memoryview) -> _Steps:
        held = min(len(target), self._end - self._start)
        target[:held] = self._take(held)
        self._target = target[held:]
        while self._target:
            yield
        self._target = self._buffer[:0]  # an empty view would still keep the memory alive

    def _read_frames(self, url: str, ipc: bool) -> _Steps:
        yield from self._await(len(_GREETING))
        if self._take(len(_GREETING)) != _GREETING:
            raise UnavailableError(
                f"what listens at {url} does not speak opd's protocol; expected an address that "
                "opd was given with --listen"
            )
        self.greeted = True
        head = struct.Struct(f">{ipc:d}sQI")
        while True:
            yield from self._await(head.size)
            kind, length, word = head.unpack(self._take(head.size))
            if kind != b"\1" * ipc or not 4 <= length <= _LONGEST_FRAME or word < ID_BIT:
                raise malformed(f"{url} sent something that is no frame")
            yield from self._read_message(word - ID_BIT, length - 4)

    def _read_message(self, request_id: int, left: int) -> _Steps:
        rest = bytearray()
        bins: list[Array] = []
        while left > _LEAST_DIVERTED:
            yield from self._await(_LONGEST_HEAD)
            small = self._measure_small_items(left)
            if small:
                rest += self._take(small)
                left -= small
            else:
                left -= yield from self._read_item(rest, bins, left)
        yield from self._await(left)
        rest += self._take(left)
        self._replies.append((request_id, _unpack(rest, bins)))

    def _measure_small_items(self, left: int) -> int:
        """The size of the items ahead that are here whole, up to the first that has a length."""
        buffer, position, end = self._buffer, self._start, min(self._end, self._start + left)
        while position < end and (marker := buffer[position]) not in _WIDTHS:
            if position + _SIZES[marker] > end:
                break
            position += _SIZES[marker]
        return position - self._start

    def _read_item(
        self, rest: bytearray, bins: list[Array], left: int
    ) -> Generator[None, None, int]:
        """Moves one item to `rest` or to `bins`, and returns its size."""
        marker, after = self._buffer[self._start], self._start + 1
        length = int.from_bytes(self._buffer[after : after + _WIDTHS.get(marker, 0)])
        size = _SIZES[marker] + length
        if size > left:
            raise malformed("an item reaches past the end of its frame")
        if marker in _BINS and length >= _LEAST_DIVERTED:
            self._take(_SIZES[marker])
            rest += msgpack.packb(msgpack.ExtType(_DIVERTED, len(bins).to_bytes(4)))
            bins.append(_aligned_bytes(length))
            yield from self._read_into(bins[-1].data)
        else:
            item = bytearray(size)
            yield from self._read_into(memoryview(item))
            rest += item
        return size
