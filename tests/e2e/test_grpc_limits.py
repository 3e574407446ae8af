"""gRPC under strain: batching, deadlines, limits, floods and stopping."""

import queue
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

from support import rpc
from support.daemon import Daemon, wait_until
from support.faults import Faults, echo_model, image
from support.rpc import FLAGS, Frames, address_of, frame, opening, prefixed, request, tensors

CANCEL, REFUSED_STREAM, ENHANCE_YOUR_CALM = 8, 7, 11


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def daemon(faults):
    flags = [*FLAGS, *faults.flags, "--threads", 1, "--max-message-bytes", "1M"]
    flags += ["--max-memory-bytes", "16M"]
    with Daemon({"echo": echo_model(), "gated": faults.gated}, flags) as running:
        yield running


@pytest.fixture
def stub(daemon, faults):
    with grpc.insecure_channel(address_of(daemon)) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)
    faults.open()
    wait_until(lambda: daemon.client.call("stats")["memory_bytes"] < 8192)


def stats(daemon, name):
    return next(each for each in daemon.client.call("stats")["models"] if each["name"] == name)


def runs(stub, name):
    answer = stub.ModelStatistics(service_pb2.ModelStatisticsRequest(name=name))
    return answer.model_stats[0].execution_count


def echoes(stub, seed=0, side=4):
    x = image(seed, side=side)
    return stub.ModelInfer(request("echo", x=x), timeout=60).raw_output_contents == [x.tobytes()]


def test_256_calls_on_one_connection_are_batched(daemon, faults, stub):
    other = daemon.connect()
    faults.occupy(other)
    before = runs(stub, "echo")
    calls = [stub.ModelInfer.future(request("echo", x=image(i))) for i in range(256)]
    wait_until(lambda: stats(daemon, "echo")["queued"] == 256)
    faults.open()
    assert [call.result().raw_output_contents[0] for call in calls] == [
        image(i).tobytes() for i in range(256)
    ]
    max_batch = daemon.client.call("describe")["limits"]["max_batch"]
    assert max_batch > 1 and runs(stub, "echo") - before <= 256 // max_batch + 1


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_work_that_nobody_waits_for_is_dropped(daemon, faults, stub, how):
    faults.occupy(daemon.connect())
    before = runs(stub, "echo")
    timeout = 0.2 if how == "deadline" else None
    calls = [stub.ModelInfer.future(request("echo", x=image()), timeout) for _ in range(5)]
    if how == "cancel":
        wait_until(lambda: stats(daemon, "echo")["queued"] == 5)
        assert all(call.cancel() for call in calls)
    else:
        assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    wait_until(lambda: stats(daemon, "echo")["queued"] == 0)
    faults.open()
    assert echoes(stub) and runs(stub, "echo") == before + 1


def test_the_daemon_keeps_a_deadline_that_passes_during_the_run(daemon, faults, stub):
    faults.shut()
    message = prefixed(request("gated", x=image()).SerializeToString())
    with Frames(address_of(daemon)) as frames:
        frames.send(opening(1, "ModelInfer", {"grpc-timeout": "200m"}))
        frames.send(frame(rpc.DATA, rpc.END_STREAM, 1, message))
        assert frames.messages() == []


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_the_limit_on_messages(stub, compression):
    large = request("echo", x=np.zeros((1, 3, 400, 400), np.float32))
    error = stub.ModelInfer.future(large, compression=compression).exception()
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "1048576 bytes (--max-message-bytes)" in error.details()
    messages = iter([large, request("echo", x=image())])
    first, second = stub.ModelStreamInfer(messages, compression=compression)
    assert "--max-message-bytes" in first.error_message
    assert second.infer_response.raw_output_contents == [image().tobytes()]


def test_a_stream_of_more_than_the_budget_waits_for_room(stub):
    inputs = [image(seed, side=256) for seed in range(4)] * 10
    answers = stub.ModelStreamInfer((request("echo", x=x) for x in inputs), timeout=60)
    for answer, x in zip(answers, inputs, strict=True):
        assert answer.infer_response.raw_output_contents == [x.tobytes()], answer.error_message


