"""However a model's files are copied, every answer is the old model's or the new one's."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

from support.client import OpdError, encode
from support.daemon import Daemon, wait_until
from support.faults import Faults
from support.folder import X, adder, answer, listed, put, states
from support.graphs import make_model, node

SETTLE = 1.0
FLAGS = ["--settle-ms", int(SETTLE * 1000)]
NOBODY = 65534
WITHOUT_LEASES = ["setpriv", "--bounding-set=-lease"]


def graph(bias, location):
    """Answers X with the mean of the weights in `location`, plus the bias."""
    nodes = [node("ReduceMean", "w", "m"), node("Add", "x m", "t"), node("Add", "t b", "y")]
    model = make_model(
        nodes, {"x": ["N", 4]}, constants={"w": np.zeros(4096, np.float32), "b": np.float32(bias)}
    )
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def weights(value):
    return np.full(4096, value, np.float32).tobytes()


def answers_during(daemon, names, seconds):
    seen = {name: set() for name in names}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name in names:
            seen[name].add(answer(daemon, name))
        time.sleep(0.02)
    return seen


def stall(stack, path, content, mode="r+b"):
    """Writes the first half at full size. The rest follows when the stack is left."""
    file = stack.enter_context(path.open(mode, buffering=0))
    os.fchown(file.fileno(), NOBODY if os.geteuid() == 0 else -1, -1)
    file.truncate(len(content))
    file.write(content[: len(content) // 2])
    stack.callback(file.write, content[len(content) // 2 :])


@pytest.mark.parametrize("launcher", [[], WITHOUT_LEASES], ids=["leases", "inotify"])
def test_a_stalled_copy_is_not_served(serve, tmp_path, launcher):
    """Only a file's owner and root may ask the kernel for writers; the service has only inotify."""
    if launcher and (os.geteuid() != 0 or subprocess.run([*launcher, "true"]).returncode):
        pytest.skip("needs root, to give files away")
    daemon = serve({}, FLAGS, launcher=launcher)
    models = daemon.models
    data = {
        "usual": models / "usual.onnx.data",
        "presized": models / "presized.onnx_data",
        "odd": models / "weights.bin",
        "deep": models / "store/a/b/c/deep.bin",
        "linked": tmp_path / "linked.bin",
        "versioned": models / "versioned/1/w.bin",
        "synced": models / "synced.onnx.data",
    }
    paths = {name: models / f"{name}.onnx" for name in data}
    paths |= {"linked": tmp_path / "m.onnx", "versioned": models / "versioned/1/model.onnx"}
    for name, path in paths.items():
        put(data[name], weights(1))
        put(path, graph(0, str(data[name].relative_to(path.parent))))
    (models / "linked.onnx").symlink_to(paths["linked"])
    put(models / "set.onnx", adder(0))
    put(models / "set.ini", b"[output]\npostprocess = softmax\n")
    for name in (*data, "set"):
        daemon.client.call("load", model=name)
    old = dict.fromkeys(data, 1) | {"set": 0.25, "new": "not_found"}
    new = dict.fromkeys(data, 3) | {"set": 0.5, "new": 3, "synced": 103}
    answers_during(daemon, old, 0.6)

    with ExitStack() as stack:
        for name in data.keys() - {"synced"}:
            stall(stack, data[name], weights(3), "wb" if name == "presized" else "r+b")
        put(paths["synced"], graph(100, "synced.onnx.data"))
        stack.callback((models / ".synced.onnx.data.Ab12Cd").rename, data["synced"])
        stall(stack, models / ".synced.onnx.data.Ab12Cd", weights(3), "wb")
        put(models / "new.onnx", graph(0, "new.onnx.data"))
        stall(stack, models / "new.onnx.data", weights(3), "wb")
        settings = stack.enter_context((models / "set.ini").open("w"))
        os.fchown(settings.fileno(), NOBODY if os.geteuid() == 0 else -1, -1)
        stack.callback(settings.write, "[output]\npostprocess = sigmoid\n")
        seen = answers_during(daemon, old, SETTLE + 1.2)
        assert seen == {name: {value} for name, value in old.items()}
        for name in ("usual", "odd", "set", "synced"):
            with pytest.raises(OpdError, match="still open for writing"):
                daemon.client.call("load", model=name)
            assert answer(daemon, name) == old[name]

    def has_arrived(name):
        value = answer(daemon, name)
        assert value in (old[name], new[name]) or (name, value) == ("new", "unavailable")
        return value == new[name]

    wait_until(lambda: sum(map(has_arrived, new)) == len(new))


