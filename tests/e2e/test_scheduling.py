"""A model's own limits, fairness between clients, and clients that leave or crawl."""

import contextlib
import re
import socket
import struct

import numpy as np
import pytest

from support.client import Client, OpdError, Result, checked, encode, outline
from support.daemon import Daemon, wait_until
from support.faults import DOMAIN, IMAGES, Faults, echo_model, image
from support.graphs import make_model, node, random

MIB = 1 << 20
BUDGET = 16 * MIB
PAIR = make_model([node("Add", "a b", "y")], {"a": ["N", "W"], "b": [1, 1]})
BAD_SETTINGS = {
    "warmup_shapes = 1x4x8x8": r"warmup_shapes: .*\[1,4,8,8\] does not fit",
    "warmup_shapes = 3x8x8": 'warmup_shapes: input "x" has 4 axes, not 3',
    "warmup_shapes = z=1x3x8x8": 'warmup_shapes: there is no input "z"; .* "x"',
    "warmup_shapes = 1x3x8x8 x=1x3x8x8": "warmup_shapes: .* two shapes in one set",
    "warmup_shapes = 1x3x99999x99999": "warmup_shapes: .* the limit is",
    "max_shape = 1x3x8x8 1x8": "max_shape: there are more shapes than inputs",
    "max_shape = 8x2x8x8": "max_shape: it allows 2 on axis 1 .* fixes at 3",
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared(faults):
    models = {
        "gated": faults.gated,
        "narrow": faults.gated,
        "narrow.ini": b"max_batch = 2\nmax_queue = 5",
        "patient": echo_model(),
        "patient.ini": b"max_batch = 3\nmax_delay_us = 60000000",
        "brief": echo_model(),
        "brief.ini": b"max_delay_us = 30000",
        "bounded": echo_model(),
        "bounded.ini": b"max_shape = *x3x8x16",
        "pair": PAIR,
        "pair.ini": b"max_shape = a=4x*\nwarmup_shapes = a=2x5, 3x6 1x1",
    }
    for index, line in enumerate(BAD_SETTINGS):
        models |= {f"bad{index}": echo_model(), f"bad{index}.ini": line.encode()}
    flags = [*faults.flags, "--listen", "tcp://127.0.0.1:0", "--max-memory-bytes", BUDGET]
    with Daemon(models, flags) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared, faults):
    yield shared
    faults.open()
    wait_until(lambda: shared.client.call("stats")["memory_bytes"] < 8192)


def infer(model, x=None, **options):
    return encode("infer", model=model, **options, inputs={"x": image() if x is None else x})


def counters(daemon, model):
    return next(each for each in daemon.client.call("stats")["models"] if each["name"] == model)


def wait_for_queue(daemon, model, length):
    wait_until(lambda: counters(daemon, model)["queued"] == length)


def collect(client, count):
    return dict(client.receive() for _ in range(count))


def sync(client):
    """The replies that come before that of a `health` which is sent now."""
    replies, marker = {}, client.send(encode("health"))
    while marker not in replies:
        replies |= collect(client, 1)
    return [reply for request_id, reply in replies.items() if request_id != marker]


def test_a_model_has_its_own_batch_and_queue(daemon, faults):
    limits = daemon.client.call("describe", model="narrow")["limits"]
    assert (limits["max_batch"], limits["max_queue"], limits["max_delay_us"]) == (2, 5, 0)
    with daemon.connect() as client:
        faults.occupy(client)
        ids = [client.send(infer("narrow")) for _ in range(6)]
        with pytest.raises(OpdError, match=r"overloaded: .* 5 requests .*max_queue"):
            checked(collect(client, 1)[ids.pop()])
        faults.open()
        replies = collect(client, 6)
        assert [replies[each]["info"]["batch"] for each in ids] == [2, 2, 2, 2, 1]

        runs, x = counters(daemon, "narrow")["runs"], image(samples=6)
        result = client.infer("narrow", {"x": x})
        assert np.array_equal(result.output, x)
        assert (result.info["batch"], counters(daemon, "narrow")["runs"]) == (2, runs + 3)


