"""ONNX files as they really come, sound and broken.

All cases lie in the models folder of one daemon, so each broken file has good ones beside it.
"""

import os
import struct
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from support.client import OpdError
from support.daemon import Daemon, wait_until
from support.graphs import assert_close, make_model, node, random

X = random(2, 3)
W = random(3, 2000)
B = random(2000)
ROW = {"x": ["N", 3]}

SOUND: dict[str, tuple[Callable, dict]] = {}
BROKEN: dict[str, tuple[Callable, tuple[str, ...]]] = {}


def sound(**outputs):
    """Registers a function that makes a model, or writes one to its argument, and its outputs."""
    return lambda build: SOUND.setdefault(build.__name__, (build, outputs))


def broken(*phrases):
    """The same for a file that must be refused with these phrases."""
    return lambda build: BROKEN.setdefault(build.__name__, (build, phrases))


def model_of(*nodes, outputs=("y",), inputs=ROW, **options):
    return make_model(nodes, inputs, dict.fromkeys(outputs), **options)


def linear():
    return model_of(node("MatMul", "x w", "p"), node("Add", "p b", "y"), constants={"w": W, "b": B})


def with_initializer(tensor):
    model = model_of(node("Cast", "c", "y", to=TensorProto.FLOAT))
    model.graph.initializer.append(tensor)
    return model


def field(number, payload):
    """A length-prefixed protobuf field, for what the onnx package refuses to write."""
    encoded = bytearray()
    for value in (number << 3 | 2, len(payload)):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded) + payload


# ---- Tensors and names ----


@sound(y=X @ W + B)
def plain(path):
    return linear()


