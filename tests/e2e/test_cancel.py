"""Work that nobody awaits stops: after `cancel`, a deadline, or a client's leaving."""

import asyncio
import os
import signal
import struct
import sys
import threading
import time
from contextlib import suppress

import msgpack
import numpy as np
import pytest

import opd
from support import web
from support.client import FIRST_ID, OpdError, Result, checked, encode
from support.daemon import Daemon, wait_until
from support.faults import DOMAIN, POISON, Faults, echo_model, image
from support.graphs import node

IN_FLIGHT = 4
FATAL = np.concatenate([image(samples=399, side=1), np.full((1, 3, 1, 1), POISON, np.float32)])
"""The model `long` takes ten seconds to reach the last sample, which crashes its worker."""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared(faults):
    long = echo_model(
        faults.gated.graph.node[0],
        node("Nap", "passed", "rested", domain=DOMAIN),
        node("Trap", "rested", "y", domain=DOMAIN),
    )
    flags = [*faults.flags, *web.FLAGS, "--threads", 1, "--max-in-flight", IN_FLIGHT]
    with Daemon({"gated": faults.gated, "long": long}, [*flags, "--max-batch", 1]) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared, faults):
    """The gate starts shut. Afterwards, every job must end without a crash."""
    faults.shut()
    yield shared
    faults.open()
    wait_until(lambda: shared.client.call("stats")["memory_bytes"] < 8192)
    assert shared.client.call("stats")["workers"][0]["restarts"] == 0


def infer(model, x, **options):
    return encode("infer", model=model, **options, inputs={"x": x})


def counters(daemon, name):
    return next(model for model in daemon.client.call("stats")["models"] if model["name"] == name)


def cancel(client, *ids):
    """Checks that these requests, and then `cancel`, get their replies."""
    own = client.send(encode("cancel", ids=ids))
    replies = dict(client.receive() for _ in ids)
    codes = {number: reply["error"]["code"] for number, reply in replies.items()}
    assert codes == dict.fromkeys(ids, "cancelled")
    assert client.receive() == (own, {"v": 1, "ok": True, "cancelled": len(ids)})


def test_cancel_stops_requests_that_run_or_wait_on_a_full_connection(daemon, faults):
    assert "cancel" in daemon.client.call("describe")["features"]
    client, before = daemon.connect(), counters(daemon, "long")
    running = client.send(infer("long", FATAL))
    faults.wait_for_entry()
    waiting = [client.send(infer("long", FATAL)) for _ in range(IN_FLIGHT - 2)]
    kept = client.send(infer("long", image()))
    with pytest.raises(OpdError, match="max-in-flight"):
        client.infer("long", {"x": image()})
    cancel(client, running, *waiting)
    faults.open()
    number, reply = client.receive()
    assert number == kept and np.array_equal(Result(checked(reply)).output, image())
    assert client.call("cancel", ids=[running, kept])["cancelled"] == 0
    after = counters(daemon, "long")
    assert after["outcomes"]["cancelled"] - before["outcomes"].get("cancelled", 0) == IN_FLIGHT - 1
    assert after["failures"] - before["failures"] == 1


def test_cancel_reaches_no_other_connection_or_route(daemon, faults):
    client = daemon.connect()
    number = faults.occupy(client)
    assert daemon.connect().call("cancel", ids=[number])["cancelled"] == 0
    route = struct.pack(">I", FIRST_ID)
    client.socket.sendall(client.frame(route + encode("cancel", ids=[number]), request_id=7))
    size = struct.unpack(">BQ", client.read(9))[1]
    assert msgpack.unpackb(client.read(size)[8:])["cancelled"] == 0
    faults.open()
    assert client.receive()[1]["ok"]


def test_cancel_needs_no_token_and_no_room_in_the_budget(serve, tmp_path):
    faults, token = Faults(tmp_path), "0123456789abcdef"
    (tmp_path / "token").write_text(token)
    flags = [*faults.flags, "--token-file", tmp_path / "token"]
    flags += ["--max-memory-bytes", "1M", "--max-message-bytes", "256K"]
    client = serve({"gated": faults.gated}, flags).connect()
    faults.shut()
    ids = [client.send(infer("gated", image(), token=token)) for _ in range(200)]
    probe, refusals = client.send(encode("health")), {}
    while (answer := client.receive())[0] != probe:
        refusals[answer[0]] = answer[1]["error"]["message"]
    assert "--max-memory-bytes" in refusals[ids[-1]]
    cancel(client, *(number for number in ids if number not in refusals))
    faults.open()


@pytest.mark.parametrize("ids", [None, FIRST_ID, [1], [1 << 32], [-1], ["x"], [FIRST_ID] * 1025])
def test_cancel_refuses_what_is_no_list_of_ids(shared, ids):
    with pytest.raises(OpdError, match=r"(invalid_argument|too_large): .*ids"):
        shared.client.call("cancel", ids=ids)


def test_a_deadline_stops_a_running_request(daemon):
    with pytest.raises(OpdError, match="deadline_exceeded"):
        daemon.connect().infer("long", {"x": FATAL}, timeout_ms=50)


def test_work_stops_when_a_native_client_leaves(daemon, faults):
    with daemon.connect() as client:
        client.send(infer("long", FATAL))
        faults.wait_for_entry()


def test_work_stops_when_an_http_client_leaves(daemon, faults):
    x = {"name": "x", "datatype": "FP32", "shape": FATAL.shape, "data": FATAL.ravel().tolist()}
    with web.Web(daemon).send("POST", "/v2/models/long/infer", {"inputs": [x]}):
        faults.wait_for_entry()


def test_a_cancelled_asyncio_call_stops_although_its_connection_stays(daemon, faults):
    async def run():
        async with opd.AsyncClient(daemon.url) as client:
            call = asyncio.create_task(client.infer("long", {"x": FATAL}))
            await asyncio.to_thread(faults.wait_for_entry)
            call.cancel()
            with suppress(asyncio.CancelledError):
                await call
            return await client.stats()

    before = counters(daemon, "long")["outcomes"].get("cancelled", 0)
    (after,) = [model for model in asyncio.run(run())["models"] if model["name"] == "long"]
    assert after["outcomes"]["cancelled"] == before + 1


def test_an_interrupted_blocking_call_stops_although_its_socket_is_shared(daemon, faults):
    def interrupt():
        main = threading.main_thread().ident
        faults.wait_for_entry()
        # On a busy machine the request can start to run before its sender is back from sending.
        wait_until(lambda: sys._current_frames()[main].f_code.co_name == "_receive")
        time.sleep(0.05)
        signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    before = counters(daemon, "long")["outcomes"].get("cancelled", 0)
    with opd.Client(daemon.url) as client:
        client.health()
        copy = os.dup(client._idle[0][1]._socket.fileno())  # as a fork leaves one
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                client.infer("long", {"x": FATAL})
            wait_until(lambda: counters(daemon, "long")["outcomes"].get("cancelled", 0) > before)
        finally:
            os.close(copy)
            signal.signal(signal.SIGUSR1, previous)
