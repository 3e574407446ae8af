"""torchvision's detectors with seeded weights, exported whole as a user would export them."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.catalogue import samples
from models.seeding import seed_weights

CONTRAST = 2.0
"""The spread of the class scores' logits."""
BOX_CHANGE = 0.2
"""The spread of the box regression, which a trained model keeps small."""
CANDIDATES = {"ssd": 3000, "retinanet": 300, "fcos": 300, "rcnn": 40}
"""About how many pairs of a box and a class pass the score threshold, as in a busy photograph."""


def _construct(name: str, height: int, width: int) -> Any:
    from torchvision import models

    sizes = {"min_size": min(height, width), "max_size": max(height, width)}
    options: dict[str, int] = {} if name.startswith("ssd") else sizes
    if name.startswith("keypoint"):
        options["box_detections_per_img"] = 8  # people, at 7 GFLOP each
    return models.get_model(name, weights_backbone=None, **options).eval()


def _scale(layer: Any, factor: float) -> None:
    for parameter in layer.parameters():
        parameter.mul_(factor)


def _outputs(model: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    seen: list[Tensor] = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output)):
        model(x)
    return seen[0]


def _excess(logits: Tensor, count: int, threshold: float) -> Tensor:
    """By how much the logits must fall for `count` of them to give a score over the threshold."""
    return logits.flatten().topk(count).values[-1] - math.log(threshold / (1 - threshold))


def _thin_out(name: str, model: Any, x: Tensor) -> None:
    """Moves the classifier's bias, so that most boxes are background."""
    count = len(x) * next(count for word, count in CANDIDATES.items() if word in name)
    if "rcnn" in name:
        layer = model.roi_heads.box_predictor.cls_score
        _scale(model.rpn.head.bbox_pred, BOX_CHANGE)
        _scale(layer, CONTRAST)
        logits = _outputs(model, layer, x)
        layer.bias[0] += _excess(logits[:, 1:] - logits[:, :1], count, model.roi_heads.score_thresh)
    elif name.startswith("ssd"):
        head = model.head.classification_head
        logits = _outputs(model, head, x)
        excess = _excess(logits[..., 1:] - logits[..., :1], count, model.score_thresh)
        for level in head.module_list:
            level[-1].bias[:: head.num_columns] += excess
    else:
        head, threshold = model.head.classification_head, model.score_thresh
        if name.startswith("fcos"):  # the score is the root of its product with a centredness
            threshold = 2 * threshold**2
            model.head.regression_head.bbox_reg.bias += 3
        else:
            _scale(model.head.regression_head.bbox_reg, BOX_CHANGE)
        head.cls_logits.bias -= _excess(_outputs(model, head, x), count, threshold)


@torch.no_grad()
def build(name: str, sample_shape: Sequence[int]) -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = _construct(name, *sample_shape[1:])
    x = torch.from_numpy(samples((1, *sample_shape)))
    seed_weights(model, x)
    _thin_out(name, model, x)
    return model


def write_whole(model: nn.Module, sample_shape: Sequence[int], path: Path, free_size: bool) -> None:
    """The input `x` is one image, and the outputs have torchvision's names."""
    x = torch.from_numpy(samples((1, *sample_shape)))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (x,),
            str(path),
            dynamo=False,
            opset_version=17,
            input_names=["x"],
            output_names=list(model(x)[0]),
            dynamic_axes={"x": {2: "H", 3: "W"} if free_size else {}},
        )
