"""The steps of sharding that the methods share. They use all cores."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlfast.console import progress
from vlfast.data.features.stored import ImageFeatures, Members, RegionSource
from vlfast.data.samples import Sample
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.workers import in_order, slices
from vlfast.data.writer import SplitWriter

TEXTS_AT_ONCE = 2048
# A worker's batch: enough to stay busy while a shard is synced, in bounded memory.
SAMPLES_AT_ONCE, BYTES_AT_ONCE = 256, 4 << 20


def word_pieces(
    tokenizer: Tokenizer, texts: Sequence[str]
) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """As `Tokenizer.encode`, in the type that shards store."""
    pieces, lengths = [np.empty(0, np.int32)], [np.zeros(1, np.int32)]
    parts = slices(len(texts), TEXTS_AT_ONCE)
    for own, offsets in in_order(lambda part: tokenizer.encode(texts[part]), parts):
        pieces.append(own)
        lengths.append(np.diff(offsets))
    joined = np.concatenate(pieces)
    tokenizer.report_unknown(joined)
    stored = joined.astype(np.uint16) if tokenizer.size <= 2**16 else joined
    return stored, np.concatenate(lengths).cumsum(dtype=np.int32)


def write_samples(
    writer: SplitWriter,
    numbers: range,
    make: Callable[[int, Members], Sample],
    source: RegionSource | None,
    title: str,
    unit: str,
) -> None:
    """Appends `make(number, regions)` for each number that a resumed conversion has left."""
    samples: Generator[Sample, None, None]
    if source is None:
        samples = _on_all_cores(lambda n: make(n, {}), numbers)
    elif isinstance(source, ImageFeatures):
        samples = _on_all_cores(lambda n: make(n, source.read(n)), numbers)
    else:  # a detector, which has workers of its own
        images = enumerate(source.starting_at(numbers.start), numbers.start)
        samples = (make(*image) for image in images)
    with progress(title, numbers.stop, unit, numbers.start) as advance, closing(samples):
        for sample in samples:
            writer.append(sample)
            advance()


def _on_all_cores(make: Callable[[int], Sample], numbers: range) -> Generator[Sample, None, None]:
    if numbers:
        yield (first := make(numbers[0]))
        batch = min(SAMPLES_AT_ONCE, 1 + BYTES_AT_ONCE // len(first.content))
        yield from in_order(make, numbers[1:], batch)
