"""The encoder with its heads: does the pair match, masked words and regions, and VQA's answer."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlfast.engine.task import MixedPrecision
from vlfast.models.config import EncoderConfig
from vlfast.models.encoder import Encoder
from vlfast.models.inputs import Inputs, RegionInputs
from vlfast.models.layers import Block, Linear, Norm, Pooler
from vlfast.ops import attention_kernel
from vlfast.ops.dispatch import use_kernel
from vlfast.ops.linear import head_linear

INITIAL_DEVIATION = 0.02
ANSWER_DROPOUT = 0.5  # inside the answer head, whenever the rest has any


@dataclass(frozen=True)
class Outputs:
    """Logits, in at least float32. A head with no masked rows to read does not run."""

    match: Tensor  # [options, 2]; class 0 means that the option is correct
    words: Tensor | None  # [masked tokens, vocabulary]
    regions: Tensor | None  # [masked regions, classes]
    answers: Tensor | None = None  # [options, answers], if the model has that head


class Transform(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.linear = Linear(width, width)
        self.norm = Norm(width, eps)

    def forward(self, rows: Tensor) -> Tensor:
        return self.norm(functional.gelu(self.linear(rows))).to(rows.dtype)


class WordHead(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.transform = Transform(config.hidden_size, config.layer_norm_eps)
        self.bias = nn.Parameter(torch.empty(config.vocab_size))

    def forward(self, rows: Tensor, words: Tensor) -> Tensor:
        if not rows.is_cuda:
            return self.bias + head_linear(self.transform(rows), words)
        # A GPU's fast matrix products need a multiple of 8 words.
        table = functional.pad(words.to(rows.dtype), (0, 0, 0, -len(words) % 8))
        return self.bias + functional.linear(self.transform(rows), table)[:, : len(words)]


class RowClassifier(nn.Module):
    def __init__(self, width: int, classes: int, eps: float) -> None:
        super().__init__()
        self.transform = Transform(width, eps)
        self.decoder = Linear(width, classes)

    def forward(self, rows: Tensor) -> Tensor:
        return self.decoder(self.transform(rows)).to(self.transform.norm.weight.dtype)


class NormedLinear(Linear):
    """Its matrix is gain · weight / ‖weight‖, with one gain and the Frobenius norm."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.empty(()))

    def forward(self, input: Tensor) -> Tensor:
        scale = self.gain / torch.linalg.vector_norm(self.weight)
        return functional.linear(input * scale, self.weight, self.bias)


class AnswerHead(nn.Module):
    def __init__(self, width: int, answers: int) -> None:
        super().__init__()
        self.hidden = NormedLinear(width, 2 * width)
        self.decoder = NormedLinear(2 * width, answers)

    def forward(self, pooled: Tensor, dropout: float) -> Tensor:
        hidden = self.hidden(pooled).relu()
        return self.decoder(functional.dropout(hidden, ANSWER_DROPOUT if dropout else 0.0))

    @torch.no_grad()
    def start_at(self, logits: Tensor) -> None:
        """Makes these the bias, and gives both matrices the norms that keep their input's scale.

        A matrix's norm is its gain, which Adam moves by only the rate in each step. The gains of a
        random head are too small for a confident answer, and stay so for thousands of steps.
        """
        self.decoder.bias.copy_(logits)
        self.hidden.gain.fill_((2 * self.hidden.out_features) ** 0.5)  # ReLU halves the variance
        self.decoder.gain.fill_(self.decoder.out_features**0.5)


