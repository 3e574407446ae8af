"""The Open Inference Protocol, as the stock Triton client and curl use it."""

import asyncio
import base64
import gzip
import io
import json
import math
import random as seeded
import shutil
import subprocess
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.client import OpdError
from support.daemon import Daemon
from support.faults import echo_model, image
from support.graphs import assert_close, make_model, node, random, run_onnxruntime
from support.images import noise, save
from support.web import FLAGS, JSON_SIZE, Web, head, read_answer

DTYPES = ["float32", "float64", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"]
DTYPES += ["uint16", "uint32", "uint64"]
ODD_NAME = 'a "b" \\ é+%'
INFER = "/v2/models/echo/infer"

CONV = make_model(
    [node("Conv", "x w", "y"), node("GlobalAveragePool", "y", "p"), node("Flatten", "p", "scores")],
    {"x": ["N", 3, 6, 5]},
    {"y": ["N", 4, 4, 3], "scores": ["N", 4]},
    constants={"w": random(4, 3, 3, 3)},
)


def identity(**ports):
    nodes = [node("Identity", name, f"{name}_out") for name in ports]
    return make_model(nodes, ports, {f"{name}_out": port for name, port in ports.items()})


def photograph(color, kind):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), color).save(file, kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def web():
    mean = [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "y")]
    models = {
        "echo": echo_model(),
        "conv/1/model.onnx": CONV,
        "conv/3/model.onnx": CONV,
        "types": identity(**{name: (name, ["N", 4]) for name in DTYPES}),
        "volume": identity(x=["N", 2, "D", "H", "W"]),
        "whole": make_model([node("Softmax", "x", "y", axis=0)], {"x": [4]}, {"y": [4]}),
        "colors": make_model(mean, {"x": ["N", 3, 8, 8]}, {"y": ["N", 3]}),
        "colors.ini": b"[input]\nfit = stretch\n[output]\nlabels = colors.labels\n",
        "colors.labels": 'red\ngreen "é"\nblue\n'.encode(),
        "planes": identity(x=["N", 3, 4, 6]),
        "planes.ini": b"[input]\nscale = 1",
        "rows": identity(x=["N", 4, 6, 3]),
        "rows.ini": b"[input]\nscale = 1",
        "bare_rows": identity(x=["N", 4, 6, 3]),
        "features": identity(x=["N", 6, 6, 8]),
        "one": identity(x=[3, 4, 6]),
        "spare": echo_model(),
        ODD_NAME: echo_model(),
    }
    with Daemon(models, [*FLAGS, "--threads", 1]) as daemon:
        yield Web(daemon)


@pytest.fixture
def stock(web):
    with triton.InferenceServerClient(web.address) as client:
        yield client


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for name, a in arrays.items()
    ]


def wanted(name, binary=True, classes=0):
    return triton.InferRequestedOutput(name, binary, classes)


def document(x=None, **changes):
    x = image() if x is None else x
    item = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.ravel().tolist()}
    return {"inputs": [{**item, **changes}]}


def test_health_and_metadata(stock):
    assert stock.is_server_live() and stock.is_server_ready()
    assert stock.is_model_ready("conv", "3") and stock.is_model_ready(ODD_NAME)
    assert not stock.is_model_ready("conv", "2") and not stock.is_model_ready("absent")
    assert {"binary_tensor_data", "statistics"} < set(stock.get_server_metadata()["extensions"])
    assert stock.get_model_metadata("conv") == {
        "name": "conv",
        "versions": ["3", "1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3, 6, 5]}],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [-1, 4, 4, 3]},
            {"name": "scores", "datatype": "FP32", "shape": [-1, 4]},
        ],
    }
    assert stock.get_model_metadata("conv", "1")["versions"] == ["1"]
    config = stock.get_model_config("conv")
    assert config["max_batch_size"] > 1
    assert [config["input"][0][key] for key in ("name", "data_type", "format", "dims")] == [
        *("x", "TYPE_FP32", "FORMAT_NCHW", [3, 6, 5])
    ]
    config = stock.get_model_config("whole")
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (0, [4])
    with pytest.raises(InferenceServerException, match=r'404.*no model "absent"'):
        stock.get_model_metadata("absent")