def test_a_delay_fills_a_batch_and_holds_up_no_other_model(daemon):
    with daemon.connect() as client:
        for length in (1, 2):
            client.send(infer("patient"))
            wait_for_queue(daemon, "patient", length)
            assert daemon.client.infer("bounded", {"x": image()}).info["batch"] == 1
        client.send(infer("patient"))
        assert [reply["info"]["batch"] for reply in collect(client, 3).values()] == [3] * 3
        assert client.explain("patient", {"x": image()})["ok"]
        assert client.infer("brief", {"x": image()}).info["queue_us"] >= 30000


def test_a_stop_does_not_wait_for_a_delay(serve):
    daemon = serve({"echo": echo_model(), "echo.ini": b"max_delay_us = 60000000"})
    client = daemon.connect()
    client.send(infer("echo"))
    wait_for_queue(daemon, "echo", 1)
    daemon.process.terminate()
    assert client.receive()[1]["ok"]
    assert daemon.process.wait(60) == 0


def test_max_shape_bounds_each_axis(daemon):
    client, x = daemon.client, random(40, 3, 8, 16)
    assert np.array_equal(client.infer("bounded", {"x": x}).output, x)
    with pytest.raises(OpdError, match=r"too_large: .* 9 on axis 2; the limit is 8 .*max_shape"):
        client.infer("bounded", {"x": random(1, 3, 9, 1)})
    with pytest.raises(OpdError, match=r"too_large: .* 17 on axis 3"):
        client.explain("bounded", {"x": outline([1, 3, 8, 17])})
    assert client.infer("pair", {"b": random(1, 1), "a": random(4, 99)}).output.shape == (4, 99)
    with pytest.raises(OpdError, match=r'too_large: input "a"'):
        client.infer("pair", {"b": random(1, 1), "a": random(5, 1)})


def test_the_limit_on_empty_samples_is_stated(daemon):
    limit = daemon.client.call("describe")["limits"]["max_empty_samples"]
    with pytest.raises(OpdError, match=f"too_large: .* empty samples; the limit is {limit}"):
        daemon.client.infer("bounded", {"x": np.zeros((limit + 1, 3, 0, 4), np.float32)})


@pytest.mark.parametrize(("index", "line"), list(enumerate(BAD_SETTINGS)))
def test_shapes_that_do_not_fit_fail_the_model(daemon, index, line):
    with pytest.raises(OpdError, match=f"unavailable: .*{BAD_SETTINGS[line]}"):
        daemon.client.infer(f"bad{index}", {"x": image()})


def test_a_model_is_ready_only_after_its_warmup_shapes_have_run(serve, faults):
    """On zeros the door lets the default width of 224 pass, and stops any other."""
    (gate,) = (each.s for each in faults.gated.graph.node[0].attribute)
    nodes = [
        node("Shape", "x", "width", start=3),
        node("Cast", "width", "real", to=1),
        node("Sub", "real usual", "excess"),
        node("Add", "x excess", "sum"),
        node("Door", "sum", "y", domain=DOMAIN, path=gate),
    ]
    usual = {"usual": np.array([224], np.float32)}
    model = make_model(nodes, {"x": IMAGES}, {"y": IMAGES}, constants=usual)
    models = {"net": model, "net.ini": b"warmup_shapes = 1x3x2x224, 2x3x5x7"}
    faults.shut()
    try:
        client = serve(models, faults.flags, wait=False).client
        faults.wait_for_entry()
        assert client.call("health")["loading"] == 1
    finally:
        faults.open()
    wait_until(lambda: client.call("health")["ready"])


