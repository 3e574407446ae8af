"""Models that do more than convolve, against ONNX Runtime."""

import sys
from itertools import cycle

import numpy as np

from bench.speed.common import Case, Options, Report, infer_request, serve, table, take_turns
from bench.speed.peers import onnx_runtime_session
from models.check import differences, share_on_reference
from support.client import Result, channels_last

POOL_BYTES = 160 << 20
"""Of inputs, which all differ a little, since a detector's inner sizes change with each picture."""


def _measure(case: Case, options: Options) -> list[object]:
    path, x = case.network.export(), case.input()
    generator = np.random.default_rng(0)
    pool = [
        x + np.float32(0.1) * generator.standard_normal(x.shape, np.float32)
        for _ in range(max(1, POOL_BYTES // x.nbytes))
    ]
    arrays, requests = cycle(pool), cycle([infer_request(each) for each in pool])
    session = onnx_runtime_session(path, options.threads)
    names = [port.name for port in session.get_outputs()]
    wanted = dict(zip(names, session.run(None, {"x": x}), strict=True))
    with serve(path, options.threads) as daemon:
        client = daemon.client
        got = client.infer("model", {"x": channels_last(x)}).outputs
        if faults := differences(case.network, got, wanted)[1]:
            sys.exit(f"{case.name}: {faults[0]}")
        ours, theirs = take_turns(
            [
                lambda: Result(client.exchange(next(requests))).outputs,
                lambda: session.run(None, {"x": next(arrays)}),
            ],
            options.rounds,
        )
        share = share_on_reference(client, x)
    times = (f"{taken * 1e3:.1f}" for taken in (ours, theirs))
    size = "x".join(map(str, x.shape[2:]))
    return [case.name, size, *times, f"{theirs / ours:.2f}", f"{share:.1%}"]


def compare(options: Options) -> Report:
    """whole detectors and the like, against ONNX Runtime"""
    header = ["Model", "Input", "opd", "ONNX Runtime", "Ratio", "On `reference`"]
    return Report(table(header, [_measure(case, options) for case in options.cases]))
