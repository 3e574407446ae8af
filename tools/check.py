"""Compares an export with its source model, on pictures. It needs neither opd nor a network.

Settings and network are compared apart, so that each can be held to its own rounding errors and a
failure names its cause.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

from tools.hub import Classifier
from tools.settings import Array, Preprocessing

PICTURES = 12
MOST_LEVELS = 3
"""Of 255. torchvision and Pillow may differ by 1 in each of two passes, and a filter adds to it."""
MOST_ERROR = 1e-3
"""As a share of the largest output."""
NEGLIGIBLE = 1e-6
"""Outputs near zero are all rounding."""

Trial = tuple[Array, Array]
"""A batch, and the source model's output for it."""


def _pictures(preprocessing: Preprocessing) -> Iterator[Image.Image]:
    """Noise shows another filter, or a shift by one pixel. The shapes show how sides are rounded.

    Libraries differ harmlessly where a filter overshoots black or white, and where two pixels are
    equally near. Middling values and odd sides avoid both.
    """
    dice = np.random.default_rng(0)
    side = max(preprocessing.resize or (224,))
    channels = () if preprocessing.color == "gray" else (3,)
    for _ in range(PICTURES):
        height, width = (side * dice.uniform(0.6, 2.4, 2)).astype(int) | 1
        yield Image.fromarray(dice.integers(48, 208, (height, width, *channels), np.uint8))


def check_settings(classifier: Classifier) -> list[Array]:
    """Returns the samples that the settings make."""
    settings = classifier.preprocessing
    level = settings.scale / np.reshape(settings.std, (-1, 1, 1))
    samples = []
    for picture in _pictures(settings):
        ours, theirs = settings.sample(picture), classifier.transform(picture)
        cause = "opd's settings cannot express its preprocessing: for a picture of {}x{}"
        cause = cause.format(*picture.size)
        if ours.shape != theirs.shape:
            raise ValueError(f"{cause}, they give the shape {ours.shape} and not {theirs.shape}")
        levels = (np.abs(ours - theirs) / level).max().round()
        if not levels <= MOST_LEVELS:
            raise ValueError(f"{cause}, pixels are off by up to {levels:.0f} of 255")
        samples.append(ours)
    return samples


def _run_source(classifier: Classifier, x: Array) -> Trial:
    try:
        with torch.no_grad():
            y = classifier.module(torch.from_numpy(x))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"its network fails on an input of shape {x.shape}: {error}") from error
    if not torch.is_tensor(y) or y.ndim != 2:
        raise ValueError("its network does not give one row of scores for each picture")
    if not y.isfinite().all():
        raise ValueError("its network gives NaN or infinity")
    return x, y.numpy()


def make_trials(classifier: Classifier, samples: list[Array], free_size: bool) -> list[Trial]:
    """An exporter may turn a size into a constant, so none of these batches has the traced one."""
    if not classifier.preprocessing.size:
        return [_run_source(classifier, sample[None]) for sample in samples[:3]]
    trials = [_run_source(classifier, np.stack(batch)) for batch in (samples[:1], samples[1:4])]
    if free_size:
        larger = np.pad(samples[4], [(0, 0), (0, 32), (0, 64)], "wrap")
        with suppress(ValueError):  # the source itself takes only one size
            trials.append(_run_source(classifier, larger[None]))
    return trials


def find_disagreement(model: Path, trials: list[Trial]) -> str | None:
    """How an ONNX file departs from the source model, if it does."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # errors are raised as well
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        outputs = [session.run(["y"], {"x": x})[0] for x, _ in trials]
    except Exception as error:  # ONNX Runtime's have no base of their own
        return f"ONNX Runtime cannot run it: {error}"
    largest = max(np.abs(expected).max() for _, expected in trials)
    for (x, expected), found in zip(trials, outputs, strict=True):
        cause = f"for an input of shape {x.shape}"
        if found.shape != expected.shape:
            return f"{cause}, its output has the shape {found.shape} and not {expected.shape}"
        difference = np.abs(found - expected).max()
        if not difference <= MOST_ERROR * largest + NEGLIGIBLE:
            return f"{cause}, outputs of up to {largest:.3g} are off by {difference:.3g}"
    return None
