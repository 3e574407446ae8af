"""Operators that move or interpolate pixels, and those that work on boxes."""

import itertools

import numpy as np
import pytest
import torch.nn.functional as F
from torchvision import ops

from support.layers import Dice, agree, in_torch
from support.single import DTYPES, ints, sample

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def floats(*values):
    return np.float32(values)


def test_resize_against_the_evaluator(client):
    for seed in range(120):
        dice = Dice(seed)
        mode = dice.pick("nearest", "linear", "cubic")
        transform = dice.pick(*TRANSFORMS, "align_corners", "tf_crop_and_resize")
        attrs = {"mode": mode, "coordinate_transformation_mode": transform}
        if mode == "nearest":
            attrs["nearest_mode"] = dice.pick(*ROUNDINGS)
        else:
            attrs |= {"antialias": dice.between(0, 1), "exclude_outside": dice.between(0, 1)}
            attrs["cubic_coeff_a"] = dice.pick(-0.75, -0.5)
        # The evaluator breaks ties by its rounding errors, and has none with these sizes.
        x = dice.normal(2, 4, dice.pick(4, 8), dice.pick(4, 8))
        attrs["axes"] = dice.pick([2, 3], [3, 2], [-1], [1, 2, 3])
        count = len(attrs["axes"])
        roi = scales = sizes = None
        if transform == "tf_crop_and_resize":
            roi = floats(*[dice.pick(-0.25, 0, 0.25)] * count, *[dice.pick(0.5, 1, 1.25)] * count)
            attrs["extrapolation_value"] = 7.0
        if seed % 2:
            fractional = (
                0.75 if transform == "align_corners" else 0.375
            )  # as ONNX's evaluator needs
            scales = floats(
                *(dice.pick(0.25, fractional, 0.5, 1, 1.25, 2, 3) for _ in range(count))
            )
        else:
            sizes = ints(*dice.several(count, 1, 12))
            attrs["keep_aspect_ratio_policy"] = dice.pick("stretch", "not_larger", "not_smaller")
        agree(client, "Resize", [x, roi, scales, sizes], **attrs)


@pytest.mark.parametrize(
    ("options", "attrs"),
    [
        ({"mode": "nearest"}, ("nearest", "asymmetric")),
        ({"mode": "bilinear"}, ("linear", "half_pixel")),
        ({"mode": "bicubic"}, ("cubic", "half_pixel")),
        ({"mode": "bilinear", "align_corners": True}, ("linear", "align_corners")),
        ({"mode": "bicubic", "align_corners": True}, ("cubic", "align_corners")),
        ({"mode": "bilinear", "antialias": True}, ("linear", "half_pixel")),
        ({"mode": "bicubic", "antialias": True}, ("cubic", "half_pixel")),
    ],
)
def test_resize_against_torch(client, options, attrs):
    attrs = {"mode": attrs[0], "coordinate_transformation_mode": attrs[1], "nearest_mode": "floor"}
    if options.get("antialias"):
        attrs |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    x = sample(2, 3, 10, 7)
    for size in [(20, 14), (3, 4), (13, 5), (1, 2)]:
        want = in_torch(F.interpolate, x, size, **options)
        agree(client, "Resize", [x, None, None, ints(2, 3, *size)], want, **attrs)
    if options.get("align_corners"):
        x = sample(2, 3, 10, 20)  # it refuses scales that give a fractional length
    for scale in (0.6, 0.7, 1.5, 2.0):
        want = in_torch(F.interpolate, x, scale_factor=scale, **options)
        agree(client, "Resize", [x, floats(), floats(1, 1, scale, scale)], want, **attrs)


