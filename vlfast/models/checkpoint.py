"""Checkpoints: our folders, released files, and BERT models from `transformers`."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from vlfast.checkpoint.change import Change, Code
from vlfast.checkpoint.files import (
    CONFIG,
    WEIGHTS,
    describe,
    find_checkpoint,
    read_tensors,
    unlike,
    write_folder,
)
from vlfast.data.files.documents import read_json
from vlfast.data.remote import hub
from vlfast.data.sources import DEFAULT_TEXT_ENCODER, VISUAL_GENOME
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.engine.checkpoints import BEST, behind
from vlfast.engine.experiment import Experiment
from vlfast.errors import InputError
from vlfast.models.config import EncoderConfig
from vlfast.models.model import Model
from vlfast.models.released import (
    ANSWER_BIAS,
    TOKEN_TYPES,
    import_weights,
    is_two_stream,
    plain_keys,
    released_keys,
)


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, and what they assume of their inputs."""

    source: str  # where it came from, for messages
    config: EncoderConfig
    weights: dict[str, Tensor]  # under our names; an imported one may lack whole heads
    load_tokenizer: Callable[[], Tokenizer]  # deferred, since scoring tokens needs no download
    feature_source: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)  # the method's input settings
    stored: tuple[str, ...] = ()  # the weights' names as --init found them, before any was dropped
    experiment: Experiment | None = None  # the user's own code that trained it
    change: Change | None = None  # with one, `weights` has only what fits the unaltered model
    max_regions: int | None = None  # the user's limit for scoring, in place of that in `inputs`

    @property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @property
    def attention(self) -> str:
        return self.inputs.get("attention", "joint")

    def scoring_model(self) -> Model:
        model = Model(self.config)
        fresh = model.load(self.weights)
        if self.change:
            self.change.remake(model)
            fresh = []
        needed = [name for name in fresh if not name.startswith(("word_head", "region_head"))]
        if needed:
            keys = [key for name in needed for key in released_keys(name, self.config.two_stream)]
            raise InputError(
                f"{self.source} cannot score, since it lacks {', '.join(keys)}. "
                "Train from it with --init."
            )
        return model.eval().requires_grad_(False)


def tokenizer_loader(name_or_dir: str | Path) -> Callable[[], Tokenizer]:
    return functools.cache(lambda: Tokenizer.load(name_or_dir))


def save_checkpoint(checkpoint: Checkpoint, weights: dict[str, Tensor], folder: Path) -> None:
    """Writes `weights` with everything else that `checkpoint` says of them."""
    description = {
        **checkpoint.inputs,
        "vocabulary_hash": checkpoint.tokenizer.vocabulary_hash,
        "tokenizer_rules": checkpoint.tokenizer.rules,
        "feature_source": checkpoint.feature_source,
        "model": asdict(checkpoint.config),
    }
    if checkpoint.experiment:
        description["experiment"] = asdict(checkpoint.experiment)
    write_folder(folder, description, weights)
    checkpoint.tokenizer.save(folder)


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
    return Checkpoint(str(path), sizes, weights, tokenizer_loader(text_encoder), features)


def load_any(name: str, flag: str) -> Checkpoint:
    """What `load_checkpoint` or else `load_text_encoder` opens. `flag` is for messages."""
    path = Path(name)
    ours = path.is_file() or behind(path / BEST).is_dir() or describe(path) is not None
    return load_checkpoint(path) if ours else load_text_encoder(name, flag)


def load_text_encoder(name: str, flag: str = "--text-encoder") -> Checkpoint:
    """A BERT-architecture model from the hub or a folder, with whichever heads it has."""
    from transformers import AutoConfig

    remedy = f"Give {flag} a hub name or, when offline, a folder written by save_pretrained."
    folder = hub.model_folder(name, [CONFIG], remedy)
    if (folder / CONFIG).is_file():
        read_json(folder / CONFIG)  # within the limits, which transformers lacks
    try:
        config = EncoderConfig.from_json(AutoConfig.from_pretrained(folder).to_dict(), name)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the text encoder {name!r}. {remedy}\n{error}") from None

    state: dict[str, Tensor] = {}
    for file in hub.weight_files(name, remedy):
        state |= plain_keys(read_tensors(file))
    if TOKEN_TYPES in state:
        state[TOKEN_TYPES] = state[TOKEN_TYPES][:2]
    return Checkpoint(name, config, import_weights(state, config, name), tokenizer_loader(name))


def read_config(path: Path) -> EncoderConfig:
    return EncoderConfig.from_json(read_json(path), path)


def _load_folder(folder: Path, recipe: Code) -> Checkpoint:
    description = describe(folder)
    if description is None:
        raise InputError(
            f"{folder} is not a vlfast checkpoint. Name a run's best/ or last/ folder or a "
            "released file; a transformers model goes to --text-encoder."
        )
    if description.get("method") == "vcr":
        raise InputError(
            f"{folder} holds a TAB-VCR or R2C model, not a BERT. Use it with VCR shards, in "
            "evaluate or a tabvcr or r2c recipe."
        )
    config = EncoderConfig.from_json(description.pop("model", None), folder / CONFIG)
    try:
        experiment = msgspec.convert(description.pop("experiment", None), Experiment | None)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder}/config.json: {error}. Copy the checkpoint again.") from None
    weights = read_tensors(folder / WEIGHTS)
    with torch.device("meta"):  # the config may declare any size
        wrong = unlike(dict(Model(config).named_parameters()), weights)
    if change := Change.of(experiment, recipe, folder, weights):
        weights = {name: tensor for name, tensor in weights.items() if name not in wrong}
    elif wrong:
        raise InputError(
            f"{folder}/model.safetensors does not match its config.json. Missing, unexpected or "
            f"misshapen: {', '.join(wrong)}. Copy the checkpoint again."
        )
    vocabulary_hash = description.pop("vocabulary_hash", None)
    rules = description.pop("tokenizer_rules", None)
    feature_source = description.pop("feature_source", None)
    checkpoint = Checkpoint(
        str(folder), config, weights, tokenizer_loader(folder), feature_source, description
    )
    tokenizer = checkpoint.tokenizer
    if tokenizer.vocabulary_hash != vocabulary_hash or tokenizer.differences(rules):
        raise InputError(f"{folder} holds another tokenizer than it was trained with. Restore it.")
    return replace(checkpoint, experiment=experiment, change=change)
