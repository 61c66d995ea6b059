"""Which head a model has: from its metadata, its last nodes and a probe run. It never guesses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nmsfuse.errors import InputError, MisfitError
from nmsfuse.heads import catalog
from nmsfuse.heads.description import Description
from nmsfuse.heads.evidence import Evidence
from nmsfuse.heads.plausibility import Statistics, doubt_about, nonsense_in
from nmsfuse.heads.resolve import resolve
from nmsfuse.spec.head import Head, Task
from nmsfuse.spec.inputs import InputSpec
from nmsfuse.spec.tensors import describe, type_like


@dataclass(frozen=True)
class Recognition:
    head: Head
    reason: str
    # Why each other family whose shapes fit was ruled out.
    ruled_out: Mapping[str, str] = field(default_factory=dict)


def declared_head(
    name: str, description: Description, input_spec: InputSpec, evidence: Evidence
) -> Recognition:
    try:
        head = resolve(name, description, evidence)
        # With no image to look at, the values of a run say nothing.
        if input_spec.image and input_spec.size:
            values = Statistics.of(head, evidence)
            if objection := nonsense_in(head, values, input_spec.size):
                raise MisfitError(objection)
    except MisfitError as error:
        raise InputError(
            f"this model's head is not {name}: {error}. Run nmsfuse inspect to see what fits"
        ) from error
    return Recognition(head, "as declared")


def recognised_head(input_spec: InputSpec, evidence: Evidence, task: Task | None) -> Recognition:
    shapes = ", ".join(f"{n} {describe(type_like(a))}" for n, a in evidence.outputs.items())
    if not (input_spec.image and input_spec.size):
        raise InputError(
            f"the model takes no image, so no run can show what {shapes} is: give --head"
        )
    fitting: dict[str, Head] = {}
    ruled_out: dict[str, str] = {}
    for name, description in catalog.families().items():
        if description.signs.declared_only:
            continue
        try:
            head = resolve(name, catalog.changed(description, {"task": task}, "head"), evidence)
        except MisfitError:
            continue
        values = Statistics.of(head, evidence)
        objection = nonsense_in(head, values, input_spec.size)
        if objection := objection or doubt_about(head, description.signs, values, evidence):
            ruled_out[name] = objection
        elif not any(replace(other, name=name) == head for other in fitting.values()):
            fitting[name] = head

    producer = evidence.producer.lower()
    by_producer = [n for n in fitting if (catalog.families()[n].signs.producer or "?") in producer]
    names = by_producer or list(fitting)
    if len(names) > 1:
        choices = " or ".join(f"--head {name}" for name in names)
        raise InputError(f"{shapes} can be read in {len(names)} ways: settle it with {choices}")
    if not names:
        tried = "".join(f"; not {name}, as {why}" for name, why in ruled_out.items())
        raise InputError(f"no known head fits {shapes}{tried}. Give --head a name or a TOML file")
    ruled_out |= {
        name: f"{evidence.producer} made the file" for name in fitting if name not in names
    }
    reason = "the only family whose shapes fit and whose scores and boxes make sense in a probe run"
    return Recognition(fitting[names[0]], reason, ruled_out)
