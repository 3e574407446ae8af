"""Exports a classifier, detector, segmenter or embedding model from the Hugging Face hub.

It writes NAME.onnx, whose batch axis is free; NAME.ini, which says how the model takes images and
what its outputs mean; and NAME.labels, which has one class a line. It writes nothing unless they
agree with the source model.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tools.exporters import EXPORTERS, write_onnx
from tools.folder import check_name, install, locked, refuse_versions
from tools.package import package, source_of
from tools.settings import POSTPROCESSES, TASKS, labels_text, settings_text

if TYPE_CHECKING:
    from tools.check import Trial


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/python -m tools.export", description=__doc__)
    parser.add_argument("repository", help="timm/resnet50.a1_in1k, facebook/detr-resnet-50...")
    parser.add_argument("folder", type=Path, help="the models folder; made if need be")
    parser.add_argument("--name", help="the model's name (default: resnet50 for the first above)")
    parser.add_argument(
        "--replace", action="store_true", help="take the name from another model, kept as .old"
    )
    parser.add_argument("--task", choices=TASKS, help="default: what the model's head is for")
    parser.add_argument(
        "--postprocess", choices=POSTPROCESSES, help="default: what the model's config implies"
    )
    parser.add_argument(
        "--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="default: %(default)s"
    )
    parser.add_argument("--free-size", action="store_true", help="free height and width too")
    return parser.parse_args(words)


def refuse_other_model(model: Path, repository: str, trials: "list[Trial]") -> None:
    """A file that does not say where it came from is known by its answers."""
    from tools.check import find_disagreement

    if not os.path.lexists(model):
        return
    source = source_of(model)
    if source != repository and (source or find_disagreement(model, trials)):
        raise ValueError(
            f"{model} is {f'the export of {source!r}' if source else 'another model'}; "
            "choose another name with --name, or take this one with --replace"
        )


def export(arguments: argparse.Namespace) -> None:
    repository, folder = arguments.repository, arguments.folder
    name = arguments.name or repository.rpartition("/")[2].partition(".")[0]
    check_name(name)
    refuse_versions(folder, name)

    # These import torch, which --help and the refusals above need not wait for.
    from tools.check import check_settings, find_disagreement, make_trials
    from tools.hub import load_model

    source = load_model(repository, arguments.task)
    keys = dict(source.keys)
    if arguments.postprocess:
        if source.task != "classify":
            raise ValueError(f"--postprocess is for classifiers, and its task is {source.task}")
        keys["postprocess"] = arguments.postprocess
    texts = {}
    if source.labels:
        keys["labels"] = f"{name}.labels"
        texts[keys["labels"]] = labels_text(source.labels)
    texts[f"{name}.ini"] = settings_text(source.preprocessing, source.task, keys)
    free_size = arguments.free_size or not source.preprocessing.size
    samples = check_settings(source)
    trials = make_trials(source, samples, free_size)

    with (
        locked(folder),
        tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch,
        tempfile.TemporaryDirectory(dir=folder, prefix=".") as staged,
    ):
        exported, model = Path(scratch, "model.onnx"), Path(staged, f"{name}.onnx")
        if not arguments.replace:
            refuse_other_model(folder / model.name, repository, trials)
        write_onnx(
            source.module,
            samples[0].shape,
            exported,
            arguments.exporter,
            free_size,
            [*source.outputs],
        )
        package(exported, model, repository)
        if cause := find_disagreement(model, trials):
            raise ValueError(f"the {arguments.exporter} exporter's file disagrees with it: {cause}")
        for file, text in texts.items():
            Path(staged, file).write_text(text, encoding="utf-8")
        install(Path(staged), folder, name)


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    try:
        export(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"cannot export {arguments.repository}: {error}")


if __name__ == "__main__":
    main()
