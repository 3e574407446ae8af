"""A small, valid use of each operator, from which fuzzing can reach the rest of its code."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import defs, helper

from support.client import Array
from support.graphs import random as f


@dataclass
class Use:
    op: str
    inputs: list[Array | None]
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    opset: int = 0


def i(*values: Any) -> Array:
    return np.array(values, np.int64)


def r(*values: float) -> Array:
    return np.array(values, np.float32)


def use(op: str, *inputs: Array | None, outputs: int = 1, opset: int = 0, **attrs: Any) -> Use:
    return Use(op, list(inputs), attrs, outputs, opset)


X = f(2, 4, 6, 6)
MASK = X > 0
WHOLE = (X * 9).astype(np.int32)
PLACES = np.zeros((2, 1, 6, 6), np.int64)
ONE = np.array(1, np.int64)
HALF = np.array(0.5, np.float32)
STEPS: dict[str, Any] = {"strides": [1, 1], "pads": [1, 1, 1, 1], "dilations": [1, 1]}
WINDOW: dict[str, Any] = {"kernel_shape": [3, 3], **STEPS}

PARTICULAR = [
    use("Conv", X, f(8, 4, 3, 3), f(8), **WINDOW),
    use("Conv", f(1, 16, 8, 8), f(16, 16, 3, 3), **WINDOW),
    use("Conv", X, f(8, 4, 1, 1), f(8)),
    use("Conv", X, f(4, 1, 3, 3), f(4), group=4, **STEPS),
    use("Conv", X, f(4, 2, 3, 3), group=2, auto_pad="SAME_UPPER", strides=[2, 2]),
    use("Conv", f(1, 3, 9, 9), f(8, 3, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]),
    use("Conv", f(1, 2, 9), f(3, 2, 3), strides=[1], pads=[0, 0], dilations=[2]),
    use("Conv", f(1, 2, 4, 4, 4), f(3, 2, 2, 2, 2), strides=[1, 1, 1]),
    use("ConvTranspose", X, f(4, 2, 3, 3), f(2), output_padding=[0, 0], **WINDOW),
    use("ConvTranspose", X, f(4, 2, 2, 2), strides=[2, 2], output_shape=[12, 12]),
    *(use(op, X, **WINDOW) for op in ("MaxPool", "AveragePool", "LpPool")),
    use("MaxPool", X, outputs=2, **WINDOW),
    use("DeformConv", X, f(3, 4, 3, 3), f(2, 18, 6, 6), f(3), f(2, 9, 6, 6), **WINDOW),
    use("Col2Im", f(2, 9, 36), i(6, 6), i(3, 3), **STEPS),
    use("MaxUnpool", f(2, 1, 6, 6), PLACES, i(2, 1, 7, 7), kernel_shape=[2, 2], strides=[1, 1]),
    use("MaxRoiPool", X, r(1, 0, 0, 4, 4)[None], pooled_shape=[2, 2]),
    use("RandomNormalLike", X, seed=1.0, dtype=1),
    use("RNN", f(3, 2, 4), f(1, 5, 4), f(1, 5, 5), activations=["Elu"], activation_alpha=[0.5]),
    use(
        "GRU",
        f(3, 2, 4),
        f(1, 6, 4),
        f(1, 2, 2),
        f(1, 12),
        np.array([3, 1], np.int32),
        outputs=2,
        clip=2.0,
    ),
    use("LSTM", f(3, 2, 4), f(1, 8, 4), f(1, 8, 2), None, None, *[f(1, 2, 2)] * 2, f(1, 6)),
    use("RotaryEmbedding", X, f(4, 3), f(4, 3), PLACES[:, 0, 0]),
    use("DFT", f(2, 5, 2), ONE * 6, ONE),
    use("CenterCropPad", X, i(3, 9), axes=[2, 3]),
    use("ReverseSequence", X, i(0, 1, 2, 2)),
    use("Unique", MASK, outputs=4, axis=1),
    use("Gemm", f(3, 5), f(5, 4), f(4)),
    use("MatMul", X, f(6, 5)),
    use("Einsum", X, f(6, 5), equation="...ij,jk->...ik"),
    use("Attention", X, X, X, f(6, 6), scale=0.5),
    use("Attention", *[f(2, 3, 8)] * 3, q_num_heads=2, kv_num_heads=2),
    use("Attention", X, X, X, None, X, X, outputs=4),
    use("BatchNormalization", X, *[abs(f(4))] * 4),
    use("InstanceNormalization", X, f(4), f(4)),
    use("GroupNormalization", X, f(4), f(4), num_groups=2),
    use("LayerNormalization", X, f(6), f(6), outputs=3),
    use("LayerNormalization", X, f(6), f(6)),
    use("RMSNormalization", X, f(6)),
    use("LRN", X, size=3),
    *(use("Resize", X, None, r(1, 1, 2, 1.5), mode=m) for m in ("nearest", "linear", "cubic")),
    use("Resize", X, r(0, 0, 1, 1), None, i(3, 9), axes=[2, 3], mode="linear"),
    use("Resize", X, None, r(1, 1, 2, 2), coordinate_transformation_mode="asymmetric"),
    use("Resize", X, r(1, 1, 2, 2), opset=10),
    use("Upsample", X, r(1, 1, 2, 2), opset=9),
    use("Pad", X, i(1, 2, 1, 0), HALF, i(2, 3)),
    use("Pad", X, pads=[0, 0, 1, 1, 0, 0, 1, 1], opset=10),
    use("GridSample", X, f(2, 3, 3, 2)),
    use("AffineGrid", f(2, 2, 3), i(2, 1, 4, 4)),
    use("RoiAlign", X, r(0, 0, 4, 4)[None], i(1)),
    use("DepthToSpace", X, blocksize=2),
    use("SpaceToDepth", X, blocksize=2),
    use("NonMaxSuppression", f(1, 5, 4), f(1, 2, 5), i(3), r(0.5), r(0)),
    use("Clip", X, -HALF, HALF),
    use("Add", X, f(4, 1, 1)),
    use("Add", X, f(4), broadcast=1, axis=1, opset=6),
    use("Mod", WHOLE, WHOLE),
    use("BitShift", *[WHOLE.astype(np.uint8)] * 2, direction="LEFT"),
    use("Where", MASK, X, X),
    use("Cast", X, to=10),
    use("BitCast", X, to=6),
    use("Dropout", X, HALF, outputs=2),
    *(use(op, X, i(1, 2)) for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp")),
    use("ReduceMean", X, axes=[2, 3], opset=13),
    use("TopK", X, i(2), outputs=2),
    *(use(op, X, ONE) for op in ("CumSum", "CumProd", "LogCumSumExp", "Trilu")),
    use("Reshape", X, i(0, -1, 6)),
    use("Squeeze", f(2, 1, 3), i(1)),
    use("Unsqueeze", X, i(0, -1)),
    use("Transpose", X, perm=[0, 2, 3, 1]),
    use("Slice", X, i(1, 5), i(4, 0), i(1, 2), i(2, -1)),
    use("Slice", X, starts=[1], ends=[3], axes=[1], opset=9),
    use("Split", X, i(1, 3), axis=1, outputs=2),
    use("Split", X, axis=2, num_outputs=2, outputs=2),
    use("Concat", X, X, axis=1),
    use("Expand", f(4, 1, 1), i(2, 4, 3, 3)),
    use("Tile", X, i(1, 2, 1, 2)),
    use("Gather", X, i(0, -1), axis=1),
    use("GatherElements", X, PLACES, axis=1),
    use("GatherND", X, i([0, 1], [1, 2])),
    use("ScatterElements", X, PLACES, f(2, 1, 6, 6), axis=1),
    use("Scatter", X, PLACES, f(2, 1, 6, 6), axis=1, opset=10),
    use("ScatterND", X, i([0, 1], [1, 2]), f(2, 6, 6)),
    use("OneHot", i(0, 2), i(3), r(0, 1)),
    use("Compress", X, MASK[0, :, 0, 0], axis=1),
    use("Constant", value=f(2, 3)),
    use("ConstantOfShape", i(2, 3), value=r(1)),
    use("Shape", X, start=1, end=3),
    use("Range", ONE, ONE * 9, ONE * 2),
    use("Range", HALF, HALF * 9, HALF),
    use("EyeLike", f(3, 4), dtype=1),
]


def with_defaults(given: Use) -> Use:
    """Spells out the attributes that have defaults, since a fuzzer cannot guess their names."""
    try:
        schema = defs.get_schema(given.op, given.opset or defs.onnx_opset_version())
    except defs.SchemaError:
        return given
    attrs = {
        name: helper.get_attribute_value(attribute.default_value)
        for name, attribute in sorted(schema.attributes.items())
        if attribute.default_value.type
    }
    attrs = {k: v.decode() if isinstance(v, bytes) else v for k, v in attrs.items()}
    return Use(given.op, given.inputs, attrs | given.attrs, given.outputs, given.opset)


def uses() -> Iterator[Use]:
    """Those above, and a plain guess for each other operator of ONNX. Some of those opd lacks."""
    yield from map(with_defaults, PARTICULAR)
    known = {particular.op for particular in PARTICULAR} - {"Add"}
    for schema in sorted(defs.get_all_schemas(), key=lambda schema: schema.name):
        if schema.domain or schema.name in known or not schema.inputs or schema.min_input > 2:
            continue
        types = schema.inputs[0].types
        x = X if "tensor(float)" in types else WHOLE if "tensor(int32)" in types else MASK
        yield with_defaults(use(schema.name, *[x] * schema.min_input))
