"""What the daemon and systemd tell each other, and the units. tests/system boots a real systemd."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from support.client import Client, encode
from support.daemon import SANITIZER_REPORT, prefix, wait_until
from support.faults import Faults, echo_model, image
from support.remote import Authority

UNITS = ["opd.service", "opd.socket", "opd-worker.service"]


class Manager:
    """Plays systemd's part: a notify socket, a journal stream, and sockets passed at the start."""

    def __init__(self, folder):
        self.folder = folder
        self.url = f"ipc://{folder}/socket"
        self.process = None
        self.notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notify.bind(str(folder / "notify"))
        (folder / "models").mkdir()

    def add(self, name, model):
        (self.folder / f"models/{name}.onnx").write_bytes(model.SerializeToString())

    def start(self, *flags, passed=(), **variables):
        command = [prefix() / "bin/opd", "--listen", self.url, "--models", self.folder / "models"]
        command += ["--state-dir", self.folder / "state", *flags]
        with (self.folder / "log").open("wb") as log:
            file = os.fstat(log.fileno())
            variables["JOURNAL_STREAM"] = f"{file.st_dev}:{file.st_ino}"
            variables["NOTIFY_SOCKET"] = str(self.folder / "notify")
            if passed:
                options = [f"--listen={address}" for address in passed]
                options += [f"--setenv={name}" for name in variables]
                command = ["systemd-socket-activate", *options, *command]
            self.process = subprocess.Popen(
                map(str, command), stderr=log, env=os.environ | variables
            )
        wait_until(lambda: self.log.lower().count("listening on") >= max(len(passed), 1))

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def hears(self, start, seconds=60):
        """Reads messages until one starts so. False if a silence of that length comes first."""
        self.notify.settimeout(seconds)
        try:
            while not self.notify.recv(4096).decode().startswith(start):
                pass
        except TimeoutError:
            return False
        return True

    def stop(self):
        self.notify.close()
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert not SANITIZER_REPORT.search(self.log)


@pytest.fixture
def manager():
    with tempfile.TemporaryDirectory(prefix="opd-") as folder:
        manager = Manager(Path(folder))
        yield manager
        manager.stop()


def test_ready_waits_until_every_model_is_warm_or_has_failed(manager):
    faults = Faults(manager.folder)
    manager.add("gated", faults.gated)
    (manager.folder / "models/broken.onnx").write_text("nonsense")
    faults.shut()
    manager.start(*faults.flags)
    faults.wait_for_entry()
    assert manager.hears("EXTEND_TIMEOUT_USEC=")
    assert not manager.hears("READY=1", 0.1)
    faults.open()
    assert manager.hears("READY=1")
    with Client(manager.url) as client:
        models = client.call("list_models")["models"]
        environment = Path(
            f"/proc/{client.call('stats')['workers'][0]['pid']}/environ"
        ).read_bytes()
    assert [model["state"] for model in models] == ["failed", "ready"]
    assert b"NOTIFY_SOCKET" not in environment
    assert re.search(r'^<3>opd: model "broken"', manager.log, re.MULTILINE)
    assert re.search(r"^<6>opd: listening on", manager.log, re.MULTILINE)


def test_a_start_ends_although_no_worker_comes(manager):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"tls+tcp://127.0.0.1:{closed.getsockname()[1]}"
        remote = Authority(manager.folder / "authority").daemon_flags(url)
        manager.start("--workers", 0, "--gpu", "absent:0", *remote)
        wait_until(lambda: manager.hears("READY=1", 0.5))


def test_a_reload_and_a_stop_are_announced(manager):
    manager.add("echo", echo_model())
    manager.start("--stop-delay-ms", "600000")
    assert manager.hears("READY=1")
    manager.process.send_signal(signal.SIGHUP)
    assert manager.hears("RELOADING=1\nMONOTONIC_USEC=")
    assert manager.hears("READY=1")
    manager.process.terminate()
    assert manager.hears("STOPPING=1")
    with Client(manager.url) as client:
        assert not client.call("health")["ready"]
        assert (client.infer("echo", {"x": image()}).output == image()).all()


def test_the_watchdog_is_fed_only_while_new_clients_are_answered(manager):
    manager.start(WATCHDOG_USEC="80000")
    assert manager.hears("WATCHDOG=1")
    (manager.folder / "socket").rename(manager.folder / "hidden")
    wait_until(lambda: not manager.hears("WATCHDOG=1", 0.3), 10)
    (manager.folder / "hidden").rename(manager.folder / "socket")
    assert manager.hears("WATCHDOG=1")


def test_clients_at_the_limit_do_not_starve_the_watchdog(manager):
    manager.start("--max-connections", "2", WATCHDOG_USEC="80000")
    clients = []

    def fill():
        with suppress(ConnectionError, EOFError):
            client = Client(manager.url)
            client.call("stats")
            clients.append(client)
        return len(clients) == 2

    wait_until(fill)
    for _ in range(20):
        assert manager.hears("WATCHDOG=1", 10)


def test_a_passed_socket_may_be_the_only_one(manager):
    manager.start(passed=[manager.folder / "socket"])
    with Client(manager.url) as client:
        assert client.call("health")["ready"]


def test_activation_serves_the_client_that_caused_it(manager):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"127.0.0.1:{free.getsockname()[1]}"
    manager.add("echo", echo_model())
    manager.start("--http", place, passed=[manager.folder / "socket", place], WATCHDOG_USEC="80000")
    with Client(manager.url) as client:
        assert client.exchange(encode("infer", model="echo", inputs={"x": image()}))["ok"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://{place}/v2/health/ready", timeout=60).status == 200
    assert manager.hears("WATCHDOG=1")
    manager.stop()
    assert (manager.folder / "socket").is_socket()


def analyze(*arguments):
    command = ["systemd-analyze", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_units_verify_with_the_gpu_drop_in_too(tmp_path):
    for unit in UNITS:
        (tmp_path / unit).write_text((prefix() / "lib/systemd/system" / unit).read_text())
    for _ in range(2):
        done = analyze("verify", "--man=no", *(tmp_path / unit for unit in UNITS))
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
        drop_in = tmp_path / "opd.service.d/gpu.conf"
        drop_in.parent.mkdir(exist_ok=True)
        drop_in.write_text((prefix() / "share/opd/gpu.conf").read_text())


@pytest.mark.parametrize("unit", ["opd.service", "opd-worker.service"])
def test_a_service_is_confined(unit):
    done = analyze("security", "--offline=true", prefix() / "lib/systemd/system" / unit)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", done.stdout)[1]) <= 2.0


@pytest.mark.parametrize("unit", ["opd", "opd-worker"])
def test_a_service_is_tried_until_its_folders_are_there(unit):
    lines = next(prefix().glob(f"**/{unit}.service")).read_text().splitlines()
    assert "StartLimitIntervalSec=0" in lines[: lines.index("[Install]")]
    assert "RestartSec=1" in lines
