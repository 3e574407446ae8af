"""The [input] and [output] sections of a model's settings, labels, and `opctl classify`."""

import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest

from support.client import OpdError
from support.daemon import Daemon, prefix, wait_until
from support.graphs import assert_close, make_model, node, random
from support.images import mirror, save

COLORS = ["red", "green, grassy", "blüe"]
LABELS = "".join(f"{label}\n" for label in COLORS)
SETTINGS = "[input]\nscale = 1/51\n[output]\npostprocess = softmax\nlabels = {}.labels\n"

CLASSIFIER = make_model(
    [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "y")], {"x": ["N", 3, 8, 8]}
)
SCORES = mirror(["N", 3], np.float32)
MAPS = mirror(["N", 3, 4, 5], np.float32)
LONG_NAME = "StatefulPartitionedCall/" + "Sequential/" * 5 + "Dense:0"
HEADS = make_model(
    [node("Relu", "x", "y"), node("Neg", "x", "Y"), node("Abs", "x", [LONG_NAME])],
    {"x": ["N", 3]},
    ["y", "Y", LONG_NAME],
)

SAVED_AS = {
    "crlf": LABELS.replace("\n", "\r\n").encode(),
    "cr": LABELS.replace("\n", "\r").encode(),
    "bom": LABELS.encode("utf-8-sig"),
    "utf16": LABELS.encode("utf-16"),
    "unended": LABELS.rstrip().encode(),
    "blank_end": (LABELS + "\n \n").encode(),
    "padded": LABELS.replace("\n", " \t\n").encode(),
    "quoted": '"red"\n"green, grassy"\nblüe\n'.encode(),
}
BAD_LABELS = {
    "short": (b"a\nb\n", "it has 3 classes, but its labels file has 2 lines"),
    "shifted": (b"\na\nb\nc\n", "has 4 lines, of which 1 is blank"),
    "empty": (b"\n", "empty.labels holds no label"),
    "latin": (LABELS.encode("latin-1"), "latin.labels:3: this is not UTF-8"),
    "json": (b'["a",\n"b",\n"c"]', "looks like JSON"),
    "absent": (None, "absent.ini:2: cannot read"),
}
PICTURE = mirror(["N", 3, 8, 6], np.float32)
BAD_SETTINGS = [
    (PICTURE, "mean = 0.5", ":1: mean belongs under [input]"),
    (PICTURE, "[input]\nlabels = a", ":2: labels belongs under [output]"),
    (PICTURE, "[input]\ncrop = 4", 'unknown key "crop"; the keys of [input] are: layout, color'),
    (PICTURE, "[input]\nfit = crop\n[input]\nfit = crop", ":4: fit is already set on line 2"),
    (
        PICTURE,
        "[input]\nfit = pad",
        'fit must be one of stretch, crop, crop_round, letterbox, not "pad"',
    ),
    (PICTURE, "[input]\nmean = 0,485 0,456 0,406", "mean must be one number or three"),
    (PICTURE, "[input]\nmean = 0,5", "mean must be one number or three"),
    (PICTURE, "[input]\nmean = nan", "mean must be one number or three"),
    (PICTURE, "[input]\nstd = 1, 0, 1", "std must be positive"),
    (PICTURE, "[input]\nscale = 1/0", "scale must be a positive number"),
    (PICTURE, "[input]\npad = 256", "pad must be from 0 to 255"),
    (PICTURE, "[input]\nsize = 8, 6", "size must be one side or WIDTHxHEIGHT"),
    (PICTURE, "[input]\nsize = 8x6", "gives a width of 8, but the model fixes it at 6"),
    (PICTURE, "[input]\nresize = 9", ':1: input "x": resize needs fit'),
    (PICTURE, "[input]\nmean = 123.7, 116.3, 103.5", "if so set scale = 1"),
    (PICTURE, "[input]\ncolor = gray", "it has 3 channels, but its color gives 1"),
    (PICTURE, "[input]\nlayout = hwc", "layout is hwc, but the input has 4 axes"),
    (PICTURE, "[input X]", 'the model has no input "X"; its inputs are: "x"'),
    (PICTURE, "[input]\n[input x]", ':2: an earlier section is also for input "x"'),
    (PICTURE, "[output]\npostprocess = argmax\naxis = 4", "axis is 4, but the output has 4 axes"),
    (SCORES, "[input]", "does not show where a picture's 1 or 3 channels go"),
    (HEADS, "[output]", "say which output is meant, as in [output NAME]"),
    (mirror([1, 3, 8, 3]), "[input]", "set layout to nchw, nhwc"),
    (mirror([1, 3, 8, 8], np.int8), "[input]", "a pixel of 255 into 255, which is out of range"),
    (mirror([1, 1, 8, 8]), "[input]\npad = 1, 2, 3", "it is gray"),
    (mirror([1, 3, "H", "W"]), "[input]\nfit = crop", "fit needs size or resize"),
]


def labelled(name, model, labels, settings="[output]\nlabels = {}.labels"):
    files = {name: model, f"{name}.ini": settings.format(name).encode()}
    return files if labels is None else files | {f"{name}.labels": labels}


