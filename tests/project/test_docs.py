"""Runs each page's own commands and code in order, and checks what the pages name and link to.

A page starts in an empty folder with the downloads of `doc_files`, and with whatever its entry in
BEFORE makes. Commands run in this process, cut short by `Reader` and `small`.
"""

import importlib
import os
import pkgutil
import re
import shlex
import sys
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.run
import tyro
from support import doc_files
from support.doc_pages import PAGES, ROOT, anchors, code, commands, links, spans
from support.streaming_helpers import serve

from vlfast import fitting, metrics, train
from vlfast.recipes import RECIPES
from vlfast.vcr.settings import VcrRecipe
from vlfast.visdial.annotations import read_dialogs
from vlfast.visdial.dense import join_dense, read_dense

# Every other command must run.
NOT_RUN = {
    r"python3 -m venv \.venv|source \.venv/bin/activate": "builds an environment, as .ci/run does",
    r"pip install .*": "needs an index; the extras are checked by name",
    r"python -m pytest.*": "is this suite",
    r"python -m nltk\.downloader .*": "needs NLTK's server",
    r"(scontrol|head) .*": "needs Slurm",
}
NOT_CODE = ("", "text", "json")  # the languages of blocks that show output or a layout

SHARD_VISDIAL = """
for split in train val test; do
    dense=$([ $split = test ] || echo --dense ${split}_dense.json)
    python -m vlfast.shard visdial --dialogs $split.json $dense --features visdial_img_feat.lmdb \
        --split $split --out data/visdial
done
"""
TRAIN_BASE = """
python -m vlfast.train --recipe visdial_base --data data/visdial --out runs/base
"""
TRAIN_DENSE = """
python -m vlfast.train --recipe visdial_dense --data data/visdial --init runs/base --out runs/dense
"""
SHARD_TEXT = """
for split in train val; do for data in text dense; do
    python -m vlfast.shard visdial --dialogs $split.json --dense ${split}_dense.json \
        --split $split --out $data
done; done
"""
# What a page takes as done, on another page.
BEFORE = {
    "analysis": SHARD_VISDIAL + TRAIN_BASE + TRAIN_DENSE,
    "checkpoints": SHARD_VISDIAL + TRAIN_BASE,
    "data": SHARD_VISDIAL,
    "distributed": SHARD_VISDIAL,
    "experiments": SHARD_VISDIAL,
    "formats": SHARD_VISDIAL,
    "python": SHARD_VISDIAL + TRAIN_BASE,
    "results": SHARD_TEXT,
    "streaming": SHARD_VISDIAL,
    "training": SHARD_VISDIAL,
}
# A page that goes on with another's files and names runs as a part of that one.
SEQUELS = {"tutorial": "prediction"}
# The arrays that a page's Python takes as the reader's own.
GIVEN = {
    "python": {
        "features": np.ones((3, 2048)),
        "boxes": np.array([[0, 0, 9, 9]] * 3),
        "scores": np.arange(24.0).reshape(2, 3, 4),
        "gt_index": np.zeros((2, 3), int),
        "relevance": np.ones((2, 4)),
        "dense_round_id": np.array([1, 3]),
    },
    "vcr": {
        "objects": torch.ones(3, 2048),
        **dict.fromkeys(["queries", "responses"], [torch.ones(2, 16)] * 4),
        **dict.fromkeys(["query_tags", "response_tags"], [[0, 2]] * 4),
    },
}
# A command is parsed as the page has it, and then runs with these values.
LOCAL = {
    "--shares": "0",
    "--gpus": "None",
    "--memory-gb": "None",
    "--device": "cpu",
    "--cache-dir": "cache",
}
SMALL_TOOLS = {"bench": "--size tiny --device cpu"}
SMALL_DEMOS = {
    "vlfast.visdial.demo.DIALOGS": {"train": 4, "val": 2},
    "vlfast.pretrain.demo.IMAGES": {"train": 100, "val": 4},
    "vlfast.vcr.demo.IMAGES": {"train": 2, "val": 2, "test": 1},
    "vlfast.vcr.cnn.demo.IMAGES": {"train": 2, "val": 2, "test": 1},
}
COMMANDS = [
    f"vlfast.{name}" for name in ["evaluate", "export", "predict", "report", "shard", "train"]
]


