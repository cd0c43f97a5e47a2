"""Times text sharding, and an epoch of batch building, on made-up VisDial files of growing size."""

import multiprocessing
import resource
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

ROUNDS, OPTIONS = 10, 100
TEXTS = 3  # distinct questions, and answers, a dialog: as in v1.0 train


def main(
    dialogs: tuple[int, ...] = (14_000, 140_000), recipe: str = "visdial_text", workers: int = 2
) -> None:
    """Prints a table, with a process of its own behind each row. It needs 50 kB of disk a dialog.

    Args:
        dialogs: The sizes to try.
        recipe: The language-only recipe whose batches are built.
        workers: Threads that build batches.
    """
    print("| Dialogs | Work | Wall s | CPU s | Peak MiB | Result |\n|---|---|---|---|---|---|")
    for count in dialogs:
        with TemporaryDirectory(prefix="vlfast-scale-") as scratch:
            _alone(generate, Path(scratch), count)
            for name, *job in ("sharding", shard), ("epoch", epoch, recipe, workers):
                print(
                    f"| {count:,} | {name} | {_alone(job[0], Path(scratch), *job[1:])} |",
                    flush=True,
                )


def _alone(*job: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *job).result()  # type: ignore[arg-type]


def _measure(work: Callable[..., str], *arguments: object) -> str:
    """The times include imports and opening files."""
    start = time.monotonic()
    result = work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak >>= 20 if sys.platform == "darwin" else 10
    return f"{time.monotonic() - start:.1f} | {time.process_time():.1f} | {peak:,} | {result}"


def generate(folder: Path, count: int) -> str:
    import msgspec
    import numpy as np
    from benchmarks.sizes import MINIMAL, TINY
    from benchmarks.world import Generated, draw_lengths

    rng, pool = np.random.default_rng(0), max(TEXTS * count, OPTIONS)
    Generated(folder, replace(TINY, model=MINIMAL)).tokenizer.save(folder / "tokenizer")

    def texts(kind: str, number: int) -> list[str]:
        lengths = draw_lengths(rng, kind, number)
        words = rng.integers(MINIMAL.vocab_size - 5, size=lengths.sum()).astype(str)
        return [" ".join(text) for text in np.split(words, lengths.cumsum()[:-1])]

    def dialog(image_id: int, caption: str) -> msgspec.Raw:
        questions = rng.integers(pool, size=ROUNDS).tolist()
        options = rng.integers(pool, size=(ROUNDS, OPTIONS)).tolist()
        rounds = [
            {"question": question, "answer": choices[0], "answer_options": choices, "gt_index": 0}
            for question, choices in zip(questions, options, strict=True)
        ]
        content = {"image_id": image_id, "caption": caption, "dialog": rounds}
        return msgspec.Raw(msgspec.json.encode(content))

    data = {
        "questions": texts("question", pool),
        "answers": texts("option", pool),
        "dialogs": [dialog(*pair) for pair in enumerate(texts("caption", count))],
    }
    (folder / "dialogs.json").write_bytes(msgspec.json.encode({"data": data}))
    return ""


def shard(folder: Path) -> str:
    from vlfast.data.sources import RegionFlags
    from vlfast.shard import visdial

    tokenizer = str(folder / "tokenizer")
    visdial(folder / "dialogs.json", "train", folder, RegionFlags(), text_encoder=tokenizer)
    return f"{sum(path.stat().st_size for path in (folder / 'train').iterdir()) >> 20:,} MiB"


def epoch(folder: Path, name: str, workers: int) -> str:
    from benchmarks.sizes import MINIMAL
    from benchmarks.world import World

    from vlfast.engine.updates import Updates
    from vlfast.models.splitting import MOST_ROWS
    from vlfast.recipes import RECIPES

    init = World.open(folder, "train", None, folder).checkpoint(MINIMAL)  # the layers never run
    settings = {"data": folder, "init": init, "device": "cpu", "workers": workers}
    recipe = replace(RECIPES[name](), max_rows=MOST_ROWS["cuda"], **settings)  # type: ignore[arg-type]
    updates = Updates(recipe.task(None), recipe)
    steps, start = updates.order.steps_per_epoch, time.monotonic()
    deque(updates.batches(0, steps), 0)
    rate = steps * recipe.batch_size / (time.monotonic() - start)
    return f"{steps:,} batches, {rate:,.0f} rounds/s"


if __name__ == "__main__":
    tyro.cli(main)
