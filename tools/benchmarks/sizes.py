"""How much work each case does."""

from dataclasses import dataclass, replace

from vlfast.models.config import EncoderConfig
from vlfast.vcr.model import Config


@dataclass(frozen=True)
class Steps:
    count: int  # updates in one timed lap
    rounds: int | None = None  # or sentences, per update; None is the recipe's, as for options
    options: int | None = None


@dataclass(frozen=True)
class VcrSize:
    model: Config
    questions: int  # generated, and in one timed lap: a whole number of batches
    batch: int


@dataclass(frozen=True)
class Size:
    name: str
    model: EncoderConfig  # of the two-stream cases
    published: EncoderConfig  # of the text and op cases
    dialogs: int  # generated
    options: int  # per generated round
    rounds: dict[str, int]  # scored in one timed lap
    checked_rounds: int
    steps: dict[str, Steps]
    vcr_pairs: int  # embedded in one timed lap
    op_rows: int
    adam_values: int
    metric_dialogs: int
    evaluated_dialogs: int
    reader_samples: int
    batches: int  # built in one timed lap
    vcr: VcrSize
    seconds: float  # a comparison stops taking samples after this long
    least_samples: int


def _narrow(width: int, layers: int, heads: int, vision_heads: int) -> EncoderConfig:
    """The published proportions: half the text layers are connected to a vision layer each."""
    return EncoderConfig(
        hidden_size=width,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        intermediate_size=4 * width,
        v_hidden_size=width,
        v_num_attention_heads=vision_heads,
        v_num_hidden_layers=layers // 2,
        v_intermediate_size=width,
        bi_hidden_size=width,
        bi_num_attention_heads=vision_heads,
        t_biattention_id=tuple(range(layers // 2, layers)),
        v_biattention_id=tuple(range(layers // 2)),
    )


MINIMAL = replace(_narrow(32, 2, 1, 1), vocab_size=500, v_feature_size=32, v_target_size=16)

FULL = Size(
    name="full",
    model=EncoderConfig(),
    published=EncoderConfig(),
    dialogs=500,
    options=100,
    rounds={"score_joint": 200, "score_shared": 3000, "text_joint": 10, "text_shared": 10},
    checked_rounds=10,
    steps={
        "train_base": Steps(50),
        "train_dense_joint": Steps(4),
        "train_dense_shared": Steps(50),
        "train_fast": Steps(25),
        "train_cc": Steps(12),
        "train_vqa": Steps(16),
    },
    vcr_pairs=1024,
    op_rows=32_768,
    adam_values=250_000_000,
    metric_dialogs=2064,
    evaluated_dialogs=2064,
    reader_samples=2000,
    batches=40,
    vcr=VcrSize(Config(), 4800, 96),
    seconds=1.0,
    least_samples=3,
)

# The text cases keep BERT-base whole: in a shallower model, pruning the last layer would count
# for more than it does in the published one.
SMALL = replace(
    FULL,
    name="small",
    model=_narrow(256, 6, 4, 2),
    dialogs=200,
    rounds={"score_joint": 3, "score_shared": 10, "text_joint": 1, "text_shared": 1},
    checked_rounds=2,
    steps={
        "train_base": Steps(2, rounds=6),
        "train_dense_joint": Steps(1, rounds=2, options=25),
        "train_dense_shared": Steps(2, rounds=2),
        "train_fast": Steps(2, rounds=3),
        "train_cc": Steps(2, rounds=24),
        "train_vqa": Steps(2, rounds=12),
    },
    vcr_pairs=32,
    op_rows=2048,
    adam_values=20_000_000,
    evaluated_dialogs=5,
    reader_samples=500,
    batches=16,
    vcr=VcrSize(Config(), 96, 96),
    seconds=0.5,
    least_samples=1,
)

TINY = Size(
    name="tiny",
    model=MINIMAL,
    published=replace(MINIMAL, hidden_size=64, num_attention_heads=2),
    dialogs=10,
    options=6,
    rounds=dict.fromkeys(FULL.rounds, 3),
    checked_rounds=3,
    steps=dict.fromkeys(FULL.steps, Steps(2, rounds=3)),
    vcr_pairs=16,
    op_rows=400,
    adam_values=10_000,
    metric_dialogs=20,
    evaluated_dialogs=2,
    reader_samples=8,
    batches=2,
    vcr=VcrSize(Config("tabvcr", True, True, 24, 16, 8, 8, 16), 12, 6),
    seconds=0.0,
    least_samples=1,
)

SIZES = {size.name: size for size in (TINY, SMALL, FULL)}


def for_compiling(size: Size) -> Size:
    """The same batches and blocks, each kind of block once, and no repeats."""
    model = replace(size.model, t_biattention_id=(1,), v_biattention_id=(0,))
    model = replace(model, num_hidden_layers=2, v_num_hidden_layers=1)
    return replace(size, model=model, seconds=0.0, least_samples=1)


def text_model(size: Size, kind: str) -> EncoderConfig:
    """The language-only model with the sizes of "bert", which is BERT-base, or of "minilm"."""
    config = replace(size.published, two_stream=False)
    if kind == "bert" or size.name == "tiny":
        return config
    return replace(config, hidden_size=384, intermediate_size=1536, num_hidden_layers=6)


def describe(config: EncoderConfig) -> dict[str, int]:
    sizes = {"width": config.hidden_size, "layers": config.num_hidden_layers}
    if config.two_stream:
        sizes |= {"vision_width": config.v_hidden_size, "connections": len(config.t_biattention_id)}
    return sizes
