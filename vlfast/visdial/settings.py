"""VisDial's settings. Each recipe field is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from vlfast.engine.schedule import PERCENT
from vlfast.engine.settings import added, require_range
from vlfast.errors import InputError
from vlfast.models.settings import EncoderRecipe, Scoring

if TYPE_CHECKING:
    from torch import Tensor

    from vlfast.visdial.losses import Rounds

METHOD = "visdial"  # as manifests name it
PAPER_REGIONS = 37
LEAST_WIDE_LAYERS = 2  # narrowing after one costs several points of MRR

Attention = Literal["joint", "shared"]
LongDialogs = Literal["truncate", "discard"]


@dataclass(frozen=True)
class InputSettings:
    """How a model reads a round. Checkpoints record these; the defaults are the paper's."""

    attention: Attention = "joint"
    history_rounds: int = 10
    max_length: int = 256
    context_length: int = 224
    max_regions: int | None = PAPER_REGIONS  # None is all
    option_layers: int | None = None  # likewise

    @classmethod
    def of(cls, values: dict[str, Any]) -> "InputSettings":
        """Takes its own fields from `values`, where it has them."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: values[name] for name in names if name in values})

    @property
    def shared(self) -> bool:
        return self.attention == "shared"


def wide_layers(option_layers: int | str | None, depth: int) -> int | None:
    """How many of `depth` layers keep an option's tokens, or None if all do."""
    if isinstance(option_layers, str):
        option_layers = max(LEAST_WIDE_LAYERS, math.ceil(float(option_layers[:-1]) * depth / 100))
    return option_layers if option_layers and option_layers < depth else None


