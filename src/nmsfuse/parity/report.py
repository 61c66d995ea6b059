"""The result of a parity check."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nmsfuse.spec.outputs import Rows


class Outcome(NamedTuple):
    """Of comparing one image. It is empty if an unrolled graph said that it was not exact."""

    fault: str | None = None
    near_ties: int = 0
    expected: Rows | None = None  # once the reference has followed the engine at near-ties

    def then(self, other: "Outcome") -> "Outcome":
        """Of both comparisons of one image."""
        expected = other.expected if self.expected is None else self.expected
        return Outcome(self.fault or other.fault, self.near_ties + other.near_ties, expected)


@dataclass
class Report:
    engine: str
    # Real and generated images and synthetic scenes, and the detections that were compared in them.
    images: int = 0
    detections: int = 0
    # Decisions within rounding of a threshold or a rival, at which the engine was followed.
    near_ties: int = 0
    # Images for which an unrolled graph said that its rounds or its top_k were too few.
    not_exact: int = 0
    faults: list[str] = field(default_factory=list)
    # What could not be checked, and why.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def problem(self) -> str | None:
        return self.faults[0] if self.faults else None

    def add(self, name: str, outcome: Outcome) -> None:
        self.images += 1
        self.near_ties += outcome.near_ties
        if outcome.fault:
            self.faults.append(f"{name}: {outcome.fault}")
        elif outcome.expected is None:
            self.not_exact += 1
        else:
            self.detections += len(outcome.expected)
