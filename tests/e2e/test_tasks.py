"""detect, segment, embed and render: values worked by hand, settings, and each client."""

import asyncio
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

import opd
from support import web
from support.daemon import Daemon
from support.graphs import make_model, node, random
from support.images import mirror, noise, save
from support.tasks import NAMES, boxes_of, described, exported, one_box_detector, replay

SQUARE = [1, 3, 32, 32]
CELLS = 16 + 4 + 1
ANY_SIZE = mirror(["N", 3, "H", "W"], np.float32)


def table(shape, rows, dtype=np.float32):
    """Zeros, but for the rows that are given by their index."""
    array = np.zeros(shape, dtype)
    for index, row in rows.items():
        array[index] = row
    return array


def floats(*values):
    return np.array(values, np.float32)


V5 = table(
    (1, 3 * CELLS, 7),
    {
        (0, 5): [16, 16, 8, 4, 0.8, 0.1, 0.5],
        (0, 6): [17, 16, 8, 4, 0.7, 0.1, 0.5],  # IoU 7/9 with the first
        (0, 9): [17, 16, 8, 4, 0.6, 0.5, 0.1],  # of another class
        (0, 10): [4, 4, 2, 2, 0.4, 0.5, 0.5],  # 0.2 in all
    },
)
V5_BOXES = [[12, 14, 20, 18, 0.4, 1], [13, 14, 21, 18, 0.3, 0]]
V8 = table((1, CELLS, 6), {(0, 3): [16, 16, 8, 4, 0.1, 0.5]}).transpose(0, 2, 1)
V8_BOXES = [[12, 14, 20, 18, 0.5, 1]]
GRIDS = {f"p{i}": np.zeros((1, 21, 4 >> i, 4 >> i), np.float32) for i in range(3)}
GRIDS["p0"][0, 7:14, 1, 2] = [0.5, 0.75, 0.25, 0.25, 0.9, 0.2, 0.5]
OLD = {"stride": 32, "names": ["a", "b"]}
TWO = [[1, 2, 3, 4, 0.75, 1], [5, 6, 7, 8, 0.5, 0]]

# Each has its outputs, its metadata, the decoder of its settings, and the boxes that it finds.
DETECTORS = {
    "v5": ({"y": V5}, OLD, None, V5_BOXES),
    "v5_half": ({"y": V5.astype(np.float16)}, OLD, None, V5_BOXES),
    "v7": ({"y": V5}, {}, "yolov7", V5_BOXES),
    "v7_rows": (
        {"y": floats([0, 5, 6, 7, 8, 0, 0.5], [0, 1, 2, 3, 4, 1, 0.75])},
        {},
        "yolov7",
        TWO,
    ),
    "v7_grids": (GRIDS, {}, "yolov7", [[17.625, 11.5, 22.375, 20.5, 0.45, 1]]),
    "v8_turned": ({"y": V8.transpose(0, 2, 1)}, {}, "yolov8", V8_BOXES),
    "v9": ({"y": V8}, OLD, None, V8_BOXES),
    "v9_dual": ({"aux": V8 * 0.9, "y": V8}, OLD, None, V8_BOXES),
    "v10_old": ({"y": floats(TWO)}, {**OLD, "task": "detect"}, None, TWO),
    "rtdetr_old": (
        {"y": floats([[0.5, 0.5, 0.25, 0.125, 0.1, 0.5]])},
        {**OLD, "task": "detect", "description": "Ultralytics rt-detr-l model"},
        None,
        V8_BOXES,
    ),
    "generic_v5": ({"y": V5}, {}, "yolo-generic", V5_BOXES),
    "generic_v8": ({"y": V8}, {}, "yolo", V8_BOXES),
    "generic_rows": ({"y": floats(TWO)}, {}, "yolo", TWO),
    "yolox": (
        {"y": table((1, CELLS, 7), {(0, 17): [0.25, 0.5, math.log(0.5), 0, 0.5, 0.9, 0]})},
        {},
        "YOLOX",
        [[16, 0, 24, 16, 0.45, 0]],
    ),
    "nas_flat": (
        {"y": floats([0, *TWO[0]], [0, *TWO[1]], [0, 1, 1, 2, 2, 0.9, -1], [1, *TWO[0]])},
        {},
        "yolo-nas",
        TWO,
    ),
    "nas_batch": (
        {
            "count": np.array([[2]]),
            "corners": floats([[1, 2, 3, 4], [5, 6, 7, 8], [1, 1, 9, 9]]),
            "scores": floats([0.75, 0.5, 0.9]),
            "classes": np.array([[1, 0, 0]]),
        },
        {},
        "yolonas",
        TWO,
    ),
    "nas_anchors": (
        {
            "corners": floats([[1, 2, 3, 4], [5, 6, 7, 8], [5, 6, 7, 8]]),
            "scores": floats([[0, 0.75], [0.5, 0], [0.4, 0]]),
        },
        {},
        "yolonas",
        TWO,
    ),
    "frigate": (
        {"dets": floats([[0.5, 0.5, 0.25, 0.125]]), "labels": np.log(floats([[3, 1, 4]]))},
        {},
        "frigate_rfdetr",
        V8_BOXES,
    ),
    "broken": (
        {
            "y": floats(
                [
                    [np.nan, 1, 2, 3, 0.9, 0],
                    [0, 1, 2, 3, np.nan, 0],
                    [0, 1, 2, 3, 0.9, 1e30],
                    TWO[0],
                ]
            )
        },
        {},
        "yolov10",
        TWO[:1],
    ),
}


