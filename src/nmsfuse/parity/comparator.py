"""Whether an engine's detections are the reference's, on the same raw tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from nmsfuse.arrays import Array, Arrays
from nmsfuse.parity.near_ties import ORDER, Call, Follower, has_computed_scores, tolerance_of
from nmsfuse.reference.candidates import Candidates, find_candidates
from nmsfuse.reference.reader import as_tensors
from nmsfuse.reference.suppression import Survivors, suppress
from nmsfuse.spec import Detections, Layout, Recipe

_MOST_TRIES = 40


class Outcome(NamedTuple):
    fault: str | None
    close_calls: int = 0  # decisions at which the reference followed the engine


@dataclass(frozen=True)
class _Attempt:
    referee: Follower
    candidates: Candidates
    expected: Survivors
    agreed: int  # rows before the first that differs
    fault: str | None


def compare(
    recipe: Recipe, layout: Layout, tensors: Arrays, detections: Detections[Array], image: int
) -> Outcome:
    """One image of a batch. Any difference but a close call is a fault, and one is enough."""
    count = int(detections.count[image, 0])
    if not 0 <= count <= recipe.max_det or detections.scores.shape[1] != recipe.max_det:
        return Outcome(f"the count is {count}, of {detections.scores.shape[1]} rows")
    rows = {name: values[image] for name, values in vars(detections).items() if name != "count"}
    for name, values in rows.items():
        spare = values[count:].reshape(recipe.max_det - count, values[0].size)
        if (dirty := (spare != -(name == "indices")).any(axis=1)).any():
            return Outcome(f"row {count + dirty.argmax()}: the padding of {name} is not clean")
    ids = rows["indices"][:count].astype(np.int64) * layout.classes + rows["classes"][:count]
    if (unknown := (rows["classes"] < 0) | (rows["classes"] >= layout.classes)).any():
        return Outcome(f"row {unknown.argmax()}: there is no class {rows['classes'][unknown][0]}")
    found = Survivors(
        *(torch.tensor(v) for v in (ids, rows["boxes"][:count], rows["scores"][:count]))
    )
    return _Comparison(recipe, layout, tensors, image, found).outcome()


class _Comparison:
    def __init__(
        self, recipe: Recipe, layout: Layout, tensors: Arrays, image: int, found: Survivors
    ) -> None:
        self._recipe, self._layout, self._image, self._found = recipe, layout, image, found
        self._tensors = as_tensors({name: tensors[name] for name in layout.inputs})

    def outcome(self) -> Outcome:
        """Reverse a close call only if that explains the first difference, and go on from there."""
        calls: frozenset[Call] = frozenset()
        best = self._attempt(calls)
        while best.fault:
            for call in self._suspects(best, calls):
                attempt = self._attempt(calls | {call})
                if call in attempt.referee.followed and (
                    attempt.agreed > best.agreed or not attempt.fault
                ):
                    best, calls = attempt, calls | {call}
                    break
            else:
                break
        return Outcome(best.fault, len(calls))

    def _suspects(self, attempt: _Attempt, tried: frozenset[Call]) -> Iterator[Call]:
        row = attempt.agreed
        involved = [
            int(side.ids[row]) for side in (attempt.expected, self._found) if row < len(side.ids)
        ]
        if len(set(involved)) == 2:
            yield Call(ORDER, *involved)
        close = [call for call in attempt.referee.close if call not in tried]
        close.sort(key=lambda call: call.subject not in involved and call.other not in involved)
        yield from close[:_MOST_TRIES]

    def _attempt(self, calls: frozenset[Call]) -> _Attempt:
        referee = Follower(self._recipe, self._layout, calls)
        candidates = find_candidates(
            self._recipe, self._layout, self._tensors, self._image, referee
        )
        referee.candidates = candidates = self._with_engine_boxes(candidates)
        expected = suppress(candidates, self._recipe, referee)
        return _Attempt(
            referee, candidates, expected, *self._first_difference(expected, candidates)
        )

    def _with_engine_boxes(self, candidates: Candidates) -> Candidates:
        """Decoding may round differently, and the contract is about the same decoded boxes."""
        if not self._layout.priors or self._recipe.vote != "none" or not len(candidates):
            return candidates
        rows = torch.searchsorted(candidates.ids, self._found.ids).clamp(max=len(candidates) - 1)
        same = (candidates.ids[rows] == self._found.ids) & self._boxes_agree(
            self._found.boxes, candidates.boxes[rows]
        )
        return replace(
            candidates, boxes=candidates.boxes.index_put((rows[same],), self._found.boxes[same])
        )

    def _boxes_agree(self, found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        scale = expected.abs().amax(dim=1, keepdim=True).expand_as(expected).clone()
        if self._recipe.geometry in ("rotated", "box3d"):
            scale[:, -1] = expected[:, -1].abs().clamp(min=1)
        return ((found - expected).abs() <= 1e-5 * scale).all(dim=1)

    def _first_difference(
        self, expected: Survivors, candidates: Candidates
    ) -> tuple[int, str | None]:
        found, shared = self._found, min(len(expected.ids), len(self._found.ids))
        same_id = found.ids[:shared] == expected.ids[:shared]
        same_box = self._boxes_agree(found.boxes[:shared], expected.boxes[:shared])
        allowed = 1e-5 * has_computed_scores(self._layout) * expected.scores[:shared]
        if self._recipe.decay != "none":
            # A decay's slope is a few times the overlap's own error.
            original = candidates.scores[torch.searchsorted(candidates.ids, expected.ids[:shared])]
            allowed = max(tolerance_of(self._recipe), 1e-4) * original
        same_score = (found.scores[:shared] - expected.scores[:shared]).abs() <= allowed
        row = int(
            torch.cat([same_id & same_box & same_score, torch.tensor([False])]).int().argmin()
        )
        if row == len(expected.ids) == len(found.ids):
            return row, None
        if row < shared and same_id[row]:
            part, ours, theirs = (
                ("box", expected.boxes, found.boxes)
                if same_score[row]
                else ("score", expected.scores, found.scores)
            )
            cause = f"has {part} {theirs[row].numpy()!s}, and should have {ours[row].numpy()!s}"
            return row, f"row {row}: {self._name(found.ids[row])} {cause}"
        return row, f"row {row}: {self._cause(row, expected, candidates)}"

    def _cause(self, row: int, expected: Survivors, candidates: Candidates) -> str:
        got, wanted = self._found.ids[row : row + 1], expected.ids[row : row + 1]
        classes = self._layout.classes
        if (
            len(got)
            and len(wanted)
            and got // classes == wanted // classes
            and got not in expected.ids
        ):
            return f"{self._name(got)} should have class {int(wanted) % classes}"
        if len(got) and got in self._found.ids[:row]:
            return f"{self._name(got)} is listed twice"
        if len(got) and got not in candidates.ids:
            return f"{self._name(got)} is no candidate"
        if len(wanted) and wanted not in self._found.ids and (not len(got) or got in expected.ids):
            return f"{self._name(wanted)}, with score {expected.scores[row]:.6g}, is missing"
        if got not in expected.ids:
            return f"{self._name(got)} is kept, and the reference does not keep it"
        return f"{self._name(got)} is out of order: {self._name(wanted)} comes first"

    def _name(self, identity: torch.Tensor) -> str:
        return "anchor {}, class {}".format(*divmod(int(identity), self._layout.classes))
