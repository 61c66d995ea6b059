"""The result of a parity check."""

from dataclasses import dataclass, field


@dataclass
class Report:
    engine: str
    images: int = 0
    detections: int = 0
    # Decisions within rounding of a threshold or a rival, at which the engine was followed.
    close_calls: int = 0
    # Images for which an unrolled graph said that its rounds or its top_k were too few.
    not_exact: int = 0
    faults: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def problem(self) -> str | None:
        return self.faults[0] if self.faults else None
