"""The gRPC front end, as Triton's clients and generated ones use it."""

import asyncio
import json
import queue
import re
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import web
from support.daemon import Daemon, wait_until
from support.examples import examples_of
from support.faults import IMAGES, echo_model, image
from support.graphs import make_model, node, random
from support.images import noise, save
from support.remote import Authority
from support.rpc import FLAGS, SERVICE, address_of, request, tensors

CONTENTS = {
    "bool": "bool_contents",
    "int8": "int_contents",
    "int16": "int_contents",
    "int32": "int_contents",
    "int64": "int64_contents",
    "uint8": "uint_contents",
    "uint16": "uint_contents",
    "uint32": "uint_contents",
    "uint64": "uint64_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
}


def identity(dtype):
    port = np.zeros(3, dtype)
    return make_model([node("Identity", "x", "y")], {"x": port}, {"y": port})


@pytest.fixture(scope="module")
def daemon():
    both = [node("Add", "a b", "sum"), node("Sub", "a b", "difference")]
    pooled = [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "f")]
    models = {
        "echo": echo_model(),
        "echo.ini": b"[input]\nscale = 1\n",
        "counted": echo_model(),
        "pair": make_model(both, {"a": IMAGES, "b": IMAGES}, {"sum": IMAGES, "difference": IMAGES}),
        "scores/1/model.onnx": make_model([node("Identity", "x", "y")], {"x": ["N", 3]}),
        "scores/2/model.onnx": make_model([node("Neg", "x", "y")], {"x": ["N", 3]}),
        "scores/config.ini": b"[output]\nlabels = labels.txt\n",
        "scores/labels.txt": "ant\nbée\ncat\n".encode(),
        "resnet50": make_model(
            [*pooled, node("MatMul", "f w", "y")], {"x": IMAGES}, constants={"w": random(3, 1000)}
        ),
        **{name: identity(name) for name in (*CONTENTS, "float16")},
    }
    flags = [*FLAGS, *web.FLAGS, "--metrics", "127.0.0.1:0", "--threads", 1]
    with Daemon(models, flags) as running:
        yield running


@pytest.fixture(scope="module")
def stock(daemon):
    with triton.InferenceServerClient(address_of(daemon)) as client:
        yield client


@pytest.fixture(scope="module")
def channel(daemon):
    with grpc.insecure_channel(address_of(daemon)) as opened:
        yield opened


def refusal(call):
    """The status's name and the message."""
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        call()
    if isinstance(caught.value, grpc.RpcError):
        return f"{caught.value.code().name}: {caught.value.details()}"
    return f"{caught.value.status().removeprefix('StatusCode.')}: {caught.value.message()}"


def raw_infer(channel, message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    answer = channel.unary_unary(SERVICE + "ModelInfer")(data, timeout=60)
    return service_pb2.ModelInferResponse.FromString(answer)


def typed(model, datatype, shape=(3,), **contents):
    x = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[x])


def test_the_manual_s_example(daemon):
    (example,) = examples_of(Path(__file__).parents[2] / "docs/reference/grpc.md")
    exec(example.text.replace("localhost:8001", address_of(daemon)), {})


def test_health(stock, channel):
    assert stock.is_server_live() and stock.is_server_ready()
    assert stock.is_model_ready("scores") and stock.is_model_ready("scores", "1")
    assert not stock.is_model_ready("scores", "3") and not stock.is_model_ready("absent")
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"") == check(b"\n\x1einference.GRPCInferenceService") == b"\x08\x01"
    assert refusal(lambda: check(b"\n\x05other")).startswith('NOT_FOUND: no service "other"')
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"\n\x05other")
    assert next(watch) == b"\x08\x03"
    watch.cancel()


