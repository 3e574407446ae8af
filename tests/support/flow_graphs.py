"""Random graphs with nested control flow, sequences and sizes that depend on the data.

Every tensor is float32 of shape [rows, CHANNELS, SIDE, SIDE]. Tensors with the same `rows` label
have as many rows, so they can be combined. Conditions test whole numbers that no rounding can move.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from support.client import Array
from support.graphs import make_model, node

CHANNELS, SIDE = 4, 3
DEEPEST = 3
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def port(name: str, element: int = FLOAT, shape: list[None] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, shape)


@dataclass(frozen=True)
class Tensor:
    name: str
    rows: str


@dataclass
class Scope:
    """One graph being built. It sees the tensors and the whole numbers of those around it."""

    dice: np.random.Generator
    serials: "count[int]"
    constants: dict[str, Array]
    tensors: list[Tensor]
    numbers: list[str]
    depth: int = 0
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def fresh(self) -> str:
        return f"v{next(self.serials)}"

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(node(op, list(inputs), [output := self.fresh()], **attributes))
        return output

    def constant(self, value: object, dtype: type = np.int64) -> str:
        """It is an initializer of the model, or a Constant node here."""
        array: Array = np.array(value, dtype)
        if self.dice.random() < 0.5:
            return self.add("Constant", value=array)
        self.constants[name := self.fresh()] = array
        return name

    def pick(self, rows: str | None = None) -> Tensor:
        fitting = [t for t in self.tensors if rows in (None, t.rows)][-4:]
        return fitting[self.dice.integers(len(fitting))]

    def length(self, tensor: Tensor) -> str:
        return self.add("Gather", self.add("Shape", tensor.name), self.constant(0))

    def number(self, limit: int) -> str:
        """Below the limit, and from a shape, the input `k` or an iteration's number."""
        source = self.length(self.pick()) if self.dice.random() < 0.5 else None
        source = source or self.numbers[self.dice.integers(len(self.numbers))]
        return self.add("Mod", source, self.constant(limit))

    def condition(self) -> str:
        return self.add("Less", self.number(3), self.constant(self.dice.integers(1, 3)))

    def inner(self, *tensors: Tensor, number: str | None = None) -> "Scope":
        numbers = [*self.numbers, number] if number else self.numbers
        seen = [*self.tensors, *tensors]
        scope = Scope(self.dice, self.serials, self.constants, seen, numbers, self.depth + 1)
        scope.grow(int(self.dice.integers(0, 4)))
        return scope

    def graph(self, inputs: list[onnx.ValueInfoProto], *outputs: str) -> onnx.GraphProto:
        """A Loop's condition comes first, and is the only output that is not float32."""
        kinds = [BOOL if i == 0 and len(inputs) == 3 else FLOAT for i in range(len(outputs))]
        ports = [port(self.add("Identity", y), k) for y, k in zip(outputs, kinds, strict=True)]
        return helper.make_graph(self.nodes, self.fresh(), inputs, ports)

    def grow(self, steps: int) -> None:
        plain = [self.unary, self.binary, self.convolve, self.select, self.join, self.sequence]
        nested = [self.branch, self.branch, self.loop, self.growing_loop, self.scan]
        makers = plain + (nested if self.depth < DEEPEST else [])
        makers += [] if self.depth else [self.map]  # ONNX Runtime fails on a nested one
        for _ in range(steps):
            self.tensors.append(makers[self.dice.integers(len(makers))](self.pick()))

    def unary(self, x: Tensor) -> Tensor:
        op = ["Tanh", "Relu", "Neg", "Transpose"][self.dice.integers(4)]
        attributes = {"perm": [0, 1, 3, 2]} if op == "Transpose" else {}
        return Tensor(self.add(op, x.name, **attributes), x.rows)

    def binary(self, x: Tensor) -> Tensor:
        op = ["Add", "Sub", "Max"][self.dice.integers(3)]
        return Tensor(self.add(op, x.name, self.pick(x.rows).name), x.rows)

    def convolve(self, x: Tensor) -> Tensor:
        """The larger kernel has enough weights to get a plan wherever it is."""
        size = [1, 3][self.dice.integers(2)]
        weights = self.dice.standard_normal((CHANNELS, CHANNELS, size, size)) / (2 * size)
        y = self.add("Conv", x.name, self.constant(weights, np.float32), pads=[size // 2] * 4)
        return Tensor(y, x.rows)

    def select(self, x: Tensor) -> Tensor:
        """The first row, and some others."""
        rows = self.add("Range", self.constant(0), self.length(x), self.constant(1))
        step = self.add("Add", self.number(3), self.constant(1))
        kept = self.add("Equal", self.add("Mod", rows, step), self.constant(0))
        places = self.add("Squeeze", self.add("NonZero", kept), self.constant([0]))
        return Tensor(self.add("Gather", x.name, places), self.fresh())

    def join(self, x: Tensor) -> Tensor:
        return Tensor(self.add("Concat", x.name, self.pick().name, axis=0), self.fresh())

    def sequence(self, x: Tensor) -> Tensor:
        """Channels are split, moved about and joined."""
        keeps = int(self.dice.integers(2))
        parts = self.add("SplitToSequence", x.name, axis=1, keepdims=keeps)
        moved = self.add("SequenceAt", parts, self.add("Neg", self.number(CHANNELS)))
        parts = self.add("SequenceErase", parts, self.number(CHANNELS))
        parts = self.add("SequenceInsert", parts, moved, self.constant(self.dice.integers(-3, 4)))
        return Tensor(self.add("ConcatFromSequence", parts, axis=1, new_axis=1 - keeps), x.rows)

    def branch(self, x: Tensor) -> Tensor:
        rows = x.rows if self.dice.random() < 0.7 else None
        scopes = {"then_branch": self.inner(), "else_branch": self.inner()}
        branches = {key: s.graph([], s.pick(rows).name) for key, s in scopes.items()}
        return Tensor(self.add("If", self.condition(), **branches), rows or self.fresh())

    def body(self, rows: str) -> tuple["Scope", list[onnx.ValueInfoProto]]:
        ports = [port(self.fresh(), INT64, []), port(self.fresh(), BOOL, []), port(self.fresh())]
        return self.inner(Tensor(ports[2].name, rows), number=ports[0].name), ports

    def loop(self, x: Tensor) -> Tensor:
        """It gives its last state plus the largest of all."""
        body, ports = self.body(x.rows)
        graph = body.graph(ports, body.condition(), body.pick(x.rows).name, body.pick(x.rows).name)
        trips = self.add("Add", self.number(3), self.constant(1))
        last, stack = self.fresh(), self.fresh()
        self.nodes.append(
            node("Loop", [trips, self.constant(True, bool), x.name], [last, stack], body=graph)
        )
        peak = self.add("ReduceMax", stack, axes=[0], keepdims=0)
        return Tensor(self.add("Add", last, peak), x.rows)

    def growing_loop(self, x: Tensor) -> Tensor:
        body, ports = self.body(self.fresh())
        row = body.add("Slice", body.pick().name, body.constant([-1]), body.constant([1 << 30]))
        graph = body.graph(ports, ports[1].name, body.add("Concat", ports[2].name, row, axis=0))
        y = self.add("Loop", self.number(7), "", x.name, body=graph)
        return Tensor(y, self.fresh())

    def scan(self, x: Tensor) -> Tensor:
        """Over the rows, or over the columns of each."""
        axis = [0, 3][self.dice.integers(2)]
        state, part = self.fresh(), self.fresh()
        body = self.inner(Tensor(state, x.rows))
        after = body.add("Tanh", body.pick(x.rows).name)
        out = body.add("Add", part, body.add("ReduceMax", after, keepdims=0))
        outputs = [self.fresh(), self.fresh()]
        graph = body.graph([port(state), port(part)], after, out)
        for output, rank in zip(graph.output, (4, 3), strict=True):
            output.CopyFrom(port(output.name, FLOAT, [None] * rank))
        attributes = {
            "body": graph,
            "scan_input_axes": [axis],
            "scan_output_axes": [axis - 4 * int(self.dice.integers(2))],
            "scan_input_directions": [int(self.dice.integers(2))],
            "scan_output_directions": [int(self.dice.integers(2))],
        }
        self.nodes.append(node("Scan", [x.name, x.name], outputs, num_scan_inputs=1, **attributes))
        return Tensor(self.add("Sub", *outputs), x.rows)

    def map(self, x: Tensor) -> Tensor:
        item = Tensor(self.fresh(), self.fresh())
        body = self.inner(item)
        graph = body.graph([port(item.name)], body.pick(item.rows).name)
        items = self.add("SequenceConstruct", x.name, self.pick().name)
        results = self.add("SequenceMap", items, body=graph)
        return Tensor(self.add("ConcatFromSequence", results, axis=0), self.fresh())


def random_model(seed: int) -> onnx.ModelProto:
    """Its inputs are `x`, and `k`, a whole number that is not negative."""
    scope = Scope(np.random.default_rng(seed), count(), {}, [Tensor("x", "N")], ["k"])
    scope.grow(int(scope.dice.integers(1, 7)))
    outputs = {scope.add("Identity", t.name): (np.float32, None) for t in scope.tensors[-2:]}
    inputs: dict[str, Any] = {"x": ["N", CHANNELS, SIDE, SIDE], "k": (np.int64, [])}
    return make_model(scope.nodes, inputs, outputs, scope.constants)
