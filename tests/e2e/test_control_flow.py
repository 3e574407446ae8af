"""If, Loop, Scan, sequences and optional values, and sizes that depend on the data."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper

from support.client import OpdError, channels_last, encode, outline
from support.daemon import Daemon, opctl
from support.flow_graphs import CHANNELS, SIDE, port, random_model
from support.graphs import assert_close, make_model, node, random, run_onnxruntime

SEEDS = range(int(os.environ.get("OPD_FLOW_SEEDS", "40")))
NESTING_LIMIT = 24


def text(source, opset=18, **constants):
    """A model from ONNX's text syntax."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> {source}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def nested(depth):
    nodes = [node("Neg", "x", "y0")]
    for level in range(depth):
        inner = helper.make_graph(nodes, "inner", [], [port(f"y{level}")])
        other = helper.make_graph([node("Relu", "x", "r")], "other", [], [port("r")])
        nodes = [node("If", "c", f"y{level + 1}", then_branch=inner, else_branch=other)]
    return make_model(nodes, {"x": [3], "c": (bool, [])}, {f"y{depth}": [3]})


def endless(more="", outputs="y"):
    """It doubles x for as long as x is not negative."""
    return text(f"""g (float[N] x) => (float[N] y) <float zero = {{0}}> {{
        {outputs} = Loop ("", "", x) <body = b (int64 i, bool on, float[N] a)
            => (bool again, float[N] b {more}) {{
            b = Add (a, a)
            least = ReduceMin <keepdims = 0> (a)
            again = GreaterOrEqual (least, zero)
        }}>
    }}""")


def choice(then, otherwise, size=1):
    """The branch follows from whether the batch has this size."""
    return text(f"""g (float[N,3] x) => (float[N,3] y, float[N,3] z)
        <int64[1] size = {{{size}}}> {{
        a = Relu (x)
        b = Neg (x)
        z = Add (a, b)
        samples = Shape <end = 1> (x)
        c = Equal (samples, size)
        picked = If (c) <then_branch = t () => (float[N,3] {then}) {{}},
                         else_branch = e () => (float[N,3] {otherwise}) {{}}>
        y = Abs (picked)
    }}""")


def unsorted():
    model = text("""g (float[3] x, bool c) => (float[3] y) {
        late = Neg (x)
        y = If (c) <then_branch = t () => (float[3] t) { t = Abs (late) },
                    else_branch = e () => (float[3] e) { e = Relu (late) }>
    }""")
    model.graph.node.append(model.graph.node.pop(0))
    return model


W = random(8, 8, 3, 3) / 8
MODELS = {
    "squeeze": text(
        """g (float[N,8,H,W] x) => (float[] y) <int64[1] one = {1}, int64[1] two = {2}> {
        height = Shape <start = 2, end = 3> (x)
        flat = Equal (height, one)
        y = If (flat) <then_branch = t () => (float[] t) { t = Squeeze (x, two) },
                       else_branch = e () => (float[] e) { e = Conv <pads = [1,1,1,1]> (x, w) }>
        }""",
        w=W,
    ),
    "unbind": text("""g (float[N,3,5] x) => (float[N,5] y) <int64 last = {-1}> {
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        y = SequenceAt (parts, last)
    }"""),
    "refine": text(
        """g (float[N,8,H,W] x, int64 n) => (float[N,8,H,W] y) {
        y = Loop (n, "", x) <body = b (int64 i, bool on, float[N,8,H,W] a)
            => (bool again, float[N,8,H,W] b) {
            again = Identity (on)
            before = Tanh (a)
            c = Conv <pads = [1,1,1,1]> (before, w)
            b = Relu (c)
        }> }""",
        w=W,
    ),
    "collect": text("""g (float[2] x, int64 n) => (float[] y, float[T,2] all, int64 length) {
        start = SequenceConstruct (x)
        list, all = Loop (n, "", start) <body = b (int64 i, bool on, seq(float[2]) s)
            => (bool again, seq(float[2]) t, float[2] next) {
            again = Identity (on)
            last = SequenceAt (s, i)
            next = Add (last, x)
            longer = SequenceInsert (s, next)
            t = Identity (longer)
        }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (list)
        length = SequenceLength (list)
    }"""),
    "optional": text("""g (float[3] x, bool c) => (float[3] y) {
        maybe = If (c) <then_branch = t () => (optional(float[3]) t) { t = Optional (x) },
            else_branch = e () => (optional(float[3]) e) { e = Optional <type = float[3]> () }>
        has = OptionalHasElement (maybe)
        y = If (has) <then_branch = t () => (float[3] u) { u = OptionalGetElement (maybe) },
                      else_branch = e () => (float[3] v) { v = Neg (x) }>
    }"""),
    "function": text("""g (float[3] x, bool c) => (float[3] y) {
        once = own.Leak <slope = 0.5> (x, c)
        y = own.Leak <slope = 0.25> (once, c)
    }
    <domain: "own", opset_import: ["": 18]> Leak <slope> (a, on) => (b) {
        b = If (on) <then_branch = t () => (float[3] t) {
                         t = LeakyRelu <alpha: float = @slope> (a) },
                     else_branch = e () => (float[3] e) { e = Neg (a) }>
    }"""),
    "dead_fault": text("""g (float[3] x, bool c) => (float[3] y)
        <float[2] two = {1, 2}, int64[1] far = {9}> {
        y = If (c) <then_branch = t () => (float[3] t) { bad = Gather (two, far) t = Add (x, bad) },
                    else_branch = e () => (float[3] e) { e = Neg (x) }>
    }"""),
    "ragged": text("""g (float[4] x, int64 n) => (float[T,L] y) <int64[1] zero = {0}> {
        y = Loop (n, "") <body = b (int64 i, bool on) => (bool again, float[L] part) {
            again = Identity (on)
            end = Unsqueeze (i, zero)
            part = Slice (x, zero, end)
        }> }"""),
    "heads": text(
        """g (float[N,8,4,4] x, bool[N] keep) => (float[M,8,4,4] y) {
        kept = Compress <axis = 0> (x, keep)
        y = Conv <pads = [1,1,1,1]> (kept, w)
        }""",
        w=W,
    ),
    "repeats": text("""g (float[9] x) => (int64[M,M] y) {
        positive = Relu (x)
        a = NonZero (positive)
        b = NonZero (positive)
        down = Transpose <perm = [1,0]> (a)
        across = Transpose <perm = [0,1]> (b)
        y = Sub (down, across)
    }"""),
    "unsorted": unsorted(),
    "deepest": nested(NESTING_LIMIT),
    "same_choice": choice("a", "a"),
    "other_choice": choice("a", "b"),
    "endless": endless(),
    "hoarding": endless(", float[N] a", "y, all"),
}
MODELS["hoarding"].graph.output.append(port("all"))


