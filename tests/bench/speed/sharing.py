"""Many models and clients on one small machine."""

import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from bench.speed.common import TURN, Case, Options, Report, infer_request, seconds, serve, table
from bench.speed.footprint import MIB, SETTLE, memory_bytes, processes
from support.cgroup import MemoryLimit
from support.client import Array, Client, Map, Result, checked, encode
from support.daemon import Daemon, wait_until
from support.images import noise, save

DIGITS = Path(__file__).parents[3] / "deploy/digits/digits.onnx"
WAITING = 16
PASSING = ["Median alone", "Behind", "p99 alone", "Behind"]
SMALL_BOX = 768 * MIB


def _ms(duration: float) -> str:
    return f"{duration * 1e3:.1f} ms"


def _request(case: Case, model: str, **options: object) -> bytes:
    """One sample is repeated through its strides, so that a large batch takes no time to send."""
    sample = Case(case.network, 1).input()
    x = np.broadcast_to(sample, (case.batch, *case.network.shape))
    return encode("infer", model=model, **options, inputs={"x": x})


def _latencies(client: Client, request: bytes, count: int, pause: float) -> list[float]:
    """The pauses vary, so that requests arrive at any point of another's run."""
    times = []
    for share in np.random.default_rng(0).uniform(0.5, 1.5, count):
        time.sleep(share * pause)
        times.append(seconds(lambda: client.exchange(request)))
    return times


@contextmanager
def _kept_busy(daemon: Daemon, request: bytes) -> Iterator[None]:
    """Another client repeats the request, and leaves at the end."""

    def repeat() -> None:
        with suppress(ConnectionError):
            while True:
                checked(client.exchange(request))

    with daemon.connect() as client, ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            time.sleep(TURN)
            yield
        finally:
            client.socket.shutdown(socket.SHUT_RDWR)
        repeating.result()


def _passing(daemon: Daemon, urgent: bytes, long: bytes, options: Options) -> list[str]:
    """The figures of PASSING."""
    count = 20 * options.rounds
    daemon.client.exchange(urgent)
    alone = _latencies(daemon.client, urgent, count, 0.02)
    with _kept_busy(daemon, long):
        behind = _latencies(daemon.client, urgent, count, 0.05)
    return [_ms(np.quantile(each, share)) for share in (0.5, 0.99) for each in (alone, behind)]


def priority(options: Options) -> Report:
    """a priority request for the first model, alone and behind each other one"""
    first, *others = options.cases
    rows = []
    for case in others:
        models = {"urgent": first.network.export()}
        name = "urgent" if case.network == first.network else "long"
        models[name] = case.network.export()
        urgent = _request(first, "urgent", priority=10)
        with Daemon(models, ["--threads", options.threads]) as daemon:
            daemon.client.exchange(_request(Case(case.network, 1), name))
            times = _passing(daemon, urgent, _request(case, name), options)
        rows.append([case.name, case.batch, *times])
    return Report(table([f"{first.name} behind", "Batch", *PASSING], rows))


def _ones(*shape: int) -> Array:
    return np.broadcast_to(np.float32(1), shape)


def _photograph() -> Map:
    return {"image": save(Image.fromarray(noise(750, 500)).resize((6000, 4000)), "JPEG")}


def long_step(options: Options) -> Report:
    """a priority request behind jobs that are one long step"""
    (case,) = options.cases
    layer = [_ones(1, 128, 256, 256), _ones(128, 128, 7, 7)]
    jobs = {
        "MatMul": encode("run_op", op="MatMul", inputs=[_ones(256, 8192), _ones(8192, 8192)]),
        "XNNPACK's Conv": encode("run_op", op="Conv", plugin="xnnpack", inputs=layer),
        "Decoding 24 megapixels": encode("infer", model="model", inputs={"x": _photograph()}),
    }
    urgent = _request(case, "model", priority=10)
    with serve(
        case.network.export(), options.threads, b"[input]\nresize = 256\nfit = crop"
    ) as daemon:
        rows = [[name, *_passing(daemon, urgent, job, options)] for name, job in jobs.items()]
    return Report(table([f"{case.name} behind", *PASSING], rows))