def test_a_greedy_connection_makes_room_and_takes_turns(daemon, faults):
    with daemon.connect() as greedy, daemon.connect() as polite:
        faults.occupy(greedy)
        ids = [greedy.send(infer("narrow", image(samples=2))) for _ in range(5)]
        wait_for_queue(daemon, "narrow", 5)
        polite.send(infer("narrow", image(samples=2)))
        with pytest.raises(OpdError, match=r"overloaded: .* more than its share"):
            checked(collect(greedy, 1)[ids.pop()])
        faults.open()
        waited = checked(polite.receive()[1])["info"]["queue_us"]
        replies = collect(greedy, 5)
        assert all(replies[each]["info"]["queue_us"] > waited for each in ids[1:])


def test_a_frame_for_a_full_queue_is_refused_by_its_first_bytes(daemon, faults):
    with daemon.connect() as client:
        faults.occupy(client)
        for _ in range(5):
            client.send(infer("narrow"))
        failures = counters(daemon, "narrow")["failures"]
        frame = client.frame(infer("narrow", image(side=200), outputs=["y"], version=1))
        client.socket.sendall(frame[:3000])
        assert client.receive()[1]["error"]["code"] == "overloaded"
        assert counters(daemon, "narrow")["failures"] == failures + 1
        client.socket.sendall(frame[3000:])

        # A key after the inputs could name another queue, so this one is read.
        late = encode("infer", model="narrow", inputs={"x": image(side=200)}, version=7)
        with pytest.raises(OpdError, match="not_found"):
            client.exchange(late)
        faults.open()
        assert all(reply["ok"] for reply in collect(client, 6).values())


def test_one_connection_gets_only_its_share_of_the_budget(daemon, faults):
    x = image(side=280)
    with daemon.connect() as greedy, daemon.connect() as polite:
        faults.occupy(greedy)
        for _ in range(20):
            greedy.send(infer("gated", x))
        refusals = sync(greedy)
        assert all("its share" in reply["error"]["message"] for reply in refusals)
        assert BUDGET / 5 < (20 - len(refusals)) * x.nbytes < BUDGET / 2
        polite.send(infer("gated", x))
        assert sync(polite) == []
        faults.open()
        assert np.array_equal(Result(checked(polite.receive()[1])).output, x)
        assert greedy.receive()[1]["ok"]


def test_unread_replies_count_against_their_own_connection(daemon):
    wide = {"dtype": "float32", "shape": [1, 3, 400, 400], "strides": [0] * 4}
    request = infer("gated", {**wide, "data": struct.pack("f", 7)})
    with daemon.connect() as deaf:
        answered = counters(daemon, "gated")["requests"]
        for _ in range(20):
            deaf.send(request)
        wait_until(lambda: counters(daemon, "gated")["requests"] == answered + 20)
        assert BUDGET / 4 < daemon.client.call("stats")["memory_bytes"] < BUDGET * 2 / 3
        assert np.all(Result(daemon.client.exchange(request)).output == 7)
        replies = collect(deaf, 20).values()
        assert {r["ok"] or r["error"]["code"] for r in replies} == {True, "overloaded"}


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
@pytest.mark.parametrize("shuts_first", [False, True])
def test_work_is_dropped_when_its_client_closes(daemon, faults, scheme, shuts_first):
    url = re.search(rf"listening on ({scheme}://\S+)", daemon.log)[1]
    with daemon.connect() as holder, Client(url) as stayer:
        faults.occupy(holder)
        ids = [stayer.send(infer("narrow", image(seed))) for seed in range(2)]
        stayer.socket.shutdown(socket.SHUT_WR)
        with Client(url) as leaver:
            leaver.send(infer("narrow"))
            if shuts_first:
                leaver.socket.shutdown(socket.SHUT_WR)
            wait_for_queue(daemon, "narrow", 3)
        wait_for_queue(daemon, "narrow", 2)
        faults.open()
        replies = collect(stayer, 2)
        for seed, request_id in enumerate(ids):
            assert np.array_equal(Result(checked(replies[request_id])).output, image(seed))
        assert stayer.socket.recv(1) == b""


