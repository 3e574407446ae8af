"""Where the daemon is, and what to say when it cannot be reached."""

import grp
import os
import re
import socket
import ssl
import stat
from functools import cached_property
from pathlib import Path

from opd._errors import Error, InvalidArgumentError, PermissionDeniedError, UnavailableError

SERVICE_SOCKET = "/run/opd/opd.sock"

_LONGEST_PATH = 107
_NETWORK_URL = re.compile(r"(tls\+)?tcp://(?:\[([^/\[\]\0]+)\]|([^/\[\]:\0]+)):([0-9]{1,5})")
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def _own_folder() -> Path:
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    # After su or sudo the variable may name another user's folder.
    if runtime.is_absolute() and os.path.isdir(runtime) and runtime.stat().st_uid == os.geteuid():
        return runtime / "opd"
    return Path(f"/tmp/opd-{os.geteuid()}")


def _is_private(folder: Path) -> bool:
    """Whether nobody else could have put a socket there."""
    try:
        status = folder.lstat()
    except OSError:
        return True
    mode = status.st_mode
    return stat.S_ISDIR(mode) and status.st_uid == os.geteuid() and not mode & 0o077


def _may_exist(path: str | Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def default_url() -> str:
    """$OPD_URL; or else this user's socket, unless only the system service has one."""
    if url := os.environ.get("OPD_URL"):
        return url
    folder = _own_folder()
    private = _is_private(folder)
    if not (private and _may_exist(folder / "opd.sock")) and _may_exist(SERVICE_SOCKET):
        return f"ipc://{SERVICE_SOCKET}"
    if not private:
        raise PermissionDeniedError(
            f"{folder} must be a folder of user {os.geteuid()} with mode 0700; "
            "remove it, or name a socket elsewhere"
        )
    return f"ipc://{folder}/opd.sock"


def _access_hint(path: Path) -> str:
    """Names the group of the socket, or of the folder that hides it, if that would be let in."""
    for place in (path, *path.parents):
        if os.path.exists(place):
            status = place.stat()
            if not status.st_mode & (stat.S_IXGRP if place.is_dir() else stat.S_IWGRP):
                return f"; {place} is open only to its owner"
            try:
                return f"; this user must be in the group {grp.getgrgid(status.st_gid).gr_name}"
            except KeyError:
                return f"; this user must be in the group {status.st_gid}"
    return ""


class Address:
    """A checked URL: a `path`, or else a `host` and a `port`, with `tls` or without."""

    def __init__(self, url: str, ssl_context: ssl.SSLContext | None) -> None:
        self.url = url
        self.path = url.removeprefix("ipc://") if url.startswith("ipc://") else ""
        match = _NETWORK_URL.fullmatch(url)
        self.tls = bool(match and match[1])
        self.host = (match[2] or match[3]) if match else ""
        self.port = int(match[4]) if match else 0
        self._ssl_context = ssl_context
        if not (0 < len(os.fsencode(self.path)) <= _LONGEST_PATH or 0 < self.port < 1 << 16):
            raise InvalidArgumentError(
                f"{url!r} is no usable URL; expected ipc://PATH, with a path of at most "
                f"{_LONGEST_PATH} bytes, tcp://HOST:PORT or tls+tcp://HOST:PORT"
            )
        if ssl_context and not self.tls:
            raise InvalidArgumentError(f"ssl_context needs a tls+tcp:// URL, but got {url!r}")

    def __reduce__(self) -> tuple[type, tuple[str, ssl.SSLContext | None]]:
        return Address, (self.url, self._ssl_context)

    @cached_property
    def ssl_context(self) -> ssl.SSLContext | None:
        return (self._ssl_context or ssl.create_default_context()) if self.tls else None

    def cannot_connect(self, cause: Exception) -> Error:
        if isinstance(cause, ConnectionRefusedError | FileNotFoundError):
            return UnavailableError(f"no daemon is listening at {self.url}")
        message = f"cannot connect to {self.url}: {_reason(cause)}"
        if isinstance(cause, PermissionError):
            hint = _access_hint(Path(self.path)) if self.path else ""
            return PermissionDeniedError(message + hint)
        return UnavailableError(message)

    def lost(self, cause: Exception | None) -> Error:
        reason = _reason(cause) if cause else "the other side closed it"
        return UnavailableError(f"lost the connection to {self.url}: {reason}")


def _reason(cause: Exception) -> str:
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def tune_tcp(connection: socket.socket) -> None:
    """No delay, and a host that has vanished is noticed within about a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