class Reader:
    """Follows a page in the working directory."""

    def __init__(self, patch, url, names):
        self.patch, self.url, self.names = patch, url, names

    def follow(self, language, text):
        if saved := re.match(r"# (\w+\.(?:py|toml))\n", text):  # a file for the reader to save
            Path(saved[1]).write_text(text)
        if language == "python":
            exec(compile(text, "the page", "exec", dont_inherit=True), self.names)
        elif language in ("bash", "inline"):
            for line in commands(text):
                if not any(re.fullmatch(pattern, line) for pattern in NOT_RUN):
                    print("$", line)
                    self.start(shlex.split(line), mentioned=language == "inline")
        else:
            assert saved or language in NOT_CODE, f"Nothing runs this {language}:\n{text}"

    def start(self, words, mentioned=False):
        match words:
            case ["srun", *program]:
                self.start(program)
            case ["torchrun", *flags]:  # as one rank
                job = torch.distributed.run.parse_args(flags)
                assert job.module
                self.call(job.training_script, job.training_script_args)
            case ["python", "-c", text]:
                exec(text, {})
            case ["python", "-m", module, *flags] | ["python", module, *flags]:
                module = module.removesuffix(".py").replace("/", ".").removeprefix("tools.")
                only_named = mentioned and module not in SMALL_TOOLS and "--out" not in flags
                self.call(module, flags + ["--help"] * only_named)
            case _:
                pytest.fail(f"Run `{shlex.join(words)}` here, or give its reason in NOT_RUN.")

    def call(self, module, flags):
        flags = [re.sub(r"^https://example\.org", self.url, flag) for flag in flags]
        assert all(flag.startswith(self.url) for flag in flags if "://" in flag), "a real address"
        local = [word for pair in LOCAL.items() if pair[0] in flags for word in pair]
        if local := local + SMALL_TOOLS.get(module, "").split():
            parse(module, flags)  # since a repeated flag's first value goes unread
        assert call(module, flags + local, self.patch) == 0
        if "--out" in flags:
            assert Path(flags[flags.index("--out") + 1]).exists()


def parse(module, flags):
    command = importlib.import_module(module)
    if module == "vlfast.train":
        command.parse_recipe(flags)
    elif module == "vlfast.evaluate":
        tyro.cli(command.Evaluation, args=flags)
    elif module == "vlfast.predict":
        tyro.cli(command.Prediction, args=flags)
    elif module == "bench":
        command.parse_options(flags)


def call(module, flags, patch):
    """Returns the command's exit status, or its error."""
    patch.setattr(sys, "argv", [module, *flags])
    main = importlib.import_module(module).main
    try:
        main()
    except SystemExit as stop:
        return stop.code
    return 0


def briefly(name, recipe, train=train.train):
    """One update, with narrow layers where BERT's stand-in does not decide them."""
    changes = {"max_steps": 0 if recipe.max_steps == 0 else 1}
    if recipe.data and isinstance(recipe, VcrRecipe):
        changes |= {"object_width": 8, "hidden": 8, "mlp_width": 8}
    elif recipe.data and hasattr(recipe, "model_config") and not recipe.model_config:
        changes["model_config"] = Path(doc_files.SIZES)
    return train(name, replace(recipe, **changes))


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    doc_files.write_downloads(folder := tmp_path_factory.mktemp("downloads"))
    doc_files.write_hub(folder / "hub")
    return folder


@pytest.fixture
def small(downloads, tmp_path, monkeypatch):
    """A working directory in which everything is tiny, and nothing is fetched."""
    for path in *downloads.iterdir(), ROOT / "examples":
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # for the tools' children
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(downloads / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(train, "train", briefly)
    monkeypatch.setattr(fitting, "train", briefly)
    monkeypatch.setattr("vlfast.vcr.prepare.from_images.CANVAS", (96, 48))
    for name, sizes in SMALL_DEMOS.items():
        for split, size in sizes.items():
            monkeypatch.setitem(pkgutil.resolve_name(name), split, size)
    # Of a command's cases only the first runs, since test_bench runs them all.
    select = pkgutil.resolve_name("bench.select")
    monkeypatch.setattr("bench.select", lambda *given: select(*given)[:1])
    monkeypatch.setattr("benchmarks.card.prepare", lambda *_: "The GPU tests are in this suite.")
    monkeypatch.setattr("benchmarks.records.write", lambda *_: None)  # spares the real pages


@pytest.mark.parametrize("page", [page for page in PAGES if page not in SEQUELS.values()])
def test_the_page_runs(page, small, tmp_path, monkeypatch, request):
    blocks = [block for name in (page, SEQUELS.get(page)) if name for block in code(PAGES[name])]
    if any(re.search("--object-vocab|--images vcr1images|find_new_tags", t) for _, t in blocks):
        request.getfixturevalue("nltk_data")
    with serve(tmp_path / "data") as server:
        reader = Reader(monkeypatch, server.url, {"__name__": __name__, **GIVEN.get(page, {})})
        for language, text in ("bash", BEFORE.get(page, "")), *blocks:
            reader.follow(language, text)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("bash", "for n in 1; do wget file$n; done"),
        ("bash", "python -m vlfast.train --recipe visdial_base --no-such-flag"),
        ("bash", "python -m vlfast.train --recipe visdial_base --gpus many"),
        ("inline", "python -m vlfast.absent"),
        ("sh", "python -m vlfast.train"),
    ],
)
def test_an_untested_or_wrong_command_fails(language, text, monkeypatch):
    with pytest.raises((pytest.fail.Exception, AssertionError, SystemExit, ModuleNotFoundError)):
        Reader(monkeypatch, "", {}).follow(language, text)


