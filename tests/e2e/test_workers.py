"""Workers that crash, hang or are replaced, and the plugins and models that cause it."""

import os
import re
import shutil
import signal
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest

from support.client import OpdError, Result, checked, encode
from support.daemon import build_folder, is_running, wait_until
from support.faults import POISON, Faults, echo_model, image
from support.traffic import Traffic

PAIRS = b"max_batch = 2\nmax_delay_us = 60000000"


@pytest.fixture
def faults(tmp_path):
    made = Faults(tmp_path)
    yield made
    made.open()


def saboteurs(folder, *roles):
    for role in roles:
        shutil.copy(build_folder() / "tests/plugins/.libs/saboteur.so", folder / f"{role}.so")
    return ["--plugins", folder]


def workers(daemon):
    return daemon.client.call("stats")["workers"]


def model(daemon, name):
    return next(m for m in daemon.client.call("list_models")["models"] if m["name"] == name)


def plugins(daemon):
    listed = daemon.client.call("list_ops")["plugins"]
    return {plugin["name"].removesuffix(".so"): plugin for plugin in listed}


def reload(daemon):
    """Returns the reason if the old workers stayed."""
    count = daemon.client.call("stats")["reloads"]

    def finished():
        stats = daemon.client.call("stats")
        return stats["reloads"] > count and not stats["reloading"] and stats

    daemon.process.send_signal(signal.SIGHUP)
    stats = wait_until(finished)
    wait_until(lambda: not daemon.client.call("health")["loading"])
    return stats["reload_error"]


def echoes(daemon, name, **options):
    x = image(3, samples=2)
    return np.array_equal(daemon.client.infer(name, {"x": x}, **options).output, x)


# Plugins


def test_bad_plugins_are_listed_with_the_reason_and_the_rest_serve(serve, tmp_path):
    reasons = {
        "crashes": "signal 6",
        "crashes_when_opened": "signal 6",
        "exits": "exit status 7",
        "refuses": "not today",
        "other_abi": "ABI",
        "nonsense": "a kernel lacks",
        "empty": "",
    }
    flags = saboteurs(tmp_path, "harmless", *reasons)
    daemon = serve({"echo": echo_model()}, [*flags, "--workers", 2])
    listed = plugins(daemon)
    for role, words in reasons.items():
        assert not listed[role]["available"]
        assert words in listed[role]["reason"]
    assert listed["harmless"]["available"]
    assert echoes(daemon, "echo")


def test_a_plugin_that_hangs_is_left_out(serve, tmp_path):
    flags = [*saboteurs(tmp_path, "hangs"), "--start-timeout-ms", 2500]
    daemon = serve({"echo": echo_model()}, flags)
    assert "hung for 2500 ms" in plugins(daemon)["hangs"]["reason"]
    assert echoes(daemon, "echo")


def test_a_worker_that_hangs_in_a_plugin_dies_with_the_daemon(serve, tmp_path):
    daemon = serve({}, saboteurs(tmp_path, "hangs"), wait=False)
    pid = wait_until(lambda: workers(daemon)[0]["pid"])

    def has_opened_it():
        with open(f"/proc/{pid}/maps") as maps:
            return "hangs.so" in maps.read()

    wait_until(has_opened_it)
    daemon.process.kill()
    wait_until(lambda: not is_running(pid))
    daemon.stop(check=False)


# Hangs and crashes


def test_a_run_that_hangs_costs_only_its_request(serve, faults):
    models = {"gated": faults.warm_gated, "gated.ini": b"max_run_ms = 200", "echo": echo_model()}
    daemon = serve(models, faults.flags)
    client = daemon.connect()
    faults.occupy(client)
    assert echoes(daemon, "echo")
    with pytest.raises(OpdError, match=r"worker_crashed.*a hang of 200 ms \(max_run_ms\)"):
        checked(client.receive()[1])
    assert echoes(daemon, "echo")
    assert workers(daemon)[0]["restarts"] == 2


def test_each_part_of_a_split_request_has_the_time_of_a_run(serve, faults):
    settings = b"max_run_ms = 1000\nmax_batch = 1"
    daemon = serve({"slow": faults.slow, "slow.ini": settings}, faults.flags)
    x = image(samples=50)
    assert np.array_equal(daemon.client.infer("slow", {"x": x}).output, x)
    assert workers(daemon)[0]["restarts"] == 0


def test_a_hang_in_the_last_part_is_still_one(serve, faults):
    settings = b"max_run_ms = 200\nmax_batch = 1"
    daemon = serve({"gated": faults.warm_gated, "gated.ini": settings}, faults.flags)
    x = image(samples=1000)
    x[:-1] = 0
    faults.shut()
    with pytest.raises(OpdError, match=r"worker_crashed.*a hang of 200 ms"):
        daemon.client.infer("gated", {"x": x})


