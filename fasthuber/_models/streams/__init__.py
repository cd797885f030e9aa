"""Learn from chunks for `partial_fit`, with a quadratic that stands in for the earlier rows."""

from dataclasses import replace

from ..._data.blocks import join
from ..._data.inputs import Data
from ..._kernels.arrays import weighted_median
from ..._solvers.scale.rule import GAUSSIAN_MAD, FixedThreshold
from . import narrow, wide
from .memory import GRAM_COLUMNS
from .stream import Stream, Update, with_rows


def learn(stream: Stream, chunk: Data) -> Update:
    """Fit a chunk together with the reserve, which holds the earlier rows that were kept whole.

    Some row of the chunk must have weight.
    """
    memory, ratio = stream.memory, stream.task.rule.ratio
    chunk = join([memory.reserve, chunk]) if memory.reserve else chunk
    # While all rows are at hand, they decide afresh whether ties set the scale.
    tie = memory.tie if memory.weight and ratio else None
    learn_rows = (narrow if chunk.X.d <= GRAM_COLUMNS else wide).learn
    if tie is None or with_rows(tie, memory.weight, chunk).share <= 0.5:
        update = learn_rows(stream._replace(memory=replace(memory, reserve=None, tie=None)), chunk)
        if not (tie := update.tie):
            return update
    assert ratio
    median = weighted_median(*with_rows(tie, memory.weight, chunk).sizes)
    task = stream.task._replace(rule=FixedThreshold(ratio * median))
    memory = replace(memory, reserve=None, tie=tie)
    update = learn_rows(Stream(memory, ratio * median, False, task), chunk)
    return update._replace(scale=median / GAUSSIAN_MAD)
