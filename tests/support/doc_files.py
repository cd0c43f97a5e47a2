"""Tiny stand-ins for the downloads and hub models that the docs name."""

import json
import shutil

import numpy as np
import transformers
from benchmarks import fake_features
from benchmarks.fake_features import random_regions, starter_h5, vilbert_lmdb
from safetensors.torch import save_file

from support.data_files import write_json
from support.helpers import TINY, TOKENIZER
from support.pretrain_helpers import image_id, sentence, url, vqa_records
from support.text_encoders import write_text_encoder
from support.vision_helpers import picture, write_backbone, write_detector, write_images
from vlfast.models.released import export_config
from vlfast.vcr.annotations import CHOICES, TASKS, read_questions
from vlfast.vcr.cnn.demo import random_resnet
from vlfast.vcr.words import question_items

IMAGES = {"train": [1, 2], "val": [3, 4], "test": [5, 6]}
ROUNDS, OPTIONS = 7, 100  # the inconsistency loss needs six rounds
SIZES = "sizes.json"  # of a narrow second stream


def write_hub(cache):
    """Lays the models out as a Hugging Face cache, where an offline client finds them by name."""

    def snapshot(name):
        model, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
        (model / "refs").mkdir(parents=True)
        (model / "refs/main").write_text(commit)
        (folder := model / "snapshots" / commit).mkdir(parents=True)
        return folder

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=TOKENIZER.size, intermediate_size=16, **sizes)
    for name, model in {
        "google-bert/bert-base-uncased": transformers.BertForPreTraining,
        "sentence-transformers/all-MiniLM-L6-v2": transformers.BertModel,
    }.items():
        model(config).save_pretrained(folder := snapshot(name))
        TOKENIZER.save(folder)
    write_text_encoder(snapshot("FacebookAI/roberta-base"), "roberta")
    write_backbone(snapshot("facebook/dinov2-small"))
    for depth in 50, 101:
        folder = snapshot(f"timm/resnet{depth}.tv_in1k")
        save_file(random_resnet(depth), folder / "model.safetensors")
    write_detector(folder := snapshot("facebook/detr-resnet-50"))
    config = json.loads((folder / "config.json").read_text())
    config["id2label"] = dict.fromkeys(config["id2label"], "cup")
    write_json(folder / "config.json", config)


def write_downloads(folder):
    rng = np.random.default_rng(0)
    write_json(folder / SIZES, export_config(TINY))
    for split in IMAGES:
        write_dialogs(folder, split, rng)
        write_vcr(folder, split, rng)
    write_pretraining(folder, rng)

    train, val, test = IMAGES.values()
    tsvs = {"trainval.tsv.0": train[:1], "trainval.tsv.1": train[1:], "val2018.tsv": val}
    tsvs |= {"coco_trainval.tsv": train, "test2015.tsv": test, "train.tsv": train, "val.tsv": val}
    for name, image_ids in tsvs.items():
        write_tsv(folder / name, image_ids)
    for name, write in {
        "visdial_img_feat.lmdb": vilbert_lmdb,
        "features_faster_rcnn_x101_val.h5": starter_h5,
    }.items():
        (path,) = write(folder, {str(one): regions(one) for one in train + val + test})
        path.rename(folder / name)

    write_images(folder / "train2014", train[:1])
    write_images(folder / "val2014", train[1:])
    write_images(folder / "VisualDialog_val2018", val)
    picture(0).save(folder / "cat.jpg")


def regions(image):
    return random_regions(image, width=2048, classes=5)


def write_tsv(path, image_ids):
    fake_features.write_tsv(path, ((one, regions(one)) for one in image_ids))


