"""Graph rewrites, batching and stages never change an answer."""

import numpy as np
import pytest

from support.client import OpdError, channels_last, checked, encode, tensor, to_array
from support.graphs import assert_close, make_model, node, random, run_onnxruntime

FORMATS = ["contiguous", "channels_last", "column_major"]


def ints(*values):
    return np.array(values, np.int64)


def check(client, name, model, inputs, tolerance=1e-4, **options):
    sent = {key: channels_last(x) if x.ndim == 4 else x for key, x in inputs.items()}
    result = client.infer(name, sent, profile=True, **options)
    for output, want in run_onnxruntime(model, inputs).items():
        assert_close(result.outputs[output], want, tolerance)
    return [op for step in result.info["steps"] for op in step["ops"]]


class RandomGraph:
    """Forks and joins of kernels, views and Concats, which all compete for the same memory."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.channels = [], {}, {"x": 8}
        steps = [self.conv, self.conv, self.unary, self.binary, self.binary, self.concat]
        steps += [self.concat, self.slice, self.split, self.swap, self.regroup, self.pool]
        for _ in range(self.rng.integers(4, 16)):
            steps[self.rng.integers(len(steps))](self.pick())
        names = list(self.channels)
        outputs = dict.fromkeys([names[-1], *self.rng.choice(names, 2)])
        self.model = make_model(self.nodes, {"x": ["N", 8, 6, 6]}, outputs, self.constants)

    def pick(self, channels=None):
        names = [name for name, count in self.channels.items() if channels in (None, count)]
        return names[-min(len(names), self.rng.geometric(0.4))]

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def add(self, op, inputs, *channels, **attributes):
        outputs = [f"t{len(self.nodes)}_{i}" for i in range(len(channels))]
        self.nodes.append(node(op, inputs, outputs, **attributes))
        self.channels |= {
            name: count for name, count in zip(outputs, channels, strict=True) if count
        }
        return outputs[0]

    def conv(self, x):
        count, side = self.rng.choice([4, 8, 16]), self.rng.choice([1, 3])
        w = random(count, self.channels[x], side, side, seed=len(self.nodes))
        self.add("Conv", [x, self.constant(w / w[0].size ** 0.5)], count, pads=[side // 2] * 4)

    def unary(self, x):
        self.add(self.rng.choice(["Relu", "Sigmoid", "Neg", "Identity"]), [x], self.channels[x])

    def binary(self, x):
        count = self.channels[x]
        others = [self.pick(count), self.constant(random(count, 1, 1)), self.constant(random(6, 6))]
        inputs = [x, others[self.rng.choice([0, 0, 1, 2])]][:: self.rng.choice([1, -1])]
        self.add(self.rng.choice(["Add", "Add", "Mul", "Sub"]), inputs, count)

    def concat(self, x):
        parts = [x, *(self.pick() for _ in range(self.rng.integers(1, 3)))]
        if (count := sum(self.channels[part] for part in parts)) <= 64:
            self.add("Concat", parts, count, axis=1)

    def slice(self, x):
        count = self.channels[x]
        start, end, axis, step = [(1, 99, 1, 1), (-1, -99, 3, -1), (0, 99, 1, 2)][
            self.rng.integers(3) if count > 1 else 1
        ]
        kept = len(range(count)[start:end:step]) if axis == 1 else count
        self.add("Slice", [x, *(self.constant(ints(v)) for v in (start, end, axis, step))], kept)

    def split(self, x):
        if (count := self.channels[x]) > 1:
            sizes = count // 2, count - count // 2
            self.add("Split", [x, self.constant(ints(*sizes))], *sizes, axis=1)

    def swap(self, x):
        self.add("Transpose", [x], self.channels[x], perm=[0, 1, 3, 2])

    def regroup(self, x):
        flat = self.add("Reshape", [x, self.constant(ints(0, -1, 4))], 0)
        flat = self.add("Softmax", [flat], 0, axis=int(self.rng.integers(1, 3)))
        self.add("Reshape", [flat, self.constant(ints(0, -1, 6, 6))], self.channels[x])

    def pool(self, x):
        self.add("MaxPool", [x], self.channels[x], kernel_shape=[3, 3], pads=[1] * 4)


def test_random_graphs_agree_with_onnx_runtime(serve):
    models = {f"g{seed}": RandomGraph(seed).model for seed in range(150)}
    client = serve(models, ["--max-batch", 4]).client
    for seed, (name, model) in enumerate(models.items()):
        assert client.call("describe", model=name)["batchable"], name
        for samples in (1, 3, 6):
            x = random(samples, 8, 6, 6, seed=seed)
            asked = [*FORMATS, "any", "preserve"][(seed + samples) % 5]
            result = client.infer(name, {"x": tensor(x, FORMATS[seed // 2 % 3])}, format=asked)
            for output, want in run_onnxruntime(model, {"x": x}).items():
                assert np.allclose(result.outputs[output], want, 1e-3, 1e-3), (name, samples)


NORM = {"s": random(6), "b": random(6, seed=1), "m": random(6, seed=2), "v": random(6) ** 2 + 0.1}


@pytest.mark.parametrize(("op", "shape"), [("Conv", (6, 2, 3, 3)), ("ConvTranspose", (4, 3, 3, 3))])
def test_batch_norm_and_channel_constants_fold_into_the_convolution(serve, op, shape):
    nodes = [
        node(op, "x w", "c", group=2, pads=[1] * 4),
        node("BatchNormalization", "c s b m v", "n", epsilon=0.01),
        node("Mul", "k n", "p"),
        node("Add", "p k", "y"),
    ]
    constants = NORM | {"w": random(*shape), "k": random(6, 1, 1)}
    models = {
        "folded": make_model(nodes, {"x": ["N", 4, 6, 6]}, ["y"], constants),
        "watched": make_model(nodes, {"x": ["N", 4, 6, 6]}, ["y", "c"], constants),
        "by_column": make_model(nodes, {"x": ["N", 4, 6, 6]}, ["y"], constants | {"k": random(6)}),
    }
    client, inputs = serve(models).client, {"x": random(2, 4, 6, 6)}
    ops = {name: check(client, name, model, inputs) for name, model in models.items()}
    assert ops["folded"] == [op]
    assert "BatchNormalization" in ops["watched"]
    assert ops["by_column"] == [op, "Mul", "Add"]


def test_shapes_are_folded_for_each_input_size(serve):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape front", "leading"),
        node("Concat", "leading rest", "target", axis=0),
        node("Reshape", "x target", "y"),
    ]
    model = make_model(
        nodes, {"x": ["N", 4, "H", "W"]}, None, {"front": ints(0, 1), "rest": ints(-1)}
    )
    client = serve({"net": model}).client
    for shape in [(1, 4, 5, 6), (3, 4, 2, 2), (2, 4, 0, 3)]:
        assert set(check(client, "net", model, {"x": random(*shape)})) <= {"Reshape"}


def test_a_small_input_that_decides_a_shape_is_part_of_the_key(serve):
    nodes = [node("Mul", "half two", "target"), node("Reshape", "x target", "y")]
    inputs = {"x": [48], "half": ints(2, 6)}
    model = make_model(nodes, inputs, {"y": None}, {"two": ints(2)})
    client = serve({"net": model}).client
    for half in (ints(2, 6), ints(3, 4), ints(2, 6)):
        check(client, "net", model, {"x": random(48), "half": half})
    with pytest.raises(OpdError, match='invalid_argument: Reshape "y"'):
        client.infer("net", {"x": random(48), "half": ints(5, 5)})
    assert '"half"' in client.call("describe", model="net")["why_not"]


def test_the_plan_goes_on_once_the_data_has_decided_a_size(serve):
    nodes = [
        node("Relu", "x", "kept"),
        node("NonZero", "kept", "where"),
        node("Transpose", "where", "rows"),
        node("GatherND", "x rows", "positive"),
        node("ArgMax", "x_flat", "count", axis=0),
        node("Slice", "positive zero count", "y"),
    ]
    nodes.insert(0, node("Reshape", "x flat", "x_flat"))
    outputs = {"y": None, "kept": None, "rows": (np.int64, None)}
    model = make_model(nodes, {"x": ["N", 3, 4, 4]}, outputs, {"flat": ints(-1), "zero": ints(0)})
    client = serve({"net": model}).client
    for x in (random(2, 3, 4, 4), random(2, 3, 4, 4, seed=1), -(random(1, 3, 4, 4) ** 2)):
        check(client, "net", model, {"x": x})
    assert 'NonZero "where"' in client.call("describe", model="net")["why_not"]
    assert not client.explain("net", {"x": random(1, 3, 4, 4)})["complete"]


MIXERS = {
    "mean": [node("ReduceMean", "x", "m", axes=[0]), node("Sub", "x m", "y")],
    "softmax": [node("Softmax", "x", "y", axis=0)],
    "size": [
        node("Shape", "x", "n", end=1),
        node("Cast", "n", "f", to=1),
        node("Div", "x f", "y"),
    ],
}


@pytest.mark.parametrize(("name", "culprit"), [("mean", "m"), ("softmax", "y"), ("size", "y")])
def test_a_free_batch_axis_does_not_prove_samples_independent(serve, name, culprit):
    model = make_model(MIXERS[name], {"x": ["N", 5]})
    client = serve({name: model}, ["--max-batch", 2]).client
    described = client.call("describe", model=name)
    assert not described["batchable"]
    assert f'"{culprit}"' in described["why_not"]
    check(client, name, model, {"x": random(7, 5)})


def test_a_model_fixed_at_one_sample_takes_any_batch(serve):
    nodes = [
        node("Reshape", "x row", "r"),
        node("Softmax", "r", "y"),
        node("ReduceSum", "r", "sum", keepdims=0),
    ]
    rigid = make_model(nodes, {"x": [1, 2, 3, 3]}, ["y", "sum"], {"row": ints(1, 18)})
    client = serve(
        {"rigid": rigid, "loose": make_model([node("Relu", "x", "y")], {"x": [1, 4]})}
    ).client
    x = random(5, 2, 3, 3)
    result = client.infer("rigid", {"x": channels_last(x)})
    alone = [run_onnxruntime(rigid, {"x": x[i : i + 1]}) for i in range(5)]
    assert_close(result.outputs["y"], np.concatenate([one["y"] for one in alone]))
    assert_close(result.outputs["sum"], np.stack([one["sum"] for one in alone]))
    assert result.info["batch"] == 1
    assert 'Reshape "r"' in client.call("describe", model="rigid")["why_not"]
    assert client.infer("loose", {"x": random(5, 4)}).info["batch"] == 5


def test_a_gather_of_everything_in_order_is_a_reshape(serve):
    nodes = [
        node("Shape", "x", "shape"),
        node("Size", "x", "size"),
        node("Range", "zero size one", "range"),
        node("Reshape", "range shape", "indices"),
        node("Reshape", "x flat", "vector"),
        node("Gather", "vector indices", "y"),
    ]
    constants = {"zero": np.array(0), "one": np.array(1), "flat": ints(-1)}
    model = make_model(nodes, {"x": ["N", 700]}, {"y": None}, constants)
    client = serve({"net": model}).client
    assert client.call("describe", model="net")["batchable"]
    assert check(client, "net", model, {"x": random(3, 700)}) == ["Reshape", "Reshape"]


def test_a_request_with_bad_elements_fails_alone(serve):
    model = make_model(
        [node("Gather", "table x", "y")], {"x": (np.int64, ["N"])}, None, {"table": random(4, 3)}
    )
    client = serve({"net": model}).client
    indices = [ints(i % 4 if i != 17 else 9) for i in range(40)]
    replies = client.pipeline([encode("infer", model="net", inputs={"x": x}) for x in indices])
    assert [i for i, reply in enumerate(replies) if not reply["ok"]] == [17]
    assert replies[17]["error"]["code"] == "invalid_argument"


def test_a_float16_model_runs_on_float32_kernels(serve):
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Conv", "r w", "y")]
    w, x = random(32, 32, 3, 3, dtype=np.float16) / 16, random(2, 32, 9, 9, dtype=np.float16)
    half = make_model(nodes, {"x": (np.float16, ["N", 32, 9, 9])}, None, {"w": w})
    full = make_model(nodes, {"x": ["N", 32, 9, 9]}, None, {"w": w.astype(np.float32)})
    result = serve({"net": half}).client.infer("net", {"x": channels_last(x)}, profile=True)
    want = run_onnxruntime(full, {"x": x.astype(np.float32)})["y"]
    assert_close(result.output, want.astype(np.float16), 1e-3)
    steps = result.info["steps"]
    assert [step["op"] for step in steps] == ["Cast", "Conv", "Conv", "Cast"]
    assert all(step["plugin"] != "reference" for step in steps[1:3])


def test_weights_that_take_their_shape_from_the_input_are_packed_for_each(serve):
    nodes = [
        node("Shape", "x", "depth", start=1),
        node("Concat", "depth rest", "target", axis=0),
        node("Reshape", "w target", "matrix"),
        node("MatMul", "x matrix", "y"),
    ]
    constants = {"w": random(224 * 96), "rest": ints(-1)}
    model = make_model(nodes, {"x": ["N", "K"]}, {"y": None}, constants)
    client = serve({"net": model}).client
    for depth in (224, 96, 448):
        check(client, "net", model, {"x": random(2, depth)})


def test_a_request_that_cannot_be_cut_at_its_size_runs_whole(serve):
    model = make_model(
        [node("Reshape", "x rows", "y")], {"x": ["N", "K"]}, None, {"rows": ints(-1, 4)}
    )
    client = serve({"net": model}).client
    assert client.call("describe", model="net")["batchable"]
    inputs = [random(2, 6, seed=seed) for seed in range(20)]
    replies = client.pipeline([encode("infer", model="net", inputs={"x": x}) for x in inputs])
    for x, reply in zip(inputs, replies, strict=True):
        assert_close(to_array(checked(reply)["outputs"]["y"]), x.reshape(3, 4), 0)
    with pytest.raises(OpdError, match=r"cannot reshape \[3,6\]"):
        client.infer("net", {"x": random(3, 6)})


def test_countless_empty_samples_do_not_hold_the_worker(serve):
    client = serve({"net": make_model([node("Relu", "x", "y")], {"x": ["N", "K"]})}).client
    assert client.infer("net", {"x": random(100, 0)}).output.shape == (100, 0)
    with pytest.raises(OpdError, match=r"too_large: .*empty samples"):
        client.infer("net", {"x": {"dtype": "float32", "shape": [1 << 40, 0], "data": b""}})


def test_top_k_refuses_an_output_that_stacking_gives_a_third_axis(serve):
    model = make_model([node("Reshape", "x to", "y")], {"x": [1, 12]}, None, {"to": ints(3, 4)})
    with pytest.raises(OpdError, match=r"top_k needs .* \[2,3,4\]"):
        serve({"net": model}).client.infer("net", {"x": random(2, 12)}, top_k=1)


def test_a_grey_model_whose_axes_are_all_free_is_batched(serve):
    nodes = [node("Conv", "x w", "c"), node("Flatten", "c", "f"), node("Gemm", "f v", "y")]
    constants = {"w": random(2, 1, 3, 3), "v": random(2 * 26 * 26, 10)}
    model = make_model(nodes, {"x": ["N", "C", "H", "W"]}, None, constants)
    client = serve({"net": model}).client
    assert client.call("describe", model="net")["batchable"]
    check(client, "net", model, {"x": random(3, 1, 28, 28)})


def test_a_long_first_axis_overflows_no_stride(client):
    x = random(70000, 1, 1, 1, 1)
    assert_close(client.run_op("Neg", [x]).output, -x, 0)


def test_top_k_breaks_ties_by_index_and_ranks_nan_last(serve):
    models = {
        name: make_model([node("Identity", "x", "y")], {"x": (np.dtype(name), ["N", 4])})
        for name in ("float32", "float16")
    }
    client = serve(models).client
    for name in models:
        x = np.array([[1, np.nan, 2.5, 1], [-np.inf, 2**-20, -3, 0]], name)
        classes = client.infer(name, {"x": x}, top_k=9).reply["classes"]
        assert [[one["index"] for one in row] for row in classes] == [[2, 0, 3, 1], [1, 3, 2, 0]]
        assert [one["score"] for one in classes[1]] == [2**-20, 0, -3, -np.inf]


def test_work_past_the_memory_limit_is_refused(client):
    with pytest.raises(OpdError, match=r"too_large: .*limit"):
        client.run_op("ConstantOfShape", [ints(1 << 20, 1 << 20)])
    with pytest.raises(OpdError, match=r"too_large: .*limit"):
        client.run_op("Add", [random(1 << 17, 1), random(1, 1 << 17)])


def test_plans_are_evicted_and_made_again(client):
    for size in [*range(1, 1500), 1, 2]:
        x = np.arange(size, dtype=np.int32)
        assert np.array_equal(client.run_op("Neg", [x]).output, -x)


def test_samples_that_mix_only_in_large_batches_are_not_cut_or_merged(serve):
    nodes = [
        node("Shape", "x", "n", end=1),
        node("Greater", "n seven", "large"),
        node("Cast", "large", "bonus", to=1),
        node("Add", "x bonus", "y"),
    ]
    model = make_model(nodes, {"x": ["N", 5]}, None, {"seven": ints(7)})
    for max_batch in (4, 32):
        client = serve({"net": model}, ["--max-batch", max_batch]).client
        for samples in (3, 9):
            check(client, "net", model, {"x": random(samples, 5)})
        x = random(3, 5)
        replies = client.pipeline([encode("infer", model="net", inputs={"x": x})] * 60)
        assert {bytes(reply["outputs"]["y"]["data"]) for reply in replies} == {x.tobytes()}


def test_the_samples_of_a_fixed_model_share_its_other_inputs(serve):
    models = {
        "shifted": make_model([node("Add", "b x", "y")], {"b": [4], "x": [1, 3, 4]}),
        "column": make_model([node("Flatten", "x", "y", axis=3)], {"x": [1, 3, 4]}),
    }
    daemon, x, b = serve(models), random(5, 3, 4), random(4)
    assert_close(daemon.client.infer("shifted", {"x": x, "b": b}).output, x + b)
    assert_close(daemon.client.infer("column", {"x": x}).output, x.reshape(5, 12, 1))
    assert "takes 5 runs" in daemon.opctl("explain", "column", "--shape", "5x3x4").stdout


def test_free_axes_that_share_a_name_may_differ(serve):
    shape = ["None", 3, "None", "None"]
    model = make_model([node("Add", "a b", "y")], {"a": shape, "b": shape}, {"y": shape})
    client = serve({"m": model}).client
    for a, b in [((2, 3, 4, 5), (2, 3, 4, 5)), ((4, 3, 6, 1), (1, 3, 1, 7))]:
        inputs = {"a": random(*a), "b": random(*b) + 1}
        assert_close(client.infer("m", inputs).output, inputs["a"] + inputs["b"])
    with pytest.raises(OpdError, match=r"invalid_argument: .*Add.*\[2,3,4,5\].*\[3,3,4,5\]"):
        client.infer("m", {"a": random(2, 3, 4, 5), "b": random(3, 3, 4, 5)})


def test_run_op_refuses_an_opset_of_the_future(serve):
    with pytest.raises(OpdError, match="unsupported: opset 99"):
        serve({}).client.call("run_op", op="Relu", inputs=[random(2)], opset=99)