def dfine():
    """Its one box is the middle half of whatever size it is told, and its score the mean pixel."""
    nodes = [
        node("Cast", "orig_target_sizes", "sizes", to=1),
        node("Concat", "sizes sizes", "twice", axis=1),
        node("Unsqueeze", "twice one", "scales"),
        node("Mul", "scales fractions", "boxes"),
        node("ReduceMean", "images", "mean", axes=[1, 2, 3], keepdims=0),
        node("Unsqueeze", "mean one", "scores"),
        node("Cast", "scores", "labels", to=7),
    ]
    inputs = {"images": ["N", 3, "H", "W"], "orig_target_sizes": (np.int64, ["N", 2])}
    constants = {"one": np.array([1]), "fractions": floats(0.25, 0.25, 0.75, 0.75)}
    return make_model(nodes, inputs, ["labels", "boxes", "scores"], constants)


def colors(batch):
    """A YOLOv8 with one box, whose score for each of three classes is that channel's mean."""
    nodes = [
        node("GlobalAveragePool", "images", "pooled"),
        node("Flatten", "pooled", "means"),
        node("Gemm", "means place box", "row"),
        node("Unsqueeze", "row two", "output0"),
    ]
    constants = {
        "place": np.eye(3, 7, 4, np.float32),
        "box": floats(16, 16, 16, 16, 0, 0, 0),
        "two": np.array([2]),
    }
    metadata = exported("detect", (32, 32), names=dict(enumerate(["red", "green", "blue"])))
    return described(make_model(nodes, {"images": [batch, 3, 32, 32]}, None, constants), metadata)


def bright_channels():
    """Like a detector with suppression inside, it gives a row for each channel that is bright."""
    nodes = [
        node("ReduceMean", "images", "means", axes=[0, 2, 3], keepdims=0),
        node("Greater", "means half", "bright"),
        node("NonZero", "bright", "found"),
        node("Gather", "rows found", "output0"),
    ]
    constants = {"half": floats(0.5), "rows": floats(*([8, 8, 24, 24, 0.9, i] for i in range(3)))}
    model = make_model(nodes, {"images": SQUARE}, {"output0": [1, "M", 6]}, constants)
    return described(model, exported("detect", (32, 32), args={"nms": True}))


