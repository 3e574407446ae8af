"""100,000 checked requests of many kinds, through 50 worker kills and 50 reloads."""

import os
import re
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import onnx

from soak.common import Figures, descriptors, private_mib, resident_mib, shared_files, worker_pids
from support.client import Array, Client, Input, Map, Result, checked, encode, tensor
from support.daemon import Daemon, ModelSource, wait_until
from support.graphs import Shape, make_model, node

REQUESTS = 100_000
ROUNDS = 50
"""Each has one kill and one reload."""
SETTLED = 10
"""The round from which memory and descriptors must stay flat."""
STEADY_ROUNDS = 50
"""These follow with no kill and no reload, since a new worker would hide an old one's leak."""
FLAT_MIB = 0.5
CONNECTIONS = 4
WINDOW = 16
PATIENCE = 30
"""Seconds without a reply, after which a connection's requests count as lost."""

IMAGES: Shape = ["N", 3, "H", "W"]
# Small integers keep every sum exact, so answers are compared bit for bit.
WEIGHTS = np.arange(-5, 7, dtype=np.float32).reshape(4, 3)

Check = Callable[[Map], bool]


def mixer(bias: int) -> onnx.ModelProto:
    constants = {"w": WEIGHTS.reshape(4, 3, 1, 1), "b": np.full(4, bias, np.float32)}
    return make_model([node("Conv", "x w b", "y")], {"x": IMAGES}, constants=constants)


def mix(x: Array) -> Array:
    return np.asarray(np.einsum("oc,nchw->nohw", WEIGHTS, x))


def make_models() -> dict[str, ModelSource]:
    """`total` sums over its samples, so merging or splitting it would show."""
    axes = {"axes": np.array([0], np.int64)}
    return {
        "changing": mixer(0),
        "versions/1/model.onnx": mixer(-1),
        "versions/2/model.onnx": mixer(-2),
        "versions/config.ini": b"max_batch = 4\nmax_delay_us = 200",
        "total": make_model([node("ReduceSum", "x axes", "y")], {"x": IMAGES}, constants=axes),
        "scores": make_model([node("Neg", "x", "y")], {"x": ["N", 10]}),
    }


@dataclass
class Progress:
    """`changing` adds its generation to each output."""

    written: int = 0
    serving: int = 0
    over: bool = False
    tallies: list[Counter[str]] = field(default_factory=list)

    def total(self, key: str) -> int:
        return sum(tally[key] for tally in self.tallies)


