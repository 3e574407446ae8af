"""Which versions and labels a models folder serves: config.pbtxt, `unload`, and stray files."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from support.client import OpdError
from support.daemon import Daemon, prefix, wait_until
from support.folder import X, adder, answer, listed, put, states
from support.graphs import make_model, node
from support.web import Web

HASTY = ["--settle-ms", 100]
OUTPUT = 'output [{ name: "y" label_filename: "%s" }]'
SERVED = {
    "empty": ("", [3, 2, 1]),
    "all": ("version_policy: { all: {} }", [3, 2, 1]),
    "latest": ("version_policy { latest { num_versions: 2 } }", [3, 2]),
    "default": ("version_policy {}", [3]),
    "specific": ("version_policy { specific { versions: [1, 2] } }", [2, 1]),
    "spelling": (
        "\ufeff# a } comment\r\nbackend: 'onnx' \"run\\164\\x69\\u006de\";\r\n"
        "version_policy < specific < versions: 0x1, versions : 3 > >",
        [3, 1],
    ),
    "tuned": (
        """name: "other" platform: "onnxruntime_onnx" max_batch_size: 8
        input [{ name: "x" data_type: TYPE_FP32 dims: [4] reshape { shape: 4 } optional: false }]
        dynamic_batching { preferred_batch_size: [] max_queue_delay_microseconds: 0x64 }
        instance_group [{ count: 2, kind: KIND_GPU }, {}] optimization { graph { level: - 1 } }
        parameters { key: "a" value: { string_value: "{'b': \\"c\\"}" } }
        model_transaction_policy { decoupled: False }""",
        [3, 2, 1],
    ),
}
REFUSED = {
    "reshape": ('\noutput { name: "y" dims: 4\nreshape { shape: [2, 3] } }', ":3: reshape must be"),
    "dims": ('max_batch_size: 2 input { name: "x" dims: 5 }', "[-1,5] here, but [-1,4] in the"),
    "type": ('input { name: "x" data_type: TYPE_FP16 }', "TYPE_FP16 here, but float32"),
    "levels": ("dynamic_batching { priority_levels: 2 }", "given with a default_priority_level"),
    "kind": ("instance_group { kind: GPU }", "kind must be one of KIND_AUTO"),
    "warmup": (
        'max_batch_size: 2 model_warmup { inputs { key: "x" value { dims: 5 } } }',
        "shape [1,5] does not fit",
    ),
    "ragged": ("input { allow_ragged_batch: true }", "allow_ragged_batch is not supported"),
    "sequence": ("sequence_batching {}", "sequence_batching is not supported"),
    "python": ('backend: "python"', 'backend is "python"'),
    "typo": ("version_polcy { all {} }", ':1: unknown field "version_polcy"'),
    "twice": ("version_policy { all {} } version_policy {}", "version_policy is set twice"),
    "both": ("version_policy { all {} latest { num_versions: 1 } }", "only one of"),
    "number": ("version_policy { specific { versions: one } }", "must be a whole number"),
    "unquoted": ("default_model_filename: best.onnx", "must be a string in quotes"),
    "climbing": ('default_model_filename: "../../all/1/model.onnx"', 'without ".."'),
    "cut": ("version_policy {\nspecific {", ":2: expected a field or a closing brace, but the"),
    "quote": ('name: "a\n"', ":1: the string has no closing quote"),
    "escape": ('name: "a\\0"', "bad escape"),
    "deep": ("parameters {" * 40, "nest over 32 deep"),
    "missing": ("version_policy { specific { versions: 7 } }", "7/model.onnx: No such file"),
    "unknown_output": ('output { name: "z" label_filename: "names" }', 'has no output "z"'),
    "no_labels": (OUTPUT % "absent", "absent: No such file"),
}


def versions(name, config):
    files = {f"{name}/{number}/model.onnx": adder(number) for number in (1, 2, 3)}
    return files | {f"{name}/config.pbtxt": config.encode(), f"{name}/names": b"a\nb\nc\nd\n"}


def labels(daemon, name, size=4):
    x = -np.arange(size, dtype=np.float32)[None]
    reply = daemon.client.call("infer", model=name, inputs={"x": x}, top_k=size)
    return [entry["label"] for entry in reply["classes"][0]]


@pytest.fixture(scope="module")
def triton():
    files = {}
    for name, (config, _) in (SERVED | REFUSED).items():
        files |= versions(name, config)
    files |= versions("renamed", 'default_model_filename: "best.onnx"')
    files |= {"renamed/2/best.onnx": adder(5)}
    files |= versions("labelled", OUTPUT % "names")
    files |= versions("few", OUTPUT % "few.txt") | {"few/few.txt": b"a\nb\n"}
    files |= versions("merged", OUTPUT % "names")
    files |= {"merged.ini": b"[output]\npostprocess = softmax\n"}
    files |= versions("outranked", OUTPUT % "names") | {"outranked/own": b"w\nx\ny\nz\n"}
    files |= {"outranked/config.ini": b"[output]\nlabels = own\n"}
    with Daemon(files, HASTY) as daemon:
        yield daemon


@pytest.mark.parametrize("name", SERVED)
def test_the_version_policy_decides_what_serves(triton, name):
    served = SERVED[name][1]
    assert states(triton, name) == dict.fromkeys(served, "ready")
    assert answer(triton, name) == served[0]
    for version in {1, 2, 3} - set(served):
        assert answer(triton, name, version=version) == "not_found"
        with pytest.raises(OpdError, match="version_policy"):
            triton.client.call("load", model=name, version=version)


@pytest.mark.parametrize("name", REFUSED)
def test_a_configuration_that_cannot_be_kept_fails_its_model(triton, name):
    assert answer(triton, name) == "unavailable"
    assert all(REFUSED[name][1] in entry["error"] for entry in listed(triton, name).values())


def test_the_configuration_names_the_file_and_the_labels(triton):
    assert (answer(triton, "renamed"), states(triton, "renamed")) == (5, {2: "ready"})
    assert labels(triton, "labelled") == labels(triton, "merged") == list("abcd")
    assert answer(triton, "merged") == 0.25
    assert labels(triton, "few") == ["a", "b", None, None]
    assert labels(triton, "outranked") == list("wxyz")


def test_a_changed_policy_is_followed_and_a_broken_one_changes_nothing(serve):
    daemon = serve(versions("m", "version_policy { specific { versions: 2 } }"), HASTY)
    put(daemon.models / "m/config.pbtxt", b"version_policy { specific { versions: 1 }")
    wait_until(lambda: listed(daemon, "m")[2]["error"])
    assert answer(daemon, "m") == 2
    put(daemon.models / "m/config.pbtxt", b"version_policy { specific { versions: 1 } }")
    assert wait_until(lambda: {answer(daemon, "m")} - {2}) == {1}
    assert states(daemon, "m") == {1: "ready"}


def test_a_model_of_another_back_end_fails_alone(serve):
    files = {"trt/1/model.plan": b"", "trt/config.pbtxt": b'platform: "tensorrt_plan"'}
    daemon = serve(files | {"m": adder(1)})
    assert "tensorrt_plan" in listed(daemon, "trt")[1]["error"]
    assert daemon.client.call("health")["ready"]
    command = [prefix() / "bin/opd", "--models", daemon.models, "--check-config"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert (checked.returncode, "tensorrt_plan" in checked.stderr) == (0, True)


def test_an_unload_outlasts_restarts_until_a_load_or_new_files(tmp_path):
    models = tmp_path / "models"
    for name in ("back", "fixed", "whole", "again", os.fsdecode(b"caf\xe9")):
        for number in (1, 2):
            put(models / f"{name}/{number}/model.onnx", adder(number))
    flags = ["--models", models, "--state-dir", tmp_path / "state", *HASTY]
    with Daemon({}, flags) as daemon:
        for name in ("back", "fixed", "again"):
            daemon.client.call("unload", model=name, version=2)
        daemon.client.call("unload", model="whole")
        daemon.client.call("load", model="again")

    # Settings, owners and inodes are no part of a version.
    shutil.copytree(models, tmp_path / "copy")
    shutil.rmtree(models)
    (tmp_path / "copy").rename(models)
    put(models / "back/config.ini", b"max_batch = 2")
    with Daemon({"back/2/model.onnx": adder(2)}, flags[2:]) as other:
        assert answer(other, "back") == 2
    with Daemon({}, flags) as daemon:
        found = [answer(daemon, name) for name in ("back", "fixed", "whole", "again")]
        assert found == [1, 1, "not_found", 2]
        assert 'model "back" version 2 was unloaded' in daemon.log
        put(models / "fixed/2/model.onnx", adder(7))
        assert wait_until(lambda: {answer(daemon, "fixed")} - {1}) == {7}
        daemon.client.call("load", model="whole", version=1)
    with Daemon({}, flags) as daemon:
        assert [answer(daemon, name) for name in ("back", "fixed", "whole")] == [1, 7, 1]

    next((tmp_path / "state/unloaded").rglob("versions")).write_bytes(b"\x81")
    command = [prefix() / "bin/opd", "--listen", f"ipc://{tmp_path}/s", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "is damaged" in done.stderr) == (1, True)


def test_labels_are_confined_as_external_data_is(serve, tmp_path):
    for path in ("private/names", "cache/names"):
        put(tmp_path / path, b"a\nb\nc\nd\n")
    put(tmp_path / "cache/m.onnx", adder(0))
    private = tmp_path / "private/names"
    outside = {
        "absolute": private,
        "climbing": "../" * 20 + str(private),
        "link": "link.labels",
        "through": "folder/names",
        "absent": tmp_path / "private/absent",
    }
    inside = {"beside": "beside.labels", "up": "../common/names"}
    files = {f"{name}.onnx": adder(0) for name in outside}
    files |= {f"{n}.ini": f"[output]\nlabels = {v}".encode() for n, v in outside.items()}
    files |= {"link.labels": private, "./folder": private.parent}
    files |= versions("triton", OUTPUT % private)
    files |= {"beside.onnx": tmp_path / "cache/m.onnx", "beside.labels": tmp_path / "cache/names"}
    files |= {"beside.ini": b"[output]\nlabels = beside.labels", "common/names": b"a\nb\nc\nd\n"}
    files |= {"up/1/model.onnx": adder(0), "up/config.ini": b"[output]\nlabels = ../common/names"}
    daemon = serve(files)
    for name in (*outside, "triton"):
        assert "not in the models folder" in listed(daemon, name)[1]["error"]
    for name in inside:
        assert labels(daemon, name) == list("abcd")


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        (b"a\nb\n \n", 3, ["a", "b", " "]),
        (b"a\r\nb\r\n \r\n\r\n", 3, ["a", "b", " "]),
        (b"a\nb\n \n \n", 2, ["a", "b"]),
        (b"\xef\xbb\xbf \na\n\nb", 4, [" ", "a", None, "b"]),
        (b"\xef\xbb\xbf\na", 2, [None, "a"]),
    ],
)
def test_a_last_label_that_is_a_space_counts_where_the_classes_need_it(
    serve, text, classes, expected
):
    shapes = {"fixed": ["N", classes], "free": ["N", "C"], "steps": ["N", 9, classes]}
    files = {}
    for name, shape in shapes.items():
        files[f"{name}.onnx"] = make_model([node("Relu", "x", "y")], {"x": shape}, {"y": shape})
        files[f"{name}.ini"] = b"[output]\nlabels = m.labels"
    daemon = serve(files | {"m.labels": text})
    for name in ("fixed", "steps"):
        assert daemon.client.call("describe", model=name, labels=True)["labels"] == {"y": expected}
    assert labels(daemon, "fixed", classes) == labels(daemon, "free", classes) == expected


def test_settings_and_labels_that_nothing_uses_are_pointed_out(serve):
    strays = ["Net.ini", "net.onnx.ini", "./net.INI", "./net.ini.txt", "Net.labels", "./labels.txt"]
    strays += ["set/set.ini", "set/1/config.ini", "set/1/config.pbtxt", "./Other.ONNX"]
    files = {"net.onnx": adder(1), "net.ini": b"[output]\nlabels = ./net.labels"}
    files |= {"net.labels": b"a\nb\nc\nd", "./net.ini.old": b"", "./README.md": b""}
    files |= {"set/1/model.onnx": adder(1), "set/config.ini": b"", "set/config.pbtxt": b""}
    daemon = serve(files | dict.fromkeys(strays, b""))
    lines = [line for line in daemon.log.splitlines() if "ignoring " in line]
    assert len(lines) == len(strays)
    for stray in strays:
        assert any(f"{daemon.models / stray}: " in line for line in lines)
    assert daemon.client.infer("net", {"x": X}).output[0, 0] == 1


def test_failed_loads_are_counted(serve):
    daemon = serve({"m": adder(1)}, ["--http", "127.0.0.1:0", "--watch=false"])
    series = 'opd_model_load_failures_total{model="m",version="1"}'
    assert Web(daemon).metrics()[series] == 0
    put(daemon.models / "m.onnx", b"broken")
    for _ in range(2):
        with pytest.raises(OpdError, match="failed to load"):
            daemon.client.call("load", model="m")
    assert Web(daemon).metrics()[series] == 2
    assert answer(daemon, "m") == 1