def test_resize_of_each_age(client):
    x, scales = sample(1, 2, 3, 4), floats(1, 1, 2, 3)
    want = x.repeat(2, 2).repeat(3, 3)
    agree(client, "Upsample", [x], want, opset=6, height_scale=2.0, width_scale=3.0)
    agree(client, "Upsample", [x], want, opset=7, scales=scales.tolist())
    agree(client, "Upsample", [x, scales], want, opset=9)
    agree(client, "Resize", [x, scales], want, opset=10)
    row = floats(1, 2, 3, 4)
    agree(client, "Resize", [row, floats(0.6)], floats(1, 3), opset=10)
    want = floats(1, 1.5, 2, 2.5, 3, 3.5, 4, 4)
    agree(client, "Resize", [row, floats(2)], want, opset=10, mode="linear")
    attrs = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    agree(client, "Resize", [row, floats(), floats(), ints(2)], floats(2, 4), opset=11, **attrs)


def test_resize_rounds_integers_and_survives_any_region(client):
    want = np.uint8([0, 64, 191, 255])
    agree(client, "Resize", [np.uint8([0, 255]), None, floats(2)], want, mode="linear")
    attrs = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 5.0}
    for roi in (floats(np.nan, 1), floats(1e30, np.inf)):
        agree(
            client, "Resize", [sample(4), roi, None, ints(2)], floats(5, 5), mode="cubic", **attrs
        )


