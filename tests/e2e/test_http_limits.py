"""The HTTP front end under the daemon's limits, tokens and stopping."""

import gzip
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from support.daemon import Daemon, prefix, wait_until
from support.faults import POISON, Faults, echo_model, image
from support.graphs import make_model, node
from support.web import FLAGS, JSON_SIZE, Web, head, read_answer

LIMIT = 16 << 20
GATED = "/v2/models/gated/infer"
ECHO = "/v2/models/echo/infer"


def document(x=None, **parameters):
    x = image() if x is None else x
    item = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.ravel().tolist()}
    return json.dumps({"inputs": [item], "parameters": parameters}).encode()


def stats(web):
    return web.daemon.client.call("stats")


def gated_stats(web):
    return next(model for model in stats(web)["models"] if model["name"] == "gated")


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def second_gate(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared(faults, second_gate):
    spread = make_model(
        [node("Expand", "x shape", "y")],
        {"x": [1]},
        {"y": [3 << 20]},
        constants={"shape": np.array([3 << 20])},
    )
    flags = [*FLAGS, *faults.flags, "--threads", 1, "--max-message-bytes", LIMIT]
    flags += ["--max-queue", 3, "--max-batch", 1, "--max-connections", 8]
    flags += ["--stall-timeout-ms", 600000]  # so that it clears up after no test
    models = {"gated": faults.gated, "second": second_gate.gated, "spread": spread}
    with Daemon({**models, "echo": echo_model()}, flags) as daemon:
        yield Web(daemon)


@pytest.fixture
def web(shared, faults):
    """Each test must leave no connection and no memory behind."""
    yield shared
    faults.open()
    wait_until(lambda: stats(shared)["connections"] == 1 and stats(shared)["memory_bytes"] < 8192)


def queue_up(web, stack, bodies):
    """Sends each body once the one before it waits."""
    connections = []
    for body in bodies:
        connections.append(stack.enter_context(web.send("POST", GATED, body)))
        wait_until(lambda: gated_stats(web)["queued"] == len(connections))
    return connections


def test_size_limits(web):
    big = bytes(LIMIT + 1)
    assert web.post(ECHO, big).refused(413, f"the limit is {LIMIT} (--max-message-bytes)")
    zipped = gzip.compress(big, 1)
    assert web.post(ECHO, zipped, {"Content-Encoding": "gzip"}).refused(413, "expands to more")
    with web.connect() as connection:
        connection.sendall(head("POST", ECHO, {"Transfer-Encoding": "chunked"}))
        connection.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(big), big))
        assert read_answer(connection).refused(413, "more than")
        connection.sendall(
            head("POST", ECHO, {"Content-Length": 1 << 40, "Expect": "100-continue"})
        )
        assert read_answer(connection).refused(413, "the limit is")


def test_the_loop_answers_while_json_is_written(web):
    def is_seen():
        with web.send("POST", "/v2/models/spread/infer", document(np.float32([-1 / 3]))) as sent:
            most = 0
            while not select.select([sent], [], [], 0.005)[0]:
                most = max(most, stats(web)["memory_bytes"])
            assert read_answer(sent).refused(413, "ask for the outputs as binary data")
        # The reply and the room for its text are both held only while that is being written.
        return most > LIMIT + (11 << 20)

    wait_until(is_seen)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (3, 0)])
def test_priorities_count_down_to_one(web, faults, second_gate, low, high):
    def queued():
        return {model["name"] for model in stats(web)["models"] if model["queued"]}

    second_gate.shut()
    faults.shut()
    first = web.send("POST", GATED, document())
    faults.wait_for_entry()
    with first, web.send("POST", ECHO, document(priority=low)) as early:
        wait_until(lambda: queued() == {"echo"})
        with web.send("POST", "/v2/models/second/infer", document(priority=high)) as late:
            wait_until(lambda: queued() == {"echo", "second"})
            faults.open()
            second_gate.wait_for_entry()
            assert queued() == {"echo"}
            second_gate.open()
            assert read_answer(early).status == read_answer(late).status == 200