@pytest.fixture(scope="module")
def daemon():
    flags = ["--max-request-bytes", "16M", "--max-run-ms", 1500, "--threads", 2]
    with Daemon(MODELS, flags) as daemon:
        yield daemon
        assert daemon.client.call("stats")["workers"][0]["restarts"] == 0


def check(daemon, name, model=None, **inputs):
    arrays = {key: np.asarray(value) for key, value in inputs.items()}
    sent = {key: channels_last(x) if x.ndim == 4 else x for key, x in arrays.items()}
    result = daemon.client.infer(name, sent, profile=True)
    for key, want in run_onnxruntime(model or MODELS[name], arrays).items():
        assert_close(result.outputs[key], want, 1e-4)
    return result


def batchable(daemon, name):
    return daemon.client.call("describe", model=name)["batchable"]


def test_random_graphs_agree_with_onnxruntime(serve):
    models = {f"seed{seed}": random_model(seed) for seed in SEEDS}
    daemon = serve(models)
    for name, model in models.items():
        for rows, k in [(1, 0), (2, 4), (3, 5)]:
            print(name, rows, k)
            check(daemon, name, model, x=random(rows, CHANNELS, SIDE, SIDE), k=k)


def test_what_follows_from_shapes_is_settled_when_planning(daemon):
    for shape, ops in [((2, 8, 1, 5), ["Squeeze"]), ((3, 8, 4, 5), ["Conv"])]:
        check(daemon, "squeeze", x=random(*shape))
        plan = daemon.client.explain("squeeze", {"x": outline(shape, "channels_last")})
        assert plan["complete"]
        assert [step["op"] for step in plan["steps"] if not step["conversion"]] == ops
    check(daemon, "unbind", x=random(4, 3, 5))
    assert batchable(daemon, "squeeze")
    assert batchable(daemon, "unbind")


def test_a_choice_by_the_batch_size_prevents_batching(daemon):
    assert batchable(daemon, "same_choice")
    assert not batchable(daemon, "other_choice")
    x = random(2, 3)
    assert_close(daemon.client.infer("other_choice", {"x": x}).outputs["y"], abs(x))


def test_a_body_keeps_its_format_and_gets_tuned_kernels(daemon):
    x = random(2, 8, 12, 12)
    result = check(daemon, "refine", x=x, n=5)
    assert (result.format, result.info["conversions"]) == ("channels_last", 0)
    inputs = {"x": outline(x.shape, "channels_last"), "n": outline([], dtype="int64")}
    for calls, steps in (
        (5, result.info["steps"]),
        (1, daemon.client.explain("refine", inputs)["steps"]),
    ):
        tuned = [(s["ops"], s["calls"]) for s in steps if s["plugin"] in ("simd", "xnnpack")]
        assert tuned == [(["Tanh"], calls), (["Conv", "Relu"], calls)]