@sound(y=X @ W + B)
def initializers_listed_as_inputs(path):
    model = linear()
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.insert(0, helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return model


def add_typed_cases():
    floats = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
    for dtype in map(np.dtype, [*floats, *"bBhHiIlL?"]):
        for count in (0, 5, 3000):
            values = (np.arange(count) % 200 - (0 if dtype == np.uint8 else 100)).astype(dtype)
            code = helper.np_dtype_to_tensor_dtype(dtype)
            for kind, tensor in {
                "raw": numpy_helper.from_array(values, "c"),
                "typed": helper.make_tensor("c", code, [count], values),
            }.items():
                SOUND[f"{kind}_{dtype.name}_{count}"] = (
                    lambda path, tensor=tensor: with_initializer(tensor),
                    {"y": values.astype(np.float32)},
                )


add_typed_cases()


@sound(y=X @ W, f=np.float32(1.5), fs=np.float32([1, 2]), i=np.int64(-7), ints=np.int64([3, 4]))
def constant_nodes(path):
    return model_of(
        node("Constant", "", "w", value=W),
        node("MatMul", "x w", "y"),
        node("Constant", "", "f", value_float=1.5),
        node("Constant", "", "fs", value_floats=[1.0, 2.0]),
        node("Constant", "", "i", value_int=-7),
        node("Constant", "", "ints", value_ints=[3, 4]),
        outputs=(),
    )


@sound(**{"/tête/输出:0": -np.abs(X)})
def any_names(path):
    return model_of(
        node("Abs", "x", ["a b::c"], name="/блок/0"),
        node("Neg", ["a b::c"], ["/tête/输出:0"]),
        outputs=["/tête/输出:0"],
    )


@sound(**{"caf\\xe9\\x00": -X})
def name_that_is_not_text(path):
    model = model_of(node("Neg", "x", "@@@@@"), outputs=["@@@@@"])
    return model.SerializeToString().replace(b"@@@@@", b"caf\xe9\0")


@sound(x=X, b=B, y=-X)
def input_and_constant_as_outputs(path):
    model = model_of(node("Neg", "x", "y"), outputs=["x", "b", "y"], constants={"b": B})
    model.graph.output.append(model.graph.output[2])
    return model


@sound(y=X * X - X)
def nodes_out_of_order(path):
    return model_of(node("Sub", "s i", "y"), node("Mul", "i x", "s"), node("Identity", "x", "i"))


@sound(y=-X)
def long_chain_backwards(path):
    names = ["x", *(f"t{i}" for i in range(5000)), "y"]
    return model_of(*[node("Neg", [a], [b]) for a, b in pairwise(names)][::-1])


@sound(y=X, best=X.argmax(1, keepdims=True), last=X[:, 1:2])
def skipped_outputs(path):
    return model_of(
        node("Dropout", ["x", "", ""], ["y", ""]),
        node("TopK", "x one", ["", "best"]),
        node("Split", "x", ["", "last", ""], axis=1),
        outputs=(),
        constants={"one": np.int64([1])},
    )


@sound(y=-X)
def spelled_out_domain(path):
    model = model_of(node("Neg", "x", "y"))
    model.graph.node[0].domain = model.opset_import[0].domain = "ai.onnx"
    return model


@sound(y=np.clip(X, -0.5, 0.5).sum(1, keepdims=True))
def old_opset_with_untyped_attributes(path):
    model = model_of(
        node("Clip", "x", "c", min=-0.5, max=0.5, consumed_inputs=[0]),
        node("ReduceSum", "c", "y", axes=[1]),
        opset=6,
    )
    model.ir_version = 3
    for each in model.graph.node:
        for attribute in each.attribute:
            attribute.ClearField("type")
    return model


@sound(y=X.max(keepdims=True))
def empty_list_of_the_wrong_type(path):
    model = model_of(node("ReduceMax", "x", "y"))
    model.graph.node[0].attribute.add(name="axes", type=AttributeProto.FLOATS)
    return model


@sound(y=-X)
def unused_initializer_of_another_dtype(path):
    return model_of(node("Neg", "x", "y"), constants={"unused": np.complex64([1j])})


# ---- Functions ----


def function(name, nodes, inputs="a", outputs="z", opset=17, **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, imports, **options
    )


def call(name, inputs, outputs, **options):
    return node(name, inputs, outputs, domain="local", **options)


def refer(target, name, reference):
    target.attribute.add(name=name, ref_attr_name=reference, type=AttributeProto.FLOAT)
    return target


def with_functions(model, *functions):
    model.functions.extend(functions)
    model.ir_version = 10
    return model


def leaky(slope):
    return np.where(X < 0, X * np.float32(slope), X)


@sound(given=leaky(0.25), outer_default=leaky(0.75), inner_default=leaky(0.5), unset=leaky(0.01))
def function_attributes(path):
    def body(op, name, reference, **options):
        return [refer(node(op, "a", "z", **options), name, reference)]

    def default(name, value):
        return {"attribute_protos": [helper.make_attribute(name, value)]}

    return with_functions(
        model_of(
            call("Outer", "x", "given", k=0.25),
            call("Outer", "x", "outer_default"),
            call("Open", "x", "inner_default"),
            call("Bare", "x", "unset"),
            outputs=(),
        ),
        function("Outer", body("Inner", "slope", "k", domain="local"), **default("k", 0.75)),
        function("Open", body("Inner", "slope", "k", domain="local"), attributes=["k"]),
        function("Inner", body("LeakyRelu", "alpha", "slope"), **default("slope", 0.5)),
        function("Bare", body("LeakyRelu", "alpha", "slope"), attributes=["slope"]),
    )


@sound(y=-X, z=np.abs(X))
def function_overloads(path):
    return with_functions(
        model_of(call("F", "x", "y"), call("F", "x", "z", overload="other"), outputs=()),
        function("F", [node("Neg", "a", "z")]),
        function("F", [node("Abs", "a", "z")], overload="other"),
    )


@sound(y=np.minimum(X, 0.5), same=X)
def function_with_its_own_opset_and_an_absent_input(path):
    body = [node("Clip", "a low high", "z"), node("Constant", "", "high", value_float=0.5)]
    return with_functions(
        model_of(call("F", "x", "y same"), outputs=["y", "same"], opset=9),
        function("F", body, inputs="a low", outputs="z a", opset=13),
    )


@sound(y=-X)
def operator_wins_over_function(path):
    impostor = function("Neg", [node("Abs", "a", "z")])
    impostor.domain = ""
    return with_functions(model_of(node("Neg", "x", "y")), impostor)


@broken('function "F" calls itself')
def recursive_functions(path):
    return with_functions(
        model_of(call("F", "x", "y")),
        function("F", [call("G", "a", "z")]),
        function("G", [call("F", "a", "z")]),
    )


def tower(height, body):
    levels = [function(f"F{i}", body(f"F{i + 1}")) for i in range(height)]
    top = function(f"F{height}", [node("Neg", "a", "z")])
    return with_functions(model_of(call("F0", "x", "y")), *levels, top)


@broken("functions expand to more than the limit")
def functions_that_double(path):
    return tower(40, lambda below: [call(below, "a", "t"), call(below, "t", "z")])


@broken("nested deeper than the limit")
def functions_too_deep(path):
    return tower(500, lambda below: [call(below, "a", "z")])


@broken("it has 2 inputs", "at most 1")
def function_with_too_many_inputs(path):
    return with_functions(model_of(call("F", "x x", "y")), function("F", [node("Neg", "a", "z")]))


# ---- External data ----


def external(location, **entries):
    """`linear` with the elements of w at `location`."""
    model = linear()
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    return model


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@sound(y=X @ W + B)
def external_at_an_odd_offset(path):
    write(path.parent / "sub/wéights", b"pad" + W.tobytes() + b"more")
    return external("sub/wéights", offset=3, length=W.nbytes)


@sound(y=X + sum(range(300)))
def external_in_many_files(path):
    names = ["x", *(f"t{i}" for i in range(299)), "y"]
    model = model_of(
        *(node("Add", [names[i], f"c{i}"], [names[i + 1]]) for i in range(300)),
        constants={f"c{i}": np.full(3, i, np.float32) for i in range(300)},
    )
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )


@sound(y=X @ W + B)
def hugging_face_cache(path):
    """The served file is a link to the cache's link, and the data lies beside the latter."""
    blobs = path.parent / "blobs"
    write(blobs / "1a", external("model.onnx_data").SerializeToString())
    write(blobs / "2b", W.tobytes())
    path.with_name("main").mkdir()
    path.with_name("main").joinpath("model.onnx").symlink_to("../blobs/1a")
    path.with_name("main").joinpath("model.onnx_data").symlink_to("../blobs/2b")
    path.symlink_to("main/model.onnx")


@broken('external data "absent.data"', "missing")
def external_missing(path):
    return external("absent.data")


@broken('external data "w"', "too short", f"{W.nbytes - 1} bytes")
def external_short(path):
    write(path.with_name("w"), W.tobytes()[:-1])
    return external("w")


@broken("has 8 bytes of data", f"expected {W.nbytes}")
def external_of_another_length(path):
    write(path.with_name("w"), W.tobytes())
    return external("w", length=8)


@broken("offset is not a number")
def external_negative_offset(path):
    write(path.with_name("w"), W.tobytes())
    return external("w", offset=-1)


@broken("outside the model's folder")
def external_above(path):
    write(path.parent.parent / "above", W.tobytes())
    path.with_name("sub").mkdir()
    return external("sub/../../above")


@broken("outside the model's folder")
def external_absolute(path):
    return external(write(path.with_name("w"), W.tobytes()))


@broken("link to a file outside")
def external_through_a_link(path):
    """The target's folder has a name that merely starts like the model's."""
    path.with_name("w").symlink_to(write(Path(f"{path.parent}-private/w"), W.tobytes()))
    return external("w")


@broken("not a regular file")
def external_pipe(path):
    os.mkfifo(path.with_name("w"))
    return external("w")


# ---- What opd lacks ----


@broken(
    "needs 5 operators",
    "StringConcat, example::InBranch, Gelu (at opset 17), example::Twice",
    "InFunction",
)
def missing_operators(path):
    branch = helper.make_graph([node("InBranch", "x", "t", domain="example")], "branch", [], [])
    model = model_of(
        node("Relu", "x", "r", no_such_attribute=1),
        node("StringConcat", "r text", "q"),
        node("If", "q", "i", then_branch=branch, else_branch=branch),
        node("Gelu", "i", "g"),
        node("Twice", "g", "t1", domain="example"),
        node("Twice", "t1", "t2", domain="example"),
        call("F", "t2", "y"),
        constants={"text": np.array(["a"], object)},
    )
    return with_functions(
        model,
        function("F", [node("InFunction", "a", "z")]),
        function("NeverCalled", [node("Harmless", "a", "z")]),
    )


