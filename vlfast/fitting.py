"""Training from Python, with the settings of `python -m vlfast.train`."""

import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from vlfast.arguments import recipe_with, run_path, settled
from vlfast.data.files.documents import read_json
from vlfast.data.remote.address import Address
from vlfast.engine import experiment
from vlfast.engine.checkpoints import METRICS
from vlfast.engine.launch import tune_allocator
from vlfast.engine.run_config import plain
from vlfast.engine.settings import Training
from vlfast.errors import InputError
from vlfast.methods import METHODS
from vlfast.train import rehearse, train


@dataclass(frozen=True)
class Run:
    path: Path  # of the run folder
    metrics: dict[str, float]  # of best/ on val; empty without a val split
    recipe: Training
    code: Path | None = None  # the FILE.py of an experiment

    def ranker(self, **options: Any) -> Any:
        """best/ as a `Ranker`, or for VCR as an `Answerer`. `options` go to `from_checkpoint`."""
        method = experiment.method_name(self.recipe)
        if (load := METHODS[method].ranker) is None:
            raise InputError(f"A {method} model ranks no options. Train from it with init=.")
        return load(self.path, **{"device": self.recipe.device, "recipe": self.code} | options)


def fit(
    recipe: str, config: str | Path | None = None, dry_run: bool = False, **settings: Any
) -> Run:
    """Trains a recipe, or resumes it. Each setting is a flag of the command, with _ for -.

    `recipe` is a name or FILE.py:NAME, and `config` a TOML file, which `settings` override. A dry
    run saves nothing, and its metrics are its estimates.
    """
    name, resolved = recipe_with(recipe, Path(config) if config else None, settings)
    path = run_path(name, resolved).absolute()
    if resolved.gpus:
        if dry_run:
            raise InputError("For a dry run on several GPUs, use the command with --dry-run.")
        metrics = _on_ranks(recipe, replace(resolved, **settled(name, resolved)), path)
    else:
        tune_allocator()
        try:
            metrics = dict((rehearse if dry_run else train)(name, resolved))
        except SystemExit as stop:  # the run has saved its step
            if stop.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
    own = experiment.names_a_file(recipe)
    return Run(
        path, metrics, resolved, experiment.split_name(recipe)[0].absolute() if own else None
    )


def _on_ranks(recipe: str, resolved: Training, path: Path) -> dict[str, float]:
    """Each rank is a process of its own, so the command starts them."""
    values = plain(resolved)
    if isinstance(resolved.data, Address):
        values["data"] = resolved.data.secret_url
    with tempfile.NamedTemporaryFile(suffix=".toml") as file:  # which only this user can read
        tomli_w.dump(values, file)
        file.flush()
        command = sys.executable, "-m", "vlfast.train", "--recipe", recipe, "--config", file.name
        if status := subprocess.run(command).returncode:
            raise InputError(f"Training ended with status {status}. Its message is above.")
    return read_json(path / METRICS) if (path / METRICS).exists() else {}
