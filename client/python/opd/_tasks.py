"""What `detect`, `segment`, `embed` and `render` return."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from opd._results import Class, reading
from opd._tensors import Array, Map, Output

_Item = TypeVar("_Item")


class Samples(list[_Item]):
    """A list with one item for each sample."""

    info: Map
    """As for `Result`."""

    pictures: list[Array]
    """With `draw`, each sample's picture with its detections, as RGB [H,W,3]; else empty."""

    def __init__(self, items: Iterable[_Item] = (), info: Map | None = None) -> None:
        super().__init__(items)
        self.info = info or {}
        self.pictures = []


@dataclass(frozen=True, slots=True)
class Mask:
    """A mask over the whole picture, in COCO's uncompressed run-length encoding."""

    size: tuple[int, int]
    """The height and the width."""

    counts: list[int] = field(repr=False)

    def numpy(self) -> Array:
        """A bool array of that size."""
        inside = np.arange(len(self.counts)) % 2 == 1
        return np.repeat(inside, self.counts).reshape(self.size, order="F")


@dataclass(frozen=True, slots=True)
class Detection:
    """One object, in the picture's own pixels. What the model does not give is None."""

    index: int
    label: str | None
    score: float

    box: tuple[float, ...]
    """x1, y1, x2, y2."""

    oriented_box: tuple[float, ...] | None = None
    """The centre's x and y, the width, the height, and the angle in radians."""

    keypoints: tuple[tuple[float, ...], ...] | None = None
    """Each has x, y and a score."""

    mask: Mask | None = None

    results: dict[str, Any] = field(default_factory=dict, hash=False)
    """What each step of a pipeline made of it: a list of `Detection` or of `Class`, an array, or a
    model's outputs by name."""


def _result(value: list[Map] | Map) -> Any:
    if isinstance(value, list):
        return [
            _detection(entry)
            if "box" in entry
            else Class(entry["index"], entry["score"], entry.get("label"))
            for entry in value
        ]
    if isinstance(value.get("dtype"), str):
        return Output(value).numpy()
    return {name: Output(tensor).numpy() for name, tensor in value.items()}


def _detection(entry: Map) -> Detection:
    oriented, points, mask = map(entry.get, ("oriented_box", "keypoints", "mask"))
    return Detection(
        entry["index"],
        entry.get("label"),
        entry["score"],
        tuple(entry["box"]),
        tuple(oriented) if oriented else None,
        tuple(map(tuple, points)) if points else None,
        Mask((mask["size"][0], mask["size"][1]), mask["counts"]) if mask else None,
        {step: _result(value) for step, value in entry.get("results", {}).items()},
    )


def detections(reply: Map) -> Samples[list[Detection]]:
    with reading():
        found = [list(map(_detection, sample)) for sample in reply["detections"]]
        samples = Samples(found, reply["info"])
        samples.pictures = [Output(tensor).numpy() for tensor in reply.get("pictures", ())]
        return samples


def arrays(reply: Map, key: str) -> Samples[Array]:
    with reading():
        return Samples([Output(tensor).numpy() for tensor in reply[key]], reply["info"])
