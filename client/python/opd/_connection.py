"""A blocking connection, which carries one call at a time."""

import select
import socket
import ssl
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

from opd._address import Address, tune_tcp
from opd._call import Call
from opd._errors import malformed
from opd._message import GREETING
from opd._reader import Reader

_PARTS_PER_WRITE = 64
_REQUEST_ID = 1
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_Replies = list[tuple[int, Any]]


def _is_own_timeout(error: OSError) -> bool:
    """The kernel's, when a peer has vanished, has an errno."""
    return isinstance(error, TimeoutError) and error.errno is None


def _write_some(connection: socket.socket, parts: deque[memoryview]) -> None:
    with suppress(*_WOULD_BLOCK):
        if isinstance(connection, ssl.SSLSocket):
            sent = connection.send(parts[0])
        else:
            sent = connection.sendmsg(islice(parts, _PARTS_PER_WRITE), (), _NO_SIGNAL)
        while parts and sent >= len(parts[0]):
            sent -= len(parts.popleft())
        if sent:
            parts[0] = parts[0][sent:]


class Connection:
    """Connects at its first exchange. If one fails, close it."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._reader = Reader(address.url, bool(address.path))
        self._socket: socket.socket | None = None
        self.closed = False

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        # No shutdown: a parent process may be using the same connection.
        self.closed = True
        if self._socket:
            self._socket.close()
        self._reader.close()

    @property
    def greeted(self) -> bool:
        return self._reader.greeted

    def is_stale(self) -> bool:
        """Whether the peer has hung up. It has nothing else to say to an idle client."""
        assert self._socket
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0)) or not self._reader.is_between_frames

    def exchange(self, call: Call) -> Any:
        """Raises TimeoutError when the call's time is up, and an Error for any other failure."""
        try:
            connection = self._socket or self._connect(call)
            if replies := self._send(connection, deque(call.frame(_REQUEST_ID)), call):
                self.close()  # which spares the rest of the upload
            else:
                replies = self._await_reply(connection, call)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and _is_own_timeout(error):
                raise
            explain = self._address.lost if self.greeted else self._address.cannot_connect
            raise explain(error) from None
        if [request_id for request_id, _ in replies] != [_REQUEST_ID]:
            raise malformed("it answers a request that was not sent")
        return replies[0][1]

    def _connect(self, call: Call) -> socket.socket:
        address = self._address
        if address.path:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(call.time_left())
            self._socket.connect(address.path)
        else:
            self._socket = self._connect_tcp(call)
        if context := address.ssl_context:
            self._socket.settimeout(call.time_left())
            self._socket = context.wrap_socket(self._socket, server_hostname=address.host)
        self._send(self._socket, deque([memoryview(GREETING)]), call)
        while not self.greeted:
            if self._receive(self._socket, call.time_left()):
                raise malformed("it answers a request that was not sent")
        return self._socket

    def _connect_tcp(self, call: Call) -> socket.socket:
        """socket.create_connection() would give each address the whole of the time."""
        failure = OSError("the host has no address")
        found = socket.getaddrinfo(self._address.host, self._address.port, type=socket.SOCK_STREAM)
        for family, kind, protocol, _, place in found:
            left = call.time_left()
            try:
                self._socket = socket.socket(family, kind, protocol)
                self._socket.settimeout(left)
                self._socket.connect(place)
                tune_tcp(self._socket)
                return self._socket
            except OSError as error:
                failure = error
                if self._socket:
                    self._socket.close()
        raise failure

    def _send(self, connection: socket.socket, parts: deque[memoryview], call: Call) -> _Replies:
        """Stops at a reply, which before the request's end can only be a refusal."""
        connection.settimeout(0)
        while True:
            _write_some(connection, parts)
            if not parts:
                return []
            poll = select.poll()
            poll.register(connection, select.POLLIN | select.POLLOUT)
            left = call.time_left()
            if any(events != select.POLLOUT for _, events in poll.poll(left and left * 1000)):
                with suppress(*_WOULD_BLOCK):
                    while not (replies := self._receive(connection, 0)):
                        pass
                    return replies

    def _await_reply(self, connection: socket.socket, call: Call) -> _Replies:
        try:
            while not (replies := self._receive(connection, call.time_left())):
                pass
        except BaseException:
            # Closing tells the daemon nothing while a forked process has the socket too.
            with suppress(OSError):
                connection.settimeout(0)
                _write_some(connection, deque(call.cancellation(_REQUEST_ID)))
            raise
        return replies

    def _receive(self, connection: socket.socket, timeout: float | None) -> _Replies:
        connection.settimeout(timeout)
        size = connection.recv_into(self._reader.space())
        if size == 0:
            raise self._address.lost(None)
        return self._reader.fill(size)