def test_the_asyncio_client_reads_what_the_blocking_one_does(web, stock):
    """It asks for compression on every route, but expands only inferences."""
    x = np.ones((1, 3, 40, 40), np.float32)
    calls = [
        ("get_server_metadata", ()),
        ("get_model_metadata", ("types",)),
        ("get_model_config", ("types",)),
        ("get_model_repository_index", ()),
        ("get_inference_statistics", ("types",)),
        ("is_model_ready", ("types",)),
    ]

    async def ask():
        async with triton_aio.InferenceServerClient(web.address) as client:
            assert np.array_equal((await client.infer("spare", tensors(x=x))).as_numpy("y"), x)
            return [await getattr(client, name)(*words) for name, words in calls]

    assert asyncio.run(ask()) == [getattr(stock, name)(*words) for name, words in calls]


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("side", [2, 150])
def test_infer(stock, side, binary, coding):
    x = image(samples=2, side=side)
    result = stock.infer(
        ODD_NAME,
        tensors(binary, x=x),
        outputs=[wanted("y", binary)],
        request_id='é"\n',
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert np.array_equal(result.as_numpy("y"), x)
    reply = result.get_response()
    assert [reply[key] for key in ("id", "model_name", "model_version")] == ['é"\n', ODD_NAME, "1"]
    assert ("data" in reply["outputs"][0]) != binary


def test_defaults_versions_and_async(stock):
    x = random(2, 3, 6, 5)
    expected = run_onnxruntime(CONV, {"x": x})
    for result, version in [
        (stock.infer("conv", tensors(x=x)), "3"),
        (stock.async_infer("conv", tensors(x=x), model_version="1").get_result(), "1"),
    ]:
        assert result.get_response()["model_version"] == version
        for name in ("y", "scores"):
            assert_close(result.as_numpy(name), expected[name])


def extremes(name):
    if name == "bool":
        return np.array([[True, False, False, True]] * 2)
    if name.startswith("float"):
        limits = np.finfo(name)
        special = [math.nan, math.inf, -math.inf, -0.0]
        return np.array([[limits.min, -limits.smallest_subnormal, limits.eps, 0.1], special], name)
    return np.array([[np.iinfo(name).min, np.iinfo(name).max, 0, 1]] * 2, name)


@pytest.mark.parametrize("seed", range(6))
def test_every_datatype_in_any_mix_of_json_and_binary(stock, seed):
    chance = seeded.Random(seed)

    def is_binary(name):
        return name == "float16" or seed == 0 or (seed > 1 and chance.random() < 0.5)

    names = chance.sample(DTYPES, len(DTYPES))
    inputs = [tensors(is_binary(name), **{name: extremes(name)})[0] for name in names]
    outputs = [wanted(f"{name}_out", is_binary(name)) for name in reversed(names)]
    result = stock.infer("types", inputs, outputs=outputs)
    assert [o["name"] for o in result.get_response()["outputs"]] == [o.name() for o in outputs]
    for name in names:
        assert result.as_numpy(f"{name}_out").tobytes() == extremes(name).tobytes(), name


def test_random_float_bits_survive_json(web):
    x = np.random.default_rng(0).integers(0, 1 << 32, (1, 3, 40, 40), np.uint32).view(np.float32)
    x[np.isnan(x)] = 0
    body = {"inputs": [{**document(x)["inputs"][0], "data": x.tolist()}]}
    data = web.post(INFER, json.dumps(body, indent=1).encode()).json["outputs"][0]["data"]
    assert np.array(data, np.float32).tobytes() == x.tobytes()


@pytest.mark.parametrize("binary", [True, False])
def test_layout(stock, binary):
    x = random(2, 3, 6, 5)
    expected = run_onnxruntime(CONV, {"x": x})
    pixels = tensors(binary, x=x.transpose(0, 2, 3, 1))
    outputs = [wanted("y", binary), wanted("scores", binary)]
    for how in ({"parameters": {"layout": "NHWC"}}, {"query_params": {"layout": "NHWC"}}):
        result = stock.infer("conv", pixels, outputs=outputs, **how)
        assert result.get_response()["parameters"]["layout"] == "NHWC"
        assert_close(result.as_numpy("y"), expected["y"].transpose(0, 2, 3, 1))
        assert_close(result.as_numpy("scores"), expected["scores"])
    with pytest.raises(InferenceServerException, match='set the parameter "layout" to NHWC'):
        stock.infer("conv", pixels)

    volume = random(1, 3, 4, 5, 2)
    result = stock.infer("volume", tensors(binary, x=volume), parameters={"layout": "NDHWC"})
    assert np.array_equal(result.as_numpy("x_out"), volume)
    with pytest.raises(InferenceServerException, match="NHWC has 4 axes, but the shape has 5"):
        stock.infer("volume", tensors(binary, x=volume), parameters={"layout": "NHWC"})


def test_an_input_may_have_its_own_layout(web):
    x = image()
    body = document(x.transpose(0, 2, 3, 1), parameters={"layout": "NHWC"})
    (output,) = web.post(INFER, body).json["outputs"]
    assert np.array_equal(np.array(output["data"], np.float32).reshape(output["shape"]), x)


def strings(array):
    return [s.decode() if isinstance(s, bytes) else s for s in array.ravel().tolist()]


@pytest.mark.parametrize("binary", [True, False])
def test_classification(stock, binary):
    x = np.ones((2, 3, 8, 8), np.float32) * np.float32([[1, 3, 2], [0.5, -1, 0]])[..., None, None]
    classes = stock.infer("colors", tensors(x=x), outputs=[wanted("y", binary, 2)]).as_numpy("y")
    assert classes.shape == (2, 2)
    assert strings(classes) == [
        *('3.000000:1:green "é"', "2.000000:2:blue", "0.500000:0:red", "0.000000:2:blue")
    ]

    x = np.float32([0, 2, 1, -1])
    classes = stock.infer("whole", tensors(x=x), outputs=[wanted("y", binary, 9)]).as_numpy("y")
    assert classes.shape == (4,)
    assert [text.split(":")[1:] for text in strings(classes)] == [["1"], ["2"], ["0"], ["3"]]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_classification_of_any_output_beside_others(stock, layout):
    x = random(2, 3, 6, 5)
    expected = run_onnxruntime(CONV, {"x": x})
    sent = tensors(x=x.transpose(0, 2, 3, 1) if layout == "NHWC" else x)
    outputs = [wanted("scores"), wanted("y", classes=3)]
    result = stock.infer("conv", sent, outputs=outputs, parameters={"layout": layout})
    assert_close(result.as_numpy("scores"), expected["scores"])
    best = np.argsort(-expected["y"].reshape(2, -1))[:, :3]
    assert [int(text.split(":")[1]) for text in strings(result.as_numpy("y"))] == [*best.ravel()]


def test_the_native_top_k_that_classification_uses(web):
    inputs = {"x": random(2, 3, 6, 5)}
    call = web.daemon.client.call
    classes = call("infer", model="conv", inputs=inputs, top_k={"y": 2, "scores": 9})["classes"]
    assert {name: [*map(len, rows)] for name, rows in classes.items()} == {
        "y": [2, 2],
        "scores": [4, 4],
    }
    for top_k, text in [({"y": 1}, "no selected output"), ({"scores": 0}, "a positive integer")]:
        with pytest.raises(OpdError, match=text):
            call("infer", model="conv", inputs=inputs, outputs=["scores"], top_k=top_k)


def test_photographs(web, stock):
    route = "/v2/models/colors/classify"
    answer = web.post(route, photograph((10, 20, 250), "JPEG")).json
    assert (answer["model_name"], answer["model_version"]) == ("colors", "1")
    assert [each["label"] for each in answer["classes"]] == ["blue", 'green "é"', "red"]
    (best,) = web.post(route + "?top_k=1&output=y", photograph((255, 0, 0), "PNG")).json["classes"]
    assert best == {"index": 0, "label": "red", "score": pytest.approx(1)}

    file = photograph((0, 200, 0), "JPEG")
    assert web.post(route, file[:-100]).refused(400, "JPEG")
    assert web.post(route).refused(400, "JPEG")
    assert web.post(route + "?top_k=x", file).refused(400, "top_k: expected a whole number")
    assert web.post("/v2/models/echo/classify", file).refused(400, "preprocessing")
    assert web.post("/v2/models/colors/infer", file).refused(400, "/classify")

    result = stock.infer("colors", tensors(x=np.array([file], object)))
    assert result.as_numpy("y").argmax() == 1
    assert json.loads(result.get_response()["parameters"]["transforms"])[0]["scale"] == [5, 3.75]
    frame = np.full((1, 9, 7, 3), [255, 0, 0], np.uint8)
    result = stock.infer("colors", tensors(x=frame), parameters={"layout": "NHWC", "color": "bgr"})
    assert_close(result.as_numpy("y"), np.float32([[0, 0, 1]]))


def test_raw_request(web):
    raw = {JSON_SIZE: 0}
    for samples in (1, 2):
        x = random(samples, 3, 6, 5)
        expected = run_onnxruntime(CONV, {"x": x})["scores"]
        for query, sent in (("", x), ("?layout=NHWC", x.transpose(0, 2, 3, 1))):
            answer = web.post("/v2/models/conv/infer" + query, sent.tobytes(), raw)
            scores = np.frombuffer(answer.binary[-expected.nbytes :], np.float32)
            assert_close(scores.reshape(samples, 4), expected)
    assert web.post("/v2/models/conv/infer", bytes(7), raw).refused(400, "a multiple of 360")
    assert web.post(INFER, bytes(48), raw).refused(400, "several free axes")
    assert web.post("/v2/models/types/infer", bytes(48), raw).refused(400, "the model has 12")


def post_raw(web, model, query, array):
    return web.post(f"/v2/models/{model}/infer?{query}", array.tobytes(), {JSON_SIZE: 0})


def sole_output(answer):
    assert answer.status == 200, answer
    return np.frombuffer(answer.binary, np.float32).reshape(answer.json["outputs"][0]["shape"])


def test_color_makes_a_raw_body_pixels(web):
    rows = np.stack([noise(6, 4, seed=seed) for seed in range(4)])
    planes, gray = rows.transpose(0, 3, 1, 2), rows[..., :1]
    for model, query, sent, expected in [
        ("planes", "color=bgr&layout=NHWC", rows, rows[..., ::-1]),
        ("planes", "color=rgb&layout=NCHW", planes, planes),
        ("planes", "color=gray&layout=NHWC", gray, gray.repeat(3, 3)),
        ("rows", "color=bgr&layout=NHWC", rows, rows[..., ::-1]),
        ("rows", "color=rgb&layout=NCHW", planes, rows),
    ]:
        assert np.array_equal(sole_output(post_raw(web, model, query, sent)), expected), query
    for model, query, text in [
        ("rows", "color=rgb", "need the layout"),
        ("planes", "color=bgr", "need the layout"),
        ("planes", "color=rgb&layout=NWC", "need the layout"),
        ("planes", "color=yuv&layout=NHWC", "color: expected"),
        ("bare_rows", "color=rgb", "no preprocessing"),
    ]:
        assert post_raw(web, model, query, rows).refused(400, text)


def test_layout_never_scrambles_a_raw_body(web):
    x = random(4, 4, 6, 3)
    assert np.array_equal(sole_output(post_raw(web, "rows", "layout=NHWC", x)), x)
    assert np.array_equal(sole_output(post_raw(web, "bare_rows", "", x)), x)
    for model, layout in [
        ("bare_rows", "NHWC"),
        ("bare_rows", "NCHW"),
        ("rows", "NCHW"),
        ("features", "NHWC"),
        ("one", "NHWC"),
        ("planes", "NDHWC"),
    ]:
        assert post_raw(web, model, f"layout={layout}", x).refused(400, "the model's own order")


def test_each_bytes_element_is_a_sample(web, stock):
    files = [save(noise(5 + 30 * i, 9), kind) for i, kind in enumerate(["PNG", "JPEG"] * 3)]
    alone = [stock.infer("planes", tensors(x=np.array([file], object))) for file in files]
    expected = np.concatenate([result.as_numpy("x_out") for result in alone])
    for shape in ([6], [6, 1]):
        result = stock.infer("planes", tensors(x=np.array(files, object).reshape(shape)))
        assert np.array_equal(result.as_numpy("x_out"), expected)

    def post(encode, escape=str, files=files):
        data = [[encode(file).decode()] for file in files]
        x = {"name": "x", "datatype": "BYTES", "shape": [len(files), 1], "data": data}
        body = {"inputs": [x], "parameters": {"binary_data_output": True}}
        return sole_output(web.post("/v2/models/planes/infer", escape(json.dumps(body)).encode()))

    def escaped(text):
        return text.replace("/", "\\/").replace("=", "\\u003d").replace("+", "\\u002B")

    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        assert np.array_equal(post(encode), expected)
    assert np.array_equal(post(base64.b64encode, escaped), expected)
    assert post(base64.b64encode, files=[]).shape == (0, 3, 4, 6)


def test_statistics(stock):
    def read():
        (entry,) = stock.get_inference_statistics("conv", "1")["model_stats"]
        stats = entry["inference_stats"]
        counts = [entry["inference_count"], entry["execution_count"]]
        return entry, np.array([*counts, stats["success"]["count"], stats["fail"]["count"]])

    _, before = read()
    stock.infer("conv", tensors(x=random(5, 3, 6, 5)), model_version="1")
    with pytest.raises(InferenceServerException):
        stock.infer("conv", tensors(x=random(5, 3)), model_version="1")
    entry, after = read()
    assert [*(after - before)] == [5, 1, 1, 1]
    stats = entry["inference_stats"]
    assert stats["success"]["ns"] >= stats["compute_infer"]["ns"] > 0
    assert stats["cache_hit"] == stats["cache_miss"] == {"count": 0, "ns": 0}
    assert entry["last_inference"] > 1.6e12
    assert {e["batch_size"]: e["compute_infer"]["count"] for e in entry["batch_stats"]}[5] == 1
    assert len(stock.get_inference_statistics("conv")["model_stats"]) == 2
    assert len(stock.get_inference_statistics()["model_stats"]) >= 8


def test_index_and_what_opd_lacks(web, stock):
    entry = {"name": "conv", "version": "3", "state": "READY", "reason": ""}
    assert entry in stock.get_model_repository_index()
    assert entry in web.post("/v2/repository/index", {"ready": True}).json
    for call in (
        stock.get_system_shared_memory_status,
        stock.unregister_cuda_shared_memory,
        stock.get_log_settings,
        lambda: stock.get_trace_settings("echo"),
        lambda: stock.infer("echo", tensors(x=image()), sequence_id=7),
        lambda: stock.infer("echo", [tensors(x=image())[0].set_shared_memory("region", 192)]),
    ):
        with pytest.raises(InferenceServerException, match=r"501.*does not have the"):
            call()
    with pytest.raises(InferenceServerException, match=r"401.*admin token"):
        stock.unload_model("spare")


def test_paths_and_methods(web):
    for path in ("/v2/", "/v2?x=1", "/a/proxy/v2/models/echo/ready", "/v2/models/%65cho/"):
        assert web.get(path).status == 200
    assert web.get("/other/").refused(404, "no route /other/;")
    assert web.get("/v2/models/echo/metrics").refused(404, "no route")
    for disguise in ("/v2/health/live/v2", "/metrics/v2", "/v2/repository/index/v2", "/v2%00/x"):
        assert web.get(disguise).refused(404, "no route")
    assert web.get("/v2/models//ready").refused(404, "no route")
    assert web.get("/v2/models/%ff%0a").refused(404, 'no model "\ufffd\n"')
    for version in ("0", "x", "1x", "9" * 30):
        assert web.get(f"/v2/models/echo/versions/{version}").refused(400, "a positive integer")
    answer = web.get(INFER)
    assert answer.refused(405, "takes POST") and answer.headers["Allow"] == "POST"
    with web.send("HEAD", "/v2/health/live", headers={"Connection": "close"}) as connection:
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"\r\n\r\n")


