"""The commands that run a fused model."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import nmsfuse
from nmsfuse import files
from nmsfuse.choices import Precision
from nmsfuse.cli import options
from nmsfuse.cli.options import AsJson, Engine, FusedModel, Images
from nmsfuse.cli.output import BAD_INPUT, FAILED_CHECK, complain, progress, say, say_json
from nmsfuse.errors import InputError

_FAULTS_SHOWN = 10


def verify(
    fused: Annotated[
        Path, typer.Argument(help="A fused model, an optimised copy of one, or a built engine.")
    ],
    images: Images = None,
    engine: Engine = "cpu",
    original: Annotated[
        Path | None,
        typer.Option(help="The fused model that it was made from, or the bare detector."),
    ] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(help="The end-to-end tolerances. Default: by the model's types."),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Also write the check, for --replay.")] = None,
    replay: Annotated[
        Path | None, typer.Option(help="Repeat a saved check. Needs no torch.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Check a fused model against its original detector and the reference NMS."""
    if replay and (images or save or original or precision):
        raise InputError(
            "--replay brings its own inputs: leave images, --save, --original and --precision out"
        )
    if replay:
        report = nmsfuse.replay(fused, replay, engine=engine)
    else:
        report = nmsfuse.verify(
            fused,
            images or (),
            engine=engine,
            original=original,
            precision=precision,
            save=save,
            progress=progress,
        )
    if as_json:
        say_json({"ok": report.ok, **asdict(report)})
    elif report.ok:
        inexact = f"; {report.not_exact} said that they were not exact" * bool(report.not_exact)
        say(
            f"passed on {report.engine}: {report.detections:,} detections in "
            f"{report.images:,} inputs, {report.near_ties} near-ties{inexact}"
        )
    else:
        for fault in report.faults[:_FAULTS_SHOWN]:
            say(fault)
        say(f"FAILED on {report.engine}: {len(report.faults)} of {report.images} inputs differ")
    for note in () if as_json else report.notes:
        say(note)
    return 0 if report.ok else FAILED_CHECK


def detect(
    fused: FusedModel,
    images: Annotated[list[Path], typer.Argument(help="Images, or folders of them.")],
    output: Annotated[Path, options.output("The folder for detections.json and the images.")],
    engine: Engine = "cpu",
    compare: Annotated[
        bool, typer.Option("--compare", help="Draw the candidates beside them.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Run a fused model on images, and write its detections as JSON and drawn."""
    from nmsfuse.exporters.fused import load_fused
    from nmsfuse.images import drawing
    from nmsfuse.images import files as image_files
    from nmsfuse.runtime.detect import CandidateFinder, Predictor

    paths = image_files.find_images(images)
    loaded = load_fused(fused)
    predictor = Predictor(loaded, engine)
    finder = CandidateFinder(loaded, engine) if compare else None
    results: list[dict[str, Any]] = []
    stems = Counter[str]()
    for path in progress(paths, "detecting"):
        try:
            image = image_files.read_image(path)
        except InputError as error:
            complain(str(error))
            continue
        found = predictor(image)
        if finder:
            drawn = drawing.before_and_after(image, finder(image), found)
        else:
            drawn = drawing.draw(image, found)
        stems[path.stem.lower()] += 1
        repeat = stems[path.stem.lower()]
        suffix = ".jpg" if path.suffix.lower() in (".jpg", ".jpeg") else ".png"
        target = output / f"{path.stem}{image_files.DRAWN}{f'-{repeat}' * (repeat > 1)}{suffix}"
        with files.replacing(target, "an image") as file:
            drawn.save(file, "jpeg" if suffix == ".jpg" else "png", quality=92, compress_level=1)
        entry = {"image": str(path), "width": image.width, "height": image.height}
        results.append(
            entry | {"drawn": target.name, "detections": drawing.as_json(found, image.size)}
        )
    if results:
        files.write(output / "detections.json", json.dumps(results) + "\n")
    if as_json:
        say_json(results)
    elif results:
        total = sum(len(entry["detections"]) for entry in results)
        where = target if len(results) == 1 else output
        say(f"{total:,} detections in {len(results):,} of {len(paths):,} images: see {where}")
    return 0 if len(results) == len(paths) else BAD_INPUT
