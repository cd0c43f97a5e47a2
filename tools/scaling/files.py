"""Made-up input files in the layouts of the real ones, with texts of the real lengths."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pybase64
from benchmarks.world import draw_lengths, draw_relevance
from numpy.typing import NDArray

from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.text.tokenizer_files import BERT_SPECIALS
from vlfast.vcr.annotations import CHOICES, TASKS, Question, Sentence, read_questions
from vlfast.vcr.words import NAMES, PERSON, question_items

VOCABULARY = 30_522
TEXTS = 3  # distinct questions, and answers, a dialog: as in v1.0 train
NARROW = 8  # the width of features and embeddings whose real size would fill the disk
VCR_OBJECTS, VCR_QUESTIONS_PER_IMAGE, VCR_TAG_SHARE = 12, 2.65, 0.12
VQA_QUESTIONS_PER_IMAGE, VQA_ANSWERS = 5.3, 3129

encode = msgspec.json.encode


def _words() -> NDArray[np.object_]:
    """Four letters each, as VisDial's words have on average."""
    numbers = np.random.default_rng(0).permutation(26**4)[: VOCABULARY - 100]
    letters = (ord("a") + numbers[:, None] // 26 ** np.arange(4) % 26).astype(np.uint8)
    return letters.view("S4")[:, 0].astype(str).astype(object)


def _sentences(rng: np.random.Generator, kind: str, count: int, longer: int = 1) -> list[list[str]]:
    ends = (longer * draw_lengths(rng, kind, count)).cumsum().tolist()
    known = _words()
    words = known[(len(known) ** rng.random(ends[-1])).astype(int) - 1].tolist()  # Zipf's law
    return [words[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _texts(rng: np.random.Generator, kind: str, count: int, longer: int = 1) -> list[str]:
    return list(map(" ".join, _sentences(rng, kind, count, longer)))


def tokenizer(path: Path) -> None:
    words = dict.fromkeys([*BERT_SPECIALS.values(), *map(str.lower, NAMES), PERSON, *_words()])
    Tokenizer.from_vocabulary({word: i for i, word in enumerate(words)}).save(path)


def dialogs(path: Path, count: int, options: int = 100, rounds: int = 10, longer: int = 1) -> None:
    """With no `options`, sharding builds them. Texts are `longer` times as long as VisDial's."""
    rng, pool = np.random.default_rng(0), max(TEXTS * count, 200)

    def dialog(image_id: int, caption: str) -> msgspec.Raw:
        turns = []
        for question, *choices in rng.integers(pool, size=(rounds, 1 + max(options, 1))).tolist():
            turns.append({"question": question, "answer": choices[0]})
            if options:
                turns[-1] |= {"answer_options": choices, "gt_index": 0}
        return msgspec.Raw(encode({"image_id": image_id, "caption": caption, "dialog": turns}))

    data = {
        "questions": _texts(rng, "question", pool, longer),
        "answers": _texts(rng, "option", pool, longer),
        "dialogs": [dialog(*pair) for pair in enumerate(_texts(rng, "caption", count, longer))],
    }
    path.write_bytes(encode({"data": data}))


def dense(path: Path, count: int) -> None:
    relevance = draw_relevance(np.random.default_rng(0), count, 100)
    relevance[:, 0] = 1  # the true answer
    rows = relevance.tolist()
    entries = [{"image_id": i, "round_id": 1 + i % 10, "relevance": r} for i, r in enumerate(rows)]
    path.write_bytes(encode(entries))


def ranks(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    rows = rng.permuted(np.tile(np.arange(1, 101), (10 * count, 1)), axis=1).tolist()
    entries = [
        {"image_id": i // 10, "round_id": 1 + i % 10, "ranks": r} for i, r in enumerate(rows)
    ]
    path.write_bytes(encode(entries))


def _regions(count: int, least: int, most: int) -> Iterator[dict[str, Any]]:
    """Bottom-up records of the images 0, 1, 2 and so on."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((2 * most, 2048), np.float32).clip(0)  # half zeros, as real ones
    classes = rng.dirichlet(np.ones(1601), 2 * most).astype(np.float32)
    for image_id, boxes in enumerate(rng.integers(least, most + 1, count).tolist()):
        corners, rows = rng.uniform(0, 200, (boxes, 2)), rng.permutation(2 * most)[:boxes]
        yield {
            **{"image_id": image_id, "image_w": 640, "image_h": 480, "num_boxes": boxes},
            "boxes": np.hstack([corners, corners + 200]).astype(np.float32),
            **{"features": features[rows], "cls_prob": classes[rows]},
        }


def _as_text(record: dict[str, Any]) -> dict[str, str]:
    return {
        name: pybase64.b64encode_as_string(value.data) if np.ndim(value) else str(value)
        for name, value in record.items()
    }


def features(path: Path, count: int, least: int, most: int, layout: str) -> None:
    import h5py
    import lmdb

    records = _regions(count, least, most)
    if layout == ".tsv":
        with path.open("w") as file:
            file.writelines("\t".join(_as_text(record).values()) + "\n" for record in records)
    elif layout == ".lmdb":
        with lmdb.open(str(path), map_size=1 << 40) as env:
            for record in map(_as_text, records):
                with env.begin(write=True) as transaction:
                    transaction.put(record["image_id"].encode(), pickle.dumps(record))
    elif layout == ".h5":
        with h5py.File(path, "w") as file:
            file["image_id"] = np.arange(count)
            rows = file.create_dataset("features", (count, most, 2048), "f4")
            for record in records:
                rows[record["image_id"], : record["num_boxes"]] = record["features"]
    else:
        path.mkdir()
        for record in records:
            name = path / str(record["image_id"])
            if layout == ".npy":
                np.save(name, record)  # type: ignore[arg-type]
            else:
                sizes: Any = {side: record[side] for side in ("image_w", "image_h")}
                np.savez_compressed(name, x=record["features"], bbox=record["boxes"], **sizes)


def narrow_features(path: Path, image_ids: Sequence[int]) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["image_id"] = np.array(image_ids)
        file["features"] = np.ones((len(image_ids), 4, NARROW), np.float32)


def images(path: Path, count: int) -> None:
    from PIL import Image

    path.mkdir()
    rng = np.random.default_rng(0)
    for image_id in range(count):
        blotches = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blotches.resize((640, 480)).save(path / f"{image_id}.jpg")


def captions(path: Path, count: int) -> None:
    """A folder with captions.tsv and features.h5."""
    path.mkdir()
    urls = [f"https://example.org/{number}.jpg" for number in range(count)]
    rows = zip(_texts(np.random.default_rng(0), "caption", count), urls, strict=True)
    (path / "captions.tsv").write_text("".join(f"{text}\t{url}\n" for text, url in rows))
    narrow_features(path / "features.h5", sorted({zlib.crc32(url.encode()) for url in urls}))


def vqa(path: Path, count: int) -> None:
    """A folder with questions.json, annotations.json and features.h5."""
    path.mkdir()
    rng = np.random.default_rng(0)
    ids = [{"question_id": n, "image_id": int(n / VQA_QUESTIONS_PER_IMAGE)} for n in range(count)]
    texts = _texts(rng, "question", count)
    questions = [own | {"question": text} for own, text in zip(ids, texts, strict=True)]
    (path / "questions.json").write_bytes(encode({"questions": questions}))

    def annotation(own: dict[str, int], answers: list[str]) -> msgspec.Raw:
        votes = [
            {"answer": answer, "answer_confidence": "yes", "answer_id": number}
            for number, answer in enumerate(answers, 1)
        ]
        return msgspec.Raw(encode(own | {"multiple_choice_answer": answers[0], "answers": votes}))

    answers = _words()[rng.integers(min(VQA_ANSWERS, 1 + count // 20), size=(count, 10))].tolist()
    annotations = list(map(annotation, ids, answers))
    (path / "annotations.json").write_bytes(encode({"annotations": annotations}))
    narrow_features(path / "features.h5", range(ids[-1]["image_id"] + 1))


def vcr_questions(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)

    def tagged(kind: str, number: int) -> Iterator[Sentence]:
        for words in _sentences(rng, kind, number):
            draws = (rng.random(len(words)) / VCR_TAG_SHARE).tolist()
            yield [[int(4 * d)] if d < 1 else word for word, d in zip(words, draws, strict=True)]

    answers, rationales = (tagged(f"vcr_{task}", CHOICES * count) for task in TASKS)
    with path.open("wb") as file:
        for number, tokens in enumerate(tagged("vcr_question", count)):
            question = Question(
                f"train-{number}",
                f"train-{int(number / VCR_QUESTIONS_PER_IMAGE)}",
                [PERSON] * VCR_OBJECTS,
                tokens,
                [next(answers) for _ in range(CHOICES)],
                [next(rationales) for _ in range(CHOICES)],
                *rng.integers(CHOICES, size=2).tolist(),
            )
            file.write(encode(question) + b"\n")


def vcr_features(path: Path, count: int, width: int) -> None:
    import h5py

    rows = np.random.default_rng(0).random((1 + VCR_OBJECTS, width), np.float32)
    with h5py.File(path, "w") as file:
        for image in range(1 + int(count / VCR_QUESTIONS_PER_IMAGE)):
            file[f"{image}/features"] = rows


def vcr_embeddings(path: Path, annotations: Path, task: str) -> None:
    import h5py

    rows = np.random.default_rng(0).standard_normal((200, 768)).astype(np.float16)
    with h5py.File(path, "w") as file:
        for number, question in enumerate(read_questions(annotations)):
            query, *responses = list(question_items(number, question))[TASKS.index(task)].words
            group = file.create_group(str(number))
            for choice, response in enumerate(responses):
                group[f"ctx_{task}{choice}"] = rows[: len(query)]
                group[f"answer_{task}{choice}"] = rows[: len(response)]
