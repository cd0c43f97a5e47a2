"""From 10 to 100 regions an image, through sharding, training and scoring."""

import json

import numpy as np
import pytest
from benchmarks.fake_features import random_regions
from support.helpers import gradients, recipe, updates, write_checkpoint
from support.varying_regions import IMAGES, shard

from vlfast.data.features.regions import region_rows
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.visdial import Ranker


@pytest.mark.parametrize("attention", ["joint", "shared"])
@pytest.mark.parametrize("layout", ["vilbert-lmdb", "extractor-h5", "starter-h5"])
def test_shards_score_as_each_image_does_alone(tmp_path, layout, attention):
    data = shard(tmp_path, layout)
    source = json.loads((data / "val" / "manifest.json").read_text())["feature_source"]
    model = write_checkpoint(tmp_path / "m", source=source, attention=attention, max_regions=101)
    run(Evaluation(checkpoint=(model,), data=data, out=tmp_path / "out", device="cpu"))
    scores = np.load(tmp_path / "out" / "scores.npz")["scores"]
    ranker, options = Ranker.from_checkpoint(model, device="cpu"), ["", "w8", "w6 w7", "w5"]
    for first_round, regions in zip(scores[::3], IMAGES.values(), strict=True):
        rows = region_rows(regions, source)
        image = rows.features.astype("f2"), rows.boxes  # as shards round them
        ranked = dict(ranker.rank("a red cat", [], "w1 w2", options, image))
        assert first_round == pytest.approx([ranked[option] for option in options], abs=1e-5)


@pytest.mark.parametrize("name", ["visdial_base", "visdial_fast"])
def test_training_reads_regions_up_to_its_limit(tmp_path, name):
    moved = random_regions(11, 100, 8, 5)
    moved.boxes[99] /= 2
    init = write_checkpoint(tmp_path / "init")
    sets = (
        shard(tmp_path / "a", "mmf-npy"),
        shard(tmp_path / "b", "tsv-parts", IMAGES | {next(iter(IMAGES)): moved}),
    )
    for limit, seen in (100, False), (101, True):
        losses = [
            gradients(updates(recipe(name, data, init, batch_size=9, max_regions=limit)))[0]
            for data in sets
        ]
        assert losses[0].isfinite().all() and losses[0].equal(losses[1]) != seen


def test_a_checkpoint_refuses_regions_that_are_placed_otherwise(tmp_path):
    data, model = shard(tmp_path, "extractor-h5"), write_checkpoint(tmp_path / "m")
    with pytest.raises(InputError, match=r"holds test\+no-sizes features.*trained on test "):
        run(Evaluation(checkpoint=(model,), data=data, out=tmp_path / "out", device="cpu"))
