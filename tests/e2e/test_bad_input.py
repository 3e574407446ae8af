"""Whatever a client sends gets a clear error, and the daemon goes on serving."""

import contextlib
import random
import struct

import msgpack
import numpy as np
import pytest

from support.client import OpdError, checked, encode, tensor
from support.daemon import Daemon, wait_until
from support.faults import echo_model, image
from support.graphs import make_model, node

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon():
    models = {
        "echo": echo_model(),
        "nhwc": make_model([node("Relu", "x", "y")], {"x": ["N", 4, 5, 3]}),
        "sum": make_model([node("Add", "a b", "y")], {"a": ["N", 2], "b": ["N", 2]}),
    }
    limits = ["--max-message-bytes", "8M", "--max-memory-bytes", "32M"]
    with Daemon(models, [*limits, "--max-request-bytes", "256M"]) as started:
        yield started
        assert started.client.call("stats")["workers"][0]["restarts"] == 0


@pytest.fixture
def client(daemon):
    with daemon.connect() as connection:
        yield connection
    assert np.array_equal(daemon.client.infer("echo", {"x": image()}).output, image())


def infer(**fields):
    return encode("infer", **{"model": "echo", "inputs": {"x": image()}, **fields})


def with_tensor(**fields):
    return infer(inputs={"x": {**tensor(image(), "contiguous"), "format": None, **fields}})


def broadcast(side):
    return with_tensor(shape=[1, 3, side, side], strides=[0] * 4, data=struct.pack("f", 7))


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def has_closed(client):
    with contextlib.suppress(ConnectionResetError):
        while client.socket.recv(MIB):
            pass
    return True


