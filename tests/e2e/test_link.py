"""The link to a worker: its one nng socket, and the messages of daemon/link/messages.h."""

import ctypes
import os
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import msgpack
import numpy as np
import onnx
import pytest

from support.client import OpdError, Result, checked, encode
from support.daemon import SANITIZER_REPORT, prefix, wait_until
from support.faults import IMAGES, POISON, Faults, echo_model, image
from support.graphs import make_model, node
from support.remote import Authority, RemoteWorker

LEAST_CAPACITY = 8192


class NngPeer:
    """A PAIR0 socket of the stock libnng, in opd's place."""

    def __init__(self, url):
        self.nng = ctypes.CDLL("libnng.so.1")
        self.socket = ctypes.c_uint32()
        assert self.nng.nng_pair0_open(ctypes.byref(self.socket)) == 0
        for option in (b"send-timeout", b"recv-timeout"):
            assert self.nng.nng_socket_set_ms(self.socket, option, 60000) == 0
        wait_until(lambda: self.nng.nng_dial(self.socket, url.encode(), None, 0) == 0)

    def send(self, kind, number, **fields):
        data = msgpack.packb({"type": kind, "id": number, **fields})
        assert self.nng.nng_send(self.socket, data, ctypes.c_size_t(len(data)), 0) == 0

    def receive(self):
        space = ctypes.create_string_buffer(1 << 20)
        size = ctypes.c_size_t(len(space))
        assert self.nng.nng_recv(self.socket, space, ctypes.byref(size), 0) == 0
        return msgpack.unpackb(space.raw[: size.value])

    def load(self, model, path):
        onnx.save(model, path)
        self.send("load", 2, model=1, name="net", version=1, path=str(path), settings={})
        answer = self.receive()
        assert answer.keys() == {"id", "interface", "private_bytes", "shared_bytes"}, answer
        return answer["interface"]

    def send_job(self, number, *inputs):
        requests = [encode("infer", model="net", inputs={"x": x}) for x in inputs]
        items = [[None, len(request), None, LEAST_CAPACITY, 0] for request in requests]
        self.send("job", number, model=1, max_batch=1, items=items)
        for item, request in enumerate(requests):
            for part in (request[:10], request[10:]):
                self.send("data", number, item=item, bytes=part)

    def receive_replies(self, number):
        replies = {}
        while "type" in (message := self.receive()):
            assert (message["type"], message["id"]) == ("data", number)
            replies[message["item"]] = replies.get(message["item"], b"") + message["bytes"]
        assert message["id"] == number
        assert [item[1] for item in message["items"]] == [len(r) for r in replies.values()]
        return [msgpack.unpackb(reply) for reply in replies.values()]


def output_of(reply):
    return Result(checked(reply)).output


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def peer(tmp_path_factory, faults):
    """It drives a worker that has no descriptors but the standard three."""
    folder = tmp_path_factory.mktemp("nng")
    url = f"ipc://{folder}/socket"
    plugins = next(prefix().glob("lib*/**/opd/plugins"))
    command = [prefix() / "bin/opd-worker", "--listen", url, "--id", "0", "--threads", "1"]
    with (folder / "log").open("w") as log:
        worker = subprocess.Popen([*command, "--plugins", plugins, *faults.flags], stderr=log)
    try:
        made = NngPeer(url)
        yield made
        made.nng.nng_close(made.socket)
    finally:
        worker.kill()
        worker.wait()
    assert not SANITIZER_REPORT.search((folder / "log").read_text())


def test_a_stock_nng_peer_drives_a_worker(peer, tmp_path):
    peer.send("hello", 1)
    hello = peer.receive()
    assert (hello["id"], hello["device"], hello["threads"]) == (1, "cpu", 1)
    interface = peer.load(echo_model(node("Neg", "x", "y")), tmp_path / "net.onnx")
    assert interface["inputs"][0]["name"] == "x"
    peer.send_job(3, image(1), image(2))
    for seed, reply in enumerate(peer.receive_replies(3), 1):
        assert np.array_equal(output_of(reply), -image(seed))
    peer.send("unload", 4, model=1)
    assert peer.receive() == {"id": 4}


def test_a_worker_asks_for_space_and_a_refusal_fails_that_item_alone(peer, tmp_path):
    peer.load(echo_model(), tmp_path / "net.onnx")
    inputs = [image(seed, side=120) for seed in range(2)]
    peer.send_job(3, *inputs)
    for item in range(2):
        asked = peer.receive()
        assert (asked["type"], asked["id"], asked["item"]) == ("reserve", 3, item)
        assert asked["size"] > inputs[item].nbytes
        grant = {"offset": None, "capacity": asked["size"] + LEAST_CAPACITY}
        refusal = {"code": "overloaded", "message": "no space"}
        peer.send("reserved", 3, item=item, **(grant if item else refusal))
    refused, served = peer.receive_replies(3)
    assert refused["error"] == {"code": "overloaded", "message": "no space"}
    assert np.array_equal(output_of(served), inputs[1])


def test_a_worker_hears_of_cancellations_while_it_computes(peer, faults, tmp_path):
    peer.load(faults.gated, tmp_path / "net.onnx")
    faults.shut()
    peer.send_job(3, image(samples=2))
    faults.wait_for_entry()
    peer.send_job(4, image())
    peer.send_job(5, image(5))
    for number in (3, 4, 99):
        peer.send("cancel", number)
    # A load does not wait for jobs, and this one's failure shows that all before it have arrived.
    peer.send("load", 6)
    assert peer.receive()["id"] == 6
    faults.open()
    for number in (3, 4):
        assert peer.receive_replies(number)[0]["error"]["code"] == "unavailable"
    assert np.array_equal(output_of(peer.receive_replies(5)[0]), image(5))


