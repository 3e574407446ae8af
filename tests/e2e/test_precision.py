"""bfloat16 on the CPU, in whole graphs. The harness checks each kernel."""

from pathlib import Path

import numpy as np
import pytest

from support.client import channels_last
from support.daemon import Daemon
from support.graphs import make_model, node, random, relative_error, run_onnxruntime

HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="the CPU lacks AVX512-BF16")

SHAPES = {
    "stem": (64, 3, 3, 3),
    "square": (64, 64, 3, 3),
    "expand": (190, 64, 1, 1),
    "filter": (190, 1, 3, 3),
    "project": (64, 190, 1, 1),
    "groups": (64, 8, 3, 3),
    "up": (64, 33, 2, 2),
    "head": (10, 33),
}
PADS = [1] * 4
NET = make_model(
    [
        node("Conv", "x stem", "a", pads=PADS),
        node("Relu", "a", "b"),
        node("Conv", "b square", "c", pads=PADS),
        node("Conv", "c expand", "d"),
        node("HardSwish", "d", "e"),
        node("Conv", "e filter", "f", pads=PADS, group=190),
        node("Conv", "f project", "g"),
        node("Add", "g c", "h"),
        node("Conv", "h groups", "i", pads=PADS, group=8),
        node("Mul", "i h", "j"),
        node("MaxPool", "j", "k", kernel_shape=[2, 2], strides=[2, 2]),
        node("ConvTranspose", "k up", "l", strides=[2, 2]),
        node("GlobalAveragePool", "l", "m"),
        node("Flatten", "m", "n"),
        node("Gemm", "n head", "o", transB=1),
        node("Softmax", "o", "y"),
    ],
    {"x": ["N", 3, 28, 28]},
    constants={
        name: random(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        for seed, (name, shape) in enumerate(SHAPES.items())
    },
)
MODELS = {"wide": NET, "narrow": NET, "narrow.ini": b"precision = bfloat16"}
X = random(2, 3, 28, 28)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(MODELS, ["--threads", 1]) as running:
        yield running


def infer(daemon, name):
    return daemon.client.infer(name, {"x": channels_last(X)})


@needs_bfloat16
def test_a_network_stays_in_bfloat16_up_to_its_sensitive_end(daemon):
    result = infer(daemon, "narrow")
    assert (result.info["precision"], result.output.dtype) == ("bfloat16", np.float32)
    assert 1e-5 < relative_error(result.output, run_onnxruntime(NET, {"x": X})["y"]) < 1e-2

    steps = daemon.client.explain("narrow", {"x": channels_last(X)})["steps"]
    for step in steps:
        if step["op"] in ("Conv", "ConvTranspose", "MaxPool"):
            assert step["kernel"].endswith("_bf16")
    (softmax,) = (step for step in steps if step["op"] == "Softmax")
    assert {t["dtype"] for t in softmax["inputs"] + softmax["outputs"]} == {"float32"}


@needs_bfloat16
def test_no_bit_depends_on_the_threads(daemon, serve):
    other = serve(MODELS, ["--threads", 3])
    np.testing.assert_array_equal(infer(other, "narrow").output, infer(daemon, "narrow").output)


def test_without_the_instructions_it_is_float32_and_says_so(daemon, serve):
    masked = serve(MODELS, ["--cpu-mask", "avx512_bf16"])
    result = infer(masked, "narrow")
    assert result.info["precision"] == infer(daemon, "wide").info["precision"] == "float32"
    assert "model narrow runs in float32: bfloat16 needs AVX512-BF16" in masked.log
    np.testing.assert_array_equal(result.output, infer(daemon, "wide").output)