def test_a_load_that_hangs_fails_its_model_and_drops_no_request(serve, faults):
    flags = [*faults.flags, "--watch=false", "--load-timeout-ms", 1500]
    daemon = serve({"echo": echo_model()}, flags)
    (daemon.models / "stuck.onnx").write_bytes(faults.gated.SerializeToString())
    faults.shut()
    with Traffic(daemon, {"echo": image()}), pytest.raises(OpdError, match="a hang of 1500 ms"):
        daemon.client.call("load", model="stuck")
    assert daemon.client.call("health")["ready"]


def test_models_that_crash_at_load_fail_no_request_of_another(serve, faults):
    daemon = serve({"echo": echo_model()}, [*faults.flags, "--watch=false"])
    for name in ("one", "two"):
        (daemon.models / f"{name}.onnx").write_bytes(faults.mined.SerializeToString())
    with Traffic(daemon, {"echo": image(side=200)}, depth=8):
        replies = daemon.client.pipeline([encode("load", model=name) for name in ("one", "two")])
    assert all("signal 6" in reply["error"]["message"] for reply in replies)
    assert model(daemon, "echo")["state"] == "ready"


def test_a_request_whose_worker_is_killed_twice_is_unavailable(serve, faults):
    daemon = serve({"gated": faults.warm_gated}, faults.flags)
    client = daemon.connect()
    faults.occupy(client)
    os.kill(workers(daemon)[0]["pid"], signal.SIGKILL)
    faults.wait_for_entry()
    os.kill(workers(daemon)[0]["pid"], signal.SIGKILL)
    assert client.receive()[1]["error"]["code"] == "unavailable"


def test_kills_during_its_loads_do_not_fail_a_model_that_has_served(serve, faults):
    daemon = serve({"gated": faults.gated}, faults.flags)
    faults.shut()
    for _ in range(5):
        os.kill(workers(daemon)[0]["pid"], signal.SIGKILL)
        faults.wait_for_entry()
    faults.open()
    assert echoes(daemon, "gated")


def test_a_model_that_keeps_crashing_workers_cools_down(serve, faults):
    flags = [*faults.flags, "--cool-down-ms", 600000, "--watch=false"]
    daemon = serve({"gated": faults.gated, "gated.ini": PAIRS, "echo": echo_model()}, flags)
    crash_three_times(daemon)
    assert model(daemon, "gated")["state"] == "failed"
    with pytest.raises(OpdError, match=r"unavailable.*ended 6 workers.*--cool-down-ms"):
        echoes(daemon, "gated")
    assert echoes(daemon, "echo")
    daemon.client.call("load", model="gated")
    assert echoes(daemon, "gated")


def test_a_cool_down_fails_the_probe_of_its_model_alone(serve, faults):
    flags = [*faults.flags, "--cool-down-ms", 600000, "--http", "127.0.0.1:0"]
    daemon = serve({"gated": faults.gated, "gated.ini": PAIRS, "echo": echo_model()}, flags)
    port = int(re.search(r"127\.0\.0\.1:(\d+)", daemon.log)[1])

    def probe(path):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", f"/v2/{path}/ready")
            return connection.getresponse().status

    crash_three_times(daemon)
    assert echoes(daemon, "echo")
    assert [probe(path) for path in ("health", "models/echo", "models/gated")] == [200, 200, 400]
    assert not daemon.client.call("health")["ready"]


def test_a_cool_down_sends_requests_to_an_older_version(serve, faults):
    models = {"gated/1/model.onnx": echo_model(), "gated/2/model.onnx": faults.gated}
    daemon = serve(models, [*faults.flags, "--cool-down-ms", 600000])
    for _ in range(3):
        with pytest.raises(OpdError, match="worker_crashed"):
            daemon.client.infer("gated", {"x": np.full_like(image(), POISON)})
    assert daemon.client.infer("gated", {"x": image()}).info["version"] == 1


def test_a_deleted_state_folder_is_made_again(serve):
    daemon = serve({"echo": echo_model()})
    shutil.rmtree(daemon.folder / "state")
    os.kill(workers(daemon)[0]["pid"], signal.SIGKILL)
    assert echoes(daemon, "echo")
    shutil.rmtree(daemon.folder / "state")
    daemon.client.call("load", model="echo")
    assert echoes(daemon, "echo")
    assert daemon.log.count("was deleted") == 2