def test_documents_are_those_of_http(daemon, stock):
    site = web.Web(daemon)
    stock.infer("scores", tensors(x=random(2, 3)))
    index = {"models": site.post("/v2/repository/index").json}
    for got, want in [
        (stock.get_server_metadata(), site.get("/v2").json),
        (stock.get_model_metadata("scores"), site.get("/v2/models/scores").json),
        (stock.get_model_metadata("scores", "1"), site.get("/v2/models/scores/versions/1").json),
        (stock.get_inference_statistics(), site.get("/v2/models/stats").json),
        (stock.get_inference_statistics("scores"), site.get("/v2/models/scores/stats").json),
        (stock.get_model_repository_index(), index),
        *(
            (stock.get_model_config(name).config, site.get(f"/v2/models/{name}/config").json)
            for name in ("echo", "pair", "scores", "int8")
        ),
    ]:
        assert got.ByteSize() > 0 and got == json_format.ParseDict(want, type(got)())
    assert stock.get_model_config("echo").config.input[0].data_type == model_config_pb2.TYPE_FP32


def test_infer(stock):
    x = random(2, 3)
    result = stock.infer("scores", tensors(x=x), request_id="é-7")
    answer = result.get_response()
    assert (answer.model_name, answer.model_version, answer.id) == ("scores", "2", "é-7")
    assert answer.parameters["compute_us"].HasField("int64_param")
    assert np.array_equal(result.as_numpy("y"), -x)
    assert np.array_equal(stock.infer("scores", tensors(x=x), "1").as_numpy("y"), x)


@pytest.mark.parametrize("side", [1, 4, 300])
def test_raw_contents_pair_with_inputs_by_position(stock, side):
    a, b = image(1, side=side), image(2, side=side)
    result = stock.infer("pair", tensors(b=b, a=a))
    assert np.array_equal(result.as_numpy("sum"), a + b)
    wanted = [triton.InferRequestedOutput("difference")]
    result = stock.infer("pair", tensors(b=b, a=a), outputs=wanted)
    assert result.as_numpy("sum") is None and np.array_equal(result.as_numpy("difference"), a - b)


def test_fields_may_come_in_any_order(channel):
    a, b = image(1), image(2)
    make = service_pb2.ModelInferRequest
    first, second = (make(raw_input_contents=[x.tobytes()]).SerializeToString() for x in (a, b))
    rest = request("pair", a=a, b=b)
    rest.ClearField("raw_input_contents")
    rest.id = "i" * 200
    envelope = rest.SerializeToString()
    for parts in [(first, second, envelope), (first, envelope, second), (envelope, first, second)]:
        assert raw_infer(channel, b"".join(parts)).raw_output_contents[1] == (a - b).tobytes()


@pytest.mark.parametrize("dtype", CONTENTS)
def test_typed_contents(channel, dtype):
    if dtype == "bool":
        x = np.array([True, False, True])
    else:
        limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
        x = np.array([limits.min, 1, limits.max], dtype)
    message = typed(dtype, np_to_triton_dtype(x.dtype), **{CONTENTS[dtype]: x.tolist()})
    assert raw_infer(channel, message).raw_output_contents == [x.tobytes()]
    assert raw_infer(channel, request(dtype, x=x)).raw_output_contents == [x.tobytes()]


def test_layout(stock):
    x = random(2, 5, 4, 3)
    result = stock.infer("echo", tensors(x=x), parameters={"layout": "NHWC"})
    assert np.array_equal(result.as_numpy("y"), x)
    assert result.get_response().parameters["layout"].string_param == "NHWC"
    assert '"layout"' in refusal(lambda: stock.infer("echo", tensors(x=x)))


def test_pictures(stock, channel):
    pictures = [noise(8, 6, seed=seed) for seed in range(2)]
    files, want = [save(each) for each in pictures], np.float32(pictures).transpose(0, 3, 1, 2)
    for count in (1, 2):
        got = stock.infer("echo", tensors(x=np.array(files[:count], object))).as_numpy("y")
        assert np.array_equal(got, want[:count])
    answer = raw_infer(channel, typed("echo", "BYTES", [2], bytes_contents=files))
    assert answer.raw_output_contents == [want.tobytes()]


def test_classification(stock):
    wanted = [triton.InferRequestedOutput("y", class_count=2)]
    x = np.float32([[3, 1, 2], [0, 5, -1]])
    got = stock.infer("scores", tensors(x=np.tile(x, (500, 1))), outputs=wanted).as_numpy("y")
    rows = [["-1.000000:1:bée", "-2.000000:2:cat"], ["1.000000:2:cat", "-0.000000:0:ant"]]
    assert [[text.decode() for text in row] for row in got] == rows * 500


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_large_tensors_and_compression(stock, algorithm):
    for x in (image(side=2), image(side=64), np.resize(image(), (2, 3, 500, 500))):
        got = stock.infer("echo", tensors(x=x), compression_algorithm=algorithm)
        assert np.array_equal(got.as_numpy("y"), x)


