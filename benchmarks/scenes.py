"""Generated lists of boxes. Each function takes a size and a seed, and gives boxes and scores."""

import numpy as np

from nmsfuse.arrays import Array

Scene = tuple[Array, Array]


def crowd(
    size: int, seed: int, each: int = 20, sides: tuple[int, int] = (20, 60), rotated: bool = False
) -> Scene:
    """`each` jittered boxes for every object, at a density that does not change with the size."""
    rng = np.random.default_rng(seed)
    objects = max(size // each, 1)
    owner = rng.integers(objects, size=size)
    scale = np.exp(rng.uniform(*np.log(sides), (objects, 1)))
    extents = (scale * rng.uniform(0.8, 1.25, (objects, 2)))[owner]
    centers = rng.uniform(0, 80 * objects**0.5, (objects, 2))[owner]
    centers = centers + rng.normal(0, 0.07, (size, 2)) * extents
    extents = extents * np.exp(rng.normal(0, 0.07, (size, 2)))
    if rotated:
        angles = rng.uniform(-1.5, 1.5, (objects, 1))[owner] + rng.normal(0, 0.05, (size, 1))
        return np.hstack([centers, extents, angles]).astype(np.float32), _scores(size, rng)
    return _corners(centers + sides[1], extents), _scores(size, rng)


def one_cluster(size: int, seed: int) -> Scene:
    rng = np.random.default_rng(seed)
    return _corners(rng.normal(500, 15, (size, 2)), rng.uniform(60, 140, (size, 2))), _scores(
        size, rng
    )


def chain(size: int, seed: int) -> Scene:
    """Each box overlaps only the next, and scores fall along the chain."""
    centers = np.column_stack([np.arange(size) * 3.0 + 5, np.full(size, 5.0 + seed)])
    return _corners(centers, np.full((size, 2), 10.0)), np.linspace(1, 0.01, size, dtype=np.float32)


def _corners(centers: Array, extents: Array) -> Array:
    return np.hstack([centers - extents / 2, centers + extents / 2]).astype(np.float32)


def _scores(size: int, rng: np.random.Generator) -> Array:
    """All different, since the peers break ties in their own ways."""
    return ((rng.permutation(size) + 1) / size).astype(np.float32)


SCENES = {
    "crowd": crowd,
    "sides from 4 to 1,000": lambda size, seed: crowd(size, seed, sides=(4, 1000)),
    "nearly all kept": lambda size, seed: crowd(size, seed, each=1),
    "one cluster": one_cluster,
    "one chain": chain,
}