MEAN = [node("ReduceMean", "x", "y", axes=[1])]
MODELS = {
    "one": one_box_detector(),
    "dfine": dfine(),
    "dfine_fitted": dfine(),
    "dfine_fitted.ini": b"[input]\nresize = 32\nfit = letterbox\n[task]\nmin_score = 0",
    "colors": colors("N"),
    "colors.ini": b"max_batch = 3\nmax_delay_us = 1",
    "patient": colors("N"),
    "patient.ini": b"max_batch = 3\nmax_delay_us = 60000000",
    "colors_1": colors(1),
    "colors_2": colors(2),
    "inside": bright_channels(),
    "bare": replay({"y": V8}, SQUARE),
    "labelled": replay({"y": V8}, SQUARE),
    "labelled.ini": b"[output]\nlabels = two.labels",
    "two.labels": b"cat\ndog\n",
    "tuned": replay({"y": V5}, SQUARE, OLD),
    "tuned.ini": b"[task]\niou = 0.8\nmin_score = 0.32\nlabels = two.labels",
    "sectioned": one_box_detector(),
    "sectioned.ini": b"[input]\npad = 7",
    "resized": replay({"y": floats(TWO)}, ["N", 3, "H", "W"], exported("detect", end2end=True)),
    "resized.ini": b"[input]\nresize = 48",
    "misdescribed": replay({"y": V5}, SQUARE, exported("pose", kpt_shape=[9, 3], imgsz="[")),
    "masked": replay(
        {"rows": floats([[4, 0, 20, 32, 0.9, 0, 1]]), "planes": floats([[[1] * 4, [-1] * 4]])},
        SQUARE,
        exported("segment", (32, 32), end2end=True),
    ),
    "crowded": replay(
        {"rows": floats([[0, 0, 32, 32, 0.9, 0, 1]] * 5000), "planes": floats([[[1]]])},
        SQUARE,
        exported("segment", (32, 32), end2end=True),
    ),
    "logits": replay({"y": floats([[[-0.2, 0.2, 3]]])}, SQUARE),
    "logits.ini": b"[task]\ntype = segment",
    "probabilities": replay({"y": floats([[[0.01, 0.4, 0.6]]])}, SQUARE),
    "probabilities.ini": b"[task]\ntype = segment",
    "same": ANY_SIZE,
    "same.ini": b"[input]",
    "normalized": mirror(["N", "H", "W", 3], np.float32),
    "normalized.ini": b"[input]\nmean = 0.5\nstd = 0.5\ncolor = bgr\nresize = 16\nfit = letterbox\n"
    b"size = 16\n[task]\ntype = render\nmean = 0.5\nstd = 0.5",
    "cropped": mirror(["N", 3, 8, 8], np.float32),
    "cropped.ini": b"[input]\nfit = crop",
    "double": make_model(
        [node("Resize", ["x", "", "scales"], "y", mode="nearest")],
        {"x": ["N", 3, "H", "W"]},
        constants={"scales": floats(1, 1, 2, 2)},
    ),
    "double.ini": b"[input]\nmultiple = 8",
    "matte": make_model(MEAN, {"x": ["N", 3, "H", "W"]}),
    "matte.ini": b"[task]\npicture = alpha",
    "many": replay({"y": np.array([[[300, 7]]])}, SQUARE),
    "many.ini": b"[task]\ntype = segment",
    "tokens": replay({"tokens": random(1, 5, 8), "pooled": floats([3, -4])}, ["N", 3, 8, 8]),
    "tokens.ini": b"[task]\ntype = embed",
    "classifier": replay({"y": floats([0.1, 0.6, 0.2, 0.1])}, SQUARE, exported("classify")),
}
for name, (outputs, metadata, decoder, _) in DETECTORS.items():
    MODELS[name] = replay(outputs, SQUARE, metadata)
    MODELS[f"{name}.ini"] = f"[task]\ndecoder = {decoder}".encode() if decoder else b""

FILE = save(noise(128, 128))


