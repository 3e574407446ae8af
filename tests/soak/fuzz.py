"""The fuzzers of messages, run_op, the ONNX reader and the config, under ASan and UBSan."""

import math
import os

from soak.common import BUILD_SECONDS, run_script

TARGETS = ["messages", "run_op", "onnx", "config"]
SECONDS = 600


def time_limit(seconds: int) -> int:
    """The fuzzers count processor time, of which a busy machine may give them only half."""
    turns = math.ceil(len(TARGETS) / len(os.sched_getaffinity(0)))
    return BUILD_SECONDS + 2 * turns * seconds


def main(seconds: int) -> None:
    run_script("tests/fuzz/run", seconds, *TARGETS)
