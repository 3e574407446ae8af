"""A daemon in a cgroup with little memory, made below the test's own."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.cgroup import MemoryLimit
from support.client import OpdError, encode
from support.daemon import Daemon, wait_until
from support.faults import IMAGES, Faults, echo_model, image
from support.graphs import make_model, node
from support.images import save

pytestmark = pytest.mark.heavy  # a sanitizer's own memory would not fit

MIB = 1 << 20
LIMIT = 192 * MIB
MODELS = {
    "echo": echo_model(),
    "peak": make_model([node("Relu", "x", "r"), node("GlobalMaxPool", "r", "y")], {"x": IMAGES}),
    "peak.ini": b"[input]\nsize = 8",
}


@pytest.fixture(scope="module")
def launcher():
    try:
        limit = MemoryLimit(LIMIT)
    except OSError as error:
        pytest.skip(f"cannot make a cgroup with a memory limit: {error}")
    with limit:
        yield limit.launcher


@pytest.fixture(scope="module")
def daemon(launcher):
    """Its limits are set too high for the cgroup, so only what is free can refuse a request."""
    limits = ["--max-request-bytes", "2G", "--max-memory-bytes", "2G"]
    with Daemon(MODELS, ["--workers", 2, "--threads", 1, *limits], launcher=launcher) as daemon:
        yield daemon
        assert [worker["restarts"] for worker in daemon.client.call("stats")["workers"]] == [0, 0]


def ones(mib, samples=1):
    """Samples of about that size each, sent as one element."""
    return np.broadcast_to(np.float32(1), (samples, 3, mib * 256 // 3, 1024))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_defaults_fit_together(serve, launcher, workers):
    daemon = serve(MODELS, ["--workers", workers, "--threads", 1], launcher=launcher)
    limits = daemon.client.call("describe")["limits"]
    total = limits["max_memory_bytes"] + workers * limits["max_request_bytes"]
    assert 0.4 * LIMIT < total <= 0.45 * LIMIT
    assert 0.8 * LIMIT < total + limits["max_model_bytes"] <= 0.85 * LIMIT
    assert limits["max_message_bytes"] == limits["max_memory_bytes"] // 2
    with pytest.raises(OpdError, match=r"too_large: .*--max-request-bytes"):
        daemon.client.infer("peak", {"x": ones(60)})


@pytest.mark.parametrize("mib", [185, 600])
def test_working_memory_past_the_limit_is_too_large(daemon, mib):
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.infer("peak", {"x": ones(mib)})
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.run_op("GlobalMaxPool", [ones(mib)])


def test_a_librarys_own_memory_counts(daemon):
    """XNNPACK keeps a pointer for each tap of each pixel: 49 of them for 4 bytes of input."""
    inputs = [np.broadcast_to(np.float32(1), (1, 1, 1000, 1000)), np.ones((1, 1, 7, 7), np.float32)]
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.run_op("Conv", inputs, plugin="xnnpack")


def test_a_batch_past_the_limit_runs_in_parts(daemon):
    output = daemon.client.infer("peak", {"x": ones(20, samples=20)}).output
    assert output.ravel().tolist() == [1] * 60


def test_workers_do_not_take_the_same_free_memory(daemon):
    request = encode("infer", model="peak", inputs={"x": ones(110)})
    for _ in range(3):
        for reply in daemon.client.pipeline([request] * 2):
            assert reply["ok"] or reply["error"]["code"] in ("too_large", "overloaded")
    assert wait_until(lambda: daemon.client.pipeline([request])[0]["ok"])


def test_a_reply_or_a_message_past_the_limit_is_too_large(daemon):
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.infer("echo", {"x": ones(10, samples=20)})
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.infer("peak", {"x": ones(200).copy()})


@pytest.mark.parametrize("progressive", [False, True])
def test_a_picture_past_the_limit_is_too_large(daemon, progressive):
    file = save(Image.new("RGB", (7900, 7900)), "JPEG", progressive=progressive)
    with pytest.raises(OpdError, match=r"too_large: .*cgroup"):
        daemon.client.infer("peak", {"x": {"image": file}})


def test_what_the_kernel_kills_twice_is_not_to_be_sent_again(serve, launcher, tmp_path):
    faults = Faults(tmp_path)
    daemon = serve({"gated": faults.warm_gated}, faults.flags, launcher=launcher)
    observer = daemon.connect()
    faults.shut()
    daemon.client.send(encode("infer", model="gated", inputs={"x": image()}))
    for _ in range(2):
        faults.wait_for_entry()
        pid = observer.call("stats")["workers"][0]["pid"]
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        # opd stands still, or else the next worker might find no memory for its load.
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            subprocess.run([*launcher, sys.executable, "-c", f"b'x' * {LIMIT}"], timeout=60)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client.receive()[1]["error"]["code"] == "too_large"
