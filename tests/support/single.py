"""Checks one operator on the reference plugin, whatever way its inputs lie in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from onnx.reference import ReferenceEvaluator

from support.client import CHANNELS_LAST, Array, Client, lay_out
from support.graphs import make_model, node

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
DTYPES = [*FLOATS, *INTEGERS, np.bool_]

Inputs = Sequence[Array | None]


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def sample(*shape: int, dtype: DTypeLike = np.float32, seed: int = 0) -> Array:
    """Seeded values: normal ones for floats, and the dtype's whole range otherwise."""
    generator = np.random.default_rng([seed, *shape])
    kind = np.dtype(dtype)
    if kind.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if kind.kind in "iu":
        limits = np.iinfo(kind.name)
        return np.asarray(generator.integers(limits.min, limits.max, shape, kind.name, True))
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def scramble(array: Array, seed: int = 0) -> Array:
    """The same values, with the axes in a random order in memory, gaps and negative strides."""
    generator = np.random.default_rng([seed, *array.shape])
    order = generator.permutation(array.ndim)
    steps = generator.choice([1, 1, 2, -1, -2], array.ndim)
    room = np.ones([array.shape[axis] * abs(steps[axis]) for axis in order], array.dtype)
    stepped: Any = (*(slice(None, None, step) for step in steps), ...)
    view: Array = room.transpose(np.argsort(order))[stepped]
    view[...] = array
    return view


def to_channels_last(array: Array) -> Array:
    return lay_out(array, CHANNELS_LAST.get(array.ndim, "contiguous"))


LAYOUTS: list[Callable[[Array], Array]] = [np.copy, to_channels_last, scramble]


def run_onnx(op: str, inputs: Inputs, opset: int, count: int, attrs: dict[str, Any]) -> list[Array]:
    """The outputs of ONNX's reference evaluator."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    outputs = dict.fromkeys(f"y{i}" for i in range(count))
    model = make_model([node(op, names, list(outputs), **attrs)], feed, outputs, opset=opset)
    return [np.asarray(output) for output in ReferenceEvaluator(model).run(None, feed)]


def assert_same(got: Array, want: Array, ulps: float = 0) -> None:
    """Equal, or for floats within so many roundings of each element, or of 1."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want)
        return
    bound = ulps * float(ml_dtypes.finfo(got.dtype).eps)
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), bound, bound)


def check(
    client: Client,
    op: str,
    inputs: Inputs,
    want: Array | list[Array] | None = None,
    *,
    opset: int | None = None,
    domain: str | None = None,
    count: int = 1,
    ulps: float = 0,
    **attrs: Any,
) -> None:
    """Runs it in three layouts. `want` defaults to what ONNX's evaluator gives."""
    if want is None:
        want = run_onnx(op, inputs, opset or 24, count, attrs)
    wanted = want if isinstance(want, list) else [np.asarray(want)]
    for layout in LAYOUTS:
        arranged = [None if array is None else layout(np.asarray(array)) for array in inputs]
        result = client.run_op(
            op,
            arranged,
            attrs=attrs,
            opset=opset,
            domain=domain,
            num_outputs=len(wanted),
            plugin="reference",
        )
        for got, expected in zip(result.outputs, wanted, strict=True):
            assert_same(got, expected, ulps)
