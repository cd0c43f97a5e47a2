"""Small input files, written as their sources write them."""

import itertools
import json

from vlfast.data.text.tokenizer import Tokenizer

WORDS = ["is", "it", "a", "cat", "dog", "red", "blue", "yes", "no", "two", "cafe", "##s", "[", "]"]
VOCABULARY = {
    piece: i for i, piece in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
}


def small_tokenizer():
    return Tokenizer.from_vocabulary(VOCABULARY)


def pieces(ids, offsets):
    assert offsets[0] == 0 and offsets[-1] == len(ids)
    ids = ids.tolist()
    return [ids[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def write_json(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def small_dialogs():
    """Images 11, 12 and 13, each with three rounds of four options."""
    return {
        "data": {
            "questions": ["is it a cat", "is it red", "two dogs"],
            "answers": ["yes", "no", "a blue café", ""],
            "dialogs": [
                {
                    "image_id": image_id,
                    "caption": "a red cat",
                    "dialog": [
                        {
                            "question": i,
                            "answer": i,
                            "answer_options": [3, 2, 1, 0],
                            "gt_index": 3 - i,
                        }
                        for i in range(3)
                    ],
                }
                for image_id in (11, 12, 13)
            ],
        }
    }


def vcr_line(annot_id, img_id):
    choices = [["café", [0]]] * 4
    question = {"objects": ["person"], "question": ["谁", [0]], "img_id": img_id}
    question |= {"rationale_choices": choices, "answer_choices": choices, "annot_id": annot_id}
    return (
        json.dumps(question | {"rationale_label": 1, "answer_label": 2}, ensure_ascii=False) + "\n"
    )
