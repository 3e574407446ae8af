"""The settings and labels that let a model take images. docs/reference/settings.md has both."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]
"""Width and height."""

Array = NDArray[np.float32]

FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "area": Image.Resampling.BOX,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
POSTPROCESSES = ("softmax", "sigmoid", "none")
TASKS = ("classify", "detect", "segment", "embed")

MOST_SIDE = 65535
MOST_LABELS = 1 << 18
MOST_LABEL_BYTES = 1024
MOST_FILE_BYTES = 4 << 20


def _fit(size: Size, box: Size, fit: str) -> Size:
    if fit == "stretch":
        return box
    choose = min if fit == "letterbox" else max
    whole = int if fit == "crop" else round
    factor = choose(map(Fraction, box, size))
    return max(whole(size[0] * factor), 1), max(whole(size[1] * factor), 1)


def _section(heading: str, keys: Mapping[str, object]) -> str:
    return f"[{heading}]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items() if value)


@dataclass(frozen=True)
class Preprocessing:
    """An [input] section."""

    size: Size | None
    """None if a sample has the size of the resized picture."""
    resize: Size | None
    """None if pictures are not resized."""
    fit: str
    interpolation: str
    mean: Sequence[float]
    std: Sequence[float]
    scale: float = 1 / 255
    color: str = "rgb"
    align: str = "center"
    pad: Sequence[float] = (0,)
    max_side: int | None = None
    divisor: int = 1

    def __post_init__(self) -> None:
        if self.interpolation not in FILTERS:
            raise ValueError(f"it resizes with the {self.interpolation} filter, which opd lacks")
        if not all(value > 0 for value in (self.scale, *self.std)):
            raise ValueError("its scale and its standard deviations are not all positive")

    def section(self) -> str:
        def numbers(values: Sequence[float]) -> str:
            return ", ".join(f"{value:.9g}" for value in values)

        keys = {
            "size": self.size and "{}x{}".format(*self.size),
            "resize": self.resize and "{}x{}".format(*self.resize),
            "fit": self.resize and self.fit,
            "max_side": self.max_side,
            "divisor": self.divisor > 1 and self.divisor,
            "align": self.align,
            "pad": any(self.pad) and numbers(self.pad),
            "interpolation": self.interpolation,
            "color": self.color,
            "scale": f"1/{1 / self.scale:.9g}",
            "mean": numbers(self.mean),
            "std": numbers(self.std),
        }
        return _section("input", keys)

    def sample(self, picture: Image.Image) -> Array:
        """What opd makes of an RGB or gray picture, as C,H,W; see proto/messages/preprocess.c."""
        resized = picture.resize(self._fitted(picture.size), FILTERS[self.interpolation])
        pixels = np.atleast_3d(np.asarray(resized))[..., :: -1 if self.color == "bgr" else 1]
        width, height = self.size or resized.size
        rows, kept_rows = self._overlap(height, resized.height)
        columns, kept_columns = self._overlap(width, resized.width)
        canvas = np.full((height, width, pixels.shape[2]), self.pad, np.float64)
        canvas[rows, columns] = pixels[kept_rows, kept_columns]
        values = (canvas * self.scale - np.array(self.mean)) / np.array(self.std)
        return np.asarray(values.transpose(2, 0, 1), np.float32)

    def _fitted(self, size: Size) -> Size:
        fitted = _fit(size, self.resize, self.fit) if self.resize else size
        if self.max_side and max(fitted) > self.max_side:
            fitted = _fit(size, (self.max_side, self.max_side), "letterbox")
        width, height = (max(side // self.divisor, 1) * self.divisor for side in fitted)
        return width, height

    def _overlap(self, side: int, resized: int) -> tuple[slice, slice]:
        """Where the picture lies along one side of the sample, and which part of it that is."""
        margin = abs(side - resized)
        if side >= resized:
            return slice(margin // 2, margin // 2 + resized), slice(None)
        start = round(margin / 2) if self.align == "center" else margin // 2
        return slice(None), slice(start, start + side)


def settings_text(preprocessing: Preprocessing, task: str, keys: Mapping[str, str]) -> str:
    """`keys` say how the outputs are read."""
    if task == "classify":
        return f"{preprocessing.section()}\n{_section('output', keys)}"
    if task == "detect" and not preprocessing.size:
        # What the section left out would come from the decoder's own preprocessing.
        if not preprocessing.resize:
            raise ValueError("its image processor does not resize, and opd's decoder would")
        preprocessing = replace(preprocessing, max_side=preprocessing.max_side or MOST_SIDE)
    return f"{preprocessing.section()}\n{_section('task', {'type': task, **keys})}"


def _label_line(label: str) -> str:
    """Quotes keep what opd would trim, unquote or take for JSON. No line can hold a line break."""
    label = re.sub(r"[\r\n\0]+", " ", label)
    if re.search(r'^[\s\ufeff"{\[]|[\s\ufeff]$', label):
        return '"' + label.replace('"', '""') + '"'
    return label


def labels_text(labels: Sequence[str]) -> str:
    """An empty label is a class without a name."""
    lines = [_label_line(label) for label in labels]
    lines[-1] = lines[-1] or '""'  # opd drops blank lines at the end
    for index, line in enumerate(lines):
        if len(line.encode()) > MOST_LABEL_BYTES:
            raise ValueError(f"label {index} is longer than opd's {MOST_LABEL_BYTES} bytes")
    text = "".join(f"{line}\n" for line in lines)
    if len(lines) > MOST_LABELS or len(text.encode()) > MOST_FILE_BYTES:
        raise ValueError(f"its labels exceed opd's {MOST_LABELS} lines or {MOST_FILE_BYTES} bytes")
    return text
