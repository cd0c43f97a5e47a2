"""The settings that every recipe has. Each field is a flag, and its docstring is the help."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

import tyro

from vlfast.console import refuse_credentials
from vlfast.data.remote.address import CACHE_GIB, Location, locate
from vlfast.engine.schedule import PERCENT, Schedule, Shape, updates_in
from vlfast.errors import InputError, flag
from vlfast.ops.dispatch import Kernels

Precision = Literal["auto", "bf16", "float32"]
ScoringPrecision = Literal["auto", "bf16", "float32", "int8", "fp8"]
AdamRule = Literal["decoupled", "l2", "bert"]
# The flag's text reaches `Runtime.locate_data` as it is, since a Path would collapse "//".
Data = Annotated[
    Location | None,
    tyro.constructors.PrimitiveConstructorSpec[Any](
        nargs=1,
        metavar="DIR|URL",
        instance_from_str=lambda words: None if words == ["None"] else words[0],
        is_instance=lambda _: True,
        str_from_instance=lambda data: [str(data)],
    ),
]
HOOKS = "loss", "change_model"
REMOTE_WINDOW = 16  # shards
EARLIER = "earlier"

T = TypeVar("T")


def added(default: T, *, earlier: T) -> T:
    """Declares a setting that some saved runs predate. They resume with the value `earlier`."""
    return field(default=default, metadata={EARLIER: earlier})


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How the work is done. These may change when a run resumes."""

    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    gpus: int | None = None
    """Runs on this many of the machine's GPUs, through torchrun. With --device cpu, processes."""
    timeout_minutes: float = 30.0
    """How long a rank waits for another before it stops, as after a lost node or link."""
    precision: ScoringPrecision = "auto"
    """Of matrix products and activations. auto is bf16 on a GPU or CPU that has it, and otherwise
    float32. int8 is for scoring on a CPU: it is auto with the largest products in eight bits. fp8
    is the same for a GPU."""
    kernels: Kernels = "auto"
    """auto uses the CPU's kernels, or on a GPU those that have passed their tests on one. fused
    uses all of them and forbids the fallback, and stock uses none."""
    max_rows: int | None = None
    """Token and region rows in one forward pass. By default, as many as suit the memory."""
    workers: int = 4
    """Threads that build batches."""
    cache_dir: Path | None = None
    """Where remote shards are kept, best on the node's own disk. By default, under $TMPDIR."""
    cache_gib: float = CACHE_GIB
    """The most that remote shards take there."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "data":
                refuse_credentials(value, flag(name))
        require_range(self, 1, math.inf, "gpus", "max_rows", "workers")
        require_range(self, 0, math.inf, "cache_gib")
        require_range(self, 0.01, 10_000, "timeout_minutes")

    def locate_data(self, data: Location | str | None) -> None:
        """Sets `data` to a path, or to an address that is read through this cache."""
        if data is not None:
            object.__setattr__(self, "data", locate(data, self.cache_dir, self.cache_gib))


RUNTIME_FIELDS = tuple(setting.name for setting in fields(Runtime))


@dataclass(frozen=True, kw_only=True)
class Training(Runtime):
    data: Data = None
    """A folder of shards, or its http(s)://, s3:// or gs:// address. Without it the recipe runs on
    the built-in demo."""
    out: Path | None = None
    """The run folder, by default under runs/. Repeating a command resumes its run."""
    init: Path | None = None
    """A checkpoint folder or a released file to start from."""
    train_split: str = "train"
    val_split: str = "val"
    seed: int = 0
    shuffle_window: int | None = None
    """Items are shuffled within this many shards. By default, the whole of a local set and 16
    shards of a remote one. A resumed run keeps its own."""

    batch_size: int
    """Items in one update, however many passes they take."""
    steps: int | None = None
    """The run's length in updates. Setting it replaces the recipe's epochs."""
    epochs: int | None = None
    """The run's length in epochs. Setting it replaces the recipe's steps."""
    max_steps: int | None = None
    """Stops early without changing the schedule. 0 validates the starting model."""

    lr: float
    """The peak learning rate."""
    schedule: Shape = "linear"
    """linear warms up and decays. drops warms up, and divides the rate by 10 after 60% and 80% of
    the horizon. plateau halves the rate when validation stalls."""
    warmup: float | str = 0.0
    """Updates of linear warm-up, or a percentage of the run such as 5%. A number below 1 is a share
    of the horizon."""
    horizon: int | str | None = None
    """The update that linear decay aims at, or a percentage of the run. None is the run's end."""
    fit_schedule: bool = added(True, earlier=False)
    """Gives the update that ends the warm-up exactly --lr, gives none a rate of 0, and validates
    often enough for --patience to act."""
    min_lr: float = 0.0
    """A floor under the rate, warm-up included. It never raises the rate above its peak."""
    weight_decay: float = 0.01
    adam: AdamRule = "decoupled"
    """decoupled is VisDial-BERT's Adam, with epsilon 1e-6. l2 is torch.optim.Adam, with 1e-8. bert
    is ViLBERT's, with 1e-6 and no bias correction."""
    clip_norm: float | None = None
    """The gradient's largest norm: as a whole or, with --adam bert, of each tensor."""

    select: str
    """The validation metric that chooses best/."""
    validate_every: int | str | None = None
    """Updates between validations, or a percentage of the run. None is an epoch."""
    validate_start: bool = added(True, earlier=False)
    """With --init, validates the starting model, which is best/ until a later step beats it."""
    patience: int | None = None
    """Stops once the best validation is this many back."""
    save_minutes: float = 10.0
    """The longest stretch of training between saves."""
    tensorboard: bool = False
    """Also writes the losses and metrics for TensorBoard, in the run folder."""
    fast_cpu: bool = added(True, earlier=False)
    """Without it, auto means --precision float32 and --kernels stock on a CPU."""

    method: ClassVar[str]  # its key in `vlfast.methods.METHODS`
    # The settings that a resumed run need not repeat.
    may_change: ClassVar[tuple[str, ...]] = (
        *RUNTIME_FIELDS,
        "out",
        "data",
        "max_steps",
        "save_minutes",
        "tensorboard",
    )
    # What an experiment may override. Each method defines its own `loss`, of one value an item.
    hooks: ClassVar[tuple[str, ...]] = HOOKS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.locate_data(self.data)
        if self.precision not in get_args(Precision):
            raise InputError(
                f"Training takes --precision auto, bf16 or float32, not {self.precision}. Formats "
                "of eight bits are for scoring, with vlfast.evaluate or a Ranker."
            )
        require_range(self, 1, math.inf, "batch_size", "steps", "epochs")
        require_range(self, 1, math.inf, "shuffle_window", "patience")
        require_range(self, 0, math.inf, "max_steps", "seed", "save_minutes")
        for name, least in ("warmup", 0), ("horizon", 1), ("validate_every", 1):
            if not isinstance(span := getattr(self, name), str):
                require_range(self, least, math.inf, name)
            elif not PERCENT.fullmatch(span):
                raise InputError(
                    f"{flag(name)} must be a number of updates, or a percentage of the run such "
                    f"as 5%, not {span!r}."
                )
        require_range(self, 0, math.inf, "lr", "min_lr", "weight_decay", "clip_norm")
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Set either --steps or --epochs.")

    def change_model(self, model: Any) -> None:
        """An experiment may alter the model here, once it holds its starting weights."""

    def unused(self) -> tuple[str, ...]:
        """The settings that have no effect on this run, which its config.toml leaves out."""
        return ()

    def inherited(self, task: Any) -> dict[str, Any]:
        """The values that the task's model has for the settings that were left at None."""
        return {}

    def merit(self, metrics: dict[str, float]) -> float:
        """What validations are compared by. Higher is better."""
        return metrics[self.select]

    def at_demo_scale(self) -> Self:
        """With the rates and lengths that suit the demo."""
        raise NotImplementedError

    def earlier_stage(self) -> str | None:
        """The recipe whose result this one cannot do without."""
        return None

    def rate(self, peak: float, step: int, length: int) -> float:
        """The learning rate of update `step`, counted from 1, in a run of `length` updates."""
        return self.schedule_for(length).rate(peak, step)

    def schedule_for(self, length: int) -> Schedule:
        horizon = updates_in(self.horizon or length, length)
        if isinstance(warmup := self.warmup, str):
            warmup = updates_in(warmup, min(length, horizon))
        elif warmup < 1:
            warmup *= horizon
        return Schedule(self.schedule, warmup, horizon, self.min_lr, self.fit_schedule)

    def validation_interval(self, length: int, epoch: int) -> int:
        """The updates between validations, in a run and an epoch of these lengths."""
        every = updates_in(self.validate_every or epoch, length)
        if self.fit_schedule and self.patience and not isinstance(self.validate_every, int):
            # The best validation, those that use up the patience, and one that is then saved.
            return max(1, min(every, length // (self.patience + 2)))
        return every


def require_range(settings: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise InputError(f"{flag(name)} must be {bounds}, not {value}.")
