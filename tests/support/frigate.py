"""The requests of camera software: Frigate's over ZeroMQ, and DeepStack's forms."""

import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import zmq

from support.client import Array

FORM_TYPE = {"Content-Type": "multipart/form-data; boundary=edge"}


def form(fields: Mapping[str, bytes | str]) -> bytes:
    parts = [
        f'--edge\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode()
        + (value if isinstance(value, bytes) else value.encode())
        + b"\r\n"
        for name, value in fields.items()
    ]
    return b"".join([*parts, b"--edge--\r\n"])


def frame_header(frame: Array, model_type: str) -> dict[str, Any]:
    return {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": model_type}


class Frigate:
    """One connection of its detector. Use it in a `with` block."""

    def __init__(self, endpoint: str) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        for option, value in (zmq.RCVTIMEO, 60_000), (zmq.LINGER, 0), (zmq.RECONNECT_IVL, 10):
            self.socket.setsockopt(option, value)
        self.socket.connect(endpoint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, header: object, *payload: bytes) -> None:
        self.socket.send_multipart([json.dumps(header).encode(), *payload])

    def choose(self, file_name: str) -> tuple[bool, bool]:
        """Whether the model is available, and whether it is loaded."""
        self.send({"model_request": True, "model_name": file_name})
        answer = json.loads(self.socket.recv())
        return answer["model_available"], answer["model_loaded"]

    def send_frame(self, frame: Array, model_type: str = "yologeneric") -> None:
        self.send(frame_header(frame, model_type), frame.tobytes())

    def rows(self) -> Array:
        """Those that are in use."""
        rows = np.frombuffer(self.socket.recv(), np.float32).reshape(20, 6)
        used = np.count_nonzero(rows[:, 1])
        assert not rows[used:].any()
        return rows[:used]

    def detect(self, frame: Array, model_type: str = "yologeneric") -> Array:
        self.send_frame(frame, model_type)
        return self.rows()
