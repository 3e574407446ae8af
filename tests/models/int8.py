"""Checks that a pretrained classifier keeps its top class after `opctl quantize`.

It quantises the model on crops of photographs, and tries it on other crops. Of those whose top
score in float32 is over 0.5, at least 98% must keep their class, and no fewer than do with ONNX
Runtime's quantiser on the same pictures.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization
from PIL import Image

from models.agreement import LEAST_SHARE, MOST_DRAWS, draw_crop, export, open_photographs
from support.client import Array
from support.daemon import Daemon, ModelSource, opctl, prefix
from support.images import mirror, save

# Its default is every operator that it can, norms and Softmax among them, which loses more.
ONNXRUNTIME_OPERATORS = ["Conv", "Gemm", "MatMul", "Relu", "Clip"]


class Feed(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, tensors: Sequence[Array]) -> None:
        self.feeds = iter([{name: tensor} for tensor in tensors])

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def draw_files(photographs: Sequence[Image.Image], dice: random.Random) -> Iterator[bytes]:
    while True:
        yield save(draw_crop(dice.choice(photographs), dice), compress_level=0)


def quantize_with_onnxruntime(
    model: Path, output: Path, name: str, tensors: Sequence[Array], threads: int
) -> onnxruntime.InferenceSession:
    quantization.quantize_static(
        model,
        output,
        Feed(name, tensors),
        op_types_to_quantize=ONNXRUNTIME_OPERATORS,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(output, options, providers=["CPUExecutionProvider"])


def count_agreement(model: Path, folder: Path, arguments: argparse.Namespace) -> tuple[int, int]:
    """Of the confident crops, how many keep their class with opctl's model and with the peer's."""
    files = draw_files(open_photographs(), random.Random(arguments.seed))
    calibration = [next(files) for _ in range(arguments.pictures)]
    for index, file in enumerate(calibration):
        (folder / f"{index}.png").write_bytes(file)
    threads = ["--threads", arguments.threads]
    command = [prefix() / "bin/opctl", "quantize", model, folder, "-o", folder / "int8.onnx"]
    subprocess.run([str(word) for word in (*command, *threads)], check=True)

    (port,) = json.loads(opctl("--json", "check-model", model).stdout)["inputs"]
    name, shape = port["name"], ["N", *port["shape"][1:]]
    preprocessing = model.with_suffix(".ini").read_bytes().split(b"[output]")[0]
    models: dict[str, ModelSource] = {
        "float": model,
        "int8": folder / "int8.onnx",
        "tensor": mirror(shape, np.float32),
        "float.ini": b"[output]\npostprocess = softmax\n",
        "tensor.ini": preprocessing,
    }
    with Daemon(models, threads) as daemon:

        def tensor(file: bytes) -> Array:
            return daemon.client.infer("tensor", {"x": {"image": file}}).output.copy("C")

        tensors = [tensor(file) for file in calibration]
        peer = quantize_with_onnxruntime(
            model, folder / "peer.onnx", name, tensors, arguments.threads
        )
        confident = ours = theirs = 0
        for _ in range(MOST_DRAWS * arguments.crops):
            inputs = {name: tensor(next(files))}
            scores = daemon.client.infer("float", inputs).output
            if scores.max() > 0.5:
                confident += 1
                ours += daemon.client.infer("int8", inputs).output.argmax() == scores.argmax()
                theirs += peer.run(None, inputs)[0].argmax() == scores.argmax()
            if confident == arguments.crops:
                return ours, theirs
    sys.exit(f"Only {confident} of {MOST_DRAWS * arguments.crops} crops score over 0.5.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/models/quantize", description=__doc__)
    parser.add_argument("repository", nargs="?", default="timm/resnet50.a1_in1k")
    parser.add_argument("--crops", type=int, default=500, help="with a score over 0.5")
    parser.add_argument("--pictures", type=int, default=128, help="for the quantisers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.crops, arguments.pictures, arguments.threads) < 1:
        parser.error("--crops, --pictures and --threads must be positive")

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = count_agreement(export(arguments.repository), Path(folder), arguments)
    print(f"Of {arguments.crops} crops that score over 0.5 in float32, these keep their class:")
    for title, same in [("opctl quantize", ours), ("ONNX Runtime's quantiser", theirs)]:
        print(f"  {title}: {same} ({same / arguments.crops:.1%})")
    if ours < max(LEAST_SHARE * arguments.crops, theirs):
        sys.exit(f"That is below {LEAST_SHARE:.0%}, or below ONNX Runtime's.")


if __name__ == "__main__":
    main()