class Model(MixedPrecision):
    """Call `load` before use: a new model's weights are uninitialised."""

    def __init__(self, config: EncoderConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.dropout = config, dropout
        pooled = config.hidden_size if config.keeps_scorer else config.bi_hidden_size
        self.encoder = Encoder(config)
        self.text_pooler = Pooler(config.hidden_size, pooled)
        self.match_head = Linear(pooled, 2)
        self.word_head = WordHead(config)
        if config.two_stream:
            self.vision_pooler = Pooler(config.v_hidden_size, pooled)
            self.region_head = RowClassifier(
                config.v_hidden_size, config.v_target_size, config.layer_norm_eps
            )
            if config.answers:
                self.answer_head = AnswerHead(pooled, config.answers)
        if config.inconsistency_head:
            self.inconsistency_head = RowClassifier(config.hidden_size, 2, config.layer_norm_eps)

    @property
    def device(self) -> torch.device:
        return self.encoder.text_embedding.words.device

    def forward(self, inputs: Inputs) -> Outputs:
        dropout = self.dropout if self.training else 0.0
        text, vision = self.encoder(inputs, dropout)
        layout, regions = inputs.text.layout, inputs.regions

        word_logits = region_logits = None
        if len(layout.masked):
            words = self.encoder.text_embedding.words
            word_logits = self.word_head(text.index_select(0, layout.masked), words)
        pooled = _pool(self.text_pooler, text, layout.pooled)
        if vision is None or regions is None:
            return Outputs(self.match_head(pooled.tanh()), word_logits, None)

        if len(regions.layout.masked):
            region_logits = self.region_head(vision.index_select(0, regions.layout.masked))
        pooled = self._fuse(pooled, vision, regions, dropout)
        answers = self.answer_head(pooled, dropout) if self.config.answers else None
        return Outputs(self.match_head(pooled), word_logits, region_logits, answers)

    def inconsistency(self, inputs: Inputs) -> Tensor:
        """Logits [masked tokens, 2], where class 1 means corrupted. No other head runs."""
        text, _ = self.encoder(inputs, self.dropout if self.training else 0.0)
        return self.inconsistency_head(text.index_select(0, inputs.text.layout.masked))

    def _fuse(self, text: Tensor, vision: Tensor, regions: RegionInputs, dropout: float) -> Tensor:
        images = _pool(self.vision_pooler, vision, regions.layout.pooled)
        if self.config.keeps_scorer:
            return text.tanh() * (1 + images).index_select(0, regions.option_images)
        text, images = text.relu(), images.relu().index_select(0, regions.option_images)
        fused = text * images if self.config.fusion_method == "mul" else text + images
        return functional.dropout(fused, dropout)

    @torch.no_grad()
    def close_stream(self) -> None:
        """Makes a new second stream change no score, until training opens it."""
        self.encoder.close_connections()
        self.vision_pooler.weight.zero_()

    @torch.no_grad()
    def load(
        self, weights: Mapping[str, Tensor], deviation: float = INITIAL_DEVIATION
    ) -> list[str]:
        """Copies `weights` in and draws the others afresh. Returns the names of the fresh ones."""
        fresh = []
        for name, parameter in self.named_parameters():
            if name in weights:
                parameter.copy_(weights[name])
                continue
            fresh.append(name)
            if parameter.dim() > 1:
                parameter.normal_(0, deviation)
            elif name.endswith(".gain"):  # so that the matrix starts as the weight just drawn
                parameter.copy_(self.get_parameter(name.removesuffix("gain") + "weight").norm())
            else:
                parameter.fill_(1 if name.endswith("norm.weight") else 0)
        return fresh

    def compute_parameters(self) -> list[nn.Parameter]:
        """Those that may be bf16. Tables, norms, boxes and the path to the score stay float32."""
        precise = ("pooler", "match_head", "boxes", "answer_head")
        return [
            parameter
            for name, module in self.named_modules()
            if isinstance(module, Linear) and not any(part in name for part in precise)
            for parameter in module.parameters()
        ]

    def quantisable_weights(self, format: torch.dtype) -> list[Tensor]:
        blocks = (module for module in self.modules() if isinstance(module, Block))
        return [weight for block in blocks for weight in block.quantisable_weights(format)]

    def stacked(self, name: str) -> int:
        """How many of the released code's equal tensors the parameter holds."""
        return 3 if ".qkv." in name else 1

    def capturable(self, dtype: torch.dtype) -> bool:
        """Whether to run as CUDA graphs. The stock attention path cannot: it plans on the host."""
        like = torch.empty(0, dtype=dtype, device=self.device)
        fused = all(attention_kernel.serves(like, width) for width in self.config.head_widths)
        return fused and use_kernel("graphs", like)


def _pool(pooler: nn.Module, rows: Tensor, pooled: Tensor) -> Tensor:
    rows = rows.index_select(0, pooled)
    # An experiment's own pooler gets rows in its precision.
    return pooler(rows if isinstance(pooler, Pooler) else rows.to(next(pooler.parameters()).dtype))