def test_the_tutorials_samples_are_valid_inputs(tmp_path):
    paths = tmp_path / "dialogs.json", tmp_path / "dense.json"
    samples = [text for language, text in code(PAGES["tutorial"]) if language == "json"]
    for path, text in zip(paths, samples, strict=True):
        path.write_text(text)
    relevance = join_dense(read_dialogs(paths[0]), read_dense(paths[1]))
    assert relevance.values.shape == (1, 3)


def test_the_programs_of_a_pipeline_are_told_apart():
    found = commands("for _ in {1..300}; do one 'two\nlines' '' | other -n 1; done")
    assert Counter(found) == {"one 'two\nlines' ''": 300, "other -n 1": 300}


def test_links_resolve():
    broken = []
    for page in PAGES.values():
        for link in links(page):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            found = target.exists() and (not anchor or anchor in anchors(target))
            if not (found or "://" in link):
                broken.append(f"{page.name}: {link}")
    assert not broken


def named(pattern, blocks=False):
    """The page and the text of each match in the docs' code spans, and in their blocks if asked."""
    return {
        (page, name)
        for page, path in PAGES.items()
        for text in spans(path) + [text for _, text in code(path) if blocks]
        for name in re.findall(pattern, text)
    }


def test_named_flags_exist(monkeypatch, capsys):
    asked = [(module, []) for module in (*COMMANDS, *SMALL_TOOLS)]
    asked += [
        ("vlfast.shard", [name]) for name in ["visdial", "choices", "vcr", "cc", "vqa", "verify"]
    ]
    asked += [("vlfast.train", ["--recipe", name]) for name in RECIPES]
    for module, flags in asked:
        assert call(module, [*flags, "--help"], monkeypatch) == 0
    flag = r"(?<![\w-])--[a-z][\w-]*"
    known = set(re.findall(flag, capsys.readouterr().out))
    ours = named(r"^(?!torchrun|tensorboard|pip|git).*")
    assert not {(page, f) for page, text in ours for f in re.findall(flag, text) if f not in known}


def test_named_recipes_exist():
    # Bench cases, metrics, and the runs in a page's tables have names of the same form.
    names = [*RECIPES, *vars(metrics), *pkgutil.resolve_name("benchmarks.cases.CASES")]
    names += [f"{case}_streamed" for case in pkgutil.resolve_name("benchmarks.cases.VCR_TARGETS")]
    runs = named(r"runs/(\w+)", blocks=True)
    found = named(
        r"(?:^|--recipe )((?:visdial|tabvcr|r2c|r2cpp|vcr)_[a-z_]+\*?|\w+_pretrain)(?: |$)"
    )
    assert not {
        (page, name)
        for page, name in found - runs
        if not any(f"{one}_".startswith(name.rstrip("_*") + "_") for one in names)
    }


def test_named_extras_files_and_objects_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    listed = named(r"\.\[([\w,]+)\]", blocks=True)
    assert {extra for _, text in listed for extra in text.split(",")} <= extras.keys()
    paths = named(r"(?<![\w/])(?:vlfast|csrc|tests|tools|examples|\.ci)/[\w./]*", blocks=True)
    assert not {(page, path) for page, path in paths if not (ROOT / path).exists()}
    for _, name in named(r"\bvlfast(?:\.\w+)+"):
        pkgutil.resolve_name(name)
