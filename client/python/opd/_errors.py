"""One exception for each error code of the protocol."""

from typing import ClassVar


class Error(Exception):
    """The base of every failure. `code` is its name in the protocol."""

    code: ClassVar[str] = "internal"


class InvalidArgumentError(Error, ValueError):
    """A name, dtype, shape, attribute or option does not fit."""

    code = "invalid_argument"


class NotFoundError(Error, LookupError):
    """There is no such method, model, version, operator or plugin."""

    code = "not_found"


class UnsupportedError(Error):
    """The request is valid, but no kernel can do it."""

    code = "unsupported"


class FormatMismatchError(Error):
    """The request is `strict`, and would need a layout conversion."""

    code = "format_mismatch"


class TooLargeError(Error):
    """The request or its reply passes a limit, so it can never run."""

    code = "too_large"


class OverloadedError(Error):
    """A queue or the memory budget is full. Nothing ran; try again later."""

    code = "overloaded"


class DeadlineExceededError(Error, TimeoutError):
    """The timeout passed."""

    code = "deadline_exceeded"


class UnavailableError(Error):
    """The daemon cannot be reached or is stopping, or the model is loading or has failed."""

    code = "unavailable"


class PermissionDeniedError(Error):
    """The token is missing or wrong, or this user may not open the socket or use the method."""

    code = "permission_denied"


class WorkerCrashedError(Error):
    """The request ended the worker that ran it."""

    code = "worker_crashed"


class CancelledError(Error):
    """A `cancel` named the request. A cancelled asyncio task raises asyncio's own error instead."""

    code = "cancelled"


class InternalError(Error):
    """A fault in opd, a malformed reply, or a code that this client does not know."""

    code = "internal"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_code(code: str, message: str) -> Error:
    return _BY_CODE.get(code, InternalError)(message)


def malformed(what: object) -> InternalError:
    return InternalError(f"malformed reply: {what}")
