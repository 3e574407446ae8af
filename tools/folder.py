"""Puts a model's files into a models folder, which a daemon may be reading, and loses none."""

import fcntl
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOST_NAME_BYTES = 180
"""What a line of the settings leaves for the name of the labels."""


def check_name(name: str) -> None:
    """opd must find NAME.onnx, and read `labels = NAME.labels` as it was written."""
    unfit = re.search(r"^$|^[. ]|[/\\]|(^| )[#;]|  ", name) or not name.isprintable()
    if unfit or len(name.encode()) > MOST_NAME_BYTES:
        raise ValueError(f"{name!r} cannot name a model; choose another name with --name")


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Exports into one folder take turns, or two could both find a name free."""
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def refuse_versions(folder: Path, name: str) -> None:
    """NAME.onnx would join the versions in NAME/, and NAME.ini would apply to them all."""
    for pattern in ("[0-9]*/model.onnx", "config.ini", "config.pbtxt"):
        for path in (folder / name).glob(pattern):
            raise ValueError(f"{path} has the name {name}; choose another with --name")


def _refuse_shared(labels: Path) -> None:
    """Settings that were copied or renamed still name the labels of the original."""
    mention = re.compile(rf"""^[^#;]*[=:/"'\s]{re.escape(labels.name)}\b""", re.MULTILINE)
    for path in [*labels.parent.glob("[!.]*.ini"), *labels.parent.glob("[!.]*/config.ini")]:
        is_other = path != labels.with_suffix(".ini") and path.is_file()
        if is_other and mention.search(path.read_text(errors="replace")):
            raise ValueError(f"{path} uses {labels.name} too; choose another name with --name")


def _unused_suffix(paths: list[Path]) -> str:
    """One suffix for all, which shows that they belong together."""
    suffixes = itertools.chain([".old"], (f".old.{number}" for number in itertools.count(2)))
    return next(s for s in suffixes if not any(os.path.lexists(f"{p}{s}") for p in paths))


def install(staged: Path, folder: Path, name: str) -> None:
    """Moves the files of `staged`, a hidden folder on the same file system, into `folder`.

    An earlier model leaves first and the new one comes last, so no model ever lies beside the
    settings of another, even if this is cut short. The watch does not act on so brief a gap.
    """
    labels, settings, model = own = [folder / f"{name}.{end}" for end in ("labels", "ini", "onnx")]
    changed = []
    for file in staged.iterdir():
        target = folder / file.name
        if target.is_file() and filecmp.cmp(file, target, shallow=False):
            print("unchanged", target)
            continue
        with _opened(file) as descriptor:
            os.fsync(descriptor)
        changed.append(target)
    changed.sort(key=lambda target: (target == model, target == settings))
    replaced = [target for target in changed if os.path.lexists(target)]
    if labels in replaced:
        _refuse_shared(labels)

    suffix = _unused_suffix([*own, *replaced])
    for target in replaced:
        if target == model:
            target.rename(f"{target}{suffix}")
        else:
            shutil.copy2(target, f"{target}{suffix}", follow_symlinks=False)
    for target in changed:
        (staged / target.name).replace(target)
    for target in changed:
        earlier = f", and kept the earlier file as {target}{suffix}" * (target in replaced)
        print(f"wrote {target}{earlier}")
