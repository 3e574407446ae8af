"""Every declared operator keeps channels-last.

An operator that takes only images, and needs no attribute, is covered by being declared. Any other
fails here until it has a recipe.
"""

import numpy as np
import pytest

from support.client import CHANNELS_LAST, OpdError
from support.single import ints, sample, to_channels_last

# Their results lie in another order than their inputs, so only the reply's copy may reorder.
REORDERING = {"Transpose"}

# No input of theirs can be an image, or no output can have its rank.
NOT_FOR_IMAGES = {
    *("AffineGrid", "Constant", "ConstantOfShape", "EyeLike", "Flatten", "Gemm"),
    *("NonMaxSuppression", "NonZero", "OneHot", "Range", "Shape", "Size", "Squeeze", "Unsqueeze"),
    *("Col2Im", "Det", "GRU", "LSTM", "RNN"),
}


def recipes(x):
    """Each operator's inputs and attributes; None where it does not take the rank of `x`."""
    rank, spatial = x.ndim, x.ndim - 2
    channels, width = sample(x.shape[1]), sample(x.shape[-1])
    weights = sample(x.shape[1], x.shape[1], *[2] * spatial)
    indices = np.zeros(x.shape, np.int64)
    octets = sample(*x.shape, dtype=np.uint8)
    scales = np.float32([1, 1, *[2] * spatial])
    window = {"kernel_shape": [2] * spatial}
    planar = {
        "Attention": ([x, x, x], {}),
        "CropAndResize": ([x, np.float32([[0, 0, 1, 1]]), np.int32([1]), np.int32([2, 2])], {}),
        "DeformConv": ([x, sample(4, 8, 1, 1), x[:, :2]], {}),
        "DepthToSpace": ([x], {"blocksize": 2}),
        "MaxRoiPool": ([x, np.float32([[1, 0, 0, 3, 3]])], {"pooled_shape": [2, 2]}),
        "MeanVarianceNormalization": ([x], {}),
        "RotaryEmbedding": ([x, sample(2, 4, 3), sample(2, 4, 3)], {}),
        "RoiAlign": ([x, np.float32([[0, 0, 3, 3]]), ints(1)], {"output_width": 2}),
        "SpaceToDepth": ([x], {"blocksize": 2}),
        "GridSample": ([x, sample(2, 3, 3, 2)], {}),
    }
    return {
        **{op: recipe if rank == 4 else None for op, recipe in planar.items()},
        "AveragePool": ([x], window),
        "BatchNormalization": ([x, channels, channels, channels, abs(channels)], {}),
        "BitCast": ([x], {"to": 6}),
        "BitShift": ([indices, indices], {"direction": "LEFT"}),
        "Cast": ([x], {"to": 10}),
        "CenterCropPad": ([x, ints(3)], {"axes": [2]}),
        "Compress": ([x, np.bool_([1, 0, 1, 1])], {"axis": 2}),
        "Concat": ([x, x], {"axis": 1}),
        "Conv": ([x, weights], {}),
        "ConvTranspose": ([x, weights], {}),
        "CumProd": ([x, ints(2)], {}),
        "CumSum": ([x, ints(2)], {}),
        "DFT": ([x[..., :2]], {}),
        "DequantizeLinear": ([octets, channels], {}),
        "Einsum": ([x, channels], {"equation": "nc...,c->nc..."}),
        "Expand": ([x[:1], ints(*x.shape)], {}),
        "Gather": ([x, ints(2, 0)], {"axis": 1}),
        "GatherElements": ([x, indices], {"axis": 1}),
        "GatherND": ([x, ints(1, 0)[:, None]], {}),
        "GroupNormalization": ([x, channels, channels], {"num_groups": 2}),
        "InstanceNormalization": ([x, channels, channels], {}),
        "Inverse": ([x[..., :2, :2]], {}),
        "LRN": ([x], {"size": 3}),
        "LayerNormalization": ([x, width], {}),
        "Lookup": ([octets, sample(256, dtype=np.uint8)], {}),
        "LpPool": ([x], window),
        "MatMul": ([x, sample(x.shape[-1], 3)], {}),
        "MaxPool": ([x], window),
        "MaxUnpool": ([x, np.arange(x.size).reshape(x.shape)], window),
        "Pad": ([x, ints(0, 0, *[1] * spatial, 0, 0, *[2] * spatial)], {}),
        "QuantizeLinear": ([x, abs(channels)], {}),
        "RMSNormalization": ([x, width], {}),
        "RandomNormalLike": ([x], {"seed": 1.0}),
        "RandomUniformLike": ([x], {"seed": 1.0}),
        "Reshape": ([x, ints(0, 0, -1, *[1] * (spatial - 1))], {}),
        "Resize": ([x, None, scales], {}),
        "ReverseSequence": ([x, ints(3, 8)], {"batch_axis": 0, "time_axis": 1}),
        "Scatter": ([x, indices, x], {}),
        "ScatterElements": ([x, indices, x], {}),
        "ScatterND": ([x, ints(1, 0)[:, None], x], {}),
        "Slice": ([x, ints(1), ints(3), ints(1)], {}),
        "Split": ([x, ints(x.shape[1])], {"axis": 1}),
        "Tile": ([x, ints(*[2] * rank)], {}),
        "TopK": ([x, ints(2)], {}),
        "Transpose": ([x], {"perm": [1, 0, *range(2, rank)]}),
        "Unique": ([x], {"axis": 2}),
        "Upsample": ([x, scales], {}),
        "Where": ([x > 0, x, -x], {}),
    }


