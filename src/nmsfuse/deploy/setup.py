"""What was written for a server, and what is left for the user to do."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    written: list[Path]
    commands: list[list[str]]  # to run next, in order
    notes: list[str]

    @classmethod
    def of(cls, folder: Path, commands: list[list[str]], notes: Sequence[str] = ()) -> "Setup":
        return cls(sorted(p for p in folder.rglob("*") if p.is_file()), commands, list(notes))
