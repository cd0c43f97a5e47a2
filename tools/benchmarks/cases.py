"""Every case by name. Its module is imported only when it runs, so `--help` needs no torch."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from benchmarks.report import Row
from vlfast.errors import InputError

if TYPE_CHECKING:
    from benchmarks.harness import Bench, Lap

# Per workload, the rate to reach on an H100 at the published size, in its unit.
H100_TARGETS = {
    "score_joint": 200,
    "score_shared": 3000,
    "train_base": 4000,
    "train_dense_joint": 55,
    "train_dense_shared": 650,
    "train_fast": 830,
}
# Each narrowed workload, with the one at full width that sizes it, and any rate to reach.
NARROWED = {
    "narrowed_score": ("score_shared", 5800),
    "narrowed_train": ("train_fast", 1500),
    "narrowed_dense": ("train_dense_shared", 1150),
    "narrowed_text_score": ("score_shared", None),
    "narrowed_text_train": ("train_fast", None),
}
VCR_TARGETS = {  # questions/s, with the shards resident
    "vcr_train_answer": 30_000,
    "vcr_train_rationale": 20_000,
    "vcr_score_answer": 100_000,
    "vcr_score_rationale": 60_000,
}
ATTENTION_USES = ("joint_text", "regions", "shared_text", "co_joint", "co_shared")
CPU_SCORED = ("minilm", "minilm_short", "minilm_long", "bert")
CPU_TRAINED = ("minilm", "minilm_joint", "minilm_dense", "bert", "two_stream")
# The fast paths that are switched off in turn, under the workload that leans on them most.
PATHS = {
    "train_base": (
        "attention",
        "add_norm",
        "embed",
        "linear",
        "feed_forward",
        "adam",
        "graphs",
        "streams",
        "overlap",
        "prefetch",
    ),
    "score_shared": ("feed_forward", "pooler"),
    "vcr_train_answer": ("lstm",),
    "ranker": ("ranker_graphs",),
    "metrics": ("ranking", "tally"),
}
# By command, the real number of its dialogs, images, captions or questions, if that matters.
TRAIN, VAL, VCR_TRAIN = 123_287, 2064, 212_923
HELPED = ["train", "evaluate", "export", "report", "shard"]
HELPED += [f"shard_{name}" for name in ("visdial", "vcr", "cc", "vqa", "verify", "inspect")]
IMPORTED = "vlfast", "metrics", "analysis", "new_tags", "ranker", "vcr_model"
COMMANDS = {
    **{f"help_{name}": 0 for name in HELPED},
    **{f"import_{name}": 0 for name in IMPORTED},
    **{f"shard_{kind}": TRAIN for kind in ("text", "built_options", "few_options")},
    **{f"shard_{kind}": VAL for kind in ("many_options", "long_text", "varying_regions")},
    **{f"shard_{layout}": VAL for layout in ("tsv", "lmdb", "h5", "npy", "npz")},
    "shard_images": 8,
    "shard_cc": 3_318_333,
    "shard_vqa": 658_111,
    "shard_vcr_narrow": VCR_TRAIN,
    "shard_vcr_released": 2000,
    "shard_vcr_bert": VCR_TRAIN // 10,
    **dict.fromkeys(["verify", "inspect", "metrics_numpy", "metrics_torch"], TRAIN),
    **dict.fromkeys(["metrics_many_options", "ranker", "report"], VAL),
    **{f"evaluate_{kind}": VAL for kind in ("ranks", "scores", "sweep")},
    "export": 0,
    **dict.fromkeys(["start_visdial", "resume_visdial", "epoch"], TRAIN),
    **dict.fromkeys(["start_vcr", "resume_vcr"], VCR_TRAIN),
}

CASES = {
    **{name: "models.scoring" if "score" in name else "models.training" for name in H100_TARGETS},
    **dict.fromkeys(NARROWED, "models.narrowed"),
    "train_cc": "models.pretraining",
    "train_vqa": "models.pretraining",
    "train_startup": "commands.startup",
    "ranker": "models.ranker",
    "evaluate": "commands.evaluate",
    **dict.fromkeys(["predict", "predict_memory"], "commands.prediction"),
    "text_joint": "models.text",
    "text_shared": "models.text",
    "text_cross_encoder": "models.cross_encoder",
    **{f"cpu_score_{kind}": "models.cpu_scoring" for kind in CPU_SCORED},
    **{f"cpu_train_{kind}": "models.cpu_training" for kind in CPU_TRAINED},
    "cpu_cores": "models.cpu_training",
    "vcr_embed": "models.vcr_embed",
    **{f"attention_{use}": "ops.attention" for use in ATTENTION_USES},
    **{name: f"ops.{name}" for name in ("add_norm", "linear_gelu", "adam", "metrics")},
    **{name: f"commands.{name}" for name in ("reader", "index", "tsv")},
    **{f"shard_{kind}": "commands.sharding" for kind in ("text", "tsv", "cc", "vqa", "vcr")},
    "tags": "commands.tags",
    "extraction": "models.extraction",
    "extraction_backbone": "models.backbone",
    **{f"batches_{name}": "models.batches" for name in H100_TARGETS},
    **dict.fromkeys(VCR_TARGETS, "models.vcr"),
    "capped_train_dense_joint": "models.paths",
    **{f"paths_{name}": "models.paths" for name in PATHS},
    **{f"command_{name}": "commands.costs" for name in COMMANDS},
}
# --check-gpu leaves these out. Only the text cases can use a GPU, where they have no target.
HOST_ONLY = (
    *("command", "index", "reader", "tsv", "shard", "tags", "batches", "text", "cpu"),
    "predict_memory",
)


def select(prefixes: Sequence[str], check_gpu: bool = False) -> list[str]:
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CASES):
            raise InputError(f"No case starts with {prefix!r}. The cases: {', '.join(CASES)}.")
    if prefixes:
        return [name for name in CASES if name.startswith(tuple(prefixes))]
    return [name for name in CASES if not name.startswith(HOST_ONLY if check_gpu else "command")]


def load(name: str) -> Callable[["Bench", str], Iterator[Row]]:
    return importlib.import_module(f"benchmarks.{CASES[name]}").run


def workload(name: str) -> Callable[["Bench", str, int], "Lap"]:
    """Makes our side of a case alone, in laps that are shorter by the given factor."""
    return importlib.import_module(f"benchmarks.{CASES[name]}").workload
