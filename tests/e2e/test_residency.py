"""Models past --max-model-bytes stay idle, and load on demand."""

import os
import random as chance
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.client import encode
from support.daemon import Daemon, wait_until
from support.faults import Faults, echo_model, image
from support.graphs import assert_close, make_model, node, random
from support.remote import Authority, RemoteWorker
from support.web import FLAGS, Web

SIDE = 512
X = random(1, SIDE)
WEIGHTS = {name: random(SIDE, SIDE, seed=seed + 1) for seed, name in enumerate("abcd")}


def product(weights):
    return make_model([node("MatMul", "x w", "y")], {"x": X}, constants={"w": weights})


MODELS = {name: product(weights) for name, weights in WEIGHTS.items()}


@pytest.fixture(scope="module")
def size():
    with Daemon({"a": MODELS["a"]}, ["--threads", 1]) as daemon:
        size = listed(daemon)["a"]["bytes"]
    assert WEIGHTS["a"].nbytes <= size < 3 * WEIGHTS["a"].nbytes
    return size


def room(count, size):
    return ["--threads", 1, "--max-model-bytes", int((count + 0.5) * size)]


def listed(daemon):
    return {model["name"]: model for model in daemon.client.call("list_models")["models"]}


def resident(daemon):
    return "".join(name for name, model in listed(daemon).items() if model["resident"])


def use(client, names):
    for name in names:
        assert_close(client.infer(name, {"x": X}).output, X @ WEIGHTS[name])


def test_the_least_recently_used_leaves(serve, size):
    daemon = serve(MODELS, room(2, size))
    assert len(resident(daemon)) == 2
    use(daemon.client, "abac")
    assert resident(daemon) == "ac"

    before = listed(daemon)
    assert (before["b"]["state"], before["b"]["bytes"]) == ("ready", 0)
    assert daemon.client.call("health")["ready"]
    description = daemon.client.call("describe", model="b")
    assert description["inputs"][0]["name"] == "x" and not description["resident"]
    assert listed(daemon) == before

    use(daemon.client, "b")
    after = listed(daemon)
    assert resident(daemon) == "bc"
    assert after["b"]["loads"] == before["b"]["loads"] + 1
    assert after["a"]["evictions"] == before["a"]["evictions"] + 1
    assert daemon.client.call("stats")["model_bytes"] == after["b"]["bytes"] + after["c"]["bytes"]
    assert "idle" in daemon.opctl("top", "--interval", 0.01).stdout


def test_http_shows_an_idle_model_as_ready(serve, size):
    web = Web(daemon := serve(MODELS, [*room(1, size), *FLAGS]))
    use(daemon.client, "ab")
    assert web.get("/v2/models/a/ready").status == 200
    assert web.get("/v2/models/a").json["inputs"][0]["name"] == "x"
    assert resident(daemon) == "b"
    page = web.get("/metrics").body.decode().splitlines()
    for name, model in listed(daemon).items():
        for key in ("resident", "bytes", "loads_total", "evictions_total"):
            value = int(model[key.removesuffix("_total")])
            assert f'opd_model_{key}{{model="{name}",version="1"}} {value}' in page


def test_plans_for_new_shapes_evict_nothing(serve):
    daemon = serve({"a": echo_model(), "b": echo_model()}, ["--max-model-bytes", "256K"])
    for side in range(1, 100):
        daemon.client.infer("a", {"x": image(side=side)})
    assert [model["evictions"] for model in listed(daemon).values()] == [0, 0]


def test_weights_for_new_shapes_count(serve):
    nodes, w = [node("Conv", "x w", "y", pads=[1] * 4)], random(64, 64, 3, 3)
    daemon = serve({"net": make_model(nodes, {"x": ["N", 64, "H", "W"]}, constants={"w": w})})
    before = listed(daemon)["net"]["bytes"]
    for side in (1, 64):
        daemon.client.infer("net", {"x": random(1, 64, side, side)})
    assert listed(daemon)["net"]["bytes"] >= before + w.nbytes


