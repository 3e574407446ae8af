"""Arrays as the protocol's tensors, and back. Elements are never reordered."""

import importlib
import math
import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from opd import _layout
from opd._errors import InvalidArgumentError, malformed

Array = NDArray[Any]
Map = dict[str, Any]

# numpy has no bfloat16, so its bits travel in an integer.
_STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<i2"),
    "float64": np.dtype("<f8"),
    "int8": np.dtype("i1"),
    "uint8": np.dtype("u1"),
    "int16": np.dtype("<i2"),
    "int32": np.dtype("<i4"),
    "int64": np.dtype("<i8"),
    "uint16": np.dtype("<u2"),
    "uint32": np.dtype("<u4"),
    "uint64": np.dtype("<u8"),
    "bool": np.dtype("?"),
}


def _checked_dtype(name: str) -> str:
    if name not in _STORAGE:
        raise InvalidArgumentError(f"dtype {name} cannot be sent; expected {', '.join(_STORAGE)}")
    return name


def dtype_name(dtype: Any) -> str:
    """The protocol's name for a name, or for a dtype of numpy or torch."""
    name = str(dtype).removeprefix("torch.")
    try:
        return name if name in _STORAGE else _checked_dtype(np.dtype(dtype).name)
    except TypeError:
        return _checked_dtype(name)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def _view_of_torch(tensor: Any) -> tuple[Array, str]:
    torch = sys.modules["torch"]
    name = dtype_name(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InvalidArgumentError("a sparse, nested or meta tensor cannot be sent")
    tensor = tensor.detach().cpu().resolve_neg()
    return (tensor.view(torch.int16) if name == "bfloat16" else tensor).numpy(), name


def view_of(value: Any) -> tuple[Array, str]:
    """An array on the same memory, where there is any, and the name of its dtype."""
    if is_torch(value):
        return _view_of_torch(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"expected an array: {error}") from error
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise InvalidArgumentError(
            f"expected an array, got {type(value).__name__}; a picture's file goes in opd.Image"
        )
    if type(value) in (float, list, tuple) and array.dtype == np.float64:
        array = array.astype(np.float32)
    name = _checked_dtype(array.dtype.name)
    if name == "bfloat16":
        array = array.view(np.dtype(np.int16).newbyteorder(array.dtype.byteorder))
    return array, name


def _bytes_of(array: Array, dtype: str) -> memoryview:
    """In row-major order. It copies only to close gaps or to swap bytes."""
    return np.ascontiguousarray(array, _STORAGE[dtype]).reshape(-1).view(np.uint8).data


def _without_repeats(array: Array) -> Array:
    """The same memory, forwards, with each broadcast axis cut to one element."""
    if min(array.strides, default=1) > 0:
        return array
    steps = [slice(None, None, 1 if s > 0 else -1) if s else slice(1) for s in array.strides]
    return array[tuple(steps)]


def _place(array: Array) -> tuple[Array, list[int]]:
    """The elements to send, in row-major order, and the strides that the array has among them."""
    distinct = _without_repeats(array)
    shape, strides, unit = distinct.shape, distinct.strides, array.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) // unit
    if span < distinct.size and not any(stride % unit for stride in strides):
        elements = as_strided(distinct, (span,), (unit,))  # windows that overlap
        steps = [stride // unit for stride in strides]
    else:
        order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
        elements = distinct.transpose(order)
        steps = _layout.dense_strides(shape, order)
    signs = [(stride > 0) - (stride < 0) for stride in array.strides]
    return elements, [sign * step for sign, step in zip(signs, steps, strict=True)]


def encode(array: Array, dtype: str, with_data: bool, format: str | None = None) -> Map:
    """The array as it lies, less its gaps; or else dense in `format`."""
    shape = array.shape
    tensor: Map = {"dtype": dtype, "shape": shape}
    name = format or _layout.format_of(shape, array.strides, array.itemsize)
    elements = array.transpose(_layout.axis_order(name, array.ndim))
    if format or elements.flags.c_contiguous:
        tensor["format"] = name
    else:
        elements, strides = _place(array)
        if _layout.agree(shape, strides, _layout.standard_strides(shape, name)):
            tensor["format"] = name  # the view's: a crop to one pixel is dense in both
        else:
            tensor["strides"] = strides
            tensor["offset"] = sum(
                (1 - n) * s for n, s in zip(shape, strides, strict=True) if s < 0
            )
    if with_data:
        tensor["data"] = _bytes_of(elements, dtype)
    return tensor


class Output:
    """A reply's tensor. Its arrays are writable and aligned."""

    def __init__(self, tensor: Map) -> None:
        self.dtype: str = tensor["dtype"]
        self.format: str = tensor["format"]
        storage, shape, data = _STORAGE[self.dtype], tensor["shape"], tensor["data"]
        if len(data) != math.prod(shape) * storage.itemsize:
            raise malformed(f"{len(data)} bytes for {self.dtype} of shape {shape}")
        memory = bytearray(data) if isinstance(data, bytes) else data  # only small ones are bytes
        strides = _layout.standard_strides(shape, self.format, storage.itemsize)
        self._stored: Array = np.ndarray(shape, storage, memory, 0, strides if len(data) else None)
        self._widened: Array | None = None

    def numpy(self) -> Array:
        if self.dtype != "bfloat16":
            return self._stored
        if self._widened is None:
            bits = self._stored.astype(np.int32)
            bits <<= 16
            self._widened = bits.view(np.float32)
        return self._widened

    def torch(self) -> Any:
        torch = importlib.import_module("torch")
        return torch.from_numpy(self._stored).view(getattr(torch, self.dtype))
