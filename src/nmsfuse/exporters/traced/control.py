"""Control flow that runs as plain Python, and exports as Loop and If.

A state is any nest of tuples of tensors. A part that a method does not need is None.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

State = TypeVar("State")


def repeat(
    continues: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    rounds: int | None = None,
) -> State:
    """Step while `continues` holds for any image, or exactly `rounds` times with no loop."""
    if rounds is not None:
        for _ in range(rounds):
            state = step(state)
        return state
    if not torch.compiler.is_compiling():
        while continues(state).any():
            state = step(state)
        return state
    final = _traced(
        torch.while_loop,
        lambda *now: any_of(continues(_like(state, now))),
        lambda *now: _fresh(step(_like(state, now))),
        _fresh(state),
    )
    return _like(state, final)


def replace_if(holds: Tensor, make: Callable[[], State], otherwise: State) -> State:
    """Return `make()` if `holds` is true for any image. Otherwise `make` is not run."""
    if not torch.compiler.is_compiling():
        return make() if holds.any() else otherwise
    branches = (lambda: _fresh(make())), (lambda: _fresh(otherwise))
    return _like(otherwise, _traced(torch.cond, any_of(holds), *branches))


def any_of(flags: Tensor) -> Tensor:
    """TensorRT cannot reduce booleans."""
    return flags.int().max() > 0


def _traced(operator: Callable[..., Any], *arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return operator(*arguments)
    # Python floats would otherwise become float64 tensors of the body, and fixed sizes would
    # become symbols, which do not broadcast.
    fixed: dict[str, Any] = {"assume_static_by_default": True, "automatic_dynamic_shapes": False}
    with torch._dynamo.config.patch(specialize_float=True, **fixed):
        return operator(*arguments)


def _fresh(state: object) -> tuple[Tensor, ...]:
    """PyTorch forbids a branch or a body to return aliases. The copies add no ONNX node."""
    leaves = [leaf for leaf in pytree.tree_leaves(state) if leaf is not None]
    return tuple(leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves)


def _like(state: State, tensors: Sequence[Tensor]) -> State:
    remaining = iter(tensors)
    return pytree.tree_map(lambda leaf: None if leaf is None else next(remaining), state)
