"""Finds the fenced examples of a page of the manual, and runs them in order.

docs/design/testing.md tells how a page marks them.
"""

import contextlib
import io
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.daemon import SANITIZER_REPORT, opctl, wait_until

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^(?:<!-- example: ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.M | re.S)
_ONLY_SHOWN = ("", "text", "json", "yaml", "ini")
_SHELL = ["bash", "-e", "-o", "pipefail", "-c"]


@dataclass(frozen=True)
class Example:
    line: int
    mark: str
    language: str
    text: str


def examples_of(page: Path) -> Iterator[Example]:
    text = page.read_text()
    blocks = list(_BLOCK.finditer(text))
    marks = re.findall(r"(?<!`)<!-- example:", text)
    if sum(block[1] is not None for block in blocks) != len(marks):
        raise AssertionError(f"{page}: a mark is not on the line before a fence")
    for block in blocks:
        yield Example(text.count("\n", 0, block.start(3)), block[1] or "", block[2], block[3])


def shows(printed: str, expected: str) -> bool:
    """Whether the lines come in this order, perhaps among others. "..." matches anything."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    wanted = (" ".join(line.split()).split("...") for line in expected.splitlines() if line)
    patterns = (".*".join(map(re.escape, parts)) for parts in wanted)
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


class Reader:
    """Follows one page, in the current folder and environment.

    `localize` adapts a block's text, and is told whether the block starts a daemon of its own.
    """

    def __init__(self, page: Path, localize: Callable[[str, bool], str]) -> None:
        self._page = page
        self._localize = localize
        self._namespace: dict[str, Any] = {"__name__": "__main__"}
        self._printed = ""

    def follow(self) -> None:
        for example in examples_of(self._page):
            try:
                self._take(example)
            except BaseException as error:
                error.add_note(f"in the example at {self._page}:{example.line}")
                raise

    def _take(self, example: Example) -> None:
        text = self._localize(example.text, example.mark == "serves")
        match example.mark.split(), example.language:
            case ["file", name], _:
                Path(name).write_text(text)
            case ["output"], _:
                assert shows(self._printed, text), f"it printed:\n{self._printed}"
            case ["tested", "by", *tests], _ if tests:
                assert all((ROOT / test.rstrip(",")).exists() for test in tests), "no such test"
            case ["serves"], "sh":
                self._serve(text)
            case [] | ["fails"], "sh":
                self._run_shell(text, fails=bool(example.mark))
            case [], "python":
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(compile("\n" * example.line + text, self._page, "exec"), self._namespace)
                self._printed = printed.getvalue()
            case mark, language:
                assert not mark and language in _ONLY_SHOWN, "nothing runs this block"

    def _finish(self, shell: subprocess.Popen[str]) -> None:
        """Waits until all that the block started has closed its output."""
        try:
            self._printed = shell.communicate(timeout=120)[0]
        except BaseException:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
        assert not SANITIZER_REPORT.search(self._printed), self._printed

    @staticmethod
    def _start(text: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*_SHELL, text],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def _run_shell(self, text: str, fails: bool) -> None:
        shell = self._start(text)
        self._finish(shell)
        assert bool(shell.returncode) == fails, f"status {shell.returncode}:\n{self._printed}"

    def _serve(self, text: str) -> None:
        named = re.search(r"--listen (\S+)", text)
        url = named[1] if named else f"ipc://{os.environ['XDG_RUNTIME_DIR']}/opd/opd.sock"
        shell = self._start(text)

        def answers() -> bool:
            done = opctl("--url", url, "--json", "status", check=False)
            return done.returncode == 0 or "permission_denied" in done.stdout

        try:
            wait_until(lambda: shell.poll() is not None or answers())
        finally:
            stayed = shell.poll() is None
            if stayed:
                os.killpg(shell.pid, signal.SIGTERM)
            self._finish(shell)
        assert stayed, f"it did not stay up:\n{self._printed}"