@pytest.mark.parametrize("seed", range(6))
def test_messages_may_be_cut_into_frames_anywhere(daemon, stub, seed):
    chance = random.Random(seed)
    inputs = [image(i, side=chance.choice([1, 4, 20])) for i in range(8)]
    data = b"".join(prefixed(request("echo", x=x).SerializeToString()) for x in inputs)
    with Frames(address_of(daemon)) as frames:
        frames.send(opening(1, "ModelStreamInfer"))
        while data:
            size, padding = chance.choice([0, 1, 3, 50, 5000]), chance.randrange(3)
            padded = bytes([padding]) + data[:size] + bytes(padding)
            frames.send(frame(rpc.DATA, 8, 1, padded) if padding else frame(0, 0, 1, data[:size]))
            data = data[size:]
        frames.send(frame(rpc.DATA, rpc.END_STREAM, 1))
        answers = map(service_pb2.ModelStreamInferResponse.FromString, frames.messages())
    got = [answer.infer_response.raw_output_contents[0] for answer in answers]
    assert got == [x.tobytes() for x in inputs]


@pytest.mark.parametrize(
    "body", [b"", b"\0\0", b"\0\0\0\0\7abc", b"\2\0\0\0\0", b"\1\0\0\0\0", bytes(7), bytes(10)]
)
def test_a_call_that_is_not_one_whole_message_gets_no_answer(daemon, stub, body):
    with Frames(address_of(daemon)) as frames:
        frames.send(opening(1, "ServerLive"), frame(rpc.DATA, rpc.END_STREAM, 1, body))
        assert frames.messages() == []
        frames.send(opening(3, "ServerLive"), frame(rpc.DATA, rpc.END_STREAM, 3, prefixed(b"")))
        assert frames.messages() == [b"\x08\x01"]


@pytest.mark.parametrize("piece", [1, 7, 999])
def test_a_call_that_is_cancelled_before_its_headers_harms_no_other(daemon, stub, piece):
    """gRPC's own library resets such a stream, although it never opened it."""
    data = opening(1, "ServerLive") + frame(rpc.RESET, 0, 3, struct.pack(">I", CANCEL))
    data += frame(rpc.DATA, rpc.END_STREAM, 1, prefixed(b""))
    with Frames(address_of(daemon)) as frames:
        for start in range(0, len(data), piece):
            frames.send(data[start : start + piece])
        assert frames.messages() == [b"\x08\x01"]
        frames.send(opening(5, "ServerLive"), frame(rpc.DATA, rpc.END_STREAM, 5, prefixed(b"")))
        assert frames.messages() == [b"\x08\x01"]


def test_streams_and_headers_have_limits(daemon, stub):
    with Frames(address_of(daemon)) as frames:
        frames.send(*(opening(2 * i + 1, "ModelInfer") for i in range(257)))
        refused = frames.next(rpc.RESET)
        assert (refused.stream, refused.payload[3]) == (513, REFUSED_STREAM)
    with Frames(address_of(daemon)) as frames:
        frames.send(opening(1, "ServerLive", {f"h{i}": "" for i in range(600)}))
        assert frames.next(rpc.RESET).payload[3] == ENHANCE_YOUR_CALM
    assert echoes(stub)


def test_a_connection_without_a_token_has_few_calls_open(serve, tmp_path):
    token = "a-token-for-this-test-alone"
    (tmp_path / "tokens").write_text(token)
    daemon = serve({}, [*FLAGS, "--token-file", tmp_path / "tokens"])
    with grpc.insecure_channel(address_of(daemon)) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watches = [watch(b"") for _ in range(32)]
        assert all(next(each) == b"\x08\x01" for each in watches)
        with pytest.raises(grpc.RpcError, match="shown no token"):
            next(watch(b""))
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerMetadata(
            service_pb2.ServerMetadataRequest(), metadata=[("authorization", f"Bearer {token}")]
        )
        assert next(watch(b"")) == b"\x08\x01"


def resets():
    message = prefixed(request("echo", x=image()).SerializeToString())
    for stream in range(1, 40000, 2):
        yield opening(stream, "ModelInfer")
        if stream % 50 == 1:
            yield frame(rpc.DATA, rpc.END_STREAM, stream, message)
        yield frame(rpc.RESET, 0, stream, struct.pack(">I", CANCEL))


