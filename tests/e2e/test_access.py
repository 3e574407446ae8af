"""Tokens, admin methods, web pages, and who sees paths."""

import os
import re
import select
import signal
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.client import Client, OpdError, encode
from support.daemon import Daemon, prefix, wait_until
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


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("text", ["", f"# {USER}", f"{SPARE} {SPARE}", f"\0\n{SPARE}", None])
def test_what_left_a_token_file_is_refused(serve, tmp_path, text):
    users, admins = tmp_path / "users", tmp_path / "admins"
    users.write_text(USER)
    admins.write_text(ADMIN)
    daemon = serve(flags=[*FLAGS, "--token-file", users, "--admin-token-file", admins])
    with Web(daemon).connect() as connection:

        def status(token):
            connection.sendall(head("GET", "/v2", bearer(token) if token else {}))
            return read_answer(connection).status

        assert (outcome(daemon.client, "stats", token=USER), status(USER)) == ("ok", 200)
        users.unlink() if text is None else users.write_text(text)
        admins.write_text(f"not one word\n{ADMIN}2\n")
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: status(f"{ADMIN}2") == 200)
        for token in (USER, SPARE, ADMIN, None):
            assert outcome(daemon.client, "stats", token=token) == "permission_denied"
            assert status(token) == (403 if token else 401)
    assert SPARE not in daemon.log


def test_a_rotated_secret_is_read_without_a_signal(serve, tmp_path):
    """The kubelet writes a new folder, and swaps the link to it."""
    for token in (USER, SPARE):
        (tmp_path / token).mkdir()
        (tmp_path / token / "tokens").write_text(token)
    (tmp_path / "..data").symlink_to(USER)
    (tmp_path / "tokens").symlink_to("..data/tokens")
    daemon = serve(flags=["--token-file", tmp_path / "tokens", *TCP], wait=False)
    assert outcome(daemon.client, "stats", token=USER) == "ok"
    (tmp_path / "next").symlink_to(SPARE)
    (tmp_path / "next").rename(tmp_path / "..data")
    wait_until(lambda: outcome(daemon.client, "stats", token=SPARE) == "ok")
    assert outcome(daemon.client, "stats", token=USER) == "permission_denied"


def test_pages_cannot_use_a_daemon_without_tokens(serve):
    web = Web(serve(flags=[*FLAGS, "--allow-host", "opd.example.org"]))
    ours = [
        "localhost",
        "LocalHost.:1",
        "a.localhost",
        "127.0.0.2:80",
        "[::1]:8",
        "OPD.example.org:443",
    ]
    foreign = ["example.org", "localhost.example.org", "127.0.0.1.example.org", "notlocalhost"]
    foreign += ["0.0.0.0", "192.0.2.1", "[::2]", "localhost:1@example.org", "x" * 2000, ".", "["]
    for hosts, status in ((ours, 200), (foreign, 403)):
        for host in hosts:
            for headers in ({"Host": host}, {"Origin": f"https://{host}"}):
                assert web.get("/metrics", headers).status == status, headers
                assert web.post("/v2/repository/index", b"", headers).status == status, headers
                assert web.get("/v2/health/ready", headers).status == 200
    assert web.get("/v2", {"Origin": "null"}).refused(403, "--allow-host")


def test_beyond_loopback_only_the_origin_counts(serve):
    daemon = serve(flags=["--http", "0.0.0.0:0", "--allow-anonymous"])
    port = int(re.search(r"listening on http://\S+:(\d+)", daemon.log)[1])
    origins = {"http://box:1": 200, "http://example.org": 403, "http://localhost": 403}
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for origin, status in origins.items():
            connection.sendall(head("GET", "/v2", {"Host": "box", "Origin": origin}))
            assert read_answer(connection).status == status


def test_with_tokens_any_host_will_do(serve, tmp_path):
    (tmp_path / "users").write_text(USER)
    web = Web(serve(flags=[*FLAGS, "--token-file", tmp_path / "users"]))
    headers = {"Host": "example.org", "Origin": "https://example.com", **bearer(USER)}
    assert web.get("/v2", headers).status == 200


def test_only_admins_see_paths(serve, tmp_path):
    (tmp_path / "admins").write_text(ADMIN)
    plugins = tmp_path / "my plugins"
    plugins.mkdir()
    (plugins / "bad.so").write_text("no library")
    models = {"junk": b"junk", "odd/1/model.onnx": echo_model(), "odd/config.ini": b"winograd = x"}
    flags = [*TCP, *FLAGS, "--admin-token-file", tmp_path / "admins", "--plugins", plugins]
    daemon = serve(models, flags)
    web = Web(daemon)

    def all_seen_with(token):
        requests = [encode(name, token=token) for name in ("list_models", "list_ops", "stats")]
        headers = bearer(token) if token else {}
        answers = [web.post("/v2/repository/index", b"", headers), web.get("/metrics", headers)]
        for model in ("junk", "odd"):
            requests.append(encode("describe", model=model, token=token))
            requests.append(encode("infer", model=model, inputs={"x": image()}, token=token))
            answers += [
                web.get(f"/v2/models/{model}{end}", headers) for end in ("", "/ready", "/config")
            ]
            answers.append(web.post(f"/v2/models/{model}/infer", b"{}", headers))
        with over_tcp(daemon) as client:
            return repr(client.pipeline(requests)) + repr([answer.body for answer in answers])

    public, whole = all_seen_with(None), all_seen_with(ADMIN)
    for folder in (daemon.models, plugins, prefix()):
        assert str(folder) in whole
    for name in (daemon.folder.name, tmp_path.name, str(prefix()), "my plugins"):
        assert name not in public
    assert " odd/config.ini:1: winograd" in public and "'bad.so'" in public
    assert f"{daemon.models}/odd/config.ini:1" in daemon.log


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
def test_at_the_limit_the_longest_idle_anonymous_client_gives_way(serve, tmp_path, protocols):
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

        anonymous = [socket_of(client) for client in (silent, refused, talker)]
        while anonymous:
            assert ask(connect(kinds[-1]), "stats", USER)
            assert select.select(anonymous, [], [], 60)[0] == anonymous[:1]
            assert anonymous.pop(0).recv(1) == b""

        assert daemon.client.call("stats", token=USER)["connections"] == 5
        with pytest.raises(ConnectionError):
            daemon.connect()
        assert ask(user, "stats", USER)


def test_an_anonymous_client_keeps_its_place_until_it_has_its_replies(serve):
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
