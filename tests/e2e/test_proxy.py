"""Two daemons behind deploy/haproxy.cfg, as behind a Kubernetes Service."""

import asyncio
import http.client
import json
import os
import re
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

import opd
from support import rpc
from support.daemon import Daemon, opctl, wait_until
from support.faults import echo_model, image
from support.remote import Authority

# A loopback address of this process's own, so that fixed ports are free.
HOST = f"127.{1 + (os.getpid() >> 16)}.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
HTTP, GRPC, NATIVE, TLS = 18000, 18001, 17400, 17443


class Site:
    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.daemons = [self.start(index) for index in range(2)]
        self.authority = Authority(folder / "authority", "localhost")
        bundle = folder / "opd.pem"
        bundle.write_text("".join(file.read_text() for file in self.authority.files("worker")))
        config = (Path(__file__).parents[2] / "deploy/haproxy.cfg").read_text()
        config = config.replace("127.0.0.1:", f"{HOST}:1").replace("port 8", "port 18")
        config = config.replace("/etc/haproxy/opd.pem", str(bundle))
        (folder / "haproxy.cfg").write_text(config)
        program = shutil.which("haproxy") or "/usr/sbin/haproxy"
        with (folder / "log").open("wb") as log:
            proxy = subprocess.Popen([program, "-db", "-f", folder / "haproxy.cfg"], stderr=log)
        stack.callback(proxy.wait)
        stack.callback(proxy.kill)
        wait_until(lambda: self.answers(NATIVE))

    def start(self, index):
        flags = ["--listen", f"tcp://{HOST}:{NATIVE + 1 + index}", "--threads", 1]
        flags += ["--http", f"{HOST}:{HTTP + 100 * (1 + index)}", "--stop-delay-ms", 1000]
        flags += ["--grpc", f"{HOST}:{GRPC + 100 * (1 + index)}"]
        return self.stack.enter_context(Daemon({"echo": echo_model()}, flags))

    def answers(self, port):
        try:
            with opd.Client(f"tcp://{HOST}:{port}") as client:
                return client.health()["ready"]
        except opd.UnavailableError:
            return False

    def restart(self, index):
        def returns():
            log = (self.folder / "log").read_text()
            return len(re.findall(rf"Server \w+/{'ab'[index]} is UP", log))

        before = returns()
        self.daemons[index].stop()
        self.daemons[index] = self.start(index)
        wait_until(lambda: returns() >= before + 3)

    def served(self, index):
        return self.daemons[index].client.call("stats")["models"][0]["requests"]

    def tls_client(self, authority=None):
        context = ssl.create_default_context(cafile=(authority or self.authority).ca)
        context.check_hostname = False
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return opd.Client(f"tls+tcp://{HOST}:{TLS}", ssl_context=context)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        site = Site(tmp_path_factory.mktemp("proxy"), stack)
        yield site
        for daemon in site.daemons:
            daemon.process.terminate()  # a second signal cuts the delay short


def over_http(site, seeds):
    """One kept connection, and no retry."""
    with closing(http.client.HTTPConnection(HOST, HTTP, timeout=60)) as connection:
        for seed in seeds:
            data = image(seed).ravel().tolist()
            tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 4, 4], "data": data}
            connection.request("POST", "/v2/models/echo/infer", json.dumps({"inputs": [tensor]}))
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, body
            assert (np.float32(json.loads(body)["outputs"][0]["data"]) == data).all()


def over_grpc(site, seeds):
    """One kept connection, and no retry."""
    with grpc.insecure_channel(f"{HOST}:{GRPC}", [("grpc.enable_retries", 0)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        for seed in seeds:
            answer = stub.ModelInfer(rpc.request("echo", x=image(seed)), timeout=60)
            assert answer.raw_output_contents == [image(seed).tobytes()]


def check_each(client, seeds):
    with client:
        for seed in seeds:
            assert (client.infer("echo", {"x": image(seed)})["y"] == image(seed)).all()


def over_python(site, seeds):
    check_each(opd.Client(f"tcp://{HOST}:{NATIVE}"), seeds)


def over_tls(site, seeds):
    check_each(site.tls_client(), seeds)


def over_asyncio(site, seeds):
    async def stream(client):
        for seed in seeds:
            assert ((await client.infer("echo", {"x": image(seed)}))["y"] == image(seed)).all()

    async def main():
        async with opd.AsyncClient(f"tcp://{HOST}:{NATIVE}") as client:
            await asyncio.gather(*(stream(client) for _ in range(8)))

    asyncio.run(main())


def over_libopd(site, seeds):
    for _ in seeds:
        words = ["profile", "echo", "--shape", "1x3x4x4", "--runs", 500]
        opctl("--url", f"tcp://{HOST}:{NATIVE}", *words)


def test_no_request_fails_while_each_daemon_restarts(site):
    ways = [over_http, over_http, over_grpc, over_grpc]
    ways += [over_python, over_tls, over_asyncio, over_libopd]
    enough = threading.Event()
    sent = [0] * len(ways)

    def seeds(index):
        while not enough.is_set():
            yield sent[index]
            sent[index] += 1

    with ThreadPoolExecutor(len(ways)) as pool:
        loads = [pool.submit(way, site, seeds(index)) for index, way in enumerate(ways)]
        try:
            for index in (0, 1, None):
                wait_until(lambda: min(site.served(0), site.served(1)) > 50)
                wait_until(lambda: min(sent) > 0 or any(load.done() for load in loads))
                if index is not None:
                    site.restart(index)
        finally:
            enough.set()
        for load in loads:
            load.result()
    assert min(sent) > 1


def test_a_tls_proxy_carries_large_tensors_and_is_verified(site, tmp_path):
    x = image(samples=4, side=256).transpose(0, 1, 3, 2)
    with site.tls_client() as client:
        assert (client.infer("echo", {"x": x})["y"] == x).all()
    with (
        site.tls_client(Authority(tmp_path / "other")) as client,
        pytest.raises(opd.Error, match="certificate"),
    ):
        client.health()
