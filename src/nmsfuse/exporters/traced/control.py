"""Control flow that runs as plain Python, and exports as Loop and If."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

State = TypeVar("State")


def repeat(
    goes_on: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    rounds: int | None = None,
) -> State:
    """Step while `goes_on` holds for any image, or exactly `rounds` times with no loop."""
    if rounds is not None:
        for _ in range(rounds):
            state = step(state)
        return state
    if not torch.compiler.is_compiling():
        while goes_on(state).any():
            state = step(state)
        return state
    leaves, structure = pytree.tree_flatten(state)
    final = torch.while_loop(
        lambda *now: any_of(goes_on(pytree.tree_unflatten(now, structure))),
        lambda *now: _fresh(step(pytree.tree_unflatten(now, structure))),
        _fresh(leaves),
    )
    return pytree.tree_unflatten(final, structure)


def replace_if(holds: Tensor, make: Callable[[], State], otherwise: State) -> State:
    """`make()` if `holds` for any image. It costs nothing where that is not so."""
    if not torch.compiler.is_compiling():
        return make() if holds.any() else otherwise
    leaves, structure = pytree.tree_flatten(otherwise)
    chosen = torch.cond(any_of(holds), lambda: _fresh(make()), lambda: _fresh(leaves))
    return pytree.tree_unflatten(chosen, structure)


def any_of(flags: Tensor) -> Tensor:
    """TensorRT cannot reduce booleans."""
    return flags.int().max() > 0


def _fresh(state: object) -> tuple[Tensor, ...]:
    """PyTorch wants a branch's or a body's results to alias nothing. The copies export as none."""
    leaves = pytree.tree_leaves(state)
    return tuple(leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves)
