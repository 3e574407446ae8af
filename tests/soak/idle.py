"""Throughput beside 1,000 idle connections."""

import math
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from soak.common import (
    DIGITS,
    SPARE_CORE,
    Figures,
    kept_apart,
    paired_shares,
    private_mib,
    processor_seconds,
    start_bench,
    successes,
)
from support.client import CLIENT_GREETING, SERVER_GREETING, Client
from support.daemon import Daemon, wait_until

CLIENTS = 32
IN_FLIGHT = 128
"""With one batch in all, the load would either overlap with the worker or wait for it, by chance,
and throughput would swing by a factor of two."""
CONNECTIONS = 1000
TURNS = 160
TURN_SECONDS = 0.05
SETTLE_SECONDS = 0.03
"""For the kernel, which frees closed sockets a little later."""
NOISE = 5
"""Percent."""


def connections(daemon: Daemon) -> int:
    return int(daemon.client.call("stats")["connections"])


@contextmanager
def crowd(daemon: Daemon) -> Iterator[None]:
    before = connections(daemon)
    with ExitStack() as stack:
        idlers = [stack.enter_context(Client(daemon.url, greet=False)) for _ in range(CONNECTIONS)]
        for idler in idlers:
            idler.socket.sendall(CLIENT_GREETING)
        assert all(idler.read(8) == SERVER_GREETING for idler in idlers), "opd did not greet"
        yield
        assert connections(daemon) == before + CONNECTIONS, "opd closed idle connections"
    wait_until(lambda: connections(daemon) == before)


class Turn(NamedTuple):
    throughput: float
    cost_us: float
    """opd's processor time for a request, which would grow even if the worker set the pace."""


def take_turn(daemon: Daemon) -> Turn:
    def look() -> tuple[int, float, float]:
        return successes(daemon), time.perf_counter(), processor_seconds(daemon.process.pid)

    time.sleep(SETTLE_SECONDS)
    first = look()
    time.sleep(TURN_SECONDS)
    count, seconds, spent = (now - before for before, now in zip(first, look(), strict=True))
    return Turn(count / seconds, 1e6 * spent / max(count, 1))


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Holds the true median with 95% confidence, whatever the distribution."""
    ordered = sorted(values)
    outside = math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1
    return ordered[outside], ordered[-1 - outside]


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with Daemon({"digits": DIGITS}, SPARE_CORE) as daemon:
        memory = private_mib(daemon.process.pid)
        with crowd(daemon):
            memory = private_mib(daemon.process.pid) - memory
        # One load runs throughout, on fixed cores, so that only the crowd differs between turns.
        load = f"digits --connections {CLIENTS} --concurrency {IN_FLIGHT} --duration 600".split()
        with kept_apart(daemon), start_bench(daemon, *load) as running:
            wait_until(lambda: connections(daemon) > CLIENTS + 1)
            alone, crowded = [take_turn(daemon)], []
            for _ in range(TURNS):
                with crowd(daemon):
                    crowded.append(take_turn(daemon))
                alone.append(take_turn(daemon))
            assert running.is_running(), "the load ended early"
    rates = [[turn.throughput for turn in turns] for turns in (alone, crowded)]
    costs = [[turn.cost_us for turn in turns] for turns in (alone, crowded)]
    shares = paired_shares(*rates)
    low, high = median_interval(shares)
    with Figures() as figures:
        figures.show(f"{CLIENTS} clients", statistics.median(rates[0]), "/s")
        figures.show(f"beside {CONNECTIONS:,} idle ones", statistics.median(rates[1]), "/s")
        figures.show("as a share of the former", statistics.median(shares), "%", least=100 - NOISE)
        figures.show("  with 95% confidence, from", low, "%")
        figures.show("  to", high, "%")
        figures.show("opd's processor time for a request", statistics.median(costs[0]), "us")
        cost = statistics.median(paired_shares(*costs))
        figures.show("beside the idle ones, as a share of that", cost, "%", most=100 + NOISE)
        figures.show("memory for all the idle ones", memory, "MiB")