def test_a_full_queue_refuses_inference_but_not_health(web, faults):
    with ExitStack() as stack:
        faults.shut()
        first = stack.enter_context(web.send("POST", GATED, document()))
        faults.wait_for_entry()
        waiting = queue_up(web, stack, [document()] * 3)
        for side in (4, 40):
            assert web.post(GATED, document(image(side=side))).refused(503, "queue")
            wait_until(lambda: stats(web)["connections"] == 5)
        assert gated_stats(web)["outcomes"]["overloaded"] == 2
        assert web.get("/v2/health/live").status == web.get("/v2/health/ready").status == 200
        faults.open()
        assert [read_answer(each).status for each in (first, *waiting)] == [200] * 4


def test_a_full_queue_answers_before_a_long_body(web, faults):
    size = 8 << 20
    with ExitStack() as stack:
        faults.shut()
        first = stack.enter_context(web.send("POST", GATED, document()))
        faults.wait_for_entry()
        waiting = queue_up(web, stack, [document()] * 3)
        with web.connect() as eager:
            eager.sendall(head("POST", GATED, {"Content-Length": size}) + bytes(1000))
            assert read_answer(eager).refused(503, "queue")
        assert web.post(GATED, bytes(size)).refused(503, "queue")
        wait_until(lambda: stats(web)["connections"] == 5)
        faults.open()
        assert [read_answer(each).status for each in (first, *waiting)] == [200] * 4


def test_timeout_is_in_microseconds_and_bounds_only_the_wait(web, faults):
    faults.shut()
    with web.send("POST", GATED, document(timeout=200000)) as running:
        faults.wait_for_entry()
        late = web.post(GATED, document(timeout=200001))
        assert late.refused(503, "timeout_ms of 201") and late.json["code"] == "deadline_exceeded"
        faults.open()
        assert read_answer(running).status == 200


def test_a_client_that_leaves_has_its_work_dropped(web, faults):
    before = gated_stats(web)
    with ExitStack() as stack:
        faults.shut()
        stack.enter_context(web.send("POST", GATED, document()))
        faults.wait_for_entry()
        queue_up(web, stack, [document(), document()])
        half = stack.enter_context(web.connect())
        half.sendall(head("POST", GATED, {"Content-Length": 1 << 20}) + bytes(1000))
    abandoned = before["outcomes"].get("abandoned", 0) + 3
    wait_until(lambda: gated_stats(web)["outcomes"].get("abandoned") == abandoned)
    faults.open()
    assert web.post(GATED, document()).status == 200
    # The one at the gate completes only if the gate opens before its worker hears of it.
    assert gated_stats(web)["runs"] - before["runs"] in (1, 2)

    body = gzip.compress(document(image(side=100)), 1)
    for _ in range(5):
        web.send("POST", ECHO, body, {"Content-Encoding": "gzip"}).close()


def test_a_client_may_shut_its_sending_side_for_what_needs_no_worker(web, faults):
    faults.shut()
    for method, path, body, status in [("GET", "/v2", b"", 200), ("POST", GATED, document(), 400)]:
        with web.send(method, path, body) as connection:
            connection.shutdown(socket.SHUT_WR)
            assert read_answer(connection).status == status
            assert is_closed(connection)


def test_health_is_served_past_the_limit_on_connections(web):
    with ExitStack() as stack:
        held = [stack.enter_context(web.connect()) for _ in range(7)]
        for connection in held:
            connection.sendall(head("GET", "/v2", {}))
            assert read_answer(connection).status == 200
        wait_until(lambda: stats(web)["connections"] == 8)
        answer = web.get("/v2/health/live")
        assert (answer.status, answer.headers["Connection"]) == (200, "close")
        assert web.post(ECHO, document()).refused(503, "(--max-connections)")
        held[0].sendall(head("GET", "/v2", {}))
        assert read_answer(held[0]).status == 200


def test_a_crash_is_an_error_and_is_counted(web):
    answer = web.post(GATED, document(np.full((1, 3, 1, 1), POISON)))
    assert (answer.status, answer.json["code"]) == (500, "worker_crashed")
    wait_until(lambda: web.metrics()['opd_worker_restarts_total{worker="0",device="cpu"}'] == 2)


