"""A million checked requests in little memory, through cancellations, evictions, kills, reloads."""

import os
import re
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import onnx

from soak import grpc_traffic
from soak.common import (
    MIB,
    Figures,
    descriptors,
    private_mib,
    resident_mib,
    shared_files,
    worker_pids,
)
from support import rpc
from support.cgroup import MemoryLimit
from support.client import Array, Client, Input, Map, Result, checked, encode, tensor
from support.daemon import Daemon, ModelSource, wait_until
from support.graphs import Shape, make_model, node

REQUESTS = 1_000_000
MEMORY_LIMIT = 256 * MIB
ROUNDS = 50
"""Each has one kill and one reload."""
SETTLED = 10
"""The round from which memory and descriptors must stay flat."""
STEADY_ROUNDS = 50
"""These follow with no kill and no reload, since a new worker would hide an old one's leak."""
STEADY_SHARE = 0.1
"""Their requests, as a share of the others. They run twice: with evictions, and without."""
FLAT_MIB = 0.5
CONNECTIONS = 4
WINDOW = 16
DISTINCT = 2003
"""Each connection repeats so many requests, since making one costs more than serving it."""
CANCEL_EVERY, EVICT_EVERY, LEAVE_EVERY = 20, 199, 500
"""In requests."""
LARGE_MODELS, LARGE_SIDE = 6, 512
MODEL_BYTES = 4 * MIB
"""Room for the small models, and for about half of the large ones."""
PATIENCE = 30
"""Seconds without a reply, after which a connection's requests count as lost."""

IMAGES: Shape = ["N", 3, "H", "W"]
# Small integers keep every sum exact, so answers are compared bit for bit.
WEIGHTS = np.arange(-5, 7, dtype=np.float32).reshape(4, 3)

Check = Callable[[Map, range], bool]
"""Takes a reply, and the generations of `changing` that may have served it."""


def time_limit(requests: int) -> int:
    return 300 + requests // 1000


def mixer(bias: int) -> onnx.ModelProto:
    constants = {"w": WEIGHTS.reshape(4, 3, 1, 1), "b": np.full(4, bias, np.float32)}
    return make_model([node("Conv", "x w b", "y")], {"x": IMAGES}, constants=constants)


def mix(x: Array) -> Array:
    return np.asarray(np.einsum("oc,nchw->nohw", WEIGHTS, x))


def large_weights(index: int) -> Array:
    return np.random.default_rng(index).integers(-9, 9, (LARGE_SIDE,) * 2).astype(np.float32)


def large_model(index: int) -> onnx.ModelProto:
    constants = {"w": large_weights(index)}
    return make_model([node("MatMul", "x w", "y")], {"x": ["N", LARGE_SIDE]}, constants=constants)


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
        **{f"large{index}": large_model(index) for index in range(LARGE_MODELS)},
    }


@dataclass
class Progress:
    """`changing` adds its generation to each output."""

    written: int = 0
    serving: int = 0
    evicting: bool = True
    over: bool = False
    tallies: list[Counter[str]] = field(default_factory=list)

    def total(self, key: str) -> int:
        return sum(tally[key] for tally in self.tallies)


def code_of(reply: Map) -> str:
    return "ok" if reply["ok"] else str(reply["error"]["code"])


class Requests:
    """Makes requests with inputs of their own, each with the check of its reply."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._kinds = [self._changing] * 4 + [self._versions] * 2
        self._kinds += [self._total, self._scores, self._operator, self._mistake, self._hurried]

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
        options.setdefault("timeout_ms", (None, 1000 * PATIENCE)[self._below(2)])
        return encode("infer", model=model, **options, inputs={"x": x})

    @staticmethod
    def _gives(want: Array) -> Check:
        return lambda reply, _: reply["ok"] and np.array_equal(Result(reply).output, want)

    def _changing(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        want = mix(x)

        def check(reply: Map, generations: range) -> bool:
            return any(self._gives(want + each)(reply, generations) for each in generations)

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

        def check(reply: Map, _: range) -> bool:
            classes = [[each["index"] for each in row] for row in reply.get("classes", [])]
            return bool(classes == want)

        return self._infer("scores", x, top_k=4), check

    def large(self) -> tuple[bytes, Check]:
        index = self._below(LARGE_MODELS)
        x = self._random.integers(-9, 9, (2, LARGE_SIDE)).astype(np.float32)
        return self._infer(f"large{index}", x), self._gives(x @ large_weights(index))

    def _hurried(self) -> tuple[bytes, Check]:
        """Its deadline may pass while it waits, or while it runs."""
        x, sent = self._images()
        gives = self._gives(mix(x) - 2)

        def check(reply: Map, generations: range) -> bool:
            return code_of(reply) == "deadline_exceeded" or gives(reply, generations)

        return self._infer("versions", sent, timeout_ms=1 + self._below(10)), check

    def _operator(self) -> tuple[bytes, Check]:
        x, sent = self._images()
        return encode("run_op", op="Mul", inputs=[sent, x]), self._gives(x * x)

    def _mistake(self) -> tuple[bytes, Check]:
        """The message must quote this request's own mistake."""
        mark = 4 + self._below(999)
        x = np.broadcast_to(np.float32(0), (1, mark, 2, 2))
        model = ("changing", f"absent{mark}")[self._below(2)]
        words = f"[1,{mark},2,2]" if model == "changing" else f'"{model}"'
        return self._infer(model, x), lambda r, _: not r["ok"] and words in r["error"]["message"]