def test_a_stream_keeps_its_order_and_outlives_errors(stock):
    """It sends more than the daemon takes at once, and more than the stream's window."""
    answers, count = queue.Queue(), 600
    inputs = [image(i, side=150 if i % 50 == 1 else 20) for i in range(count)]
    stock.start_stream(lambda result, error: answers.put((result, error)), stream_timeout=60)
    for i, x in enumerate(inputs):
        stock.async_stream_infer(
            "absent" if i % 100 == 0 else "echo", tensors(x=x), "", None, str(i)
        )
    stock.stop_stream()
    for i, x in enumerate(inputs):
        result, error = answers.get_nowait()
        if i % 100 == 0:
            assert '"absent"' in error.message()
        else:
            assert error is None and result.get_response().id == str(i)
            assert np.array_equal(result.as_numpy("y"), x)
    assert answers.empty()


def test_asyncio(daemon):
    async def requests():
        for i in range(5):
            yield {"model_name": "echo", "inputs": tensors(x=image(i))}

    async def main():
        async with triton_aio.InferenceServerClient(address_of(daemon)) as client:
            assert await client.is_server_ready()
            assert (await client.get_model_metadata("scores")).versions == ["2", "1"]
            calls = (client.infer("echo", tensors(x=image(i))) for i in range(300))
            streamed = [result async for result, _ in client.stream_infer(requests())]
            return await asyncio.gather(*calls), streamed

    for results, count in zip(asyncio.run(main()), (300, 5), strict=True):
        assert np.array_equal([r.as_numpy("y") for r in results], [image(i) for i in range(count)])


def test_faults_name_their_cause(stock, channel):
    x = random(1, 3)
    mixed, short, doubled = (request("scores", x=x) for _ in range(3))
    mixed.inputs[0].contents.fp32_contents.append(1)
    short.raw_input_contents[0] = b"1234"
    doubled.raw_input_contents.append(b"")
    numbered, deep = request("scores", x=x), request("scores", x=np.zeros((1,) * 9, np.float32))
    numbered.parameters["layout"].int64_param = 1
    for message, words in [
        (mixed, "use one or the other"),
        (short, "has 4 bytes, but the shape and datatype make 12"),
        (doubled, "raw_input_contents has 2 items, but inputs has 1"),
        (numbered, "layout: expected a string"),
        (deep, "shape has 9 axes"),
        (request("scores\0", x=x), "model_name: expected UTF-8 without NUL"),
        (typed("int8", "INT8", int_contents=[1, 128, 3]), "element 1 is 128"),
        (typed("int8", "INT8", int64_contents=[1, 2, 3]), "go in int_contents"),
        (typed("float32", "FP32", fp32_contents=[1, 2]), "has 2 elements, but the shape has 3"),
        (typed("float32", "FP32", [1 << 40]), "fewer elements"),
        (typed("float32", "FP32", [-1]), 'input "x"'),
        (typed("float16", "FP16", fp32_contents=[1, 2, 3]), "cannot carry FP16"),
        (typed("int32", "FP8", uint_contents=[1, 2, 3]), 'datatype is "FP8"'),
        (typed("echo", "BYTES", [2], bytes_contents=[b"a"]), "2 BYTES elements"),
        (b"\x0a\x7fshort", "not valid protobuf"),
    ]:
        text = refusal(lambda message=message: raw_infer(channel, message))
        assert text.startswith("INVALID_ARGUMENT") and words in text, text
    shared = tensors(x=x)[0].set_shared_memory("region", 12)
    for call, pattern in [
        (lambda: stock.get_model_metadata("100% ü"), 'NOT_FOUND.*"100% ü"'),
        (lambda: stock.infer("scores", tensors(x=x), "9"), "NOT_FOUND"),
        (lambda: stock.infer("scores", tensors(x=x), "latest"), "latest"),
        (lambda: stock.infer("scores", tensors(x=x), request_id="i" * 70000), "RESOURCE_EXH"),
        (lambda: stock.infer("scores", tensors(x=x), sequence_id=7), "UNIMPL.*sequence"),
        (lambda: stock.infer("scores", [shared]), "UNIMPL.*shared memory"),
        (lambda: stock.register_system_shared_memory("a", "/a", 8), "UNIMPL.*system_shared_memory"),
        (stock.get_cuda_shared_memory_status, "UNIMPL.*cuda_shared_memory"),
        (stock.get_log_settings, "UNIMPL.*logging"),
        (lambda: channel.unary_unary(SERVICE + "Absent")(b""), "UNIMPL.*no method"),
        (lambda: stock.load_model("echo"), "PERMISSION_DENIED"),
    ]:
        assert re.search(pattern, refusal(call))


