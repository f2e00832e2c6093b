"""Approximate nearest neighbours among rows of bytes, in n log n time.

A forest of random projection trees. Each split is at the median, so a dense cluster, such as the
photos of one rig, is divided as finely as the rest. scikit-learn's trees are exact, and take
quadratic time in this many dimensions.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 4  # kept for each row

_TREES, _LEAF_SIZE = 8, 256
_DRAWN = 64  # rows at each end of a direction: two alone may differ in a few pixels only
_BLOCK = 4096  # rows held as floats at once
_NONE = np.iinfo(np.int64).max


def nearest_pairs(rows: NDArray[np.uint8], rms: float) -> NDArray[np.int64]:
    """Sorted pairs (i, j), i < j, of each row and its nearest ones that are at most `rms` away.

    For rows of up to 256 values every sum is exact in float32, so all machines find the same pairs.
    """
    count, width = rows.shape
    # A neighbour is stored as squared distance * count + index, which sorts by distance.
    nearest = np.full((count, NEIGHBOURS), _NONE)
    rng = np.random.default_rng(0)
    for _ in range(_TREES if count > _LEAF_SIZE else 1):
        for leaf in _leaves(rows, np.arange(count), rng):
            found = _nearest_in_leaf(rows, leaf, width * rms**2)
            both = np.sort(np.hstack([nearest[leaf], found]))
            both[:, 1:][both[:, 1:] == both[:, :-1]] = _NONE  # known from an earlier tree
            nearest[leaf] = np.sort(both)[:, :NEIGHBOURS]
    one, slots = np.nonzero(nearest != _NONE)
    other = nearest[one, slots] % count
    keys = np.unique(np.minimum(one, other) * count + np.maximum(one, other))
    return np.stack(np.divmod(keys, count), 1)


def _leaves(
    rows: NDArray[np.uint8], node: NDArray[np.int64], rng: np.random.Generator
) -> Iterator[NDArray[np.int64]]:
    """Halve the node's rows along a random direction in which they vary, until few are left."""
    if len(node) <= _LEAF_SIZE:
        yield node
        return
    one, other = rows[node[rng.integers(len(node), size=(2, _DRAWN))]].sum(1, dtype=np.int64)
    direction = (255 * (one - other) // max(1, np.abs(one - other).max())).astype(np.float32)
    blocks = (rows[node[at : at + _BLOCK]] for at in range(0, len(node), _BLOCK))
    projections = np.concatenate([block.astype(np.float32) @ direction for block in blocks])
    keys = projections.astype(np.int64) * len(rows) + node  # the index breaks ties
    is_low = keys < np.partition(keys, len(node) // 2)[len(node) // 2]
    yield from _leaves(rows, node[is_low], rng)
    yield from _leaves(rows, node[~is_low], rng)


def _nearest_in_leaf(
    rows: NDArray[np.uint8], leaf: NDArray[np.int64], limit: float
) -> NDArray[np.int64]:
    points = rows[leaf].astype(np.float32)
    products = points @ points.T
    norms = products.diagonal().copy()
    squares = (norms[:, None] - products) + (norms - products)
    np.fill_diagonal(squares, np.inf)
    found = np.full((len(leaf), NEIGHBOURS), _NONE)
    for slot in range(NEIGHBOURS):
        columns = squares.argmin(1)
        close = np.flatnonzero(squares[np.arange(len(leaf)), columns] <= limit)
        if not len(close):
            break
        place = close, columns[close]
        found[close, slot] = squares[place].astype(np.int64) * len(rows) + leaf[columns[close]]
        squares[place] = np.inf
    return found