def test_a_cool_down_ends_and_spares_batch_mates(serve, faults):
    flags = [*faults.flags, "--cool-down-ms", 100]
    daemon = serve({"gated": faults.gated, "gated.ini": PAIRS}, flags)
    crash_three_times(daemon)
    wait_until(lambda: "has cooled down" in daemon.log)
    assert echoes(daemon, "gated")


def crash_three_times(daemon):
    images = [np.full_like(image(), POISON), image(1)]
    for _ in range(3):
        calls = [encode("infer", model="gated", inputs={"x": x}) for x in images]
        poisoned, innocent = daemon.client.pipeline(calls)
        assert poisoned["error"]["code"] == "worker_crashed"
        assert np.array_equal(Result(checked(innocent)).output, images[1])


# Sharing work


def test_work_goes_to_the_least_loaded_worker(serve):
    daemon = serve({"echo": echo_model()}, ["--workers", 3])
    wait_until(lambda: all(worker["models"] == 1 for worker in workers(daemon)))
    used = [daemon.client.infer("echo", {"x": image()}).info["worker"] for _ in range(3)]
    assert sorted(used) == [0, 1, 2]
    threads = sum(worker["threads"] for worker in workers(daemon))
    assert threads <= max(3, len(os.sched_getaffinity(0)))


def test_a_gpu_that_cannot_start_stops_nothing_and_is_never_stood_in_for(serve):
    models = {"echo": echo_model(), "pinned": echo_model(), "pinned.ini": b"device = cuda"}
    daemon = serve(models | {"odd": echo_model(), "odd.ini": b"device = tpu"}, ["--gpu", 99])
    assert daemon.client.infer("echo", {"x": image()}).info["device"] == "cpu"
    cpu, gpu = workers(daemon)
    assert (cpu["state"], gpu["state"], gpu["address"]) == ("ready", "down", "cuda:99")
    for name, options in (("echo", {"device": "cuda"}), ("pinned", {})):
        with pytest.raises(
            OpdError, match=r'unavailable.*device "cuda" is able to start'
        ) as caught:
            echoes(daemon, name, **options)
        assert gpu["error"] in str(caught.value)
    wait_until(lambda: workers(daemon)[1]["restarts"] >= 3)
    lines = [line for line in daemon.log.splitlines() if '"pinned"' not in line]
    assert sum(gpu["error"] in line for line in lines) == 1
    assert 'no worker has the device "tpu"' in model(daemon, "odd")["error"]
    assert plugins(daemon)["reference"]["available"]


def test_a_worker_that_keeps_trying_warns_of_a_broken_plugin_once(serve, tmp_path):
    (tmp_path / "broken.so").write_text("no library")
    daemon = serve(flags=["--gpu", 99, "--plugins", tmp_path])
    wait_until(lambda: workers(daemon)[1]["restarts"] >= 3)
    assert daemon.log.count("broken.so is unavailable") == len(workers(daemon))


# Reloading


@pytest.mark.parametrize("count", [1, 2])
def test_a_reload_brings_new_plugins_and_drops_no_request(serve, faults, tmp_path, count):
    folder = tmp_path / "later"
    folder.mkdir()
    models = {"echo": echo_model(), "gated": faults.gated}
    daemon = serve(models, ["--plugins", folder, "--workers", count])
    assert model(daemon, "gated")["state"] == "failed"
    before = workers(daemon)
    shutil.copy(faults.plugin, folder)
    saboteurs(folder, "crashes")
    with Traffic(daemon, {"echo": image()}, depth=4):
        assert reload(daemon) is None
        assert echoes(daemon, "gated")
        assert daemon.client.call("health")["ready"]
        assert not plugins(daemon)["crashes"]["available"]
        for old, new in zip(before, workers(daemon), strict=True):
            assert not is_running(old["pid"])
            assert (new["id"], new["state"], new["restarts"]) == (old["id"], "ready", 0)

        serving = [worker["pid"] for worker in workers(daemon)]
        (folder / "faults.so").unlink()
        (folder / "crashes.so").unlink()
        assert 'cannot load model "gated"' in reload(daemon)
        assert [worker["pid"] for worker in workers(daemon)] == serving
        assert echoes(daemon, "gated")

        daemon.client.call("unload", model="gated")
        assert reload(daemon) is None
        assert not {"faults", "crashes"} & set(plugins(daemon))


def test_a_replaced_worker_finishes_its_job(serve, faults):
    daemon = serve({"gated": faults.warm_gated}, faults.flags)
    old = workers(daemon)[0]["pid"]
    client = daemon.connect()
    faults.occupy(client)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: workers(daemon)[0]["pid"] != old)
    assert is_running(old)
    faults.open()
    assert client.receive()[1]["ok"]
    wait_until(lambda: not is_running(old))
    assert "ended with" not in daemon.log
