"""Loads pretrained image classifiers, timm's and transformers', from the Hugging Face hub."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from PIL.Image import Resampling
from torch import nn

from tools.processors import Transform, read_processor, read_timm_config
from tools.settings import Preprocessing


@dataclass
class Classifier:
    module: nn.Module
    """Takes and gives float32, and is in evaluation mode."""
    preprocessing: Preprocessing
    transform: Transform
    labels: list[str]
    """Empty if the model's authors give none."""
    postprocess: str


class _Logits(nn.Module):
    """Unwraps the record that a transformers model returns."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(pixel_values=x, return_dict=True).logits


def _list_labels(names: Mapping[Any, Any] | Sequence[Any], classes: int) -> list[str]:
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index) for index in range(classes)]
    if names and len(names) != classes:
        raise ValueError(f"it has {classes} classes and {len(names)} labels")
    return ["" if name is None else str(name) for name in names]


def _choose_postprocess(problem_type: str | None, classes: int, for_one_class: str) -> str:
    stated = {"regression": "none", "multi_label_classification": "sigmoid"}
    return stated.get(problem_type or "", "softmax" if classes > 1 else for_one_class)


def _load_timm(repository: str, config: dict[str, Any]) -> Classifier:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    model = timm.create_model(f"hf-hub:{repository}", pretrained=True, exportable=True)
    if not model.num_classes:
        raise ValueError("it gives features, and has no classifier")
    names = model.pretrained_cfg.get("label_names") or []
    if not names and (subset := infer_imagenet_subset(model)):
        names = ImageNetInfo(subset).label_descriptions(detailed=False)
    return Classifier(
        model.eval(),
        *read_timm_config(resolve_model_data_config(model)),
        _list_labels(names, model.num_classes),
        _choose_postprocess(config.get("problem_type"), model.num_classes, "none"),
    )


def _refuse_untrained(model: nn.Module, missing: Collection[str]) -> None:
    """transformers makes up the weights that a checkpoint lacks, such as a backbone's head."""
    # The token that stands for masked patches serves only in training.
    untrained = [n for n, _ in model.named_parameters() if n in missing and "mask_token" not in n]
    if untrained:
        raise ValueError(f"it is no trained classifier: its checkpoint lacks {untrained[-1]}")


def _load_transformers(repository: str) -> Classifier:
    from timm.layers import set_exportable
    from transformers import AutoImageProcessor, AutoModelForImageClassification
    from transformers.utils import logging

    logging.disable_progress_bar()
    with set_exportable(True):  # for a TimmWrapper
        model, report = AutoModelForImageClassification.from_pretrained(
            repository, dtype=torch.float32, output_loading_info=True
        )
    _refuse_untrained(model, report["missing_keys"])
    processor = AutoImageProcessor.from_pretrained(repository)
    if getattr(processor, "resample", None) in (Resampling.BOX, Resampling.HAMMING):
        # Only Pillow has these filters.
        processor = AutoImageProcessor.from_pretrained(repository, backend="pil")
    config = model.config
    return Classifier(
        _Logits(model).eval(),
        *read_processor(processor, getattr(config, "num_channels", 3)),
        _list_labels(config.id2label, config.num_labels),
        # As in transformers' own pipeline. Its training marks a regression head as one.
        _choose_postprocess(config.problem_type, config.num_labels, "sigmoid"),
    )


def load_classifier(repository: str) -> Classifier:
    """`repository` is a name such as timm/resnet50.a1_in1k or google/vit-base-patch16-224."""
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    if "architecture" in config and config.get("model_type") != "timm_wrapper":
        return _load_timm(repository, config)
    return _load_transformers(repository)
