"""One record for each method. Commands find here all that differs between methods.

A record's parts load on first use, so reading the table needs no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlfast.engine.experiment import method_name
from vlfast.engine.settings import Training
from vlfast.lazy import lazily

if TYPE_CHECKING:
    from vlfast.data.reader import Split
    from vlfast.engine.task import Task
    from vlfast.scores import Outcome, Scores
    from vlfast.sections import MethodReport


@dataclass(frozen=True, kw_only=True)
class Method:
    # The model, batches and losses of a recipe, given the checkpoint of any earlier try.
    task: Callable[[Any, Path | None], "Task[Any]"]
    # Writes the demo's shards and starting model in a folder, and points the recipe at them.
    demo: Callable[[Any, Path], Training]
    # Writes a checkpoint for the authors' code, and returns notes on what that loses.
    export: Callable[[Path, Path], list[str]]
    # A method that trains on another's shards names it here, and has none of the parts below.
    part_of: str | None = None

    # Where its subcommands of `vlfast.shard` are, as MODULE:FUNCTION.
    sharding: tuple[str, ...] = ()
    # Scores a split with each checkpoint in `evaluate`'s settings, or with their ensemble.
    evaluate: Callable[["Split", Any], Sequence["Outcome"]] | None = None
    # Whether an evaluation writes metrics.json alone.
    only_metrics: bool = False
    # Its subclass of `Scores`, which can be saved, joined and compared.
    scores: Callable[..., "Scores"] | None = None
    # The metrics of two models' ensemble, by the second one's share.
    sweep: Callable[[Any, Any], list[dict[str, float]]] | None = None
    # Opens a checkpoint as an object that ranks options from plain text.
    ranker: Callable[..., Any] | None = None
    # Its published figures and its sections of the report.
    report: Callable[[], "MethodReport"] | None = None


# By the name that recipes, manifests, checkpoints and saved scores give.
METHODS = {
    "visdial": Method(
        task=lazily("vlfast.visdial.task:VisDialTask"),
        demo=lazily("vlfast.visdial.demo:with_demo"),
        export=lazily("vlfast.visdial.export:export"),
        sharding=("vlfast.visdial.commands:visdial", "vlfast.visdial.commands:choices"),
        evaluate=lazily("vlfast.visdial.evaluation:evaluate"),
        scores=lazily("vlfast.visdial.results:RoundScores"),
        sweep=lazily("vlfast.visdial.results:sweep"),
        ranker=lazily("vlfast.visdial.ranker:Ranker.from_checkpoint"),
        report=lazily("vlfast.visdial.report:report"),
    ),
    "vcr": Method(
        task=lazily("vlfast.vcr.variants:make_task"),
        demo=lazily("vlfast.vcr.variants:with_demo"),
        export=lazily("vlfast.vcr.export:export"),
        sharding=("vlfast.vcr.prepare.commands:vcr",),
        evaluate=lazily("vlfast.vcr.evaluation:evaluate"),
        scores=lazily("vlfast.vcr.results:QuestionScores"),
        ranker=lazily("vlfast.vcr.answerer:Answerer.from_checkpoint"),
        report=lazily("vlfast.vcr.report:report"),
    ),
    # These three train the same encoder as VisDial, so its released format holds their models.
    "vcr_bert": Method(
        task=lazily("vlfast.vcr.bert.task:BertTask"),
        demo=lazily("vlfast.vcr.bert.demo:with_demo"),
        export=lazily("vlfast.visdial.export:export"),
        part_of="vcr",
    ),
    "cc": Method(
        task=lazily("vlfast.pretrain.cc:CcTask"),
        demo=lazily("vlfast.pretrain.demo:with_demo"),
        export=lazily("vlfast.visdial.export:export"),
        sharding=("vlfast.pretrain.commands:cc",),
        evaluate=lazily("vlfast.pretrain.evaluation:evaluate_cc"),
        only_metrics=True,
    ),
    "vqa": Method(
        task=lazily("vlfast.pretrain.vqa:VqaTask"),
        demo=lazily("vlfast.pretrain.demo:with_demo"),
        export=lazily("vlfast.visdial.export:export"),
        sharding=("vlfast.pretrain.commands:vqa",),
        evaluate=lazily("vlfast.pretrain.evaluation:evaluate_vqa"),
    ),
}


def make_task(recipe: Training, resume: Path | None = None) -> "Task[Any]":
    return METHODS[method_name(recipe)].task(recipe, resume)


def with_demo(recipe: Training, folder: Path) -> Training:
    return METHODS[method_name(recipe)].demo(recipe, folder)
