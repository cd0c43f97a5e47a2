"""VCR's files in the released layout."""

import copy
import json
import pickle
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from benchmarks.fake_features import encode

from support.helpers import TOKENIZER
from vlfast.data.reader import Split
from vlfast.shard import main
from vlfast.vcr.annotations import TASKS

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/vcr/items.json").read_bytes())["items"]
LABELS = sorted({label for entry in GOLDEN for label in entry["labels"]})


def number(item):
    return int(item["img_id"].split("-")[1])


def count_words(*sentences):
    return sum(1 if isinstance(token, str) else len(token) for s in sentences for token in s)


def positions(matches):
    return {int(position): found for position, found in matches.items()}


def write_lines(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def tsv_row(image, classes):
    return f"{image}\t{len(classes)}\t{encode(classes, '<i8')}\r\n"


class Released:
    """A feature is (image, file, row). An embedding is (line, assumed, sequence, word)."""

    def __init__(self, folder, entries=GOLDEN, labelled=True):
        self.folder, self.items = folder, [copy.deepcopy(entry["item"]) for entry in entries]
        for item in [] if labelled else self.items:
            del item["answer_label"], item["rationale_label"]
        self.flags = {
            "annotations": write_lines(folder / "val.jsonl", self.items),
            "attribute-features": folder / "attributes.h5",
            "new-tag-features": folder / "new_tags.h5",
            "detections": folder / "detections.tsv",
            "tag-pickles": folder,
            "answer-embeddings": folder / "answer.h5",
            "rationale-embeddings": folder / "rationale.h5",
            "text-encoder": folder / "tokenizer",
            "split": "val",
            "out": folder / "shards",
        }
        TOKENIZER.save(folder / "tokenizer")
        images = {number(entry["item"]): entry for entry in entries}
        with self.open("attribute-features") as attributes, self.open("new-tag-features") as found:
            for image, entry in images.items():
                rows = 1 + len(entry["item"]["objects"]), len(entry["labels"])
                for kind, file in enumerate([attributes, found]):
                    file[f"{image}/features"] = np.float32(
                        [(image % 1000, kind, row) for row in range(rows[kind])]
                    )
        self.flags["detections"].write_text(
            "".join(tsv_row(i, [*map(LABELS.index, e["labels"])]) for i, e in images.items())
        )
        (folder / "vocabulary.txt").write_text("\n".join(LABELS + ["none"] * (1600 - len(LABELS))))
        tags = {entry["item"]["annot_id"]: entry["new_tags"] for entry in entries}
        self.pickle("question", {name: positions(t["question"]) for name, t in tags.items()})
        for task in TASKS:
            self.pickle(task, {name: [*map(positions, t[f"{task}s"])] for name, t in tags.items()})
            self._write_embeddings(task, labelled)

    def _write_embeddings(self, task, labelled):
        with self.open(f"{task}-embeddings") as file:
            for line, item in enumerate(self.items):
                for assumed in [-1] if labelled or task == "answer" else range(4):
                    answer = item["answer_choices"][item.get("answer_label", assumed)]
                    query = count_words(item["question"], answer if task == "rationale" else [])
                    responses = map(count_words, item[f"{task}_choices"])
                    for sequence, words in enumerate([query] * 4 + [*responses]):
                        side = "ctx" if sequence < 4 else "answer"
                        name = f"{side}_{task}{assumed if assumed >= 0 else ''}{sequence % 4}"
                        values = [(line, assumed, sequence, word) for word in range(words)]
                        file[f"{line}/{name}"] = np.float16(values)

    def open(self, flag):
        return h5py.File(self.flags[flag], "a")

    def pickle(self, kind, content):
        (self.folder / f"{kind}_annotid2detidx.pkl").write_bytes(pickle.dumps(content))

    def replace(self, flag, name, change):
        with self.open(flag) as file:
            values = change(file[name][()])
            del file[name]
            if values is not None:
                file[name] = values

    def edit(self, line, **fields):
        self.items[line] |= fields
        write_lines(self.flags["annotations"], self.items)

    def shard(self, *switches, **changes):
        flags = self.flags | {name.replace("_", "-"): value for name, value in changes.items()}
        arguments = [f"--{name}={value}" for name, value in flags.items() if value]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["shard", "vcr", *arguments, *switches])
            main()
        return Split(flags["out"], "val")