@pytest.fixture(scope="module")
def daemon():
    models = labelled("colors", CLASSIFIER, LABELS.encode(), SETTINGS)
    models |= labelled("hostile", CLASSIFIER, b"\x1b[2Jred\n\nblue", SETTINGS)
    models |= labelled("free", mirror(["N", "C"], np.float32), LABELS.encode())
    models |= labelled("pooled", mirror(["N", 3, 1, 1], np.float32), LABELS.encode())
    argmax = "[output]\npostprocess = argmax\nlabels = {}.labels\n"
    models |= labelled("mask", MAPS, LABELS.encode(), argmax + "[input]")
    models |= labelled(
        "nhwc", mirror([1, 4, 5, 3], np.float32), LABELS.encode(), argmax + "[input]"
    )
    models |= labelled("across", MAPS, None, "[output]\npostprocess = softmax\naxis = -1")
    heads = "[output Y]\npostprocess = softmax\nlabels = {}.labels\n"
    heads += f"[Output {LONG_NAME}]\npostprocess = sigmoid"
    models |= labelled("heads", HEADS, LABELS.encode(), heads)
    typed = "[ INPUT ]\r\nSize: 6 \u00d7 8\r\nmean = [0.5, .25,1e-1]\r\n"
    typed += "std = (2 2 2) ; x\r\nscale = 1 / 2"
    models |= labelled("typed", PICTURE, None, "\ufeff" + typed)
    for name, content in SAVED_AS.items():
        models |= labelled(name, SCORES, content)
    for name, (content, _) in BAD_LABELS.items():
        models |= labelled(name, SCORES, content)
    for index, (model, text, _) in enumerate(BAD_SETTINGS):
        models |= labelled(f"bad{index}", model, None, text)
    with Daemon(models) as daemon:
        yield daemon


def failure(daemon, name):
    models = daemon.client.call("list_models")["models"]
    return next(model["error"] for model in models if model["name"] == name)


def best_labels(client, model, **options):
    scores = np.array([[3, 2, 1]], np.float32)
    reply = client.call("infer", model=model, inputs={"x": scores}, top_k=3, **options)
    return [entry["label"] for entry in reply["classes"][0]]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize("name", SAVED_AS)
def test_labels_are_read_however_they_were_saved(daemon, name):
    assert best_labels(daemon.client, name) == COLORS


@pytest.mark.parametrize("name", BAD_LABELS)
def test_bad_labels_fail_the_model(daemon, name):
    assert BAD_LABELS[name][1] in failure(daemon, name)


@pytest.mark.parametrize("index", range(len(BAD_SETTINGS)), ids=[case[2] for case in BAD_SETTINGS])
def test_bad_settings_fail_the_model(daemon, index):
    assert f"bad{index}.ini:" in failure(daemon, f"bad{index}")
    assert BAD_SETTINGS[index][2] in failure(daemon, f"bad{index}")


def test_settings_are_read_as_people_type_them(daemon):
    found = daemon.client.call("describe", model="typed")["inputs"][0]["preprocess"]
    assert (found["size"], found["scale"]) == ([6, 8], 0.5)
    assert (found["mean"], found["std"]) == ([0.5, 0.25, 0.1], [2, 2, 2])


def test_labels_are_counted_once_the_classes_are_known(daemon):
    assert best_labels(daemon.client, "free") == COLORS
    with pytest.raises(OpdError, match="it has 4 classes, but its labels file has 3 lines"):
        daemon.client.infer("free", {"x": random(1, 4)}, top_k=1)


def test_top_k_takes_trailing_axes_of_size_one(daemon):
    x = np.eye(3, dtype=np.float32)[::-1].reshape(3, 3, 1, 1)
    classes = daemon.client.infer("pooled", {"x": x}, top_k=1).reply["classes"]
    assert [sample[0]["label"] for sample in classes] == COLORS[::-1]


@pytest.mark.parametrize("k", [1, 5, 32, 33, 100])
def test_top_k_is_a_stable_sort_with_nan_last(serve_scores, k):
    x = np.random.default_rng(k).integers(0, 20, (4, 100)).astype(np.float32)
    x[x == 19] = np.nan
    classes = serve_scores.client.infer("scores", {"x": x}, top_k=k).reply["classes"]
    expected = np.argsort(-x, 1, kind="stable")[:, :k]
    assert [[entry["index"] for entry in sample] for sample in classes] == expected.tolist()


@pytest.fixture(scope="module")
def serve_scores():
    with Daemon({"scores": mirror(["N", 100], np.float32)}) as daemon:
        yield daemon


def test_each_output_has_its_own_postprocessing(daemon):
    x = random(4, 3)
    outputs = daemon.client.infer("heads", {"x": x}).outputs
    assert_close(outputs["y"], np.maximum(x, 0))
    assert_close(outputs["Y"], softmax(-x, 1))
    assert_close(outputs[LONG_NAME], 1 / (1 + np.exp(-np.abs(x))))
    assert best_labels(daemon.client, "heads", outputs=["Y"]) == COLORS[::-1]
    assert best_labels(daemon.client, "heads", outputs=["y"]) == [None] * 3

    described = daemon.client.call("describe", model="heads")
    found = [(port["postprocess"], port["label_count"]) for port in described["outputs"]]
    assert found == [(None, 0), ("softmax", 3), ("sigmoid", 0)]
    assert "labels" not in described
    assert daemon.client.call("describe", model="heads", labels=True)["labels"] == {"Y": COLORS}


