"""Regions are dropped only where someone chose that."""

import json

import numpy as np
import pytest
from benchmarks.fake_features import random_regions
from support.helpers import recipe, write_checkpoint
from support.pretrain_helpers import write_cc, write_vqa
from support.varying_regions import shard

from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.recipes import RECIPES
from vlfast.visdial import Ranker

PATCHES = {str(i): random_regions(i, 256, 8, 5) for i in (11, 12, 13)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shard(tmp_path_factory.mktemp("patches"), "mmf-npy", PATCHES)


def saved(task, folder):
    task.save(task.model.state_dict(), folder)
    return folder


def rows_read(task):
    (example,) = task.reader.read(np.array([0]))
    return len(example.image.features)


@pytest.mark.parametrize("name", ["visdial_base", "visdial_fast"])
def test_training_reads_all_unless_a_limit_was_set(data, tiny, tmp_path, name, capsys):
    task = make_task(recipe(name, data, tiny))
    assert rows_read(task) == 257 and "only" not in capsys.readouterr().err
    assert rows_read(make_task(recipe(name, data, saved(task, tmp_path / "all")))) == 257
    chosen = saved(make_task(recipe(name, data, tiny, max_regions=50)), tmp_path / "chosen")
    assert rows_read(make_task(recipe(name, data, chosen))) == 50
    assert f"first 49 regions, and there are more in {data}" in capsys.readouterr().err


def test_a_limit_for_other_features_is_not_inherited(data, tmp_path):
    init = write_checkpoint(tmp_path, source="other", max_regions=37)
    assert rows_read(make_task(recipe("visdial_base", data, init, adapt=True))) == 257


@pytest.mark.parametrize(
    ("name", "source", "most", "limit"),
    [
        ("cc_pretrain", "test", 256, None),
        ("vqa_pretrain", "test", 256, None),
        ("vqa_pretrain", "visual-genome", 100, 100),  # ViLBERT's, on its files
    ],
)
def test_pretraining(tmp_path, name, source, most, limit):
    features = {"source": source, "least": most, "most": most}
    if name == "cc_pretrain":
        data = write_cc(tmp_path, **features)
    else:
        data = write_vqa(tmp_path, features=features)
    task = make_task(recipe(name, data, write_checkpoint(tmp_path / "init", source=source)))
    assert len(task.reader.pack(np.array([0])).inputs.regions.boxes) == (limit or most + 1)
    config = json.loads((saved(task, tmp_path / "m") / "config.json").read_text())
    assert config[RECIPES[name]().method]["max_regions"] == limit


def test_scoring(data, tmp_path, capsys):
    def scores(model, limit=None):
        out = tmp_path / f"{model.name}-{limit}"
        run(Evaluation(checkpoint=(model,), data=data, out=out, device="cpu", max_regions=limit))
        ranker = Ranker.from_checkpoint(model, device="cpu", max_regions=limit)
        ranked = ranker.rank("w1", [], "w2", ["w3"], PATCHES["11"])
        return [*np.load(out / "scores.npz")["scores"].ravel().tolist(), ranked[0].score]

    every, limited = (write_checkpoint(tmp_path / str(n), max_regions=n) for n in (None, 37))
    silent = write_checkpoint(tmp_path / "silent")  # as a released file is
    assert scores(every) == scores(limited, 257) == scores(silent, 257)
    assert "first 36" not in capsys.readouterr().err
    assert scores(limited) == scores(every, 37) != scores(every)
    assert "first 36 regions" in capsys.readouterr().err

    message = "up to 256 regions.*257 reads them all, and 37 drops the rest"
    with pytest.raises(InputError, match=message):
        scores(silent)
    ranker = Ranker.from_checkpoint(silent, device="cpu")
    with pytest.raises(InputError, match=message):
        ranker.rank("w1", [], "w2", ["w3"], PATCHES["11"])
    assert ranker.rank("w1", [], "w2", ["w3"], random_regions(0, 100))  # as bottom-up's may be
    with pytest.raises(InputError, match="at least 1"):
        scores(every, 0)
