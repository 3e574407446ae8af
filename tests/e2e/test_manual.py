"""The man pages and the shell completions, against the programs' own help."""

import os
import pty
import re
import select
import shlex
import subprocess

import pytest

from support.daemon import Daemon, prefix
from support.faults import echo_model

pytestmark = pytest.mark.heavy


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def help_of(program, *command):
    return output(prefix() / "bin" / program, *command, "--help")


def flags_in(text):
    return set(re.findall(r"^ +(?:-., )?(--[a-z0-9-]+)", text, re.MULTILINE))


def commands():
    return re.findall(r"^  ([a-z][a-z-]+) +[A-Z]", help_of("opctl"), re.MULTILINE)


def page(name):
    """The page as plain text. The formatter must have no warning."""
    path = prefix() / f"share/man/man{name[-1]}/{name}"
    return output("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=999n", path)


@pytest.mark.parametrize("program", ["opd", "opd-worker", "opctl"])
def test_a_program_gives_its_version(program):
    assert re.fullmatch(
        rf"{program} \d+\.\d+\.\d+\n", output(prefix() / "bin" / program, "--version")
    )


@pytest.mark.parametrize("program", ["opd", "opd-worker"])
def test_a_page_has_exactly_the_programs_flags(program):
    assert flags_in(page(f"{program}.8")) | {"--help", "--version"} == flags_in(
        help_of(program)
    ) | {"--help", "--version"}


def test_opctls_page_has_every_command_and_flag():
    text = page("opctl.1")
    for command in commands():
        assert re.search(rf"^ +{command}\b", text, re.MULTILINE)
    assert flags_in(text) == flags_in("".join(help_of("opctl", *c) for c in [[], *zip(commands())]))


def test_the_config_page_has_every_key_of_a_model(tmp_path):
    text = page("opd.ini.5")
    files = dict.fromkeys(["model", "input", "output", "task"], "net.ini")
    for section, name in (files | {"step a": "net.pipeline"}).items():
        (tmp_path / name).write_text(f"[{section}]\nunknown = 1")
        command = [prefix() / "bin/opd", "--check-config", "--models", tmp_path]
        refusal = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        for key in re.search(r"the keys.* are: (.*)", refusal)[1].split(", "):
            assert re.search(rf"^ +(\w+, )*{key}\b", text, re.MULTILINE), key


@pytest.fixture(scope="module")
def environment():
    with Daemon({"echo": echo_model(), "$(touch run)": echo_model()}) as daemon:
        yield {"OPD_URL": daemon.url, "PATH": f"{prefix()}/bin:{os.environ['PATH']}"}


COMPLETIONS = {
    "opctl expl": "explain",
    "opctl --json list-m": "list-models",
    "opctl infer ec": "echo",
    "opctl explain --stri": "--strict",
    "opctl explain echo --format colu": "column_major",
    "opd --max-que": "--max-queue",
    "opd-worker --cer": "--cert",
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [*COMPLETIONS.items(), ("opctl infer $", r"\$\(touch\ run\)"), ("opctl infer echo ec", "")],
)
def test_bash_completes(environment, line, expected):
    words = line.split()
    script = f"""
        source {prefix()}/share/bash-completion/completions/{words[0]}
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        _opd_complete {shlex.join([words[0], words[-1], words[-2]])}
        echo "${{COMPREPLY[@]}}"
    """
    assert output("bash", "-c", script, env=environment).strip() == expected


def test_zsh_completes(environment, tmp_path):
    (tmp_path / ".zshrc").write_text(
        f"fpath=({prefix()}/share/zsh/site-functions $fpath); autoload compinit; compinit -uD\n"
        "show() { print -r -- \"<$BUFFER>\"; BUFFER= }; zle -N show; bindkey '^G' show\n"
        "PS1='ready> '\n"
    )
    ours, theirs = pty.openpty()
    environment = environment | {"ZDOTDIR": str(tmp_path), "TERM": "vt100"}
    shell = subprocess.Popen(
        ["zsh", "-di"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        cwd=tmp_path,
        start_new_session=True,
    )

    def read(pattern):
        text = ""
        while not (found := re.search(pattern, text)):
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 4096).decode(errors="replace")
        return found

    try:
        read("ready> ")
        for line, expected in COMPLETIONS.items():
            os.write(ours, f"{line}\t\a".encode())
            assert read(r"<(op.*)>")[1].split()[-1] == expected
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)
