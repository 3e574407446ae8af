"""A client's settings, and the rules that a call follows in either client."""

import math
import os
import ssl
import time

from opd._address import Address, default_url
from opd._errors import DeadlineExceededError, Error, InvalidArgumentError, UnavailableError
from opd._message import ID_BIT, Message
from opd._tensors import Map

DEFAULT_TIMEOUT = 300.0
MAX_RETRIES = 2

_PAUSES = (0.02, 0.2)
_LONGEST_TIMEOUT = 1e6  # more is the same as none, and would overflow some clocks
_RUNNING = ("infer", "run_op", "detect", "segment", "embed", "render")


def _checked_timeout(seconds: float) -> float:
    if not seconds > 0:
        raise InvalidArgumentError(f"timeout is {seconds!r}; expected seconds above 0")
    return seconds if seconds <= _LONGEST_TIMEOUT else math.inf


class Settings:
    def __init__(
        self,
        url: str | None,
        token: str | None,
        timeout: float | None,
        retries: int,
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        if retries not in range(MAX_RETRIES + 1):
            raise InvalidArgumentError(f"retries is {retries!r}; expected 0 to {MAX_RETRIES}")
        self.address = Address(url or default_url(), ssl_context)
        self.token = (os.environ.get("OPD_TOKEN", "") if token is None else token).strip()
        self.timeout = math.inf if timeout is None else _checked_timeout(timeout)
        self.retries = int(retries)


def closed() -> Error:
    return UnavailableError("the client was closed")


class Call:
    """One request, through its attempts."""

    def __init__(self, settings: Settings, method: str, fields: Map, timeout: float | None) -> None:
        self._address = settings.address
        self._timeout = settings.timeout if timeout is None else _checked_timeout(timeout)
        self._deadline = time.monotonic() + self._timeout
        self._pauses = iter(_PAUSES[: settings.retries])
        self._error_from_daemon: Error | None = None
        fields = {"v": 1, "method": method, "token": settings.token or None, **fields}
        # With `inputs` last, the daemon can refuse a request before they have come.
        fields["inputs"] = fields.pop("inputs", None)
        fields = {key: value for key, value in fields.items() if value is not None}
        self._sends_timeout = method in _RUNNING and "timeout_ms" not in fields
        self._message = Message(fields)

    def time_left(self) -> float | None:
        """In seconds; None if there is no limit."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return None if left == math.inf else left

    def frame(self, request_id: int) -> list[memoryview]:
        left = self.time_left() if self._sends_timeout else None
        timeout_ms = math.ceil(left * 1000) if left else None
        return self._message.frame(request_id, bool(self._address.path), timeout_ms)

    def cancellation(self, request_id: int) -> list[memoryview]:
        """The frame of a `cancel`. It has the request's own id, so its reply is dropped with the
        request's, even if an older daemon refuses it."""
        message = Message({"v": 1, "method": "cancel", "ids": [ID_BIT | request_id]})
        return message.frame(request_id, bool(self._address.path), None)

    def expired(self) -> Error:
        url = self._address.url
        return DeadlineExceededError(f"no reply from {url} within {self._timeout:g} s")

    def pause_after(self, error: UnavailableError, reached: bool) -> float:
        """How long to wait before the next attempt. If there is none, the failure is raised.

        What became of a request that reached a daemon says more than a later failure to connect.
        """
        if reached:
            self._error_from_daemon = error
        pause = next(self._pauses, math.inf)
        if time.monotonic() + pause >= self._deadline:
            raise self._error_from_daemon or error
        return pause
