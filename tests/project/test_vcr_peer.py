"""The stock peer that TAB-VCR is timed against does the work that it is credited with."""

import copy
from dataclasses import replace

import pytest
import torch

from vlfast.engine.loader import to_device
from vlfast.recipes import tabvcr_answer
from vlfast.vcr.settings import SIZES
from vlfast.vcr.task import VcrTask


@pytest.fixture(params=["cpu", "cuda"])
def setting(request, tmp_path):
    """Makes a tiny bench, and a recipe on its world."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    from benchmarks.harness import Bench
    from benchmarks.models.vcr_world import SPLIT, write_world
    from benchmarks.options import Options

    def make(precision):
        bench = Bench(Options(device=request.param, size="tiny", precision=precision), tmp_path)
        size = bench.size.vcr
        recipe = replace(
            tabvcr_answer(),
            data=write_world(tmp_path, size),
            train_split=SPLIT,
            val_split=SPLIT,
            batch_size=size.batch,
            device=request.param,
            resident="never",
            dropout=0.0,
            object_dropout=0.0,
            **{width: getattr(size.model, width) for width in SIZES},
        )
        return bench, recipe

    return make


def test_packed_batches_pass_the_checks_against_padded_ones(setting):
    from benchmarks.models.vcr import Peer

    bench, recipe = setting("bf16")
    peer = Peer(bench, recipe, packed=True)
    peer.training()()
    scores = peer.scoring()()
    assert scores.shape == (bench.size.vcr.questions, 4) and scores.ne(0).all()


def test_graphed_steps_in_bf16_follow_plain_adam(setting):
    from benchmarks.models import vcr_stock

    bench, recipe = setting("bf16")
    task, items = VcrTask(recipe), torch.arange(recipe.batch_size).numpy()
    padded, packed = (
        to_device(layout.read(task.reader, items, dtype), bench.device)
        for layout, dtype in ((vcr_stock.Padded, torch.float32), (vcr_stock.Packed, bench.dtype))
    )
    trainer = vcr_stock.Trainer(task.model, bench.dtype, replace(recipe, lr=0.01))
    step = bench.graphed([lambda: trainer.step(packed)])  # on a GPU its warm-up takes a step
    plain = copy.deepcopy(task.model).train()
    optimizer = torch.optim.Adam(plain.parameters(), 0.01, weight_decay=recipe.weight_decay)
    for _ in range(3 - bench.on_gpu):
        step()
    for _ in range(3):
        logits = vcr_stock.logits(plain, padded)
        torch.nn.functional.cross_entropy(logits, padded.labels).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), recipe.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    for name in "downsample.weight", "encoder.lstm.weight_ih_l0_reverse", "mlp.weight":
        start = task.model.get_parameter(name)
        ours, theirs = (model.get_parameter(name) - start for model in (trainer.model, plain))
        assert (ours - theirs).norm() < 0.4 * theirs.norm(), name