def test_chunks_expect_and_pipelining(web):
    x = image(side=60)
    body = json.dumps(document(x)).encode()
    with web.connect() as connection:
        headers = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
        connection.sendall(head("POST", INFER, headers))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        for chunk in [*(body[at : at + 9001] for at in range(0, len(body), 9001)), b""]:
            connection.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        data = read_answer(connection).json["outputs"][0]["data"]
        assert np.array_equal(np.float32(data), x.ravel())

        body = json.dumps(document()).encode()
        request = head("POST", INFER, {"Content-Length": len(body)}) + body
        connection.sendall(request * 3 + head("GET", "/v2", {"Connection": "close"}))
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 4


def test_codings(web):
    body = json.dumps(document(np.zeros((1, 3, 20, 20)))).encode()
    plain = web.post(INFER, body).json["outputs"]
    for accepted, coding in [
        ("br, gzip;q=0.5, deflate", "deflate"),
        ("GZIP, deflate", "gzip"),
        ("gzip;q=0", None),
        ("br", None),
    ]:
        answer = web.post(INFER, body, {"Accept-Encoding": accepted})
        assert answer.headers["Content-Encoding"] == coding
        expand = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[coding]
        assert json.loads(expand(answer.body))["outputs"] == plain
    assert web.post(INFER, b"{}", {"Accept-Encoding": "gzip"}).refused(400, "inputs is missing")
    for x, coding in [(random(1, 3, 40, 40), None), (np.ones((1, 3, 40, 40)), "gzip")]:
        binary = {**document(x), "parameters": {"binary_data_output": True}}
        answer = web.post(INFER, binary, {"Accept-Encoding": "gzip"})
        assert (answer.status, answer.headers["Content-Encoding"]) == (200, coding)

    zipped, deflated = {"Content-Encoding": "gzip"}, {"Content-Encoding": "deflate"}
    members = gzip.compress(body[:50]) + gzip.compress(body[50:])
    assert web.post(INFER, members, zipped).json["outputs"] == plain
    assert web.post(INFER, members[:-3], zipped).refused(400, "not valid gzip: it is cut off")
    assert web.post(INFER, body, zipped).refused(400, "not valid gzip")
    assert web.post(INFER, zlib.compress(body) + b"x", deflated).refused(400, "follow its end")
    assert web.post(INFER, body, {"Content-Encoding": "br"}).refused(501, "expected gzip")


