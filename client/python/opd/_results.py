"""What `infer` and `run_op` return."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, overload

from opd._errors import malformed
from opd._tensors import Array, Map, Output


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise malformed(repr(error)) from error


def _outline(output: Output) -> str:
    return f"{output.dtype}{list(output.numpy().shape)} {output.format}"


@dataclass(frozen=True, slots=True)
class Class:
    """One of a sample's best classes. `label` is None if the model has none for it."""

    index: int
    score: float
    label: str | None


def _ranking(samples: list[list[Map]]) -> list[list[Class]]:
    return [
        [Class(entry["index"], entry["score"], entry.get("label")) for entry in sample]
        for sample in samples
    ]


class Result(Mapping[str, Array]):
    """A model's outputs by name: arrays in logical order, with the strides of their formats.

    bfloat16, which numpy lacks, is widened to float32; `to_torch` keeps it.
    """

    info: Map
    """How the request ran: `batch`, `conversions`, `compute_us`, `transforms` and so on."""

    classes: list[list[Class]]
    """With a number for `top_k`, each sample's best classes; else empty."""

    classes_by_output: dict[str, list[list[Class]]]
    """With `top_k`, the same for each output that was ranked; else empty."""

    def __init__(self, reply: Map) -> None:
        with reading():
            self._outputs = {name: Output(tensor) for name, tensor in reply["outputs"].items()}
            self.info = reply["info"]
            ranked = reply.get("classes")
            self.classes = _ranking(ranked) if isinstance(ranked, list) else []
            self.classes_by_output = (
                dict.fromkeys(self._outputs, self.classes)
                if isinstance(ranked, list)
                else {name: _ranking(samples) for name, samples in (ranked or {}).items()}
            )

    @property
    def formats(self) -> dict[str, str]:
        return {name: output.format for name, output in self._outputs.items()}

    def to_torch(self) -> dict[str, Any]:
        """Torch tensors on the same memory."""
        return {name: output.torch() for name, output in self._outputs.items()}

    def __getitem__(self, name: str) -> Array:
        if name not in self._outputs:
            raise KeyError(f"no output {name!r}; there are {list(self._outputs)}")
        return self._outputs[name].numpy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name!r}: {_outline(x)}" for name, x in self._outputs.items())
        return f"<opd.Result {outputs}>"


class OpResult(Sequence[Array]):
    """An operator's outputs by position; otherwise as `Result`."""

    info: Map

    def __init__(self, reply: Map) -> None:
        with reading():
            self._outputs = [Output(tensor) for tensor in reply["outputs"]]
            self.info = reply["info"]

    @property
    def formats(self) -> list[str]:
        return [output.format for output in self._outputs]

    def to_torch(self) -> list[Any]:
        """Torch tensors on the same memory."""
        return [output.torch() for output in self._outputs]

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: int | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [output.numpy() for output in self._outputs[index]]
        return self._outputs[index].numpy()

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"<opd.OpResult {', '.join(map(_outline, self._outputs))}>"
