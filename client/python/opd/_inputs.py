"""What may stand for an input, besides an array."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from opd import _tensors
from opd._errors import InvalidArgumentError
from opd._tensors import Array, Map

Regions: TypeAlias = Iterable[Sequence[float]] | ArrayLike

_USUAL_AXES = {2: "hw", 3: "hwc", 4: "nchw"}


def _region_list(regions: Any) -> list[list[Any]] | None:
    if regions is None:
        return None
    try:
        return [
            [number.item() if hasattr(number, "item") else number for number in region]
            for region in regions
        ]
    except TypeError as error:
        raise InvalidArgumentError("regions: expected a list of [x, y, width, height]") from error


def _is_vector(array: Array) -> bool:
    return array.ndim > 0 and array.shape[1:] in ((), (1,))


def _check_mode(picture: object) -> None:
    """numpy would give a Pillow image's palette indices, or its hues, as if they were levels."""
    mode = getattr(picture, "mode", None) if hasattr(picture, "getbands") else None
    if mode not in (None, "L", "RGB"):
        raise InvalidArgumentError(
            f'Pixels: the Pillow image has mode {mode!r}; convert() it to "RGB" or "L"'
        )


class Tensor:
    """An array to be sent in `format`, and reordered if it lies otherwise.

    It is how an array of one channel, whose bytes fit two formats, says which it has.
    """

    def __init__(self, array: ArrayLike, format: str) -> None:
        self.array = array
        self.format = format

    def _encode(self, with_data: bool) -> Map:
        return _tensors.encode(*_tensors.view_of(self.array), with_data, self.format)


