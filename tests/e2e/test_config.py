"""The daemon's config file, and --check-config."""

import subprocess

import pytest

from support.daemon import SANITIZER_REPORT, prefix
from support.faults import echo_model

SAME = {
    "plain": b"max_batch = 7\nmax_message_bytes = 2M\n",
    "section": b"[opd]\nmax-batch=7\nmax-message-bytes=2048k",
    "windows": b'\xef\xbb\xbf; note\r\n[OPD]\r\n Max_Batch = "7" \r\nMAX_MESSAGE_BYTES = 2 M\r\n',
    "utf16": "max_batch = '7' # note\r\nmax_message_bytes: 2097152\r\n".encode("utf-16"),
}
BAD = {
    "key": ("\nworkerz = 2", ':2: unknown key "workerz"'),
    "action": ("help = true", ':1: unknown key "help"'),
    "nested": ("config = other.ini", ':1: unknown key "config"'),
    "count": (
        "#\n#\nworkers = two",
        ':3: workers: expected a whole number from 0 to 63, got "two"',
    ),
    "overflow": (f"max_queue = {2**64 + 1}", ":1: max_queue: expected a whole number"),
    "size": ("max_memory_bytes = 1.5G", ":1: max_memory_bytes: expected a size in bytes"),
    "empty": ("models =", ':1: models: expected DIR, got ""'),
    "switch": ("watch = maybe", ":1: watch: expected true or false"),
    "gpu": ("gpu = 0\ngpu = CUDA:0", ':2: gpu: "cuda:0" is given twice'),
    "twice": ("workers = 1\nWorkers = 2", ":2: workers is already set on line 1"),
    "section": ("[model]\nworkers = 1", ':2: "workers" is in the unknown section [model]'),
    "outranked": ("threads = 0", ":1: threads: expected a whole number from 1"),
}
LATE = {
    "scheme": ("listen = tcp://127.0.0.1:0\nlisten = bogus", ":2: listen: cannot listen on bogus"),
    "port": ("\nlisten = tcp://127.0.0.1:99999", ":2: listen: cannot listen on tcp://"),
    "http": ("\nhttp = bogus", ":2: http: cannot listen on bogus: expected HOST:PORT"),
    "models": ("\nmodels = nowhere", ":2: models: cannot read the folder"),
    "plugins": ("plugins = .\nplugins = nowhere", ":2: plugins: cannot read the folder"),
    "tokens": ("\ntoken-file = nowhere", ":2: token_file: cannot read"),
    "workers": ("\nworkers = 0", ":2: workers: workers, gpu and remote_worker make 0"),
    "mask": ("\ncpu_mask = avx3", ':2: cpu_mask: "avx3" is no CPU feature'),
    "pair": ("\nhttp_key = opd.ini", ":2: http_key: http_cert and http_key go together"),
    "remote": ("\nremote_worker = x", ":2: remote_worker: remote_worker needs remote_cert"),
}


def check(*arguments):
    return run_opd("--check-config", *arguments)


