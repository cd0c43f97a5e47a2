import json
import random
import zipfile
from pathlib import Path

import nltk
import pytest

from vlfast.errors import InputError
from vlfast.vcr import find_new_tags
from vlfast.vcr.annotations import read_questions
from vlfast.vcr.tags import nltk_data as data
from vlfast.vcr.tags.new_tags import Matcher, tag_questions, tagger_input
from vlfast.vcr.tags.tagger import Tagger
from vlfast.vcr.tags.wordnet import Nouns

CASES = json.loads((Path(__file__).parents[1] / "golden/vcr/new_tags.json").read_bytes())["cases"]


@pytest.fixture(scope="module")
def tagger(nltk_data):
    return Tagger()


@pytest.fixture(scope="module")
def nouns(nltk_data):
    return Nouns()


@pytest.fixture(scope="module")
def real_questions(real_data):
    return read_questions(real_data / "vcr" / "gd_vcr.jsonl")


def test_tagger_input_is_the_released():
    for case in CASES:
        words, starts = tagger_input(case["sentence"], case["objects"])
        assert words == case["tagger_input"]
        for token, start in zip(case["sentence"], starts, strict=True):
            assert isinstance(token, list) or words[start] == token


def test_parts_of_speech_and_new_tags_are_the_released(tagger):
    for case in CASES:
        assert tagger.tag(case["tagger_input"]) == case["pos"]
        found = find_new_tags(case["sentence"], case["objects"], case["labels"])
        assert found == {int(position): tags for position, tags in case["new_tags"].items()}


def test_the_tagger_agrees_with_nltk_on_real_sentences(tagger, real_questions):
    sentences = {tuple(tagger_input(s, q.objects)[0]) for q in real_questions for s in q.sentences}
    assert len(sentences) > 2000
    odd = ("", "1999", "3rd", "x-ray", "-", "-START-", "dining table", "İ", "Café", "")
    for words in [*sentences, odd, ()]:
        expected = [tag for _, tag in nltk.pos_tag(list(words))]
        assert tagger.tag(words) == expected
        assert tagger.tag(words, 3) == expected[:3]


def test_forms_and_similarity_are_nltks(nouns, tagger):
    """Relatives, since two random nouns never come near the threshold."""
    from nltk.corpus import wordnet

    rng, matched = random.Random(0), 0
    matcher = Matcher(nouns, tagger)
    assert nouns.forms("involucra") == wordnet._morphy("involucra", "n")  # listed twice
    words = rng.sample(sorted(wordnet.all_lemma_names("n")), 200)
    for word in [*words, "dogs", "glasses", "men", "women", "wolves", "axes", "person"]:
        for spelling in word, word + "s", word + "es":
            assert nouns.forms(spelling) == wordnet._morphy(spelling, "n")
        lemma = nltk.WordNetLemmatizer().lemmatize(word)
        sense = wordnet.synsets(lemma, "n")[0]
        parents = sense.hypernyms() + sense.instance_hypernyms()
        relatives = [sense, *parents, *sense.hyponyms()[:2]]
        relatives += [s for parent in parents for s in parent.hypernyms() + parent.hyponyms()[:2]]
        for label in {s.lemma_names()[-1].lower() for s in relatives} | {rng.choice(words)}:
            score = sense.wup_similarity(wordnet.synsets(label, "n")[0])
            assert nouns.similarity(nouns.first_sense(lemma), nouns.first_sense(label)) == score
            expected = score >= 0.95 or label == word or (word, label) == ("men", "man")
            assert matcher.match([(0, word)], [label]) == ({0: [0]} if expected else {})
            matched += expected and label != word
    assert matched > 100


def test_relaxed_matching_is_opt_in(nltk_data):
    sentence = ["The", "dogs", "ate", "the", "cellphone", "."]
    labels = ["dog", "mobile phone", "dog"]
    assert find_new_tags(sentence, [], labels) == {}
    assert find_new_tags(sentence, [], labels, relaxed=True) == {1: [0, 2], 4: [1]}


def test_a_result_is_the_callers_own(nltk_data):
    find_new_tags(["a", "cup"], [], ["cup"])[1].clear()
    assert find_new_tags(["a", "cup"], [], ["cup"]) == {1: [0]}
    assert find_new_tags(["a", "cup"], [], []) == find_new_tags([], [], ["cup"]) == {}


@pytest.mark.parametrize("tag", [[1], [-1], []])
def test_a_tag_outside_the_objects_is_refused(tag):
    with pytest.raises(InputError, match="does not point into the 1 objects"):
        find_new_tags([tag, "smiles"], ["person"], ["cup"])


def test_processes_keep_the_order(nltk_data, real_questions):
    labels = {q.image: CASES[q.image % len(CASES)]["labels"] for q in real_questions}
    expected = [
        [find_new_tags(sentence, q.objects, labels[q.image]) for sentence in q.sentences]
        for q in real_questions
    ]
    assert sum(map(any, expected)) > 50
    assert tag_questions(real_questions, labels, processes=2) == expected


def test_wordnet_is_fetched_once_and_read_zipped(nltk_data, tmp_path, monkeypatch):
    source, fetched = Path(data.require(data.WORDNET).path), []

    def download(name, **options):
        fetched.append(name)
        (tmp_path / "corpora").mkdir()
        with zipfile.ZipFile(tmp_path / "corpora/wordnet.zip", "w") as archive:
            archive.mkdir("wordnet")
            for file in "data.noun", "index.noun", "noun.exc":
                archive.write(source / file, f"wordnet/{file}")

    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", download)
    assert Nouns().forms("geese") == Nouns().forms("goose") == ["goose"]
    assert fetched == ["wordnet"]


@pytest.mark.parametrize("load", [Nouns, Tagger])
def test_offline_says_how_to_install_the_data(load, monkeypatch):
    def download(name, **options):
        raise ValueError(f"Error loading {name}: Temporary failure in name resolution")

    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", download)
    with pytest.raises(InputError, match=r"nltk\.downloader .* NLTK_DATA .* name resolution"):
        load()


def test_another_wordnet_is_refused(tmp_path, monkeypatch):
    (tmp_path / data.WORDNET).mkdir(parents=True)
    (tmp_path / data.WORDNET / "data.noun").write_text("  14 WordNet 3.1 Copyright 2011\n")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r"is not WordNet 3\.0"):
        Nouns()
