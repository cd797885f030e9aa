"""A sample of the rows in which every level of a factor is seen."""

import math
from typing import Any

import numpy as np

from .._data.blocks import Block, join, spread_rows
from .._data.inputs import Data
from .._kernels.arrays import Array, frozen
from .problem import Problem

_ROWS_PER_LEVEL = 40  # This many rows give a level's effect to about a sixth of the noise.


def _draw(block: Block, _: Any, chance: float, level_chances: Array) -> list[Data]:
    """Each row is weighted by one over its chance of being drawn."""
    codes, is_rare = block.X.codes(), level_chances > chance
    in_rare_level = np.zeros(block.X.n, bool)
    for column, factor in zip(codes.T, block.X.factors, strict=True):
        if is_rare[factor.start : factor.stop].any():
            in_rare_level |= is_rare.take(column)
    usual = spread_rows(block.X.n, math.ceil(chance * block.X.n))
    usual, rare = usual[~in_rare_level[usual]], np.flatnonzero(in_rare_level)
    chances = level_chances[codes[rare]].max(axis=1)
    drawn = np.random.default_rng(block.start).random(len(rare)) < chances
    rows = np.append(usual, rare[drawn])
    chances = np.append(np.full(len(usual), chance), chances[drawn])
    X, y, weights = block.data.take(rows)
    return [Data(X, y, frozen(weights / chances))] if len(rows) else []


def stratified_sample(problem: Problem, rows: int) -> Data:
    """Draw about `rows` rows, and more from the levels of which those would hold too few."""
    level_chances, chance = np.zeros(problem.d), rows / problem.count
    for factor in problem.shape.factors:
        counts = problem.level_weights[factor.start : factor.stop] * problem.count
        level_chances[factor.start : factor.stop] = np.minimum(
            _ROWS_PER_LEVEL / np.maximum(counts, 1), 1
        ) * (counts > 0)
    if not (level_chances > chance).any():
        return problem.blocks.sample(rows)
    return join(problem.sum(_draw, chance, level_chances))
