"""`Answerer`: from a picture and plain text, the scores that its shards would get."""

import json

import numpy as np
import pytest
from safetensors.torch import save_file
from support.vcr_bert import write_bert
from support.vision_helpers import picture, write_detector

import vlfast
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.vcr import answerer
from vlfast.vcr.cnn.demo import random_resnet
from vlfast.vcr.prepare import from_images
from vlfast.vcr.prepare.flags import VcrInputs
from vlfast.vcr.prepare.sharding import shard_vcr

OBJECTS, BOXES = ["person", "Dog", "person"], [[4, 6, 30, 40], [20, 2, 60, 30], [1, 1, 9, 20]]
QUESTION = "Why isn't [0] with [1, 2]?", ["Why", "isn", "'", "t", [0], "with", [1, 2], "?"]
CHOICES = {
    "[2] has a cup.": [[2], "has", "a", "cup", "."],
    "no": ["no"],
    "[1] left": [[1], "left"],
    "everyone has": ["everyone", "has"],
}
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = "why isn ' t with ? has a cup . no left everyone casey riley dog"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, nltk_data):
    folder = tmp_path_factory.mktemp("answerer")
    save_file(random_resnet(50), folder / "model.safetensors")
    write_bert(folder / "bert")
    vocabulary = {word: number for number, word in enumerate(SPECIALS + WORDS.split())}
    Tokenizer.from_vocabulary(vocabulary).save(folder / "bert")
    write_detector(folder / "detector")
    config = json.loads((path := folder / "detector/config.json").read_text())
    path.write_text(json.dumps(config | {"id2label": dict.fromkeys(config["id2label"], "cup")}))
    with (folder / "val.jsonl").open("w") as file:
        for number in range(2):
            picture(number).save(folder / f"{number}.png")
            one = {"annot_id": f"val-{number}", "img_id": f"val-{number}", "objects": OBJECTS}
            one |= {"img_fn": f"{number}.png", "metadata_fn": "boxes.json", "question": QUESTION[1]}
            one |= {f"{task}_choices": [*CHOICES.values()] for task in ("answer", "rationale")}
            print(json.dumps(one | {"answer_label": 2, "rationale_label": 0}), file=file)
    (folder / "boxes.json").write_text(json.dumps({"boxes": BOXES}))
    with pytest.MonkeyPatch.context() as patch:
        for module in from_images, answerer:
            patch.setattr(module, "CANVAS", (96, 48))
        how = {name: str(path) for name, path in networks(folder).items()}
        paths = folder / "val.jsonl", "val", folder / "data", folder
        shard_vcr(VcrInputs(*paths, device="cpu", min_score=0.001, **how))
        yield folder


def networks(folder):
    return {"bert": folder / "bert", "resnet_weights": folder, "detector": folder / "detector"}


def trained(folder, task):
    sizes = {"object_width": 8, "hidden": 8, "mlp_width": 16, "batch_size": 2, "max_steps": 1}
    paths = {"data": folder / "data", "out": folder / task, "train_split": "val"}
    return vlfast.fit(f"tabvcr_{task}", device="cpu", **sizes, **paths)


@pytest.mark.parametrize(("task", "answer"), [("answer", None), ("rationale", "[1] left")])
def test_plain_text_scores_as_its_shards_do(folder, task, answer):
    run = trained(folder, task)
    saved, model = np.load(run.path / "best/scores.npz"), run.ranker(**networks(folder))
    assert saved[f"{task}_tags"][:, :, 1].any()  # some word has a new tag
    for image, logits in zip([str(folder / "0.png"), picture(1)], saved[task], strict=True):
        found = model.rank(image, BOXES, OBJECTS, QUESTION[0], [*CHOICES], answer)
        expected = dict(zip(CHOICES, logits.ravel(), strict=True))
        assert dict(found) == pytest.approx(expected, abs=float(np.ptp(logits)) / 1000)
        assert found[0].option == max(expected, key=expected.get)
    assert len(model.rank(picture(2), [], [], "why?", ["no", "a cup"], answer and "no")) == 2


def test_other_networks_and_bad_questions_are_refused(folder):
    run, given = trained(folder, "answer"), networks(folder)
    write_bert(folder / "other", layers=2)
    with pytest.raises(InputError, match="Pass as bert= what --bert was"):
        run.ranker(**given | {"bert": folder / "other"})
    with pytest.raises(InputError, match="Pass as detector= what"):
        run.ranker(**given | {"detector": write_detector(folder / "another", seed=1)})
    model = run.ranker(**given)
    for boxes, question, answer, message in [
        (BOXES[:2], "why", None, "for each of the 3 objects"),
        (BOXES, "why [3]", None, "does not point into the 3 objects"),
        (BOXES, " ", None, "Expected some text"),
        (BOXES, "why", "no", "an answer model takes none"),
    ]:
        with pytest.raises(InputError, match=message):
            model.rank(picture(0), boxes, OBJECTS, question, ["no"], answer)
