"""The settings of every recipe that trains the encoder, and of scoring with checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.engine.settings import Runtime, Training, added, require_range


@dataclass(frozen=True, kw_only=True)
class EncoderRecipe(Training):
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """The BERT, DistilBERT, RoBERTa or XLM-RoBERTa to start from without --init; a released
    file's tokenizer."""
    model_config: Path | None = None
    """A BERT or ViLBERT JSON with the sizes of a released --init file, or of a new second
    stream."""
    new_stream: Literal["random", "closed"] = added("random", earlier="random")
    """How a second stream starts when it is added to a text model. random is ViLBERT's way, with a
    new scorer. closed changes no score at first, and is sized to the text encoder."""
    dropout: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 0.99, "dropout")

    def unused(self) -> tuple[str, ...]:
        released = self.init and self.init.is_file() and self.init.name != "model.safetensors"
        reads = released if self.init else self.data  # a demo starts from weights of its own
        return () if reads else ("text_encoder",)

    def inherited(self, task: Any) -> dict[str, Any]:
        model = task.description
        values = model.inputs | {"images": model.config.two_stream}
        unset = (name for name in values if getattr(self, name, False) is None)
        return {name: values[name] for name in unset if values[name] is not None}


@dataclass(frozen=True, kw_only=True)
class Scoring(Runtime):
    """What every method's evaluation reads of `evaluate`'s flags."""

    checkpoint: tuple[Path, ...] = ()
    """A checkpoint folder or a released file. Several make an ensemble, which averages their
    probabilities. For VCR, give answer models, rationale models, or both."""
    weights: tuple[float, ...] = ()
    """Each model's share of the ensemble, in their order. By default, equal shares."""
    max_regions: int | None = None
    """Rows of an image that VisDial and pretraining models read, the whole-image row included.
    By default each checkpoint's own limit, if it has one."""
    recipe: str | None = None
    """The FILE.py of an experiment that changed the model. It is run, so it must be one you
    trust."""
    model_config: Path | None = None
    """The ViLBERT JSON of a released file that is not of the published size."""
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """The tokenizer of a released file."""
