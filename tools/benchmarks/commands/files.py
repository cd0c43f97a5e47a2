"""Made-up input files in the layouts of the real ones, with texts of the real lengths."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks import fake_features
from benchmarks.world import draw_lengths, draw_relevance
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.text.tokenizer_files import BERT_SPECIALS
from vlfast.vcr.annotations import CHOICES, TASKS, Question, Sentence, read_questions
from vlfast.vcr.words import NAMES, PERSON, question_items

VOCABULARY = 30_522
TEXTS = 3  # distinct questions, and answers, a dialog: as in v1.0 train
NARROW = 8  # the width of features and embeddings whose real size would fill the disk
VCR_OBJECTS, VCR_QUESTIONS_PER_IMAGE, VCR_TAG_SHARE = 12, 2.65, 0.12
VQA_QUESTIONS_PER_IMAGE, VQA_ANSWERS = 5.3, 3129
DISTINCT_IMAGES = 64  # whose regions the others repeat
LAYOUTS: dict[str, Callable[[Path, fake_features.Images], list[Path]]] = {
    "tsv": fake_features.bottom_up_tsv,
    "lmdb": fake_features.vilbert_lmdb,
    "h5": fake_features.starter_h5,
    "npy": fake_features.multi_task_npy,
    "npz": fake_features.bottom_up_npz,
}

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


def features(path: Path, count: int, least: int, most: int, layout: str) -> None:
    """A folder whose one entry holds the regions of the images 0, 1, 2 and so on."""
    rng = np.random.default_rng(0)
    counts = rng.integers(least, most + 1, min(count, DISTINCT_IMAGES))
    drawn = [fake_features.random_regions(rng, boxes, 2048, 1601) for boxes in counts]
    for regions in drawn:  # half of real features are zero, which matters once they are compressed
        regions.features[regions.features < 0.5] = 0
    folder = path / "images" if layout in ("npy", "npz") else path
    folder.mkdir(parents=True)
    LAYOUTS[layout](folder, {str(image): drawn[image % len(drawn)] for image in range(count)})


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
    image_ids = sorted({zlib.crc32(url.encode()) for url in urls})
    fake_features.constant_h5(path / "features.h5", image_ids, NARROW)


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
    fake_features.constant_h5(path / "features.h5", range(ids[-1]["image_id"] + 1), NARROW)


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
    rows = np.random.default_rng(0).random((1 + VCR_OBJECTS, width), np.float32)
    images = range(1 + int(count / VCR_QUESTIONS_PER_IMAGE))
    fake_features.write_h5(path, ((f"{image}/features", rows) for image in images))


def vcr_embeddings(path: Path, annotations: Path, task: str) -> None:
    rows = np.random.default_rng(0).standard_normal((200, 768)).astype(np.float16)

    def arrays() -> Iterator[tuple[str, NDArray[np.float16]]]:
        for number, question in enumerate(read_questions(annotations)):
            query, *responses = list(question_items(number, question))[TASKS.index(task)].words
            for choice, response in enumerate(responses):
                yield f"{number}/ctx_{task}{choice}", rows[: len(query)]
                yield f"{number}/answer_{task}{choice}", rows[: len(response)]

    fake_features.write_h5(path, arrays())
