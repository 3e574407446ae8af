"""Checks networks on opd against ONNX Runtime, and prints a Markdown table.

Each network runs in both formats at batch 1 and 3, or a whole detector on one image. The exit
status is 1 if any has a fault.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from models.catalogue import CORE, SHAPES, VIDEO, Network, samples, usual_shape
from support.client import CHANNELS_LAST, Array, Client, Map, OpdError, outline, tensor
from support.daemon import Daemon
from support.graphs import relative_error, run_onnxruntime
from tools.exporters import EXPORTERS

TOLERANCE = 1e-4
BATCHES = (1, 3)
DETECTION_TOLERANCE = 1e-3
"""Wider, since the features of a second stage depend on where the first put its boxes."""
LEAST_DETECTIONS = 5
LEAST_MATCHED = 0.95
"""The share of detections that need a twin. Near a tie or a threshold, rounding decides."""
HEAVY_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", "LSTM")

HEADER = (
    "| Model | Sample | Error | Conversions | Steps | On `reference` | Batchable |\n"
    "|---|---|--:|--:|--:|---|---|"
)


@dataclass
class Report:
    """Over all runs: the worst error, and the worst plan for channels-last input."""

    network: Network
    error: float = 0
    conversions: int = 0
    steps: int = 0
    on_reference: Counter[str] = field(default_factory=Counter)
    batchable: bool = False
    faults: list[str] = field(default_factory=list)

    def row(self) -> str:
        cells = [self.network.name, "x".join(map(str, self.network.shape))]
        if self.steps:
            slow = ", ".join(f"{count} {op}" for op, count in sorted(self.on_reference.items()))
            cells += [f"{self.error:.1e}", str(self.conversions), str(self.steps), slow or "none"]
            cells += ["yes" if self.batchable else "no"]
        else:
            cells += ["did not run", "", "", "", ""]
        return f"| {' | '.join(cells)} |"


def _match_detections(got: dict[str, Array], wanted: dict[str, Array]) -> list[float]:
    """For each wanted detection, its error against the one with the nearest box and score."""
    if len(got["scores"]) == 0:
        return [np.inf] * len(wanted["scores"])
    errors = []
    for row, (box, score) in enumerate(zip(wanted["boxes"], wanted["scores"], strict=True)):
        distances = np.abs(got["boxes"] - box).sum(1) + np.abs(got["scores"] / score - 1)
        twin = np.argmin(distances + (got["labels"] != wanted["labels"][row]))
        errors.append(max(relative_error(got[name][twin], wanted[name][row]) for name in wanted))
    return errors


def differences(
    network: Network, got: dict[str, Array], wanted: dict[str, Array]
) -> tuple[float, list[str]]:
    """The worst error, and any faults."""
    if not network.whole_detector:
        error = max(relative_error(got[name], want) for name, want in wanted.items())
        return error, [f"error {error:.1e}"] * (error > TOLERANCE)
    errors = _match_detections(got, wanted)
    matched = [error for error in errors if error <= DETECTION_TOLERANCE]
    count = max(len(errors), len(got["scores"]))
    enough = len(matched) >= max(LEAST_DETECTIONS, LEAST_MATCHED * count)
    return max(matched, default=0), [f"{len(matched)} of {count} detections match"] * (not enough)


def _profile(client: Client, x: Array) -> list[Map]:
    inputs = {"x": tensor(x, CHANNELS_LAST[x.ndim])}
    return list(client.infer("model", inputs, profile=True).info["steps"])


def _is_slow(step: Map) -> bool:
    return step["plugin"] == "reference" and step["kernel"] not in ("view", "in_place")


def share_on_reference(client: Client, x: Array) -> float:
    """Of the time that the steps take; the median of three runs."""
    runs = [_profile(client, x) for _ in range(3)]
    times = [[(step["time_us"] * _is_slow(step), step["time_us"]) for step in run] for run in runs]
    return float(np.median([slow / total for slow, total in np.sum(times, axis=1)]))


def _check_detector(client: Client, report: Report, x: Array, wanted: dict[str, Array]) -> None:
    for format in ("contiguous", "channels_last"):
        got = client.infer("model", {"x": tensor(x, format)}).outputs
        error, faults = differences(report.network, got, wanted)
        report.error = max(report.error, error)
        report.faults += [f"{fault} on {x.shape}, {format}" for fault in faults]
    steps = _profile(client, x)
    _note_steps(report, steps, sum(bool(step["conversion"]) for step in steps), x.shape)


def _compare(client: Client, report: Report, x: Array, wanted: dict[str, Array]) -> None:
    """Runs the first samples of `x`, whose outputs are `wanted`."""
    for name, want in wanted.items():
        if relative_error(want[0], want[1]) < 50 * TOLERANCE:
            report.faults.append(f"output {name} hardly depends on the input, so it tests little")
    for batch in BATCHES:
        for format in ("contiguous", CHANNELS_LAST[x.ndim]):
            got = client.infer("model", {"x": tensor(x[:batch], format)}).outputs
            error = max(relative_error(got[name], want[:batch]) for name, want in wanted.items())
            report.error = max(report.error, error)
            if error > TOLERANCE:
                report.faults.append(f"error {error:.1e} on {x[:batch].shape}, {format}")


def _note_steps(report: Report, steps: list[Map], conversions: int, shape: tuple[int, ...]) -> None:
    working = [step for step in steps if step["kernel"] not in ("view", "in_place")]
    slow = Counter(step["op"] for step in working if _is_slow(step))
    report.conversions = max(report.conversions, conversions)
    report.steps = max(report.steps, len(working))
    report.on_reference |= slow
    if heavy := sorted(op for op in slow if op in HEAVY_OPS or op.endswith("Pool")):
        report.faults.append(f"{', '.join(heavy)} on reference for {shape}")


def _inspect_plan(client: Client, report: Report, shape: tuple[int, ...]) -> None:
    plan = client.explain("model", {"x": outline(shape, CHANNELS_LAST[len(shape)])})
    _note_steps(report, plan["steps"], plan["conversions"], shape)
    if plan["conversions"] and report.network.name in CORE + VIDEO:
        causes = [step.get("forced_by") for step in plan["steps"] if step["conversion"]]
        report.faults.append(f"conversions for channels-last {shape}, forced by {causes}")


def check(network: Network) -> Report:
    report = Report(network)
    path = network.export()
    shapes = [network.shape]
    if network.free_size:
        *rest, height, width = network.shape
        shapes.append((*rest, height + 32, width + 64))
    with Daemon({file.name: file for file in path.parent.iterdir()}) as daemon:
        try:
            description = daemon.client.call("describe", model="model")
            report.batchable = description["batchable"]
            if not report.batchable and not network.whole_detector:
                report.faults.append(f"not batchable: {description['why_not']}")
            for shape in shapes:
                if network.whole_detector:
                    x = samples((1, *shape))
                    _check_detector(daemon.client, report, x, run_onnxruntime(path, {"x": x}))
                    continue
                x = samples((max(BATCHES), *shape))
                _compare(daemon.client, report, x, run_onnxruntime(path, {"x": x}))
                for batch in BATCHES:
                    _inspect_plan(daemon.client, report, (batch, *shape))
        except OpdError as error:
            report.faults.append(str(error))
    return report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tests/models/run", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=list(SHAPES),
        metavar="NAME[:CxHxW]",
        help="torchvision's name, timm's (timm.NAME if both have it), unet, detector, espcn, or a "
        "pretrained classifier on the hub (OWNER/NAME); default: the whole list",
    )
    parser.add_argument(
        "--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="default: %(default)s"
    )
    parser.add_argument(
        "--free-size", action="store_true", help="free height and width, and run a second size"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    faults = []
    print(HEADER)
    for word in arguments.names:
        name, _, sizes = word.partition(":")
        try:
            shape = tuple(map(int, sizes.split("x"))) if sizes else usual_shape(name)
            report = check(Network(name, shape, arguments.exporter, arguments.free_size))
        except Exception as error:  # one failed export or daemon must not cost the other rows
            report = Report(Network(name, ()), faults=[f"{type(error).__name__}: {error}"])
        print(report.row(), flush=True)
        faults += [f"{name}: {fault}" for fault in report.faults]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
