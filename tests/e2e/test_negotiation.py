"""Which conversions a plan makes, and how they are shown."""

from itertools import pairwise

import numpy as np
import pytest

from support.client import OpdError, channels_last, outline, tensor
from support.daemon import Daemon, build_folder
from support.graphs import assert_close, make_model, node, random, run_onnxruntime

IMAGE = {"x": ["N", 32, 12, 10]}
WEIGHTS = {name: random(32, 32, 3, 3, seed=i) / 16 for i, name in enumerate("uvw")}
LAST_AXIS = {"last": np.array(-1)}


def conv(source, weights, result, **attributes):
    return node("Conv", [source, weights], result, pads=[1, 1, 1, 1], **attributes)


def custom(source, result):
    return node("RunningSum", source, result, domain="test.rows")


def standard(source, result):
    return node("CumSum", [source, "last"], result)


def sandwich(middle, layers):
    nodes = [conv("x", "u", "t0"), *(middle(f"t{i}", f"t{i + 1}") for i in range(layers))]
    nodes += [conv(f"t{layers}", "v", "y")]
    return make_model(nodes, IMAGE, {"y": None}, WEIGHTS | LAST_AXIS)


def fork(middle):
    nodes = [conv("x", "u", "t"), middle("t", "a"), middle("t", "b"), conv("t", "v", "c")]
    nodes += [node("Mul", "a b", "ab"), middle("ab", "y"), node("Relu", "c", "z")]
    return make_model(nodes, IMAGE, {"y": None, "z": None}, WEIGHTS | LAST_AXIS)


def ints(*values):
    return np.array(values, np.int64)


MODELS = {
    "one": sandwich(custom, 1),
    "three": sandwich(custom, 3),
    "fork": fork(custom),
    "plain": sandwich(custom, 0),
    "tensorflow": make_model(
        [
            node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
            conv("a", "u", "b"),
            node("Transpose", "b", "y", perm=[0, 2, 3, 1]),
        ],
        {"x": ["N", 12, 10, 32]},
        constants=WEIGHTS,
    ),
    "classifier": make_model(
        [conv("x", "u", "a"), node("Flatten", "a", "b"), node("Gemm", "b fc", "y", transB=1)],
        IMAGE,
        constants=WEIGHTS | {"fc": random(7, 32 * 12 * 10)},
    ),
    "branches": make_model(
        [
            conv("x", "u", "a"),
            conv("x", "v", "b"),
            node("Concat", "a b", "ab", axis=1),
            conv("x", "w", "c"),
            node("Concat", "a b c", "abc", axis=1),
            node("Slice", "ab from to one", "middle"),
            conv("middle", "u", "y"),
        ],
        IMAGE,
        ["y", "abc"],
        WEIGHTS | {"from": ints(16), "to": ints(48), "one": ints(1)},
    ),
    "shuffle": make_model(
        [
            conv("x", "u", "a"),
            node("Reshape", "a grouped", "b"),
            node("Transpose", "b", "c", perm=[0, 2, 1, 3, 4]),
            node("Reshape", "c flat", "d"),
            conv("d", "v", "y"),
        ],
        IMAGE,
        constants=WEIGHTS | {"grouped": ints(0, 2, 16, 12, 10), "flat": ints(0, 32, 12, 10)},
    ),
}


def chain(*steps):
    """Each step is (operator, further inputs, attributes)."""
    names = ["x", *(f"t{i}" for i in range(1, len(steps))), "y"]
    nodes = [
        node(op, [source, *more], result, **attributes)
        for (op, more, attributes), (source, result) in zip(steps, pairwise(names), strict=True)
    ]
    constants = {"twice": np.float32([1, 1, 2, 2]), "rows": ints(0, 768, 20), "half": ints(16)}
    constants |= {"zero": ints(0), "one": ints(1)}
    return make_model(nodes, IMAGE, {"y": None}, WEIGHTS | constants)


CONV = ("Conv", ["u"], {"pads": [1, 1, 1, 1]})
SUM = ("RunningSum", [], {"domain": "test.rows", "name": "culprit"})
GROW = ("Resize", ["", "twice"], {})
RELU, EXP, SINE = ((op, [], {}) for op in ("Relu", "Exp", "Sin"))

