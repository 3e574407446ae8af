"""Puts opd under load and faults on this machine alone. Each part prints its figures, and fails if
one is out of bounds. docs/reference/benchmarks.md gives the methods."""

import argparse
import importlib
import signal
import sys
import time
import traceback

from bench.speed.__main__ import describe_machine, positive
from soak import fuzz, mixed
from soak.common import BUILD_SECONDS

# Each is a module with a main() that raises on failure; and the seconds after which it is ended.
PARTS = {
    "mixed": mixed.time_limit(mixed.REQUESTS),
    "overload": 600,
    "idle": 180,
    "batching": 120,
    "shapes": 900,
    "deadline": 120,
    "remote": 300,
    "tsan": BUILD_SECONDS + 900,
    "fuzz": fuzz.time_limit(fuzz.SECONDS),
}


def make_parser() -> argparse.ArgumentParser:
    def summary(name: str) -> str:
        return (importlib.import_module(f"soak.{name}").__doc__ or "").partition("\n")[0]

    parser = argparse.ArgumentParser(
        "tests/soak/run",
        description=__doc__,
        epilog="\n".join(["parts:", *(f"  {name:10}{summary(name)}" for name in PARTS)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all of them")
    parser.add_argument(
        "--fuzz-seconds",
        type=positive,
        default=fuzz.SECONDS,
        metavar="N",
        help="processor time for each fuzzer (default: %(default)s)",
    )
    parser.add_argument(
        "--requests",
        type=positive,
        default=mixed.REQUESTS,
        metavar="N",
        help="for `mixed` (default: %(default)s)",
    )
    return parser


def run_part(name: str, limit: int, *arguments: int) -> bool:
    def on_alarm(*_: object) -> None:
        raise TimeoutError(f"{name} did not end within {limit} s")

    print(f"\n{name}", flush=True)
    signal.signal(signal.SIGALRM, on_alarm)
    signal.alarm(limit)
    start = time.monotonic()
    try:
        importlib.import_module(f"soak.{name}").main(*arguments)
    except AssertionError as error:
        print(f"{name} FAILED: {error}", flush=True)
    except Exception:
        traceback.print_exc()
    else:
        return True
    finally:
        signal.alarm(0)
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    return False


def main() -> None:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    names = options.parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    limits = {**PARTS, "fuzz": fuzz.time_limit(options.fuzz_seconds)}
    limits["mixed"] = mixed.time_limit(options.requests)
    arguments = {"fuzz": [options.fuzz_seconds], "mixed": [options.requests]}
    # Parts end what they started as they unwind, which these signals would not let them do.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))

    print(f"On {describe_machine()}")
    failed = [name for name in names if not run_part(name, limits[name], *arguments.get(name, []))]
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")
    print(f"\nPassed: {', '.join(names)}")


if __name__ == "__main__":
    main()
