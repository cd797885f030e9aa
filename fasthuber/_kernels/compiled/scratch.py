"""The scratch arrays of the tile interface, for each layout."""

import numpy as np

from ..arrays import Array, frozen
from ..layouts import Coded, Columns, Dense, Rows
from .panels import DEPTH, SPARE
from .tiles import Tile
from .vectors import LANES, PANEL_COLUMNS, QUAD

# A sweep holds at most this many rows. It is no power of 2, which would share cache sets.
TILE_ROWS = 3 * DEPTH // 2 + LANES


def aligned_zeros(height: int, width: int) -> Array:
    """Return zeros that start on a cache line. A vector that straddles two costs twice as much."""
    flat = np.zeros(height * width + LANES)
    skip = -flat.__array_interface__["data"][0] // flat.itemsize % LANES
    return flat[skip : skip + height * width].reshape(height, width)


def new_tile(rows: Rows, centre: Array) -> Tile:
    d, values, products = len(centre), np.zeros((0, 0)), np.zeros((0, 0))
    if isinstance(rows, Dense | Columns):
        values = aligned_zeros(d + 1 + SPARE, TILE_ROWS)
        values[d] = 1.0
    elif isinstance(rows, Coded):
        width = (len(rows.numeric) // QUAD + 1) * QUAD
        values = aligned_zeros(TILE_ROWS, width)
        products = aligned_zeros(d + 1, width)
    return Tile(frozen(centre), values, aligned_zeros(PANEL_COLUMNS, TILE_ROWS), products)


def finish_gram(rows: Rows, tile: Tile, out: Array, places: Array | None = None) -> Array:
    """`out`, with the part of the Gram matrix that `add_gram` leaves in the tile of coded rows."""
    if not isinstance(rows, Coded):
        return out
    places = np.arange(len(tile.centre) + 1) if places is None else places
    size = out.shape[1]
    square, numbers = out[:size], np.minimum(places[np.append(rows.numeric, -1)], size - 1)
    out[places[:, None], numbers] = tile.products[:, : len(numbers)]
    diagonal = square[:, numbers[-1]].copy()  # A level's column is its own square.
    diagonal[numbers] = square[numbers, numbers]
    square[numbers] = square[:, numbers].T
    np.fill_diagonal(square, diagonal)
    return out
