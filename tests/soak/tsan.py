"""The server's end-to-end tests, with opd under TSan."""

from soak.common import run_script


def main() -> None:
    run_script("tests/run", "--tsan")
