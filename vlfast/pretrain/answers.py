"""VQA's answers: their normal form, the list that the head chooses from, and their credit."""

import pickle
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec

from vlfast.data.files.documents import read_json
from vlfast.data.files.pickles import load_plain
from vlfast.errors import InputError

ANNOTATORS = 10
# The benchmark's min(1, agreeing / 3), averaged over every nine annotators, is min(1, 0.3·votes).
CREDIT = 0.3
TYPES = {"yes/no": "yes_no", "number": "number", "other": "other"}  # and their metrics' names

_MARKS = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")
_NUMBERS = "zero one two three four five six seven eight nine ten"
# The benchmark restores one missing apostrophe in these, and in no others.
_CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't
    needn't oughtn't shan't shouldn't wasn't weren't won't wouldn't
    could've might've must've not've should've they've we've what've where've who've would've you've
    he'd how'd it'd someone'd something'd there'd they'd where'd who'd you'd
    how'll it'll somebody'll someone'll something'll they'll what'll who'll why'll you'll
    he's how's somebody's someone's that's there's what's when's where's who's why's
    there're they're what're why're you're
    couldn't've hadn't've mightn't've shouldn't've wouldn't've he'd've it'd've she'd've
    somebody'd've someone'd've something'd've there'd've they'd've we'd've who'd've you'd've
    ma'am o'clock 'ow's'at 'twas y'all y'all'll y'all'd've
"""
_WORDS = {
    **dict.fromkeys(["a", "an", "the"], ""),
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTIONS.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
    "none": "0",
    "somebody'd": "somebodyd",  # the benchmark has this one backwards
}


def normalise(answer: str) -> str:
    """The form in which the benchmark compares answers."""
    text = " ".join(answer.lower().split())
    grouped = re.search(r"\d,\d", text)

    def gap(mark: re.Match[str]) -> str:
        return "" if grouped or f"{mark[0]} " in text or f" {mark[0]}" in text else " "

    words = re.sub(r"\.(?!\d)", "", _MARKS.sub(gap, text)).split()
    return " ".join(filter(None, (_WORDS.get(word, word) for word in words)))


def common_answers(consensus: Iterable[str], least: int) -> list[str]:
    """Those that are the consensus at least `least` times, in alphabetical order."""
    counts: Counter[str] = Counter()
    for answer, count in Counter(consensus).items():
        counts[normalise(answer)] += count
    return sorted(answer for answer, count in counts.items() if count >= least)


def read_answers(path: Path) -> list[str]:
    expected = "It must be a list of answers in quotes, or a map from each to its class."
    schema = list[str] | dict[str, int]
    if path.suffix.lower() in (".pkl", ".pickle"):  # as ViLBERT's trainval_label2ans.pkl
        try:
            answers = msgspec.convert(load_plain(path.read_bytes()), schema)
        except (pickle.UnpicklingError, msgspec.ValidationError) as error:
            raise InputError(f"{path}: {error}. {expected}") from None
    else:
        answers = read_json(path, schema, expected)
    if isinstance(answers, dict):
        if sorted(answers.values()) != list(range(len(answers))):
            raise InputError(f"{path}: the classes must be 0 to {len(answers) - 1}, once each.")
        answers = sorted(answers, key=answers.__getitem__)
    if not answers:
        raise InputError(f"{path} has no answers. {expected}")
    first: dict[str, int] = {}
    for label, answer in enumerate(answers):
        if (earlier := first.setdefault(normalise(answer), label)) != label:
            raise InputError(
                f"{path}: {answers[earlier]!r} and {answer!r}, classes {earlier} and {label}, are "
                "the same answer to VQA. Remove one."
            )
    return answers