def test_triton_s_counters_have_a_port_of_their_own(daemon, stock):
    stock.infer("counted", tensors(x=image(samples=3)))
    refusal(lambda: stock.infer("counted", tensors(x=random(1, 2))))
    _, url = re.findall(r"listening on (http://\S+)", daemon.log)
    with urllib.request.urlopen(f"{url}/metrics") as answer:
        page = answer.read().decode()
    pairs = re.findall(r'^nv_inference_(\w+){model="counted",version="1"(.*)} (\S+)', page, re.M)
    got = {name + labels: float(value) for name, labels, value in pairs}
    want = {"request_success": 1, "count": 3, "exec_count": 1, "pending_request_count": 0}
    want |= {'request_failure,reason="OTHER"': 1, 'request_failure,reason="REJECTED"': 0}
    assert want.items() <= got.items() and got["request_duration_us"] > got["queue_duration_us"]
    assert "opd_requests_total" in page
    with pytest.raises(urllib.error.HTTPError, match="404") as caught:
        urllib.request.urlopen(f"{url}/v2/models/echo")
    with caught.value as answer:
        assert "only /metrics" in json.load(answer)["error"]


def test_tls_tokens_and_the_repository(serve, tmp_path):
    authority = Authority(tmp_path / "first", "localhost")
    certificate, key = authority.files("worker")
    flags = [*FLAGS, "--grpc-cert", certificate, "--grpc-key", key]
    for name, flag in (("user", "--token-file"), ("admin", "--admin-token-file")):
        (tmp_path / name).write_text(name * 8)
        flags += [flag, tmp_path / name]
    user, admin = ({"authorization": f"Bearer {name * 8}"} for name in ("user", "admin"))
    address = address_of(serve({"echo": echo_model()}, flags))

    def connect(trusted):
        own = [
            ("grpc.ssl_target_name_override", "localhost"),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        own.append(("grpc.max_receive_message_length", 1 << 30))
        return triton.InferenceServerClient(
            address, ssl=True, root_certificates=str(trusted.ca), channel_args=own
        )

    x = image(side=700)
    with connect(authority) as client:
        assert client.is_server_ready()
        assert re.match(
            "UNAUTHENTICATED.*Bearer", refusal(lambda: client.infer("echo", tensors(x=x)))
        )
        wrong = {"authorization": "Bearer " + "w" * 32}
        assert refusal(lambda: client.get_server_metadata(wrong)).startswith("UNAUTHENTICATED")
        assert np.array_equal(client.infer("echo", tensors(x=x), headers=user).as_numpy("y"), x)
        assert refusal(lambda: client.unload_model("echo", user)).startswith("PERMISSION_DENIED")
        client.unload_model("echo", admin)
        assert not client.is_model_ready("echo", headers=user)
        assert "models folder" in refusal(lambda: client.load_model("echo", admin, config="{}"))
        client.load_model("echo", admin)
        assert client.is_model_ready("echo", headers=user)

        successor = Authority(tmp_path / "second", "localhost")
        for new, old in zip(successor.files("worker"), (certificate, key), strict=True):
            new.rename(old)

        def trusts_successor():
            with connect(successor) as newcomer:
                try:
                    return newcomer.is_server_live()
                except InferenceServerException:
                    return False

        wait_until(trusts_successor)
        assert client.is_server_live()
