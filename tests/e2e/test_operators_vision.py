"""The rarer operators of vision models, against ONNX Runtime and numpy."""

import itertools

import numpy as np
import pytest

from support.client import OpdError
from support.graphs import make_model, node, run_onnxruntime
from support.single import check, ints, sample

ULPS = 64


def agree(client, op, inputs, count=1, opset=23, **attrs):
    """Checks the reference plugin against ONNX Runtime, and returns that one's outputs."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    outputs = [f"y{i}" for i in range(count)]
    model = make_model([node(op, names, outputs, **attrs)], feed, outputs, opset=opset)
    wanted = list(run_onnxruntime(model, feed).values())
    check(client, op, inputs, wanted, opset=opset, ulps=ULPS, **attrs)
    return wanted


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (3, 2)])
def test_deformable_convolution(client, groups, offset_groups):
    attrs = {"group": groups, "offset_group": offset_groups, "pads": [1, 0, 2, 1]}
    attrs |= {"strides": [2, 1], "dilations": [1, 2]}
    taps = 6 * offset_groups
    inputs = [sample(2, 6, 7, 5), sample(6, 6 // groups, 3, 2), 2 * sample(2, 2 * taps, 4, 4)]
    for rest in ([], [sample(6)], [None, sample(2, taps, 4, 4)]):
        (want,) = agree(client, "DeformConv", inputs + rest, **attrs)
        got = client.run_op("DeformConv", inputs + rest, attrs=attrs, plugin="simd").output
        np.testing.assert_allclose(got, want, 1e-5, 1e-5)


def test_deformable_convolution_without_offsets_is_a_convolution(client):
    x, w = sample(1, 2, 3, 4, 5), sample(3, 2, 2, 2, 3)
    want = client.run_op("Conv", [x, w], plugin="reference").output
    check(client, "DeformConv", [x, w, np.zeros((1, 36, 2, 3, 3), np.float32)], want, ulps=1)


def test_col2im(client):
    attrs = {"pads": [1, 0, 1, 2], "strides": [2, 1], "dilations": [1, 2]}
    agree(client, "Col2Im", [sample(2, 18, 3 * 7), ints(6, 7), ints(3, 2)], **attrs)
    agree(client, "Col2Im", [sample(1, 300 * 2, 8), ints(2, 3, 2), ints(1, 2, 1)])


@pytest.mark.parametrize("size", [(6, 8), (7, 9)])
def test_max_unpool(client, size):
    x, window = sample(2, 3, *size), {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = agree(client, "MaxPool", [x], 2, **window)
    agree(client, "MaxUnpool", [*pooled, ints(*x.shape)], **window)
    pooled = agree(client, "MaxPool", [x[..., :6, :8]], 2, **window)
    (smallest,) = agree(client, "MaxUnpool", pooled, **window)
    padded = np.pad(smallest, [(0, 0), (0, 0), (0, size[0] - 6), (0, size[1] - 8)])
    check(client, "MaxUnpool", [*pooled, ints(*x.shape)], padded, **window)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
def test_unique(client, ordered, axis):
    bits = sample(9, 1, 2, dtype=bool) ^ sample(2, 9, dtype=bool).T.reshape(9, 1, 2)
    for x in (bits.astype(np.int64), -bits.T.astype(np.float32), np.round(sample(40, 3))):
        agree(client, "Unique", [x + 0], 4, sorted=ordered, **axis)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 12])
def test_fourier_transform(client, length):
    parts = sample(2, 8, 3, 2, dtype=np.float64)
    x = parts[..., 0] + 1j * parts[..., 1]
    for data, attrs, want in [
        (parts, {}, np.fft.fft(x, length, 1)),
        (parts, {"inverse": 1}, np.fft.ifft(x, length, 1)),
        (parts[..., :1], {}, np.fft.fft(x.real, length, 1)),
        (parts[..., :1], {"onesided": 1}, np.fft.rfft(x.real, length, 1)),
        (parts, {"onesided": 1, "inverse": 1}, np.fft.irfft(x, length, 1)),
    ]:
        pairs = np.stack([want.real, want.imag][: 1 + np.iscomplexobj(want)], -1)
        check(client, "DFT", [data, np.int64(length)], pairs, opset=17, ulps=ULPS, **attrs)
        check(client, "DFT", [data, np.int64(length), np.int64(-3)], pairs, ulps=ULPS, **attrs)


def test_determinant(client):
    for x in (sample(3, 2, 5, 5), sample(1, 1), np.float32([[0, 1], [1, 0]]), np.ones((3, 3), "f")):
        check(client, "Det", [x], np.linalg.det(x.astype(float)).astype(np.float32), ulps=2)


def test_rotary_embedding(client):
    positions = ints(3, 0, 5, 1, 1, 2).reshape(2, 3)
    for interleaved, pairs, flat in itertools.product([0, 1], [2, 4], [False, True]):
        x = sample(2, 3, 16) if flat else sample(2, 2, 3, 8)
        attrs = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs, "num_heads": 2}
        tables = [sample(6, pairs, seed=seed) for seed in (1, 2)]
        agree(client, "RotaryEmbedding", [x, *tables, positions], **attrs)
        agree(client, "RotaryEmbedding", [x, *(table[positions] for table in tables)], **attrs)


def test_rearrangements(client):
    agree(client, "CenterCropPad", [sample(5, 4, 3), ints(2, 7, 3)])
    agree(client, "CenterCropPad", [sample(5, 4, 3), ints(6, 1)], axes=[-1, 0])
    agree(client, "ReverseSequence", [sample(4, 3, 2), ints(4, 1, 2)])
    agree(client, "ReverseSequence", [sample(2, 5), ints(3, 0)], batch_axis=0, time_axis=1)


def test_max_roi_pool(client):
    boxes = np.float32([[0, 1, 2, 12, 9], [1, -6, -3, 5, 30], [1, 4, 4, 3, 3], [0, 40, 0, 50, 5]])
    agree(
        client,
        "MaxRoiPool",
        [sample(2, 3, 8, 9), boxes],
        opset=17,
        pooled_shape=[3, 2],
        spatial_scale=0.5,
    )


def test_batch_normalization_in_training_mode(client):
    inputs = [sample(2, 3, 4), *(abs(sample(3, seed=seed)) for seed in range(4))]
    wanted = agree(client, "BatchNormalization", inputs, 3, training_mode=1, momentum=0.8)
    for options in ({"attrs": {"training_mode": 1}}, {"opset": 13, "num_outputs": 5}):
        got = client.run_op("BatchNormalization", inputs, **options).output
        np.testing.assert_allclose(got, wanted[0], 1e-5, 1e-5)


def test_forms_that_old_converters_write(client):
    x = sample(1, 2, 7, 9)
    for mode in ("SAME_UPPER", "VALID"):
        agree(client, "MaxPool", [x], auto_pad=mode, pads=[1, 1, 0, 0], kernel_shape=[2, 2])
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    agree(client, "Resize", [x, None, np.float32([1, 1, 0.6, 1.5])], **corners)


X, TABLE = sample(1, 2, 4, 4), sample(3, 2)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("DeformConv", [X, sample(3, 2, 2, 2), X], {}, r"expected \[1,8,3,3\]"),
        ("DeformConv", [X, sample(3, 2, 2, 2), X], {"offset_group": 3}, "offset_group is 3"),
        ("Col2Im", [X[0], ints(5, 5), ints(2, 2)], {}, "16 blocks"),
        ("Col2Im", [X[0], ints(2**40, 2**40), ints(2, 2)], {}, "too large"),
        ("MaxUnpool", [X, np.full(X.shape, 50)], {"kernel_shape": [2, 2]}, "index 50 is out of"),
        ("DFT", [X], {}, "a last size of 1 or 2"),
        ("DFT", [TABLE, np.int64(0)], {}, "0 points"),
        ("Det", [TABLE], {}, "square"),
        ("RotaryEmbedding", [X, TABLE, TABLE, ints(0, 1, 2, 3)[None]], {}, "position_ids holds 3"),
        ("CenterCropPad", [X, ints(2, 2)], {}, "each of 4 axes"),
        ("ReverseSequence", [TABLE, ints(1, 4)], {}, "sequence_lens holds 4"),
        ("MaxRoiPool", [X, np.ones((1, 5), "f")], {"pooled_shape": [2, 2]}, "in image 1"),
    ],
)
def test_refusals(client, op, inputs, attrs, message):
    with pytest.raises(OpdError, match=message):
        client.run_op(op, [np.asarray(array) for array in inputs], attrs=attrs)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(4, 3), (1, 5)])
def test_crop_and_resize(client, mode, size):
    """Some boxes are flipped or leave the image, and one is all of it."""
    boxes = np.vstack([sample(9, 4) * 0.4 + 0.5, np.float32([0, 0, 1, 1])])
    inputs = [sample(2, 3, 6, 8), boxes, np.arange(10, dtype=np.int32) % 2, np.int32(size)]
    attrs = {"mode": mode, "extrapolation_value": 7.0}
    feed = dict(zip("abcd", inputs, strict=True))
    crop = node("CropAndResize", list(feed), "y", domain="com.microsoft", **attrs)
    want = run_onnxruntime(make_model([crop], feed, {"y": None}), feed)["y"]
    check(client, "CropAndResize", inputs, want, ulps=ULPS, domain=crop.domain, **attrs)
    inputs[2][3] = 2
    with pytest.raises(OpdError, match="box 3 is in image 2; expected 0 to 1"):
        client.run_op("CropAndResize", inputs, domain=crop.domain)
