"""Makes an exporter's files fit for a shared folder, and records where they came from."""

import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

SOURCE_KEY = "opd.source"
MOST_INLINE_BYTES = 2_000_000_000
"""A protobuf message must stay below 2 GiB."""


def package(exported: Path, target: Path, repository: str) -> None:
    """`exported` shares its folder only with its external data.

    Weights move into the model, or else into one file that is named after its content. Either
    way a graph never meets the weights of another, and no file of weights is ever replaced.
    """
    files = sorted(exported.parent.iterdir())
    model = onnx.load(exported)
    model.metadata_props.add(key=SOURCE_KEY, value=repository)
    if sum(file.stat().st_size for file in files) <= MOST_INLINE_BYTES:
        onnx.save(model, target)
        return
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    weights = target.with_name(f"{target.name}.{digest.hexdigest()[:16]}.data")
    onnx.external_data_helper.convert_model_to_external_data(model, location=weights.name)
    weights.touch()  # onnx would let only its owner read it
    onnx.save(model, target)


def source_of(model: Path) -> str | None:
    """The repository that a file was exported from, if it says."""
    try:
        properties = onnx.load(model, load_external_data=False).metadata_props
    except (OSError, DecodeError):
        return None
    return next((entry.value for entry in properties if entry.key == SOURCE_KEY), None)
