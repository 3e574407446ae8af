"""Tokens, and who may use admin methods."""

import os
import re
import select
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.client import Client, OpdError, encode
from support.daemon import Daemon, wait_until
from support.faults import Faults, echo_model, image
from support.web import FLAGS, Web, head, read_answer

USER, SPARE, ADMIN = (letter * 24 for letter in "usa")
TCP = ["--listen", "tcp://127.0.0.1:0"]
NOBODY = 65534


def over_tcp(daemon):
    return Client(re.search(r"listening on (tcp://\S+)", daemon.log)[1])


def outcome(client, method, **fields):
    (reply,) = client.pipeline([encode(method, **fields)])
    return "ok" if reply["ok"] else reply["error"]["code"]


def catch_up(daemon, token):
    """Each answer takes a turn of opd's loop: one to accept, one to read, and one to show it."""
    for _ in range(3):
        daemon.client.call("stats", token=token)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "users").write_bytes(f"\ufeff# cameras\r\n {USER} \r\n\r\n{SPARE}".encode())
    (folder / "admins").write_text(f"{ADMIN}\n")
    flags = ["--token-file", folder / "users", "--admin-token-file", folder / "admins"]
    with Daemon({"echo": echo_model()}, [*TCP, *flags, "--log-level", "debug"]) as daemon:
        yield daemon
        assert not re.search(r"([usa])\1{8}", daemon.log)


@pytest.mark.parametrize("token", [None, "", USER[:-1], USER + "u", USER.upper(), "# cameras"])
def test_only_health_needs_no_token(guarded, token):
    with over_tcp(guarded) as remote:
        for client in (guarded.client, remote):
            assert outcome(client, "health", token=token) == "ok"
            for method in ("describe", "list_ops", "list_models", "stats"):
                assert outcome(client, method, token=token) == "permission_denied"
            for model in ("echo", "absent"):
                fields = {"model": model, "inputs": {"x": image()}, "token": token}
                assert outcome(client, "infer", **fields) == "permission_denied"


@pytest.mark.parametrize("token", [USER, SPARE, ADMIN])
def test_every_token_may_infer(guarded, token):
    with over_tcp(guarded) as client:
        assert (client.infer("echo", {"x": image()}, token=token).output == image()).all()


def test_admin_methods_need_an_admin(guarded):
    with over_tcp(guarded) as client:
        for method in ("load", "unload"):
            assert outcome(client, method, model="echo", token=USER) == "permission_denied"
        assert outcome(client, "load", model="echo", token=ADMIN) == "ok"
    assert outcome(guarded.client, "load", model="echo", token=USER) == "ok"


@contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_without_tokens_only_the_owner_is_an_admin(serve):
    daemon = serve({"echo": echo_model()}, TCP)
    clients = [over_tcp(daemon)]
    if os.geteuid() == 0:
        daemon.folder.chmod(0o750)
        with acting_as(NOBODY):
            clients.append(daemon.connect())
    for client in clients:
        with client:
            assert outcome(client, "stats") == "ok"
            with pytest.raises(OpdError, match="permission_denied: this needs an admin token"):
                client.call("unload", model="echo")
    assert outcome(daemon.client, "unload", model="echo") == "ok"


def test_a_reload_reads_the_tokens_again(serve, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(USER)
    daemon = serve(flags=["--token-file", tokens])
    tokens.write_text(f"{SPARE} {SPARE}")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "tokens:1: a token is one word" in daemon.log)
    assert outcome(daemon.client, "stats", token=USER) == "ok"
    tokens.write_text(SPARE)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: outcome(daemon.client, "stats", token=SPARE) == "ok")
    assert outcome(daemon.client, "stats", token=USER) == "permission_denied"
    assert SPARE not in daemon.log


def test_workers_cannot_read_a_token(serve, tmp_path):
    faults = Faults(tmp_path)
    daemon = serve({"gated": faults.gated}, faults.flags)
    faults.shut()
    daemon.client.send(encode("infer", model="gated", inputs={"x": image()}, token=USER))
    faults.wait_for_entry()
    descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    with next(fd for fd in descriptors if "opd-requests" in str(fd.readlink())).open("rb") as file:
        file.seek(os.lseek(file.fileno(), 0, os.SEEK_DATA))
        shared = file.read(1 << 20)
    faults.open()
    assert b"gated" in shared
    assert USER.encode() not in shared