INVALID = {
    "empty": (b"", "empty; expected a msgpack map"),
    "json": (b'{"v": 1}', "as JSON does"),
    "array": (msgpack.packb([1]), "expected a msgpack map"),
    "cut": (infer()[:-1], "end inside a value"),
    "trailing": (infer() + b"\0", "1 more bytes follow"),
    "reserved marker": (b"\x81\xa1v\xc1", "not valid msgpack"),
    "huge count": (b"\x81\xa1v" + b"\xdd\x10\0\0\0" * 30, "end inside a value"),
    "deep": (b"\x81\xa1v" + b"\x91" * 1000 + b"\1", "16 levels of nesting"),
    "no version": (msgpack.packb({"method": "health"}), '"v": expected the protocol version'),
    "no method": (msgpack.packb({"v": 1}), "method: expected a string"),
    "unknown key": (infer(timeout=5), 'unknown key "timeout"; expected .*timeout_ms'),
    "other method's key": (encode("health", model="echo"), 'health: unknown key "model"'),
    "repeated key": (b"\x83" + encode("health")[1:] + b"\xa1v\1", 'key "v" is repeated'),
    "no model": (infer(model=None), 'infer needs the key "model"'),
    "NUL": (infer(model="echo\0"), "model holds a NUL"),
    "version 0": (infer(version=0), "version: expected a positive integer, got 0"),
    "timeout": (infer(timeout_ms=-1), "timeout_ms: expected a positive integer"),
    "strict": (infer(strict=1), "strict: expected true or false"),
    "format": (infer(format="NHWC"), 'format: expected preserve.* got "NHWC"'),
    "device": (infer(device="cuda:0"), "device: expected a name such as cpu or cuda"),
    "input list": (infer(inputs=[image()]), "inputs: expected a map"),
    "input name": (infer(inputs={"z": image()}), 'unknown input "z"; .* "x"'),
    "input missing": (infer(inputs={}), 'input "x" is missing'),
    "output name": (infer(outputs=["z"]), 'unknown output "z"; .* "y"'),
    "top_k": (infer(top_k=1), r"shape \[N,C\], but .y. has 4 axes"),
    "nested lists": (infer(inputs={"x": [[1.0]]}), 'input "x": expected a tensor'),
    "dtype name": (with_tensor(dtype="float"), "dtype: expected one of float32"),
    "float64": (infer(inputs={"x": zeros(1, 3, 4, 4, dtype=float)}), r'astype\("float32"\)'),
    "text data": (with_tensor(data="abc"), "data: expected a bin"),
    "short data": (with_tensor(data=b"abcd"), "data has 4 bytes, but .* takes 192"),
    "negative size": (with_tensor(shape=[-1, 3, 4, 4]), "shape: expected .* got -1"),
    "rank": (with_tensor(shape=[1] * 9), "9 axes; the limit is 8"),
    "format rank": (with_tensor(format="channels_last_3d"), "does not fit shape"),
    "stride count": (with_tensor(strides=[1]), "strides has 1 entries"),
    "past the end": (with_tensor(strides=[48, 17, 4, 1]), "reaches elements 0 to 49"),
    "before the start": (with_tensor(strides=[48, 16, 4, -1]), "reaches elements -3 to 44"),
    "stride overflow": (with_tensor(strides=[0, 2**63 - 1, 0, 0]), "outside"),
    "lone offset": (with_tensor(offset=0), "offset needs strides"),
    "disagreement": (with_tensor(format="channels_last", strides=[48, 16, 4, 1]), "do not agree"),
    "NHWC for NCHW": (
        infer(inputs={"x": zeros(1, 4, 5, 3)}),
        r'\[1,4,5,3\] does not fit \[N,3,H,W\]; .* shape \[1,3,4,5\] with format "channels_last"',
    ),
    "NCHW for NHWC": (
        infer(model="nhwc", inputs={"x": zeros(1, 3, 4, 5)}),
        r"send shape \[1,4,5,3\] with strides \[60,5,1,20\]",
    ),
    "axes that disagree": (
        infer(model="sum", inputs={"a": zeros(2, 2), "b": zeros(3, 2)}),
        r"Add.*\[2,2\].*\[3,2\]",
    ),
}
OTHERS = {
    "version 2": (encode("teleport", v=2, speed=9), "unsupported: .* speaks protocol version 1"),
    "method": (encode("predict"), 'not_found: unknown method "predict"; expected infer'),
    "model": (infer(model="resnet"), 'not_found: no model "resnet"'),
    "many items": (infer(inputs={"x": [0] * 100_000}), "too_large: .* belongs in one bin"),
    "broadcast": (broadcast(10_000), f"too_large: .* the limit is {256 * MIB}"),
    "broadcast overflow": (broadcast(2**40), "too_large: .* expands to over"),
    "reply": (broadcast(900), f"too_large: .* the limit is {8 * MIB}"),
}
CASES = OTHERS | {name: (m, f"invalid_argument: .*{text}") for name, (m, text) in INVALID.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_request_gets_its_error_and_the_connection_lives(client, case):
    message, pattern = CASES[case]
    with pytest.raises(OpdError, match=pattern):
        client.exchange(message)
    assert client.call("health")["ready"]


def test_a_reply_far_bigger_than_its_request_gets_room(client):
    y = client.infer("echo", msgpack.unpackb(broadcast(830))["inputs"]).output
    assert np.array_equal(y, np.full((1, 3, 830, 830), 7))


def test_a_bad_request_fails_alone(client):
    replies = client.pipeline([infer(), with_tensor(data=b""), infer()])
    assert [reply["ok"] for reply in replies] == [True, False, True]


def test_text_that_is_not_utf8_comes_back_readable(client):
    with pytest.raises(OpdError, match='no model "\ufffd\ufffdho"'):
        client.exchange(infer().replace(b"echo", b"\xff\xc3ho"))


def test_damaged_messages_are_all_answered(client):
    generator = random.Random(1)
    whole = infer(inputs={"x": image(side=2)[..., ::-1]}, outputs=["y"], priority=1, strict=False)
    codes = set()
    for _ in range(1500):
        message = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            message[generator.randrange(len(message))] = generator.randrange(256)
        (reply,) = client.pipeline([bytes(message)])
        codes.add("ok" if reply["ok"] else reply["error"]["code"])
    assert {"ok", "invalid_argument", "not_found"} <= codes
    assert not {"internal", "worker_crashed"} & codes


def test_an_oversized_frame_is_answered_and_skipped(client):
    assert client.call("describe")["limits"]["max_message_bytes"] == 8 * MIB
    replies = client.pipeline([bytes(8 * MIB), bytes(8 * MIB + 1), infer()])
    assert replies[0]["error"]["code"] == "invalid_argument"
    with pytest.raises(OpdError, match=f"too_large: .* the limit is {8 * MIB}"):
        checked(replies[1])
    assert replies[2]["ok"]


def test_the_longest_length_is_refused_before_its_bytes_come(client):
    client.socket.sendall(b"\1" + struct.pack(">QI", 2**64 - 1, 0x80000009))
    request_id, reply = client.receive()
    assert (request_id, reply["error"]["code"]) == (0x80000009, "too_large")


def test_announced_frames_do_not_shut_others_out(daemon, client):
    with contextlib.ExitStack() as stack:
        for size in [8 * MIB] * 20 + [MIB] * 20 + [64 << 10] * 40:
            idler = stack.enter_context(daemon.connect())
            idler.socket.sendall(b"\1" + struct.pack(">QI", size, 1 << 31) + bytes(100))
        x = image(side=700)
        assert np.array_equal(client.infer("echo", {"x": x}).output, x)


@pytest.mark.parametrize(
    "frame",
    [b"\2" + bytes(20), b"\1" + struct.pack(">Q", 3), b"\1" + struct.pack(">Q", 400) + bytes(400)],
    ids=["type", "no id", "endless route"],
)
def test_broken_framing_closes_the_connection_after_its_replies(client, frame):
    client.socket.sendall(client.frame(infer()) + frame)
    assert client.receive()[1]["ok"]
    assert has_closed(client)


def test_another_protocol_is_turned_away(daemon):
    with daemon.connect(greet=False) as stranger:
        stranger.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert has_closed(stranger)


def test_stalled_clients_are_closed_and_idle_ones_kept(serve):
    daemon = serve({"echo": echo_model()}, ["--stall-timeout-ms", 300])
    silent, partway, deaf = daemon.connect(greet=False), daemon.connect(), daemon.connect()
    partway.socket.sendall(partway.frame(infer())[:-1])
    deaf.send(broadcast(600))
    assert has_closed(silent)
    assert has_closed(partway)
    wait_until(lambda: daemon.client.call("stats")["connections"] == 1)
    wait_until(lambda: daemon.client.call("stats")["memory_bytes"] < 8192)


def test_connections_past_the_limit_are_closed(serve):
    daemon = serve(flags=["--max-connections", 2])
    second = daemon.connect()
    for client in (daemon.client, second):
        client.call("stats")
    with pytest.raises(ConnectionError):
        daemon.connect()
    second.close()
    wait_until(lambda: daemon.client.call("stats")["connections"] == 1)
    assert daemon.connect().call("health")["ready"]
