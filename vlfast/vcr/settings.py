"""The settings of TAB-VCR and R2C. Each recipe field is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from vlfast.engine.settings import Training, require_range
from vlfast.errors import InputError
from vlfast.models.settings import Scoring
from vlfast.vcr.cnn.config import CnnConfig, TrunkNorm

if TYPE_CHECKING:
    from torch import Tensor


METHOD = "vcr"  # as manifests and checkpoints name it

Subtask = Literal["answer", "rationale"]
Resident = Literal["auto", "always", "never"]

ACCURACIES: dict[Subtask, str] = {"answer": "q_a", "rationale": "qa_r"}
SIZES = "object_width", "hidden", "mlp_width"


@dataclass(frozen=True, kw_only=True)
class VcrRecipe(Training):
    """Trains TAB-VCR or R2C. An item is a question, and a batch is never split."""

    head: Literal["tabvcr", "r2c"]
    subtask: Subtask
    """Which responses the model chooses among."""
    select: Literal["q_a", "qa_r"]
    """The validation metric that chooses best/: the subtask's accuracy."""
    new_tags: bool = True
    """Whether untagged nouns are grounded in the detections that they match."""
    shared_encoder: bool = True
    """Whether queries and responses pass through the same LSTM."""
    downsample: bool = True
    """Whether object features pass through the downsample net, or reach the LSTM raw."""
    adapt: bool = False
    """Lets --init take other features or embeddings, by resetting the layers that depend on them,
    and lets it change the subtask or the use of new tags."""

    resnet: Literal[50, 101] | None = None
    """The depth of the ResNet that gives the features, which shards made with --images have. None
    takes any features."""
    class_predictor: bool = False
    """Adds a layer that predicts each object's class. R2C trains it with an auxiliary loss, and
    TAB-VCR holds it unused, as in the released code."""
    layer4_rate: float | None = None
    """Runs the ResNet in training, and trains its layer4 at this share of --lr. It needs shards
    made with --store-images, and the next three settings need it."""
    trunk_norm: TrunkNorm = "fixed"
    """The statistics of the frozen trunk's batch norms. fixed keeps ImageNet's. tracked takes the
    batch's in training and running ones in evaluation. batch always takes the batch's."""
    masks: bool = False
    """Whether the model sees each object's mask and class."""
    resnet_weights: str | None = None
    """The hub model, folder or file to start from. By default, the hub model behind the shards."""

    object_width: int | None = None
    """The downsample net's output (512). Here and in the next two, None follows --init, or else
    takes the paper's value."""
    hidden: int | None = None
    """An LSTM's width in each direction (256)."""
    mlp_width: int | None = None
    """The last hidden layer (512, and 1024 in R2C)."""
    dropout: float = 0.3
    """Before each LSTM, with one mask a sequence, and in R2C's last layers."""
    object_dropout: float = 0.1
    """Before the downsample net."""

    resident: Resident = "auto"
    """Whether embeddings and features stay in the device's memory, or are read for each batch.
    auto keeps them if they fit. The results are the same."""

    method = METHOD
    may_change = (*Training.may_change, "resident")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, *SIZES)
        require_range(self, 0, 0.99, "dropout", "object_dropout")
        if self.select != ACCURACIES[self.subtask]:
            raise InputError(f"--subtask {self.subtask} needs --select {ACCURACIES[self.subtask]}.")
        if self.layer4_rate is None:
            if self.masks or self.trunk_norm != "fixed" or self.resnet_weights:
                raise InputError(
                    "--masks, --trunk-norm and --resnet-weights describe a CNN that runs in "
                    "training. Set --layer4-rate, or drop them."
                )
        elif not 0 < self.layer4_rate < math.inf:
            raise InputError("--layer4-rate must be above 0, or None for frozen features.")
        elif self.resnet is None or self.new_tags:
            raise InputError(
                "--layer4-rate needs --resnet 50 or 101, and --no-new-tags: a new tag is a mean "
                "of frozen features."
            )

    @property
    def cnn(self) -> CnnConfig | None:
        if self.layer4_rate is None or self.resnet is None:
            return None
        return CnnConfig(self.resnet, trunk_norm=self.trunk_norm, masks=self.masks)

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """One loss a question, from [questions, 4] and [questions]."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, labels, reduction="none")

    def inherited(self, task: Any) -> dict[str, Any]:
        model = task.description.config
        return {name: getattr(model, name) for name in SIZES if getattr(self, name) is None}

    def at_demo_scale(self) -> Self:
        small = replace(
            self, epochs=3, batch_size=32, lr=5e-3, object_width=32, hidden=32, mlp_width=64
        )
        if not self.resnet:
            return small
        # Pictures take longer, and without dropout fewer are enough. That rate is high for a CNN.
        share = self.layer4_rate and self.layer4_rate / 10
        return replace(
            small, epochs=2, batch_size=16, dropout=0.0, object_dropout=0.0, layer4_rate=share
        )


@dataclass(frozen=True, kw_only=True)
class VcrScoring(Scoring):
    subtask: Subtask | None = None
    """What released VCR files were trained on. By default, the answer and then the rationale."""
    new_tags: bool | None = None
    """Whether released VCR files were trained with new tags. By default TAB-VCR was, and R2C was
    not."""