def test_argmax_removes_the_class_axis(daemon):
    x = random(2, 3, 4, 5)
    last = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    assert_close(daemon.client.infer("mask", {"x": x}).output, x.argmax(1))
    assert_close(daemon.client.infer("nhwc", {"x": last}).output, x.argmax(1))
    assert_close(daemon.client.infer("across", {"x": x}).output, softmax(x, 3))
    (output,) = daemon.client.call("describe", model="mask")["outputs"]
    assert (output["dtype"], output["shape"]) == ("int64", ["N", 4, 5])


def test_a_new_worker_gets_the_labels_that_were_loaded(serve):
    daemon = serve(labelled("net", SCORES, LABELS.encode()), ["--watch=false"])
    (daemon.models / "net.labels").write_text("one line")
    os.kill(daemon.client.call("stats")["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: daemon.client.call("stats")["workers"][0]["restarts"])
    assert best_labels(daemon.client, "net") == COLORS


def swatch(path, color, format="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.zeros((20, 30, 3), np.uint8)
    array[..., color] = 255
    path.write_bytes(save(array, format))
    return path


def test_classify_prints_labels_and_scores(daemon, tmp_path):
    path = swatch(tmp_path / "a.png", 1)
    done = daemon.opctl("classify", "colors", path, "-k", 2)
    assert done.stdout == f"{path}\n   0.9867  green, grassy\n   0.0066  red\n"
    assert done.stderr == ""


def test_classify_escapes_names_and_labels(daemon, tmp_path):
    swatch(tmp_path / "a\x1b[1m\n.png", 0)
    (tmp_path / "b\x07.png").write_bytes(b"")
    done = daemon.opctl("classify", "hostile", tmp_path, check=False)
    assert "a\\x1b[1m\\x0a.png\n   0.9867  \\x1b[2Jred\n   0.0066  class 1\n" in done.stdout
    assert "b\\x07.png: invalid_argument" in done.stderr


def test_classify_walks_folders_in_order_and_goes_past_bad_files(daemon, tmp_path):
    good = [swatch(tmp_path / f"f/{i}.png", i % 3) for i in range(100)]
    good.append(swatch(tmp_path / "f/inner/X.JPG", 100 % 3, "JPEG"))
    swatch(tmp_path / "f/.hidden/a.png", 0)
    (tmp_path / "f/notes.txt").write_text("no image")
    (tmp_path / "f/inner/loop").symlink_to(tmp_path / "f")
    (tmp_path / "f/50-cut.png").write_bytes(good[0].read_bytes()[:60])
    arguments = ["classify", "colors", tmp_path / "absent.png", tmp_path / "f", "-k", 1]

    done = daemon.opctl(*arguments, check=False)
    assert done.returncode == 1
    assert done.stdout.splitlines()[::2] == list(map(str, good))
    assert "absent.png: not_found: cannot read it" in done.stderr
    assert '50-cut.png: invalid_argument: input "x": the PNG file is cut off' in done.stderr
    assert "classified 101 of 103 files" in done.stderr
    assert "passed over 1 file" in done.stderr

    report = json.loads(daemon.opctl("--json", *arguments, check=False).stdout)
    assert (report["ok"], report["passed_over"], len(report["files"])) == (False, 1, 103)
    best = [file["classes"][0]["label"] for file in report["files"] if "error" not in file]
    assert best == [COLORS[i % 3] for i in range(101)]


def test_classify_waits_for_the_model_and_for_room_in_its_queue(serve, tmp_path):
    for i in range(40):
        swatch(tmp_path / f"{i}.png", 2)
    models = labelled("colors", CLASSIFIER, LABELS.encode(), SETTINGS)
    report = serve(models, ["--max-queue", 1], wait=False).opctl_json(
        "classify", "colors", tmp_path
    )
    assert [file["classes"][0]["index"] for file in report["files"]] == [2] * 40


def test_classify_shows_progress_on_a_terminal_and_reads_standard_input(daemon, tmp_path):
    path = swatch(tmp_path / "a.png", 0)
    command = [prefix() / "bin/opctl", "--url", daemon.url, "classify", "colors", "-", path]
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        done = subprocess.run(
            command, input=path.read_bytes(), stdout=subprocess.PIPE, stderr=stderr, check=True
        )
        assert terminal.read(4096).startswith(b"0 of 2 files")
    assert done.stdout.startswith(b"-\n   0.9867  red\n")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("crlf", "takes tensors and no images; an [input] section in crlf.ini"),
        ("mask", "classify needs an output of scores"),
        ("short", "failed to load"),
    ],
)
def test_classify_says_why_a_model_does_not_suit(daemon, tmp_path, model, message):
    done = daemon.opctl("classify", model, swatch(tmp_path / "a.png", 0), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
