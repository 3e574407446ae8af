"""Client of opd, the inference daemon.

with opd.Client() as client:
    scores = client.infer("resnet50", {"x": batch})["y"]
"""

from opd._asyncio import AsyncClient
from opd._client import Client
from opd._errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    FormatMismatchError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
    WorkerCrashedError,
)
from opd._inputs import Frame, Image, Input, Outline, Pictures, Pixels, Tensor
from opd._requests import DetectOptions, InferOptions, OpOptions, TaskOptions
from opd._results import Class, OpResult, Result
from opd._tasks import Detection, Mask, Samples

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "CancelledError",
    "Class",
    "Client",
    "DeadlineExceededError",
    "DetectOptions",
    "Detection",
    "Error",
    "FormatMismatchError",
    "Frame",
    "Image",
    "InferOptions",
    "Input",
    "InternalError",
    "InvalidArgumentError",
    "Mask",
    "NotFoundError",
    "OpOptions",
    "OpResult",
    "Outline",
    "OverloadedError",
    "PermissionDeniedError",
    "Pictures",
    "Pixels",
    "Result",
    "Samples",
    "TaskOptions",
    "Tensor",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
    "WorkerCrashedError",
]

# Tracebacks and pickles then show the public names, and modules can move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
