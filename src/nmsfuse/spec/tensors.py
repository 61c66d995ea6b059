"""The type and shape of a tensor."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nmsfuse.arrays import Array


class TensorType(NamedTuple):
    """A tensor's NumPy dtype name and shape. A string is a dynamic axis; equal names are equal."""

    dtype: str
    shape: tuple[int | str, ...]


def type_like(array: "Array") -> TensorType:
    return TensorType(array.dtype.name, array.shape)


def describe(tensor: TensorType) -> str:
    return f"{tensor.dtype} [{','.join(map(str, tensor.shape))}]"
