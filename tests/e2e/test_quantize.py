"""`opctl quantize` on tiny models, whose files ONNX Runtime and a daemon then run."""

import json
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support.daemon import opctl, prefix, wait_until
from support.graphs import make_model, node, random, relative_error, run_onnxruntime
from support.images import noise, save
from support.tasks import described, exported

IMAGE = {"x": ["N", 3, 16, 16]}
PADS = {"pads": [1] * 4}
INPUT = "[input]\nscale = 1/255\n"
X = np.stack([noise(16, 16, seed=seed).transpose(2, 0, 1) for seed in (98, 99)]) / np.float32(255)


def weights(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def resnet():
    nodes = [
        node("Conv", "x w0 b", "c0", **PADS),
        node("Relu", "c0", "r0"),
        node("MaxPool", "r0", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p w1", "c1", **PADS),
        node("BatchNormalization", "c1 gain b b gain", "n1"),
        node("Relu", "n1", "r1"),
        node("Conv", "r1 w2 b", "c2", **PADS),
        node("Add", "c2 p", "sum"),
        node("Relu", "sum", "r2"),
        node("Conv", "r2 w1 b", "c3", **PADS),
        node("GlobalAveragePool", "c3", "mean"),
        node("Flatten", "mean", "features"),
        node("Gemm", "features fc priors", "y", transB=1),
    ]
    constants = {
        "w0": weights(32, 3, 3, 3),
        "w1": weights(32, 32, 3, 3),
        "w2": weights(32, 32, 3, 3, seed=1),
        "b": random(32) / 10,
        "gain": np.abs(random(32, seed=1)) + np.float32(0.5),
        "fc": weights(10, 32),
        "priors": np.eye(10, dtype=np.float32)[3] * 3,
    }
    return make_model(nodes, IMAGE, constants=constants)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(12):
        (folder / f"{seed}.png").write_bytes(save(noise(16, 16, seed=seed)))
    return folder


@pytest.fixture(autouse=True)
def scratch(monkeypatch):
    """However it ends, it leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="opd-") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
        wait_until(lambda: not any(Path(folder).iterdir()))


def store(folder, model, settings=INPUT, **options):
    onnx.save(onnx.load_from_string(model.SerializeToString()), folder / "net.onnx", **options)
    if settings:
        (folder / "net.ini").write_text(settings)


def quantize(folder, *arguments, output="int8.onnx", as_json=True, check=True):
    options = ["-o", folder / output, "--threads", 1, *["--json"] * as_json]
    done = opctl("quantize", folder / "net.onnx", *arguments, *options, check=check)
    return json.loads(done.stdout) if as_json else done.stdout


def checked(path, original, tolerance=0.05):
    """The new file is valid, and gives about the original's results in ONNX Runtime."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    results = run_onnxruntime(path, {"x": X})
    for name, wanted in run_onnxruntime(original, {"x": X}).items():
        assert 0 < relative_error(results[name], wanted) < tolerance, name
    return model


def rounded(model):
    return {n.input[0] for n in model.graph.node if n.op_type == "QuantizeLinear"}


def causes(report):
    return {layer["name"]: layer["cause"] for layer in report["float_layers"]}


def test_a_classifier_is_served_in_int8_with_its_settings(serve, tmp_path, photos):
    original = described(resnet(), {"author": "me"})
    original.doc_string, original.graph.node[0].doc_string = "the model", "the stem"
    output = "[output]\npostprocess = softmax\nlabels = names.txt\n"
    store(tmp_path, original, f"precision = bfloat16\nmax_batch = 3\n{INPUT}{output}")
    (tmp_path / "names.txt").write_text("".join(f"class {i}\n" for i in range(10)))
    (tmp_path / "out").mkdir()
    report = quantize(tmp_path, photos, output="out/small #1.onnx")

    files = [Path(file) for file in report["files"]]
    assert sorted(files) == sorted((tmp_path / "out").iterdir())
    assert (report["calibrated"], report["cases"], report["int8_layers"]) == (9, 3, 5)
    assert report["speedup"] > 0
    assert report["outputs"][0]["top_class"] == {"samples": 3, "same": 3}
    assert 0 < report["outputs"][0]["rms_relative_error"] < 0.02

    model = checked(files[0], original)
    assert rounded(model) == {"x", "r0", "p", "r1", "r2", "features"}
    assert (model.doc_string, model.metadata_props) == ("the model", original.metadata_props)
    assert [n.doc_string for n in model.graph.node if n.name == "c0"] == ["the stem"]
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert not {"w0", "w1", "w2", "fc"} & set(tensors)
    assert (np.abs(tensors["w2_quantized"]).max((1, 2, 3)) == 127).all()
    assert tensors["r0_scale"] == tensors["p_scale"]
    assert "precision" not in files[1].read_text()

    daemon = serve(
        {"int8": files[0], "int8.ini": files[1].read_bytes(), files[2].name: files[2].read_bytes()}
    )
    best = daemon.opctl_json("classify", "int8", photos / "0.png")["files"][0]["classes"][0]
    assert best["label"] == f"class {best['index']}"
    steps = daemon.opctl_json("explain", "int8")["steps"]
    assert ["int8" in step["kernel"] for step in steps if "Conv" in step["op"]] == [True] * 4

    text = quantize(tmp_path, photos, output="again.onnx", as_json=False)
    assert "5 layers in int8 and 0 in float32, calibrated on 9 pictures" in text
    assert (tmp_path / "again.onnx").read_bytes() == files[0].read_bytes()


def test_a_transformer_keeps_its_stream_norms_and_attention_in_float(tmp_path, photos):
    nodes = [
        node("Conv", "x patches", "c", strides=[4, 4]),
        node("Reshape", "c shape", "flat"),
        node("Transpose", "flat", "stream", perm=[0, 2, 1]),
        node("LayerNormalization", "stream gain", "normed"),
        node("Transpose", "wq", "wq_t"),
        node("MatMul", "normed wq_t", "q"),
        node("MatMul", "normed wv", "v"),
        node("Transpose", "q", "k", perm=[0, 2, 1]),
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "attention"),
        node("MatMul", "attention v", "mixed"),
        node("MatMul", "mixed wo", "projected"),
        node("Add", "projected stream", "y"),
    ]
    constants = {name: weights(32, 32, seed=i) / 2 for i, name in enumerate(["wq", "wv", "wo"])}
    constants |= {"patches": weights(32, 3, 4, 4), "gain": np.ones(32, np.float32)}
    original = make_model(nodes, IMAGE, constants={**constants, "shape": np.array([0, 32, 16])})
    store(tmp_path, original, save_as_external_data=True, location="data", size_threshold=0)
    assert causes(quantize(tmp_path, photos, "--keep-float", "c*")) == {"c": "asked"}
    (tmp_path / "data").unlink()
    assert rounded(checked(tmp_path / "int8.onnx", original)) == {"normed", "mixed"}


def test_a_layer_that_loses_its_input_to_an_outlier_stays_in_float(tmp_path, photos):
    """One channel is a thousand times the others, and the next layer ignores it."""
    constants = {f"w{i}": weights(16, 16 if i else 3, 3, 3, seed=i) for i in range(6)}
    constants["w2"][0] *= 1000
    constants["w3"][:, 0] = 0
    names = ["x", "c0", "c1", "c2", "c3", "c4", "c5"]
    nodes = [node("Conv", [names[i], f"w{i}"], names[i + 1], **PADS) for i in range(6)]
    original = make_model(nodes, IMAGE, constants=constants)
    store(tmp_path, original)
    assert causes(quantize(tmp_path, photos)) == {"c3": "sensitive"}
    checked(tmp_path / "int8.onnx", original)


def test_a_detector_keeps_its_head_in_float_and_its_boxes(tmp_path, photos):
    nodes = [
        node("Conv", "x w0", "c0", **PADS),
        node("Sigmoid", "c0", "gate"),
        node("Mul", "c0 gate", "silu"),
        node("Conv", "silu w1", "features", strides=[4, 4], **PADS),
        node("Conv", "features wb bb", "sizes"),
        node("Conv", "features wc", "logits"),
        node("Add", "sizes centres", "boxes"),
        node("Sigmoid", "logits", "scores"),
        node("Concat", "boxes scores", "both", axis=1),
        node("Reshape", "both shape", "y"),
    ]
    centres = np.zeros((4, 4, 4), np.float32)
    centres[:2] = np.mgrid[2:16:4, 2:16:4]
    constants = {
        "w0": weights(64, 3, 3, 3),
        "w1": weights(32, 64, 3, 3),
        "wb": weights(4, 32, 1, 1),
        "bb": np.array([0, 0, 3, 3], np.float32),
        "wc": weights(4, 32, 1, 1, seed=1) * 4,
        "centres": centres,
        "shape": np.array([0, 8, 16]),
    }
    original = make_model(nodes, IMAGE, {"y": ["N", 8, 16]}, constants)
    store(tmp_path, described(original, exported("detect", (16, 16))), settings=None)
    report = quantize(tmp_path, photos)
    assert causes(report) == {"sizes": "head", "logits": "head"}
    assert report["files"] == [str(tmp_path / "int8.onnx")]
    assert rounded(checked(tmp_path / "int8.onnx", original)) == {"x", "silu"}
    boxes = report["boxes"]
    assert boxes["matched"] >= 0.9 * boxes["boxes"] > 20
    assert 0.95 < boxes["mean_iou"] < 1


@pytest.mark.parametrize("opset", [7, 11])
def test_an_old_opset_is_raised_in_subgraphs_too(tmp_path, photos, opset):
    def branch(name):
        nodes = [node("ReduceSum", "a", f"{name}_sum", axes=[1], keepdims=1)]
        nodes += [node("Squeeze", f"{name}_sum", name, axes=[1])]
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return helper.make_graph(nodes, name, [], [output])

    old = [
        node("Clip", "c", "clipped", max=0.5),
        node("Pad", "clipped", "padded", pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.25),
        node("Slice", "padded", "sliced", starts=[1], ends=[9], axes=[2]),
        node("Upsample", "sliced", "large", scales=[1.0, 1.0, 2.0, 2.0]),
    ]
    nodes = [
        node("Conv", "x w", "c"),
        *(old if opset == 7 else [node("Relu", "c", "large")]),
        node("Dropout", "large", "kept", ratio=0.3),
        node("Split", "kept", "a b", axis=1, split=[3, 5]),
        node("Conv", "b v", "d"),
        node("Softmax", "d", "soft", axis=2),
        node("Unsqueeze", "soft", "y", axes=[0]),
        node("If", "yes", "z", then_branch=branch("then"), else_branch=branch("else")),
    ]
    constants = {"w": weights(8, 3, 3, 3), "v": weights(8, 5, 1, 1), "yes": np.array(True)}
    outputs = {"y": [1, "N", 8, "H", "W"], "z": ["N", "H", "W"]}
    original = make_model(nodes, IMAGE, outputs, constants, opset)
    if opset == 7:
        original.ir_version = 3
        for tensor in original.graph.initializer:
            port = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            original.graph.input.append(port)
    store(tmp_path, original)
    quantize(tmp_path, photos)
    model = checked(tmp_path / "int8.onnx", original)
    assert [entry.version for entry in model.opset_import] == [13]
    assert [port.name for port in model.graph.input] == ["x"]


def test_versions_share_their_settings(tmp_path, photos):
    store(tmp_path, resnet())
    for version, more in [("1", ["config.ini"]), ("2", [])]:
        (tmp_path / "small" / version).mkdir(parents=True)
        report = quantize(tmp_path, photos, output=f"small/{version}/model.onnx")
        names = [f"{version}/model.onnx", *more]
        assert report["files"] == [str(tmp_path / "small" / name) for name in names]


def test_unreadable_pictures_are_left_out(tmp_path, photos):
    store(tmp_path, resnet())
    bad = {"text.jpg": b"no picture", "cut.png": save(noise(16, 16))[:200], "empty.png": b""}
    for name, contents in bad.items():
        (tmp_path / name).write_bytes(contents)
    report = quantize(tmp_path, photos, *(tmp_path / name for name in [*bad, "missing.png"]))
    assert {Path(item["file"]).name for item in report["unreadable"]} == {*bad, "missing.png"}
    assert (report["calibrated"], report["cases"]) == (9, 3)


def test_each_refusal_names_its_cause_and_writes_nothing(tmp_path, photos):
    def refused(cause, *arguments, **options):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        report = quantize(tmp_path, *arguments, check=False, **options)
        assert cause in json.dumps(report)
        assert not report["ok"]
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    store(tmp_path, resnet(), settings=None)
    refused("an [input] section in net.ini", photos)
    store(tmp_path, resnet())
    refused("-o FILE.onnx", photos, output="int8")
    refused("net.onnx exists", photos, output="net.onnx")
    refused("No such file", photos, output="missing/int8.onnx")
    (tmp_path / "taken.ini").write_text("mine")
    refused("taken.ini exists", photos, output="taken.onnx")
    refused("found no .jpg or .png", tmp_path)
    refused("at least 8 readable pictures, and has 1", photos / "0.png", tmp_path / "net.ini")
    refused("matches no layer", photos, "--keep-float", "head")
    refused("no layer is left", photos, "--keep-float", "*")

    assert quantize(tmp_path, photos, "--max-pictures", 8)["calibrated"] == 6
    (tmp_path / "int8.onnx").rename(tmp_path / "net.onnx")
    refused("quantised already", photos, output="twice.onnx")
    store(tmp_path, make_model([node("Relu", "x", "y")], IMAGE))
    refused("nothing to quantise", photos, output="twice.onnx")


def test_a_killed_run_leaves_nothing(tmp_path, photos, scratch):
    store(tmp_path, resnet())
    command = [prefix() / "bin/opctl", "quantize", tmp_path / "net.onnx", *[photos] * 2000]
    command += ["-o", tmp_path / "int8.onnx", "--max-pictures", "24000", "--threads", "1"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: any(scratch.glob("*/job")))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {path.name for path in tmp_path.iterdir()} == {"net.onnx", "net.ini"}