def write_dialogs(folder, split, rng):
    dialogs, dense = [], []
    for image in IMAGES[split]:
        rounds = [
            {"question": n, "answer": n, "answer_options": rng.permutation(OPTIONS).tolist()}
            for n in range(ROUNDS)
        ]
        if split == "test":
            del rounds[-1]["answer"]
        dialogs.append({"image_id": image, "caption": sentence(rng, 3), "dialog": rounds})
        relevance = rng.choice([0, 0.4, 1], OPTIONS).tolist()
        dense.append({"image_id": image, "round_id": 2, "gt_relevance": relevance})
    texts = [sentence(rng, 1) for _ in range(OPTIONS)]
    content = {"data": {"questions": texts, "answers": texts, "dialogs": dialogs}}
    shutil.copy(write_json(folder / f"visdial_1.0_{split}.json", content), folder / f"{split}.json")
    ending = "sample" if split == "train" else "annotations"
    path = write_json(folder / f"visdial_1.0_{split}_dense_{ending}.json", dense)
    shutil.copy(path, folder / f"{split}_dense.json")


def write_pretraining(folder, rng):
    captions = {"train": "Train_GCC-training.tsv", "val": "Validation_GCC-1.1.0-Validation.tsv"}
    for split, name in captions.items():
        urls = [url(number) for number in IMAGES[split]]
        (folder / name).write_text("".join(f"{sentence(rng, 5)}\t{one}\n" for one in urls))
        write_tsv(folder / f"cc_{split}.tsv", map(image_id, urls))

    # The docs hold out 3,000 val questions. VQA's train and val images are VisDial's train.
    parts = {"train2014": (40, "train"), "val2014": (3001, "train"), "test2015": (4, "test")}
    for place, (part, (count, images)) in enumerate(parts.items()):
        records = [
            record | {"question_id": 10_000 * place + n, "image_id": IMAGES[images][n % 2]}
            for n, record in enumerate((vqa_records(40) * count)[:count])
        ]
        write_json(folder / f"v2_OpenEnded_mscoco_{part}_questions.json", {"questions": records})
        write_json(folder / f"v2_mscoco_{part}_annotations.json", {"annotations": records})


def write_vcr(folder, split, rng):
    """A question an image. Each image has a person, and a cup for a new tag to point to."""
    (pictures := folder / "vcr1images/film").mkdir(parents=True, exist_ok=True)
    lines = []
    for image in IMAGES[split]:
        picture(image).save(pictures / f"{image}.jpg")
        metadata = {"boxes": [[4, 6, 30, 40, 0.9]], "segms": [[[[4, 6], [30, 6], [4, 40]]]]}
        write_json(pictures / f"{image}.json", metadata | {"width": 64, "height": 48})
        others = [[sentence(rng, 1)] for _ in range(CHOICES - 1)]
        question = {"annot_id": f"{split}-{image}", "img_id": f"{split}-{image}"}
        question |= {"img_fn": f"film/{image}.jpg", "metadata_fn": f"film/{image}.json"}
        question |= {"objects": ["person"], "question": ["why", [0], "?"]}
        for task in TASKS:
            question[f"{task}_choices"] = [[[0], "has", "a", "cup", "."], *others]
            if split != "test":
                question[f"{task}_label"] = int(rng.integers(CHOICES))
        lines.append(json.dumps(question) + "\n")
    (path := folder / f"{split}.jsonl").write_text("".join(lines))

    def write_h5(name, shapes):
        width = 2048 if "features" in name else 768
        arrays = ((key, rng.random((rows, width), np.float32)) for key, rows in shapes.items())
        fake_features.write_h5(folder / f"{name}_{split}.h5", arrays)

    write_h5("attribute_features", {f"{image}/features": 2 for image in IMAGES[split]})
    write_h5("new_tag_features", {f"{image}/features": 1 for image in IMAGES[split]})
    first_class = fake_features.encode([0], "<i8")
    detections = "".join(f"{image}\t1\t{first_class}\n" for image in IMAGES[split])
    (folder / f"new_tag_features_light_weight_{split}.tsv").write_text(detections)
    (folder / "objects_vocab.txt").write_text("cup\n" + "wall\n" * 1599)
    for number, question in enumerate(read_questions(path)):
        for item in question_items(number, question):
            task = f"{item.task}{item.assumed}" if item.assumed >= 0 else item.task
            shapes = {
                f"{number}/{side}_{task}{choice}": len(item.words[sentence_number])
                for choice in range(CHOICES)
                for side, sentence_number in (("ctx", 0), ("answer", 1 + choice))
            }
            write_h5(f"bert_da_{item.task}", shapes)