class Outline:
    """A tensor without elements, for `explain` and `tune`."""

    def __init__(
        self, shape: Sequence[int], dtype: Any = "float32", format: str = "contiguous"
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = _tensors.dtype_name(dtype)
        self.format = format

    def _encode(self, with_data: bool) -> Map:
        if with_data:
            raise InvalidArgumentError("an Outline has no elements; it is for explain and tune")
        return {"dtype": self.dtype, "shape": self.shape, "format": self.format}


class Image:
    """A JPEG, PNG or WebP file for a model with preprocessing: a path, bytes or an open file.

    Each of `regions`, [x, y, width, height] in pixels, gives one sample. It is rounded to whole
    pixels and clipped to the picture. An empty list gives no samples, and None the whole picture.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | bytearray | memoryview | Array | BinaryIO,
        regions: Regions | None = None,
    ) -> None:
        if isinstance(source, str | os.PathLike):
            source = Path(source).read_bytes()
        elif hasattr(source, "read"):
            source = source.read()
        elif isinstance(source, np.ndarray) and source.dtype == np.uint8 and _is_vector(source):
            source = source.tobytes()  # as cv2.imencode() and np.fromfile() give a file
        if not isinstance(source, bytes | bytearray | memoryview):
            raise InvalidArgumentError(
                f"Image: expected a path, bytes or a binary file, got {type(source).__name__}; "
                "a decoded picture goes in opd.Pixels, and a raw video frame in opd.Frame"
            )
        self.data = source
        self.regions = _region_list(regions)

    def _encode(self, with_data: bool) -> Map:
        return {"image": self.data, "regions": self.regions}


class Pixels:
    """Decoded uint8 pictures, for a model with preprocessing. They are sent as they lie.

    `axes` is the order of the array's axes, in the letters n, c, h and w. By default it is "hw" for
    two axes, "hwc" for three (as OpenCV and Pillow have it), and "nchw" for four. `regions` is as
    for `Image`.
    """

    def __init__(
        self,
        array: ArrayLike | object,
        color: Literal["rgb", "bgr", "gray"],
        regions: Regions | None = None,
        *,
        axes: str | None = None,
    ) -> None:
        _check_mode(array)
        view, dtype = _tensors.view_of(array)
        axes = (axes or _USUAL_AXES.get(view.ndim, "nchw")).lower()
        absent = "".join(letter for letter in "nc" if letter not in axes)
        if dtype != "uint8":
            raise InvalidArgumentError(f"Pixels: expected uint8, got {dtype}")
        if len(axes) != view.ndim or sorted(absent + axes) != sorted("nchw"):
            raise InvalidArgumentError(
                f"Pixels: axes {axes!r} do not fit shape {view.shape}; expected h, w and perhaps "
                "n and c, one for each axis"
            )
        order = [(absent + axes).index(letter) for letter in "nchw"]
        self.array = view[(np.newaxis,) * len(absent)].transpose(order)
        self.color = color
        self.regions = _region_list(regions)
        if self.array.shape[1] not in (1, 3):
            raise InvalidArgumentError(
                f"Pixels: shape {view.shape} read as {axes!r} has {self.array.shape[1]} channels; "
                'expected 1 or 3. Give the order, as in axes="chw", or slice off the alpha channel'
            )

    def _encode(self, with_data: bool) -> Map:
        pixels = _tensors.encode(self.array, "uint8", with_data)
        return {"pixels": pixels, "color": self.color, "regions": self.regions}


class Frame:
    """A video decoder's raw frame, for a model with preprocessing. The daemon converts it.

    `data` is bytes, or a uint8 array of one and a half times the frame's rows, as OpenCV and PyAV
    have it. Such an array gives `size`, which is (width, height), and `stride` and `rows`, which
    are the bytes across and the rows of the luma plane with its padding. `regions` is as for
    `Image`.
    """

    def __init__(
        self,
        data: bytes | bytearray | memoryview | Array,
        format: Literal["nv12", "nv21", "i420", "yv12"],
        size: tuple[int, int] | None = None,
        regions: Regions | None = None,
        *,
        stride: int | None = None,
        rows: int | None = None,
        matrix: Literal["bt601", "bt709"] = "bt601",
        full_range: bool = False,
    ) -> None:
        array, dtype = _tensors.view_of(memoryview(data) if isinstance(data, bytes) else data)
        if dtype != "uint8" or array.ndim not in (1, 2):
            raise InvalidArgumentError(
                f"Frame: expected bytes, or uint8 with two axes; got {dtype} of shape {array.shape}"
            )
        if array.ndim == 2:
            stride, rows = stride or array.shape[1], rows or array.shape[0] * 2 // 3
            size = size or (stride, rows)
        if size is None:
            raise InvalidArgumentError("Frame: bytes need a size, such as (1920, 1080)")
        width, height = size
        self.data = np.ascontiguousarray(array).reshape(-1).data
        self.layout = (
            f"{format},{width}x{height},stride={stride or width},rows={rows or height},"
            f"{matrix},{'full' if full_range else 'limited'}"
        )
        self.regions = _region_list(regions)

    def _encode(self, with_data: bool) -> Map:
        return {"image": self.data, "frame": self.layout, "regions": self.regions}


Input: TypeAlias = ArrayLike | Tensor | Outline | Image | Pixels | Frame
"""ArrayLike covers torch tensors."""


def encode(value: object, with_data: bool) -> Map:
    if isinstance(value, Tensor | Outline | Image | Pixels | Frame):
        return value._encode(with_data)
    return _tensors.encode(*_tensors.view_of(value), with_data)


File: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | Image
Pictures: TypeAlias = File | Sequence[File] | Input | Mapping[str, Input]
"""What a task takes: a file, a list of files, another input, or inputs by name."""


def _is_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | Image) or hasattr(
        value, "read"
    )


def encode_pictures(pictures: Any) -> Map:
    if _is_file(pictures):
        return encode(pictures if isinstance(pictures, Image) else Image(pictures), True)
    if isinstance(pictures, list | tuple) and all(map(_is_file, pictures)):
        images = [file if isinstance(file, Image) else Image(file) for file in pictures]
        if any(image.regions is not None for image in images):
            raise InvalidArgumentError("an Image with regions goes alone, and not in a list")
        return {"image": [image.data for image in images]}
    if hasattr(pictures, "getbands"):  # a Pillow image says what its colours are
        gray = pictures.mode == "L"
        return encode(Pixels(pictures, "gray" if gray else "rgb"), True)
    if isinstance(pictures, np.ndarray) and pictures.dtype == np.uint8 and pictures.ndim < 4:
        raise InvalidArgumentError(
            'a decoded picture must say what its colours are, as in opd.Pixels(frame, "bgr")'
        )
    return encode(pictures, True)