@broken('tensor "c" has the dtype complex64')
def weights_of_another_dtype(path):
    return with_initializer(numpy_helper.from_array(np.complex64([1]), "c"))


@broken('input "x" has the dtype complex64')
def input_of_another_dtype(path):
    return model_of(node("Identity", "x", "y"), inputs={"x": (np.complex64, [1])})


@broken('input "x" is a sequence')
def input_that_is_a_sequence(path):
    model = model_of(node("Identity", "x", "y"))
    model.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("x", 1, [1]))
    return model


@broken('input "x" has rank 9')
def input_of_rank_nine(path):
    return model_of(node("Neg", "x", "y"), inputs={"x": [1] * 9})


@broken('Relu "y": unknown attribute "slope"')
def unnamed_node_with_an_unknown_attribute(path):
    return model_of(node("Relu", "x", "y", name="", slope=1))


# ---- Damage ----


@broken("is empty")
def empty(path):
    return b""


@broken("Git LFS pointer")
def lfs_pointer(path):
    return b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@broken("cut off")
def cut_off(path):
    return linear().SerializeToString()[:9000]


@broken("cut off", "no opset")
def cut_off_after_the_graph(path):
    model = linear()
    model.ClearField("opset_import")
    return model


@sound(y=-X)
def newest_opset(path):
    return model_of(node("Neg", "x", "y"), opset=29)


@broken("opset 30", "the newest that opd knows is 29")
def opset_of_the_future(path):
    model = model_of(node("Neg", "x", "y"))
    model.opset_import[0].version = 30
    return model


@broken('function "F": opset 99')
def function_with_an_opset_of_the_future(path):
    future = function("F", [node("Neg", "a", "z")], opset=99)
    return with_functions(model_of(call("F", "x", "y")), future)


@broken("zip archive")
def checkpoint(path):
    return b"PK\3\4" + bytes(100)


@broken("not an ONNX model")
def text(path):
    return b'{"architectures": ["ResNet"]}\n'


@broken("nested too deeply")
def graphs_without_end(path):
    graph = b""
    for _ in range(5000):
        graph = field(1, field(5, field(6, graph)))
    return field(7, graph)


@broken("too many items")
def a_million_empty_nodes(path):
    return field(7, field(1, b"") * 1_000_000)


@broken("has 0 bytes of data")
def forged_place_in_the_file(path):
    """The reader's own fields for where elements lie mean nothing when a file has them."""
    tensor = TensorProto(name="c", data_type=1, dims=[1])
    private = struct.pack("9B", 0xC0, 0x3E, 0, 0xC8, 0x3E, 4, 0xD0, 0x3E, 9)
    tensor.MergeFromString(private)
    return with_initializer(tensor)


@broken("cycle", "depends on itself")
def cycle(path):
    return model_of(node("Add", "x b", "a"), node("Neg", "a", "b"), node("Neg", "b", "y"))


@broken('Add "y"', 'tensor "ghost" is used, but never defined')
def undefined_tensor(path):
    return model_of(node("Add", "x ghost", "y"))


@broken('tensor "y" is used, but never defined')
def undefined_output(path):
    return model_of(node("Neg", "x", "z"))


@broken('tensor "y" is defined twice')
def defined_twice(path):
    return model_of(node("Neg", "x", "y"), node("Abs", "x", "y"))


@broken('tensor "c" has 8 bytes of data; expected 12 for float32 [3]')
def raw_data_too_short(path):
    return with_initializer(TensorProto(name="c", data_type=1, dims=[3], raw_data=bytes(8)))


@broken('tensor "c" has 16 bytes of data; expected 12')
def typed_data_too_long(path):
    return with_initializer(TensorProto(name="c", data_type=1, dims=[3], float_data=[0] * 4))


@broken("passes the limit")
def dims_that_overflow(path):
    return with_initializer(TensorProto(name="c", data_type=1, dims=[1 << 32, 1 << 32]))


@broken("negative size")
def negative_dims(path):
    return with_initializer(TensorProto(name="c", data_type=1, dims=[-1, -1], raw_data=bytes(4)))


