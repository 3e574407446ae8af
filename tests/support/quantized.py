"""Builds quantised models: by hand with exact arithmetic, and with ONNX Runtime's quantisers."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from support.client import Array
from support.graphs import make_model, node, random

SHAPE = (8, 6, 6)
"""Of one sample of every tensor in `random_model`."""


class Builder:
    """Collects nodes and constants. All scales are powers of two, so no result depends on the order
    of a sum, and every engine must give the same bits."""

    def __init__(self, seed: int, signed: bool | None = None) -> None:
        self.draw = np.random.default_rng(seed)
        self.signed = signed
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(value, dtype)
        return name

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op, inputs, [name], **attributes))
        return name

    def steps(self) -> tuple[str, str]:
        """A scale and a zero point."""
        signed = self.draw.random() < 0.5 if self.signed is None else self.signed
        zero_point = self.draw.choice([0, 128, int(self.draw.integers(256))]) - 128 * signed
        scale = self.constant(2.0 ** self.draw.integers(-6, -3))
        return scale, self.constant(zero_point, np.int8 if signed else np.uint8)

    def round(self, x: str, steps: tuple[str, str] | None = None) -> str:
        steps = steps or self.steps()
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *steps), *steps)

    def weights(self, *shape: int, axis: int = 0) -> str:
        """Signed or not, per channel or not, with zero points or without."""
        channels = (shape[axis],) if self.draw.random() < 0.7 else ()
        dtype, offset = (np.int8, 0) if self.draw.random() < 0.7 else (np.uint8, 128)
        spread = 20 if self.draw.random() < 0.3 else 0
        return self.add(
            "DequantizeLinear",
            self.constant(self.draw.integers(-128, 128, shape) + offset, dtype),
            self.constant(2.0 ** self.draw.integers(-10, -7, channels)),
            self.constant(self.draw.integers(-spread, spread + 1, channels) + offset, dtype),
            axis=axis,
        )

    def conv(self, x: str, channels: int = 8, kernel: int = 3, group: int = 1) -> str:
        weights = self.weights(8, channels // group, kernel, kernel)
        bias = self.constant(self.draw.integers(-32, 32, 8) / 64)
        return self.add("Conv", x, weights, bias, group=group, pads=[kernel // 2] * 4)

    def model(self, *outputs: str) -> onnx.ModelProto:
        return make_model(self.nodes, {"x": ["N", *SHAPE]}, outputs, self.constants, opset=19)


def _layers(b: Builder, x: str, other: str) -> Sequence[Callable[[], str]]:
    def ints(*values: int) -> str:
        return b.constant(values, np.int64)

    def pooled() -> str:
        small = b.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        return b.add("Resize", small, "", b.constant([1, 1, 2, 2]), mode="nearest")

    def swapped() -> str:
        left, right = (b.add("Slice", x, ints(i), ints(i + 4), ints(1)) for i in (0, 4))
        return b.add("Concat", right, b.add("Relu", left), axis=1)

    def shuffled() -> str:
        groups = b.add("Reshape", x, ints(-1, 2, 4, *SHAPE[1:]))
        return b.add("Reshape", b.add("Transpose", groups, perm=[0, 2, 1, 3, 4]), ints(-1, *SHAPE))

    def by_channel(source: str, zero_points: Any) -> str:
        steps = b.constant(2.0 ** b.draw.integers(-7, -4, 8)), b.constant(zero_points, np.uint8)
        return b.conv(b.round(source, steps), group=8)

    def linear() -> str:
        rows = b.add("Transpose", x, perm=[0, 2, 3, 1])
        product = b.round(b.add("MatMul", rows, b.add("Transpose", b.weights(8, 8))))
        biased = b.add("Add", b.constant(b.draw.integers(-32, 32, 8) / 64), product)
        return b.add("Transpose", biased, perm=[0, 3, 1, 2])

    return [
        lambda: b.conv(x),
        lambda: b.conv(x, kernel=1),
        lambda: b.add("Relu", b.conv(x, group=8)),
        lambda: b.add("Add", b.round(b.conv(x, group=2)), other),
        lambda: b.add("Relu", b.add("Add", other, b.conv(x))),
        lambda: b.conv(b.round(b.add("Concat", x, other, axis=1)), channels=16, kernel=1),
        lambda: b.add("ConvTranspose", x, b.weights(8, 8, 3, 3, axis=1), pads=[1] * 4),
        lambda: b.add("Mul", x, b.round(b.add("HardSigmoid", x, alpha=0.25))),
        lambda: b.add("Mul", x, other),
        lambda: b.add("Add", x, other),
        lambda: b.add("LeakyRelu", b.add("Sub", x, b.constant([[0.5]])), alpha=0.5),
        lambda: b.add("Reshape", b.round(b.add("Flatten", x)), ints(-1, *SHAPE)),
        lambda: b.add("MatMul", x, b.add("Transpose", other, perm=[0, 1, 3, 2])),
        lambda: b.add("Pad", x, ints(0, 0, 1, -1, 0, 0, -1, 1)),
        lambda: b.add("Pad", x, ints(0, 0, 0, 0, 0, 0, 0, 0), mode="edge"),
        lambda: by_channel(x, b.draw.integers(256, size=8)),
        lambda: by_channel(b.add("Relu", b.conv(x, kernel=1)), [b.draw.choice([0, 9])] * 8),
        shuffled,
        pooled,
        swapped,
        linear,
    ]


def random_model(seed: int) -> onnx.ModelProto:
    """Layers that share inputs and scales, with some tensors in between as further outputs."""
    b = Builder(seed)
    usual = b.steps()
    rounded, floats = [b.round("x")], []
    for _ in range(6):
        layers = _layers(b, rounded[-1 - b.draw.integers(2) % len(rounded)], b.draw.choice(rounded))
        floats.append(layers[int(b.draw.integers(len(layers)))]())
        rounded.append(b.round(floats[-1], usual if b.draw.random() < 0.4 else None))
    integers = [n.output[0] for n in b.nodes if n.op_type == "QuantizeLinear"]
    others = b.draw.choice([*rounded, *floats, *integers], b.draw.integers(3))
    return b.model(*dict.fromkeys(map(str, [rounded[-1], *others])))


def _weights(*shape: int) -> Array:
    return random(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


NETWORK = make_model(
    [
        node("Conv", "x w1 b16", "c1", pads=[1] * 4),
        node("Relu", "c1", "r1"),
        node("MaxPool", "r1", "p1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p1 w2 b16", "c2", group=16, pads=[1] * 4),
        node("Sigmoid", "c2", "s2"),
        node("Mul", "c2 s2", "m2"),
        node("Conv", "m2 w3", "c3"),
        node("Add", "c3 p1", "a3"),
        node("LeakyRelu", "a3", "r3"),
        node("Concat", "r3 m2", "joined", axis=1),
        node("AveragePool", "joined", "p2", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "p2", "p3"),
        node("Flatten", "p3", "flat"),
        node("Gemm", "flat w4 b48", "g", transB=1),
        node("MatMul", "g w5", "logits"),
        node("Softmax", "logits", "y"),
    ],
    {"x": ["N", 3, 12, 12]},
    {"y": ["N", 10], "logits": ["N", 10]},
    {
        "w1": _weights(16, 3, 3, 3),
        "w2": _weights(16, 1, 3, 3),
        "w3": _weights(16, 16, 1, 1),
        "w4": _weights(48, 32),
        "w5": _weights(10, 48).T.copy(),
        "b16": random(16) / 4,
        "b48": random(48) / 4,
    },
    opset=21,
)
"""In float, with one of each operator that ONNX Runtime has a quantised form of."""


def quantize(
    model: onnx.ModelProto,
    dynamic: bool = False,
    feeds: Sequence[dict[str, Array]] = (),
    **options: Any,
) -> onnx.ModelProto:
    """What ONNX Runtime's quantiser makes of a model, by default one with NETWORK's input."""
    from onnxruntime import quantization

    left = iter(feeds or ({"x": random(4, 3, 12, 12, seed=seed)} for seed in range(3)))

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(left, None)

    for key, value in options.items():
        if key.endswith(("_type", "_format")):
            kinds = quantization.QuantType if key.endswith("_type") else quantization.QuantFormat
            options[key] = kinds[value]
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            if dynamic:
                quantization.quantize_dynamic(source, result, **options)
            else:
                quantization.quantize_static(source, result, Samples(), **options)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)
