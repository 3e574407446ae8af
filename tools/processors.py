"""Turns timm's data configs and transformers' image processors into opd's settings.

Processors are code, so this is a proposal, which tools/check.py puts to the test.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from tools.settings import Array, Preprocessing, Size

Transform = Callable[[Image.Image], Array]
"""A model's own way from a picture to a C,H,W sample."""


def picture_mode(channels: int) -> str:
    if channels not in (1, 3):
        raise ValueError(f"it takes {channels} channels, and opd's pictures have 1 or 3")
    return "L" if channels == 1 else "RGB"


def _filter_name(name: str) -> str:
    return "area" if name == "box" else name


def read_timm_config(data: dict[str, Any]) -> tuple[Preprocessing, Transform]:
    from timm.data import create_transform

    channels, height, width = data["input_size"]
    if {len(data["mean"]), len(data["std"])} - {1, channels}:
        raise ValueError(f"its mean and std do not fit its input_size, {data['input_size']}")
    resize = int(width / data["crop_pct"]), int(height / data["crop_pct"])
    crop = "crop" if resize[0] == resize[1] else "crop_round"  # torchvision's Resize, or timm's own
    fit = {"squash": "stretch", "border": "letterbox"}.get(data["crop_mode"], crop)
    preprocessing = Preprocessing(
        size=(width, height),
        resize=resize,
        fit=fit,
        interpolation=_filter_name(data["interpolation"]),
        mean=data["mean"],
        std=data["std"],
        color="gray" if picture_mode(channels) == "L" else "rgb",
        pad=[round(255 * mean) for mean in data["mean"]] if fit == "letterbox" else [0],
    )
    transform = create_transform(**data)
    return preprocessing, lambda picture: np.asarray(transform(picture))


def _read_size(size: Any) -> tuple[Size, bool]:
    """The box, and whether only the picture's shorter side meets it."""
    given = {key: value for key, value in dict(size).items() if value}
    if given.keys() - {"longest_edge"} == {"shortest_edge"}:
        return (given["shortest_edge"], given["shortest_edge"]), True
    if given.keys() == {"width", "height"}:
        return (given["width"], given["height"]), False
    raise ValueError(f"opd's settings cannot express its image processor's size, {given}")


def _family(processor: Any) -> str:
    return type(processor).__name__.partition("ImageProcessor")[0]


def _read_geometry(processor: Any) -> tuple[Size | None, Size | None, str]:
    """The size of a sample, the box that a picture is resized to, and how it is fitted to that."""
    crops = getattr(processor, "do_center_crop", False)
    size = _read_size(processor.crop_size)[0] if crops else None
    if not getattr(processor, "do_resize", False):
        if crops:
            raise ValueError("its image processor crops without resizing, which opd cannot do")
        return None, None, "stretch"

    (width, height), keeps_shape = _read_size(processor.size)
    family = _family(processor)
    if family == "ConvNext":  # which ResNet, RegNet and CvT share
        size = size or (width, height)
        keeps_shape = width < 384
        if keeps_shape:
            width = height = int(width / processor.crop_pct)
    elif family == "PoolFormer" and processor.crop_pct:
        keeps_shape = width == height
        width, height = int(width / processor.crop_pct), int(height / processor.crop_pct)
    elif family == "Levit" and keeps_shape:
        width = height = int(256 / 224 * width)
    elif family == "PPLCNet" and processor.resize_short:
        return size, (processor.resize_short, processor.resize_short), "crop_round"
    if keeps_shape:
        return size, (width, height), "crop"
    return size or (width, height), (width, height), "stretch"


def _measure_levels(
    transform: Transform, mode: str, scale: float
) -> tuple[list[float], list[float], str]:
    """The mean, the standard deviation and the colour order, from pictures of one colour.

    Attributes do not tell them: EfficientNet's processor may shift its values and divide them
    twice, and MobileViT's ignores the mean that it has.
    """

    def middle(color: str) -> Any:
        sample = transform(Image.new(mode, (64, 64), color)).astype(np.float64)
        return sample[:, sample.shape[1] // 2, sample.shape[2] // 2]

    def tidy(values: Any) -> list[float]:
        return [float(f"{value:.6g}") for value in values]  # drops float32's rounding

    black = middle("black")
    std = 255 * scale / (middle("white") - black)
    color = "gray" if mode == "L" else "rgb" if middle("red")[0] != black[0] else "bgr"
    return tidy(0 - black * std), tidy(std), color


def read_processor(processor: Any, channels: int) -> tuple[Preprocessing, Transform]:
    if hasattr(processor, "data_config"):  # TimmWrapper's
        return read_timm_config(processor.data_config)

    def transform(picture: Image.Image) -> Array:
        made = processor(picture, return_tensors="pt")
        if "pixel_mask" in made and made["pixel_mask"].all():  # what a model assumes without one
            del made["pixel_mask"]
        if list(made) != ["pixel_values"]:
            raise ValueError(f"its image processor gives {', '.join(made)}, not just pixel_values")
        return np.asarray(made["pixel_values"][0].float())

    scale = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    mean, std, color = _measure_levels(transform, picture_mode(channels), scale)
    resample = Image.Resampling.BILINEAR if processor.resample is None else processor.resample
    size, resize, fit = _read_geometry(processor)
    preprocessing = Preprocessing(
        size,
        resize,
        fit,
        interpolation=_filter_name(Image.Resampling(resample).name.lower()),
        mean=mean,
        std=std,
        scale=scale,
        color=color,
        align="center_floor",
        max_side=dict(processor.size).get("longest_edge") if resize else None,
        divisor=16 if not size and resize and _family(processor) == "Yolos" else 1,
    )
    return preprocessing, transform
