"""Learn from chunks for `partial_fit`, with a quadratic that stands in for the earlier rows."""

from dataclasses import replace

from ..._data.blocks import join
from ..._data.inputs import Data
from . import narrow, wide
from .memory import GRAM_COLUMNS
from .stream import Stream, Update


def learn(stream: Stream, chunk: Data) -> Update:
    """Fit a chunk together with the reserve, which holds the earlier rows that were kept whole.

    Some row of the chunk must have weight.
    """
    if reserve := stream.memory.reserve:
        chunk = join([reserve, chunk])
        stream = stream._replace(memory=replace(stream.memory, reserve=None))
    return (narrow if chunk.X.d <= GRAM_COLUMNS else wide).learn(stream, chunk)
