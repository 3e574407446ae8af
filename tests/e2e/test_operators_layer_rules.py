"""Which layers are refused, and which keep the samples of a batch apart."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.client import OpdError
from support.graphs import assert_close, make_model, node
from support.single import ints, sample

MOST = np.iinfo(np.int64).max
X, W, V = sample(2, 4, 5, 6), sample(6, 4, 3, 3), sample(4)
BOX, TWICE = np.float32([[0, 0, 1, 1]]), np.float32([1, 1, 2, 2])

# The operator, its inputs, its attributes, and part of the message.
INVALID = [
    ("Conv", [X[0, 0], W[0, 0]], {}, "rank 2"),
    ("Conv", [X, W[:, :3]], {}, "4 channels, but the weights take 3"),
    ("Conv", [X, W], {"group": 0}, "group is 0"),
    ("Conv", [X, W[:, :1]], {"group": 4}, "6 output channels"),
    ("Conv", [X, W, V], {}, r"expected shape \[6\]"),
    ("Conv", [X, W], {"strides": [1, 0]}, "strides holds 0"),
    ("Conv", [X, W], {"pads": [0, 0, 0, MOST]}, "pads holds"),
    ("Conv", [X, W], {"pads": [1, 1]}, "pads has 2 values; expected 4"),
    ("Conv", [X, W], {"auto_pad": "SAME"}, "SAME_UPPER or SAME_LOWER"),
    ("Conv", [X, W], {"kernel_shape": [3, 2]}, "the weights have 3"),
    ("Conv", [X, W], {"dilations": [3, 1]}, "spans 7 positions"),
    ("Conv", [X, W.astype(np.float64)], {}, "input 1 is float64"),
    ("ConvTranspose", [X, W[:4]], {"output_padding": [1, 0]}, "less than the stride"),
    ("ConvTranspose", [X, W[:4]], {"pads": [4] * 4}, "would have size -1"),
    ("MaxPool", [X], {}, "kernel_shape"),
    ("MaxPool", [X], {"kernel_shape": [2**31 - 1] * 2, "dilations": [9, 9]}, "to span 1 to"),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "storage_order": 2}, "storage_order"),
    ("GlobalLpPool", [X], {"p": 0}, "p is 0"),
    ("MatMul", [X, W], {}, "cannot be multiplied"),
    ("MatMul", [X, sample(3, 6, 2)], {}, "do not broadcast"),
    ("Gemm", [sample(2, 3), sample(3, 5), V], {}, r"broadcasts to \[2,5\]"),
    ("Einsum", [X], {"equation": "abc"}, "term 0"),
    ("Einsum", [X], {"equation": "a...b..."}, "term 0"),
    ("Einsum", [X], {"equation": "abcdefghijk"}, "term 0"),
    ("Einsum", [X], {"equation": "aabc"}, "its label has size 2"),
    ("Einsum", [V, V], {"equation": "a"}, "has 1 terms"),
    ("Einsum", [V], {"equation": "a,b"}, "one term for each"),
    ("Einsum", [V], {"equation": "a->aa"}, "distinct labels"),
    ("Einsum", [V], {"equation": "a->b"}, "distinct labels"),
    ("Attention", [X[0]] * 3, {}, "q_num_heads"),
    ("Attention", [X, X[:, :3], X[:, :3]], {}, "a divisor of its heads"),
    ("Attention", [X, X, X, sample(5, 6)], {}, "broadcasts to"),
    ("Attention", [X, X, X, None, X], {}, "both past_key and past_value"),
    ("Attention", [X, X, X, None, None, None, ints(1, -MOST)], {}, "expected 0 to 5"),
    ("BatchNormalization", [X, V, V, V, V[:3]], {}, r"expected \[4\]"),
    ("GroupNormalization", [X, V, V], {"num_groups": 0}, "num_groups is 0"),
    ("LayerNormalization", [X, V], {}, "broadcasts to"),
    ("LpNormalization", [X], {"p": 3}, "expected 1 or 2"),
    ("LRN", [X], {"size": 0}, "size is 0"),
    ("Softmax", [X], {"axis": 4}, "out of range"),
    ("Resize", [X], {}, "neither"),
    ("Resize", [X, None, TWICE, ints(2, 4, 5, 6)], {}, "both"),
    ("Resize", [X, None, TWICE * np.nan], {}, "scales holds -?nan"),
    ("Resize", [X, None, TWICE * 1e30], {}, "scales holds 1e"),
    ("Resize", [X, None, TWICE[:2]], {}, "scales has 2 values"),
    ("Resize", [X[:0], None, None, ints(2, 4, 5, 6)], {}, "from 0 to 2"),
    ("Resize", [X, None, TWICE], {"mode": "area"}, "linear or cubic"),
    ("Resize", [X, None, TWICE], {"coordinate_transformation_mode": "tf_crop_and_resize"}, "roi"),
    ("Pad", [V, ints(1)], {}, "pads has 1 values"),
    ("Pad", [V, ints(MOST, MOST)], {}, "out of range"),
    ("Pad", [V, ints(-3, -2)], {}, "out of range"),
    ("Pad", [V[:0], ints(1, 1)], {"mode": "edge"}, "no element"),
    ("DepthToSpace", [X], {"blocksize": 3}, "multiple of 9"),
    ("SpaceToDepth", [X], {"blocksize": MOST}, "blocksize"),
    ("GridSample", [X, sample(2, 3, 3, 3)], {}, "2 on its last"),
    ("AffineGrid", [sample(2, 2, 3), ints(1, 1, 4, 4)], {}, r"expected \[1,2,3\]"),
    ("RoiAlign", [X, BOX, ints(2)], {}, "batch index 2"),
    ("RoiAlign", [X, BOX * np.nan, ints(0)], {}, "corner at -?nan"),
    ("RoiAlign", [X, BOX, ints(0)], {"sampling_ratio": MOST}, "sampling_ratio"),
    ("NonMaxSuppression", [BOX[None], sample(1, 1, 2)], {}, r"expected \[1,2,4\]"),
    ("NonMaxSuppression", [BOX[None], sample(1, 1, 1), ints(1), TWICE[3:]], {}, "iou_threshold"),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "message"), INVALID, ids=[i[0] for i in INVALID])
def test_invalid(client, op, inputs, attrs, message):
    with pytest.raises(OpdError, match=f"invalid_argument: .*{message}"):
        client.run_op(op, inputs, attrs=attrs)


def test_too_large(client):
    with pytest.raises(OpdError, match="too_large"):
        client.run_op("ConvTranspose", [X, W[:4]], attrs={"strides": [2**31 - 1] * 2})


CONSTANTS = {
    "row": sample(4),
    "matrix": sample(4, 4),
    "filters": sample(4, 4, 1, 1),
    "heads": ints(-1, 4, 4),
    "rows": ints(-1, 4),
    "whole": ints(-1, 4, 4, 4),
    "tokens": ints(4, -1, 4, 4),
    "scales": TWICE,
    "image": ints(4, 8, 8),
    "margin": ints(0, 0, 1, 1, 0, 0, 1, 1),
    "shift": ints(1, 0, 0, 0, -1, 0, 0, 0),
    "flat": ints(-1, 4, 8, 2),
}


def tokens_first(*nodes):
    """Around nodes from t to u, which see the batch on axis 1."""
    swap = {"perm": [1, 0, 2, 3]}
    return [node("Transpose", "x", "t", **swap), *nodes, node("Transpose", "u", "y", **swap)]


# Each graph takes x, of shape [N,4,4,4].
APART = {
    "conv": [node("Conv", "x filters", "c"), node("MaxPool", "c", "y", kernel_shape=[2, 2])],
    "heads": [
        node("Reshape", "x heads", "h"),
        node("MatMul", "h h", "m"),
        node("Softmax", "m", "s"),
        node("Reshape", "s whole", "y"),
    ],
    "rows": tokens_first(
        node("Reshape", "t rows", "r"),
        node("Gemm", "r matrix row", "g", transB=1),
        node("Reshape", "g tokens", "u"),
    ),
    "layer": tokens_first(node("LayerNormalization", "t row", "u")),
    "vector": [node("MatMul", "row x", "y")],
    "einsum": tokens_first(node("Einsum", "t t", "u", equation="abcd,ebcd->abce")),
    "attention": [node("Attention", "x x x matrix", "y")],
    "scales": [node("Resize", ["x", "", "scales"], "y")],
    "sizes": [
        node("Shape", "x", "n", end=1),
        node("Concat", "n image", "s", axis=0),
        node("Resize", ["x", "", "", "s"], "y"),
    ],
    "pad": [node("Pad", "x margin", "y")],
    "grid": [node("Reshape", "x flat", "g"), node("GridSample", "x g", "y")],
}
MIXED = {
    "softmax": [node("Softmax", "x", "y", axis=0)],
    "whole_layer": tokens_first(node("LayerNormalization", "t row", "u", axis=1)),
    "gram": [
        node("Reshape", "x rows", "r"),
        node("Gemm", "r r", "g", transA=1),
        node("MatMul", "x g", "y"),
    ],
    "summed": [node("Einsum", "x x", "y", equation="abcd,ebcd->abcd")],
    "across_heads": tokens_first(node("LRN", "t", "u", size=3, alpha=1.0)),
    "moments": [node("MeanVarianceNormalization", "x", "y")],
    "wrapped": [node("Pad", "x shift", "y", mode="edge")],
    "places": [
        node("MaxPool", "x", "m i", kernel_shape=[2, 2]),
        node("Cast", "i", "y", to=1),
    ],
}


def test_batch_rules(serve):
    models = {
        name: make_model(nodes, {"x": ["N", 4, 4, 4]}, {"y": None}, CONSTANTS, opset=23)
        for name, nodes in (APART | MIXED).items()
    }
    client = serve(models).client
    verdicts = {name: client.call("describe", model=name)["batchable"] for name in models}
    assert verdicts == {name: name in APART for name in models}
    x = sample(3, 4, 4, 4)
    for name in APART:
        alone = [ReferenceEvaluator(models[name]).run(None, {"x": one[None]})[0] for one in x]
        assert_close(client.infer(name, {"x": x}).output, np.concatenate(alone))
