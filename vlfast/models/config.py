"""The encoder's sizes, under the key names of BERT's and ViLBERT's JSON files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import msgspec

from vlfast.data.files.limits import AXIS, LAYERS
from vlfast.errors import InputError

# ViLBERT's product and sum of two ReLUs; and the one-stream model's tanh, times 1 + the image's.
FUSIONS = "mul", "sum", "scale"


@dataclass(frozen=True)
class EncoderConfig:
    """The defaults are the published two-stream model's."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    hidden_size: int = 768
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    intermediate_size: int = 3072
    layer_norm_eps: float = 1e-12
    inconsistency_head: bool = False

    two_stream: bool = True  # without it, nothing below is read
    v_feature_size: int = 2048
    v_target_size: int = 1601
    v_hidden_size: int = 1024
    v_num_attention_heads: int = 8
    v_num_hidden_layers: int = 6
    v_intermediate_size: int = 1024
    bi_hidden_size: int = 1024
    bi_num_attention_heads: int = 8
    # Connection k runs after the layers below t_biattention_id[k] and v_biattention_id[k].
    t_biattention_id: tuple[int, ...] = (6, 7, 8, 9, 10, 11)
    v_biattention_id: tuple[int, ...] = (0, 1, 2, 3, 4, 5)
    fusion_method: str = "mul"
    answers: int = 0  # the classes of VQA's head, if there is one

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 0 if field.name in ("v_num_hidden_layers", "answers") else 1
            if field.type is int and not (isinstance(value, int) and value >= least):
                raise InputError(f"{field.name} must be a positive whole number, not {value!r}.")
            most = LAYERS if field.name.endswith("layers") else AXIS
            if field.type is int and value > most:
                raise InputError(f"{field.name} is {value:,}, beyond the limit of {most:,}.")
        for prefix in ("", "v_", "bi_"):
            width, heads = f"{prefix}hidden_size", f"{prefix}num_attention_heads"
            if getattr(self, width) % getattr(self, heads):
                raise InputError(f"{width} must be a multiple of {heads}.")
        if self.two_stream:
            self._check_connections()

    def _check_connections(self) -> None:
        text, vision = self.t_biattention_id, self.v_biattention_id
        if len(text) != len(vision):
            raise InputError("t_biattention_id and v_biattention_id must have the same length.")
        for ids, layers in (text, self.num_hidden_layers), (vision, self.v_num_hidden_layers):
            if list(ids) != sorted(ids) or not all(0 <= index <= layers for index in ids):
                raise InputError(f"Connection ids {list(ids)} must ascend within 0..{layers}.")
        if self.fusion_method not in FUSIONS:
            raise InputError(f"fusion_method must be one of {FUSIONS}, not {self.fusion_method!r}.")

    @property
    def keeps_scorer(self) -> bool:
        """Whether the text's pooler and the match head are those of the one-stream model."""
        return not self.two_stream or self.fusion_method == "scale"

    @property
    def head_widths(self) -> list[int]:
        return [
            getattr(self, f"{prefix}hidden_size") // getattr(self, f"{prefix}num_attention_heads")
            for prefix in (("", "v_", "bi_") if self.two_stream else ("",))
        ]

    @classmethod
    def from_json(cls, values: Any, source: object) -> "EncoderConfig":
        """Reads the contents of a BERT or ViLBERT config, ignoring keys that change no output."""
        if not isinstance(values, dict) or "hidden_size" not in values:
            raise InputError(f"{source} is not a BERT or ViLBERT config: it has no hidden_size.")
        # No weight's shape would reveal a wrong default for these.
        needed = ["num_attention_heads"]
        if "v_hidden_size" in values:
            needed += ["v_num_attention_heads", "bi_num_attention_heads"]
            needed += ["t_biattention_id", "v_biattention_id"]
        if missing := [key for key in needed if key not in values]:
            raise InputError(f"{source} lacks {', '.join(missing)}. Give the model's whole config.")
        require_bert_layers(values, source)
        try:
            values = {"two_stream": "v_hidden_size" in values} | values
            return msgspec.convert(values, cls, strict=False)
        except (InputError, msgspec.ValidationError) as error:
            raise InputError(f"{source}: {error}") from None

    def with_vision(
        self, sizes: "EncoderConfig | None" = None, closed: bool = False
    ) -> "EncoderConfig":
        """This text stream beside the second stream of `sizes`.

        By default the stream has the published widths, and is connected before each layer of the
        text stream's upper half, up to six times. A `closed` one keeps the text model's scorer, and
        its default widths are in the published proportion to the text's, as a power of two.
        """
        if sizes is None:
            layers = self.num_hidden_layers
            count = min(6, max(1, layers // 2))
            fitted = 2 ** round(math.log2(self.hidden_size * 4 / 3))
            width = min(max(fitted, 64), 1024) if closed else 1024
            heads = min(width // 32, 8)
            sizes = EncoderConfig(
                num_hidden_layers=layers,
                v_hidden_size=width,
                v_intermediate_size=width,
                bi_hidden_size=width,
                v_num_attention_heads=heads,
                bi_num_attention_heads=heads,
                v_num_hidden_layers=count,
                t_biattention_id=tuple(range(layers - count, layers)),
                v_biattention_id=tuple(range(count)),
            )
        names = [field.name for field in fields(self)]
        vision = {name: getattr(sizes, name) for name in names[names.index("two_stream") :]}
        fusion = "scale" if closed else sizes.fusion_method
        return replace(replace(self, **vision), answers=0, fusion_method=fusion)


def require_bert_layers(values: Mapping[str, Any], source: object) -> None:
    """Refuses a config whose layers would compute something else with the same weights."""
    supported = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "v_hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }
    for key, expected in supported.items():
        if values.get(key, expected) != expected:
            raise InputError(
                f"{source} has {key} = {values[key]!r}. Choose a model with BERT's "
                f"architecture, where it is {expected!r}."
            )
