"""Several dialogs about one image, and images that splits share."""

import json
import shutil
import sys

import numpy as np
import pytest
import webdataset
from support.data_files import small_dialogs, vcr_line, write_json
from support.helpers import TOKENIZER, recipe, write_split
from support.pretrain_helpers import write_cc

from vlfast import report, shard
from vlfast.analysis.saved import load_scores
from vlfast.data.overlap import report_new_split
from vlfast.data.reader import Split
from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task
from vlfast.train import train
from vlfast.visdial.sharding import shard_visdial

IMAGES = [100, 101, 100, 102, 100, 101]  # of the six dialogs
NUMBERS = [1, 1, 2, 1, 3, 2]


@pytest.fixture(scope="module")
def files(tmp_path_factory, shards):
    """The same dialogs in `shared/`, and in `apart/` with a copy of the image for each."""
    root, source = tmp_path_factory.mktemp("dialogs"), shards / "files" / "val"
    lines = (source / "features.tsv").read_text().splitlines(keepends=True)
    for name, ids in ("shared", IMAGES), ("apart", range(100, 106)):
        (folder := root / name).mkdir()
        content, dense = (
            json.loads((source / n).read_text()) for n in ("dialogs.json", "dense.json")
        )
        for dialog, entry, image, n in zip(
            content["data"]["dialogs"], dense, ids, NUMBERS, strict=True
        ):
            dialog["image_id"] = entry["image_id"] = image
            entry["dialog_number"] = n if name == "shared" else None
        own = {f"{new}{lines[old - 100][3:]}" for new, old in zip(ids, IMAGES, strict=True)}
        (folder / "f.tsv").write_text("".join(sorted(own)))
        if name == "apart":  # in the order in which the others are stored
            content["data"]["dialogs"] = [
                content["data"]["dialogs"][n] for n in np.argsort(IMAGES, stable=True)
            ]
        paths = (
            write_json(folder / "d.json", content),
            write_json(folder / "dense.json", dense[::-1]),
        )
        for split in "train", "val":
            shard_visdial(paths[0], folder, split, TOKENIZER, paths[1], [folder / "f.tsv"], "test")
    return root


def evaluate(out, **given):
    return run(Evaluation(out=out, device="cpu", **given))


def test_each_dialog_scores_as_it_does_alone(files, tiny, tmp_path):
    shared, apart = (
        evaluate(tmp_path / name, checkpoint=(tiny,), data=files / name)
        for name in ("shared", "apart")
    )
    assert shared == pytest.approx(apart) and "ndcg" in shared
    saved = load_scores(tmp_path / "shared")
    assert saved.arrays["dialog_number"].tolist() == np.repeat(NUMBERS, 3).tolist()
    assert saved.ids()[7] == "image 100 dialog 2 round 2"
    twice = evaluate(tmp_path / "twice", scores=(tmp_path / "shared",) * 2)
    assert twice == pytest.approx(shared)
    assert b"dialog_number" not in (tmp_path / "apart" / "ranks.json").read_bytes()

    entries = json.loads((tmp_path / "shared" / "ranks.json").read_text())
    given = {"dialogs": files / "shared" / "d.json", "dense": files / "shared" / "dense.json"}
    ranks = write_json(tmp_path / "reversed.json", entries[::-1])
    assert evaluate(tmp_path / "ranks", ranks=ranks, **given) == pytest.approx(shared)
    write_json(ranks, [entry | {"dialog_number": None} for entry in entries])
    with pytest.raises(InputError, match=r"3 dialogs about image 100.*dialog_number"):
        evaluate(tmp_path / "unnumbered", ranks=ranks, **given)


def test_training_is_that_on_copies_of_the_images(files, tiny, tmp_path, monkeypatch):
    weights = []
    for name in "shared", "apart":
        settings = recipe("visdial_dense", files / name, tiny, steps=2, out=tmp_path / name)
        train("visdial_dense", settings)
        weights.append((tmp_path / name / "last" / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]
    page = tmp_path / "page.html"
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path / "shared"), "--out", str(page)])
    report.main()
    assert page.read_text().count("Image 100:") == 1


def test_an_image_is_stored_once(files):
    path = files / "shared" / "val" / "shard-000000.tar"
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False))
    assert [one["__key__"][9:] for one in samples] == ["100", "101", "102"]
    assert [len(json.loads(one["json"])["dialogs"]) for one in samples] == [3, 2, 1]


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ((None,), "2 dialogs about image 11.*dialog_number"),
        ((2, 2), "earlier entry"),
        ((3,), "None of"),
    ],
)
def test_a_dense_entry_must_name_one_dialog(tmp_path, numbers, message):
    content = small_dialogs()
    content["data"]["dialogs"][2]["image_id"] = 11
    entry = {"image_id": 11, "round_id": 1, "relevance": [0, 0, 0, 1]}
    dense = write_json(tmp_path / "dense.json", [entry | {"dialog_number": n} for n in numbers])
    with pytest.raises(InputError, match=message):
        shard_visdial(write_json(tmp_path / "d.json", content), tmp_path, "val", TOKENIZER, dense)


def test_images_that_train_and_val_share_are_counted(tmp_path, tiny, capsys):
    write_split(tmp_path, "train", 4)
    report_new_split(tmp_path, "train")
    assert "also in" not in capsys.readouterr().err
    write_split(tmp_path, "val", 6)
    expected = f"4 of the 6 images in {tmp_path / 'val'} are also in {tmp_path / 'train'}: 100, 101"
    report_new_split(tmp_path, "train")
    assert expected in capsys.readouterr().err
    make_task(recipe("visdial_base", tmp_path, tiny))
    assert expected in capsys.readouterr().err


def test_captions_images_are_counted_too(tmp_path, capsys):
    data = write_cc(tmp_path, "train")
    shutil.copytree(data / "train", data / "val")
    report_new_split(data, "val")
    count = Split(data, "val").manifest.samples
    assert f"{count} of the {count} images" in capsys.readouterr().err


def test_vcrs_images_count_by_name_since_each_split_numbers_its_own(tmp_path, monkeypatch, capsys):
    TOKENIZER.save(tmp_path)
    for split, names in ("train", "abc"), ("val", "xay"):
        lines = (json.loads(vcr_line(n, f"{split}-{n}")) | {"img_fn": names[n]} for n in range(3))
        (path := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
        flags = (
            "--annotations",
            path,
            "--split",
            split,
            "--out",
            tmp_path,
            "--text-encoder",
            tmp_path,
        )
        monkeypatch.setattr(sys, "argv", ["shard", "vcr", *map(str, flags)])
        shard.main()
    assert "1 of the 3 images" in capsys.readouterr().err
