"""An asyncio connection, which carries any number of calls at once."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any, cast

from opd._address import Address, tune_tcp
from opd._call import Call
from opd._errors import Error
from opd._message import GREETING, ID_BIT
from opd._reader import Reader

# A transport copies what the socket does not take at once, so it is given little at a time.
_SLICE = 64 << 10


class Connection(asyncio.BufferedProtocol):
    """It starts to connect at once, and calls may be made on it from then on."""

    def __init__(self, address: Address) -> None:
        self.replies = 0
        self.retired = False
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._address = address
        self._reader = Reader(address.url, bool(address.path))
        self._transport: asyncio.Transport | None = None
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._last_id = 0
        self._unsent: deque[deque[memoryview]] = deque()
        self._sending = deque([memoryview(GREETING)])  # a frame that has begun must end
        self._paused = False
        self._connecting = asyncio.create_task(self._connect())

    @property
    def greeted(self) -> bool:
        return self._reader.greeted

    async def exchange(self, call: Call) -> Any:
        """The reply. It may be cancelled at any point, which stops the daemon's work too."""
        # Ids wrap around, perhaps while a slow call still has its own.
        while (request_id := (self._last_id + 1) % ID_BIT) in self._waiting:
            self._last_id = request_id
        self._last_id = request_id
        frame = deque(call.frame(request_id))
        reply = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        try:
            self._unsent.append(frame)
            self._write()
            return await reply
        finally:
            del self._waiting[request_id]
            if frame and frame is not self._sending:
                frame.clear()
            elif reply.cancelled():
                self._unsent.appendleft(deque(call.cancellation(request_id)))
                self._write()
            if self.retired:
                self.retire()

    def retire(self) -> None:
        """It takes no more calls, and closes once those that it has are over."""
        self.retired = True
        if not self._waiting:
            self._close()

    def fail(self, error: Error) -> None:
        self.retired = True
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(type(error)(*error.args))  # each gets a traceback of its own
        self._close()

    def _close(self) -> None:
        self._connecting.cancel()
        if self._transport:
            self._transport.abort()
        elif not self.ended.done():
            self.ended.set_result(None)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        address = self._address
        try:
            if address.path:
                await loop.create_unix_connection(lambda: self, address.path)
            else:
                await loop.create_connection(
                    lambda: self, address.host, address.port, ssl=address.ssl_context
                )
        except (OSError, UnicodeError) as error:
            self.fail(address.cannot_connect(error))

    def _write(self) -> None:
        transport = self._transport
        while transport and not self._paused and not transport.is_closing():
            if self._sending:
                part = self._sending.popleft()
                if len(part) > _SLICE:
                    self._sending.appendleft(part[_SLICE:])
                transport.write(part[:_SLICE])
            elif self._unsent:
                self._sending = self._unsent.popleft()
            else:
                return

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=1, low=0)
        if self.ended.done():
            self._transport.abort()
        elif not self._address.path:
            with suppress(OSError):  # a connection that is lost already says so next
                tune_tcp(transport.get_extra_info("socket"))
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._reader.close()
        self.fail(self._address.lost(exc))

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._write()

    def eof_received(self) -> None:
        # The transport would first wait for its own writes, which nobody may be reading.
        self.fail(self._address.lost(None))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.space()

    def buffer_updated(self, nbytes: int) -> None:
        try:
            replies = self._reader.fill(nbytes)
        except Error as error:
            self.fail(error)
            return
        self.replies += len(replies)
        for request_id, message in replies:
            reply = self._waiting.get(request_id)
            if reply and not reply.done():
                reply.set_result(message)
