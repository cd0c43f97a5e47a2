"""New tags: the nouns of a sentence that name something a detector found in the image.

Few words match any label, so words are matched first, and a sentence goes through the
part-of-speech tagger only as far as its last match.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence

from vlfast.console import progress
from vlfast.vcr.annotations import NewTags, Question, Token, check_tags
from vlfast.vcr.tags.tagger import CACHED_WORDS, Tagger
from vlfast.vcr.tags.wordnet import Nouns, Sense, wu_palmer
from vlfast.vcr.words import NAMES, PERSON

THRESHOLD = 0.95
NOUNS = ("NN", "NNS")
CHUNK = 500  # questions sent to a process at a time
WORTH_A_PROCESS = 4000  # questions; a process takes seconds to load NLTK's data


def find_new_tags(
    sentence: Sequence[Token], objects: Sequence[str], labels: Sequence[str], relaxed: bool = False
) -> dict[int, list[int]]:
    """Maps the position of each noun that matches a label to the detections with that label.

    A token of `sentence` is a word or a list of indices into `objects`, the classes of VCR's
    boxes. `labels` has one lower-case label a detection. By default the matches are the released
    code's, in which "dogs" misses "dog" and a label with a space never matches; `relaxed` mends
    both.
    """
    check_tags(sentence, objects)
    return _matcher(relaxed).find(sentence, objects, labels)


def tag_questions(
    questions: Sequence[Question],
    labels: Mapping[int, Sequence[str]],
    relaxed: bool = False,
    processes: int | None = None,
) -> list[list[NewTags]]:
    """The new tags of each question's `sentences`. `labels` is by image number.

    By default it uses all cores, if there are enough questions to repay starting them.
    """
    import joblib
    import nltk

    _matcher(relaxed)  # fetches NLTK's data once, not in each process
    processes = processes or min(joblib.cpu_count(), 1 + len(questions) // WORTH_A_PROCESS)
    chunks = (questions[start : start + CHUNK] for start in range(0, len(questions), CHUNK))
    jobs = (
        joblib.delayed(_tag_chunk)([(q, labels[q.image]) for q in chunk], relaxed, nltk.data.path)
        for chunk in chunks
    )
    found: list[list[NewTags]] = []
    with progress("Finding new tags", len(questions), "questions") as advance:
        for done in joblib.Parallel(processes, return_as="generator")(jobs):
            found += done
            advance(len(done))
    return found


def images_that_could_match(
    questions: Sequence[Question], labels: Sequence[str], relaxed: bool = False
) -> set[int]:
    """No other image can get a new tag, whichever of these labels it shows."""
    matcher = _matcher(relaxed)
    matches = functools.cache(lambda word: bool(matcher.match([(0, word)], labels)))
    return {
        question.image
        for question in questions
        if any(isinstance(t, str) and matches(t) for s in question.sentences for t in s)
    }


def tagger_input(sentence: Sequence[Token], objects: Sequence[str]) -> tuple[list[str], list[int]]:
    """The sentence with its tags spelt out, and where each of its tokens starts in that."""
    words: list[str] = []
    starts = []
    for position, token in enumerate(sentence):
        starts.append(len(words))
        if isinstance(token, str):
            words.append(token)
            continue
        *others, last = (
            NAMES[i % len(NAMES)] if objects[i] == PERSON else objects[i] for i in token
        )
        words += [word for name in others for word in (name, ",")]
        match sentence[position + 1 : position + 4]:
            case [",", "and", [*_]]:  # the list goes on
                pass
            case _ if len(others) == 1:
                words[-1] = "and"
            case _ if others:
                words.append("and")
        words.append(last)
    return words, starts


class Matcher:
    """Works out each distinct word, label and pair of them once."""

    def __init__(self, nouns: Nouns, tagger: Tagger, relaxed: bool = False) -> None:
        self.nouns, self.tagger, self._relaxed = nouns, tagger, relaxed
        cached = functools.lru_cache(CACHED_WORDS)
        self._word, self._label = cached(self._word_sense), cached(self._label_sense)
        self._score = cached(self._similarity)
        self._image = functools.lru_cache(64)(self._index_labels)

    def find(
        self, sentence: Sequence[Token], objects: Sequence[str], labels: Sequence[str]
    ) -> dict[int, list[int]]:
        words = ((place, token) for place, token in enumerate(sentence) if isinstance(token, str))
        matches = self.match(words, labels)
        if not matches:
            return matches
        spelt, starts = tagger_input(sentence, objects)
        tags = self.tagger.tag(spelt, starts[max(matches)] + 1)
        return {place: found for place, found in matches.items() if tags[starts[place]] in NOUNS}

    def match(
        self, nouns: Iterable[tuple[int, str]], labels: Sequence[str]
    ) -> dict[int, list[int]]:
        """The detections that each (position, word) matches, if the word is used as a noun."""
        detections, below = self._image(tuple(labels))
        matches = {}
        for position, text in nouns:
            if (known := self._word(text)) is None:
                continue
            word, sense, subsumers = known
            label = word if word in detections else None
            if label is None and not subsumers.isdisjoint(below):
                scores = {
                    (self._score(sense, its_sense), -detections[near][0]): near
                    for subsumer in subsumers
                    for near, its_sense in below.get(subsumer, ())
                }
                if (best := max(scores))[0] >= THRESHOLD:
                    label = scores[best]
            if label is None and word == "men" and "man" in detections:
                label = "man"
            if label is not None:
                matches[position] = detections[label].copy()
        return matches

    def _index_labels(
        self, labels: tuple[str, ...]
    ) -> tuple[dict[str, list[int]], dict[Sense, list[tuple[str, Sense]]]]:
        """An image's detections by label, and its labels by the subsumers close enough to them."""
        detections: dict[str, list[int]] = {}
        for detection, label in enumerate(labels):
            detections.setdefault(label, []).append(detection)
        below: dict[Sense, list[tuple[str, Sense]]] = {}
        for label in detections:
            for subsumer, sense in self._label(label):
                below.setdefault(subsumer, []).append((label, sense))
        return detections, below

    def _word_sense(self, text: str) -> tuple[str, Sense, set[Sense]] | None:
        if not (forms := self.nouns.forms(word := text.lower())):
            return None
        sense = self.nouns.first_sense(min(forms, key=len))
        return word, sense, _close_subsumers(sense)

    def _label_sense(self, label: str) -> list[tuple[Sense, Sense]]:
        label = label.lower()
        if not (forms := self.nouns.forms(label.replace(" ", "_") if self._relaxed else label)):
            return []
        sense = self.nouns.first_sense(forms[0])
        return [(subsumer, sense) for subsumer in _close_subsumers(sense)]

    def _similarity(self, word: Sense, label: Sense) -> float:
        return 1.0 if self._relaxed and word is label else self.nouns.similarity(word, label)


def _close_subsumers(sense: Sense) -> set[Sense]:
    """The ancestors through which a sense could reach THRESHOLD.

    Two senses that share none cannot match, which spares nearly every pair its similarity.
    """
    return {sense} | {
        ancestor
        for ancestor in sense.links
        if wu_palmer(ancestor, 1) >= THRESHOLD  # a shallow one fails at any distance
        and wu_palmer(ancestor, sense.distance(ancestor)) >= THRESHOLD
    }


@functools.cache
def _language() -> tuple[Nouns, Tagger]:
    return Nouns(), Tagger()


@functools.cache
def _matcher(relaxed: bool) -> Matcher:
    return Matcher(*_language(), relaxed)


def _tag_chunk(
    chunk: list[tuple[Question, Sequence[str]]], relaxed: bool, data_path: list[str]
) -> list[list[NewTags]]:
    import nltk

    nltk.data.path[:] = data_path  # the caller may have added to it
    find, none = _matcher(relaxed).find, dict[int, list[int]]()  # most sentences share `none`
    return [
        [find(sentence, question.objects, labels) or none for sentence in question.sentences]
        for question, labels in chunk
    ]
