"""Whether one image's detections are the reference's, or differ from them only by near-ties."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from nmsfuse.parity.comparator import Difference, Extras, allowances, first_difference
from nmsfuse.parity.identification import UNKNOWN, identify, likely_ids
from nmsfuse.parity.near_ties import CLASS, RANK, Follower, NearTie
from nmsfuse.parity.report import Outcome
from nmsfuse.parity.tolerances import Tolerance
from nmsfuse.reference.candidates import Candidates, find_candidates
from nmsfuse.reference.overlap import overlap
from nmsfuse.reference.pre_nms import NmsInputs
from nmsfuse.reference.referee import Referee
from nmsfuse.reference.suppression import suppress
from nmsfuse.spec import Recipe
from nmsfuse.spec.outputs import Rows

# Each attempt runs the reference again.
_MOST_SUSPECTS = 24
_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class _Attempt:
    referee: Referee
    candidates: Candidates
    ids: torch.Tensor
    expected: Rows
    difference: Difference | None

    @property
    def agreed(self) -> float:
        return self.difference.row if self.difference else np.inf


def compare(
    found: Rows,
    recipe: Recipe,
    inputs: NmsInputs,
    image: int,
    tolerance: Tolerance,
    extras: Extras | None = None,
    follows: bool = True,
) -> Outcome:
    """Any difference that no near-tie explains is a fault, and one is enough. Unless the
    reference `follows` the engine at near-ties, so is any other."""
    with np.errstate(all="ignore"), torch.inference_mode():
        return _Comparison(found, recipe, inputs, image, tolerance, extras).outcome(follows)


@dataclass
class _Comparison:
    found: Rows
    recipe: Recipe
    inputs: NmsInputs
    image: int
    tolerance: Tolerance
    extras: Extras | None

    def outcome(self, follows: bool) -> Outcome:
        best = self._plain
        if best.difference and not follows:
            return Outcome(f"row {best.difference.row} differs")
        if best.difference and self.found.boxes.shape[1:] == best.expected.boxes.shape[1:]:
            best = max(best, self._search(), key=lambda attempt: attempt.agreed)
        if best.difference:
            return Outcome(f"row {best.difference.row}: {self._cause(best)}")
        if self.extras and self.found.masks is not None:
            masked = self.extras.with_masks(best.expected, self.found)
            if wrong := first_difference(self.found, masked, {"masks": self.tolerance.mask}):
                fault = f"row {wrong.row}: {self._name(best.ids[wrong.row])} {wrong.text}"
                return Outcome(fault)
        followed = max(best.referee.followed, 1) if isinstance(best.referee, Follower) else 0
        return Outcome(None, followed, best.expected)

    @functools.cached_property
    def _plain(self) -> _Attempt:
        return self._attempt(Referee())

    @functools.cached_property
    def _found_ids(self) -> torch.Tensor:
        found, reader = self.found, self.inputs.reader(self.image)
        if found.indices is None:
            arguments = self._plain.expected, reader, self.recipe, self.tolerance, self.extras
            return torch.from_numpy(identify(found, *arguments))
        classes = reader.layout.classes
        labels, anchors = found.classes.astype(np.int64), found.indices.astype(np.int64)
        exists = (labels >= 0) & (labels < classes) & (anchors >= 0) & (anchors < reader.anchors)
        return torch.from_numpy(np.where(exists, anchors * classes + labels, UNKNOWN))

    @functools.cached_property
    def _likely_ids(self) -> torch.Tensor:
        reader, ids = self.inputs.reader(self.image), self._found_ids.numpy()
        return torch.from_numpy(likely_ids(self.found, ids, reader, self.recipe, self.tolerance))

    def _search(self) -> _Attempt:
        """Follow the engine at every near-tie. Then reverse single guesses, as long as each one
        explains the first difference that is left."""
        reverse, attempts = frozenset[NearTie](), 0
        best = self._following(reverse)
        while best.difference and attempts < _MOST_ATTEMPTS:
            suspects = (tie for tie in self._suspects(best) if tie not in reverse)
            for tie in itertools.islice(suspects, _MOST_SUSPECTS):
                attempt, attempts = self._following(reverse | {tie}), attempts + 1
                if attempt.agreed > best.agreed:
                    best, reverse = attempt, reverse | {tie}
                    break
            else:
                break
        return best

    def _suspects(self, attempt: _Attempt) -> Iterator[NearTie]:
        """Near-ties of the two candidates that differ, and then of those that overlap them."""
        assert isinstance(attempt.referee, Follower)
        row, pool = int(attempt.agreed), attempt.candidates
        involved = [
            i for ids in (attempt.ids, self._found_ids) for i in ids[row : row + 1].tolist()
        ]
        if self.recipe.keeps_order and self.recipe.vote == "none" and involved[:1] == involved[1:]:
            # The right candidate has a wrong value, which no other candidate has a say in.
            return
        own = pool[torch.isin(pool.ids, torch.tensor(involved, dtype=torch.long))]
        overlaps = torch.zeros(len(pool))
        for box, group in zip(own.boxes, own.groups, strict=True):
            overlaps = overlaps.maximum(
                overlap(box, pool.boxes, self.recipe) * (pool.groups == group)
            )
        least = 0 if self.recipe.decay != "none" else self.recipe.iou / 2
        closest = overlaps.argsort(descending=True)[: int((overlaps > least).sum())]
        ties: dict[int, list[NearTie]] = {}
        for tie in attempt.referee.near_ties():
            ties.setdefault(tie.subject, []).append(tie)
            if tie.by in involved and self.recipe.vote != "none":
                ties.setdefault(tie.by, []).append(tie)
        for subject in dict.fromkeys([*involved, *pool.ids[closest].tolist()]):
            yield from dict.fromkeys(ties.get(subject, ()))
            if subject != UNKNOWN and self.tolerance.score:
                yield from self._rivalries(subject, pool)

    def _rivalries(self, subject: int, pool: Candidates) -> Iterator[NearTie]:
        if subject in self._likely_ids:
            yield NearTie(CLASS, -1, subject)
        own = pool[pool.ids == subject]
        if len(own):
            column = "ranks" if self.recipe.rank == "quality" else "scores"
            values, value = getattr(pool, column), getattr(own, column).numpy()
            is_near = (values - value[0]).abs() <= 2 * self.tolerance.of_scores(value)[0]
            if (is_near & (pool.groups == own.groups)).sum() > 1:
                yield NearTie(RANK, -1, subject)

    def _following(self, reverse: frozenset[NearTie]) -> _Attempt:
        scores = torch.tensor(self.found.scores)
        layout = self.inputs.layout
        return self._attempt(
            Follower(
                self.recipe,
                layout,
                self.tolerance,
                self._found_ids,
                scores,
                self._likely_ids,
                reverse,
            )
        )

    def _attempt(self, referee: Referee) -> _Attempt:
        candidates = find_candidates(self.recipe, *self.inputs, self.image, referee)
        if isinstance(referee, Follower):
            candidates, have_engine_boxes = self._with_engine_boxes(candidates)
            referee.knows(candidates, have_engine_boxes)
        ids, boxes, scores = suppress(candidates, self.recipe, referee)
        anchors, classes = np.divmod(ids.numpy(), self.inputs.layout.classes)
        expected = Rows(boxes.numpy(), scores.numpy(), classes, anchors)
        expected = self.extras.added_to(expected) if self.extras else expected
        original = candidates.scores[torch.searchsorted(candidates.ids, ids)].numpy()
        allowed = allowances(expected, original, self.recipe, self.tolerance)
        difference = first_difference(self.found, expected, allowed)
        return _Attempt(referee, candidates, ids, expected, difference)

    def _with_engine_boxes(self, candidates: Candidates) -> tuple[Candidates, torch.Tensor]:
        """Decoding may round differently, and the contract is about the same decoded boxes."""
        changed = torch.zeros(len(candidates), dtype=torch.bool)
        if self.recipe.vote != "none" or not len(candidates):
            return candidates, changed
        rows = torch.searchsorted(candidates.ids, self._found_ids).clamp(max=len(candidates) - 1)
        own, theirs = candidates.boxes[rows], torch.tensor(self.found.boxes).float()
        allowed = torch.from_numpy(self.tolerance.of_boxes(own.numpy(), self.recipe.geometry))
        same = (candidates.ids[rows] == self._found_ids) & ((own - theirs).abs() <= allowed).all(1)
        changed[rows[same]] = True
        boxes = candidates.boxes.index_put((rows[same],), theirs[same])
        return replace(candidates, boxes=boxes), changed

    def _cause(self, attempt: _Attempt) -> str:
        assert attempt.difference
        (row, column, text), expected = attempt.difference, attempt.ids
        if "shape" in text:
            return f"the detection {text}"
        found = self._found_ids
        got, wanted = found[row : row + 1], expected[row : row + 1]
        is_foreign = len(got) and (got == UNKNOWN or got not in attempt.candidates.ids)
        if len(got) and len(wanted) and (got == wanted or (is_foreign and column != "classes")):
            return f"{self._name(wanted)} {text}"
        classes = self.inputs.layout.classes
        has_one_class = not self.recipe.multi_label
        if column == "classes" and (
            is_foreign or (has_one_class and got // classes == wanted // classes)
        ):
            label = self.found.classes[row]
            return f"the detection has class {label:g}, and should be {self._name(wanted)}"
        if is_foreign:
            label, score = self.found.classes[row], self.found.scores[row]
            return f"no candidate has class {label:g} and score {score:.6g}"
        if len(got) and got in found[:row]:
            return f"{self._name(got)} is listed twice"
        if len(wanted) and wanted not in found:
            score = attempt.expected.scores[row]
            if not len(got) or got in expected or self.found.scores[row] < score:
                return f"{self._name(wanted)}, with score {score:.6g}, is missing"
        if got not in expected:
            return f"{self._name(got)} is kept, and the reference does not keep it"
        return f"{self._name(got)} is out of order: {self._name(wanted)} comes first"

    def _name(self, identity: torch.Tensor) -> str:
        return "anchor {}, class {}".format(*divmod(int(identity), self.inputs.layout.classes))
