"""The whole way from a camera's JPEG file to its boxes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from PIL import Image

from bench.speed.common import Options, Report, serve, table, take_turns
from support.client import Array, encode
from support.images import save
from support.tasks import import_ultralytics

CANDIDATES = 200
"""The anchors that pass the threshold, as in a busy street."""


def export(ultralytics: Any, frame: Array, folder: Path) -> Path:
    """An untrained YOLO11n, whose normalisation is fitted to the frame so that scores differ."""
    import torch

    torch.manual_seed(0)
    model = ultralytics.YOLO("yolo11n.yaml")
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.constant_(layer.weight, 0.4)
            torch.nn.init.constant_(layer.bias, 1.0)
    square = np.array(Image.fromarray(frame).resize((640, 640)))
    with torch.no_grad():
        model.model.train()(torch.from_numpy(square).permute(2, 0, 1)[None] / 255)
    torch.save({"model": model.model.eval(), "train_args": {}}, folder / "yolo11n.pt")
    return Path(ultralytics.YOLO(folder / "yolo11n.pt").export(format="onnx", simplify=False))


def compare(options: Options) -> Report:
    """A 1080p JPEG to its boxes with YOLO11n, against Ultralytics in process"""
    import cv2

    frame = np.array(Image.fromarray(skimage.data.astronaut()).resize((1920, 1080)))
    file = save(frame, "JPEG", quality=85)
    with tempfile.TemporaryDirectory() as folder:
        ultralytics = import_ultralytics(Path(folder))
        path = export(ultralytics, frame, Path(folder))
        peer = ultralytics.YOLO(path, task="detect")
        with serve(path, options.threads) as daemon:
            keys: dict[str, Any] = {"model": "model", "inputs": [{"image": file}]}
            (best,) = daemon.client.call("detect", min_score=0, iou=1, **keys)["detections"]
            min_score = best[CANDIDATES]["score"]
            request = encode("detect", min_score=min_score, **keys)

            def ours() -> int:
                return len(daemon.client.exchange(request)["detections"][0])

            def theirs() -> int:
                decoded = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
                return len(peer.predict(decoded, conf=min_score, device="cpu")[0].boxes)

            counts = ours(), theirs()
            times = take_turns([ours, theirs], options.rounds)
    row = ["yolo11n", *(f"{t * 1000:.1f}" for t in times), f"{times[1] / times[0]:.2f}"]
    header = ["Model", "opd, ms", "Ultralytics, ms", "Ratio", "Boxes of each"]
    return Report(table(header, [[*row, "{} and {}".format(*counts)]]))