@pytest.mark.parametrize("protocols", ["native", "http", "native http", "http native"])
def test_at_the_limit_the_longest_idle_stranger_gives_way(serve, tmp_path, protocols):
    (tmp_path / "users").write_text(USER)
    daemon = serve(flags=[*FLAGS, "--token-file", tmp_path / "users", "--max-connections", 5])
    web, kinds = Web(daemon), protocols.split()

    def ask(client, method, token=None):
        if isinstance(client, Client):
            return outcome(client, method, token=token) == "ok"
        path = "/v2/health/live" if method == "health" else "/v2"
        client.sendall(head("GET", path, {"Authorization": f"Bearer {token}"} if token else {}))
        return read_answer(client).status == 200

    def socket_of(client):
        return getattr(client, "socket", client)

    with ExitStack() as stack:

        def connect(kind):
            return stack.enter_context(daemon.connect() if kind == "native" else web.connect())

        assert ask(daemon.client, "stats", USER)
        user, talker, refused, silent = (connect(kinds[0]) for _ in range(4))
        wait_until(lambda: daemon.client.call("stats", token=USER)["connections"] == 5)
        catch_up(daemon, USER)
        assert ask(user, "stats", USER)
        assert not ask(refused, "stats", SPARE)
        assert ask(talker, "health")

        strangers = [socket_of(client) for client in (silent, refused, talker)]
        while strangers:
            assert ask(connect(kinds[-1]), "stats", USER)
            assert select.select(strangers, [], [], 60)[0] == strangers[:1]
            assert strangers.pop(0).recv(1) == b""

        assert daemon.client.call("stats", token=USER)["connections"] == 5
        with pytest.raises(ConnectionError):
            daemon.connect()
        assert ask(user, "stats", USER)


def test_a_stranger_keeps_its_place_until_it_has_its_replies(serve):
    daemon = serve(flags=["--max-connections", 2])
    daemon.client.call("stats")
    slow, count = daemon.connect(), 20000  # far more than the socket holds
    slow.socket.sendall(slow.frame(encode("health")) * count)
    with pytest.raises(ConnectionError):
        daemon.connect()
    assert all(slow.receive()[1]["ok"] for _ in range(count))
    assert daemon.connect().call("stats")["connections"] == 2


def start_upload(daemon, token):
    """A new client that has sent half of its first request, and the other half."""
    client = daemon.connect()
    frame = client.frame(encode("infer", model="echo", inputs={"x": image()}, token=token))
    client.socket.sendall(frame[: len(frame) // 2])
    catch_up(daemon, token)
    return client, frame[len(frame) // 2 :]


def finishes(client, rest):
    client.socket.sendall(rest)
    return client.receive()[1]["ok"]


def test_an_upload_outlasts_silent_connections_unless_uploads_crowd(serve, tmp_path):
    (tmp_path / "users").write_text(USER)
    flags = ["--token-file", tmp_path / "users", "--max-connections", 6]
    daemon = serve({"echo": echo_model()}, flags)
    uploads = [start_upload(daemon, USER) for _ in range(3)]
    silent = []
    for _ in range(2):
        silent.append(daemon.connect())
        catch_up(daemon, USER)
    uploads.append(start_upload(daemon, USER))
    assert silent[0].socket.recv(1) == b""

    with daemon.connect():
        assert uploads[0][0].socket.recv(1) == b""
        assert outcome(silent[1], "stats", token=USER) == "ok"
        assert all(finishes(*upload) for upload in uploads[1:])


def test_without_a_token_file_an_upload_is_never_displaced(serve):
    daemon = serve({"echo": echo_model()}, ["--max-connections", 2])
    upload = start_upload(daemon, None)
    with pytest.raises(ConnectionError):
        daemon.connect()
    assert finishes(*upload)
