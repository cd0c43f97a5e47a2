"""TAB-VCR, and the grounded encoder that it shares with R2C."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from vlfast.engine.loader import to_device
from vlfast.engine.task import MixedPrecision
from vlfast.errors import InputError
from vlfast.ops.dropout import drop
from vlfast.ops.linear import head_linear
from vlfast.ops.lstm import Columns, Packing, lstm
from vlfast.vcr.cnn.config import CLASS_WIDTH, CLASSES, CnnConfig
from vlfast.vcr.model_inputs import Inputs, checked_tags, checked_vectors

if TYPE_CHECKING:
    from vlfast.vcr.cnn.network import ObjectCnn


@dataclass(frozen=True)
class Config:
    """The defaults are TAB-VCR's."""

    head: Literal["tabvcr", "r2c"] = "tabvcr"
    shared_encoder: bool = True
    downsample: bool = True
    feature_width: int = 2048
    embedding_width: int = 768
    object_width: int = 512  # of the downsample net's output
    hidden: int = 256  # per direction
    mlp_width: int = 512
    class_predictor: bool = False
    cnn: CnnConfig | None = None  # if the model makes its own features

    @property
    def predicts_classes(self) -> bool:
        """Whether a loss trains the predictor, which TAB-VCR's head only holds."""
        return self.class_predictor and self.head == "r2c"

    @property
    def input_width(self) -> int:
        """Of an object: its features, then any class embedding."""
        return self.feature_width + (CLASS_WIDTH if self.cnn and self.cnn.masks else 0)

    @property
    def row_width(self) -> int:
        return self.object_width if self.downsample else self.input_width

    @property
    def texts(self) -> int:
        """Whether queries and responses are packed as one, or apart."""
        return 1 if self.head == "tabvcr" and self.shared_encoder else 2


class Downsample(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return head_linear(input, self.weight, self.bias)


class Recurrence(nn.Module):
    """Variational dropout, then a bidirectional LSTM."""

    def __init__(self, width: int, hidden: int, dropout: float, layers: int = 1) -> None:
        super().__init__()
        self.dropout = dropout
        self.lstm = nn.LSTM(width, hidden, layers, bidirectional=True)  # for its parameters alone
        for input_matrix, matrix, input_bias, bias in self.lstm.all_weights:
            nn.init.xavier_uniform_(input_matrix)
            nn.init.orthogonal_(matrix)
            nn.init.zeros_(input_bias)
            nn.init.ones_(nn.init.zeros_(bias).data[hidden : 2 * hidden])  # the forget gate

    def forward(self, inputs: Sequence[Columns], packing: Packing) -> Tensor:
        if self.training and self.dropout:
            inputs = [self._drop(part.per_word(), packing) for part in inputs]
        weights = self.lstm.all_weights
        for first in range(0, len(weights), 2):
            inputs = [Columns(lstm(inputs, packing, weights[first : first + 2]))]
        return inputs[0].values

    def _drop(self, words: Tensor, packing: Packing) -> Columns:
        masks = drop(words.new_ones(len(packing.lengths) + 1, words.shape[1]), self.dropout)
        return Columns(words * masks.index_select(0, packing.sequences))


class Model(MixedPrecision):
    """Grounds each word in its object, and encodes. A head adds `forward`: logits [pairs]."""

    output: nn.Linear

    def __init__(self, config: Config, dropout: float, object_dropout: float) -> None:
        super().__init__()
        self.config, self.object_dropout = config, object_dropout
        self.downsample = (
            Downsample(config.input_width, config.object_width) if config.downsample else None
        )
        sizes = config.embedding_width + config.row_width, config.hidden, dropout
        self.encoder = Recurrence(*sizes)
        self.query_encoder = None if config.shared_encoder else Recurrence(*sizes)
        self.predictor = (
            nn.Linear(config.feature_width, CLASSES) if config.class_predictor else None
        )
        self.cnn: ObjectCnn | None = None  # its reader runs it, to make `Inputs.objects`
        if config.cnn:
            from vlfast.vcr.cnn import network  # needs torchvision

            self.cnn = network.ObjectCnn(config.cnn)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the large products, and of the rest."""
        return next(self.encoder.parameters()).dtype, next(self.output.parameters()).dtype

    def compute_parameters(self) -> list[nn.Parameter]:
        """Those of the large products. Pooling, attention and the head stay in float32."""
        large = (m for m in self.modules() if isinstance(m, Recurrence) or m is self.downsample)
        return [parameter for module in large for parameter in module.parameters()]

    def encode(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        """Each text's states [rows, 2 * hidden], and the objects that ground them."""
        compute, precise = self.dtypes
        objects = inputs.objects.to(compute)
        if self.downsample is not None:
            objects = self.downsample(drop(objects, self.object_dropout * self.training)).relu()
        objects = objects.to(precise)  # a row's gradient is a sum over many words
        states = []
        for text, encoder in zip(
            inputs.texts, (self.query_encoder or self.encoder, self.encoder), strict=False
        ):
            words = inputs.embeddings.index_select(0, text.words).to(compute)
            grounded = [Columns(words), Columns(objects, text.tags)]
            states.append(encoder(grounded, text.packing).to(precise))
        return states, objects

    @torch.no_grad()
    def score(
        self,
        objects: Tensor,
        queries: Sequence[Tensor],
        query_tags: Sequence[Tensor],
        responses: Sequence[Tensor],
        response_tags: Sequence[Tensor],
    ) -> Tensor:
        """One question's logits [choices], without dropout.

        `objects` is [n, feature width], the whole image first. Each choice has a query and a
        response, as embeddings [words, embedding width] and their rows of `objects` [words].
        """
        counts = [len(values) for values in (queries, query_tags, responses, response_tags)]
        if len(set(counts)) > 1 or not counts[0]:
            raise InputError(
                "queries, query_tags, responses and response_tags need one entry for each choice, "
                f"but have {', '.join(map(str, counts))}."
            )
        objects = checked_vectors(objects, self.config.input_width, "objects")
        sequences, tags = [], []
        for name, tag_name, embeddings, rows in (
            ("queries", "query_tags", queries, query_tags),
            ("responses", "response_tags", responses, response_tags),
        ):
            for i in range(counts[0]):
                words = checked_vectors(embeddings[i], self.config.embedding_width, f"{name}[{i}]")
                sequences.append(words)
                tags.append(checked_tags(rows[i], len(words), len(objects), f"{tag_name}[{i}]"))
        inputs = Inputs.of_question(objects, sequences, tags, self.config.texts)
        training = self.training
        try:
            return self.eval()(to_device(inputs, self.device))
        finally:
            self.train(training)


class TabVcr(Model):
    def __init__(self, config: Config, dropout: float, object_dropout: float) -> None:
        super().__init__(config, dropout, object_dropout)
        self.response_norm = nn.BatchNorm1d(2 * config.hidden)
        self.query_norm = nn.BatchNorm1d(2 * config.hidden)
        self.mlp = xavier_linear(4 * config.hidden, config.mlp_width)
        self.mlp_norm = nn.BatchNorm1d(config.mlp_width)
        self.output = xavier_linear(config.mlp_width, 1)

    def forward(self, inputs: Inputs) -> Tensor:
        states, _ = self.encode(inputs)
        means = [text.packing.mean(rows) for text, rows in zip(inputs.texts, states, strict=True)]
        queries, responses = torch.cat(means).chunk(2)
        pairs = torch.cat([self.response_norm(responses), self.query_norm(queries)], 1)
        return self.output(self.mlp_norm(self.mlp(pairs).relu())).squeeze(1)


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
