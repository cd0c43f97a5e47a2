"""The figures in the README and in docs/performance.md, made from the records in results/."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.records import Entry, row_of
from benchmarks.report import Row, chart, number
from vlfast.console import say
from vlfast.errors import InputError

ROOT = Path(__file__).parents[2]
RESULTS = "tools/benchmarks/results"
BEGIN = "<!-- From here to the next mark, tools/bench.py --write-pages writes the text. -->"
END = "<!-- End of the generated text. -->"
MACHINES = {"h100": "an H100", "cpu": "a CPU", "cpu_bf16": "a CPU with native bf16"}
EXPECTED = "h100", "cpu"  # the pages say when one of these has no record
CONDITIONS = {
    "hardware": "hardware",
    "cores": "cores",
    "threads": "threads",
    "precision": "precision",
    "size": "size",
    "kernels": "kernels",
    "data": "data",
    "memory_cap_gb": "memory cap in GiB",
    "commit": "commit",
    "python": "Python",
    "torch": "torch",
    "driver": "driver",
    "transformers": "transformers",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
}
HEADLINES = {
    "train_base": "Training the paper's VisDial model",
    "score_joint": "Scoring 100 options with it",
    "score_shared": "Scoring them on a `shared` context",
    "narrowed_score": "The same with narrowed options",
    "cpu_score_bert": "Scoring 100 options with BERT-base",
    "cpu_score_bert_shared": "Scoring them on a `shared` context",
    "cpu_score_bert_narrowed": "The same with narrowed options",
    "cpu_train_minilm": "Training MiniLM on a `shared` context",
    "vcr_train_answer": "Training TAB-VCR",
}


def write_pages() -> None:
    for path, text in generated(ROOT).items():
        if not path.exists() or path.read_text("utf-8") != text:
            records.write(path, text)
            say(f"Wrote {path}.")


def generated(root: Path) -> dict[Path, str]:
    """What each page and chart should hold."""
    found = {name: records.read(root / RESULTS / f"{name}.json") for name in MACHINES}
    readme: list[str] = []
    page: list[str] = []
    commands: list[str] = []
    files = {}
    for name, entries in found.items():
        machine, raced = MACHINES[name], [e for e in entries if not _is_command(e)]
        if raced:
            files[root / "docs" / f"performance_{name}.svg"] = _chart(raced)
            readme += _headlines(machine, raced)
            page += [f"## On {machine}", *_races(name, raced)]
        elif name in EXPECTED:
            absent = f"No run on {machine} has been recorded for this version."
            readme.append(absent)
            page += [f"## On {machine}", absent]
        if timed := list(filter(_is_command, entries)):
            commands += _commands(name, timed)
    page += ["## Commands", *(commands or ["No run of the commands has been recorded."])]
    for path, blocks in (root / "README.md", readme), (root / "docs" / "performance.md", page):
        files[path] = _filled(path, blocks)
    return files


def _filled(path: Path, blocks: list[str]) -> str:
    before, _, rest = path.read_text("utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise InputError(f"{path} lacks its marks. Add the lines {BEGIN} and {END}")
    return before + "\n\n".join([BEGIN, *blocks, END]) + after


def _is_command(entry: Entry) -> bool:
    return entry["name"].startswith("command_")


def _headlines(machine: str, entries: list[Entry]) -> Iterator[str]:
    """Where a case ran on several numbers of threads, the most."""
    by_name = {e["name"]: e for e in sorted(entries, key=lambda entry: entry["threads"])}
    shown = {work: by_name[name] for name, work in HEADLINES.items() if name in by_name}
    verdicts = [entry["met"] for entry in entries if entry["met"] is not None]
    link = f"docs/performance.md#on-{machine.lower().replace(' ', '-')}"
    yield (
        f"On {machine} ({', '.join(_values(entries, 'hardware'))}), {sum(verdicts)} of the "
        f"{len(verdicts)} timings that have a target meet it. [All of them]({link}) are listed "
        "with their conditions."
    )
    if shown:
        rows = {work: row_of(entry) for work, entry in shown.items()}
        yield _table(
            ["Work", "Speed", "Against the peer", "Target"],
            (
                [work, _speed(row), f"{_ratio(row)} {row.peer}", _target(row)]
                for work, row in rows.items()
            ),
        )


def _races(record: str, entries: list[Entry]) -> Iterator[str]:
    varying, entries = _varying(entries), _grouped(entries)
    notes = [note for note in _values(entries, "note") if note]

    def cells(entry: Entry) -> list[str]:
        row = row_of(entry)
        return [
            f"`{row.name}`" + (f" ({notes.index(row.note) + 1})" if row.note else ""),
            *(str(entry.get(key) or "") for key in varying),
            _speed(row),
            number(row.peak_memory_gb),
            row.peer,
            number(row.peer_value),
            _ratio(row),
            _target(row),
        ]

    yield _source(record, entries)
    titles = ["vlfast", "Peak GiB", "Peer", "Its figure", "Ratio", "Target"]
    yield _table(["Case", *_titles(varying), *titles], map(cells, entries))
    if notes:
        yield "\n".join(f"{place}. {note}" for place, note in enumerate(notes, 1))
    if profiled := [row_of(entry) for entry in entries if entry.get("profile")]:
        yield "This is where the time of each missed workload goes, as shares of its wall time:"
        yield "\n".join(f"- `{row.name}`: {row.shares}." for row in profiled)
    yield f"![Speed as a multiple of each peer's](performance_{record}.svg)"


def _commands(record: str, entries: list[Entry]) -> Iterator[str]:
    varying = _varying(entries)

    def cells(entry: Entry) -> list[str]:
        row = row_of(entry)
        inputs, written = row.sizes["inputs"], row.sizes["written_bytes"]
        return [
            f"`{row.name}`",
            *(str(entry.get(key) or "") for key in varying),
            f"{inputs:,}" if inputs else "",
            *map(number, (row.value, row.cpu_seconds, 1024 * (row.peak_memory_gb or 0))),
            number(written / 2**20 or None),
            row.peer,
            number(row.peer_value),
        ]

    yield _source(record, entries)
    titles = ["Inputs", "Wall s", "CPU s", "Peak MiB", "Wrote MiB", "Peer or floor", "Its wall s"]
    yield _table(["Case", *_titles(varying), *titles], map(cells, _grouped(entries)))


def _chart(entries: list[Entry]) -> str:
    entries = _grouped(entries)
    if "threads" in _varying(entries):
        entries = [e | {"name": f"{e['name']}, threads: {e['threads']}"} for e in entries]
    caption = {key: " and ".join(_values(entries, key)) for key in ("hardware", "commit", "torch")}
    return chart(list(map(row_of, entries)), caption)


def _source(record: str, entries: list[Entry]) -> str:
    varying = _varying(entries)
    shared = (
        f"{title} {entries[0][key]}"
        for key, title in CONDITIONS.items()
        if key not in varying and entries[0].get(key) is not None
    )
    source = f"[{record}.json](../{RESULTS}/{record}.json)"
    return f"These rows are from {source}. Their conditions were: {', '.join(shared)}."


def _grouped(entries: list[Entry]) -> list[Entry]:
    """The rows of one name together, the smallest setting first."""
    names = _values(entries, "name")
    return sorted(
        entries, key=lambda e: (names.index(e["name"]), e["sizes"].get("inputs", 0), e["threads"])
    )


def _values(entries: list[Entry], key: str) -> list[str]:
    return list(dict.fromkeys(str(entry.get(key)) for entry in entries))


def _varying(entries: list[Entry]) -> list[str]:
    """The conditions that differ between rows, and so need a column."""
    return [key for key in CONDITIONS if len(_values(entries, key)) > 1]


def _titles(keys: list[str]) -> list[str]:
    return [CONDITIONS[key][0].upper() + CONDITIONS[key][1:] for key in keys]


def _speed(row: Row) -> str:
    return f"{number(row.value)} {row.unit}"


def _ratio(row: Row) -> str:
    return f"{row.ratio:.2f}\N{MULTIPLICATION SIGN}"


def _target(row: Row) -> str:
    verdict = {None: "", True: ", met", False: ", **missed**"}[row.met]
    return row.target.replace("x", "\N{MULTIPLICATION SIGN}") + verdict


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = titles, ["---"] * len(titles), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