def neighbour(options: Options) -> Report:
    """the latency of the demo's small model, alone and beside a busy one"""
    rows, count = [], 200 * options.rounds
    for case in options.cases:
        models = {"small": DIGITS, "large": case.network.export()}
        with Daemon(models, ["--threads", options.threads]) as daemon:
            (port,) = daemon.client.call("describe", model="small")["inputs"]
            x = np.ones((1, *port["shape"][1:]), np.float32)
            small = encode("infer", model="small", inputs={port["name"]: x})
            alone = _latencies(daemon.client, small, count, 0.005)
            with _kept_busy(daemon, _request(case, "large")):
                beside = _latencies(daemon.client, small, count, 0.005)
        times = [np.quantile(each, share) for share in (0.5, 0.99) for each in (alone, beside)]
        rows.append([case.name, *map(_ms, times)])
    return Report(table(["Beside", "Median alone", "Beside", "p99 alone", "Beside"], rows))


def _time_to_stop(daemon: Daemon, request: bytes, delay: float) -> float:
    """The daemon holds a request's memory until its worker has let go of it."""

    def held() -> int:
        return int(daemon.client.call("stats")["memory_bytes"])

    idle = held()
    with daemon.connect() as client:
        client.send(request)
        time.sleep(delay)
        if held() <= idle:
            raise ValueError("the request ended before its client left; give a longer one")
    start = time.perf_counter()
    while held() > idle:
        time.sleep(0.0005)
    return time.perf_counter() - start


def leaving(options: Options) -> Report:
    """how soon work stops after its client leaves"""
    rows = []
    for case in options.cases:
        request = _request(case, "model")
        with serve(case.network.export(), options.threads) as daemon:
            daemon.client.exchange(_request(Case(case.network, 1), "model"))
            delays = np.linspace(0.1, 0.6, 4 * options.rounds)
            times = [_time_to_stop(daemon, request, delay) for delay in delays]
        rows.append([case.name, case.batch, _ms(statistics.median(times)), _ms(max(times))])
    return Report(table(["Model", "Batch", "Median", "Slowest"], rows))


def _rate(client: Client, request: bytes, window: int) -> float:
    """Requests a second, with so many always under way."""
    start, count = time.perf_counter(), window
    for _ in range(window):
        client.send(request)
    while time.perf_counter() < start + 4 * TURN:
        checked(client.receive()[1])
        client.send(request)
        count += 1
    for _ in range(window):
        checked(client.receive()[1])
    return count / (time.perf_counter() - start)


def waiting(options: Options) -> Report:
    """throughput with many requests waiting, against one at a time"""
    rows = []
    for case in options.cases:
        request = infer_request(case.input())
        with serve(case.network.export(), options.threads) as daemon:
            _rate(daemon.client, request, WAITING)
            turns = [
                [_rate(daemon.client, request, window) for window in (1, WAITING)]
                for _ in range(options.rounds)
            ]
        one, many = np.median(turns, axis=0)
        rows.append([case.name, f"{one:.1f}/s", f"{many:.1f}/s", f"{many / one:.2f}"])
    return Report(table(["Model", "One at a time", f"{WAITING} waiting", "Ratio"], rows))


@contextmanager
def _variants(case: Case, count: int) -> Iterator[dict[str, Path]]:
    """Files of one network, no two of which have a weight in common."""
    model, generator = onnx.load(case.network.export()), np.random.default_rng(0)
    tensors = [each for each in model.graph.initializer if each.data_type == each.FLOAT]
    weights = [onnx.numpy_helper.to_array(each) for each in tensors]
    with tempfile.TemporaryDirectory() as folder:
        paths = {f"m{i}": Path(folder, f"m{i}.onnx") for i in range(count)}
        for path in paths.values():
            for each, values in zip(tensors, weights, strict=True):
                each.raw_data = (values * np.float32(generator.uniform(0.9, 1.1))).tobytes()
            onnx.save(model, path)
        yield paths


