"""Wrote files.tar.xz. It runs only against a built checkout of commit bffe07a:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write.py
"""

import contextlib
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import TINY, write_checkpoint, write_split
from pretrain_helpers import vqa_records, write_cc, write_vqa
from vcr_helpers import World

from vlfast.arguments import parse_recipe
from vlfast.evaluate import Evaluation, run
from vlfast.train import train

ARCHIVE = Path(__file__).resolve().parent / "files.tar.xz"
WIDTHS = "hidden_size", "intermediate_size", "v_hidden_size", "v_intermediate_size"
HEADS = "num_attention_heads", "v_num_attention_heads", "bi_num_attention_heads"
MICRO = replace(TINY, bi_hidden_size=4, **dict.fromkeys(WIDTHS, 4), **dict.fromkeys(HEADS, 1))
VCR = "--object-width 4 --hidden 3 --mlp-width 4 --object-dropout 0"
# Each keeps its recipe's schedule, and stops before its end. Dropout differs between platforms.
RUNS = {
    "visdial_base": ("visdial", "--init start --steps 6 --validate-every 2"),
    "visdial_fast": ("visdial", "--init start --epochs 2"),
    "visdial_dense": ("visdial", "--init runs/visdial_fast/best --epochs 6"),
    "cc_pretrain": ("cc", "--init start --epochs 3"),
    "vqa_pretrain": ("vqa", "--init start --epochs 3"),
    "tabvcr_answer": ("vcr", f"--epochs 3 {VCR}"),
    "vcr_bert": ("vcr", "--init text --batch-size 12"),
}


def write():
    write_checkpoint(Path("start"), MICRO, deviation=0.5)
    write_checkpoint(Path("text"), replace(MICRO, two_stream=False), deviation=0.5)
    for method in "visdial", "cc", "vqa", "vcr":
        Path("data", method).mkdir(parents=True)
    for seed, split in enumerate(["train", "val", "test"]):
        write_split(Path("data/visdial"), split, count=4, seed=seed)
        write_vqa(Path("data/vqa"), split, vqa_records(8, seed))
        World(split, 8, seed).write(Path("data/vcr"))
        if split != "test":
            write_cc(Path("data/cc"), split, count=8, seed=seed)
    shutil.rmtree("data/visdial/files")
    for source in Path("data").glob("*/*.*"):
        source.unlink()

    commands = {}
    for name, (method, own) in RUNS.items():
        common = f"--recipe {name} --data data/{method} --batch-size 4 --lr 0.01 --dropout 0"
        commands[name] = flags = f"{common} --device cpu {own} --out runs/{name}".split()
        train(*parse_recipe([*flags, "--max-steps", "3"]))
        train(*parse_recipe([*flags, "--out", f"unbroken/{name}"]))
        for path in Path("unbroken", name).iterdir():
            if path.suffix != ".jsonl":
                shutil.rmtree(path) if path.name == "checkpoints" else path.unlink()
        if name != "vcr_bert":  # whose checkpoints only sharding reads
            last, out = Path("runs", name, "last"), Path("scores", name)
            run(Evaluation(checkpoint=(last,), data=Path("data", method), out=out, device="cpu"))
    Path("commands.json").write_text(json.dumps(commands, indent=2))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        write()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=anonymous)