def run_opd(*arguments):
    command = [prefix() / "bin/opd", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert not SANITIZER_REPORT.search(done.stderr)
    return done


@pytest.mark.parametrize("name", SAME)
def test_a_file_reads_the_same_however_it_was_saved(serve, tmp_path, name):
    (tmp_path / "opd.ini").write_bytes(SAME[name])
    limits = serve(flags=["--config", tmp_path / "opd.ini"]).client.call("describe")["limits"]
    assert (limits["max_batch"], limits["max_message_bytes"]) == (7, 2 << 20)


def test_flags_outrank_the_file_wherever_they_stand(serve, tmp_path):
    (tmp_path / "opd.ini").write_text(
        f"max_batch = 7\nmax_queue = 5\nmax_in_flight = 9\nlisten = ipc://{tmp_path}/unused"
    )
    daemon = serve(flags=["--max-batch", 3, "--config", tmp_path / "opd.ini", "--max-queue", 4])
    limits = daemon.client.call("describe")["limits"]
    assert [limits[key] for key in ("max_batch", "max_queue", "max_in_flight")] == [3, 4, 9]
    assert daemon.log.count("listening on") == 1


@pytest.mark.parametrize("name", BAD)
def test_a_fault_names_the_file_and_the_line(tmp_path, name):
    text, message = BAD[name]
    (tmp_path / "opd.ini").write_text(text)
    done = check("--threads", 1, "--config", tmp_path / "opd.ini")
    assert done.returncode == 2
    assert f"{tmp_path}/opd.ini{message}" in done.stderr


@pytest.mark.parametrize("run", [check, run_opd])
@pytest.mark.parametrize("name", LATE)
def test_a_fault_that_shows_after_the_file_is_read_does_too(tmp_path, name, run):
    text, message = LATE[name]
    (tmp_path / "opd.ini").write_text(text)
    done = run("--config", tmp_path / "opd.ini")
    assert done.returncode == (1 if "cannot read" in message else 2)
    assert f"{tmp_path}/opd.ini{message}" in done.stderr
    assert " --" not in done.stderr


def test_a_flag_that_outranks_the_file_takes_the_blame(tmp_path):
    (tmp_path / "opd.ini").write_text("models = .")
    done = check("--config", tmp_path / "opd.ini", "--models", tmp_path / "absent")
    assert "--models: cannot read" in done.stderr
    assert "opd.ini" not in done.stderr


def test_the_case_of_a_scheme_does_not_matter(serve):
    assert "listening on tcp://127.0.0.1" in serve(flags=["--listen", "TCP://127.0.0.1:0"]).log


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("state_dir = state\nlisten = IPC:///nowhere/socket", "listen"),
        ("listen = tcp://127.0.0.1:0\nstate_dir = /proc/nowhere/state", "state_dir"),
        ("listen = tcp://127.0.0.1:0\nstate_dir = opd.ini/state", "state_dir"),
    ],
)
def test_the_check_warns_of_a_folder_that_would_stop_the_daemon(tmp_path, text, key):
    (tmp_path / "opd.ini").write_text(text)
    checked, started = (run("--config", tmp_path / "opd.ini") for run in (check, run_opd))
    assert (checked.returncode, started.returncode) == (0, 1)
    assert checked.stderr.count("cannot write in") == 1
    assert f"opd.ini:2: {key}: cannot write in" in checked.stderr
    assert f"opd.ini:2: {key}: cannot" in started.stderr


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "opd.ini").write_text("models = here")
    assert f"{tmp_path}/here: No such file" in check("--config", tmp_path / "opd.ini").stderr
    (tmp_path / "here").mkdir()
    assert check("--config", tmp_path / "opd.ini").stdout == "The settings are valid.\n"


def test_the_check_reports_every_fault(tmp_path):
    (tmp_path / "a.ini").write_text("max_batch = 0")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/config.ini").write_text("\nwarmup_shapes = 1x3x*x8")
    (tmp_path / "tokens").write_text("# none\n")
    done = check("--models", tmp_path, "--listen", "x", "--admin-token-file", tmp_path / "tokens")
    assert (done.returncode, done.stdout) == (2, "")
    for words in ("a.ini:1: max_batch", "config.ini:2: warmup", "listen on x", "holds no token"):
        assert words in done.stderr


def test_the_check_leaves_a_running_daemon_alone(serve):
    daemon = serve({"echo": echo_model()})
    assert check("--listen", daemon.url, "--models", daemon.models).returncode == 0
    assert daemon.connect().call("health")["ready"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--http-cert", __file__], "--http-cert and --http-key go together"),
        (["--http-cert", __file__, "--http-key", __file__], "--http-cert needs --http"),
        (["--remote-worker", "tls+tcp://127.0.0.1:1"], "needs --remote-cert"),
    ],
)
def test_flags_that_need_each_other(flags, message):
    assert message in check(*flags).stderr


@pytest.mark.parametrize("flag", ["--listen=tcp://", "--http="])
def test_listening_beyond_loopback_needs_tokens_or_consent(tmp_path, flag):
    (tmp_path / "tokens").write_text("x" * 32)
    for host in ("*", "0.0.0.0", "[::]", "192.0.2.1", "[::ffff:192.0.2.1]"):
        assert "give --token-file, or --allow-anonymous" in check(f"{flag}{host}:1").stderr
    for host in ("127.8.8.8", "[::1]", "[::ffff:127.0.0.1]"):
        assert check(f"{flag}{host}:1").returncode == 0
    assert check(f"{flag}*:1", "--admin-token-file", tmp_path / "tokens").returncode == 1
    assert check(f"{flag}*:1", "--token-file", tmp_path / "tokens").returncode == 0
    assert check(f"{flag}*:1", "--allow-anonymous").returncode == 0
