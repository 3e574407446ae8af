"""Views, indexing and reductions on the reference plugin, against numpy and ONNX's evaluator."""

import math

import numpy as np
import pytest

from support.client import channels_last
from support.graphs import make_model, node
from support.single import DTYPES, FLOATS, INTEGERS, LAYOUTS, check, ints, sample, scramble

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
X = sample(2, 3, 4, 5)


def random_factors(generator, count):
    """A shape of `count` elements, often with axes of size 1."""
    shape = []
    for _ in range(generator.integers(5)):
        shape.append(int(generator.choice([d for d in range(1, count + 1) if count % d == 0])))
        count //= shape[-1]
    return [int(size) for size in generator.permutation([*shape, count])]


def test_reshape_between_random_shapes(client):
    generator = np.random.default_rng(1)
    for _ in range(80):
        x, target = sample(*random_factors(generator, 72)), random_factors(generator, 72)
        check(client, "Reshape", [x, ints(*target)], x.reshape(target))


def test_reshape_copies_only_where_numpy_must(client):
    generator = np.random.default_rng(2)
    for seed in range(80):
        x = scramble(sample(*random_factors(generator, 72)), seed)
        target = random_factors(generator, 72)
        info = client.run_op("Reshape", [x, ints(*target)], format="any", profile=True).info
        inner = [step for step in info["steps"] if step["kernel"] == "convert"]
        assert not inner or not np.shares_memory(x, x.reshape(target)), (x.strides, target)


def test_shapes_in_each_version(client):
    thin = sample(1, 3, 1, 5)
    check(client, "Reshape", [X, ints(0, -1, 0)], X.reshape(2, 15, 4))
    check(client, "Reshape", [sample(3, 0), ints(0, 7)], sample(0, 7), allowzero=1)
    check(client, "Reshape", [sample(1, 1), ints()], sample(1, 1).reshape(()))
    for axis in range(-4, 5):
        check(client, "Flatten", [X], X.reshape(math.prod(X.shape[:axis]), -1), axis=axis)
    check(client, "Squeeze", [thin], thin.squeeze())
    check(client, "Squeeze", [thin, ints(-2)], thin.squeeze(2))
    check(client, "Squeeze", [thin], thin.squeeze(0), opset=11, axes=[0])
    check(client, "Unsqueeze", [X, ints(-1, 1)], X[:, None, ..., None])
    check(client, "Unsqueeze", [X], X[None], opset=6, axes=[0])
    check(client, "Transpose", [X], X.T)
    check(client, "Transpose", [X], X.transpose(0, 2, 3, 1), perm=[0, 2, 3, 1])


def test_random_slices(client):
    generator = np.random.default_rng(3)
    for _ in range(80):
        axes = generator.permutation(4)[: generator.integers(1, 4)]
        starts = generator.choice([-2, -1, 0, 0, 1, 2, 7, MOST], len(axes))
        ends = generator.choice([LEAST, -7, -2, -1, 0, 2, 3, 7, MOST], len(axes))
        steps = generator.choice([LEAST + 1, -2, -1, 1, 1, 2, 3, MOST], len(axes))
        spans = {axis: slice(*span) for axis, *span in zip(axes, starts, ends, steps, strict=True)}
        want = X[tuple(spans.get(axis, slice(None)) for axis in range(4))]
        check(client, "Slice", [X, starts, ends, axes - 4, steps], want)