@pytest.mark.parametrize("launcher", [[], WITHOUT_LEASES], ids=["leases", "inotify"])
def test_a_writer_through_a_memory_map_is_awaited_even_beside_a_reader(serve, launcher):
    if launcher and (os.geteuid() != 0 or subprocess.run([*launcher, "true"]).returncode):
        pytest.skip("needs root, to give files away")
    files = {"m.onnx": graph(0, "m.onnx.data"), "m.onnx.data": weights(1)}
    daemon = serve(files, ["--settle-ms", 100], launcher=launcher)
    data = daemon.models / "m.onnx.data"
    os.chown(data, NOBODY if launcher else -1, -1)
    answers_during(daemon, "m", 1.5)
    with data.open("rb"):
        mapped = np.memmap(data, np.float32, "r+")
        mapped[:2048] = 3
        put(daemon.models / "other.onnx", adder(0))  # wakes the watch
        assert answers_during(daemon, "m", 1.5) == {"m": {1}}
        mapped[2048:] = 3
        del mapped
        assert wait_until(lambda: {answer(daemon, "m")} - {1}) == {3}


def test_writers_that_inotify_cannot_tell_from_readers_or_missed_are_awaited(serve, tmp_path):
    if os.geteuid() != 0 or subprocess.run([*WITHOUT_LEASES, "true"]).returncode:
        pytest.skip("needs root, to give files away")
    files = {"slow.onnx": graph(0, "w.bin"), "./w.bin": weights(1), "new/1/model.onnx": adder(1)}
    daemon = serve(files, ["--settle-ms", 400], launcher=WITHOUT_LEASES)
    os.chown(daemon.models / "w.bin", NOBODY, -1)
    answers_during(daemon, [], 1.5)
    with ExitStack() as stack:
        # rsync --inplace opens the next file long before its first block arrives.
        put(daemon.models / "slow.onnx", graph(100, "w.bin"))
        stack.callback(stack.enter_context((daemon.models / "w.bin").open("r+b")).write, weights(3))
        put(tmp_path / "2/model.onnx", graph(100, "w.bin"))
        stall(stack, tmp_path / "2/w.bin", weights(3), "wb")
        (daemon.models / "new/2").symlink_to(tmp_path / "2")
        assert answers_during(daemon, ["slow", "new"], 1.5) == {"slow": {1}, "new": {1}}
    for name in ("slow", "new"):
        assert wait_until(lambda name=name: {answer(daemon, name)} - {1}) == {103}


def test_a_sighup_in_the_middle_of_a_copy_holds_until_it_ends(serve):
    files = {"m.onnx": graph(0, "m.onnx.data"), "m.onnx.data": weights(1)}
    daemon = serve(files, ["--settle-ms", 100, "--watch=false"])
    with ExitStack() as stack:
        stall(stack, daemon.models / "m.onnx.data", weights(3))
        daemon.process.send_signal(signal.SIGHUP)
        assert answers_during(daemon, "m", 1) == {"m": {1}}
    assert wait_until(lambda: {answer(daemon, "m")} - {1}, 20) == {3}


def test_a_lock_that_is_named_after_a_model_does_not_stop_its_load(serve):
    daemon = serve({"m.onnx": adder(1)}, FLAGS)
    with (daemon.models / "m.onnx.lock").open("wb"):
        put(daemon.models / "m.onnx", adder(2))
        daemon.client.call("load", model="m")
        assert answer(daemon, "m") == 2


