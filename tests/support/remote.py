"""Remote workers: their certificates, their process, and a wire to them that can go wrong."""

import asyncio
import contextlib
import re
import ssl
import struct
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import msgpack

from support.daemon import SANITIZER_REPORT, Argument, prefix, wait_until

NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
PAIR_GREETING = b"\0SP\0\0\x10\0\0"


class Authority:
    """A CA in a new folder, with a certificate for a daemon and one for workers on `host`."""

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        self.folder = folder
        self.host = host
        self.ca = folder / "ca.pem"
        folder.mkdir()
        subject = f"/CN={folder.name}"
        self.openssl(
            "req", "-x509", *NEW_KEY, "-subj", subject, "-keyout", "ca.key", "-out", self.ca
        )
        self.sign("daemon", "clientAuth")
        self.sign("worker", "serverAuth")

    def openssl(self, *words: Argument, stdin: bytes = b"") -> bytes:
        command = ["openssl", *map(str, words)]
        return subprocess.run(
            command, cwd=self.folder, input=stdin, capture_output=True, check=True
        ).stdout

    def sign(
        self, name: str, use: str, host: str | None = None, days: int = 30, kind: str = "DNS"
    ) -> None:
        request = self.openssl(
            *("req", *NEW_KEY, "-subj", f"/CN={name}", "-keyout", f"{name}.key"),
            *("-addext", f"extendedKeyUsage={use}"),
            *("-addext", f"subjectAltName={kind}:{host or self.host}"),
        )
        self.openssl(
            *("x509", "-req", "-CA", self.ca, "-CAkey", "ca.key", "-days", days),
            *("-copy_extensions", "copy", "-out", f"{name}.pem"),
            stdin=request,
        )

    def files(self, name: str) -> tuple[Path, Path]:
        return self.folder / f"{name}.pem", self.folder / f"{name}.key"

    def worker_flags(self, name: str = "worker") -> list[Argument]:
        certificate, key = self.files(name)
        return ["--cert", certificate, "--key", key, "--ca", self.ca]

    def daemon_flags(self, *urls: str, name: str = "daemon") -> list[Argument]:
        certificate, key = self.files(name)
        flags: list[Argument] = ["--remote-cert", certificate, "--remote-key", key]
        flags += ["--remote-ca", self.ca]
        return flags + [word for url in urls for word in ("--remote-worker", url)]


class RemoteWorker:
    """An `opd-worker --listen`, with its state and log in `folder`. It keeps its port for life.

    `wrapper` goes before the command, and must end by executing it.
    """

    def __init__(
        self,
        folder: Path,
        flags: Sequence[Argument],
        host: str = "127.0.0.1",
        wrapper: Sequence[str] = (),
    ) -> None:
        folder.mkdir(exist_ok=True)
        self.store = folder / "state/store"
        self.url = f"tls+tcp://{host}:0"
        self._log = folder / "log"
        self._command = [*wrapper, prefix() / "bin/opd-worker", "--state-dir", folder / "state"]
        self._flags = ["--threads", 1, *flags]
        self._log.write_text("")
        self.start()

    def start(self) -> None:
        def listening() -> re.Match[str] | None:
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (\S+)\n", self.log[start:])

        start = len(self.log)
        command = [*self._command, "--listen", self.url, *self._flags]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        self.url = wait_until(listening)[1]
        self.port = int(self.url.rsplit(":", 1)[1])

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def child(self) -> int:
        """The process that ran the models for the last connection."""
        return int(re.findall(r"with process (\d+)", self.log)[-1])

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        if self.process.returncode != 0 or SANITIZER_REPORT.search(self.log):
            raise AssertionError(f"opd-worker ended with {self.process.returncode}:\n{self.log}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error:
            error.add_note(f"opd-worker's log:\n{self.log}")
        self.stop()


def message(frame: bytes) -> dict[str, Any]:
    """The map in a frame of the link; empty for a heartbeat."""
    return dict(msgpack.unpackb(frame)) if frame else {}


def frame_of(fields: dict[str, Any]) -> bytes:
    return bytes(msgpack.packb(fields))


Filter = Callable[[bytes], list[bytes]]


def unchanged(frame: bytes) -> list[bytes]:
    return [frame]


class Wire:
    """Stands between a daemon and a worker, with both their keys. Give the daemon its `url`.

    `to_worker` and `to_daemon` turn each frame into those that are passed on. While `cut` is set,
    nothing passes, not even the end of a connection. As with TCP, it arrives afterwards.
    """

    def __init__(self, authority: Authority, worker: RemoteWorker) -> None:
        self.to_worker: Filter = unchanged
        self.to_daemon: Filter = unchanged
        self.cut = False
        self._port = worker.port
        self._as_worker = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._as_worker.load_cert_chain(*authority.files("worker"))
        self._as_daemon = ssl.create_default_context(cafile=authority.ca)
        self._as_daemon.check_hostname = False
        self._as_daemon.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._as_daemon.load_cert_chain(*authority.files("daemon"))
        self._closing = False
        self.url = ""
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))
        self._thread.start()
        wait_until(lambda: self.url)

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._join, "127.0.0.1", 0, ssl=self._as_worker)
        self.url = f"tls+tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        while not self._closing:
            await asyncio.sleep(0.02)
        server.close()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            far = await asyncio.open_connection("127.0.0.1", self._port, ssl=self._as_daemon)
            await asyncio.gather(
                self._pass(reader, far[1], lambda frame: self.to_worker(frame)),
                self._pass(far[0], writer, lambda frame: self.to_daemon(frame)),
            )
        writer.transport.abort()

    async def _pass(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, change: Filter
    ) -> None:
        with contextlib.suppress(OSError, EOFError):
            writer.write(await reader.readexactly(len(PAIR_GREETING)))
            while True:
                (size,) = struct.unpack(">Q", await reader.readexactly(8))
                frame = await reader.readexactly(size)
                await self._await_mending()
                for passed in change(frame):
                    writer.write(struct.pack(">Q", len(passed)) + passed)
                await writer.drain()
        await self._await_mending()
        writer.transport.abort()

    async def _await_mending(self) -> None:
        while self.cut:
            await asyncio.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._thread.join()
