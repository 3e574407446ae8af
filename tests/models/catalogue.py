"""The networks that opd is held to, their inputs, and a cache of their ONNX files."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tools.exporters import write_onnx

if TYPE_CHECKING:
    from torch import nn

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opd"
RECIPE = 1
"""Raise it when a change to the weights or to the export makes cached files stale."""

IMAGE = (3, 224, 224)
PHOTOGRAPH = (3, 480, 640)
CLIP = (3, 16, 112, 112)

CORE = (
    "alexnet",
    *(f"mnasnet{width}" for width in ("0_5", "0_75", "1_0", "1_3")),
    "mobilenet_v2",
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    "resnext50_32x4d",
    *(f"wide_resnet{depth}_2" for depth in (50, 101)),
    *(f"shufflenet_v2_x{width}" for width in ("0_5", "1_0", "1_5", "2_0")),
    *(f"squeezenet1_{edition}" for edition in (0, 1)),
    *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn")),
)
VIDEO = ("r3d_18", "r2plus1d_18")
DETR = "facebook/detr-resnet-50"
WHOLE_DETECTORS = (
    "ssdlite320_mobilenet_v3_large",
    *(f"{kind}_resnet50_fpn" for kind in ("retinanet", "fcos", "fasterrcnn", "maskrcnn")),
    "keypointrcnn_resnet50_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)
"""With their last stage. They take one image, and give a row for each detection."""
SHAPES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(CORE, IMAGE),
    "mobilenet_v3_large": IMAGE,
    "efficientnet_b0": IMAGE,
    "densenet121": IMAGE,
    "inception_v3": (3, 299, 299),
    "convnext_tiny": IMAGE,
    "google/vit-base-patch16-224": IMAGE,
    "swin_t": IMAGE,
    "deeplabv3_resnet50": IMAGE,
    "unet": (3, 256, 256),
    "detector": (3, 320, 320),
    "espcn": IMAGE,
    "crnn": (1, 32, 128),
    DETR: PHOTOGRAPH,
    **{name: (3, 320, 320) if "320" in name else PHOTOGRAPH for name in WHOLE_DETECTORS},
    **dict.fromkeys(VIDEO, CLIP),
}
"""Every network of the full run, and the shape of one sample."""


def usual_shape(name: str) -> tuple[int, ...]:
    if name in SHAPES or "/" in name:
        return SHAPES.get(name, IMAGE)
    import timm
    from torchvision import models

    if name in models.list_models():
        return CLIP if name in models.list_models(models.video) else IMAGE
    if not timm.is_model(name.removeprefix("timm.")):
        raise ValueError(f"neither torchvision nor timm has a model named {name}")
    return tuple(timm.get_pretrained_cfg(name.removeprefix("timm.")).input_size)


def samples(shape: Sequence[int], seed: int = 0) -> NDArray[np.float32]:
    """Noise over waves, each sample and channel its own, so that they differ even after pooling."""
    generator = np.random.default_rng(seed)

    def per_plane(low: float, high: float) -> NDArray[np.float64]:
        return generator.uniform(low, high, (*shape[:2], *[1] * (len(shape) - 2)))

    phase = sum(axis * per_plane(-0.3, 0.3) for axis in np.indices(shape[2:], sparse=True))
    noise = per_plane(0.2, 1) * generator.standard_normal(shape)
    return (per_plane(-1, 1) + per_plane(0, 1.5) * np.sin(phase) + noise).astype(np.float32)


@dataclass(frozen=True)
class Network:
    """A name with a slash is a pretrained model on the hub. Others get seeded weights."""

    name: str
    shape: tuple[int, ...]
    exporter: str = "torchscript"
    free_size: bool = False

    def __str__(self) -> str:
        words = [self.name.replace("/", "-"), "x".join(map(str, self.shape)), self.exporter]
        return "-".join(words + ["free"] * self.free_size)

    def module(self) -> "nn.Module":
        from models import architectures, detectors, seeding
        from tools.hub import load_model

        if self.name == DETR:
            return architectures.Detr(self.name).eval()
        if "/" in self.name:
            return load_model(self.name).module
        build = detectors.build if self.whole_detector else seeding.build
        return build(self.name, self.shape)

    @property
    def whole_detector(self) -> bool:
        return self.name in WHOLE_DETECTORS

    def _write(self, module: "nn.Module", path: Path) -> None:
        from models.detectors import write_whole

        if self.whole_detector:
            write_whole(module, self.shape, path, self.free_size)
        else:
            write_onnx(module, self.shape, path, self.exporter, self.free_size)

    def export(self) -> Path:
        """The ONNX file, named model.onnx, in a folder that it shares only with its data."""
        folder = CACHE / f"models-{RECIPE}-torch-{version('torch')}" / str(self)
        if not folder.exists():
            module = self.module()
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                fresh = Path(scratch, "export")
                fresh.mkdir()
                self._write(module, fresh / "model.onnx")
                if not folder.exists():  # another run may have made it meanwhile
                    fresh.rename(folder)
        return folder / "model.onnx"
