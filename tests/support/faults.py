"""Models that stall or crash their worker on cue, through tests/plugins/faults.c."""

from pathlib import Path

import onnx

from support.client import Array, Client, encode
from support.daemon import Argument, build_folder, wait_until
from support.graphs import Shape, make_model, node, random

DOMAIN = "test.faults"
POISON = 666
"""The element on which Trap crashes."""

IMAGES: Shape = ["N", 3, "H", "W"]


def echo_model(*nodes: onnx.NodeProto) -> onnx.ModelProto:
    """A model whose output y is its input x; by default through Identity."""
    return make_model(nodes or [node("Identity", "x", "y")], {"x": IMAGES}, {"y": IMAGES})


def image(seed: int = 0, samples: int = 1, side: int = 4) -> Array:
    return random(samples, 3, side, side, seed=seed)


class Faults:
    """Give `flags` to a daemon that serves one of these models.

    `gated` echoes its input, but waits while the gate is shut, and crashes on POISON.
    `warm_gated` waits likewise, except when it is loaded.
    `walled` is like `warm_gated`, but is priced as a long step, so other jobs run beside it.
    `slow` echoes its input after 25 ms for each run.
    `mined` crashes the worker that loads it.
    """

    def __init__(self, folder: Path) -> None:
        plugins = folder / "plugins"
        plugins.mkdir()
        self.plugin = build_folder() / "tests/plugins/.libs/faults.so"
        (plugins / "faults.so").symlink_to(self.plugin)
        self.gate = folder / "gate"
        self._entered = folder / "gate.entered"
        self.flags: list[Argument] = ["--plugins", plugins]
        self.slow = echo_model(node("Nap", "x", "y", domain=DOMAIN))
        self.mined = echo_model(node("Mine", "x", "y", domain=DOMAIN))
        self.warm_gated = echo_model(node("Door", "x", "y", domain=DOMAIN, path=str(self.gate)))
        self.walled = echo_model(node("Wall", "x", "y", domain=DOMAIN, path=str(self.gate)))
        self.gated = echo_model(
            node("Gate", "x", "passed", domain=DOMAIN, path=str(self.gate)),
            node("Trap", "passed", "y", domain=DOMAIN),
        )

    def shut(self) -> None:
        self._entered.unlink(missing_ok=True)
        self.gate.touch()

    def open(self) -> None:
        self.gate.unlink(missing_ok=True)

    def wait_for_entry(self) -> None:
        """Until a worker reaches the shut gate, since it was shut or since the last call."""
        wait_until(self._entered.exists)
        self._entered.unlink()

    def occupy(self, client: Client, model: str = "gated") -> int:
        """Holds a worker at the gate with one request, and returns the request's id."""
        self.shut()
        request_id = client.send(encode("infer", model=model, inputs={"x": image()}))
        self.wait_for_entry()
        return request_id