@pytest.mark.parametrize("trips", [0, 1, 300])
def test_a_loop_carries_a_sequence_and_stacks_its_results(daemon, trips):
    check(daemon, "collect", x=random(2), n=trips)


def test_only_the_wanted_outputs_are_computed(daemon):
    inputs = {"x": random(2), "n": np.array(3)}
    result = daemon.client.infer("collect", inputs, outputs=["length"], profile=True)
    assert result.outputs == {"length": 4}
    assert "Concat" not in [step["op"] for step in result.info["steps"]]


def test_a_repeated_selection_is_made_once(daemon):
    steps = check(daemon, "repeats", x=random(9)).info["steps"]
    assert sorted(step["op"] for step in steps if step["op"] in ("NonZero", "Transpose")) == [
        "NonZero",
        "Transpose",
        "Transpose",
    ]


@pytest.mark.parametrize("name", ["optional", "function", "unsorted", "deepest"])
def test_either_branch(daemon, name):
    for condition in True, False:
        check(daemon, name, x=random(3), c=condition)


def test_a_fault_in_a_branch_fails_only_the_requests_that_take_it(daemon):
    check(daemon, "dead_fault", x=random(3), c=False)
    with pytest.raises(OpdError, match=r'Gather "bad".*9'):
        daemon.client.infer("dead_fault", {"x": random(3), "c": np.array(True)})


def test_stacked_results_must_keep_their_shape(daemon):
    with pytest.raises(
        OpdError, match=r'Loop "y": "part" is float32 \[1\]; expected float32 \[0\]'
    ):
        daemon.client.infer("ragged", {"x": random(4), "n": np.array(3)})


def test_an_endless_loop_costs_one_request(daemon):
    client, ones = daemon.client, np.ones(1 << 12, np.float32)
    with pytest.raises(OpdError, match=r"too_large.*working memory"):
        client.infer("hoarding", {"x": ones})
    with pytest.raises(OpdError, match="deadline_exceeded"):
        client.infer("endless", {"x": ones}, timeout_ms=50)
    assert_close(client.infer("endless", {"x": -ones}).output, -2 * ones)

    with daemon.connect() as other:
        other.send(encode("infer", model="endless", inputs={"x": ones}))
        check(daemon, "unbind", x=random(1, 3, 5))
        assert "stopped after" in other.receive()[1]["error"]["message"]


def test_new_sizes_leave_the_plans_of_other_models_alone(daemon):
    """Nothing but a new plan takes another time to make."""

    def planning_times():
        shapes = [(n, 8, 9, 9) for n in range(1, 6)]
        return [daemon.client.explain("squeeze", {"x": outline(s)})["plan_us"] for s in shapes]

    before, x = planning_times(), random(300, 8, 4, 4)
    for kept in range(len(x)):
        result = daemon.client.infer("heads", {"x": x, "keep": np.arange(len(x)) < kept})
        assert result.output.shape == (kept, 8, 4, 4)
    assert planning_times() == before
    check(daemon, "heads", x=x, keep=np.arange(len(x)) % 3 == 0)


def body(*outputs, inputs=()):
    return helper.make_graph([], "body", [port(i) for i in inputs], [port(o) for o in outputs])


def with_node(*arguments, **attributes):
    nodes = [node("SequenceConstruct", "x", "s"), node(*arguments, **attributes)]
    return make_model(nodes, {"x": [3], "c": (bool, [])}, {"y": None})


REFUSALS = {
    "nested deeper than the limit of 24": nested(NESTING_LIMIT + 1),
    '"else_branch" is required': with_node("If", "c", "y", then_branch=body("x")),
    "has 2 outputs; expected 1": with_node(
        "If", "c", "y", then_branch=body("x"), else_branch=body("x", "x")
    ),
    '"nowhere" is used, but never defined': with_node(
        "If", "c", "y", then_branch=body("x"), else_branch=body("nowhere")
    ),
    '"y" depends on itself': with_node(
        "If", "c", "y", then_branch=body("y"), else_branch=body("x")
    ),
    "has 1 inputs; expected 3": with_node("Loop", ["", "c", "x"], "y", body=body("c", inputs="a")),
    "num_scan_inputs is 2": with_node(
        "Scan", "x", "y", body=body("a", inputs="a"), num_scan_inputs=2
    ),
    '"s" is a sequence; expected a tensor': with_node("Relu", "s", "y"),
    '"x" is a tensor; expected a sequence': with_node("SequenceLength", "x", "y"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, message):
    onnx.save(REFUSALS[message], tmp_path / "m.onnx")
    done = opctl("check-model", tmp_path / "m.onnx", check=False)
    assert done.returncode != 0
    assert message in done.stderr