def _model_stats(daemon: Daemon) -> dict[str, Map]:
    return {model["name"]: model for model in daemon.client.call("stats")["models"]}


def many(options: Options) -> Report:
    """eight different copies of a model for each round, in a cgroup of 768 MiB"""
    rows = []
    for case in options.cases:
        x, errors, sizes = case.input(), [], []
        with _variants(case, 8 * options.rounds) as paths, MemoryLimit(SMALL_BOX) as box:
            files = sum(path.stat().st_size for path in paths.values())
            wanted = {
                name: onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
                for name, path in paths.items()
            }
            with Daemon(paths, ["--threads", options.threads], launcher=box.launcher) as daemon:
                for name, want in [*wanted.items()] * 2:
                    got = daemon.client.infer(name, {"x": x}).output
                    errors.append(np.abs(got - want).max() / np.abs(want).max())
                    sizes.append(memory_bytes(processes(daemon)))
                evictions = sum(model["evictions"] for model in _model_stats(daemon).values())
            if box.kills() or not np.max(errors) < 1e-4:
                raise ValueError(f"{box.kills()} kills, and an error of {np.max(errors):.1e}")
        memory = (f"{size / MIB:.0f} MiB" for size in (files, max(sizes)))
        rows.append([case.name, len(paths), *memory, evictions, f"{max(errors):.1e}"])
    return Report(table(["Model", "Copies", "Files", "Most PSS", "Evictions", "Worst error"], rows))


def _wake(daemon: Daemon, case: Case, name: str) -> tuple[float, float]:
    """The times of an idle model's first request, and of those that follow."""
    request = _request(case, name)
    if _model_stats(daemon)[name]["resident"]:
        raise ValueError(f"{case.name} is so small that two copies stay loaded")
    first, *later = _latencies(daemon.client, request, 4, 0.05)
    return first, statistics.median(later)


def waking(options: Options) -> Report:
    """the first request to an idle model, against later ones"""
    rows = []
    for case in options.cases:
        budget = case.network.export().stat().st_size * 19 // 10
        flags = ["--threads", str(options.threads), "--max-model-bytes", str(budget)]
        with _variants(case, 2) as paths, Daemon(paths, flags) as daemon:
            for name in paths:
                daemon.client.exchange(_request(case, name))
            turns = [_wake(daemon, case, name) for name in [*paths] * options.rounds]
        first, later = np.median(turns, axis=0)
        rows.append([case.name, _ms(first), _ms(later), f"{first / later:.2f}"])
    return Report(table(["Model", "Waking and running", "Running", "Ratio"], rows))


def _memory_with_workers(case: Case, count: int) -> int:
    """After every worker has run the model."""
    request = _request(case, "model")
    flags = ["--workers", str(count), "--threads", "1", "--max-batch", "1"]

    def all_have_run() -> bool:
        for reply in daemon.client.pipeline([request] * 2 * count):
            seen.add(Result(checked(reply)).info["worker"])
        return len(seen) == count

    seen: set[int] = set()
    with Daemon({"model": case.network.export()}, flags) as daemon:
        wait_until(all_have_run)
        time.sleep(SETTLE)
        return memory_bytes(processes(daemon))


def workers(options: Options) -> Report:
    """the memory of four workers, against one"""
    rows = []
    for case in options.cases:
        one, four = (_memory_with_workers(case, count) / MIB for count in (1, 4))
        rows.append([case.name, f"{one:.0f} MiB", f"{four:.0f} MiB", f"{four / one:.2f}"])
    return Report(table(["Model", "PSS with one worker", "With four", "Ratio"], rows))