@pytest.fixture(scope="module")
def daemon():
    with Daemon(MODELS, [*web.FLAGS, "--threads", 1]) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with opd.Client(daemon.url) as client:
        yield client


def flat(color, width=32, height=32):
    return save(np.full((height, width, 3), color, np.uint8))


def opened(file):
    return np.array(Image.open(io.BytesIO(file)))


def assert_boxes(got, want):
    np.testing.assert_allclose(boxes_of(got), np.reshape(want, (-1, 6)), atol=1e-3)


@pytest.mark.parametrize("name", DETECTORS)
def test_decoders(client, name):
    want = np.array(DETECTORS[name][3])
    assert_boxes(client.detect(name, flat(9, 64, 64))[0], want * [2, 2, 2, 2, 1, 1])


def test_a_tensor_and_a_decoder_need_no_settings(client):
    (got,) = client.detect("bare", np.zeros(SQUARE, np.float32), decoder="yologeneric")
    assert_boxes(got, V8_BOXES)
    assert got[0].label is None
    (got,) = client.detect("dfine", np.full((1, 3, 20, 40), 0.5, np.float32), decoder="dfine")
    assert_boxes(got, [10, 5, 30, 15, 0.5, 0])
    assert_boxes(client.detect("v10_old", flat(0), decoder="yolo")[0], TWO)


def test_labels_give_the_class_count(client):
    assert client.detect("labelled", FILE)[0][0].label == "dog"


def test_settings_override_metadata_and_requests_override_settings(client):
    (got,) = client.detect("tuned", FILE)
    assert [(d.label, round(d.score, 2)) for d in got] == [("dog", 0.4), ("dog", 0.35)]
    assert [d.label for d in client.detect("tuned", FILE, iou=0.5, min_score=0.25)[0]] == [
        "dog",
        "cat",
    ]
    assert len(client.detect("tuned", FILE, iou=0.5, min_score=0.25, agnostic=True)[0]) == 1
    assert client.detect("tuned", FILE, classes=[]) == [[]]


def test_describe(client):
    description = client.describe("one", labels=True, metadata=True)
    task = description["task"]
    assert [task[key] for key in ("type", "decoder", "min_score", "iou")] == [
        "detect",
        "yolov10",
        0.25,
        1,
    ]
    assert task["preprocess"] == description["inputs"][0]["preprocess"]
    assert description["labels"] == {"output0": list(NAMES.values())}
    assert description["metadata"]["names"] == str(NAMES)
    assert client.describe("bare")["task"] is None


def test_infer_takes_an_input_section_as_it_stands(client):
    description = client.describe("sectioned")
    ours, theirs = description["task"]["preprocess"], description["inputs"][0]["preprocess"]
    assert (ours["fit"], ours["pad"], theirs["fit"]) == ("letterbox", [7] * 3, "stretch")


def test_an_input_section_may_leave_the_rest_to_the_metadata(client):
    (transform,) = client.detect("resized", flat(0, 96, 48)).info["transforms"]
    assert (transform["scale"], transform["offset"]) == ([2, 2], [-16, -8])


def test_metadata_that_does_not_fit_leaves_a_plain_model(client):
    assert client.describe("misdescribed")["task"] is None
    assert client.infer("misdescribed", {"images": random(*SQUARE)})["y"].shape == V5.shape


def test_a_classifier_describes_itself(client):
    result = client.infer("classifier", {"images": opd.Image(FILE)}, top_k=1)
    assert result.classes[0][0].label == NAMES[1]


