"""The Python clients against a daemon."""

import asyncio
import io
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opd
from opd import _inputs
from support.daemon import Daemon
from support.graphs import make_model, node, random

pytestmark = pytest.mark.heavy

DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "uint32",
    "uint64",
    "int32",
    "int64",
    "bool",
]


@pytest.fixture(scope="module")
def daemon():
    images = ["N", 3, "H", "W"]
    mean = [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "y")]
    models = {
        "pair": make_model([node("Relu", "x", "y"), node("Neg", "x", "z")], {"x": images}, "yz"),
        "mean": make_model(mean, {"x": ["N", 3, 4, 4]}),
        "mean.ini": b"[input]\nfit = stretch\n[output]\nlabels = colours.data\n",
        "colours.data": b"red\ngreen\nblue\n",
    }
    with Daemon(models, ["--threads", 1]) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with opd.Client(daemon.url) as client:
        yield client


def sent_bytes(value):
    return len(_inputs.encode(value, with_data=True)["data"])


def random_view(generator, dtype):
    """Of a parent in any axis order: cropped, stepped, reversed, broadcast, perhaps empty."""
    rank = int(generator.choice([0, 1, 2, 3, 4, 4, 4, 5]))
    values = generator.integers(0, 100, generator.integers(1, 5, rank))
    view = np.asarray(values).astype(dtype).transpose(generator.permutation(rank))
    if rank >= 3 and generator.random() < 0.4:
        view = np.moveaxis(view.copy(), -1, 1)
    cuts = [slice(None)] * 4 + [slice(1), slice(None, None, -1), slice(None, None, 2), slice(1, 3)]
    view = view[(*(cuts[i] for i in generator.integers(len(cuts), size=rank)), ...)]
    grown = [3 if size == 1 and generator.random() < 0.3 else size for size in view.shape]
    return view if tuple(grown) == view.shape else np.broadcast_to(view, grown)


def described_whole(view):
    """The view's own strides over zeros, for the daemon to classify."""
    strides = [stride // view.itemsize for stride in view.strides]
    reach = sum(abs(stride) * size for stride, size in zip(strides, view.shape, strict=True))
    data = bytes(2 * reach + 1)
    return {
        "dtype": "uint8",
        "shape": view.shape,
        "strides": strides,
        "offset": reach,
        "data": data,
    }


def test_any_view_arrives_with_its_format_and_nothing_else(client):
    generator = np.random.default_rng(0)
    for round in range(600):
        dtype = np.dtype(DTYPES[round % len(DTYPES)])
        view = random_view(generator, dtype if round % 3 else dtype.newbyteorder())
        result = client.run_op("Identity", [view])
        assert result[0].dtype == (np.float32 if dtype == ml_dtypes.bfloat16 else dtype)
        assert result[0].flags.writeable and result[0].flags.aligned
        assert np.array_equal(result[0], view.astype(dtype)), (view.shape, view.strides)
        distinct = [size for size, step in zip(view.shape, view.strides, strict=True) if step]
        assert sent_bytes(view) <= np.prod(distinct) * view.itemsize
        if view.size:
            whole = client.call("run_op", op="Identity", inputs=[described_whole(view)])
            assert result.formats == [whole["outputs"][0]["format"]], (view.shape, view.strides)


def test_odd_arrays(client):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f4")])
    windows = sliding_window_view(np.arange(100, dtype=np.float32)[::-1], 50)
    unaligned = np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1)
    for array in (records["b"], windows, unaligned, np.float32(3), [[1.5, 2]], 7):
        assert np.array_equal(client.run_op("Identity", [array])[0], array)
    assert sent_bytes(windows) == 400
    assert client.run_op("Identity", [[1.5]])[0].dtype == np.float32

    gray = random(2, 1, 3, 3)
    for format in ("contiguous", "channels_last"):
        assert client.run_op("Relu", [opd.Tensor(gray, format)]).formats == [format]
    x = random(2, 3, 4, 5)
    assert np.array_equal(client.run_op("Identity", [opd.Tensor(x, "column_major")])[0], x)