# ---- The tests ----


def materialise(folder, name, build, outputs=()):
    path = folder / name / "model.onnx"
    path.parent.mkdir()
    made = build(path)
    if isinstance(made, onnx.ModelProto):
        if not made.graph.output:
            made.graph.output.extend(onnx.ValueInfoProto(name=output) for output in outputs)
        made = made.SerializeToString()
    if made is not None:
        path.write_bytes(made)
    return path


def states(daemon):
    return {model["name"]: model for model in daemon.client.call("list_models")["models"]}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    paths = {name: materialise(folder, name, *case) for name, case in SOUND.items()}
    paths |= {name: materialise(folder, name, build) for name, (build, _) in BROKEN.items()}
    with Daemon(paths) as running:
        yield running


@pytest.mark.parametrize("name", SOUND)
def test_sound_file(daemon, name):
    outputs = daemon.client.infer(name, {"x": X}).outputs
    assert list(outputs) == list(SOUND[name][1])
    for output, expected in SOUND[name][1].items():
        assert_close(outputs[output], np.asarray(expected))


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file(daemon, name):
    state = states(daemon)[name]
    assert state["state"] == "failed"
    for phrase in (f"{name}.onnx", *BROKEN[name][1]):
        assert phrase in state["error"]
    with pytest.raises(OpdError, match="unavailable"):
        daemon.client.infer(name, {"x": X})
    assert_close(daemon.client.infer("plain", {"x": X}).output, X @ W + B)


def test_no_file_costs_a_worker(daemon):
    assert [worker["restarts"] for worker in daemon.client.call("stats")["workers"]] == [0]


def test_many_files_take_few_descriptors(daemon):
    pid = daemon.client.call("stats")["workers"][0]["pid"]
    assert len(os.listdir(f"/proc/{pid}/fd")) < len(SOUND) + 50


def test_ports(serve):
    inputs = {"named": ["N", 0], "odd": [-1, None], "unranked": None}
    model = model_of(node("Neg", "named", "y"), inputs=inputs)
    described = serve({"net": model}).client.call("describe", model="net")
    assert [port["shape"] for port in described["inputs"]] == [["N", 0], ["?", "?"], None]


def test_a_new_worker_reads_the_snapshot(serve):
    daemon = serve({"net": external("w.data"), "w.data": W.tobytes()})
    (daemon.models / "w.data").write_bytes(bytes(W.nbytes))
    assert_close(daemon.client.infer("net", {"x": X}).output, X @ W + B)

    def worker():
        return daemon.client.call("stats")["workers"][0]

    os.kill(worker()["pid"], 9)
    wait_until(lambda: worker()["restarts"] == 1 and daemon.client.call("health")["ready"])
    assert_close(daemon.client.infer("net", {"x": X}).output, X @ W + B)


def test_truncations_and_mutations(serve):
    model = with_functions(
        model_of(
            node("Gemm", "x w", "g", transB=1, alpha=0.5),
            node("Constant", "", "shape", value=np.int64([-1, 2, 2])),
            node("Reshape", "g shape", "r"),
            call("F", "r", "y", k=0.5),
            constants={"w": random(4, 3)},
        ),
        function("F", [refer(node("LeakyRelu", "a", "z"), "alpha", "k")], attributes=["k"]),
    )
    whole = model.SerializeToString()
    generator = np.random.default_rng(1)
    files = {f"cut{size}": whole[:size] for size in generator.choice(len(whole), 60, False)}
    for index in range(240):
        data = np.frombuffer(whole, np.uint8).copy()
        places = generator.integers(len(data), size=1 + index % 2)
        data[places] ^= 1 << generator.integers(8, size=len(places), dtype=np.uint8)
        files[f"flip{index}"] = data.tobytes()
    daemon = serve({**files, "good": linear()})

    for name, state in states(daemon).items():
        assert state["state"] == "failed" or not name.startswith("cut")
        assert state["state"] == "ready" or state["error"]
    assert_close(daemon.client.infer("good", {"x": X}).output, X @ W + B)
    assert daemon.client.call("stats")["workers"][0]["restarts"] == 0