def test_pad(client):
    for seed in range(60):
        dice = Dice(seed)
        rank, mode = dice.between(1, 5), dice.pick("constant", "reflect", "edge", "wrap")
        x = dice.normal(*dice.several(rank, 3, 4))
        axes = dice.generator.permutation(rank)[: dice.between(1, rank)]
        pads = np.zeros((rank, 2), np.int64)
        pads[axes] = dice.generator.choice([-1, 0, 1, 2, 7], (len(axes), 2))
        cropped = x[tuple(slice(max(-begin, 0), min(end, 0) or None) for begin, end in pads)]
        value = dice.normal() if mode == "constant" else None
        fill = {} if value is None else {"constant_values": value}
        want = np.pad(cropped, np.maximum(pads, 0), mode, **fill)
        agree(client, "Pad", [x, pads[axes].T.ravel(), value, axes - rank], want, mode=mode)
        attrs = {"pads": pads.T.ravel().tolist(), "value": 0.0 if value is None else float(value)}
        agree(client, "Pad", [x], want, opset=6, mode=mode, **attrs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_moving_keeps_every_bit(client, dtype):
    x = sample(1, 4, 2, 2, dtype=dtype)
    widths = [(0, 0), (1, 0), (0, 2), (1, 1)]
    agree(client, "Pad", [x, ints(0, 1, 0, 1, 0, 0, 2, 1)], np.pad(x, widths))
    agree(client, "Resize", [x, None, floats(1, 1, 1, 2)], x.repeat(2, 3))
    agree(client, "DepthToSpace", [x], blocksize=2)


def test_pad_of_nothing(client):
    agree(client, "Pad", [sample(0, 2), ints(1, 0, 1, 0)], np.zeros((2, 2), np.float32))
    agree(client, "Pad", [sample(3), ints(-5, 4)], floats(0, 0))


@pytest.mark.parametrize("block", [1, 2, 3])
def test_depth_and_space(client, block):
    deep = sample(2, 2 * block * block, 3, 4)
    wide = in_torch(F.pixel_shuffle, deep, block)
    agree(client, "DepthToSpace", [deep], wide, blocksize=block, mode="CRD")
    agree(client, "SpaceToDepth", [wide], deep, blocksize=block, mode="CRD")
    agree(client, "DepthToSpace", [deep], opset=11, blocksize=block)
    agree(client, "SpaceToDepth", [wide], opset=13, blocksize=block)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(client, mode):
    sizes = [(4, 5), (1, 2)] + ([] if mode == "bicubic" else [(3, 4, 2)])
    for size, border, corners in itertools.product(
        sizes, ["zeros", "border", "reflection"], [0, 1]
    ):
        x, grid = sample(2, 3, *size), 2 * sample(2, *[4] * len(size), len(size))
        want = in_torch(F.grid_sample, x, grid, mode, border, bool(corners))
        attrs = {"padding_mode": border, "align_corners": corners}
        agree(client, "GridSample", [x, grid], want, mode=mode.removeprefix("bi"), **attrs)
        if len(size) == 2:
            agree(client, "GridSample", [x, grid], want, opset=16, mode=mode, **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside(client, mode):
    x, grid = floats(1, 2, 3)[None, None], floats(np.nan, -np.inf, 1e30)[None, :, None]
    for border, want in [("zeros", floats(np.nan, 0, 0)), ("border", floats(np.nan, 1, 3))]:
        agree(client, "GridSample", [x, grid], want[None, None], mode=mode, padding_mode=border)
    want = floats(np.nan, np.nan)[None, None]
    agree(client, "GridSample", [x, grid[:, :2]], want, mode=mode, padding_mode="reflection")


@pytest.mark.parametrize("size", [(2, 3, 4, 5), (1, 1, 3, 2, 4)])
@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(client, size, corners):
    theta = sample(size[0], len(size) - 2, len(size) - 1)
    want = in_torch(F.affine_grid, theta, size, bool(corners))
    agree(client, "AffineGrid", [theta, ints(*size)], want, align_corners=corners)


def test_roi_align(client):
    for seed in range(20):
        dice = Dice(seed)
        x = dice.normal(2, dice.pick(3, 260), 6, 7)
        corners = 3 * dice.normal(4, 2) + 4
        boxes = np.hstack([corners, corners + dice.pick(1, 8) * abs(dice.normal(4, 2))])
        images, size = ints(*dice.several(4, 0, 1)), dice.several(2, 1, 3)
        scale, ratio, aligned = dice.pick(0.5, 1.0), dice.between(0, 2), dice.pick(False, True)
        rois = np.column_stack([images, boxes])
        want = in_torch(ops.roi_align, x, rois, size, scale, ratio, aligned)
        attrs = {"output_height": size[0], "output_width": size[1], "sampling_ratio": ratio}
        attrs["spatial_scale"] = scale
        agree(client, "RoiAlign", [x, boxes, images], want, opset=16 if aligned else 10, **attrs)
        attrs["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
        agree(client, "RoiAlign", [x[:, :2], boxes, images], mode="max", **attrs)


def test_roi_align_of_a_huge_box_costs_no_more_than_the_image(client):
    x = np.ones((1, 1, 4, 4), np.float32)
    for far in (500, 2**36):
        want = np.full((1, 1, 1, 1), (6 / (2 * far)) ** 2, np.float32)
        agree(client, "RoiAlign", [x, floats(-far, -far, far, far)[None], ints(0)], want)


def test_non_max_suppression(client):
    for seed in range(20):
        dice = Dice(seed)
        centres, sizes = dice.normal(2, 40, 2), abs(dice.normal(2, 40, 2)) + 1
        boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
        scores = dice.normal(2, 3, 40)
        most, overlap, least = dice.pick(3, 2**62), dice.pick(0, 0.25, 0.5), dice.pick(None, 0.5, 9)
        want = []
        for image, kind in np.ndindex(2, 3):
            kept = in_torch(ops.nms, boxes[image], scores[image, kind], overlap).astype(int)
            good = [box for box in kept if least is None or scores[image, kind, box] > least]
            want += [(image, kind, box) for box in good[:most]]
        want = np.array(want, np.int64).reshape(-1, 3)
        rest = [scores, ints(most), floats(overlap), None if least is None else floats(least)]
        agree(client, "NonMaxSuppression", [boxes, *rest], want)
        agree(client, "NonMaxSuppression", [boxes[..., [2, 1, 0, 3]], *rest], want)
        centred = np.concatenate([centres, sizes], -1)
        agree(client, "NonMaxSuppression", [centred, *rest], want, center_point_box=1)
    agree(client, "NonMaxSuppression", [boxes, scores], np.zeros((0, 3), np.int64))
