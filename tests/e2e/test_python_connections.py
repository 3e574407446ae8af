"""The Python clients against a stand-in: retries, time limits, TLS and broken peers."""

import asyncio
import os
import pickle
import socket
import ssl
import subprocess
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgpack
import numpy as np
import pytest

import opd
from opd import _address
from opd._reader import Reader
from support.standin import PATIENCE, StandIn, frame

pytestmark = pytest.mark.heavy


@contextmanager
def in_threads(url, **options):
    with ThreadPoolExecutor() as pool, opd.Client(url, **options) as client:
        yield lambda method, *words, **keys: pool.submit(getattr(client, method), *words, **keys)


@contextmanager
def in_a_loop(url, **options):
    loop, client, complaints = asyncio.new_event_loop(), opd.AsyncClient(url, **options), []
    loop.set_exception_handler(lambda _, context: complaints.append(context))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def start(method, *words, **keys):
        return asyncio.run_coroutine_threadsafe(getattr(client, method)(*words, **keys), loop)

    try:
        yield start
    finally:
        start("close").result(PATIENCE)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    assert not complaints


@pytest.fixture(params=[in_threads, in_a_loop])
def either(request):
    """Opens a client, and gives a function that starts a call and returns its future."""
    return lambda url, **options: request.param(url, **{"timeout": PATIENCE, **options})


@pytest.fixture
def standin():
    with closing(StandIn()) as standin:
        yield standin


def test_retries_on_new_connections_with_what_is_left_of_the_timeout(either, standin):
    with either(standin.url) as start:
        call = start("run_op", "Relu", [np.float32([1])])
        first = (peer := standin.accept().greet()).receive()
        peer.refuse(first, "unavailable")
        second = (peer := standin.accept().greet()).receive()
        peer.socket.close()
        third = (peer := standin.accept().greet()).receive()
        peer.answer(third, outputs=[], info={"batch": 1})
        assert call.result().info == {"batch": 1}
        assert PATIENCE * 1000 >= first["timeout_ms"] > second["timeout_ms"] > third["timeout_ms"]
        assert first["inputs"] == third["inputs"]
        assert standin.peers[0].sees_the_end()


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_stops_retrying(either, standin, retries):
    with either(standin.url, retries=retries) as start:
        call = start("health")
        for _ in range(retries + 1):
            peer = standin.accept().greet()
            peer.refuse(peer.receive(), "unavailable")
        with pytest.raises(opd.UnavailableError, match="refused as unavailable"):
            call.result()
    standin.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        standin.accept()


def test_each_code_has_its_exception_and_is_not_retried(either, standin):
    codes = "invalid_argument not_found unsupported format_mismatch too_large overloaded"
    codes += " deadline_exceeded permission_denied worker_crashed internal cancelled"
    names = {code: code.title().replace("_", "") + "Error" for code in codes.split()}
    with either(standin.url) as start:
        peer = None
        for code, name in {**names, "from_the_future": "InternalError"}.items():
            call = start("health")
            peer = peer or standin.accept().greet()
            peer.refuse(peer.receive(), code)
            error = pickle.loads(pickle.dumps(call.exception()))
            assert (type(error), str(error)) == (getattr(opd, name), f"refused as {code}")
            assert error.code == (code if code in names else "internal")


def test_says_what_became_of_a_request_when_the_daemon_is_gone(either, standin):
    with either(standin.url) as start:
        call = start("health")
        standin.accept().greet().receive()
        standin.close()
        with pytest.raises(opd.UnavailableError, match="lost the connection"):
            call.result()
        with pytest.raises(opd.UnavailableError, match=f"no daemon is listening at {standin.url}"):
            start("health").result()


def test_a_connection_that_closed_while_idle_costs_no_retry(standin):
    with in_threads(standin.url, retries=0) as start:
        for _ in range(2):
            call = start("health")
            peer = standin.accept().greet()
            peer.answer(peer.receive(), ready=True)
            assert call.result() == {"ready": True}
            peer.socket.close()


def test_gives_up_on_a_silent_connection_and_goes_on(either, standin):
    with either(standin.url) as start:
        call = start("health")
        peer = standin.accept().greet()
        peer.answer(peer.receive())
        call.result()
        with pytest.raises(opd.DeadlineExceededError, match=r"within 0\.2 s"):
            start("run_op", "Relu", [np.zeros(8 << 20, np.float32)], timeout=0.2).result()
        call = start("health")
        peer = standin.accept().greet()
        peer.answer(peer.receive(), ready=True)
        assert call.result() == {"ready": True}


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", opd.UnavailableError, "does not speak"),
        (b"\0" + b"\xff" * 11, opd.InternalError, "no frame"),
        (frame(0x80000001, [1]), opd.InternalError, "malformed"),
        (frame(0x80000001, {"ok": True}), opd.InternalError, "outputs"),
    ],
)
def test_a_peer_that_is_not_opd(either, standin, data, kind, words):
    with either(standin.url, retries=0) as start:
        call = start("run_op", "Relu", [])
        peer = standin.accept()
        if data.startswith(b"\0"):
            peer.greet().receive()
        peer.socket.sendall(data)
        with pytest.raises(kind, match=words):
            call.result()


def test_a_retry_loses_none_of_the_calls_in_flight(standin):
    with in_a_loop(standin.url) as start:
        calls = [start("describe", name) for name in "abc"]
        old = standin.accept().greet()
        a, b, c = (old.receive() for _ in calls)
        old.refuse(b, "unavailable")
        new = standin.accept().greet()
        for peer, request in [(new, new.receive()), (old, c), (old, a)]:
            peer.answer(request, name=request["model"])
        assert [call.result()["name"] for call in calls] == list("abc")
        assert old.sees_the_end()


