"""Load, probes and verdicts that the parts share."""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from models.catalogue import IMAGE, Network
from support.client import Map
from support.daemon import Argument, Daemon, prefix

MIB = 1 << 20
ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "deploy/digits/digits.onnx"
BUILD_SECONDS = 1200
"""What a part that needs a build of its own may take for it."""

SPARE_CORE: list[Argument] = ["--threads", max(len(os.sched_getaffinity(0)) // 2, 1)]
"""Leaves half of the machine to opd and to the load, which would elsewhere have its own."""


def mobilenet() -> Path:
    return Network("mobilenet_v2", IMAGE, free_size=True).export()


def resnet() -> Path:
    return Network("resnet18", IMAGE).export()


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(math.ceil(share * len(values)), 1) - 1]


def paired_shares(bases: Sequence[float], between: Sequence[float]) -> list[float]:
    """Each value as a percentage of the bases taken before and after it, so that a drift in the
    machine's speed cancels."""
    return [100 * value / statistics.mean(bases[i : i + 2]) for i, value in enumerate(between)]


class Figures:
    """Prints figures, and at the end of its `with` block fails if any was out of bounds."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._failed and kind is None:
            raise AssertionError("; ".join(self._failed))

    def show(
        self,
        name: str,
        value: float,
        unit: str = "",
        least: float = -math.inf,
        most: float = math.inf,
    ) -> None:
        bounds = [f"at least {least:,g}"] * math.isfinite(least)
        bounds += [f"at most {most:,g}"] * math.isfinite(most)
        holds = least <= value <= most
        verdict = f"{', '.join(bounds)}: {'ok' if holds else 'FAILS'}" if bounds else ""
        digits = 0 if isinstance(value, int) or abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
        print(f"  {name:52}{value:10,.{digits}f} {unit:5} {verdict}".rstrip(), flush=True)
        if not holds:
            self._failed.append(name)


class Bench:
    """A running `opctl bench`."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def is_running(self) -> bool:
        return self._process.poll() is None

    def result(self) -> Map:
        output = self._process.communicate()[0]
        if self._process.returncode != 0:
            raise AssertionError(f"opctl bench failed: {output.decode()}")
        return dict(json.loads(output)["load"])


@contextmanager
def start_bench(daemon: Daemon, *arguments: Argument | float) -> Iterator[Bench]:
    words = [prefix() / "bin/opctl", "--url", daemon.url, "--json", "bench", *arguments]
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as process:
        try:
            yield Bench(process)
        finally:
            process.kill()


def bench(daemon: Daemon, *arguments: Argument | float) -> Map:
    with start_bench(daemon, *arguments) as running:
        return running.result()


def run_script(path: str, *arguments: Argument) -> None:
    """Runs one of the project's scripts. All that it starts ends with this call."""
    command = [str(word) for word in (ROOT / path, *arguments)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            assert process.wait() == 0, f"{path} failed; see above"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def mean_batch(load: Map) -> float:
    """Of the runs that served the requests."""
    total = sum(each["batch"] * each["requests"] for each in load["batches"])
    return float(total / load["outcomes"]["ok"]["count"])


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def successes(daemon: Daemon) -> int:
    (model,) = daemon.client.call("stats")["models"]
    return int(model["requests"] - model["failures"])


def worker_pids(daemon: Daemon) -> list[int]:
    return [worker["pid"] for worker in daemon.client.call("stats")["workers"]]


@contextmanager
def kept_apart(daemon: Daemon) -> Iterator[None]:
    """Gives the workers one half of the cores, and opd, this process and its children the other."""

    def pin(pids: Sequence[int], cores: Sequence[int]) -> None:
        for pid in pids:
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.sched_setaffinity(int(thread), cores)

    cores = sorted(os.sched_getaffinity(0))
    half = max(len(cores) // 2, 1)
    workers, others = worker_pids(daemon), [daemon.process.pid, os.getpid()]
    pin(workers, cores[-half:])
    pin(others, cores[:half])
    try:
        yield
    finally:
        pin(others + workers, cores)


def private_mib(pid: int) -> float:
    """Resident memory that is neither a file's nor shared."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def processor_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def shared_files(pid: int) -> list[Path]:
    """The daemon's memory for requests and for replies."""
    files = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it was closed meanwhile
            files[os.readlink(path)] = path
    return [path for target, path in files.items() if target.startswith("/memfd:opd-")]


def resident_mib(files: Sequence[Path]) -> float:
    return sum(path.stat().st_blocks for path in files) * 512 / MIB


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))
