"""Quantised models, against the other runtimes and against their float originals."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from bench.speed.common import Case, Options, Report, opd, serve, table, take_turns
from bench.speed.peers import onnx_runtime, open_vino
from models.catalogue import samples
from support.daemon import Daemon
from support.quantized import quantize

HEADER = [
    *("Model", "Batch", "opd, float32", "opd", "ONNX Runtime", "OpenVINO"),
    *("Speed-up", "Ratio"),
]
SLACK = 1.4
"""How much further from the float model opd's answer may be than the further peer's."""

LEVELS = {
    "AVX-512 VNNI": ("avx512_vnni", "avx_vnni"),
    "AVX-512": ("avx512bw", "avx512_vnni,avx512_vbmi"),
    "AVX-VNNI": ("avx_vnni", "avx512"),
    "AVX2": ("avx2", "avx512,avx_vnni"),
}
"""The flag of /proc/cpuinfo that each needs, and the --cpu-mask that selects it."""


@contextmanager
def quantized(case: Case) -> Iterator[Path]:
    """As ONNX Runtime's static quantiser writes it: QDQ, with a scale for each channel."""
    feeds = [{"x": samples((2, *case.network.shape), seed)} for seed in range(1, 5)]
    model = onnx.load(case.network.export())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(quantize(model, feeds=feeds, per_channel=True, activation_type="QUInt8"), path)
        yield path


def compare(options: Options) -> Report:
    """int8 against float32, and against the other runtimes' int8"""
    rows, ratios = [], []
    for case in options.cases:
        x, threads = case.input(), options.threads
        with (
            quantized(case) as path,
            serve(case.network.export(), threads) as wide,
            serve(path, threads) as narrow,
        ):
            engines = [opd(wide.client, x), opd(narrow.client, x)]
            engines += [onnx_runtime(path, x, threads), open_vino(path, x, threads)]
            want = engines[0]()
            own, *others = (np.linalg.norm(engine() - want) for engine in engines[1:])
            if not own <= SLACK * max(others):
                sys.exit(f"{case.name}: opd's error is {own / max(others):.1f} times the peers'")
            slow, fast, *peers = times = take_turns(engines, options.rounds)
        ratios.append(min(peers) / fast)
        figures = [*(t * 1e3 for t in times), slow / fast, ratios[-1]]
        rows.append([case.name, case.batch, *(f"{figure:.2f}" for figure in figures)])
    mean = statistics.geometric_mean(ratios)
    summary = f"Times are in ms. The geometric mean of the ratios is {mean:.2f}."
    return Report(f"{table(HEADER, rows)}\n\n{summary}")


def levels(options: Options) -> Report:
    """int8 against float32, at each level that this CPU has"""
    flags = Path("/proc/cpuinfo").read_text().split()
    masks = {name: mask for name, (flag, mask) in LEVELS.items() if flag in flags}
    if not masks:
        return Report("This CPU has only the portable level.")
    rows = []
    for case in options.cases:
        row: list[object] = [case.name, case.batch]
        with quantized(case) as path:
            for mask in masks.values():
                words = ["--threads", str(options.threads), "--cpu-mask", mask]
                with (
                    Daemon({"model": case.network.export()}, words) as wide,
                    Daemon({"model": path}, words) as narrow,
                ):
                    engines = [opd(daemon.client, case.input()) for daemon in (narrow, wide)]
                    fast, slow = take_turns(engines, options.rounds)
                row.append(f"{fast * 1e3:.2f} and {slow * 1e3:.2f}")
        rows.append(row)
    summary = "Each cell has the ms of int8 and of float32."
    return Report(f"{table(['Model', 'Batch', *masks], rows)}\n\n{summary}")