def test_slice_and_split_in_each_version(client):
    check(client, "Slice", [X], X[1:, :2], opset=9, starts=[1, 0], ends=[9, 2])
    check(client, "Slice", [X, ints(-1), ints(LEAST), None, ints(LEAST)], X[1:])
    check(client, "Split", [X], np.split(X, [1], 1), opset=11, axis=1, split=[1, 2])
    check(client, "Split", [X], np.split(X, 2, 2), opset=13, axis=-2)
    check(client, "Split", [X, ints(2, 0, 3)], np.split(X, [2, 2], 3), axis=3)
    check(client, "Split", [X], np.split(X, [2, 4], 3), axis=3, num_outputs=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_in_every_dtype(client, dtype):
    x = sample(2, 3, 4, 5, dtype=dtype)
    parts = [x, x[:, :0], x[:, 1:]]
    check(client, "Concat", parts, np.concatenate(parts, 1), axis=-3)
    check(client, "Expand", [x[:, :1], ints(2, 1, 6, 1, 5)])
    check(client, "Tile", [x, ints(2, 1, 3, 2)], np.tile(x, (2, 1, 3, 2)))
    check(client, "Gather", [x, np.int32([[0, -1], [2, 2]])], x[:, [[0, -1], [2, 2]]], axis=1)
    check(client, "Trilu", [x], np.triu(x))
    check(client, "NonZero", [x], np.array(np.nonzero(x)))
    check(client, "ConstantOfShape", [ints(2, 3)], np.full((2, 3), x.flat[0]), value=x.flat[:1])
    check(client, "Constant", [], x, value=x)


@pytest.mark.parametrize("axis", range(-1, 3))
def test_gather_and_scatter_along_an_axis(client, axis):
    size = X.shape[axis]
    for indices in [np.int64(-1), ints(1), ints(), sample(3, 2, dtype=np.int64) % size]:
        check(client, "Gather", [X, indices], np.take(X, indices, axis), axis=axis)
    indices = sample(*X.shape, dtype=np.int64) % (2 * size) - size
    check(client, "GatherElements", [X, indices], np.take_along_axis(X, indices, axis), axis=axis)
    for reduction in ["none", "add", "mul", "max", "min"]:
        for data in [X, sample(*X.shape, dtype=np.int64)]:
            inputs = [data, indices, data[::-1].copy()]
            check(client, "ScatterElements", inputs, axis=axis, reduction=reduction)
    check(client, "Scatter", [X, indices, -X], np_scatter(X, indices, -X, axis), opset=9, axis=axis)


def np_scatter(data, indices, updates, axis):
    result = data.copy()
    np.put_along_axis(result, indices, updates, axis)
    return result


def test_elements_may_cover_only_a_corner(client):
    indices = ints(2, 0).reshape(1, 2, 1, 1)
    check(client, "GatherElements", [X, indices], X[:1, [2, 0], :1, :1], axis=1)
    check(client, "ScatterElements", [X, indices[:0], X[:0, :2, :1, :1]], X, axis=1)


@pytest.mark.parametrize("length", range(1, 5))
def test_gather_and_scatter_by_tuples(client, length):
    indices = sample(2, 3, length, dtype=np.int64) % (2 * ints(*X.shape[:length]))
    indices -= X.shape[:length]
    check(client, "GatherND", [X, indices], X[tuple(np.moveaxis(indices, -1, 0))])
    check(client, "GatherND", [np.stack([X, -X]), indices], batch_dims=1)
    for reduction in ["none", "add", "mul", "max", "min"]:
        updates = sample(2, 3, *X.shape[length:])
        check(client, "ScatterND", [X, indices, updates], reduction=reduction)


def test_scatter_mean_counts_the_data_and_rounds_down(client):
    inputs = [np.float32([1, 2, 3]), ints(0, 0, 2), np.float32([2, 6, 4])]
    check(client, "ScatterElements", inputs, np.float32([3, 2, 3.5]), reduction="mean")
    inputs = [np.int8([100, -3]), ints(0, 1)[:, None], np.int8([121, 0])]
    check(client, "ScatterND", inputs, np.int8([110, -2]), reduction="mean")


REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceLogSum": lambda x, **how: np.log(np.sum(x, **how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions(client, op):
    def want(x, axes, keep):
        return REDUCTIONS[op](x.astype(np.float64), axis=axes, keepdims=keep).astype(x.dtype)

    for dtype, axes in zip(FLOATS, [(1,), (2, 3), (-1, 0), (0, 1, 2)], strict=True):
        x = X.astype(dtype)
        x[1, 1, 1, 1] = np.nan
        check(client, op, [x, ints(*axes)], want(x, axes, False), ulps=16, keepdims=0)
        check(client, op, [x], want(x, axes, True), ulps=16, opset=11, axes=axes)
    check(client, op, [X], want(X, None, False), ulps=1, keepdims=0)
    check(client, op, [X, ints()], want(X, (), False), ulps=1, noop_with_empty_axes=1)


def test_reductions_of_nothing_give_their_identity(client):
    for op, value in [("Sum", 0), ("Prod", 1), ("Max", -np.inf), ("LogSumExp", -np.inf)]:
        check(client, f"Reduce{op}", [sample(2, 0), ints(1)], np.full((2, 1), value, np.float32))
    check(client, "ReduceMin", [np.int32([])], np.int32([2**31 - 1]))
    check(client, "ReduceMean", [np.int32([])], np.int32([0]))
    check(client, "ReduceMax", [np.bool_([])], np.bool_([False]))
    check(client, "ReduceMin", [np.bool_([])], np.bool_([True]))


def test_accumulators_are_wide(client):
    check(client, "ReduceSum", [np.ones(40000, np.float16)], np.float16([40000]))
    check(client, "ReduceLogSumExp", [np.float32([-np.inf, 1e4, 0])], np.float32([1e4]))
    x = sample(300, 301, dtype=np.int64)
    for op in ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceSumSquare"]:
        check(client, op, [x, ints(0)], REDUCTIONS[op](x, axis=0, keepdims=True))
    check(client, "CumSum", [x, np.int32(1)], x.cumsum(1))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_ranking_breaks_ties_by_position(client, dtype):
    x = (sample(2, 9, 4, 3) * 2).astype(np.int8).astype(np.uint8 if dtype == np.uint64 else dtype)
    x = x.astype(dtype)
    wide = x.astype(np.float64)
    for op, find in [("ArgMax", np.argmax), ("ArgMin", np.argmin)]:
        check(client, op, [x], find(wide, 1, keepdims=True), axis=1)
        last = 8 - find(wide[:, ::-1], 1)
        check(client, op, [x], last, axis=-3, keepdims=0, select_last_index=1)
    for k, largest in [(0, 1), (1, 1), (4, 0), (9, 1)]:
        order = np.argsort(-wide if largest else wide, 1, stable=True)[:, :k]
        want = [np.take_along_axis(x, order, 1), order]
        check(client, "TopK", [x, ints(k)], want, axis=1, largest=largest)
    check(client, "TopK", [x], want, opset=9, axis=1, k=9)


def test_ranking_at_the_ends_of_the_range(client):
    x = np.float32([0, np.inf, np.nan, -np.inf, -0.0])
    check(client, "ArgMax", [x], ints(2))
    check(client, "ArgMin", [x], ints(2))
    check(client, "TopK", [x, ints(5)], [x[[2, 1, 0, 4, 3]], ints(2, 1, 0, 4, 3)])
    big = ints(MOST - 1, LEAST, MOST, LEAST)
    check(client, "ArgMin", [big], ints(1))
    check(client, "TopK", [big, ints(4)], [big[[2, 0, 1, 3]], ints(2, 0, 1, 3)])
    wide = sample(64, 1000)
    order = np.argsort(-wide, stable=True)[:, :50]
    check(client, "TopK", [wide, ints(50)], [np.take_along_axis(wide, order, 1), order])


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_totals(client, exclusive, reverse):
    for op in ["CumSum", "CumProd"]:
        inputs = [X, np.array(-2)]
        check(client, op, inputs, opset=26, ulps=8, exclusive=exclusive, reverse=reverse)


def test_running_log_sum(client):
    check(client, "LogCumSumExp", [X * 100], np.logaddexp.accumulate(X * 100, 1), ulps=8, axis=1)


@pytest.mark.parametrize("k", [LEAST, -4, -1, 0, 2, 5, MOST])
def test_diagonals(client, k):
    near = min(max(k, -9), 9)
    check(client, "Trilu", [X, np.int64(k)], np.triu(X, near))
    check(client, "Trilu", [X, np.int64(k)], np.tril(X, near), upper=0)
    check(client, "EyeLike", [X[0, 0]], np.eye(4, 5, near, np.int32), k=k, dtype=6)


def test_generators(client):
    check(client, "Shape", [X], ints(2, 3, 4, 5))
    check(client, "Shape", [X], ints(3, 4), start=1, end=-1)
    check(client, "Shape", [X], ints(), start=MOST, end=LEAST)
    check(client, "Size", [X], np.int64(120))
    check(client, "Constant", [], np.float32([1, 2]), value_floats=[1, 2])
    check(client, "Constant", [], np.int64(3), value_int=3)
    check(client, "ConstantOfShape", [ints()], np.float32(0))
    check(client, "Range", list(np.float32([1, 2, 0.25])), np.float32([1, 1.25, 1.5, 1.75]))
    check(client, "Range", list(np.int16([10, 4, -4])), np.int16([10, 6]))
    check(client, "Range", list(ints(4, 10, -1)), ints())
    check(client, "Range", list(ints(LEAST, MOST, MOST)), ints(LEAST, -1, MOST - 1))


def test_one_hot_leaves_indices_out_of_range_off(client):
    inputs = [np.float32([[1, -1, 3, -4]]), np.int64(3), np.int8([5, 7])]
    want = np.int8([[[5, 7, 5], [5, 5, 7], [5, 5, 5], [5, 5, 5]]])
    check(client, "OneHot", inputs, want)
    check(client, "OneHot", inputs, want.transpose(0, 2, 1), axis=1)


def test_sizes_that_the_data_decides(client):
    check(client, "NonZero", [np.zeros((2, 3), np.float32)], np.zeros((2, 0), np.int64))
    check(client, "NonZero", [sample(2, 0)], np.zeros((2, 0), np.int64))
    keep = np.bool_([1, 0, 1])
    check(client, "Compress", [X, keep], np.compress(keep, X, 2), axis=-2)
    check(client, "Compress", [X, keep], np.compress(keep, X))


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_channel_shuffle_is_one_step_that_keeps_its_layout(serve, dtype):
    x = sample(2, 6, 3, 5, dtype=dtype)
    cases = {
        "pairs": ([2, 2, 3, 3, 5], [0, 2, 1, 3, 4]),
        "flat": ([2, 3, 2, 15], [0, 2, 1, 3]),
        "lookalike": ([2, 2, 3, 3, 5], [0, 2, 1, 4, 3]),
    }
    models = {
        name: make_model(
            [
                node("Reshape", "x grouped", "a"),
                node("Transpose", "a", "b", perm=order),
                node("Reshape", "b whole", "y"),
            ],
            {"x": x},
            constants={"grouped": ints(*grouped), "whole": ints(*x.shape)},
        )
        for name, (grouped, order) in cases.items()
    }
    client = serve(models).client
    for name, (grouped, order) in cases.items():
        for layout in LAYOUTS:
            got = client.infer(name, {"x": layout(x)}).output
            np.testing.assert_array_equal(got, x.reshape(grouped).transpose(order).reshape(x.shape))
    for name in ["pairs", "flat"]:
        plan = client.explain(name, {"x": channels_last(x)})
        assert [step["nodes"] for step in plan["steps"]] == [["a", "b", "y"]]
        assert plan["conversions"] == 0