def with_data(text, datatype="FP32"):
    template = '{"inputs":[{"name":"x","datatype":"%s","shape":[2],"data":%s}]}'
    return (template % (datatype, text)).encode()


BAD_BODIES = [
    (b"", "not a JSON object"),
    (b"[]", "not a JSON object"),
    (b'{"inputs":[]} x', "JSON is not valid"),
    (b'{"id":"a","id":"b"}', "duplicate"),
    (b'{"id":"\xff"}', "JSON is not valid"),
    (b'{"a":' * 10000, "JSON is not valid"),
    (with_data("[1,2")[:-3], "ends inside"),
    (with_data("[" * 100000 + "1" + "]" * 100000), "data has 1 elements, but the shape has 2"),
    (with_data("[1,2,3]"), "data has 3 elements"),
    (with_data("[1,,2]"), "comma"),
    (with_data("[1 2]"), "comma"),
    (with_data("[1,2,]"), "comma"),
    (with_data("[[1][2]]"), "comma"),
    (with_data('[1,"]"]'), "element 1"),
    (with_data("[1,null]"), "element 1 is null"),
    (with_data("[1e39,0]"), "1e39, which FP32 cannot hold"),
    (with_data("[0x10,0]"), "element 0"),
    (with_data("[01,0]"), "element 0"),
    (with_data("[1.,0]"), "element 0"),
    (with_data("[-,0]"), "element 0"),
    (with_data("[1,256]", "UINT8"), "256, which UINT8 cannot hold"),
    (with_data("[1.5,0]", "INT32"), "1.5, which INT32 cannot hold"),
    (with_data("[9223372036854775808,0]", "INT64"), "INT64 cannot hold"),
    (with_data("[1,0]", "BOOL"), "BOOL cannot hold"),
    (with_data("[1,2]", "FP16"), "JSON cannot carry FP16"),
    (with_data("[1,2]", "UINT4"), 'datatype is "UINT4"'),
    (with_data('["YQ==","b*"]', "BYTES"), "element 1 is not base64"),
    (with_data('["YQ=="]', "BYTES"), "not the shape's 2 BYTES elements"),
    (with_data("[1,2]", "BYTES"), "not the shape's 2 BYTES elements"),
    ({**document(), "parameters": {"color": "bgr"}}, "no input has that datatype"),
    (with_data("7"), "data: expected an array"),
    ({"inputs": [7]}, "inputs[0]: name is missing"),
    ({"inputs": document()["inputs"] * 2}, '"x"'),
    (document(name="z"), 'unknown input "z"'),
    (document(shape=[1, 3, 4, -4]), 'input "x"'),
    (document(shape=[[1, 3], [4, 4]]), "shape: expected an array of whole numbers"),
    (document(shape=[1] * 9), "9 axes"),
    (document(shape=[1, 3, 10000, 10000]), "fewer elements"),
    (document(data=None), "either data or"),
    (document(parameters={"binary_data_size": 192}), "either data or"),
    (document(data=None, parameters={"binary_data_size": 192}), "only 0 bytes are left"),
    ({**document(), "outputs": [{"name": "z"}]}, 'unknown output "z"'),
    ({**document(), "id": 7}, "id: expected a string"),
    ({**document(), "parameters": {"layout": "HWC"}}, 'layout is "HWC"'),
    ({**document(), "parameters": {"timeout": -1}}, "timeout: expected"),
]


