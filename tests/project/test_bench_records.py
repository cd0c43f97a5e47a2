"""The benchmark's JSON, the files that it may replace, and the pages made from its records."""

import json
from xml.etree import ElementTree

import bench
import pytest
from benchmarks import pages, records
from benchmarks.report import Row

from vlfast.errors import InputError

CONDITIONS = {"commit": "abc1234", "hardware": "a card", "threads": 1, "torch": "2.11"}


def adam(*flags):
    bench.main(["--size=tiny", "--device=cpu", "--only", "adam", *map(str, flags)])


def test_the_pages_show_the_committed_records():
    files = pages.generated(pages.ROOT)
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "Run python tools/bench.py --write-pages."
    assert set(pages.ROOT.glob("docs/performance*.svg")) <= files.keys()


def test_committed_records_name_their_commit_and_are_of_real_sizes():
    for path in (pages.ROOT / pages.RESULTS).glob("*.json"):
        assert path.stem in pages.MACHINES
        for entry in records.read(path):
            assert entry["commit"] and entry["size"] != "tiny", entry["name"]


def test_runs_add_to_a_record_and_replace_what_they_measure_again(tmp_path):
    path = tmp_path / "new" / "cpu.json"

    def run(*flags):
        adam("--json", path, *flags)
        return [(row["threads"], row["commit"]) for row in json.loads(path.read_text())]

    assert run("--add", "--threads=1", "--commit=a") == [(1, "a")]
    assert run("--add", "--threads=2", "--commit=b") == [(1, "a"), (2, "b")]
    assert run("--add", "--threads=1", "--commit=c") == [(1, "c"), (2, "b")]
    assert run("--threads=1", "--commit=d") == [(1, "d")]


@pytest.mark.parametrize("flag", ["--json", "--chart"])
def test_only_the_tools_own_files_are_replaced(tmp_path, flag):
    path = tmp_path / "out"
    for content in b'{"data": 1}', b'[{"name": "mine"}]', b"[1]", b"<svg/>", b"\xff\x00\xfe":
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{flag} did not write it"):
            adam(flag, path)
        assert path.read_bytes() == content
    with pytest.raises(InputError, match="did not write it"):
        adam(flag, tmp_path)
    path.unlink()
    for commit in "first", "second":
        adam(flag, path, "--commit", commit)
        assert commit in path.read_text()


@pytest.mark.parametrize("flags", [["--add"], ["--threads=0"], ["--shares", "nan"]])
def test_flags_that_make_no_sense_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        adam(*flags)
    assert flags[0].partition("=")[0] in capsys.readouterr().err


@pytest.fixture
def write_pages(tmp_path, monkeypatch):
    """Saves the records in an empty project, and returns its README and its page."""
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    paths = tmp_path / "README.md", tmp_path / "docs" / "performance.md"
    (tmp_path / pages.RESULTS).mkdir(parents=True)
    paths[1].parent.mkdir()
    for path in paths:
        path.write_text(f"Before.\n{pages.BEGIN}\nOld figures.\n{pages.END}\nAfter.\n")

    def write(**found):
        for name, entries in found.items():
            (tmp_path / pages.RESULTS / f"{name}.json").write_text(json.dumps(entries))
        bench.main(["--write-pages"])
        return [path.read_text("utf-8").replace("\N{MULTIPLICATION SIGN}", "x") for path in paths]

    return write


def test_the_pages_say_that_a_record_is_missing(write_pages):
    for text in write_pages():
        assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "Old" not in text
        assert "No run on an H100" in text and "No run on a CPU" in text and "bf16" not in text


def test_the_pages_give_each_verdict_and_the_profile_behind_a_miss(write_pages, tmp_path):
    profile = {"products": 0.7, "other": 0.3}
    rows = [
        Row("score_joint", "cuda", "rounds/s", 150, "stock", 100, None, 200, profile=profile),
        Row("adam", "cuda", "ms", 1, "AdamW", 4, target_ratio=2, note="A note."),
    ]
    readme, page = write_pages(h100=records.entries(rows, CONDITIONS))
    assert "| 150 rounds/s | 1.50x stock | 200, **missed** |" in readme
    assert "1 of the 2 timings" in readme and "No run on an H100" not in readme + page
    assert "| `adam` (1) | 1 ms |  | AdamW | 4 | 4.00x | 2x, met |" in page
    assert "`score_joint`: products 70%, other 30%." in page and "commit abc1234" in page
    assert "1.50x" in ElementTree.parse(tmp_path / "docs/performance_h100.svg").getroot().itertext()


def test_conditions_that_differ_get_a_column_and_commands_a_table(write_pages):
    def trained(threads):
        row = Row("vcr_train_answer", "cpu", "questions/s", 30 * threads, "stock", 10)
        return records.entries([row], CONDITIONS | {"threads": threads})

    sizes = {"inputs": 2064, "written_bytes": 3 << 20}
    costs = {"peak_memory_gb": 0.5, "cpu_seconds": 7, "sizes": sizes}
    command = Row("command_shard_tsv", "cpu", "s", 4, "copying", 2, **costs)
    readme, page = write_pages(cpu=trained(2) + trained(1) + records.entries([command], CONDITIONS))
    assert "60 questions/s" in readme and "30 questions/s" not in readme
    assert page.index("| 1 | 30 questions/s") < page.index("| 2 | 60 questions/s")
    assert "| `command_shard_tsv` | 2,064 | 4 | 7 | 512 | 3 | copying | 2 |" in page
