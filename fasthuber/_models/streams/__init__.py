"""`partial_fit`: each chunk is fitted with a quadratic that stands for the earlier rows."""

from dataclasses import replace

from ..._data.blocks import join
from ..._data.inputs import Data
from . import narrow, wide
from .memory import GRAM_COLUMNS
from .stream import Stream, Update


def learn(stream: Stream, chunk: Data) -> Update:
    """Take in a chunk, of which some row has weight."""
    if reserve := stream.memory.reserve:
        chunk, stream = (
            join([reserve, chunk]),
            stream._replace(memory=replace(stream.memory, reserve=None)),
        )
    return (narrow if chunk.X.d <= GRAM_COLUMNS else wide).learn(stream, chunk)