def test_cancelling_in_the_middle_of_a_frame_spares_the_rest(standin):
    big = np.zeros(8 << 20, np.float32)
    with in_a_loop(standin.url) as start:
        begun, unsent = (start("run_op", name, [big]) for name in ("Relu", "Abs"))
        call = start("health")
        peer = standin.accept().greet()
        peer.socket.recv(1, socket.MSG_PEEK)
        assert begun.cancel() and unsent.cancel()
        with pytest.raises(opd.InvalidArgumentError):  # the loop has now seen both
            start("health", timeout=-1).result()
        late = peer.receive()
        assert late["op"] == "Relu"
        cancel = peer.receive()
        assert (cancel["method"], cancel["ids"]) == ("cancel", [late["id"]])
        peer.refuse(cancel, "not_found")  # as an older daemon does
        peer.answer(late)
        peer.answer(peer.receive(), ready=True)
        assert call.result() == {"ready": True}
        with pytest.raises(CancelledError):
            begun.result()


def test_closing_ends_the_calls_in_flight_and_those_that_wait(standin):
    with in_a_loop(standin.url, max_in_flight=2) as start:
        calls = [start("health") for _ in range(5)]
        peer = standin.accept().greet()
        peer.receive(), peer.receive()
        start("close").result()
        assert peer.sees_the_end()
        assert {str(call.exception()) for call in calls} == {"the client was closed"}


def test_tokens(either, standin, monkeypatch):
    monkeypatch.setenv("OPD_TOKEN", "inherited")
    for given, sent in [(None, "inherited"), ("own\n", "own"), ("", None)]:
        with either(standin.url, token=given) as start:
            start("stats")
            request = (peer := standin.accept().greet()).receive()
            peer.answer(request)
            assert request.get("token") == sent


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    command += f" -addext subjectAltName=IP:127.0.0.1 -keyout {path} -out {path}"
    subprocess.run(command.split(), check=True, capture_output=True)
    return path


def test_tls(either, standin, certificate):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate)
    trusting = ssl.create_default_context(cafile=certificate)
    x = np.arange(1 << 20, dtype=np.float32)
    with either(f"tls+{standin.url}", ssl_context=trusting) as start:
        peer = None
        for _ in range(2):
            call = start("run_op", "Identity", [x])
            request = (peer := peer or standin.accept(server).greet()).receive()
            peer.answer(request, outputs=request["inputs"], info={})
            assert np.array_equal(call.result()[0], x)

    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with either(f"tls+{standin.url}", ssl_context=stranger, retries=0) as start:
        call = start("health")
        with pytest.raises(OSError):
            standin.accept(server)
        with pytest.raises(opd.UnavailableError, match="certificate verify failed"):
            call.result()
    with pytest.raises(opd.InvalidArgumentError, match="needs a tls"):
        opd.Client(standin.url, ssl_context=trusting)


@pytest.mark.parametrize("seed", range(8))
def test_replies_may_arrive_in_any_pieces(seed):
    random = np.random.default_rng(seed)

    def item(depth):
        size = int(random.choice([0, 3, 31, 200, 300, 16383, 16384, 70000]))
        simple = [None, True, 1.5, -(2 ** int(random.integers(63))), 2 ** int(random.integers(64))]
        choices = [*simple, "x" * size, random.bytes(size), msgpack.ExtType(7, b"e" * size)]
        if depth > 0 and random.random() < 0.7:
            items = [item(depth - 1) for _ in range(random.choice([2, 17]))]
            return items if depth % 2 else {str(i): value for i, value in enumerate(items)}
        return choices[random.integers(len(choices))]

    messages = [item(2) for _ in range(6)]
    stream = b"\0SP\0\0\x31\0\0" + b"".join(frame(1 << 31 | i, m) for i, m in enumerate(messages))
    reader, replies, done = Reader("tcp://here:1", ipc=False), [], 0
    while done < len(stream):
        space = reader.space()
        size = min(len(space), len(stream) - done, int(random.choice([1, 2, 7, 5000, 1 << 20])))
        space[:size] = stream[done : done + size]
        replies += reader.fill(size)
        done += size
    assert msgpack.packb(replies, default=bytes) == msgpack.packb(list(enumerate(messages)))


@pytest.mark.parametrize(
    "url", ["/run/socket", "ipc://", "ipc://" + "x" * 108, "tcp://host", "tcp://h:0", "tcp://::1:5"]
)
def test_bad_urls(url):
    with pytest.raises(opd.InvalidArgumentError, match="no usable URL"):
        opd.Client(url)


def test_the_default_address(tmp_path, monkeypatch):
    own, service = tmp_path / "opd/opd.sock", tmp_path / "service.sock"
    monkeypatch.delenv("OPD_URL", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr(_address, "SERVICE_SOCKET", str(service))
    assert _address.default_url() == f"ipc://{own}"
    service.touch()
    assert _address.default_url() == f"ipc://{service}"
    own.parent.mkdir(0o700)
    own.touch()
    assert _address.default_url() == f"ipc://{own}"
    os.chmod(own.parent, 0o777)
    assert _address.default_url() == f"ipc://{service}"
    service.unlink()
    with pytest.raises(opd.PermissionDeniedError, match="mode 0700"):
        _address.default_url()
    monkeypatch.setenv("OPD_URL", "ipc://named")
    assert _address.default_url() == "ipc://named"


def test_a_refusal_need_not_wait_for_the_upload(either, standin):
    with either(standin.url) as start:
        call = start("infer", "net", {"x": np.ones(16 << 20, np.float32)})
        peer = standin.accept().greet()
        peer.refuse({"id": int.from_bytes(peer.read(12)[8:])}, "overloaded")
        with pytest.raises(opd.OverloadedError):
            call.result(PATIENCE)
