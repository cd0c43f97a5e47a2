"""Each job writes the files that it lacks, and gives the command to time and that of its peer."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import HELPED
from benchmarks.checks import require
from benchmarks.commands import files
from benchmarks.commands.programs import ROOT, Arguments, Job, call
from benchmarks.sizes import MINIMAL
from benchmarks.world import World
from vlfast.data.reader import Split
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.models.config import EncoderConfig
from vlfast.vcr.annotations import read_questions
from vlfast.vcr.demo import word_vectors
from vlfast.vcr.prepare.samples import Images, write_vcr_split
from vlfast.visdial.results import RoundScores


@dataclass(frozen=True)
class Folder:
    """The inputs of one size. They are kept for the cases that share them."""

    path: Path
    count: int

    def made(self, write: Callable[..., None], *arguments: Any) -> Path:
        names = (one.name if isinstance(one, Path) else str(one) for one in arguments)
        path = self.path / "-".join([write.__name__.strip("_"), *names])
        if not path.exists():
            write(new := self.fresh(f"{path.name}.new"), *arguments)
            new.rename(path)
        return path

    def sized(self, write: Callable[..., None], *arguments: Any) -> Path:
        return self.made(write, self.count, *arguments)

    def fresh(self, name: str = "out") -> Path:
        """A path with nothing at it, even if an interrupted run left a file there."""
        shutil.rmtree(path := self.path / name, ignore_errors=True)
        path.unlink(missing_ok=True)
        return path

    def shard(self, method: str, out: Path, **flags: Any) -> Job:
        text = self.made(files.tokenizer)
        arguments = _command("shard", method, split="train", out=out, text_encoder=text, **flags)
        inputs = [value for value in flags.values() if isinstance(value, Path)]
        return Job(arguments, "copying", call("copy", out / "train", *inputs), out / "train")

    def text_shards(self) -> Path:
        if not Split.exists(self.path / "text", "train"):
            run_python(shard_text(self).arguments)
        return self.path / "text"


def _command(module: str, *positional: Any, **flags: Any) -> Arguments:
    named = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
    return ["-m", f"vlfast.{module}", *map(str, positional), *named]


def run_python(arguments: Arguments) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    require(not done.returncode, f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def _importing(module: str) -> tuple[str, Arguments]:
    return f"`import {module}`", ["-c", f"import {module}"]


def show_help(command: str, _: Folder) -> Job:
    return Job([*_command(*command.split("_")), "--help"], *_importing("tyro"))


def load(statement: str, needed: str, _: Folder) -> Job:
    return Job(["-c", statement], *_importing(needed))


def shard_text(folder: Folder) -> Job:
    return folder.shard("visdial", folder.fresh("text"), dialogs=folder.sized(files.dialogs))


def shard_shaped(options: int, rounds: int, longer: int, folder: Folder) -> Job:
    dialogs = folder.sized(files.dialogs, options, rounds, longer)
    return folder.shard("visdial", folder.fresh(), dialogs=dialogs)


def shard_features(layout: str, least: int, most: int, folder: Folder) -> Job:
    (features,) = folder.sized(files.features, least, most, layout).iterdir()
    flags = {"dialogs": folder.sized(files.dialogs), "features": features}
    return folder.shard("visdial", folder.fresh(), feature_source="generated", **flags)


def shard_images(folder: Folder) -> Job:
    images = folder.sized(files.images)
    job = folder.shard(
        "visdial", folder.fresh(), dialogs=folder.sized(files.dialogs), images=images
    )
    return job._replace(peer="`transformers` loop", peer_arguments=call("detect", images))


def shard_cc(folder: Folder) -> Job:
    given = folder.sized(files.captions)
    flags = {"captions": given / "captions.tsv", "features": given / "features.h5"}
    return folder.shard("cc", folder.fresh(), feature_source="generated", **flags)


def shard_vqa(folder: Folder) -> Job:
    given = folder.sized(files.vqa)
    flags = {name: given / f"{name}.json" for name in ("questions", "annotations")}
    flags |= {"features": given / "features.h5"}
    return folder.shard("vqa", folder.fresh(), feature_source="generated", **flags)


def shard_vcr(released: bool, folder: Folder) -> Job:
    questions = folder.sized(files.vcr_questions)
    features = folder.sized(files.vcr_features, 2048 if released else files.NARROW)
    flags = {"annotations": questions, "attribute_features": features}
    for task in ("answer", "rationale") if released else ():
        flags[f"{task}_embeddings"] = folder.made(files.vcr_embeddings, questions, task)
    return folder.shard("vcr", folder.fresh(), **flags)


def verify(folder: Folder) -> Job:
    data = folder.text_shards()
    return Job(_command("shard", "verify", data), "SHA-256", call("checksum", data / "train"))


def inspect(folder: Folder) -> Job:
    return Job(_command("shard", "inspect", folder.text_shards()), *_importing("numpy, tyro"))


def _ranked(folder: Folder) -> dict[str, Path]:
    return {name: folder.sized(getattr(files, name)) for name in ("ranks", "dialogs", "dense")}


def evaluate_ranks(folder: Folder) -> Job:
    flags = _ranked(folder)
    arguments = _command("evaluate", out=folder.fresh(), **flags)
    return Job(arguments, "`json.load`", call("parse", *flags.values()))


def _evaluation(path: Path, ranks: Path, dialogs: Path, dense: Path, seed: int) -> None:
    path.mkdir()
    ranked = RoundScores.of_ranks(ranks, dialogs, dense)
    logits = np.random.default_rng(seed).standard_normal((len(ranked), 100), np.float32)
    scores = replace(ranked, arrays=ranked.arrays | {"scores": logits}, only_ranks=False)
    scores.save(path / "scores.npz")


def _evaluations(folder: Folder) -> list[Path]:
    return [folder.made(_evaluation, *_ranked(folder).values(), seed) for seed in (0, 1)]


def evaluate_scores(flags: list[str], folder: Folder) -> Job:
    saved = _evaluations(folder)
    arguments = _command("evaluate", *flags, "--scores", *saved, out=folder.fresh())
    return Job(arguments, "NumPy, one ensemble", call("ensemble", *saved))


def report(folder: Folder) -> Job:
    arguments = _command("report", *_evaluations(folder), out=folder.fresh() / "page.html")
    return Job(arguments, *_importing("matplotlib.figure, jinja2"))


def metrics(library: str, options: int, folder: Folder) -> Job:
    ours, peer = (call("metrics", library, folder.count, options, w) for w in ("vlfast", "sort"))
    return Job(ours, "`argsort`", peer)


def _checkpoint(path: Path, data: Path, tokenizer: Path, size: str) -> None:
    path.mkdir()
    world = World.open(data, "train", str(tokenizer), path)
    world.checkpoint(EncoderConfig() if size == "base" else MINIMAL, size == "shared").rename(
        path / "best"
    )


def _model(folder: Folder, size: str) -> Path:
    made = folder.made(_checkpoint, folder.text_shards(), folder.made(files.tokenizer), size)
    return made / "best"


def export(folder: Folder) -> Job:
    model, out = _model(folder, "base"), folder.fresh()
    arguments = _command("export", checkpoint=model, out=out)
    return Job(arguments, "`torch.save`", call("convert", model, out), out)


def ranker(folder: Folder) -> Job:
    data, model = folder.text_shards(), _model(folder, "shared")
    flags = {"checkpoint": model, "data": data, "split": "train", "out": folder.fresh()}
    arguments = call("rank", model, folder.sized(files.dialogs))
    return Job(arguments, "`evaluate`", _command("evaluate", device="cpu", **flags))


def shard_vcr_bert(folder: Folder) -> Job:
    flags = {"annotations": folder.sized(files.vcr_questions), "bert": _model(folder, "minimal")}
    out = folder.fresh()
    arguments = _command("shard", "vcr", split="train", out=out, device="cpu", **flags)
    return Job(arguments, "copying", call("copy", out / "train"), out / "train")


def epoch(folder: Folder) -> Job:
    data = folder.text_shards()
    arguments = call("epoch", data, _model(folder, "minimal"))
    return Job(arguments, "SHA-256", call("checksum", data / "train"))


def _start(flags: dict[str, Any], resumed: bool, folder: Folder) -> Job:
    """One step of a narrow model, then a save. There is no val split."""
    flags |= {"device": "cpu", "out": folder.fresh()}
    if resumed:
        run_python(_command("train", max_steps=1, **flags))
    return Job(_command("train", max_steps=1 + resumed, **flags), *_importing("torch"))


def start_visdial(resumed: bool, folder: Folder) -> Job:
    flags = {"recipe": "visdial_text", "batch_size": 2, "data": folder.text_shards()}
    return _start(flags | {"init": _model(folder, "minimal")}, resumed, folder)


def _vcr_shards(path: Path, questions: Path, tokenizer: Path) -> None:
    rows = np.random.default_rng(0).random((files.VOCABULARY, files.NARROW)).astype(np.float16)
    images = Images("generated", lambda _: (rows[: 1 + files.VCR_OBJECTS], None))
    sources = Tokenizer.load(tokenizer), images, word_vectors("generated", rows)
    write_vcr_split(path, "train", read_questions(questions), *sources)


def start_vcr(resumed: bool, folder: Folder) -> Job:
    data = folder.made(_vcr_shards, folder.sized(files.vcr_questions), folder.made(files.tokenizer))
    flags = {"recipe": "tabvcr_base_answer", "data": data, "schedule": "linear", "patience": None}
    return _start(flags | {"resnet": None, "batch_size": 2}, resumed, folder)


IMPORTS = {
    "vlfast": ("import vlfast.visdial, vlfast.vcr", "sys"),
    "metrics": ("import vlfast.metrics", "numpy"),
    "analysis": ("from vlfast.analysis import compare", "numpy"),
    "new_tags": ("from vlfast.vcr import find_new_tags", "numpy"),
    "ranker": ("from vlfast.visdial import Ranker", "torch"),
    "vcr_model": ("from vlfast.vcr import load_model", "torch"),
}

# By the names of `cases.COMMANDS`.
JOBS: dict[str, Callable[[Folder], Job]] = {
    **{f"help_{name}": partial(show_help, name) for name in HELPED},
    **{f"import_{name}": partial(load, *pair) for name, pair in IMPORTS.items()},
    "shard_text": shard_text,
    "shard_built_options": partial(shard_shaped, 0, 10, 1),
    "shard_few_options": partial(shard_shaped, 4, 3, 1),
    "shard_many_options": partial(shard_shaped, 1000, 10, 1),
    "shard_long_text": partial(shard_shaped, 100, 30, 8),
    **{f"shard_{name}": partial(shard_features, name, 36, 36) for name in files.LAYOUTS},
    "shard_varying_regions": partial(shard_features, "tsv", 10, 100),
    "shard_images": shard_images,
    "shard_cc": shard_cc,
    "shard_vqa": shard_vqa,
    "shard_vcr_narrow": partial(shard_vcr, False),
    "shard_vcr_released": partial(shard_vcr, True),
    "shard_vcr_bert": shard_vcr_bert,
    "verify": verify,
    "inspect": inspect,
    "evaluate_ranks": evaluate_ranks,
    "evaluate_scores": partial(evaluate_scores, []),
    "evaluate_sweep": partial(evaluate_scores, ["--sweep"]),
    "report": report,
    "metrics_numpy": partial(metrics, "numpy", 100),
    "metrics_torch": partial(metrics, "torch", 100),
    "metrics_many_options": partial(metrics, "numpy", 5000),
    "ranker": ranker,
    "export": export,
    "start_visdial": partial(start_visdial, False),
    "resume_visdial": partial(start_visdial, True),
    "start_vcr": partial(start_vcr, False),
    "resume_vcr": partial(start_vcr, True),
    "epoch": epoch,
}