def test_any_name_that_python_can_write_is_read(serve):
    generator = np.random.default_rng(0)
    alphabet = list("\\'\" \n\t,:{}u0é\x7f\x80\u2028\u4e2d\U0001f600\U000e0001")
    names = ["".join(generator.choice(alphabet, 6)) for _ in range(200)]
    forms = [dict(enumerate(names)), names, tuple(names), json.dumps(dict(enumerate(names)))]
    models = {
        f"m{i}": replay({"y": floats(TWO)}, SQUARE, exported("detect", names=form, end2end=True))
        for i, form in enumerate(forms)
    }
    with opd.Client(serve(models).url) as client:
        for name in models:
            assert client.describe(name, labels=True)["labels"] == {"y": names}


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_boxes_are_where_a_viewer_shows_them(client, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save(noise(256, 128), "JPEG", exif=exif)
    found = client.detect("one", file, draw=True)
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert found[0][0].box == ((0, 64, 128, 192) if orientation > 4 else (64, 0, 192, 128))
    untouched = np.s_[200:] if orientation > 4 else np.s_[:, 200:]
    assert np.array_equal(found.pictures[0][untouched], upright[untouched])


def test_a_regions_boxes_stay_inside_it(client):
    found = client.detect("one", opd.Image(FILE, [[10, 20, 64, 16], [64, 0, 32, 32]]))
    assert [sample[0].box for sample in found] == [(26, 20, 58, 36), (72, 8, 88, 24)]
    assert client.detect("one", opd.Image(FILE, [])) == client.detect("inside", []) == []


@pytest.mark.parametrize("name", ["colors", "colors_1", "colors_2", "inside"])
def test_each_picture_has_its_own_list(client, name):
    """The model batches, is fixed at one sample or at two, or has outputs of no fixed size."""
    channels = [0, 1, 2, 1, None, 0, 2]
    files = [
        flat([255 * (i == k) for i in range(3)], 32 + n, 32 + n) for n, k in enumerate(channels)
    ]
    found = client.detect(name, files, profile=True)
    assert [[d.index for d in sample] for sample in found] == [
        [k][: k is not None] for k in channels
    ]
    assert found[6][0].box == pytest.approx((9.5, 9.5, 28.5, 28.5))


def test_samples_may_differ_in_size(client):
    sizes = [(64, 32), (20, 80), (64, 32)]
    found = client.detect(
        "dfine_fitted", [flat(51 * (i + 1), *size) for i, size in enumerate(sizes)]
    )
    for i, (width, height) in enumerate(sizes):
        assert_boxes(
            found[i], [width / 4, height / 4, width * 0.75, height * 0.75, 0.2 * (i + 1), 0]
        )
    picture = noise(40, 30)
    parts = client.render("same", opd.Pixels(picture, "rgb", [[0, 0, 5, 9], [10, 3, 30, 20]]))
    assert np.array_equal(parts[0], picture[:9, :5]) and np.array_equal(
        parts[1], picture[3:23, 10:]
    )


def test_requests_with_their_own_thresholds_share_a_batch(client):
    def ask(min_score):
        if min_score is None:
            return client.infer("patient", {"images": opd.Image(flat([0, 0, 255]))})
        return client.detect("patient", flat([0, 128, 0]), min_score=min_score)

    with ThreadPoolExecutor(3) as pool:
        low, high, plain = pool.map(ask, [0.4, 0.6, None])
    assert [result.info["batch"] for result in (low, high, plain)] == [3, 3, 3]
    assert (low[0][0].label, high, plain["output0"][0, 6, 0]) == ("green", [[]], pytest.approx(1))


def test_masks_cover_the_whole_picture(client):
    (got,) = client.detect("masked", opd.Image(FILE, [[8, 0, 64, 64]]))[0]
    assert np.array_equal(got.mask.numpy(), np.pad(np.ones((32, 32)), [(0, 96), (16, 80)]))
    assert client.detect("masked", FILE, masks=False)[0][0].mask is None


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("one", {"min_score": 2}, "min_score: expected a number from 0 to 1"),
        ("one", {"iou": math.nan}, "iou: expected"),
        ("one", {"max_detections": 0}, "max_detections: expected"),
        ("one", {"classes": [-1]}, "classes: expected"),
        ("one", {"classes": ["yeti"]}, 'no label "yeti"'),
        ("one", {"decoder": "ssd"}, 'unknown decoder "ssd"; expected yolo, '),
        ("one", {"decoder": "detr"}, r'detr expects .* "output0" \[1,1,6\]'),
        ("one", {"top_k": 1}, "top_k"),
        ("same", {}, "name its decoder"),
        ("bare", {}, "no preprocessing"),
    ],
)
def test_refusals(client, model, options, words):
    with pytest.raises(opd.InvalidArgumentError, match=words):
        client.detect(model, FILE, **options)