def test_stalls_and_the_budget(serve):
    flags = ["--stall-timeout-ms", 1000]
    flags += ["--max-message-bytes", LIMIT, "--max-memory-bytes", 4 * LIMIT]
    web = Web(serve({"echo": echo_model(), "broken": b"junk"}, [*FLAGS, *flags]))
    assert web.get("/v2/health/live").status == 200
    assert web.get("/v2/health/ready").refused(400, "failed: 1")
    assert web.get("/v2/models/broken/ready").refused(400, "failed to load")
    assert web.post("/v2/models/broken/infer", document()).refused(503, "failed to load")
    broken, _ = web.post("/v2/repository/index").json
    assert (broken["state"], bool(broken["reason"])) == ("UNAVAILABLE", True)
    assert len(web.post("/v2/repository/index", {"ready": True}).json) == 1

    item = {"name": "x", "datatype": "FP32", "shape": [1, 3, 1024, 1024]}
    item["parameters"] = {"binary_data_size": 12 << 20}
    text = json.dumps({"inputs": [item], "parameters": {"binary_data_output": True}}).encode()
    with ExitStack() as stack:
        stack.enter_context(web.send("POST", ECHO, text + bytes(12 << 20), {JSON_SIZE: len(text)}))
        starts = [b"", b"GET /v2", b"GET /v2 HTTP/1.1\r\nA: b"]
        starts += [head("POST", ECHO, {"Content-Length": LIMIT}) + b"{"] * 8
        stalled = [stack.enter_context(web.connect()) for _ in starts]
        for connection, start in zip(stalled, starts, strict=True):
            connection.sendall(start)
        assert web.post(ECHO, document()).status == 200
        assert all(is_closed(connection) for connection in stalled)
        wait_until(lambda: stats(web)["connections"] == 1 and stats(web)["memory_bytes"] < 8192)


def test_stopping_loses_no_request(serve, faults):
    daemon = serve({"gated": faults.gated}, [*FLAGS, *faults.flags, "--stop-delay-ms", 200])
    web = Web(daemon)
    body = document()
    request = head("POST", GATED, {"Content-Length": len(body)}) + body

    def is_refused():
        try:
            web.connect().close()
        except ConnectionError:
            return True

    with web.connect() as idle, web.connect() as kept, web.connect() as slow:
        faults.shut()
        running = web.send("POST", GATED, body)
        faults.wait_for_entry()
        slow.sendall(request[:-10])
        probe = head("GET", "/v2/health/ready", {})
        kept.sendall(probe[:-2])
        assert web.get("/v2/health/ready").status == 200
        daemon.process.terminate()
        wait_until(lambda: "stopping" in daemon.log)
        kept.sendall(probe[-2:])
        answer = read_answer(kept)
        assert answer.refused(400, "stopping") and answer.headers["Connection"] == "close"

        wait_until(is_refused)
        slow.sendall(request[-10:])
        faults.open()
        for connection in (running, slow):
            answer = read_answer(connection)
            assert (answer.status, answer.headers["Connection"]) == (200, "close")
        running.close()
        assert is_closed(idle)
    assert daemon.process.wait(60) == 0


def test_a_stop_that_times_out_answers_what_waits(serve, faults):
    daemon = serve({"gated": faults.gated}, [*FLAGS, *faults.flags, "--stop-timeout-ms", 1])
    web = Web(daemon)
    faults.shut()
    with web.send("POST", GATED, document()) as running:
        faults.wait_for_entry()
        with web.send("POST", GATED, document(image(side=200))):
            daemon.process.send_signal(signal.SIGTERM)
            assert read_answer(running).refused(503, "stopping")
    faults.open()
    assert daemon.process.wait(60) == 0