def test_files_that_land_within_the_settle_time_are_one_change(serve):
    files = {"m.onnx": graph(0, "m.onnx.data"), "m.onnx.data": weights(1)}
    daemon = serve(files, ["--settle-ms", 2500])
    put(daemon.models / "m.onnx", graph(100, "m.onnx.data"))
    put(daemon.models / "n.onnx", adder(0))
    put(daemon.models / ".m.onnx.swp", b"")
    with (daemon.models / ".m.onnx.swp").open("wb"):
        assert answers_during(daemon, "mn", 1.2) == {"m": {1}, "n": {"not_found"}}
        put(daemon.models / "m.onnx.data", weights(2))
        put(daemon.models / "n.ini", b"[output]\npostprocess = sigmoid\n")
        assert wait_until(lambda: {answer(daemon, "m")} - {1}) == {102}
    assert wait_until(lambda: {answer(daemon, "n")} - {"not_found", "unavailable"}) == {0.5}
    assert "ignoring" not in daemon.log


@pytest.mark.parametrize("watch", ["true", "false"])
def test_a_copy_that_is_under_way_at_start_is_served_once_it_ends(tmp_path, watch):
    put(tmp_path / "m.onnx", graph(0, "w.bin"))
    with ExitStack() as daemons:
        with ExitStack() as copies:
            stall(copies, tmp_path / "w.bin", weights(3), "wb")
            flags = ["--models", tmp_path, "--settle-ms", 100, f"--watch={watch}"]
            daemon = daemons.enter_context(Daemon({}, flags))
            assert answer(daemon, "m") == "unavailable"
            assert "w.bin is still open for writing" in listed(daemon, "m")[1]["error"]
        assert wait_until(lambda: {answer(daemon, "m")} - {"unavailable"}) == {3}


def test_files_that_change_while_their_load_waits_are_not_mixed(serve, tmp_path):
    faults = Faults(tmp_path)
    files = {"m.onnx": adder(1), "m.ini": b""}
    daemon = serve(files, [*faults.flags, "--watch=false", *FLAGS])
    put(daemon.models / "gated.onnx", faults.gated)
    faults.shut()
    with daemon.connect() as first, daemon.connect() as second:
        first.send(encode("load", model="gated"))
        faults.wait_for_entry()
        second.send(encode("load", model="m"))
        wait_until(lambda: listed(daemon, "m")[1]["reloading"])
        put(daemon.models / "m.onnx", adder(0))
        put(daemon.models / "m.ini", b"[output]\npostprocess = sigmoid\n")
        faults.open()
        assert "has just changed" in second.receive()[1]["error"]["message"]
    assert wait_until(lambda: {answer(daemon, "m")} - {1}) == {0.5}


def test_a_lost_snapshot_is_not_made_again_from_half_a_copy(serve):
    daemon = serve({"m.onnx": graph(0, "m.onnx.data"), "m.onnx.data": weights(1)}, FLAGS)
    with ExitStack() as stack:
        stall(stack, daemon.models / "m.onnx.data", weights(3))
        shutil.rmtree(daemon.folder / "state")
        os.kill(daemon.client.call("stats")["workers"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: daemon.client.call("stats")["workers"][0]["restarts"])
        assert answer(daemon, "m") == "unavailable"
    assert wait_until(lambda: {answer(daemon, "m")} - {"unavailable"}) == {3}


def test_a_load_that_met_a_full_disk_is_tried_again(serve, tmp_path):
    script = 'mount -t tmpfs -o size=64k tmpfs "$0" && head -c 64k /dev/zero >"$0/x" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(tmp_path)]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs in a namespace")
    daemon = serve({"m": adder(1)}, ["--state-dir", tmp_path, "--watch=false"], launcher=launcher)
    error = wait_until(lambda: listed(daemon, "m")[1]["error"])
    assert "No space left" in error
    os.unlink(f"/proc/{daemon.process.pid}/root{tmp_path}/x")
    wait_until(lambda: states(daemon, "m") == {1: "ready"})
    assert daemon.client.infer("m", {"x": X}).output[0, 0] == 1