def test_a_cancelled_job_stops_between_two_steps(peer, faults, tmp_path):
    """The step behind the gate would crash the worker."""
    peer.load(faults.gated, tmp_path / "net.onnx")
    faults.shut()
    peer.send_job(3, np.full_like(image(), POISON))
    faults.wait_for_entry()
    peer.send("cancel", 3)
    peer.send("load", 4)
    assert peer.receive()["id"] == 4
    faults.open()
    assert peer.receive_replies(3)[0]["error"]["message"] == "the job was cancelled"
    peer.send_job(5, image(5))
    assert np.array_equal(output_of(peer.receive_replies(5)[0]), image(5))


@pytest.mark.parametrize("gone", range(3))
def test_a_shared_job_skips_the_runs_of_a_cancelled_item(peer, faults, tmp_path, gone):
    """Its second sample would crash the worker."""
    peer.load(faults.gated, tmp_path / "net.onnx")
    inputs = [image(seed, samples=2) for seed in range(3)]
    inputs[gone][1] = POISON
    faults.shut()
    peer.send_job(3, *inputs)
    faults.wait_for_entry()
    for item in (gone, 99):
        peer.send("cancel", 3, item=item)
    peer.send("load", 4)
    assert peer.receive()["id"] == 4
    faults.open()
    replies = peer.receive_replies(3)
    assert not replies.pop(gone)["ok"]
    del inputs[gone]
    for x, reply in zip(inputs, replies, strict=True):
        assert np.array_equal(output_of(reply), x)


@pytest.mark.parametrize(
    "items", [[], [[0, 9, 0, LEAST_CAPACITY, 0]], [[0, -1, None, LEAST_CAPACITY, 0]], [[1, 2]]]
)
def test_a_malformed_job_is_answered_with_a_failure(peer, items):
    peer.send("job", 1, model=0, items=items)
    assert peer.receive()["code"] == "internal"


def sockets_of(pid):
    """The name of each by its descriptor; "" if it has none."""
    rows = [row.split() for row in Path(f"/proc/{pid}/net/unix").read_text().splitlines()[1:]]
    names = {f"socket:[{row[6]}]": " ".join(row[7:]) for row in rows}
    targets = {int(path.name): os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    return {
        number: names[target]
        for number, target in targets.items()
        if number > 2 and target.startswith("socket:")
    }


def borrow_socket(pid, number):
    pidfd_getfd = 438
    process = os.pidfd_open(pid)
    copy = ctypes.CDLL(None).syscall(pidfd_getfd, process, number, 0)
    os.close(process)
    if copy < 0:
        pytest.skip("this system does not lend a child's descriptors")
    return socket.socket(fileno=copy)


def unread(connection):
    with suppress(BlockingIOError):
        return connection.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return b""


def test_a_job_reaches_a_local_worker_through_its_nng_socket_alone(serve):
    daemon = serve({"echo": echo_model()})
    pid = daemon.client.call("stats")["workers"][0]["pid"]
    words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    path = words[words.index("--listen") + 1].removeprefix("ipc://")
    sockets = sockets_of(pid)
    # The parent socket, and nng's listener and connection.
    assert sockets.pop(5) == ""
    assert list(sockets.values()) == [path, path]
    assert "libnng" in Path(f"/proc/{pid}/maps").read_text()

    with borrow_socket(pid, 5) as parent_socket, borrow_socket(pid, max(sockets)) as connection:
        os.kill(pid, signal.SIGSTOP)
        try:
            threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
            wait_until(lambda: all(") T " in thread.read_text() for thread in threads))
            daemon.client.send(encode("infer", model="echo", inputs={"x": image()}))
            frame = wait_until(lambda: unread(connection))
            assert not unread(parent_socket)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert frame[:9] == struct.pack(">BQ", 1, len(frame) - 9)
    assert msgpack.unpackb(frame[9:])["type"] == "job"
    assert np.array_equal(output_of(daemon.client.receive()[1]), image())


@pytest.fixture(params=["local", "remote"])
def worker_flags(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "local":
            yield []
        else:
            authority = Authority(tmp_path / "tls")
            worker = stack.enter_context(RemoteWorker(tmp_path / "far", authority.worker_flags()))
            yield ["--workers", 0, *authority.daemon_flags(worker.url)]


def test_a_staged_model_with_a_large_reply_computes_once(worker_flags, serve):
    """The reply has eight times the bytes of the request, and its size is known only at the end."""
    model = make_model([node("NonZero", "x", "y")], {"x": IMAGES})
    daemon = serve({"net": model}, [*worker_flags, "--max-message-bytes", "24M"])
    x = image(side=400)
    assert np.array_equal(daemon.client.infer("net", {"x": x}).output, np.nonzero(x))
    with pytest.raises(OpdError, match=r"too_large: the reply would have .*--max-message-bytes"):
        daemon.client.infer("net", {"x": image(side=600)})
    stats = daemon.client.call("stats")
    assert stats["workers"][0]["jobs"] == 2
    assert stats["models"][0]["runs"] <= 2
