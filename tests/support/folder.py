"""Changes a running daemon's models folder, and asks what it serves."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from support.client import OpdError
from support.daemon import Daemon
from support.graphs import make_model, node

X = np.zeros((1, 4), np.float32)


def adder(value: float, size: int = 4) -> onnx.ModelProto:
    """Answers X with `value`."""
    constants = {"c": np.full(size, value, np.float32)}
    shape: list[int | str] = ["N", size]
    return make_model([node("Add", "x c", "y")], {"x": shape}, {"y": shape}, constants=constants)


def put(path: Path, content: bytes | onnx.ModelProto) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())


def swap(link: Path, target: str) -> None:
    (link.parent / ".next").symlink_to(target)
    (link.parent / ".next").rename(link)


def answer(daemon: Daemon, name: str, **options: Any) -> float | str:
    try:
        return float(daemon.client.infer(name, {"x": X}, **options).output[0, 0])
    except OpdError as error:
        return error.code


def listed(daemon: Daemon, name: str) -> dict[int, Any]:
    models = daemon.client.call("list_models")["models"]
    return {model["version"]: model for model in models if model["name"] == name}


def states(daemon: Daemon, name: str) -> dict[int, str]:
    return {version: model["state"] for version, model in listed(daemon, name).items()}
