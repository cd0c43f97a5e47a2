"""Checkpoints: our folders, released files, and BERT models from `transformers`."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlfast.checkpoint.change import Code
from vlfast.checkpoint.description import (
    CONFIG,
    COPY_AGAIN,
    WEIGHTS,
    describe,
    find_checkpoint,
    is_on_hub,
)
from vlfast.checkpoint.files import read_tensors
from vlfast.checkpoint.fit import misfits, require_fit
from vlfast.checkpoint.saved import SavedModel
from vlfast.data.files.documents import read_json
from vlfast.data.remote import hub
from vlfast.data.sources import DEFAULT_TEXT_ENCODER, VISUAL_GENOME
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.checkpoints import BEST, behind
from vlfast.errors import InputError
from vlfast.models.config import EncoderConfig
from vlfast.models.families import family_in
from vlfast.models.model import Model
from vlfast.models.released import (
    ANSWER_BIAS,
    import_weights,
    is_two_stream,
    plain_keys,
    released_keys,
)


@dataclass(frozen=True)
class Checkpoint(SavedModel[EncoderConfig]):
    """The encoder's. Its `weights` may lack whole heads, and whatever a `change` altered."""

    load_tokenizer: Callable[[], Tokenizer]  # deferred, since scoring tokens needs no download
    _: KW_ONLY
    inputs: dict[str, Any] = field(default_factory=dict)  # the method's input settings
    stored: tuple[str, ...] = ()  # the weights' names as --init found them, before any was dropped
    max_regions: int | None = None  # the user's limit for scoring, in place of that in `inputs`

    @property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @property
    def attention(self) -> str:
        return self.inputs.get("attention", "joint")

    def details(self) -> dict[str, Any]:
        vocabulary, rules = self.tokenizer.vocabulary_hash, self.tokenizer.rules
        return self.inputs | {"vocabulary_hash": vocabulary, "tokenizer_rules": rules}

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        super().save(weights, folder)
        self.tokenizer.save(folder)

    def scoring_model(self) -> Model:
        model = Model(self.config)
        fresh = model.load(self.weights)
        self.alter(model)
        needed = [name for name in fresh if not name.startswith(("word_head", "region_head"))]
        if needed and not self.change:
            keys = [key for name in needed for key in released_keys(name, self.config.two_stream)]
            raise InputError(
                f"{self.source} cannot score, since it lacks {', '.join(keys)}. "
                "Train from it with --init."
            )
        return model.eval().requires_grad_(False)


def tokenizer_loader(name_or_dir: str | Path) -> Callable[[], Tokenizer]:
    return functools.cache(lambda: Tokenizer.load(name_or_dir))


def load_checkpoint(
    path: Path,
    config: Path | None = None,
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    recipe: Code = None,
) -> Checkpoint:
    """Opens a checkpoint folder, a run folder's best, or a released file.

    `config` and `text_encoder` give a released file's sizes and tokenizer. A model that an
    experiment changed needs `recipe`: that experiment, or its file, which is then run.
    """
    if (path := find_checkpoint(path)).is_dir():
        return _load_folder(path, recipe)

    state = plain_keys(read_tensors(path))
    two_stream = is_two_stream(state)
    sizes = read_config(config) if config else EncoderConfig()
    sizes = replace(sizes, two_stream=two_stream, answers=len(state.get(ANSWER_BIAS, ())))
    weights = import_weights(state, sizes, path)
    features = VISUAL_GENOME if two_stream else None
    tokenizer = tokenizer_loader(text_encoder)
    return Checkpoint(str(path), sizes, weights, tokenizer, feature_source=features)


def load_any(name: str, flag: str) -> Checkpoint:
    """What `load_checkpoint` or else `load_text_encoder` opens. `flag` is for messages."""
    path = Path(name)
    folder = hub.model_folder(name, [CONFIG], _remedy(flag)) if is_on_hub(name) else path
    ours = path.is_file() or behind(path / BEST).is_dir() or describe(folder) is not None
    return load_checkpoint(path) if ours else load_text_encoder(name, flag)


def load_text_encoder(name: str, flag: str = "--text-encoder") -> Checkpoint:
    """A model of one of the families, from the hub or a folder, with whichever heads it has."""
    from transformers import AutoConfig

    remedy = _remedy(flag)
    folder = hub.model_folder(name, [CONFIG], remedy)
    family = family_in(folder, name)  # which also keeps the config within the limits
    try:
        values = AutoConfig.from_pretrained(folder).to_dict()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the text encoder {name!r}. {remedy}\n{error}") from None
    config = EncoderConfig.from_json(family.bert_settings(values), name)

    state: dict[str, Tensor] = {}
    for file in hub.weight_files(name, remedy):
        state |= plain_keys(read_tensors(file))
    config, state = family.as_bert(values, config, state)
    return Checkpoint(name, config, import_weights(state, config, name), tokenizer_loader(name))


def _remedy(flag: str) -> str:
    return f"Give {flag} a hub name or, when offline, a folder written by save_pretrained."


def read_config(path: Path) -> EncoderConfig:
    return EncoderConfig.from_json(read_json(path), path)


def _load_folder(folder: Path, recipe: Code) -> Checkpoint:
    if (about := describe(folder)) is None:
        raise InputError(
            f"{folder} is not a vlfast checkpoint. Name a run's best/ or last/ folder or a "
            "released file; a transformers model goes to --text-encoder."
        )
    if about.method and about.model and "hidden_size" not in about.model:
        raise InputError(
            f"{folder} holds a {about.method} model, not a BERT. Use it with {about.method} "
            "shards, in evaluate or in a recipe of the kind that trained it."
        )
    config, inputs = EncoderConfig.from_json(about.model, folder / CONFIG), dict(about.details)
    vocabulary_hash, rules = (inputs.pop(n, None) for n in ("vocabulary_hash", "tokenizer_rules"))
    saved = Checkpoint.read(
        folder, about, recipe, config, load_tokenizer=tokenizer_loader(folder), inputs=inputs
    )
    with torch.device("meta"):  # the config may declare any size
        expected = dict(Model(config).named_parameters())
    if saved.change:
        altered = misfits(expected, saved.weights)
        saved = replace(saved, weights={n: w for n, w in saved.weights.items() if n not in altered})
    else:
        message = f"{folder / WEIGHTS} does not match its {CONFIG}. {COPY_AGAIN}"
        require_fit(expected, saved.weights, message)
    if saved.tokenizer.vocabulary_hash != vocabulary_hash or saved.tokenizer.differences(rules):
        raise InputError(f"{folder} holds another tokenizer than it was trained with. Restore it.")
    return saved