def test_a_client_that_trickles_is_closed_and_holds_up_nobody(serve):
    daemon = serve({"echo": echo_model()}, ["--stall-timeout-ms", 200])
    slow = daemon.connect()
    rest = iter(slow.frame(infer("echo", image(side=100))))

    def is_closed():
        with contextlib.suppress(ConnectionError):
            slow.socket.sendall(bytes([next(rest)]))
        assert daemon.client.infer("echo", {"x": image()}).reply["ok"]
        return daemon.client.call("stats")["connections"] == 1

    wait_until(is_closed)


def test_bench_in_a_closed_loop(daemon):
    before = counters(daemon, "patient")["requests"]
    words = ["bench", "patient", "--shape", "1x3x4x4", "--warmup", 0, "--concurrency", 3]
    load = daemon.opctl_json(*words, "--runs", 30)["load"]
    assert counters(daemon, "patient")["requests"] == before + 30
    assert (load["sent"], load["connections"], load["rate"]) == (30, 3, None)
    assert load["batches"] == [{"batch": 3, "requests": 30}]
    assert load["throughput"] == pytest.approx(30 / load["seconds"])
    ok = load["outcomes"]["ok"]
    assert 0 < ok["p50_us"] <= ok["p99_us"] <= ok["p999_us"] == ok["max_us"]
    assert re.search(r"3-4 +6 +100.0%", daemon.opctl(*words, "--runs", 6).stdout)


def test_bench_in_an_open_loop_sends_whatever_comes_back(daemon, faults):
    with daemon.connect() as holder:
        faults.occupy(holder)
        words = ["bench", "narrow", "--shape", "1x3x4x4", "--warmup", 0, "--connections", 1]
        load = daemon.opctl_json(*words, "--rate", 2000, "--runs", 20, "--timeout", 1)["load"]
    counts = {code: outcome["count"] for code, outcome in load["outcomes"].items()}
    assert counts == {"overloaded": 15, "deadline_exceeded": 5}
    assert (load["throughput"], load["unsent"], load["batches"]) == (0, 0, [])
    assert "max_queue" in load["outcomes"]["overloaded"]["message"]


def test_bench_times_an_open_loop_from_the_intended_send(daemon):
    """All are due at once, so the last one's latency is the length of the whole run."""
    words = ["bench", "bounded", "--shape", "1x3x4x4", "--rate", 10_000_000, "--runs", 200]
    load = daemon.opctl_json(*words)["load"]
    assert load["outcomes"]["ok"]["max_us"] == pytest.approx(load["seconds"] * 1e6, abs=25)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rate", 5, "--concurrency", 5], "give one of them"),
        (["--rate", 0], "--rate is .0."),
        (["--rate", "nan"], "--rate is .nan."),
        (["--duration", 1], "need --concurrency or --rate"),
        (["--concurrency", 2, "--compare-formats"], "one request at a time"),
    ],
)
def test_bench_refuses_options_that_do_not_go_together(daemon, words, message):
    done = daemon.opctl("bench", "bounded", *words, check=False)
    assert done.returncode == 2
    assert re.search(message, done.stderr)


@pytest.mark.parametrize("header", ["84", "de0004", "df00000004"])
@pytest.mark.parametrize("method", ["infer", "run_op"])
def test_a_full_queue_refuses_by_the_first_bytes(serve, tmp_path, method, header):
    """Clients write a map's count in any of msgpack's three forms."""
    faults = Faults(tmp_path)
    daemon = serve({"gated": faults.gated}, [*faults.flags, "--max-queue", 1])
    x = image(side=100)
    fields = {"model": "gated", "inputs": {"x": x}}
    message = encode(method, **(fields if method == "infer" else {"op": "Relu", "inputs": [x]}))
    assert message[0] == 0x84
    faults.occupy(daemon.client)
    daemon.client.send(message)
    daemon.client.call("health")
    late = daemon.connect()
    late.socket.sendall(late.frame(bytes.fromhex(header) + message[1:])[:4096])
    assert late.receive()[1]["error"]["code"] == "overloaded"
    faults.open()