def test_torch_tensors(client):
    import torch

    x = torch.arange(120.0).reshape(2, 3, 4, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    for tensor in (
        last,
        last.bfloat16()[:, :, 1:3],
        last.clone().requires_grad_() * 2,
        torch.nn.Parameter(x.half()),
        x[:, :1].expand(2, 3, 4, 5),
        torch.complex(x, x).conj().imag,
        x > 50,
        torch.tensor(2.0).bfloat16(),
    ):
        result = client.run_op("Identity", [tensor])
        (output,) = result.to_torch()
        assert output.dtype == tensor.dtype and torch.equal(output, tensor)
        assert np.array_equal(result[0], tensor.detach().resolve_neg().float())
    assert client.infer("pair", {"x": last}).to_torch()["y"].stride() == last.stride()
    assert np.shares_memory(np.asarray(_inputs.encode(last, True)["data"]), last.numpy())
    assert opd.Outline(x.shape, torch.bfloat16).dtype == "bfloat16"
    for bad, words in [(x.to_sparse(), "sparse"), (x.to(torch.complex64), "complex64")]:
        with pytest.raises(opd.InvalidArgumentError, match=words):
            client.run_op("Identity", [bad])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_elements_are_not_copied(daemon, client, asynchronous):
    frame = random(1, 700, 1000, 3)
    view = frame.transpose(0, 3, 1, 2)[:, ::-1]

    async def ask():
        async with opd.AsyncClient(daemon.url) as other:
            return await other.infer("pair", {"x": view}, outputs=["z"])

    tracemalloc.start()
    result = (
        asyncio.run(ask()) if asynchronous else client.infer("pair", {"x": view}, outputs=["z"])
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame.nbytes < peak < 1.1 * frame.nbytes  # the output, and little else
    assert np.array_equal(result["z"], -view) and result["z"].ctypes.data % 64 == 0
    assert result.formats == {"z": "channels_last"}
    assert sent_bytes(view[:, :, 10:20, 30:50]) == 3 * 10 * 20 * 4


def test_images_and_pixels(client, tmp_path):
    frame = np.zeros((8, 16, 3), np.uint8)
    frame[:, :10, 0], frame[:, 10:, 2] = 255, 255
    PIL.Image.fromarray(frame).save(path := tmp_path / "flag.png")
    regions = np.array([[0, 0, 8, 8], [12, 0, 4, 8]])
    for picture in (
        opd.Image(path, regions),
        opd.Image(io.BytesIO(path.read_bytes()), regions.tolist()),
        opd.Image(np.fromfile(path, np.uint8), regions),
        opd.Pixels(frame, "rgb", regions),
        opd.Pixels(frame, "rgb", np.float32([[-2.5, 0.2, 10.3, 9], [12.1, -1, 7.7, 9.2]])),
        opd.Pixels(frame[..., ::-1], "bgr", regions),
        opd.Pixels(frame.transpose(2, 0, 1).copy(), "rgb", regions, axes="chw"),
        opd.Pixels(PIL.Image.fromarray(frame), "rgb", regions),
    ):
        result = client.infer("mean", {"x": picture}, top_k=1)
        assert [(best.index, best.label) for (best,) in result.classes] == [(0, "red"), (2, "blue")]
        assert result.info["transforms"][1]["offset"] == [12, 0]
    assert client.infer("mean", {"x": opd.Pixels(frame[..., 0], "gray")})["y"].shape == (1, 3)
    nothing = client.infer("mean", {"x": opd.Image(path, np.empty((0, 4), np.float32))}, top_k=1)
    assert (nothing["y"].shape, nothing.classes) == ((0, 3), [])


def test_top_k_by_output(client):
    x = np.float32([1, 3, 2]).reshape(1, 3, 1, 1)
    both = client.infer("pair", {"x": x}, top_k={"y": 2, "z": 1})
    assert not both.classes and both.classes_by_output == {
        "y": [[opd.Class(1, 3, None), opd.Class(2, 2, None)]],
        "z": [[opd.Class(0, -1, None)]],
    }
    one = client.infer("mean", {"x": np.broadcast_to(x, (1, 3, 4, 4))}, top_k=1)
    assert one.classes_by_output == {"y": one.classes} == {"y": [[opd.Class(1, 3, "green")]]}
    assert not client.infer("pair", {"x": x}).classes_by_output


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_method(daemon, asynchronous):
    client = (opd.AsyncClient if asynchronous else opd.Client)(daemon.url)
    x = random(1, 3, 4, 4)
    with asyncio.Runner() as runner:
        done = runner.run if asynchronous else lambda value: value
        result = done(client.infer("pair", {"x": x}, version=1, priority=np.int64(1), profile=True))
        assert list(result) == ["y", "z"] and result.info["steps"]
        assert "'y': float32[1, 3, 4, 4] contiguous" in repr(result)
        left, right = done(client.run_op("Split", [x], {"axis": 2}, opset=13, num_outputs=2))
        assert np.array_equal(np.concatenate([left, right], 2), x)
        assert done(client.run_op("Clip", [x, None, 0.0]))[0].max() == 0
        filled = done(client.run_op("ConstantOfShape", [[2]], {"value": np.int32([7])}))
        assert filled[0].tolist() == [7, 7]
        outline = opd.Outline([2, 3, 4, 4], np.float32, "channels_last")
        for value, format in [(x, "contiguous"), (outline, "channels_last")]:
            assert done(client.explain("pair", {"x": value}))["inputs"][0]["format"] == format
        assert done(client.describe())["version"] == opd.__version__
        assert done(client.describe("mean", labels=True))["labels"]["y"][1] == "green"
        assert done(client.list_ops()) | {"v": 1, "ok": True} == daemon.client.call("list_ops")
        assert done(client.stats())["workers"] and done(client.health())["ready"]
        assert "steps" in done(client.tune("pair", {"x": outline}))
        done(client.unload("pair"))
        with pytest.raises(opd.NotFoundError, match="pair"):
            done(client.infer("pair", {"x": x}))
        done(client.load("pair"))
        assert [model["state"] for model in done(client.list_models())] == ["ready"] * 2
        done(client.close())
        with pytest.raises(opd.UnavailableError, match="closed"):
            done(client.health())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda c: c.infer("pair", random(1, 3, 4, 4)), "expected a mapping"),
        (lambda c: c.infer("pair", {"x": "cat.jpg"}), "input 'x'.*opd.Image"),
        (lambda c: c.infer("pair", {"x": np.zeros(2, np.complex64)}), "complex64 cannot be sent"),
        (lambda c: c.infer("pair", {"x": np.zeros((1, 3, 4, 4))}), "float64"),
        (lambda c: c.infer("pair", {"x": opd.Outline([1])}), "no elements"),
        (lambda c: c.infer("pair", {"x": opd.Tensor([1], "channels_last")}), "does not fit 1 axes"),
        (lambda c: c.infer("pair", {}, colour=1), "colour"),
        (lambda c: c.infer("pair", {}, outputs={"y"}), "outputs: set cannot be sent"),
        (lambda c: c.infer("pair", {}, timeout=0), "above 0"),
        (lambda c: c.run_op("Relu", random(2)), "expected a list"),
        (lambda c: opd.Pixels(np.zeros((3, 8, 8), np.uint8), "rgb"), 'axes="chw"'),
        (lambda c: opd.Pixels(np.zeros((8, 8), np.uint8), "gray", axes="hh"), "do not fit"),
        (lambda c: opd.Pixels(random(8, 8, 3), "rgb"), "expected uint8"),
        (lambda c: opd.Pixels(PIL.Image.new("P", (8, 8)), "gray"), "mode 'P'"),
        (lambda c: opd.Pixels(PIL.Image.new("HSV", (8, 8)), "rgb"), "convert"),
        (lambda c: opd.Image(b"", [0, 0, 8, 8]), "list of"),
        (lambda c: opd.Image(np.zeros((8, 8), np.uint8)), "opd.Pixels"),
        (lambda c: opd.Client(c.url, retries=3), "0 to 2"),
    ],
)
def test_mistakes(client, mistake, words):
    with pytest.raises(opd.InvalidArgumentError, match=words):
        mistake(client)
    assert client.health()["ready"]


def negates(client, numbers):
    return all(client.run_op("Neg", [[number]])[0] == [-number] for number in numbers)


def test_threads_and_child_processes_share_a_client(client):
    def child():
        assert negates(client, range(1000, 1100))

    assert negates(client, [1])
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(negates, [client] * 4, [range(i, 200, 4) for i in range(4)]))
    process.join()
    assert process.exitcode == 0
    assert negates(pickle.loads(pickle.dumps(client)), [2])


def test_more_calls_at_once_than_a_connection_takes(daemon):
    async def negate_all():
        async with opd.AsyncClient(daemon.url) as client:
            return await asyncio.gather(*(client.run_op("Neg", [[i]]) for i in range(1000)))

    assert [result[0][0] for result in asyncio.run(negate_all())] == [-i for i in range(1000)]