def test_bad_bodies(web):
    for body, text in BAD_BODIES:
        assert web.post(INFER, body).refused(400, text)
    assert web.post(INFER, document(shape=[1 << 62] * 4)).status in (400, 413)
    assert web.post(INFER, {"id": "x" * 300000}).refused(413, "outside its inputs' arrays")

    text = json.dumps(document(data=None, parameters={"binary_data_size": 191})).encode()
    assert web.post(INFER, text + bytes(191), {JSON_SIZE: len(text)}).refused(400, "make 192 bytes")
    text = text.replace(b"191", b"192")
    assert web.post(INFER, text + bytes(195), {JSON_SIZE: len(text)}).refused(400, "3 bytes after")
    assert web.post(INFER, text, {JSON_SIZE: 10**30}).refused(400, "the body has only")
    assert web.post(INFER, text, {JSON_SIZE: -1}).refused(400, "expected a number of bytes")


def test_a_damaged_body_is_served_only_if_it_is_still_json(web):
    chance = seeded.Random(0)
    whole = json.dumps({**document(image(side=1)), "id": "a\\]", "outputs": [{"name": "y"}]})
    statuses = set()
    for _ in range(400):
        at = chance.randrange(len(whole))
        text = whole[:at] + chance.choice(['"', *"[]{},:\\-.e0 ", ""]) + whole[at + 1 :]
        answer = web.post(INFER, text.encode())
        statuses.add(answer.status)
        if answer.status == 200:
            sent = np.float32(json.loads(text)["inputs"][0]["data"])
            assert np.array_equal(np.float32(answer.json["outputs"][0]["data"]), sent), text
        else:
            assert answer.json["error"]
    assert statuses == {200, 400}


