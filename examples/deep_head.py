"""The fast recipe with a hidden layer before the score.

python -m vlfast.train --recipe examples/deep_head.py:deep_head
"""

from dataclasses import dataclass

from torch import nn

from vlfast.recipes import visdial_fast
from vlfast.visdial.settings import VisDialRecipe


@dataclass(frozen=True, kw_only=True)
class DeepHead(VisDialRecipe):
    head_width: int = 256
    """The hidden layer's width."""

    def change_model(self, model):
        pooled = model.match_head.in_features
        model.match_head = nn.Sequential(
            nn.Linear(pooled, self.head_width), nn.GELU(), nn.Linear(self.head_width, 2)
        )


def deep_head():
    return DeepHead(**vars(visdial_fast()))