FLOODS = {
    "resets": lambda: b"".join(resets()),
    "streams": lambda: (
        frame(rpc.SETTINGS, rpc.ACK) + b"".join(opening(i, "ModelInfer") for i in range(1, 9999, 2))
    ),
    "continuations": lambda: frame(rpc.HEADERS, 0, 1) + frame(rpc.CONTINUATION, 0, 1) * 50000,
    "pings": lambda: frame(rpc.PING, payload=bytes(8)) * 50000,
    "settings": lambda: frame(rpc.SETTINGS) * 50000,
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_ends_its_own_connection_and_no_other(daemon, stub, kind):
    def flood():
        with Frames(address_of(daemon)) as frames:
            with suppress(ConnectionError):
                frames.send(data)
            for _ in frames:  # until the daemon closes it
                pass

    data = FLOODS[kind]()
    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood)
        while not flooding.done():
            assert echoes(stub)
        flooding.result()
    assert echoes(stub)


def test_unfinished_messages_leave_room_for_others(daemon, stub):
    start = struct.pack(">BI", 0, 1 << 20) + bytes(1000)
    with Frames(address_of(daemon)) as frames:
        for stream in range(1, 400, 2):
            frames.send(opening(stream, "ModelInfer"), frame(rpc.DATA, 0, stream, start))
        frames.next(rpc.HEADERS)  # a refusal
        assert echoes(stub, side=256)


def test_a_client_that_stalls_is_closed_and_an_idle_one_is_not(serve):
    daemon = serve({"echo": echo_model()}, [*FLAGS, "--stall-timeout-ms", 300])
    address = address_of(daemon)
    large = prefixed(request("echo", x=image(side=60)).SerializeToString())
    with Frames(address) as idle, Frames(address) as sender, Frames(address) as reader:
        idle.send(opening(1, "ModelStreamInfer"))
        sender.send(opening(1, "ModelInfer"), frame(rpc.DATA, 0, 1, large[:100]))
        reader.send(frame(rpc.SETTINGS, payload=struct.pack(">HI", 4, 0)))  # no window
        reader.send(opening(1, "ServerLive"), frame(rpc.DATA, rpc.END_STREAM, 1, prefixed(b"")))
        assert rpc.DATA not in {each.kind for each in (*sender, *reader)}
        small = prefixed(request("echo", x=image()).SerializeToString())
        idle.send(frame(rpc.DATA, rpc.END_STREAM, 1, small))
        assert len(idle.messages()) == 1


def test_stopping_answers_what_is_under_way(serve, faults):
    daemon = serve({"gated": faults.gated}, [*FLAGS, *faults.flags, "--stop-delay-ms", 300])
    address, answers = address_of(daemon), queue.Queue()
    with (
        grpc.insecure_channel(address) as channel,
        triton.InferenceServerClient(address) as streamer,
        Frames(address) as frames,
    ):
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
        assert next(watch) == b"\x08\x01"
        faults.shut()
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelInfer.future(request("gated", x=image(1)))
        faults.wait_for_entry()
        streamer.start_stream(lambda result, error: answers.put(result or error))
        streamer.async_stream_infer("gated", tensors(x=image(2)))
        wait_until(lambda: stats(daemon, "gated")["queued"] == 1)

        daemon.process.terminate()
        assert next(watch) == b"\x08\x02"
        assert frames.next(rpc.GOAWAY).payload == struct.pack(">II", 2**31 - 1, 0)
        ping = frames.next(rpc.PING)
        frames.send(opening(1, "ServerLive"), frame(rpc.DATA, rpc.END_STREAM, 1, prefixed(b"")))
        assert frames.messages() == [b"\x08\x01"]
        frames.send(frame(rpc.PING, rpc.ACK, payload=ping.payload))
        assert frames.next(rpc.GOAWAY).payload == struct.pack(">II", 1, 0)

        faults.open()
        assert call.result().raw_output_contents == [image(1).tobytes()]
        assert np.array_equal(answers.get(timeout=60).as_numpy("y"), image(2))
        assert answers.get(timeout=60).status() == "StatusCode.UNAVAILABLE"
        assert watch.code() == grpc.StatusCode.UNAVAILABLE
        assert daemon.process.wait(60) == 0
    assert "in time" not in daemon.log