def test_settings_that_do_not_fit(serve):
    cases = {
        "decoder = yolox": "yolox expects [N,A,5+C]",
        "decoder = yolov99": "unknown decoder",
        "min_score = 25": "from 0 to 1",
        "min_score = 0.5\nlabels = three.labels": "set decoder or type",
        "decoder = yolov8\nlabels = three.labels": "the labels give C = 3",
        "decoder = yolov8\nkeypoints = 17": "such as 17x3",
        "type = embed\noutput = z": 'unknown output "z"',
    }
    files = {"three.labels": b"a\nb\nc"}
    for i, text in enumerate(cases):
        files |= {f"m{i}": MODELS["bare"], f"m{i}.ini": f"[task]\n{text}".encode()}
    models = serve(files).client.call("list_models")["models"]
    for model, words in zip(models, cases.values(), strict=True):
        assert f"{model['name']}.ini:" in model["error"] and words in model["error"]


@pytest.mark.parametrize("method", ["segment", "embed", "render"])
def test_a_tensor_without_pixels_is_refused(client, method):
    with pytest.raises(opd.InvalidArgumentError, match=r"\[1,3,0,4\] has no pixels"):
        getattr(client, method)("same", {"x": np.zeros((1, 3, 0, 4), np.float32)})


def test_too_many_masks_are_refused(client):
    pixels = opd.Pixels(np.zeros((1000, 1000, 3), np.uint8), "rgb")
    with pytest.raises(opd.TooLargeError, match="5000 detections span 5000000000 pixels"):
        client.detect("crowded", pixels, max_detections=5000)
    assert len(client.detect("crowded", pixels, max_detections=5000, masks=False)[0]) == 5000


@pytest.mark.parametrize(("model", "want"), [("logits", [0, 1, 1]), ("probabilities", [0, 0, 1])])
def test_a_single_score_may_have_had_its_sigmoid(client, model, want):
    assert client.segment(model, opd.Pixels(noise(3, 1), "rgb"))[0].tolist() == [want]


def test_segment(client):
    picture = noise(16, 8)
    pixels = opd.Pixels(picture, "rgb")
    assert np.array_equal(client.segment("same", pixels)[0], picture.argmax(2))
    (got,) = client.segment("cropped", pixels)
    assert np.array_equal(got[:, 4:12], picture[:, 4:12].argmax(2)) and (got[:, :4] == 255).all()
    (got,) = client.segment("many", pixels)
    assert got.dtype == np.uint16 and got[0].tolist() == [300] * 8 + [7] * 8
    with pytest.raises(opd.InvalidArgumentError, match=r"\[N,C,H,W\]"):
        client.segment("classifier", pixels)


def test_embed(client):
    np.testing.assert_allclose(client.embed("tokens", [FILE, FILE]), [[0.6, -0.8]] * 2, rtol=1e-6)
    first = random(1, 5, 8)[0, 0]
    (got,) = client.embed("tokens", FILE, output="tokens")
    np.testing.assert_allclose(got, first / np.linalg.norm(first), rtol=1e-6)


def test_render(client):
    picture = noise(16, 9)
    assert np.array_equal(client.render("normalized", save(picture))[0], picture)
    assert np.array_equal(
        client.render("double", save(picture))[0], picture.repeat(2, 0).repeat(2, 1)
    )
    for source in (save(picture), opd.Pixels(picture[..., ::-1], "bgr")):
        (cutout,) = client.render("matte", source)
        assert np.array_equal(cutout, np.dstack([picture, np.rint(picture.mean(2))]))