# In each, it is cheapest to convert before the tensor grows.
LOSSES = {
    "at_the_input": chain(GROW, SUM),
    "inside": chain(CONV, GROW, SUM, CONV),
    "far_ahead": chain(CONV, GROW, RELU, EXP, SUM, RELU),
    "past_a_view": chain(GROW, ("Slice", ["zero", "half", "one"], {}), EXP, SUM),
    "past_a_strided_kernel": chain(CONV, GROW, SINE, SUM, CONV),
    "by_a_reshape": chain(GROW, EXP, ("Reshape", ["rows"], {"name": "culprit"}), EXP),
}
MODELS |= LOSSES | {
    "amid_pointwise": chain(EXP, ("Conv", ["u"], {**CONV[2], "name": "culprit"}), EXP, SINE),
    "pointwise": chain(RELU, EXP),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    plugins = tmp_path_factory.mktemp("plugins")
    (plugins / "rows.so").symlink_to(build_folder() / "tests/plugins/.libs/rows.so")
    with Daemon(MODELS, ["--plugins", plugins, "--log-level", "debug"]) as running:
        yield running


def conversions(plan):
    steps = [step for step in plan["steps"] if step["conversion"]]
    assert len(steps) == plan["conversions"]
    return steps


@pytest.mark.parametrize(("name", "layers"), [("one", 1), ("three", 3)])
@pytest.mark.parametrize("samples", [1, 3])
def test_contiguous_operators_between_convolutions_cost_two_conversions(
    daemon, name, layers, samples
):
    x = random(samples, 32, 12, 10)
    result = daemon.client.infer(name, {"x": channels_last(x)})
    assert_close(result.output, run_onnxruntime(sandwich(standard, layers), {"x": x})["y"], 1e-4)
    assert (result.info["conversions"], result.format) == (2, "channels_last")

    plan = daemon.client.explain(name, {"x": channels_last(x)})
    away, back = conversions(plan)
    assert (away["formats_in"], away["formats_out"]) == (["channels_last"], ["contiguous"])
    assert (away["forced_by"]["op"], back["forced_by"]["op"]) == ("RunningSum", "Conv")
    assert away["bytes"] == x.nbytes
    assert away["inputs"][0]["strides"] == [3840, 1, 320, 32]
    assert plan["steps"][-1]["formats_in"] == ["channels_last"]


def test_a_conversion_that_several_consumers_need_is_made_once(daemon):
    x = random(2, 32, 12, 10)
    result = daemon.client.infer("fork", {"x": channels_last(x)}, format="any")
    for name, want in run_onnxruntime(fork(standard), {"x": x}).items():
        assert_close(result.outputs[name], want, 1e-4)
    assert result.info["conversions"] == 1
    assert result.formats == {"y": "contiguous", "z": "channels_last"}


def test_outputs_that_are_not_asked_for_are_not_computed(daemon):
    x = channels_last(random(1, 32, 12, 10))
    result = daemon.client.infer("fork", {"x": x}, outputs=["z"], strict=True, profile=True)
    assert list(result.outputs) == ["z"]
    assert {step["op"] for step in result.info["steps"]} == {"Conv"}


@pytest.mark.parametrize("method", ["infer", "explain"])
def test_strict_names_the_operator_the_tensor_and_both_formats(daemon, method):
    x = channels_last(random(1, 32, 12, 10))
    message = (
        r'format_mismatch: RunningSum "t1": tensor "t0" .* is channels_last.* needs contiguous'
    )
    with pytest.raises(OpdError, match=message):
        getattr(daemon.client, method)("one", {"x": x}, strict=True)


@pytest.mark.parametrize("name", LOSSES)
def test_strict_names_the_operator_that_loses_channels_last_and_no_neighbour(daemon, name):
    inputs = {"x": outline([2, 32, 12, 10], "channels_last")}
    with pytest.raises(OpdError, match=r'format_mismatch: \w+ "culprit": '):
        daemon.client.explain(name, inputs, strict=True)


def test_both_edges_blame_the_operator_that_needs_channels_last(daemon):
    plan = daemon.client.explain("amid_pointwise", {"x": outline([2, 32, 12, 10])})
    assert {step["forced_by"]["node"] for step in conversions(plan)} == {"culprit"}


@pytest.mark.parametrize("asked", ["contiguous", "column_major"])
def test_a_format_that_only_the_request_needs_is_blamed_on_the_request(daemon, asked):
    inputs = {"x": outline([2, 32, 12, 10], "channels_last")}
    with pytest.raises(OpdError, match=f"is channels_last .* the request asks for {asked}"):
        daemon.client.explain("pointwise", inputs, format=asked, strict=True)


@pytest.mark.parametrize("name", ["plain", "classifier", "branches", "shuffle"])
@pytest.mark.parametrize("samples", [1, 5])
def test_channels_last_passes_through_for_free(daemon, name, samples):
    x = random(samples, 32, 12, 10)
    result = daemon.client.infer(name, {"x": channels_last(x)}, strict=True)
    for output, want in run_onnxruntime(MODELS[name], {"x": x}).items():
        assert_close(result.outputs[output], want, 1e-4)


def test_producers_write_straight_into_concat(daemon):
    plan = daemon.client.explain("branches", {"x": outline([2, 32, 12, 10], "channels_last")})
    kernels = [(step["op"], step["kernel"]) for step in plan["steps"] if step["op"] != "Conv"]
    assert kernels == [("Concat", "in_place"), ("Concat", "in_place"), ("Slice", "view")]


def test_a_split_lies_in_the_concat_that_takes_its_parts_in_order(serve):
    def model(parts, split_axis, concat_axis):
        nodes = [
            conv("x", "u", "t"),
            node("Split", "t halves", "a b", axis=split_axis),
            node("Sigmoid", "b", "c"),
            node("Concat", parts, "joined", axis=concat_axis),
            node("Neg", "joined", "y"),
        ]
        halves = np.array([[16, 16], [6, 6]][split_axis - 1])
        return make_model(nodes, IMAGE, constants={"u": WEIGHTS["u"], "halves": halves})

    cases = [("a b c", 1, 1), ("c a b", 1, 1), ("b a c", 1, 1), ("a c b", 1, 1), ("c b a", 1, 1)]
    cases += [("a b c a b", 1, 1), ("a b c", 1, 2), ("a b c", 2, 1), ("a b c", 2, 2)]
    models = {f"m{i}": model(*case) for i, case in enumerate(cases)}
    client = serve(models).client
    x = random(2, 32, 12, 10)
    for name, graph in models.items():
        result = client.infer(name, {"x": channels_last(x)})
        assert_close(result.output, run_onnxruntime(graph, {"x": x})["y"], 1e-4)
    for name, kernel in {"m0": "in_place", "m1": "in_place", "m2": "copy"}.items():
        plan = client.explain(name, {"x": outline([2, 32, 12, 10], "channels_last")})
        assert [step["kernel"] for step in plan["steps"] if step["op"] == "Concat"] == [kernel]


def test_a_model_from_tensorflow_pays_nothing_for_its_transposes(daemon):
    x = random(2, 12, 10, 32)
    result = daemon.client.infer("tensorflow", {"x": x}, strict=True)
    assert_close(result.output, run_onnxruntime(MODELS["tensorflow"], {"x": x})["y"], 1e-4)
    port = daemon.client.call("describe", model="tensorflow")["inputs"][0]
    assert (port["prefers"], port["accepts"]) == ("contiguous", ["contiguous"])


def test_describe_tells_which_formats_are_free(daemon):
    port = daemon.client.call("describe", model="plain")["inputs"][0]
    assert (port["prefers"], port["accepts"]) == ("channels_last", ["channels_last"])


@pytest.mark.parametrize("sent", ["contiguous", "channels_last", "column_major"])
@pytest.mark.parametrize(
    "asked", ["preserve", "any", "contiguous", "channels_last", "column_major"]
)
def test_each_edge_that_reorders_is_one_conversion(daemon, sent, asked):
    x = random(2, 32, 12, 10)
    result = daemon.client.infer("plain", {"x": tensor(x, sent)}, format=asked)
    kept = "channels_last" if sent == "channels_last" else "contiguous"
    assert result.format == {"preserve": kept, "any": "channels_last"}.get(asked, asked)
    assert result.info["conversions"] == (sent, result.format).count("contiguous") + (
        sent,
        result.format,
    ).count("column_major")
    assert_close(result.output, run_onnxruntime(MODELS["plain"], {"x": x})["y"], 1e-4)


def test_views_that_keep_the_order_cost_no_conversion(daemon):
    frame = random(2, 30, 40, 32).transpose(0, 3, 1, 2)
    for view in (
        frame[:, :, 3:15, 5:15],
        frame[:, :, :24:2, 39:19:-2],
        np.broadcast_to(frame[:1, :, :12, :10], (3, 32, 12, 10)),
    ):
        result = daemon.client.infer("plain", {"x": view}, strict=True)
        assert result.format == "channels_last"
        assert_close(result.output, run_onnxruntime(MODELS["plain"], {"x": view})["y"], 1e-4)


@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (2, 8, 1, 1), (2, 1, 1, 1)])
@pytest.mark.parametrize("format", ["contiguous", "channels_last"])
def test_a_tensor_dense_in_both_formats_carries_its_own(daemon, shape, format):
    x, w = tensor(random(*shape), format), random(shape[1], shape[1], 1, 1)
    for op, inputs, domain in [("Conv", [x, w], ""), ("RunningSum", [x], "test.rows")]:
        assert daemon.client.run_op(op, inputs, domain=domain, strict=True).format == format


