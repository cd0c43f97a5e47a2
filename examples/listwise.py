"""Dense finetuning on a listwise loss: a smooth NDCG.

python -m vlfast.train --recipe examples/listwise.py:listwise
"""

from dataclasses import dataclass

import torch

from vlfast.recipes import visdial_dense
from vlfast.visdial.settings import VisDialRecipe


@dataclass(frozen=True, kw_only=True)
class Listwise(VisDialRecipe):
    temperature: float = 1.0
    """The difference in score over which two options trade places."""

    graphs = True  # the loss reads no value on the host, so a CUDA graph can hold it

    def loss(self, rounds):
        scores, relevance = rounds.scores, rounds.relevance  # both [rounds, options]
        ahead = torch.sigmoid((scores[:, None, :] - scores[:, :, None]) / self.temperature)
        ranks = ahead.sum(2) + 0.5  # each option is half ahead of itself
        best_ranks = torch.arange(1, scores.shape[1] + 1, device=scores.device)
        gain = (relevance / torch.log2(1 + ranks)).sum(1)
        ideal = (relevance.sort(1, descending=True).values / torch.log2(1 + best_ranks)).sum(1)
        return (ideal - gain) / ideal.clamp(min=1e-6)


def listwise():
    return Listwise(**vars(visdial_dense()))