class Requests:
    """Makes requests with inputs of their own, each with the check of its reply."""

    def __init__(self, seed: int, progress: Progress) -> None:
        self._random = np.random.default_rng(seed)
        self._progress = progress
        self._kinds = [self._changing] * 4 + [self._versions] * 2
        self._kinds += [self._total, self._scores, self._operator, self._mistake]

    def make(self) -> tuple[bytes, Check]:
        return self._kinds[self._below(len(self._kinds))]()

    def _below(self, limit: int) -> int:
        return int(self._random.integers(limit))

    def _images(self) -> tuple[Array, Input]:
        samples = (1, 1, 1, 1, 2, 3, 5, 40)[self._below(8)]
        side = 64 if samples == 1 and self._below(50) == 0 else 3 + self._below(3)
        x = self._random.integers(-99, 99, (samples, 3, side, 4)).astype(np.float32)
        layout = ("contiguous", "channels_last", "column_major", None)[self._below(4)]
        return (x, tensor(x, layout)) if layout else (x[..., ::-2], x[..., ::-2])

    def _infer(self, model: str, x: Input, **options: object) -> bytes:
        options["priority"] = self._below(3) - 1
        options["timeout_ms"] = (None, 1000 * PATIENCE)[self._below(2)]
        return encode("infer", model=model, **options, inputs={"x": x})

    @staticmethod
    def _gives(want: Array) -> Check:
        return lambda reply: reply["ok"] and np.array_equal(Result(reply).output, want)

    def _changing(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        oldest, want = self._progress.serving, mix(x)

        def check(reply: Map) -> bool:
            generations = range(oldest, self._progress.written + 1)
            return any(self._gives(want + generation)(reply) for generation in generations)

        return self._infer("changing", sent), check

    def _versions(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        version = (None, 1, 2)[self._below(3)]
        return self._infer("versions", sent, version=version), self._gives(mix(x) - (version or 2))

    def _total(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        return self._infer("total", sent), self._gives(x.sum(0, keepdims=True))

    def _scores(self) -> tuple[bytes, Check]:
        x = self._random.permutation(30).astype(np.float32).reshape(3, 10)
        want = np.argsort(x)[:, :4].tolist()

        def check(reply: Map) -> bool:
            classes = [[each["index"] for each in row] for row in reply.get("classes", [])]
            return bool(classes == want)

        return self._infer("scores", x, top_k=4), check

    def _operator(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        return encode("run_op", op="Mul", inputs=[sent, x]), self._gives(x * x)

    def _mistake(self) -> tuple[bytes, Check]:
        """The message must quote this request's own mistake."""
        mark = 4 + self._below(999)
        x = np.broadcast_to(np.float32(0), (1, mark, 2, 2))
        model = ("changing", f"absent{mark}")[self._below(2)]
        words = f"[1,{mark},2,2]" if model == "changing" else f'"{model}"'
        return self._infer(model, x), lambda r: not r["ok"] and words in r["error"]["message"]


def converse(url: str, seed: int, progress: Progress) -> None:
    requests, tally = Requests(seed, progress), progress.tallies[seed]
    pending: dict[int, Check] = {}
    with Client(url, timeout=PATIENCE) as client:
        try:
            while pending or not progress.over:
                while len(pending) < WINDOW and not progress.over:
                    payload, check = requests.make()
                    pending[client.send(payload)] = check
                if not pending:
                    break
                request_id, reply = client.receive()
                tally["answered"] += 1
                if request_id not in pending or not pending.pop(request_id)(reply):
                    tally["wrong"] += 1
                    print(f"  wrong: {str(reply)[:300]}")
            client.call("health")  # a second reply to any request would be in the way
        finally:
            tally["lost"] += len(pending)


def wait_for_workers(daemon: Daemon, gone: list[int]) -> None:
    def are_whole() -> bool:
        stats = daemon.client.call("stats")
        return len(stats["workers"]) == 2 and all(
            each["pid"] not in gone and each["models"] >= len(stats["models"])
            for each in stats["workers"]
        )

    wait_until(are_whole)


def kill_worker(daemon: Daemon, index: int) -> None:
    pid = worker_pids(daemon)[index]
    os.kill(pid, signal.SIGKILL)
    wait_for_workers(daemon, [pid])


def reload(daemon: Daemon, progress: Progress) -> None:
    """By `load` and by SIGHUP in turn. The latter also replaces both workers."""
    progress.written += 1
    draft = daemon.models / ".draft"
    draft.write_bytes(mixer(progress.written).SerializeToString())
    draft.rename(daemon.models / "changing.onnx")
    probe = encode("infer", model="changing", inputs={"x": np.zeros((1, 3, 1, 1), np.float32)})
    if progress.written % 2:
        daemon.client.call("load", model="changing")
        wait_for_workers(daemon, [])
    else:
        pids = worker_pids(daemon)
        daemon.process.send_signal(signal.SIGHUP)
        wait_for_workers(daemon, pids)
    wait_until(
        lambda: Result(checked(daemon.client.exchange(probe))).output.max() == progress.written
    )
    progress.serving = progress.written


@dataclass
class Footprint:
    daemon_mib: float
    shared_mib: float
    workers_mib: float
    descriptors: int

    @classmethod
    def of(cls, daemon: Daemon) -> "Footprint":
        """The least of a few looks, since replaced workers take a moment to go."""
        pid, workers = daemon.process.pid, worker_pids(daemon)
        counts = []
        for _ in range(5):
            counts.append(sum(map(descriptors, [pid, *workers])))
            time.sleep(0.005)
        shared = resident_mib(shared_files(pid))
        return cls(private_mib(pid), shared, sum(map(private_mib, workers)), min(counts))


def show_growth(figures: Figures, footprints: list[Footprint], same_workers: bool) -> None:
    first, last = footprints[SETTLED : 2 * SETTLED], footprints[-SETTLED:]
    for key, name, unit, slack in (
        ("daemon_mib", "opd's own memory", "MiB", FLAT_MIB),
        ("shared_mib", "shared memory", "MiB", 4 * FLAT_MIB),
        ("workers_mib", "the workers' memory", "MiB", FLAT_MIB),
        ("descriptors", "descriptors of all three", "", 0),
    ):
        if key == "workers_mib" and not same_workers:
            continue  # it would tell only their ages
        early, late = (
            sorted(getattr(f, key) for f in some)[SETTLED // 2] for some in (first, last)
        )
        figures.show(f"{name}, rounds {SETTLED + 1} to {2 * SETTLED}", early, unit)
        figures.show(f"  in the last {SETTLED}", late, unit, most=round(early + slack, 2))


def main() -> None:
    progress = Progress(tallies=[Counter() for _ in range(CONNECTIONS)])
    flags = ["--workers", "2", "--threads", "1", "--listen", "tcp://127.0.0.1:0"]
    # Each batch size has a plan. With few, the cache is full early, and any later growth is a leak.
    flags += ["--max-batch", "8"]
    footprints, steady = [], []
    start = time.monotonic()
    with Daemon(make_models(), flags) as daemon, ThreadPoolExecutor(CONNECTIONS) as pool:
        urls = re.findall(r"listening on (\S+)", daemon.log)
        talks = [pool.submit(converse, urls[i % 2], i, progress) for i in range(CONNECTIONS)]

        def wait_for_share(share: float) -> None:
            goal = share * REQUESTS
            wait_until(lambda: progress.total("answered") >= goal or any(t.done() for t in talks))

        try:
            wait_for_workers(daemon, [])
            for turn in range(ROUNDS):
                kill_worker(daemon, turn // 2 % 2)
                wait_for_share((turn + 0.5) / ROUNDS)
                reload(daemon, progress)
                wait_for_share((turn + 1) / ROUNDS)
                footprints.append(Footprint.of(daemon))
            disturbed = progress.total("answered")
            for turn in range(STEADY_ROUNDS):
                wait_for_share(disturbed / REQUESTS + (turn + 1) / ROUNDS)
                steady.append(Footprint.of(daemon))
        finally:
            progress.over = True
        errors = [error for talk in talks if (error := talk.exception())]
        wait_until(lambda: daemon.client.call("stats")["memory_bytes"] < 8192)

    with Figures() as figures:
        figures.show("requests answered", disturbed, least=REQUESTS)
        figures.show("  and then with the same workers", progress.total("answered") - disturbed)
        figures.show("lost", progress.total("lost"), most=0)
        figures.show("wrong", progress.total("wrong"), most=0)
        figures.show(f"connections that failed {errors or ''}", len(errors), most=0)
        figures.show("kills, and as many reloads", len(footprints))
        figures.show("time", time.monotonic() - start, "s")
        show_growth(figures, footprints, same_workers=False)
        print(" With the same workers throughout")
        show_growth(figures, steady, same_workers=True)