def test_weights_may_come_in_any_format(daemon):
    x, w = random(2, 32, 12, 10), WEIGHTS["u"]
    want = daemon.client.run_op("Conv", [x, w], plugin="reference").output
    for format in ("contiguous", "channels_last", "column_major"):
        for scale in (1, 2):
            inputs = [channels_last(x), tensor(w * scale, format)]
            assert_close(
                daemon.client.run_op("Conv", inputs, strict=True).output, want * scale, 1e-4
            )


def test_conversions_are_counted_and_logged(daemon):
    def counters():
        models = daemon.client.call("stats")["models"]
        model = next(model for model in models if model["name"] == "three")
        return np.array([model["conversions"], model["conversion_bytes"]])

    x, before = random(1, 32, 12, 10), counters()
    daemon.client.infer("three", {"x": channels_last(x)})
    assert list(counters() - before) == [2, 2 * x.nbytes]
    assert 'debug: conversion in three: RunningSum "t1"' in daemon.log


def test_a_batch_class_keeps_its_kernels(daemon):
    def kernels(samples):
        inputs = {"x": outline([samples, 32, 12, 10], "channels_last")}
        return [step["kernel"] for step in daemon.client.explain("branches", inputs)["steps"]]

    assert all(kernels(samples) == kernels(2) for samples in range(3, 8))
    assert all(kernels(samples) == kernels(8) for samples in (9, 13, 16))
