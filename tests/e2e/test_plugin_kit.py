"""The example plugin, and what `opctl check-plugin` makes of it and of its broken variants."""

import json
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.building import EXAMPLE, build_example
from support.client import channels_last
from support.daemon import opctl, prefix, wait_until
from support.graphs import assert_close, make_model, node, random

RUN_ENDS = "plane, epsilon);\n    }\n"
CONTIGUOUS = ".layout = OPD_LAYOUT_CONTIGUOUS"
AS_RELU = {
    '.domain = DOMAIN,\n        .op = "PixelNorm"': '.op = "Relu"',
    "OPD_BIT(OPD_FLOAT32), ": "OPD_BIT(OPD_FLOAT32), .ranks = OPD_BIT(4), ",
}


def pixel_norm(x, epsilon=1e-8):
    return x / np.sqrt(np.mean(x * x, 1, keepdims=True) + np.float32(epsilon))


def after_run(code):
    return {
        RUN_ENDS: f"{RUN_ENDS}{code};\n",
        "#include <string.h>": "#include <stdlib.h>\n#include <string.h>",
    }


def second_signature(layout):
    """The contiguous kernel claims another layout too."""
    other = f"&(const opd_operand){{.dtypes = OPD_BIT(OPD_FLOAT32), .layout = {layout}}}"
    both = f"(const opd_signature[]){{{{{other}, 1, {other}, 1}}, {{&planar, 1, &planar, 1}}}}"
    return {
        "&(const opd_signature){&planar, 1, &planar, 1}": both,
        "signature_count = 1": "signature_count = 2",
    }


def also(dtype):
    return {"OPD_BIT(OPD_FLOAT32), ": f"OPD_BIT(OPD_FLOAT32) | OPD_BIT({dtype}), "}


def write_case(folder, x, y, **description):
    folder.mkdir(parents=True)
    np.save(folder / "input_0.npy", x)
    np.save(folder / "output_0.npy", y)
    if description:
        (folder / "case.json").write_text(json.dumps(description))


