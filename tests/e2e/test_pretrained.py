"""From a hub model's name to results for photographs, by the commands that the README gives.

OPD_PHOTOS may name a folder with more photographs to compare; `-rP` shows the largest difference.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from models.catalogue import CACHE
from support.client import tensor
from support.daemon import Daemon, prefix, prefix_with_plugins, wait_until
from support.graphs import assert_close, run_onnxruntime

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
PHOTOS = Path(distribution("scikit-learn").locate_file("sklearn/datasets/images"))
DETR = "facebook/detr-resnet-50"
RESNET = "timm/resnet50.a1_in1k"
VIT = "google/vit-base-patch16-224"


def readme_commands():
    section = (ROOT / "README.md").read_text().partition("## Find the objects in a photograph")[2]
    blocks = re.findall(r"```sh\n(.*?)```", section.partition("\n## ")[0], re.DOTALL)
    return "".join(blocks).splitlines()[:3]


def export(repository):
    """The models folder that the README's first command makes, again whenever the tools change."""
    command = readme_commands()[0].replace(DETR, repository)
    folder = CACHE / "pretrained" / repository
    tools = b"".join(path.read_bytes() for path in sorted(ROOT.glob("tools/*.*")))
    stamp = folder / hashlib.sha256(tools + command.encode()).hexdigest()
    if not stamp.exists():
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(repository, "config.json")
        except OSError as error:
            pytest.skip(f"the model hub cannot be reached for {repository}: {error}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name in ("tools", "deploy"):
            (folder / name).symlink_to(ROOT / name)
        done = subprocess.run(["bash", "-c", command], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0 and "warning: " not in done.stderr, done.stderr
        stamp.touch()
    return folder / "models"


def files_of(repository):
    return {path.name: path for path in export(repository).iterdir()}


def test_the_readme_draws_on_a_photograph_in_three_commands():
    _, serve, detect = readme_commands()
    coffee = Image.open(distribution("scikit-image").locate_file("skimage/data/coffee.png"))
    with tempfile.TemporaryDirectory(prefix="opd-") as scratch:
        folder = Path(scratch)
        (folder / "build/release").mkdir(parents=True)
        (folder / "build/release/prefix").symlink_to(prefix())
        (folder / "deploy").symlink_to(ROOT / "deploy")
        (folder / "models").symlink_to(export(DETR))
        coffee.save(folder / "photo.jpg", quality=95)
        environment = {key: value for key, value in os.environ.items() if key != "OPD_URL"}
        environment |= {"XDG_RUNTIME_DIR": scratch, "XDG_STATE_HOME": scratch}
        options = {"cwd": folder, "env": environment, "text": True}
        with subprocess.Popen(["bash", "-c", f"exec {serve}"], **options) as daemon:
            try:
                wait_until(lambda: any(path.is_socket() for path in folder.glob("opd/*")))
                printed = subprocess.check_output(["bash", "-c", detect], **options)
            finally:
                daemon.terminate()
        assert Image.open(folder / "found/photo.png").size == coffee.size
    assert {"cup", "spoon"} <= set(re.findall(r"\d\.\d{4}  (\w+) +\[", printed))
    assert daemon.returncode == 0


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """scikit-learn's two photographs, a pagoda and a dahlia, and three variations of each."""
    paths = [PHOTOS / "china.jpg", PHOTOS / "flower.jpg"]
    folder = tmp_path_factory.mktemp("photos")
    turned = Image.Exif()
    turned[0x112] = 8
    for original in paths[:2]:
        photo = Image.open(original)
        photo.convert("L").save(folder / f"gray-{original.name}")
        photo.crop((230, 0, 420, 427)).save(folder / f"tall-{original.stem}.png")
        photo.rotate(-90, expand=True).save(folder / f"turned-{original.name}", exif=turned)
    more = Path(os.environ["OPD_PHOTOS"]).iterdir() if "OPD_PHOTOS" in os.environ else []
    return [*paths, *sorted(folder.iterdir()), *sorted(more)]


def shown(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


@pytest.fixture(scope="module")
def timms(photos):
    """The inputs and the scores of timm's own pipeline."""
    import timm
    import torch

    export(RESNET)  # skips the test if the hub cannot be reached
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([transform(shown(path)) for path in photos])
    with torch.no_grad():
        return x.numpy(), model(x).softmax(1).numpy()


@pytest.fixture(scope="module", params=["every plugin", "xnnpack alone"])
def resnet(request, tmp_path_factory):
    root = None
    if request.param == "xnnpack alone":
        root = prefix_with_plugins(tmp_path_factory.mktemp("opd") / "copy", "reference", "xnnpack")
    with Daemon(files_of(RESNET), root=root) as daemon:
        yield daemon


def compare_top_five(report, scores):
    largest = 0.0
    for file, expected in zip(report["files"], scores, strict=True):
        best = np.argsort(-expected, kind="stable")[:5]
        assert [entry["index"] for entry in file["classes"]] == best.tolist(), file["file"]
        found = np.array([entry["score"] for entry in file["classes"]])
        largest = max(largest, np.abs(found - expected[best]).max())
    print(f"{len(scores)} photographs; the largest difference in a score is {largest:.2g}")
    assert largest < 0.02


def test_resnet_agrees_with_timm_on_photographs(resnet, photos, timms):
    compare_top_five(resnet.opctl_json("classify", "resnet50", *photos), timms[1])


@pytest.mark.parametrize("format", ["contiguous", "channels_last"])
@pytest.mark.parametrize("batch", [1, 8])
def test_resnet_agrees_with_timm_on_tensors(resnet, timms, batch, format):
    x, scores = (array[:batch] for array in timms)
    result = resnet.client.infer("resnet50", {"x": tensor(x, format)}, top_k=1)
    assert_close(result.output, scores, 1e-3)
    assert result.reply["classes"][0][0]["label"] == "palace"


def test_vit_agrees_with_its_image_processor(serve, photos):
    from transformers import AutoImageProcessor

    name = VIT.partition("/")[2]
    daemon = serve(files_of(VIT))
    assert daemon.client.call("describe", model=name)["batchable"]
    made = AutoImageProcessor.from_pretrained(VIT)(
        list(map(shown, photos[:2])), return_tensors="pt"
    )
    logits = run_onnxruntime(export(VIT) / f"{name}.onnx", {"x": made["pixel_values"].numpy()})["y"]
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    report = daemon.opctl_json("classify", name, *photos[:2])
    compare_top_five(report, scores)
    assert report["files"][0]["classes"][0]["label"] == "palace"
    result = daemon.client.infer(name, {"x": tensor(made["pixel_values"].numpy(), "channels_last")})
    assert_close(result.output, scores, 1e-3)


@pytest.mark.parametrize("resnet", ["xnnpack alone"], indirect=True)
@pytest.mark.parametrize("batch", [1, 8])
def test_resnet_runs_on_xnnpack_without_conversions(resnet, batch):
    shape = f"{batch}x3x224x224"
    plan = resnet.opctl_json("explain", "resnet50", "--shape", shape, "--format", "channels_last")
    convolutions = [step for step in plan["steps"] if step["op"] == "Conv"]
    assert len(convolutions) == 53
    assert {(s["plugin"], s["threads"]) for s in convolutions} == {("xnnpack", plan["threads"])}
    assert plan["conversions"] == 0
    assert 1 <= plan["threads"] <= len(os.sched_getaffinity(0))
