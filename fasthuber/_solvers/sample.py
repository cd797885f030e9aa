"""Draw a sample of the rows in which every level of every categorical column is seen.

Rows of rare levels are drawn with a higher chance, and each row is weighted by one over its chance.
A "factor" here is the range of X's columns that holds one categorical column's levels.
"""

import math
from typing import Any

import numpy as np

from .._data.blocks import Block, join, spread_rows
from .._data.inputs import Data
from .._kernels.arrays import Array, frozen
from .problem import Problem

# This many rows give a level's effect to about a quarter of the noise. Twice as many save no step.
_ROWS_PER_LEVEL = 20


def _draw(block: Block, _state: Any, chance: float, level_chances: Array) -> list[Data]:
    """Sample one block. Return a list that holds its sample, or is empty if no row was drawn."""
    codes = block.X.codes()
    is_rare = level_chances > chance
    in_rare_level = np.zeros(block.X.n, bool)
    for column, factor in zip(codes.T, block.X.factors, strict=True):
        if is_rare[factor.start : factor.stop].any():
            in_rare_level |= is_rare.take(column)
    # Usual rows are spread over the block. The others are drawn at their rarest level's chance.
    usual = spread_rows(block.X.n, math.ceil(chance * block.X.n))
    usual = usual[~in_rare_level[usual]]
    rare = np.flatnonzero(in_rare_level)
    chances = level_chances[codes[rare]].max(axis=1)
    drawn = np.random.default_rng(block.start).random(len(rare)) < chances
    rows = np.append(usual, rare[drawn])
    chances = np.append(np.full(len(usual), chance), chances[drawn])
    X, y, weights = block.data.take(rows)
    return [Data(X, y, frozen(weights / chances))] if len(rows) else []


def stratified_sample(problem: Problem, rows: int) -> Data:
    """Draw about `rows` rows, and more from the levels of which those would hold too few."""
    chance = rows / problem.count
    level_chances = np.zeros(problem.d)
    for factor in problem.shape.factors:
        counts = problem.level_weights[factor.start : factor.stop] * problem.count
        chances = np.minimum(_ROWS_PER_LEVEL / np.maximum(counts, 1), 1)
        level_chances[factor.start : factor.stop] = chances * (counts > 0)
    if not (level_chances > chance).any():
        return problem.blocks.sample(rows)
    return join(problem.sum(_draw, chance, level_chances))
