"""A model's settings file."""

import pytest

from support.client import OpdError, channels_last, outline
from support.daemon import Daemon
from support.graphs import assert_close, make_model, node, random, run_onnxruntime

X = random(1, 64, 28, 28)
MODEL = make_model(
    [node("Conv", "x w", "y", pads=[1] * 4)], {"x": X}, constants={"w": random(64, 64, 3, 3)}
)

OFF = {
    "plain": b"winograd = false\n",
    "section": b"[model]\nwinograd=false",
    "windows": b"\xef\xbb\xbf; note\r\n\r\n[model]\r\nwinograd = false\r\n",
    "carriage_returns": b"# note\rwinograd = false\r",
    "utf16": "# caf\xe9\r\nwinograd = false\r\n".encode("utf-16"),
    "utf16_big_endian": "\ufeffwinograd = false".encode("utf-16-be"),
    "latin1_comment": b"# caf\xe9\nwinograd = false",
    "capitals": b"[Model]\nWINOGRAD = False",
    "spaces": "  [ model ] \n\t winograd\t=\xa0false \n".encode(),
    "double_quotes": b'winograd = "false" # note',
    "single_quotes": b"'winograd' = ' no '",
    "curly_quotes": "winograd = \u201coff\u201d".encode(),
    "colon": b"winograd: 0 ; note",
    "long_comment": b"#" + b" winograd = true" * 999 + b"\nwinograd = off #" + b"x" * 999,
    "longest_comment": "winograd = off # \u4e00".ljust(2**21 - 1, "\u4e00").encode("utf-16"),
    "many_digits": b"winograd = off\nmax_batch = " + b"0" * 999 + b"8",
    "heading_comment": b"[model] # see [input]\nwinograd = off",
    "long_gap": b"winograd" + b" " * 999 + b"= off",
}
ON = {
    "empty": b"",
    "commented": b"[model]\n# winograd = false\n;winograd = false",
    **{word: b"winograd = " + word.encode() for word in ("true", "Yes", "ON", "1")},
}
BAD = {
    "key": (b"\r\n\r\nwinogard = 0", ':3: unknown key "winogard"; the keys are: max_batch,'),
    "value": (b"#" * 999 + b"\nwinograd = never", ':2: winograd must be true or false, not "never'),
    "no_value": (b"winograd =", ':1: winograd must be true or false, not ""'),
    "open_quote": (b'winograd = "false', ":1: winograd must be true or false"),
    "escape": (b"winograd = \x1b[2J\xff", ':1: winograd must be true or false, not "\\x1b[2J\\xff'),
    "heading": (b"[cpu]\nwinograd = 0", ':2: "winograd" is in the unknown section [cpu]'),
    "twice": (b"winograd = 0\n[model]\nWinograd = 1", ":3: winograd is already set on line 1"),
    "bare_word": (b"winograd = 0\n  false\nother = 1", ":2: expected KEY = VALUE or [SECTION]"),
    "open_heading": (b"[model\nwinograd = 0", ":1: expected KEY = VALUE or [SECTION]"),
    "longest_line": (b"k" * 4096 + b"=1", ":1: unknown key"),
    "long_key": (b"k" * 4097 + b"=1", ":1: a heading, a key or a value may have at most 4096"),
    "long_value": (b"\ndevice=" + b"v" * 4097, ":2: a heading, a key or a value may have at most"),
    "comment_in_heading": (b"[model #]", ":1: expected KEY = VALUE or [SECTION]"),
    "no_key": (b"= [model]", ':1: unknown key ""'),
    "zero_byte": (b"\nwinograd = 0\0", ":2: found a zero byte"),
    "cut_utf16": (b"\xff\xfew", ": cannot read its UTF-16"),
    "huge": (b"\n" * (2**22 + 1), ": expected a regular file of at most 4 MiB"),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    texts = OFF | ON | {name: text for name, (text, _) in BAD.items()}
    files = {f"{name}.ini": text for name, text in texts.items()} | dict.fromkeys(texts, MODEL)
    files |= dict.fromkeys(["default", "both", "broken", "folder"], MODEL)
    files |= {f"versions/{version}/model.onnx": MODEL for version in (1, 2)}
    files |= dict.fromkeys(["versions/config.ini", "both/config.ini", "both.ini"], OFF["plain"])
    scratch = tmp_path_factory.mktemp("settings")
    with Daemon(files | {"broken.ini": scratch / "gone", "folder.ini": scratch}) as daemon:
        yield daemon


def uses_winograd(daemon, name, **options):
    plan = daemon.client.explain(name, {"x": outline(X.shape, "channels_last")}, **options)
    return any("winograd" in step["kernel"] for step in plan["steps"])


@pytest.mark.parametrize("name", OFF)
def test_winograd_is_turned_off(daemon, name):
    assert not uses_winograd(daemon, name)


@pytest.mark.parametrize("name", ["default", *ON])
def test_winograd_stays_on(daemon, name):
    assert uses_winograd(daemon, name)


def test_config_ini_covers_every_version(daemon):
    assert not any(uses_winograd(daemon, "versions", version=version) for version in (1, 2))


def test_the_answer_is_right_without_winograd(daemon):
    got = daemon.client.infer("plain", {"x": channels_last(X)}).output
    assert_close(got, run_onnxruntime(MODEL, {"x": X})["y"])


def refusal(daemon, name):
    with pytest.raises(OpdError, match=r"^unavailable") as raised:
        uses_winograd(daemon, name)
    return raised.value.message


@pytest.mark.parametrize("name", BAD)
def test_a_fault_names_the_file_and_the_line(daemon, name):
    assert f"/models/{name}.ini{BAD[name][1]}" in refusal(daemon, name)


def test_files_that_cannot_be_used_fail_their_model(daemon):
    assert "both/config.ini both hold its settings" in refusal(daemon, "both")
    assert "broken.ini: No such file" in refusal(daemon, "broken")
    assert "folder.ini: expected a regular file" in refusal(daemon, "folder")
