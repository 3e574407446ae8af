"""`opctl compare`, against what daemons in each precision really answer."""

import json
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from support.daemon import Daemon, opctl, prefix, wait_until
from support.graphs import make_model, node, random
from support.images import noise, save

NET = make_model(
    [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("Relu", "c", "r"),
        node("Conv", "r v", "d"),
        node("GlobalAveragePool", "d", "p"),
        node("Flatten", "p", "y"),
    ],
    {"x": ["N", 3, 16, 16]},
    constants={"w": random(64, 3, 3, 3) / 5, "v": random(64, 64, 3, 3, seed=1) / 8},
)
# Its second class wins by less than bfloat16 can hold.
NEAR_TIE = np.zeros((64, 256), np.float32)
NEAR_TIE[:, :2] = 1, 1.001
SETTINGS = "'Precision' = {}\r\n[input]\r\n[output]\r\npostprocess = softmax\r\nlabels = net.labels"
MODELS = {
    "net": NET,
    "net.ini": SETTINGS.format("bfloat16").encode("utf-16"),
    "net.labels": b"class\n" * 64,
    "wide/2/model.onnx": NET,
    "wide/config.ini": SETTINGS.format("float32").replace("net.", "../net.").encode(),
    "tie": make_model([node("MatMul", "x w", "y")], {"x": ["N", 64]}, constants={"w": NEAR_TIE}),
    "tie.ini": b"precision = bfloat16",
    "pair": make_model([node("Sub", "a b", "y")], {"a": ["N"], "b": ["N"]}),
}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(MODELS, ["--threads", 1]) as running:
        yield running


@pytest.fixture(autouse=True)
def scratch(monkeypatch):
    """However a comparison ends, it leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="opd-") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
        wait_until(lambda: not any(Path(folder).iterdir()))


def saved(path, array):
    np.save(path, array)
    return path


@pytest.mark.parametrize("name", ["net", "wide"])
def test_the_figures_are_those_of_the_two_precisions(daemon, tmp_path, name):
    cases = [random(3, 3, 16, 16, seed=seed) for seed in (1, 2)]
    files = [saved(tmp_path / f"{i}.npy", x) for i, x in enumerate(cases)]
    before = daemon.client.call("stats")["models"]
    report = daemon.opctl_json("compare", name, *files, "--runs", 2, "--threads", 1)
    assert daemon.client.call("stats")["models"] == before

    results = [[daemon.client.infer(n, {"x": x}) for x in cases] for n in ("wide", "net")]
    wide, narrow = (np.concatenate([r.output for r in rs]).astype(np.float64) for rs in results)
    same, confident = wide.argmax(1) == narrow.argmax(1), wide.max(1) > 0.5
    (y,) = report["outputs"]
    assert report["precision"] == results[1][0].info["precision"]
    assert (report["cases"], report["runs"], y["name"], y["elements"]) == (2, 4, "y", wide.size)
    assert report["speedup"] is None if report["precision"] == "float32" else report["speedup"] > 0
    assert y["max_error"] == pytest.approx(np.abs(wide - narrow).max())
    assert y["max_relative_error"] == pytest.approx(y["max_error"] / wide.max())
    assert y["rms_relative_error"] == pytest.approx(
        np.linalg.norm(wide - narrow) / np.linalg.norm(wide)
    )
    assert y["top_class"] == {"samples": 6, "same": same.sum()}
    assert y["confident_top_class"] == {"samples": confident.sum(), "same": same[confident].sum()}


def test_a_changed_top_class_is_named(daemon, tmp_path):
    x = np.ones((12, 64), np.float32)
    x[:11] = 0
    rounds = daemon.client.infer("tie", {"x": x}).info["precision"] == "bfloat16"
    file = saved(tmp_path / "x.npy", x)
    (y,) = daemon.opctl_json("compare", "tie", file)["outputs"]
    assert y["confident_top_class"] is None
    assert [(c["file"], c["sample"], c["float32_class"], c["class"]) for c in y["changes"]] == (
        [(str(file), 11, 1, 0)] if rounds else []
    )


def test_a_file_and_a_folder_of_images_need_no_daemon(daemon, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(save(noise(16, 16, seed=seed)))
    (tmp_path / "notes.txt").touch()
    text = opctl("compare", daemon.models / "net.onnx", tmp_path).stdout
    assert "SAME TOP CLASS" in text
    assert " of 3" in text
    assert "Passed over 1 file" in text


def test_several_inputs_make_one_case_and_an_unused_precision_is_told(daemon, tmp_path):
    a = saved(tmp_path / "a.npy", np.float32([1, np.nan, np.inf]))
    b = saved(tmp_path / "b.npy", np.float32([1, 2, 3]))
    report = daemon.opctl_json("compare", "pair", f"b={b}", a, "--precision", "float16")
    (y,) = report["outputs"]
    assert (report["precision"], report["cases"], report["speedup"]) == ("float32", 1, None)
    assert (y["unequal"], y["not_finite"], y["max_error"], y["top_class"]) == (0, 0, 0, None)


def test_an_unused_precision_comes_with_its_cause(daemon, tmp_path):
    a = saved(tmp_path / "a.npy", np.float32([1, 2, 3]))
    able = "avx512_bf16" in daemon.client.call("stats")["workers"][0]["cpu_features"]
    cause = "No kernel here gains" if able else "lacks AVX512-BF16"
    assert cause in daemon.opctl("compare", "pair", a, a).stdout
    assert "Only a GPU" in daemon.opctl("compare", "pair", a, a, "--precision", "float16").stdout


def test_failures_name_their_cause(daemon, tmp_path):
    x = saved(tmp_path / "x.npy", np.ones((1, 64)))
    (tmp_path / "broken.onnx").write_bytes(b"no model")
    (tmp_path / "broken.png").write_bytes(b"no image")
    for arguments, cause in [
        (["absent.onnx", x], "cannot read absent.onnx"),
        ([tmp_path / "broken.onnx", x], "broken.onnx does not load"),
        (["tie", x], 'x.npy: input "x": dtype is float64'),
        (["tie", tmp_path / "broken.png"], "takes .npy files and no images"),
        (["net", tmp_path / "broken.png"], "broken.png: "),
        (["net", x, "--precision", "int8"], "expected bfloat16 or float16"),
    ]:
        done = daemon.opctl("--json", "compare", *arguments, check=False)
        assert done.returncode != 0
        assert cause in json.loads(done.stdout)["error"]["message"]


def test_only_a_local_admin_learns_where_a_model_lies(serve, tmp_path):
    (tmp_path / "real").write_bytes(NET.SerializeToString())
    daemon = serve({"net": tmp_path / "real"}, ["--listen", "tcp://127.0.0.1:0"])
    assert daemon.client.call("describe", model="net")["file"] == str(
        daemon.models.resolve() / "net.onnx"
    )
    url = re.search(r"tcp://\S+", daemon.log)[0]
    done = opctl("--url", url, "compare", "net", "x.npy", check=False)
    assert "give the .onnx file in place of the name" in done.stderr


def test_a_killed_comparison_takes_its_daemons_along(daemon, scratch):
    command = [prefix() / "bin/opctl", "compare", daemon.models / "tie.onnx", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as waiting:
        wait_until(lambda: len(list(scratch.glob("*/[01]"))) == 2)
        waiting.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(scratch.iterdir()))
