"""Useful throughput, memory and `health` at ten times capacity."""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from soak.common import (
    SPARE_CORE,
    Figures,
    bench,
    kept_apart,
    milliseconds,
    paired_shares,
    private_mib,
    processor_seconds,
    quantile,
    resident_mib,
    resnet,
    shared_files,
    start_bench,
    successes,
)
from support.daemon import Argument, Daemon, wait_until

ROUNDS = 5
SHARED_ROUNDS = 3
SECONDS = 3.5
PEAK_SECONDS = 1.5


@dataclass
class Record:
    peaks: list[float] = field(default_factory=list)
    useful: list[float] = field(default_factory=list)
    refusal_ms: list[float] = field(default_factory=list)
    health_ms: list[float] = field(default_factory=list)
    memory_mib: list[float] = field(default_factory=list)
    daemon_cores: list[float] = field(default_factory=list)

    def share(self) -> float:
        return statistics.median(paired_shares(self.peaks, self.useful))


def peak(daemon: Daemon, concurrency: int) -> float:
    """From the end of one batch to that of a later one, since the start of a load is slower."""

    def next_batch() -> tuple[int, float]:
        before = successes(daemon)
        wait_until(lambda: successes(daemon) > before)
        return successes(daemon), time.perf_counter()

    with start_bench(daemon, "net", "--concurrency", concurrency, "--duration", 600, "--warmup", 0):
        next_batch()
        first = next_batch()
        time.sleep(PEAK_SECONDS)
        last = next_batch()
    daemon.opctl("bench", "net", "--runs", 1, "--warmup", 0)  # waits for the abandoned batch
    return (last[0] - first[0]) / (last[1] - first[1])


def flood(daemon: Daemon, record: Record, *options: str | float) -> None:
    """Only the time of the flood counts, and not that in which the queue drains after it."""
    pid = daemon.process.pid
    shared, counts = shared_files(pid), []
    rate: list[str | float] = [
        "--rate",
        10 * record.peaks[-1],
        "--duration",
        SECONDS,
        "--warmup",
        0,
    ]
    with start_bench(daemon, "net", *rate, *options) as running:
        end, spent = time.perf_counter() + SECONDS, processor_seconds(pid)
        while time.perf_counter() < end:
            time.sleep(0.004)
            record.health_ms.append(milliseconds(lambda: daemon.client.call("health")))
            record.memory_mib.append(resident_mib(shared) + private_mib(pid))
            counts.append((successes(daemon), time.perf_counter()))
        record.daemon_cores.append((processor_seconds(pid) - spent) / SECONDS)
        load = running.result()
    assert load["unsent"] == 0, "the machine cannot offer that load"
    assert set(load["outcomes"]) <= {"ok", "overloaded", "deadline_exceeded"}, load
    # Successes come a batch at a time, so the time starts and ends with a batch.
    steps = [now for before, now in itertools.pairwise(counts) if now[0] > before[0]]
    assert len(steps) > 1 and end - steps[-1][1] < SECONDS / 4, "the successes stopped"
    record.useful.append((steps[-1][0] - steps[0][0]) / (steps[-1][1] - steps[0][1]))
    record.refusal_ms.append(load["outcomes"]["overloaded"]["p99_us"] / 1e3)


def measure(daemon: Daemon, rounds: int, concurrency: int, *options: str | float) -> Record:
    record = Record(peaks=[peak(daemon, concurrency)])
    for _ in range(rounds):
        flood(daemon, record, *options)
        record.peaks.append(peak(daemon, concurrency))
    return record


def serve(flags: Sequence[Argument], budget_mib: int) -> Daemon:
    return Daemon({"net": resnet()}, [*flags, "--max-memory-bytes", f"{budget_mib}M"])


def best_concurrency(daemon: Daemon) -> int:
    bench(daemon, "net", "--concurrency", 32, "--runs", 64)
    return max((8, 64, 8, 64), key=lambda concurrency: peak(daemon, concurrency))


def show_health(figures: Figures, budget_mib: int, *records: Record) -> None:
    """The bounds hold for the worst of the records."""
    cores = statistics.median(records[0].daemon_cores)
    memory = max(max(record.memory_mib) for record in records)
    health = max(quantile(record.health_ms, 0.99) for record in records)
    figures.show("opd's own use of the processor", cores, "cores")
    figures.show("opd's most memory", memory, "MiB", most=budget_mib)
    figures.show("health, p99", health, "ms", most=10)
    figures.show("refusals, p99", statistics.median(records[0].refusal_ms), "ms")


def overload(figures: Figures, budget_mib: int, *options: str | float) -> None:
    with serve(SPARE_CORE, budget_mib) as daemon:
        with kept_apart(daemon):
            concurrency = best_concurrency(daemon)
            record = measure(daemon, ROUNDS, concurrency, *options)
        mingled = measure(daemon, SHARED_ROUNDS, concurrency, *options)
    figures.show("peak throughput", statistics.median(record.peaks), "/s")
    figures.show("useful throughput at ten times that", statistics.median(record.useful), "/s")
    figures.show("as a share of the peak", record.share(), "%", least=90)
    figures.show("  when the load may run on the worker's cores", mingled.share(), "%")
    show_health(figures, budget_mib, record, mingled)


def overload_every_core(figures: Figures) -> None:
    """Its share has no bound, since most of what the worker loses goes to making the load."""
    with serve([], 384) as daemon:
        record = measure(daemon, SHARED_ROUNDS, best_concurrency(daemon))
    figures.show("peak throughput", statistics.median(record.peaks), "/s")
    figures.show("useful throughput, as a share of it", record.share(), "%")
    show_health(figures, 384, record)


def main() -> None:
    with Figures() as figures:
        print(" ResNet-18, where the queue fills first")
        overload(figures, 384)
        print(" The same, where the budget fills first, and with a timeout of 0.5 s")
        overload(figures, 96, "--timeout", 0.5)
        print(" The first again, with the worker on every core, beside the load")
        overload_every_core(figures)
