"""Converts what a caller passes to a floating-point type that holds it exactly.

float16, float32 and float64 are kept. Other short floats, booleans and bytes become float32, and
everything else float64.
"""

import sys
from typing import Any

import numpy as np

from nmsfuse.arrays import Array
from nmsfuse.errors import InputError

_KEPT_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.float64))
# float64 holds every integer below this, and only some above.
_EXACT_INTEGERS = 2**53


def is_tensor(value: object) -> bool:
    """This does not import torch, which users of arrays need not have."""
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("torch"), "Tensor", ())
    )


def real_array(values: Any) -> Array:
    array = np.asarray(values)
    if array.dtype in _KEPT_TYPES and array.flags.aligned:
        return array
    is_integer = array.dtype.kind in "iu"
    try:
        if array.dtype.kind in "cSUmM":
            raise TypeError
        real = array.astype(np.float64 if array.itemsize > (1 if is_integer else 4) else np.float32)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"boxes and scores must be real numbers, not {array.dtype}") from None
    if is_integer or array.dtype.kind == "O":
        _check_exact(array, real)
    return real


def real_tensor(values: Any, device: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(values, torch.Tensor):
        # torch itself would read a list of floats as float32.
        values = torch.from_numpy(real_array(values).copy())
    tensor = torch.as_tensor(values, device=device).detach()
    if tensor.dtype in (torch.float32, torch.float16, torch.float64):
        return tensor
    if tensor.is_complex():
        raise InputError(f"boxes and scores must be real numbers, not {tensor.dtype}")
    if tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor.float()
    real = tensor.double()
    if tensor.itemsize == 8 and (real.abs() >= _EXACT_INTEGERS).any():
        _check_exact(tensor.cpu().numpy(), real.cpu().numpy())
    return real


def _check_exact(given: Array, real: Array) -> None:
    large = np.abs(real) >= _EXACT_INTEGERS
    # Python compares an int with a float exactly, where NumPy would round the int first.
    for before, after in zip(given[large].tolist(), real[large].tolist(), strict=True):
        if before != after:
            raise InputError(
                f"float64 cannot hold {before} exactly: subtract an offset from the values, or "
                "convert them to float64 yourself to accept the rounding"
            )
