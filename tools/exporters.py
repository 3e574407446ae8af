"""Writes a PyTorch module as ONNX, with either of PyTorch's exporters."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

EXPORTERS = ("torchscript", "dynamo")


def write_onnx(
    module: "nn.Module",
    sample_shape: Sequence[int],
    path: Path,
    exporter: str = "torchscript",
    free_size: bool = False,
    outputs: Sequence[str] = (),
) -> None:
    """The input is `x`, with a free batch axis and, with `free_size`, free height and width.

    Without names, the output is `y`, or `y0`, `y1` and so on. `dynamo` puts the weights in
    PATH.data.
    """
    import torch  # slow, and callers with a cached export never get here

    # The dynamo exporter would take a batch of 1 for a constant.
    example = torch.zeros(2, *sample_shape)
    module.eval()
    if not outputs:
        with torch.no_grad():
            result = module(example)
        outputs = ["y"] if torch.is_tensor(result) else [f"y{i}" for i in range(len(result))]
    free = {0: "N"}
    if free_size:
        free |= {example.ndim - 2: "H", example.ndim - 1: "W"}

    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (free,), "verbose": False}
    else:
        axes = {"x": free} | {name: {0: "N"} for name in outputs}
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (example,), str(path), input_names=["x"], output_names=[*outputs], **options
        )
