"""Stand-ins for detectors and the like, which give outputs that a test has chosen."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from support.client import Array
from support.graphs import Port, Shape, make_model, node

NAMES = {0: "person", 1: "men's hat", 2: 'a "car"', 3: "héron"}


def replay(
    outputs: Mapping[str, Array],
    shape: Shape,
    metadata: Mapping[str, object] | None = None,
    more_inputs: Mapping[str, Port] | None = None,
) -> onnx.ModelProto:
    """A model with the input `images`. With a free batch axis, each sample gets the outputs."""
    batched = isinstance(shape[0], str)
    axes = list(range(batched, len(shape)))
    nodes = [
        node("ReduceMean", "images", "mean", axes=axes, keepdims=0),
        node("Mul", "mean zero", "nothing"),
    ]
    constants = {"zero": np.zeros((), np.float32)}
    ports: dict[str, Port] = {}
    for name, array in outputs.items():
        constants[f"{name}.values"] = array.astype(np.float32)
        constants[f"{name}.shape"] = np.array([-1] + [1] * (array.ndim - 1))
        nodes += [
            node("Reshape", f"nothing {name}.shape", f"{name}.rows"),
            node("Add", f"{name}.rows {name}.values", f"{name}.sum"),
            node("Cast", f"{name}.sum", name, to=helper.np_dtype_to_tensor_dtype(array.dtype)),
        ]
        ports[name] = (array.dtype, ["N", *array.shape[1:]] if batched else list(array.shape))
    model = make_model(nodes, {"images": shape, **(more_inputs or {})}, ports, constants)
    return described(model, metadata or {})


def described(model: onnx.ModelProto, metadata: Mapping[str, object]) -> onnx.ModelProto:
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def exported(task: str, size: Sequence[int] = (64, 96), **more: object) -> dict[str, object]:
    """The metadata of a file from Ultralytics. `size` has the height first."""
    keys = {"task": task, "stride": 32, "batch": 1, "imgsz": list(size), "names": NAMES}
    return {**keys, "args": {"nms": False, "opset": None}, "end2end": False, **more}


def boxes_of(detections: Sequence[Any]) -> Array:
    """Rows of corners, score and class."""
    return np.array([[*d.box, d.score, d.index] for d in detections]).reshape(-1, 6)


def import_ultralytics(settings_folder: os.PathLike[str]) -> Any:
    """It is kept from the network, from pip, and from the user's own settings."""
    os.environ["YOLO_CONFIG_DIR"] = os.fspath(settings_folder)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    import ultralytics

    return ultralytics


def one_box_detector() -> onnx.ModelProto:
    """It finds a person in the middle of any picture."""
    rows = np.array([[[16, 16, 48, 48, 0.9, 0]]], np.float32)
    return replay({"output0": rows}, ["N", 3, 64, 64], exported("detect", (64, 64), end2end=True))
