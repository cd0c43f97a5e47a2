"""Text to word pieces, through `tokenizers` alone: importing transformers takes seconds."""

import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from vlfast.data import hub
from vlfast.data.files import read_entries, read_json
from vlfast.errors import InputError

BERT_SPECIALS = {
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
}
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
CHUNK = 16384  # texts per call; an encoding takes far more memory than its ids


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, name: str, specials: dict[str, str]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # "[SEP]" in a text is split like any other word
        self._backend = backend
        self._vocabulary: dict[str, int] = backend.get_vocab()
        self._specials = {role: text for role, text in specials.items() if text in self._vocabulary}
        self.name = name
        self.cls, self.sep, self.mask = (
            _special_id(self._vocabulary, specials[role], name)
            for role in ("cls_token", "sep_token", "mask_token")
        )
        self.size = max(self._vocabulary.values()) + 1

    @classmethod
    def load(cls, name_or_dir: str | Path) -> "Tokenizer":
        """From a model on the Hugging Face hub, or a folder with tokenizer.json or vocab.txt."""
        name = str(name_or_dir)
        remedy = "Or give a folder that holds tokenizer.json or vocab.txt."
        folder = hub.model_folder(name, ["tokenizer.json", "vocab.txt", *SETTINGS_FILES], remedy)
        settings: dict[str, Any] = {}
        for file in SETTINGS_FILES:
            if (folder / file).is_file():
                settings |= read_json(folder / file, dict)
        specials = {}
        for role, default in BERT_SPECIALS.items():
            token = settings.get(role) or default
            specials[role] = token["content"] if isinstance(token, dict) else token

        if (file_path := folder / "tokenizer.json").is_file():
            backend = _parse(file_path)
        elif (file_path := folder / "vocab.txt").is_file():
            vocabulary = {piece: number for number, piece in enumerate(read_entries(file_path))}
            cased = "The" in vocabulary or "A" in vocabulary
            backend = _word_piece(vocabulary, name, specials, lowercase=not cased)
        else:
            raise InputError(
                f"{name} has neither tokenizer.json nor vocab.txt. Name a BERT model on the "
                "Hugging Face hub, or a folder that holds one of those files."
            )
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            for key, field in ("do_lower_case", "lowercase"), ("strip_accents", "strip_accents"):
                if settings.get(key) is not None:  # as in transformers, these win
                    setattr(backend.normalizer, field, settings[key])
        return cls(backend, name, specials)

    @classmethod
    def from_vocabulary(cls, vocabulary: dict[str, int], name: str = "custom") -> "Tokenizer":
        """Uncased BERT WordPiece. The vocabulary needs [CLS], [SEP], [MASK] and [UNK]."""
        return cls(
            _word_piece(vocabulary, name, BERT_SPECIALS, lowercase=True), name, BERT_SPECIALS
        )

    @functools.cached_property
    def vocabulary_hash(self) -> str:
        return hashlib.sha256(json.dumps(self._vocabulary, sort_keys=True).encode()).hexdigest()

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
            lengths += map(len, ids)
            pieces.append(np.fromiter(itertools.chain.from_iterable(ids), np.int32))
        return np.concatenate(pieces), np.cumsum(lengths, dtype=np.int32)

    def save(self, folder: Path) -> None:
        """Writes files that both `load` and transformers' AutoTokenizer read."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self._specials}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _special_id(vocabulary: dict[str, int], token: str, name: str) -> int:
    if token not in vocabulary:
        raise InputError(f"The vocabulary of {name} has no {token}. Use a BERT model's tokenizer.")
    return vocabulary[token]


def _word_piece(
    vocabulary: dict[str, int], name: str, specials: dict[str, str], lowercase: bool
) -> tokenizers.Tokenizer:
    unknown, sep, cls = (
        (specials[role], _special_id(vocabulary, specials[role], name))
        for role in ("unk_token", "sep_token", "cls_token")
    )
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown[0]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(sep, cls)
    backend.decoder = decoders.WordPiece()
    return backend


def _parse(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is damaged ({error}). Fetch or save it again.") from None