@dataclass(frozen=True, kw_only=True)
class VisDialRecipe(EncoderRecipe):
    """Trains VisDial-BERT. An item is a round, so --batch-size counts rounds."""

    images: bool | None = None
    """Whether the model has the second stream. None follows --init."""
    adapt: bool = False
    """Lets --init take data with other features or another vocabulary, by resetting the layers
    that depend on them."""

    attention: Attention | None = None
    """joint is the paper's model, and shared encodes a round's context once for all options.
    Here and in the next three, None follows --init, or else takes the paper's value."""
    history_rounds: int | None = None
    """Earlier rounds in the context, the caption counting as one (10)."""
    max_length: int | None = None
    """Tokens in a joint sequence (256)."""
    context_length: int | None = None
    """Tokens in a shared context (224)."""
    option_layers: int | str | None = added(None, earlier=None)
    """With shared attention, the text layers that keep an option's tokens, which are then averaged
    into one row. A percentage of the encoder's depth is rounded up, to at least 2, and 100% never
    narrows. None follows --init, or else never narrows."""
    max_regions: int | None = None
    """Rows of an image, the whole-image row included; later regions are dropped. None keeps any
    limit of an --init that was trained on these features, and otherwise reads them all."""
    long_dialogs: LongDialogs = "truncate"
    """truncate drops a long round's oldest history. discard drops whole dialogs, as the released
    code does."""

    objective: Literal["nsp", "softmax", "dense"]
    """nsp classifies each option alone; softmax picks the true one; dense fits relevance."""
    options: int | None = None
    """Options per training round: the true one and random others. None is all of them."""
    nsp_weight: float = 0.0
    """The weight of the binary loss, alone or beside another objective."""
    dense_target: Literal["softmax", "normalised"] = "softmax"
    """softmax(r), as released, or r / sum(r), skipping rounds with no relevant option."""
    dense_score: Literal["z0", "difference"] = "z0"
    """What the dense loss reads: the class-0 logit, as released, or the ranking score z0 - z1."""
    anchor_weight: float = added(0.0, earlier=0.0)
    """Beside the dense objective, the weight of the divergence from the starting model's softmax
    over the options. More keeps MRR, and less gains NDCG."""
    token_mask_rate: float = 0.0
    word_weight: float = 1.0
    """The weight of the masked-word loss. At 0, tokens are still masked."""
    region_mask_rate: float = 0.0
    region_weight: float = 1.0
    """The weight of the masked-region loss."""
    inconsistency: Literal["random", "jumbled"] | None = None
    """Adds the loss of finding corrupted tokens. random replaces three answers of a dialog with
    other options, and jumbled reorders three neighbouring answers."""
    corrupt: Literal["half", "alternate"] = "half"
    """What goes to that loss instead of the others: half of each batch, or every second batch."""
    inconsistency_weight: float = 1.0
    heads_only: bool = False
    """Freezes the encoder and the poolers, and with them the word head's tied matrix."""
    image_lr: float | None = None
    """The peak rate outside BERT's embeddings, layers and word head. None is --lr."""

    select: Literal["mrr", "r1", "r5", "r10", "mean_rank", "ndcg"] = "mrr"
    """The validation metric that chooses best/."""
    val_dialogs: int | None = None
    """Validates on this many dialogs from the start of the split. None is all of them."""

    method = METHOD

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, math.inf, "history_rounds", "image_lr", "inconsistency_weight")
        require_range(self, 0, math.inf, "nsp_weight", "word_weight", "region_weight")
        require_range(self, 0, math.inf, "anchor_weight")
        require_range(self, 1, math.inf, "max_regions", "val_dialogs")
        require_range(self, 2, math.inf, "options")
        require_range(self, 8, math.inf, "max_length", "context_length")
        require_range(self, 0, 1, "token_mask_rate", "region_mask_rate")
        if not isinstance(self.option_layers, str):
            require_range(self, 1, math.inf, "option_layers")
        elif not PERCENT.fullmatch(self.option_layers):
            raise InputError(
                "--option-layers must be a number of layers, or a percentage of the encoder's "
                f"depth such as 25%, not {self.option_layers!r}."
            )
        if self.objective == "nsp" and not self.nsp_weight:
            raise InputError("--objective nsp needs an --nsp-weight above 0.")
        if self.anchor_weight and self.objective != "dense":
            raise InputError("--anchor-weight needs --objective dense.")
        if self.corrupt != "half" and not self.inconsistency:
            raise InputError("--corrupt needs --inconsistency random or jumbled.")

    def loss(self, rounds: "Rounds") -> "Tensor":
        """The objective, as one value a round. An experiment may override it."""
        from vlfast.visdial import losses

        if self.objective == "nsp":
            return self.nsp_weight * losses.nsp_loss(rounds.logits, rounds.absent)
        if self.objective == "softmax":
            return losses.softmax_loss(rounds.logits, rounds.absent)
        assert rounds.relevance is not None
        scores = rounds.logits[..., 0] if self.dense_score == "z0" else rounds.scores
        normalised = self.dense_target == "normalised"
        return losses.dense_loss(scores, rounds.relevance, normalised, rounds.absent)

    def merit(self, metrics: dict[str, float]) -> float:
        from vlfast.metrics import LOWER_IS_BETTER

        return super().merit(metrics) * (-1 if self.select in LOWER_IS_BETTER else 1)

    def at_demo_scale(self) -> Self:
        steps, batch_size, lr = {
            "nsp": (600, 32, 1e-3),
            "softmax": (300, 8, 1e-3),
            "dense": (40, 4, 3e-4),
        }[self.objective]
        dense = self.objective == "dense"
        return replace(
            self,
            # The released target is so flat that this few updates would only blur the ranking.
            dense_target="normalised" if dense else self.dense_target,
            dense_score="difference" if dense else self.dense_score,
            steps=steps,
            epochs=None,
            validate_every=steps,
            batch_size=batch_size,
            lr=lr,
            warmup=0.1,
            horizon=None,
            min_lr=0.0,
            dropout=0.0,
        )

    def earlier_stage(self) -> str | None:
        if self.objective != "dense":
            return None
        return "visdial_fast" if self.attention == "shared" else "visdial_base"


@dataclass(frozen=True, kw_only=True)
class VisDialScoring(Scoring):
    long_dialogs: LongDialogs = "truncate"
    """discard leaves out long dialogs as the released code does; EvalAI needs them all."""