def make_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += " -subj /CN=opd -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    make_certificate(folder)
    for name in ("user", "admin"):
        (folder / name).write_text(name * 8 + "\n")
        (folder / name).chmod(0o600)
    return folder


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_https_tokens_load_and_unload(serve, secrets):
    flags = [*FLAGS, "--http-cert", secrets / "cert", "--http-key", secrets / "key"]
    flags += ["--token-file", secrets / "user", "--admin-token-file", secrets / "admin"]
    web = Web(serve({"echo": echo_model()}, flags))
    user, admin, wrong = (
        {"Authorization": f"Bearer {name * 8}"} for name in ("user", "admin", "x")
    )
    x = image(side=300)
    inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]

    def trusting(**_):
        return ssl.create_default_context(cafile=secrets / "cert")

    with triton.InferenceServerClient(web.address, ssl=True, ssl_context_factory=trusting) as stock:
        assert stock.is_server_live() and stock.is_server_ready()
        for call in (
            lambda headers: stock.infer("echo", inputs, headers=headers),
            lambda headers: stock.get_model_metadata("absent", headers=headers),
            lambda headers: stock.get_inference_statistics(headers=headers),
            stock.get_model_repository_index,
        ):
            with pytest.raises(InferenceServerException, match=r"401.*Authorization: Bearer"):
                call({})
            with pytest.raises(InferenceServerException, match=r"403.*not one of this daemon's"):
                call(wrong)
        assert np.array_equal(stock.infer("echo", inputs, headers=user).as_numpy("y"), x)

        with pytest.raises(InferenceServerException, match=r"403.*admin token"):
            stock.unload_model("echo", user)
        stock.load_model("echo", admin)
        (entry,) = stock.get_inference_statistics(headers=user)["model_stats"]
        assert entry["inference_count"] == 1
        stock.unload_model("echo", admin, unload_dependents=True)
        assert not stock.is_model_ready("echo", headers=user)
        unloaded = {"name": "echo", "state": "UNAVAILABLE", "reason": "unloaded"}
        assert stock.get_model_repository_index(user) == [unloaded]
        stock.load_model("echo", admin)
        assert [entry["state"] for entry in stock.get_model_repository_index(user)] == ["READY"]
        with pytest.raises(InferenceServerException, match=r"404"):
            stock.load_model("absent", admin)
        for files in (None, {"file:1/model.onnx": bytes(100000)}):
            with pytest.raises(InferenceServerException, match=r"501.*from its models folder"):
                stock.load_model("echo", admin, config="{}", files=files)

    with web.send("GET", "/v2/health/live") as plain:
        assert not plain.recv(100).startswith(b"HTTP")
    with web.connect() as halfway:
        halfway.sendall(b"\x16\x03\x01")
        before = cpu_seconds(web.daemon.process.pid)
        time.sleep(0.4)
        assert cpu_seconds(web.daemon.process.pid) - before < 0.05


@pytest.mark.parametrize("signalled", [True, False])
def test_the_certificate_is_renewed(serve, secrets, tmp_path, signalled):
    make_certificate(tmp_path)
    flags = [*FLAGS, "--http-cert", tmp_path / "cert", "--http-key", tmp_path / "key"]
    daemon = serve({}, flags)
    web = Web(daemon)
    first, second = (ssl.create_default_context(cafile=at / "cert") for at in (tmp_path, secrets))

    def connect(context):
        return context.wrap_socket(web.connect(), server_hostname="127.0.0.1")

    def is_served(connection):
        connection.sendall(head("GET", "/v2/health/live", {}))
        return read_answer(connection).status == 200

    def replace(name):
        reloads = daemon.client.call("stats")["reloads"]
        (tmp_path / name).write_bytes((secrets / name).read_bytes())
        if signalled:
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda: daemon.client.call("stats")["reloads"] > reloads)

    def is_renewed():
        with suppress(ssl.SSLCertVerificationError), connect(second) as connection:
            return is_served(connection)

    with connect(first) as oldest:
        replace("cert")
        wait_until(lambda: "is not the key of the first certificate" in daemon.log)
        command = [prefix() / "bin/opd", "--check-config", "--models", daemon.models, *flags]
        checked = subprocess.run(command, capture_output=True, text=True)
        assert checked.returncode != 0 and "is not the key" in checked.stderr
        with connect(first) as meanwhile:
            assert is_served(meanwhile)

        replace("key")
        assert is_renewed() if signalled else wait_until(is_renewed)
        assert is_served(oldest)


def test_what_stops_it_from_starting(secrets):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, text in [
            (["--http", f"127.0.0.1:{taken.getsockname()[1]}"], "in use"),
            (["--http", "8000"], "HOST:PORT"),
            ([*FLAGS, "--http-cert", secrets / "key", "--http-key", secrets / "cert"], "in PEM"),
        ]:
            with pytest.raises((AssertionError, ConnectionError)) as failure:
                Daemon(flags=flags)
            assert text in failure.value.__notes__[0]
