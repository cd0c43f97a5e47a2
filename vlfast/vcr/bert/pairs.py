"""A query and a response as BERT reads them: [CLS] query [SEP] response [SEP]."""

import numpy as np
from numpy.typing import NDArray

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import Checkpoint
from vlfast.models.examples import Example, Piece
from vlfast.models.inputs import Inputs
from vlfast.models.packing import pack
from vlfast.ops.dispatch import extension
from vlfast.vcr.words import require_separate_words

MAX_PIECES = 128  # of a pair, the special tokens included
SPECIALS = 3
ADAPTED = "adapted_to_vcr"  # the key under which a checkpoint says so


class PairFormat:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.two_stream:
            raise InputError(
                f"{checkpoint.source} is a two-stream model, but VCR's words are embedded without "
                "the image. Name a BERT model, or a run of the recipe vcr_bert."
            )
        self.tokenizer: Tokenizer = checkpoint.tokenizer
        require_separate_words(self.tokenizer)
        self.room = min(MAX_PIECES, checkpoint.config.max_position_embeddings) - SPECIALS

    def kept(self, lengths: NDArray[np.integer]) -> NDArray[np.int64]:
        """How many last pieces stay of each query and response, from their lengths [pairs, 2].

        The response is cut first, and the query only if it is too long alone.
        """
        query = np.minimum(lengths[:, 0].astype(np.int64), self.room)
        return np.stack([query, np.minimum(lengths[:, 1], self.room - query)], 1)

    def groups(self, lengths: NDArray[np.integer], max_rows: int) -> list[list[int]]:
        """The pairs of each pass. Like lengths go together, since stock attention pads them."""
        rows = self.kept(lengths).sum(1) + SPECIALS
        groups: list[list[int]] = []
        room = 0
        for size, index in sorted(zip(rows.tolist(), range(len(rows)), strict=True)):
            if size > room:
                groups.append([])
                room = max_rows
            groups[-1].append(index)
            room -= size
        return groups

    def examples(self, sentences: list[NDArray[np.int32]]) -> list[Example]:
        """Each pair as a round of one option. `sentences` alternates queries and responses."""
        lengths = np.array([len(pieces) for pieces in sentences]).reshape(-1, 2)
        cuts = (lengths - self.kept(lengths)).ravel().tolist()
        ids = [pieces[cut:].tolist() for pieces, cut in zip(sentences, cuts, strict=True)]
        cls, sep = self.tokenizer.cls, self.tokenizer.sep
        return [
            Example(
                extension.Round([cls, *query, sep], [0] * (len(query) + 2), [[*response, sep]]),
                None,
            )
            for query, response in zip(ids[::2], ids[1::2], strict=True)
        ]


def pack_pairs(examples: list[Example]) -> Inputs:
    """In one pass, with nothing masked."""
    return pack([Piece(example, 0, 1) for example in examples], shared=False).inputs
