"""Every example in the manual, as a reader would follow it."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.daemon import prefix
from support.examples import ROOT, Reader, examples_of, shows
from support.graphs import make_model, node, random
from support.images import mirror, noise, save
from support.tasks import one_box_detector

pytestmark = pytest.mark.heavy

SETTINGS = b"[input]\nfit = crop\n[output]\npostprocess = softmax\nlabels = resnet50.labels\n"
IMAGE = ["N", 3, 224, 224]


def models():
    """Stand-ins, with the inputs and outputs of the models that the pages name."""
    nodes = [
        node("Conv", "x w", "c", strides=[16, 16]),
        node("GlobalAveragePool", "c", "p"),
        node("Flatten", "p", "f"),
        node("Gemm", "f v", "logits"),
    ]
    weights = {"w": random(16, 3, 3, 3), "v": random(16, 1000)}
    matting = {"image": IMAGE, "mask": ["N", 1, 224, 224]}
    return {
        "resnet50": make_model(nodes, {"x": IMAGE}, constants=weights),
        "resnet50.ini": SETTINGS,
        "resnet50.labels": "".join(f"cat {i}\n" for i in range(1000)).encode(),
        "yolo11n": one_box_detector(),
        **dict.fromkeys(["segformer", "upscale"], mirror(IMAGE, np.float32)),
        **dict.fromkeys(["segformer.ini", "upscale.ini"], b"[input]"),
        "matting": make_model([node("Mul", "image mask", "y")], matting),
    }


def write_files():
    shapes = {
        "batch": (2, 3, 224, 224),
        "frames": (2, 224, 224, 3),
        "photo": (224, 224, 3),
        "a": (1, 224, 224, 3),
        "b": (1, 1, 224, 224),
        "x": (1, 3, 8, 8),
        "w": (4, 3, 3, 3),
    }
    for name, shape in shapes.items():
        np.save(name, random(*shape))
    Path("photos").mkdir()
    for seed, name in enumerate(["cat.jpg", "photo.jpg", "photos/a.jpg", "photos/b.jpg"]):
        Path(name).write_bytes(save(noise(320, 240, seed=seed), "JPEG"))
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out ca.pem"
    subprocess.run(command.split(), check=True, capture_output=True)
    shutil.copy("ca.pem", "cert.pem")
    shutil.copy("models/matting.onnx", "net.onnx")


def write_commands(folder, daemon):
    """These keep an example to its own daemon, and hold its C to the project's warnings."""
    checks = "-Wall -Wextra -Werror"
    refuse = 'echo "an example may not run $0" >&2; exit 1'
    commands = {
        "cc": f'PATH=${{PATH#*:}} exec cc -std=c11 {checks} "$@"',
        "pidof": f"echo {daemon.process.pid}",
        **dict.fromkeys(["sudo", "systemctl", "pip", "pkill", "killall"], refuse),
    }
    folder.mkdir()
    for name, line in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def pages():
    """Those that have something to run."""
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]):
        examples = list(examples_of(page))
        if any(example.language in ("sh", "python") for example in examples):
            yield pytest.param(page, id=page.name)


@pytest.mark.parametrize("page", list(pages()))
def test_page(page, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugins").mkdir()
    port = free_port()
    flags = ["--plugins", tmp_path / "plugins", "--http", f"127.0.0.1:{port}", "--threads", 1]
    daemon = serve(models(), flags)
    (tmp_path / "build/release").mkdir(parents=True)
    for name, target in [("models", daemon.models), ("build/release/prefix", prefix())]:
        (tmp_path / name).symlink_to(target)
    write_files()
    write_commands(tmp_path / "bin", daemon)

    libraries = next(prefix().glob("lib*/libopd.so")).parent
    programs = [tmp_path / "bin", prefix() / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    for name, value in {
        "PATH": ":".join(map(str, programs)),
        "PKG_CONFIG_PATH": libraries / "pkgconfig",
        "LD_LIBRARY_PATH": libraries,
        "OPD_URL": daemon.url,
        "XDG_RUNTIME_DIR": daemon.folder,
        "XDG_STATE_HOME": daemon.folder,
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, str(value))

    def localize(text, serves):
        address = f"127.0.0.1:{free_port() if serves else port}"
        text = text.replace("/tmp/opd.sock", daemon.url.removeprefix("ipc://"))
        text = text.replace('weights="DEFAULT"', "weights_backbone=None")  # nothing to download
        return re.sub(r"(localhost|127\.0\.0\.1):8000\b", address, text)

    Reader(page, localize).follow()


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nfalse | true\n```\n",
        "```python\n1 / 0\n```\n",
        "```c\nint main;\n```\n",
        "<!-- example: fails -->\n```sh\ntrue\n```\n",
        "<!-- example: tested by tests/none.py -->\n```sh\ntrue\n```\n",
        "<!-- example: output -->\n\n```text\n```\n",
        "```sh\necho one\n```\n<!-- example: output -->\n```text\ntwo\n```\n",
    ],
)
def test_a_broken_example_is_noticed(text, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises((AssertionError, ZeroDivisionError)):
        Reader(tmp_path / "page.md", lambda text, _: text).follow()


def test_output_is_matched_in_order():
    assert shows("a  1\nb\nc 2 x", "a 1\nc...x")
    assert not shows("a 1\nc", "c\na 1")
