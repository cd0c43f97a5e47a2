"""The starting model's scores of the training rounds, which dense finetuning can stay near.

They travel with each checkpoint, so a resumed run does not need its `--init` any more.
"""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file

from vlfast.arrays import Indices
from vlfast.checkpoint.description import CONFIG, COPY_AGAIN
from vlfast.checkpoint.files import read_tensors
from vlfast.console import say
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.models.model import Model
from vlfast.models.splitting import row_budget
from vlfast.visdial.rounds import RoundReader
from vlfast.visdial.scoring import score_rounds

FILE = "anchor.safetensors"


@dataclass(frozen=True)
class Anchor:
    items: Indices  # ascending
    scores: NDArray[np.float32]  # [items, options], in file order

    @classmethod
    def of(
        cls, model: Model, dtype: torch.dtype, reader: RoundReader, items: Indices, runtime: Runtime
    ) -> "Anchor":
        say(f"Scoring the {len(items):,} training rounds with the starting model, as the anchor.")
        scorer = copy.deepcopy(model).eval().requires_grad_(False).compute_in(dtype)
        max_rows = runtime.max_rows or row_budget(scorer, dtype, training=False)
        scores = score_rounds(scorer, reader, items, max_rows, runtime.workers)
        return cls(items, scores.numpy(force=True))

    @classmethod
    def load(cls, folder: Path, items: Indices) -> "Anchor":
        path = folder / FILE
        if not path.is_file() or "scores" not in (saved := read_tensors(path)):
            raise InputError(f"{path} is missing or damaged, so the run cannot go on. {COPY_AGAIN}")
        return cls(items, saved["scores"].numpy().copy())  # the file may go

    def save(self, folder: Path) -> None:
        save_file({"scores": self.scores}, folder / FILE)
        shutil.copymode(folder / CONFIG, folder / FILE)  # it is written private

    def of_rounds(self, items: Indices) -> NDArray[np.float32]:
        return self.scores[self.items.searchsorted(items)]
