"""Pointwise operators and casts on the reference plugin, against numpy."""

import math

import ml_dtypes
import numpy as np
import pytest

from support.single import DTYPES, FLOATS, INTEGERS, check, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = np.nan, np.inf
LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
ONNX_TYPE = dict(zip(DTYPES, [1, 10, 16, 11, 3, 2, 5, 4, 6, 12, 7, 13, 9], strict=True))

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def in_double(function, *arrays):
    return function(*(array.astype(np.float64) for array in arrays)).astype(arrays[0].dtype)


NAMED = "Abs Sign Reciprocal Ceil Floor Round Sqrt Exp Expm1 Log Log1p Sin Cos Tan Sinh Cosh Tanh"
INVERSE = "Asin Acos Atan Asinh Acosh Atanh"
UNARY = [
    *((op, {}, getattr(np, op.lower())) for op in NAMED.split()),
    *((op, {}, getattr(np, "arc" + op[1:])) for op in INVERSE.split()),
    ("Neg", {}, np.negative),
    ("Erf", {}, erf),
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
    ("ThresholdedRelu", {}, lambda x: np.where(x <= 1, 0, x)),
    ("Elu", {"alpha": 2}, lambda x: np.where(x < 0, 2 * np.expm1(x), x)),
    ("Celu", {"alpha": 2}, lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    ("Selu", {"alpha": 2, "gamma": 3}, lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x)),
    ("Sigmoid", {}, sigmoid),
    ("HardSigmoid", {"alpha": 0.5, "beta": 0.25}, lambda x: np.clip(x / 2 + 0.25, 0, 1)),
    ("HardSwish", {}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ("Swish", {"alpha": 2}, lambda x: x * sigmoid(2 * x)),
    ("Gelu", {}, lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
    ("Gelu", {"approximate": "tanh"}, gelu_tanh),
    ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("Shrink", {"bias": 2}, lambda x: np.where(abs(x) <= 0.5, 0, x - 2 * np.sign(x))),
]


@pytest.mark.parametrize(("op", "attrs", "function"), UNARY, ids=[case[0] for case in UNARY])
def test_functions_of_floats_with_their_special_values(client, op, attrs, function):
    for dtype in FLOATS:
        x = sample(2, 3, 4, 5, dtype=dtype)
        x.flat[:10] = [NAN, INF, -INF, 0, -0.0, 1000, -1000, 0.5, 1.5, 2.5]
        check(client, op, [x], in_double(function, x), ulps=4, **attrs)


ARITHMETIC = [
    ("Add", {}, np.add),
    ("Sub", {}, np.subtract),
    ("Mul", {}, np.multiply),
    ("Max", {}, np.maximum),
    ("Min", {}, np.minimum),
    ("Mod", {}, np.mod),
    ("Mod", {"fmod": 1}, np.fmod),
    ("Equal", {}, np.equal),
    ("Less", {}, np.less),
    ("Greater", {}, np.greater),
    ("LessOrEqual", {}, np.less_equal),
    ("GreaterOrEqual", {}, np.greater_equal),
    ("PRelu", {}, lambda x, slope: np.where(x < 0, x * slope, x)),
]


@pytest.mark.parametrize(("op", "attrs", "function"), ARITHMETIC, ids=[c[0] for c in ARITHMETIC])
def test_arithmetic_is_exact_in_every_dtype(client, op, attrs, function):
    for dtype in FLOATS + INTEGERS:
        x, y = sample(2, 3, 4, 5, dtype=dtype), sample(3, 1, 5, dtype=dtype)
        x[0, 0, 0] = y[0, 0]
        if dtype in FLOATS:
            x[1, 1, 1, 1] = y[2, 0, 2] = NAN
        check(client, op, [x, y], function(x, y), **attrs)


def test_both_operands_broadcast_and_rows_span_several_threads(client):
    x, y = sample(3, 1, 1, 701), sample(37, 2, 1)
    check(client, "Div", [x, y], x / y)
    check(client, "Sub", [sample(0, 1, 3), sample(2, 3)], np.zeros((0, 2, 3), np.float32))
    check(client, "Add", [np.float32(1), np.float32(2)], np.float32(3))


def test_gated_activations(client):
    x, y = sample(2, 3, 4), sample(2, 3, 4, seed=1)
    check(client, "SwiGLU", [x, y], x * sigmoid(x) * y, ulps=4)
    check(client, "GeGLU", [x, y], gelu_tanh(x) * y, ulps=4, approximate="tanh")


def test_integer_arithmetic_is_defined_for_all_operands(client):
    x = np.array([7, -7, 7, LEAST, LEAST, MOST])
    y = np.array([2, 2, 0, -1, 0, -1])
    check(client, "Div", [x, y], np.array([3, -3, 0, LEAST, 0, -MOST]))
    check(client, "Mod", [x, y], np.array([1, 1, 0, 0, 0, 0]))
    check(client, "Abs", [x], np.array([7, 7, 7, LEAST, LEAST, MOST]))
    check(client, "Neg", [x], np.array([-7, 7, -7, LEAST, LEAST, -MOST]))
    check(client, "Relu", [x], np.maximum(x, 0))


def test_pow_mixes_dtypes(client):
    base, exponent = np.array([3, -1, -1, 2, 0, 2]), np.array([39, -3, LEAST, -1, 0, MOST])
    check(client, "Pow", [base, exponent], np.array([3**39, -1, 1, 0, 1, 0]))
    check(client, "Pow", [np.int32([9, 2]), np.float32([0.5, 100])], np.int32([3, 2**31 - 1]))
    check(client, "Pow", [np.float32([-2, 4]), np.int8([3, -2])], np.float32([-8, 1 / 16]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bits(client, dtype):
    x, y = sample(3, 4, 5, dtype=dtype), sample(4, 1, dtype=dtype)
    check(client, "BitwiseNot", [x], ~x)
    check(client, "BitwiseAnd", [x, y], x & y)
    check(client, "BitwiseOr", [x, y], x | y)
    check(client, "BitwiseXor", [x, y], x ^ y)
    distance = np.array([0, 3, 8 * x.itemsize - 1, 8 * x.itemsize, -1]).astype(dtype)
    check(client, "BitShift", [x, distance], x << distance, direction="LEFT")
    check(client, "BitShift", [x, distance], x >> distance, direction="RIGHT")


def test_logic_takes_any_byte_but_zero_as_true(client):
    p, q = np.uint8([[0], [2], [255]]), np.uint8([0, 1, 4])
    for op, function in [("And", np.logical_and), ("Or", np.logical_or), ("Xor", np.logical_xor)]:
        check(client, op, [p.view(bool), q.view(bool)], function(p, q))
    check(client, "Equal", [p.view(bool), q.view(bool)], (p != 0) == (q != 0))
    check(client, "Not", [q.view(bool)], q == 0)


def test_nan_and_infinity_are_found(client):
    x = np.float16([NAN, INF, -INF, 1])
    check(client, "IsNaN", [x], np.isnan(x))
    check(client, "IsInf", [x], np.isinf(x))
    check(client, "IsInf", [x], x == INF, detect_negative=0)
    check(client, "IsInf", [x], x == -INF, detect_positive=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_where(client, dtype):
    mask, x, y = sample(2, 1, 4, dtype=bool), sample(3, 1, dtype=dtype), sample(4, dtype=dtype)
    check(client, "Where", [mask, x, y], np.where(mask, x, y))


@pytest.mark.parametrize("count", [1, 2, 3, 12])
def test_many_operands_are_rounded_once(client, count):
    shapes = [(2, 1, 4), (3, 1), (2, 3, 4), ()]
    terms = [sample(*shapes[i % 4], dtype=np.float16, seed=i) for i in range(count)]
    stack = np.stack(np.broadcast_arrays(*terms)).astype(np.float64)
    for op in ["Sum", "Mean", "Max", "Min"]:
        check(client, op, terms, getattr(np, op.lower())(stack, 0).astype(np.float16))


def test_clip_in_each_version(client):
    x, one = np.float32([NAN, -INF, -2, 0.5, 2, INF]), np.float32(1)
    check(client, "Clip", [x], np.clip(x, -1, 1), opset=6, min=-1, max=1)
    check(client, "Clip", [x], x)
    check(client, "Clip", [x, -one], np.maximum(x, -1))
    check(client, "Clip", [x, None, one], np.minimum(x, 1))
    check(client, "Clip", [x, one, -one], np.float32([NAN, -1, -1, -1, -1, -1]))
    big = np.array([LEAST, MOST - 2, MOST])
    check(client, "Clip", [big, None, np.int64(MOST - 1)], np.minimum(big, MOST - 1))


def test_broadcasting_before_opset_7(client):
    x, y = sample(2, 3, 4, 3), sample(3)
    check(client, "Add", [x, y], x + y, opset=6, broadcast=1)
    check(client, "Sub", [x, y], x - y[:, None, None], opset=6, broadcast=1, axis=1)
    check(client, "Less", [x, y], x < y[:, None, None], opset=6, broadcast=1, axis=1)
    check(client, "PRelu", [x, y], np.where(x < 0, x * y[:, None, None], x), opset=6)
    check(client, "PRelu", [x, y], np.where(x < 0, x * y, x), opset=7)


@pytest.mark.parametrize("source", DTYPES)
def test_cast_between_all_dtypes(client, source):
    x = (abs(sample(2, 3, 4, 5)) * 30).clip(0, 120).astype(source)
    for target in DTYPES:
        want = x.astype(np.float64).astype(target)
        check(client, "Cast", [x], want, to=ONNX_TYPE[target])
    check(client, "CastLike", [x, np.int16([])], x.astype(np.float64).astype(np.int16))


def test_cast_saturates_floats_and_wraps_integers(client):
    x = np.array([NAN, INF, -INF, 1e30, -1.9, 2.0**63])
    check(client, "Cast", [x], np.array([0, MOST, LEAST, MOST, -1, MOST]), to=7)
    check(client, "Cast", [x], np.uint8([0, 255, 0, 255, 0, 255]), to=2)
    check(client, "Cast", [x], np.ones(6, bool), to=9)
    check(client, "Cast", [np.array([200, MOST, 256])], np.int8([-56, -1, 0]), to=3)
    check(client, "BitCast", [np.float32([1, -0.0])], np.int32([0x3F800000, -(2**31)]), to=6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_float_widens_exactly_and_rounds_to_nearest_even(client, dtype):
    every = np.arange(65536, dtype=np.uint16).view(dtype)
    every[abs(every.astype(np.float64)) < np.finfo(np.float32).tiny] = 0  # flushed by the pool
    check(client, "Cast", [every], every.astype(np.float64), to=11)
    check(client, "Cast", [every.astype(np.float64)], every, to=ONNX_TYPE[dtype])

    bits = np.arange(np.array(INF, dtype).view(np.uint16), dtype=np.uint16)
    low = bits.view(dtype).astype(np.float64)
    ties = (low + np.append(low[1:], 2 * low[-1] - low[-2])) / 2
    x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, INF)])
    want = np.stack([bits, bits + bits % 2, bits + 1]).view(dtype)
    check(client, "Cast", [np.stack([x, -x])], np.stack([want, -want]), to=ONNX_TYPE[dtype])


def test_dropout_passes_its_input_on(client):
    x = sample(2, 3, 4, 5)
    check(client, "Identity", [x], x)
    check(client, "Dropout", [x], x, opset=6, is_test=1, ratio=0.5)
    check(client, "Dropout", [x], [x, np.ones_like(x)], opset=7)
    check(client, "Dropout", [x, np.float32(0.5), np.False_], [x, np.ones(x.shape, bool)])
    check(client, "Dropout", [x, np.float32(0), np.True_], x)


def test_uint64_keeps_its_order_past_the_sign_bit(client):
    x, y = np.uint64([2**64 - 1, 2**63, 5]), np.uint64([3, 2**63 + 1, 2**63])
    for op, want in [("Div", x // y), ("Mod", x % y), ("Less", x < y), ("Max", np.maximum(x, y))]:
        check(client, op, [x, y], want)
    check(client, "Abs", [x], x)
    check(client, "Clip", [x, np.uint64(6)], np.maximum(x, 6))
    check(client, "Cast", [x], x.astype(np.float32), to=1)
    check(client, "Cast", [np.float32([-1, 2.0**63, 1e30])], np.uint64([0, 2**63, x[0]]), to=13)
    check(client, "ReduceMax", [x], x[:1])
    check(client, "ReduceMin", [x], x[2:])
    check(client, "ArgMax", [y], np.int64([1]))
