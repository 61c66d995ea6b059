"""The result of tuning, as sentences and as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Mapping
from importlib import resources
from typing import Any

from PIL import Image

from nmsfuse.accuracy.tuning import Example, Trial, Tuning
from nmsfuse.errors import require
from nmsfuse.images.drawing import draw
from nmsfuse.images.files import read_image

_UNITS = {"ap": "AP", "f1": "F1"}


def spelled(settings: Mapping[str, Any]) -> str:
    rest = ", ".join(f"{name} {value}" for name, value in settings.items() if name != "method")
    return f"{settings['method']} ({rest})"


def best_of_each_method(tuning: Tuning) -> list[Trial]:
    best: dict[str, Trial] = {}
    for trial in tuning.trials:
        best.setdefault(trial.settings["method"], trial)
    return list(best.values())


def verdict(tuning: Tuning) -> list[str]:
    unit, (before, after), (low, high) = _UNITS[tuning.objective], tuning.held_out, tuning.interval
    best, baseline = spelled(tuning.best.settings), spelled(tuning.baseline.settings)
    return [
        f"Use {best}."
        if tuning.recommends_change
        else f"Keep {baseline}: no other setting is clearly better.",
        f"Of {len(tuning.trials)} settings, {best} did best on {tuning.images[0]} images.",
        f"On the other {tuning.images[1]} it scores {after:.2f} {unit} "
        f"against {before:.2f} for {baseline}: "
        f"{after - before:+.2f}, with a 95% interval of {low:+.2f} to {high:+.2f}.",
    ]


def html_report(tuning: Tuning, model: str, command: str) -> str:
    jinja2 = require("jinja2", extra="eval")
    source = resources.files("nmsfuse.accuracy").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True).render(
        tuning=tuning,
        model=model,
        command=command,
        unit=_UNITS[tuning.objective],
        verdict=verdict(tuning),
        leaders=best_of_each_method(tuning),
        spelled=spelled,
        plot=_plot(tuning),
        examples=[(example, _images(example)) for example in tuning.examples],
    )


def _plot(tuning: Tuning) -> str:
    figure = require("matplotlib.figure", extra="eval").Figure(
        figsize=(9, 4.8), layout="constrained"
    )
    axes, leaders = figure.subplots(), best_of_each_method(tuning)
    for position, leader in enumerate(leaders):
        method = leader.settings["method"]
        own = [trial for trial in tuning.trials if trial.settings["method"] == method]
        points = [trial.seconds * 1e6 for trial in own], [trial.score for trial in own]
        axes.scatter(
            *points, s=22, marker="os^"[position % 3], color=f"C{position % 10}", label=method
        )
    baseline = tuning.baseline.score
    axes.axhline(baseline, color="black", linestyle=":", label="baseline")
    # The worst settings would squeeze all that matters into a line.
    bottom, top = min(tuning.trials[len(tuning.trials) * 3 // 4].score, baseline), tuning.best.score
    margin = max(top - bottom, 0.1) / 15
    axes.set(xscale="log", ylim=(bottom - margin, top + margin), ylabel=_UNITS[tuning.objective])
    axes.set_xlabel("microseconds from candidates to detections, one CPU thread")
    figure.legend(loc="outside right center", frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130)
    return _embedded(content, "png")


def _images(example: Example) -> list[str]:
    image, addresses = read_image(example.sample.path), []
    for found in (example.with_baseline, example.with_best):
        drawn, content = draw(image, found, labels=False), io.BytesIO()
        drawn.thumbnail((800, 800), Image.Resampling.LANCZOS)
        drawn.save(content, "jpeg", quality=88)
        addresses.append(_embedded(content, "jpeg"))
    return addresses


def _embedded(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
