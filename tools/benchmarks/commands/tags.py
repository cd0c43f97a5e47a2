"""Finding new tags, against NLTK's `pos_tag` and its `wup_similarity` for each noun and label."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import joblib
import nltk
import numpy as np
from nltk.corpus import wordnet

from benchmarks.checks import require
from benchmarks.harness import Bench
from benchmarks.report import Row
from vlfast.console import say
from vlfast.vcr.annotations import Question, Sentence
from vlfast.vcr.tags import nltk_data
from vlfast.vcr.tags.new_tags import Matcher, tag_questions, tagger_input
from vlfast.vcr.tags.tagger import Tagger
from vlfast.vcr.tags.wordnet import Nouns

# Questions: for us, for the peer, and for each core when all are used.
COUNTS = {"tiny": (5, 5, 2), "small": (1000, 10, 2000), "full": (10_000, 100, 4000)}
OBJECTS = ["person", "person", "person", "chair"]
FRAMES = (
    "P is holding the N .",
    "the N is near a N , so P will leave",
    "P wants to buy some Ns",
    "they are looking at her N because it seems very old .",
)
PHRASES = (1, 1, 1, 1, 1, 2, 2, 2, 2)  # of each sentence, for about VCR's lengths
DETECTIONS = 32

Matches = dict[int, list[int]]
Positions = list[tuple[int, str]]  # a sentence's nouns


def run(bench: Bench, name: str) -> Iterator[Row]:
    if None in map(nltk_data.installed, (nltk_data.WORDNET, nltk_data.TAGGER)):
        say(
            "Skipped: NLTK's WordNet and tagger are not installed. Fetch them with "
            "`python -m nltk.downloader wordnet averaged_perceptron_tagger_eng`."
        )
        return
    count, peer_count, per_core = COUNTS[bench.size.name]
    cores = joblib.cpu_count()
    questions, labels = _generate(max(count, per_core * cores))
    work = [(s, labels[q.image]) for q in questions[:count] for s in q.sentences]
    checked = work[: len(PHRASES) * peer_count]
    nouns, tagger = Nouns(), Tagger()
    given = [(_nouns(sentence, tagger.tag), found) for sentence, found in work]

    def fresh() -> Matcher:
        nouns.senses.clear()
        return Matcher(nouns, tagger)

    def ours_matching() -> list[Matches]:
        match = fresh().match
        return [match(words, found) for words, found in given]

    def ours() -> list[Matches]:
        find = fresh().find
        return [find(sentence, OBJECTS, found) for sentence, found in work]

    def ours_on_all_cores() -> list[Any]:
        found = tag_questions(questions[: per_core * cores], labels, processes=cores)
        return [matches for of_question in found for matches in of_question]

    def peer_matching() -> list[Matches]:
        return [_match(words, found) for words, found in given[: len(checked)]]

    def peer() -> list[Matches]:
        score = functools.cache(_similarity)  # as the released code does
        return [_match(_nouns(s, _pos_tag), found, score) for s, found in checked]

    expected = peer()
    require(any(expected), "NLTK finds no new tags, so nothing can be compared.")
    works = {"tags_matching": ours_matching, "tags": ours, "tags_all_cores": ours_on_all_cores}
    for case, find_all in works.items():
        same = all(got == want for got, want in zip(find_all(), expected, strict=False))
        require(same, f"{case} differs from NLTK's new tags.")

    # The tagging peer is `pos_tag` alone, as if its matching took no time.
    spelt = [tagger_input(sentence, OBJECTS)[0] for sentence, _ in checked]
    seconds = bench.race(
        works | {"wup": peer_matching, "pos_tag": lambda: [nltk.pos_tag(s) for s in spelt]}
    )
    for case, done, used, (other, described), target in [
        ("tags_matching", count, 1, ("wup", "wup_similarity per noun and label"), 100.0),
        ("tags", count, 1, ("pos_tag", "nltk.pos_tag alone"), 2.5),
        ("tags_all_cores", per_core * cores, cores, ("pos_tag", "nltk.pos_tag alone"), 2.5 * cores),
    ]:
        yield Row(
            case,
            "cpu",
            "questions/s",
            done / seconds[case],
            described,
            peer_count / seconds[other],
            target_ratio=target,
            sizes={"questions": done, "peer_questions": peer_count, "processes": used},
            note="NLTK's data is loaded. On one core, each lap starts with no senses or matches.",
        )


def _similarity(word: str, label: str) -> float:
    senses = wordnet.synsets(label, "n")
    lemma = nltk.WordNetLemmatizer().lemmatize(word)
    return wordnet.synsets(lemma, "n")[0].wup_similarity(senses[0]) if senses else 0.0


def _match(nouns: Positions, labels: Sequence[str], score: Any = _similarity) -> Matches:
    matches = {}
    for position, text in nouns:
        if not wordnet.synsets(word := text.lower(), "n"):
            continue
        scores = {label: 2 if label == word else score(word, label) for label in set(labels)}
        best = max(labels, key=scores.__getitem__)
        label = best if scores[best] >= 0.95 else "man" if word == "men" else None
        if found := [detection for detection, other in enumerate(labels) if other == label]:
            matches[position] = found
    return matches


def _pos_tag(words: list[str]) -> list[str]:
    return [tag for _, tag in nltk.pos_tag(words)]


def _nouns(sentence: Sentence, tag: Any) -> Positions:
    words, starts = tagger_input(sentence, OBJECTS)
    tags = tag(words)
    return [
        (position, token)
        for position, token in enumerate(sentence)
        if isinstance(token, str) and tags[starts[position]] in ("NN", "NNS")
    ]


def _generate(count: int) -> tuple[list[Question], dict[int, list[str]]]:
    """Three questions an image. Nouns and labels follow Zipf's law, with the same order."""
    rng = np.random.default_rng(0)
    lemmas = sorted(lemma for lemma in wordnet.all_lemma_names("n") if lemma.isalpha())
    words = rng.choice(lemmas, 10_000, replace=False)

    def draw(vocabulary: int, size: int) -> list[str]:
        odds = 1 / np.arange(3, 3 + vocabulary)
        return words[rng.choice(vocabulary, size, p=odds / odds.sum())].tolist()

    nouns = iter(draw(len(words), 2 * sum(PHRASES) * count))
    frames = iter(rng.integers(len(FRAMES), size=sum(PHRASES) * count).tolist())

    def sentence(phrases: int) -> Sentence:
        slots = [slot for _ in range(phrases) for slot in FRAMES[next(frames)].split()]
        return [
            [place % 3] if slot == "P" else next(nouns) + slot[1:] if slot[0] == "N" else slot
            for place, slot in enumerate(slots)
        ]

    questions = []
    for number in range(count):
        asked, *responses = map(sentence, PHRASES)
        questions.append(
            Question(str(number), number // 3, OBJECTS, asked, responses[:4], responses[4:])
        )
    detected = draw(1600, DETECTIONS * (images := questions[-1].image + 1))
    return questions, {i: detected[DETECTIONS * i : DETECTIONS * (i + 1)] for i in range(images)}
