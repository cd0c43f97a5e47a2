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

CASES = {
    **{name: "models.scoring" if "score" in name else "models.training" for name in H100_TARGETS},
    "train_cc": "models.pretraining",
    "train_vqa": "models.pretraining",
    "train_startup": "commands.startup",
    "ranker": "models.ranker",
    "evaluate": "commands.evaluate",
    "text_joint": "models.text",
    "text_shared": "models.text",
    **{f"cpu_score_{kind}": "models.cpu_scoring" for kind in CPU_SCORED},
    **{f"cpu_train_{kind}": "models.cpu_training" for kind in CPU_TRAINED},
    "cpu_cores": "models.cpu_training",
    "vcr_embed": "models.vcr_embed",
    **{f"attention_{use}": "ops.attention" for use in ATTENTION_USES},
    **{name: f"ops.{name}" for name in ("add_norm", "linear_gelu", "adam", "metrics")},
    **{name: f"commands.{name}" for name in ("reader", "tsv")},
    **{f"shard_{kind}": "commands.sharding" for kind in ("text", "tsv", "cc", "vqa", "vcr")},
    "tags": "commands.tags",
    "extraction": "models.extraction",
    **{f"batches_{name}": "models.batches" for name in H100_TARGETS},
    **dict.fromkeys(VCR_TARGETS, "models.vcr"),
    "capped_train_dense_joint": "models.paths",
    **{f"paths_{name}": "models.paths" for name in PATHS},
}
# --check-gpu leaves these out.
HOST_ONLY = ("reader", "tsv", "shard", "tags", "batches", "text", "cpu")


def select(prefixes: Sequence[str], check_gpu: bool = False) -> list[str]:
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CASES):
            raise InputError(f"No case starts with {prefix!r}. The cases: {', '.join(CASES)}.")
    if prefixes:
        return [name for name in CASES if name.startswith(tuple(prefixes))]
    return [name for name in CASES if not (check_gpu and name.startswith(HOST_ONLY))]


def load(name: str) -> Callable[["Bench", str], Iterator[Row]]:
    return importlib.import_module(f"benchmarks.{CASES[name]}").run


def workload(name: str) -> Callable[["Bench", str, int], "Lap"]:
    """Makes our side of a case alone, in laps that are shorter by the given factor."""
    return importlib.import_module(f"benchmarks.{CASES[name]}").workload