def check(plugin, *arguments):
    done = opctl("check-plugin", plugin, "--json", *arguments, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    return report


def findings(report):
    return [entry.get("fault") or entry["verdict"] for entry in report["signatures"]]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build_example(tmp_path_factory.mktemp("kit") / "a copy")


def test_the_example_is_short():
    assert len((EXAMPLE / "example.c").read_text().splitlines()) < 150


def test_a_reload_adds_the_example_and_drops_no_request(example, serve, tmp_path):
    images = ["N", 3, "H", "W"]
    nodes = [node("PixelNorm", "x", "y", domain="org.example", epsilon=0.5)]
    models = {
        "normed": make_model(nodes, {"x": images}, {"y": images}),
        "plain": make_model([node("Neg", "x", "y")], {"x": images}),
    }
    daemon = serve(models, ["--plugins", tmp_path, "--threads", 1])
    client, x, done = daemon.client, random(2, 3, 4, 5), threading.Event()

    def keep_asking(connection):
        while not done.wait(0.001):
            assert np.array_equal(connection.infer("plain", {"x": x}).output, -x)

    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(keep_asking, daemon.connect())
        try:
            shutil.copy(example, tmp_path)
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(
                lambda: {m["state"] for m in client.call("list_models")["models"]} == {"ready"}
            )
        finally:
            done.set()
        traffic.result()

    assert "PixelNorm" in daemon.opctl("list-ops").stdout
    assert_close(client.run_op("PixelNorm", [x], domain="org.example").output, pixel_norm(x))
    result = client.infer("normed", {"x": channels_last(x)})
    assert_close(result.output, pixel_norm(x, 0.5))
    assert (result.format, result.info["conversions"]) == ("channels_last", 2)
    assert client.call("describe", model="normed")["batchable"]


def test_with_nothing_to_compare_it_is_unchecked(example):
    text = opctl("check-plugin", example).stdout
    assert "nothing to compare" in text and "0 passed, 1 unchecked, 0 failed" in text


def test_it_says_what_it_has_not_compared(tmp_path):
    x = random(2, 5, 3, 4)
    write_case(tmp_path / "cases/plain", x, pixel_norm(x))
    plugin = build_example(tmp_path / "wider", also("OPD_INT32"))
    (entry,) = check(plugin, "--cases", tmp_path / "cases")["signatures"]
    assert entry["message"] == "its results were not compared for int32"

    plugin = build_example(tmp_path / "fussy", {"x->rank != 4": "x->rank != 7"})
    (entry,) = check(plugin)["signatures"]
    assert entry["verdict"] == "unchecked" and "expected N,C,H,W" in entry["message"]


def test_cases(example, tmp_path):
    x = random(2, 5, 3, 4)
    write_case(tmp_path / "plain", np.asfortranarray(x), pixel_norm(x))
    write_case(tmp_path / "eased", x, pixel_norm(x, 1), op="PixelNorm", attrs={"epsilon": 1})
    write_case(tmp_path / "rough", x, pixel_norm(x) * np.float32(1.001), tolerance=100)
    report = check(example, "--cases", tmp_path)
    assert findings(report) == ["passed"] and report["signatures"][0]["against"] == ["cases"]
    assert all(case["runs"] > 0 for case in report["cases"]) and len(report["cases"]) == 3

    write_case(tmp_path / "wrong", x, pixel_norm(x, 1))
    report = check(example, "--cases", tmp_path)
    assert (
        findings(report) == ["wrong_result"] and "case wrong" in report["signatures"][0]["sample"]
    )


@pytest.mark.parametrize(
    ("x", "y", "description", "words"),
    [
        (random(2, 3), random(2, 3), {}, "case bad: .*got 2 axes"),
        (random(1, 2, 3, 4), random(1, 2), {}, r"makes output 0 float32\[1,2,3,4\]; expected"),
        (np.ones((1, 2, 3, 4)), np.ones((1, 2, 3, 4)), {}, "no kernel of the plugin takes it"),
        (random(1), random(1), {"op": "Relu"}, "case bad: the plugin has no kernel for Relu"),
        (random(1), random(1), {"attrs": {"eps": 1}}, "case bad: .*eps"),
        (random(1), random(1), {"atrs": {}}, "case.json: .*atrs"),
        (random(1), random(1), {"attrs": {"a": [[[1]]]}}, "only numbers or strings"),
    ],
)
def test_a_case_that_cannot_run_fails(example, tmp_path, x, y, description, words):
    write_case(tmp_path / "bad", x, y, **description)
    done = opctl("check-plugin", example, "--cases", tmp_path, check=False)
    assert done.returncode == 1 and re.search(words, done.stdout + done.stderr)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("changes", "found", "words"),
    [
        (after_run("y[opd_shape_count(4, shape)] = 0"), "overrun", "padding was written"),
        (
            after_run("(void)*(volatile float *)&x[opd_shape_count(4, shape) + 100]"),
            "overrun",
            "reached outside",
        ),
        (after_run("*(float *)x = 9"), "overrun", "input was changed"),
        (after_run("abort()"), "crash", "run was ended by signal 6"),
        (after_run('puts("leaving"); exit(0)'), "crash", "run exited with status 0"),
        ({"pixel = 0;": "pixel = 1;"}, "wrong_result", "left unwritten"),
        ({"x->rank != 4": "((opd_value *)8)->rank"}, "crash", "infer was ended by signal 11"),
        (also("OPD_FLOAT64"), "wrong_result", "left unwritten"),
        (also("OPD_INT64"), "wrong_result", "left unwritten"),
        (
            {"estimate->flops =": "error->status = OPD_OK;\nestimate->flops ="},
            "crash",
            "with a NULL error",
        ),
        ({CONTIGUOUS: ".density = OPD_STRIDED"}, "false_format", "right on dense contiguous"),
        (second_signature("OPD_LAYOUT_CHANNELS_LAST"), "false_format", "signature 1"),
        ({" && inputs[0].axis != 1": ""}, "false_batch", "along axis 1"),
        ({"y + first, x + first": "y + first, x + pixel % plane"}, "false_batch", "along axis 0"),
        ({"(void)samples;": "*(volatile int *)8 = 0;"}, "crash", "batch was ended by signal 11"),
        ({'.op = "PixelNorm"': '.op = "Pixelnorm"'}, "error", "no plugin declares"),
        (
            {"from[c * step] * scale": "fabsf(from[c * step])", **AS_RELU},
            "wrong_result",
            "expected",
        ),
    ],
)
def test_finds_the_fault(changes, found, words, tmp_path):
    report = check(build_example(tmp_path / "broken", changes))
    assert not report["ok"] and report["counts"]["failed"] == 1
    assert findings(report)[0] == found and "failed" not in [
        e["verdict"] for e in report["signatures"][1:]
    ]
    assert words in report["signatures"][0]["message"]


def test_a_kernel_of_a_standard_operator_is_compared_with_reference(tmp_path):
    changes = {"from[c * step] * scale": "from[c * step] < 0 ? 0 : from[c * step]", **AS_RELU}
    (entry,) = check(build_example(tmp_path / "relu", changes))["signatures"]
    assert (entry["verdict"], entry["against"]) == ("passed", ["reference"])


def test_formats_are_compared_with_each_other(tmp_path):
    changes = second_signature("OPD_LAYOUT_CHANNELS_LAST")
    changes["normalize(y + first, x + first, shape[1], plane,"] = (
        "int64_t step = call->inputs[0]->strides[1];\n"
        "first = step == 1 ? pixel * shape[1] : first;\n"
        "normalize(y + first, x + first, shape[1], step,"
    )
    signatures = check(build_example(tmp_path / "both", changes))["signatures"]
    assert [(e["verdict"], e["against"]) for e in signatures] == [("passed", ["other formats"])] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"= OPD_ABI_VERSION": "= 99"}, "99"),
        ({".run = run_planar,": ""}, "run"),
        ({"return &plugin;": "return *(opd_plugin **)8;"}, "opd-check"),
    ],
)
def test_a_plugin_that_does_not_load(changes, words, tmp_path):
    plugin = build_example(tmp_path / "broken", changes)
    done = subprocess.run(
        [prefix() / "bin/opctl", "check-plugin", plugin], capture_output=True, text=True
    )
    assert done.returncode == 1 and words in done.stderr.splitlines()[-1].split("example.so")[1]


def test_an_installed_copy_is_no_obstacle(example, tmp_path):
    shutil.copy(example, tmp_path)
    assert check(example, "--plugins", tmp_path)["ok"]
    assert check(tmp_path / "absent.so")["error"]["code"] == "not_found"
    assert "no case" in check(example, "--cases", tmp_path)["error"]["message"]
