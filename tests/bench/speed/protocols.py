"""What a request costs the daemon over each protocol."""

import re
import statistics
import time
from pathlib import Path

import grpc

from bench.speed.common import Engine, Options, Report, table
from support import rpc
from support.client import Client, checked, encode
from support.daemon import Daemon
from support.graphs import make_model, node, random

CALLS = 200
"""In each turn."""


def _processor_seconds(pid: int) -> float:
    """Of all the daemon's threads, in the kernel too, and without its workers."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _turn(pid: int, call: Engine) -> tuple[float, float]:
    call()
    used, start = _processor_seconds(pid), time.perf_counter()
    for _ in range(CALLS):
        call()
    return (_processor_seconds(pid) - used) / CALLS, (time.perf_counter() - start) / CALLS


def over_grpc(options: Options) -> Report:
    """The daemon's time on one 224x224 float image, over gRPC and natively"""
    x = random(1, 3, 224, 224)
    model = make_model([node("GlobalAveragePool", "x", "y")], {"x": x})
    flags = [*rpc.FLAGS, "--listen", "tcp://127.0.0.1:0", "--threads", "1"]
    native = encode("infer", model="model", inputs={"x": x})
    message = rpc.request("model", x=x).SerializeToString()
    with (
        Daemon({"model": model}, flags) as daemon,
        Client(re.findall(r"listening on (tcp://\S+)", daemon.log)[0]) as client,
        grpc.insecure_channel(rpc.address_of(daemon)) as channel,
    ):
        infer = channel.unary_unary(rpc.SERVICE + "ModelInfer")
        engines: dict[str, Engine] = {
            "Native, Unix socket": lambda: checked(daemon.client.exchange(native)),
            "Native, TCP": lambda: checked(client.exchange(native)),
            "gRPC": lambda: infer(message),
        }
        pid = daemon.process.pid
        turns = [[_turn(pid, call) for call in engines.values()] for _ in range(options.rounds)]
    rows = [
        [name, *(f"{statistics.median(times) * 1e3:.3f}" for times in zip(*own, strict=True))]
        for name, own in zip(engines, zip(*turns, strict=True), strict=True)
    ]
    return Report(table(["Protocol", "Daemon's processor time (ms)", "Round trip (ms)"], rows))
