"""Jobs that pass one another in one worker, and loads that do."""

import struct
import time

import numpy as np
import pytest

from support.client import OpdError, Result, checked, encode
from support.daemon import Daemon, wait_until
from support.faults import DOMAIN, POISON, Faults, echo_model, image
from support.graphs import make_model, node, random

LAYERS = make_model(
    [node("Conv", "x w", "a"), node("Softmax", "a", "b"), node("Conv", "b w", "y")],
    {"x": ["N", 16, 24, 24]},
    constants={"w": random(16, 16, 3, 3)},
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    models = {
        "slow": faults.slow,
        "slow.ini": b"max_batch = 1\nmax_run_ms = 500",
        "gated": faults.warm_gated,
        "walled": faults.walled,
        "trap": faults.gated,
        "echo": echo_model(),
        "layers": LAYERS,
        "layers.ini": b"max_batch = 1",
    }
    with Daemon(models, [*faults.flags, "--threads", 2, "--watch=false"]) as daemon:
        yield daemon, faults


@pytest.fixture
def daemon(shared):
    return shared[0]


@pytest.fixture
def faults(shared):
    yield shared[1]
    shared[1].open()


def worker(daemon):
    return daemon.client.call("stats")["workers"][0]


def start(daemon, client, message):
    """Returns the request's id once the worker has it."""
    jobs = worker(daemon)["jobs"]
    request_id = client.send(message)
    wait_until(lambda: worker(daemon)["jobs"] > jobs)
    return request_id


def infer(model, x, **options):
    return encode("infer", model=model, **options, inputs={"x": x})


def output(client, request_id):
    answered, reply = client.receive()
    assert answered == request_id
    return Result(checked(reply)).output


def broadcast(*shape):
    return {"dtype": "float32", "shape": shape, "strides": [0] * 4, "data": struct.pack("f", 1)}


@pytest.mark.parametrize(("model", "priority"), [("echo", 0), ("slow", 0), ("slow", 1)])
def test_a_short_or_urgent_request_passes_a_long_one(daemon, model, priority):
    with daemon.connect() as client:
        start(daemon, client, infer("slow", image(samples=4000)))
        short = client.send(infer(model, image(1), priority=priority))
        assert np.array_equal(output(client, short), image(1))


def test_a_low_priority_does_not_starve(daemon):
    with daemon.connect() as client:
        low = start(daemon, client, infer("slow", image(samples=3)))
        client.send(infer("slow", image(samples=4000), priority=1))
        assert np.array_equal(output(client, low), image(samples=3))


def test_the_clock_of_a_paused_job_stands_still(daemon, faults):
    restarts, x = worker(daemon)["restarts"], image(samples=12)
    with daemon.connect() as client, daemon.connect() as urgent:
        faults.shut()
        long = start(daemon, client, infer("slow", x))
        urgent.send(infer("gated", image(), priority=1))
        faults.wait_for_entry()
        time.sleep(0.6)
        faults.open()
        assert np.array_equal(output(client, long), x)
    assert worker(daemon)["restarts"] == restarts


def test_a_paused_job_outlives_both_crashes_of_another(daemon):
    x = image(samples=12)
    with daemon.connect() as client:
        long = start(daemon, client, infer("slow", x))
        with pytest.raises(OpdError, match="worker_crashed"):
            daemon.client.infer("trap", {"x": np.full_like(image(), POISON)}, priority=1)
        assert np.array_equal(output(client, long), x)


@pytest.mark.parametrize("plugin", ["simd", "reference"])
def test_one_long_step_pauses_and_is_cancelled(daemon, plugin):
    inputs = [broadcast(1, 32, 400, 400), broadcast(32, 32, 31, 31)]
    with daemon.connect() as client:
        start(daemon, client, encode("run_op", op="Conv", plugin=plugin, inputs=inputs))
        for seed in range(20):
            assert np.array_equal(
                output(client, client.send(infer("echo", image(seed)))), image(seed)
            )
    wait_until(lambda: daemon.client.call("stats")["memory_bytes"] < 8192)


def test_a_request_runs_beside_a_long_step_that_cannot_pause(daemon, faults):
    with daemon.connect() as client:
        long = faults.occupy(client, "walled")
        for seed in range(3):
            short = client.send(infer("echo", image(seed), priority=1))
            assert np.array_equal(output(client, short), image(seed))
        faults.open()
        assert np.array_equal(output(client, long), image())


def test_an_operator_outlives_its_place_in_the_cache(daemon, faults):
    def operator(name, path, **options):
        return encode(
            "run_op", op=name, domain=DOMAIN, attrs={"path": path}, **options, inputs=[image()]
        )

    restarts = worker(daemon)["restarts"]
    with daemon.connect() as client:
        faults.shut()
        held = client.send(operator("Wall", str(faults.gate)))
        faults.wait_for_entry()
        checked(daemon.client.exchange(operator("Door", "x" * (3 << 20), priority=1)))
        faults.open()
        assert np.array_equal(output(client, held), image())
    assert worker(daemon)["restarts"] == restarts


def test_an_operator_that_could_never_end_in_time_is_refused(serve):
    client = serve({}, ["--max-run-ms", 1000]).client
    inputs = [broadcast(1, 32, 1024, 1024), broadcast(32, 32, 63, 63)]
    with pytest.raises(OpdError, match=r"too_large: .* would run for .* 1000 \(--max-run-ms\)"):
        client.call("run_op", op="Conv", inputs=inputs)


def test_jobs_side_by_side_give_the_bits_of_a_lone_one(daemon, faults):
    inputs = [random(1, 16, 24, 24, seed=seed) for seed in range(4)]
    alone = [daemon.client.infer("layers", {"x": x}).output for x in inputs]
    with daemon.connect() as client:
        faults.occupy(client)
        seeds = {client.send(infer("layers", inputs[i % 4])): i % 4 for i in range(48)}
        faults.open()
        replies = dict(client.receive() for _ in range(49))
    for request_id, seed in seeds.items():
        assert np.array_equal(Result(checked(replies[request_id])).output, alone[seed])


def test_a_load_passes_a_slow_one(daemon, faults):
    (daemon.models / "stuck.onnx").write_bytes(faults.gated.SerializeToString())
    with daemon.connect() as client:
        faults.shut()
        client.send(encode("load", model="stuck"))
        faults.wait_for_entry()
        (daemon.models / "quick.onnx").write_bytes(echo_model().SerializeToString())
        daemon.client.call("load", model="quick")
        assert np.array_equal(daemon.client.infer("quick", {"x": image()}).output, image())
        faults.open()
        assert client.receive()[1]["ok"]
