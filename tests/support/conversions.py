"""Conversions that can be interrupted and repeated."""

import itertools

import pytest
from benchmarks.fake_features import random_regions, tsv_line

from support.data_files import small_dialogs, small_tokenizer, write_json
from support.vcr_released import GOLDEN, Released, number
from vlfast.data import writer
from vlfast.data.features import stored as features
from vlfast.data.partial import Partial
from vlfast.vcr.prepare import samples as sharding
from vlfast.vcr.prepare.commands import vcr
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.h5_files import EmbeddingFiles
from vlfast.visdial.sharding import shard_visdial

IMAGES = 12


def spy(monkeypatch, owner, name, before):
    original = getattr(owner, name)

    def spied(*arguments, **options):
        before(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, spied)


def content(folder):
    return {path.name: path.read_bytes() for path in (folder / "val").iterdir()}


def kept_samples(out):
    return sum(receipt.shard.samples for receipt in Partial(out, "val").journal.read()[1])


def interrupt(convert, after):
    """Presses Ctrl-C once that many more samples are written."""
    added = itertools.count()

    def press(*_):
        if next(added) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, writer.SplitWriter, "append", press)
        convert()


class VisDial:
    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(writer, "SHARD_BYTES", 12000)  # two samples
        monkeypatch.setattr(writer, "BLOCK_BYTES", 3000)
        dialogs = small_dialogs()
        first = dialogs["data"]["dialogs"][0] | {"caption": "A red cat"}
        dialogs["data"]["dialogs"] = [first | {"image_id": i} for i in range(IMAGES)]
        dialogs["data"]["dialogs"][1]["dialog"] = [{"question": 0, "answer": 3}]  # gets options
        dense = [{"image_id": i, "round_id": 2, "relevance": [0, 0, 1, 0]} for i in (0, 11)]
        self.flags = {
            "dialogs": write_json(folder / "dialogs.json", dialogs),
            "dense": write_json(folder / "dense.json", dense),
            "features": [folder / "features.tsv"],
            "feature_source": "mine",
            "tokenizer": small_tokenizer(),
        }
        self.write_features({})
        self.samples, self.worked_on = IMAGES, set()

        def note(_, entry):
            self.worked_on.update({entry.image_id} - {0})

        spy(monkeypatch, features.ImageFeatures, "_read", note)

    def write_features(self, changes):
        images = {i: random_regions(i, count=1 + i % 5) for i in range(IMAGES)} | changes
        self.flags["features"][0].write_text("".join(itertools.starmap(tsv_line, images.items())))

    def convert(self, out, **changes):
        shard_visdial(out=out, split="val", **self.flags | changes)


class Vcr:
    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(writer, "SHARD_BYTES", 1)
        monkeypatch.setattr(sharding, "CHUNK", 6)  # so that shards end within chunks
        entries = [*GOLDEN[:4], GOLDEN[0] | {"item": GOLDEN[0]["item"] | {"annot_id": "again"}}]
        self.released = Released(folder, entries)
        self.flags = {name.replace("-", "_"): path for name, path in self.released.flags.items()}
        self.flags["text_encoder"] = str(self.flags["text_encoder"])
        images = list(dict.fromkeys(number(entry["item"]) for entry in entries))
        self.samples, self.worked_on = len(images), set()

        def note(_, items, pairs):
            samples = [images.index(number(entries[item.question]["item"])) for item in items]
            self.worked_on.update(filter(None, samples))

        spy(monkeypatch, EmbeddingFiles, "embed", note)

    def convert(self, out, **changes):
        vcr(VcrInputs(**self.flags | {"out": out} | changes))