def test_the_asyncio_client(daemon, client):
    async def ask(method, model):
        async with opd.AsyncClient(daemon.url) as other:
            return await getattr(other, method)(model, FILE)

    assert asyncio.run(ask("detect", "one")) == client.detect("one", FILE)
    for method, model in [("segment", "same"), ("embed", "tokens"), ("render", "same")]:
        assert np.array_equal(asyncio.run(ask(method, model)), getattr(client, method)(model, FILE))


def test_http(daemon, client):
    def post(route, body=FILE):
        return web.Web(daemon).post(f"/v2/models/{route}", body)

    box = {"index": 0, "label": "person", "score": pytest.approx(0.9), "box": [32, 32, 96, 96]}
    assert post("one/detect").json == {
        "model_name": "one",
        "model_version": "1",
        "detections": [box],
    }
    assert post("one/detect?classes=3,person&iou=0.5&agnostic=true").json["detections"] == [box]
    assert post("one/versions/1/detect?min_score=.95&timeout=9000000").json["detections"] == []
    large = save(noise(512, 512))
    assert post("masked/detect", large).json["detections"][0]["mask"]["size"] == [512, 512]
    assert post("tokens/embed").json["embedding"] == pytest.approx([0.6, -0.8])
    for route, want in {
        "one/detect?draw=true": client.detect("one", FILE, draw=True).pictures,
        "same/segment": client.segment("same", FILE),
        "many/segment": client.segment("many", FILE),
        "matte/render": client.render("matte", FILE),
    }.items():
        answer = post(route)
        assert answer.headers["Content-Type"] == "image/png"
        assert np.array_equal(opened(answer.body), want[0])
    assert post("one/detect?min_score=high").refused(400, "min_score")
    assert post("one/detect", b"").refused(400, "empty")
    assert post("one/detect", b"no picture").refused(400, "JPEG")
    assert post("absent/detect").refused(404, "absent")


def test_opctl_detect(daemon, tmp_path):
    for name in ("a.png", "inner/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(flat(0, 128, 128))
    assert "0.9000  person  [32,32,96,96]" in daemon.opctl("detect", "one", tmp_path).stdout
    assert "nothing found" in daemon.opctl("detect", "one", tmp_path, "--class", 1).stdout
    assert "decoder yolov10" in daemon.opctl("describe", "one").stdout
    assert "[task]" in daemon.opctl("detect", "bare", tmp_path, check=False).stderr
    assert daemon.opctl("detect", "one", tmp_path, "--iou", 2, check=False).returncode == 2

    files = daemon.opctl_json("detect", "one", tmp_path, "--draw", tmp_path)["files"]
    assert [file["saved"] for file in files] == [f"{tmp_path}/a-2.png", f"{tmp_path}/a-3.png"]
    assert files[0]["detections"][0]["box"] == [32, 32, 96, 96]
    assert not opened((tmp_path / "a.png").read_bytes()).any()
    drawn = opened((tmp_path / "a-2.png").read_bytes()).any(2)
    assert drawn[32:96, 96].all() and not drawn[34:94, 34:94].any()
    light = opened((tmp_path / "a-2.png").read_bytes()).max(2) > 128
    assert 0.5 < light[20:31, 32:80].mean() < 0.95, "a caption has black text on the box's colour"


def test_opctl_saves_the_other_results(daemon, client, tmp_path):
    (tmp_path / "cat.png").write_bytes(FILE)
    for command, model in [("segment", "same"), ("render", "double"), ("embed", "tokens")]:
        daemon.opctl(command, model, tmp_path / "cat.png", "--output-dir", tmp_path / command)
        (saved,) = (tmp_path / command).iterdir()
        got = np.load(saved) if saved.name == "cat.npy" else opened(saved.read_bytes())
        assert np.array_equal(got, getattr(client, command)(model, FILE)[0])
    assert "0.6 -0.8" in daemon.opctl("embed", "tokens", tmp_path / "cat.png").stdout