def default_recipe(operator, kernels, x):
    """As many images as it needs, in a dtype that it takes."""
    if operator["op"].startswith("Reduce"):
        return [x, ints(-1)], {}
    dtypes = {name for k in kernels if k["op"] == operator["op"] for name in k["dtypes"]}
    dtype = next((name for name in ["float32", "int32", "bool"] if name in dtypes), "float32")
    return [x.astype(dtype)] * operator["min_inputs"], {}


def fault(client, operator, inputs, attrs, rank, plugin):
    images = [None if array is None else to_channels_last(array) for array in inputs]
    options = {"attrs": attrs, "domain": operator["domain"], "opset": operator["last_opset"]}
    try:
        result = client.run_op(operator["op"], images, profile=True, plugin=plugin, **options)
    except OpdError as error:
        return f"needs a recipe ({error})"
    if result.output.ndim != rank:
        return "needs a recipe whose output has the input's rank"
    if result.format != CHANNELS_LAST[rank]:
        return f"answers in {result.format}"
    allowed = {"scatter"} if operator["op"] in REORDERING else set()
    copies = {step["kernel"] for step in result.info["steps"] if step["conversion"]}
    if copies - allowed or (result.info["conversions"] and not allowed):
        return f"converts: {copies}"
    plain = client.run_op(operator["op"], inputs, **options).output
    if not np.allclose(result.output, plain, 1e-4, 1e-4, equal_nan=True):
        return "answers differently"
    return None


def test_every_operator_keeps_channels_last(client):
    listing = client.call("list_ops")
    by_opset = sorted(listing["operators"], key=lambda operator: operator["first_opset"])
    newest = {(operator["domain"], operator["op"]): operator for operator in by_opset}
    faults = []
    for rank in CHANNELS_LAST:
        x = sample(2, 8, *[4, 6, 2][: rank - 2])
        known = recipes(x)
        assert {*known, *NOT_FOR_IMAGES} <= {op for _, op in newest}
        for (_, op), operator in newest.items():
            recipe = known.get(op, default_recipe(operator, listing["kernels"], x))
            if recipe and op not in NOT_FOR_IMAGES:
                for plugin in [operator["plugin"], None]:
                    if problem := fault(client, operator, *recipe, rank, plugin):
                        faults.append(f"{op} at rank {rank} on {plugin or 'any plugin'} {problem}")
    assert not faults, "\n".join(faults)


def axis_cases(x):
    """Operators that take axes, over each choice of them."""
    for axis in range(x.ndim):
        affine = sample(*x.shape[axis:])
        step = np.eye(x.ndim, dtype=np.int64)[axis]
        yield "Softmax", [x], {"axis": axis}
        yield "LogSoftmax", [x], {"axis": axis}
        yield "Pad", [x, np.tile(step, 2)], {"mode": "edge"}
        yield "Resize", [x, None, np.float32(1 + step)], {"mode": "linear"}
        yield "LayerNormalization", [x + 100, affine, affine], {"axis": axis}
        yield "RMSNormalization", [x, affine], {"axis": axis}
        for first in range(axis + 1):
            yield "ReduceMean", [x, ints(*{first, axis})], {}
    channels = sample(x.shape[1])
    yield "InstanceNormalization", [x, channels, channels], {}
    yield "GroupNormalization", [x, channels, channels], {"num_groups": 1}


@pytest.mark.parametrize("shape", [(2, 64, 32, 32), (1, 3, 64, 64), (2, 24, 50), (2, 5, 3, 8, 8)])
def test_no_axis_is_worth_a_conversion(client, shape):
    """At these sizes the planner would convert to reach a faster kernel, if there were one."""
    for op, inputs, attrs in axis_cases(sample(*shape)):
        images = [
            to_channels_last(array) if np.ndim(array) == len(shape) else array for array in inputs
        ]
        result = client.run_op(op, images, attrs=attrs, strict=True)
        plain = client.run_op(op, inputs, attrs=attrs, plugin="reference")
        np.testing.assert_allclose(result.output, plain.output, 1e-4, 1e-4, err_msg=f"{op} {attrs}")