def test_a_slow_first_load_holds_up_no_request(serve, tmp_path):
    faults = Faults(tmp_path)
    daemon = serve({"a": MODELS["a"]}, [*faults.flags, "--max-model-bytes", 1, "--watch=false"])
    (daemon.models / "stuck.onnx").write_bytes(faults.gated.SerializeToString())
    faults.shut()
    (loader := daemon.connect()).send(encode("load", model="stuck"))
    faults.wait_for_entry()
    assert not listed(daemon)["a"]["resident"]
    use(daemon.client, "a")
    faults.open()
    assert loader.receive()[1]["ok"]


def test_a_pinned_model_stays_and_one_past_the_budget_serves(serve):
    daemon = serve({**MODELS, "b.ini": b"pinned = true"}, ["--threads", 1, "--max-model-bytes", 1])
    use(daemon.client, "acdac")
    assert resident(daemon) == "bc"
    assert (listed(daemon)["b"]["loads"], listed(daemon)["b"]["evictions"]) == (1, 0)


def test_it_wakes_as_the_same_model(serve, size):
    daemon = serve(MODELS, [*room(1, size), "--watch=false"])
    before = daemon.client.infer("a", {"x": X}).output
    use(daemon.client, "b")
    (daemon.models / "a.onnx").write_bytes(MODELS["d"].SerializeToString())
    assert daemon.client.infer("a", {"x": X}).output.tobytes() == before.tobytes()

    daemon.client.call("load", model="a")
    assert_close(daemon.client.infer("a", {"x": X}).output, X @ WEIGHTS["d"])
    use(daemon.client, "b")
    daemon.client.call("unload", model="a")
    assert list(listed(daemon)) == ["b", "c", "d"]


@pytest.mark.parametrize("stopping", [False, True])
def test_a_running_job_ends_before_its_model_leaves(serve, tmp_path, stopping):
    faults = Faults(tmp_path)
    models = {"a": MODELS["a"], "gated": faults.warm_gated}
    daemon = serve(models, [*faults.flags, "--max-model-bytes", 1])
    holder, waiter = daemon.connect(), daemon.connect()
    daemon.client.infer("gated", {"x": image()})
    faults.occupy(holder)
    waiter.send(encode("infer", model="a", inputs={"x": X}))
    wait_until(lambda: not resident(daemon))
    assert listed(daemon)["gated"]["bytes"] > 0 == listed(daemon)["a"]["bytes"]
    if stopping:
        daemon.process.terminate()
    faults.open()
    assert holder.receive()[1]["ok"] and waiter.receive()[1]["ok"]


@pytest.mark.parametrize("workers", [1, 2])
def test_all_are_served_within_the_budget_through_a_kill_and_a_reload(serve, size, workers):
    flags = room(2, size)
    daemon = serve(MODELS, [*flags, "--workers", workers])
    orders = [chance.Random(seed).choices("abcd", k=40) for seed in range(3)] + ["a" * 200]
    with ThreadPoolExecutor(len(orders)) as pool:
        clients = [pool.submit(use, daemon.connect(), order) for order in orders]
        os.kill(daemon.client.call("stats")["workers"][0]["pid"], signal.SIGKILL)
        while not all(client.done() for client in clients):
            assert daemon.client.call("stats")["model_bytes"] <= flags[-1]
        for client in clients:
            client.result()

    daemon.process.send_signal(signal.SIGHUP)
    use(daemon.client, "abcd")
    wait_until(lambda: (s := daemon.client.call("stats"))["reloads"] and not s["reloading"])
    use(daemon.client, "abcd")
    stats = daemon.client.call("stats")
    assert stats["reload_error"] is None and stats["model_bytes"] <= flags[-1]


def test_a_remote_worker_is_outside_the_budget(serve, size, tmp_path):
    authority = Authority(tmp_path / "tls")
    with RemoteWorker(tmp_path / "worker", authority.worker_flags()) as worker:
        daemon = serve(MODELS, [*room(1, size), *authority.daemon_flags(worker.url)])
        wait_until(lambda: daemon.client.call("stats")["workers"][1]["models"] == len(MODELS))
        use(daemon.client, "abcdabcd")
        assert resident(daemon) == "abcd"
        assert daemon.client.call("stats")["model_bytes"] < 2 * size
