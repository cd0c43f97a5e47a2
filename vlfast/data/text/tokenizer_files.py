"""Opens a tokenizer's files. transformers does that, unless they are plain.

Plain files are those of a usual BERT, and those that vlfast saves. `tokenizers` reads them in
milliseconds, where importing transformers takes seconds.
"""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from vlfast.data.files.documents import read_entries, read_json
from vlfast.data.remote import hub
from vlfast.errors import InputError

BERT_SPECIALS = {
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
}
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
FILES = ["tokenizer.json", "vocab.txt", "added_tokens.json", "config.json", *SETTINGS_FILES]
OTHER_FILES = ["vocab.json", "merges.txt", "*.model"]
REMEDY = "Or give a folder that holds tokenizer.json or vocab.txt."

BERT_CLASSES = (None, "BertTokenizer", "BertTokenizerFast")
AS_SAVED = ("PreTrainedTokenizerFast", "TokenizersBackend")  # which take tokenizer.json as it is
NORMALIZER = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
# Settings that are plain at these values, and those that never change a text's own ids.
USUAL = {"tokenize_chinese_chars": True, "do_basic_tokenize": True}
INERT = {
    *("model_max_length", "max_len", "max_length", "stride", "pad_to_multiple_of"),
    *("padding_side", "truncation_side", "truncation_strategy", "pad_token_type_id"),
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "tokenizer_class"),
    *("backend", "is_local", "local_files_only", "clean_up_tokenization_spaces"),
}

Backend = tuple[tokenizers.Tokenizer, dict[str, str]]  # with its special tokens, by role


def load_backend(name: str) -> Backend:
    folder = hub.model_folder(name, FILES, REMEDY)
    settings: dict[str, Any] = {}
    for file in SETTINGS_FILES:
        if (folder / file).is_file():
            settings |= read_json(folder / file, dict)
    if not settings.get("tokenizer_class") and (folder / "config.json").is_file():
        model = read_json(folder / "config.json", dict)  # which AutoTokenizer then goes by
        implied = None if model.get("model_type", "bert") == "bert" else "AutoTokenizer"
        settings["tokenizer_class"] = model.get("tokenizer_class") or implied
    if _is_plain(folder, settings) and (loaded := _load_plain(folder, name, settings)):
        return loaded
    return _load_with_transformers(name, settings)


def special_id(vocabulary: dict[str, int], token: str, name: str) -> int:
    if token not in vocabulary:
        raise InputError(f"The vocabulary of {name} has no {token}. Use a BERT model's tokenizer.")
    return vocabulary[token]


def word_piece(
    vocabulary: dict[str, int], name: str, specials: dict[str, str], lowercase: bool | None = None
) -> tokenizers.Tokenizer:
    """BERT's. By default it lower-cases unless the vocabulary has capitals."""
    unknown, sep, cls = (
        (specials[role], special_id(vocabulary, specials[role], name))
        for role in ("unk_token", "sep_token", "cls_token")
    )
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown[0]))
    lowercase = not _is_cased(vocabulary) if lowercase is None else lowercase
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(sep, cls)
    backend.decoder = decoders.WordPiece()
    return backend


def _is_cased(vocabulary: dict[str, int]) -> bool:
    return "The" in vocabulary or "A" in vocabulary


def _is_plain(folder: Path, settings: dict[str, Any]) -> bool:
    kind = settings.get("tokenizer_class")
    added = settings.get("added_tokens_decoder") or {}
    known = {*INERT, *BERT_SPECIALS, *NORMALIZER, "added_tokens_decoder"}
    return (
        kind in (*BERT_CLASSES, *AS_SAVED)
        and not (folder / "added_tokens.json").exists()
        and isinstance(added, dict)
        and all(_content(token) in BERT_SPECIALS.values() for token in added.values())
        and all(isinstance(_content(settings.get(role) or ""), str) for role in BERT_SPECIALS)
        and all(isinstance(settings.get(key), bool | None) for key in NORMALIZER)
        and all(
            key in known or (value == USUAL[key] if key in USUAL else value in (None, [], {}))
            for key, value in settings.items()
        )
    )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _load_plain(folder: Path, name: str, settings: dict[str, Any]) -> Backend | None:
    specials = {role: _content(settings.get(role) or bert) for role, bert in BERT_SPECIALS.items()}
    kind = settings.get("tokenizer_class")
    if (path := folder / "tokenizer.json").is_file():
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} is damaged ({error}). Fetch or save it again.") from None
    elif (path := folder / "vocab.txt").is_file():
        backend = word_piece(_vocabulary(path), name, specials)
    else:
        return None
    if not isinstance(backend.normalizer, normalizers.BertNormalizer):
        return (backend, specials) if kind in (None, *AS_SAVED) else None  # BERT's has its own
    for key, field in NORMALIZER.items():
        if settings.get(key) is not None:  # as in transformers, these win
            setattr(backend.normalizer, field, settings[key])
    return backend, specials


def _vocabulary(path: Path) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(read_entries(path))}


def _load_with_transformers(name: str, settings: dict[str, Any]) -> Backend:
    folder = hub.model_folder(name, FILES + OTHER_FILES, REMEDY)
    if not any(next(folder.glob(file), None) for file in FILES[:2] + OTHER_FILES):
        raise InputError(
            f"{name} has neither tokenizer.json nor vocab.txt, nor another vocabulary. Name a BERT "
            "model on the Hugging Face hub, or a folder that holds one of those files."
        )
    import transformers

    load: Any = transformers.AutoTokenizer
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if settings.get("tokenizer_class") in BERT_CLASSES and (folder / "vocab.txt").is_file():
        load = transformers.BertTokenizer  # AutoTokenizer may have no class or config to go by
        if settings.get("do_lower_case") is None:
            options["do_lower_case"] = not _is_cased(_vocabulary(folder / "vocab.txt"))
    try:
        loaded = load.from_pretrained(folder, **options)
    except Exception as error:  # each class raises its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers cannot load the tokenizer of {name}. Fetch or save it again. The "
            f"library said: {reason}"
        ) from None
    if not loaded.is_fast:
        raise InputError(
            f"The tokenizer of {name} is a {type(loaded).__name__}, which is written in Python and "
            "cannot be saved as a checkpoint's tokenizer.json. Choose another --text-encoder."
        )
    specials = {role: str(getattr(loaded, role) or bert) for role, bert in BERT_SPECIALS.items()}
    return loaded.backend_tokenizer, specials