def test_metrics(web, stock):
    before = web.metrics()
    stock.infer("conv", tensors(x=random(3, 3, 6, 5)))
    assert web.post("/v2/models/conv/infer", document(name="client-text")).status == 400
    assert web.post("/v2/models/client-text/infer", document()).status == 404
    web.daemon.client.run_op("Relu", [image()])
    after = web.metrics()

    def growth(name, more=""):
        series = f'{name}{{model="conv",version="3"{more}}}'
        return after[series] - before[series]

    assert growth("opd_requests_total", ',outcome="ok"') == 1
    assert growth("opd_requests_total", ',outcome="invalid_argument"') == 1
    assert growth("opd_samples_total") == growth("opd_batch_size_sum") == 3
    assert [growth("opd_batch_size_bucket", f',le="{le}"') for le in (2, 4, "+Inf")] == [0, 1, 1]
    for stage in ("request", "queue", "compute"):
        assert growth(f"opd_{stage}_duration_seconds_count") == 1
        assert growth(f"opd_{stage}_duration_seconds_bucket", ',le="100"') == 1
    assert growth("opd_request_duration_seconds_sum") > growth("opd_compute_duration_seconds_sum")
    refused = 'opd_refused_requests_total{outcome="not_found"}'
    assert after[refused] - before[refused] == 1
    assert after['opd_requests_total{model="",version="",outcome="ok"}'] == 1
    assert after['opd_model_ready{model="a \\"b\\" \\\\ é+%",version="1"}'] == 1
    assert after['opd_worker_restarts_total{worker="0",device="cpu"}'] == 0
    assert not any("client-text" in series for series in after)

    (native,) = (m for m in web.daemon.client.call("stats")["models"] if m["version"] == 3)
    for key in ("conversions", "conversion_bytes"):
        assert after[f'opd_{key}_total{{model="conv",version="3"}}'] == native[key]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus")
def test_promtool_accepts_the_metrics(web):
    page = web.get("/metrics").body
    done = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
