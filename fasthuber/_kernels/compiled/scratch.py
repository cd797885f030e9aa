"""Allocate the scratch arrays in which kernels hold a tile, a few hundred rows of X.

Their shapes depend on the layout. Coded rows, which hold numeric columns and the level codes of
categorical ones, also keep a part of the Gram matrix there until `finish_gram` moves it.
"""

import numpy as np

from ..arrays import Array, frozen
from ..layouts import Coded, Columns, Dense, Rows
from .panels import DEPTH, SPARE
from .tiles import Tile
from .vectors import LANES, PANEL_COLUMNS, QUAD

# A sweep loads at most this many rows at once: `DEPTH` new ones, half as many that were waiting,
# and padding. A power of 2 would make the tile's columns compete for the same cache sets.
TILE_ROWS = 3 * DEPTH // 2 + LANES


def aligned_zeros(height: int, width: int) -> Array:
    """Return zeros that start on a cache line. A vector that straddles two costs twice as much."""
    flat = np.zeros(height * width + LANES)
    skip = -flat.__array_interface__["data"][0] // flat.itemsize % LANES
    return flat[skip : skip + height * width].reshape(height, width)


def new_tile(rows: Rows, centre: Array) -> Tile:
    """Allocate the scratch space for one pass over `rows`, whose columns will be centred."""
    d = len(centre)
    values, products = np.zeros((0, 0)), np.zeros((0, 0))
    if isinstance(rows, Dense | Columns):
        values = aligned_zeros(d + 1 + SPARE, TILE_ROWS)
        values[d] = 1.0  # the intercept's column
    elif isinstance(rows, Coded):
        # The numeric columns and the intercept are padded to a multiple of `QUAD`.
        width = (len(rows.numeric) // QUAD + 1) * QUAD
        values = aligned_zeros(TILE_ROWS, width)
        products = aligned_zeros(d + 1, width)
    return Tile(frozen(centre), values, aligned_zeros(PANEL_COLUMNS, TILE_ROWS), products)


def finish_gram(rows: Rows, tile: Tile, out: Array, places: Array | None = None) -> Array:
    """Complete the Gram matrix `out`, and return it.

    For coded rows, `add_gram` leaves the products with the numeric columns and with the intercept
    in the tile. `places` gives each column's position in `out`, if their order differs from X's.
    """
    if not isinstance(rows, Coded):
        return out
    places = np.arange(len(tile.centre) + 1) if places is None else places
    size = out.shape[1]
    square = out[:size]
    # These are the positions of the numeric columns, and then of the intercept (index -1).
    numeric = np.minimum(places[np.append(rows.numeric, -1)], size - 1)
    out[places[:, None], numeric] = tile.products[:, : len(numeric)]
    # A level's column holds 0 or 1, so its square equals its product with the intercept's.
    diagonal = square[:, numeric[-1]].copy()
    diagonal[numeric] = square[numeric, numeric]
    square[numeric] = square[:, numeric].T
    np.fill_diagonal(square, diagonal)
    return out