class Conversation:
    """One connection's requests, and what became of them."""

    def __init__(self, url: str, seed: int, progress: Progress) -> None:
        maker = Requests(seed)
        self._requests = cycle([maker.make() for _ in range(DISTINCT)])
        self._large = cycle([maker.large() for _ in range(DISTINCT // 20)])
        self._url, self._progress, self._tally = url, progress, progress.tallies[seed]
        self._pending: dict[int, tuple[Check, int]] = {}
        self._named: set[int] = set()  # by a `cancel`
        self._cancels: set[int] = set()

    def _send(self, client: Client) -> None:
        evicts = self._progress.evicting and self._tally["sent"] % EVICT_EVERY == 0
        payload, check = next(self._large if evicts else self._requests)
        oldest = self._progress.serving
        self._pending[client.send(payload)] = check, oldest
        self._tally["sent"] += 1
        turn, rest = divmod(self._tally["sent"], CANCEL_EVERY)
        if rest == 0:
            named = list(self._pending)[turn % len(self._pending)]
            self._named.add(named)
            self._cancels.add(client.send(encode("cancel", ids=[named])))
        if self._tally["sent"] % LEAVE_EVERY == 0:
            with Client(self._url, timeout=PATIENCE) as leaver:
                for _ in range(WINDOW // 2):
                    leaver.send(next(self._requests)[0])
            self._tally["left"] += 1

    def _is_right(self, number: int, reply: Map) -> bool:
        if number not in self._pending:
            return False
        check, oldest = self._pending.pop(number)
        if number in self._named:
            self._named.remove(number)
            if code_of(reply) == "cancelled":
                return True
        return check(reply, range(oldest, self._progress.written + 1))

    def _receive(self, client: Client) -> None:
        number, reply = client.receive()
        if number in self._cancels:
            self._cancels.remove(number)
            self._tally["confirmed"] += checked(reply)["cancelled"]
            return
        self._tally["answered"] += 1
        self._tally[code_of(reply)] += 1
        if not self._is_right(number, reply):
            self._tally["wrong"] += 1
            print(f"  wrong: {str(reply)[:300]}")

    def run(self) -> None:
        with Client(self._url, timeout=PATIENCE) as client:
            try:
                while (going := not self._progress.over) or self._pending or self._cancels:
                    while going and len(self._pending) < WINDOW:
                        self._send(client)
                    self._receive(client)
                client.call("health")  # a second reply to any request would be in the way
            finally:
                self._tally["lost"] += len(self._pending) + len(self._cancels)


def wait_for_workers(daemon: Daemon, gone: list[int]) -> None:
    def are_whole() -> bool:
        stats = daemon.client.call("stats")
        return len(stats["workers"]) == 2 and all(
            each["pid"] not in gone and each["state"] == "ready" and each["models"] > 0
            for each in stats["workers"]
        )

    wait_until(are_whole)


def count_evictions(daemon: Daemon) -> int:
    return sum(model["evictions"] for model in daemon.client.call("stats")["models"])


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
    daemon_descriptors: int
    workers_descriptors: int

    @classmethod
    def of(cls, daemon: Daemon) -> "Footprint":
        """The least of a few looks, since replaced workers take a moment to go."""
        pid, workers = daemon.process.pid, worker_pids(daemon)
        counts = []
        for _ in range(5):
            counts.append((descriptors(pid), sum(map(descriptors, workers))))
            time.sleep(0.005)
        shared = resident_mib(shared_files(pid))
        own, theirs = map(min, zip(*counts, strict=True))
        return cls(private_mib(pid), shared, sum(map(private_mib, workers)), own, theirs)


def show_growth(
    figures: Figures, footprints: list[Footprint], same_workers: bool, evicting: bool
) -> None:
    """During evictions, what the workers hold depends on which models they have at that moment."""
    first, last = footprints[SETTLED : 2 * SETTLED], footprints[-SETTLED:]
    for key, name, unit, slack in (
        ("daemon_mib", "opd's own memory", "MiB", FLAT_MIB),
        ("shared_mib", "shared memory", "MiB", 4 * FLAT_MIB),
        ("workers_mib", "the workers' memory", "MiB", FLAT_MIB + evicting * MODEL_BYTES / MIB),
        ("daemon_descriptors", "opd's descriptors", "", 0),
        ("workers_descriptors", "the workers' descriptors", "", evicting * 4 * LARGE_MODELS),
    ):
        if key.startswith("workers") and not same_workers:
            continue  # it would tell only their ages
        early, late = (
            sorted(getattr(f, key) for f in some)[SETTLED // 2] for some in (first, last)
        )
        figures.show(f"{name}, rounds {SETTLED + 1} to {2 * SETTLED}", early, unit)
        figures.show(f"  in the last {SETTLED}", late, unit, most=round(early + slack, 2))


def main(requests: int) -> None:
    progress = Progress(tallies=[Counter() for _ in range(CONNECTIONS + 1)])
    flags = ["--workers", "2", "--threads", "1", "--listen", "tcp://127.0.0.1:0", *rpc.FLAGS]
    # Each batch size has a plan. With few, the cache is full early, and any later growth is a leak.
    flags += ["--max-batch", "8", "--max-model-bytes", str(MODEL_BYTES)]
    footprints = []
    start = time.monotonic()
    with (
        MemoryLimit(MEMORY_LIMIT) as limit,
        Daemon(make_models(), flags, launcher=limit.launcher) as daemon,
        ThreadPoolExecutor(CONNECTIONS + 1) as pool,
    ):
        urls = re.findall(r"listening on (\S+)", daemon.log)
        talks = [
            pool.submit(Conversation(urls[i % 2], i, progress).run) for i in range(CONNECTIONS)
        ]
        own = rpc.address_of(daemon), progress.tallies[-1], lambda: progress.over
        talks.append(pool.submit(grpc_traffic.run, *own))

        def wait_for_share(share: float) -> None:
            goal = share * requests
            wait_until(lambda: progress.total("answered") >= goal or any(t.done() for t in talks))

        def run_steadily() -> list[Footprint]:
            done, taken = progress.total("answered") / requests, []
            for turn in range(STEADY_ROUNDS):
                wait_for_share(done + STEADY_SHARE * (turn + 1) / STEADY_ROUNDS)
                taken.append(Footprint.of(daemon))
            return taken

        try:
            wait_for_workers(daemon, [])
            for turn in range(ROUNDS):
                kill_worker(daemon, turn // 2 % 2)
                wait_for_share((turn + 0.5) / ROUNDS)
                reload(daemon, progress)
                wait_for_share((turn + 1) / ROUNDS)
                footprints.append(Footprint.of(daemon))
            disturbed = progress.total("answered")
            evicting = run_steadily()
            progress.evicting = False
            wait_for_share(progress.total("answered") / requests + STEADY_SHARE / STEADY_ROUNDS)
            settled_evictions = count_evictions(daemon)
            steady = run_steadily()
        finally:
            progress.over = True
        errors = [error for talk in talks if (error := talk.exception())]
        wait_until(lambda: daemon.client.call("stats")["memory_bytes"] < 8192)
        evictions = count_evictions(daemon)
        memory_kills = limit.kills()

    with Figures() as figures:
        figures.show("requests answered", disturbed, least=requests)
        figures.show("  and then with the same workers", progress.total("answered") - disturbed)
        figures.show("  and over gRPC", progress.total("grpc"), least=1)
        figures.show("lost", progress.total("lost"), most=0)
        figures.show("wrong", progress.total("wrong"), most=0)
        figures.show("cancelled", progress.total("cancelled"), least=1)
        confirmed = progress.total("confirmed")
        figures.show(
            "  less those that `cancel` counted",
            progress.total("cancelled") - confirmed,
            least=0,
            most=0,
        )
        figures.show("past their deadlines", progress.total("deadline_exceeded"))
        figures.show("clients that left", progress.total("left"))
        figures.show("evictions", evictions, least=1)
        figures.show("processes killed for lack of memory", memory_kills, most=0)
        figures.show(f"connections that failed {errors or ''}", len(errors), most=0)
        figures.show("kills, and as many reloads", len(footprints))
        figures.show("time", time.monotonic() - start, "s")
        show_growth(figures, footprints, same_workers=False, evicting=True)
        print(" With the same workers throughout")
        show_growth(figures, evicting, same_workers=True, evicting=True)
        print(" And without evictions")
        figures.show("evictions", evictions - settled_evictions, most=0)
        show_growth(figures, steady, same_workers=True, evicting=False)
