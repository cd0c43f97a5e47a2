"""Text to word pieces, and what identifies the way in which that is done."""

import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from vlfast.console import say
from vlfast.data.text.tokenizer_files import BERT_SPECIALS, load_backend, special_id, word_piece
from vlfast.errors import InputError

UNUSUAL = 0.01  # a share of unknown tokens
CHUNK = 16384  # texts per call; an encoding takes far more memory than its ids

Rules = dict[str, str]


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, specials: dict[str, str], name: str) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # "[SEP]" in a text is split like any other word
        self._backend = backend
        self._vocabulary: dict[str, int] = backend.get_vocab()
        self._specials = {role: text for role, text in specials.items() if text in self._vocabulary}
        self.name = name
        self.cls, self.sep, self.mask = (
            special_id(self._vocabulary, specials[role], name)
            for role in ("cls_token", "sep_token", "mask_token")
        )
        self.size = max(self._vocabulary.values()) + 1

    @classmethod
    def load(cls, name_or_dir: str | Path) -> "Tokenizer":
        """From a model on the Hugging Face hub, or a folder with a tokenizer's files."""
        name = str(name_or_dir)
        return cls(*load_backend(name), name)

    @classmethod
    def from_vocabulary(cls, vocabulary: dict[str, int], name: str = "custom") -> "Tokenizer":
        """Uncased BERT WordPiece. The vocabulary needs [CLS], [SEP], [MASK] and [UNK]."""
        return cls(word_piece(vocabulary, name, BERT_SPECIALS, lowercase=True), BERT_SPECIALS, name)

    @functools.cached_property
    def vocabulary_hash(self) -> str:
        return hashlib.sha256(json.dumps(self._vocabulary, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def rules(self) -> Rules:
        """All that decides a text's ids besides the vocabulary, such as lower-casing."""
        return _rules(self._backend, self._specials)

    @property
    def is_word_piece(self) -> bool:
        return isinstance(self._backend.model, tokenizers.models.WordPiece)

    def differences(self, rules: Rules | None) -> list[str]:
        """From the rules that a file recorded, in words. Format 1 recorded none.

        A setting that one side lacks is left out, since versions of `tokenizers` add some.
        """
        both = (
            (key, self.rules[key], own) for key, own in (rules or {}).items() if key in self.rules
        )
        return [f"{key} is {here}, not {there}" for key, here, there in both if here != there]

    def unusual_rules(self) -> list[str]:
        """How it differs from what its vocabulary would give as a bare vocab.txt."""
        if not self._vocabulary.keys() >= {"[CLS]", "[SEP]", "[UNK]"}:
            return []
        return self.differences(
            _rules(word_piece(self._vocabulary, self.name, BERT_SPECIALS), BERT_SPECIALS)
        )

    def encode(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Word pieces with no special tokens: text i is `ids[offsets[i] : offsets[i + 1]]`."""
        pieces, lengths = [np.empty(0, np.int32)], [0]
        for start in range(0, len(texts), CHUNK):
            chunk = list(texts[start : start + CHUNK])
            for text in chunk:  # the backend would take a pair of strings as one text
                if not isinstance(text, str):
                    raise InputError(f"Expected text, got {text!r}. Pass a string.")
            encodings = self._backend.encode_batch_fast(chunk, add_special_tokens=False)
            ids = [encoding.ids for encoding in encodings]
            if self._spellings:
                ids = list(map(self._spelled, ids))
            lengths += map(len, ids)
            pieces.append(np.fromiter(itertools.chain.from_iterable(ids), np.int32))
        return np.concatenate(pieces), np.cumsum(lengths, dtype=np.int32)

    def words(self, text: str) -> list[tuple[str, slice]]:
        """Each word as the text spells it, with its places among the ids that `encode` gives."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        owners, ids, spans, words, end = encoding.word_ids, encoding.ids, encoding.offsets, [], 0
        for _, group in itertools.groupby(range(len(owners)), owners.__getitem__):
            first, last = (places := list(group))[0], places[-1]
            start, end = end, end + len(self._spelled(ids[first : last + 1]))
            words.append((text[spans[first][0] : spans[last][1]].strip(), slice(start, end)))
        return words

    @functools.cached_property
    def _spellings(self) -> dict[int, list[int]]:
        """Special tokens as characters, if the model finds them in a text, as XLM-R's does."""
        if not isinstance(self._backend.model, tokenizers.models.Unigram):
            return {}
        ids = self._vocabulary
        return {
            ids[text]: [ids[character] for character in text if character in ids]
            for text in self._specials.values()
            if text != self._specials.get("unk_token")
        }

    def _spelled(self, ids: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [piece for one in ids for piece in self._spellings.get(one, [one])]

    def report_unknown(self, ids: NDArray[Any], uses: NDArray[Any] | None = None) -> None:
        """Says how much of a text the vocabulary lacks. `uses` counts each of the ids."""
        if len(ids):
            unknown = self._vocabulary.get(self._specials.get("unk_token", ""), -1)
            share = np.average(ids == unknown, weights=uses)
            advice = " Check that it suits the text's language and case." if share > UNUSUAL else ""
            say(f"{share:.2%} of the tokens are unknown to the tokenizer {self.name}.{advice}")

    def save(self, folder: Path) -> None:
        """Writes files that both `load` and transformers' AutoTokenizer read."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self._specials}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _rules(backend: tokenizers.Tokenizer, specials: dict[str, str]) -> Rules:
    described = msgspec.json.decode(backend.to_str())
    if (normalizer := described["normalizer"]) and normalizer.get("strip_accents", False) is None:
        normalizer["strip_accents"] = normalizer["lowercase"]  # as BertNormalizer takes it
    pieces = described["model"].pop("vocab", None)
    if isinstance(pieces, list):  # with scores, whose last digit changes when they are read back
        scores = np.array([score for _, score in pieces], np.float32)
        described["model"]["scores"] = hashlib.sha256(scores.tobytes()).hexdigest()
    # Special ones are split like other words, and so decide nothing.
    added = [token for token in described["added_tokens"] if not token["special"]]
    rules: Rules = {role: specials[role] for role in ("cls_token", "sep_token", "mask_token")}
    rules["added_tokens"] = _rule(added)
    for part in "normalizer", "pre_tokenizer", "model":
        settings = described[part] or {"type": None}
        rules |= {f"{part}.{key}": _rule(value) for key, value in settings.items()}
    return rules


def _rule(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= 32 else hashlib.sha256(text.encode()).hexdigest()[:32]
