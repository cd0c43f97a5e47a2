"""What is timed, and the programs behind the jobs that are no command of vlfast.

Each imports only what it needs, since its imports are timed.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

Arguments = list[str]  # of `python`, started in ROOT
ROOT = Path(__file__).resolve().parents[3]
BLOCK = 4 << 20


class Job(NamedTuple):
    arguments: Arguments
    peer: str  # or floor
    peer_arguments: Arguments
    output: Path | None = None


def call(function: str, *arguments: object) -> Arguments:
    return ["-m", "tools.benchmarks.commands.programs", function, *map(str, arguments)]


def cost(*arguments: str) -> None:
    """Runs Python, and prints its wall seconds, its CPU seconds and its peak memory in GiB."""
    import subprocess
    import time

    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - start
    peak = usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    print(json.dumps([wall, usage.ru_utime + usage.ru_stime, peak]))
    sys.exit(bool(process.returncode))


def _files(path: str) -> list[Path]:
    return sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]


def copy(output: str, *inputs: str) -> None:
    """Reads the inputs, then hashes, writes and syncs as many bytes as the output has."""
    block = bytearray(BLOCK)
    for path in (path for given in inputs for path in _files(given)):
        with path.open("rb") as source:
            while source.readinto(block):
                pass
    digest, copied = hashlib.sha256(), Path(f"{output}.copy")
    with copied.open("wb") as file:
        for _ in range(sum(path.stat().st_size for path in _files(output)) // BLOCK):
            digest.update(block)
            file.write(block)
        os.fsync(file.fileno())
    copied.unlink()


def checksum(folder: str) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def parse(*paths: str) -> None:
    for path in paths:
        json.loads(Path(path).read_bytes())


def ensemble(*folders: str) -> None:
    import numpy as np

    powers = [np.exp(np.load(Path(folder, "scores.npz"))["scores"]) for folder in folders]
    mean = sum(one / one.sum(1, keepdims=True) for one in powers)
    json.dumps(np.argsort(-mean).argsort().tolist())


def metrics(library: str, dialogs: str, options: str, way: str) -> None:
    import numpy as np

    rng, count = np.random.default_rng(0), int(dialogs)
    scores = rng.random((count, 10, int(options)), np.float32)
    given = [scores, np.zeros((count, 10), int), scores[:, 1].round(), np.ones(count, int)]
    if library == "torch":
        import torch

        given = list(map(torch.from_numpy, given))  # type: ignore[arg-type]
    if way == "sort":
        given[0].argsort(-1)
    else:
        from vlfast.metrics import visdial_metrics

        visdial_metrics(*given)


def convert(checkpoint: str, out: str) -> None:
    import safetensors.torch
    import torch

    weights = safetensors.torch.load_file(Path(checkpoint, "model.safetensors"))
    torch.save(weights, Path(out, "model.pt"))


def detect(folder: str) -> None:
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    from vlfast.data.sources import DEFAULT_DETECTOR

    processor = AutoImageProcessor.from_pretrained(DEFAULT_DETECTOR)
    model = AutoModelForObjectDetection.from_pretrained(DEFAULT_DETECTOR)
    with torch.inference_mode():
        for path in _files(folder):
            model(**processor(Image.open(path), return_tensors="pt"))


def rank(checkpoint: str, dialogs: str) -> None:
    """Asks a `Ranker` every question of the file, one at a time."""
    from vlfast.visdial import Ranker

    ranker = Ranker.from_checkpoint(checkpoint, device="cpu")
    data = json.loads(Path(dialogs).read_bytes())["data"]
    for dialog in data["dialogs"]:
        history: list[tuple[str, str]] = []
        for turn in dialog["dialog"]:
            question = data["questions"][turn["question"]]
            options = [data["answers"][index] for index in turn["answer_options"]]
            ranker.rank(dialog["caption"], history, question, options)
            history.append((question, data["answers"][turn["answer"]]))


def epoch(data: str, init: str) -> None:
    """Builds every batch of an epoch of `visdial_text`, with no model behind them."""
    from collections import deque
    from dataclasses import replace

    from vlfast.engine.updates import Updates
    from vlfast.methods import make_task
    from vlfast.models.splitting import MOST_ROWS
    from vlfast.recipes import RECIPES

    settings = {"data": Path(data), "init": Path(init), "device": "cpu", "workers": 2}
    recipe = replace(RECIPES["visdial_text"](), max_rows=MOST_ROWS["cuda"], **settings)  # type: ignore[arg-type]
    updates = Updates(make_task(recipe), recipe)
    deque(updates.batches(0, updates.order.steps_per_epoch), 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
